"""An event loop on a thread of its own, for blocking callers."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent import futures
from typing import Any, TypeVar

from sandloop.actors.errors import RunError

T = TypeVar("T")
CLOSED = "The client is not open. Use it in a `with` block, in the process that opened it."


class LoopThread:
    """Runs coroutines for any thread of the process that made it, until `stop`."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandloop-client", daemon=True)
        self._lock = threading.Lock()
        self._is_open = True
        self._pid = os.getpid()
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        # A forked child has no such thread, and would wait for ever.
        if self._pid == os.getpid():
            with self._lock:
                if self._is_open:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()  # Or Python would warn that it was never awaited.
        raise RunError(CLOSED)

    def call(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = self.start(work)
        try:
            return result_of(future, timeout)
        finally:
            future.cancel()

    def stop(self, last: Coroutine[Any, Any, None]) -> None:
        """Cancels all that runs, and then runs `last`."""
        if self._pid != os.getpid():
            last.close()
            return
        with self._lock:
            self._is_open = False
        asyncio.run_coroutine_threadsafe(_cancel_all_before(last), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def result_of(future: futures.Future[T], timeout: float | None = None) -> T:
    try:
        return future.result(timeout)
    except futures.CancelledError:
        raise RunError(CLOSED) from None


async def _cancel_all_before(last: Coroutine[Any, Any, None]) -> None:
    # A task that is cancelled may start another.
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.sleep(0)  # A coroutine that never began would be reported as never awaited.
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
    await last
