"""The folder that holds all that a run leaves."""

import fcntl
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import tomli_w

from actors.errors import BadInputError
from orchestrator.config import Config
from orchestrator.telemetry.episode_store import EpisodeStore
from orchestrator.telemetry.journal import FORMAT, Journal, JsonLines


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run_id: str
    """Random, and on every sandbox of the run as a tag. It stays the same in every attempt."""
    attempt: int
    journal: Journal
    metrics: JsonLines
    episodes: EpisodeStore

    def model(self, step: int) -> Path:
        return self.path / "models" / f"step-{step}"


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    run_dir: str
    model: str
    held_out_before: float | None
    held_out_after: float | None
    set_aside: dict[str, str]
    seconds: float


def refuse_used_folder(path: Path) -> None:
    """A run that ended before its first step has nothing worth keeping, so its folder may be used again."""
    if path.exists() and not path.is_dir():
        raise BadInputError(f"run.dir: {path} is a file.")
    if any(path.glob("episodes/step-*")) or any(path.glob("models/*")):
        raise BadInputError(
            f"run.dir: {path} holds an earlier run. Choose another --run.name or --run.dir, or remove it."
        )
    if (path / "config.toml").exists() and not (path / "run_id").exists():
        raise BadInputError(f"run.dir: {path} has a config.toml that no run wrote, and it would be overwritten.")


def _next_attempt(path: Path, id_file: TextIO) -> tuple[str, int]:
    """A copy of a run folder gets an id of its own, or it would sweep the sandboxes of its original."""
    id_file.seek(0)
    run_id, record = id_file.read().strip(), path / "attempt.json"
    try:
        last = json.loads(record.read_bytes())
        attempt, original = int(last["attempt"]), Path(last["folder"], "run_id")
    except (OSError, ValueError, KeyError, TypeError):
        attempt, original = 0, path / "run_id"
    with suppress(OSError):
        if not original.samefile(path / "run_id") and original.read_text().strip() == run_id:
            run_id = ""
    if not run_id.isalnum():
        run_id = uuid.uuid4().hex[:16]
        id_file.truncate(0)
        print(run_id, file=id_file, flush=True)
    record.write_text(json.dumps({"format": FORMAT, "attempt": attempt + 1, "folder": str(path.resolve())}))
    return run_id, attempt + 1


@contextmanager
def open_run_folder(path: Path, config: Config) -> Iterator[RunFolder]:
    refuse_used_folder(path)
    earlier = (path / "run_id").exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        id_file = (path / "run_id").open("a+")
    except OSError as error:
        raise BadInputError(f"run.dir: cannot write to {path}: {error.strerror}.") from None
    with id_file:
        try:
            fcntl.flock(id_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(
                f"run.dir: another run is using {path}. Choose another --run.name or --run.dir."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        run_id, attempt = _next_attempt(path, id_file)
        if earlier:
            shutil.rmtree(path / "episodes", ignore_errors=True)
        (path / "config.toml").write_text(tomli_w.dumps(config.shareable()), encoding="utf-8")
        with closing(Journal(path / "events.jsonl")) as journal, closing(JsonLines(path / "metrics.jsonl")) as metrics:
            journal.emit("run_started", format=FORMAT, run_id=run_id, attempt=attempt, name=config.run.name)
            try:
                yield RunFolder(path, run_id, attempt, journal, metrics, EpisodeStore(path / "episodes"))
            except BaseException as error:
                journal.emit("run_ended", ok=False, error=str(error) or type(error).__name__)
                raise
            journal.emit("run_ended", ok=True)
