"""What every engine provides. Token ids go in and come out; text never does."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sandloop.actors.engines.reasoning import Reasoning
from sandloop.actors.errors import RunError
from sandloop.actors.records import BroadcastStage, WeightBucket


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A model's tokenizer in a form that env workers can use without importing torch."""

    tokenizer_json: str
    chat_template: str
    end_ids: frozenset[int]
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """Variables of the template, such as `bos_token`."""
    context_length: int = 1 << 30
    has_model: bool = True
    """False if the engine's log-probabilities are made up, and so cannot be compared with the learner's."""
    has_tokens: bool = True
    """False for a chat API, which has neither a tokenizer nor a template."""


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Asks an engine for one reply."""

    prompt_ids: NDArray[np.int32]
    max_tokens: int
    temperature: float = 1.0
    """0 is greedy, with log-probabilities at temperature 1."""
    stop_after: tuple[str, ...] = ()
    """The reply ends with the token that completes the last of these, once all have appeared in order."""
    seed: int = 0
    cache_version: int = 0
    """Requests share cached prefixes only if this is equal, so a new group never reads older weights' cache."""
    turn: int = 0
    stop: tuple[str, ...] = ()
    """It also ends with the token that completes any of these."""
    shaping: Mapping[str, float] = field(default_factory=dict)
    """`top_p` and the like, by vLLM's names. Empty if it is trained: the learner must reproduce each probability."""
    urgent: bool = False
    """It goes before the requests that are waiting."""
    stop_after_block: bool = False
    """The reply ends where its first fenced block does. An engine may ignore this and go by `stop_after`, which
    then names the next possible end: it is asked to go on if that was too early."""
    reasoning: Reasoning | None = None
    """With it, the stops above count only once the reply's reasoning is over."""
    end_ids: frozenset[int] = frozenset()
    """Tokens that end the reply besides the vocabulary's own: those with which the chat template ends a turn."""
    episode: str = ""
    """Whose room in the cache it takes. A request of no episode is never paused."""


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """An engine's reply. For each token it has the log-probability, and the version of the weights that sampled it."""

    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    truncated: bool
    """Whether `max_tokens` ended it."""
    cached_tokens: int | None = None
    """How many of the prompt's tokens the engine found in its cache, if it says."""
    prefill_seconds: float = 0.0
    """Until its first token."""
    paused_seconds: float = 0.0
    """For how long the request waited for room in the cache, before the engine got it."""


@dataclass(frozen=True, slots=True)
class CacheSize:
    """How much an engine's prefix cache holds."""

    tokens: int
    """0 if it has none, or does not know."""
    block: int = 1
    """It keeps and finds tokens in whole blocks of so many."""
    per_context: int = 0
    """The tokens' worth that each context takes besides its own, as for the state of recurrent layers."""


class EngineRefusedError(RunError):
    """An engine's server takes no more requests, and would take none from a new engine. It stops the run."""


class Engine(Protocol):
    """Samples replies. It is constructed with an `EngineSpec`, in an actor that the driver owns.

    For a class of your own, set `engine.kind = "package.module:Name"`. Its settings are in `spec.settings.options`.
    Temperature is a trained request's only sampling setting, so a model's own generation defaults must be ignored.

    Besides the five methods below, it may have these three:

    - `async load_adapter(buckets, version)` takes `LAYER.lora_A.weight` and `LAYER.lora_B.weight` for each layer. B
      includes LoRA's scale, and `spec.adapter` gives the rank. Without this method the engine gets merged weights.
    - `async weight_digests(shapes)` returns each named tensor's checksum, as `actors/modeling/digests.py` computes it.
      Without it, only log-probabilities are checked after a sync.
    - `prefix_cache_size()` returns a `CacheSize`, so that episodes are paused while the cache is full. To get a hit
      rate, also fill in `Completion.cached_tokens`.
    """

    async def start(self) -> Vocabulary: ...

    async def generate(self, request: Request) -> Completion:
        """Cancelling the call aborts the request."""

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        """Requests in flight go on with the new weights, from their next token."""

    async def seconds_stuck(self) -> float:
        """How long it has had requests and made no progress on any.

        Raises `EngineLostError` if it is dead, and `EngineRefusedError` if replacing it would not help.
        """

    async def close(self) -> None: ...


@runtime_checkable
class HasCache(Protocol):
    """An engine that knows the size of its prefix cache, once it has started. Episodes are admitted by that."""

    def prefix_cache_size(self) -> CacheSize: ...


class BroadcastReceiver(Protocol):
    """An engine that can take its weights over NCCL."""

    async def receive_broadcast(self, stage: BroadcastStage, details: dict[str, Any]) -> None: ...


class StallClock:
    """Works out an engine's `seconds_stuck`, which notices a model that hangs while the event loop still answers."""

    def __init__(self) -> None:
        self._open_requests = 0
        self._last_progress = 0.0

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    @contextmanager
    def request(self) -> Iterator[None]:
        """The clock runs only while a request is open."""
        if not self._open_requests:
            self.note_progress()
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    def seconds_stuck(self) -> float:
        return time.monotonic() - self._last_progress if self._open_requests else 0.0
