"""`ImageStore`: from a name, a tar or a build context to an image, by digest.

A failed step, a build that passes its time limit and a name that the registry lacks are the task's fault. A registry
that cannot be reached, a builder that fails and a full disk are not, and the task is drawn again. Tasks share a build
if their contexts and substitutes are identical, and share layers if their Dockerfiles start alike.
"""

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from sandloop.actors.errors import BadInputError, CreateFailedError, EpisodeError, HostDiskFullError, TaskBrokenError
from sandloop.actors.images.buildah import Buildah, working_buildah
from sandloop.actors.images.building import Builder
from sandloop.actors.images.cache import Cache, Entry
from sandloop.actors.images.eviction import Evictor
from sandloop.actors.images.failures import forget_failure, last_failure, record_failure
from sandloop.actors.images.layouts import entry_in, layout_of, layout_to_fill
from sandloop.actors.images.local import LocalImage
from sandloop.actors.images.locks import node_lock
from sandloop.actors.images.names import canonical
from sandloop.actors.images.peers import Peer, copy_from
from sandloop.actors.images.registries import Remote
from sandloop.actors.images.root_tar import import_tar, tar_hash
from sandloop.actors.images.settings import ImageSettings
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.images.sources import Source, context_hash, hash_of, substituted
from sandloop.actors.records import Build, Emit

_BUILD_TIMEOUT = 3600.0
# A step may have failed for want of a server that has since come back.
_FAILURE_STANDS = 60.0


class ImageStore:
    """Makes each image once, however many episodes and processes ask. Whoever makes one closes it.

    An image that cannot be had raises `TaskBrokenError` if that is the task's fault, and otherwise `CreateFailedError`
    or `HostDiskFullError`. `BadInputError` is for a program or a tar that this machine lacks.
    """

    def __init__(self, settings: ImageSettings, emit: Emit, mirror: str | None = None) -> None:
        """`mirror` is `sandbox.image_prefix`."""
        self.settings = settings
        self.cache = Cache(settings.cache_dir)
        self._emit = emit
        self._mirror = mirror
        self._evictor = Evictor(self.cache, settings.disk)
        self.under_way: dict[str, float] = {}
        """When the work on each image began, by its label."""
        self._opened = time.time()
        self._making = SingleFlight[Entry]()
        self._publishing = SingleFlight[str]()
        self._published: dict[str, str] = {}
        # The lock files limit the node. These keep this process's requests in the order in which they came.
        self._turns = {kind: asyncio.Semaphore(settings.parallel) for kind in ("build", "pull", "push")}
        self._buildah: Buildah | None = None
        self._finding_buildah = asyncio.Lock()

    def source_of(self, name: str) -> str | Path:
        return substituted(name, self.settings.substitute)

    async def key_of(self, source: Source) -> str:
        if isinstance(source, str):
            return hash_of(canonical(source))
        with _as_infrastructure():
            if isinstance(source, Path):
                return await asyncio.to_thread(tar_hash, self.cache, source)
            return await asyncio.to_thread(lambda: hash_of([context_hash(source), self._substitutions_hash()]))

    def _substitutions_hash(self) -> str:
        """A tar counts by its contents."""
        table = {}
        for pattern, replacement in self.settings.substitute.items():
            table[pattern] = tar_hash(self.cache, Path(replacement)) if replacement.startswith("/") else replacement
        return hash_of(table)

    @contextlib.asynccontextmanager
    async def holding(self, source: Source, label: str) -> AsyncIterator[LocalImage]:
        """The image in this machine's cache, which is not evicted within the block. `label` names it to users."""
        async with self._holding(source, await self.key_of(source), label) as entry:
            yield self.cache.local_image(entry)

    async def fetch(self, source: Source, label: str, peer: Peer | None = None) -> Entry:
        """Brings the image into this machine's cache. If it is missing, a `peer`'s copy spares a build."""
        async with self._holding(source, await self.key_of(source), label, peer) as entry:
            return entry

    @contextlib.asynccontextmanager
    async def _holding(self, source: Source, key: str, label: str, peer: Peer | None = None) -> AsyncIterator[Entry]:
        async with contextlib.AsyncExitStack() as held:
            with _as_infrastructure():
                await held.enter_async_context(node_lock(self.cache.in_use_lock(key), shared=True))
                entry = self.cache.entry(key)
                if not entry:
                    entry = await self._making.run(key, lambda: self._make(peer or source, key, label))
                os.utime(self.cache.entry_file(key))
            yield entry

    async def published(self, source: Path | Build, label: str) -> str:
        """The image's name in `images.registry`, by digest. It is built only if the registry lacks it."""
        key = await self.key_of(source)
        if key not in self._published:
            with _as_infrastructure():
                self._published[key] = await self._publishing.run(key, lambda: self._publish(source, key, label))
        return self._published[key]

    async def _publish(self, source: Path | Build, key: str, label: str) -> str:
        assert self.settings.registry is not None
        remote = Remote.of_build(self.settings.registry, key)
        name = await self._name_in_registry(remote)
        if name:
            return name
        async with self._holding(source, key, label) as entry, self._turn("push"), self.cache.work_folder() as work:
            await remote.push(layout_of(self.cache.local_image(entry), work / "pushed"), work)
        name = await self._name_in_registry(remote)
        if not name:
            raise CreateFailedError(f"images.registry took {remote.name}, but does not have it")
        self._emit("image_pushed", label=label, image=name)
        return name

    async def _name_in_registry(self, remote: Remote) -> str | None:
        async with self._turn("pull"), self.cache.work_folder() as work:
            return await remote.by_digest(work)

    @contextlib.asynccontextmanager
    async def _turn(self, kind: str) -> AsyncIterator[None]:
        places = [self.cache.lock(f"{kind}-{number}") for number in range(self.settings.parallel)]
        async with self._turns[kind], node_lock(*places):
            yield

    async def _make(self, source: Source | Peer, key: str, label: str) -> Entry:
        """It holds the image too, since all who asked for it may have been cancelled."""
        cache = self.cache
        async with node_lock(cache.in_use_lock(key), shared=True), node_lock(cache.lock(f"make-{key}")):
            entry = cache.entry(key)
            if entry:
                return entry
            failure = last_failure(cache, key)
            if failure and failure.time > max(self._opened, time.time() - _FAILURE_STANDS):
                raise TaskBrokenError(failure.why)
            try:
                entry = await self._make_anew(source, key, label)
            except (EpisodeError, BadInputError, OSError) as error:
                self._emit("image_failed", label=label, error=str(error))
                if isinstance(error, TaskBrokenError):
                    record_failure(cache, key, label, str(error))
                raise
            finally:
                self.under_way.pop(label, None)
            forget_failure(cache, key)
            await self._evictor.keep_under_limit()
            return entry

    async def _make_anew(self, source: Source | Peer, key: str, label: str) -> Entry:
        if isinstance(source, Peer):
            async with self._turn("pull"), self.cache.work_folder() as work:
                began = self._began("copy", label)
                return await self._add(await copy_from(source, self.cache, key, work), began)
        if isinstance(source, str):
            return await self._pull(Remote.named(source, self._mirror), key, label)
        if isinstance(source, Path):
            async with self._turn("pull"), self.cache.work_folder() as work:
                began = self._began("import", label)
                return await self._add(await asyncio.to_thread(import_tar, self.cache, source, key, work), began)
        if self.settings.registry:  # Another node may have built it.
            remote = Remote.of_build(self.settings.registry, key)
            if await self._name_in_registry(remote):
                return await self._pull(remote, key, label)
        return await self._build(source, key, label)

    async def _pull(self, remote: Remote, key: str, label: str) -> Entry:
        async with self._turn("pull"), self.cache.work_folder() as work:
            began = self._began("pull", label)
            layout = layout_to_fill(self.cache, work / "pulled")
            await remote.pull(layout, work)
            return await self._add(entry_in(layout, key, label), began)

    async def _build(self, build: Build, key: str, label: str) -> Entry:
        timeout = self.settings.build_timeout or build.timeout or _BUILD_TIMEOUT
        # Each table of substitutions has its own storage, in which a base's name has one meaning.
        storage = self.cache.builder / (await asyncio.to_thread(self._substitutions_hash))[:12]
        async with self._turn("build"), self._evictor.using_builder(), self.cache.work_folder() as work:
            builder = Builder(await self._working_buildah(work), self.cache, storage, work, self._holding_base)
            began = self._began("build", label)
            return await self._add(await builder.build(build, key, label, timeout), began)

    async def _working_buildah(self, work: Path) -> Buildah:
        async with self._finding_buildah:
            if self._buildah is None:
                self._buildah = await working_buildah(work, self.settings.host_network)
        return self._buildah

    @contextlib.asynccontextmanager
    async def _holding_base(self, name: str) -> AsyncIterator[Entry]:
        source = self.source_of(name)
        async with self._holding(source, await self.key_of(source), str(source)) as entry:
            yield entry

    def _began(self, how: str, label: str) -> float:
        self._emit("image_started", label=label, how=how)
        self.under_way[label] = time.monotonic()
        return self.under_way[label]

    async def _add(self, entry: Entry, began: float) -> Entry:
        async with node_lock(self.cache.entries_lock):
            if not self.cache.has_layers_of(entry):
                raise CreateFailedError(f"a layer of {entry.label} was evicted while it was made. Raise images.disk.")
            self.cache.add(entry)
        self._emit("image_ready", label=entry.label, digest=entry.digest, seconds=round(time.monotonic() - began, 3))
        return entry

    def cancel_unwanted(self) -> None:
        """Ends the builds and pulls that nobody waits for."""
        self._publishing.cancel_unwanted()
        self._making.cancel_unwanted()

    async def close(self) -> None:
        """Ends the builds and pulls that are under way. The next one goes on from the steps that they finished."""
        await self._publishing.close()
        await self._making.close()


@contextlib.contextmanager
def _as_infrastructure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = HostDiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else CreateFailedError
        raise kind(f"images.cache_dir: {error}") from None
