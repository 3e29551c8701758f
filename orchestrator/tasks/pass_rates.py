"""Chooses the tasks of a training by their pass rates in an earlier evaluation.

A pass rate is the share of a task's graded episodes that got the highest reward, and tasks are matched by id. Only
training uses the range, so `eval` and `train` can share a config. Held-out tasks are all kept, so that runs with
different ranges stay comparable. Another evaluation or range counts as a change of the run.
"""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.text import decode_text, parse_toml

log = logging.getLogger("sandloop")

_SETTING = "tasks.evaluation"
_WHAT_TO_NAME = "Name the folder that `sandloop eval` printed, or a file with the output of `sandloop eval --json`."
_MAX_NAMED = 5


@dataclass
class _Score:
    """How one task's episodes did. Excluded episodes are in neither count."""

    graded: int = 0
    passed: int = 0


_Scores = dict[str, dict[str, _Score]]
"""By environment, and then by the task's id within it. The only environment of a run has no name."""


class _PrintedTask(BaseModel):
    id: str
    graded: NonNegativeInt
    passed: NonNegativeInt


class _Printed(BaseModel):
    """What is used of the output of `sandloop eval --json`."""

    tasks: list[_PrintedTask]
    environments: dict[str, Any] = {}


def by_pass_rate(tasks: Sequence[Task], settings: TaskSettings, environment: str, highest_reward: float) -> list[Task]:
    """Those of one environment's tasks that `tasks.evaluation` puts within the range. Without it, all of them.

    The ids do not yet start with the environment's name. `highest_reward` is a pass, unless the evaluation set its own.
    """
    if not settings.evaluation or not tasks:
        return list(tasks)
    path = _results_file(Path(os.path.expanduser(settings.evaluation)))
    try:
        every = _stored_scores(path, highest_reward) if path.suffix == ".parquet" else _printed_scores(path)
    except OSError as error:
        raise BadInputError(f"{_SETTING}: {error.filename or path}: {error.strerror or error}.") from None
    scores = _scores_of(tasks, every, environment, path)
    rates = {task_id: score.passed / score.graded for task_id, score in scores.items() if score.graded}
    lowest, highest = settings.pass_rates
    unevaluated = {task.id for task in tasks if task.id not in rates}
    within = {task_id for task_id, rate in rates.items() if lowest <= rate <= highest}
    summary = _summary(rates.values(), settings, len(unevaluated))
    kept = within | unevaluated if settings.keep_unevaluated else within
    if not kept:
        raise BadInputError(f"{_SETTING}: no task is left to train on. {summary} {_advice(scores.values())}")
    of_environment = f" of {environment}" if environment else ""
    log.info("%s chooses %d of the %d tasks%s. %s", settings.evaluation, len(kept), len(tasks), of_environment, summary)
    return [task for task in tasks if task.id in kept]


def _summary(rates: Iterable[float], settings: TaskSettings, unevaluated: int) -> str:
    lowest, highest = settings.pass_rates
    sides = Counter("below" if rate < lowest else "above" if rate > highest else "within" for rate in rates)
    text = f"Pass rates from {lowest:g} to {highest:g}: {sides['within']:,} within, {sides['below']:,} below, "
    text += f"{sides['above']:,} above."
    if unevaluated:
        fate = "kept" if settings.keep_unevaluated else "left out"
        text += f" With no graded episode, and so {fate} (tasks.keep_unevaluated): {unevaluated:,}."
    return text


def _advice(scores: Collection[_Score]) -> str:
    most = max(score.graded for score in scores)
    if most == 0:
        return "Every episode of these tasks was excluded. See why with `sandloop failures`, and evaluate again."
    if most == 1:
        return "With one episode for each task, every rate is 0 or 1. Evaluate again with --eval.samples 8."
    if not any(score.passed for score in scores):
        return "No episode got the highest reward. If a penalty keeps every reward below it, evaluate without that."
    return "Widen the range with tasks.min_pass_rate and tasks.max_pass_rate."


def _results_file(path: Path) -> Path:
    """A folder must hold just one evaluation. The newest would be another one by the time that the run resumes."""
    if not path.exists():
        raise BadInputError(f"{_SETTING}: {path}: no such file or folder. {_WHAT_TO_NAME}")
    if not path.is_dir():
        return path
    folders = sorted(path.glob("evals/*/")) or sorted(one.parent for one in path.glob("*/events.jsonl"))
    files = [file for folder in folders or [path] for file in sorted(folder.glob("episodes/eval-*.parquet"))]
    files = files or sorted(path.glob("eval-*.parquet"))
    if len(files) == 1:
        return files[0]
    if files:
        names = [str(file.parents[1] if folders else file) for file in files[-_MAX_NAMED:]]
        raise BadInputError(f"{_SETTING}: {path} holds {len(files)} evaluations. Name one, such as {', '.join(names)}.")
    begun = [folder for folder in folders or [path] if (folder / "events.jsonl").is_file()]
    if begun:
        raise BadInputError(
            f"{_SETTING}: {begun[-1]} holds no finished evaluation. Wait for `sandloop eval` to end or, if it was "
            "stopped, run it again."
        )
    raise BadInputError(f"{_SETTING}: {path} holds no evaluation. {_WHAT_TO_NAME}")


def _split(task_id: str, has_environments: bool) -> tuple[str, str]:
    """The environment's name, and the task's id within it."""
    if not has_environments:
        return "", task_id
    environment, _, own_id = task_id.partition("/")
    return environment, own_id


def _printed_scores(path: Path) -> _Scores:
    try:
        printed = _Printed.model_validate(json.loads(decode_text(path.read_bytes(), f"{_SETTING}: {path}")))
    except (ValueError, RecursionError):
        raise BadInputError(f"{_SETTING}: {path} does not hold an evaluation's results. {_WHAT_TO_NAME}") from None
    scores: _Scores = defaultdict(dict)
    for task in printed.tasks:
        if task.passed > task.graded:
            raise BadInputError(f"{_SETTING}: {path}: task {task.id} has more episodes passed than graded.")
        environment, task_id = _split(task.id, bool(printed.environments))
        scores[environment][task_id] = _Score(task.graded, task.passed)
    return scores


def _stated_highest_rewards(episode_file: Path) -> dict[str, float | None]:
    """The `env.highest_reward` of each environment of the run that wrote the file."""
    config = episode_file.absolute().parent.parent / "config.toml"
    if not config.is_file():
        raise BadInputError(
            f"{_SETTING}: {config} is missing, which says what counted as a pass in {episode_file}. {_WHAT_TO_NAME}"
        )
    settings = parse_toml(config.read_bytes(), str(config))
    try:
        parts = {one["name"]: one for one in settings.get("environments", [])} or {"": settings}
        stated = {name: part.get("env", {}).get("highest_reward") for name, part in parts.items()}
        return {name: None if value is None else float(value) for name, value in stated.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInputError(f"{_SETTING}: {config} does not hold a run's settings.") from None


def _stored_scores(path: Path, highest_reward: float) -> _Scores:
    import pyarrow
    import pyarrow.parquet

    stated = _stated_highest_rewards(path)
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(["task_id", "reward", "segment", "fate"], use_threads=False)
        columns = [table[name].to_pylist() for name in ("task_id", "reward", "segment", "fate")]
    except (KeyError, pyarrow.ArrowException):
        raise BadInputError(f"{_SETTING}: {path} is damaged, or is no file of episodes. {_WHAT_TO_NAME}") from None
    scores: _Scores = defaultdict(dict)
    for whole_id, reward, segment, fate in zip(*columns, strict=True):
        if fate != "evaluated":
            raise BadInputError(f"{_SETTING}: {path} holds episodes of a training step. {_WHAT_TO_NAME}")
        environment, task_id = _split(whole_id, has_environments="" not in stated)
        score = scores[environment].setdefault(task_id, _Score())
        if segment == 0 and reward is not None:  # An episode has a row for each of its segments.
            own_highest = stated.get(environment)
            score.graded += 1
            if reward >= (highest_reward if own_highest is None else own_highest):
                score.passed += 1
    return scores


def _scores_of(tasks: Sequence[Task], every: _Scores, environment: str, path: Path) -> dict[str, _Score]:
    """From the evaluation's environment of the same name, or else from the only one that has any of these tasks."""
    candidates = {environment: every[environment]} if environment in every else every
    shared = {name: {task.id: own[task.id] for task in tasks if task.id in own} for name, own in candidates.items()}
    names = [name for name, own in shared.items() if own]
    if len(names) == 1:
        return shared[names[0]]
    if names:
        raise BadInputError(
            f"{_SETTING}: the environments {' and '.join(names)} of {path} each have tasks with these ids. Give the "
            "environment here the name of one, or evaluate its tasks alone."
        )
    example = next((task_id for own in candidates.values() for task_id in own), "none")
    raise BadInputError(
        f"{_SETTING}: {path} has none of the tasks to train on. Its ids are such as {example}, and theirs such as "
        f"{tasks[0].id}. Where there are held-out tasks of their own, `sandloop eval` takes those: to evaluate the "
        "training tasks, name them with --eval.path and --eval.split."
    )
