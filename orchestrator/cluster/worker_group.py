"""`WorkerGroup`: the env workers of one pool. It starts them, listens to them, and replaces one that is lost.

It holds one control exchange with each worker, twice a second. Events and the new parts of episodes' logs come up, so
a worker's death loses the replies of its last half second. The live engines and the run's rate of sandbox deaths go
down. A worker that dies or stays silent is killed and replaced, its sandboxes are swept by their tags, and its episodes
go on from their logs. `culprits.py` decides where they do so.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.errors import ActorLostError, BadInputError, RunError
from sandloop.actors.records import Assignment, ClientServer, Episode, Event, Need, Outcome, Task
from sandloop.actors.recovery.trial import INITIAL_DEATH_RATE
from sandloop.actors.remote import Remote
from sandloop.actors.worker.env_worker import Control, EnvWorker, LogSoFar, WorkerReport
from sandloop.orchestrator.cluster.culprits import APART, Loss, NotesFile
from sandloop.orchestrator.cluster.engine_group import EngineGroup
from sandloop.orchestrator.cluster.episode_logs import LogCopy
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.cluster.stragglers import Stragglers
from sandloop.orchestrator.config.sections import PoolSettings, pool_label

_EXCHANGE_EVERY = 0.5
_START_TIMEOUT = 600.0
_START_ATTEMPTS = 3
_CLOSE_TIMEOUT = 45.0
# A frozen worker must not hold up a checkpoint. Its episodes then lose the turns since its last report.
_COLLECT_TIMEOUT = 15.0
# Few enough that an outage shows at once, enough that a usual rate is known well.
_EPISODES_FOR_DEATH_RATE = 256


@dataclass(eq=False)
class _Worker:
    actor: Remote[EnvWorker]
    tags: dict[str, str]
    known_engines: set[int]
    episodes: int = 0
    pauses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Those of its episodes that it has yet to hear of."""
    notes: NotesFile | None = None
    loss: Loss | None = None
    report: WorkerReport = field(default_factory=lambda: WorkerReport([]))
    exchanging: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps its reports in order."""
    logs: WeakValueDictionary[int, LogCopy] = field(default_factory=WeakValueDictionary)
    """By ticket. A copy gets its parts for as long as anyone holds it, even after a cancellation."""

    def receive(self, report: WorkerReport) -> None:
        self.report = report
        for ticket, index, data in report.log_parts:
            copy = self.logs.get(ticket)
            if copy is not None:
                copy.put(index, data)


class _DeathRate:
    """How often a turn loses its sandbox, over the latest episodes."""

    def __init__(self) -> None:
        self._deaths: deque[bool] = deque(maxlen=_EPISODES_FOR_DEATH_RATE)
        self._turns: deque[int] = deque(maxlen=_EPISODES_FOR_DEATH_RATE)

    def observe(self, episode: Episode) -> None:
        # Only an episode's first death is surely chance, and not even that if the policy was convicted.
        self._deaths.append(episode.deaths > 0 and episode.outcome is not Outcome.KILLED_SANDBOX)
        self._turns.append(len(episode.turns) + 1)

    @property
    def value(self) -> float:
        """Until many turns have been seen, it leans on a cautious guess."""
        return (sum(self._deaths) + 1) / (sum(self._turns) + 1 / INITIAL_DEATH_RATE)


class WorkerGroup:
    """An `EnvironmentPool` owns it. It triggers `abort` if it cannot go on, as when no new worker starts."""

    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        spawn: Callable[[dict[str, str]], Remote[EnvWorker]],
        tags: dict[str, str],
        engines: EngineGroup,
        record: Callable[[Sequence[Event]], None],
        stragglers: Stragglers,
        abort: Abort,
    ) -> None:
        self._name = name
        self._settings = settings
        self._spawn = spawn
        self._tags = tags
        self._engines = engines
        self._record = record
        self._stragglers = stragglers
        self._abort = abort
        self._death_rate = _DeathRate()
        self._numbers = itertools.count()
        self._tickets = itertools.count()
        self._late_calls: set[asyncio.Task[None]] = set()
        self._live: list[_Worker] = []
        self._worker_of: dict[str, _Worker] = {}
        self._worker_added = asyncio.Condition()
        self._background: list[asyncio.Task[None]] = []
        self._has_lost_a_worker = False
        # Made now, so that they import their modules while the engines load the model.
        self._workers = [self._new_worker() for _ in range(settings.worker_count)]

    @property
    def actors(self) -> list[Remote[EnvWorker]]:
        return [worker.actor for worker in self._workers]

    @property
    def reports(self) -> list[WorkerReport]:
        """The latest of each live worker."""
        return [worker.report for worker in self._live]

    async def start(self, vocabulary: Vocabulary) -> set[tuple[str, frozenset[Need]]]:
        """Returns the backends that the workers found, with what each provides."""
        self._vocabulary = vocabulary
        backends = await asyncio.gather(*(self._start(worker) for worker in self._workers))
        self._live = list(self._workers)
        for place in range(len(self._workers)):
            self._background.append(asyncio.create_task(self._supervise(place), name=f"worker {place}"))
        return set(backends)

    async def _start(self, worker: _Worker) -> tuple[str, frozenset[Need]]:
        backend = await worker.actor.call(EnvWorker.start, self._vocabulary)
        path = await worker.actor.call(EnvWorker.notes_path)
        if path:
            worker.notes = NotesFile(await worker.actor.node(), path)
        return backend

    async def run_among_others(self, task: Task, assignment: Assignment, log: LogCopy) -> Episode | Loss:
        """Runs the episode once, on the least loaded worker."""
        worker = min(await self._shared_workers(), key=lambda worker: worker.episodes)
        return await self._run_on(worker, task, assignment, log)

    async def run_apart(self, task: Task, assignment: Assignment, log: LogCopy) -> Episode | Loss:
        """Runs the episode once, in a new worker that ends with it."""
        worker = self._new_worker({APART: "yes"})
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                await self._start(worker)
            self._live.append(worker)
        except (RunError, BadInputError, TimeoutError) as error:
            return Loss(str(error) or f"no worker started within {_START_TIMEOUT:g} s")
        finally:
            if worker not in self._live:
                worker.actor.kill()
        has_ended = asyncio.Event()
        self._background.append(asyncio.create_task(self._supervise_apart(worker, has_ended)))
        try:
            return await self._run_on(worker, task, assignment, log)
        finally:
            has_ended.set()

    async def _run_on(self, worker: _Worker, task: Task, assignment: Assignment, log: LogCopy) -> Episode | Loss:
        self._stragglers.note_progress(assignment.episode_id)
        worker.episodes += 1
        self._worker_of[assignment.episode_id] = worker
        so_far = LogSoFar(next(self._tickets), log.joined())
        worker.logs[so_far.ticket] = log
        try:
            episode = await worker.actor.call(EnvWorker.run_episode, task, assignment, so_far)
        except ActorLostError as error:
            self._lose(worker, str(error))
            return worker.loss or Loss(str(error))
        finally:
            worker.episodes -= 1
            self._worker_of.pop(assignment.episode_id, None)
        self._death_rate.observe(episode)
        return episode

    def note_pause(self, episode_id: str, seconds: float) -> None:
        if episode_id in self._worker_of:
            self._worker_of[episode_id].pauses[episode_id] += seconds

    async def _supervise_apart(self, worker: _Worker, has_ended: asyncio.Event) -> None:
        while worker in self._live and not has_ended.is_set():
            await self._exchange(worker)
            await asyncio.sleep(_EXCHANGE_EVERY)
        async with worker.exchanging:
            is_clean = worker in self._live and await self._close_worker(worker)
            if is_clean and worker in self._live:
                self._live.remove(worker)
                worker.actor.kill()
                return
        self._lose(worker, "it did not close")
        await self._sweep_after(worker, (await self._shared_workers())[0])

    async def _shared_workers(self) -> list[_Worker]:
        """Waits until one is live."""

        def shared() -> list[_Worker]:
            return [worker for worker in self._live if APART not in worker.tags]

        if not shared():
            async with self._worker_added:
                await self._worker_added.wait_for(shared)
        return shared()

    async def live_actors(self) -> list[Remote[EnvWorker]]:
        return [worker.actor for worker in await self._shared_workers()]

    async def sweep(self, tags: Mapping[str, str], why: str) -> None:
        """Through every worker, as each node may have its own container service. In turn, so that most find nothing."""
        for worker in list(self._live):
            await worker.actor.call(EnvWorker.sweep, tags, why)

    def _new_worker(self, more_tags: dict[str, str] | None = None) -> _Worker:
        tags = self._tags | (more_tags or {}) | {"worker": f"{pool_label(self._name)}-{next(self._numbers)}"}
        return _Worker(self._spawn(tags), tags, set(self._engines.generate_calls()))

    async def _supervise(self, place: int) -> None:
        """Holds the control exchange with the worker in this place, and replaces it when it is lost."""
        try:
            while True:
                while self._workers[place] in self._live:
                    await self._exchange(self._workers[place])
                    if self._workers[place] in self._live:
                        await asyncio.sleep(_EXCHANGE_EVERY)
                await self._replace(place)
        except Exception as error:
            self._abort.trigger(error)

    async def collect_logs(self) -> None:
        """Holds an exchange with every worker now."""
        await self._call_each(self._exchange)

    async def tell_weights(self, client: str, server: ClientServer) -> None:
        async def tell(worker: _Worker) -> None:
            with contextlib.suppress(ActorLostError):  # Its replacement hears of them with the client's episodes.
                await worker.actor.call(EnvWorker.note_weights, client, server)

        await self._call_each(tell)

    async def _call_each(self, call: Callable[[_Worker], Coroutine[Any, Any, None]]) -> None:
        """A late call is left to finish, so that nothing which it carries is lost."""
        calls = [asyncio.create_task(call(worker)) for worker in self._live]
        for one in calls:
            self._late_calls.add(one)
            one.add_done_callback(self._late_calls.discard)
        if calls:
            await asyncio.wait(calls, timeout=_COLLECT_TIMEOUT)

    async def _exchange(self, worker: _Worker) -> None:
        try:
            async with worker.exchanging:
                if worker in self._live:
                    await self._exchange_in_turn(worker)
        except Exception as error:
            self._abort.trigger(error)

    async def _exchange_in_turn(self, worker: _Worker) -> None:
        engines = self._engines.generate_calls()
        new_engines = {number: engines[number] for number in engines.keys() - worker.known_engines}
        worker.known_engines = set(engines)
        control = Control(tuple(engines), self._death_rate.value, new_engines, dict(worker.pauses))
        worker.pauses.clear()
        try:
            async with asyncio.timeout(self._settings.worker_timeout):
                with self._stragglers.asking_a_worker():
                    worker.receive(await worker.actor.call(EnvWorker.exchange, control))
        except (ActorLostError, TimeoutError) as error:
            self._lose(worker, str(error) or f"silent for {self._settings.worker_timeout:g} s")
            return
        self._record(worker.report.events)
        for number, why in worker.report.failed_engines.items():
            self._engines.lose(number, why)

    def _lose(self, worker: _Worker, why: str) -> None:
        if worker in self._live:
            self._live.remove(worker)
            worker.logs.clear()  # Other workers write to them from now on.
            self._has_lost_a_worker = True
            worker.actor.kill()
            worker.loss = Loss(why, worker.notes)
            self._emit("worker_lost", worker, error=why, episodes=worker.episodes)

    async def _replace(self, place: int) -> None:
        dead = self._workers[place]
        for _ in range(_START_ATTEMPTS):
            worker = self._new_worker()
            self._workers[place] = worker
            try:
                async with asyncio.timeout(_START_TIMEOUT):
                    await self._start(worker)
            except (RunError, BadInputError, TimeoutError) as error:
                worker.actor.kill()
                why = str(error) or f"the cluster had no room for {_START_TIMEOUT:g} s"
                continue
            self._live.append(worker)
            async with self._worker_added:
                self._worker_added.notify_all()
            self._background.append(asyncio.create_task(self._sweep_after(dead, worker)))
            return
        raise RunError(f"Env worker {dead.tags['worker']} died, and no new one starts: {why}")

    async def _sweep_after(self, dead: _Worker, replacement: _Worker) -> None:
        try:
            await replacement.actor.call(EnvWorker.sweep, dead.tags, "worker lost")
        except (RunError, BadInputError) as error:
            self._emit("sweep_failed", dead, error=str(error))

    def _emit(self, event: str, worker: _Worker, **fields: Any) -> None:
        self._record([{"time": time.time(), "event": event, "worker": worker.tags["worker"], **fields}])

    async def close(self) -> bool:
        """Returns whether it is certain that no sandbox is left."""
        for task in (*self._background, *self._late_calls):
            task.cancel()
        swept = await asyncio.gather(*map(self._close_worker, self._live))
        for worker in {*self._workers, *self._live}:
            worker.actor.kill()
        return all(swept) and not self._has_lost_a_worker

    async def _close_worker(self, worker: _Worker) -> bool:
        with contextlib.suppress(RunError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                report = await worker.actor.call(EnvWorker.close, worker.report.number)
                worker.receive(report)
                self._record(report.events)
                return report.swept
        return False
