"""Reads the rows of a JSON Lines, JSON, CSV, TSV or Parquet file, one at a time."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.tasks.csv_rows import is_table, table_values
from sandloop.orchestrator.tasks.json_rows import json_values
from sandloop.orchestrator.tasks.rows import Row, tidied
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.text import refuse_foreign
from sandloop.orchestrator.tasks.text_stream import read_text, with_newlines

_MAX_ROWS = 10_000_000
_PARQUET_BUFFER = 1 << 20


def read_rows(path: Path, settings: TaskSettings) -> Iterator[Row]:
    """Empty rows are skipped, and do not count in the numbering of default ids."""
    numbers = itertools.count()
    for count, (where, value) in enumerate(_values(path, settings)):
        _refuse_too_many(count, path)
        if not isinstance(value, dict | None):
            raise BadInputError(f"{where}: a task must be a JSON object, not {json.dumps(value)[:40]}.")
        fields = tidied(value or {}, where)
        if all(isinstance(item, str) and not item.strip() for item in fields.values()):
            continue
        if all(isinstance(item, dict) and "0" in item for item in fields.values()):
            raise BadInputError(f'{where}: this is a table by column. Write it with to_json(orient="records").')
        empty = tuple(name for name in map(str.lower, map(str.strip, value or {})) if name not in fields)
        yield Row(fields, where, f"{path.name.split('.')[0]}-{next(numbers)}", empty)


def _refuse_too_many(rows: int, path: Path) -> None:
    if rows > _MAX_ROWS:
        raise BadInputError(f"{path}: has more than {_MAX_ROWS:,} rows. Split it, and give a part.")


def _values(path: Path, settings: TaskSettings) -> Iterator[tuple[str, Any]]:
    """The content decides the format. Only a table whose first line does not look like one needs its file ending."""
    with path.open("rb") as file:
        start = file.read(32)
    refuse_foreign(start, path, as_rows=True)
    if start.startswith(b"PAR1"):
        return _parquet_values(path, settings)
    pieces = read_text(path, settings)
    first = next(pieces, "")
    pieces = itertools.chain([first], pieces)
    if is_table(path, first):
        return table_values(path, pieces, settings)
    return json_values(path, map(with_newlines, pieces), settings)


def _parquet_values(path: Path, settings: TaskSettings) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default it reads a whole row group at once, which may be the whole file.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False)
        _refuse_too_many(file.metadata.num_rows, path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        settings.refuse_unpacked(sum(group.total_byte_size for group in groups), path.stat().st_size, path)
        number = 0
        size = 0
        for batch in file.iter_batches(batch_size=16, use_threads=False):
            # Repeated values are stored once, so the sizes in the metadata can be far too small.
            size += batch.nbytes
            settings.refuse_above("max_size", size, path)
            if batch.nbytes > settings.max_task_size:
                for index in range(len(batch)):
                    where = f"{path} row {number + index + 1}"
                    settings.refuse_above("max_task_size", batch.slice(index, 1).nbytes, where)
            for value in batch.to_pylist():
                number += 1
                yield f"{path} row {number}", value
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise BadInputError(f"{path}: not a readable Parquet file ({error}).") from None
