"""The run's engine actors. One that is lost is replaced by one with a new number.

An engine is lost if it makes no progress for `engine.timeout`, or if a check finds it dead, as when vLLM's core has
died. Its requests move to the other engines, or wait if there are none.
"""

import asyncio
import itertools
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, cast

from sandloop.actors.engines.host import EngineHost
from sandloop.actors.engines.protocol import Engine, EngineRefusedError, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.errors import (
    ActorLostError,
    BadInputError,
    DriftError,
    EngineLostError,
    LearnerLostError,
    RunError,
)
from sandloop.actors.records import Emit
from sandloop.actors.remote import Remote
from sandloop.actors.worker.policy import EngineCall
from sandloop.orchestrator.cluster.engine_traffic import EngineTraffic
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.cluster.weight_sync import Delivery, WeightSource

_HOST = f"{EngineHost.__module__}:{EngineHost.__name__}"
_PING_EVERY = 5.0
_CLOSE_TIMEOUT = 10.0
# For each engine, between two weight syncs. More would be a fault that replacing does not cure.
_REPLACEMENTS = 3
_START_TIMEOUT = 1800.0
# For a service whose clients all bring their own servers.
_NO_VOCABULARY = Vocabulary("", "", frozenset(), has_model=False, has_tokens=False)


class EngineGroup:
    """Starts the engines, gives them weights, and replaces one that is lost. The fleet owns it."""

    def __init__(self, spec: EngineSpec, emit: Emit, options: Callable[[int], dict[str, Any]], abort: Abort) -> None:
        """`options` gives a seat's options for Ray. `abort` is triggered if the run cannot go on sampling."""
        key = os.environ.get(spec.settings.traits.key_variable or "", "").strip()
        self.spec = replace(spec, key=key or None)
        self._options = options
        self._timeout = spec.settings.timeout
        self._emit = emit
        self._abort = abort
        self._numbers = itertools.count()
        self._seats: dict[int, int] = {}
        self._all: dict[int, Remote[Engine]] = {}
        """By number: the live engines, and replacements that are still starting."""
        self._live = dict(self._spawn() for _ in range(spec.settings.count))
        self.traffic = EngineTraffic(self.live, emit)
        self._latest_weights: WeightSource | None = None
        """From the last `sync`. A replacement gets them too."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._syncing = asyncio.Lock()
        self._replacement_ended = asyncio.Event()
        self._started = False
        self._replacing = 0
        self._replacements_since_sync = 0
        self._last_loss = ""

    @property
    def actors(self) -> list[Remote[Engine]]:
        return list(self._all.values())

    def _spawn(self) -> tuple[int, Remote[Engine]]:
        number = next(self._numbers)
        seat = min(set(range(self.spec.settings.count)) - set(self._seats.values()))
        self._seats[number] = seat
        self._all[number] = Remote[Engine](f"engine {number}", _HOST, self.spec, **self._options(seat))
        return number, self._all[number]

    def _in_background(self, work: Coroutine[Any, Any, None], name: str) -> None:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def generate_calls(self) -> dict[int, EngineCall]:
        """Of the live engines, for env workers, which call them directly."""
        return {number: actor.bound(Engine.generate) for number, actor in self._live.items()}

    def live(self) -> tuple[int, ...]:
        return tuple(self._live)

    async def start(self) -> Vocabulary:
        vocabularies = await asyncio.gather(*(actor.call(Engine.start) for actor in self.actors))
        self._started = True
        for number in self._live:
            self._look_after(number)
        return vocabularies[0] if vocabularies else _NO_VOCABULARY

    def _look_after(self, number: int) -> None:
        self._in_background(self._watch(number), f"engine {number}")
        self._in_background(self._follow(number, self._live[number]), f"traffic of engine {number}")

    async def _follow(self, number: int, actor: Remote[Engine]) -> None:
        try:
            await self.traffic.follow(number, cast(Remote[EngineHost], actor).bound(EngineHost.exchange))
        except ActorLostError:
            pass  # `_watch` finds that too.
        except RunError as error:
            self.lose(number, str(error))

    async def _watch(self, number: int) -> None:
        """A frozen engine would hold its requests for ever. Killing it sends them to the others."""
        while actor := self._live.get(number):
            try:
                if await asyncio.wait_for(actor.call(Engine.seconds_stuck), self._timeout) > self._timeout:
                    raise TimeoutError
            except EngineRefusedError as error:
                self._abort.trigger(error)
                return
            except (RunError, EngineLostError, TimeoutError) as error:
                self.lose(number, str(error) or f"silent for {self._timeout:g} s")
            await asyncio.sleep(_PING_EVERY)

    def lose(self, number: int, why: str) -> None:
        if self._live.pop(number, None):
            self._replacing += 1
            self._in_background(self._replace(number, self._give_up(number), why), f"replacing engine {number}")

    def _give_up(self, number: int) -> Remote[Engine]:
        actor = self._all.pop(number)
        actor.kill()
        del self._seats[number]
        return actor

    async def _report_loss(self, number: int, actor: Remote[Engine], why: str) -> None:
        try:
            why = await actor.with_log(why)
        finally:
            self._last_loss = why
            self._emit("engine_lost", engine=number, error=why)

    async def _replace(self, number: int, lost: Remote[Engine], why: str) -> None:
        try:
            await self._report_loss(number, lost, why)
            while self._replacements_since_sync < _REPLACEMENTS * self.spec.settings.count:
                self._replacements_since_sync += 1
                if await self._add_one():
                    return
        except (LearnerLostError, DriftError) as error:
            self._abort.trigger(error)
        finally:
            self._replacing -= 1
            self._replacement_ended.set()
        if not self._live and not self._replacing:
            self._abort.trigger(self._none_left())

    async def _add_one(self) -> bool:
        """Workers hear of it only once it has the current weights."""
        number, actor = self._spawn()
        version = 0
        try:
            await asyncio.wait_for(actor.call(Engine.start), _START_TIMEOUT)
            async with self._syncing:
                if self._latest_weights:
                    # Giving up a collective call would leave the learners out of step.
                    delivery = await asyncio.shield(self._latest_weights.send({number: actor}))
                    if delivery.failed:
                        raise EngineLostError(delivery.failed[number])
                    version = delivery.version
                self._live[number] = actor
        except (LearnerLostError, DriftError):
            raise
        except (RunError, BadInputError, EngineLostError, TimeoutError) as error:
            await self._report_loss(number, self._give_up(number), str(error) or "it did not start in time")
            return False
        self._emit("engine_replaced", engine=number, version=version)
        self._look_after(number)
        return True

    def _none_left(self) -> RunError:
        return RunError(f"No engine is left, and new ones fail too. The last: {self._last_loss}")

    async def sync(self, weights: WeightSource) -> Delivery:
        """An engine that fails to take the weights is given up."""
        self._latest_weights = weights
        async with self._syncing:
            delivery = await weights.send(dict(self._live))
            for number, why in delivery.failed.items():
                self.lose(number, why)
        while not self._live:
            if not self._replacing:
                raise self._none_left()
            self._replacement_ended.clear()
            await self._replacement_ended.wait()
        self._replacements_since_sync = 0
        return delivery

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.traffic.write_event()
        live = self._live.values() if self._started else ()
        await asyncio.gather(
            *(asyncio.wait_for(actor.call(Engine.close), _CLOSE_TIMEOUT) for actor in live), return_exceptions=True
        )
        for actor in self.actors:
            actor.kill()
