"""Which engine an episode gets, and what the driver makes of the engines' reports."""

import asyncio
import contextlib
from collections import Counter, defaultdict

import pytest

from sandloop.actors.engines.host import CacheUse, EngineReport
from sandloop.actors.records import Outcome
from sandloop.orchestrator.cluster.balance import Balance
from sandloop.orchestrator.cluster.engine_traffic import EngineTraffic
from tests.support.simulation import Simulation, in_virtual_time, now


class Books(contextlib.ExitStack):
    def __init__(self, engines):
        super().__init__()
        self.live = list(range(engines))
        self.ended = []
        self.balance = Balance(lambda: self.live, lambda *end: self.ended.append(end))

    def start(self, group, count=1, coming=0):
        """The engines of its episodes."""
        places = (self.balance.place(f"{group}-{n}", group, coming + count - n - 1, print) for n in range(count))
        return [self.enter_context(place) for place in places]


def test_one_long_context_weighs_more_than_two_short_ones():
    books = Books(2)
    assert [books.start(group) for group in "abc"] == [[0], [1], [0]]
    books.balance.note(0, {"a-0": (100, 200), "c-0": (100, 200)}, {})
    books.balance.note(1, {"b-0": (100, 50_000)}, {})
    assert books.start("d") == [0]


@pytest.mark.parametrize(("context", "engines_a_group"), [(1020, 1), (30_000, 4)])
def test_groups_stay_together_unless_episodes_grow_far_beyond_their_prompts(context, engines_a_group):
    books = Books(4)
    books.balance.note(0, {"an earlier one": (1000, context)}, {})
    groups = [books.start(f"g{number}", 8, coming=8 * (7 - number)) for number in range(8)]
    assert {len(set(group)) for group in groups} == {engines_a_group}
    assert Counter(engine for group in groups for engine in group) == dict.fromkeys(range(4), 16)


def test_a_group_that_is_alone_uses_every_engine():
    assert sorted(Books(4).start("g", 8)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_an_episode_is_followed_to_the_engine_that_stands_in_for_its_own_and_ended_there():
    with Books(2) as books:
        assert books.start("a") == [0]
        books.live = [1, 2]
        books.balance.note(1, {"a-0": (10, 500), "cancelled": (10, 10)}, {})
        assert books.start("b") == [2]
    assert books.ended == [(0, "a-0"), (1, "cancelled"), (2, "b-0"), (1, "a-0")]
    assert books.balance.tokens.total() == books.balance.episodes.total() == 0


def test_a_training_keeps_its_engines_even_while_most_groups_wait_for_slots(tmp_path):
    running = Counter()
    fullest = []
    engines = defaultdict(set)

    async def play(task, assignment):
        running[assignment.engine] += 1
        engines[assignment.group_id].add(assignment.engine)
        fullest.append(max(running.values()))
        await asyncio.sleep(10 + 40 * (task % 4 == 0))
        running[assignment.engine] -= 1

    settings = {"engine.count": 4, "pool.size": 32, "grpo.prompts_per_step": 4, "grpo.samples_per_prompt": 8}
    Simulation(tmp_path, play, settings=settings | {"grpo.async_steps": 3, "run.steps": 8}).train()
    assert max(fullest) <= 9
    assert [len(used) for used in engines.values()][:4] == [1] * 4


def test_an_engine_that_pauses_episodes_hears_of_an_end_at_once_and_its_figures_are_reported():
    events = []
    heard = {}

    async def exchange(ended):
        heard.update(dict.fromkeys(ended, now()))
        return EngineReport({} if heard else {"e": (10, 30)}, paused=3, use=CacheUse(100, 70, 20))

    async def run():
        traffic = EngineTraffic(lambda: (0, 1), lambda name, **fields: events.append((name, fields)))
        following = asyncio.create_task(traffic.follow(0, exchange))
        with traffic.balance.place("e", "g", 0, print):
            await asyncio.sleep(1.1)
            row = traffic.take_metrics()
        await asyncio.sleep(0.1)
        following.cancel()
        return row

    rates = {"engine/cache_hit_rate": 0.7, "engine/recomputed_rate": 0.2}
    assert in_virtual_time(run()) == rates | {"engine/paused_episodes": 3, "engine/fullest_over_mean": 2}
    assert heard == {"e": pytest.approx(1.1)}
    assert events == [("cache_used", {"prompt_tokens": 100, "cached_tokens": 70, "recomputed_tokens": 20, "paused": 3})]


@pytest.mark.parametrize("limit", [{}, {"eval.episode_timeout": 60}])
def test_an_evaluation_waits_for_an_episode_that_is_paused_and_ends_one_that_hangs(tmp_path, limit):
    async def play(task, assignment):
        for _ in range(1 if task > 1 else 3000):
            await asyncio.sleep(5)
            if task == 0:
                run.engines.traffic.balance.note(0, {}, {assignment.episode_id: 5})
                if now() - began.setdefault(assignment.episode_id, now()) > 4000:
                    break
        return 1

    began = {}
    run = Simulation(tmp_path, play, tasks=20, settings={"eval.samples": 1} | limit)
    run.evaluate()
    outcomes = {event["task_id"]: event["outcome"] for event in run.events("episode_ended")}
    assert (outcomes["t0"], outcomes["t1"]) == (Outcome.SUBMITTED, Outcome.DEADLINE)
