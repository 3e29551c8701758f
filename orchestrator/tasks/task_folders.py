"""tmax and Harbor task folders, and the tmax rows that name them, as tasks of the terminal environment.

Tests start where their agent did, with one exception that follows grpo_fast. If a task has no `task.toml`, uses the
fixed paths, and has an `image.txt` or a tmax row, its tests start in the image's working folder, or in `/` without one.
"""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from sandloop.actors.envs.grading.reading import TEST_SCRIPT
from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Message, Need, Task
from sandloop.orchestrator.tasks.file_tree import FileTree, LazyFiles
from sandloop.orchestrator.tasks.harbor import DOCKERFILE, apply_harbor
from sandloop.orchestrator.tasks.rows import Row, as_id
from sandloop.orchestrator.tasks.scripts import runnable
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.text import decode_text, image_name

INSTRUCTION = "instruction.md"
MARKER = re.compile(r"(?<![^/])(instruction\.md|task\.toml|tests/test\.sh)\Z", re.IGNORECASE)
"""The end of a path that makes the folder before it a task."""
_SENT = ("tests/", "solution/", "environment/seeds/")
_KNOWN = {
    name.lower(): name
    for name in (INSTRUCTION, "task.toml", "image.txt", "setup.sh", TEST_SCRIPT, "solution/solve.sh", DOCKERFILE)
}
_TURNS: TypeAdapter[int | None] = TypeAdapter(PositiveInt | None)


@dataclass(frozen=True, slots=True)
class TaskFolder:
    """One task's files, in a folder or an archive. `where` is its path, for messages."""

    name: str
    where: str
    tree: FileTree

    def text(self, path: str) -> str:
        return decode_text(self.tree[path].read(), f"{self.where}/{path}").strip() if path in self.tree else ""


def _usual_spelling(path: str) -> str:
    folder = next((name for name in (*_SENT, "environment/") if path.lower().startswith(name)), "")
    return _KNOWN.get(path.lower(), folder + path[len(folder) :])


def _in_any_case(files: FileTree) -> FileTree:
    """Windows and macOS find `setup.sh` in `Setup.SH`. A file keeps its own name too, which a script may use."""
    return {_usual_spelling(path): stored for path, stored in files.items()} | files


def _outermost_root(path: str, roots: set[str]) -> str | None:
    """Each root ends in a slash, but for the tree's own, which is empty."""
    prefix = ""
    for name in path.split("/"):
        if prefix in roots:
            return prefix
        prefix += f"{name}/"
    return None


def find_task_folders(tree: FileTree, where: str, name: str) -> list[TaskFolder]:
    """The outermost folders that look like tasks, at any depth. `name` is that of the tree's own root."""
    roots = {marker.string[: marker.start()] for marker in map(MARKER.search, tree) if marker}
    found: dict[str, FileTree] = {}
    for path, stored in tree.items():
        root = _outermost_root(path, roots)
        if root is not None:
            found.setdefault(root, {})[path.removeprefix(root)] = stored
    return [
        TaskFolder(posixpath.basename(root[:-1]) or name, f"{where}/{root}".rstrip("/"), _in_any_case(files))
        for root, files in sorted(found.items())
    ]


def folder_task(folder: TaskFolder, settings: TaskSettings, messages: tuple[Message, ...] = ()) -> Task:
    settings.refuse_above("max_task_size", sum(stored.size for stored in folder.tree.values()), folder.where)
    from_tmax_row = bool(messages)
    if not messages:
        instruction = folder.text(INSTRUCTION)
        # A Harbor task with steps has an instruction in each.
        if not instruction and "task.toml" not in folder.tree:
            raise BadInputError(f"{folder.where}: {INSTRUCTION} is missing or empty. Write the task's prompt in it.")
        messages = ({"role": "user", "content": instruction},)
    files = {
        path.removeprefix("environment/"): stored
        for path, stored in folder.tree.items()
        if path.startswith(_SENT) or path == "setup.sh"
    }
    image = image_name(folder.text("image.txt"), f"{folder.where}/image.txt")
    needs = {Need.IMAGE} if image else set()
    # Tests that find their folders through these variables can run on any backend.
    if TEST_SCRIPT in files and b"SANDLOOP_VERIFIER" not in runnable(TEST_SCRIPT, files[TEST_SCRIPT].read()):
        needs.add(Need.PRIVATE_PATHS)
    task = Task(folder.name, "terminal", messages, image=image, needs=frozenset(needs))
    if "task.toml" in folder.tree:
        return apply_harbor(task, files, folder.tree, folder.where)
    if Need.PRIVATE_PATHS in needs and (image or from_tmax_row):
        task = replace(task, graded_in_image_folder=True)
    return replace(task, files=LazyFiles(files))


def _env_config(row: Row) -> dict[str, Any]:
    """Its fields may also be those of the first entry in a list, `env_configs`."""
    config = row.nested("env_config") or {"env_configs": row.nested("env_configs")}
    if isinstance(config, list):
        config = {"env_configs": config}
    if not isinstance(config, dict):
        raise row.error('"env_config" must be an object')
    config = row.table(config)
    listed = config.get("env_configs")
    if isinstance(listed, list) and listed:
        config |= row.table(listed[0])
    return config


def tmax_task(row: Row, folders: Mapping[str, TaskFolder], settings: TaskSettings) -> Task:
    """The row gives the prompt, and names a task folder that holds the rest."""
    config = _env_config(row)
    messages = row.messages("messages")
    if not messages:
        raise row.error('"messages" is empty')
    task_id = as_id(config.get("task_id", row.fields.get("ground_truth", "")))
    if task_id not in folders:
        raise row.error(
            f"the task data has no folder for task {task_id!r}" if task_id else '"env_config" has no "task_id"'
        )
    try:
        max_turns = _TURNS.validate_python(config.get("max_steps"))
    except ValidationError:
        raise row.error(f'"max_steps" must be a whole number of at least 1, not {config["max_steps"]!r}') from None
    task = folder_task(folders[task_id], settings, messages)
    image = image_name(config.get("image", ""), f'{row.where}: "image"') or task.image
    needs = task.needs | {Need.IMAGE} if image else task.needs
    return replace(task, image=image, needs=needs, max_turns=max_turns)
