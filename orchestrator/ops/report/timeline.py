"""What the journal says about time: when sandboxes lived, how long each stage took, and when things failed."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sandloop.actors.records import Event
from sandloop.orchestrator.config.sections import pool_label
from sandloop.orchestrator.store.saved_run import Handlers
from sandloop.orchestrator.telemetry.spending import SandboxLife

Numbers = NDArray[np.float64]
_EPISODE_STAGES = ("pool_size", "creates", "commands", "engines", "cache")


class Samples:
    """Rows of numbers, at 8 bytes each."""

    def __init__(self, width: int = 2) -> None:
        self._width = width
        self._values = array("d")

    def add(self, *row: float) -> None:
        self._values.extend(array("d", row))  # The whole row or, if an item is no number, none of it.

    @property
    def columns(self) -> Numbers:
        return np.array(self._values).reshape(-1, self._width).T


def _pool_of(event: Event) -> str:
    return str(event.get("worker")).rpartition("-")[0]


class Timeline:
    """The times behind the plots and the verdict, gathered in one scan of the journal."""

    def __init__(self, environments: Sequence[str]) -> None:
        self._seconds: dict[str, defaultdict[str, float]] = {name: defaultdict(float) for name in environments}
        """By environment and stage, if the run has several."""
        self._failed_creates: Counter[str] = Counter()
        self.lives: defaultdict[str, Samples] = defaultdict(lambda: Samples(4))
        """By pool: when each began, was released and ended, and its price an hour."""
        self.creates = Samples(3)
        """When each was ready, and the seconds that it waited for its turn and then took."""
        self.episodes = Samples(2 + len(_EPISODE_STAGES))
        """When each ended, its number of calls, and its seconds in each stage."""
        self.rewards = Samples()
        """When each graded episode ended, and its reward."""
        self.cache = Samples(5)
        """For each `cache_used`: its time, its prompt, cached and recomputed tokens, and the episodes then paused."""
        self.failures: defaultdict[str, list[float]] = defaultdict(list)
        self.hardware: Event = {}
        self.loadtest: Event = {}
        self.is_loadtest = False

    @property
    def handlers(self) -> Handlers:
        return {
            "sandbox_created": lambda event: self.creates.add(event["time"], event.get("waited", 0), event["seconds"]),
            "episode_ended": self._ended,
            "cache_used": self._cache_used,
            "create_failed": self._create_failed,
            "service_full": self._create_failed,
            "run_started": lambda _: self.loadtest.clear(),
            "actors_requested": self.hardware.update,
            "loadtest_judged": self.loadtest.update,
        }

    def add_life(self, life: SandboxLife, usd_per_hour: float) -> None:
        self.lives[_pool_of(life.created)].add(life.began, life.released, life.ended, usd_per_hour)

    def add_failure(self, kind: str, time: float) -> None:
        self.failures[kind].append(time)

    def _cache_used(self, event: Event) -> None:
        tokens = event["prompt_tokens"], event["cached_tokens"], event["recomputed_tokens"]
        self.cache.add(event["time"], *tokens, event["paused"])

    @property
    def cache_rates(self) -> tuple[float, float] | None:
        """The shares of all prompt tokens that were found in the engines' cache, and that it had lost."""
        _, prompt, cached, recomputed, _ = self.cache.columns.sum(axis=1)
        return (cached / prompt, recomputed / prompt) if prompt else None

    def _create_failed(self, event: Event) -> None:
        self._failed_creates[_pool_of(event)] += 1

    def _ended(self, event: Event) -> None:
        self.is_loadtest = event.get("group_id") == "load"
        stages = event.get("stage_seconds")
        if stages:
            self.episodes.add(event["time"], event["calls"], *[stages.get(name, 0) for name in _EPISODE_STAGES])
            own = self._seconds.get(event["task_id"].partition("/")[0])
            if own is not None:
                for stage, seconds in stages.items():
                    own[stage] += seconds
        if event["reward"] is not None:
            self.rewards.add(event["time"], event["reward"])

    def slowest_environment(self, stage: str) -> str | None:
        """The one whose episodes spent most time there, or else whose creates failed most. None in a run of one."""
        return max(
            self._seconds,
            key=lambda name: (self._seconds[name][stage], self._failed_creates[pool_label(name)]),
            default=None,
        )

    def stage_seconds(self) -> dict[str, Numbers]:
        """Of each episode, by the names of `limited_by`."""
        return dict(zip(_EPISODE_STAGES, self.episodes.columns[2:], strict=True))
