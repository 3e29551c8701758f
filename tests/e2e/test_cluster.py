import contextlib
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from orchestrator.tasks.builtin import BUILT_IN
from tests.conftest import ROOT
from tests.support.history import assert_each_task_once
from tests.support.processes import eventually, kill_at_once
from tests.support.runs import RunFolder, flags, json_lines
from tests.support.tasks import write_files, write_rows, write_task_folders


def write_as_tmax(folder, tasks):
    for task in tasks:
        files = {path.replace("seeds/", "environment/seeds/"): file.data for path, file in task.files.items()}
        write_files(folder / "task-data" / task.id, files)
    rows = ({"messages": task.messages, "env_config": {"task_id": task.id, "max_steps": 1}} for task in tasks)
    return write_rows(folder / "rows.jsonl", *rows)


@contextlib.contextmanager
def job_on_two_nodes(hidden, *command):
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    env = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "HF_HUB_OFFLINE": "1"}
    private = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    job = [*private, "bash", ROOT / "tests/support/two_nodes.sh", hidden, *command]
    log = hidden.parent / "job.log"
    with log.open("w") as out, subprocess.Popen(job, cwd=hidden.parent, env=env, stdout=out, stderr=out) as process:
        try:
            yield psutil.Process(process.pid)
            assert process.wait(550) == 0, log.read_text()
        finally:
            process.kill()


def second_node(job):
    """Its Ray processes, which are those of the job in the second network namespace."""
    nodes, raylets = defaultdict(list), {}
    for process in job.children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            nodes[namespace := os.readlink(f"/proc/{process.pid}/ns/net")].append(process)
            raylets |= {namespace: process} if process.name() == "raylet" else {}
    (second,) = raylets.keys() - {os.readlink(f"/proc/{job.pid}/ns/net")}
    return nodes[second]


@pytest.mark.slow
def test_a_submitted_job_trains_on_two_nodes_of_which_one_sees_neither_tasks_nor_run(root_user, tmp_path, smollm):
    hidden = tmp_path / "first-node-only"
    settings = {"tasks.path": write_as_tmax(hidden, BUILT_IN["shell"](False)[:64]), "run.dir": hidden / "run"}
    settings |= {"pool.workers": 4, "learner.count": 2, "eval.every": 0}
    twice = ["sh", "-c", '"$@" --run.steps 1 && "$@" --run.steps 2', "sh", "sandloop", "train", "quickstart"]
    with job_on_two_nodes(hidden, *twice, *flags(settings)):
        pass
    assert "Trained 2 steps" in (tmp_path / "job.log").read_text()

    events = json_lines(hidden / "run" / "events.jsonl")
    remote = {e["worker"] for e in events if e["event"] == "worker_started" and e["host"] == "second"}
    ran_there = {e["episode_id"] for e in events if e["event"] == "sandbox_created" and e["worker"] in remote}
    rewards = {e["reward"] for e in events if e["event"] == "episode_ended" and e["episode_id"] in ran_there}
    assert 0 < len(remote) < 4 and rewards == {0, 1}
    assert json_lines(hidden / "run" / "metrics.jsonl")[-1]["optim/grad_norm"] > 0
    # The job ran twice, so one rank's checkpoint went to the driver and came back.
    assert [e["step"] for e in events if e["event"] == "run_started"] == [0, 1]
    assert {e["host"] == "second" for e in events if "learner" in e.get("actor", "")} == {True, False}
    assert (hidden / "run" / "models" / "step-2" / "model.safetensors").stat().st_size > 500_000_000


@pytest.mark.slow
async def test_a_run_survives_the_killing_of_a_node_with_its_learner_and_workers(root_user, tmp_path, scripted):
    (hidden := tmp_path / "first-node-only").mkdir()
    run = RunFolder(hidden / "run")
    settings = scripted | {"tasks.path": write_task_folders(hidden / "tasks", count=100), "run.dir": run.dir}
    settings |= {"run.steps": 8, "checkpoint.every": 2, "eval.every": 0, "engine.latency": 0.6}
    settings |= {"pool.workers": 4, "learner.count": 2}
    with job_on_two_nodes(hidden, "sandloop", "train", *flags(settings)) as job:
        await eventually(lambda: len(run.metrics) >= 3, 400)
        kill_at_once(second_node(job))
    first, *_, again = run.events("run_started")
    starts = run.events("actor_started")
    there = {event["actor"].split()[0] for event in starts if event["host"] == "second"}
    assert {"learner", "env"} <= there and (first["step"], again["step"] >= 2) == (0, True)
    assert not [event for event in starts if event["host"] == "second" and event["time"] > again["time"]]
    assert_each_task_once(run, 8)
