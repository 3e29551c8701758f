"""Times a pool's episodes against each other, to tell one that hangs from one that is slow, and from an outage."""

import asyncio
import math
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sandloop.actors.records import Assignment, Episode, Outcome, Task
from sandloop.orchestrator.cluster.episode_logs import LogCopy

# How many times as long as the slowest graded episode one may go without progress, before it is overdue.
_OVERDUE_FACTOR = 3
# The same, before it is taken for hung.
_HUNG_FACTOR = 5
# In place of both, since the slowest of few episodes says less than the slowest of many.
_FACTOR_AT_FIRST = 10
_MANY_EPISODES = 1000
# Progress excuses only so much, since an episode can also hang in a loop of commands.
_PATIENCE_WITH_PROGRESS = 10
# If more of all episodes than this are overdue, it is more likely that the graded ones were the odd ones.
_MAX_OVERDUE_SHARE = 0.25


def _now() -> float:
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class TimedEpisode:
    """An episode that the pool has been asked for, and that has not ended."""

    task: Task
    assignment: Assignment
    work: asyncio.Task[Episode]
    log: LogCopy
    """Its growth is the episode's progress."""
    began: float | None = None
    """When it got its slot. Waits for an image and for a slot are not its own doing."""
    paused: float = 0.0
    """Nor are the seconds for which its engine had no room for it."""
    last_progress: float = 0.0
    log_parts: int = 0
    spared: bool = False
    """Whether it runs on when its group is cancelled. Whoever sets this must see that it ends."""
    cut_because: str | None = None

    @property
    def age(self) -> float:
        return 0.0 if self.began is None else _now() - self.began - self.paused

    @property
    def stalled_for(self) -> float:
        """Since its log was last seen to grow. It is asked about once a second."""
        if self.began is None:
            return 0.0
        if len(self.log.parts) != self.log_parts:
            self.log_parts = len(self.log.parts)
            self.last_progress = _now()
        return max(_now() - self.last_progress, self.age / _PATIENCE_WITH_PROGRESS)

    def cut(self, why: str) -> None:
        """Ends it as `deadline`."""
        self.cut_because = why
        self.work.cancel()


class Stragglers:
    """Knows how long each of a pool's episodes has run. The pool owns it; training and evaluation act on it."""

    def __init__(self, hang_after: float) -> None:
        self._hang_after = hang_after
        self.running: dict[str, TimedEpisode] = {}
        self.slowest = 0.0
        """The most seconds that a graded episode has taken."""
        self.graded = 0
        self.last_began = -math.inf
        self._lately_graded: deque[tuple[float, float]] = deque()
        """When each began, and when it ended."""
        self._worked_at = -math.inf
        self._unanswered: list[float] = []
        """When each worker that has yet to answer was asked."""

    async def run(
        self, task: Task, assignment: Assignment, log: LogCopy, work: Coroutine[Any, Any, Episode]
    ) -> Episode:
        """Runs `work`, which calls `note_start` once it has a slot."""
        name = assignment.episode_id
        timed = TimedEpisode(task, assignment, asyncio.create_task(work, name=f"episode {name}"), log)
        self.running[name] = timed
        timed.work.add_done_callback(lambda _: self._note_end(timed))
        try:
            await asyncio.wait([timed.work])
        except asyncio.CancelledError:
            if not timed.spared:
                timed.work.cancel()
                await asyncio.wait([timed.work])
            raise
        if timed.cut_because and timed.work.cancelled():
            return Episode.without_turns(task, assignment, Outcome.DEADLINE, timed.cut_because)
        return timed.work.result()

    def note_start(self, episode_id: str) -> None:
        timed = self.running[episode_id]
        timed.began = _now()
        timed.last_progress = timed.began
        self.last_began = timed.began

    def note_progress(self, episode_id: str) -> None:
        if episode_id in self.running:
            self.running[episode_id].last_progress = _now()

    def note_pause(self, episode_id: str, seconds: float) -> None:
        timed = self.running.get(episode_id)
        if timed:
            timed.paused += seconds
            timed.last_progress = min(timed.last_progress + seconds, _now())

    @contextmanager
    def asking_a_worker(self) -> Iterator[None]:
        """A worker that does not answer holds up its episodes, so nothing is judged by the time that it took."""
        asked = _now()
        self._unanswered.append(asked)
        try:
            yield
        finally:
            self._unanswered.remove(asked)
            if _now() - asked > self._hang_after / 2:
                for episode_id in self.running:
                    self.note_progress(episode_id)

    def _note_end(self, timed: TimedEpisode) -> None:
        if self.running.get(timed.assignment.episode_id) is timed:
            del self.running[timed.assignment.episode_id]
        if timed.work.cancelled() or timed.work.exception() or timed.began is None:
            return
        if not timed.work.result().excluded:
            self.graded += 1
            self.slowest = max(self.slowest, timed.age)
            self._lately_graded.append((timed.began, _now()))
            self._update_worked_at()

    def _update_worked_at(self) -> None:
        # After an outage a new episode may end before those that waited it out, so they get time to end too.
        while self._lately_graded and self._lately_graded[0][1] + self.slowest < _now():
            began, _ = self._lately_graded.popleft()
            self._worked_at = max(self._worked_at, began)

    @property
    def overdue_after(self) -> float:
        return self._limit(_OVERDUE_FACTOR)

    @property
    def hung_after(self) -> float:
        return self._limit(_HUNG_FACTOR)

    def _limit(self, factor: float) -> float:
        if self.graded < _MANY_EPISODES:
            factor = _FACTOR_AT_FIRST
        return max(self._hang_after, factor * self.slowest)

    def stalled(self, limit: float) -> list[TimedEpisode]:
        """For longer than this, the longest first. There is none until one episode has shown how long they take."""
        if any(_now() - asked > self._hang_after / 2 for asked in self._unanswered):
            return []
        found = [timed for timed in self.running.values() if self.graded and timed.stalled_for > limit]
        return sorted(found, key=lambda timed: -timed.stalled_for)

    def are_few(self, episodes: int) -> bool:
        """Whether so many would be the exception among all episodes so far."""
        return episodes <= _MAX_OVERDUE_SHARE * (self.graded + episodes)

    def has_worked_since(self, time: float) -> bool:
        """Whether an episode that began after this time has been graded."""
        self._update_worked_at()
        return self._worked_at > time

    def stalled_alone(self, limit: float) -> list[TimedEpisode]:
        """Those of `stalled` that no outage explains: others have begun and been graded long after they stalled."""
        stalled = self.stalled(limit)
        if not self.are_few(len(stalled)):
            return []
        margin = self.overdue_after / 2
        return [timed for timed in stalled if self.has_worked_since(_now() - timed.stalled_for + margin)]
