"""Keeps an episode's replies, and gives them again in the trial of a turn that may kill its sandbox."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Unpack

from actors.errors import OutOfTokensError
from actors.records import Message
from actors.tokens.generate import Generate, Options, Reply


class Recorder:
    def __init__(self, generate: Generate) -> None:
        self._generate, self.has_tools, self.turn_tokens = generate, generate.has_tools, generate.turn_tokens
        self.replies: list[Reply] = []
        self.last_exchange: tuple[Sequence[Message], str] = (), ""
        """The history with the last trained reply, and that reply's text."""
        self.truncated, self.ran_out, self.seconds = False, False, 0.0

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        began = time.monotonic()
        try:
            self.replies.append(reply := await self._generate(messages, **options))
        except OutOfTokensError:
            self.ran_out = True
            raise
        self.seconds += time.monotonic() - began
        if options.get("train", True):
            self.last_exchange, self.truncated = ([*messages, reply.message], reply.text), reply.truncated
        return reply

    def forget(self, reply: Reply) -> None:
        self._generate.forget(reply)


class SurvivedError(Exception):
    """The replay got past the turn at which the sandbox had died."""


class RecordedReplies:
    def __init__(self, recorded: Recorder) -> None:
        self.has_tools, self.turn_tokens = recorded.has_tools, recorded.turn_tokens
        self._ran_out, self.left = recorded.ran_out, deque(recorded.replies)

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        if not self.left:
            raise OutOfTokensError if self._ran_out else SurvivedError
        return self.left.popleft()

    def forget(self, reply: Reply) -> None:
        """Nothing of a trial is trained."""
