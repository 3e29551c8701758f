"""The real feed, scheduler, rollout core and pool in virtual time, over a worker that plays what a test says."""

import asyncio
import contextlib
import random
from collections import Counter
from types import SimpleNamespace

from sandloop.actors.records import Episode, Outcome, Task
from sandloop.actors.worker.env_worker import WorkerReport
from sandloop.orchestrator.algorithms.advantages import Grpo
from sandloop.orchestrator.cluster.engine_traffic import EngineTraffic
from sandloop.orchestrator.cluster.environment_pool import EnvironmentPool, Pools
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.sampler import ShuffledPasses
from sandloop.orchestrator.store.run_folder import open_run_folder
from sandloop.orchestrator.store.unfinished_evaluation import subject_of
from sandloop.orchestrator.telemetry.watchdog import Watchdog
from sandloop.orchestrator.training.batches import BatchFeed
from sandloop.orchestrator.training.evaluation import Evaluator
from tests.support.runs import RunFolder
from tests.support.virtual_time import VirtualTimeLoop

FOR_EVER = 1e9


def now():
    return asyncio.get_running_loop().time()


def in_virtual_time(work):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(work)


def engines_without_ray(count=1):
    """What a pool needs of an `EngineGroup`."""
    return SimpleNamespace(traffic=EngineTraffic(lambda: range(count), lambda *_, **__: None), generate_calls=dict)


class _PoolsWithoutRay(Pools):
    def share(self, task):
        return task


class _NoFiles:
    """Episodes that are kept in a list, since files of them would take most of a test's time."""

    def __init__(self):
        self.stored = []

    def write_trained(self, step, episodes):
        self.stored += episodes

    write_untrained = write_trained

    def untrained_files(self):
        return []


class Simulation(RunFolder):
    """`play(number of the task, assignment)` is an episode. It returns a reward, an `Outcome`, or None for 0 or 1."""

    def __init__(self, path, play, tasks=200, settings=()):
        super().__init__(path)
        self._play = play
        self.config = load_config(None, {"run.dir": str(path)} | dict(settings))
        self.tasks = [Task(f"t{number}", "terminal", ()) for number in range(tasks)]
        self.engines = engines_without_ray(self.config.engine.count)
        self._tickets = {}
        self._parts_sent = Counter()
        self._log_parts = []
        self.step_times = []
        self.silent_until = 0
        self.played = []
        self.running = 0

    async def call(self, method, *arguments):
        """As the worker's actor."""
        if method.__name__ == "run_episode":
            task, assignment, log = arguments
            self._tickets[assignment.episode_id] = log.ticket
            self.make_progress(assignment)
            return await self._episode(task, assignment, log)
        if method.__name__ == "start":
            return "none", frozenset()
        if method.__name__ == "notes_path":
            return None
        # The pool would otherwise ask twice in each of many thousand seconds.
        await asyncio.sleep(5 if method.__name__ == "exchange" else 0)
        await asyncio.sleep(max(0, self.silent_until - now()))
        parts = self._log_parts
        self._log_parts = []
        return WorkerReport([], swept=True, log_parts=parts)

    def make_progress(self, assignment):
        """Adds to the episode's log, as a turn does."""
        ticket = self._tickets[assignment.episode_id]
        self._log_parts.append((ticket, self._parts_sent[ticket], b"a turn"))
        self._parts_sent[ticket] += 1

    def kill(self):
        pass

    async def _episode(self, task, assignment, _log):
        self.running += 1
        self.played.append(assignment.episode_id)
        try:
            async with asyncio.timeout(self.config.env.episode_timeout):
                result = await self._play(int(task.id[1:]), assignment)
        except TimeoutError:
            result = Outcome.DEADLINE
        finally:
            self.running -= 1
        if isinstance(result, Outcome):
            return Episode.without_turns(task, assignment, result, "the cause")
        reward = random.Random(assignment.seed).randrange(2) if result is None else result
        return Episode(assignment.episode_id, task.id, assignment.group_id, Outcome.SUBMITTED, float(reward))

    @contextlib.asynccontextmanager
    async def core(self, folder):
        pool = EnvironmentPool("pool", self.config.pool, lambda _: self, {}, self.engines, list)
        algorithm = Grpo(self.config.grpo.advantage)
        core = RolloutCore(_PoolsWithoutRay({"": pool}, Abort()), algorithm, folder.journal, 0)
        await pool.start(None)
        try:
            yield core
        finally:
            await core.close()
            await asyncio.sleep(1)
            assert (self.running, pool.stats()["in_use"]) == (0, 0)
            await pool.close()

    async def _train(self, step_seconds, stats_of):
        plan = Plan(self.config, self.tasks, [])
        with open_run_folder(self.dir, self.config, self.tasks) as opened:
            files = _NoFiles()
            self.stored = files.stored
            folder = SimpleNamespace(**vars(opened) | {"episodes": files})
            sampler = ShuffledPasses(self.tasks, {}, 0)
            async with self.core(folder) as core, BatchFeed(plan, core, sampler, folder) as feed:
                self.set_aside = feed.scheduler.health.set_aside
                for step in range(1, self.config.run.steps + 1):
                    batch = await feed.next_batch()
                    await asyncio.sleep(step_seconds)
                    feed.check_step(batch, stats_of(step))
                    feed.mark_trained(batch)
                    feed.advance(step)
                    self.step_times.append(now())

    def train(self, step_seconds=5, stats_of=lambda step: {}, give_up_after=20_000):
        in_virtual_time(self._within(give_up_after, self._train(step_seconds, stats_of)))
        return self

    async def _evaluate(self, step, seconds):
        plan = Plan(self.config, [], self.tasks, {"": 1.0})
        subject = subject_of(self.config, self.tasks)
        with open_run_folder(self.dir, self.config) as folder:
            async with self.core(folder) as core:
                watchdog = Watchdog(self.config.watchdog, folder.journal.emit)
                self.evaluator = Evaluator(plan, folder, None, core, watchdog, subject)
                self.evaluating = asyncio.create_task(self.evaluator.evaluate(step))
                # The clock races ahead while a thread works, so the time counts from the first episode.
                while not (self.played or self.evaluating.done()):
                    await asyncio.sleep(1)
                await asyncio.wait([self.evaluating], timeout=seconds)
                if self.running:
                    self.evaluating.cancel()
                await asyncio.wait([self.evaluating])
                return None if self.evaluating.cancelled() else self.evaluating.result()

    def evaluate(self, step=0, interrupt_after=5000):
        """None if it was interrupted."""
        self.played = []
        return in_virtual_time(self._evaluate(step, interrupt_after))

    async def _within(self, seconds, work):
        try:
            await asyncio.wait_for(work, seconds)
        except TimeoutError:
            raise AssertionError(f"stalled after step {len(self.step_times)}") from None

    def tasks_in(self, event):
        return {one["task_id"] for one in self.events(event)}

    @property
    def trained_tasks(self):
        return {one.episode.task_id for one in self.stored if one.fate == "trained"}
