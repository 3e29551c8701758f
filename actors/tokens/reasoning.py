"""How each family of models sets its reasoning apart from its answer. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandloop.actors.engines.reasoning import THINK_MARKS, Reasoning


@dataclass(frozen=True)
class Tags:
    """The reasoning comes first, between two marks. A template may write the first of them into the prompt."""

    opens: str
    closes: str
    ends: Mapping[str, str] = field(default_factory=dict)
    """As for `Channels`."""

    @property
    def sign(self) -> str:
        return self.closes

    def after(self, prompt: str) -> Reasoning:
        """For the reply to a prompt that ends with this text."""
        opens, closes = THINK_MARKS if prompt.rstrip().endswith(THINK_MARKS[0]) else (self.opens, self.closes)
        return Reasoning(opens, closes, is_open=prompt.rstrip().endswith(opens))

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning, and the rest."""
        reasoning, closed, answer = text.partition(self.closes)
        if closed or text.lstrip().startswith(self.opens):
            return reasoning.strip().removeprefix(self.opens).strip(), answer
        return "", text


@dataclass(frozen=True)
class Channels:
    """A reply is a row of messages. The header of each says whether it is reasoning, a call or for the user."""

    sign: str
    """What only the templates and replies of this family have."""
    between: str
    """A pattern for what parts two messages."""
    header: str
    """A pattern for a message's header, also for one that is cut off."""
    thought: str
    call: str
    """A pattern for a header that is part of its call."""
    answer: str
    """What only the header of the answer has."""
    ends: Mapping[str, str]
    """Tokens that end a turn, each with the token that the template writes in its place."""
    header_end: str = ""
    """How that header ends, if more may follow `answer` in it."""

    def after(self, prompt: str) -> Reasoning:
        return Reasoning("", self.answer, is_open=True, header_end=self.header_end)

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning, and the rest. Of the headers only those of calls stay."""
        thoughts = []
        rest = []
        for message in re.split(self.between, text):
            found = re.match(self.header, message)
            header = found[0] if found else ""
            if re.search(self.call, header):
                rest.append(message)
            elif self.thought in header:
                thoughts.append(message.removeprefix(header).strip())
            else:
                rest.append(message.removeprefix(header))
        return "\n\n".join(thoughts), "\n".join(filter(None, rest))


ReasoningStyle = Tags | Channels

THINK = Tags(*THINK_MARKS)
REASONING_STYLES: tuple[ReasoningStyle, ...] = (
    Channels(  # gpt-oss
        sign="<|channel|>",
        between=r"<\|end\|>(?:\s*+<\|start\|>(?:assistant)?)?|<\|start\|>assistant",
        header=r"\s*+(?:to=|<\|channel\|>)(?:[^\n]{0,300}?<\|message\|>|[^\n]*+)",
        thought="<|channel|>analysis",
        call="to=",
        answer="<|channel|>final",
        header_end="<|message|>",
        ends={"<|return|>": "<|end|>", "<|call|>": "<|call|>"},
    ),
    Channels(  # Muse
        sign="<|eom|>",
        between=r"<\|eom\|>(?:<\|start\|>(?:assistant)?)?",
        header=r"\s*+to=[^\s<]*+(?:<\|message\|>)?|<\|message\|>",
        thought="to=self<",
        call="(?!)",
        answer="to=user<|message|>",
        ends={"<|eot|>": "<|eot|>"},
    ),
    Channels(  # Inkling
        sign="<|content_text|>",
        between=r"<\|end_message\|>(?:<\|message_model\|>)?",
        header=r"[\w.-]*+<\|content_\w++\|>",
        thought="<|content_thinking|>",
        call="content_invoke",
        answer="<|content_text|>",
        ends={"<|content_model_end_sampling|>": "<|content_model_end_sampling|>"},
    ),
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    THINK,
)
