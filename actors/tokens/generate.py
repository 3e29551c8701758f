"""The policy as its callers see it: messages in, a reply out, and no tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict, Unpack

from sandloop.actors.records import Message
from sandloop.actors.tokens.tool_calls import ToolCall


@dataclass(frozen=True, slots=True)
class Reply:
    """What `generate` returns: one reply of the policy, with its reasoning and its tool calls set apart."""

    text: str
    """Without the reasoning, and without a `stop` text."""
    message: Message
    """Append this to the history as it is, so that the next turn continues the same tokens."""
    tool_calls: tuple[ToolCall, ...] = ()
    malformed: str | None = None
    """Why the tool calls could not be read, in words for the model."""
    truncated: bool = False
    reasoning: str = ""
    stopped_at: str | None = None
    """The `stop` text that ended it."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    rewards: list[float] = field(default_factory=list, compare=False, repr=False, kw_only=True)
    """What `add_reward` was given. The episode checks them and adds them up at its end."""
    calls_at: int | None = field(default=None, kw_only=True)
    """Where in `text` the tool calls start. None if there are none, or if they came apart from it."""

    @property
    def prose(self) -> str:
        """The text before the tool calls."""
        return self.text[: self.calls_at]

    def add_reward(self, reward: float) -> None:
        """Rewards this turn alone, at any time before the rollout returns. It adds to the episode's reward.

        A reward for a reply with `train=False` excludes the episode. After a fault of the policy, none counts.
        """
        self.rewards.append(reward)


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`."""

    tools: Sequence[Mapping[str, Any]] | None
    max_tokens: int
    stop: Sequence[str]
    """The reply ends at the first of any of these. Like the two below, they are not sought in the reasoning."""
    stop_after: Sequence[str]
    """The reply ends once all of these have appeared, in order."""
    stop_after_block: bool
    """In place of `stop_after`: the reply ends where its first fenced block does, whatever fences that holds."""
    for_lack_of_tools: bool
    """Whether the prompt asks for fenced blocks only because `has_tools` is false. The user is then told why."""
    train: bool
    """False for a call that is no action, such as a summary. Only such a call may set the options below."""
    temperature: float
    seed: int
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


class Generate(Protocol):
    """An environment's way to the policy. It samples with the run's settings, and keeps the tokens of every call.

    Any call takes `tools`, `max_tokens`, `stop`, `stop_after` and `stop_after_block`. The reply ends at the first text
    of `stop`, once all texts of `stop_after` have appeared, or after its first fenced block. None of these applies
    inside reasoning. To end a reply with its reasoning, put the closing tag, such as `</think>`, in `stop`.

    With `train=False`, the reply is not trained on. Only such a call may set `temperature`, `seed`, `top_p`, `top_k`,
    `min_p`, `repetition_penalty`, `presence_penalty` or `frequency_penalty`, because the learner could not reproduce
    them.

    When an episode is run again after a crash or a resume, it gets the replies that it had. If it then asks for
    something else, it starts over. So take randomness from the task, and measure time by a `CommandResult`'s `seconds`.
    """

    @property
    def has_tools(self) -> bool:
        """Whether the model's template has tool calls. If not, tools are described in the system prompt."""

    @property
    def turn_tokens(self) -> int:
        """The run's limit on a reply."""

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        """Reply to the whole history. Raises `OutOfTokensError` when there is no room left."""

    def forget(self, reply: Reply) -> None:
        """Do not train the conversation that ended with this reply, after all."""
