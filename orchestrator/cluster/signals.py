"""The two ways in which a run is stopped from outside its loop: by a signal, or by a part that cannot go on."""

import asyncio
import logging
import math
import signal
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

log = logging.getLogger("sandloop")

T = TypeVar("T")
PASSED_ON_CTRL_C = signal.SIGUSR2
# A wrapper such as `timeout` passes on a Ctrl-C that the terminal has also sent. That must not cost the checkpoint.
_ECHO_SECONDS = 1.0


class Abort:
    """Lets a part that works in the background, such as the budget, end all the work that depends on it."""

    def __init__(self) -> None:
        self.reason: Exception | None = None
        self._guards: set[asyncio.Timeout] = set()

    def trigger(self, reason: Exception) -> None:
        """The first reason stands."""
        if self.reason is None:
            self.reason = reason
            for guard in self._guards:
                guard.reschedule(0)

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Cancels the block when the abort is triggered, and raises the reason in its place."""
        if self.reason:
            raise self.reason
        try:
            async with asyncio.timeout(None) as guard:
                self._guards.add(guard)
                yield
        except TimeoutError as error:
            raise self.reason or error from None
        finally:
            self._guards.discard(guard)


class Interrupted(KeyboardInterrupt):
    """A signal ended the job, and its clean-up is done."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


@dataclass
class Stop:
    """How far a job's stop has got. The parts that wait for the learners look here to see how long they may."""

    has_begun: bool = False
    has_lost_ray: bool = False
    is_hurried: bool = False
    """After a repeated Ctrl-C, nothing waits for the learners."""
    longest_grace: float = math.inf


_stop: ContextVar[Stop] = ContextVar("stop")


def current_stop() -> Stop:
    """That of the job which `run_until_signalled` is running."""
    return _stop.get(None) or Stop()


def take_ctrl_c_from_the_supervisor() -> None:
    """A terminal signals both processes, so each Ctrl-C would otherwise count twice."""
    # Programs that the driver starts would inherit SIG_IGN.
    signal.signal(signal.SIGINT, _ignore)
    signal.signal(PASSED_ON_CTRL_C, signal.default_int_handler)


def _ignore(_number: int, _frame: object) -> None:
    pass


def signals_to_catch() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    ctrl_c = PASSED_ON_CTRL_C if signal.getsignal(signal.SIGINT) is _ignore else signal.SIGINT
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        return [ctrl_c, signal.SIGTERM]
    return [ctrl_c, signal.SIGTERM, signal.SIGHUP]


def run_until_signalled(job: Coroutine[Any, Any, T]) -> T:
    """Turns Ctrl-C and SIGTERM into one cancellation, so that the job's clean-up runs, and runs to its end."""
    previous = {number: signal.getsignal(number) for number in signals_to_catch()}
    received: list[int] = []
    stop = Stop()

    async def guarded() -> T:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task is not None
        _stop.set(stop)
        first_at = math.inf

        def cancel(number: int, at: float) -> None:
            nonlocal first_at
            first_at = min(first_at, at)
            is_repeated = at - first_at >= _ECHO_SECONDS or received.count(signal.SIGINT) >= 2
            received.append(number)
            if not stop.has_begun:
                log.info("Stopping, and destroying every sandbox.")
                stop.has_begun = True
                task.cancel()
            elif number == signal.SIGINT and is_repeated and not stop.is_hurried:
                log.info("Hurrying. The sandboxes are still destroyed.")
                stop.is_hurried = True
            else:
                log.info("Still cleaning up.")

        def handle(number: int, _frame: object) -> None:
            if not loop.is_closed():
                meant = signal.SIGINT if number == PASSED_ON_CTRL_C else number
                loop.call_soon_threadsafe(cancel, meant, time.monotonic())

        for number in previous:
            signal.signal(number, handle)
        return await job

    try:
        return asyncio.run(guarded())
    except (asyncio.CancelledError, Exception):
        # A signal to the whole process group can also break what the job was using.
        if received:
            raise Interrupted(received[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
