"""A reply while it is being sampled. Every engine ends replies by this one rule."""

import time
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sandloop.actors.engines.fences import FirstBlock
from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.engines.reasoning import AnswerFilter


class PartialCompletion:
    """Collects one request's tokens, and says when they are complete. The engine makes one for each request."""

    def __init__(self, request: Request, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._max_tokens = request.max_tokens
        self._tokenizer = tokenizer
        self._end_ids = end_ids | request.end_ids
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._text_stops = _text_stops(request)
        self._answer = AnswerFilter(request.reasoning) if request.reasoning else None
        self._stopped = False
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._began = time.monotonic()
        self._prefill_seconds = 0.0
        self.cached_tokens: int | None = None
        """For the engine to set: how much of the prompt it found in its cache."""

    def add(self, token: int, logprob: float, version: int) -> bool:
        """Returns whether the reply is complete with this token."""
        if not self.ids:
            self._prefill_seconds = time.monotonic() - self._began
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        self._stopped = token in self._end_ids or self._completes_a_text_stop(token)
        return self._stopped or len(self.ids) >= self._max_tokens

    def _completes_a_text_stop(self, token: int) -> bool:
        if not self._text_stops:
            return False
        text = self._decoder.step(self._tokenizer, token)
        if text and self._answer:
            text = self._answer.answer_in(text)
        if not text:  # As when the token ends in the middle of a character.
            return False
        # After a mark that may have been quoted, only the rest of the reply shows whether a block is still reasoning.
        in_doubt = self._answer is not None and self._answer.in_doubt
        return any(stop.ends_with(text) for stop in self._text_stops if not (in_doubt and isinstance(stop, FirstBlock)))

    def completion(self) -> Completion:
        return Completion(
            np.array(self.ids, np.int32),
            np.array(self._logprobs, np.float32),
            np.array(self._versions, np.int32),
            truncated=not self._stopped,
            cached_tokens=self.cached_tokens,
            prefill_seconds=self._prefill_seconds,
        )


class _AnyOf:
    """Watches a reply, piece by piece, for the first of some strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._longest = max(len(string) for string in strings)
        self._tail = ""

    def ends_with(self, text: str) -> bool:
        self._tail = self._tail[-self._longest :] + text
        return any(string in self._tail for string in self._strings)


class _AllInOrder:
    """Watches a reply, piece by piece, until some strings have appeared one after another."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._awaited = list(strings)
        self._tail = ""

    def ends_with(self, text: str) -> bool:
        self._tail += text
        while self._awaited and self._awaited[0] in self._tail:
            _, _, self._tail = self._tail.partition(self._awaited.pop(0))
        if not self._awaited:
            return True
        self._tail = self._tail[-len(self._awaited[0]) :]
        return False


def up_to_its_stop(text: str, request: Request) -> str:
    """For a reply that was sampled without the request's stops: the part that there would have been with them."""
    stops = _text_stops(request)
    for end, character in enumerate(text if stops else "", start=1):
        if any(stop.ends_with(character) for stop in stops):
            return text[:end]
    return text


def _text_stops(request: Request) -> list[_AnyOf | _AllInOrder | FirstBlock]:
    stops: list[_AnyOf | _AllInOrder | FirstBlock] = []
    if request.stop:
        stops.append(_AnyOf(request.stop))
    if request.stop_after_block:
        stops.append(FirstBlock())
    elif request.stop_after:
        stops.append(_AllInOrder(request.stop_after))
    return stops
