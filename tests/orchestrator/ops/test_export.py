"""`sandloop export`, on episode files as runs write them."""

import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet
import pytest

from sandloop.actors.envs.bash_tool import BASH_TOOL
from sandloop.actors.records import Segment, Turn
from sandloop.orchestrator.store.episode_files import write_episodes
from sandloop.orchestrator.store.task_list import write_task_list
from tests.conftest import ROOT
from tests.support.exports import rendered
from tests.support.gateway import TOOLS, call
from tests.support.runs import json_lines
from tests.support.saved_runs import segment, started, stored, write_run
from tests.support.services.chat_api import runs, says
from tests.support.tasks import SUBMIT, terminal_task
from tests.support.teachers import episode_on

XML_CALL = """<tool_call>
<function=bash>
<parameter=command>
ls
</parameter>
<parameter=timeout>
5
</parameter>
</function>
</tool_call>"""


def conversation(*messages, tools=TOOLS):
    """A local model's segment, from pairs of a role and its text."""
    as_stored = tuple({"role": role, "content": text} for role, text in messages)
    return replace(segment("a", "b"), messages=as_stored, tools=tuple(tools))


def run_with(folder, files, **settings):
    write_run(folder, started(), settings={"model": {"name": "tiny"}} | settings)
    for name, episodes in files.items():
        path = folder / ("" if "/" in name else "episodes") / f"{name}.parquet"
        path.parent.mkdir(exist_ok=True)
        write_episodes(path, episodes)
    return folder


def said(name, **fields):
    return stored(name, segment("Go.", name), **fields)


@pytest.fixture
def training(tmp_path):
    files = {
        "eval-000000": [said("held-out", fate="evaluated")],
        "step-000001": [said("won", task_id="maths/1"), said("lost", reward=0.0), said("half", reward=0.5)],
        "untrained-000002-0": [
            said("filtered", fate="filtered", task_id="maths/[2]"),
            said("excluded", reward=None, outcome="sandbox_lost"),
            said("tampered", reward=0.0, outcome="tampered"),
            stored("silent", reward=0.0, outcome="turn_limit"),
        ],
        "step-000010": [said("late")],
    }
    return run_with(tmp_path / "run", files)


def rows_of(sandloop, *arguments):
    return json_lines(Path(sandloop.json("export", *arguments)["path"]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "won lost half filtered late"),
        ("--min-reward 0.5", "won half filtered late"),
        ("--min-reward 0.1 --max-reward 0.5", "half"),
        ("--task maths/*", "won filtered"),
        ("--task maths/[2] --task nothing", "filtered"),
        ("--step 2", "filtered"),
        ("--step 1-2 --min-reward 1", "won filtered"),
        ("--step 3-", "late"),
        ("--outcome tampered --outcome sandbox_lost", "excluded tampered"),
        ("--source evaluation", "held-out"),
        ("--source all --step 0-1 --min-reward 1", "held-out won"),
    ],
)
def test_episodes_are_chosen(sandloop, training, flags, expected):
    assert [row["episode_id"] for row in rows_of(sandloop, training, *flags.split())] == expected.split()


def test_a_training_without_a_step_keeps_its_held_out_tasks_too(sandloop, tmp_path):
    run = run_with(tmp_path / "run", {"eval-000000": [said("held-out", fate="evaluated")]})
    write_task_list(run, [terminal_task()], {"": 1.0})
    assert "No episode is chosen: 1 of the evaluation" in sandloop.error("export", run)
    assert [row["episode_id"] for row in rows_of(sandloop, run, "--source", "evaluation")] == ["held-out"]


def test_it_says_what_it_left_out(sandloop, training):
    assert sandloop.text("export", "run", "--min-reward", "0.5").splitlines() == [
        "Exported 4 episodes as 4 chat rows.",
        "Left out: 2 with other rewards, 1 of the evaluation, 1 excluded, 1 tampered.",
        "Export: run/chat.jsonl",
    ]


def test_a_folder_of_evaluations_stands_for_them_all_even_an_interrupted_one(sandloop, tmp_path):
    run_with(tmp_path / "run/evals/a", {"eval-000000": [said("e", fate="evaluated")]})
    run_with(tmp_path / "run/evals/b", {"unfinished-eval/x": [said("e", fate="evaluated")]}, model={"name": "large"})
    assert [row["model"] for row in rows_of(sandloop, "run", "run/evals/a/episodes")] == ["tiny", "large"]
    assert "By model: 1 of tiny, 1 of large." in sandloop.text("export", "run", "--format", "atif")
    assert len(list(tmp_path.glob("run/atif/*.json"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-reward 2", "No episode is chosen: 6 with other rewards"),
        ("--min-reward nan", "--min-reward: should be a number"),
        ("--step 5-2", "--step: should be a step"),
        ("--outcome won", "--outcome: should be one of submitted"),
        ("--model.name other", "takes no settings"),
        ("--output run/events.jsonl --force", "is no exported file"),
        ("--output run --force", "is no exported file"),
        ("--output run --force --format atif", "is no exported folder"),
    ],
)
def test_bad_input_is_named_and_changes_no_file(sandloop, training, flags, message):
    before = {path: path.read_bytes() for path in training.rglob("*") if path.is_file()}
    assert message in sandloop.error("export", "run", *flags.split())
    assert {path: path.read_bytes() for path in training.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("form", ["chat", "atif"])
def test_an_earlier_export_is_replaced_only_with_force_and_only_by_a_whole_one(sandloop, training, form):
    def count():
        return len(json_lines(Path("out")) if form == "chat" else list(Path("out").iterdir()))

    command = ("export", "run", "--format", form, "--output", "out")
    sandloop.text(*command)
    assert "--force" in sandloop.error(*command)
    (training / "episodes/step-000011.parquet").write_bytes(b"PAR1 cut short")
    assert "step-000011.parquet: it cannot be read" in sandloop.error(*command, "--force")
    assert count() == 5 and sorted(path.name for path in Path().iterdir()) == ["out", "run"]
    sandloop.text(*command, "--force", "--step", "10")
    assert count() == 1


@pytest.fixture
def local_run(tmp_path):
    one = conversation(
        ("user", "Go."),
        ("assistant", f"I should look.\n</think>\n\nLooking.\n{XML_CALL}\n{call(command='pwd')}"),
        ("tool", "a.txt"),
        ("tool", "/app"),
        ("assistant", "<tool_call>\n{broken"),
        ("tool", "The tool call is not valid JSON."),
        ("assistant", call(command="echo é")),
    )
    turns = [Turn("ls", "a.txt"), Turn("pwd", "/app"), Turn(None, "The tool call is not valid JSON."), Turn("e", "é")]
    episode = stored("g1-0", one, turns=tuple(turns), reward_parts={"tests": 0.5})
    return run_with(tmp_path / "run", {"step-000001": [episode]})


def function_call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "bash", "arguments": arguments}}


def test_a_local_models_calls_and_reasoning_are_taken_out_of_its_text(sandloop, local_run):
    (row,) = rows_of(sandloop, local_run)
    first_calls = [function_call("call00001", command="ls", timeout=5), function_call("call00002", command="pwd")]
    assert row["messages"] == [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "I should look.", "tool_calls": first_calls},
        {"role": "tool", "content": "a.txt", "tool_call_id": "call00001"},
        {"role": "tool", "content": "/app", "tool_call_id": "call00002"},
        {"role": "assistant", "content": "<tool_call>\n{broken"},
        {"role": "user", "content": "The tool call is not valid JSON."},
        {"role": "assistant", "content": "", "tool_calls": [function_call("call00003", command="echo é")]},
    ]
    assert (row["tools"], row["malformed"]) == (TOOLS, True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": {"command": "echo é"}}\n</tool_call>'),
        ("qwen3_coder", "<function=bash>\n<parameter=command>\necho é\n</parameter>"),
        ("glm4moe", "<arg_key>command</arg_key>\n<arg_value>echo é</arg_value>"),
        ("gptoss", 'to=functions.bash<|channel|>commentary json<|message|>{"command": "echo é"}'),
    ],
)
def test_a_student_of_any_family_writes_the_calls_in_its_own_form(sandloop, local_run, template, expected):
    (row,) = rows_of(sandloop, local_run)
    assert expected in rendered(row, template)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Hm.</think>Now.<tool_call>bash<arg_key>timeout</arg_key><arg_value>5</arg_value></tool_call>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Now.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.bash<|message|>{"timeout": 5}',
    ],
    ids=["glm", "gpt-oss"],
)
def test_the_calls_and_reasoning_of_other_families_are_taken_out_too(sandloop, tmp_path, reply):
    episode = stored("g1-0", conversation(("user", "Go."), ("assistant", reply)))
    (row,) = rows_of(sandloop, run_with(tmp_path / "run", {"step-000001": [episode]}))
    expected = {"content": "Now.", "reasoning_content": "Hm.", "tool_calls": [function_call("call00001", timeout=5)]}
    assert row["messages"][1] == {"role": "assistant"} | expected


def test_text_that_looks_like_a_call_stays_text_where_there_were_no_tools(sandloop, tmp_path):
    reply = call(command="ls")
    run_with(tmp_path / "run", {"step-000001": [stored("e", segment("Show a call.", reply))]})
    (row,) = rows_of(sandloop, "run")
    assert (row["messages"][1], row["tools"]) == ({"role": "assistant", "content": reply}, [])


def test_a_run_of_the_first_release_is_exported(sandloop, tmp_path, harbors_model):
    shutil.copytree(ROOT / "tests/release/format-1/runs/mine", tmp_path / "run")
    paths = sorted(tmp_path.glob("run/episodes/step-*"))
    expected = [row for path in paths for row in pyarrow.parquet.read_table(path).to_pylist()]
    rows = rows_of(sandloop, "run")
    assert [(row["episode_id"], row["reward"]) for row in rows] == [(e["episode_id"], e["reward"]) for e in expected]
    assert rows[0]["messages"][-1]["content"] == expected[0]["messages"][-1]["content"]
    sandloop.text("export", "run", "--format", "atif")
    assert len([harbors_model.model_validate_json(path.read_text()) for path in Path("run/atif").iterdir()]) == len(
        rows
    )


@pytest.mark.parametrize(("kind", "tools"), [("terminal", [BASH_TOOL]), ("guess:Guess", [])])
def test_a_run_that_stored_no_tools_gets_the_terminals_or_a_notice(sandloop, tmp_path, kind, tools):
    one = conversation(("user", "Go."), ("assistant", call(command="ls")))
    path = run_with(tmp_path / "run", {"step-000001": [stored("e", one)]}, env={"kind": kind})
    path /= "episodes/step-000001.parquet"
    new_columns = ["tools", "replies", "reward_parts", "turn_rewards"]
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).drop_columns(new_columns), path)
    assert ("did not store the tools" in sandloop.text("export", "run")) == (not tools)
    (row,) = json_lines(Path("run/chat.jsonl"))
    assert (row["tools"], row["messages"][1]["tool_calls"]) == (tools, [function_call("call00001", command="ls")])


def test_atif_gives_each_call_its_result_the_last_too(sandloop, local_run, harbors_model):
    sandloop.text("export", "run", "--format", "atif")
    trajectory = harbors_model.model_validate_json(Path("run/atif/g1-0.json").read_text())
    results = {}
    for step in trajectory.steps:
        commands = {one.tool_call_id: one.arguments["command"] for one in step.tool_calls or ()}
        results |= {commands[one.source_call_id]: one.content for one in step.observation.results} if commands else {}
    assert results == {"ls": "a.txt", "pwd": "/app", "echo é": "é"}
    assert (trajectory.agent.model_name, trajectory.agent.tool_definitions) == ("tiny", TOOLS)
    assert (trajectory.extra["reward"], trajectory.extra["reward_parts"]) == (1, {"tests": 0.5})


def test_each_segment_is_a_row_and_a_linked_trajectory_that_marks_its_copies(sandloop, tmp_path, harbors_model):
    start = (("user", "Go."), ("assistant", "One."))
    segments = [conversation(*start, ("user", text), ("assistant", "Two.")) for text in ("More.", "Again.")]
    run_with(tmp_path / "run", {"step-000001": [stored("../e", *segments)]})
    assert [row["segment"] for row in rows_of(sandloop, "run")] == [0, 1]
    sandloop.text("export", "run", "--format", "atif")
    first = harbors_model.model_validate_json(Path("run/atif/_e.json").read_text())
    second = harbors_model.model_validate_json(Path("run/atif", first.continued_trajectory_ref).read_text())
    assert [bool(step.is_copied_context) for step in first.steps + second.steps] == [0, 0, 0, 0, 1, 1, 0, 0]


async def test_a_teachers_episode_keeps_its_reasoning_and_counts(sandloop, api, bubblewrap, tmp_path, harbors_model):
    api.answers(
        says(None, ("bash", '{"command": "ls'), usage=(50, 5)),
        runs("echo 42 > answer", reasoning="It wants 42.", usage=(70, 20)),
        runs(SUBMIT, usage=(100, 10)),
    )
    episode = await episode_on(api, terminal_task())
    run_with(tmp_path / "run", {"eval-000000": [replace(stored("e", fate="evaluated"), episode=episode)]})
    (row,) = rows_of(sandloop, "run")
    assert row["messages"][2] == {"role": "assistant", "content": 'bash({"command": "ls)'} and row["malformed"]
    assert row["messages"][4].keys() == {"role", "content", "reasoning_content", "tool_calls"}
    assert "<think>\nIt wants 42.\n</think>" in rendered(row, "qwen3")
    sandloop.text("export", "run", "--format", "atif")
    totals = harbors_model.model_validate_json(Path("run/atif/episode.json").read_text()).final_metrics
    assert (totals.total_prompt_tokens, totals.total_completion_tokens) == (220, 35)


def test_a_large_file_is_not_held_in_memory(sandloop, tmp_path):
    long = replace(Segment.empty(), messages=({"role": "user", "content": "x" * 50_000}, *segment("a", "b").messages))
    run_with(tmp_path / "run", {"step-000001": [stored(f"e{number}", long) for number in range(600)]})
    sandloop.text("export", "run", "--task", "nothing", status=2)  # Loads its modules.
    tracemalloc.start()
    try:
        assert sandloop.json("export", "run")["episodes"] == 600
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < Path("run/chat.jsonl").stat().st_size / 3


def test_datasets_reads_a_large_export_whose_first_tool_call_comes_late(sandloop, tmp_path):
    from datasets import load_dataset

    long = conversation(("user", "x" * 110_000), ("assistant", "No."), tools=())
    calls = [
        stored("bash", conversation(("user", "Go."), ("assistant", call(command="ls")))),
        stored("other", conversation(("user", "Go."), ("assistant", call("add", a=1)), tools=[{"name": "add"}])),
    ]
    run_with(tmp_path / "run", {"step-000001": [stored(f"e{number}", long) for number in range(100)] + calls})
    rows = rows_of(sandloop, "run")
    loaded = load_dataset("json", data_files="run/chat.jsonl", split="train", cache_dir=str(tmp_path / "cache"))
    assert len(rows) == 102 and list(loaded) == rows
