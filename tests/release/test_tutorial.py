"""docs/tutorial.md, by its own blocks."""

import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import ROOT, SMOLLM
from tests.support.clients import until
from tests.support.launching import private
from tests.support.ordinary_user import USER, ordinary_user
from tests.support.pages import adding, path_with, script_of
from tests.support.runs import Run, RunFolder
from tests.support.tasks import fenced

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/tutorial.md").read_text()
BEFORE_THE_CLUSTER, _, ON_THE_CLUSTER = PAGE.partition("## Move to a cluster")
FIRST = "tutorial/runs/first"


def assert_it_resumed_after_the_kill(run):
    first, raised, resumed = (event["step"] for event in run.events("run_started"))
    assert (first, raised, resumed) == (0, 10, 12) and len(run.events("run_ended")) == 2
    assert [row["training_step"] for row in run.metrics] == list(range(15))


def test_each_step_works_with_a_scripted_policy(joined, bubblewrap, base_tar, tiny_model, tmp_path):
    """No Ray is started here, so each launch stops at its dry run."""
    images = {"images.substitute": {"debian:12-slim": str(base_tar)}, "images.cache_dir": tmp_path / "cache"}
    policy = {"engine.kind": "scripted", "rollout.turn_tokens": 64, "eval.samples": 1}
    right = {"engine.script": [fenced("cd /app && wc -l fruit.txt")]}
    commands = [fenced(f"{command} *.txt") for command in ("wc -l", "wc -w", "head -n 1", "tail -n 1")]
    training = policy | {"engine.script": [commands], "model.name": tiny_model, "grpo.prompts_per_step": 1}
    # The run that is to be killed must not end between two looks at its folder.
    slowly = f"[[ $* != *--run.steps* ]] || ! mkdir {tmp_path}/once 2>/dev/null || {adding({'engine.latency': 2})}"
    cases = {
        "train": f"{adding(training)}; {slowly}",
        "check": adding(images),
        "eval": adding(images | policy | right),
        "launch": 'set -- "$@" --dry-run',
    }
    path = path_with(tmp_path / "bin", cases, ray='[ "$1" != start ] || exec sleep 600', curl=":")
    run = Run(tmp_path, program=["bash", "-c", script_of(PAGE)], env={"PATH": path}, run_dir=FIRST).finish()

    assert "on 25 tasks for with_examples:WithExamples, with 16 held out" in run.stderr
    assert_it_resumed_after_the_kill(run)
    solutions = {"count": "wc -l", "lines": "wc -l", "words": "wc -w", "first": "head", "last": "tail"}
    episodes = run.episodes("step-*")
    assert {row["reward"] for row in episodes} == {0, 1}
    for row in episodes:
        assert row["reward"] == row["turns"][0]["command"].startswith(solutions[row["task_id"].split("-")[0]])
    (evaluation,) = run.dir.glob("evals/*")
    assert [row["reward"] for row in RunFolder(evaluation).episodes("eval-*")] == [1]
    assert (run.dir / "report.html").exists() and "Qwen/Qwen3.5-4B" in run.stdout
    until(lambda: not run.processes(), seconds=30)


@pytest.fixture
def as_a_new_user(root_user, smollm, base_tar, tmp_path):
    """Runs a page as it stands, without root or a network. The user has only the model and a base image."""
    from huggingface_hub.constants import HF_HUB_CACHE

    with ordinary_user() as (prefix, home):
        model = f"models--{SMOLLM.replace('/', '--')}"
        shutil.copytree(Path(HF_HUB_CACHE, model), home / ".cache/huggingface/hub" / model, symlinks=True)
        base = shutil.copy(base_tar, home)
        path = path_with(home / "bin", {"check | eval": adding({"images.substitute": {"debian:12-slim": base}})})
        for file in home.rglob("*"):
            shutil.chown(file, USER, USER)
        on_loopback = private("sh", "-ec", 'ip link set lo up; exec "$@"', "sh")
        variables = ["env", "-i", f"PATH={path}", f"PYTHONPATH={ROOT}", "HF_HUB_OFFLINE=1"]

        def follow(page, run_dir):
            program = [*on_loopback, *variables, *prefix, "bash", "-c", f"cd\n{script_of(page)}"]
            return Run(tmp_path, program=program, run_dir=home / run_dir).finish()

        yield follow


@pytest.mark.exhaustive
def test_the_reward_rises_for_an_ordinary_user(as_a_new_user):
    run = as_a_new_user(BEFORE_THE_CLUSTER, FIRST)
    held_out = {row["training_step"]: row["eval/scores"] for row in run.metrics if "eval/scores" in row}
    assert held_out[10] > held_out[0] + 0.25
    assert_it_resumed_after_the_kill(run)


@pytest.mark.exhaustive
def test_an_ordinary_user_trains_on_a_cluster_of_one_machine(as_a_new_user):
    preparation = re.split(r"```sh\nsandloop train", PAGE)[0]
    run = as_a_new_user(preparation + ON_THE_CLUSTER, "sandloop-runs/on-ray")
    assert [row["training_step"] for row in run.metrics] == [0, 1, 2]
    assert (run.dir / "models/step-2").is_dir()
