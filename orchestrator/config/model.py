"""All of a run's settings, by section."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel, Field, model_validator

from actors.engines.settings import EngineSettings
from actors.envs.settings import EnvSettings
from actors.errors import BadInputError
from actors.gateway.settings import GatewaySettings
from actors.learner.settings import LearnerSettings
from actors.modeling.settings import ModelSettings
from actors.redaction import SECRET_NAME, without_url_passwords
from actors.sandboxes.settings import SandboxSettings
from actors.settings import Delay, Duration, Settings
from actors.worker.settings import RolloutSettings
from orchestrator.checkpoints.settings import CheckpointSettings
from orchestrator.evaluation import EvalSettings
from orchestrator.pool.settings import PoolSettings
from orchestrator.scheduler import GrpoSettings
from orchestrator.tasks.settings import TaskSettings
from orchestrator.telemetry.wandb_sink import WandbSettings
from orchestrator.telemetry.watchdog import WatchdogSettings

OWN_SECTIONS = ("tasks", "env", "sandbox", "pool")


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
        """The config as each environment sees it, by `Task.environment`."""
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
        shareable: dict[str, Any] = without_secrets(self.model_dump(mode="json", exclude=left_out))
        return shareable


def _merged(common: Any, own: Any) -> Any:
    if not (isinstance(common, dict) and isinstance(own, dict)):
        return own
    return common | {name: _merged(common.get(name), value) for name, value in own.items()}


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None and not SECRET_NAME.search(key)}
        return {key: without_secrets(item) for key, item in kept.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return without_url_passwords(value) if isinstance(value, str) else value


def sections(model: type[BaseModel] = Config, prefix: str = "") -> dict[str, type[BaseModel]]:
    """Every table of settings by its dotted name, such as `sandbox` and `sandbox.docker`."""
    found: dict[str, type[BaseModel]] = {}
    for name, field in model.model_fields.items():
        if isinstance(kind := field.annotation, type) and get_origin(kind) is None and issubclass(kind, Settings):
            found |= {prefix + name: kind} | sections(kind, f"{prefix}{name}.")
    return found


def depth_of(path: Sequence[object]) -> int:
    """How many of the names lead to a setting. Any after those are inside its value."""
    return 3 if len(path) > 2 and ".".join(map(str, path[:2])) in sections() else 2
