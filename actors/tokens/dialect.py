"""How a family of models writes its reasoning and its tool calls, and which tokens end its turn. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandloop.actors.tokens.call_forms import CALL_FORMS, QWEN_JSON
from sandloop.actors.tokens.call_reader import CallForm, MalformedCallError, ToolCall
from sandloop.actors.tokens.reasoning import REASONING_STYLES, THINK, Channels, ReasoningStyle
from sandloop.actors.tokens.reasoning_reader import ReasoningReader, Split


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

    def read(self, text: str, prompt: str = "", *, with_calls: bool = True, cut_short: bool = False) -> Parts:
        """`text` is without its end token, and `cut_short` if it had none. Of the `prompt` the end is enough."""
        split = self._split(text, prompt, with_calls, cut_short)
        try:
            calls = tuple(self.calls.read(split.answer)) if with_calls else ()
        except MalformedCallError as error:
            return Parts(split.reasoning, split.answer, malformed=str(error))
        if split.unclear:
            return Parts(split.reasoning, split.answer, malformed=split.unclear)
        return Parts(split.reasoning, split.answer, calls, self.calls.position_in(split.answer) if calls else None)

    def _split(self, text: str, prompt: str, with_calls: bool, cut_short: bool) -> Split:
        style = self.reasoning
        marks = THINK.after("") if isinstance(style, Channels) else style.after(prompt)
        reader = ReasoningReader(marks, self.calls, with_calls, cut_short, knows_the_prompt=bool(prompt))
        if not isinstance(style, Channels):
            return reader.split(text)
        thought, rest = style.split(text)
        split = reader.split(rest)
        reasoning = "\n\n".join(filter(None, [thought, split.reasoning]))
        return Split(reasoning, split.answer, split.unclear or reader.only_thought(thought, rest))


def dialect_of(replies: Sequence[str]) -> Dialect:
    """For stored replies, whose template is not at hand: the dialect that reads the most of them."""
    style = max(reversed(REASONING_STYLES), key=lambda style: sum(style.sign in reply for reply in replies))
    dialects = [Dialect(style, form) for form in CALL_FORMS]

    def fit(dialect: Dialect) -> tuple[int, int]:
        read = [dialect.read(reply) for reply in replies]
        return sum(bool(parts.tool_calls) for parts in read), sum(bool(parts.malformed) for parts in read)

    return max(dialects, key=fit)
