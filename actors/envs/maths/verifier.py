"""Runs math-verify in processes of its own, so that no answer can block, exhaust or reach into a worker.

An answer that passes the limit on CPU time or memory is wrong. If a process dies for another reason, the comparison is
tried once more, and then the episode is excluded.
"""

import asyncio
import json
import os
import signal
import tempfile
import weakref
from contextlib import ExitStack

from sandloop.actors.child import Child
from sandloop.actors.errors import EpisodeError, GraderTimeoutError, NoRewardError

_PROCESSES = 3
# It gets none of the worker's other variables, which may hold credentials.
_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX")
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT)


class VerifierLostError(EpisodeError):
    """The verifier did not start, or something else ended it. That says nothing about the answer."""


class _Process:
    """One process of `verifier_process`. It ends with `close`, with this object, or with this process."""

    def __init__(self) -> None:
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        self._errors = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ} | {"PYTHONHASHSEED": "0"}
        child = Child("sandloop.actors.envs.maths.verifier_process", variables, self._errors)
        resources.callback(child.close)
        self._child = child
        self._connection = child.connection
        self._connection.setblocking(False)
        self._is_ready = False

    async def is_equal(self, reference: str, answer: str, cpu_seconds: float) -> bool:
        loop = asyncio.get_running_loop()
        reply = b""
        try:
            self._is_ready = self._is_ready or bool(await loop.sock_recv(self._connection, 16))
            await loop.sock_sendall(self._connection, json.dumps([reference, answer, cpu_seconds]).encode() + b"\n")
            reply = await loop.sock_recv(self._connection, 16)
        except ConnectionError:
            pass  # Its exit status says why.
        if reply:
            return reply == b"true\n"
        raise self._why_it_ended(await asyncio.to_thread(self._child.process.wait), cpu_seconds)

    def _why_it_ended(self, status: int, cpu_seconds: float) -> EpisodeError:
        if status == -signal.SIGPROF:
            return GraderTimeoutError(f"the answer could not be compared in {cpu_seconds:g} s of CPU time")
        if self._is_ready and status in _CRASHES:
            return NoRewardError("the answer is too large to be compared")
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip()[-500:]
        return VerifierLostError(f"the maths verifier ended with status {status}. {said}".strip())


class Verifier:
    """Says whether two expressions are equal. An environment owns one, which starts its processes as it needs them.

    The limit on a comparison is in CPU time, so a busy machine changes no verdict.
    """

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._idle: list[_Process] = []
        self._slots = asyncio.Semaphore(_PROCESSES)

    async def is_equal(self, reference: str, answer: str, deadline: float) -> bool:
        """`deadline` is in seconds on the clock, for a process that gets no CPU at all."""
        async with self._slots:
            try:
                async with asyncio.timeout(deadline):
                    return await self._ask_again_if_lost(reference, answer)
            except TimeoutError:
                raise VerifierLostError(f"the maths verifier did not answer within {deadline:g} s") from None

    async def _ask_again_if_lost(self, reference: str, answer: str) -> bool:
        try:
            return await self._ask(self._idle.pop() if self._idle else _Process(), reference, answer)
        except VerifierLostError:
            return await self._ask(_Process(), reference, answer)

    async def _ask(self, process: _Process, reference: str, answer: str) -> bool:
        try:
            is_equal = await process.is_equal(reference, answer, self._cpu_seconds)
        except BaseException:
            process.close()
            raise
        self._idle.append(process)
        return is_equal
