"""The sandbox as an environment sees it: prepared in the background, with a deadline on every call.

`PreparedSandbox` gets a lease from the supplier and runs the environment's set-up. Each of its calls waits for that,
and then goes to the backend's sandbox through a `Watcher`, which notices a sandbox that has stopped answering.
"""

import asyncio
import socket
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Self, cast

from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.envs.protocol import Baseline, Entry
from sandloop.actors.errors import DiskLimitError, MemoryLimitError, SandboxGoneError, SandboxLostError, TaskBrokenError
from sandloop.actors.leases.lease import Lease, Spare
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.leases.watcher import Watcher, abandon
from sandloop.actors.records import File, Need, Task
from sandloop.actors.sandboxes.protocol import (
    MAX_DOWNLOAD,
    MAX_OUTPUT,
    CommandResult,
    Digesting,
    Grader,
    Listening,
    Shell,
)


class Health(Enum):
    """What is known of a sandbox, apart from what its calls raise."""

    WELL = auto()
    SUSPECT = auto()
    """A probe is slow to answer. It may still be running its commands."""
    GONE = auto()
    """The backend knows that it has ended."""


class PreparedSandbox:
    """An `EpisodeSandbox` for one `async with` block.

    Entering starts the create and the set-up, and does not wait for them, so the first reply can be sampled meanwhile.
    If either fails, every call raises its error. Leaving destroys the sandbox, however far they got.
    """

    def __init__(
        self,
        supplier: SandboxSupplier,
        environment: LoadedEnvironment | None,
        task: Task,
        episode_id: str,
        urgent: bool = True,
        spare: Spare | None = None,
        on_health: Callable[[], None] = lambda: None,
    ) -> None:
        """An `urgent` create, for an episode that is under way, goes before those of episodes that have not begun.

        Without an `environment` there is no set-up. A `spare` is taken in place of a create. `on_health` is called
        whenever `health` has changed.
        """
        self.health = Health.WELL
        self.provides = supplier.backend.provides_for(task)
        self._supplier = supplier
        self._environment = environment
        self._task = task
        self._episode_id = episode_id
        self._urgent = urgent
        self._spare = spare
        self._on_health = on_health
        self._prepared: asyncio.Future[_WatchedSandbox] = asyncio.get_running_loop().create_future()
        self._lease: Lease | None = None
        self.host: str | None = None
        """Where it runs, if the backend says."""
        self._destroying = False

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()
        await asyncio.wait([self._holding])

    def start(self) -> None:
        """Enters it, for a caller that cannot await."""
        self._holding = asyncio.create_task(self._prepare_and_hold(), name=f"sandbox of {self._episode_id}")

    def release(self) -> None:
        """Starts the destroy, which leaving waits for."""
        # After a failed set-up or a death it is already destroying, which a cancellation would cut short.
        if not self._destroying:
            self._destroying = True
            self._holding.cancel()
        if self._spare:
            self._spare.dismiss()  # The task may be cancelled before it has taken this.

    async def _prepare_and_hold(self) -> None:
        spare = self._spare
        leasing = spare.taken() if spare else self._supplier.lease(self._task, self._episode_id, self._urgent)
        try:
            async with leasing as lease:
                self._lease = lease
                self.host = self._supplier.backend.host_of(lease.sandbox.id)
                try:
                    self._prepared.set_result(await self._set_up(lease))
                    await lease.gone.wait()  # Or until `release` cancels this task.
                    self._set_health(Health.GONE)
                except Exception as error:
                    self.condemn(error)  # Here, so that nobody waits for the destroy to hear of it.
                finally:
                    self._destroying = True
        except Exception as error:
            self.condemn(error)

    def _suspect(self, is_suspect: bool) -> None:
        self._set_health(Health.SUSPECT if is_suspect else Health.WELL)

    def _set_health(self, health: Health) -> None:
        if self.health not in (health, Health.GONE):
            self.health = health
            self._on_health()

    async def _set_up(self, lease: Lease) -> "_WatchedSandbox":
        watcher = Watcher(lease, self._supplier.settings.probe_timeout, self._suspect)
        sandbox = _WatchedSandbox(lease, self.provides, watcher)
        try:
            if self._environment:
                await self._environment.set_up(self._task, sandbox)
        except (MemoryLimitError, DiskLimitError) as error:
            # The policy has not acted yet, so the limit is the task's fault.
            raise TaskBrokenError(f"in set-up, {error}") from error
        return sandbox

    async def _when_prepared(self) -> "_WatchedSandbox":
        await self.ready()
        if self.health is Health.GONE:
            raise SandboxGoneError()
        return self._prepared.result()

    @property
    def image_folder(self) -> str | None:
        return self._prepared.result().image_folder

    @property
    def is_busy(self) -> bool:
        """Whether a call is under way. That time does not count against the deadline of a user's function."""
        return self._lease is not None and self._lease.usage.is_busy

    async def ready(self) -> None:
        """It is quiet about a death since the set-up, which must not spare an episode that needs no further call."""
        # Shielded, since other calls wait for the same future when this one is cancelled.
        await asyncio.shield(self._prepared)

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        sandbox = await self._when_prepared()
        return await sandbox.run(command, timeout=timeout, env=env, max_output=max_output)

    async def upload(self, files: Mapping[str, File]) -> None:
        sandbox = await self._when_prepared()
        await sandbox.upload(files)

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        sandbox = await self._when_prepared()
        return await sandbox.download(path, max_bytes=max_bytes)

    async def grader(self) -> Grader:
        sandbox = await self._when_prepared()
        return await sandbox.grader()

    async def reset_grader(self) -> None:
        sandbox = await self._when_prepared()
        await sandbox.reset_grader()

    async def listen(self) -> socket.socket:
        sandbox = await self._when_prepared()
        return await sandbox.listen()

    async def digest(self, folders: Sequence[str], own_files: Sequence[str], home: str | None, first: bool) -> str:
        sandbox = await self._when_prepared()
        return await sandbox.digest(folders, own_files, home, first)

    def record(self, entry: Entry) -> None:
        if isinstance(entry, Baseline):
            self._prepared.result().record(entry)

    def condemn(self, error: Exception) -> None:
        """Every call raises this error from now on."""
        if self._prepared.done():
            self._prepared = asyncio.get_running_loop().create_future()
        self._prepared.set_exception(error)
        abandon(self._prepared)
        if isinstance(error, SandboxGoneError):
            self._set_health(Health.GONE)


class _WatchedShell:
    """A backend's `Shell`, with each call watched."""

    def __init__(self, shell: Shell, watcher: Watcher) -> None:
        self._shell = shell
        self._watcher = watcher

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        call = self._shell.run(command, timeout=timeout, env=env, max_output=max_output)
        return await self._watcher.watch(call, timeout)

    async def upload(self, files: Mapping[str, File]) -> None:
        await self._watcher.watch(self._shell.upload(files))

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        return await self._watcher.watch(self._shell.download(path, max_bytes=max_bytes))


class _WatchedSandbox(_WatchedShell):
    """The `EpisodeSandbox` of a sandbox that exists. The set-up gets this one, since it cannot wait for itself."""

    def __init__(self, lease: Lease, provides: frozenset[Need], watcher: Watcher) -> None:
        super().__init__(lease.sandbox, watcher)
        self.provides = provides
        self.image_folder = lease.sandbox.image_folder
        self._sandbox = lease.sandbox
        self._baseline: dict[str, str] = {}

    async def ready(self) -> None:
        """There is nothing to wait for."""

    async def grader(self) -> Grader:
        grader = await self._watcher.watch(self._sandbox.grader())
        return _WatchedGrader(grader, self._watcher, self._baseline)

    async def reset_grader(self) -> None:
        await self._watcher.watch(self._sandbox.reset_grader())

    async def listen(self) -> socket.socket:
        return await self._watcher.watch(cast(Listening, self._sandbox).listen())

    async def digest(self, folders: Sequence[str], own_files: Sequence[str], home: str | None, first: bool) -> str:
        return await self._watcher.watch(cast(Digesting, self._sandbox).digest(folders, own_files, home, first))

    def record(self, entry: Entry) -> None:
        """Keeps only a baseline, which describes this very sandbox. The episode keeps the other kinds of entry."""
        if isinstance(entry, Baseline):
            self._baseline.update(entry.variables)


class _WatchedGrader(_WatchedShell):
    """A backend's `Grader`. Each of its commands also gets the variables of the sandbox's baseline."""

    def __init__(self, grader: Grader, watcher: Watcher, baseline: Mapping[str, str]) -> None:
        super().__init__(grader, watcher)
        self.tests_dir = grader.tests_dir
        self.verifier_dir = grader.verifier_dir
        self._baseline = baseline

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        variables = {**(env or {}), **self._baseline}
        return await super().run(command, timeout=timeout, env=variables, max_output=max_output)

    async def upload(self, files: Mapping[str, File]) -> None:
        try:
            await super().upload(files)
        except OSError as error:
            # A lost sandbox is replayed, which shows whether the agent brought this about.
            raise SandboxLostError(f"the grader's files cannot be written: {error}") from error
