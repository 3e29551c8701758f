"""CSV and TSV, and rows that are read one at a time."""

import csv
import gzip
import io
import itertools
import json
import pickle

import pytest

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks import json_rows, text_stream
from sandloop.orchestrator.tasks.loading import load_tasks
from sandloop.orchestrator.tasks.settings import TaskSettings
from tests.support.tasks import MBPP_ROW, write_files, write_rows

ROWS = [
    {"prompt": 'Say "née", then;\nstop\tthere.', "answer": "007"},
    {"prompt": "What is 2,5 + 1?", "answer": "NA"},
]


def load(path, **settings):
    return load_tasks(TaskSettings(path=str(path), **settings), plain_rows=True)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMS = {
    "plain.csv": table(),
    "excel-utf8.csv": "\ufeff" + table(lineterminator="\r\n"),
    "git-on-windows.csv": table().replace("\n", "\r\n"),
    "old-mac.csv": table().replace("\n", "\r"),
    "european.CSV": table(delimiter=";"),
    "hint.csv": "sep=|\n" + table(delimiter="|"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode-text.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "title-and-empty-rows.csv": "Our tasks,\n,\n" + table() + ",\n\n",
    "groups-above.csv": "Input,Output\n" + table(),
    "typed.csv": '"prompt", "answer"\n' + table(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "'),
    "pandas-index.csv": table([{"": number} | row for number, row in enumerate(ROWS)]),
    "empty-column.csv": table([row | {"Notes": ""} for row in ROWS]),
    "joined-files.csv": "\ufeff" + table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "json-by-mistake.csv": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_its_cells_as_text(tmp_path, name):
    tasks = load(write_files(tmp_path, {name: FORMS[name]}) / name)
    assert [task.data for task in tasks] == ROWS
    assert [task.messages[0]["content"] for task in tasks] == [row["prompt"] for row in ROWS]


def test_excels_own_encoding_is_read_only_when_named(tmp_path):
    path = write_files(tmp_path, {"t.csv": table().encode("cp1252")}) / "t.csv"
    with pytest.raises(BadInputError, match=r"line 2: not UTF-8 text.*tasks\.encoding"):
        load(path)
    assert [task.data for task in load(path, encoding="cp1252")] == ROWS


def test_a_usual_name_may_be_typed_as_words_and_a_cell_that_spells_one_is_no_header(tmp_path):
    write_files(tmp_path, {"a.csv": "Task ID,Prompt,Our Notes\nx,Go.,y", "b.csv": "kind,text\nquestion,Why?"})
    assert [(task.id, task.data["our notes"]) for task in load(tmp_path / "a.csv")] == [("x", "y")]
    assert [task.data for task in load(tmp_path / "b.csv")] == [{"kind": "question", "text": "Why?"}]


@pytest.mark.parametrize(
    ("cell", "number"), [("3,5", "3.5"), ("1,234", "1.234"), ("1.234", "1234"), ("-1\u00a0234,5", "-1234.5")]
)
def test_a_number_that_may_have_a_decimal_comma_is_not_guessed(tmp_path, cell, number):
    path = write_files(tmp_path, {"t.csv": f"prompt;answer\nAdd 1,5.;12\nGo.;{cell}"}) / "t.csv"
    with pytest.raises(BadInputError, match=rf'line 3: "answer" is {cell}\. .* tasks\.decimal_comma'):
        load(path)
    assert [task.data["answer"] for task in load(path, decimal_comma=True)] == ["12", number]
    assert [task.data["answer"] for task in load(path, decimal_comma=False)] == ["12", cell]


@pytest.mark.parametrize(("cell", "warnings"), [("1,234", 0), ("1.234E+03", 0), ("1,2", 1), ("1.234.000", 1)])
def test_without_semicolons_such_a_number_stays_and_gets_at_most_one_warning(tmp_path, caplog, cell, warnings):
    rows = [{"prompt": "Go.", "answer": cell}] * 2
    assert [task.data for task in load(write_files(tmp_path, {"t.csv": table(rows)}) / "t.csv")] == rows
    assert caplog.text.count("tasks.decimal_comma") == warnings


def test_an_empty_cell_is_named_and_a_missing_answer_costs_only_its_row(tmp_path):
    write_files(tmp_path, {"a.csv": "question,answer\n,2", "b.csv": "question,answer\nWhy?,\n1 + 1?,2"})
    with pytest.raises(BadInputError, match='line 2: "question" is empty or null'):
        load_tasks(TaskSettings(path=str(tmp_path / "a.csv")))
    tasks = load_tasks(TaskSettings(path=str(tmp_path / "b.csv")))
    assert [task.data["answer"] for task in tasks] == ["", "2"]


def test_a_fraction_that_became_a_date_is_not_graded_as_maths(tmp_path):
    rows = [{"question": "Half?", "answer": answer} for answer in ("1/2", "2-Jan", "Jan-32", "1/2/2025")]
    tasks = load_tasks(TaskSettings(path=str(write_files(tmp_path, {"t.csv": table(rows)}) / "t.csv")))
    assert [bool(task.unsupported) for task in tasks] == [False, True, True, True]


def test_a_patch_in_a_cell_keeps_the_carriage_returns_of_its_file(tmp_path):
    rows = [{"prompt": "Apply.", "patch": "--- a\n+++ b\n-old\r\n+new\r\n"}]
    (task,) = load(write_files(tmp_path, {"t.csv": table(rows, lineterminator="\r\n")}) / "t.csv")
    assert task.data == rows[0]


def test_a_cell_may_hold_lists_and_messages_as_json(tmp_path):
    row = {name: value if isinstance(value, str) else json.dumps(value) for name, value in MBPP_ROW.items()}
    write_files(tmp_path, {"t.csv": table([row])})
    as_csv = load_tasks(TaskSettings(path=str(tmp_path / "t.csv")))
    assert as_csv == load_tasks(TaskSettings(path=str(write_rows(tmp_path / "t.jsonl", MBPP_ROW))))

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    (task,) = load(write_files(tmp_path, {"m.csv": table([{"prompt": json.dumps(messages)}])}) / "m.csv")
    assert list(task.messages) == messages


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,answer\n", "holds no tasks"),
        ('prompt,answer\n"a\nb",1\nWhat, then?,2\n', "line 4: the header has 2 columns, and this line has 3"),
        ("prompt,answer\na,1\nExported on Monday\n", "line 3: the header has 2 columns, and this line has 1"),
        ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ("prompt,answer\na,1\nTotal,1\n,\n", "line 3: the last row looks like a total"),
        ("prompt,answer,Answer\na,1,2\n", 'line 1: two columns are named "Answer"'),
        (table([{"prompt": [{"role": "user", "content": "a"}]}]), "Write the cell with json.dumps"),
        (table([MBPP_ROW]), "Write it with json.dumps"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an old Excel file"),
    ],
    ids=itertools.count(),
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(BadInputError) as caught:
        load(write_files(tmp_path, {"t.csv": content}) / "t.csv")
    assert message in str(caught.value)


def test_a_cell_that_never_ends_is_stopped_at_the_limit(tmp_path):
    path = write_files(tmp_path, {"t.csv": 'prompt,answer\na,1\n"b' + "\nc" * 5000}) / "t.csv"
    with pytest.raises(BadInputError, match=r"line 3: .* raise tasks\.max_task_size"):
        load(path, max_task_size=1000)


def test_a_table_beside_other_rows_is_not_read(tmp_path):
    write_files(tmp_path, {"notes.csv": table()})
    assert len(load(tmp_path)) == 2
    write_rows(tmp_path / "rows.jsonl", {"prompt": "a"})
    assert [task.id for task in load(tmp_path)] == ["rows-0"]


def test_csv_rows_are_played_with_a_reward_of_the_users(tmp_path, sandloop):
    files = {
        "rows.csv": "prompt,answer\nName the capital of France.,Paris\n",
        "match.py": "def reward(task, text):\n    return float(task.data['answer'] in text)\n",
        "answer.txt": "Paris",
    }
    write_files(tmp_path, files)
    assert sandloop.json("play", "rows.csv", "--env.reward", "match:reward", "--answer", "answer.txt")["reward"] == 1


MANY = ROWS * 3
STREAMED = {
    "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in MANY),
    "array.json": json.dumps(MANY, indent=1),
    "wrapped.json": json.dumps({"version": 1.25, "data": MANY}),
    "wrapped-first.json": json.dumps({"data": MANY, "version": 1.25}),
    "table.csv": table(MANY).replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", STREAMED)
def test_rows_are_the_same_wherever_the_pieces_of_a_file_end(tmp_path, monkeypatch, name):
    path = write_files(tmp_path, {name: STREAMED[name]}) / name
    monkeypatch.setattr(json_rows, "_LARGE", 60)
    for size in range(4, 70):
        monkeypatch.setattr(text_stream, "_PIECE", size)
        assert [task.data for task in load(path)] == MANY


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_a_limit_reads_no_further_than_it_needs(tmp_path, name):
    row = '{"prompt": "a"}\n' if name == "t.jsonl" else "prompt,answer\na,1\n"
    path = write_files(tmp_path, {name: (row * 1_500_000).encode() + b"\xff"}) / name
    assert len(load(path, limit=2)) == 2


def test_a_worker_gets_a_whole_task_that_needs_no_file_of_the_drivers(tmp_path):
    _, copy = load(write_rows(tmp_path / "t.jsonl", {"id": 1, "prompt": "a"}, {"id": 1, "prompt": "b"}))
    sent = pickle.loads(pickle.dumps(copy))
    assert type(sent) is Task
    assert sent == Task("1#2", "reply", ({"role": "user", "content": "b"},), data={"id": 1, "prompt": "b"})


@pytest.mark.parametrize("name", ["zeros", "zeros.jsonl", "zeros.csv", "zeros.tar", "zeros.tar.xz", "zeros.zip"])
@pytest.mark.parametrize("gigabytes", [3, 5])
def test_gigabytes_of_zeros_are_refused(tmp_path, name, gigabytes):
    with (tmp_path / name).open("wb") as file:
        file.truncate(gigabytes << 30)
    with pytest.raises(BadInputError, match=r"NUL byte|max_size|holds no task folders"):
        load(tmp_path / name)
