"""All of a run's settings: a TOML file or a built-in recipe, with dotted overrides on top."""

import copy
import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel, Field, ValidationError, model_validator

from actors.engines.settings import EngineSettings
from actors.envs.settings import EnvSettings
from actors.errors import BadInputError
from actors.gateway.settings import GatewaySettings
from actors.learner.settings import LearnerSettings
from actors.modeling.settings import ModelSettings
from actors.redaction import SECRET_NAME, without_url_passwords
from actors.sandboxes.prices import usd_per_hour
from actors.sandboxes.protocol import SandboxSpec
from actors.sandboxes.settings import SandboxSettings
from actors.settings import Delay, Duration, Settings
from actors.worker.settings import RolloutSettings
from orchestrator.checkpoints.settings import CheckpointSettings
from orchestrator.evaluation import EvalSettings
from orchestrator.pool.settings import PoolSettings
from orchestrator.scheduler import GrpoSettings
from orchestrator.tasks.settings import TaskSettings
from orchestrator.tasks.text import parse_toml
from orchestrator.telemetry.wandb_sink import WandbSettings
from orchestrator.telemetry.watchdog import WatchdogSettings

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
OWN_SECTIONS = ("tasks", "env", "sandbox", "pool")
_UNREPRODUCIBLE = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_MAX_EPISODES_AHEAD = 1_000_000


class RunSettings(Settings):
    name: str = Field("run", pattern=r"^[^/\x00]+$", description="Unset: the name of the config file.")
    dir: str | None = Field(None, description="The run folder. Unset: `runs/<name>`.")
    steps: int = Field(100, ge=1, description="Training steps.")
    seed: int = Field(0, ge=0, description="Seeds the order of tasks and the sampling.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` uses GPUs if the cluster has any.")
    export_every: int = Field(0, ge=0, description="Steps between model exports. The last step is always exported.")
    wait_for_nodes: Delay = Field(30, description="How long a cluster may take to answer, or to grow large enough.")
    phase_timeout: Duration = Field(2 * 3600, description="Deadline for the start, one step, export or checkpoint.")

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.dir or f"runs/{self.name}"))


class EnvironmentSettings(Settings):
    """One of several environments. Its four tables start from the run's own."""

    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,29}$")
    weight: float = Field(1, gt=0)
    tasks: TaskSettings = TaskSettings()
    env: EnvSettings = EnvSettings()
    sandbox: SandboxSettings = SandboxSettings()
    pool: PoolSettings = PoolSettings()


class Config(Settings):
    format: Literal[1] = 1
    run: RunSettings = RunSettings()
    model: ModelSettings = ModelSettings()
    tasks: TaskSettings = TaskSettings()
    env: EnvSettings = EnvSettings()
    sandbox: SandboxSettings = SandboxSettings()
    pool: PoolSettings = PoolSettings()
    environments: list[EnvironmentSettings] = Field([])
    gateway: GatewaySettings = GatewaySettings()
    engine: EngineSettings = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    learner: LearnerSettings = LearnerSettings()
    grpo: GrpoSettings = GrpoSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    wandb: WandbSettings = WandbSettings()
    watchdog: WatchdogSettings = WatchdogSettings()

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(entries := values.get("environments"), list):
            return values
        common = {name: values[name] for name in OWN_SECTIONS if name in values}
        return values | {"environments": [_merged(common, entry) for entry in entries]}

    def parts(self) -> dict[str, "Config"]:
        """The config as each environment sees it, by `Task.source`."""
        tables = {one.name: {name: getattr(one, name) for name in OWN_SECTIONS} for one in self.environments}
        return {name: self.model_copy(update=own | {"environments": []}) for name, own in tables.items()} or {"": self}

    def with_parts(self, parts: Mapping[str, "Config"]) -> "Config":
        tables = {source: {name: getattr(part, name) for name in OWN_SECTIONS} for source, part in parts.items()}
        entries = [one.model_copy(update=tables[one.name]) for one in self.environments]
        return self.model_copy(update={"environments": entries} if entries else tables[""])

    def part(self, name: str | None) -> "Config":
        """For a command that works on one environment."""
        if (name or "") in (parts := self.parts()) or (not name and len(parts) == 1):
            return parts.get(name or "") or next(iter(parts.values()))
        known = f"Choose one of {', '.join(parts)}" if self.environments else "The config has no [[environments]]"
        raise BadInputError(f"--environment: {f'there is no {name}' if name else 'not given'}. {known}.")

    def weights(self) -> dict[str, float]:
        return {one.name: one.weight for one in self.environments} or {"": 1.0}

    def shareable(self) -> dict[str, Any]:
        """For files, the screen and wandb: without unset values, or options whose name suggests a secret."""
        # Each environment is written out in full, and must not inherit a value that it had unset.
        left_out = set(OWN_SECTIONS) if self.environments else {"environments"}
        shareable: dict[str, Any] = _without_secrets(self.model_dump(mode="json", exclude=left_out))
        return shareable


def _merged(common: Any, own: Any) -> Any:
    if not (isinstance(common, dict) and isinstance(own, dict)):
        return own
    return common | {name: _merged(common.get(name), value) for name, value in own.items()}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None and not SECRET_NAME.search(key)}
        return {key: _without_secrets(item) for key, item in kept.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return without_url_passwords(value) if isinstance(value, str) else value


def sections(model: type[BaseModel] = Config, prefix: str = "") -> dict[str, type[BaseModel]]:
    """Every table of settings by its dotted name, such as `sandbox` and `sandbox.docker`."""
    found: dict[str, type[BaseModel]] = {}
    for name, field in model.model_fields.items():
        if isinstance(kind := field.annotation, type) and get_origin(kind) is None and issubclass(kind, Settings):
            found |= {prefix + name: kind} | sections(kind, f"{prefix}{name}.")
    return found


def _keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in table.items():
        yield from [prefix + name] if prefix else []
        yield from _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else ()


def _depth(path: Sequence[object]) -> int:
    """How many of the names lead to a setting. Any after those are inside its value."""
    return 3 if len(path) > 2 and ".".join(map(str, path[:2])) in sections() else 2


def load_config(source: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """`overrides` has dotted keys. A value that is text is read as it would be on the command line."""
    values = _read(str(source)) if source else {}
    from_file = set(_keys(values))
    for key, value in (overrides or {}).items():
        _override(values, key, value)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        key, problem = _explain(error)
        raise BadInputError(f"{source}: {problem}" if key in from_file - set(overrides or ()) else problem) from None
    if len({re.sub("[_-]+", "-", name).strip("-") for name in config.parts()}) < len(config.environments):
        raise BadInputError(
            f"environments: two have the same name: {', '.join(one.name for one in config.environments)}."
        )
    if len({part.sandbox.budget_usd for part in config.parts().values()}) > 1:
        raise BadInputError("sandbox.budget_usd: it is for the whole run. Set it once, outside [[environments]].")
    if not config.environments:
        refuse_budget_without_price(config.sandbox)
    for part in config.parts().values():
        _check_sizes(part)
    _check_learners(config)
    return config


def _read(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in RECIPES:
            raise BadInputError(
                f"{source}: no such file, and no such built-in recipe (there are: {', '.join(RECIPES)})."
            )
        path = RECIPES[source]
    try:
        values = parse_toml(path.read_bytes(), source)
    except OSError as error:
        raise BadInputError(f"{source}: {error.strerror}.") from None
    if isinstance(run := values.setdefault("run", {}), dict):
        run.setdefault("name", path.stem)
    return values


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    path = key.split(".")
    if path[0] == "environments":
        _override_in_environment(values, key, value)
        return
    depth = _depth(path)
    path[:depth] = [name.replace("-", "_") for name in path[:depth]]
    section = sections().get(".".join(path[: depth - 1]))
    field = section.model_fields.get(path[depth - 1]) if section and len(path) > 1 else None
    if field is None or (len(path) > depth and get_origin(field.annotation) is not dict):
        raise BadInputError(_unknown(".".join(path)))
    if isinstance(value, str) and get_origin(field.annotation) in (list, dict):
        value = _literal(value)
        # One item needs no brackets.
        value = [value] if isinstance(value, str) and get_origin(field.annotation) is list else value
    elif isinstance(value, str) and field.default is None and value.lower() in ("none", "null"):
        value = None
    for name in path[:-1]:
        if not isinstance(values := values.setdefault(name, {}), dict):
            raise BadInputError(f"{key}: {name} is not a table in the config file.")
    values[path[-1]] = value


def _override_in_environment(values: dict[str, Any], key: str, value: Any) -> None:
    """`environments.NAME.section.key`, `environments.NAME.weight`, or from Python the whole list."""
    if key == "environments":
        values[key] = copy.deepcopy(value)
        return
    name, _, rest = key.removeprefix("environments.").partition(".")
    entries = values.get("environments")
    named = (
        [one for one in entries if isinstance(one, dict) and one.get("name") == name]
        if isinstance(entries, list)
        else []
    )
    if not named:
        raise BadInputError(f"{key}: the config has no [[environments]] with the name {name}.")
    if rest == "weight":
        named[0][rest] = value
    elif rest.partition(".")[0] in OWN_SECTIONS:
        _override(named[0], rest, value)
    else:
        raise BadInputError(f"{key}: an environment has only a weight and the tables {', '.join(OWN_SECTIONS)}.")


def _literal(text: str) -> Any:
    if text.lower() in (words := {"true": True, "false": False, "none": None}):
        return words[text.lower()]
    for parse in (json.loads, lambda text: tomllib.loads(f"value = {text}")["value"]):
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def _unknown(key: str) -> str:
    name = key.rpartition(".")[2].lower()
    if name in _UNREPRODUCIBLE:
        return f"{key}: only rollout.temperature may shape the sampling, because the learner must reproduce it."
    known = [f"{section}.{field}" for section, kind in sections().items() for field in kind.model_fields]
    same_name = [candidate for candidate in known if candidate.endswith("." + name)]
    close = difflib.get_close_matches(key.lower(), [*known, *sections()], n=1, cutoff=0.85)
    nearest = close or difflib.get_close_matches(key.lower(), same_name or [*known, *sections()], n=1, cutoff=0)
    return f"{key}: no such setting. Did you mean {nearest[0]}?"


def _explain(error: ValidationError) -> tuple[str, str]:
    first = error.errors()[0]
    where, path = "", first["loc"]
    if path[0] == "environments":
        if len(path) < 3:
            return "environments", "environments: should be a list of tables, each written [[environments]]."
        where, path = f"[[environments]] number {int(path[1]) + 1}: ", path[2:]
    key, problem = _explain_key(error, path)
    return key, where + problem


def _explain_key(error: ValidationError, path: Sequence[object]) -> tuple[str, str]:
    first, key = error.errors()[0], ".".join(map(str, path[: _depth(path)]))
    if first["type"] == "extra_forbidden":
        return key, _unknown(key)
    if first["type"] == "missing":
        return key, f"{key}: not set."
    if first["type"] == "model_type":
        return key, f"{key}: should be a table of settings, written [{key}]."
    return key, f"{key}: {problem_with_value(error)}"


def problem_with_value(error: ValidationError) -> str:
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    return f"{problem}, not {_without_secrets(first['input'])!r}."


def _check_sizes(config: Config) -> None:
    pool, grpo = config.pool, config.grpo
    ahead = grpo.prompts_per_step * grpo.samples_per_prompt * (grpo.async_steps + 1)
    if pool.worker_count > pool.size:
        raise BadInputError(f"pool.workers is {pool.workers}, more than the {pool.size} slots of pool.size.")
    if grpo.staleness_bound < grpo.async_steps:
        raise BadInputError(
            f"grpo.max_staleness is {grpo.max_staleness}, less than grpo.async_steps ({grpo.async_steps}), "
            "so groups would start only to be dropped."
        )
    if ahead > _MAX_EPISODES_AHEAD:
        raise BadInputError(
            f"grpo.prompts_per_step x grpo.samples_per_prompt x (grpo.async_steps + 1) is {ahead:,} episodes at a "
            f"time; the limit is {_MAX_EPISODES_AHEAD:,}."
        )


def _check_learners(config: Config) -> None:
    learner, engine, grpo = config.learner, config.engine, config.grpo
    if learner.count % learner.sequence_parallel:
        raise BadInputError(
            f"learner.sequence_parallel is {learner.sequence_parallel}, which does not divide learner.count "
            f"({learner.count})."
        )
    if learner.per_node and sum(learner.per_node) != learner.count:
        raise BadInputError(
            f"learner.per_node adds up to {sum(learner.per_node)}, not learner.count ({learner.count})."
        )
    if learner.zero_stage is not None and learner.zero_stage < learner.lowest_stage:
        raise BadInputError(f"learner.offload: {learner.offload} needs learner.zero_stage {learner.lowest_stage}.")
    if not learner.lora_rank and (learner.lora_alpha or learner.lora_modules):
        raise BadInputError("learner.lora_rank: not set, so the other LoRA settings would do nothing.")
    if grpo.minibatches > (episodes := grpo.prompts_per_step * grpo.samples_per_prompt):
        raise BadInputError(f"grpo.minibatches is {grpo.minibatches}, more than the {episodes} episodes of a batch.")
    if grpo.loss == "dppo" and grpo.old_logprobs == "learner":
        raise BadInputError("grpo.old_logprobs: dppo bounds the change from the sampled probabilities. Use engine.")
    if engine.share_gpu and (engine.count > learner.count or engine.tensor_parallel > 1 or learner.per_node):
        raise BadInputError(
            "engine.share_gpu: each engine takes one learner's GPU. So engine.count can be at most learner.count, "
            "and engine.tensor_parallel and learner.per_node cannot be set."
        )


def refuse_budget_without_price(sandbox: SandboxSettings) -> None:
    if sandbox.budget_usd and not usd_per_hour(sandbox, SandboxSpec()):
        raise BadInputError(
            f"sandbox.budget_usd: the {sandbox.backend} backend has no known price. Set sandbox.usd_per_hour."
        )
