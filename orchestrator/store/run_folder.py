"""The folder that holds all that a run leaves."""

import fcntl
import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import tomli_w

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.needs import Skipped
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.store.branching import settle_initial, source_of
from sandloop.orchestrator.store.changes import Change
from sandloop.orchestrator.store.checkpoints import Checkpoint, CheckpointStore
from sandloop.orchestrator.store.disk import Disk
from sandloop.orchestrator.store.episodes import EpisodeStore
from sandloop.orchestrator.store.identity import (
    changed_settings,
    changed_tasks,
    digest_of,
    has_history,
    refuse_other_experiment,
    refuse_unfit_checkpoint,
    refuse_unusable_folder,
    with_its_origin,
)
from sandloop.orchestrator.store.journal import FORMAT, Journal, JsonLines, read_lines, replace_text

log = logging.getLogger("sandloop")

_SWEPT_ATTEMPTS = 5


@dataclass(frozen=True)
class Attempt:
    """One start of a run. Its tag is on every sandbox that it makes."""

    number: int
    tag: str
    """Partly random, so that two copies of a folder never take each other's sandboxes for their own strays."""
    ended: tuple[str, ...]
    """The tags of earlier attempts that are known to be over, because this one holds the very lock that they held."""


@dataclass(frozen=True)
class RunFolder:
    """A run folder that is locked for this attempt, with its files open. `open_run_folder` owns it."""

    path: Path
    run_id: str
    """Random, and on every sandbox of the run as a tag. It stays the same in every attempt."""
    attempt: Attempt
    journal: Journal
    metrics: JsonLines
    episodes: EpisodeStore
    checkpoints: CheckpointStore
    resumed: Checkpoint | None
    disk: Disk
    initial: Checkpoint | None = None
    """The other run's checkpoint that this run branched from, for as long as it has none of its own."""

    @property
    def step(self) -> int:
        """The step after which this attempt starts."""
        return self.resumed.step if self.resumed else 0

    def flush(self) -> None:
        """Blocks until every line and every episode so far is on the disk. Raises `DiskError` if one is not."""
        self.journal.flush()
        self.metrics.flush()
        self.disk.flush()

    def model(self, step: int) -> Path:
        return self.path / "models" / f"step-{step}"


def new_subfolder(config: Config, kind: str) -> Path:
    """For work that trains nothing, and so may share `run.dir` with a run."""
    return config.run.folder / kind / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def _next_attempt(path: Path, id_file: TextIO, locked: bool, tasks: Sequence[Task]) -> tuple[str, Attempt]:
    """A copy of a run folder must not sweep the sandboxes of its original, nor write to its wandb run."""
    id_file.seek(0)
    run_id = id_file.read().strip()
    record = path / "attempt.json"
    inode = os.fstat(id_file.fileno()).st_ino
    try:
        last = json.loads(record.read_bytes())
        number = int(last["attempt"]) + 1
        original = Path(last["folder"], "run_id")
        ended = tuple(last["tags"]) if locked and last["inode"] == inode else ()
    except (OSError, ValueError, KeyError, TypeError):
        number = 1
        original = path / "run_id"
        ended = ()
    with suppress(OSError):
        if not original.samefile(path / "run_id") and original.read_text().strip() == run_id:
            run_id = ""
    if not run_id.isalnum():
        run_id = uuid.uuid4().hex[:16]
        id_file.truncate(0)
        print(run_id, file=id_file, flush=True)
    attempt = Attempt(number, f"{number}-{uuid.uuid4().hex[:8]}", ended)
    fields = {"attempt": number, "tags": [*ended, attempt.tag][-_SWEPT_ATTEMPTS:], "inode": inode}
    fields |= {"started_in": os.getcwd(), "tasks": digest_of(tasks), "task_count": len(tasks)}
    replace_text(record, json.dumps({"format": FORMAT, "folder": str(path.resolve()), **fields}))
    return run_id, attempt


def _cut_back(path: Path, to: Checkpoint | None, attempt: int) -> None:
    """Exports of the steps that are lost are kept, under another name."""
    step = to.step if to else 0
    EpisodeStore(path / "episodes").cut_back(step, to.state["untrained_files"] if to else [])
    rows = [row for row in read_lines(path / "metrics.jsonl") if step and row["training_step"] <= step]
    replace_text(path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    for model in path.glob("models/step-*"):
        if model.name[5:].isdigit() and int(model.name[5:]) > step:
            model.rename(model.with_name(f"abandoned-{attempt - 1}-{model.name}"))


def _checkpoint_to_resume(path: Path, config: Config, tasks: Sequence[Task]) -> Checkpoint | None:
    store = CheckpointStore(path / "checkpoints")
    checkpoint = store.newest_whole()
    if checkpoint:
        refuse_unfit_checkpoint(path, checkpoint, config, tasks)
        return checkpoint
    start = store.before_first_step()
    if start and start.state["tasks"] == digest_of(tasks):
        is_same_experiment = not any(change.needs_accepting for change in changed_settings(path, config))
        if is_same_experiment:
            return start
    # Nothing has been trained, so another experiment may have the folder.
    store.forget_start()
    return None


def _record_changes(journal: Journal, step: int, changes: Sequence[Change]) -> None:
    if changes:
        journal.emit("settings_changed", step=step, changes=[asdict(change) for change in changes])
        log.info("Changed after step %d: %s.", step, "; ".join(map(str, changes)))


def _record_branch(journal: Journal, path: Path, initial: Checkpoint) -> None:
    """Once, however often the run starts from it."""
    origin = {"source": initial.state["source"], "step": initial.step}
    earlier = [event for event in read_lines(path / "events.jsonl") if event.get("event") == "run_branched"]
    if not earlier or not origin.items() <= earlier[-1].items():
        journal.emit("run_branched", **origin)
    log.info("Starting from the weights and the optimiser of %s.", origin["source"])


def _as_stored(config: Config) -> str:
    """It loads again as a CONFIG, and must not then accept changes that nobody has seen."""
    settings = config.shareable()
    settings["run"]["accept_changes"] = False
    return tomli_w.dumps(settings)


def _list_skipped(file: Path, skipped: Sequence[Skipped]) -> None:
    if skipped:
        replace_text(file, "".join(json.dumps(asdict(task)) + "\n" for task in skipped))
    else:
        file.unlink(missing_ok=True)


@contextmanager
def open_run_folder(
    path: Path, config: Config, tasks: Sequence[Task] = (), skipped: Sequence[Skipped] = (), serves: bool = False
) -> Iterator[RunFolder]:
    """Locks the folder, and cuts it back to its last checkpoint. `tasks` are those to train on.

    A service takes back nothing that it has served, so its folder is not cut back.
    """
    refuse_unusable_folder(path, serves)
    earlier = (path / "run_id").exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        id_file = (path / "run_id").open("a+")
    except OSError as error:
        raise BadInputError(f"run.dir: cannot write to {path}: {error.strerror}.") from None
    with id_file, Disk(path, config) as disk:
        try:
            fcntl.flock(id_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            raise BadInputError(
                f"run.dir: another run is using {path}. Choose another --run.name or --run.dir."
            ) from None
        except OSError:
            locked = False  # Some network file systems have no locks.
        config = with_its_origin(path, config)
        if tasks or has_history(path):
            refuse_other_experiment(path, config)
        checkpoints = CheckpointStore(path / "checkpoints")
        initial = settle_initial(path, source_of(path, config)) if tasks and not checkpoints.has_any else None
        resumed = _checkpoint_to_resume(path, config, tasks)
        changes = []
        if resumed and resumed.step:
            changes = changed_settings(path, config) + changed_tasks(path, resumed, tasks)
        run_id, attempt = _next_attempt(path, id_file, locked, tasks)
        if earlier and not serves:
            _cut_back(path, resumed, attempt.number)
            checkpoints.remove_partial()
        checkpoints.begin(enabled=bool(tasks) and config.checkpoint.enabled)
        replace_text(path / "config.toml", _as_stored(config))
        _list_skipped(path / "skipped.jsonl", skipped)
        episodes = EpisodeStore(path / "episodes", disk.files, config.run.max_episodes_size)
        with (
            closing(Journal(path / "events.jsonl", disk.lines)) as journal,
            closing(JsonLines(path / "metrics.jsonl", disk.lines)) as metrics,
        ):
            disk.opened()
            journal.emit(
                "run_started",
                format=FORMAT,
                run_id=run_id,
                attempt=attempt.number,
                step=resumed.step if resumed else 0,
                name=config.run.name,
            )
            if resumed:
                _record_changes(journal, resumed.step, changes)
            if initial:
                _record_branch(journal, path, initial)
            try:
                yield RunFolder(path, run_id, attempt, journal, metrics, episodes, checkpoints, resumed, disk, initial)
                disk.flush()
            except BaseException as error:
                journal.emit("run_ended", ok=False, error=str(error) or type(error).__name__)
                raise
            journal.emit("run_ended", ok=True)
