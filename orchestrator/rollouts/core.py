"""The one rollout core: it turns an order for a group into episodes with advantages."""

import asyncio
import hashlib
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sandloop.actors.errors import RunError
from sandloop.actors.records import Assignment, Blame, Episode, Outcome, Task
from sandloop.orchestrator.algorithms.advantages import Algorithm
from sandloop.orchestrator.cluster.environment_pool import Pools
from sandloop.orchestrator.cluster.episode_logs import EpisodeLogs
from sandloop.orchestrator.cluster.stragglers import Stragglers
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order
from sandloop.orchestrator.rollouts.starvation import StarvationDetector, settling_time
from sandloop.orchestrator.store.journal import Journal


@dataclass(frozen=True, slots=True)
class _RunningGroup:
    task: asyncio.Task[None]
    cancelled: asyncio.Event


@dataclass(frozen=True, slots=True)
class _Ended:
    episode: Episode
    time: float


class RolloutCore:
    """Runs groups in the background, for training, evaluation and `RolloutService` alike.

    Each group that starts comes back exactly once, and each of its episodes is in the journal exactly once.
    """

    def __init__(self, pools: Pools, algorithm: Algorithm, journal: Journal, seed: int) -> None:
        self._pools = pools
        self._algorithm = algorithm
        self._journal = journal
        self._seed = seed
        self._starvation: defaultdict[tuple[str, str], StarvationDetector] = defaultdict(StarvationDetector)
        """By environment and client. One client's timeouts must not excuse, or exclude, another's episodes."""
        self._running: dict[str, _RunningGroup] = {}
        self._closed = False

    @property
    def logs(self) -> EpisodeLogs:
        return self._pools.logs

    def start(
        self, order: Order, receive: Callable[[FinishedGroup], None], kept: dict[str, Episode] | None = None
    ) -> None:
        """`receive` is called with the group when it has ended, in whichever way.

        A caller that can go on with the group in a later attempt gives `kept`. The episodes in it are not run again,
        and each that ends soundly is added. That caller calls `settle` itself, once the group will not go on.
        """
        self._refuse_if_closed()
        cancelled = asyncio.Event()
        task = asyncio.create_task(self._run_group(order, cancelled, receive, kept), name=f"group {order.group_id}")
        self._running[order.group_id] = _RunningGroup(task, cancelled)

    @property
    def stragglers(self) -> dict[str, Stragglers]:
        """By `Task.environment`."""
        return {name: pool.stragglers for name, pool in self._pools.by_environment.items()}

    def is_in_a_slot(self, order: Order) -> bool:
        """Whether any of its episodes is."""
        running = self._pools.by_environment[order.task.environment].stragglers.running
        return any(one in running and running[one].began is not None for one in order.episode_ids)

    def settle(self, episodes: Sequence[Episode]) -> None:
        """These episodes are over for good."""
        self._journal.episodes_ended(episodes)
        self.logs.forget([episode.id for episode in episodes])

    def prefetch(self, upcoming: Sequence[Task]) -> None:
        """Starts on the images of tasks that will be ordered soon."""
        self._pools.prefetch(upcoming)

    def cancel(self, orders: Iterable[Order]) -> None:
        """Those that are still running come back at once, with their unfinished episodes as `cancelled`."""
        for order in orders:
            if order.group_id in self._running:
                self._running[order.group_id].cancelled.set()

    async def wait_for_cancelled(self) -> None:
        while tasks := [group.task for group in self._running.values() if group.cancelled.is_set()]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        """Comes before the pools close, which would take the ends of running episodes for a worker's death."""
        self._closed = True
        for group in self._running.values():
            group.cancelled.set()
        await self.wait_for_cancelled()

    async def stream(
        self, orders: Iterable[Order], at_once: int, kept_of: Callable[[Order], dict[str, Episode]] | None = None
    ) -> AsyncGenerator[FinishedGroup]:
        """The groups as they finish, and of several that wait to be taken, the oldest first.

        Up to `at_once` are running or waiting. Closing the stream cancels those. `kept_of` gives `start` its `kept`.
        """
        to_come = iter(orders)
        under_way: dict[int, Order] = {}
        finished: asyncio.PriorityQueue[tuple[int, FinishedGroup]] = asyncio.PriorityQueue()
        try:
            while True:
                for order in itertools.islice(to_come, at_once - len(under_way)):
                    kept = kept_of(order) if kept_of else None
                    self.start(order, lambda group: finished.put_nowait((group.order.number, group)), kept)
                    under_way[order.number] = order
                if not under_way:
                    return
                number, group = await finished.get()
                del under_way[number]
                self._refuse_if_closed()  # Closing may have cut this group short.
                if group.error:
                    raise group.error
                yield group
        finally:
            self.cancel(under_way.values())
            await self.wait_for_cancelled()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise RunError("The rollouts have been shut down.")

    async def _run_group(
        self,
        order: Order,
        cancelled: asyncio.Event,
        receive: Callable[[FinishedGroup], None],
        kept: dict[str, Episode] | None,
    ) -> None:
        reviewed = {} if kept is None else kept
        from_before = dict(reviewed)
        ended: dict[str, _Ended] = {}
        try:
            try:
                await self._run_until_cancelled(order, cancelled, ended, reviewed)
            finally:
                episodes = tuple(
                    from_before.get(one) or self._reviewed_or_cancelled(order, one, ended.get(one))
                    for one in self._ids_in(order, ended, reviewed)
                )
                if kept is None:
                    self.settle(episodes)
            group = FinishedGroup(order, episodes, (None,) * len(episodes))
            if order.needs_advantages:
                advantages = tuple(self._algorithm.advantages(episodes))
                group = FinishedGroup(order, episodes, advantages, self._algorithm.has_signal(episodes))
        except Exception as error:
            group = FinishedGroup(order, episodes, (None,) * len(episodes), error=error)
        finally:
            del self._running[order.group_id]
        receive(group)

    def _ids_in(self, order: Order, ended: dict[str, _Ended], kept: dict[str, Episode]) -> list[str]:
        """The rest of a group is no part of it until the pilot has let it start."""
        return order.episode_ids if self._goes_past_pilot(order, ended, kept) else order.first_ids

    def _goes_past_pilot(self, order: Order, ended: dict[str, _Ended], kept: dict[str, Episode]) -> bool:
        if not order.pilot or any(one in kept for one in order.episode_ids[order.pilot :]):
            return True
        if not all(one in kept or one in ended for one in order.first_ids):
            return False
        pilot = [kept[one] for one in order.first_ids if one in kept and not kept[one].excluded]
        # A pilot that lost an episode has not shown that the task teaches nothing.
        return len(pilot) < order.pilot or self._algorithm.has_signal(pilot)

    async def _run_until_cancelled(
        self, order: Order, cancelled: asyncio.Event, ended: dict[str, _Ended], kept: dict[str, Episode]
    ) -> None:
        assignments = [self._assignment(order, one) for one in order.episode_ids if one not in kept]
        running = asyncio.create_task(self._run_episodes(order, assignments, ended, kept))
        cancelling = asyncio.create_task(cancelled.wait())
        try:
            await asyncio.wait([running, cancelling], return_when=asyncio.FIRST_COMPLETED)
            if running.cancelled():
                raise RunError(f"An episode of group {order.group_id} was cancelled, and not by the run.")
            if running.done():
                running.result()
        finally:
            running.cancel()
            cancelling.cancel()

    def _assignment(self, order: Order, episode_id: str) -> Assignment:
        seed = int.from_bytes(hashlib.sha256(f"{self._seed}/{episode_id}".encode()).digest()[:4])
        return Assignment(
            episode_id,
            order.group_id,
            seed,
            order.temperature,
            order.version,
            client=order.client,
            server=order.server,
        )

    async def _run_episodes(
        self, order: Order, assignments: list[Assignment], ended: dict[str, _Ended], kept: dict[str, Episode]
    ) -> None:
        """Fills in `ended` and `kept` as it goes, so that a cancelled group has the episodes that it has finished."""
        task = order.task
        now = asyncio.get_running_loop().time

        async def run(assignment: Assignment, task_ref: Any) -> None:
            episode = await self._pools.run(task, assignment, task_ref)
            ended[episode.id] = _Ended(episode, now())
            self._starvation[task.environment, order.client].observe(episode, now())
            # An episode with a timeout is held back until a spike of timeouts, if it was part of one, can be seen.
            delay = settling_time(episode)
            if delay:
                await asyncio.sleep(delay)
            episode = self._reviewed_or_cancelled(order, episode.id, ended[episode.id])
            # What stops the run may be what ended this episode, so it gets another try.
            if episode.blame is not Blame.INFRA:
                kept[episode.id] = episode

        try:
            task_ref = self._pools.share(task)
        except OSError as error:  # Sharing a task reads its files.
            for assignment in assignments:
                broken = Episode.without_turns(task, assignment, Outcome.TASK_BROKEN, str(error))
                ended[broken.id] = _Ended(broken, now())
            return
        first_ids = set(order.first_ids)
        await asyncio.gather(*(run(one, task_ref) for one in assignments if one.episode_id in first_ids))
        if self._goes_past_pilot(order, ended, kept):
            await asyncio.gather(*(run(one, task_ref) for one in assignments if one.episode_id not in first_ids))

    def _reviewed_or_cancelled(self, order: Order, episode_id: str, ended: _Ended | None) -> Episode:
        """The review excludes an episode whose timeouts were the machines' fault."""
        if ended is None:
            return order.cancelled_episode(episode_id)
        return self._starvation[order.task.environment, order.client].review(ended.episode, ended.time)
