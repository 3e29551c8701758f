"""Finds a run's stored episodes and reads the chosen ones, a few rows at a time and without their tokens."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import pyarrow
import pyarrow.parquet

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Outcome
from sandloop.orchestrator.ops.clients import Owner, Owners
from sandloop.orchestrator.store.episodes import FILE_STEM
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.store.task_list import read_task_list
from sandloop.orchestrator.store.unfinished_evaluation import UnfinishedEvaluation

log = logging.getLogger("sandloop")

Row = dict[str, Any]
Source = Literal["training", "evaluation"]

_ROWS_A_READ = 16
_COLUMNS = ("episode_id", "task_id", "outcome", "reward", "reward_parts", "segment", "messages", "tools", "turns")


@dataclass(frozen=True)
class Choice:
    """Which episodes to export. An episode must meet every field that is set."""

    source: Source | Literal["all"] | None = None
    """None is a training's own episodes, without those of its held-out tasks, or all of an evaluation's."""
    min_reward: float | None = None
    max_reward: float | None = None
    tasks: Sequence[str] = ()
    """Ids, or patterns with `*`."""
    steps: range | None = None
    outcomes: Sequence[str] = ()
    """An excluded or a tampered episode is chosen only if its outcome is named here."""
    clients: Sequence[str] = ()
    """Of a service."""

    def why_not(self, row: Row, owner: Owner) -> str | None:
        """In words that follow a count. None if it is chosen."""
        reward = row["reward"]
        task_id = row["task_id"]
        if self.clients and owner.client not in self.clients:
            return "of other clients"
        if self.tasks and not any(task_id == one or fnmatchcase(task_id, one) for one in self.tasks):
            return "of other tasks"
        if self.outcomes and row["outcome"] not in self.outcomes:
            return "with other outcomes"
        if not self.outcomes and row["outcome"] == Outcome.TAMPERED:
            return "tampered"
        if not self.outcomes and reward is None:
            return "excluded"
        too_low = self.min_reward is not None and (reward is None or reward < self.min_reward)
        too_high = self.max_reward is not None and (reward is None or reward > self.max_reward)
        if too_low or too_high:
            return "with other rewards"
        return None if row["messages"] else "without a reply"


@dataclass(frozen=True)
class Chosen:
    """One episode: its rows, of which there is one for each segment, and where it was found."""

    run: SavedRun
    source: Source
    step: int | None
    """None in a service, which has a client instead."""
    rows: list[Row]
    owner: Owner


@dataclass(frozen=True)
class _File:
    step: int
    source: Source
    path: Path


def runs_in(folder: str) -> list[SavedRun]:
    """`sandloop eval` puts each evaluation below the run's folder. If that holds no training, it stands for them."""
    path = Path(folder).expanduser()
    if path.name == "episodes" and (path.parent / "events.jsonl").is_file():  # As `sandloop eval` prints it.
        path = path.parent
    evaluations = sorted(journal.parent for journal in path.glob("evals/*/events.jsonl"))
    if evaluations and not (path / "events.jsonl").exists():
        return [SavedRun(one) for one in evaluations]
    if evaluations:
        log.info("Only the training is exported. For an evaluation, name its folder, such as %s.", evaluations[-1])
    return [SavedRun(path)]


def _files_of(run: SavedRun) -> list[_File]:
    files = []
    for path in run.path.glob("episodes/*.parquet"):
        name = FILE_STEM.fullmatch(path.stem)
        if name:
            files.append(_File(int(name[2]), "evaluation" if name[1] == "eval" else "training", path))
    if not files:  # An evaluation that was interrupted has kept what it paid for.
        files = [_File(0, "evaluation", path) for path in UnfinishedEvaluation(run.path).path.glob("[!.]*.parquet")]
    return sorted(files, key=lambda file: (file.step, file.path))


def _rows_of(path: Path) -> Iterator[Row]:
    """A column that an older file lacks is absent from its rows."""
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
            columns = [name for name in _COLUMNS if name in file.schema_arrow.names]
            if "messages" not in columns:
                raise BadInputError(f"{path}: it is no file of episodes. Move it away to export the others.")
            for batch in file.iter_batches(_ROWS_A_READ, columns=columns, use_threads=False):
                yield from batch.to_pylist()
    except FileNotFoundError:
        return  # A live run has removed it.
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInputError(f"{path}: it cannot be read ({error}). Move it away to export the others.") from None


def chosen_episodes(run: SavedRun, choice: Choice, left_out: Counter[str]) -> Iterator[Chosen]:
    """In the order of their steps. It counts the others in `left_out`, by the reason."""
    files = _files_of(run)
    owners = Owners.of(run)
    if owners.is_service and choice.steps is not None:
        raise BadInputError(f"--step: {run.path} is a service's folder, which has no steps. Choose with --client.")
    # Before its first step, a training has stored only the episodes of its held-out tasks.
    is_a_training = any(file.source == "training" for file in files) or read_task_list(run.path) is not None
    source = choice.source or ("training" if is_a_training else "evaluation")
    for file in files:
        if source not in ("all", file.source):
            left_out[f"of the {file.source}"] += _count_of(file)
        elif choice.steps is not None and file.step not in choice.steps:
            left_out["of other steps"] += _count_of(file)
        else:
            for _, own_rows in groupby(_rows_of(file.path), lambda row: row["episode_id"]):
                rows = list(own_rows)
                owner = owners.of_episode(rows[0]["episode_id"])
                why_not = choice.why_not(rows[0], owner)
                if why_not:
                    left_out[why_not] += 1
                else:
                    yield Chosen(run, file.source, None if owners.is_service else file.step, rows, owner)


def _count_of(file: _File) -> int:
    """A file that is not wanted need not be readable."""
    try:
        return len(pyarrow.parquet.read_table(file.path, columns=["episode_id"])["episode_id"].unique())
    except (pyarrow.ArrowException, OSError):
        return 0
