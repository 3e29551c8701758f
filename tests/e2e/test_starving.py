"""Sandboxes that really lack CPU: the whole run is held to one core."""

import os

import pytest

from tests.support.runs import SANDLOOP, Run
from tests.support.tasks import SUBMIT, fenced, write_task_folders

# A quarter of the deadline when alone, and four times the deadline among sixteen.
WORK = fenced("python3 -Sc $'import time\\nwhile time.process_time() < 0.5: pass' && echo 42 > answer")


@pytest.mark.slow
@pytest.mark.parametrize("tries", [1, 3], ids=["one timeout", "the breaker"])
def test_sandboxes_starved_of_cpu_are_excluded_and_never_penalised(tmp_path, tries):
    settings = {"tasks.path": write_task_folders(tmp_path / "tasks", count=16), "eval.samples": 1, "pool.size": 16}
    settings |= {"engine.kind": "scripted", "engine.script": [WORK] * tries + [fenced(SUBMIT)], "engine.latency": 1}
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), SANDLOOP]
    with Run(tmp_path, "eval", "--json", settings=settings | {"env.command_timeout": 2}, program=one_core) as run:
        run.process.wait(300)
    rewards = [task["mean_reward"] for task in run.result["tasks"]]
    assert set(rewards) <= {None, 1} and rewards.count(None) >= 8 and "Excluded starved" in run.stderr
