"""Starts all of a run's actors, and ends them however the run ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.engines.settings import EngineSettings, EngineSpec
from sandloop.actors.errors import BadInputError
from sandloop.actors.learner.settings import LearnerSpec
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.modeling.settings import Hardware
from sandloop.actors.process import raise_descriptor_limit
from sandloop.actors.records import Event
from sandloop.actors.remote import Remote
from sandloop.actors.sandboxes.backends import open_backend, service_variables
from sandloop.actors.sandboxes.catalog import entry_for
from sandloop.actors.sandboxes.needs import refuse_unmet_needs
from sandloop.actors.sandboxes.prices import usd_per_hour
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.worker.env_worker import EnvWorker
from sandloop.actors.worker.settings import WorkerSpec
from sandloop.orchestrator.cluster.culprits import APART
from sandloop.orchestrator.cluster.engine_group import EngineGroup
from sandloop.orchestrator.cluster.engine_spec import for_policy
from sandloop.orchestrator.cluster.environment_pool import EnvironmentPool, Pools
from sandloop.orchestrator.cluster.learner_group import LearnerGroup
from sandloop.orchestrator.cluster.placement import MODEL_CPUS, Placement
from sandloop.orchestrator.cluster.ray_session import most_gpus_of_a_node, node_addresses, wait_for_room
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.cluster.weight_sync import WeightSync
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.config.skipping import needs_router
from sandloop.orchestrator.store.journal import read_lines
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.telemetry.spending import Budget
from sandloop.orchestrator.telemetry.watchdog import STARTING, Watchdog

if TYPE_CHECKING:
    from sandloop.actors.gateway.router import Router

log = logging.getLogger("sandloop")

_WORKER_CPUS = MODEL_CPUS / 4
_STACKS_TIMEOUT = 5.0
_PLACEMENT_TIMEOUT = 300.0
_MIN_RESERVE_TIMEOUT = 30.0
_SWEEP_TIMEOUT = 60.0


@dataclass(frozen=True)
class Fleet:
    """All of a run's actors, started. There are learners, and a weight sync from them, only if the run trains."""

    engines: EngineGroup
    pools: Pools
    budget: Budget
    learners: LearnerGroup | None = None
    weight_sync: WeightSync | None = None

    @property
    def actors(self) -> list[Remote[Any]]:
        learners = self.learners.actors if self.learners else []
        workers = [actor for pool in self.pools for actor in pool.actors]
        return [*self.engines.actors, *learners, *workers]

    async def sync_weights(self) -> float | None:
        """Gives every engine the learners' weights. Returns how far the two then differ, if that was measured."""
        assert self.weight_sync is not None
        return (await self.engines.sync(self.weight_sync)).drift

    def take_metrics(self) -> dict[str, float]:
        """The cost so far, and the engines' figures since the last call."""
        return self.budget.metrics() | self.engines.traffic.take_metrics()

    def describe(self) -> str:
        paused = self.engines.traffic.paused
        return self.pools.describe() + (f"; {paused} paused for room in the engines' cache" if paused else "")

    def stacks(self) -> dict[str, str]:
        return _stacks_of(self.actors)


def _stacks_of(actors: Iterable[Remote[Any]]) -> dict[str, str]:
    return {actor.name: actor.stacks(_STACKS_TIMEOUT) for actor in actors}


@asynccontextmanager
async def running_fleet(plan: Plan, folder: RunFolder, watchdog: Watchdog) -> AsyncIterator[Fleet]:
    folder.disk.write_in_background()
    async with AsyncExitStack() as cleanup:
        starter = _Starter(plan, folder, cleanup)
        async with watchdog.phase("start", starter, plan.config.run.phase_timeout):
            fleet = await starter.start()
        yield fleet


class _Starter:
    """Brings up one fleet. Each part is put on `cleanup` as soon as it exists, so a failed start leaves nothing."""

    def __init__(self, plan: Plan, folder: RunFolder, cleanup: AsyncExitStack) -> None:
        self._plan = plan
        self._config = plan.config
        self._parts = plan.config.parts()
        self._training = bool(plan.train_tasks)
        self._folder = folder
        self._cleanup = cleanup
        self._abort = Abort()
        self._actors: list[Remote[Any]] = []

    def describe(self) -> str:
        return STARTING

    def stacks(self) -> dict[str, str]:
        return _stacks_of(self._actors)

    async def start(self) -> Fleet:
        router = await self._start_router()
        engines, learners = await self._spawn_models()
        budget = self._budget()
        pools = self._spawn_pools(engines, budget, router)
        self._actors = Fleet(engines, pools, budget, learners).actors
        await self._wait_for_nodes()
        if not learners:
            await self._start_rollouts(engines, pools)
            return Fleet(engines, pools, budget)
        learners.watch(self._config.watchdog.silent_after, self._config.checkpoint.grace, self._abort)
        if self._config.engine.share_gpu:
            # One after the other, since vLLM sizes its cache by how the GPU's free memory changes while it starts.
            vocabulary = await self._start_rollouts(engines, pools)
            await learners.start()
        else:
            vocabulary, _ = await asyncio.gather(self._start_rollouts(engines, pools), learners.start())
        if self._folder.resumed and self._folder.step:
            await learners.load(self._folder.resumed.path, self._folder.step)
        elif self._folder.initial:
            await learners.load(self._folder.initial.path, 0)
        fleet = Fleet(engines, pools, budget, learners, WeightSync(learners, engines.spec, vocabulary))
        await fleet.sync_weights()
        return fleet

    async def _start_router(self) -> "Router | None":
        if not any(needs_router(part) for part in self._parts.values()):
            return None
        from sandloop.actors.gateway.router import running_router

        raise_descriptor_limit()
        return await self._cleanup.enter_async_context(running_router(self._config.gateway))

    async def _spawn_models(self) -> tuple[EngineGroup, LearnerGroup | None]:
        config = self._config
        emit = self._folder.journal.emit
        on_gpus = config.run.device == "cuda" or (config.run.device == "auto" and most_gpus_of_a_node() > 0)
        engine = config.engine.resolved(on_gpus, self._training)
        if not self._plan.has_engines:
            engine = engine.model_copy(update={"count": 0})
        learner_count = config.learner.count if self._training else 0
        placement = await self._reserve_room(engine, learner_count, on_gpus)
        hardware = _hardware(config, engine, learner_count, on_gpus)
        model = config.model.for_actors()
        temperature = config.rollout.temperature

        engine_spec = EngineSpec(engine, model, hardware, config.rollout.max_tokens, temperature)
        engine_spec = for_policy(engine_spec, config.learner if self._training else None)
        engines = EngineGroup(engine_spec, emit, placement.engine, self._abort)
        self._cleanup.push_async_callback(engines.close)
        emit(
            "actors_requested", device=hardware.device, engine=engine.kind, engines=engine.count, learners=learner_count
        )
        if not self._training:
            return engines, None

        loss = config.grpo.loss_settings()
        if not on_gpus:
            # The engines often wait for the learners, whose large products lose little when they do share a core.
            hardware = replace(hardware, sharing=learner_count)
        spec = LearnerSpec(config.learner, loss, model, hardware, temperature, config.run.steps, config.run.seed)
        learners = LearnerGroup(spec, placement.learner)
        self._cleanup.push_async_callback(learners.close)
        return engines, learners

    async def _reserve_room(self, engine: EngineSettings, learner_count: int, on_gpus: bool) -> Placement:
        placement = Placement(self._config.learner if self._training else None, engine, on_gpus)
        workers = sum(part.pool.worker_count for part in self._parts.values())
        needed = placement.needs | {"CPU": placement.needs["CPU"] + workers * _WORKER_CPUS}
        why = f"engine.count {engine.count}"
        if engine.tensor_parallel > 1:
            why += f" of {engine.tensor_parallel} GPUs"
        why += f", learner.count {learner_count}, pool.workers {workers}"
        if on_gpus and self._training and not engine.share_gpu:
            why += "; with engine.share_gpu they would use the same GPUs"
        patience = self._config.run.wait_for_nodes
        await wait_for_room(needed, why, patience)
        self._cleanup.callback(placement.release)
        await placement.reserve(max(patience, _MIN_RESERVE_TIMEOUT))
        return placement

    def _budget(self) -> Budget:
        sandboxes = [part.sandbox for part in self._parts.values()]
        dearest = max(sandboxes, key=lambda settings: usd_per_hour(settings, SandboxSpec()) or 0)
        return Budget(dearest, read_lines(self._folder.path / "events.jsonl"))

    def _spawn_pools(self, engines: EngineGroup, budget: Budget, router: "Router | None") -> Pools:
        def record(events: Sequence[Event]) -> None:
            self._folder.journal.write(events)
            overspent = budget.observe(events)
            if overspent:
                self._abort.trigger(overspent)

        pools: dict[str, EnvironmentPool] = {}
        self._cleanup.push_async_callback(self._close_pools, pools)
        for environment, part in self._parts.items():
            name = environment or part.env.kind.rpartition(":")[2]
            spawner = _WorkerSpawner(part, engines, router if needs_router(part) else None)
            tags = {"app": part.sandbox.app, "run": self._folder.run_id, "attempt": self._folder.attempt.tag}
            pools[environment] = EnvironmentPool(name, part.pool, spawner.spawn, tags, engines, record)
        return Pools(pools, self._abort, self._folder.disk.call)

    async def _wait_for_nodes(self) -> None:
        """The cluster's totals can be enough while no single node has room for an actor."""
        pings = {asyncio.create_task(actor.ping()): actor.name for actor in self._actors}
        try:
            placed, unplaced = await asyncio.wait(pings, timeout=_PLACEMENT_TIMEOUT)
            for ping, (host, pid) in zip(placed, await asyncio.gather(*placed), strict=True):
                self._folder.journal.emit("actor_started", actor=pings[ping], host=host, pid=pid)
        finally:
            for ping in pings:
                ping.cancel()
        if unplaced:
            names = ", ".join(sorted(pings[ping] for ping in unplaced))
            raise BadInputError(
                f"The run needs {len(pings)} actors, but the Ray cluster found room for {len(placed)}: not {names}."
            )

    async def _start_rollouts(self, engines: EngineGroup, pools: Pools) -> Vocabulary:
        vocabulary = await engines.start()
        for environment, part in self._parts.items():
            pool = pools.by_environment[environment]
            whose = f" of {environment}" if environment else ""
            for backend, provides in await pool.start(vocabulary):
                refuse_unmet_needs(backend, provides, part.sandbox, self._plan.tasks_of(environment))
                log.info("Sandboxes%s: %s, up to %d at a time.", whose, backend, part.pool.size)
            for attempt in self._folder.attempt.ended:
                await pool.sweep({"run": self._folder.run_id, "attempt": attempt}, "earlier attempt")
        return vocabulary

    async def _close_pools(self, pools: dict[str, EnvironmentPool]) -> None:
        """The driver sweeps for a worker that could not."""
        swept = await asyncio.gather(*(pool.close() for pool in pools.values()))
        for environment, is_swept in zip(pools, swept, strict=True):
            settings = self._parts[environment].sandbox
            if not is_swept and not entry_for(settings.backend).local:
                await self._sweep(settings)

    async def _sweep(self, settings: SandboxSettings) -> None:
        emit = self._folder.journal.emit
        tags = {"run": self._folder.run_id, "attempt": self._folder.attempt.tag}
        try:
            async with asyncio.timeout(_SWEEP_TIMEOUT):
                await SandboxSupplier(await open_backend(settings), settings, tags, emit).close()
        except (BadInputError, TimeoutError) as error:
            emit("sweep_failed", error=str(error) or "no answer")


def _hardware(config: Config, engine: EngineSettings, learner_count: int, on_gpus: bool) -> Hardware:
    engine_count = engine.count if engine.traits.has_model else 0
    # On-policy, engines and learners take turns, so each side may use every core.
    at_once = engine_count + learner_count if config.grpo.async_steps else max(engine_count, learner_count)
    if on_gpus:
        actors_a_gpu = 2 if engine.share_gpu else 1
        at_once = min(at_once, most_gpus_of_a_node() * actors_a_gpu)
    return Hardware("cuda" if on_gpus else "cpu", sharing=max(at_once, 1))


class _WorkerSpawner:
    """Starts the env workers of one environment, the first ones and their replacements."""

    def __init__(self, config: Config, engines: EngineGroup, router: "Router | None") -> None:
        self._config = config
        self._sandbox = _one_workers_share(config.sandbox, config.pool.worker_count)
        self._engines = engines
        self._router = router

    def spawn(self, tags: dict[str, str]) -> Remote[EnvWorker]:
        config = self._config
        route = self._router.new_route() if self._router else None
        spec = WorkerSpec(
            config.env,
            # The other nodes have Ray's ports too.
            self._sandbox.model_copy(update={"blocked": [*self._sandbox.blocked, *node_addresses()]}),
            config.rollout,
            tags,
            engine_wait=config.run.phase_timeout,
            variables=service_variables(self._sandbox.backend),
            gateway=config.gateway,
            route=route,
            images=config.images,
            server_timeout=config.engine.timeout,
        )
        worker = Remote[EnvWorker](
            f"env worker {tags['worker']}",
            "sandloop.actors.worker.env_worker:EnvWorker",
            spec,
            self._engines.generate_calls(),
            num_cpus=0 if APART in tags else _WORKER_CPUS,  # The cluster may have room for no more.
            scheduling_strategy="SPREAD",
        )
        if self._router and route:
            self._router.connect(route, worker.bound(EnvWorker.answer))
        return worker


def _one_workers_share(settings: SandboxSettings, workers: int) -> SandboxSettings:
    def share(total: int) -> int:
        return max(1, total // workers)

    faults = settings.faults
    if faults.capacity:
        faults = faults.model_copy(update={"capacity": share(faults.capacity)})
    limits = {name: share(getattr(settings, name)) for name in ("creates_in_flight", "max_creates_in_flight")}
    return settings.model_copy(update={**limits, "faults": faults})
