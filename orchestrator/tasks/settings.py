"""The `tasks` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from sandloop.actors.errors import BadInputError
from sandloop.actors.settings import Settings, Size

# Real task files shrink 5 to 50 times. Far more than that is a bomb, and can be refused before it is unpacked.
_MAX_EXPANSION = 500
_OF_A_RANGE = ("min_pass_rate", "max_pass_rate", "keep_unevaluated")


class TaskSettings(Settings):
    """Where the tasks come from, which of them are used, and how large they may be."""

    path: str = Field(
        "",
        description="A task file, folder or archive, a Hub dataset's name, or `builtin:NAME`. Download a Hub dataset "
        "first if it consists of plain task folders.",
    )
    split: str = Field("train", description="Which files to read from a dataset that has several splits.")
    subset: str | None = Field(None, description="Which folder to read from a dataset that has several.")
    folders: str | None = Field(
        None,
        description="The task folders of tmax rows: a folder, an archive or a Hub dataset. Unset: `task-data.tar.gz` "
        "beside the rows.",
    )
    encoding: str | None = Field(None, description="The encoding of task files that are not UTF-8, such as `cp1252`.")
    decimal_comma: bool | None = Field(
        None,
        description="Whether a CSV or TSV file writes 1234.5 as `1.234,5`. Unset: a cell that looks like that is "
        "reported.",
    )
    ids: list[str] = Field([], description="Use only the tasks with these ids.")
    ids_file: str | None = Field(None, description="A file with more ids to use. Each line has an id or a `#` comment.")
    filter: dict[str, Any] = Field(
        {},
        description="Use only the tasks whose data meets every condition, which is a value, a list of values, or a "
        "table with `min`, `max` or `not`. `a.b` is a key inside a column, letter case is ignored, and a list in the "
        "data matches if any item does. A task that lacks the key is kept only by `not`.",
    )
    sample: Annotated[int, Field(ge=1)] | None = Field(
        None,
        description="Use only this many tasks, drawn at random. The draw depends only on the ids and "
        "`tasks.sample_seed`, and a larger sample contains the smaller one.",
    )
    sample_seed: int = Field(0, description="The seed with which `tasks.sample` draws.")
    question_column: str | None = Field(
        None,
        description="Read the rows as maths tasks, with the question in this column. Unset: `question` or `problem`.",
    )
    answer_column: str | None = Field(
        None,
        description="Read the rows as maths tasks, with the reference answer in this column. `a.b` is a key inside a "
        "column. Unset: `answer`.",
    )
    limit: Annotated[int, Field(ge=1)] | Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="Use only this many tasks, from the start. A number below 1 is a share of them."
    )
    evaluation: str | None = Field(
        None,
        description="Train only on the tasks whose pass rate in this evaluation is from `min_pass_rate` to "
        "`max_pass_rate`, and keep all held-out tasks. Give its folder, its `episodes/eval-<step>.parquet`, or a file "
        "with the output of `sandloop eval --json`. One of several environments can set an empty value to keep all "
        "its tasks.",
    )
    min_pass_rate: float | None = Field(None, ge=0, le=1, description="The lowest pass rate that is kept. Unset: 0.")
    max_pass_rate: float | None = Field(None, ge=0, le=1, description="The highest pass rate that is kept. Unset: 1.")
    keep_unevaluated: bool | None = Field(
        None, description="Also train on the tasks that this evaluation did not grade. Unset: false."
    )
    max_size: Size = Field(4 << 30, description="The most that one task file or archive may hold, unpacked.")
    max_task_size: Size = Field(
        256 << 20,
        description="The most that one task's files, or one row, may hold. It also limits a whole file that is "
        "compressed more than 500-fold.",
    )

    @field_validator("limit", mode="wrap")
    @classmethod
    def _a_count_or_a_share(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        if re.fullmatch(r"1\.0+", str(value)):
            raise ValueError("should be 1 for one task, or unset for all")
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a number of tasks such as 100, or a share of them such as 0.1") from None

    @field_validator("ids", mode="before")
    @classmethod
    def _as_typed(cls, value: object) -> object:
        """An id may be a number. A flag's `a,b` arrives as one item."""
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) == 1 and isinstance(items[0], str):
            items = [item.strip() for item in items[0].split(",")]
        return [str(item) if type(item) is int else item for item in items]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "".encode("utf-8" if value is None else value)
        except LookupError:
            raise ValueError("should be an encoding that Python knows, such as cp1252") from None
        return value

    @field_validator("filter")
    @classmethod
    def _no_empty_condition(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name, wanted in value.items():
            if wanted in (None, {}, []):
                raise ValueError(f'should give "{name}" a value')
            if isinstance(wanted, dict):
                cls._no_empty_condition(wanted)
        return value

    @property
    def pass_rates(self) -> tuple[float, float]:
        """Both ends of the range."""
        return self.min_pass_rate or 0.0, 1.0 if self.max_pass_rate is None else self.max_pass_rate

    def refuse_unusable_range(self) -> None:
        """An empty `evaluation` is how one environment opts out of the range that it inherits."""
        given = [name for name in _OF_A_RANGE if getattr(self, name) is not None]
        if given and self.evaluation is None:
            raise BadInputError(f"tasks.{given[0]}: it needs tasks.evaluation, the evaluation that has the pass rates.")
        if self.evaluation and self.min_pass_rate is None and self.max_pass_rate is None:
            raise BadInputError(
                "tasks.evaluation: give the range too, with tasks.min_pass_rate or tasks.max_pass_rate."
            )
        lowest, highest = self.pass_rates
        if lowest > highest:
            raise BadInputError(f"tasks.min_pass_rate: {lowest:g} is above tasks.max_pass_rate, which is {highest:g}.")

    def unchosen(self) -> "TaskSettings":
        """Without the settings that choose among the tasks."""
        return self.model_copy(update={"ids": [], "ids_file": None, "filter": {}, "sample": None, "limit": None})

    def refuse_unpacked(self, size: int, stored: int, where: object) -> None:
        """`size` is what has come so far of a file of `stored` bytes."""
        self.refuse_above("max_size", size, where)
        if size > stored * _MAX_EXPANSION:
            self.refuse_above("max_task_size", size, where)

    def refuse_above(self, limit: Literal["max_size", "max_task_size"], size: int, where: object) -> None:
        most = getattr(self, limit)
        if size > most:
            raise BadInputError(
                f"{where}: holds more than {most / (1 << 20):g} MB. If that is intended, raise tasks.{limit}."
            )
