"""A reply while it is being sampled. Every engine ends replies by this one rule."""

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from actors.engines.protocol import Completion, Request


class Draft:
    def __init__(self, request: Request, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._max_tokens, self._tokenizer, self._end_ids = request.max_tokens, tokenizer, end_ids
        self._stops = list(request.stop_after)
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._any_stops, self._unmatched, self._tail = request.stop, "", ""
        self._stopped = False
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    def add(self, token: int, logprob: float, version: int) -> bool:
        """Whether the reply is complete with this token."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        text = self._decoder.step(self._tokenizer, token) if self._stops or self._any_stops else None
        self._stopped = token in self._end_ids or bool(
            text and (self._completes_any(text) or self._completes_all(text))
        )
        return self._stopped or len(self.ids) >= self._max_tokens

    def _completes_any(self, text: str) -> bool:
        self._tail = self._tail[-max(map(len, self._any_stops), default=1) :] + text
        return any(stop in self._tail for stop in self._any_stops)

    def _completes_all(self, text: str) -> bool:
        if not self._stops:
            return False
        self._unmatched += text
        while self._stops and self._stops[0] in self._unmatched:
            self._unmatched = self._unmatched.partition(self._stops.pop(0))[2]
        if self._stops:
            self._unmatched = self._unmatched[-len(self._stops[0]) :]
        return not self._stops

    def completion(self) -> Completion:
        return Completion(
            np.array(self.ids, np.int32),
            np.array(self._logprobs, np.float32),
            np.array(self._versions, np.int32),
            truncated=not self._stopped,
        )
