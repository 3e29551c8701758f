"""The task of a request: one that the service has loaded, or one that the request brings."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from sandloop.actors.errors import ActorLostError, BadInputError, RunError
from sandloop.actors.log_tail import HEADING
from sandloop.actors.records import Task
from sandloop.actors.remote import Remote
from sandloop.actors.sandboxes.needs import Offer
from sandloop.orchestrator.config.plan import Plan, refuse_tasks_of_another_kind
from sandloop.orchestrator.config.ray_environment import joins_a_cluster
from sandloop.orchestrator.config.skipping import offer_of, unfit_for
from sandloop.orchestrator.serve.brought import TaskReader
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.store.digests import digest_of_task
from sandloop.orchestrator.wire import BroughtTask, Code, LoadedTask, RolloutRequest, Tasks

_READ_TIMEOUT = 50.0
# A task's files are in its build context, and again where its Dockerfile copies them.
_UNPACKED_OVER_SENT = 4


@dataclass(frozen=True, slots=True)
class RequestedTask:
    """A request's task, as it was when the request came."""

    task: Task
    digest: str | None
    """Of all its fields and files."""
    brought_size: int = 0


class TaskSource:
    """Finds the task of a request, or has it read. Each key has its own reader, which starts when it is needed."""

    def __init__(self, plan: Plan) -> None:
        self._config = plan.config
        self._parts = plan.config.parts()
        self._loaded = {task.id: task for task in plan.eval_tasks}
        self._skipped = {task.id: task.why for task in plan.skipped}
        self._offer = cache(self._ask_backend)
        self._readers: dict[str, Remote[TaskReader]] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def listing(self) -> Tasks:
        tasks = [LoadedTask(id=task.id, environment=task.environment) for task in self._loaded.values()]
        return Tasks(tasks=tasks, weights=self._config.weights())

    async def task_of(self, owner: str, request: RolloutRequest) -> RequestedTask:
        try:
            task, size = await self._brought(owner, request.task) if request.task else (self._named(request.task_id), 0)
        except BadInputError as error:
            raise RefusedError(Code.INVALID, str(error)) from None
        return RequestedTask(task, await asyncio.to_thread(digest_of_task, task), size)

    def _named(self, task_id: str | None) -> Task:
        if task_id in self._skipped:
            raise BadInputError(f"task_id: {task_id} {self._skipped[task_id]}.")
        if task_id not in self._loaded:
            raise RefusedError(
                Code.NOT_FOUND, f"task_id: the service has no task {task_id!r:.200}. GET /v1/tasks lists them."
            )
        return self._loaded[task_id]

    async def _brought(self, owner: str, brought: BroughtTask) -> tuple[Task, int]:
        environment = self._environment(brought.environment)
        part = self._parts[environment]
        async with self._turns[owner]:
            task, size = await self._read(owner, brought, environment)
            offer = await asyncio.to_thread(self._offer, environment)
        refuse_tasks_of_another_kind(part.env, [task])
        unfit = unfit_for(part, offer, [task])
        if unfit and not part.sandbox.ignore_needs:
            raise BadInputError(f"task: it {unfit[0].why}.")
        return task, size

    async def _read(self, owner: str, brought: BroughtTask, environment: str) -> tuple[Task, int]:
        part = self._parts[environment]
        largest = min(_UNPACKED_OVER_SENT * self._config.serve.max_request_size, part.tasks.max_task_size)
        settings = part.tasks.model_copy(update={"max_size": largest, "max_task_size": largest})
        for _ in range(2):  # The reader may have gone with its node.
            if owner not in self._readers:
                self._readers[owner] = Remote("task reader", f"{TaskReader.__module__}:TaskReader")
            reading = self._readers[owner].call(
                TaskReader.read, brought, environment, settings, part.env.takes_plain_rows
            )
            try:
                return await asyncio.wait_for(reading, _READ_TIMEOUT)
            except ActorLostError:
                del self._readers[owner]
            except TimeoutError:
                self._readers.pop(owner).kill()
                raise BadInputError(f"task: reading it took more than {_READ_TIMEOUT:g} s.") from None
            except RunError as error:
                cause = str(error).partition(HEADING)[0].splitlines()[-1]
                raise BadInputError(f"task: it cannot be read ({cause:.200}).") from None
        raise RefusedError(Code.UNAVAILABLE, "task: the process that read it has died twice.", 10)

    def _environment(self, name: str | None) -> str:
        if name is None and len(self._parts) == 1:
            return next(iter(self._parts))
        if name not in self._parts:
            known = f"Choose one of {', '.join(self._parts)}" if self._config.environments else "Leave it out"
            raise BadInputError(f"task.environment: it is not one of the service's [[environments]]. {known}.")
        return name

    def _ask_backend(self, environment: str) -> Offer:
        return offer_of(self._parts[environment], joins_a_cluster())

    def close(self) -> None:
        for reader in self._readers.values():
            reader.kill()
