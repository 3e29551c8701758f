"""How the settings of two attempts at a run differ, and what each difference means for the run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from sandloop.actors.learner.settings import LossSettings
from sandloop.orchestrator.config import OWN_SECTIONS, Config
from sandloop.orchestrator.config.model import sections

# A checkpoint's weights have a meaning only under these.
_OF_THE_MODEL = ("model.name", "model.revision", "learner.lora_*")
_EXPERIMENT = (
    *("run.name", "run.seed", "run.init_from", "environments", "weight"),
    *("model.*", "tasks", "tasks.*", "env.*", "rollout.*", "grpo.*", "learner.*"),
)
# These change how the work is done, or when it is given up, but not what is learned.
_OPERATIONAL = (
    *("env.episode_timeout", "env.agent_path", "env.url", "env.replay", "env.recoveries", "env.restarts"),
    *("grpo.outage_timeout", "grpo.max_idle_steps"),
    *("learner.count", "learner.zero_stage", "learner.offload", "learner.per_node", "learner.sequence_parallel"),
    *("learner.pack_length", "learner.gradient_checkpointing", "learner.share_prefixes"),
    *("learner.tile", "learner.liger", "learner.flash_linear_attention"),
)
_OF_EPISODES = ("run.seed", "model.dtype", "model.fp32_head", "env.*", "rollout.*", "grpo.*")
# These choose which groups run, or apply to one only once it has its advantages.
_OF_BATCHES = (
    *(f"grpo.{name}" for name in LossSettings.model_fields),
    *("grpo.prompts_per_step", "grpo.async_steps", "grpo.max_staleness", "grpo.active_sampling", "grpo.max_resampling"),
    *("grpo.sampler", "grpo.sampler_options", "grpo.pilot"),
)
_BOOKKEEPING = (
    *("format", "run.dir", "run.accept_changes", "run.export_every", "run.max_episodes_size"),
    *("checkpoint.*", "wandb.*", "watchdog.*", "serve.*"),
)
_PATHS = (
    "model.name",
    "run.init_from",
    "eval.path",
    "tasks.path",
    "tasks.folders",
    "tasks.ids_file",
    "tasks.evaluation",
)


def _is_among(setting: str, patterns: tuple[str, ...]) -> bool:
    """An environment's own setting counts as the run's setting of that name."""
    if setting.startswith("environments."):
        setting = setting.split(".", 2)[2]
    return any(fnmatch(setting, pattern) for pattern in patterns)


def _makes_an_experiment(setting: str) -> bool:
    return _is_among(setting, _EXPERIMENT) and not _is_among(setting, _OPERATIONAL)


def shapes_episodes(setting: str) -> bool:
    """Whether a group that was sampled, graded or compared under another value of it must not be trained."""
    return _is_among(setting, _OF_EPISODES) and not _is_among(setting, _OPERATIONAL + _OF_BATCHES)


@dataclass(frozen=True)
class Change:
    """One setting's value in a run's last attempt, and in this one. None stands for unset."""

    setting: str
    old: Any
    new: Any

    @property
    def needs_accepting(self) -> bool:
        """Whether it changes what is learned, so that the folder may well be another experiment's."""
        return _makes_an_experiment(self.setting)

    @property
    def is_impossible(self) -> bool:
        """For a run that has a checkpoint."""
        return _is_among(self.setting, (*_OF_THE_MODEL, "run.init_from"))

    def __str__(self) -> str:
        return f"{self.setting} was {self.old!r}, and is {self.new!r}"


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    tables = sections()
    for name, value in table.items():
        if prefix + name in tables:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _settings_of(config: Config) -> dict[str, Any]:
    """Of a config with one environment, by dotted name. Unset means the same as its default written out."""
    flat = dict(_flattened(config.shareable()))
    flat["grpo.max_staleness"] = config.grpo.staleness_bound
    if config.learner.lora_rank:
        flat["learner.lora_alpha"] = config.learner.alpha
        flat["learner.lora_modules"] = sorted(config.learner.lora_modules)
    return flat


def _comparable(config: Config, other: Config) -> dict[str, Any]:
    """An environment that only one of the two has shows in the list of names, and not with each of its settings."""
    found: dict[str, Any] = {"environments": sorted(one.name for one in config.environments)}
    for name, part in config.parts().items():
        prefix = f"environments.{name}." if name else ""
        for key, value in (_settings_of(part) | {"weight": config.weights()[name]}).items():
            if key.partition(".")[0] not in (*OWN_SECTIONS, "weight"):
                found[key] = value
            elif name in other.parts():
                found[prefix + key] = value
    return found


def _same(setting: str, old: Any, new: Any, started_in: str) -> bool:
    """`tasks/`, `./tasks` and its whole path are one folder, also as seen from where the run last started."""
    if old == new or not (_is_among(setting, _PATHS) and old and new):
        return bool(old == new)
    meant = {os.path.realpath(Path(start, os.path.expanduser(old))) for start in (".", started_in)}
    return os.path.realpath(os.path.expanduser(new)) in meant


def differing(old: Mapping[str, Any], new: Mapping[str, Any], started_in: str) -> list[Change]:
    """`started_in` is the working folder from which the old values were given."""
    changes = [Change(key, old.get(key), new.get(key)) for key in {**old, **new}]
    return [change for change in changes if not _same(change.setting, change.old, change.new, started_in)]


def changes_between(old: Config, new: Config, started_in: str) -> list[Change]:
    """All that could show in the run's curves or in its speed."""
    # A run that is only made longer is the same run, unless that stretches its schedule.
    left_out = (*_BOOKKEEPING, "run.steps") if new.learner.schedule == "constant" else _BOOKKEEPING
    changes = differing(_comparable(old, new), _comparable(new, old), started_in)
    return [change for change in changes if not _is_among(change.setting, left_out)]


def model_settings(config: Config) -> dict[str, Any]:
    """Those that a run must share with a checkpoint that it starts from."""
    any_part = next(iter(config.parts().values()))
    return {key: value for key, value in _settings_of(any_part).items() if _is_among(key, _OF_THE_MODEL)}


def episode_settings(part: Config) -> dict[str, Any]:
    """Those that shape one environment's episodes. Defaults are left out, so a new setting changes nothing."""
    defaults = _settings_of(Config())
    stated = {key: value for key, value in _settings_of(part).items() if value != defaults.get(key)}
    return {key: value for key, value in stated.items() if shapes_episodes(key)}
