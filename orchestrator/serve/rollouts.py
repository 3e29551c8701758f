"""The rollouts that have not ended: each runs on the rollout core, and leaves only once its result is on the disk."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from sandloop.actors.errors import DiskError
from sandloop.actors.records import Episode
from sandloop.actors.redaction import redact
from sandloop.orchestrator.cluster.environment_pool import Pools
from sandloop.orchestrator.cluster.image_fetcher import ImageFetcher
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Group, Order
from sandloop.orchestrator.serve.archive import Archive
from sandloop.orchestrator.serve.clients import Client
from sandloop.orchestrator.serve.database import Accepted, Database
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.results import encoded
from sandloop.orchestrator.serve.tasks import RequestedTask
from sandloop.orchestrator.store.episode_files import Fate, StoredEpisode, storable
from sandloop.orchestrator.store.journal import Journal
from sandloop.orchestrator.wire import Code, Rollout, Status

log = logging.getLogger("sandloop")

_RETRY_A_WRITE_AFTER = 2.0
_RETRY_AFTER_A_STOP = 5


@dataclass(eq=False)
class OpenRollout:
    """A rollout from its acceptance until its result is stored. `Rollouts` owns it."""

    accepted: Accepted
    order: Order
    client: Client
    requested: RequestedTask
    kept: dict[str, Episode] = field(default_factory=dict)
    """Its episodes that ended soundly, in this attempt or an earlier one."""
    is_on_the_core: bool = False
    is_ending: bool = False
    cancelled_because: str = ""
    waiters: set[asyncio.Event] = field(default_factory=set)


class Rollouts:
    """Runs the open rollouts, and stores each one's result exactly once."""

    def __init__(self, core: RolloutCore, pools: Pools, database: Database, archive: Archive, journal: Journal) -> None:
        self._core = core
        self._pools = pools
        self._database = database
        self._archive = archive
        self._journal = journal
        self._open: dict[tuple[str, str], OpenRollout] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self.is_draining = False
        self.mean_seconds = 0.0
        """Of the latest episodes."""

    def __iter__(self) -> Iterator[OpenRollout]:
        return iter(list(self._open.values()))

    def find(self, owner: str, rollout_id: str) -> OpenRollout | None:
        return self._open.get((owner, rollout_id))

    def of(self, client: Client) -> list[OpenRollout]:
        return [rollout for rollout in self if rollout.client is client]

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise RefusedError(Code.UNAVAILABLE, "The service is stopping.", _RETRY_AFTER_A_STOP)

    def add(self, rollout: OpenRollout, why_not: str = "") -> None:
        """With `why_not` it is cancelled at once. The caller has counted its episodes as its client's."""
        self._open[rollout.accepted.owner, rollout.accepted.id] = rollout
        if why_not:
            self.cancel(rollout, why_not)
        self.start(rollout)

    def start(self, rollout: OpenRollout) -> None:
        """Unless it has started, or must wait for its client or for the service's next start."""
        client = rollout.client
        if rollout.is_on_the_core or rollout.is_ending or self.is_draining or not client.is_registered:
            return
        why_not = client.why_not_at(rollout.order.temperature)
        if client.model != rollout.accepted.model:
            why_not = "Its client has registered another model."
        elif client.version < rollout.accepted.version:
            why_not = "Its client has gone back to older weights."
        if why_not:
            self.cancel(rollout, why_not)
            return
        server = client.server.for_workers if client.server else None
        rollout.order = replace(rollout.order, version=client.version, client=client.label, server=server)
        rollout.is_on_the_core = True
        self._core.start(rollout.order, partial(self._receive, rollout), rollout.kept)

    def cancel(self, rollout: OpenRollout, why: str) -> None:
        if rollout.is_ending or rollout.cancelled_because:
            return
        rollout.cancelled_because = why
        if rollout.is_on_the_core:
            self._core.cancel([rollout.order])
            return
        order = rollout.order
        episodes = tuple(rollout.kept.get(one) or order.cancelled_episode(one) for one in order.episode_ids)
        self._end(rollout, FinishedGroup(order, episodes))

    def state_of(self, rollout: OpenRollout) -> Rollout:
        is_running = rollout.is_ending or (rollout.is_on_the_core and self._has_begun(rollout))
        status = Status.RUNNING if is_running else Status.QUEUED
        detail = ""
        if status is Status.QUEUED and self.is_draining:
            detail = "The service is stopping. This goes on when it starts again."
        elif status is Status.QUEUED and not rollout.client.is_registered:
            detail = f"The service has started again. This goes on after PUT /v1/clients/{rollout.client.name}."
        elif status is Status.QUEUED and self._images_of(rollout).is_fetching(rollout.order.task):
            detail = "It waits for its image."
        return Rollout(id=rollout.accepted.id, task_id=storable(rollout.order.task.id), status=status, detail=detail)

    def _has_begun(self, rollout: OpenRollout) -> bool:
        return bool(rollout.kept) or self._core.is_in_a_slot(rollout.order)

    def _images_of(self, rollout: OpenRollout) -> ImageFetcher:
        return self._pools.by_environment[rollout.order.task.environment].images

    async def wait_for_any(self, rollouts: Sequence[OpenRollout], seconds: float) -> None:
        """Until one of them has its result, the time is up, or the service is about to close."""
        ended = asyncio.Event()
        for rollout in rollouts:
            rollout.waiters.add(ended)
        timer = asyncio.get_running_loop().call_later(seconds, ended.set)
        try:
            await ended.wait()
        finally:
            timer.cancel()
            for rollout in rollouts:
                rollout.waiters.discard(ended)

    def _receive(self, rollout: OpenRollout, group: FinishedGroup) -> None:
        rollout.is_on_the_core = False
        if rollout.cancelled_because:
            self._images_of(rollout).abandon(rollout.order.task)
        is_stopping = self.is_draining or self._pools.failure
        # What stops the service may be what ended an episode, so the next start gives it another try.
        if is_stopping and len(rollout.kept) < rollout.order.samples and not rollout.cancelled_because:
            return
        self._end(rollout, group)

    def _end(self, rollout: OpenRollout, group: FinishedGroup) -> None:
        rollout.is_ending = True
        ending = asyncio.create_task(self._store(rollout, group), name=f"ending {group.order.group_id}")
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)

    async def _store(self, rollout: OpenRollout, group: FinishedGroup) -> None:
        status = Status.FAILED if group.error else Status.COMPLETED
        detail = redact(str(group.error or ""))
        if rollout.cancelled_because:
            status = Status.CANCELLED
            detail = rollout.cancelled_because
        result = self.state_of(rollout).model_copy(update={"status": status, "detail": storable(detail)})
        episodes = _with_advantages(group, status)
        try:
            data = await asyncio.to_thread(encoded, result, episodes)
        except Exception as error:  # A user's rollout can put anything in an episode. No client must wait for ever.
            log.exception("The episodes of rollout %s cannot be written as JSON.", result.id)
            detail = storable(f"Its episodes cannot be written as JSON: {error}")
            result = result.model_copy(update={"status": Status.FAILED, "detail": detail})
            data = encoded(result, [])
        await self._write(rollout.order.number, data)
        del self._open[rollout.accepted.owner, rollout.accepted.id]
        for waiter in rollout.waiters:
            waiter.set()
        self._record(rollout, result, episodes)

    async def _write(self, number: int, result: bytes) -> None:
        while True:
            try:
                return await self._database.end(number, result)
            except DiskError as error:
                self._journal.emit("warning", message=f"{error} Results wait until they can be stored.")
                await asyncio.sleep(_RETRY_A_WRITE_AFTER)

    def _record(self, rollout: OpenRollout, result: Rollout, episodes: Sequence[StoredEpisode]) -> None:
        client = rollout.client
        client.count(-rollout.order.samples, -rollout.requested.brought_size)
        client.statuses[result.status] += 1
        for stored in episodes:
            client.outcomes[stored.episode.outcome] += 1
            client.sampled_tokens += stored.episode.sampled_tokens
            if not stored.episode.excluded:
                self.mean_seconds += (stored.episode.seconds - self.mean_seconds) / 16
        self._core.settle([stored.episode for stored in episodes])
        self._journal.emit(
            "rollout_ended",
            group_id=rollout.order.group_id,
            rollout_id=result.id,
            client=client.label,
            status=result.status,
            detail=result.detail,
            seconds=round(time.time() - rollout.accepted.time, 3),
        )
        self._archive.add(rollout.order.number, episodes)

    def begin_draining(self) -> None:
        """Only the rollouts that have begun go on. The others stay as they are, for the next start."""
        self.is_draining = True
        waiting = [one for one in self if one.is_on_the_core and not self._has_begun(one)]
        self._core.cancel([rollout.order for rollout in waiting])

    @property
    def running(self) -> int:
        return sum(rollout.is_on_the_core for rollout in self._open.values())

    async def close(self, patience: float) -> None:
        """Comes after the core has closed. A result that is not stored in time is sampled again at the next start."""
        if self._endings:
            await asyncio.wait(self._endings, timeout=patience)
        for ending in self._endings:
            ending.cancel()
        for rollout in self:
            for waiter in rollout.waiters:
                waiter.set()


def _with_advantages(group: FinishedGroup, status: Status) -> list[StoredEpisode]:
    """A cancelled group has none: only its shorter episodes have ended, so they are no fair baseline."""
    if status is not Status.COMPLETED:
        return [StoredEpisode(episode, Fate.SERVED) for episode in group.episodes]
    shown = Group.of(group)
    columns = zip(shown.episodes, shown.advantages, shown.turn_advantages, strict=True)
    return [StoredEpisode(episode, Fate.SERVED, advantage, by_turn) for episode, advantage, by_turn in columns]
