"""The run's learner actors. A failure on any rank raises here at once, while the others may still be waiting."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import ray

from actors.learner.actor import Learner
from actors.learner.settings import LearnerSpec
from actors.records import Batch
from actors.remote import Remote

T = TypeVar("T")
_CLOSE_TIMEOUT = 2.0


class LearnerGroup:
    def __init__(self, spec: LearnerSpec, **resources: Any) -> None:
        self.actors = [
            Remote[Learner](f"learner {rank}", "actors.learner.actor:Learner", spec, rank, **resources)
            for rank in range(spec.settings.count)
        ]
        self.steps = 0
        self.sound = True
        """False during a collective call, and for good if one fails."""

    async def _on_all(self, call: Callable[[Remote[Learner]], Awaitable[T]]) -> T:
        """Returns rank 0's result."""
        self.sound = False
        results = await asyncio.gather(*map(call, self.actors))
        self.sound = True
        return results[0]

    async def start(self) -> None:
        host, port = await self.actors[0].call(Learner.listen)
        await self._on_all(lambda actor: actor.call(Learner.start, host, port))

    async def step(self, batch: Batch) -> dict[str, float]:
        shared = cast(Batch, ray.put(batch))
        stats = await self._on_all(lambda actor: actor.call(Learner.step, shared))
        self.steps = batch.step
        return stats

    async def publish_weights(self) -> list[Any]:
        return await self._on_all(lambda actor: actor.call(Learner.publish_weights))

    async def export(self, folder: Path) -> None:
        """The folder appears only once it is whole."""
        sizes = await self._on_all(lambda actor: actor.call(Learner.export))
        partial = folder.with_name(f".{folder.name}.partial")
        try:
            for name, size in sizes.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (partial / name).open("wb") as file:
                    while file.tell() < size:
                        await asyncio.to_thread(
                            file.write, await self.actors[0].call(Learner.read_export, name, file.tell())
                        )
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        await self._on_all(lambda actor: actor.call(Learner.remove_export))

    async def close(self) -> None:
        closing = (asyncio.wait_for(actor.call(Learner.remove_export), _CLOSE_TIMEOUT) for actor in self.actors)
        await asyncio.gather(*closing, return_exceptions=True)
        for actor in self.actors:
            actor.kill()
