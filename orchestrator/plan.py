"""Everything about a run that can be read and checked before Ray starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.engines.settings import ENGINES
from actors.envs.loading import load_environment
from actors.errors import BadInputError
from actors.plugins import resolve
from actors.records import Task
from actors.sandboxes.settings import BACKENDS
from orchestrator.config import Config
from orchestrator.evaluation import hold_out
from orchestrator.tasks.hub import HUB_NAME
from orchestrator.tasks.loading import load_tasks, own_held_out_tasks


@dataclass(frozen=True)
class Plan:
    config: Config
    """With `env.kind` resolved."""
    train_tasks: list[Task]
    eval_tasks: list[Task]
    highest_reward: float


def plan_training(config: Config) -> Plan:
    if config.rollout.temperature == 0:
        raise BadInputError(
            "rollout.temperature: must be above 0 for training, or a group's episodes would all be equal."
        )
    _check_model(config, needed=True)
    tasks = _tasks(config)
    if not config.eval.every:
        return _plan(config, tasks, [])
    held_out = _separate_held_out(config)
    return _plan(config, tasks, held_out) if held_out else _plan(config, *hold_out(tasks, config.eval))


def plan_evaluation(config: Config) -> Plan:
    _check_model(config, needed=config.engine.kind in ("auto", "vllm", "transformers"))
    if held_out := _separate_held_out(config):
        return _plan(config, [], held_out)
    tasks = hold_out(_tasks(config), config.eval)[1] if config.eval.held_out_only else _tasks(config)
    if not tasks:
        raise BadInputError(
            f"eval.held_out_only: a share of {config.eval.holdout} of {config.tasks.path} is no task at all."
        )
    return _plan(config, [], tasks)


def with_env_kind(config: Config, tasks: Sequence[Task]) -> Config:
    kinds = {task.env: task.id for task in tasks}
    kind = tasks[0].env if config.env.kind == "auto" else config.env.kind
    if ":" not in kind and (other := next((name for name in kinds if name != kind), None)):
        raise BadInputError(f"env.kind: the run's environment is {kind}, but task {kinds[other]} is for {other}.")
    return config.model_copy(update={"env": config.env.model_copy(update={"kind": kind})})


def _plan(config: Config, train_tasks: list[Task], eval_tasks: list[Task]) -> Plan:
    config = with_env_kind(config, train_tasks + eval_tasks)
    for setting, name, built_in in (
        ("engine.kind", config.engine.kind, ENGINES),
        ("sandbox.backend", config.sandbox.backend, BACKENDS),
    ):
        if ":" in name:
            resolve(setting, name, built_in)
    environment = load_environment(config.env)
    if train_tasks and config.grpo.advantage == "maxrl" and environment.lowest_reward < 0:
        raise BadInputError(
            f"grpo.advantage: maxrl divides by the mean reward, so it cannot take rewards down to "
            f"{environment.lowest_reward:g}. Use centered or standard, or rewards from 0."
        )
    return Plan(config, train_tasks, eval_tasks, environment.highest_reward)


def _tasks(config: Config) -> list[Task]:
    if not config.tasks.path:
        raise BadInputError("tasks.path: not set. Give a task file, a folder, a Hub dataset, or builtin:shell.")
    return load_tasks(config.tasks)


def _separate_held_out(config: Config) -> list[Task]:
    if not config.eval.path:
        return own_held_out_tasks(config.tasks)
    return load_tasks(
        config.tasks.model_copy(update={"path": config.eval.path, "split": config.eval.split, "limit": None})
    )


def _check_model(config: Config, needed: bool) -> None:
    name = config.model.name
    if not needed:
        return
    if not name:
        raise BadInputError("model.name: not set. Give a Hugging Face model name or a folder.")
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise BadInputError(f"model.name: {name} has no config.json, so it is not a Hugging Face model folder.")
    elif "/" in name and not HUB_NAME.fullmatch(name):
        raise BadInputError(f"model.name: {name}: no such folder.")


def locate_model(config: Config) -> Config:
    """Makes a folder's path absolute, for actors that start elsewhere, or asks the Hub whether it has the model."""
    model = config.model
    if Path(model.name).is_dir() and model.name:
        return config.model_copy(update={"model": model.model_copy(update={"name": os.path.abspath(model.name)})})
    if model.name:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(model.name, "config.json", revision=model.revision)
        except Exception as error:  # The client's errors have no common base.
            reason = (str(error) or repr(error)).splitlines()[0]
            raise BadInputError(
                f"model.name: {model.name} is no folder, and the Hub gave no such model ({reason})."
            ) from None
    return config
