"""The real scheduler, rollout core and pool, in virtual time, over workers that do whatever a seed says."""

import asyncio
import contextlib
import json
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from sandloop.actors.errors import ActorLostError, RunError
from sandloop.actors.records import Episode, Outcome, Segment, Task
from sandloop.actors.worker.env_worker import WorkerReport
from sandloop.orchestrator.algorithms.advantages import Grpo
from sandloop.orchestrator.cluster.environment_pool import EnvironmentPool, Pools
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.sampler import ShuffledPasses
from sandloop.orchestrator.store.episodes import Fate
from sandloop.orchestrator.training.batches import BatchFeed
from sandloop.orchestrator.training.work_in_flight import WorkInFlight
from tests.support.simulation import engines_without_ray
from tests.support.virtual_time import VirtualTimeLoop

STEPS, GROUPS, SAMPLES = 12, 2, 3


class Worker:
    """In the place of the actor. It may die, or freeze until it is killed."""

    def __init__(self, world):
        self._world, self._killed = world, asyncio.Event()
        self._ends = asyncio.get_running_loop().time() + world.draw.expovariate(1 / 150)
        self._freezes = world.draw.random() < 0.3

    def kill(self):
        self._killed.set()

    async def _take(self, seconds):
        left = self._ends - asyncio.get_running_loop().time()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if self._freezes and left < seconds else min(seconds, left)):
                await self._killed.wait()
        if self._killed.is_set() or left < seconds:
            raise ActorLostError("it died")

    async def call(self, method, *arguments):
        if method.__name__ == "run_episode":
            return await self._episode(*arguments)
        if method.__name__ == "start":
            return await asyncio.sleep(2, ("none", frozenset()))
        if method.__name__ == "notes_path":
            return None
        await self._take(0.1)
        return WorkerReport([], swept=True)

    async def _episode(self, task, assignment, _log):
        world = self._world
        segment = Segment(np.zeros(1), np.ones(1, bool), np.zeros(1), np.array([world.version]))
        world.running += 1
        world.peak = max(world.peak, world.running)
        try:
            await self._take(min(world.draw.lognormvariate(0.5, 1.5), 200))
        finally:
            world.running -= 1
        outcome, reward = world.draw.choice([(Outcome.SUBMITTED, 0), (Outcome.SUBMITTED, 1)] * 3 + world.troubles)
        if asyncio.get_running_loop().time() > world.outage_from:
            outcome, reward = Outcome.CREATE_FAILED, None
        if task.id == "t0":
            outcome, reward = Outcome.TASK_BROKEN, None
        return Episode(assignment.episode_id, task.id, assignment.group_id, outcome, reward, segments=(segment,))


class PoolsWithoutRay(Pools):
    def share(self, task):
        return task


class World:
    def __init__(self, seed, outage_from=float("inf"), algorithm=None, sampler=None):
        self.algorithm = algorithm or Grpo()
        self.sampler = sampler
        self.draw, self.outage_from = random.Random(seed), outage_from
        self.troubles = [(Outcome.SANDBOX_LOST, None), (Outcome.BREAKER, 0)]
        ahead, size = seed % 4, self.draw.randint(2, 24)
        settings = {"run.steps": STEPS, "pool.size": size, "pool.workers": 2, "pool.worker_timeout": 10}
        settings |= {"grpo.prompts_per_step": GROUPS, "grpo.samples_per_prompt": SAMPLES, "grpo.outage_timeout": 300}
        self.config = load_config(None, settings | {"grpo.async_steps": ahead, "grpo.max_staleness": ahead + 1})
        self.saved, self.seen = (None, []), Counter()
        self.tallies = []

    def _folder(self):
        self.stored = list(self.saved[1])
        self.reported = []

        def store(step, episodes):
            self.stored += [(step, one) for one in episodes]

        return SimpleNamespace(
            journal=SimpleNamespace(emit=lambda *_, **__: None, episodes_ended=self.reported.extend),
            episodes=SimpleNamespace(write_trained=store, write_untrained=store, untrained_files=list),
        )

    async def attempt(self):
        config, folder, self.running, self.peak = self.config, self._folder(), 0, 0

        def record(events):
            self.seen.update(event["event"] for event in events)

        pool = EnvironmentPool("pool", config.pool, lambda _: Worker(self), {}, engines_without_ray(), record)
        plan = Plan(config, [Task(f"t{n}", "terminal", ()) for n in range(9)], [])
        core = RolloutCore(PoolsWithoutRay({"": pool}, Abort()), self.algorithm, folder.journal, 0)
        feed = BatchFeed(plan, core, self.sampler or ShuffledPasses(plan.train_tasks, {}, 0), folder)
        if self.saved[0]:
            # As from a checkpoint that has no work in flight.
            await feed.restore(json.loads(self.saved[0]), WorkInFlight(), None)
        self.version = feed.scheduler.version
        try:
            await pool.start(None)
            async with feed:
                while self.version < STEPS:
                    batch = await feed.next_batch()
                    self.tallies.append(batch.tally)
                    await asyncio.sleep(self.draw.uniform(0, 8))
                    feed.mark_trained(batch)
                    self.version = batch.step
                    feed.advance(self.version)
                    if self.draw.random() < 0.6:
                        self.saved = json.dumps(await feed.state()), list(self.stored)
        finally:
            await asyncio.sleep(1)
            stats = pool.stats()
            await pool.close()
            assert (stats["in_use"], stats["waiting"], self.running) == (0, 0, 0) and self.peak <= config.pool.size
            assert set(Counter(episode.id for episode in self.reported).values()) <= {1}

    async def run(self):
        """Each attempt is cut off at a random time, and the next starts from the last checkpoint."""
        for attempt in range(1, 20):
            try:
                return await asyncio.wait_for(self.attempt(), self.draw.uniform(0, 60) * attempt**1.5)
            except TimeoutError:
                self.seen["resumed"] += 1
        pytest.fail("the run neither finished nor stopped")


@pytest.fixture
def run():
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        yield runner.run


def test_through_deaths_and_resumes_no_slot_is_lost_no_episode_counts_twice_and_staleness_holds(run):
    seen = Counter()
    for seed in range(40):
        run((world := World(seed)).run())
        ids = [one.episode.id for _, one in world.stored]
        assert sorted(ids) == sorted(f"g{g + 1}-{n}" for g in range(len(ids) // SAMPLES) for n in range(SAMPLES)), seed
        trained = [(step, one.episode) for step, one in world.stored if one.fate is Fate.TRAINED]
        steps = Counter(step for step, _ in {(step, episode.group_id) for step, episode in trained})
        assert steps == dict.fromkeys(range(1, STEPS + 1), GROUPS), seed
        bound = world.config.grpo.staleness_bound
        assert all(not e.excluded and step - 1 - e.oldest_version <= bound for step, e in trained), seed
        seen += world.seen + Counter(one.fate for _, one in world.stored)
    assert min(seen[name] for name in ("resumed", "worker_lost", Fate.STALE, Fate.FILTERED, Fate.EXCLUDED)) >= 20


class AlwaysPilots(ShuffledPasses):
    def pilot(self, task):
        return 2


def test_through_deaths_and_resumes_a_group_is_whole_or_is_an_even_pilot(run):
    stopped = 0
    for seed in range(20):
        world = World(seed, sampler=AlwaysPilots([Task(f"t{n}", "terminal", ()) for n in range(9)], {}, 0))
        run(world.run())
        ids = [one.episode.id for _, one in world.stored]
        assert len(ids) == len(set(ids)), seed
        groups = {}
        for _, one in world.stored:
            if one.fate is not Fate.STALE:
                groups.setdefault(one.episode.group_id, []).append(one.episode.reward)
        assert all(len(rewards) == SAMPLES or rewards in ([0, 0], [1, 1]) for rewards in groups.values()), seed
        stopped += sum(len(rewards) == 2 for rewards in groups.values())
        trained = {(step, one.episode.group_id) for step, one in world.stored if one.fate is Fate.TRAINED}
        assert Counter(step for step, _ in trained) == dict.fromkeys(range(1, STEPS + 1), GROUPS), seed
    assert stopped > 100


@pytest.mark.parametrize("seed", range(8))
def test_an_outage_that_never_ends_is_a_stated_stop(run, seed):
    with pytest.raises(RunError, match=r"Every group has been excluded|No task works"):
        run(World(seed, outage_from=15).run())


def test_every_step_has_a_point_on_the_learning_curve_even_if_its_groups_finished_early(run):
    early = 0
    for seed in (2, 3, 6, 7, 10, 11, 14, 15):
        world = World(seed)
        run(world.attempt())
        assert all(len(tally.group_means) >= GROUPS for tally in world.tallies), seed
        assert all(tally.group_means == tally.by_environment[""].group_means for tally in world.tallies), seed
        counted = sum(len(tally.group_means) for tally in world.tallies)
        assert counted <= sum(tally.outcomes.total() for tally in world.tallies) / SAMPLES, seed
        early += sum(not tally.outcomes for tally in world.tallies)
    assert early


class LearnsFromSuccess:
    def advantages(self, episodes):
        return [None if episode.excluded else 7 * episode.reward for episode in episodes]

    def has_signal(self, episodes):
        return any(episode.reward for episode in episodes)


def test_another_algorithm_decides_the_advantages_and_which_groups_are_filtered(run):
    world = World(1, algorithm=LearnsFromSuccess())
    run(world.attempt())
    trained = [one for _, one in world.stored if one.fate is Fate.TRAINED]
    assert {(one.episode.reward, one.advantage) for one in trained} == {(0, 0), (1, 7)}
    assert {one.episode.reward for _, one in world.stored if one.fate is Fate.FILTERED} - {None} == {0}


class OneTask(ShuffledPasses):
    def __init__(self):
        super().__init__([Task("t5", "terminal", ())], {}, 0)
        self.observed = []

    def observe(self, group):
        self.observed.append(group.order.group_id)

    def state(self):
        return {"heard_of": len(self.observed)}


def test_another_sampler_chooses_the_tasks_hears_of_each_group_once_and_is_checkpointed(run):
    sampler = OneTask()
    world = World(0, sampler=sampler)
    run(world.attempt())
    assert {one.episode.task_id for _, one in world.stored} == {"t5"}
    assert sorted(sampler.observed) == sorted({one.episode.group_id for _, one in world.stored})
    assert json.loads(world.saved[0])["scheduler"]["heard_of"] >= GROUPS
