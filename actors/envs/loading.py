"""Builds the environment that `env.kind` names."""

import inspect
from collections.abc import Awaitable, Callable

from actors.envs.protocol import Environment, EpisodeSandbox, Generate, Grade
from actors.envs.settings import ENVIRONMENTS, EnvSettings
from actors.errors import BadInputError
from actors.plugins import resolve
from actors.records import Task


class _FunctionEnvironment:
    """A bare `async rollout(task, sandbox, generate)`, with rewards from 0 to 1 and no set-up."""

    lowest_reward = 0.0
    highest_reward = 1.0

    def __init__(self, rollout: Callable[[Task, EpisodeSandbox, Generate], Awaitable[Grade | float]]) -> None:
        self._rollout = rollout

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """The function does its own."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | float:
        return await self._rollout(task, sandbox, generate)


def load_environment(settings: EnvSettings) -> Environment:
    found = resolve("env.kind", settings.kind, ENVIRONMENTS)
    if inspect.iscoroutinefunction(found):
        return _FunctionEnvironment(found)
    wanted = f"env.kind: {settings.kind} must be an async function, or a class like sandloop.Environment"
    try:
        environment: Environment = found(settings)
    except TypeError as error:
        raise BadInputError(f"{wanted} that takes the env settings ({error}).") from error
    for name in ("lowest_reward", "highest_reward", "set_up", "rollout"):
        if not hasattr(environment, name):
            raise BadInputError(f"{wanted}, but it has no {name}.")
    return environment
