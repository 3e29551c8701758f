"""The real SDK, against a stand-in server."""

import contextlib
import json
import os
import re
import subprocess

import pytest

from tests.support.runs import SANDLOOP
from tests.support.services.wandb import Wandb

pytest.importorskip("wandb_workspaces", reason="wandb-workspaces is not installed")


@pytest.fixture
def server():
    with contextlib.closing(Wandb(projects={("me", "sandloop"), ("team", "agents")})) as server:
        yield server


@pytest.fixture
def dashboard(server, tmp_path):
    def run(*arguments, status=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        done = subprocess.run(
            [SANDLOOP, "dashboard", "--json", *arguments],
            env=inherited | server.variables(tmp_path) | variables,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


def test_the_view_starts_with_pool_saturation_and_can_be_replaced(server, dashboard):
    url = dashboard()[0]["url"]
    (view,) = server.views.values()
    assert url.startswith(f"{server.url}/me/sandloop?nw=") and view["displayName"] == "sandloop"
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    names = ["Pool saturation", "Reward", "Failures and recoveries", "Time by stage", "Cost", "Learner"]
    assert [section["name"] for section in sections] == names
    assert {panel["config"]["xAxis"] for section in sections for panel in section["panels"]} == {"training_step"}
    pool, curve = (section["panels"][0]["config"] for section in sections[:2])
    metrics = ["pool/code/in_use", "pool/my-env/size", "pool/code/waiting", "x/pool/code/size"]
    assert pool["useMetricRegex"] and [name for name in metrics if re.search(pool["metricRegex"], name)] == metrics[:2]
    assert curve["metrics"] == ["val/avg_group_performance_pre_filter"]

    view["spec"] = view["spec"].replace("Pool saturation", "An older section")
    assert dashboard("--replace", url)[0]["url"] == url
    (view,) = server.views.values()
    assert "Pool saturation" in view["spec"] and "An older section" not in view["spec"]


@pytest.mark.slow
def test_the_config_says_where_and_each_refusal_is_one_message(server, dashboard, tmp_path):
    (tmp_path / "run.toml").write_text("[wandb]\nentity = 'team'\nproject = 'agents'\n")
    assert "/team/agents?" in dashboard("run.toml", "--name", "ours")[0]["url"]
    assert "project not found" in dashboard("--wandb.project", "other", status=1)[0]["error"]
    assert "--replace: " in dashboard("--replace", f"{server.url}/me/sandloop?nw=gone", status=2)[0]["error"]
    assert "WANDB_API_KEY" in dashboard(status=2, WANDB_API_KEY="")[0]["error"]
    result, stderr = dashboard(status=2, WANDB_API_KEY="w" * 40)
    assert "WANDB_API_KEY" in result["error"] and "w" * 40 not in stderr and len(server.views) == 1


def test_a_dry_run_needs_no_account(sandloop):
    assert sandloop.text("dashboard", "--dry-run").startswith("Pool saturation\n  Slots in use")
