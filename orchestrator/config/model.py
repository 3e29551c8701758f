"""All of a run's settings, by section."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_origin

from pydantic import BaseModel, Field, field_validator, model_validator

from sandloop.actors.engines.settings import EngineSettings
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import BadInputError
from sandloop.actors.gateway.settings import GatewaySettings
from sandloop.actors.images.settings import ImageSettings
from sandloop.actors.learner.settings import LearnerSettings
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.redaction import SECRET_NAME, without_url_passwords
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.settings import Settings
from sandloop.actors.worker.settings import RolloutSettings
from sandloop.orchestrator.config.sections import (
    CheckpointSettings,
    EvalSettings,
    GrpoSettings,
    PoolSettings,
    RunSettings,
    ServeSettings,
    WandbSettings,
    WatchdogSettings,
)
from sandloop.orchestrator.tasks.settings import TaskSettings

OWN_SECTIONS = ("tasks", "env", "sandbox", "pool")
"""The sections of which each of `[[environments]]` has its own."""


class EnvironmentSettings(Settings):
    """One of several environments. Its four tables start from the run's own."""

    name: str
    weight: float = Field(1, gt=0)
    tasks: TaskSettings = TaskSettings()
    env: EnvSettings = EnvSettings()
    sandbox: SandboxSettings = SandboxSettings()
    pool: PoolSettings = PoolSettings()

    @field_validator("name")
    @classmethod
    def _fits_in_tags_and_metrics(cls, name: str) -> str:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,29}", name):
            raise ValueError("should be a letter and then at most 29 letters, digits, hyphens or underscores")
        return name


class Config(Settings):
    """Every setting of a run. `load_config` makes one, and also checks that its sections go together."""

    format: Literal[1] = 1
    run: RunSettings = RunSettings()
    model: ModelSettings = ModelSettings()
    tasks: TaskSettings = TaskSettings()
    env: EnvSettings = EnvSettings()
    sandbox: SandboxSettings = SandboxSettings()
    pool: PoolSettings = PoolSettings()
    images: ImageSettings = ImageSettings()
    environments: list[EnvironmentSettings] = Field([])
    gateway: GatewaySettings = GatewaySettings()
    engine: EngineSettings = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    learner: LearnerSettings = LearnerSettings()
    grpo: GrpoSettings = GrpoSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    serve: ServeSettings = ServeSettings()
    wandb: WandbSettings = WandbSettings()
    watchdog: WatchdogSettings = WatchdogSettings()

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        entries = values.get("environments") if isinstance(values, dict) else None
        if not isinstance(entries, list):
            return values
        common = {name: values[name] for name in OWN_SECTIONS if name in values}
        return values | {"environments": [_merged(common, entry) for entry in entries]}

    def parts(self) -> dict[str, "Config"]:
        """The config as each environment sees it, by `Task.environment`."""
        if not self.environments:
            return {"": self}
        return {
            one.name: self.model_copy(update=_own_sections(one) | {"environments": []}) for one in self.environments
        }

    def with_parts(self, parts: Mapping[str, "Config"]) -> "Config":
        """The reverse of `parts`: a copy in which each environment has the sections of its part."""
        if not self.environments:
            return self.model_copy(update=_own_sections(parts[""]))
        entries = [one.model_copy(update=_own_sections(parts[one.name])) for one in self.environments]
        return self.model_copy(update={"environments": entries})

    def part(self, name: str | None) -> "Config":
        """For a command that works on one environment. The name may be left out if there is only one."""
        parts = self.parts()
        if not name and len(parts) == 1:
            return next(iter(parts.values()))
        if name and name in parts:
            return parts[name]
        problem = f"there is no {name}" if name else "not given"
        known = f"Choose one of {', '.join(parts)}" if self.environments else "The config has no [[environments]]"
        raise BadInputError(f"--environment: {problem}. {known}.")

    def weights(self) -> dict[str, float]:
        return {one.name: one.weight for one in self.environments} or {"": 1.0}

    def shareable(self) -> dict[str, Any]:
        """For files, the screen and wandb: without unset values, or options whose name suggests a secret."""
        # Each environment is written out in full, and must not inherit a value that it had unset.
        left_out = set(OWN_SECTIONS) if self.environments else {"environments"}
        shareable: dict[str, Any] = without_secrets(self.model_dump(mode="json", exclude=left_out))
        return shareable


def _own_sections(settings: Config | EnvironmentSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in OWN_SECTIONS}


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
        kind = field.annotation
        if isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Settings):
            found |= {prefix + name: kind} | sections(kind, f"{prefix}{name}.")
    return found


def depth_of(path: Sequence[object]) -> int:
    """How many of the names lead to a setting. Any after those are inside its value."""
    return 3 if len(path) > 2 and ".".join(map(str, path[:2])) in sections() else 2
