"""The rows of a CSV or TSV file, as spreadsheets save them. Every value stays text, and an empty cell is absent.

Commas, semicolons, tabs or `|` may separate the cells. Unnamed columns and a title above the header are ignored.
"""

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.tasks.csv_cells import CellReader
from sandloop.orchestrator.tasks.csv_header import Header, find_header
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.text_stream import with_newlines

TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_HEADER = re.compile(r'\s*(sep=.\n|[,;\t]?"?\w[\w .-]*"?([,;\t] ?"?\w[\w .-]*"?)+[,;\t]*\n)')
_JSON = re.compile(r"[\s\ufeff]*(\{|\[\s*[{\]])")
_TOTAL = re.compile(r"\s*(Grand |Sub)?(Total|total|TOTAL)s?:?\s*")
_LINES_TO_SEARCH = 20


def is_table(path: Path, start: str) -> bool:
    if path.name.lower().endswith(TABLE_SUFFIXES):
        return not _JSON.match(start)
    return bool(_HEADER.match(with_newlines(start[:10_000])))


def table_values(path: Path, pieces: Iterator[str], settings: TaskSettings) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)  # Ours is tasks.max_task_size.
    lines = _Lines(path, pieces, settings)
    top = list(itertools.islice(lines, _LINES_TO_SEARCH))
    header = find_header([with_newlines(line) for line in top], path, settings)
    if header is None:
        return
    reader = CellReader(header.delimiter, settings.decimal_comma)
    where = ""
    last_row: list[str] = []
    for where, cells in _records(itertools.chain(top[header.lines_above + 1 :], lines), lines, header, path):
        _refuse_misshapen(cells, header, where)
        # A column with no name, such as pandas' index, is left out.
        named = itertools.zip_longest(header.names, cells, fillvalue="")
        yield where, {name: reader.value(name, cell, where) for name, cell in named if name}
        last_row = cells
    if last_row and _TOTAL.fullmatch(next(filter(str.strip, last_row))):
        raise BadInputError(f"{where}: the last row looks like a total. Remove it or, if it is a task, move it up.")


def _records(rest: Iterator[str], lines: "_Lines", header: Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Without empty rows, and without the header again, as files that were joined with `cat` have it."""
    records = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        lines.row_start = header.lines_above + records.line_num + 2
        lines.row_size = 0
        where = f"{path} line {lines.row_start}"
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInputError(
                f"{where}: a quote is not closed, or has text after it ({error}). Double each quote inside a cell."
            ) from None
        is_header_again = [cell.strip('\ufeff "') for cell in cells] == [cell.strip(' "') for cell in header.cells]
        if any(map(str.strip, cells)) and not is_header_again:
            yield where, cells


class _Lines:
    """The lines of a text. It refuses a row that is too large, which may span many lines."""

    def __init__(self, path: Path, pieces: Iterator[str], settings: TaskSettings) -> None:
        self.row_start = 1
        self.row_size = 0
        self._lines = self._split(path, pieces, settings)

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def _split(self, path: Path, pieces: Iterator[str], settings: TaskSettings) -> Iterator[str]:
        begun: list[str] = []
        for piece in pieces:
            for part in io.StringIO(piece, newline=""):
                self.row_size += len(part)
                if self.row_size > settings.max_task_size:
                    settings.refuse_above("max_task_size", self.row_size, f"{path} line {self.row_start}")
                begun.append(part)
                if part.endswith(("\n", "\r")):
                    yield "".join(begun)
                    begun.clear()
        if begun:
            yield "".join(begun)


def _refuse_misshapen(cells: list[str], header: Header, where: str) -> None:
    """Some programs leave out the empty cells at the end of a row. But a line with no delimiter at all is no row."""
    is_too_long = any(map(str.strip, cells[len(header.names) :]))
    if is_too_long or (len(cells) == 1 and any(header.names[1:])):
        raise BadInputError(
            f"{where}: the header has {len(header.names)} columns, and this line has {len(cells)}. Remove any line "
            f"that is not a task, and put a cell that holds {header.delimiter!r} or a line break in double quotes."
        )
