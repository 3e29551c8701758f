"""The parts of the `Sandbox` and `Backend` protocols that are the same for every local backend."""

import asyncio
import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from sandloop.actors.errors import BadInputError, CreateFailedError, SandboxLostError
from sandloop.actors.records import File
from sandloop.actors.sandboxes.local.channel import Channel, GraderChannel
from sandloop.actors.sandboxes.local.interpreter import find_interpreter, outside_the_system
from sandloop.actors.sandboxes.local.labels import find_labelled, kill_with_children, label_for, new_id
from sandloop.actors.sandboxes.protocol import (
    COMMAND_VARIABLES,
    MAX_DOWNLOAD,
    MAX_OUTPUT,
    Backend,
    CommandResult,
    Grader,
    SandboxSpec,
    Tags,
)
from sandloop.actors.sandboxes.settings import SandboxSettings

# What ordinary programs read. The rest of /etc may hold credentials, such as a package index's in pip.conf.
ETC_FILES = tuple(
    f"/etc/{name}"
    for name in (
        *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "terminfo"),
        # pip fails if it can see one of these and not read it.
        *("debian_version", "lsb-release"),
        *("passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services", "protocols", "mime.types"),
        *("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs"),
    )
)


class LocalSandbox(ABC):
    """A sandbox of the worker's own processes: a supervisor for the agent, and later one for the grader."""

    _agent: Channel

    def __init__(self, backend: "LocalBackend", spec: SandboxSpec) -> None:
        self.id = new_id()
        self._backend = backend
        self._spec = spec
        self._disk = spec.disk or backend.settings.disk
        self.image_folder = os.path.join("/", spec.local_image.workdir or "") if spec.local_image else None
        self._online = bool(backend.settings.network) and not spec.offline
        self._grader: GraderChannel | None = None
        self._starting_grader = asyncio.Lock()
        self._destroying: asyncio.Task[None] | None = None
        self._label = label_for(backend.name, self.id, spec.tags)

    @abstractmethod
    async def start(self) -> None:
        """Start the agent's supervisor and set `_agent`."""

    @abstractmethod
    async def _start_grader(self) -> GraderChannel: ...

    @abstractmethod
    async def _tear_down(self) -> None:
        """Must cope with a `start` that failed or was cancelled at any point."""

    @abstractmethod
    def errors(self) -> str:
        """What the sandbox's own programs wrote to stderr."""

    def _limits(self) -> dict[str, Any]:
        settings = self._backend.settings
        memory = self._spec.memory or settings.memory
        return {
            "lease": settings.lease,
            "memory": memory,
            # RLIMIT_AS would stop runtimes that only reserve address space, such as Go's and node's.
            "rlimits": {"RLIMIT_DATA": memory, "RLIMIT_FSIZE": self._disk, "RLIMIT_CORE": 0},
        }

    def _supervisor_config(self, workdir: str, links: str, env: Mapping[str, str], grader: bool) -> dict[str, Any]:
        return {
            **self._limits(),
            "workdir": workdir,
            "bash": "/bin/bash",
            "env": {
                "PATH": self._backend.python.search_path(links),
                "LANG": "C.UTF-8",
                **COMMAND_VARIABLES,
                # The home is the agent's too, and Python would run what it finds there.
                **({"PYTHONNOUSERSITE": "1"} if grader else {}),
                **env,
            },
        }

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        return await self._agent.run(command, timeout=timeout, env=env, max_output=max_output)

    async def upload(self, files: Mapping[str, File]) -> None:
        await self._agent.upload(files)

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        return await self._agent.download(path, max_bytes=max_bytes)

    async def grader(self) -> Grader:
        async with self._starting_grader:
            if self._grader is None:
                await self._agent.call("probe")
                self._grader = await self._start_grader()
                await self._grader.call("probe")
        return self._grader

    async def reset_grader(self) -> None:
        async with self._starting_grader:
            if self._grader:
                await self._restart_grader(self._grader)

    async def _restart_grader(self, grader: GraderChannel) -> None:
        """This is enough where the grader has no root of its own."""
        await grader.run(f"find {shlex.join([grader.tests_dir, grader.verifier_dir])} -mindepth 1 -delete", timeout=60)

    async def probe(self) -> None:
        await self._call_all("probe")

    async def wait_closed(self) -> None:
        await self._agent.closed.wait()

    async def renew(self) -> None:
        await self._call_all("renew")

    async def _call_all(self, op: str) -> None:
        await self._agent.call(op)
        if self._grader:
            async with self._starting_grader:  # During a reset, its socket is the keeper's.
                await self._grader.call(op)

    async def destroy(self) -> None:
        if self._destroying is None:
            for channel in (getattr(self, "_agent", None), self._grader):
                if channel:
                    channel.close()
            self._destroying = asyncio.create_task(self._tear_down())
        await asyncio.shield(self._destroying)


class LocalBackend(Backend):
    """Makes `LocalSandbox`es, a few at a time, and finds any worker's by the labels on their command lines."""

    def __init__(self, settings: SandboxSettings) -> None:
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise OSError("local sandboxes need Linux with /proc/PID/task/PID/children")
        super().__init__(settings)
        self.python = find_interpreter(settings.python)
        for path in settings.share:
            if not os.path.exists(path):
                raise BadInputError(f"sandbox.share: {path}: no such file or folder.")
        self.shared = outside_the_system([*self.python.paths, *settings.share])
        # Creates that share the cores all end late and together, and their episodes then go on colliding at each
        # turn. In a queue they end one after another.
        self._starting = asyncio.Semaphore(len(os.sched_getaffinity(0)) + 1)

    @abstractmethod
    def _new_sandbox(self, spec: SandboxSpec) -> LocalSandbox: ...

    async def create(self, spec: SandboxSpec) -> LocalSandbox:
        sandbox = self._new_sandbox(spec)
        try:
            try:
                async with self._starting:
                    await sandbox.start()
                    await sandbox.probe()
            except (SandboxLostError, OSError) as error:
                raise CreateFailedError(sandbox.errors() or str(error)) from error
        except BaseException:
            await sandbox.destroy()
            raise
        return sandbox

    async def find(self, tags: Tags) -> dict[str, Tags]:
        found = await asyncio.to_thread(find_labelled, self.name)
        return {name: found[name] for name in sorted(found) if tags.items() <= found[name].items()}

    async def destroy(self, sandbox_id: str) -> None:
        await asyncio.to_thread(kill_with_children, sandbox_id)
