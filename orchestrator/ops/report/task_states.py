"""Which tasks a run has solved, is learning, or cannot reach, by their recent pass rates."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from sandloop.orchestrator.ops.report.effort import RECENT, Effort, TaskRecord
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.store.task_list import TaskList, read_task_list

# With these, one odd episode among the recent ones does not move a task.
_SOLVED = 0.9
_OUT_OF_REACH = 0.1
# Fewer episodes that all agree, as a pilot's may, say little: a task that passes half the time does that often.
_ENOUGH = 4


class TaskState(StrEnum):
    """Where a task stands. The values are the keys of `tasks` in the output of `--json`."""

    SOLVED = "solved"
    NEARLY_SOLVED = "nearly_solved"
    LEARNING = "learning"
    OUT_OF_REACH = "out_of_reach"
    BARELY_TRIED = "barely_tried"
    NOT_YET_TRIED = "not_yet_tried"

    @property
    def words(self) -> str:
        return self.replace("_", " ")


MEANINGS = {
    TaskState.SOLVED: f"{_SOLVED:.0%} or more pass",
    TaskState.NEARLY_SOLVED: f"{_SOLVED:.0%} or more earn over half",
    TaskState.LEARNING: "some do well, and some fail",
    TaskState.OUT_OF_REACH: f"{_OUT_OF_REACH:.0%} or fewer earn over half",
    TaskState.BARELY_TRIED: f"under {_ENOUGH} graded, all alike",
    TaskState.NOT_YET_TRIED: "no episode has ended",
}


class TaskRow(NamedTuple):
    """One line of the page's list of tasks."""

    id: str
    state: TaskState
    passed: int = 0
    graded: int = 0
    """Of its recent episodes, as are `passed` and `mean_reward`."""
    mean_reward: float | None = None
    first_rate: float | None = None
    """The pass rate of its first group."""
    episodes: int = 0
    last_step: int | None = None


@dataclass(frozen=True)
class TaskStates:
    """Every task of a run, with those that it has tried first."""

    rows: list[TaskRow]
    counts: dict[TaskState, int]
    """Without `not_yet_tried` if the run does not list its tasks, and without `nearly_solved` if none is."""
    basis: str
    """Which episodes the rates are of, in words."""
    notes: list[str]


def _state(rewards: Sequence[float], highest: float) -> TaskState:
    """Under a length penalty, an episode that solves its task falls a little short of a pass."""
    graded = len(rewards)
    passed = _passes(rewards, highest)
    did_well = sum(reward >= highest or reward > highest / 2 for reward in rewards)
    if graded < _ENOUGH and passed in (0, graded) and did_well in (0, graded):
        return TaskState.BARELY_TRIED
    if passed / graded >= _SOLVED:
        return TaskState.SOLVED
    if did_well / graded >= _SOLVED:
        return TaskState.NEARLY_SOLVED
    return TaskState.OUT_OF_REACH if did_well / graded <= _OUT_OF_REACH else TaskState.LEARNING


def _passes(rewards: Sequence[float], highest: float) -> int:
    return sum(reward >= highest for reward in rewards)


def _row(task_id: str, record: TaskRecord, highest: float) -> TaskRow:
    recent = record.recent_rewards
    first = record.first_rewards
    passed = _passes(recent, highest)
    mean = sum(recent) / len(recent) if recent else math.nan
    return TaskRow(
        task_id,
        _state(recent, highest),
        passed,
        len(recent),
        mean_reward=round(mean, 4) if math.isfinite(mean) else None,
        first_rate=round(_passes(first, highest) / len(first), 4) if first else None,
        episodes=record.episodes,
        last_step=record.last_step,
    )


def _highest_rewards(run: SavedRun, listed: TaskList | None) -> Mapping[str, float]:
    """By environment. Every built-in environment has 1."""
    stated = {name: run.setting("env.highest_reward", name or None) for name in run.environments or [""]}
    assumed = {name: 1.0 if value is None else value for name, value in stated.items()}
    return assumed | (listed.highest_rewards if listed else {})


def task_states(run: SavedRun, effort: Effort, is_training: bool, is_service: bool) -> TaskStates:
    """Of a training, the tasks that it trains on. Of an evaluation or a service, those that it ran."""
    listed = read_task_list(run.path)
    highest = _highest_rewards(run, listed)
    records = effort.trained if is_training or listed else effort.evaluated
    notes = []
    if listed:
        present = set(listed.ids)
        gone = len(records.keys() - present)
        if gone:
            notes.append(f"Tasks that the run tried but no longer has, and that are left out here: {gone:,}.")
        records = {task_id: record for task_id, record in records.items() if task_id in present}
    elif is_training and records and not is_service:
        notes.append("The run has no task_list.json, so the tasks that it has not tried are not known.")
    rows = []
    for task_id, record in records.items():
        environment = task_id.partition("/")[0] if run.environments else ""
        rows.append(_row(task_id, record, highest.get(environment, 1.0)))
    if not any(row.passed for row in rows) and len({row.mean_reward for row in rows} - {None}) > 1:
        notes.append("Rewards differ, but none is the highest, as under a length penalty. Go by the mean rewards.")
    if listed:
        rows += [TaskRow(task_id, TaskState.NOT_YET_TRIED) for task_id in listed.ids if task_id not in records]
    found = Counter(row.state for row in rows)
    counts = {state: found[state] for state in TaskState if listed or state is not TaskState.NOT_YET_TRIED}
    if not counts[TaskState.NEARLY_SOLVED]:
        del counts[TaskState.NEARLY_SOLVED]  # Rewards that only pass or fail have no such state.
    if is_service:
        return TaskStates(rows, counts, f"its last {RECENT} graded episodes, whichever clients they were for", notes)
    if records is effort.evaluated:
        return TaskStates(rows, counts, "its graded episodes", notes)
    return TaskStates(rows, counts, f"its last {RECENT} graded episodes, whether they were trained or dropped", notes)
