"""`scripts/gpu_check.py` on a CPU, on a machine that has only what it is meant to need."""

import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from gpu_checks.plan import PARTS
from transformers import AutoModelForCausalLM

from tests.conftest import ROOT

MANUAL = (ROOT / "docs/gpus.md").read_text()
ON_A_CPU = ("--device", "cpu")


@pytest.mark.slow
def test_every_stage_passes_without_ray_vllm_links_or_a_network(checkout, python_of_a_bare_machine):
    absent = "ray", "vllm", "sandloop", "pytest", "aiohttp", "pyarrow"
    looking = f"import importlib.util; print([name for name in {absent} if importlib.util.find_spec(name)])"
    assert subprocess.check_output([python_of_a_bare_machine, "-Ic", looking], text=True) == "[]\n"

    # The limits are for a GPU that has the machine to itself.
    code, printed = checkout.check(*ON_A_CPU, "--time-limit", 500)
    assert code == 0, printed
    parts = checkout.parts
    speeds = ["speed/qwen3-4b-16k", "speed/qwen3-4b-64k", "speed/qwen3.5-4b-16k"]
    passed = dict.fromkeys(["attention", "gradients/plain", *speeds, "resume", "learning"], "passed")
    skipped = dict.fromkeys(["gradients/liger", "gradients/fla", "gradients/liger-fla"], "skipped")
    assert checkout.statuses == passed | skipped
    assert parts["attention"]["machine"]["torch"] == torch.__version__
    assert "flash_attention_for_cpu" in parts["attention"]["cases"]["tiny"]["kernel"]
    gradients = parts["gradients/plain"]["cases"]
    assert gradients["qwen3_5 float32"]["gradient_error"] < 1e-5 < gradients["qwen3_5 bfloat16"]["gradient_error"]
    for name, target in zip(speeds, (6229, 4164, None), strict=True):
        long = parts[name]["cases"]["long episodes"]
        lengths = [length for step in long["steps"] for length in step["lengths"]]
        seconds = sum(step["seconds"] for step in long["steps"])
        assert len(set(lengths)) == 4 and long["tokens_per_s"] == pytest.approx(sum(lengths) / seconds, rel=1e-3)
        assert long["tflops"] > 0 and long["peak_gib"] > 0.1 and long.get("target_tokens_per_s") == target
        assert "times_target" not in long and long["mfu"] is None
    assert all(case["first_reward"] < 0.6 < case["last_reward"] for case in parts["learning"]["cases"].values())
    assert not list(checkout.temporary.glob("sandloop-*"))


IN_CI = "attention has the wrong scale"
FAULTS = {
    "a checkpoint loses Adam's moments": (
        "actors/learner/zero.py",
        "_load = ZeroEngine.load\n"
        "ZeroEngine.load = lambda self, folder: (_load(self, folder), self._adam.state.clear())",
        "resume",
        "whole model: .* tensors were not restored(?s:.*)LoRA: the next step is off",
    ),
    "loaded weights do not reach the model": (
        "actors/learner/shards.py",
        "def copy_masters_to_model(*_): pass",
        "resume",
        "whole model: after loading, a log-probability is off",
    ),
    "attention has the wrong scale": (
        "actors/modeling/attention.py",
        "_attend = TreeLayout.attend\nTreeLayout.attend = lambda *given, **more: _attend(*given[:5], given[5] * 1.3)",
        "attention",
        "long tree: a row's output is off",
    ),
    "attention is not fused": (
        "actors/modeling/attention.py",
        "torch.backends.cuda.enable_flash_sdp(False)",
        "attention",
        "tiny: attention ran on no fused kernel",
    ),
    "one small tensor gets no gradient": (
        "actors/learner/trainer.py",
        "_step = Trainer.step\n"
        "def step(self, batch):\n"
        "    self._scorer.model.base_model.layers[-1].self_attn.k_norm.weight.register_hook(torch.zeros_like)\n"
        "    return _step(self, batch)\n"
        "Trainer.step = step",
        "gradients/plain",
        "qwen3 bfloat16: the gradient of .*k_norm.weight is off by 1",
    ),
    "the learner leaves out an episode": (
        "actors/learner/trainer.py",
        "Trainer._has_gradient = lambda self, sample: sample.advantage > 0",
        "speed/qwen3-4b-16k",
        r"long episodes: the learner computed \d+ of 128 tokens",
    ),
    "the engine keeps its old weights": (
        "actors/engines/transformers.py",
        "TransformersEngine.load_weights = TransformersEngine.load_adapter = lambda *_: asyncio.sleep(0)",
        "learning",
        "whole model: .* of the engine's tensors are not the learner's(?s:.*)LoRA: the engine's log-probabilities were",
    ),
    "the learner steps uphill": (
        "actors/learner/zero.py",
        "_backward = ZeroEngine.backward\nZeroEngine.backward = lambda self, loss: _backward(self, -loss)",
        "learning",
        "whole model: the reward went from 0.[45]\\d to 0.[012]",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [pytest.param(fault, marks=[] if fault == IN_CI else pytest.mark.exhaustive) for fault in FAULTS]
)
def test_a_fault_planted_in_the_product_fails_its_stage(checkout, fault):
    path, planted, part, reason = FAULTS[fault]
    checkout.append(path, planted)
    code, printed = checkout.check(part, *ON_A_CPU, "--time-limit", 500)
    assert (code, checkout.statuses) == (1, {part: "failed"})
    assert re.search(reason, checkout.parts[part]["reason"]) and re.search(reason, printed), printed


def test_a_part_that_hangs_crashes_or_raises_keeps_its_figures_and_the_others_go_on(checkout):
    measure = "with check.case('one'): check.record(figure=float('nan'))"
    sleeper = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"
    checkout.replace_stage("attention", measure, sleeper, "time.sleep(600)")
    checkout.replace_stage("gradients", measure, "os.abort()")
    checkout.replace_stage("speed", measure, "os._exit(0)")
    checkout.replace_stage("resume", "with check.case('zero'): 1 / 0", measure)
    checkout.replace_stage("learning", measure)
    names = "attention", "gradients/plain", "speed/qwen3-4b-16k", "resume", "learning"
    code, _ = checkout.check(*names, *ON_A_CPU, "--time-limit", 5)
    hung, crashed, quit_early, raised, sound = parts = [checkout.parts[name] for name in names]
    assert code == 1 and [part["status"] for part in parts] == ["timed out", "failed", "failed", "failed", "passed"]
    assert all(part["cases"] == {"one": {"figure": "nan"}} for part in parts)
    assert "after 5 s" in hung["reason"] and 'attention.py", line 5 in run' in "".join(hung["log"])
    assert has_ended(int(hung["log"][1]))
    assert "Aborted" in crashed["reason"] and "exited with 0" in quit_early["reason"]
    assert raised["reason"].startswith("zero: ZeroDivisionError") and not sound["reason"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_several_commands_fill_one_file_and_a_stopped_one_leaves_no_old_result_and_no_process(checkout):
    for stage in ("attention", "resume", "learning"):
        checkout.replace_stage(stage, "pass")
    assert checkout.check("attention", *ON_A_CPU)[0] == checkout.check("learning", *ON_A_CPU)[0] == 0
    assert checkout.statuses == {"attention": "passed", "learning": "passed"}

    checkout.replace_stage("learning", "os.symlink(str(os.getpid()), 'running')", "time.sleep(600)")
    process = checkout.start("resume", "learning", *ON_A_CPU, offline=False)
    while not (checkout.root / "running").is_symlink():
        assert process.poll() is None
        time.sleep(0.05)
    expected = {"attention": "passed", "resume": "passed", "learning": "not run"}
    assert checkout.statuses == expected
    process.terminate()
    process.communicate()
    assert (process.returncode, checkout.statuses) == (130, expected)
    assert has_ended(int((checkout.root / "running").readlink().name)) and not list(checkout.temporary.iterdir())


@pytest.mark.exhaustive
def test_nothing_starts_once_the_total_time_is_used_up(checkout):
    checkout.replace_stage("attention", "time.sleep(600)")
    assert checkout.check("attention", "resume", *ON_A_CPU, "--total-time", 10)[0] == 1
    assert checkout.statuses == {"attention": "timed out", "resume": "not run"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "sees no GPU. To rehearse without one, add --device cpu."),
        (("sped",), "There is no stage 'sped'. Choose from: attention, "),
        (("--output", "sandloop/__init__.py"), "holds something other than these results"),
        (("--output", "sandloop"), "sandloop cannot be used"),
        (("--wheels", "nowhere"), "nowhere has no wheels"),
        (("--total-time", "1"), "--total-time was used up"),
    ],
    ids=str,
)
def test_what_cannot_be_checked_is_refused_with_its_cause(checkout, arguments, message):
    code, printed = checkout.check(*arguments)
    assert code == 2 and message in printed and not checkout.output.exists()
    assert (checkout.root / "sandloop/__init__.py").read_text() == (ROOT / "sandloop/__init__.py").read_text()


@pytest.mark.parametrize(("model", "billions", "attention_layers"), [("qwen3-4b", 4.02, 36), ("qwen3.5-4b", 4.21, 8)])
def test_the_real_sizes_are_those_of_the_published_models(model, billions, attention_layers):
    from gpu_checks.models import config_of

    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config_of(model, tiny=False))
    assert round(built.num_parameters() / 1e9, 2) == billions
    assert built.config.layer_types.count("full_attention") == attention_layers


@pytest.mark.parametrize("length", [64, 16_384, 65_536])
def test_timed_episodes_have_new_lengths_and_no_less_work_than_the_targets(length):
    from gpu_checks.speed import long_episodes

    steps = np.array(long_episodes(length))
    assert len({length, *steps.ravel()}) == steps.size + 1
    assert (steps.sum(1) == 2 * length).all() and ((steps**2).sum(1) >= 2 * length**2).all()


def test_the_manuals_commands_run_and_its_short_ones_cover_every_part(checkout):
    for part in PARTS:
        checkout.replace_stage(part.stage, "pass")
    (checkout.root / f"build/gpu-check-{sys.implementation.cache_tag}").mkdir(parents=True)
    staging_help = subprocess.check_output([sys.executable, ROOT / "scripts/gpu_check_wheels.py", "--help"], text=True)
    text = MANUAL + staging_help.replace("\\\n", "")
    commands = re.findall(r"^python3 scripts/gpu_check.py([^#\n]*)", text, re.MULTILINE)
    for number, command in enumerate(commands):
        output = [] if "--total-time" in command else ["--output", f"{number}.json"]
        code, printed = checkout.check(*command.split(), *ON_A_CPU, *output)
        assert code == 0, printed
    assert checkout.parts.keys() == {part.name for part in PARTS}


def test_the_help_lists_each_part_with_its_time_limit():
    shown = subprocess.check_output([sys.executable, ROOT / "scripts/gpu_check.py", "--help"], text=True)
    rows = re.findall(r"^  ([\w/.-]+) +(\d+) s$", shown, re.MULTILINE)
    assert [(name, int(limit)) for name, limit in rows] == [(part.name, part.time_limit) for part in PARTS]
