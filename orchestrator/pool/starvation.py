"""Tells a slow policy from slow machines: only machines make unrelated tasks time out all at once. Pure."""

from collections import deque
from dataclasses import dataclass, replace

from actors.records import SLOW_OR_SILENT, Episode, Outcome

_WINDOW = 120.0
_MEMORY = 3600.0
_MIN_TASKS = 3
_MIN_SHARE = 0.25
# A policy that has always timed out this often gets no excuse from it.
_TIMES_USUAL = 3


@dataclass(frozen=True, slots=True)
class _End:
    time: float
    task_id: str
    timed_out: bool


def settling_time(episode: Episode) -> float:
    """How long to put off its review: the first victims of a spike end before the spike can be seen."""
    return max(2.0, episode.seconds / 10) if episode.outcome in SLOW_OR_SILENT else 0.0


class StarvationDetector:
    def __init__(self) -> None:
        self._ends: deque[_End] = deque()

    def observe(self, episode: Episode, now: float) -> None:
        timed_out = episode.outcome in (Outcome.BREAKER, Outcome.GRADER_TIMEOUT)
        self._ends.append(_End(now, episode.task_id, timed_out))
        while self._ends[0].time < now - _MEMORY:
            self._ends.popleft()

    def review(self, episode: Episode, ended: float) -> Episode:
        if episode.outcome not in SLOW_OR_SILENT:
            return episode
        others = [end for end in self._ends if end.task_id != episode.task_id]
        near = [end for end in others if abs(end.time - ended) <= _WINDOW]
        earlier = [end for end in others if end.time < ended - _WINDOW]
        tasks = len({end.task_id for end in near if end.timed_out})
        if tasks < _MIN_TASKS or _share(near) < max(_MIN_SHARE, _TIMES_USUAL * _share(earlier)):
            return episode
        detail = f"{episode.detail}, while {tasks} other tasks timed out too"
        return replace(episode, outcome=Outcome.STARVED, reward=None, detail=detail)


def _share(ends: list[_End]) -> float:
    return sum(end.timed_out for end in ends) / len(ends) if ends else 0.0
