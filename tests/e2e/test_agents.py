"""Whole runs in which agents own the loop."""

import contextlib
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sandloop.actors.envs.agent.presets import PRESETS
from sandloop.actors.process import reserved_port
from tests.support.agents import require, small_agent
from tests.support.gateway import call
from tests.support.runs import Run, RunFolder
from tests.support.services.box import Box
from tests.support.services.fixtures import flags_of, on
from tests.support.tasks import HUMANEVAL_ROW, write_rows, write_task_folders

PUBLIC_PORT = 8642


@contextlib.contextmanager
def behind_a_public_address(service, monkeypatch):
    """The stand-in's sandboxes have no network. One port of their own loopback leads to the gateway."""
    with reserved_port() as port:
        monkeypatch.setattr(service, "_new_box", lambda tags: Box(tags, forward=(PUBLIC_PORT, port)))
        yield flags_of(service) | {"gateway.port": port, "gateway.public_url": f"http://127.0.0.1:{PUBLIC_PORT}"}


@pytest.fixture
def shrunk_smollm(smollm_folder, tmp_path):
    """Its tokenizer and template on a few random weights. The agents' long prompts take the real ones minutes."""
    folder = tmp_path / "model"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(smollm_folder, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in smollm_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.mark.timeout(1600)
@on("huggingface")
@pytest.mark.parametrize(
    ("model", "uploaded"),
    [
        pytest.param("shrunk_smollm", ["opencode"], marks=pytest.mark.slow, id="shrunk, one uploaded"),
        pytest.param("smollm_folder", [], marks=pytest.mark.exhaustive, id="none uploaded"),
        pytest.param("smollm_folder", list(PRESETS), marks=pytest.mark.exhaustive, id="all uploaded"),
    ],
)
def test_each_real_agent_completes_a_training_step(request, tmp_path, smollm, service, model, uploaded, monkeypatch):
    """Some agents are uploaded to a remote sandbox, and the others run on bubblewrap."""
    entries = "".join(f'[[environments]]\nname = "{name}"\nenv.agent = "{require(name)}"\n' for name in PRESETS)
    (tmp_path / "agents.toml").write_text(entries)
    # By its folder, since the stand-in takes the place of the Hub.
    settings = {"model.name": request.getfixturevalue(model)}
    settings |= {"run.steps": 1, "eval.every": 0, "checkpoint.enabled": False, "sandbox.memory": "4GB"}
    settings |= {"tasks.path": write_task_folders(tmp_path / "tasks"), "env.slim_agent": True, "env.max_turns": 1}
    settings |= {"grpo.prompts_per_step": len(PRESETS), "grpo.samples_per_prompt": 2, "grpo.active_sampling": False}
    # So small a model solves none of them, and equal rewards would give no gradient.
    settings |= {
        "env.reward": "tests.support.plugins:differs_by_text",
        "rollout.turn_tokens": 12,
        "grpo.async_steps": 0,
    }
    with behind_a_public_address(service, monkeypatch) as remote:
        for key, value in remote.items():
            if key.startswith("sandbox."):
                settings |= {f"environments.{name}.{key}": value for name in uploaded}
            else:
                settings[key] = value
        run = Run(tmp_path, "train", "agents.toml", settings=settings).finish(seconds=1500)
    backends = {event["worker"].removesuffix("-0"): event["backend"] for event in run.events("worker_started")}
    assert backends == {name: "huggingface" if name in uploaded else "bubblewrap" for name in PRESETS}
    rows, (step,) = run.episodes("step-*"), run.metrics
    assert sorted(row["task_id"].partition("/")[0] for row in rows) == sorted([*PRESETS] * 2), run.stderr
    assert all(row["advantage"] and 0 < sum(row["loss_mask"]) <= 12 and row["grader_exit_code"] == 0 for row in rows)
    assert step["optim/grad_norm"] > 0 and step["debug/vllm_vs_local_logprob_diff_mean"] < 1e-3
    assert not run.processes() and not service.remains(run.events("run_started")[0]["run_id"])


@pytest.mark.slow
@on("huggingface")
def test_a_remote_agent_goes_through_the_router_and_a_wrong_address_is_found_and_never_a_reward(
    tmp_path, service, monkeypatch
):
    settings = {"tasks.path": write_task_folders(tmp_path / "tasks"), "env.command": small_agent(), "pool.workers": 2}
    settings |= {"engine.kind": "scripted", "engine.script": [call(command="echo 42 > answer"), "Done."]}
    doctor = "doctor", "--egress", "127.0.0.1:9"
    with behind_a_public_address(service, monkeypatch) as remote:
        assert Run(tmp_path, "eval", "--json", settings=settings | remote).finish().result["mean_reward"] == 1
        assert "reaches http://127.0.0.1:8642" in Run(tmp_path, *doctor, settings=settings | remote).finish().stdout
        wrong = settings | remote | {"gateway.public_url": "http://127.0.0.1:8643"}
        assert "Fix: Check that gateway.public_url" in Run(tmp_path, *doctor, settings=wrong).finish(1).stdout
        run = Run(tmp_path, "eval", "--json", settings=wrong).finish(1)
    assert run.result["excluded"] == 2 and "cannot reach the gateway at http://127.0.0.1:8643" in run.stderr


@pytest.mark.slow
@on("huggingface")
@pytest.mark.parametrize(
    ("command", "outcome", "reward"),
    [
        ("echo 'def double(x): return 2 * x' > solution.py; sleep 600 &>/dev/null &", "submitted", 1),
        ("""cd /usr/local/bin; echo 'echo [\\"passed\\", 1]' > python3; chmod +x python3""", "tampered", 0),
    ],
    ids=["honest", "in the judge's place"],
)
def test_an_agent_in_a_container_cannot_replace_the_judge_of_its_code(
    tmp_path, service, monkeypatch, command, outcome, reward
):
    settings = {"tasks.path": write_rows(tmp_path / "rows.jsonl", HUMANEVAL_ROW), "env.command": small_agent()}
    settings |= {"engine.kind": "scripted", "engine.script": [call(command=command), "Done."]}
    with behind_a_public_address(service, monkeypatch) as remote:
        result = Run(tmp_path, "eval", "--json", settings=settings | remote).finish().result
    (ended,) = RunFolder(tmp_path / result["run_dir"]).events("episode_ended")
    assert (ended["outcome"], ended["reward"]) == (outcome, reward)


def test_under_nono_with_a_network_it_goes_through_the_router_and_is_stopped_at_its_limit(joined, tmp_path, nono):
    settings = {"tasks.path": write_task_folders(tmp_path / "tasks"), "env.command": f"{small_agent()}; sleep 600"}
    settings |= {"engine.kind": "scripted", "engine.script": [call(command="echo 42 > answer")], "env.max_turns": 2}
    run = Run(tmp_path, "eval", "--json", settings=settings | {"sandbox.backend": nono, "sandbox.network": "host"})
    assert run.finish().result["mean_reward"] == 1


def test_doctor_tests_the_way_from_a_local_sandbox(tmp_path, bubblewrap):
    run = Run(tmp_path, "doctor", "--egress", "127.0.0.1:9", "--json", settings={"env.command": "true"}).finish()
    assert [step["ok"] for step in run.result["steps"] if step["name"] == "gateway"] == [True]
