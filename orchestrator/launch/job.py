"""A job: the run's name and folder, and one shell command that carries its config to the nodes.

Nothing here reads the tasks or the model, which only the nodes need to have.
"""

import os
import posixpath
import re
import shlex
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.config import RECIPES, Config, load_config
from sandloop.orchestrator.config.plan import plan_serving, plan_training
from sandloop.orchestrator.launch.variables import refuse_secrets_in
from sandloop.orchestrator.tasks.text import parse_toml

# Linux passes no longer argument to a program, and the command is one.
_MAX_COMMAND = 128 * 1024 - 1
# After the step that `checkpoint.grace` waits for, the checkpoint must still be written.
_SAVING_TIME = 300
_HUB_LIKE = "not.read/here"
_EVERY_ADDRESS = "0.0.0.0"


@dataclass(frozen=True)
class LoadTests:
    """Load tests that a job runs side by side, in place of training."""

    count: int
    flags: Sequence[str]
    environment: str | None


@dataclass(frozen=True)
class JobDraft:
    """A job before it is known where its run folder can be."""

    config: Config
    toml: str
    overrides: Mapping[str, str]
    load_tests: LoadTests | None
    serves: bool = False
    """Whether it runs `sandloop serve` in place of training."""

    @property
    def paths(self) -> dict[str, str]:
        """The settings that may name a file which the job reads."""
        if self.load_tests:
            return {}
        config = self.config
        paths = {"model.name": config.model.name, "eval.path": config.eval.path, "run.init_from": config.run.init_from}
        for source, part in config.parts().items():
            for name in ("path", "folders", "ids_file", "evaluation"):
                paths[_key(source, f"tasks.{name}")] = getattr(part.tasks, name)
        if self.serves:
            paths |= {f"serve.models[{number}]": name for number, name in enumerate(config.serve.models)}
        return {key: path for key, path in paths.items() if path} | self._own_modules()

    def _own_modules(self) -> dict[str, str]:
        """The files in the current folder that settings name as `module:Name`."""
        config = self.config
        names: dict[str, str | None] = {
            "grpo.algorithm": config.grpo.algorithm,
            "grpo.sampler": config.grpo.sampler,
            "engine.kind": config.engine.kind,
        }
        for source, part in config.parts().items():
            names[_key(source, "env.kind")] = part.env.kind
            names[_key(source, "env.reward")] = part.env.reward
            names[_key(source, "sandbox.backend")] = part.sandbox.backend
        modules = {key: name.partition(":")[0] for key, name in names.items() if name and ":" in name}
        files = {key: module.replace(".", "/") + ".py" for key, module in modules.items()}
        return {key: file for key, file in files.items() if os.path.isfile(file)}


@dataclass(frozen=True)
class Job:
    """What is to run on the nodes, whether Ray or Beaker starts it. `name_job` makes one."""

    draft: JobDraft
    name: str
    run_dir: str
    apps: Mapping[str, str]
    """The sandboxes' tags, by environment."""

    @property
    def app(self) -> str:
        return ",".join(dict.fromkeys(self.apps.values()))

    @property
    def tag(self) -> str:
        return as_tag(self.name)

    @property
    def grace(self) -> int:
        """Seconds from SIGTERM to SIGKILL."""
        config = self.draft.config
        return round(config.serve.drain if self.draft.serves else config.checkpoint.grace) + _SAVING_TIME

    def new_id(self) -> str:
        """Ray and Beaker want a new name for each submission, also for one that resumes a run."""
        return f"{self.tag}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"

    def runs(self) -> dict[str, str]:
        """Each run's folder, by its name."""
        load_tests = self.draft.load_tests
        if not load_tests or not load_tests.count:
            return {self.name: self.run_dir}
        return {f"{self.name}-{n}": f"{self.run_dir}/{n}" for n in range(1, load_tests.count + 1)}

    def _run_command(self, name: str, folder: str) -> str:
        apps = {_key(source, "sandbox.app"): app for source, app in self.apps.items()}
        settings = {**self.draft.overrides, "run.name": name, "run.dir": folder, **apps}
        flags = [f"--{key}={value}" for key, value in settings.items()]
        if self.draft.load_tests:
            return f'sandloop loadtest "$SANDLOOP_CONFIG" {shlex.join([*self.draft.load_tests.flags, *flags])}'
        return f'sandloop {"serve" if self.draft.serves else "train"} "$SANDLOOP_CONFIG" {shlex.join(flags)}'

    def command(self, node_flags: Sequence[str] = ()) -> str:
        """For any POSIX shell, on every node."""
        node = ["sandloop", "launch", "node", "--grace", str(self.grace), *node_flags]
        node.append(f"--config-text={self.draft.toml}")
        for name, folder in self.runs().items():
            node += [f"--sweep={folder}", "-c", self._run_command(name, folder)]
        command = f"exec {shlex.join(node)}\n"
        size = len(command.encode(errors="replace"))
        if size > _MAX_COMMAND:
            raise BadInputError(f"The config makes a command of {size:,} bytes; the limit is {_MAX_COMMAND:,}.")
        return command


def _key(environment: str, key: str) -> str:
    return f"environments.{environment}.{key}" if environment else key


def as_tag(name: str) -> str:
    """What every sandbox service, Ray and Beaker take as a name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:63].strip("_.-") or "run"


def draft_job(
    source: str, overrides: Mapping[str, str], load_tests: LoadTests | None = None, serves: bool = False
) -> JobDraft:
    config = load_config(source, overrides)
    if serves and "host" not in config.serve.model_fields_set:
        # Its clients are on other machines.
        overrides = {**overrides, "serve.host": _EVERY_ADDRESS}
        config = load_config(source, overrides)
    path = Path(source).expanduser()
    # Parsed and written again, which leaves the comments behind: they can hold an old key.
    tables = parse_toml((path if path.is_file() else RECIPES[source]).read_bytes(), source)
    refuse_secrets_in([tables, dict(overrides), config.model_dump(mode="json", exclude_unset=True)])
    if load_tests:
        config.part(load_tests.environment)  # Refuses what the node would.
        tested = [one for one in config.environments if one.name == (load_tests.environment or one.name)]
        config = config.model_copy(update={"environments": tested})
    elif serves:
        plan_serving(_without_files(config), download=False)
    else:
        plan_training(_without_files(config), download=False)
    return JobDraft(config, tomli_w.dumps(tables), overrides, load_tests, serves)


def _without_files(config: Config) -> Config:
    """A copy that can be planned anywhere: what only the nodes may have is made to look as if it were on the Hub."""

    def replaced(settings: Any, key: str, stand_in: str, when: object) -> Any:
        return settings.model_copy(update={key: stand_in}) if when else settings

    parts = {
        source: part.model_copy(
            update={
                "tasks": replaced(part.tasks, "path", _HUB_LIKE, part.tasks.path or part.env.traits.default_tasks),
                "sandbox": replaced(part.sandbox, "backend", "auto", ":" in part.sandbox.backend),
            }
        )
        for source, part in config.parts().items()
    }
    grpo = replaced(config.grpo, "algorithm", "grpo", ":" in config.grpo.algorithm)
    shared = {
        "grpo": replaced(grpo, "sampler", "auto", ":" in grpo.sampler),
        "model": replaced(config.model, "name", _HUB_LIKE, config.model.name),
        "engine": replaced(config.engine, "kind", "auto", ":" in config.engine.kind),
    }
    return config.with_parts(parts).model_copy(update=shared)


def name_job(draft: JobDraft, runs_dir: str | None, default_runs_dir: str) -> Job:
    """The name sets the folder and the sandboxes' tag. A file's own values for them hold only under its own name."""
    config = draft.config
    given = draft.overrides
    name = config.run.name
    if name in (".", ".."):
        raise BadInputError(f"run.name: {name} cannot name a folder.")
    renamed = "run.name" in given
    folder = config.run.dir
    if not folder:
        folder = posixpath.join(runs_dir or default_runs_dir, name)
    elif "run.dir" not in given and (renamed or runs_dir):
        folder = posixpath.join(runs_dir or posixpath.dirname(folder.rstrip("/")), name)
    apps = {}
    for source, part in config.parts().items():
        from_file = part.sandbox.app if "app" in part.sandbox.model_fields_set and not renamed else None
        apps[source] = given.get(_key(source, "sandbox.app")) or given.get("sandbox.app") or from_file or as_tag(name)
    return Job(draft, name, posixpath.normpath(folder), apps)
