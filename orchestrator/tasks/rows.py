"""Reads the rows of a JSON Lines, JSON or Parquet file. The content decides which it is, not the name."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import BadInputError
from orchestrator.tasks.settings import TaskSettings
from orchestrator.tasks.text import decode_text

GZIP_MAGIC = b"\x1f\x8b"
_MAX_ROWS = 10_000_000
# Real task files shrink 5 to 50 times. Far more than that is a bomb, and can be refused before it is unpacked.
_MAX_EXPANSION = 500
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True, slots=True)
class Row:
    fields: dict[str, Any]
    where: str
    """The file and line, for messages."""
    default_id: str

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"{self.where}: {problem}.")

    @property
    def id(self) -> str:
        named = self.fields.get("task_id", self.fields.get("id", self.default_id))
        # pandas writes a column of whole numbers with a gap as decimals.
        return str(int(named) if isinstance(named, float) and named.is_integer() else named)

    def text(self, name: str, default: str | None = None) -> str:
        value = self.fields.get(name, default)
        if not isinstance(value, str) or (default is None and not value.strip()):
            raise self.error(f'"{name}" must be text that is not empty')
        return value.replace("\r\n", "\n")

    def nested(self, name: str) -> Any:
        """A list or an object, which some datasets store as JSON text."""
        value = self.fields.get(name)
        try:
            return json.loads(value) if isinstance(value, str) and value.strip() else value
        except (ValueError, RecursionError) as error:
            raise self.error(f'"{name}" is not valid JSON ({error})') from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet fills absent fields with nulls, which must not override defaults."""
    return {name: value for name, value in fields.items() if value is not None}


def too_large(where: object, limit: int, setting: str) -> BadInputError:
    return BadInputError(
        f"{where}: holds more than {limit / (1 << 20):g} MB. If that is intended, raise tasks.{setting}."
    )


def read_rows(path: Path, settings: TaskSettings) -> Iterator[Row]:
    with path.open("rb") as file:
        magic = file.read(4)
    values = _parquet_values(path, settings) if magic == b"PAR1" else _json_values(path, magic, settings)
    for index, (where, value) in enumerate(values):
        if not isinstance(value, dict):
            raise BadInputError(f"{where}: a task must be a JSON object, not {json.dumps(value)[:40]}.")
        if fields := {name.strip().lower(): item for name, item in without_nulls(value).items()}:
            yield Row(fields, where, f"{path.name.split('.')[0]}-{index}")


def _parquet_values(path: Path, settings: TaskSettings) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        if file.metadata.num_rows > _MAX_ROWS:
            raise BadInputError(f"{path}: has more than {_MAX_ROWS:,} rows.")
        if (
            sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            > settings.max_size
        ):
            raise too_large(path, settings.max_size, "max_size")
        number = size = 0
        for batch in file.iter_batches(batch_size=64):
            # Repeated values are stored once, so the sizes in the metadata can be far too small.
            if (size := size + batch.nbytes) > settings.max_size:
                raise too_large(path, settings.max_size, "max_size")
            for value in batch.to_pylist():
                number += 1
                yield f"{path} row {number}", value
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInputError(f"{path}: not a readable Parquet file ({error}).") from None


def _read_bounded(path: Path, compressed: bool, settings: TaskSettings) -> bytes:
    stored = path.stat().st_size
    if stored > settings.max_size:
        raise too_large(path, settings.max_size, "max_size")
    data, line_start = bytearray(), 0
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            while chunk := file.read(min(settings.max_task_size, 16 << 20)):
                data += chunk
                if len(data) > settings.max_size:
                    raise too_large(path, settings.max_size, "max_size")
                line_end = data.find(b"\n", len(data) - len(chunk))
                too_long = (line_end if line_end >= 0 else len(data)) - line_start > settings.max_task_size
                if too_long or len(data) > max(settings.max_task_size, stored * _MAX_EXPANSION):
                    line = data.count(b"\n", 0, line_start) + 1
                    raise too_large(
                        f"{path} line {line}" if too_long else path, settings.max_task_size, "max_task_size"
                    )
                if line_end >= 0:
                    line_start = data.rfind(b"\n") + 1
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInputError(f"{path}: the gzip data is damaged or cut short ({error}).") from None
    return bytes(data)


def _json_values(path: Path, magic: bytes, settings: TaskSettings) -> Iterator[tuple[str, Any]]:
    """Takes objects one after another, on a line each or not, and arrays of them."""
    text = decode_text(_read_bounded(path, magic.startswith(GZIP_MAGIC), settings), str(path))
    decoder = json.JSONDecoder()
    position, counted, line, in_array = 0, 0, 1, False
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] in (",]" if in_array else ",["):
            in_array ^= text[position] != ","
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" if error.lineno == line else f"noticed on line {error.lineno}"
            raise BadInputError(
                f"{path} line {line}: not valid JSON ({error.msg.removesuffix(' at')}, {place})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{path} line {line}: not valid JSON ({error}).") from None
        wrapped = isinstance(value, dict) and next((value[k] for k in ("tasks", "data", "rows") if k in value), None)
        if isinstance(wrapped, list) and not in_array and len(value) < 3:
            yield from ((f"{path} item {number}", item) for number, item in enumerate(wrapped, start=1))
        else:
            yield f"{path} line {line}", value
    if in_array:
        raise BadInputError(f"{path} line {line}: the file ends before its list does. Was it cut short?")
