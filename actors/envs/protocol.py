"""What an environment is given, and what it returns. It knows nothing of Ray, tokens or retries."""

import logging
import shlex
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from sandloop.actors.envs.rewards import Reward
from sandloop.actors.records import GraderLog, Need, Outcome, Task, Turn
from sandloop.actors.sandboxes.protocol import CommandResult, Grader, Shell
from sandloop.actors.tokens.generate import Generate

log = logging.getLogger("sandloop")


class FreshSandbox(Protocol):
    """Opens another sandbox, which no agent has touched. It is for the episode's task, unless another is given."""

    def __call__(
        self, task: Task | None = None, *, set_up: bool = True
    ) -> AbstractAsyncContextManager["EpisodeSandbox"]: ...


@dataclass(frozen=True, slots=True)
class Baseline:
    """What a set-up noted of its sandbox. That sandbox's grader gets it as variables, and the agent never does."""

    variables: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Doubt:
    """A question about a grade that only a fresh sandbox can answer.

    `settle` raises an `EpisodeError` if the grade must not stand. It runs once the episode's own sandbox is gone, so
    that episodes on a full service do not all hold one sandbox and wait for another.
    """

    settle: Callable[[FreshSandbox], Awaitable[None]]


Entry = Turn | GraderLog | Baseline | Doubt
"""What an environment can record of an episode."""


class EpisodeSandbox(Shell, Protocol):
    """The episode's sandbox. It is created and set up in the background, and awaited on first use."""

    provides: frozenset[Need]

    @property
    def image_folder(self) -> str | None:
        """The working folder of its image, if it has one. It is known once the sandbox is `ready`."""

    async def ready(self) -> None:
        """Wait for the create and the set-up, as every other call does first."""

    async def grader(self) -> Grader:
        """Where the tests run: it sees the agent's work, and has folders of its own for the tests and the reward."""

    async def reset_grader(self) -> None:
        """For another run of tests, after more work: the grader's folders are empty, and it sees that work."""

    async def listen(self) -> socket.socket:
        """A listening socket on the sandbox's loopback, if it provides `Need.LISTENER`. The caller closes it."""

    def record(self, entry: Entry) -> None:
        """Keep this with the episode, however it ends."""


def runs_in_its_image(task: Task, sandbox: EpisodeSandbox) -> bool:
    return bool(task.image or task.build) and Need.IMAGE in sandbox.provides


def start_folder(task: Task, sandbox: EpisodeSandbox) -> str:
    """Where the agent of a terminal task begins. The sandbox must be `ready`."""
    if Need.PRIVATE_PATHS not in sandbox.provides:
        return "."
    if task.starts_in_image_folder and runs_in_its_image(task, sandbox):
        return sandbox.image_folder or "/"
    return task.workdir or "/app"


async def run_in_start_folder(task: Task, sandbox: EpisodeSandbox, command: str, timeout: float) -> CommandResult:
    await sandbox.ready()
    script = f"cd {shlex.quote(start_folder(task, sandbox))}\n{command}"
    return await sandbox.run(script, timeout=timeout, env=task.variables)


@dataclass(frozen=True, slots=True)
class Grade:
    """What a rollout returns: the episode's reward, and how its turns ended.

    `reward` is a number, or a mapping with the key `reward` and up to 32 named parts. A part is a finite number or a
    bool, with a printable name of up to 64 characters. One that is None is skipped, and an invalid one is dropped with
    a warning. The parts of `env.reward` are added to these, and win where names clash.
    """

    reward: Reward
    outcome: Outcome = Outcome.SUBMITTED


@dataclass(frozen=True, slots=True)
class PendingGrade:
    """A grade that takes another sandbox. As with a `Doubt`, `finish` runs once the episode's own is gone."""

    finish: Callable[[FreshSandbox], Awaitable[Reward]]
    outcome: Outcome


class Rollout(Protocol):
    """An environment in its general form. Constructed with `EnvSettings`; one instance serves many episodes at once.

    It may also set `needs_sandbox` or `recoverable` to False, and name `host_paths` that local sandboxes must see.
    """

    lowest_reward: float
    highest_reward: float

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """Runs while the first reply is sampled. Raises `TaskBrokenError` if the task cannot be set up."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | PendingGrade | Reward:
        """Plays one episode and grades it. It lets an `EpisodeError` pass, since that says whose fault it is."""


class RewardRange:
    """The lowest and the highest reward of an environment.

    It warns only once of a reward outside them, since one odd task would otherwise warn in every episode.
    """

    def __init__(self, lowest: float, highest: float) -> None:
        self.lowest = lowest
        self.highest = highest
        self._warned = False

    def clamp(self, reward: float) -> float:
        self.warn_if_outside(reward, "and are clamped to that range")
        return min(max(reward, self.lowest), self.highest)

    def warn_if_outside(self, reward: float, consequence: str) -> None:
        if self._warned or self.lowest <= reward <= self.highest:
            return
        self._warned = True
        log.warning(
            "Some rewards lie outside %g to %g, %s. A policy's fault earns the first and a pass is the second, so set "
            "env.lowest_reward and env.highest_reward.",
            self.lowest,
            self.highest,
            consequence,
        )
