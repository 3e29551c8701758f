import re
import subprocess
import sys

from orchestrator.config import load_config
from tests.conftest import ROOT
from tests.support.runs import Run
from tests.support.tasks import write_task_folders


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_settings_page_is_up_to_date():
    page = subprocess.run(
        [sys.executable, ROOT / "scripts/settings_reference.py"], capture_output=True, text=True, check=True
    )
    assert page.stdout == (ROOT / "docs/settings.md").read_text()


def test_the_example_config_loads(tmp_path):
    (tmp_path / "example.toml").write_text(example("runs.md", "toml"))
    assert load_config(tmp_path / "example.toml").env.rewards == "shaped"


def test_the_example_environment_runs_from_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text(example("tasks.md", "python"))
    settings = {"env.kind": "mine:succeeds", "tasks.path": write_task_folders(tmp_path / "tasks"), "eval.samples": 8}
    run = Run(
        tmp_path,
        "eval",
        "--json",
        settings=settings | {"engine.kind": "scripted", "engine.script": [["true", "false"]]},
    )
    assert run.finish().result["excluded"] == 0 and 0 < run.result["mean_reward"] < 1
