"""The run's learner actors. A failure on any rank raises here at once, while the others may still be waiting."""

import asyncio
import itertools
import logging
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from sandloop.actors.errors import LearnerLostError, RunError
from sandloop.actors.learner import shipping
from sandloop.actors.learner.actor import Learner
from sandloop.actors.learner.settings import LearnerSpec
from sandloop.actors.learner.shipping import Fingerprint
from sandloop.actors.records import Batch, Broadcast
from sandloop.actors.remote import Remote, share
from sandloop.orchestrator.cluster.signals import Abort, Stop, current_stop

log = logging.getLogger("sandloop")

T = TypeVar("T")
_LEARNERS = "learners"
_CLOSE_TIMEOUT = 2.0
_PING_TIMEOUT = 60.0
_PING_EVERY = 1.0
_SHORTEST_PATIENCE = 5.0
# A multiple of the usual. Imports and the loading of a model can hold the GIL for long.
_PATIENCE_AT_THE_START = 5


class LearnerGroup:
    """Makes each call on all ranks at once, as DeepSpeed needs, and returns rank 0's answer. The fleet owns it."""

    def __init__(self, spec: LearnerSpec, options: Callable[[int], dict[str, Any]]) -> None:
        """`options` gives a rank's options for Ray."""
        self.actors = [
            Remote[Learner](f"learner {rank}", "sandloop.actors.learner.actor:Learner", spec, rank, **options(rank))
            for rank in range(spec.settings.count)
        ]
        self.steps = 0
        self.has_loaded = False
        """Whether the weights came from a checkpoint, and so may differ from the model's even before a step."""
        self.in_step = True
        """False for good once a collective call has failed or was given up: the ranks may be out of step."""
        self.one_at_a_time = asyncio.Lock()
        """Held for each collective call. Whoever sends or scores holds it, for as long as the weights must not move."""
        self._has_started = False
        self._lost = Abort()
        self._watching: asyncio.Task[None] | None = None

    def watch(self, silent_after: float, grace: float, abort: Abort) -> None:
        """From now on a rank that dies or falls silent fails every call, and triggers `abort`, even between steps.

        A rank trains on a thread of its own, so it answers however long a step takes. It may be silent for
        `silent_after`, and for five times as long while it starts. Once the run is stopping, it has at most half of
        `grace`, which is `checkpoint.grace`, though that half counts as at least 5 s.
        """
        self._watching = asyncio.create_task(self._watch(silent_after, grace, abort), name="learners")

    async def _watch(self, silent_after: float, grace: float, abort: Abort) -> None:
        stop = current_stop()

        def patience() -> float:
            if stop.has_begun:
                return min(silent_after, max(grace / 2, _SHORTEST_PATIENCE))
            return silent_after if self._has_started else silent_after * _PATIENCE_AT_THE_START

        why = ""
        while not why:
            await asyncio.sleep(_PING_EVERY)
            why = await self._ping_all(patience, stop)
        self.in_step = False
        if stop.has_begun:
            log.warning("The learners are given up, as %s", why)
            self._lost.trigger(LearnerLostError("The steps since the last checkpoint cannot be saved."))
        else:
            self._lost.trigger(LearnerLostError(why))
            abort.trigger(LearnerLostError(why))

    async def _ping_all(self, patience: Callable[[], float], stop: Stop) -> str:
        """Returns why the learners are given up, if they are."""
        pings = {asyncio.create_task(actor.ping()): actor for actor in self.actors}
        try:
            # Time is counted in waits, so a driver that was suspended does not blame the learners.
            for waits in itertools.count(1):
                if stop.is_hurried:
                    break
                answered, silent = await asyncio.wait(pings, timeout=_PING_EVERY)
                errors = [ping.exception() for ping in answered if ping.exception()]
                if errors:
                    return str(errors[0])
                if not silent:
                    return ""
                if waits * _PING_EVERY >= patience():
                    actor = pings[silent.pop()]
                    return await actor.with_log(f"{actor.name} has been silent for {patience():g} s")
            return "Ctrl-C was repeated"
        finally:
            for ping in pings:
                ping.cancel()

    async def _on_all(self, call: Callable[[Remote[Learner]], Awaitable[T]]) -> list[T]:
        async with self._lost.guard():
            try:
                return await asyncio.gather(*map(call, self.actors))
            except BaseException as error:
                self.in_step = False
                if isinstance(error, RunError):
                    await self._raise_if_one_is_dead()
                raise

    async def _raise_if_one_is_dead(self) -> None:
        """A rank's death often shows first as another rank's broken connection."""
        pings = map(_ping_in_time, self.actors)
        for actor, answer in zip(self.actors, await asyncio.gather(*pings, return_exceptions=True), strict=True):
            if isinstance(answer, BaseException):
                raise LearnerLostError(str(answer) or f"{actor.name} is silent")

    async def start(self) -> None:
        async with self._lost.guard():
            host, port = await self.actors[0].call(Learner.listen)
        await self._on_all(lambda actor: actor.call(Learner.start, host, port))
        self._has_started = True

    async def step(self, batch: Batch) -> dict[str, float]:
        shared = share(batch)
        async with self.one_at_a_time:
            stats = await self._on_all(lambda actor: actor.call(Learner.step, shared))
            self.steps = batch.step
        return stats[0]

    async def publish_weights(self, adapter_only: bool = False) -> list[Any]:
        return (await self._on_all(lambda actor: actor.call(Learner.publish_weights, adapter_only)))[0]

    async def digests(self, merged: bool) -> dict[str, tuple[str, tuple[int, ...], int]]:
        """The type, shape and digest of each tensor that an engine must hold."""
        return (await self._on_all(lambda actor: actor.call(Learner.digests, merged)))[0]

    async def broadcast_weights(self, order: Broadcast, timeout: float) -> dict[int, str]:
        """Returns the engines that failed, with the reasons."""
        try:
            async with asyncio.timeout(timeout):
                return (await self._on_all(lambda actor: actor.call(Learner.broadcast_weights, order)))[0]
        except TimeoutError:
            raise LearnerLostError(f"the broadcast of the weights has hung for {timeout:g} s") from None

    async def score(self, tokens: NDArray[Any], sources: NDArray[Any], targets: NDArray[Any]) -> list[float]:
        return (await self._on_all(lambda actor: actor.call(Learner.score, tokens, sources, targets)))[0]

    async def export(self, folder: Path) -> None:
        """The folder appears only once it is whole."""
        partial = folder.with_name(f".{folder.name}.partial")
        await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
        async with self.one_at_a_time:
            try:
                await asyncio.to_thread(partial.mkdir, parents=True)
                names = await self._on_all(lambda actor: actor.call(Learner.export, partial.absolute()))
                await self._on_all(lambda actor: _fetch(actor, names[self.actors.index(actor)], partial))
                for name in await asyncio.to_thread(shipping.files_in, partial):
                    await asyncio.to_thread(shipping.flush, partial / name)
                await asyncio.to_thread(partial.rename, folder)
            finally:
                await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)

    async def save(self, folder: Path) -> dict[str, Fingerprint]:
        """A rank that shares the driver's disk writes there itself. Returns the files, by their paths in `folder`."""

        async def save(actor: Remote[Learner]) -> dict[str, Fingerprint]:
            files, in_place = await actor.call(Learner.save, folder / _LEARNERS)
            await _fetch(actor, [] if in_place else list(files), folder / _LEARNERS)
            return {f"{_LEARNERS}/{name}": found for name, found in files.items()}

        async with self.one_at_a_time:
            return {name: found for files in await self._on_all(save) for name, found in files.items()}

    async def load(self, folder: Path, step: int) -> None:
        """`step` is the one that this run has reached, which is 0 if the checkpoint is another run's."""
        # Format 1 has a folder for each rank instead.
        source = folder.absolute() / _LEARNERS if (folder / _LEARNERS).exists() else folder.absolute()

        async def load(actor: Remote[Learner]) -> None:
            shared = await actor.call(Learner.sees, source)
            if not shared:
                await _send_checkpoint(actor, source)
            await actor.call(Learner.load, source if shared else None)
            await actor.call(Learner.remove_scratch)

        await self._on_all(load)
        self.steps = step
        self.has_loaded = True

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        closing = (asyncio.wait_for(actor.call(Learner.remove_scratch), _CLOSE_TIMEOUT) for actor in self.actors)
        await asyncio.gather(*closing, return_exceptions=True)
        for actor in self.actors:
            actor.kill()


async def _ping_in_time(actor: Remote[Learner]) -> None:
    async with asyncio.timeout(_PING_TIMEOUT):
        await actor.ping()


async def _send_checkpoint(actor: Remote[Learner], folder: Path) -> None:
    """A rank gets only the files that hold some of its share. Format 1 has no index to tell which those are."""
    if (folder / shipping.INDEX).exists():
        await _send(actor, [shipping.INDEX], folder)
        await _send(actor, await actor.call(Learner.files_to_load), folder)
    else:
        await _send(actor, [name for name in shipping.files_in(folder) if name.startswith("rank-")], folder)


async def _send(actor: Remote[Learner], names: list[str], folder: Path) -> None:
    for name in names:
        for offset in range(0, (folder / name).stat().st_size + 1, shipping.CHUNK):
            chunk = await asyncio.to_thread(shipping.read_chunk, folder / name, offset)
            await actor.call(Learner.receive, name, chunk)


async def _fetch(actor: Remote[Learner], names: list[str], folder: Path) -> None:
    for name in names:
        for offset in itertools.count(0, shipping.CHUNK):
            chunk = await actor.call(Learner.send, name, offset)
            await asyncio.to_thread(shipping.append_chunk, folder / name, chunk)
            if len(chunk) < shipping.CHUNK:
                break
        await asyncio.to_thread(shipping.flush, folder / name)
    await actor.call(Learner.remove_scratch)
