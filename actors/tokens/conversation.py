"""A token history that only grows. Sampled ids are stored as they came, and never decoded and encoded again.

Each turn takes two calls. `Conversation.prompt` appends the new messages' tokens to those so far, for the engine.
`Conversation.record` then keeps that prompt and the sampled reply, with a loss mask that is true for the reply alone.

Observations, the template's text and an end token that is added after a cut reply are all masked. If a history does not
continue an earlier one, it starts a new segment, in which the earlier replies keep their sampled ids and are masked.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sandloop.actors.engines.protocol import Completion
from sandloop.actors.records import Message, ReplySpan, Segment
from sandloop.actors.tokens.template import ChatTemplate, Tools

Ids = NDArray[np.int32]


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """The tokens that an engine is to continue, and the messages that they stand for."""

    token_ids: Ids
    messages: tuple[Message, ...]
    reply_ends: Mapping[int, int]
    """For each earlier reply that it takes from the `TokenCache`: from the messages to the tokens up to its end."""


class TokenCache:
    """The ids of all that one episode has sampled or encoded, which its conversations share.

    When an agent rewrites its history, the replies in it keep their sampled ids, and nothing is encoded twice.
    """

    def __init__(self) -> None:
        self._replies: dict[str, Ids] = {}
        self._encoded: dict[bytes, Ids] = {}

    def add_reply(self, message: Message, token_ids: Ids) -> None:
        self._replies[message["content"]] = token_ids

    def sampled_ids(self, message: Message) -> Ids | None:
        """None unless the message is a reply of this episode, unchanged."""
        content = message.get("content")
        if message["role"] == "assistant" and isinstance(content, str) and len(message) == 2:
            return self._replies.get(content)
        return None

    def encoded(self, encode: Callable[..., list[int]], *arguments: object) -> Ids:
        """`encode(*arguments)`, which is called only the first time."""
        key = hashlib.blake2b(ascii((encode.__name__, arguments)).encode(), digest_size=16).digest()
        if key not in self._encoded:
            self._encoded[key] = np.array(encode(*arguments), np.int32)
        return self._encoded[key]


class Conversation:
    """One unbroken history, and the `Segment` that the learner gets of it. An episode's `Policy` owns one or more."""

    def __init__(self, template: ChatTemplate, tools: Tools | None = None, cache: TokenCache | None = None) -> None:
        self._template = template
        self._tools = tools
        self._cache = cache or TokenCache()
        self._reply_ends: dict[int, int] = {}
        """For each reply: from the number of messages to the number of tokens up to its end."""
        self.segment = Segment.empty()

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """The tokens for the reply to `messages`, which continue this conversation. Nothing is stored yet."""
        known = len(self.segment.messages)
        pieces = [self.segment.token_ids] if known else []
        reply_ends = {}
        start = known  # The first message that has no tokens yet.
        # A rewritten history may hold replies that another conversation sampled. They keep those ids.
        for index in range(known + 1, len(messages) - 1):
            sampled = self._cache.sampled_ids(messages[index])
            if sampled is not None:
                pieces.append(self._encode(messages[:index], start, after=pieces))
                pieces.append(sampled)
                start = index + 1
                reply_ends[start] = sum(map(len, pieces))
        pieces.append(self._encode(messages, start, after=pieces))
        # Copies, since the caller may change its messages later.
        added = [dict(message) for message in messages[known:]]
        return Prompt(np.concatenate(pieces), (*self.segment.messages, *added), reply_ends)

    def _encode(self, messages: Sequence[Message], start: int, after: list[Ids]) -> Ids:
        """The template's tokens for the messages from `start` on. `after` is empty, or ends with the reply before."""
        template = self._template
        if not after:
            return self._cache.encoded(template.opening, messages, self._tools)
        last_id = int(after[-1][-1]) if after[-1].size else None
        end_id = last_id if last_id in template.end_ids else None
        ending = template.ending_of(messages[start - 1]["content"], end_id, messages[start:], self._tools)
        return self._cache.encoded(template.continuation, messages[start:], self._tools, ending)

    def text_of(self, completion: Completion) -> str:
        """Without its end token."""
        ids = completion.token_ids.tolist()
        if ids and ids[-1] in self._template.end_ids:
            ids = ids[:-1]
        return self._template.decode(ids)

    def record(self, prompt: Prompt, completion: Completion, reply: Message, turn: int = 0) -> None:
        """Appends what the prompt added, masked, and then the sampled tokens, which are trained as that `turn`."""
        start = len(prompt.token_ids)
        old = self.segment
        added = _masked(prompt.token_ids[len(old.token_ids) :])
        self.segment = Segment(
            token_ids=np.concatenate([prompt.token_ids, completion.token_ids]),
            loss_mask=np.concatenate([old.loss_mask, added.loss_mask, np.ones(len(completion.token_ids), bool)]),
            logprobs=np.concatenate([old.logprobs, added.logprobs, completion.logprobs]),
            versions=np.concatenate([old.versions, added.versions, completion.versions]),
            messages=(*prompt.messages, dict(reply)),
            tools=tuple(self._tools or ()),
            replies=(*old.replies, ReplySpan(turn, start, start + len(completion.token_ids))),
        )
        self._reply_ends.update(prompt.reply_ends)
        self._reply_ends[len(self.segment.messages)] = len(self.segment.token_ids)
        self._cache.add_reply(reply, completion.token_ids)

    def shared_with(self, messages: Sequence[Message], tools: Tools | None) -> int:
        """How many of the first `messages` it holds, up to the end of one of its replies. The last never counts."""
        if tools != self._tools:
            return 0
        same = 0
        for ours, theirs in zip(self.segment.messages, messages[:-1], strict=False):
            if ours != theirs:
                break
            same += 1
        return max((count for count in self._reply_ends if count <= same), default=0)

    def fork(self, count: int) -> "Conversation":
        """A new one that starts with the tokens of `count` shared messages. They are masked there, and trained here."""
        fork = Conversation(self._template, self._tools, self._cache)
        fork._reply_ends = {messages: tokens for messages, tokens in self._reply_ends.items() if messages <= count}
        fork.segment = _masked(self.segment.token_ids[: self._reply_ends[count]], self.segment.messages[:count])
        return fork


def _masked(token_ids: Ids, messages: tuple[Message, ...] = ()) -> Segment:
    """Tokens that are not trained, and so have no log-probability and no version of the weights."""
    size = len(token_ids)
    return Segment(
        token_ids=token_ids,
        loss_mask=np.zeros(size, bool),
        logprobs=np.zeros(size, np.float32),
        versions=np.full(size, -1, np.int32),
        messages=messages,
    )
