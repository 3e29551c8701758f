"""The rollout core's stream, over episodes that end when the test says."""

import asyncio
import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from sandloop.actors.errors import RunError
from sandloop.actors.records import Episode, Outcome, Task
from sandloop.orchestrator.algorithms.advantages import Grpo
from sandloop.orchestrator.cluster.episode_logs import EpisodeLogs
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import Order
from tests.support.processes import eventually


class Bench:
    def __init__(self):
        self.rewards = defaultdict(asyncio.Future)
        self.journal = []
        self.logs = EpisodeLogs(lambda: asyncio.sleep(0))
        self.core = RolloutCore(self, Grpo(), SimpleNamespace(episodes_ended=self.journal.extend), seed=0)

    def share(self, task):
        return task

    async def run(self, task, assignment, task_ref):
        reward = await self.rewards[assignment.episode_id]
        return Episode(assignment.episode_id, task.id, assignment.group_id, Outcome.SUBMITTED, reward)

    def stream(self, groups, at_once):
        return self.core.stream((Order(n + 1, Task("task", "any", ()), 2, 1.0, 0) for n in range(groups)), at_once)

    def finish(self, number):
        for index in range(2):
            self.rewards[f"g{number}-{index}"].set_result(index)


async def test_of_the_groups_that_wait_to_be_taken_the_oldest_comes_first():
    bench = Bench()
    stream = bench.stream(3, at_once=3)
    bench.finish(3)
    assert (await anext(stream)).advantages == (-0.5, 0.5)
    for number, episodes in ((2, 4), (1, 6)):
        bench.finish(number)
        await eventually(lambda episodes=episodes: len(bench.journal) == episodes)
    assert [group.order.number async for group in stream] == [1, 2]


@pytest.mark.parametrize(("client", "outcome"), [("crowd", Outcome.STARVED), ("another", Outcome.BREAKER)])
async def test_one_clients_timeouts_excuse_no_others(client, outcome):
    async def timing_out(task, assignment, task_ref):
        return Episode(assignment.episode_id, task.id, assignment.group_id, Outcome.BREAKER, 0.0)

    bench = Bench()
    bench.run = timing_out
    orders = [Order(n, Task(f"task-{n}", "any", ()), 1, 1.0, 0, client="crowd" if n else client) for n in range(6)]
    groups = {group.order.number: group async for group in bench.core.stream(orders, at_once=6)}
    assert groups[0].episodes[0].outcome is outcome


async def test_only_so_many_groups_start_and_closing_the_stream_cancels_them():
    bench = Bench()
    stream = bench.stream(100, at_once=2)
    bench.finish(1)
    await anext(stream)
    await stream.aclose()
    outcomes = [(episode.group_id, episode.outcome) for episode in bench.journal]
    assert outcomes == [("g1", Outcome.SUBMITTED)] * 2 + [("g2", Outcome.CANCELLED)] * 2


async def test_a_group_that_a_shutdown_cut_short_is_not_handed_out():
    bench = Bench()
    waiting = asyncio.ensure_future(anext(bench.stream(1, at_once=1)))
    await eventually(lambda: len(bench.rewards) == 2)
    await bench.core.close()
    with pytest.raises(RunError, match="shut down"):
        await waiting


async def test_an_episode_that_something_else_cancels_is_an_error_and_no_hang():
    bench = Bench()
    bench.rewards["g1-0"].cancel()
    with pytest.raises(RunError, match="g1 was cancelled"):
        await asyncio.wait_for(anext(bench.stream(1, at_once=1)), 60)


async def group_with_a_pilot(bench, rewards, kept=None):
    for index, reward in enumerate(rewards):
        bench.rewards[f"g1-{index}"].set_result(reward)
    group = asyncio.Future()
    bench.core.start(Order(1, Task("task", "any", ()), 4, 1.0, 0, pilot=2), group.set_result, kept)
    return await group


@pytest.mark.parametrize(
    ("rewards", "advantages"),
    [
        ((1, 1), (0, 0)),
        ((1, 0, 0, 0), (0.75, -0.25, -0.25, -0.25)),
        ((None, 0, 0, 3), (None, -1, -1, 2)),
    ],
)
async def test_the_rest_of_a_group_runs_unless_its_whole_pilot_has_one_reward(rewards, advantages):
    bench = Bench()
    group = await group_with_a_pilot(bench, rewards)
    assert group.advantages == advantages
    assert len(bench.rewards) == len(bench.journal) == len(rewards)


async def test_the_rest_waits_for_the_pilot_and_is_not_reported_if_it_never_started():
    bench = Bench()
    group = asyncio.ensure_future(group_with_a_pilot(bench, [1]))
    await eventually(lambda: len(bench.rewards) == 2)
    await bench.core.close()
    assert [episode.outcome for episode in (await group).episodes] == [Outcome.SUBMITTED, Outcome.CANCELLED]


async def test_a_resumed_group_that_was_past_its_pilot_keeps_its_later_episodes():
    kept = {"g1-3": Episode("g1-3", "task", "g1", Outcome.SUBMITTED, 1)}
    group = await group_with_a_pilot(Bench(), [0, 0, 0], kept)
    assert [episode.reward for episode in group.episodes] == [0, 0, 0, 1]


async def test_pilots_scale_the_expected_gradient_of_a_pass_or_fail_task_and_do_not_turn_it():
    """A policy chooses among two replies that pass and two that fail. Every possible group is run."""
    chances = np.array([0.1, 0.25, 0.45, 0.2])
    rewards = np.array([1, 1, 0, 0])
    expected = np.zeros(4)
    for replies in itertools.product(range(4), repeat=4):
        group = await group_with_a_pilot(Bench(), rewards[list(replies)].tolist())
        for reply, advantage in zip(replies, group.advantages, strict=False):
            expected += chances[list(replies)].prod() * advantage * (np.eye(4)[reply] - chances)
    true_gradient = chances * (rewards - chances @ rewards)
    ratios = expected / true_gradient
    assert ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-9)


async def test_an_evaluation_is_not_shown_to_the_algorithm():
    bench = Bench()
    for index in range(2):
        bench.rewards[f"e0-1-{index}"].set_result(index)
    group = await anext(bench.core.stream([Order(1, Task("task", "any", ()), 2, 1.0, 0, prefix="e0-")], 1))
    assert group.advantages == (None, None) and [episode.reward for episode in group.episodes] == [0, 1]
