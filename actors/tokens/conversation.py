"""A token history that only grows. Sampled ids are stored as they came, and never decoded and encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from actors.engines.protocol import Completion
from actors.records import Message, Segment
from actors.tokens.template import ChatTemplate, Tools


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    token_ids: NDArray[np.int32]
    messages: tuple[Message, ...]


class Conversation:
    def __init__(self, template: ChatTemplate, tools: Tools | None = None) -> None:
        self._template, self._tools = template, tools
        self.segment = Segment.empty()

    def is_continued_by(self, messages: Sequence[Message], tools: Tools | None) -> bool:
        known = self.segment.messages
        return tools == self._tools and len(messages) > len(known) and tuple(messages[: len(known)]) == known

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """The tokens for the reply to `messages`, which continue this conversation. Nothing is stored yet."""
        history = self.segment.token_ids
        if not history.size:
            added = self._template.opening(messages, self._tools)
        else:
            added = self._template.continuation(messages[len(self.segment.messages) :], self._tools)
            # The template's end token stays, masked, only where the reply stopped without one.
            if added and added[0] == history[-1] and added[0] in self._template.vocabulary.end_ids:
                del added[0]
        return Prompt(np.concatenate([history, np.array(added, np.int32)]), tuple(map(dict, messages)))

    def text_of(self, completion: Completion) -> str:
        ids = completion.token_ids.tolist()
        return self._template.decode(ids[:-1] if ids and ids[-1] in self._template.vocabulary.end_ids else ids)

    def record(self, prompt: Prompt, completion: Completion, reply: Message) -> None:
        old, added = self.segment, len(prompt.token_ids) - len(self.segment.token_ids)
        self.segment = Segment(
            np.concatenate([prompt.token_ids, completion.token_ids]),
            np.concatenate([old.loss_mask, np.zeros(added, bool), np.ones(len(completion.token_ids), bool)]),
            np.concatenate([old.logprobs, np.zeros(added, np.float32), completion.logprobs]),
            np.concatenate([old.versions, np.full(added, -1, np.int32), completion.versions]),
            (*prompt.messages, dict(reply)),
        )
