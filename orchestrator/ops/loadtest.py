"""`sandloop loadtest`: keeps the real pool, workers and backend full of a scripted policy's episodes."""

import asyncio
import itertools
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.records import Assignment, Task
from sandloop.actors.sandboxes.backends import list_sandboxes, opened_backend
from sandloop.orchestrator.api import prepare_for_ray
from sandloop.orchestrator.cluster.signals import run_until_signalled
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.ops.load_verdict import Ending, Load, LoadTestResult, judge, plan_load
from sandloop.orchestrator.store.identity import ELSEWHERE, has_history
from sandloop.orchestrator.store.journal import Journal, read_lines
from sandloop.orchestrator.store.run_folder import open_run_folder

if TYPE_CHECKING:
    from sandloop.orchestrator.cluster.environment_pool import Pools


def loadtest(config: Config, load: Load) -> LoadTestResult:
    plan = plan_load(config.model_copy(update={"model": ModelSettings()}), load)
    prepare_for_ray(plan)
    return run_until_signalled(_run(plan, load))


async def _run(plan: Plan, load: Load) -> LoadTestResult:
    from sandloop.orchestrator.training.attempt import started  # Imports Ray, which had to be prepared for.

    config = plan.config
    path = config.run.folder
    if has_history(path):
        raise BadInputError(f"run.dir: {path} holds a training run. {ELSEWHERE}")
    with open_run_folder(path, config) as folder:
        async with started(plan, folder) as runtime, runtime.watchdog.phase("load", runtime.fleet):
            pools = runtime.fleet.pools
            began = time.time()
            endings = await _keep_full(pools, config.pool.size, load, plan.eval_tasks[0], folder.journal)
        async with opened_backend(config.sandbox) as backend:
            leaked = await list_sandboxes(backend, {"run": folder.run_id})
        events = (event for event in read_lines(path / "events.jsonl") if event["time"] >= began)
        peak = int(pools.by_environment[""].stats()["in_use_peak"])
        result = judge(load, endings, events, len(leaked), config.pool.size, peak, str(path))
        folder.journal.emit("loadtest_judged", **asdict(result))
    return result


async def _keep_full(pools: "Pools", size: int, load: Load, task: Task, journal: Journal) -> list[Ending]:
    """At the deadline or the last wave's middle, running episodes are cancelled and not counted."""
    numbers = iter(range(load.episodes)) if load.episodes else itertools.count()
    endings: list[Ending] = []
    enough = asyncio.Event()

    async def fill_a_slot(delay: float) -> None:
        await asyncio.sleep(delay)
        for number in numbers:
            began = time.monotonic()
            episode = await pools.run(task, Assignment(str(number), "load", seed=number))
            endings.append(Ending.of(episode, began, time.monotonic()))
            journal.episodes_ended([episode])
            if len(endings) >= load.endings_wanted(size):
                enough.set()
                return

    count = min(size, load.episodes or size)
    slots = [asyncio.create_task(fill_a_slot(load.ramp * slot / size)) for slot in range(count)]
    filling: asyncio.Future[Any] = asyncio.gather(*slots)
    stopping = asyncio.create_task(enough.wait())
    try:
        await asyncio.wait([filling, stopping], timeout=load.duration, return_when=asyncio.FIRST_COMPLETED)
        if filling.done():
            filling.result()
    finally:
        for running in (stopping, *slots):
            running.cancel()
        await asyncio.gather(filling, *slots, return_exceptions=True)
    return endings
