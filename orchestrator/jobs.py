"""`train` and `evaluate`: checks the input, starts Ray, and wires the parts together."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from actors.sandboxes.backends import open_backend, refuse_unmet_needs
from orchestrator.cluster.ray_session import joins_a_cluster, ray_session
from orchestrator.config import Config
from orchestrator.evaluation import Evaluation
from orchestrator.plan import Plan, locate_model, plan_evaluation, plan_training
from orchestrator.run_folder import RunFolder, open_run_folder, refuse_used_folder
from orchestrator.signals import run_until_signalled
from orchestrator.telemetry.journal import FORMAT
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.wandb_sink import WandbSink
from orchestrator.telemetry.watchdog import Watchdog

if TYPE_CHECKING:
    from orchestrator.cluster.fleet import Fleet

log = logging.getLogger("sandloop")


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    run_dir: str
    model: str
    held_out_before: float | None
    held_out_after: float | None
    set_aside: dict[str, str]
    seconds: float


def train(config: Config) -> TrainingResult:
    """Raises `BadInputError`, `RunError`, or `KeyboardInterrupt` once everything is cleaned up."""
    plan = plan_training(config)
    refuse_used_folder(config.run.folder)
    return run_until_signalled(_train(_checked_here(plan)))


def evaluate(config: Config) -> tuple[Evaluation, Path]:
    """Also returns the folder of its episodes, which is a new one under the run folder's `evals/`."""
    return run_until_signalled(_evaluate(_checked_here(plan_evaluation(config))))


def _checked_here(plan: Plan) -> Plan:
    """The checks that need the network or this machine's sandboxes, and so are not part of a dry run."""
    if not joins_a_cluster():
        backend = asyncio.run(open_backend(plan.config.sandbox))
        refuse_unmet_needs(backend.name, backend.provides, plan.config.sandbox, plan.train_tasks + plan.eval_tasks)
    return replace(plan, config=locate_model(plan.config))


@asynccontextmanager
async def _started(plan: Plan, folder: RunFolder) -> AsyncIterator[tuple["Fleet", Watchdog, Progress]]:
    with Watchdog(plan.config.watchdog, folder.journal.emit) as watchdog:
        progress = Progress(plan.config.run.steps if plan.train_tasks else 0, watchdog)
        with progress.shown(), ray_session():
            # Only now may Ray be imported.
            from orchestrator.cluster.fleet import running_fleet

            async with running_fleet(plan, folder.run_id, folder.journal, watchdog) as fleet:
                watchdog.describe = fleet.pool.describe
                yield fleet, watchdog, progress


async def _train(plan: Plan) -> TrainingResult:
    config, began = plan.config, time.monotonic()
    with ExitStack() as stack:
        folder = stack.enter_context(open_run_folder(config.run.folder, config))
        counts = len(plan.train_tasks), config.env.kind, len(plan.eval_tasks)
        log.info("Training %s on %d %s tasks, with %d held out, in %s.", config.model.name, *counts, folder.path)
        sinks: list[Callable[[dict[str, float]], None]] = [lambda row: folder.metrics.write([row])]
        if config.wandb.enabled:
            wandb = WandbSink(config.wandb, folder.path, folder.run_id, config.run.name, config.shareable())
            sinks.append(stack.enter_context(closing(wandb)).send)
        async with _started(plan, folder) as (fleet, watchdog, progress):
            from orchestrator.loop import Loop

            loop = Loop(plan, fleet, folder, watchdog, [*sinks, progress.add])
            await loop.run()
    if not loop.metrics.steps_with_signal:
        log.warning("Nothing was learned: in every group all episodes got the same reward. Try `sandloop check`.")
    held_out = loop.metrics.held_out
    return TrainingResult(
        steps=config.run.steps,
        run_dir=str(folder.path),
        model=str(folder.model(config.run.steps)),
        held_out_before=held_out[0] if held_out else None,
        held_out_after=held_out[-1] if held_out else None,
        set_aside=loop.rollouts.scheduler.set_aside,
        seconds=time.monotonic() - began,
    )


async def _evaluate(plan: Plan) -> tuple[Evaluation, Path]:
    config = plan.config
    path = config.run.folder / "evals" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    with open_run_folder(path, config) as folder:
        log.info(
            "Evaluating %s on %d %s tasks, in %s.",
            config.model.name or "a script",
            len(plan.eval_tasks),
            config.env.kind,
            path,
        )
        async with _started(plan, folder) as (fleet, watchdog, _):
            from orchestrator.evaluator import Evaluator
            from orchestrator.groups import GroupRunner

            runner = GroupRunner(fleet.pool, fleet.engines, folder.journal, config.run.seed)
            evaluation = await Evaluator(plan, runner, folder, watchdog).evaluate(0)
            folder.metrics.write([{"training_step": 0, **evaluation.metrics(), "format": FORMAT}])
    return evaluation, path
