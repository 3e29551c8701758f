"""Whether a run folder belongs to the experiment that is about to use it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.store.branching import source_of
from sandloop.orchestrator.store.changes import Change
from sandloop.orchestrator.store.checkpoints import Checkpoint, CheckpointStore
from sandloop.orchestrator.store.last_attempt import LastAttempt

ELSEWHERE = "Choose another --run.name or --run.dir, or remove it."
SERVICE_DATABASE = "rollouts.db"


def digest_of(tasks: Sequence[Task]) -> str:
    return hashlib.sha256("\0".join(sorted(task.id for task in tasks)).encode(errors="replace")).hexdigest()


def has_history(path: Path) -> bool:
    return any(path.glob("episodes/step-*")) or any(path.glob("models/*")) or any(path.glob("checkpoints/step-*"))


def refuse_unusable_folder(path: Path, serves: bool = False) -> None:
    """The folder of a run that ended before its first step may be used for any other, but not for a service."""
    if path.exists() and not path.is_dir():
        raise BadInputError(f"run.dir: {path} is a file.")
    if (path / SERVICE_DATABASE).exists() and not serves:
        raise BadInputError(f"run.dir: {path} is the folder of `sandloop serve`. {ELSEWHERE}")
    if serves and (has_history(path) or (path / "checkpoints").exists()):
        raise BadInputError(f"run.dir: {path} holds a training run, and a service needs its own folder. {ELSEWHERE}")
    store = CheckpointStore(path / "checkpoints")
    if has_history(path) and not (store.has_any or store.awaits_its_first):
        raise BadInputError(f"run.dir: {path} holds an earlier run, with no checkpoint to resume from. {ELSEWHERE}")
    if (path / "config.toml").exists() and not (path / "run_id").exists():
        raise BadInputError(f"run.dir: {path} has a config.toml that no run wrote, and it would be overwritten.")


def with_its_origin(path: Path, config: Config) -> Config:
    """A branch that has a checkpoint of its own resumes whether or not `run.init_from` is given again."""
    if config.run.init_from or not CheckpointStore(path / "checkpoints").has_any:
        return config
    origin = LastAttempt.of(path).config.run.init_from
    return config.model_copy(update={"run": config.run.model_copy(update={"init_from": origin})})


def changed_settings(path: Path, config: Config) -> list[Change]:
    """Since the last attempt in the folder."""
    return LastAttempt.of(path).changes(with_its_origin(path, config))


def changed_tasks(path: Path, checkpoint: Checkpoint, tasks: Sequence[Task]) -> list[Change]:
    """One change if their ids differ from those of the last attempt, else none."""
    last = LastAttempt.of(path)
    before = last.tasks or checkpoint.state["tasks"]
    now = digest_of(tasks)
    if before == now:
        return []
    return [Change("tasks", _tasks_in_words(last.task_count, before), _tasks_in_words(len(tasks), now))]


def _tasks_in_words(count: int | None, digest: str) -> str:
    return f"ids {digest[:8]}" if count is None else f"{count} (ids {digest[:8]})"


def _how_to_go_on(path: Path) -> str:
    if not CheckpointStore(path / "checkpoints").has_any:
        return f"It has no checkpoint, so --run.accept_changes true starts it again from step 0. {ELSEWHERE}"
    return (
        "To go on from its last checkpoint with the change, pass --run.accept_changes true. For a new run, choose "
        f"another --run.name or --run.dir; with --run.init_from {path} that starts from this one's checkpoint."
    )


def _listed(changes: Sequence[Change]) -> str:
    return "; ".join(map(str, changes))


def refuse_other_experiment(path: Path, config: Config) -> None:
    """Also refuses a `run.init_from` that a run in this folder cannot start from."""
    changes = changed_settings(path, config) if has_history(path) else []
    impossible = [change for change in changes if change.is_impossible]
    if impossible and CheckpointStore(path / "checkpoints").has_any:
        raise BadInputError(
            f"run.dir: {path} belongs to another experiment: {_listed(impossible)}. A run keeps its model, its LoRA "
            f"settings and its run.init_from, even with run.accept_changes. {ELSEWHERE}"
        )
    unaccepted = [change for change in changes if change.needs_accepting and not config.run.accept_changes]
    if unaccepted:
        raise BadInputError(
            f"run.dir: {path} belongs to another experiment: {_listed(unaccepted)}. {_how_to_go_on(path)}"
        )
    source_of(path, config)


def refuse_unfit_checkpoint(path: Path, checkpoint: Checkpoint, config: Config, tasks: Sequence[Task]) -> None:
    if not config.run.accept_changes and changed_tasks(path, checkpoint, tasks):
        raise BadInputError(
            f"run.dir: {path} was trained on other tasks: {config.tasks.path} has changed, or the results in "
            "tasks.evaluation, or the eval settings that hold some out, or which of them are skipped "
            f"(sandbox.backend, sandbox.ignore_needs). {_how_to_go_on(path)}"
        )
    if checkpoint.step > config.run.steps:
        raise BadInputError(f"run.steps is {config.run.steps}, but {path} has already reached step {checkpoint.step}.")
