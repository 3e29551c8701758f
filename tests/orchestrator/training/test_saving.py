"""The real loop, saver, feed, core and run folder, in virtual time, over episodes of several turns with a log.

Each sampled token is the name of the weights that sampled it, so one from weights that were lost can be told.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sandloop.actors.errors import DiskError, DriftError, LearnerLostError, RunError
from sandloop.actors.learner.shipping import fingerprint
from sandloop.actors.records import Build, Episode, File, Outcome, Segment, Step, Task
from sandloop.orchestrator.algorithms.advantages import Grpo
from sandloop.orchestrator.cluster.episode_logs import EpisodeLogs
from sandloop.orchestrator.cluster.signals import Stop
from sandloop.orchestrator.cluster.stragglers import Stragglers
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order
from sandloop.orchestrator.rollouts.sampler import ShuffledPasses
from sandloop.orchestrator.store.run_folder import open_run_folder
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.telemetry.metrics import Metrics
from sandloop.orchestrator.telemetry.watchdog import Watchdog
from sandloop.orchestrator.training import loop
from sandloop.orchestrator.training.batches import BatchFeed
from sandloop.orchestrator.training.loop import Loop
from sandloop.orchestrator.training.saving import Saver
from sandloop.orchestrator.training.work_in_flight import WorkFiles, WorkInFlight
from tests.support.runs import RunFolder
from tests.support.virtual_time import VirtualTimeLoop

STEPS, GROUPS, SAMPLES = 5, 2, 3


class LoopWithoutThreads(VirtualTimeLoop):
    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        done.set_result(function(*arguments))
        return done


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with asyncio.Runner(loop_factory=LoopWithoutThreads) as runner:
        yield runner.run


class World(RunFolder):
    """In the place of the pools, the fleet, the learners, the evaluator and the disk's threads."""

    def __init__(self, path, seed=0, **settings):
        super().__init__(path)
        self.draw = random.Random(seed)
        self.settings = {"run.steps": STEPS, "grpo.prompts_per_step": GROUPS, "grpo.samples_per_prompt": SAMPLES}
        self.settings |= {"grpo.async_steps": 1, "checkpoint.every": 0, "checkpoint.interval": 10_000} | settings
        self.tasks = [Task(f"t{n}", "terminal", (), {"tests/test.sh": File(b"true")}) for n in range(200)]
        self.sampled = Counter()
        self.names = itertools.count(1)
        self.learners = self
        self.learners_die_in = None
        self.step_seconds = [0.5, 5, 9]
        self.pace = None
        self.drifts_at = None
        self.reward = None
        self.loses = set()

    def share(self, task):
        return task

    def prefetch(self, tasks):
        pass

    async def run(self, task, assignment, task_ref):
        draw = random.Random(assignment.seed)
        log = self.logs.open(assignment.episode_id)
        tokens = [json.loads(line) for line in b"".join(log.parts).splitlines()]
        pace = self.pace or min(draw.lognormvariate(0.5, 1.2), 8)
        while len(tokens) < 4:
            await asyncio.sleep(pace)
            self.sampled[assignment.episode_id, len(tokens)] += 1
            tokens.append([self.in_engines[-1], len(self.in_engines) - 1])
            log.put(len(log.parts), json.dumps(tokens[-1]).encode() + b"\n")
        self.logs.forget([assignment.episode_id])
        names, versions = np.array(tokens, np.int32).T
        segment = Segment(names, np.ones(4, bool), np.zeros(4, np.float32), versions)
        reward = draw.choice([0.0, 1.0]) if self.reward is None else self.reward
        if assignment.episode_id in self.loses:
            return Episode.without_turns(task, assignment, Outcome.WORKER_LOST)
        ids = assignment.episode_id, task.id, assignment.group_id
        return Episode(*ids, Outcome.SUBMITTED, reward, segments=(segment,))

    async def save(self, folder):
        await asyncio.sleep(1)
        (folder / "weights").write_text(json.dumps(self.in_learners))
        return {"weights": fingerprint(folder / "weights")}

    async def call(self, path, function, *arguments):
        await asyncio.sleep(0.3)
        return function(*arguments)

    async def attempt(self):
        assert len(self.events("run_started")) < 60, "the run gets nowhere"
        config = load_config(None, self.settings)
        plan = Plan(config, self.tasks, [])
        self.by_environment = {
            name: SimpleNamespace(stragglers=Stragglers(config.pool.hang_after)) for name in config.parts()
        }
        self.logs = EpisodeLogs(lambda: asyncio.sleep(0.5))
        with open_run_folder(self.dir, config, self.tasks) as opened:
            folder = replace(opened, disk=self)
            self.in_learners = json.loads((folder.resumed.path / "weights").read_text()) if folder.step else [0]
            self.in_engines = list(self.in_learners)
            self.steps, self.in_step = folder.step, True
            core = RolloutCore(self, Grpo(), folder.journal, 0)
            feed = BatchFeed(plan, core, ShuffledPasses(self.tasks, {}, 0), folder)
            watchdog = Watchdog(config.watchdog, folder.journal.emit)
            pools = {name: SimpleNamespace(name=name or "env", stats=dict) for name in config.parts()}
            metrics = Metrics(pools, dict, watchdog, [lambda row: folder.metrics.write([row])])
            saver = Saver(plan, folder, self, feed, metrics, watchdog)
            async with saver:
                await Loop(config, folder, self, feed, self, saver, metrics, watchdog).run()

    async def step(self, batch):
        await asyncio.sleep(self.draw.choice(self.step_seconds))
        self._die_if_in("train")
        self.in_learners.append(next(self.names))
        self.steps = batch.step
        return {"lr": 1}

    async def sync_weights(self):
        self._die_if_in("weight_sync")
        self.in_engines = list(self.in_learners)
        await asyncio.sleep(0.5)
        if self.drifts_at == self.steps:
            raise DriftError("they differ")

    def _die_if_in(self, phase):
        if phase == self.learners_die_in:
            self.learners_die_in = None
            self.in_step = False
            raise LearnerLostError("it died")

    async def export(self, path):
        path.mkdir(parents=True)

    async def metrics_if_due(self, step):
        return {}

    async def wait_for_room(self):
        pass

    def flush(self):
        pass

    def hurry(self):
        pass

    async def stop_after(self, seconds, kill=False):
        """Returns whether the run finished first. A kill leaves the folder as it was at that moment."""
        attempt = asyncio.create_task(self.attempt())
        done, _ = await asyncio.wait([attempt], timeout=seconds)
        if done:
            attempt.result()
            return True
        if kill:
            shutil.copytree(self.dir, self.dir.with_name("killed"))
        attempt.cancel()
        with contextlib.suppress(asyncio.CancelledError, LearnerLostError):
            await attempt
        if kill:
            shutil.rmtree(self.dir)
            self.dir.with_name("killed").rename(self.dir)
        return False

    def sampled_again(self):
        return sum(count - 1 for count in self.sampled.values())

    def check(self):
        steps = self.settings["run.steps"]
        bound = load_config(None, self.settings).grpo.staleness_bound
        rows = self.episodes("*")
        groups = range(1, len(rows) // SAMPLES + 1)
        assert sorted(row["episode_id"] for row in rows) == sorted(f"g{g}-{n}" for g in groups for n in range(SAMPLES))
        assert not {row["fate"] for row in rows} & {"unused"}
        assert set(Counter(row["task_id"] for row in rows if row["fate"] != "stale").values()) == {SAMPLES}
        for step in range(1, steps + 1):
            trained = self.episodes(f"step-{step:06}")
            assert len(trained) == GROUPS * SAMPLES
            for row in trained:
                assert row["token_ids"] == [self.in_learners[version] for version in row["versions"]]
                assert step - 1 - bound <= min(row["versions"]) <= max(row["versions"]) < step
        assert [row["training_step"] for row in self.metrics] == list(range(1, steps + 1))
        # A group that was cancelled as stale is not in the metrics' counts.
        cancelled = {row["group_id"] for row in rows if row["outcome"] == "cancelled"}
        counted = sum(row["env/env/outcome/submitted"] for row in self.metrics)
        assert counted == sum(row["group_id"] not in cancelled for row in rows)
        assert sum(row["env/env/trained_groups"] for row in self.metrics) == steps * GROUPS
        ends = []
        SavedRun(self.dir).scan({"episode_ended": ends.append})
        read = Counter((end["episode_id"], end["outcome"]) for end in ends)
        assert read == Counter((row["episode_id"], row["outcome"]) for row in rows)
        assert not len(self.logs)

    def ends_in_journal(self):
        return Counter(event["episode_id"] for event in self.events("episode_ended"))


@pytest.mark.parametrize("seed", range(16))
def test_through_stops_kills_and_deaths_each_episode_is_stored_once_and_none_has_a_token_of_lost_weights(
    run, tmp_path, seed
):
    ahead = seed % 3
    settings = {"grpo.async_steps": ahead, "grpo.max_staleness": ahead, "checkpoint.every": 1 + seed % 2}
    world = World(tmp_path / "run", seed, **settings, **{"checkpoint.interval": 13})
    for attempt in itertools.count(1):
        world.learners_die_in = world.draw.choice([None] * 6 + ["train", "weight_sync"])
        with contextlib.suppress(LearnerLostError):
            if run(world.stop_after(world.draw.uniform(0, 25) * attempt**0.7, kill=world.draw.random() < 0.5)):
                break
    assert attempt > 2
    world.check()


def test_a_kill_before_any_rename_or_removal_leaves_a_folder_that_resumes(run, tmp_path, monkeypatch):
    settings = {"run.steps": 2, "checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.interval": 8}
    world = World(tmp_path / "run", **settings)
    copies = []

    def after_a_copy(function):
        def call(*arguments, **options):
            copies.append(shutil.copytree(world.dir, tmp_path / f"killed-{len(copies)}"))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((os, "rename"), (os, "replace"), (shutil, "rmtree")):
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        run(world.stop_after(10))
        run(world.attempt())
    assert len(copies) > 20
    for copy in copies:
        resumed = World(copy, **settings)
        resumed.names = itertools.count(100)
        run(resumed.attempt())
        resumed.check()
        assert not list(copy.rglob("*partial*"))


def test_work_that_cannot_be_saved_is_reported_and_what_was_saved_before_is_resumed(run, tmp_path, caplog):
    world = World(tmp_path / "run", **{"checkpoint.interval": 4})
    call = world.call

    async def full_after_one_save(path, function, *arguments):
        if world.events("work_saved") and function.__name__ == "commit_work":
            raise DiskError(f"Cannot write {path}: No space left on device.")
        return await call(path, function, *arguments)

    world.call = full_after_one_save
    world.pace = 3
    run(world.stop_after(11))
    assert "The work in flight cannot be saved: Cannot write" in caplog.text
    world.call = call
    run(world.attempt())
    world.check()
    assert {turn for (_, turn), count in world.sampled.items() if count > 1} == {1, 2}


@pytest.mark.parametrize("seconds", [9, 20])
def test_a_stop_before_the_first_step_or_at_a_saved_one_costs_no_turn_and_writes_no_weights(run, tmp_path, seconds):
    world = World(tmp_path / "run", **{"checkpoint.every": 1})
    stops = 0
    while not run(world.stop_after(seconds)):
        stops += 1
    world.check()
    assert stops and set(world.ends_in_journal().values()) == {1}
    assert [event["step"] for event in world.events("checkpoint_saved")] == list(range(1, STEPS + 1))
    assert any(event["finished_episodes"] for event in world.events("work_saved"))
    assert world.sampled_again() == 0


@pytest.mark.parametrize("phase", ["train", "weight_sync"])
def test_the_batch_on_which_the_learners_died_is_not_sampled_again(run, tmp_path, phase):
    world = World(tmp_path / "run", **{"grpo.async_steps": 0})
    world.learners_die_in = phase
    world.step_seconds = [5]
    with pytest.raises(LearnerLostError):
        run(world.attempt())
    run(world.attempt())
    world.check()
    assert world.sampled_again() == 0


def test_a_kill_costs_only_the_turns_since_the_interval_last_passed(run, tmp_path):
    world = World(tmp_path / "run", **{"checkpoint.interval": 5})

    async def kill():
        killed = asyncio.create_task(world.stop_after(9, kill=True))
        await asyncio.sleep(5)
        before = set(world.sampled)
        await killed
        return before

    before = run(kill())
    assert not world.metrics and len(before) > 5
    run(world.attempt())
    world.check()
    assert world.sampled_again() and all(world.sampled[turn] == 1 for turn in before)


def test_a_checkpoint_that_falls_due_during_the_wait_for_a_batch_is_saved_then(run, tmp_path):
    settings = {"grpo.async_steps": 0, "run.steps": 2, "grpo.active_sampling": False, "checkpoint.interval": 45}
    world = World(tmp_path / "run", **settings)
    # The first step ends after 40.5 s, and the second batch would be whole after 72.5 s.
    world.pace, world.step_seconds = 8, [8]
    run(world.stop_after(55, kill=True))
    assert [(event["step"], event["running_groups"]) for event in world.events("checkpoint_saved")] == [(1, GROUPS)]
    run(world.attempt())
    world.check()
    assert world.events("run_started")[-1]["step"] == 1


def test_a_frozen_learner_does_not_keep_a_stop_from_saving_the_work(run, tmp_path):
    world = World(tmp_path / "run", **{"checkpoint.grace": 20})
    world.step_seconds = [10_000]
    run(world.stop_after(100))
    world.step_seconds = [1]
    run(world.attempt())
    world.check()
    assert world.sampled_again() == 0


@pytest.mark.parametrize("slow", ["save", "export"])
def test_a_stop_waits_for_learners_that_are_saving_however_short_the_grace(run, tmp_path, slow):
    world = World(tmp_path / "run", **{"checkpoint.every": 1, "run.export_every": 1, "checkpoint.grace": 1})
    write = getattr(world, slow)

    async def stop_in_mid_write():
        async def slow_write(folder):
            attempt.cancel()
            world.in_step = False  # As the real learners are left, if their call is given up.
            await asyncio.sleep(60)
            world.in_step = True
            return await write(folder)

        setattr(world, slow, slow_write)
        attempt = asyncio.create_task(world.attempt())
        await asyncio.wait([attempt])

    run(stop_in_mid_write())
    assert [event["step"] for event in world.events("checkpoint_saved")] == [1]


def test_a_checkpoint_that_lands_after_it_was_given_up_is_known_to_be_saved(run, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(loop, "current_stop", lambda: Stop(longest_grace=0))  # As when the raylet is lost.
    world = World(tmp_path / "run", **{"checkpoint.every": 1})
    call = world.call

    async def stop_in_mid_commit():
        async def slow_call(path, function, *arguments):
            result = await call(path, function, *arguments)
            if (world.dir / "checkpoints/step-000001").exists() and not attempt.cancelling():
                attempt.cancel()
                await asyncio.sleep(5)
            return result

        world.call = slow_call
        attempt = asyncio.create_task(world.attempt())
        await asyncio.wait([attempt])

    run(stop_in_mid_commit())
    assert "cannot be written" not in caplog.text
    assert [event["step"] for event in world.events("checkpoint_saved")] == [1]
    world.call = call
    run(world.attempt())
    world.check()
    assert world.sampled_again() == 0


def test_what_drifted_engines_sampled_is_not_kept(run, tmp_path):
    world = World(tmp_path / "run")
    world.drifts_at = 1
    with pytest.raises(DriftError):
        run(world.attempt())
    world.drifts_at = None
    run(world.attempt())
    world.check()
    assert {version for row in world.episodes("step-000002") for version in row["versions"]} == {1}


def test_on_policy_a_stopped_run_trains_the_very_batches_of_one_that_was_not(run, tmp_path):
    settings = {"grpo.async_steps": 0, "checkpoint.every": 1}
    straight, stopped = World(tmp_path / "straight", **settings), World(tmp_path / "stopped", **settings)
    run(straight.attempt())
    while not run(stopped.stop_after(15)):
        pass
    assert len(stopped.events("run_started")) > 5 and stopped.episodes("step-*") == straight.episodes("step-*")


def test_kept_work_outlasts_a_run_that_is_made_shorter_and_then_longer(run, tmp_path):
    world = World(tmp_path / "run", **{"grpo.async_steps": 3, "checkpoint.every": 1})
    run(world.stop_after(8))
    for steps in (1, 2, STEPS):
        world.settings["run.steps"] = steps
        run(world.attempt())
    world.check()


def mended(**fields):
    def mend(world):
        world.tasks = [replace(task, **fields) for task in world.tasks]

    return mend


def damage_the_work(world):
    (file,) = world.dir.glob("checkpoints/start/work-*/episodes.parquet")
    file.write_bytes(file.read_bytes()[:-1])


CHANGES = {
    "a grader": mended(files={"tests/test.sh": File(b"false")}),
    "a grader's variables": mended(grader_variables={"ANSWER": "42"}),
    "a step's grader": mended(steps=(Step(name="first", messages=(), files={"tests/test.sh": File(b"false")}),)),
    "a Dockerfile": mended(build=Build({"Dockerfile": File(b"FROM debian")})),
    "the reward's code": lambda world: (world.dir.parent / "own_reward.py").write_text("# mended"),
    "the engine": lambda world: world.settings.update({"engine.kind": "scripted"}),
    "the experiment": lambda world: world.settings.update({"rollout.temperature": 0.5}),
    "the tasks": lambda world: world.tasks.pop(),
    "a damaged file": damage_the_work,
}


@pytest.mark.parametrize("change", CHANGES)
def test_work_from_before_a_change_is_sampled_again(run, tmp_path, monkeypatch, change):
    (tmp_path / "own_reward.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    world = World(tmp_path / "run", **{"env.reward": "own_reward:score", "run.steps": 1, "grpo.active_sampling": False})
    world.reward = 7
    run(world.stop_after(8))
    before = set(world.sampled)
    assert world.events("work_saved")[-1]["finished_episodes"]
    CHANGES[change](world)
    world.reward = None
    run(world.attempt())
    assert {row["reward"] for row in world.episodes("step-*")} == {0, 1}
    assert all(world.sampled[turn] == 2 for turn in before)


def stopped_after_a_step(run, path):
    """With groups in flight, all of whose rewards are 0.5."""
    world = World(path, **{"grpo.active_sampling": False})
    world.reward = 0.5
    world.pace = 1
    world.step_seconds = [5]
    run(world.stop_after(7))
    (saved,) = world.events("checkpoint_saved")
    assert saved["step"] == 1 and saved["finished_groups"]
    world.reward = None
    world.settings["run.accept_changes"] = True
    return world


def rewards_after_the_first_step(world):
    return {row["reward"] for step in range(2, STEPS + 1) for row in world.episodes(f"step-{step:06}")}


@pytest.mark.parametrize(
    ("setting", "value", "is_kept"),
    [
        ("learner.learning_rate", 0.5, True),
        ("grpo.prompts_per_step", 1, True),
        ("grpo.beta", 0.5, True),
        ("env.max_turns", 9, False),
        ("rollout.temperature", 0.5, False),
        ("grpo.advantage", "standard", False),
        ("grpo.samples_per_prompt", 2, False),
    ],
)
def test_an_accepted_change_costs_the_work_in_flight_only_if_it_shapes_episodes(run, tmp_path, setting, value, is_kept):
    world = stopped_after_a_step(run, tmp_path / "run")
    world.settings[setting] = value
    # This attempt dies before it has saved anything, so the next finds no change, but the same work.
    with open_run_folder(world.dir, load_config(None, world.settings), world.tasks):
        world.settings["run.accept_changes"] = False
    run(world.attempt())
    assert (0.5 in rewards_after_the_first_step(world)) == is_kept
    size = world.settings["grpo.prompts_per_step"] * world.settings["grpo.samples_per_prompt"]
    assert len(world.episodes("step-000002")) == size and not len(world.logs)


def test_a_saved_group_keeps_the_advantages_of_its_turns(tmp_path):
    task = Task("t", "terminal", ())
    files = WorkFiles(Plan(load_config(None), [task], []), tmp_path / "events.jsonl")
    episodes = tuple(Episode(f"g1-{n}", "t", "g1", Outcome.SUBMITTED, 1.0) for n in range(3))
    advantages = ((0.5, -1.0), 0.25, None)
    files.write(tmp_path, WorkInFlight([FinishedGroup(Order(1, task, 3, 1.0, 0), episodes, advantages, True)]))
    assert [group.advantages for group in files.read(tmp_path).finished] == [advantages]


def test_the_groups_of_tasks_that_were_removed_are_not_trained(run, tmp_path):
    world = stopped_after_a_step(run, tmp_path / "run")
    world.tasks = [replace(task, id=f"new-{task.id}") for task in world.tasks]
    run(world.attempt())
    assert rewards_after_the_first_step(world) == {0, 1} and not len(world.logs)


def test_a_run_goes_on_with_other_environments_than_its_checkpoint_has(run, tmp_path):
    world = stopped_after_a_step(run, tmp_path / "run")
    world.settings["environments"] = [{"name": "a"}, {"name": "b"}]
    world.tasks = [replace(task, id=f"{name}/{task.id}", environment=name) for task in world.tasks for name in "ab"]
    run(world.attempt())
    assert Counter(row["task_id"][:2] for row in world.episodes("step-00000[2-5]")).keys() == {"a/", "b/"}
    assert rewards_after_the_first_step(world) == {0, 1} and not len(world.logs)


def test_an_episode_that_the_infrastructure_ended_just_before_a_stop_is_run_again(run, tmp_path):
    world = World(tmp_path / "run")
    world.loses = {f"g{number}-0" for number in range(1, 5)}
    run(world.stop_after(8))
    (lost, *_) = (one for one in sorted(world.loses) if world.sampled[one, 3] and one not in world.ends_in_journal())
    world.loses = set()
    run(world.attempt())
    assert [row["outcome"] for row in world.episodes("*") if row["episode_id"] == lost] == ["submitted"]


def test_a_run_that_stops_for_its_rewards_keeps_none_of_them(run, tmp_path):
    settings = {"grpo.max_idle_steps": 2, "grpo.active_sampling": False, "checkpoint.every": 1, "grpo.async_steps": 2}
    world = World(tmp_path / "run", **settings)
    world.reward = 7
    with pytest.raises(RunError, match="Nothing to learn from"):
        run(world.attempt())
    assert 7 in {row["reward"] for row in world.episodes("untrained-*")}
    world.reward = None
    run(world.attempt())
    assert {row["reward"] for row in world.episodes("step-00000[345]")} == {0, 1}


def test_without_checkpoints_a_stop_stores_every_episode_as_unused(run, tmp_path):
    world = World(tmp_path / "run", **{"checkpoint.enabled": False, "grpo.active_sampling": False})
    run(world.stop_after(8))
    rows = world.episodes("*")
    assert {(row["fate"], row["outcome"]) for row in rows} == {("unused", "submitted"), ("unused", "cancelled")}
    assert world.ends_in_journal() == Counter(row["episode_id"] for row in rows) and len(rows) == 2 * GROUPS * SAMPLES
    assert not len(world.logs)
