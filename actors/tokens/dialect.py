"""How a family of models writes its reasoning and its tool calls, and which tokens end its turn. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandloop.actors.tokens.call_forms import CALL_FORMS, QWEN_JSON
from sandloop.actors.tokens.call_reader import CallForm, MalformedCallError, ToolCall
from sandloop.actors.tokens.reasoning import REASONING_STYLES, THINK, Channels, ReasoningStyle
from sandloop.actors.tokens.tool_calls import fenced_blocks


@dataclass(frozen=True, slots=True)
class Parts:
    """A reply, taken apart. The fields are those of a `Reply`."""

    reasoning: str
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    calls_at: int | None = None
    malformed: str | None = None


@dataclass(frozen=True)
class Dialect:
    """Reads one model's replies. Its `ChatTemplate` finds it by a proof, and owns it."""

    reasoning: ReasoningStyle = THINK
    calls: CallForm = QWEN_JSON
    """The default is also the form that a model without tool calls of its own is told to write."""

    @property
    def ends(self) -> Mapping[str, str]:
        """Tokens that end a turn, each with the token that the template writes in its place."""
        return {**self.reasoning.ends, **self.calls.ends}

    def read(self, text: str, prompt: str = "", *, with_calls: bool = True) -> Parts:
        """`text` is without its end token. Of the `prompt` the end is enough. Nothing in the reasoning is a call."""
        reasoning, rest = self._split(text, prompt)
        try:
            calls = tuple(self.calls.read(rest)) if with_calls else ()
        except MalformedCallError as error:
            return Parts(reasoning, rest, malformed=str(error))
        return Parts(reasoning, rest, calls, self.calls.position_in(rest) if calls else None)

    def _split(self, text: str, prompt: str) -> tuple[str, str]:
        style = self.reasoning
        if isinstance(style, Channels):
            return style.split(text)
        if not style.after(prompt).opens:
            return style.split(style.opens + text)
        reasoning, rest = style.split(text)
        # Some models leave the first mark out. But a command, too, may hold the second, as `grep '</think>'` does.
        if reasoning and not text.lstrip().startswith(style.opens) and self._is_in_an_action(reasoning, text):
            return "", text
        return reasoning, rest

    def _is_in_an_action(self, before: str, whole: str) -> bool:
        """Whether an action starts in `before`, and ends only after it."""
        if not self._is_readable(before):
            return self._is_readable(whole)
        return not _has_closed_blocks(before) and _has_closed_blocks(whole)

    def _is_readable(self, text: str) -> bool:
        try:
            self.calls.read(text)
        except MalformedCallError:
            return False
        return True


def _has_closed_blocks(text: str) -> bool:
    return all(block.closed for block in fenced_blocks(text, unnamed="bash", cut_short=True))


def dialect_of(replies: Sequence[str]) -> Dialect:
    """For stored replies, whose template is not at hand: the dialect that reads the most of them."""
    style = max(reversed(REASONING_STYLES), key=lambda style: sum(style.sign in reply for reply in replies))
    dialects = [Dialect(style, form) for form in CALL_FORMS]

    def fit(dialect: Dialect) -> tuple[int, int]:
        read = [dialect.read(reply) for reply in replies]
        return sum(bool(parts.tool_calls) for parts in read), sum(bool(parts.malformed) for parts in read)

    return max(dialects, key=fit)
