"""The task of a request: one that the service has loaded, or one that the request brings."""

import asyncio
import base64
import hashlib
import io
import json
import pickle
import re
import tarfile
from collections.abc import Mapping
from functools import cache
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.actors.images.wanted import images_of
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.needs import Offer
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan, refuse_tasks_of_another_kind
from sandloop.orchestrator.config.ray_environment import joins_a_cluster
from sandloop.orchestrator.config.skipping import offer_of, unfit_for
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.tasks.archives import Unpacker
from sandloop.orchestrator.tasks.row_formats import RowSource, row_task
from sandloop.orchestrator.tasks.rows import Row, tidied
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.stored_tasks import renamed
from sandloop.orchestrator.tasks.task_folders import folder_task
from sandloop.orchestrator.tasks.terminal_bench import task_folders_in
from sandloop.orchestrator.wire import BinaryFile, BroughtTask, Code, LoadedTask, RolloutRequest, Tasks

_IMAGE_NAME = re.compile(r"[a-z0-9][\w.-]*(:\d+)?(/[a-z0-9][\w.-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?")


def canonical_json(value: Any) -> bytes:
    """The same for two bodies that differ only in their spacing, or in the order of their keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


class TaskSource:
    """Finds or reads the task of a request. A brought task goes through the readers of task files."""

    def __init__(self, plan: Plan) -> None:
        self._config = plan.config
        self._parts = plan.config.parts()
        self._loaded = {task.id: task for task in plan.eval_tasks}
        self._skipped = {task.id: task.why for task in plan.skipped}
        self._offer = cache(self._ask_backend)

    def listing(self) -> Tasks:
        tasks = [LoadedTask(id=task.id, environment=task.environment) for task in self._loaded.values()]
        return Tasks(tasks=tasks, weights=self._config.weights())

    async def task_of(self, request: RolloutRequest) -> tuple[Task, int]:
        """With the bytes that it will take in Ray's object store, if the request has brought it."""
        if request.task:
            try:
                task = await asyncio.to_thread(self._read, request.task)
                return task, len(await asyncio.to_thread(pickle.dumps, task))
            except BadInputError as error:
                raise RefusedError(Code.INVALID, str(error)) from None
        if request.task_id in self._skipped:
            raise RefusedError(Code.INVALID, f"task_id: {request.task_id} {self._skipped[request.task_id]}.")
        if request.task_id not in self._loaded:
            raise RefusedError(
                Code.NOT_FOUND, f"task_id: the service has no task {request.task_id!r:.200}. GET /v1/tasks lists them."
            )
        return self._loaded[request.task_id], 0

    def _read(self, brought: BroughtTask) -> Task:
        environment = self._environment(brought.environment)
        part = self._parts[environment]
        largest = min(self._config.serve.max_request_size, part.tasks.max_task_size)
        settings = part.tasks.model_copy(update={"max_size": largest, "max_task_size": largest})
        if brought.files is None:
            task = _from_row(brought.row or {}, settings, part)
        else:
            task = _from_files(brought.files, settings)
        # Images and a task's health are kept by its id, so two different tasks must never share one.
        digest = hashlib.sha256(canonical_json(brought.model_dump())).hexdigest()[:16]
        prefix = f"{environment}/" if environment else ""
        task = renamed(task, f"{prefix}{brought.id}@{digest}", environment)
        refuse_tasks_of_another_kind(part.env, [task])
        for wanted in images_of(task):
            if wanted.name and not _IMAGE_NAME.fullmatch(wanted.name):
                raise BadInputError(f"task: {wanted.name!r:.200} is not the name of an image in a registry.")
        unfit = unfit_for(part, self._offer(environment), [task])
        if unfit and not part.sandbox.ignore_needs:
            raise BadInputError(f"task: it {unfit[0].why}.")
        return task

    def _environment(self, name: str | None) -> str:
        if name is None and len(self._parts) == 1:
            return next(iter(self._parts))
        if name not in self._parts:
            known = f"Choose one of {', '.join(self._parts)}" if self._config.environments else "Leave it out"
            raise BadInputError(f"task.environment: it is not one of the service's [[environments]]. {known}.")
        return name

    def _ask_backend(self, environment: str) -> Offer:
        return offer_of(self._parts[environment], joins_a_cluster())


def _from_row(fields: dict[str, Any], settings: TaskSettings, part: Config) -> Task:
    row = Row(tidied(fields, "task.row"), "task.row", "task")
    return row_task(row, RowSource(settings, part.env.takes_plain_rows, None, Unpacker(settings)))


def _from_files(files: Mapping[str, str | BinaryFile], settings: TaskSettings) -> Task:
    """As an archive, whose reader refuses each path that leads out of it, and writes to no folder."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, file in files.items():
            data = _contents(path, file)
            member = tarfile.TarInfo(path)
            member.size = len(data)
            member.type = tarfile.DIRTYPE if path.endswith("/") else tarfile.REGTYPE
            member.mode = _mode(path, file)
            tar.addfile(member, io.BytesIO(data))
    folders = task_folders_in(Unpacker(settings).index(archive, "task.files"), "task.files", "task") if files else []
    if len(folders) != 1:
        raise BadInputError(f"task.files: should be one task folder, with an instruction.md, and holds {len(folders)}.")
    return folder_task(folders[0], settings)


def _mode(path: str, file: str | BinaryFile) -> int:
    if isinstance(file, BinaryFile) and file.mode is not None:
        return file.mode
    is_executable = isinstance(file, BinaryFile) and file.executable
    return 0o755 if is_executable or path.endswith("/") else 0o644


def _contents(path: str, file: str | BinaryFile) -> bytes:
    is_empty = not (file if isinstance(file, str) else file.base64)
    if "\0" in path or (path.endswith("/") and not is_empty):
        raise BadInputError(f"task.files: {path!r} is not the path of a file.")
    try:
        return file.encode() if isinstance(file, str) else base64.b64decode(file.base64, validate=True)
    except ValueError as error:
        raise BadInputError(f"task.files: {path!r} is neither text nor base64 ({error}).") from None
