"""A child process that needs no thread to wait for it: a worker has thousands."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Sequence


async def wait_until_readable(descriptor: int) -> None:
    """A process's descriptor is, once the process has ended."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def send_signal(pidfd: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)


class Process:
    """Starts with an empty environment, in its own session, so that Ctrl-C reaches only the driver."""

    _last_errors: str | None = None
    """Set once it is closed."""

    def __init__(self, argv: Sequence[str], stdin: int, pass_fds: Sequence[int] = ()) -> None:
        self._errors = os.memfd_create("stderr")
        try:
            self._child = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=pass_fds,
                env={},
                cwd="/",
                start_new_session=True,
            )
        except OSError:
            os.close(self._errors)
            raise
        self.pid = self._child.pid

    def errors(self) -> str:
        if self._last_errors is not None:
            return self._last_errors
        return os.pread(self._errors, 2000, 0).decode(errors="replace").strip()

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill_children(self) -> None:
        if self._last_errors is not None:
            return  # Its pid may be another's by now.
        for pid in self._children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _children(self) -> list[int]:
        try:
            with open(f"/proc/{self.pid}/task/{self.pid}/children") as file:
                return [int(pid) for pid in file.read().split()]
        except OSError:
            return []

    async def wait(self, seconds: float | None) -> bool:
        """Whether the process has ended, or does within `seconds`. It is woken first, in case it was stopped."""
        pidfd = os.pidfd_open(self.pid)
        try:
            send_signal(pidfd, signal.SIGCONT)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await wait_until_readable(pidfd)
            poller = select.poll()
            poller.register(pidfd)
            return bool(poller.poll(0))
        finally:
            os.close(pidfd)

    async def end(self) -> None:
        """For one whose child is the first process of a namespace. Killed first, it would orphan that as a zombie."""
        for _ in range(200):
            self.kill_children()
            if await self.wait(0.05):
                break
        await self.close()

    async def close(self) -> int:
        """Kill the process if it still runs, and return its exit status. Until then its pid cannot be reused."""
        self.signal_group(signal.SIGKILL)
        await self.wait(30)
        self._last_errors = self.errors()
        os.close(self._errors)
        return self._reap()

    def _reap(self) -> int:
        return self._child.wait(0)
