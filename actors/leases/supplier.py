"""Creates, renews and destroys a worker's sandboxes, and reports each one's life.

Three things keep a sandbox from leaking. It is destroyed when its `lease` block ends. If that fails, or a create made
one that we never heard of, a look for strays finds it by its tags. If the worker dies, nothing renews it, and it ends.
"""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sandloop.actors.errors import (
    BadInputError,
    CreateFailedError,
    EpisodeError,
    RunError,
    SandboxGoneError,
    SandboxLostError,
    ServiceFullError,
    TaskBrokenError,
)
from sandloop.actors.images.settings import ImageSettings
from sandloop.actors.images.wanted import Wanted
from sandloop.actors.leases.admission import Admission
from sandloop.actors.leases.gate import Gate
from sandloop.actors.leases.image_limits import why_owners_rule_out
from sandloop.actors.leases.images import ImageSupply
from sandloop.actors.leases.lease import Lease, Spare
from sandloop.actors.leases.sweep import Swept, destroy_all, sweep
from sandloop.actors.leases.usage import Usage
from sandloop.actors.records import Emit, Need, Task
from sandloop.actors.redaction import redact
from sandloop.actors.sandboxes.catalog import entry_for
from sandloop.actors.sandboxes.connected import wait_closed
from sandloop.actors.sandboxes.prices import usd_per_hour
from sandloop.actors.sandboxes.protocol import Backend, Sandbox, SandboxSpec, Tags
from sandloop.actors.sandboxes.settings import SandboxSettings

_FIRST_BACK_OFF = 0.5
_MAX_BACK_OFF = 30.0
_DESTROY_TIMEOUT = 60.0
_DESTROY_ATTEMPTS = 5
# After this an episode's result no longer waits for its sandbox to go.
_DESTROY_WAIT = 10.0
# A service gets this long past `create_timeout`, to find out and say why the sandbox is not ready.
_TIME_TO_EXPLAIN = 45.0
# A sandbox's own clock may count whole seconds, and may run a little faster than ours.
_CLOCK_STEP = 1.0
_CLOCK_DRIFT = 0.001
# Many suspects at once point to a slow service, which a spare for each would slow down further.
_SANDBOXES_A_SPARE = 32


class SandboxSupplier:
    """The source of sandboxes for one worker, which owns it. It owns the backend, and closes that in `close`."""

    def __init__(
        self, backend: Backend, settings: SandboxSettings, tags: Tags, emit: Emit, images: ImageSettings | None = None
    ) -> None:
        """Every sandbox gets `tags`, by which a sweep finds it."""
        self.backend = backend
        self.settings = settings
        self.emit = emit
        self.images = ImageSupply(backend, images or ImageSettings(), emit)
        self.creating = 0
        """How many holders are waiting for a sandbox."""
        self._tags = tags
        self._gate = Gate(
            Admission(settings.creates_in_flight, settings.max_creates_in_flight, _now), settings.create_retries
        )
        self._lifetime = min(settings.lifetime, entry_for(backend.name).max_lifetime)
        self._owned: dict[str, str | None] = {}
        """The id of each sandbox that has a holder, by its create id. None while the create is in flight."""
        self._keepers: set[asyncio.Task[None]] = set()
        self._spares: set[Spare] = set()
        self._stray_search = asyncio.create_task(self._keep_destroying_strays()) if backend.outlives_worker else None

    @asynccontextmanager
    async def lease(
        self, task: Task, episode_id: str, urgent: bool = False, unwanted: asyncio.Event | None = None
    ) -> AsyncIterator[Lease]:
        """A new sandbox for the length of the block. An `urgent` create goes to the front of the queue.

        Once `unwanted` is set, no further request is sent for it.
        """
        # The plan skips such a task, but cannot know what the nodes of a cluster lack.
        unfit = why_owners_rule_out(task, self.backend)
        if unfit and Need.IMAGE in self.backend.provides:
            raise TaskBrokenError(f"it {unfit}")
        async with AsyncExitStack() as until_created:
            # Before admission, so that a build or a pull is never taken for a slow create.
            image = Wanted(task.id, task.image, task.build)
            spec = await until_created.enter_async_context(self.images.holding(image, _spec_for(task)))
            self.creating += 1
            try:
                lease = await self._create_with_retries(spec, episode_id, urgent, unwanted)
            finally:
                self.creating -= 1
            image_hold = until_created.pop_all()
        released = asyncio.Event()
        # A task of its own, so that the destroy goes on if the holder is cancelled or stops waiting for it.
        keeper = asyncio.create_task(self._keep_then_destroy(lease, released, image_hold))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        try:
            yield lease
        finally:
            released.set()
            await asyncio.wait([keeper], timeout=_DESTROY_WAIT)

    def spare(self, task: Task, episode_id: str) -> Spare | None:
        """Starts a create that may turn out not to be needed. None if other creates could be the worse for it."""
        most = max(1, self._gate.admission.live // _SANDBOXES_A_SPARE)
        if not self._gate.is_at_ease or sum(not spare.is_taken for spare in self._spares) >= most:
            return None
        spare = Spare(partial(self.lease, task, episode_id, True))
        self._spares.add(spare)
        spare.task.add_done_callback(lambda _: self._spares.discard(spare))
        return spare

    async def _create_with_retries(
        self, wanted: SandboxSpec, episode_id: str, urgent: bool, unwanted: asyncio.Event | None
    ) -> Lease:
        """A full service is waited for without end. Any other failure spends one of `sandbox.create_retries`."""
        retries = self.settings.create_retries
        back_off = _FIRST_BACK_OFF
        asked_at = _now()
        while True:
            create_id = uuid.uuid4().hex
            spec = replace(wanted, tags={**self._tags, "create": create_id})
            sent_at = await self._gate.enter(urgent, spec.image)
            if unwanted and unwanted.is_set():
                self._gate.withdrawn(spec.image)
                raise CreateFailedError("it is no longer wanted")
            try:
                sandbox = await self._create_and_tell_gate(spec, sent_at)
                break
            except ServiceFullError as error:
                self.emit("service_full", episode_id=episode_id, error=_describe(error))
            except CreateFailedError as error:
                self.emit("create_failed", episode_id=episode_id, error=_describe(error))
                if retries == 0 or self._gate.has_given_up(spec.image):
                    raise
                retries -= 1
            await asyncio.sleep(random.uniform(0.5, 1) * back_off)
            back_off = min(2 * back_off, _MAX_BACK_OFF)
            urgent = True  # A retry keeps its place at the front.
        self.emit(
            "sandbox_created",
            sandbox_id=sandbox.id,
            episode_id=episode_id,
            **self._event_fields(sandbox, spec),
            seconds=_now() - sent_at,
            waited=sent_at - asked_at,
        )
        # A sandbox that ends itself at its lifetime began to count at some time during the create.
        earliest_end = sent_at + self._lifetime * (1 - _CLOCK_DRIFT) - _CLOCK_STEP
        return Lease(sandbox, Usage(_now, old_at=earliest_end), create_id)

    async def _create_and_tell_gate(self, spec: SandboxSpec, sent_at: float) -> Sandbox:
        try:
            sandbox = await self._create(spec)
        except CreateFailedError as error:
            self._gate.failed(spec.image, sent_at, error)
            raise
        except BaseException:
            self._gate.withdrawn(spec.image)
            raise
        self._gate.created(spec.image, sent_at)
        return sandbox

    async def _create(self, spec: SandboxSpec) -> Sandbox:
        timeout = self.settings.create_timeout
        if self.backend.outlives_worker:
            timeout += _TIME_TO_EXPLAIN
        create_id = spec.tags["create"]
        self._owned[create_id] = None
        try:
            async with asyncio.timeout(timeout):
                sandbox = await self.backend.create(spec)
            self._owned[create_id] = sandbox.id
            return sandbox
        except TimeoutError:
            raise CreateFailedError(f"not ready after {self.settings.create_timeout:g} s") from None
        finally:
            if self._owned[create_id] is None:  # It failed, so whatever it made is a stray from now on.
                del self._owned[create_id]

    def _event_fields(self, sandbox: Sandbox, spec: SandboxSpec) -> dict[str, Any]:
        """All that it takes to price a sandbox and to place its failures, as a resumed run may have other settings."""
        settings = self.settings
        fields = {
            "backend": self.backend.name,
            "image": spec.image,
            "cpus": spec.cpus or settings.cpus,
            "memory": spec.memory or settings.memory,
            "usd_per_hour": usd_per_hour(settings, spec),
            "price_given": settings.usd_per_hour is not None,
            "outlives_worker_by": settings.lease if self.backend.outlives_worker else 0,
        }
        host = self.backend.host_of(sandbox.id)
        if host:
            fields["host"] = host
        return fields

    async def _keep_then_destroy(self, lease: Lease, released: asyncio.Event, image_hold: AsyncExitStack) -> None:
        """Renews the sandbox until its holder releases it, or until it reaches its lifetime."""
        renewing = asyncio.create_task(self._keep_renewed(lease))
        listening = asyncio.create_task(_notice_closing(lease))
        try:
            await asyncio.wait_for(released.wait(), self._lifetime)
        except TimeoutError:
            lease.usage.expired = True
        finally:
            renewing.cancel()
            listening.cancel()
        if lease.usage.expired:
            self.emit("lifetime_reached", sandbox_id=lease.sandbox.id)
        try:
            await self._destroy(lease)
        finally:
            del self._owned[lease.create_id]
            self._gate.destroyed()
            await image_hold.aclose()

    async def _keep_renewed(self, lease: Lease) -> None:
        """Renewing at a quarter of the lease, and retrying often, leaves room for an outage of two thirds of it."""
        sandbox = lease.sandbox
        lease_seconds = self.settings.lease
        failing = False
        while True:
            pause = lease_seconds / 40 if failing else lease_seconds / 4
            await asyncio.sleep(pause * random.uniform(0.8, 1))
            try:
                async with asyncio.timeout(max(lease_seconds / 30, 2)):
                    await sandbox.renew()
                failing = False
            except (EpisodeError, OSError) as error:
                if not failing:
                    self.emit("renew_failed", sandbox_id=sandbox.id, error=_describe(error))
                if isinstance(error, SandboxGoneError):
                    _note_gone(lease)
                # Quick retries are no use to a sandbox that is lost.
                failing = not isinstance(error, SandboxLostError)

    async def _destroy(self, lease: Lease) -> None:
        """A failure is reported and not raised, since the episode's reward stands."""
        sandbox = lease.sandbox
        for attempt in range(_DESTROY_ATTEMPTS):
            back_off = _FIRST_BACK_OFF * 2**attempt if attempt else 0
            await asyncio.sleep(random.uniform(0.5, 1) * back_off)
            try:
                async with asyncio.timeout(_DESTROY_TIMEOUT):
                    await sandbox.destroy()
            except Exception as error:
                why = _describe(error)
            else:
                self.emit("sandbox_destroyed", sandbox_id=sandbox.id, **lease.usage.summary())
                return
        self.emit("sandbox_destroy_failed", sandbox_id=sandbox.id, error=why, **lease.usage.summary())

    async def _keep_destroying_strays(self) -> None:
        while True:
            await asyncio.sleep(max(self.settings.lease / 15, 1) * random.uniform(0.8, 1))
            with suppress(EpisodeError, OSError):
                async with asyncio.timeout(self.settings.lease):
                    swept = await destroy_all(self.backend, await self._find_strays(), Swept())
                    if swept.destroyed:
                        self.emit("sandboxes_swept", sandbox_ids=swept.destroyed, why="stray")

    async def _find_strays(self) -> list[str]:
        """Sandboxes with our tags and no holder: a create's duplicates, late arrivals, and failed destroys."""
        # The list takes time, and may still show a sandbox whose holder has destroyed it meanwhile.
        owned_before = dict(self._owned)
        found = await self.backend.find(self._tags)
        owned = owned_before | self._owned
        strays = []
        for sandbox_id, tags in found.items():
            create_id = tags.get("create", "")
            is_owned = create_id in owned and owned[create_id] in (sandbox_id, None)
            if not is_owned:
                strays.append(sandbox_id)
        return strays

    async def sweep(self, tags: Tags, why: str) -> None:
        """Destroys every sandbox with these tags. Raises `RunError` or `BadInputError` if they cannot be listed."""
        swept = await sweep(self.backend, tags)
        if swept.destroyed:
            self.emit("sandboxes_swept", sandbox_ids=swept.destroyed, why=why)
        for sandbox_id, error in swept.failed.items():
            self.emit("sandbox_destroy_failed", sandbox_id=sandbox_id, error=error)

    async def close(self) -> bool:
        """For after the last episode. False if the service could not be asked for what is left."""
        spares = [spare.task for spare in self._spares]
        for task in spares:
            task.cancel()
        await asyncio.gather(*spares, return_exceptions=True)
        if self._keepers:
            await asyncio.wait(self._keepers, timeout=_DESTROY_WAIT)
        try:
            if self._stray_search:
                self._stray_search.cancel()
                await self.sweep(self._tags, "exit")
        except (RunError, BadInputError) as error:
            self.emit("sweep_failed", error=str(error))
            return False
        finally:
            await self.images.close()
            await self.backend.close()
        return True


async def _notice_closing(lease: Lease) -> None:
    await wait_closed(lease.sandbox)
    lease.usage.seen_alive()  # Until this very moment.
    # Its own limit may have ended it, which is no death, and which the holder's next call is to report.
    with suppress(EpisodeError, OSError):
        try:
            await lease.sandbox.probe()
        except SandboxGoneError:
            _note_gone(lease)


def _note_gone(lease: Lease) -> None:
    """The end of a lifetime is left for the holder's next call, which tells it from a death."""
    lease.usage.seen_gone()
    if not lease.usage.is_old:
        lease.gone.set()


def _now() -> float:
    return asyncio.get_running_loop().time()


def _describe(error: Exception) -> str:
    return redact(str(error) or type(error).__name__)


def _spec_for(task: Task) -> SandboxSpec:
    return SandboxSpec(
        cpus=task.cpus,
        memory=task.memory,
        offline=task.offline,
        disk=task.disk,
        user=task.user,
        grader_user=task.grader_user,
        needs_image_user=task.needs_image_user,
        folders=task.folders,
    )
