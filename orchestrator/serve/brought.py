"""Reads the task that a request brings, with the readers of task files.

It runs in an actor, so that a task which takes long to read, or much memory, holds up no other key's requests.
"""

import base64
import hashlib
import io
import pickle
import re
import resource
import tarfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import psutil

from sandloop.actors.errors import BadInputError
from sandloop.actors.images.wanted import images_of
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks.archives import Unpacker
from sandloop.orchestrator.tasks.row_formats import RowSource, row_task
from sandloop.orchestrator.tasks.rows import Row, tidied
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.stored_tasks import renamed
from sandloop.orchestrator.tasks.task_folders import folder_task
from sandloop.orchestrator.tasks.terminal_bench import task_folders_in
from sandloop.orchestrator.wire import BinaryFile, BroughtTask, canonical_json

_IMAGE_NAME = re.compile(r"[a-z0-9][\w.-]*(:\d+)?(/[a-z0-9][\w.-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?")
_MEMORY = 2 << 30


class TaskReader:
    """The part inside that actor."""

    def __init__(self) -> None:
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MEMORY, hard))

    async def read(
        self, brought: BroughtTask, environment: str, settings: TaskSettings, takes_plain_rows: bool
    ) -> tuple[Task, int]:
        """With the bytes that it takes in Ray's object store."""
        try:
            task = _task_of(brought, environment, settings, takes_plain_rows)
            size = _size_of(task, settings.max_task_size)
        except (RecursionError, MemoryError):
            raise BadInputError("task: it is nested too deeply, or takes too much memory to read.") from None
        for wanted in images_of(task):
            if wanted.name and not _IMAGE_NAME.fullmatch(wanted.name):
                raise BadInputError(f"task: {wanted.name!r:.200} is not the name of an image in a registry.")
        return task, size


def _task_of(brought: BroughtTask, environment: str, settings: TaskSettings, takes_plain_rows: bool) -> Task:
    if brought.files is None:
        row = Row(tidied(brought.row or {}, "task.row"), "task.row", "task")
        task = row_task(row, RowSource(settings, takes_plain_rows, None, Unpacker(settings)))
    else:
        task = _from_files(brought.files, settings)
    # Images are fetched by a task's id, so two different tasks must never share one.
    digest = hashlib.sha256(canonical_json(brought.model_dump())).hexdigest()[:16]
    prefix = f"{environment}/" if environment else ""
    return renamed(task, f"{prefix}{brought.id}@{digest}", environment)


def _size_of(task: Task, limit: int) -> int:
    """A Dockerfile or the steps can name one file many times."""
    size = len(pickle.dumps(task))
    if size > limit:
        raise BadInputError(f"task: with its copies of files it has {size:,} bytes, and the service allows {limit:,}.")
    return size


def _from_files(files: Mapping[str, str | BinaryFile], settings: TaskSettings) -> Task:
    """As an archive, whose reader refuses each path that leads out of it, and writes to no folder."""
    _refuse_files_as_folders(files)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        # The root goes first, or a file's name could pass for the mark of a compressed archive.
        for path, file in {"./": "", **files}.items():
            data = _contents(path, file)
            member = tarfile.TarInfo(path)
            member.size = len(data)
            member.type = tarfile.DIRTYPE if path.endswith("/") else tarfile.REGTYPE
            member.mode = _mode(path, file)
            tar.addfile(member, io.BytesIO(data))
    folders = task_folders_in(Unpacker(settings).index(archive, "task.files"), "task.files", "task")
    if len(folders) != 1:
        raise BadInputError(f"task.files: should be one task folder, with an instruction.md, and holds {len(folders)}.")
    return folder_task(folders[0], settings)


def _refuse_files_as_folders(files: Mapping[str, Any]) -> None:
    folders = {parent for path in files for parent in PurePosixPath(path).parents}
    folders |= {PurePosixPath(path) for path in files if path.endswith("/")}
    for path in files:
        if not path.endswith("/") and PurePosixPath(path) in folders:
            raise BadInputError(f"task.files: {path!r} is both a file and a folder.")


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
