"""Creates, renews and destroys a worker's sandboxes, and reports each one's life."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from actors.errors import CreateFailedError, EpisodeError, ServiceFullError
from actors.records import Task
from actors.sandboxes.protocol import Backend, Sandbox, SandboxSpec
from actors.sandboxes.settings import SandboxSettings

Emit = Callable[..., None]
"""Takes an event's name, and its fields as keywords."""

_FIRST_BACK_OFF, _MAX_BACK_OFF = 0.5, 30.0
_DESTROY_TIMEOUT = 120.0


class SandboxSupplier:
    def __init__(self, backend: Backend, settings: SandboxSettings, tags: Mapping[str, str], emit: Emit) -> None:
        self.backend, self.settings, self._tags, self._emit = backend, settings, tags, emit
        self._permits = asyncio.Semaphore(settings.creates_in_flight)
        self.creating = 0

    @asynccontextmanager
    async def lease(self, task: Task, episode_id: str) -> AsyncIterator[Sandbox]:
        self.creating += 1
        try:
            sandbox = await self._create(task, episode_id)
        finally:
            self.creating -= 1
        renewing = asyncio.create_task(self._keep_renewed(sandbox))
        created = time.monotonic()
        try:
            yield sandbox
        finally:
            renewing.cancel()
            try:
                async with asyncio.timeout(_DESTROY_TIMEOUT):
                    await sandbox.destroy()
                self._emit("sandbox_destroyed", sandbox_id=sandbox.id, seconds=time.monotonic() - created)
            except Exception as error:
                # The episode's reward stands. The sandbox goes when its lease ends.
                self._emit("sandbox_destroy_failed", sandbox_id=sandbox.id, error=repr(error))

    async def _create(self, task: Task, episode_id: str) -> Sandbox:
        retries, back_off = self.settings.create_retries, _FIRST_BACK_OFF
        while True:
            spec = SandboxSpec(
                {**self._tags, "create": uuid.uuid4().hex}, task.image, task.cpus, task.memory, task.offline
            )
            try:
                async with self._permits:
                    started = time.monotonic()
                    sandbox = await self._create_once(spec)
            except CreateFailedError as error:
                full = isinstance(error, ServiceFullError)
                self._emit("service_full" if full else "create_failed", episode_id=episode_id, error=str(error))
                retries -= not full
                if retries < 0:
                    raise
                await asyncio.sleep(random.uniform(0.5, 1) * back_off)
                back_off = min(2 * back_off, _MAX_BACK_OFF)
            else:
                fields = {"backend": self.backend.name, "image": task.image, "seconds": time.monotonic() - started}
                self._emit("sandbox_created", sandbox_id=sandbox.id, episode_id=episode_id, **fields)
                return sandbox

    async def _create_once(self, spec: SandboxSpec) -> Sandbox:
        try:
            async with asyncio.timeout(self.settings.create_timeout):
                return await self.backend.create(spec)
        except TimeoutError:
            raise CreateFailedError(f"not ready after {self.settings.create_timeout:g} s") from None

    async def _keep_renewed(self, sandbox: Sandbox) -> None:
        period = self.settings.lease / 3
        while True:
            await asyncio.sleep(period * random.uniform(0.8, 1))
            try:
                async with asyncio.timeout(period):
                    await sandbox.renew()
            except (EpisodeError, OSError) as error:
                # If the sandbox is really gone, the episode's next call finds out.
                self._emit("renew_failed", sandbox_id=sandbox.id, error=repr(error))
