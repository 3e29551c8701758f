"""`events.jsonl`: one line for each thing that happens. Reports read this, never log text."""

import contextlib
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sandloop.actors.records import Blame, Episode, Event, Outcome, last_command
from sandloop.actors.redaction import redact
from sandloop.orchestrator.store.writer import Writer, whole_file

log = logging.getLogger("sandloop")

FORMAT = 1
# Training waits for a hung disk, but a `RolloutService` goes on, and its events must not fill the memory.
_MAX_WAITING = 200_000

_WORTH_A_WARNING = {
    "worker_lost": "Env worker {worker} was lost, and is being replaced: {error}",
    "task_suspected": "Task {task_id} was in {function} when its worker was lost. That episode goes on apart.",
    "engine_lost": "Engine {engine} was lost, and is being replaced: {error}",
    "client_server_failed": "The server of client {client} fails, and is tried again: {error}",
    "ray_lost": "{error} Saving what can be saved.",
    "task_set_aside": "Task {task_id} is set aside: {error}",
    "task_taken_back": "Task {task_id} is no longer set aside: {why}.",
    "batch_skipped": "A batch of step {step} is skipped, as {error}.",
    "eval_incomplete": "The evaluation of step {step} {error}.",
    "image_failed": "No image for {label}: {error}",
    "checkpoint_skipped": "The checkpoint of step {step} is skipped: {error}",
    "warning": "{message}",
    "sweep_failed": "Sandboxes may be left until their lease ends, as the sweep failed: {error}",
    "lifetime_reached": "A sandbox reached sandbox.lifetime and was destroyed.",
    "sandbox_destroy_failed": "Sandbox {sandbox_id} could not be destroyed, and lives until its lease ends: {error}",
}


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Without any that a crash left unreadable."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, RecursionError):
                row = json.loads(line)
                if isinstance(row, dict):
                    yield row


def replace_text(path: Path, text: str) -> None:
    """A crash leaves the old text or the new."""
    with whole_file(path) as file:
        file.write(text.encode())


class JsonLines:
    """A file of whole lines. They reach it through its `Writer`, unbuffered and in their order."""

    def __init__(self, path: Path, writer: Writer | None = None) -> None:
        self._path = path
        self._writer = writer or Writer()
        self._closed = False
        self._file = path.open("a+b", buffering=0)
        # A power cut may have left half a line.
        size = self._file.tell()
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.truncate(path.read_bytes().rfind(b"\n") + 1)

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows and not self._closed:
            self._writer.write(self._path, partial(self._append, _lines(rows)))

    def amend_last(self, fields: Mapping[str, Any]) -> None:
        # As two writes, so that either can be tried again.
        row: dict[str, Any] = {}
        added = dict(fields)
        self._writer.write(self._path, lambda: row.update(self._take_last()))
        self._writer.write(self._path, lambda: self._append(_lines([row | added])))

    def flush(self) -> None:
        """The lines so far are safe from a power cut once the writer has come to this."""
        self._writer.write(self._path, lambda: os.fsync(self._file.fileno()))

    def close(self) -> None:
        self._closed = True
        self._writer.write(self._path, self._file.close)

    def _append(self, data: bytes) -> None:
        written = 0
        try:
            # A disk that fills up takes a part, and reports the error only at the next call.
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            if written:
                self._file.truncate(self._file.tell() - written)
            raise

    def _take_last(self) -> dict[str, Any]:
        data = os.pread(self._file.fileno(), os.fstat(self._file.fileno()).st_size, 0)
        start = data.rfind(b"\n", 0, -1) + 1
        last: dict[str, Any] = json.loads(data[start:] or "{}")
        self._file.truncate(start)
        return last


def _lines(rows: Sequence[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class Warnings:
    """Logs the events that the user must hear of, each text once: every worker has the same to say about a service."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def emit(self, event: str, **fields: Any) -> None:
        if event == "image_started" and event not in self._told:
            self._told.add(event)
            log.info("Preparing an image (%s). Other missing images follow as tasks need them.", fields["label"])
        if event not in _WORTH_A_WARNING:
            return
        warning = _WORTH_A_WARNING[event].format_map(fields)
        if warning not in self._told:
            self._told.add(warning)
            log.warning("%s", warning)


class Journal(JsonLines):
    """A run's events. Those that the user must hear of are logged too. The run folder owns it."""

    def __init__(self, path: Path, writer: Writer | None = None) -> None:
        super().__init__(path, writer)
        self._exclusions: Counter[Outcome] = Counter()
        self._warnings = Warnings()

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        rows = [{**row, "error": redact(str(row["error"]))} if row.get("error") else row for row in rows]
        if self._writer.waiting + self._writer.unwritten < _MAX_WAITING:
            super().write(rows)
        else:
            self._warnings.emit("warning", message=f"The disk is far behind, so {self._path} will lack some events.")
        for row in rows:
            self._warnings.emit(**row)

    def emit(self, event: str, **fields: Any) -> None:
        self.write([{"time": time.time(), "event": event, **fields}])

    def episodes_ended(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.write([_end_of(episode)])
            if episode.blame in (Blame.INFRA, Blame.TASK) and episode.outcome is not Outcome.CANCELLED:
                self._exclusions[episode.outcome] += 1
                count = self._exclusions[episode.outcome]
                # The 1st, 10th, 100th and so on: an outage must not bury the rest of the log.
                if str(count).rstrip("0") == "1":
                    log.warning(
                        "Excluded %s (%d so far) on task %s: %s",
                        episode.outcome,
                        count,
                        episode.task_id,
                        episode.detail,
                    )


def _end_of(episode: Episode) -> Event:
    return {
        "time": time.time(),
        "event": "episode_ended",
        "episode_id": episode.id,  # `Repeats` looks for it in this place.
        "group_id": episode.group_id,
        "task_id": episode.task_id,
        "image": episode.image,
        "outcome": episode.outcome,
        "blame": episode.blame,
        "reward": episode.reward,
        "turns": len(episode.turns),
        "deaths": episode.deaths,
        "recoveries": episode.recoveries,
        "restarts": episode.restarts,
        "sampled_tokens": episode.sampled_tokens,
        "seconds": round(episode.seconds, 3),
        "stage_seconds": {stage: round(seconds, 3) for stage, seconds in episode.stage_seconds.items()},
        "calls": len(episode.call_seconds),
        "detail": episode.detail,
        "last_command": last_command(episode.turns),
    }
