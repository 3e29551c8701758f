"""The package as a user gets it: in an empty virtual environment, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support.runs import Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
CLEAN = {"PYTHONPATH": ""}


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, env=os.environ | CLEAN, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    call(sys.executable, "-m", "venv", folder / "venv")
    call(folder / "venv/bin/pip", "install", "--no-compile", *folder.glob("*.whl"))
    yield folder / "venv"
    shutil.rmtree(folder)


def test_the_quick_start_from_a_wheel_raises_held_out_reward_by_0_4(tmp_path, venv, smollm, bubblewrap):
    run = Run(tmp_path, "train", "quickstart", "--json", program=[venv / "bin/sandloop"], env=CLEAN).finish(
        seconds=1500
    )
    assert run.result["held_out_after"] - run.result["held_out_before"] >= 0.4
    assert run.events("worker_started")[0]["backend"] == "bubblewrap"


def test_the_quick_start_runs_from_a_git_url_without_bubblewrap_or_a_compiler(tmp_path, venv, smollm, nono):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of sandloop is not a git checkout")
    call(venv / "bin/pip", "install", "--force-reinstall", "--no-deps", f"git+file://{ROOT}")
    short = {"run.steps": 1, "tasks.limit": 8, "eval.samples": 1}
    env = CLEAN | {"PATH": str(venv / "bin")}
    run = Run(tmp_path, "train", "quickstart", settings=short, program=[venv / "bin/sandloop"], env=env).finish()
    assert run.events("worker_started")[0]["backend"] == "nono" and run.metrics[1]["optim/grad_norm"] > 0
