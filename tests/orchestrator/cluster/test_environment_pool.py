"""The pool on real Ray actors, which are really killed and frozen."""

import asyncio
import contextlib
import os
import signal
import uuid

import numpy as np
import psutil
import pytest

from sandloop.actors.engines.protocol import Request
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.remote import Remote
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.worker.settings import WorkerSpec
from sandloop.orchestrator.cluster.engine_group import EngineGroup
from sandloop.orchestrator.cluster.environment_pool import EnvironmentPool, Pools
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.config.sections import PoolSettings
from tests.support.episodes import scripted_spec
from tests.support.pools import pool_started
from tests.support.processes import eventually, processes_of_sandboxes, running, signal_all, unique_sleep
from tests.support.tasks import SUBMIT, fenced, terminal_task

pytestmark = pytest.mark.usefixtures("ray_cluster")
SOLVE = fenced(f"echo 42 > answer; {SUBMIT}")


class Bench:
    def __init__(self, script, kind, backend, engine, env, settings):
        self.run_id, self.events = uuid.uuid4().hex, []
        self.engines = EngineGroup(
            scripted_spec(script, **engine), lambda *_, **__: None, lambda _: {"num_cpus": 0}, Abort()
        )

        def spawn(tags):
            spec = WorkerSpec(EnvSettings(kind=kind, **env), SandboxSettings(backend=backend), tags=tags)
            return Remote(
                "env worker",
                "sandloop.actors.worker.env_worker:EnvWorker",
                spec,
                self.engines.generate_calls(),
                num_cpus=0,
            )

        tags = {"run": self.run_id}
        self.pool = EnvironmentPool("pool", PoolSettings(**settings), spawn, tags, self.engines, self.events.extend)
        self.pools = Pools({"": self.pool}, Abort())

    def start(self, count):
        return [
            asyncio.ensure_future(self.pools.run(terminal_task(), Assignment(str(n), "group"))) for n in range(count)
        ]

    def logged(self, name):
        return [event for event in self.events if event["event"] == name]


@contextlib.asynccontextmanager
async def bench(*script, kind="terminal", backend="auto", engine=(), env=(), **settings):
    bench = Bench(list(script), kind, backend, dict(engine), dict(env), settings)
    async with pool_started(bench.pool, bench.engines):
        yield bench
    assert not processes_of_sandboxes(bench.run_id)


def noting(file):
    return {"kind": "tests.support.plugins:NotesItsRequests", "options": {"file": str(file)}}


async def test_slots_go_first_come_first_served_and_the_stats_add_up():
    async with bench(SOLVE, size=2, workers=2) as b:
        episodes = b.start(6)
        await eventually(lambda: b.pool.stats()["acquires"], every=0)
        assert [b.pool.stats()[name] for name in ("size", "in_use", "waiting", "acquires")] == [2, 2, 4, 2]
        assert [episode.reward for episode in await asyncio.gather(*episodes)] == [1] * 6
        stats = b.pool.stats()
        assert stats.pop("acquire_wait_s_mean") > 0
        assert stats == {"size": 2, "in_use": 0, "in_use_peak": 2, "waiting": 0, "acquires": 6}
    assert len({event["worker"] for event in b.logged("sandbox_created")}) == 2
    async with bench(SOLVE, size=1) as b:
        await asyncio.gather(*b.start(5))
    assert [event["episode_id"] for event in b.logged("sandbox_created")] == list("01234")


async def test_a_pause_for_room_in_the_cache_counts_towards_no_deadline(tmp_path):
    gate = {"books": str(tmp_path / "books"), "version": 0, "turn": 9}
    engine = {"kind": "tests.support.gated_engine:Gated", "options": gate, "cache_tokens": 100}
    async with bench(SOLVE, engine=engine, env={"episode_timeout": 7}, size=1) as b:
        endless = Request(np.zeros(100, np.int32), 1, turn=9, episode="older")
        older = asyncio.ensure_future(b.engines.generate_calls()[0](endless))
        await eventually((tmp_path / "books").exists)
        (running,) = b.start(1)
        await eventually(lambda: running.done() or any(one.paused > 7 for one in b.pool.stragglers.running.values()))
        assert b.engines.traffic.take_metrics()["engine/paused_episodes"] == 1
        older.cancel()
        episode = await running
    assert episode.reward == 1 and episode.stage_seconds["engines"] < 7 < episode.stage_seconds["cache"]


async def test_one_worker_runs_more_episodes_at_once_than_rays_default_allows():
    plugins = {"kind": "tests.support.plugins:waits_for_company", "backend": "none"}
    async with bench("1100", **plugins, size=1100, workers=1) as b:
        episodes = await asyncio.wait_for(asyncio.gather(*b.start(1100)), 300)
    assert {episode.reward for episode in episodes} == {1}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_lost_worker_is_replaced_its_sandboxes_go_and_its_episodes_go_on(number, tmp_path):
    sleep = unique_sleep()
    script = fenced("printf 4 >> answer"), fenced(f"{sleep}; echo 2 >> answer"), fenced(SUBMIT)
    patience = 5 if number == signal.SIGSTOP else 120
    async with bench(*script, engine=noting(tmp_path / "turns"), size=4, worker_timeout=patience) as b:
        episodes = b.start(4)
        await eventually(lambda: len(running(sleep)) == 4)
        before = set(running(sleep))
        await b.pool.collect_logs()
        (started,) = b.logged("worker_started")
        worker = psutil.Process(started["pid"])
        worker.send_signal(number)
        await eventually(lambda: len(set(running(sleep)) - before) == 4, seconds=180)
        signal_all(set(running(sleep)) - before, signal.SIGKILL)
        ended = await asyncio.gather(*episodes)
        assert [(episode.reward, episode.recoveries, episode.restarts) for episode in ended] == [(1, 1, 0)] * 4
        assert sorted((tmp_path / "turns").read_text().split()) == sorted("012" * 4)
        assert len(b.logged("worker_lost")) == 1 and not processes_of_sandboxes(b.run_id)
        await eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        assert b.pool.stats()["in_use"] == len(b.pools.logs) == 0


async def test_cancelled_episodes_go_on_from_their_saved_logs_but_for_a_forgotten_one(tmp_path):
    sleep = unique_sleep()
    script = fenced("printf 4 >> answer"), fenced(f"{sleep}; echo 2 >> answer"), fenced(SUBMIT)
    async with bench(*script, engine=noting(tmp_path / "turns"), size=3) as b:
        episodes = b.start(3)
        await eventually(lambda: len(running(sleep)) == 3)
        for episode in episodes:
            episode.cancel()
        b.pools.logs.forget(["2"])
        await b.pools.logs.save(tmp_path / "saved", "012")
        assert len(b.pools.logs) == 2
        await eventually(lambda: not running(sleep))

        b.pools = Pools({"": b.pool}, Abort())
        await b.pools.logs.load(tmp_path / "saved")
        episodes = b.start(3)
        await eventually(lambda: len(running(sleep)) == 3)
        signal_all(running(sleep), signal.SIGKILL)
        ended = await asyncio.gather(*episodes)
    assert [(episode.reward, episode.recoveries) for episode in ended] == [(1, 1), (1, 1), (1, 0)]
    assert sorted((tmp_path / "turns").read_text().split()) == sorted("012" * 3 + "01")


async def test_an_episode_whose_workers_keep_dying_is_excluded():
    async with bench(fenced("sleep 100"), size=1, retries=1) as b:
        (episode,) = b.start(1)
        for attempt in (1, 2):
            await eventually(lambda attempt=attempt: len(b.logged("sandbox_created")) == attempt)
            os.kill(b.logged("worker_started")[-1]["pid"], signal.SIGKILL)
        assert ((await episode).outcome, (await episode).reward) == (Outcome.WORKER_LOST, None)


async def test_a_cancelled_episode_frees_its_slot_and_its_sandbox():
    async with bench(fenced(sleep := unique_sleep()), size=1) as b:
        first, second = b.start(2)
        (process,) = await eventually(lambda: running(sleep))
        first.cancel()
        await eventually(lambda: not process.is_running() and running(sleep))
        second.cancel()
    assert len(b.logged("sandbox_created")) == len(b.logged("sandbox_destroyed")) == 2


async def test_cancelling_episodes_that_are_sampling_costs_no_engine():
    async with bench(SOLVE, backend="none", engine={"latency": 60}, size=200) as b:
        for _ in range(3):
            episodes = b.start(200)
            await eventually(lambda: "200 sampling" in b.pool.describe())
            for episode in episodes:
                episode.cancel()
            await eventually(lambda: "(0 sampling" in b.pool.describe())
    assert not b.logged("engine_call_failed")


async def test_requests_in_flight_move_on_when_their_engine_dies():
    async with bench(SOLVE, engine={"count": 2, "latency": 2}, size=2) as b:
        episodes = b.start(2)
        await eventually(lambda: "2 sampling" in b.pool.describe())
        b.engines.actors[0].kill()
        assert [episode.reward for episode in await asyncio.gather(*episodes)] == [1, 1]
        await eventually(lambda: b.engines.live() == (1, 2))
