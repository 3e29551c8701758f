"""One pull or build of an image, however many creates wait for it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The work goes on when its callers are cancelled. Once it has ended, the next call starts it anew."""
        if key not in self._running:
            self._running[key] = task = asyncio.create_task(work())
            # Reading the error keeps asyncio from logging one that nobody waited for.
            task.add_done_callback(lambda done: self._running.pop(key).cancelled() or done.exception())
        return await asyncio.shield(self._running[key])

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
