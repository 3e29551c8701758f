import os
import subprocess
import sys

import pytest

from tests.support.tasks import MBPP_ROW, write_files, write_rows, write_task_folders

HEAVY = {"torch", "ray", "transformers", "deepspeed", "vllm", "wandb"}
BAD_INPUT = [
    ("train quickstart --pool.sise 4", "pool.sise: no such setting. Did you mean pool.size?"),
    ("train quickstart --pool.size 0", "pool.size: should be at least 1"),
    ("train quickstart --run.steps many", "run.steps: should be a whole number, not 'many'"),
    ("train quickstart --run.steps", "--run.steps needs a value"),
    ("train quickstart --rollout.temperature 0", "rollout.temperature: must be above 0"),
    ("train quickstart --tasks.path empty.jsonl", "empty.jsonl: holds no tasks"),
    ("train quickstart --tasks.path cut.jsonl", "cut.jsonl line 2: not valid JSON"),
    ("train quickstart --tasks.path null.jsonl", 'null.jsonl line 1: "text" is empty or null'),
    ("train quickstart --tasks.path null.jsonl --env.reward json:loads", "fill in any column that is null"),
    ("train quickstart --tasks.path code.jsonl --env.kind terminal", "task 7 is for code"),
    ("train quickstart --tasks.path imaged/task-0 --sandbox.backend nono", "Task task-0 needs a container image"),
    ("train quickstart --env.kind my.module:Env", "env.kind: cannot load my.module:Env"),
    ("train quickstart --model.name ./nowhere", "model.name: ./nowhere: no such folder"),
    ("train quickstart --env.kind builtins:str", "but it has no lowest_reward"),
    ("train quickstart --tasks.path code.jsonl --env.code_rewards shaped --grpo.advantage maxrl", "rewards down to -1"),
    ("train quikstart", "quikstart: no such file, and no such built-in recipe"),
    ("train --tasks.path code.jsonl", "model.name: not set"),
    ("eval quickstart --eval.path nowhere.jsonl", "nowhere.jsonl: no such file or folder"),
    ("check cut.jsonl", "cut.jsonl line 2"),
    ("play code.jsonl --task 77", "there is no task 77. Did you mean 7?"),
    ("play code.jsonl -c ls", "takes --answer FILE"),
    ("play code.jsonl --answer nowhere.py", "--answer: nowhere.py: No such file"),
    ("trian", "invalid choice: 'trian'"),
    ("train quickstart --seed 1", "unrecognized arguments: --seed 1. Did you mean --run.seed?"),
    ("train imaged", "imaged is a folder, not a TOML file. For tasks, pass --tasks.path imaged"),
    ("train quickstart --tasks.limit 1.0", "tasks.limit: should be 1 for one task, or unset for all"),
    ("train quickstart --env.reward brevity", "env.reward: should be package.module:name"),
    ("train quickstart --env.reward json:reward", "json/__init__.py; if you meant another, rename yours"),
    ("train quickstart --env.reward json:lods", "Did you mean json:loads?"),
    ("train quickstart --tasks.path tsks", "tsks: no such file or folder. Paths to tasks start at the current folder"),
    ("train quickstart --images.substitute base.tar", 'a table of keys and values, such as {"key" = "value"}'),
    ("train quickstart --env.kind guess.py:Guess", "Name the module without .py"),
    ("train quickstart --env.kind asyncio:wait_for", "must take task, sandbox and generate"),
    ("train quickstart --env.kind shutil:copytree", "must be an async function"),
    ("loadtest --episodes 0", "error: --episodes: should be"),
    ("loadtest --think soon", "error: --think: should be"),
    ("loadtest --max-failure-rate 2", "error: --max-failure-rate: should be"),
]
# Prints each command's status, and then the packages that are loaded.
IN_ONE_PROCESS = """
import os, sys
from sandloop.orchestrator.cli.main import main

stdout = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.argv[1:]:
    try:
        print(main(line.split()), end=" ", file=stdout)
    except SystemExit as exit:
        print(exit.code, end=" ", file=stdout)
print("\\n", *sys.modules, file=stdout, flush=True)
"""


def statuses_and_modules(folder, *lines):
    done = subprocess.run(
        [sys.executable, "-c", IN_ONE_PROCESS, *lines], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    statuses, modules = done.stdout.splitlines()
    return [*map(int, statuses.split())], set(modules.split())


@pytest.fixture
def files(tmp_path):
    write_files(tmp_path, {"empty.jsonl": "", "cut.jsonl": '\n{"prompt": "', "imaged/task-0/image.txt": "debian"})
    write_task_folders(tmp_path / "imaged")
    write_rows(tmp_path / "code.jsonl", MBPP_ROW)
    write_rows(tmp_path / "null.jsonl", {"text": None, "test_list": ["assert f()"]})
    return tmp_path


@pytest.mark.parametrize(("arguments", "message"), BAD_INPUT)
def test_bad_input_gets_status_2_and_one_line(files, sandloop, arguments, message):
    (line,) = sandloop.error(*arguments.split()).splitlines()
    assert message in line and not (files / "runs").exists()


def test_bad_input_and_dry_runs_import_neither_torch_nor_ray(files):
    fine = ["train quickstart --dry-run", "eval quickstart --dry-run"]
    statuses, modules = statuses_and_modules(files, *fine, *(arguments for arguments, _ in BAD_INPUT))
    assert statuses == [0, 0] + [2] * len(BAD_INPUT) and "pydantic" in modules and not modules & HEAVY


def test_help_imports_no_library(tmp_path):
    statuses, modules = statuses_and_modules(tmp_path, "--help", "train --help", "launch beaker --help")
    assert statuses == [0, 0, 0] and "argparse" in modules and not modules & {*HEAVY, "pydantic", "numpy"}


def test_importing_sandloop_loads_neither_torch_nor_ray():
    code = f"import sandloop, sys; print({HEAVY!r} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_a_dry_run_says_that_it_leaves_a_hub_dataset_unread(tmp_path):
    command = [
        sys.executable,
        "-m",
        "sandloop",
        "train",
        "quickstart",
        "--dry-run",
        "--tasks.path",
        "nobody/no-dataset",
    ]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert "nobody/no-dataset is no file or folder" in done.stderr
    assert "[run]" in done.stdout and "tasks to train on" not in done.stdout


def test_a_dry_run_prints_the_settings_by_section_and_writes_nothing(tmp_path, sandloop):
    settings = sandloop.json("train", "--grpo.async_steps=2", "quickstart", "--dry-run")
    assert (settings["grpo"]["max_staleness"], settings["env"]["kind"]) == (8, "terminal") and not any(
        tmp_path.iterdir()
    )


def test_an_earlier_run_is_never_overwritten(tmp_path, sandloop):
    write_files(tmp_path / "run", {"models/step-3/config.json": "{}", "metrics.jsonl": "kept"})
    assert "holds an earlier run" in sandloop.error("train", "quickstart", "--run.dir", "run")
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "kept"
