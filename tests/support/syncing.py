"""Real engines and learners with the weight sync between them, and nothing else of a run."""

import asyncio
import contextlib
from types import SimpleNamespace

from sandloop.actors.engines.settings import EngineSettings, EngineSpec
from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.orchestrator.cluster.engine_group import EngineGroup
from sandloop.orchestrator.cluster.engine_spec import for_policy
from sandloop.orchestrator.cluster.learner_group import LearnerGroup
from sandloop.orchestrator.cluster.signals import Abort
from sandloop.orchestrator.cluster.weight_sync import WeightSync
from tests.support.learning import TEMPERATURE


@contextlib.asynccontextmanager
async def synced(name, engine, learner=(), dtype="auto", env=()):
    model, hardware, events = ModelSettings(name=name, dtype=dtype, fp32_head=True), Hardware(sharing=2), []
    spec = EngineSpec(EngineSettings(cache_size="64MB", **engine), model, hardware, 512, TEMPERATURE)
    settings = LearnerSettings(**{"learning_rate": 0.01} | dict(learner))
    spec = for_policy(spec, settings)
    options = {"num_cpus": 0} | ({"runtime_env": {"env_vars": dict(env)}} if env else {})
    engines = EngineGroup(
        spec, lambda name, **fields: events.append({"event": name} | fields), lambda _: options, Abort()
    )
    learners = LearnerGroup(LearnerSpec(settings, LossSettings(), model, hardware, TEMPERATURE), lambda _: options)
    try:
        vocabulary, _ = await asyncio.gather(engines.start(), learners.start())
        weights = WeightSync(learners, spec, vocabulary)
        yield SimpleNamespace(engines=engines, learners=learners, weights=weights, events=events, vocabulary=vocabulary)
    finally:
        await engines.close()
        await learners.close()
