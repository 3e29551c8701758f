"""`train`, `evaluate` and `RolloutService`. Ray is imported only once the input has passed every check that it can."""

import asyncio
import itertools
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.plugins import require_extra
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.backends import check_backend
from sandloop.orchestrator.cluster.signals import run_until_signalled
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan, plan_evaluation, plan_service, plan_training, refuse_unknown_model
from sandloop.orchestrator.config.quantised import refuse_quantised_model
from sandloop.orchestrator.config.ray_environment import (
    joins_a_cluster,
    prepare_ray_environment,
    refuse_a_replica_without_its_cluster,
)
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Group
from sandloop.orchestrator.rollouts.own_sampler import sampler_for
from sandloop.orchestrator.store.identity import refuse_other_experiment, refuse_unusable_folder
from sandloop.orchestrator.training.results import EvaluationResult, TrainingResult

if TYPE_CHECKING:
    from sandloop.orchestrator.rollouts.service import ServiceSession

log = logging.getLogger("sandloop")
T = TypeVar("T")


def train(config: Config) -> TrainingResult:
    """Raises `BadInputError`, `RunError`, or `KeyboardInterrupt` once everything is cleaned up."""
    plan = plan_training(config)
    refuse_unusable_folder(config.run.folder)
    refuse_other_experiment(config.run.folder, plan.config)
    prepare_for_ray(plan)
    from sandloop.orchestrator.training.attempt import run_training

    return run_until_signalled(run_training(plan))


def evaluate(config: Config) -> EvaluationResult:
    """Raises what `train` raises. An evaluation that lost too many episodes has no `mean_reward`."""
    plan = plan_evaluation(config)
    prepare_for_ray(plan)
    from sandloop.orchestrator.training.eval_run import run_evaluation

    return run_until_signalled(run_evaluation(plan))


def prepare_for_ray(plan: Plan) -> None:
    """The checks that need the network or this machine's programs, and so are not part of a dry run."""
    refuse_a_replica_without_its_cluster()
    if plan.config.wandb.enabled:
        require_extra("wandb.enabled", "wandb")
    if not joins_a_cluster():
        if plan.config.engine.traits.extra:
            require_extra("engine.kind", plan.config.engine.traits.extra)
        if plan.train_tasks and plan.config.learner.lora_rank:
            require_extra("learner.lora_rank", "lora", "peft")
        for name, part in plan.config.parts().items():
            run_until_signalled(check_backend(part.sandbox, plan.tasks_of(name)))
    if plan.config.engine.traits.has_tokens:
        refuse_unknown_model(plan.config.model)
    if plan.train_tasks:
        refuse_quantised_model(plan.config.model)
    if plan.skipped:
        log.warning("%s\nThe run folder's skipped.jsonl lists them all.", "\n".join(plan.skipped_in_words()))
    prepare_ray_environment()


class _SessionThread:
    """Holds a `ServiceSession` open, on a thread with an event loop of its own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._thread = threading.Thread(target=self._run, name="sandloop", daemon=True)
        self._holder: futures.Future[asyncio.Task[Any] | None] = futures.Future()
        """The task that holds the session, or None if the thread failed before it had one."""
        self._session: futures.Future[ServiceSession] = futures.Future()

    @property
    def session(self) -> "ServiceSession":
        return self._session.result()

    def start(self) -> None:
        self._thread.start()
        try:
            self._session.result()
        except BaseException:
            self.stop()
            raise

    def _run(self) -> None:
        try:
            prepare_for_ray(self._plan)
            asyncio.run(self._hold())
        except BaseException as error:
            if not self._session.done():
                self._session.set_exception(error)
            elif not isinstance(error, asyncio.CancelledError):
                log.exception("The rollout service did not end cleanly.")
        finally:
            if not self._holder.done():
                self._holder.set_result(None)

    async def _hold(self) -> None:
        from sandloop.orchestrator.rollouts.service import open_session

        self._holder.set_result(asyncio.current_task())
        async with open_session(self._plan) as session:
            self._session.set_result(session)
            await asyncio.Event().wait()

    def submit(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        holder = self._holder.result()
        assert holder is not None
        return asyncio.run_coroutine_threadsafe(work, holder.get_loop())

    def stop(self) -> None:
        holder = self._holder.result()
        if holder and not holder.done():
            holder.get_loop().call_soon_threadsafe(holder.cancel)
        self._thread.join()


class RolloutService:
    """Rollouts for a trainer of your own: the pools and the engines, with no learner, behind blocking calls.

    Use it in a `with` block. Episodes go on running, on a thread of its own, while the caller trains.
    """

    config: Config
    tasks: list[Task]

    def __init__(self, config: Config) -> None:
        self._plan = plan_service(config)
        self.config = self._plan.config
        self.tasks = self._plan.eval_tasks
        self._sampler = sampler_for(self._plan, self.tasks, filters=False)
        self._thread: _SessionThread | None = None

    def __enter__(self) -> Self:
        thread = _SessionThread(self._plan)
        thread.start()
        self._thread = thread
        return self

    def __exit__(self, *_: object) -> None:
        """Destroys every sandbox, and ends every process that it started."""
        thread = self._thread
        self._thread = None
        if thread:
            thread.stop()

    def run(self, tasks: Sequence[Task], samples: int | None = None, temperature: float | None = None) -> list[Group]:
        """A group for each of these tasks, in their order."""
        tasks = list(tasks)
        for task in tasks:
            if task.environment not in self.config.weights():
                raise BadInputError(
                    f"Task {task.id} is for the environment {task.environment!r}, which this run lacks."
                )
        finished = self._finished(tasks, samples, temperature, at_once=len(tasks))
        return [Group.of(group) for group in sorted(finished, key=lambda group: group.order.number)]

    def groups(self, count: int | None = None) -> Iterator[Group]:
        """Groups of the run's tasks as they finish, epoch after epoch, or as `grpo.sampler` draws them.

        As in training, `grpo.prompts_per_step` times `grpo.async_steps + 1` are under way. None is filtered.
        """
        grpo = self.config.grpo
        endless = iter(lambda: self._sampler.draw(set_aside=()), None)
        at_once = grpo.prompts_per_step * (grpo.async_steps + 1)
        for group in self._finished(itertools.islice(endless, count), None, None, at_once):
            self._wait(_call(self._sampler.observe, group))
            yield Group.of(group)

    def load_weights(self, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> int:
        """Takes a model's `named_parameters()` or `state_dict()`, and returns the version that later tokens carry.

        With the `server` engine, load them into the server yourself, and then call this with none.
        """
        session = self._running().session
        buckets = session.share_tensors(tensors.items() if isinstance(tensors, Mapping) else tensors)
        takes = self.config.engine.traits.weights
        if (takes == "tensors" and not buckets) or (takes == "external" and buckets):
            raise BadInputError("load_weights: the server engine takes no tensors, and any other needs them all.")
        version = self._wait(session.load_weights(buckets))
        self._wait(_call(self._sampler.advance, version))
        return version

    def _running(self) -> _SessionThread:
        if not self._thread:
            raise RunError("The rollout service is not running. Use it in a `with` block.")
        return self._thread

    def _finished(
        self, tasks: Iterable[Task], samples: int | None, temperature: float | None, at_once: int
    ) -> Iterator[FinishedGroup]:
        thread = self._running()
        samples = samples or self.config.grpo.samples_per_prompt
        if temperature is None:
            temperature = self.config.rollout.temperature
        stream = thread.session.stream(tasks, samples, temperature, at_once)
        try:
            while group := self._wait(_next_of(stream)):
                yield group
        finally:
            if thread is self._thread:  # Otherwise the session has ended, and its groups with it.
                thread.submit(_close(stream))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            thread = self._running()
        except RunError:
            work.close()  # Or Python would warn that it was never awaited.
            raise
        future = thread.submit(work)
        try:
            while not futures.wait([future], self.config.watchdog.report_interval).done:
                log.warning("Still waiting for rollouts: %s.", thread.session.describe())
            return future.result()
        finally:
            future.cancel()


async def _next_of(stream: AsyncGenerator[FinishedGroup]) -> FinishedGroup | None:
    """A coroutine, so that `anext` runs on the session's thread. It ties the stream to that thread's event loop."""
    return await anext(stream, None)


async def _close(stream: AsyncGenerator[FinishedGroup]) -> None:
    await stream.aclose()


async def _call(function: Callable[[T], None], argument: T) -> None:
    """The sampler is drawn from on the session's thread, so its other calls go there too."""
    function(argument)
