"""Gets a task's images onto every node of a pool, before its episodes ask for a slot.

So a build holds no place in the pool, and does not count towards `env.episode_timeout`. Training prepares images one
batch ahead. A node that fails to get an image, or lags by ten minutes, holds up only its own episodes.
"""

import asyncio
import contextlib
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from sandloop.actors.errors import (
    ActorLostError,
    BadInputError,
    CreateFailedError,
    EpisodeError,
    HostDiskFullError,
    RunError,
)
from sandloop.actors.images.peers import Peer
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.images.wanted import Wanted, images_of
from sandloop.actors.records import Task
from sandloop.actors.remote import Remote, share
from sandloop.actors.worker.env_worker import EnvWorker

Worker = Remote[EnvWorker]
_ATTEMPTS = 3
# The fetch, a push, its build, and the pull of that build's base.
_ROUNDS_TO_CANCEL = 4
_WAIT_FOR_OTHER_NODES = 600.0


class ImageFetcher:
    """Has each image made on one node, from which the others get it. An `EnvironmentPool` owns it."""

    def __init__(self, live_workers: Callable[[], Awaitable[list[Worker]]]) -> None:
        self._live_workers = live_workers
        self._fetching = SingleFlight[None]()
        self._hosts: dict[str, str] = {}
        self._ahead: dict[str, asyncio.Task[None]] = {}
        self._cancelling: asyncio.Task[None] | None = None
        self._rounds_to_cancel = 0
        self.waiting = 0
        """How many episodes wait for an image."""

    async def fetch(self, task: Task) -> None:
        """Raises the `EpisodeError` with which the task's episodes must end."""
        if not images_of(task):
            return
        self.waiting += 1
        try:
            await self._fetching.run(task.id, lambda: self._fetch(task))
        finally:
            self.waiting -= 1

    def is_fetching(self, task: Task) -> bool:
        return task.id in self._fetching

    def abandon(self, task: Task) -> None:
        """For a service's cancelled rollout. Images that no episode waits for then make room for other clients'."""
        if self.is_fetching(task):
            self._rounds_to_cancel = _ROUNDS_TO_CANCEL
            if not self._cancelling or self._cancelling.done():
                self._cancelling = asyncio.create_task(self._cancel_unwanted())

    async def _cancel_unwanted(self) -> None:
        """In rounds, since each level has no waiter only some time after the one above it was cancelled."""
        while self._rounds_to_cancel:
            self._rounds_to_cancel -= 1
            await asyncio.sleep(1)
            self._fetching.cancel_unwanted()
            calls = [worker.call(EnvWorker.cancel_unwanted_images) for worker in await self._live_workers()]
            await asyncio.gather(*calls, return_exceptions=True)

    def prefetch(self, upcoming: Iterable[Task]) -> None:
        """Starts on the tasks that will be drawn next. It may be told of the same ones any number of times."""
        ahead = {}
        for task in upcoming:
            if images_of(task):
                ahead[task.id] = self._ahead.get(task.id) or asyncio.create_task(self._fetch_ahead(task))
        self._ahead = ahead

    async def _fetch_ahead(self, task: Task) -> None:
        # The task's episodes will meet the same error, and report it.
        with contextlib.suppress(EpisodeError, BadInputError, RunError, OSError):
            await self._fetching.run(task.id, lambda: self._fetch(task))

    async def _fetch(self, task: Task) -> None:
        for wanted in images_of(task):
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    await self._fetch_everywhere(wanted)
                    break
                except ActorLostError as error:
                    if not attempts_left:
                        raise CreateFailedError(f"workers died while they fetched its image: {error}") from None
                    await asyncio.sleep(1)  # Until the pool has noticed too.

    async def _fetch_everywhere(self, wanted: Wanted) -> None:
        identity = await asyncio.to_thread(wanted.identity)
        nodes = await self._a_worker_on_each_node()
        # Tasks with the same image choose the same node, and different images spread over the nodes.
        first = zlib.crc32(identity.encode()) % len(nodes)
        waiting = deque(nodes[first:] + nodes[:first])
        shared = share(wanted)
        peer = await self._make_on_one(waiting, shared)
        # A node that cannot get the image costs only its own episodes, which try again when they start there.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_OTHER_NODES):
                await asyncio.gather(*(self._try_on(worker, shared, peer) for worker in waiting))

    async def _make_on_one(self, nodes: deque[Worker], wanted: Any) -> Peer | None:
        """Takes each node that it tries out of `nodes`."""
        attempts_left = min(len(nodes), _ATTEMPTS)
        while True:
            maker = nodes.popleft()
            attempts_left -= 1
            try:
                built = await maker.call(EnvWorker.fetch_image, wanted, None)
            except (CreateFailedError, HostDiskFullError):
                if not attempts_left:
                    raise
            else:
                return Peer(built, maker.bound(EnvWorker.read_layer)) if built else None

    async def _try_on(self, worker: Worker, wanted: Any, peer: Peer | None) -> None:
        with contextlib.suppress(EpisodeError):
            await worker.call(EnvWorker.fetch_image, wanted, peer)

    async def _a_worker_on_each_node(self) -> list[Worker]:
        by_host: dict[str, Worker] = {}
        for worker in await self._live_workers():
            if worker.name not in self._hosts:
                self._hosts[worker.name], _ = await worker.ping()
            by_host.setdefault(self._hosts[worker.name], worker)
        return [by_host[host] for host in sorted(by_host)]

    async def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        if self._cancelling:
            self._cancelling.cancel()
        await self._fetching.close()
