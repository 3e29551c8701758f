"""The formats of rows. A new one is an entry in `ROW_FORMATS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks import maths_rows
from sandloop.orchestrator.tasks.archives import Unpacker
from sandloop.orchestrator.tasks.code_rows import deepcoder_task, humaneval_task, mbpp_task
from sandloop.orchestrator.tasks.hub import TASK_DATA
from sandloop.orchestrator.tasks.packed_rows import packed_task
from sandloop.orchestrator.tasks.rows import Row, plain_task
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.swe_rows import SWE_COLUMNS, swe_task
from sandloop.orchestrator.tasks.task_folders import TaskFolder, tmax_task

_OTHER_ROWS = "To grade rows of your own kind, set env.reward or env.kind"


@dataclass(frozen=True, slots=True)
class RowSource:
    """What a format may ask about where its rows come from, and about the run."""

    settings: TaskSettings
    plain: bool
    """Whether the run's environment takes a row of no known format."""
    folders: Callable[[], Mapping[str, TaskFolder]] | None
    """Reads the task folders that came with the rows, if any did."""
    unpacker: Unpacker


@dataclass(frozen=True, slots=True)
class RowFormat:
    """One kind of row: how it is recognised, and how it becomes a task."""

    words: str
    """Its name and its columns, for the error about a row of no known format. Empty to leave it out of that."""
    read: Callable[[Row, RowSource], Task]
    columns: tuple[set[str], ...] = ()
    """A row that has all the columns of one of these sets is of this format. One that has some is told the rest."""
    recognises: Callable[[Row, RowSource], bool] = lambda row, source: False
    """For rows that their columns' names alone do not tell."""

    def fits(self, row: Row, source: RowSource) -> bool:
        return any(columns <= row.fields.keys() for columns in self.columns) or self.recognises(row, source)


def _code(read: Callable[[Row], Task]) -> Callable[[Row, RowSource], Task]:
    """An environment of the user's own gets the columns too."""
    return lambda row, source: replace(read(row), data=row.fields) if source.plain else read(row)


def _maths(fits: Callable[[Row], bool]) -> Callable[[Row, RowSource], bool]:
    """Such rows are left to a reward or an environment of the user's own. tmax rows may have the same columns."""

    def recognises(row: Row, source: RowSource) -> bool:
        is_tmax = "messages" in row.fields and (source.folders is not None or bool(row.fields.get("env_config")))
        return not source.plain and not is_tmax and fits(row)

    return recognises


def _is_tmax(row: Row, source: RowSource) -> bool:
    return "messages" in row.fields and source.folders is not None


def _tmax(row: Row, source: RowSource) -> Task:
    assert source.folders
    return tmax_task(row, source.folders(), source.settings)


# The first that fits a row reads it.
ROW_FORMATS = (
    RowFormat(
        "",
        lambda row, source: maths_rows.question_task(row, source.settings),
        recognises=lambda row, source: maths_rows.names_columns(source.settings),
    ),
    RowFormat(
        "HumanEval (prompt, test, entry_point)",
        _code(humaneval_task),
        columns=({"prompt", "test", "entry_point"},),
    ),
    RowFormat(
        "MBPP (prompt, test_list)",
        _code(mbpp_task),
        columns=({"prompt", "test_list"}, {"text", "test_list"}),
    ),
    RowFormat("DeepCoder (problem, tests)", _code(deepcoder_task), columns=({"problem", "tests"},)),
    RowFormat(
        "SWE (instance_id, repo, patch, FAIL_TO_PASS, PASS_TO_PASS)",
        _code(swe_task),
        columns=(SWE_COLUMNS,),
    ),
    RowFormat(
        "packed task folders (path, task_binary)",
        lambda row, source: packed_task(row, source.unpacker, source.settings),
        recognises=lambda row, source: "task_binary" in row.fields,
    ),
    RowFormat(
        "verl (prompt, reward_model)",
        lambda row, source: maths_rows.verl_task(row),
        recognises=_maths(maths_rows.is_verl_row),
    ),
    RowFormat(
        "RLVR (messages, ground_truth, dataset)",
        lambda row, source: maths_rows.rlvr_task(row),
        recognises=_maths(maths_rows.is_rlvr_row),
    ),
    RowFormat(
        "GSM8K and MATH (question or problem, answer)",
        lambda row, source: maths_rows.question_task(row, source.settings),
        recognises=_maths(maths_rows.is_question_row),
    ),
    RowFormat("tmax (messages, env_config)", _tmax, recognises=_is_tmax),
)


def row_task(row: Row, source: RowSource) -> Task:
    task = _known_task(row, source)
    if task is None and source.plain:
        return plain_task(row)
    if task is None and row.empty:
        # Its format knows what an empty value means, and can name the column.
        task = _known_task(replace(row, fields=dict.fromkeys(row.empty, "") | row.fields), source)
    if task is None:
        raise _unknown_format(row)
    return task


def _known_task(row: Row, source: RowSource) -> Task | None:
    fitting = next((row_format for row_format in ROW_FORMATS if row_format.fits(row, source)), None)
    return fitting.read(row, source) if fitting else None


def _unknown_format(row: Row) -> BadInputError:
    names = [*row.fields, *row.empty]
    found = f"(found: {', '.join(names)})"
    if "messages" in names and "env_config" in names:
        return row.error(f"tmax rows need their task folders, and no {TASK_DATA} lies beside them. Set tasks.folders")
    if "messages" in names:
        return row.error(f"it has messages but no tests {found}. {_OTHER_ROWS}. If it is from tmax, set tasks.folders")
    # Of formats that share as many columns with the row, the smallest lacks the fewest.
    every = sorted((columns for row_format in ROW_FORMATS for columns in row_format.columns), key=len)
    nearest = max(every, key=lambda columns: len(columns.intersection(names)))
    shared = nearest.intersection(names)
    if shared == {"prompt"}:
        return row.error(f"it has no tests {found}. Such rows need env.reward or an env.kind of your own")
    if shared and shared != nearest:
        return row.error(f'no "{min(nearest - shared)}" column {found}. Add it, or rename a column. {_OTHER_ROWS}')
    known = ", ".join(row_format.words for row_format in ROW_FORMATS if row_format.words)
    return row.error(
        f"not a known kind of task {found}. For maths questions, name their columns in tasks.question_column and "
        f"tasks.answer_column. {_OTHER_ROWS}. The known kinds are {known}"
    )
