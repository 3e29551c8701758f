"""A sandbox in namespaces of its own, which one process keeps."""

import asyncio
import os
import socket
from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from sandloop.actors.errors import SandboxGoneError
from sandloop.actors.sandboxes.catalog import HOST_NETWORK
from sandloop.actors.sandboxes.local.base import LocalBackend, LocalSandbox
from sandloop.actors.sandboxes.local.channel import Channel, GraderChannel
from sandloop.actors.sandboxes.local.network import Uplink
from sandloop.actors.sandboxes.local.process import wait_until_readable
from sandloop.actors.sandboxes.protocol import TESTS_DIR, VERIFIER_DIR, SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings

SHORT_OF_MEMORY = 0.15
"""The machine is, once less than this share of its memory is available."""


def _machines_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_disk(settings: SandboxSettings) -> int:
    """Files are held in memory. So only the user, and no task, can give one sandbox much of that."""
    return max(settings.disk, _machines_memory() // 4)


class Keeper(Protocol):
    """The process that keeps a sandbox, as the worker holds it."""

    def errors(self) -> str: ...

    async def end(self) -> None:
        """With every process of the sandbox."""


class KeptSandbox(LocalSandbox):
    """On a second socket the sandbox takes orders: it answers `listen` with a socket, and at `grade` that becomes the
    grader's.

    The keeper ends, and with it every namespace, when the agent's supervisor does.
    """

    _keeper: Keeper | None = None
    _grader_socket: socket.socket | None = None
    _uplink: Uplink | None = None

    def __init__(self, backend: LocalBackend, spec: SandboxSpec) -> None:
        super().__init__(backend, spec)
        self._disk = min(self._disk, most_disk(backend.settings))
        self._has_machines_network = self._online and backend.settings.network == HOST_NETWORK

    def _agents_limits(self) -> dict[str, int]:
        """A task may ask for more than `sandbox.disk`. It keeps that only while the machine can spare the memory."""
        sure_disk = self._backend.settings.disk
        if self._disk <= sure_disk:
            return {}
        return {"sure_disk": sure_disk, "machines_reserve": int(SHORT_OF_MEMORY * _machines_memory())}

    @abstractmethod
    async def _start_keeper(self, agent: int, held: list[int]) -> None:
        """Sets `_keeper`. `agent` is the socket for the agent's supervisor. The sandbox keeps `held` open."""

    @abstractmethod
    async def _orders(self) -> socket.socket:
        """The socket for orders, which is kept in `_grader_socket`."""

    async def start(self) -> None:
        agent, agent_end = socket.socketpair()
        if self._online and not self._has_machines_network:
            self._uplink = Uplink(self._backend.settings.blocked)
        with agent_end:
            self._agent = await Channel.open(agent)
            await self._start_keeper(agent_end.fileno(), [self._uplink.lifeline] if self._uplink else [])
        if self._uplink:
            with await self.listen() as inside:
                # An episode that went on without its network would get a false reward.
                await self._uplink.connect(inside, lost=self._agent.close)

    async def digest(self, folders: Sequence[str], own_files: Sequence[str], home: str | None, first: bool) -> str:
        taken = await self._agent.call("digest", folders=[*folders], own_files=[*own_files], home=home, first=first)
        return taken.stdout.decode()

    async def listen(self) -> socket.socket:
        """For before the grader starts, whose socket it borrows."""
        assert self._grader is None
        try:
            # A copy, since `destroy` may close the socket while the loop watches it.
            with (await self._orders()).dup() as ours:
                ours.sendall(b"listen\n")
                await wait_until_readable(ours.fileno())
                (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
        except (OSError, ValueError):
            raise SandboxGoneError(self.errors()) from None
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    async def _start_grader(self) -> GraderChannel:
        grader = GraderChannel(self._agent, TESTS_DIR, VERIFIER_DIR)
        await grader.connect(await self._orders(), b"grade\n")
        return grader

    def errors(self) -> str:
        return self._keeper.errors() if self._keeper else ""

    async def _tear_down(self) -> None:
        await asyncio.sleep(0)  # Lets the closed channels release their sockets.
        if self._grader_socket:
            self._grader_socket.close()
        if self._keeper:
            await self._keeper.end()
        if self._uplink:
            await self._uplink.close()
