"""What a Harbor task adds to a task folder: `task.toml`, `environment/` and `steps/`.

A task's id is its folder's name, and `[metadata]` becomes `Task.data`. It starts in `environment.workdir`, else in the
image's folder, else in `/app`. With an image and no Dockerfile, all of `environment/` is copied there. All set-up runs
as the agent's user, who must be able to write there. A user that the task does not name is the image's under
`bubblewrap` and `docker`, and otherwise the service's. Outside `bubblewrap`, any but root needs `setpriv` in the image.

`storage_mb` is a limit under `bubblewrap` and a request to Kubernetes under `opensandbox`. A container with less free
space ends as `create_failed`, so that a full machine never costs the model a reward.

A separate verifier gets the artifacts and `/logs/artifacts` at the same paths, after the commands of
`[[verifier.collect]]` have run. It uses the task's image and is sent `tests/`. An image of its own, from
`verifier.environment.docker_image` or `tests/Dockerfile`, must hold `/tests/test.sh` instead.

A step's `tests/` are laid over the task's. Its `workdir/` is copied to the start folder, and then a `setup.sh` in it
and the step's healthcheck run. Its `min_reward` is a number, or a table of keys of `reward.json`.
"""

import json
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Artifact, Build, Healthcheck, Hook, Message, Need, Step, Task, Verifier
from sandloop.orchestrator.tasks import harbor_limits
from sandloop.orchestrator.tasks.file_tree import FileTree, LazyFiles
from sandloop.orchestrator.tasks.harbor_context import BuildContext, inside
from sandloop.orchestrator.tasks.harbor_dockerfile import WithoutBuilder, apply_without_builder
from sandloop.orchestrator.tasks.harbor_schema import HealthcheckTable, StepTable, TaskFile, Variables, read_task_file
from sandloop.orchestrator.tasks.text import decode_text, image_name

DOCKERFILE = "environment/Dockerfile"
_ALWAYS_AN_ARTIFACT = "/logs/artifacts"
_LOG_FOLDERS = ("/logs/agent", _ALWAYS_AN_ARTIFACT)
_REFERENCE = re.compile(r"\$\{\w+(?::-([^}]*))?\}")
# Benchmarks open an instruction with a marker by which to find it in training data. Harbor never shows it.
_CANARY = re.compile(r"(?:<!--.*canary.*-->|#.*canary.*)", re.IGNORECASE)


def apply_harbor(task: Task, files: FileTree, tree: FileTree, where: str) -> Task:
    """`task` and `files` are what the folder would give without its `task.toml`."""
    folder = _HarborFolder(tree, where)
    file = folder.file
    environment = file.environment
    image = image_name(environment.docker_image, f"{where}/task.toml: environment.docker_image") or task.image
    build = Build(BuildContext(folder.context), environment.build_timeout_sec) if DOCKERFILE in tree else None
    has_image = bool(image or build)
    dockerfile = folder.dockerfile()
    steps = tuple(map(folder.step, file.steps))
    verifier = None if steps else folder.verifier(None)
    unsupported = _once(harbor_limits.unsupported(file, tree, has_image, bool(dockerfile.entrypoint)))
    verifiers = [one for one in (verifier, *(step.verifier for step in steps)) if one]
    needs = set(task.needs)
    if has_image:
        needs.add(Need.IMAGE)
    if steps or verifiers:
        needs.add(Need.PRIVATE_PATHS)
    if unsupported:
        needs.add(Need.UNSUPPORTED)
    offline = harbor_limits.agents_networks(file) != {"public"}
    return replace(
        task,
        messages=steps[0].messages if steps else _without_canary(task.messages, f"{where}: instruction.md"),
        files=LazyFiles(_sent(files, folder.context, dockerfile, is_prebuilt=bool(image and not build))),
        image=image,
        build=None if image else build,
        needs=frozenset(needs),
        unsupported=unsupported,
        ignored=_once(harbor_limits.ignored(file, tree)),
        only_in_image=_only_in_image(file, image, dockerfile),
        workdir=environment.workdir.strip() or dockerfile.workdir or "/app",
        starts_in_image_folder=not environment.workdir.strip(),
        folders=(*_LOG_FOLDERS, environment.workdir.strip()) if environment.workdir.strip() else _LOG_FOLDERS,
        variables=_variables(environment.env),
        grader_variables=_variables(file.verifier.env),
        solution_variables=_variables(file.solution.env),
        time_limit=file.agent.timeout_sec,
        grader_timeout=file.verifier.timeout_sec,
        cpus=environment.cpus,
        memory=environment.memory_bytes,
        disk=environment.storage_bytes,
        offline=offline,
        asks_for_network=(has_image and not offline) or environment.allow_internet is True,
        user=file.agent.user,
        grader_user=file.verifier.user,
        needs_image_user=has_image,
        entrypoint=dockerfile.entrypoint,
        healthcheck=_healthcheck(environment.healthcheck),
        hooks=folder.hooks(None),
        verifier=verifier,
        steps=steps,
        step_reward=file.multi_step_reward_strategy,
        data=json.loads(json.dumps(file.metadata, default=str)),  # TOML has dates, and JSON has none.
    )


class _HarborFolder:
    """Reads the parts of one task that take both its `task.toml` and its other files."""

    def __init__(self, tree: FileTree, where: str) -> None:
        self._tree = tree
        self._where = where
        self.file = read_task_file(tree["task.toml"].read(), f"{where}/task.toml")
        self.context = inside(tree, "environment")

    def _text(self, path: str) -> str:
        return decode_text(self._tree[path].read(), f"{self._where}/{path}") if path in self._tree else ""

    def dockerfile(self) -> WithoutBuilder:
        return apply_without_builder(self._text(DOCKERFILE), self.context)

    def hooks(self, step: StepTable | None) -> tuple[Hook, ...]:
        tables = self.file.verifier.collect + (step.verifier.collect if step else [])
        return tuple(Hook(table.command, table.timeout_sec) for table in tables)

    def step(self, table: StepTable) -> Step:
        file = self.file
        folder = f"steps/{table.name}"
        instruction = ({"role": "user", "content": self._text(f"{folder}/instruction.md").strip()},)
        files = _under("tests", inside(self._tree, "tests") | inside(self._tree, f"{folder}/tests"))
        files |= _under("solution", inside(self._tree, f"{folder}/solution") or inside(self._tree, "solution"))
        files |= _under("seeds", inside(self._tree, f"{folder}/workdir"))
        if "seeds/setup.sh" in files:
            files["setup.sh"] = files.pop("seeds/setup.sh")
        least = table.min_reward
        return Step(
            name=table.name,
            messages=_without_canary(instruction, f"{self._where}: {folder}/instruction.md"),
            files=LazyFiles(files),
            min_reward={"reward": least} if isinstance(least, float) else least or {},
            time_limit=table.agent.timeout_sec or file.agent.timeout_sec,
            grader_timeout=table.verifier.timeout_sec or file.verifier.timeout_sec,
            grader_variables=_variables(file.verifier.env | table.verifier.env),
            healthcheck=_healthcheck(table.healthcheck),
            hooks=self.hooks(table),
            verifier=self.verifier(table),
        )

    def verifier(self, step: StepTable | None) -> Verifier | None:
        file = self.file
        if not file.is_separate(step):
            return None
        environment = file.verifier_environment(step)
        own = step.verifier if step else file.verifier
        artifacts = {_ALWAYS_AN_ARTIFACT: Artifact(_ALWAYS_AN_ARTIFACT)}
        for table in file.artifacts + (step.artifacts if step else []):
            path = posixpath.normpath("/" + table.source.lstrip("/"))
            artifacts[path] = Artifact(path, tuple(table.exclude))
        source = self._verifiers_image(step, environment.build_timeout_sec)
        return Verifier(
            artifacts=tuple(artifacts.values()),
            image=source if isinstance(source, str) else None,
            build=source if isinstance(source, Build) else None,
            workdir=environment.workdir.strip() or None,
            variables=_variables(environment.env),
            healthcheck=_healthcheck(environment.healthcheck),
            cpus=environment.cpus,
            memory=environment.memory_bytes,
            disk=environment.storage_bytes,
            offline=(own.network_mode or file.verifier.network_mode or environment.network) != "public",
            user=own.user or file.verifier.user,
        )

    def _verifiers_image(self, step: StepTable | None, timeout: float | None) -> str | Build | None:
        """A step's own goes before the task's, and a name before a Dockerfile among the tests."""
        places = [(step.verifier, f"steps/{step.name}/tests")] if step else []
        for table, tests in [*places, (self.file.verifier, "tests")]:
            named = table.environment.docker_image if table.environment else ""
            if named.strip():
                return image_name(named, f"{self._where}/task.toml: verifier.environment.docker_image")
            if f"{tests}/Dockerfile" in self._tree:
                return Build(BuildContext(inside(self._tree, tests)), timeout)
        return None


def _sent(files: FileTree, context: FileTree, dockerfile: WithoutBuilder, is_prebuilt: bool) -> FileTree:
    if is_prebuilt:
        return _under("seeds", {path: one for path, one in context.items() if not path.startswith("seeds/")}) | files
    if any(source.partition("/")[0] in ("seeds", ".") for source in dockerfile.sources):
        # The build has put them in place, and may have changed them since.
        files = {path: one for path, one in files.items() if not path.startswith("seeds/")}
    return files | dockerfile.copied


def _only_in_image(file: TaskFile, image: str | None, dockerfile: WithoutBuilder) -> tuple[str, ...]:
    lost = [f"the Dockerfile's {keyword}" for keyword in dockerfile.dropped]
    if image:
        lost.append("all that is in docker_image")
    if not (harbor_limits.is_root(file.agent.user) and harbor_limits.is_root(file.verifier.user)):
        lost.append("the users in task.toml")
    return _once(lost)


def _once(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _under(folder: str, tree: FileTree) -> FileTree:
    return {f"{folder}/{path}": stored for path, stored in tree.items()}


def _without_canary(messages: tuple[Message, ...], what: str) -> tuple[Message, ...]:
    *earlier, last = messages
    if not isinstance(last["content"], str):
        return messages
    lines = last["content"].split("\n")
    while lines and _CANARY.fullmatch(lines[0].strip()):
        del lines[0]
    text = "\n".join(lines).strip()
    if not text:
        raise BadInputError(f"{what} is missing or empty.")
    return (*earlier, {**last, "content": text})


def _healthcheck(table: HealthcheckTable | None) -> Healthcheck | None:
    if table is None:
        return None
    return Healthcheck(
        command=table.command,
        timeout=table.timeout_sec,
        interval=table.interval_sec,
        retries=table.retries,
        start_period=table.start_period_sec,
        start_interval=table.start_interval_sec,
    )


def _variables(table: Variables) -> dict[str, str]:
    """Harbor fills `${NAME}` from the user's environment, which would hand a task any secret that it names."""
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in table.items()}
    return {name: _REFERENCE.sub(lambda match: match[1] or "", text) for name, text in texts.items()}
