"""From `tasks.path` to tasks: recognises the source and the format.

A repeated id gets the suffix `#2`, `#3` and so on. Letter case does not matter in file endings, column names, roles,
the keys of `task.toml` or a task folder's standard names. A packed task's id is its folder's name, or the archive's if
it lies at the root.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Task
from sandloop.orchestrator.tasks.archives import ARCHIVE_SUFFIXES, Unpacker, is_archive
from sandloop.orchestrator.tasks.builtin import BUILT_IN
from sandloop.orchestrator.tasks.choosing import Found, choose
from sandloop.orchestrator.tasks.file_tree import index_folder
from sandloop.orchestrator.tasks.harbor import DOCKERFILE
from sandloop.orchestrator.tasks.hub import (
    HUB_NAME,
    TASK_DATA,
    TASK_FILE_SUFFIXES,
    choose_files,
    download_dataset,
    download_task_data,
)
from sandloop.orchestrator.tasks.row_files import read_rows
from sandloop.orchestrator.tasks.row_formats import RowSource, row_task
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.spool import Spool
from sandloop.orchestrator.tasks.stored_tasks import renamed, stored
from sandloop.orchestrator.tasks.task_folders import MARKER, TaskFolder, folder_task
from sandloop.orchestrator.tasks.terminal_bench import refuse_classic, task_folders_in

log = logging.getLogger("sandloop")

BUILT_IN_PREFIX = "builtin:"
COPY_MARK = "#"
_NO_TASK_FOLDERS = "holds no task folders, which have an instruction.md. Unpack any rows or archives in it first."


def load_tasks(settings: TaskSettings, plain_rows: bool = False) -> list[Task]:
    """With `plain_rows`, a row of no known format is a task too."""
    copies: Counter[str] = Counter()
    try:
        tasks = choose(_with_unique_ids(_read(settings, plain_rows), copies, settings.path), settings)
    except OSError as error:
        raise BadInputError(f"{error.filename or settings.path}: {error.strerror or error}.") from None
    repeated = [task_id for task_id, count in copies.items() if count > 1]
    if repeated:
        first = repeated[0]
        message = "%s: %d task ids occur more than once; the second %s is now %s#2."
        log.warning(message, settings.path, len(repeated), first, first)
    return tasks


def own_held_out_tasks(settings: TaskSettings) -> list[Task]:
    """Only the built-in tasks come with a held-out set."""
    if not settings.path.startswith(BUILT_IN_PREFIX):
        return []
    return choose(_built_in(settings.path, held_out=True), settings, must_match=False)


def _with_unique_ids(found: Iterable[Found], copies: Counter[str], where: str) -> Iterator[Found]:
    """Counts each id in `copies`, and refuses a source that is empty."""
    for one in found:
        task = one.task
        copies[task.id] += 1
        while copies[task.id] > 1:
            task = renamed(task, f"{task.id}{COPY_MARK}{copies[task.id]}")
            copies[task.id] += 1
        yield Found(task, one.data)
    if not copies:
        why = " It has no instruction.md, no file of rows and no archive." if os.path.isdir(where) else ""
        raise BadInputError(f"{where}: holds no tasks.{why}")


def _built_in(name: str, held_out: bool) -> Iterator[Found]:
    generate = BUILT_IN.get(name.removeprefix(BUILT_IN_PREFIX))
    if not generate:
        raise BadInputError(f"{name}: the built-in tasks are {', '.join(BUILT_IN_PREFIX + key for key in BUILT_IN)}.")
    return (Found(task, task.data) for task in generate(held_out))


def is_on_the_hub(name: str) -> bool:
    is_file = name.lower().endswith(TASK_FILE_SUFFIXES)
    return bool(HUB_NAME.fullmatch(name)) and not is_file and not Path(name).parent.exists()


def _read(settings: TaskSettings, plain: bool) -> Iterator[Found]:
    name = settings.path
    path = Path(os.path.expanduser(settings.path))
    if name.startswith(BUILT_IN_PREFIX):
        return _built_in(name, held_out=False)
    if path.is_file() and not is_archive(path, settings):
        return _read_row_files([path], _task_data_near(path), settings, plain)
    if path.is_file():
        return _folder_tasks(_task_folders(path, settings), settings)
    if path.exists():
        return _read_folder(path, settings, plain)
    if is_on_the_hub(name):
        files, data = download_dataset(name, settings)
        return _read_dataset(files, data, settings, plain)
    hint = "" if path.is_absolute() else f" Paths to tasks start at the current folder, {Path.cwd()}."
    raise BadInputError(f"{name}: no such file or folder.{hint}")


def _task_data_near(rows: Path) -> Path | None:
    places = (folder / name for folder in rows.absolute().parents[:2] for name in (TASK_DATA, "task-data"))
    return next(filter(Path.exists, places), None)


def _task_folders(path: Path, settings: TaskSettings) -> list[TaskFolder]:
    """Of a folder or an archive."""
    tree = index_folder(path) if path.is_dir() else Unpacker(settings).index_file(path)
    found = task_folders_in(tree, str(path), path.resolve().name if path.is_dir() else path.name.split(".")[0])
    if not found:
        raise BadInputError(f"{path}: {_NO_TASK_FOLDERS}")
    inside = tuple(f"{folder.where}/" for folder in found)
    archives = [f"{path}/{name}" for name in tree if name.lower().endswith(ARCHIVE_SUFFIXES)]
    unread = [name for name in archives if not name.startswith(inside)]
    if unread:
        log.warning("Archives beside task folders are not read: %s has %d, such as %s.", path, len(unread), unread[0])
    return found


def _folder_tasks(folders: Iterable[TaskFolder], settings: TaskSettings) -> Iterator[Found]:
    unbuilt = []
    for folder in folders:
        task = folder_task(folder, settings)
        if DOCKERFILE in folder.tree and not (task.image or task.build):
            unbuilt.append(folder.where)
        yield Found(task, task.data)
    if unbuilt:
        others = f" The same goes for {len(unbuilt) - 1:,} more." if len(unbuilt) > 1 else ""
        message = "%s: its Dockerfile is not built, since it has no task.toml. Add one, which may be empty.%s"
        log.warning(message, unbuilt[0], others)


def _read_folder(path: Path, settings: TaskSettings, plain: bool) -> Iterator[Found]:
    is_tmax = (path / TASK_DATA).exists() or (path / "task-data").is_dir()
    if (not is_tmax and _holds_tasks(path)) or _links_tasks(path):
        return _folder_tasks(_task_folders(path, settings), settings)
    names = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    names = {name for name in names if not name.startswith("task-data/")}
    refuse_classic(names, str(path))
    files = [path / name for name in choose_files(list(names), str(path), settings, is_tmax)]
    return _read_dataset(files, _task_data_near(path / "rows") if is_tmax else None, settings, plain)


def _holds_tasks(folder: Path) -> bool:
    return any(MARKER.search(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)


def _links_tasks(folder: Path) -> bool:
    """`os.walk` does not follow links."""
    links = filter(Path.is_symlink, folder.iterdir())
    return any(MARKER.search(str(path)) for link in links for pattern in ("*", "*/*") for path in link.glob(pattern))


def _read_dataset(files: list[Path], data: Path | None, settings: TaskSettings, plain: bool) -> Iterator[Found]:
    """Its files are all rows or all archives."""
    if data and not files:
        return _folder_tasks(_task_folders(data, settings), settings)
    if files and files[0].name.lower().endswith(ARCHIVE_SUFFIXES):
        return _folder_tasks(_folders_in_archives(files, settings), settings)
    return _read_row_files(files, data, settings, plain)


def _folders_in_archives(archives: list[Path], settings: TaskSettings) -> Iterator[TaskFolder]:
    """A task at an archive's root is named after the archive."""
    unpacker = Unpacker(settings)
    for archive in archives:
        suffix = next(suffix for suffix in ARCHIVE_SUFFIXES if archive.name.lower().endswith(suffix))
        found = task_folders_in(unpacker.index_file(archive), str(archive), archive.name[: -len(suffix)])
        if not found:
            log.warning("%s: left out, since it %s", archive, _NO_TASK_FOLDERS)
        yield from found


def _read_row_files(files: list[Path], data: Path | None, settings: TaskSettings, plain: bool) -> Iterator[Found]:
    """`data` holds the task folders that tmax rows name. It is read when the first such row needs it."""
    if settings.folders:
        data = Path(os.path.expanduser(settings.folders))

    @cache
    def folders(data: Path) -> dict[str, TaskFolder]:
        if settings.folders and is_on_the_hub(settings.folders):
            data = download_task_data(settings.folders)
        if not data.exists():
            raise BadInputError(f"tasks.folders: {data}: no such file or folder.")
        return {folder.name: folder for folder in _task_folders(data, settings)}

    source = RowSource(settings, plain, partial(folders, data) if data else None, Unpacker(settings))
    spool = Spool()
    for file in files:
        for row in read_rows(file, settings):
            task = row_task(row, source)
            yield Found(stored(task, spool), row.fields | dict(task.data))
