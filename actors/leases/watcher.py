"""Tells a sandbox that has stopped answering from one that is only slow, or whose worker or machine is."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sandloop.actors.errors import SandboxLostError
from sandloop.actors.leases.lease import Lease

T = TypeVar("T")
# For the calls that have no timeout of their own.
_TRANSFER_TIMEOUT = 600.0
# Longer than a service's usual call, so that most need no probe.
_FIRST_PROBE = 3.0
# While its sandbox answers probes, a call may be this many times `sandbox.probe_timeout` late.
_GRACE_IN_PROBE_TIMEOUTS = 6
# A probe's time passes in ticks, and a late tick counts as one. So a late loop has many turns to hear the answer in.
_TICKS = 20
_SUSPECT_AFTER_TICKS = 4
# With more tasks than this waiting for each core, the machine is saturated.
_TASKS_A_CORE = 2
# However saturated it is, a frozen sandbox is found in this many times `sandbox.probe_timeout`.
_MAX_STRETCH = 12


def machine_load() -> float:
    """How many tasks want each core. The count is up to date, and the average includes those stuck in the kernel."""
    try:
        with open("/proc/loadavg") as file:
            average, _, _, tasks, _ = file.read().split()
    except OSError:
        return 0.0
    running = int(tasks.partition("/")[0])
    return max(float(average), running) / len(os.sched_getaffinity(0))


def _stretch() -> float:
    """By how much the machine's load may be slowing a healthy sandbox down."""
    return min(max(machine_load() / _TASKS_A_CORE, 1), _MAX_STRETCH)


class Watcher:
    """Waits for the calls to one sandbox, and counts them in its usage. A frozen sandbox would never end a call."""

    def __init__(self, lease: Lease, probe_timeout: float, suspect: Callable[[bool], None]) -> None:
        """`suspect` gets True when a probe is slow, and False if the sandbox then turns out not to be lost."""
        self._lease = lease
        self._probe_timeout = probe_timeout
        self._suspect = suspect
        self._was_suspected = False

    async def watch(self, call: Awaitable[T], timeout: float = _TRANSFER_TIMEOUT) -> T:
        """Raises `SandboxLostError` if a probe gets no answer, or if the call goes on long past its `timeout`."""
        is_lost = False
        with self._lease.usage.call():
            pending = asyncio.ensure_future(call)
            try:
                await self._probe_until_done(pending, timeout)
                return pending.result()
            except SandboxLostError:
                is_lost = True
                raise
            finally:
                abandon(pending)
                if not is_lost:
                    self._suspect(False)

    async def _probe_until_done(self, pending: asyncio.Future[Any], timeout: float) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + timeout
        grace = _GRACE_IN_PROBE_TIMEOUTS * self._probe_timeout
        pause = min(_FIRST_PROBE, self._probe_timeout)
        while True:
            is_overdue = loop.time() > due
            await asyncio.wait([pending], timeout=pause)
            if pending.done():
                return
            await self._probe(pending)
            if pending.done():
                return
            if is_overdue:
                grace -= pause / _stretch()
            if grace <= 0:
                raise SandboxLostError("the sandbox answers probes, but lost a call")
            pause = min(2 * pause, self._probe_timeout)

    async def _probe(self, pending: asyncio.Future[Any]) -> None:
        """Returns when the probe or the `pending` call has an answer."""
        loop = asyncio.get_running_loop()
        tick = self._probe_timeout / _TICKS
        ticks = 0.0
        probe = asyncio.ensure_future(self._lease.sandbox.probe())
        try:
            while ticks < _TICKS:
                began = loop.time()
                await asyncio.wait([probe, pending], timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                if pending.done():
                    return
                if probe.done():
                    probe.result()
                    self._lease.usage.seen_alive()
                    self._suspect(False)
                    return
                stretch = _stretch()
                ticks += 1 / stretch
                is_calm = stretch == 1 and loop.time() - began < 2 * tick
                # Only once, since a sandbox that was slow and lived would otherwise cost a spare at every call.
                if ticks >= _SUSPECT_AFTER_TICKS and is_calm and not self._was_suspected:
                    self._was_suspected = True
                    self._suspect(True)
        finally:
            abandon(probe)
        raise SandboxLostError("a call got no answer, and neither did the probe")


def abandon(future: asyncio.Future[Any]) -> None:
    """Cancels it. Any error that it has or ends with counts as seen, since asyncio would otherwise log that."""
    future.cancel()
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
