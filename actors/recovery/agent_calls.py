"""The calls that an agent made to the policy, and how those of a replay are matched with them. Pure."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandloop.actors.errors import TooLongError
from sandloop.actors.records import Message
from sandloop.actors.recovery.agent_handles import Handles, without_handles
from sandloop.actors.recovery.replay import masked
from sandloop.actors.tokens.generate import Options, Reply

# As in opencode's system prompt. A preempted job may go on the next day.
_DAY = re.compile(r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) [A-Z][a-z]{2} \d\d \d{4}\b")
# Claude Code and opencode save a long output under a random name, and tell the model of it.
_SAVED_OUTPUT = re.compile(
    r"(?<= )/[\w./-]{0,200}/(?:[0-9a-f-]{36}/tool-results/\w+\.txt|opencode/tool-output/tool_\w+)"
)
# Codex labels each output at random, estimates its length with the times in it, and has a random folder on PATH.
_CODEX_NOISE = re.compile(r"\AChunk ID: \w+$|^Original token count: \d+$|/codex-arg0\w+", re.MULTILINE)


@dataclass(eq=False)
class Call:
    """A request as the model saw it, with its answer and the state of the sandbox when it was made."""

    step: int
    """Of the task. The agent is started once for each."""
    messages: list[Message]
    options: Options
    digest: str | None
    """Of the files. None if it was not taken, and empty if it cannot be."""
    used: float
    """The agent's own time so far."""
    answer: Reply | TooLongError | None = None
    """None while it is sampled, and if the sandbox was lost meanwhile."""
    waited: float = 0.0
    """For the answer."""
    forgotten: bool = False

    @property
    def is_turn(self) -> bool:
        """A replay must repeat each of these. Titles and summaries may come and go."""
        return self.options.get("train", True) and not self.forgotten

    def is_like(self, options: Options) -> bool:
        same_use = self.options.get("train", True) == options.get("train", True)
        return same_use and bool(self.options.get("tools")) == bool(options.get("tools"))

    def is_repeated_by(self, messages: Sequence[Message], options: Options) -> bool:
        if len(messages) != len(self.messages) or options != self.options:
            return False
        return all(map(_is_same, self.messages, messages))


def _is_same(first: Message, again: Message) -> bool:
    return first == again or _masked(first) == _masked(again)


def _masked(message: Message) -> Message:
    text = _DAY.sub("DAY", _SAVED_OUTPUT.sub("SAVED", message["content"]))
    text = _CODEX_NOISE.sub("NOISE", without_handles(text))
    # mini-swe-agent shows outputs as JSON, where the `n` of a line break would seem to be part of the next word.
    text = text.replace("\\n", "\\n ").replace("\\t", "\\t ")
    return {**message, "content": masked(text.encode(errors="surrogatepass"))}


def moved_outputs(seen: Sequence[Message], again: Sequence[Message]) -> dict[str, str]:
    """From where the model was told that long outputs are saved, to where the replay has saved them."""
    moved: dict[str, str] = {}
    for first, second in zip(seen, again, strict=True):
        if first != second:
            paths = zip(_SAVED_OUTPUT.findall(first["content"]), _SAVED_OUTPUT.findall(second["content"]), strict=False)
            moved |= {old: new for old, new in paths if old != new}
    return moved


class FirstSeen:
    """Puts back what the model saw the first time, wherever a replayed agent's history has another time or id."""

    def __init__(self) -> None:
        self._originals: dict[int, Message] = {}

    def learn(self, sent: Sequence[Message], seen: Sequence[Message]) -> None:
        for place, again, first in zip(_places(sent), sent, seen, strict=True):
            if again != first:
                self._originals[place] = first

    def restore(self, sent: Sequence[Message], handles: Handles | None = None) -> list[Message]:
        """With `handles`, a message that is new names things as the model knows them."""
        if not self._originals:
            return list(sent)
        renamed = map(handles.for_model, sent) if handles else sent
        return [self._originals.get(place, message) for place, message in zip(_places(sent), renamed, strict=True)]


def _places(messages: Sequence[Message]) -> Iterator[int]:
    """A hash of the history up to each message, since equal outputs of a replay may stand for different ones."""
    so_far = 0
    for message in messages:
        so_far = hash((so_far, message["role"], message["content"]))
        yield so_far
