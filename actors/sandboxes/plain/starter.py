"""The worker's end of the server in `keeper.py`."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

from sandloop.actors.sandboxes.local.channel import MARSHAL_VERSION
from sandloop.actors.sandboxes.local.keeping import MAX_LABEL
from sandloop.actors.sandboxes.local.process import send_signal, wait_until_readable
from sandloop.actors.sandboxes.plain.command import ServerCommand

# It is counted in short waits, so that a worker which was itself paused has used up only one.
_PATIENCE = 60
_WAIT = 1.0


async def _becomes_readable(descriptor: int) -> bool:
    for _ in range(_PATIENCE):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT):
                await wait_until_readable(descriptor)
                return True
    return False


class _Server:
    """One server's process. Its sandboxes end with it, and it with the worker, even if they are frozen."""

    def __init__(self, command: ServerCommand) -> None:
        self.mounted_files = command.mounted_files()
        self.keepers = 0
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            self.process = command.start(theirs.fileno())
        self._ending: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()

    @property
    def is_serving(self) -> bool:
        """The server never writes, so its socket has nothing to read until it has ended."""
        try:
            self._requests.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def ask(self, config: dict[str, Any], descriptors: Sequence[int]) -> None:
        """If the server has ended, nobody gets the descriptors, and so the sandbox's sockets close."""
        request = marshal.dumps(config, MARSHAL_VERSION)
        async with self._sending:
            while self.is_serving:
                try:
                    socket.send_fds(self._requests, [request], descriptors)
                    return
                except BlockingIOError:  # Many episodes have ended at once.
                    await asyncio.sleep(0.01)
                except ConnectionError:
                    return

    async def close(self) -> None:
        if self._ending is None:
            self._requests.close()
            self._ending = asyncio.create_task(self.process.end())
        await asyncio.shield(self._ending)


class PlainKeeper:
    """The worker's hold on one keeper. Whoever gets one ends it."""

    def __init__(self, server: _Server) -> None:
        server.keepers += 1
        self._server = server
        self._errors = os.memfd_create("stderr")
        self._announcement: socket.socket | None = None
        self._pidfd: int | None = None
        self._last_errors: str | None = None

    async def start(self, label: str, config: dict[str, Any], agent: int, held: Sequence[int]) -> None:
        """`agent` is the socket for the agent's supervisor, which keeps `held` open."""
        if len(label) > MAX_LABEL:
            raise OSError(f"a sandbox's tags are longer than {MAX_LABEL} characters")
        self._announcement, theirs = socket.socketpair()
        self._announcement.setblocking(False)
        with theirs:
            request = {**config, "role": "keeper", "label": label.encode()}
            await self._server.ask(request, [self._errors, agent, theirs.fileno(), *held])
        await self._wait_for_pidfd()
        await _becomes_readable(self._announcement.fileno())  # It is closed once the keeper has settled.
        self._announcement.close()

    async def _wait_for_pidfd(self) -> None:
        """A server that does not answer is ended, and the next create starts another."""
        if self._pidfd is not None or self._announcement is None or self._announcement.fileno() < 0:
            return
        if not await _becomes_readable(self._announcement.fileno()):
            self._server.process.kill_children()
        with contextlib.suppress(OSError, ValueError):
            (self._pidfd,) = socket.recv_fds(self._announcement, 1, 1)[1]
            os.set_inheritable(self._pidfd, False)

    async def attend(self, config: dict[str, Any], orders: int) -> None:
        """Starts the process that follows the orders on that socket."""
        if self._pidfd is None:
            return
        # Copies, since the sandbox may be destroyed while this waits.
        descriptors = [os.dup(one) for one in (self._errors, orders, self._pidfd)]
        try:
            await self._server.ask({**config, "role": "attendant"}, descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def errors(self) -> str:
        if self._last_errors is not None:
            return self._last_errors
        own = os.pread(self._errors, 2000, 0).decode(errors="replace").strip()
        return own or self._server.process.errors()

    async def end(self) -> None:
        try:
            await self._wait_for_pidfd()
            if self._pidfd is not None:
                send_signal(self._pidfd, signal.SIGKILL)
                await _becomes_readable(self._pidfd)
        finally:
            self._server.keepers -= 1
            self._last_errors = self.errors()
            os.close(self._errors)
            if self._announcement:
                self._announcement.close()
            if self._pidfd is not None:
                os.close(self._pidfd)
                self._pidfd = None


class PlainStarter:
    """One for each backend. Its server starts with the first sandbox.

    Another follows if it has ended, or if a file that it has mounted was replaced. The old one keeps its sandboxes.
    """

    def __init__(self, command: ServerCommand) -> None:
        self._command = command
        self._servers: list[_Server] = []
        self._is_closed = False

    async def new_keeper(self) -> PlainKeeper:
        for old in self._servers[:-1]:
            if not old.keepers:
                await old.close()
                self._servers = [server for server in self._servers if server is not old]
        if self._is_closed:
            raise OSError("the backend is closed")
        if not self._servers or not self._is_fit(self._servers[-1]):
            self._servers.append(_Server(self._command))
        return PlainKeeper(self._servers[-1])

    def _is_fit(self, server: _Server) -> bool:
        return server.is_serving and server.mounted_files == self._command.mounted_files()

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(server.close() for server in self._servers))
