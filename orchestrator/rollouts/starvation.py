"""Tells a slow policy from slow machines: only machines make unrelated tasks time out all at once. Pure.

During a *spike* of timeouts, the policy is not blamed for one. There is a spike if, within two minutes of an episode's
end, at least three other tasks timed out, and timeouts ended a quarter of the other tasks' episodes or occurred in
three quarters of them. That share must also be three times what it was in the hour before. An episode that went on
after a timeout is then excluded too, unless it used up its time limit.
"""

from collections import deque
from dataclasses import dataclass, replace
from enum import IntEnum

from sandloop.actors.records import SLOW_OR_SILENT, Blame, Episode, Outcome


class _Timeouts(IntEnum):
    NONE = 0
    SOME = 1
    """The episode went on without what a command should have done."""
    FATAL = 2
    """They ended the episode."""


_WINDOW = 120.0
_MEMORY = 3600.0
_MIN_TASKS = 3
# The share of the other tasks' episodes that makes a spike. A single timeout is common on sound machines too.
_MIN_SHARE = {_Timeouts.FATAL: 0.25, _Timeouts.SOME: 0.75}
# A policy that has always timed out this often gets no excuse from it.
_TIMES_USUAL = 3


@dataclass(frozen=True, slots=True)
class _End:
    time: float
    task_id: str
    timeouts: _Timeouts


def _timeouts(episode: Episode) -> _Timeouts:
    if episode.outcome in (Outcome.BREAKER, Outcome.GRADER_TIMEOUT):
        return _Timeouts.FATAL
    # Episodes that start together reach a time limit together, which would look like a spike.
    if episode.outcome is not Outcome.TIME_LIMIT and any(turn.timed_out for turn in episode.turns):
        return _Timeouts.SOME
    return _Timeouts.NONE


def _is_suspect(episode: Episode) -> bool:
    """Whatever its reward: to exclude only the low ones would be a bias of its own."""
    return episode.outcome in SLOW_OR_SILENT or (
        episode.blame is Blame.NONE and _timeouts(episode) is not _Timeouts.NONE
    )


def settling_time(episode: Episode) -> float:
    """How long to put off its review: the first victims of a spike end before the spike can be seen."""
    return min(max(2.0, episode.seconds / 10), _WINDOW) if _is_suspect(episode) else 0.0


class StarvationDetector:
    """Remembers one environment's recent timeouts, and excludes an episode that ended during a spike of them."""

    def __init__(self) -> None:
        self._ends: deque[_End] = deque()

    def observe(self, episode: Episode, now: float) -> None:
        self._ends.append(_End(now, episode.task_id, _timeouts(episode)))
        while self._ends[0].time < now - _MEMORY:
            self._ends.popleft()

    def review(self, episode: Episode, ended: float) -> Episode:
        """The only place where a finished episode is changed: its worker can see neither other workers nor later."""
        if not _is_suspect(episode):
            return episode
        others = [end for end in self._ends if end.task_id != episode.task_id]
        near = [end for end in others if abs(end.time - ended) <= _WINDOW]
        earlier = [end for end in others if end.time < ended - _WINDOW]
        # Each on its own, so that a habit of single timeouts does not hide a spike of fatal ones.
        for least, share in _MIN_SHARE.items():
            tasks = len({end.task_id for end in near if end.timeouts >= least})
            if tasks >= _MIN_TASKS and _share(near, least) >= max(share, _TIMES_USUAL * _share(earlier, least)):
                detail = f"{episode.detail or 'it ran out of time'}, while {tasks} other tasks timed out too"
                return replace(episode, outcome=Outcome.STARVED, reward=None, detail=detail)
        return episode


def _share(ends: list[_End], least: _Timeouts) -> float:
    return sum(end.timeouts >= least for end in ends) / len(ends) if ends else 0.0
