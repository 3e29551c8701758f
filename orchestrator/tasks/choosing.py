"""Chooses among tasks as they are read: by id, by a filter on their data, by a seeded sample, and by a limit.

The choice comes before any task is held out or skipped, and does not apply to the tasks of `eval.path`.
"""

import contextlib
import difflib
import hashlib
import heapq
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks.rows import as_id
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.text import decode_text

_OPERATORS = {"min", "max", "not"}
_EXAMPLES = 5
_MAX_NAMES = 30


class Found(NamedTuple):
    """A task, with what `tasks.filter` looks at."""

    task: Task
    data: Mapping[str, Any]
    """Its `Task.data`, and the columns of its row if it has one."""


def choose(found: Iterable[Found], settings: TaskSettings, must_match: bool = True) -> list[Task]:
    """Without `must_match`, ids or a filter that find nothing at all are no error."""
    if settings.ids or settings.ids_file:
        found = _with_ids(found, settings, must_match)
    if settings.filter:
        found = _filtered(found, settings, must_match)
    tasks: Iterable[Task] = (one.task for one in found)
    if settings.sample:
        tasks = _sampled(tasks, settings.sample, settings.sample_seed)
    elif settings.ids or settings.ids_file or settings.filter:
        tasks = list(tasks)  # Their mistakes show only at the end.
    return _first(settings.limit, tasks)


def _first(limit: float | None, tasks: Iterable[Task]) -> list[Task]:
    """`limit` is a count or, as a fraction, a share."""
    if limit is None or isinstance(limit, int):
        return list(itertools.islice(tasks, limit))
    every = list(tasks)
    return every[: max(1, int(limit * len(every)))]


def _sampled(tasks: Iterable[Task], count: int, seed: int) -> list[Task]:
    """It goes by id, so the files' order does not matter, and a larger sample holds the smaller one."""

    def rank(numbered: tuple[int, Task]) -> bytes:
        return hashlib.sha256(f"sample {seed} {numbered[1].id}".encode(errors="replace")).digest()

    chosen = dict(heapq.nsmallest(count, enumerate(tasks), key=rank))
    return [chosen[number] for number in sorted(chosen)]


def _ids_in(name: str) -> list[str]:
    try:
        text = decode_text(Path(os.path.expanduser(name)).read_bytes(), name)
    except OSError as error:
        raise BadInputError(f"tasks.ids_file: {name}: {error.strerror}.") from None
    lines = [line.strip() for line in text.split("\n")]
    ids = [line for line in lines if line and not line.startswith("#")]
    if not ids:
        raise BadInputError(f"tasks.ids_file: {name} lists no id.")
    return ids


def _with_ids(found: Iterable[Found], settings: TaskSettings, must_match: bool) -> Iterator[Found]:
    missing = dict.fromkeys(settings.ids + (_ids_in(settings.ids_file) if settings.ids_file else []))
    listed = len(missing)
    others = []
    for one in found:
        if one.task.id not in missing:
            others.append(one.task.id)
            continue
        del missing[one.task.id]
        yield one
        if not missing:
            return
    if must_match or len(missing) < listed:
        first = next(iter(missing))
        setting = "tasks.ids" if first in settings.ids else "tasks.ids_file"
        more = f", nor {len(missing) - 1} more of those listed" if len(missing) > 1 else ""
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(first, others, n=1))
        raise BadInputError(f"{setting}: {settings.path} has no task {first}{more}.{nearest}")


def _conditions(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted name."""
    for name, wanted in table.items():
        if isinstance(wanted, dict) and not wanted.keys() <= _OPERATORS:
            yield from _conditions(wanted, f"{prefix}{name}.")
        else:
            yield prefix + name, wanted


def _filtered(found: Iterable[Found], settings: TaskSettings, must_match: bool) -> Iterator[Found]:
    conditions = dict(_conditions(settings.filter))
    examples: dict[str, set[str]] = {name: set() for name in conditions}
    names: set[str] = set()
    has_a_match = False
    for one in found:
        if len(names) < _MAX_NAMES:
            names.update(one.data)
        values = {name: _values_at(one.data, name) for name in conditions}
        for name, seen in examples.items():
            seen.update(as_id(value)[:40] for value in values[name][: _EXAMPLES - len(seen)])
        if all(_passes(values[name], wanted, name) for name, wanted in conditions.items()):
            has_a_match = True
            yield one
    if not must_match:
        return
    for name, seen in examples.items():
        if not seen:
            known = ", ".join(sorted(names)) or "nothing"
            raise BadInputError(f'tasks.filter: no task of {settings.path} has "{name}" (found: {known}).')
    if not has_a_match:
        known = "; ".join(f"{name}: {', '.join(sorted(seen))}" for name, seen in examples.items())
        raise BadInputError(f"tasks.filter: no task of {settings.path} passes it. Some of their values are {known}.")


def _parsed(value: Any) -> Any:
    """Some datasets, and every CSV file, store lists and objects as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _values_at(data: Any, name: str) -> list[Any]:
    """Nothing if it is absent, and each item if it is a list."""
    if not isinstance(data, Mapping):
        return []
    fields = {str(key).lower(): value for key, value in data.items()}
    if name.lower() not in fields:
        outer, dot, inner = name.lower().partition(".")
        return _values_at(_parsed(fields.get(outer)), inner) if dot else []
    value = _parsed(fields[name.lower()])
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _equals(value: object, wanted: object) -> bool:
    """A table has all its values as text, so the number 3 fits "3.0", and true fits "TRUE"."""
    if type(wanted) in (int, float) and isinstance(value, str):
        with contextlib.suppress(ArithmeticError):
            return Decimal(value) == Decimal(str(wanted))
    return as_id(value).casefold() == as_id(wanted).casefold()


def _passes(values: list[Any], wanted: Any, name: str) -> bool:
    if not isinstance(wanted, dict):
        allowed = wanted if isinstance(wanted, list) else [wanted]
        return any(_equals(value, one) for value in values for one in allowed)
    if "not" in wanted and _passes(values, wanted["not"], name):
        return False
    if not wanted.keys() & {"min", "max"}:
        return True
    lowest = _number(wanted.get("min", "-inf"), name)
    highest = _number(wanted.get("max", "inf"), name)
    return any(lowest <= _number(value, name) <= highest for value in values)


def _number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadInputError(f'tasks.filter: min and max of "{name}" compare numbers, not {value!r:.40}.') from None
