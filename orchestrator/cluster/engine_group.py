"""The run's engine actors."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from actors.engines.protocol import Engine, Vocabulary
from actors.engines.settings import ENGINES, EngineSpec
from actors.errors import EngineLostError, RunError
from actors.remote import Fetch, Remote
from actors.worker.policy import Sampler
from actors.worker.supplier import Emit

_PING_EVERY = 5.0
_CLOSE_TIMEOUT = 10.0


class EngineGroup:
    def __init__(self, spec: EngineSpec, emit: Emit, **resources: Any) -> None:
        self._timeout, self._emit = spec.settings.timeout, emit
        factory = ENGINES.get(spec.settings.kind, spec.settings.kind)
        self.actors = [Remote[Engine](f"engine {n}", factory, spec, **resources) for n in range(spec.settings.count)]
        self._live = dict(enumerate(self.actors))
        self._groups: Counter[int] = Counter()
        self._watchers: list[asyncio.Task[None]] = []
        self._last_loss = ""

    def samplers(self) -> dict[int, Sampler]:
        """For env workers, which call the engines directly."""
        return {index: actor.bound(Engine.generate) for index, actor in self._live.items()}

    def live(self) -> tuple[int, ...]:
        return tuple(self._live)

    async def start(self) -> Vocabulary:
        vocabularies = await asyncio.gather(*(actor.call(Engine.start) for actor in self.actors))
        self._watchers = [asyncio.create_task(self._watch(index), name=f"engine {index}") for index in self._live]
        return vocabularies[0]

    async def _watch(self, index: int) -> None:
        """A frozen engine would hold its requests for ever. Killing it sends them to the others."""
        while actor := self._live.get(index):
            try:
                if await asyncio.wait_for(actor.call(Engine.seconds_stuck), self._timeout) > self._timeout:
                    raise TimeoutError
            except (RunError, TimeoutError) as error:
                self.lose(index, str(error) or f"silent for {self._timeout:g} s")
            await asyncio.sleep(_PING_EVERY)

    def lose(self, index: int, why: str) -> None:
        if actor := self._live.pop(index, None):
            actor.kill()
            self._last_loss = why
            self._emit("engine_given_up", engine=index, error=why)

    def require_one(self) -> None:
        if not self._live:
            raise RunError(f"No engine is left. The last: {self._last_loss}")

    @contextmanager
    def least_loaded(self) -> Iterator[int]:
        """Holds a place for one group."""
        self.require_one()
        index = min(self._live, key=self._groups.__getitem__)
        self._groups[index] += 1
        try:
            yield index
        finally:
            self._groups[index] -= 1

    async def load_weights(self, buckets: list[Any], version: int) -> None:
        """An engine that fails to load them is given up: it must not go on sampling from old or half-loaded weights."""

        async def load(index: int, actor: Remote[Engine]) -> None:
            try:
                await asyncio.wait_for(
                    actor.call(Engine.load_weights, cast(Any, Fetch(buckets)), version), self._timeout
                )
            except (RunError, EngineLostError, TimeoutError) as error:
                self.lose(index, str(error) or f"it did not load the weights in {self._timeout:g} s")

        await asyncio.gather(*(load(index, actor) for index, actor in self._live.items()))
        self.require_one()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        closing = [asyncio.wait_for(actor.call(Engine.close), _CLOSE_TIMEOUT) for actor in self._live.values()]
        await asyncio.gather(*(closing if self._watchers else ()), return_exceptions=True)
        for actor in self.actors:
            actor.kill()
