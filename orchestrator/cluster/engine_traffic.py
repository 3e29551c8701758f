"""The driver's exchange with each engine: which episodes have ended, for how the others use its cache.

The episodes' tokens feed the `Balance`. Their pauses go on to the pool and its workers, which take them off their
deadlines.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, field

from sandloop.actors.engines.host import CacheUse, EngineReport
from sandloop.actors.records import Emit
from sandloop.orchestrator.cluster.balance import Balance

_EXCHANGE_EVERY = 0.5
_EVENT_EVERY = 30.0


@dataclass
class _Line:
    ended: list[str] = field(default_factory=list)
    paused: int = 0
    is_urgent: asyncio.Event = field(default_factory=asyncio.Event)


class EngineTraffic:
    """Keeps the `Balance` up to date, and adds up the use of the caches. The `EngineGroup` owns it."""

    def __init__(self, live: Callable[[], Sequence[int]], emit: Emit) -> None:
        self.balance = Balance(live, self._note_end)
        self._live = live
        self._emit = emit
        self._lines: dict[int, _Line] = {}
        self._for_metrics = CacheUse()
        self._for_journal = CacheUse()
        self._paused_peak = 0
        self._fullest_tokens = 0
        self._mean_tokens = 0.0
        """Both are sums over the reports since the last metrics."""
        self._next_event = 0.0

    async def follow(self, engine: int, exchange: Callable[[Sequence[str]], Awaitable[EngineReport]]) -> None:
        """For as long as the engine is live."""
        line = _Line()
        self._lines[engine] = line
        try:
            while engine in self._live():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_EXCHANGE_EVERY):
                        await line.is_urgent.wait()
                line.is_urgent.clear()
                ended = line.ended
                line.ended = []
                report = await exchange(ended)
                line.paused = report.paused
                self._take_in(engine, report)
        finally:
            del self._lines[engine]

    def _note_end(self, engine: int, episode_id: str) -> None:
        line = self._lines.get(engine)
        if line:
            line.ended.append(episode_id)
            if line.paused:
                line.is_urgent.set()

    def _take_in(self, engine: int, report: EngineReport) -> None:
        self.balance.note(engine, report.tokens, report.pauses)
        self._for_metrics.add(report.use)
        self._for_journal.add(report.use)
        self._paused_peak = max(self._paused_peak, self.paused)
        tokens = [self.balance.tokens[number] for number in self._live()] or [0]
        self._fullest_tokens += max(tokens)
        self._mean_tokens += sum(tokens) / len(tokens)
        now = asyncio.get_running_loop().time()
        if now >= self._next_event:
            self._next_event = now + _EVENT_EVERY
            self.write_event()

    @property
    def paused(self) -> int:
        return sum(line.paused for line in self._lines.values())

    def write_event(self) -> None:
        if self._for_journal.prompt_tokens or self.paused:
            self._emit("cache_used", **asdict(self._for_journal), paused=self.paused)
            self._for_journal = CacheUse()

    def take_metrics(self) -> dict[str, float]:
        """Since the last call. An engine that does not say what it found in its cache has no rates."""
        use = self._for_metrics
        row: dict[str, float] = {"engine/paused_episodes": self._paused_peak}
        if use.prompt_tokens:
            row["engine/cache_hit_rate"] = use.cached_tokens / use.prompt_tokens
            row["engine/recomputed_rate"] = use.recomputed_tokens / use.prompt_tokens
        if self._mean_tokens:
            row["engine/fullest_over_mean"] = self._fullest_tokens / self._mean_tokens
        self._fullest_tokens = 0
        self._mean_tokens = 0.0
        self._for_metrics = CacheUse()
        self._paused_peak = self.paused
        return row
