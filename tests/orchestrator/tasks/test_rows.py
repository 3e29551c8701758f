import gzip
import itertools
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from sandloop.actors.envs.code.environment import TESTS_FILE
from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.tasks.loading import load_tasks
from sandloop.orchestrator.tasks.settings import TaskSettings
from tests.support.tasks import HUMANEVAL_ROW, MBPP_ROW, write_files, write_rows, write_task_folders

ROWS = [HUMANEVAL_ROW, HUMANEVAL_ROW | {"task_id": "Own/1"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def load(path, **settings):
    return load_tasks(TaskSettings(path=str(path), **settings))


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


FORMS = {
    "bom-crlf-blank.jsonl": ("\ufeff\r\n" + "\r\n  \r\n".join(LINES) + "\r\n\r\n").encode(),
    "utf16.jsonl": "\n".join(LINES).encode("utf-16"),
    "joined-files.jsonl": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "lines-named.JSON": "\n".join(LINES).encode(),
    "rows.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "gzip-without-suffix.json": gzip.compress(json.dumps(ROWS).encode()),
    "CAPITALS.JSONL": json.dumps({"DATA": [{f"{k.upper()} ": v for k, v in row.items()} for row in ROWS]}).encode(),
    "empty-rows.jsonl": "\n".join([LINES[0], "{}", "null", '{"prompt": " ", "test": NaN}', LINES[1]]).encode(),
    "rows.parquet": parquet([row | {"starter_code": None} for row in ROWS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_tasks(tmp_path, name):
    tasks = load(write_files(tmp_path, {name: FORMS[name]}) / name)
    assert tasks == load(write_rows(tmp_path / "plain.jsonl", *ROWS))
    assert [task.id for task in tasks] == ["Own/0", "Own/1"] and "née" in tasks[0].messages[0]["content"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "tasks.jsonl: holds no tasks"),
        ("\n \r\n", "tasks.jsonl: holds no tasks"),
        (f"{LINES[0]}\n\n{LINES[1][:-1]}\n{LINES[0]}", "tasks.jsonl line 3: not valid JSON"),
        (f"[\n{LINES[0]},\n", "ends before its list does"),
        (f"{LINES[0]}\n42", "tasks.jsonl line 2: a task must be a JSON object"),
        (f'{LINES[0]}\n{{"question": 1, "tests": 2}}', 'line 2: no "problem" column (found: question, tests)'),
        ('{"riddle": 1}', "line 1: not a known kind of task (found: riddle)"),
        (json.dumps(HUMANEVAL_ROW | {"test": 5}), 'line 1: "test" must be text'),
        (json.dumps(MBPP_ROW | {"test_list": []}), 'line 1: "test_list" is empty'),
        (json.dumps(MBPP_ROW | {"test_list": ["assert ("]}), 'line 1: "test_list" is not valid Python'),
        ('{"problem": "p", "tests": "{\\"inputs\\": [1], \\"outputs\\": []}"}', 'line 1: "tests" must be'),
        ('{"test_list": ["assert f()"], "test": "assert f()"}', 'line 1: no "prompt" column'),
        ('{"messages": [], "env_config": {}}', "line 1: tmax rows need their task folders"),
        ('{"messages": [], "label": 1}', "line 1: it has messages but no tests (found: messages, label)"),
        ('{"text": null, "test_list": ["assert f()"]}', 'line 1: "text" is empty or null. Fill it in'),
        ('{"text": null, "id": 1}', 'line 1: no "test_list" column (found: id, text)'),
        ('{"problem": "p", "tests": null}', 'line 1: "tests" is empty.'),
        ('{"problem": "p", "tests": [{"input": "1"}]}', 'It has no "output".'),
        ("[" * 100_000, "line 1: not valid JSON"),
        (b"\n" + LINES[0].encode("latin-1"), "tasks.jsonl line 2: not UTF-8"),
        (f"{LINES[0]}\n\0", "line 2: not UTF-8 text (it has a NUL byte)"),
        (b"a\0bcdefg", "line 1: not UTF-8 text (it has a NUL byte)"),
        (LINES[0].encode("utf-16-be"), "line 1: not UTF-8 text (it has a NUL byte)"),
        (FORMS["rows.jsonl.gz"][:-20], "damaged or cut short"),
        (FORMS["rows.parquet"][:-20], "not a readable Parquet file"),
        (f"// Ours.\n{LINES[0]}", "JSON has no comments"),
        (f"```json\n{LINES[0]}\n```", "Remove the Markdown fence"),
        (LINES[0][:-1] + ", }", "Remove the comma after the last item"),
        (repr(ROWS[0]), "This is Python's notation"),
        ("{\u201cprompt\u201d: 1}", "U+201C (left double quotation mark)"),
        ('"prompt";"test"\r\na;b', 'line 2: no "entry_point" column (found: prompt, test)'),
        ('{"prompt": {"0": "a"}, "test": {"0": "b"}}', 'orient="records"'),
        (b"PK\x03\x04\x14\x00", "the archive is damaged or cut short"),
        (lzma.compress(LINES[0].encode()), "compressed with xz"),
        ("version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ('{"Test": "a", "test": "b"}', 'line 1: "Test" and "test" count as the same name'),
        (json.dumps(HUMANEVAL_ROW | {"entry_point": "Double"}), '"entry_point" is Double, which "prompt" does not'),
        (json.dumps(HUMANEVAL_ROW | {"entry_point": "double(x)"}), "'double(x)' is not a function's name"),
        (
            '{"problem": "p", "tests": {"inputs": "12", "outputs": "34"}}',
            "inputs and outputs are lists of the same length",
        ),
        ('{"problem": "p", "tests": [{"input": "1", "output": "1", "testtype": "call"}]}', "has the type 'call'"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, content, message):
    with pytest.raises(BadInputError) as caught:
        load(write_files(tmp_path, {"tasks.jsonl": content}) / "tasks.jsonl")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "row",
    [
        MBPP_ROW,
        HUMANEVAL_ROW,
        {"problem": "p", "tests": {"inputs": ["1"], "outputs": ["1"]}},
        {"question": "q", "answer": "4"},
    ],
)
def test_no_wrong_value_in_a_column_is_called_missing_or_shows_an_exception(tmp_path, row):
    refused = 0
    for column, value in itertools.product(row, [None, "", 5, [], [1], {"a": 1}]):
        try:
            load(write_files(tmp_path, {"tasks.jsonl": json.dumps(row | {column: value})}) / "tasks.jsonl")
        except BadInputError as error:
            refused += 1
            problem = str(error).partition("tasks.jsonl line 1: ")[2]
            assert problem and "Error" not in problem and '" column' not in problem
    assert refused


@pytest.mark.parametrize("filler", [b"x", b"\n"])
def test_a_gzip_bomb_is_refused_before_it_is_unpacked(tmp_path, filler):
    # The end is damaged, so a reader that got that far would report something else.
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(filler * (64 << 20))[:-9])
    with pytest.raises(BadInputError, match="more than 1 MB"):
        load(tmp_path / "bomb.jsonl.gz", max_task_size="1MB")


@pytest.mark.parametrize("name", ["array.json", "rows.jsonl.gz", "rows.parquet"])
def test_a_file_past_the_limit_names_the_setting(tmp_path, name):
    with pytest.raises(BadInputError, match=r"raise tasks\.max_size"):
        load(write_files(tmp_path, {name: FORMS[name]}) / name, max_size=300)


def test_a_line_past_the_limit_is_named(tmp_path):
    rows = write_rows(tmp_path / "t.jsonl", *[MBPP_ROW] * 9, MBPP_ROW | {"notes": "x" * 1000}, MBPP_ROW)
    with pytest.raises(BadInputError, match=r"line 10: .* raise tasks\.max_task_size"):
        load(rows, max_task_size=1000)


def plain(tmp_path, *rows):
    return load_tasks(TaskSettings(path=str(write_rows(tmp_path / "t.jsonl", *rows))), plain_rows=True)


def test_a_column_named_data_is_not_taken_for_a_list_of_rows(tmp_path):
    assert [task.data["data"] for task in plain(tmp_path, {"prompt": "Sort.", "data": [2, 1]})] == [[2, 1]]
    assert [task.data["data"] for task in plain(tmp_path, {"data": [{"a": 1}]}, {"data": []})] == [[{"a": 1}], []]


def test_empty_rows_and_ids_shift_no_tasks_id(tmp_path):
    tasks = plain(tmp_path, {}, {"prompt": "a", "id": ""}, {"prompt": None}, {"prompt": "b", "id": float("nan")})
    assert [task.id for task in tasks] == ["t-0", "t-1"]


def test_messages_reach_the_template_with_roles_that_it_knows(tmp_path):
    (task,) = plain(tmp_path, {"Messages": [{"Role": " User", "Content": "a\r\nb", "name": None}]})
    assert task.messages == ({"role": "user", "content": "a\nb"},)
    with pytest.raises(BadInputError, match="has the role 'human'"):
        plain(tmp_path, {"messages": [{"role": "human", "content": "a"}]})
    with pytest.raises(BadInputError, match='"messages" holds no text'):
        plain(tmp_path, {"messages": [{"role": "user", "content": " "}]})


def test_function_tests_in_capitals_are_not_taken_for_stdin(tmp_path):
    row = {"problem": "p", "tests": [{"Input": [1], "Output": None, "TestType": "Functional"}]}
    (task,) = load(write_rows(tmp_path / "t.jsonl", row | {"metadata": {"Func_Name": "f "}}))
    tests = json.loads(task.files[TESTS_FILE].data)
    assert (tests["kind"], tests["functions"], tests["cases"]) == ("calls", ["f"], [[[1], [None]]])


def test_cases_of_no_type_call_the_function_that_the_row_names(tmp_path):
    row = {"problem": "p", "tests": [{"input": "1", "output": "1"}]}
    tasks = load(write_rows(tmp_path / "t.jsonl", row, row | {"metadata": {"func_name": "f"}}))
    assert [json.loads(task.files[TESTS_FILE].data)["kind"] for task in tasks] == ["stdio", "calls"]


def test_a_tmax_row_may_have_its_numbers_as_text_or_decimals(tmp_path):
    (write_task_folders(tmp_path / "task-data") / "task-0").rename(tmp_path / "task-data" / "3")
    config = {"Task_ID": 3.0, "max_steps": "5", "image": " debian "}
    row = {"messages": [{"role": "user", "content": "Go."}], "env_config": config}
    (task,) = load(write_rows(tmp_path / "t.jsonl", row))
    assert (task.id, task.max_turns, task.image) == ("3", 5, "debian")


def test_a_dataset_folder_may_be_in_capitals_and_hold_a_macs_litter(tmp_path):
    litter = dict.fromkeys([".DS_Store", "Train/._A.JSONL", "__MACOSX/Train/A.JSONL", "Metadata.json"], b"\0\5")
    write_files(tmp_path, {"Train/A.JSONL": LINES[0], "Test/A.JSONL": LINES[1]} | litter)
    assert [[task.id for task in load(tmp_path, split=split)] for split in ("train", "TEST")] == [["Own/0"], ["Own/1"]]


def test_repeated_ids_are_kept_apart(tmp_path):
    assert [task.id for task in load(write_rows(tmp_path / "t.jsonl", MBPP_ROW, MBPP_ROW))] == ["7", "7#2"]


def test_an_mbpp_prompt_names_the_function_and_shows_no_test(tmp_path):
    prompt = load(write_rows(tmp_path / "t.jsonl", MBPP_ROW))[0].messages[0]["content"]
    assert "`shared(a, b)`" in prompt and "assert" not in prompt


def test_a_dataset_folder_is_read_by_subset_and_split(tmp_path):
    names = ["full/train-0.parquet", "full/train-1.parquet", "full/test-0.parquet", "small/train-0.parquet"]
    write_files(tmp_path, {name: parquet([MBPP_ROW | {"task_id": name}]) for name in names})
    assert [task.id for task in load(tmp_path, subset="full")] == names[:2]
    assert [task.id for task in load(tmp_path, subset="full", split="test")] == names[2:3]
    with pytest.raises(BadInputError, match=r"tasks\.subset .*\(full, small\)"):
        load(tmp_path)


@pytest.mark.parametrize(("limit", "count"), [(3, 3), ("3", 3), (1, 1), (99, 10), (0.25, 2), ("0.5", 5), (0.01, 1)])
def test_the_limit_is_a_count_or_a_share(tmp_path, limit, count):
    rows = write_rows(tmp_path / "rows.jsonl", *(MBPP_ROW | {"task_id": number} for number in range(10)))
    assert [task.id for task in load(rows, limit=limit)] == [str(number) for number in range(count)]
