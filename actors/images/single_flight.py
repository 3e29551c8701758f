"""Lets many callers share one piece of slow work."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """One pull or build of an image in a worker, however many creates wait for it."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}
        self._waiters: Counter[asyncio.Task[T]] = Counter()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._running

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The work goes on when its callers are cancelled. Once it has ended, the next call starts it anew."""
        if key not in self._running:
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(partial(self._forget, key))
        task = self._running[key]
        self._waiters[task] += 1
        try:
            return await asyncio.shield(task)
        finally:
            if not task.done():
                self._waiters[task] -= 1

    def _forget(self, key: Hashable, task: asyncio.Task[T]) -> None:
        del self._waiters[task]
        if self._running.get(key) is task:
            del self._running[key]
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs an error that nobody has awaited.

    def cancel_unwanted(self) -> None:
        """Ends the work that nobody waits for."""
        for key, task in list(self._running.items()):
            if not self._waiters[task]:
                del self._running[key]
                task.cancel()

    async def close(self) -> None:
        tasks = list(self._waiters)
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
