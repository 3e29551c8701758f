"""One attempt at a run: it starts Ray and the actors, and gives each part its collaborators."""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from sandloop.actors.errors import ActorLostError
from sandloop.orchestrator.algorithms.own import algorithm_for
from sandloop.orchestrator.cluster.fleet import Fleet, running_fleet
from sandloop.orchestrator.cluster.ray_session import ray_session, wait_for_head
from sandloop.orchestrator.cluster.ray_watch import ray_watched
from sandloop.orchestrator.cluster.supervisor import tell_supervisor
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.own_sampler import sampler_for
from sandloop.orchestrator.rollouts.sampler import TaskSampler
from sandloop.orchestrator.store.journal import read_lines
from sandloop.orchestrator.store.run_folder import RunFolder, open_run_folder
from sandloop.orchestrator.store.task_list import write_task_list
from sandloop.orchestrator.telemetry.disk_forecast import disk_forecast
from sandloop.orchestrator.telemetry.figures import counted
from sandloop.orchestrator.telemetry.metrics import Metrics, Sink
from sandloop.orchestrator.telemetry.progress import Progress
from sandloop.orchestrator.telemetry.wandb_sink import WandbSink
from sandloop.orchestrator.telemetry.watchdog import Watchdog
from sandloop.orchestrator.training.batches import BatchFeed
from sandloop.orchestrator.training.evaluation import Evaluator
from sandloop.orchestrator.training.loop import Loop
from sandloop.orchestrator.training.results import TrainingResult
from sandloop.orchestrator.training.saving import Saver

log = logging.getLogger("sandloop")


@dataclass(frozen=True)
class Runtime:
    """What is up for as long as an attempt lasts. `started` owns it."""

    fleet: Fleet
    core: RolloutCore
    watchdog: Watchdog
    progress: Progress


@asynccontextmanager
async def started(plan: Plan, folder: RunFolder) -> AsyncIterator[Runtime]:
    config = plan.config
    algorithm = algorithm_for(config.grpo)
    await wait_for_head(config.run.wait_for_nodes)
    can_resume = config.checkpoint.enabled or not plan.train_tasks
    tell_supervisor(step=folder.step, resumes=config.checkpoint.resumes if can_resume else 0)
    with Watchdog(config.watchdog, folder.journal.emit) as watchdog:
        progress = Progress(config.run.steps if plan.train_tasks else 0, watchdog)
        with progress.shown(), ray_session():
            watched = ray_watched(config.watchdog.silent_after, folder.journal.emit)
            async with watched, running_fleet(plan, folder, watchdog) as fleet:
                core = RolloutCore(fleet.pools, algorithm, folder.journal, config.run.seed)
                try:
                    yield Runtime(fleet, core, watchdog, progress)
                finally:
                    await core.close()


async def run_training(plan: Plan) -> TrainingResult:
    """After a learner's death it starts again from the run folder, just as the same command would.

    So it does when any actor dies during the start: Ray places actors on a dead node until it misses its heartbeats.
    """
    config = plan.config
    began = time.monotonic()
    resumes_from: Counter[int] = Counter()
    while True:
        try:
            with open_run_folder(config.run.folder, config, plan.train_tasks, plan.skipped) as folder:
                set_aside = await _attempt(plan, folder)
            break
        except ActorLostError as error:
            resumes_from[folder.step] += 1
            if not config.checkpoint.enabled or resumes_from[folder.step] > config.checkpoint.resumes:
                raise
            log.warning("The run goes back to its last checkpoint, as %s", error)
    held_out = [row.get("eval/scores") for row in read_lines(folder.path / "metrics.jsonl") if "eval/excluded" in row]
    return TrainingResult(
        steps=config.run.steps,
        run_dir=str(folder.path),
        model=str(folder.model(config.run.steps)),
        held_out_before=held_out[0] if held_out else None,
        held_out_after=held_out[-1] if held_out else None,
        set_aside=set_aside,
        seconds=time.monotonic() - began,
    )


async def _attempt(plan: Plan, folder: RunFolder) -> dict[str, str]:
    """Returns the tasks that were set aside."""
    config = plan.config
    if folder.resumed and _is_complete(plan, folder):
        log.info("%s is already trained to step %d. Raise --run.steps to go on.", folder.path, folder.step)
        return dict(folder.resumed.state["scheduler"]["set_aside"])
    sampler = sampler_for(plan, plan.train_tasks, filters=config.grpo.active_sampling)
    write_task_list(folder.path, plan.train_tasks, plan.highest_rewards)
    _announce_training(plan, folder)
    with ExitStack() as stack:
        sinks: list[Sink] = [lambda row: folder.metrics.write([row])]
        if config.wandb.enabled:
            wandb = WandbSink(config.wandb, folder.path, folder.run_id, config.run.name, config.shareable())
            stack.enter_context(closing(wandb))
            sinks.append(wandb.send)
        async with started(plan, folder) as runtime:
            return await _train(plan, folder, runtime, sampler, [*sinks, runtime.progress.add])


async def _train(
    plan: Plan, folder: RunFolder, runtime: Runtime, sampler: TaskSampler, sinks: list[Sink]
) -> dict[str, str]:
    config = plan.config
    fleet = runtime.fleet
    watchdog = runtime.watchdog
    feed = BatchFeed(plan, runtime.core, sampler, folder)
    evaluator = Evaluator(plan, folder, fleet, runtime.core, watchdog)
    metrics = Metrics(fleet.pools.by_environment, fleet.take_metrics, watchdog, sinks)
    if folder.resumed:
        metrics.restore(folder.resumed.state["metrics"])
    saver = Saver(plan, folder, fleet, feed, metrics, watchdog)
    async with saver:
        await Loop(config, folder, fleet, feed, evaluator, saver, metrics, watchdog).run()
    if not metrics.steps_with_signal:
        log.warning("Nothing was learned: in every group all episodes got the same reward. Try `sandloop check`.")
    return feed.scheduler.health.set_aside


def _is_complete(plan: Plan, folder: RunFolder) -> bool:
    last = plan.config.run.steps
    is_evaluated = not plan.eval_tasks or folder.episodes.was_evaluated(last)
    return folder.step == last and folder.model(last).exists() and is_evaluated


def _announce_training(plan: Plan, folder: RunFolder) -> None:
    config = plan.config
    tasks = tasks_in_words(len(plan.train_tasks), config)
    log.info("Training %s on %s, with %d held out, in %s.", config.model.name, tasks, len(plan.eval_tasks), folder.path)
    log.info("%s", disk_forecast(plan, folder.step))
    if config.eval.every and config.eval.held_out_share and not plan.eval_tasks:
        why = "No held-out task can run" if plan.skipped else "There are too few tasks to hold any out"
        log.info("%s. To evaluate all the same, set eval.path or eval.held_out_share.", why)
    if folder.step:
        log.info("Resuming after step %d.", folder.step)


def tasks_in_words(count: int, config: Config) -> str:
    environments = " and ".join(name or part.env.kind for name, part in config.parts().items())
    if ":" in environments:
        return f"{counted(count, 'task')} for {environments}"
    return counted(count, f"{environments} task")
