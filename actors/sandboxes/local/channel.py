"""The worker's end of the socket to a supervisor."""

import asyncio
import itertools
import marshal
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

from sandloop.actors.errors import (
    DiskLimitError,
    EpisodeError,
    HostDiskFullError,
    MemoryLimitError,
    SandboxGoneError,
    SandboxLostError,
)
from sandloop.actors.records import File
from sandloop.actors.sandboxes.local import supervisor
from sandloop.actors.sandboxes.protocol import MAX_DOWNLOAD, MAX_OUTPUT, TIMEOUT_EXIT_CODE, CommandResult, folder_modes


class _Ending(NamedTuple):
    """Why a channel has closed. Each call gets an error of its own, so that they share no traceback."""

    kind: type[EpisodeError]
    message: str

    def error(self) -> EpisodeError:
        return self.kind(self.message)


# The statuses with which a supervisor ends its sandbox.
_ENDINGS = {
    supervisor.MEMORY_LIMIT: _Ending(MemoryLimitError, "the sandbox used more than sandbox.memory"),
    supervisor.DISK_LIMIT: _Ending(DiskLimitError, "the sandbox's files are larger than sandbox.disk"),
    supervisor.HOST_DISK_FULL: _Ending(HostDiskFullError, "the disk that holds the sandboxes is full"),
}
_GONE = _Ending(SandboxGoneError, "")
MARSHAL_VERSION = 4  # Every Python 3 that a sandbox may have reads it.


class Channel(asyncio.Protocol):
    """A `Shell` over one supervisor. Any number of calls may be in flight, and each may be cancelled."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[CommandResult]] = {}
        self._received = bytearray()
        self._ending: _Ending | None = None
        self.closed = asyncio.Event()

    @classmethod
    async def open(cls, connection: socket.socket) -> Self:
        channel = cls()
        await channel.connect(connection)
        return channel

    async def connect(self, connection: socket.socket, greeting: bytes = b"") -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
        self.greet(greeting)

    def greet(self, greeting: bytes) -> None:
        self._transport.write(greeting)

    def close(self) -> None:
        self._fail(_GONE)

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        script = command.encode(errors="replace")
        return await self.call("run", command=script, timeout=timeout, env=dict(env or {}), max_output=max_output)

    async def upload(self, files: Mapping[str, File]) -> None:
        plain = [(path, file.data, file.permissions) for path, file in files.items() if file.link is None]
        links = [(path, file.link) for path, file in files.items() if file.link is not None]
        await self._transfer("upload", files=plain, links=links, folders=folder_modes(files), max_output=MAX_OUTPUT)

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        return await self._transfer("download", path=path, max_output=max_bytes)

    async def _transfer(self, op: str, **fields: Any) -> bytes:
        result = await self.call(op, **fields)
        if result.exit_code:
            raise OSError(result.exit_code, result.stderr.decode(errors="replace"))
        return result.stdout

    async def call(self, op: str, **fields: Any) -> CommandResult:
        if self._ending:
            raise self._ending.error()
        request_id = next(self._ids)
        body = marshal.dumps({"id": request_id, "op": op, **fields}, MARSHAL_VERSION)
        reply: asyncio.Future[CommandResult] = asyncio.get_running_loop().create_future()
        self._waiting[request_id] = reply
        try:
            self._transport.write(supervisor.REQUEST.pack(len(body)) + body)
            return await reply
        finally:
            del self._waiting[request_id]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        header = supervisor.REPLY
        while len(self._received) >= header.size:
            request_id, status, code, out_size, err_size, dropped, seconds = header.unpack_from(self._received)
            split = header.size + out_size
            end = split + err_size
            if len(self._received) < end:
                return
            stdout = bytes(self._received[header.size : split])
            stderr = bytes(self._received[split:end])
            del self._received[:end]
            reply = self._waiting.get(request_id)
            if status in _ENDINGS:
                self._fail(_ENDINGS[status])
            elif reply and not reply.done():
                timed_out = status == supervisor.TIMED_OUT
                exit_code = TIMEOUT_EXIT_CODE if timed_out else code
                left_running = status == supervisor.LEFT_RUNNING
                reply.set_result(CommandResult(exit_code, stdout, stderr, timed_out, dropped, seconds, left_running))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(_GONE)

    def _fail(self, ending: _Ending) -> None:
        self.closed.set()
        if self._ending is None:
            self._ending = ending
        self._transport.abort()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(self._ending.error())


class GraderChannel(Channel):
    """A grade counts only if the agent's side outlived it: otherwise its files or services may have been gone."""

    def __init__(self, agent: Channel, tests_dir: str, verifier_dir: str) -> None:
        super().__init__()
        self.tests_dir = tests_dir
        self.verifier_dir = verifier_dir
        self._agent = agent

    async def call(self, op: str, **fields: Any) -> CommandResult:
        try:
            result = await super().call(op, **fields)
        except SandboxLostError:
            await self._agent.call("probe")  # It knows if a limit was the cause.
            raise
        await self._agent.call("probe")
        return result
