"""Loads the environment that `env.kind` names, and the reward function that `env.reward` names.

An environment is written in one of three forms: a `Rollout` class, as the built-in ones are, a subclass of
`sandloop.Environment` or `sandloop.Terminal`, or a bare async function. The worker sees each as a `LoadedEnvironment`.
"""

import inspect
from dataclasses import replace
from typing import Any

from sandloop.actors.envs.final_reward import FinalReward
from sandloop.actors.envs.functions import alarms
from sandloop.actors.envs.functions.guard import contained
from sandloop.actors.envs.functions.notes import Call, Notes
from sandloop.actors.envs.played import Played
from sandloop.actors.envs.protocol import EpisodeSandbox, Grade, PendingGrade, Rollout
from sandloop.actors.envs.rewards import Reward, ShapedReward
from sandloop.actors.envs.settings import ENVIRONMENTS, EnvSettings
from sandloop.actors.envs.terminal import TerminalEnvironment
from sandloop.actors.envs.terminal_turns import Terminal
from sandloop.actors.envs.tools import Environment, ToolLoop
from sandloop.actors.errors import BadInputError
from sandloop.actors.gateway.gateway import Gateway
from sandloop.actors.plugins import resolve
from sandloop.actors.records import Task
from sandloop.actors.tokens.generate import Generate


class LoadedEnvironment:
    """A run's environment with its reward function. Each worker has one, which all of its episodes share.

    An episode calls `set_up` and `rollout`. Its reward then goes through `final_reward`.
    """

    def __init__(self, settings: EnvSettings, gateway: Gateway | None = None, *, keep_notes: bool = False) -> None:
        is_users_own = settings.kind not in ENVIRONMENTS
        if is_users_own:
            alarms.install()
        self._environment = _construct(settings, gateway or Gateway())
        reward_range = settings.reward_range(self._environment.lowest_reward, self._environment.highest_reward)
        self.lowest_reward = reward_range.lowest
        self.highest_reward = reward_range.highest
        if self.lowest_reward >= self.highest_reward:
            raise BadInputError(f"env.lowest_reward: must be below the highest, which is {self.highest_reward:g}.")
        self._final_reward = FinalReward(settings, reward_range)

        self.reward_needs_sandbox = self._final_reward.needs_sandbox
        self.needs_sandbox: bool = getattr(self._environment, "needs_sandbox", True) or self.reward_needs_sandbox
        self.needs_gateway = settings.traits.needs_gateway
        self.recoverable: bool = getattr(self._environment, "recoverable", True)
        self.host_paths: tuple[str, ...] = getattr(self._environment, "host_paths", ())
        self.notes = Notes() if keep_notes and (is_users_own or self.reward_needs_sandbox) else None
        """Of the user's code that runs in this process, and so could end it. Whoever asked for them closes them."""
        if is_users_own:
            self._environment = _UsersEnvironment(self._environment, settings.kind, self.notes)

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        await self._environment.set_up(task, sandbox)

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | PendingGrade:
        result = await self._environment.rollout(task, sandbox, generate)
        return result if isinstance(result, Grade | PendingGrade) else Grade(result)

    async def final_reward(self, task: Task, sandbox: EpisodeSandbox, given: Reward, played: Played) -> ShapedReward:
        """Raises `BadRewardError` if the user's code gave something that is no reward."""
        return await self._final_reward.of(task, sandbox, given, played, self.notes)


def submits_by_command(settings: EnvSettings) -> bool:
    """As `EnvTraits.submits_by_command`, which cannot tell of a user's `Terminal` without importing it."""
    if settings.kind in ENVIRONMENTS:
        return settings.traits.submits_by_command
    alarms.install()  # Before the user's module takes names from `signal`.
    found = resolve("env.kind", settings.kind, ENVIRONMENTS)
    return isinstance(found, type) and issubclass(found, Terminal)


def _construct(settings: EnvSettings, gateway: Gateway) -> Rollout:
    found = resolve("env.kind", settings.kind, ENVIRONMENTS)
    if inspect.isfunction(found) or inspect.iscoroutinefunction(found):
        return _FunctionEnvironment(found, settings.kind)
    if isinstance(found, type) and issubclass(found, Environment):
        return ToolLoop(found, settings)
    if isinstance(found, type) and issubclass(found, Terminal):
        return TerminalEnvironment(settings, found)
    wanted = f"env.kind: {settings.kind} must be an async function, a subclass of sandloop.Environment, or a class"
    try:
        environment: Rollout = found(settings, gateway) if settings.traits.needs_gateway else found(settings)
    except TypeError as error:
        raise BadInputError(f"{wanted} that takes the env settings ({error}).") from error
    for name in ("lowest_reward", "highest_reward", "set_up", "rollout"):
        if not hasattr(environment, name):
            raise BadInputError(f"{wanted} with a rollout, but it has no {name}.")
    return environment


class _FunctionEnvironment:
    """A bare `async def rollout(task, sandbox, generate)`, as a `Rollout`.

    It gets an empty sandbox, or none with `sandbox.backend = "none"`, and may take `env.episode_timeout`.
    """

    lowest_reward = 0.0
    highest_reward = 1.0

    def __init__(self, function: Any, name: str) -> None:
        try:
            inspect.signature(function).bind("task", "sandbox", "generate")
        except TypeError:
            raise BadInputError(f"env.kind: {name} must take task, sandbox and generate.") from None
        if not inspect.iscoroutinefunction(function):
            raise BadInputError(f"env.kind: {name} must be an async function. Write `async def`.")
        self.rollout: Any = function

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """The function does its own."""


class _UsersEnvironment:
    """Keeps what a `Rollout` of the user's own does from the worker's other episodes."""

    def __init__(self, environment: Rollout, name: str, notes: Notes | None) -> None:
        self._environment = environment
        self._name = name
        self._notes = notes
        self.lowest_reward = environment.lowest_reward
        self.highest_reward = environment.highest_reward

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        call = Call(f"set_up of {self._name}", task.id)
        await contained(call, lambda: self._environment.set_up(task, sandbox), self._notes)

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | PendingGrade | Reward:
        call = Call(self._name, task.id)
        grade = await contained(call, lambda: self._environment.rollout(task, sandbox, generate), self._notes)
        if not isinstance(grade, PendingGrade):
            return grade
        finish = grade.finish
        return replace(grade, finish=lambda fresh: contained(call, lambda: finish(fresh), self._notes))
