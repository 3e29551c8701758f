"""Says what a long wait is for, and dumps every stack when the loop stalls.

It runs on a thread, as the loop may be blocked, and it touches no file, as the disk may be what hangs.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol, Self

from sandloop.actors.errors import RunError
from sandloop.actors.process import format_stacks
from sandloop.actors.records import Emit
from sandloop.orchestrator.config.sections import WatchdogSettings

log = logging.getLogger("sandloop")

STARTING = "the actors are starting and loading the model"


class Watched(Protocol):
    """What a phase waits for. It is asked from other threads than the event loop's."""

    def describe(self) -> str:
        """How far it has got, in a few words."""

    def stacks(self) -> dict[str, str]:
        """Of each actor, by its name."""


@dataclass(frozen=True)
class Phase:
    """A stretch of a run, such as one step's training. The time between two has the name `after <the first>`."""

    name: str
    began: float
    subject: Watched | None = None

    def describe(self) -> str:
        return self.subject.describe() if self.subject else STARTING


class Watchdog:
    """Times the run's phases, and within its `with` block reports on one that takes long."""

    def __init__(self, settings: WatchdogSettings, emit: Emit) -> None:
        self._settings = settings
        self._emit = emit
        self.current = Phase("start", time.monotonic())
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    @asynccontextmanager
    async def phase(self, name: str, subject: Watched, deadline: float | None = None) -> AsyncIterator[None]:
        began = time.monotonic()
        self.current = Phase(name, began, subject)
        limit = asyncio.timeout(deadline)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise RunError(f"The {name} phase took longer than {deadline:g} s (run.phase_timeout).") from None
        finally:
            ended = time.monotonic()
            self.current = Phase(f"after {name}", ended, subject)
            self._seconds[name] += ended - began
        self._emit("phase", phase=name, seconds=round(ended - began, 3))

    def beat(self, name: str, subject: Watched) -> None:
        """For a phase with no end, such as serving. It is reported on only once the beats stop."""
        self.current = Phase(name, time.monotonic(), subject)

    def take_seconds(self) -> defaultdict[str, float]:
        """The time in each phase since the last call."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return seconds

    def _watch(self) -> None:
        settings = self._settings
        phase = self.current
        reports = 0
        dumps = 0
        while not self._closed.wait(min(1, settings.stall_after / 4, settings.report_interval / 4)):
            if self.current is not phase:
                phase = self.current
                reports = 0
                dumps = 0
            waited = time.monotonic() - phase.began
            try:
                if waited // settings.report_interval > reports:
                    reports = int(waited // settings.report_interval)
                    log.info("Still in the %s phase after %.0f s: %s.", phase.name, waited, phase.describe())
                if waited // settings.stall_after > dumps:
                    dumps = int(waited // settings.stall_after)
                    self._dump(phase, waited)
            except Exception as error:
                log.warning("The watchdog could not report: %r", error)  # A traceback would read source files.

    def _dump(self, phase: Phase, waited: float) -> None:
        driver = format_stacks(self._loop)
        log.warning("Stalled: no heartbeat for %.0f s in the %s phase. Driver:\n%s", waited, phase.name, driver)
        if phase.subject:
            for name, stacks in phase.subject.stacks().items():
                log.warning("Stacks of %s:\n%s", name, stacks)
        self._emit("stalled", phase=phase.name, seconds=round(waited))
