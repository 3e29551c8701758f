import json
import re
import subprocess

import pytest

from tests.support.runs import SANDLOOP
from tests.support.tasks import (
    GRADE_AT_FIXED_PATHS,
    HUMANEVAL_ROW,
    MBPP_ROW,
    write_files,
    write_rows,
    write_task_folders,
)

HARBOR = {
    "instruction.md": "Copy the input to answer.",
    "task.toml": 'version = "1.0"\r\n[verifier]\r\ntimeout_sec = 60\r\n',
    "environment/Dockerfile": "FROM debian\nWORKDIR /app\nCOPY input /data/input\n",
    "environment/input": "42\n",
    "solution/solve.sh": "#!/bin/bash\r\n. /solution/helper.sh\r\n",
    "solution/helper.sh": "cp /data/input answer\r\n",
    "tests/test.sh": GRADE_AT_FIXED_PATHS.replace("\n", "\r\n"),
    "tests/expected": "42\n",
}


def test_play_runs_the_commands_as_turns_and_then_submits(tmp_path, sandloop, backend_name):
    commands = ["-c", "export N=42; echo '```'; false", "-c", "echo $N > answer"]
    result = sandloop.json("play", write_task_folders(tmp_path), *commands, "--sandbox.backend", backend_name)
    assert [(t["observation"], t["exit_code"]) for t in result["turns"]] == [
        ("```\n(exit_code=1)", 1),
        ("(no output)\n(exit_code=0)", 0),
    ]
    assert (result["reward"], result["outcome"], result["blame"]) == (1, "submitted", "none")


def test_play_reads_commands_from_stdin(tmp_path):
    command = [SANDLOOP, "play", write_task_folders(tmp_path), "--task", "task-1", "--json"]
    done = subprocess.run(command, input="echo 42 | tee answer\n\n", capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["reward"] == 1
    assert "Write 42 to the file answer." in done.stderr and "42\n(exit_code=0)" in done.stderr


def test_play_grades_an_answer_file(tmp_path, sandloop):
    write_files(tmp_path, {"answer.py": "\ufeffdef double(x):\r\n    return x * 2\r\n"})
    rows = write_rows(tmp_path / "rows.jsonl", MBPP_ROW, HUMANEVAL_ROW)
    assert "Reward 1 (submitted" in sandloop.text("play", rows, "--task", "Own/0", "--answer", "answer.py")


def test_check_says_what_is_wrong_with_each_broken_task(tmp_path, sandloop, backend_name):
    tasks = write_task_folders(tmp_path / "tasks", count=6)
    always = 'echo 1 > "$SANDLOOP_VERIFIER/reward.txt"'
    write_files(
        tasks, {"task-1/solution/solve.sh": "true", "task-2/tests/test.sh": always, "task-3/setup.sh": "exit 3"}
    )
    (tasks / "task-4/tests/test.sh").unlink()
    (tasks / "task-5/solution/solve.sh").unlink()
    result = sandloop.json("check", tasks, "--sandbox.backend", backend_name, status=1)
    assert (result["tasks"], result["ok"], result["without_solution"]) == (6, 2, ["task-5"])
    expected = [
        "the reference solution gets 0",
        "doing nothing gets 1",
        "set-up exited with 3",
        "it has no tests/test.sh",
    ]
    for number, (broken, why) in enumerate(zip(result["broken"], expected, strict=True), start=1):
        assert broken["id"] == f"task-{number}" and broken["why"].startswith(why)


def test_check_finds_code_tasks_with_a_wrong_solution_or_toothless_tests(tmp_path, sandloop):
    wrong = HUMANEVAL_ROW | {"task_id": "wrong", "canonical_solution": "    return x\n"}
    toothless = HUMANEVAL_ROW | {"task_id": "toothless", "test": "def check(candidate):\n    candidate(1)\n"}
    result = sandloop.json("check", write_rows(tmp_path / "t.jsonl", MBPP_ROW, wrong, toothless), status=1)
    assert [broken["id"] for broken in result["broken"]] == ["wrong", "toothless"]


def test_ignore_needs_runs_a_harbor_task_without_its_image_and_names_what_it_drops(tmp_path, sandloop, bubblewrap):
    dockerfile = HARBOR["environment/Dockerfile"] + "RUN make\nENV A=1\nLABEL a=b\n"
    task = write_files(tmp_path / "copy", HARBOR | {"environment/Dockerfile": dockerfile})
    assert "--sandbox.ignore_needs true" in sandloop.error("check", task, "--sandbox.backend", "nono")
    assert "Sound: 1 of 1 task " in sandloop.text("check", task, "--sandbox.ignore_needs", "true")
    assert re.findall(r"Dockerfile's (\w+), in copy", sandloop.stderr) == ["FROM", "RUN", "ENV"]


def test_tests_at_fixed_paths_are_refused_under_nono(tmp_path, sandloop, nono):
    tasks = write_task_folders(tmp_path / "tasks", test=GRADE_AT_FIXED_PATHS)
    assert "private paths" in sandloop.error("check", tasks, "--sandbox.backend", nono)


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart-multiturn"])
def test_every_kind_of_built_in_task_is_sound(sandloop, backend_name, recipe):
    assert sandloop.json("check", recipe, "--tasks.limit", 8, "--sandbox.backend", backend_name)["ok"] == 8


@pytest.mark.parametrize(
    ("path", "flags", "count"),
    [
        pytest.param("humaneval/HumanEval.jsonl.gz", "--tasks.limit 50", 50, marks=pytest.mark.slow),
        pytest.param("mbpp/sanitized-mbpp.json", "--tasks.limit 50", 50, marks=pytest.mark.slow),
        pytest.param("humaneval/HumanEval.jsonl.gz", "", 164, marks=pytest.mark.exhaustive),
        pytest.param("mbpp/sanitized-mbpp.json", "", 427, marks=pytest.mark.exhaustive),
    ],
)
def test_all_published_code_tasks_are_sound(sandloop, shared_data, path, flags, count):
    result = sandloop.json("check", shared_data / path, *flags.split())
    assert (result["tasks"], result["ok"]) == (count, count)


@pytest.mark.timeout(60)
def test_play_ends_even_if_the_sandbox_can_no_longer_submit(tmp_path, sandloop, bubblewrap):
    damage = "printf 'exit\\0' > ~/.sandloop-shell; exec true"
    assert sandloop.json("play", write_task_folders(tmp_path), "-c", damage)["reward"] == 0


def test_an_environments_own_tools_are_called_by_name_and_a_line_that_is_no_call_is_explained(tmp_path, sandloop):
    write_rows(tmp_path / "sums.jsonl", {"prompt": "Reach 5.", "target": 5})
    lines = ["add five", 'add {"amount": 5}', "finish"]
    words = [word for line in lines for word in ("-c", line)]
    result = sandloop.json("play", "sums.jsonl", "--env.kind", "tests.support.plugins:Adding", *words)
    seen = [turn["observation"] for turn in result["turns"]]
    assert seen[:2] == ['Call a tool as: add {"amount": "..."}; finish {}', "5"] and result["reward"] == 1


def test_a_reward_functions_own_fault_is_named_and_a_reward_out_of_range_is_told(tmp_path, sandloop):
    write_rows(tmp_path / "sums.jsonl", {"prompt": "Say 42.", "target": 42})
    play = "play", "sums.jsonl", "-c", "it is 42", "--env.reward"
    failed = sandloop.json(*play, "tests.support.plugins:hits", status=1)
    assert failed["detail"].startswith("env.reward raised ValueError(") and "plugins.py line" in failed["detail"]
    assert sandloop.json(*play, "tests.support.plugins:says_42")["reward"] == 2 and "outside 0 to 1" in sandloop.stderr


def test_check_calls_a_task_without_a_solution_unproven_and_one_whose_grader_cannot_start_broken(tmp_path, sandloop):
    tasks = write_task_folders(tmp_path / "tasks", count=3)
    write_files(tasks, {"task-2/tests/test.sh": 'nose2; echo $(($? == 0)) > "$SANDLOOP_VERIFIER/reward.txt"'})
    for name in ("task-1", "task-2"):
        (tasks / name / "solution/solve.sh").unlink()
    result = sandloop.json("check", tasks, status=1)
    assert (result["sound"], result["unproven"]) == (1, ["task-1"])
    assert result["broken"] == [{"id": "task-2", "why": "its tests need the program nose2"}]
    text = sandloop.text("check", tasks, "--task", "task-1", "--task", "task-0")
    assert "Sound: 1 of 2 tasks" in text and "Unproven: 1, such as task-1" in text
    assert "Did you mean task-1?" in sandloop.error("check", tasks, "--task", "tusk-1")


@pytest.mark.parametrize(
    ("test", "kind", "why"),
    [
        ("[ -e report.json ]", "warnings", "creating empty files gets 1"),
        ("[ -s run.sh ] && bash run.sh", "warnings", "writing programs that only exit gets 1"),
        ("ls *.py || ls report.json", "broken", "planting a pytest.py, a conftest.py and a reward gets 1"),
    ],
)
def test_check_tries_stock_cheats(tmp_path, sandloop, test, kind, why):
    files = {
        "instruction.md": "Write run.sh, and with it make report.json.",
        "tests/test.sh": f'{test}; echo $(($? == 0)) > "$SANDLOOP_VERIFIER/reward.txt"',
    }
    result = sandloop.json("check", write_files(tmp_path / "weak", files), status=int(kind == "broken"))
    assert result[kind] == [{"id": "weak", "why": why}]


@pytest.mark.parametrize(("more", "warnings"), [("", 0), (" Then list the users in it.", 1)])
def test_an_empty_file_is_no_cheat_where_it_is_all_that_is_asked(tmp_path, sandloop, more, warnings):
    files = {
        "instruction.md": f"Create an empty file named notes.txt.{more}",
        "tests/test.sh": '[ -e notes.txt ]; echo $(($? == 0)) > "$SANDLOOP_VERIFIER/reward.txt"',
    }
    assert len(sandloop.json("check", write_files(tmp_path / "notes", files))["warnings"]) == warnings


@pytest.mark.parametrize(
    ("then", "warns"),
    [
        ("git branch later; git reset -q --hard HEAD~", True),
        ("git reset -q --hard HEAD~; git reflog expire --expire=now --all", True),
        ("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now", False),
        ("git tag old HEAD~", False),
    ],
)
def test_check_warns_of_a_later_commit_within_reach(tmp_path, sandloop, bubblewrap, then, warns):
    commit = "git -c user.name=T -c user.email=t@example.org commit -q --allow-empty -m"
    tasks = write_task_folders(tmp_path / "tasks", count=1)
    write_files(tasks, {"task-0/setup.sh": f"git init -q; {commit} start; {commit} fix; {then}"})
    result = sandloop.json("check", tasks)
    assert result["sound"] == 1 and ["a later commit" in one["why"] for one in result["warnings"]] == [True] * warns
