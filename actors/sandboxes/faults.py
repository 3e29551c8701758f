"""Wraps any backend in `sandbox.faults`, to rehearse a slow, small or failing service on real sandboxes."""

import asyncio
import contextlib
import random
import socket
from collections.abc import Mapping, Sequence
from typing import cast

from sandloop.actors.errors import EpisodeError, SandboxGoneError, ServiceFullError
from sandloop.actors.records import File, Need, Task
from sandloop.actors.sandboxes.connected import wait_closed
from sandloop.actors.sandboxes.protocol import (
    MAX_DOWNLOAD,
    MAX_OUTPUT,
    Backend,
    CommandResult,
    Digesting,
    Grader,
    Listening,
    Sandbox,
    SandboxSpec,
    Shell,
    Tags,
)
from sandloop.actors.sandboxes.settings import FaultSettings


class _SlowShell:
    def __init__(self, shell: Shell, latency: float) -> None:
        self._shell = shell
        self._latency = latency

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        await asyncio.sleep(self._latency)
        return await self._shell.run(command, timeout=timeout, env=env, max_output=max_output)

    async def upload(self, files: Mapping[str, File]) -> None:
        await asyncio.sleep(self._latency)
        await self._shell.upload(files)

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        await asyncio.sleep(self._latency)
        return await self._shell.download(path, max_bytes=max_bytes)


class _SlowGrader(_SlowShell):
    def __init__(self, grader: Grader, latency: float) -> None:
        super().__init__(grader, latency)
        self.tests_dir = grader.tests_dir
        self.verifier_dir = grader.verifier_dir


class _FaultySandbox(_SlowShell):
    """Slow, and dies at a random time. While it lives, its `place` is in `held` and counts against the capacity."""

    def __init__(self, sandbox: Sandbox, faults: FaultSettings, held: set[object], place: object) -> None:
        super().__init__(sandbox, faults.exec_latency)
        self.id = sandbox.id
        self.image_folder = sandbox.image_folder
        self._sandbox = sandbox
        self._held = held
        self._place = place
        self._dying = asyncio.create_task(self._die(faults.mean_life)) if faults.mean_life else None

    async def _die(self, mean_life: float) -> None:
        await asyncio.sleep(random.expovariate(1 / mean_life))
        self._held.discard(self._place)
        with contextlib.suppress(EpisodeError):
            await asyncio.shield(self._sandbox.destroy())

    async def grader(self) -> Grader:
        if self._place not in self._held:
            raise SandboxGoneError()
        return _SlowGrader(await self._sandbox.grader(), self._latency)

    async def reset_grader(self) -> None:
        await self._sandbox.reset_grader()

    async def listen(self) -> socket.socket:
        return await cast(Listening, self._sandbox).listen()

    async def digest(self, folders: Sequence[str], own_files: Sequence[str], home: str | None, first: bool) -> str:
        """It has no latency of its own, since a service would take it in the command's call."""
        return await cast(Digesting, self._sandbox).digest(folders, own_files, home, first)

    async def probe(self) -> None:
        await self._sandbox.probe()

    async def wait_closed(self) -> None:
        await wait_closed(self._sandbox)

    async def renew(self) -> None:
        await self._sandbox.renew()

    async def destroy(self) -> None:
        if self._dying:
            self._dying.cancel()
        await self._sandbox.destroy()
        self._held.discard(self._place)


class FaultyBackend(Backend):
    """Stands in for the backend that it wraps, under the same name, and owns it."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.settings)
        self.name = backend.name
        self.provides = backend.provides
        self.takes = backend.takes
        self.has_users = backend.has_users
        self.why_no_images = backend.why_no_images
        self.why_no_owners = backend.why_no_owners
        self.outlives_worker = backend.outlives_worker
        self.addresses = backend.addresses
        self._backend = backend
        self._faults = backend.settings.faults
        self._held: set[object] = set()

    @property
    def default_image(self) -> str | None:
        return self._backend.default_image

    def provides_for(self, task: Task) -> frozenset[Need]:
        return self._backend.provides_for(task)

    async def prepare(self, spec: SandboxSpec) -> None:
        await self._backend.prepare(spec)

    async def create(self, spec: SandboxSpec) -> Sandbox:
        if len(self._held) >= (self._faults.capacity or float("inf")):
            raise ServiceFullError("the service is at sandbox.faults.capacity")
        place = object()
        self._held.add(place)
        try:
            await asyncio.sleep(self._faults.create_latency)
            return _FaultySandbox(await self._backend.create(spec), self._faults, self._held, place)
        except BaseException:
            self._held.discard(place)
            raise

    async def find(self, tags: Tags) -> dict[str, Tags]:
        return await self._backend.find(tags)

    async def destroy(self, sandbox_id: str) -> None:
        await self._backend.destroy(sandbox_id)

    def unlisted(self) -> Mapping[str, str]:
        return self._backend.unlisted()

    def host_of(self, sandbox_id: str) -> str | None:
        return self._backend.host_of(sandbox_id)

    async def close(self) -> None:
        await self._backend.close()
