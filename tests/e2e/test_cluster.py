import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.tasks.builtin import BUILT_IN
from tests.conftest import ROOT
from tests.support.runs import flags, json_lines
from tests.support.tasks import write_files, write_rows


def write_as_tmax(folder, tasks):
    for task in tasks:
        files = {path.replace("seeds/", "environment/seeds/"): file.data for path, file in task.files.items()}
        write_files(folder / "task-data" / task.id, files)
    rows = ({"messages": task.messages, "env_config": {"task_id": task.id, "max_steps": 1}} for task in tasks)
    return write_rows(folder / "rows.jsonl", *rows)


@pytest.mark.slow
def test_a_submitted_job_trains_on_two_nodes_of_which_one_sees_neither_tasks_nor_run(root_user, tmp_path, smollm):
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    hidden = tmp_path / "first-node-only"
    settings = {"tasks.path": write_as_tmax(hidden, BUILT_IN["shell"](False)[:64]), "run.dir": hidden / "run"}
    settings |= {"pool.workers": 4, "learner.count": 2, "eval.every": 0}
    env = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "HF_HUB_OFFLINE": "1"}
    private = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    twice = ["sh", "-c", '"$@" --run.steps 1 && "$@" --run.steps 2', "sh", "sandloop", "train", "quickstart"]
    job = ["bash", ROOT / "tests/support/two_nodes.sh", hidden, *twice, *flags(settings)]
    done = subprocess.run(
        [*private, *job], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=550, check=False
    )
    assert done.returncode == 0 and "Trained 2 steps" in done.stdout, done.stdout + done.stderr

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
