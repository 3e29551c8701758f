"""Each project of docs/examples, in a copy, by the commands of its README."""

import contextlib
import json
import re
import shutil
import sys

import httpx
import pytest
import torch

from sandloop.actors.process import reserved_port
from tests.conftest import ROOT, SMOLLM
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.pages import adding, path_with, script_of
from tests.support.runs import SANDLOOP, Run, RunFolder
from tests.support.services.trainable_vllm import wait_until_up
from tests.support.tasks import fenced

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "docs/examples"
# The policy's replies, and what they earn on each task.
SCRIPTED = {
    "own-tasks": ([fenced("touch todo.md; wc -l fruit.txt")], {"count": 1, "create": 1, "delete": 0}),
    "own-environment": (
        [fenced("wc -l *.txt"), fenced("tail -n 1 *.txt")],
        {"lines": 1, "words": 0, "first": 0, "last": 0.5},
    ),
    "agent-cli": ([fenced("false"), fenced("mv draft.txt final.txt")], {"rename": 1, "empty": 0}),
    "maths": (["It is \\boxed{12}."], [1, 1, 0, 0, 0, 0]),
}


def follow_the_readme(name, tmp_path, cases=(), replacements=()):
    copy = shutil.copytree(EXAMPLES / name, tmp_path / name)
    for file in (*copy.glob("*.toml"), copy / "README.md"):
        text = file.read_text()
        for old, new in dict(replacements).items():
            text = re.sub(rf"(?<![\w/]){re.escape(old)}\b", str(new), text)
        file.write_text(text)
    program = ["bash", "-c", script_of((copy / "README.md").read_text())]
    path = path_with(tmp_path / "bin", dict(cases))
    return Run(copy, program=program, env={"PATH": path}, run_dir=f"runs/{name}").finish()


def test_each_example_is_tested_and_its_links_lead_somewhere():
    # tests/actors/sandboxes/test_own_backend.py runs the backend.
    assert {path.name for path in EXAMPLES.iterdir()} == {*SCRIPTED, "http-trainer", "acme_backend.py"}
    for page in EXAMPLES.glob("*/README.md"):
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#]+)", page.read_text()))


@pytest.mark.parametrize("name", SCRIPTED)
def test_an_example_gives_a_scripted_policy_its_rewards(name, joined, bubblewrap, tmp_path):
    """To start no learner, `train` is a dry run, and then an evaluation with the same settings."""
    script, expected = SCRIPTED[name]
    policy = {"engine.kind": "scripted", "engine.script": script, "rollout.turn_tokens": 64}
    cases = {
        "train": f'{SANDLOOP} "$@" --dry-run; set -- eval "${{@:2}}"; {adding(policy)}',
        "play": 'exec > played.json; set -- "$@" --json',
    }
    run = follow_the_readme(name, tmp_path, cases)
    (evaluation,) = run.dir.glob("evals/*")
    episodes = {row["task_id"]: row for row in RunFolder(evaluation).episodes("eval-*")}
    rewards = {task: row["reward"] for task, row in sorted(episodes.items())}
    assert (rewards if isinstance(expected, dict) else list(rewards.values())) == expected
    if name != "agent-cli":
        played = json.loads((tmp_path / name / "played.json").read_text())
        assert played["reward"] == (0.5 if name == "own-environment" else 1)
    if name == "own-environment":
        assert dict(episodes["last"]["reward_parts"]) == {"solved": 1, "tries": 2}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SCRIPTED)
def test_an_example_trains_the_real_model(name, bubblewrap, smollm, tmp_path):
    run = follow_the_readme(name, tmp_path)
    assert any(row.get("optim/grad_norm") for row in run.metrics) and (run.dir / "models/step-3").is_dir()
    assert not any(row["reward"] is None for row in run.episodes("*"))


@pytest.mark.parametrize("model", ["tiny_model", pytest.param("smollm", marks=pytest.mark.exhaustive)])
def test_the_http_trainer_takes_its_steps(model, request, joined, bubblewrap, tmp_path):
    """tests/e2e/test_clients.py compares this trainer's log-probabilities with those that it is served."""
    model = request.getfixturevalue(model)
    with contextlib.ExitStack() as stack:
        ports = {port: stack.enter_context(reserved_port()) for port in ("8000", "8700")}
        run = follow_the_readme("http-trainer", tmp_path, replacements=ports | {SMOLLM: model})
    steps = [json.loads(rewards) for rewards in re.findall(r"step \d: rewards (.*)", run.stdout)]
    assert [len(rewards) for rewards in steps] == [8, 8]
    assert all(torch.isfinite(weight).all() for weight in plain_model(tmp_path / "http-trainer/trained").parameters())


def test_the_cpu_server_gives_the_log_probabilities_of_its_latest_weights(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with reserved_port() as port:
        program = ["sh", "-c", f"exec {sys.executable} {EXAMPLES}/http-trainer/cpu_server.py {tiny_model} {port}"]
        with Run(tmp_path, program=program), httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            wait_until_up(f"http://127.0.0.1:{port}")
            http.post("/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": other}})
            body = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0.7, "top_k": 0}
            event = http.post("/v1/completions", json=body).text.splitlines()[0]
    (choice,) = json.loads(event.removeprefix("data: "))["choices"]
    expected = plain_logprobs(plain_model(other), [5, 6, 7, *choice["token_ids"]], 0.7)[2:]
    assert len(expected) == 6 and choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
