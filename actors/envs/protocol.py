"""What an environment is given, and what it returns. It knows nothing of Ray, tokens or retries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from actors.records import GraderLog, Message, Need, Outcome, Task, Turn
from actors.sandboxes.protocol import Grader, Shell
from actors.tokens.tool_calls import ToolCall


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    """Without the reasoning."""
    message: Message
    """Append this to the history as it is, so that the next turn continues the same tokens."""
    tool_calls: tuple[ToolCall, ...] = ()
    malformed: str | None = None
    """Why the tool calls could not be read, in words for the model."""
    truncated: bool = False


class Generate(Protocol):
    """The policy. It keeps the tokens of every call."""

    @property
    def has_tools(self) -> bool:
        """Whether the model's template has tool calls in a form that can be read."""

    async def __call__(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop_after: tuple[str, ...] = (),
    ) -> Reply:
        """Reply to the whole history. Raises `OutOfTokensError` when there is no room left."""


class EpisodeSandbox(Shell, Protocol):
    """The episode's sandbox. It is created and set up in the background, and awaited on first use."""

    provides: frozenset[Need]

    async def ready(self) -> None:
        """Wait for the create and the set-up, as every other call does first."""

    async def grader(self) -> Grader: ...

    def record(self, entry: Turn | GraderLog) -> None:
        """Keep this with the episode, however it ends."""


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float
    outcome: Outcome = Outcome.SUBMITTED


class Environment(Protocol):
    """Constructed with `EnvSettings`. One instance serves many episodes at once."""

    lowest_reward: float
    highest_reward: float

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """Runs while the first reply is sampled. Raises `TaskBrokenError` if the task cannot be set up."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | float: ...
