import subprocess
import sys

import pytest

from tests.support.runs import Run
from tests.support.tasks import MBPP_ROW, write_files, write_rows, write_task_folders

HEAVY = {"torch", "ray", "transformers", "deepspeed", "vllm", "wandb"}
NOTING_IMPORTS = (sys.executable, "-X", "importtime", "-m", "sandloop")


def imported(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines() if line.startswith("import time:")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train quickstart --pool.sise 4", "pool.sise: no such setting. Did you mean pool.size?"),
        ("train quickstart --pool.size 0", "pool.size: should be greater than or equal to 1"),
        ("train quickstart --run.steps many", "run.steps: should be a valid integer, not 'many'"),
        ("train quickstart --run.steps", "--run.steps needs a value"),
        ("train quickstart --rollout.temperature 0", "rollout.temperature: must be above 0"),
        ("train quickstart --tasks.path empty.jsonl", "empty.jsonl: holds no tasks"),
        ("train quickstart --tasks.path cut.jsonl", "cut.jsonl line 2: not valid JSON"),
        ("train quickstart --tasks.path code.jsonl --env.kind terminal", "task 7 is for code"),
        ("train quickstart --tasks.path imaged", "Task task-0 needs a container image"),
        ("train quickstart --env.kind my.module:Env", "env.kind: cannot load my.module:Env"),
        ("train quickstart --model.name ./nowhere", "model.name: ./nowhere: no such folder"),
        ("train quickstart --env.kind builtins:str", "but it has no lowest_reward"),
        ("train quickstart --tasks.path code.jsonl --env.rewards shaped --grpo.advantage maxrl", "rewards down to -1"),
        ("train quikstart", "quikstart: no such file, and no such built-in recipe"),
        ("train --tasks.path code.jsonl", "model.name: not set"),
        ("eval quickstart --eval.path nowhere.jsonl", "nowhere.jsonl: no such file or folder"),
        ("check cut.jsonl", "cut.jsonl line 2"),
        ("play code.jsonl --task 77", "there is no task 77. Did you mean 7?"),
        ("play code.jsonl -c ls", "takes --answer FILE"),
        ("play code.jsonl --answer nowhere.py", "--answer: nowhere.py: No such file"),
        ("trian", "invalid choice: 'trian'"),
    ],
)
def test_bad_input_gets_status_2_and_one_line_before_ray_is_even_imported(tmp_path, arguments, message):
    write_files(tmp_path, {"empty.jsonl": "", "cut.jsonl": '\n{"prompt": "', "imaged/task-0/image.txt": "debian"})
    write_task_folders(tmp_path / "imaged")
    write_rows(tmp_path / "code.jsonl", MBPP_ROW)
    run = Run(tmp_path, *arguments.split(), program=NOTING_IMPORTS).finish(2)
    (line,) = [line for line in run.stderr.splitlines() if not line.startswith("import time:")]
    assert message in line and not run.stdout and not imported(run.stderr) & HEAVY and not run.dir.exists()


@pytest.mark.parametrize(
    "arguments", ["--help", "train --help", "train quickstart --dry-run", "eval quickstart --dry-run"]
)
def test_help_and_dry_runs_import_neither_torch_nor_ray(tmp_path, arguments):
    run = Run(tmp_path, *arguments.split(), program=NOTING_IMPORTS).finish()
    assert run.stdout and "orchestrator.cli.main" in imported(run.stderr) and not imported(run.stderr) & HEAVY


def test_importing_sandloop_loads_neither_torch_nor_ray():
    code = f"import sandloop, sys; print({HEAVY!r} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_a_dry_run_says_that_it_leaves_a_hub_dataset_unread(tmp_path):
    settings = {"tasks.path": "nobody/no-dataset"}
    run = Run(tmp_path, "train", "quickstart", "--dry-run", settings=settings, env={"HF_HUB_OFFLINE": "1"}).finish()
    assert "nobody/no-dataset is no file or folder" in run.stderr
    assert "tasks to train on" not in run.stdout


def test_a_dry_run_prints_the_settings_by_section_and_writes_nothing(tmp_path):
    run = Run(tmp_path, "train", "--grpo.async_steps=2", "quickstart", "--dry-run", "--json").finish()
    assert (run.result["grpo"]["max_staleness"], run.result["env"]["kind"]) == (8, "terminal") and not run.dir.exists()


def test_an_earlier_run_is_never_overwritten(tmp_path):
    write_files(tmp_path / "run", {"models/step-3/config.json": "{}", "metrics.jsonl": "kept"})
    assert "holds an earlier run" in Run(tmp_path, "train", "quickstart").finish(2).stderr
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "kept"
