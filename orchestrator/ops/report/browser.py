"""Which of a run's stored episodes go on the page. A large run holds a hundred gigabytes of them."""

import json
import math
import re
import shlex
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.ops.report.transcripts import Transcripts
from sandloop.orchestrator.store.episode_files import storable
from sandloop.orchestrator.store.episodes import FILE_STEM
from sandloop.orchestrator.store.saved_run import SavedRun

_LISTED = ["episode_id", "task_id", "group_id", "fate", "outcome", "reward", "advantage"]
_BYTES_A_TOKEN = 6
_BYTES_AN_EPISODE = 400


@dataclass(frozen=True)
class Limits:
    """Bounds on the page's size, and on how much is read to make it."""

    listed: int = 20_000
    text_bytes: int = 10_000_000
    files: int = 120
    """That transcripts are taken from."""
    tokens_read: int = 200_000_000
    """In those files. A file has to be read from its start, however few of its rows are wanted."""
    tokens_shown: int = 16_000
    """Of one episode, unless it was asked for by its id."""
    tasks: int = 100_000
    """In the list of tasks."""


@dataclass(frozen=True)
class Choice:
    """The command's flags."""

    step: int | None = None
    task: str | None = None
    outcome: str | None = None
    episode: str | None = None
    tokenizer: str | None = None
    client: str | None = None

    @property
    def filters(self) -> dict[str, int | str]:
        given = {"step": self.step, "task": self.task, "outcome": self.outcome, "episode": self.episode}
        given["client"] = self.client
        return {flag: value for flag, value in given.items() if value is not None}

    @property
    def flags(self) -> str:
        return shlex.join(word for flag, value in self.filters.items() for word in (f"--{flag}", str(value)))


@dataclass
class Browser:
    """What the page's episode browser shows, and what is missing from it."""

    stored: int = 0
    """Episodes that match the choice."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """With `transcript`, where there was room for it."""
    unreadable_files: list[str] = field(default_factory=list)
    has_tokenizer: bool = True


@dataclass(frozen=True)
class _File:
    """One Parquet file of episodes. `kind` and `step` are from its name."""

    path: Path
    kind: str
    step: int
    tokens: int
    rows: int
    index: pa.Table
    """A row for each episode that matches the choice."""


def _tokens(columns: list[Any]) -> int:
    """From the metadata of a file's columns. Where an engine gave none, as many as its messages would make."""
    of_tokens = [column for column in columns if column.path_in_schema.startswith("token_ids.")]
    if any(column.is_stats_set and column.statistics.has_min_max for column in of_tokens):
        return sum(column.num_values for column in of_tokens)
    of_messages = [column for column in columns if column.path_in_schema.startswith("messages.")]
    return sum(column.total_uncompressed_size for column in of_messages) // _BYTES_A_TOKEN


def _indexed(path: Path, kind: str, step: int, choice: Choice, owners: Owners) -> _File:
    with pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        tokens = _tokens([group.column(number) for group in groups for number in range(group.num_columns)])
        index = file.read([*_LISTED, "segment"], use_threads=False)
        rows = file.metadata.num_rows
    wanted = {"segment": 0, "task_id": choice.task, "outcome": choice.outcome, "episode_id": choice.episode}
    for column, value in storable(wanted).items():
        if value is not None:
            index = index.filter(pc.equal(index[column], value))
    if choice.client is not None:
        is_own = [owners.of_group(group).client == choice.client for group in index["group_id"].to_pylist()]
        index = index.filter(pa.array(is_own, pa.bool_()))
    return _File(path, kind, step, tokens, rows, index.select(_LISTED))


def _order(outcomes: list[str], groups: list[str]) -> list[int]:
    """Each outcome in turn, so that no sample lacks a rare one. Within one, whole groups, in no order of time."""
    seen: Counter[str] = Counter()
    turns = {}
    for row in sorted(range(len(groups)), key=lambda row: zlib.crc32(groups[row].encode())):
        seen[outcomes[row]] += 1
        turns[row] = seen[outcomes[row]]
    return sorted(turns, key=turns.__getitem__)


def _spread(files: list[_File], limits: Limits) -> list[_File]:
    """As many as may be read: of each kind the last, the first, and then each that is furthest from those taken."""
    ranked = []
    for kind in ("step", "untrained", "eval", "served"):
        own = [file for file in files if file.kind == kind]
        steps = np.array([file.step for file in own], float)
        distance = np.full(len(own), np.inf)
        for rank in range(min(len(own), limits.files)):
            chosen = int(distance.argmax()) if rank else len(own) - 1
            distance = np.minimum(distance, np.abs(steps - steps[chosen]))
            distance[chosen] = -1
            # Trained steps get twice the share of each other kind.
            ranked.append((rank if kind == "step" else 2 * rank, own[chosen]))
    taken: list[_File] = []
    for _, file in sorted(ranked, key=lambda pair: pair[0])[: limits.files]:
        if not taken or file.tokens + sum(one.tokens for one in taken) <= limits.tokens_read:
            taken.append(file)
    return taken


def _add_transcripts(file: _File, rows: list[dict[str, Any]], transcripts: Transcripts, room: float) -> int:
    """To as many of the first rows as fit, and to one at least. Returns their size."""
    guess = min(file.tokens / file.rows, transcripts.most_tokens) * _BYTES_A_TOKEN + _BYTES_AN_EPISODE
    wanted = {row["episode_id"]: row for row in rows[: max(int(room / guess), 1)]}
    size = 0
    found = transcripts.read(file.path, set(wanted))
    for episode_id, row in wanted.items():
        own = len(json.dumps(found[episode_id], separators=(",", ":")))
        if not size or size + own <= room:
            row["transcript"] = found[episode_id]
            size = size + own
    return size


def _files(run: SavedRun, choice: Choice, owners: Owners, browser: Browser) -> list[_File]:
    files = []
    for path in sorted(run.path.glob("episodes/*.parquet")):
        named = FILE_STEM.fullmatch(path.stem)
        if not named:
            continue
        kind = named[1]
        step = int(named[2])
        if choice.step in (None, step):
            try:
                files.append(_indexed(path, kind, step, choice, owners))
            except (OSError, KeyError, pa.ArrowException):
                browser.unreadable_files.append(path.name)
    return [file for file in files if len(file.index)]


def _listed_rows(files: list[_File], room: int) -> dict[Path, list[dict[str, Any]]]:
    """Shares `room` rows among the files. The smallest go first, so that what one leaves goes to the rest."""
    listed = {}
    for number, file in enumerate(sorted(files, key=lambda file: len(file.index))):
        share = max(room // (len(files) - number), 1)
        order = _order(file.index["outcome"].to_pylist(), file.index["group_id"].to_pylist())[:share]
        listed[file.path] = [row | {"step": file.step} for row in file.index.take(order).to_pylist()]
        room -= len(order)
    return listed


def browse(run: SavedRun, choice: Choice, limits: Limits, owners: Owners) -> Browser:
    if choice.client is not None:
        owners.refuse_unknown(choice.client, run)
    if choice.step is not None and owners.is_service:
        raise BadInputError(f"--step: {run.path} is a service's folder, which has no steps. Choose with --client.")
    browser = Browser()
    files = _files(run, choice, owners, browser)
    if not files and choice.filters:
        raise BadInputError(f"{choice.flags}: {run.path} has no such episode.")
    browser.stored = sum(len(file.index) for file in files)
    listed = _listed_rows(files, limits.listed)
    read = _spread(files, limits)
    room = limits.text_bytes
    transcripts = Transcripts(run, owners, choice.tokenizer, math.inf if choice.episode else limits.tokens_shown)
    # The smallest first, as in `_listed_rows`.
    for number, file in enumerate(sorted(read, key=lambda file: file.tokens)):
        try:
            room -= _add_transcripts(file, listed[file.path], transcripts, room / (len(read) - number))
        except (OSError, KeyError, pa.ArrowException):  # A run that resumes removes and replaces files.
            browser.unreadable_files.append(file.path.name)
    browser.has_tokenizer = not transcripts.lacks_tokenizer
    rows = (row for own in listed.values() for row in own)
    browser.rows = sorted(rows, key=lambda row: (row["step"], _natural(row["episode_id"])))
    for row in browser.rows:
        row["client"] = owners.of_group(row["group_id"]).client
        for name in ("reward", "advantage"):
            if not math.isfinite(row[name] or 0):
                row[name] = None  # JSON has no NaN.
    return browser


def _natural(name: str) -> str:
    """A sort key by which g2 comes before g10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
