"""tmax and Harbor task folders, as tasks of the terminal environment."""

import posixpath
from dataclasses import dataclass, replace

from actors.envs.terminal_grader import TEST_SCRIPT
from actors.errors import BadInputError
from actors.records import Message, Need, Task
from orchestrator.tasks.file_tree import FileTree, LazyFiles
from orchestrator.tasks.harbor import apply_harbor
from orchestrator.tasks.rows import too_large
from orchestrator.tasks.settings import TaskSettings
from orchestrator.tasks.text import decode_text, runnable

INSTRUCTION = "instruction.md"
MARKERS = (INSTRUCTION, "task.toml", TEST_SCRIPT)


@dataclass(frozen=True, slots=True)
class TaskFolder:
    name: str
    where: str
    tree: FileTree

    def text(self, path: str) -> str:
        return decode_text(self.tree[path].read(), f"{self.where}/{path}").strip() if path in self.tree else ""


def find_task_folders(tree: FileTree, where: str, name: str) -> list[TaskFolder]:
    """The outermost folders that look like tasks, at any depth. `name` is that of the tree's own root."""
    roots = {path[: -len(m)] for path in tree for m in MARKERS if path == m or path.endswith("/" + m)}
    found: dict[str, FileTree] = {}
    for path, stored in tree.items():
        end = 0
        while path[:end] not in roots and (end := path.find("/", end) + 1):
            pass
        if path[:end] in roots:
            found.setdefault(path[:end], {})[path[end:]] = stored
    return [
        TaskFolder(posixpath.basename(root[:-1]) or name, f"{where}/{root}".rstrip("/"), files)
        for root, files in sorted(found.items())
    ]


def folder_task(folder: TaskFolder, settings: TaskSettings, messages: tuple[Message, ...] = ()) -> Task:
    if sum(stored.size for stored in folder.tree.values()) > settings.max_task_size:
        raise too_large(folder.where, settings.max_task_size, "max_task_size")
    if not messages:
        if not (instruction := folder.text(INSTRUCTION)):
            raise BadInputError(f"{folder.where}: {INSTRUCTION} is missing or empty.")
        messages = ({"role": "user", "content": instruction},)
    files = {
        path.removeprefix("environment/"): stored
        for path, stored in folder.tree.items()
        if path.startswith(("tests/", "solution/", "environment/seeds/")) or path == "setup.sh"
    }
    image = folder.text("image.txt") or None
    needs = {Need.IMAGE} if image else set()
    # Tests that find their folders through these variables can run on any backend.
    if TEST_SCRIPT in files and b"SANDLOOP_VERIFIER" not in runnable(TEST_SCRIPT, files[TEST_SCRIPT].read()):
        needs.add(Need.PRIVATE_PATHS)
    task = Task(folder.name, "terminal", messages, image=image, needs=frozenset(needs))
    if "task.toml" in folder.tree:
        task, copied = apply_harbor(task, folder.tree, folder.where)
        files |= copied
    return replace(task, files=LazyFiles(files))
