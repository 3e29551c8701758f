"""Chooses each episode's engine, by the tokens that the engines hold. Pure."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

# How far above the mean an engine may go, to keep a group together.
_SLACK = 1.05
# A short context will grow, and a long one may end soon. So each episode also counts for this many mean contexts.
_FUTURE = 1.75
# The tokens of imbalance that it is worth, to compute one token of a prompt only once.
_PROMPTS_WORTH = 2.0
# About so many reports of a context make the usual one.
_MEMORY = 1000


@dataclass(eq=False, slots=True)
class _Placed:
    group: str
    engine: int
    on_pause: Callable[[float], None]
    tokens: int = 0


class Balance:
    """The books of which episodes run on which engine. The `EngineGroup` owns it, and every pool uses it.

    An episode stays on its engine, whose cache holds its context. A group's episodes share their prompt, so they go to
    the same engine until that has its share of all tokens. But they are also long or short together, so the further
    episodes grow beyond their prompts, the sooner a group is split.
    """

    def __init__(self, live: Callable[[], Sequence[int]], on_end: Callable[[int, str], None]) -> None:
        """`live` gives the engines' numbers. `on_end` hears of each episode that an engine can forget."""
        self._live = live
        self._on_end = on_end
        self._placed: dict[str, _Placed] = {}
        self._groups: dict[str, Counter[int]] = {}
        self._prompts = 0.0
        self._growth = 0.0
        """Fading sums, of first prompts and of the tokens after them."""
        self.episodes: Counter[int] = Counter()
        self.tokens: Counter[int] = Counter()

    @contextmanager
    def place(self, episode_id: str, group: str, coming: int, on_pause: Callable[[float], None]) -> Iterator[int]:
        """Gives the engine of an episode that starts now. `coming` more are about to start.

        `on_pause` gets the seconds for which the engine has paused it, a little at a time.
        """
        placed = _Placed(group, self._choose(group, coming), on_pause)
        self._placed[episode_id] = placed
        self._add(placed, 1)
        try:
            yield placed.engine
        finally:
            self._add(placed, -1)
            if self._placed.get(episode_id) is placed:
                del self._placed[episode_id]
                self._on_end(placed.engine, episode_id)

    def note(self, engine: int, tokens: Mapping[str, tuple[int, int]], pauses: Mapping[str, float]) -> None:
        """Takes in an engine's report."""
        for episode_id, (prompt, count) in tokens.items():
            self._prompts += prompt - self._prompts / _MEMORY
            self._growth += max(count - prompt, 0) - self._growth / _MEMORY
            placed = self._placed.get(episode_id)
            if placed is None:
                self._on_end(engine, episode_id)  # Its request may have come after the news of its end.
                continue
            if placed.engine != engine:  # Its worker has turned to this one, for lack of its own.
                self._on_end(placed.engine, episode_id)
            self._add(placed, -1)
            placed.engine = engine
            placed.tokens = count
            self._add(placed, 1)
        for episode_id, seconds in pauses.items():
            if episode_id in self._placed:
                self._placed[episode_id].on_pause(seconds)

    def _choose(self, group: str, coming: int) -> int:
        """While there is no live engine, any number will do: its requests wait in the worker."""
        live = self._live()
        if not live:
            return 0
        weight = max(_FUTURE * self.tokens.total() / max(self.episodes.total(), 1), 1)
        loads = {engine: self.tokens[engine] + weight * self.episodes[engine] for engine in live}
        share = (sum(loads.values()) + weight * (coming + 1)) / len(live)
        most = _SLACK * share - weight / 2
        if self._growth:
            episodes_ahead = _PROMPTS_WORTH * self._prompts / self._growth
            most = min(most, min(loads.values()) + weight * episodes_ahead)
        with_its_group = [engine for engine in self._groups.get(group, ()) if engine in loads]
        with_room = [engine for engine in with_its_group if loads[engine] <= most]
        return min(with_room or live, key=loads.__getitem__)

    def _add(self, placed: _Placed, sign: int) -> None:
        self.episodes[placed.engine] += sign
        self.tokens[placed.engine] += sign * placed.tokens
        engines = self._groups.setdefault(placed.group, Counter())
        engines[placed.engine] += sign
        if not engines[placed.engine]:
            del engines[placed.engine]
        if not engines:
            del self._groups[placed.group]
