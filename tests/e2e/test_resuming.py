"""A run loses at most what came after its checkpoint, whatever dies."""

import os
import shutil
import signal
import subprocess
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.history import assert_each_task_once, assert_whole_history
from tests.support.models import plain_logprobs, plain_model
from tests.support.processes import eventually, kill_at_once, processes_of_sandboxes, signal_all
from tests.support.runs import SANDLOOP, Run, json_lines, offline_wandb_history
from tests.support.tasks import SUBMIT, fenced


def actor(run, name):
    return psutil.Process([event for event in run.events("actor_started") if event["actor"] == name][-1]["pid"])


def freeze_in_mid_checkpoint(run):
    if any(run.dir.glob("checkpoints/.partial-[0-9a-f]*/learners")):
        run.driver.suspend()
        if any(run.dir.glob("checkpoints/.partial-[0-9a-f]*/learners")):
            return True
        run.driver.resume()
    return False


def steps_done(run):
    return run.metrics[-1]["training_step"] if run.metrics else 0


def distance(model, other):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (model, other))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def learners_state(run, step):
    dcp_to_torch_save(run.dir / f"checkpoints/step-{step:06}/learners", run.dir / "state.pt")
    return torch.load(run.dir / "state.pt")


def training_turns(books, what):
    return [
        (line["seed"], line["turn"]) for line in json_lines(books) if (line["what"], line["temperature"]) == (what, 1)
    ]


@pytest.mark.slow
async def test_a_run_that_is_stopped_and_resumed_ends_with_the_very_model_of_one_that_was_not(
    joined, tmp_path, scripted, sandloop
):
    pytest.importorskip("wandb", reason="wandb is not installed")
    settings = scripted | {"run.steps": 6, "grpo.async_steps": 0, "learner.learning_rate": 1e-3}
    settings |= {"eval.held_out_share": 0.25, "eval.every": 1, "wandb.enabled": True, "grpo.active_sampling": False}
    # The reward needs the work of every turn, so it shows whether the sandbox was rebuilt.
    moves = [fenced(command) for command in ("mv a b", "mv b c", "mv c answer", SUBMIT)]
    settings["engine.script"] = [[fenced("echo 42 > a"), fenced("echo 41 > a")], *moves]
    settings |= {"engine.kind": "tests.support.gated_engine:Gated", "eval.temperature": 0.5}
    books = tmp_path / "books"
    stopped_at = 3

    def start(folder=tmp_path, changes=(), **gate):
        options = {"engine.options": {"books": str(folder / "books"), **gate}}
        return Run(folder, "train", "--json", settings=settings | options | dict(changes))

    (tmp_path / "straight").mkdir()
    straight = start(tmp_path / "straight").finish()
    with start(changes={"wandb.enabled": False, "checkpoint.interval": 1}, version=0, turn=3) as run:
        await eventually(lambda: len(training_turns(books, "held")) == 8, 300)
        # The next one may have begun already.
        saves = len(run.events("work_saved"))
        await eventually(lambda: len(run.events("work_saved")) >= saves + 2, 300)
        kill_at_once(run.processes())
        run.process.wait()
    assert not run.events("checkpoint_saved") and not run.metrics
    # In step 3's evaluation, with the groups of step 4 under way.
    with start(version=stopped_at, turn=2) as run:
        await eventually(lambda: len(training_turns(books, "held")) == 16, 300)
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert [event["step"] for event in run.events("checkpoint_saved")] == [stopped_at] and not run.processes()
    resumed = start(changes={"pool.size": 3, "engine.count": 2}).finish()

    assert f"Resuming after step {stopped_at}" in resumed.stderr
    sampled = Counter(training_turns(books, "sampled"))
    assert sampled == Counter(training_turns(tmp_path / "straight/books", "sampled")) and sampled.total() == 6 * 8 * 5
    ends = Counter(event["episode_id"] for event in resumed.events("episode_ended") if event["group_id"][0] == "g")
    assert ends == Counter(row["episode_id"] for row in resumed.episodes("step-*"))
    assert Counter(event["replies"] for event in resumed.events("episode_continued")) == {3: 8, 2: 8}
    assert not resumed.episodes("untrained-*")
    (failures,) = sandloop.json("failures", resumed.dir)["runs"]
    assert (failures["episodes"], failures["worst_tasks"]) == (len(resumed.episodes("*")), [])
    assert assert_whole_history(resumed, 6) == assert_whole_history(straight, 6)
    assert [row["eval/scores"] for row in resumed.metrics] == [row["eval/scores"] for row in straight.metrics]
    ours, theirs = (load_file(run.dir / "models/step-6/model.safetensors") for run in (resumed, straight))
    given = load_file(f"{scripted['model.name']}/model.safetensors")
    assert all(torch.equal(ours[name], theirs[name]) and not torch.equal(ours[name], given[name]) for name in ours)
    assert {v for row in resumed.episodes(f"step-{stopped_at + 1:06}") for v in row["versions"]} == {-1, stopped_at}
    attempts = sorted(resumed.dir.glob("wandb/offline-run-*"))
    assert [path.name.rpartition("-")[2] for path in attempts] == [(resumed.dir / "run_id").read_text().strip()] * 2
    assert [row["training_step"] for row in offline_wandb_history(resumed.dir)] == list(range(7))

    again = start().finish()
    assert "already trained" in again.stderr and again.result | {"seconds": 0} == resumed.result | {"seconds": 0}
    changes = {"run.steps": 7, "run.accept_changes": True, "learner.learning_rate": 1e-5, "grpo.samples_per_prompt": 6}
    longer = start(changes=changes).finish()
    assert_whole_history(longer, 7)
    assert len(longer.episodes("step-000007")) == 2 * 6
    last = longer.events("settings_changed")[-1]
    assert last["step"] == 6 and {"setting": "learner.learning_rate", "old": 1e-3, "new": 1e-5} in last["changes"]
    # AdamW moves no weight by much more than the learning rate.
    assert 1e-6 < distance(longer.dir / "models/step-7", longer.dir / "models/step-6") < 2e-5


@pytest.mark.slow
def test_a_run_goes_to_two_learners_and_back_and_from_zero_3_to_0_and_can_then_be_branched(joined, tmp_path, scripted):
    settings = scripted | {"grpo.async_steps": 0, "grpo.active_sampling": False, "eval.every": 0, "grpo.beta": 0.1}
    settings |= {"learner.learning_rate": 1e-4, "learner.zero_stage": 3, "run.steps": 6}
    settings |= {"checkpoint.every": 2, "checkpoint.keep": 3}
    straight = Run(tmp_path, "train", settings=settings, run_dir="straight").finish()
    # Without its later checkpoints, a copy goes back to step 2. That saves the start of a run.
    shutil.copytree(straight.dir, tmp_path / "run", ignore=shutil.ignore_patterns("step-00000[46]", "models"))
    for changes in ({"run.steps": 4, "learner.count": 2}, {"learner.zero_stage": 0}):
        run = Run(tmp_path, "train", settings=settings | changes).finish()
    assert [event["learners"] for event in run.events("actors_requested")] == [1, 2, 1]
    recorded = [(event["step"], *one.values()) for event in run.events("settings_changed") for one in event["changes"]]
    assert recorded == [(2, "learner.count", 1, 2), (4, "learner.count", 2, 1), (4, "learner.zero_stage", 3, 0)]
    assert assert_whole_history(run, 6) == assert_whole_history(straight, 6)
    model = run.dir / "models/step-6"
    assert distance(model, straight.dir / "models/step-6") < 1e-5 < distance(model, run.dir / "models/step-4") / 10

    # The real engine solves nothing, so without the KL its step has no gradient, and changes nothing.
    settings |= {"engine.kind": "transformers", "env.max_turns": 1, "rollout.turn_tokens": 4, "grpo.beta": 0}
    del settings["engine.script"]
    settings |= {"run.init_from": "run", "run.steps": 1}
    branch = Run(tmp_path, "train", settings=settings, run_dir="branch").finish()
    (event,) = branch.events("run_branched")
    assert (event["source"], event["step"]) == (str(run.dir / "checkpoints/step-000006"), 6)
    torch.testing.assert_close(learners_state(branch, 1), learners_state(run, 6), rtol=0, atol=0)
    row = branch.episodes("step-000001")[0]
    sampled = torch.tensor(row["loss_mask"][1:])
    errors = [
        (plain_logprobs(plain_model(name), row["token_ids"], 1) - torch.tensor(row["logprobs"][1:]))[sampled]
        .abs()
        .max()
        for name in (model, scripted["model.name"])
    ]
    assert errors[0] < 1e-4 < 1e-2 < errors[1]


@pytest.mark.slow
async def test_a_run_that_is_killed_in_mid_checkpoint_resumes_from_the_one_before(joined, tmp_path, unrepeated):
    settings = unrepeated | {"run.steps": 8, "checkpoint.every": 1, "engine.latency": 0.3, "pool.workers": 1}
    with Run(tmp_path, "train", settings=settings) as run:
        await eventually(lambda: run.events("checkpoint_saved"), 180)
        await eventually(lambda: freeze_in_mid_checkpoint(run), 180, every=0.001)
        kill_at_once(run.processes())
    assert any(run.dir.glob("checkpoints/.partial-*"))
    saved = max(int(path.name.removeprefix("step-")) for path in run.dir.glob("checkpoints/step-*"))

    Run(tmp_path, "train", settings=settings).finish()
    assert run.events("run_started")[1]["step"] == saved < 8
    assert sorted(path.name for path in run.dir.glob("checkpoints/*")) == ["step-000007", "step-000008"]
    assert_each_task_once(run, 8)


@pytest.mark.exhaustive  # In CI, the test above, the soak and test_cluster.py kill the same processes.
async def test_a_run_survives_the_killing_of_sandboxes_a_worker_an_engine_a_learner_and_its_driver(
    tmp_path, unrepeated, sandloop
):
    settings = unrepeated | {"run.steps": 16, "checkpoint.every": 3, "engine.latency": 0.6}
    settings |= {"learner.count": 2, "pool.workers": 2}
    with Run(tmp_path, "train", settings=settings) as run:
        await eventually(lambda: steps_done(run) >= 1, 180)
        run_id = run.events("run_started")[0]["run_id"]
        signal_all(await eventually(lambda: processes_of_sandboxes(run_id)), signal.SIGKILL)
        os.kill(run.events("worker_started")[0]["pid"], signal.SIGKILL)
        await eventually(lambda: steps_done(run) >= 3, 180)
        actor(run, "engine 0").kill()
        (replaced,) = await eventually(lambda: run.events("engine_replaced"), 180)
        await eventually(lambda: steps_done(run) >= 7, 180)
        actor(run, "learner 1").kill()
        await eventually(lambda: len(run.events("run_started")) == 2, 180)
        await eventually(lambda: freeze_in_mid_checkpoint(run), 180, every=0.001)
        run.process.kill()
        kill_at_once(run.processes())
    assert replaced["version"] >= 3 and any(run.dir.glob("checkpoints/.partial-*"))

    last = Run(tmp_path, "train", settings=settings).finish()
    assert "Going on with" in run.stderr and "Going on with" in last.stderr
    (failures,) = sandloop.json("failures", run.dir)["runs"]
    assert failures["episodes"] + failures["cancelled"] == len(run.episodes("*")) < len(run.events("episode_ended"))
    starts, saves = run.events("run_started"), run.events("checkpoint_saved")
    last_saved = [max(save["step"] for save in saves if save["time"] < start["time"]) for start in starts[1:]]
    assert [start["step"] for start in starts[1:]] == last_saved and len(last_saved) == 2 and last_saved[0] >= 6
    assert sorted(path.name for path in run.dir.glob("checkpoints/*")) == ["step-000015", "step-000016"]
    assert_each_task_once(run, 16)
    for step in range(1, 17):
        assert min(v for row in run.episodes(f"step-{step:06}") for v in row["versions"] if v >= 0) >= step - 5


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_the_reason_and_keeps_the_last_checkpoint(root_user, tmp_path, scripted):
    settings = scripted | {"run.steps": 1, "eval.every": 0}
    first = Run(tmp_path, "train", settings=settings).finish()
    size = sum(path.stat().st_size for path in first.dir.glob("checkpoints/step-*/**/*"))
    # The checkpoints move to a file system with no room for a second, in a mount namespace of the run's own.
    script = f"""cp -a run/checkpoints kept; mount -t tmpfs -o size={size * 3 // 2} none run/checkpoints
        cp -a kept/. run/checkpoints; "$@" || status=$?; ls -A run/checkpoints; exit ${{status:-0}}"""
    program = ["unshare", "--mount", "sh", "-ec", script, "sh", SANDLOOP]
    run = Run(tmp_path, "train", settings=settings | {"run.steps": 2}, program=program).finish()
    assert "checkpoint of step 2 is skipped: it needs" in run.stderr and "The last one is of step 1" in run.stderr
    assert run.stdout.split()[-2:] == [str(run.dir / "models/step-2"), "step-000001"]

    # A first checkpoint has none before it by which to judge its size.
    subprocess.run(["rm", "-r", tmp_path / "run", tmp_path / "kept"], check=True)
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    program[4] = script.replace(f"size={size * 3 // 2}", f"size={size // 2}")
    run = Run(tmp_path, "train", settings=settings, program=program).finish(1)
    assert "checkpoint of step 1 cannot be written: the disk of" in run.stderr and "Traceback" not in run.stderr
    assert set(run.stdout.split()) - {"start"} == {"none-yet"} and (run.dir / "models/step-1").is_dir()
