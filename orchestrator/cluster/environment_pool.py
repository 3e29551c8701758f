"""`EnvironmentPool`: slots on env workers, and the episodes that run in them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.errors import EpisodeError
from sandloop.actors.records import Assignment, ClientServer, Episode, Event, Need, Task
from sandloop.actors.remote import Remote, share
from sandloop.actors.worker.env_worker import EnvWorker
from sandloop.orchestrator.cluster.culprits import Culprits
from sandloop.orchestrator.cluster.engine_group import EngineGroup
from sandloop.orchestrator.cluster.episode_logs import EpisodeLogs, LogCopy, OnDisk, on_a_thread
from sandloop.orchestrator.cluster.image_fetcher import ImageFetcher
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.cluster.slots import Slots
from sandloop.orchestrator.cluster.stragglers import Stragglers
from sandloop.orchestrator.cluster.worker_group import WorkerGroup
from sandloop.orchestrator.config.sections import PoolSettings


class EnvironmentPool:
    """Runs one environment's episodes on its workers, `pool.size` at a time."""

    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        spawn: Callable[[dict[str, str]], Remote[EnvWorker]],
        tags: dict[str, str],
        engines: EngineGroup,
        record: Callable[[Sequence[Event]], None],
    ) -> None:
        """`spawn` starts a worker that puts the given tags on its sandboxes. `record` gets the workers' events."""
        self.name = name
        self._settings = settings
        self.slots = Slots(settings.size)
        self._balance = engines.traffic.balance
        self._abort = Abort()
        self._culprits = Culprits(settings.retries, record)
        self.stragglers = Stragglers(settings.hang_after)
        self._workers = WorkerGroup(name, settings, spawn, tags, engines, record, self.stragglers, self._abort)
        self.images = ImageFetcher(self._workers.live_actors)

    @property
    def actors(self) -> list[Remote[EnvWorker]]:
        return self._workers.actors

    async def start(self, vocabulary: Vocabulary) -> set[tuple[str, frozenset[Need]]]:
        """Returns the backends that the workers found, with what each provides."""
        return await self._workers.start(vocabulary)

    async def run(
        self, task: Task, assignment: Assignment, task_ref: Any = None, log: LogCopy | None = None
    ) -> Episode:
        """Waits for the task's images, then for a slot, and runs the episode.

        `task_ref`, from `Pools.share`, is sent in place of the task. The episode goes on from `log`, and adds to it.
        """
        async with self._abort.guard():
            asked = time.monotonic()
            try:
                await self.images.fetch(task)
            except EpisodeError as error:
                return Episode.without_turns(task, assignment, error.outcome, str(error))
            assignment = replace(assignment, waited_for_image=time.monotonic() - asked)
            log = log or LogCopy()
            running = self._run_in_a_slot(task, assignment, task_ref, log)
            return await self.stragglers.run(task, assignment, log, running)

    async def _run_in_a_slot(self, task: Task, assignment: Assignment, task_ref: Any, log: LogCopy) -> Episode:
        """If its worker is lost, the episode goes on from its log on another."""
        async with self.slots.held(assignment.client) as waited:
            self.stragglers.note_start(assignment.episode_id)
            with self._on_an_engine(assignment) as engine:
                assignment = replace(assignment, engine=engine, waited_for_slot=waited)
                among_others = partial(self._workers.run_among_others, task_ref or task, assignment, log)
                alone = partial(self._workers.run_apart, task_ref or task, assignment, log)
                return await self._culprits.run(task, assignment, among_others, alone)

    def _on_an_engine(self, assignment: Assignment) -> AbstractContextManager[int]:
        if assignment.server:
            return nullcontext(0)
        name = assignment.episode_id
        coming = max(min(len(self.stragglers.running), self.slots.size) - self.slots.in_use, 0)
        return self._balance.place(name, assignment.group_id, coming, partial(self._note_pause, name))

    def _note_pause(self, episode_id: str, seconds: float) -> None:
        """A pause is our doing, so it counts towards no deadline."""
        self.stragglers.note_pause(episode_id, seconds)
        self._workers.note_pause(episode_id, seconds)

    async def collect_logs(self) -> None:
        await self._workers.collect_logs()

    async def tell_weights(self, client: str, server: ClientServer) -> None:
        await self._workers.tell_weights(client, server)

    @property
    def failure(self) -> Exception | None:
        return self._abort.reason

    async def sweep(self, tags: Mapping[str, str], why: str) -> None:
        await self._workers.sweep(tags, why)

    def stats(self) -> dict[str, float]:
        """The last three count from the start of the run."""
        slots = self.slots
        return {
            "size": self._settings.size,
            "in_use": slots.in_use,
            "waiting": slots.waiting,
            "in_use_peak": slots.peak,
            "acquires": slots.acquires,
            "acquire_wait_s_mean": slots.seconds_waited / max(slots.acquires, 1),
        }

    def describe(self) -> str:
        reports = self._workers.reports
        creating = sum(report.creating for report in reports)
        sampling = sum(report.generating for report in reports)
        for_images = ""
        if self.images.waiting:
            making = sorted(label for report in reports for label in report.making_images)
            for_images = f", {self.images.waiting} waiting for images (under way: {', '.join(making[:4]) or 'none'})"
        return (
            f"{self.slots.in_use} of {self._settings.size} slots in use ({sampling} sampling, {creating} creating), "
            f"{self.slots.waiting} waiting{for_images}"
        )

    async def close(self) -> bool:
        """Returns whether it is certain that no sandbox is left."""
        await self.images.close()
        return await self._workers.close()


class Pools:
    """A run's pools, by `Task.environment`. `abort` ends the episodes of all of them, and so every sandbox."""

    def __init__(
        self, by_environment: Mapping[str, EnvironmentPool], abort: Abort, on_disk: OnDisk = on_a_thread
    ) -> None:
        self.by_environment = by_environment
        self._abort = abort
        self.logs = EpisodeLogs(self._collect_logs, on_disk)

    async def _collect_logs(self) -> None:
        await asyncio.gather(*(pool.collect_logs() for pool in self))

    def __iter__(self) -> Iterator[EnvironmentPool]:
        return iter(self.by_environment.values())

    def share(self, task: Task) -> Any:
        """Puts it in Ray's object store, from where it reaches each node once, however many episodes it has."""
        return share(task)

    async def run(self, task: Task, assignment: Assignment, task_ref: Any = None) -> Episode:
        log = self.logs.open(assignment.episode_id)
        async with self._abort.guard():
            episode = await self.by_environment[task.environment].run(task, assignment, task_ref, log)
        self.logs.forget([assignment.episode_id])
        return episode

    async def tell_weights(self, client: str, server: ClientServer) -> None:
        """From then on, the tokens of that client's running episodes carry the server's version."""
        await asyncio.gather(*(pool.tell_weights(client, server) for pool in self))

    def slots_held_by(self, client: str) -> int:
        return sum(pool.slots.held_by(client) for pool in self)

    @property
    def failure(self) -> Exception | None:
        """Why no more episodes can run, if that is so."""
        return self._abort.reason or next((pool.failure for pool in self if pool.failure), None)

    def prefetch(self, upcoming: Sequence[Task]) -> None:
        """Starts on the images of the tasks that come next."""
        for environment, pool in self.by_environment.items():
            pool.images.prefetch(task for task in upcoming if task.environment == environment)

    def describe(self) -> str:
        pools = self.by_environment.items()
        return "; ".join(f"{name}: {pool.describe()}" if name else pool.describe() for name, pool in pools)
