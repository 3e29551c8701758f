"""The side of `RolloutService` that needs Ray. It runs on the service's event loop."""

import itertools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from sandloop.actors.records import Task
from sandloop.actors.remote import share
from sandloop.orchestrator.algorithms.own import algorithm_for
from sandloop.orchestrator.cluster.fleet import Fleet, running_fleet
from sandloop.orchestrator.cluster.ray_session import ray_session, wait_for_head
from sandloop.orchestrator.cluster.weight_sync import SharedWeights
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order
from sandloop.orchestrator.store.run_folder import new_subfolder, open_run_folder
from sandloop.orchestrator.telemetry.watchdog import Watchdog


class ServiceSession:
    """A rollout core whose weights come from a trainer that is not ours. `open_session` owns it."""

    def __init__(self, fleet: Fleet, core: RolloutCore) -> None:
        self._fleet = fleet
        self._core = core
        self._numbers = itertools.count(1)
        self._version = 0

    def describe(self) -> str:
        return self._fleet.describe()

    def stream(
        self, tasks: Iterable[Task], samples: int, temperature: float, at_once: int
    ) -> AsyncGenerator[FinishedGroup]:
        """A group for each task. Each is ordered only as it starts, with the weights of that time."""
        orders = (Order(next(self._numbers), task, samples, temperature, self._version) for task in tasks)
        return self._core.stream(orders, at_once)

    @staticmethod
    def share_tensors(tensors: Iterable[tuple[str, Any]]) -> list[Any]:
        """Copies them into Ray's object store, in buckets."""
        from sandloop.actors.modeling.weights import into_buckets

        return [share(bucket) for bucket in into_buckets(tensors)]

    async def load_weights(self, buckets: list[Any]) -> int:
        engines = self._fleet.engines
        version = self._version + 1
        await engines.sync(SharedWeights(buckets, version, engines.spec.settings.timeout))
        self._version = version
        return version


@asynccontextmanager
async def open_session(plan: Plan) -> AsyncIterator[ServiceSession]:
    config = plan.config
    # Each process of a distributed trainer has a service, and they must not sample the same episodes.
    seed = config.run.seed + (int(os.environ.get("RANK") or 0) << 32)
    algorithm = algorithm_for(config.grpo.model_copy(update={"mask_infra_failed": True}))
    await wait_for_head(config.run.wait_for_nodes)
    path = new_subfolder(config, "rollouts")
    with open_run_folder(path, config, skipped=plan.skipped) as folder, ray_session():
        # It is not started: the caller may take as long as it likes between two groups.
        watchdog = Watchdog(config.watchdog, folder.journal.emit)
        async with running_fleet(plan, folder, watchdog) as fleet:
            core = RolloutCore(fleet.pools, algorithm, folder.journal, seed)
            try:
                yield ServiceSession(fleet, core)
            finally:
                await core.close()
