"""What a Harbor task adds to a task folder: `task.toml` and `environment/Dockerfile`."""

import fnmatch
import json
import os
import posixpath
import re
import shlex
from dataclasses import replace

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from actors.errors import BadInputError
from actors.records import Need, Task
from actors.settings import Size
from orchestrator.tasks.file_tree import FileTree
from orchestrator.tasks.text import decode_text, parse_toml

_DOCKERFILE = "environment/Dockerfile"
_REFERENCE = re.compile(r"\$\{\w+(?::-(.*))?\}")


class _Phase(BaseModel):
    timeout_sec: PositiveFloat | None = None
    env: dict[str, str | int | float] = {}


class _Environment(BaseModel):
    docker_image: str | None = None
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    memory: Size | None = None
    workdir: str | None = None
    env: dict[str, str | int | float] = {}
    allow_internet: bool | None = None
    network_mode: str | None = None


class _TaskFile(BaseModel):
    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    environment: _Environment = _Environment()
    steps: list[object] = []


def apply_harbor(task: Task, tree: FileTree, where: str) -> tuple[Task, FileTree]:
    """The task with its settings, and the files that its Dockerfile would copy, under `root/`."""
    try:
        file = _TaskFile.model_validate(parse_toml(tree["task.toml"].read(), f"{where}/task.toml"))
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInputError(f"{where}/task.toml: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    if file.steps:
        raise BadInputError(f"{where}/task.toml: tasks with [[steps]] are not supported.")
    environment = file.environment
    workdir, copied = _read_dockerfile(tree, where) if _DOCKERFILE in tree else (None, {})
    needs_image = bool(environment.docker_image) or _DOCKERFILE in tree
    return replace(
        task,
        image=environment.docker_image or task.image,
        needs=task.needs | {Need.IMAGE} if needs_image else task.needs,
        workdir=environment.workdir or workdir or "/app",
        variables=_variables(environment.env),
        grader_variables=_variables(file.verifier.env),
        time_limit=file.agent.timeout_sec,
        grader_timeout=file.verifier.timeout_sec,
        cpus=environment.cpus,
        memory=environment.memory_mb << 20 if environment.memory_mb else environment.memory,
        offline=environment.allow_internet is False or environment.network_mode not in (None, "public"),
    ), copied


def _variables(table: dict[str, str | int | float]) -> dict[str, str]:
    """Harbor fills `${NAME}` from the user's environment, which would hand a task any secret that it names."""
    return {name: _REFERENCE.sub(lambda match: match[1] or "", str(value)) for name, value in table.items()}


def _read_dockerfile(tree: FileTree, where: str) -> tuple[str | None, FileTree]:
    """Only WORKDIR and COPY, for running the task without its image."""
    workdir, copied = None, {}
    context = {
        path.removeprefix("environment/"): file for path, file in tree.items() if path.startswith("environment/")
    }
    for line in decode_text(tree[_DOCKERFILE].read(), f"{where}/{_DOCKERFILE}").replace("\\\n", " ").splitlines():
        keyword, _, rest = line.strip().partition(" ")
        if keyword.upper() not in ("WORKDIR", "COPY") or "--from=" in rest or "<<" in rest:
            continue
        try:
            words = json.loads(rest) if rest.lstrip().startswith("[") else shlex.split(rest)
            *sources, target = (word for word in words if not word.startswith("--"))
        except (ValueError, AttributeError):
            raise BadInputError(f"{where}/{_DOCKERFILE}: cannot read {line.strip()!r}.") from None
        place = posixpath.normpath(posixpath.join(workdir or "/", target))
        if keyword.upper() == "WORKDIR":
            workdir = place
        into_folder = target.endswith(("/", ".")) or place == workdir
        for source in map(os.path.normpath, sources):
            for path, file in context.items():
                if source == "." or path.startswith(source + "/"):
                    copied[f"root{posixpath.join(place, path.removeprefix(source + '/'))}"] = file
                elif fnmatch.fnmatchcase(path, source):
                    copied[f"root{posixpath.join(place, posixpath.basename(path)) if into_folder else place}"] = file
    return workdir, copied
