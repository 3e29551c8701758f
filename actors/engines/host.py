"""The part inside an engine's actor: the engine, behind the admission to its cache."""

import asyncio
import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sandloop.actors.engines.admission import Admission, Context, Ticket
from sandloop.actors.engines.protocol import CacheSize, Completion, Engine, HasCache, Request, Vocabulary
from sandloop.actors.engines.settings import ENGINES, EngineSpec
from sandloop.actors.process import heavy_imports

# Shared prefixes are found in pieces. With so many to a cache they are exact enough, and quick to count.
_PIECES_A_CACHE = 4096
_SMALLEST_PIECE = 16


@dataclass(slots=True)
class CacheUse:
    """Counts of prompt tokens, over the requests whose engine said how many it found in its cache."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    """Those that the same episode had sent in its last request, and that were no longer there."""

    def add(self, other: "CacheUse") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.recomputed_tokens += other.recomputed_tokens


@dataclass(frozen=True, slots=True)
class EngineReport:
    """What has happened on an engine since its last report."""

    tokens: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each episode whose context has changed, the length of its first prompt and of the context."""
    pauses: Mapping[str, float] = field(default_factory=dict)
    """The seconds for which each episode was paused."""
    paused: int = 0
    """How many episodes are paused now."""
    use: CacheUse = field(default_factory=CacheUse)


class EngineHost:
    """Holds an episode's request back while the cache has no room for it. Other calls go straight to the engine.

    The engine never sees a request that is held back, so the wait is no part of its `seconds_stuck`.
    """

    def __init__(self, spec: EngineSpec) -> None:
        kind = spec.settings.kind
        with heavy_imports():
            build = pkgutil.resolve_name(ENGINES.get(kind, kind))
        self._engine: Engine = build(spec)
        self._given_capacity = spec.settings.cache_tokens
        self._admission = Admission(math.inf)
        self._piece = 0
        self._block = 1
        self._turns: dict[Ticket, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tokens: dict[str, tuple[int, int]] = {}
        self._use = CacheUse()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def start(self) -> Vocabulary:
        vocabulary = await self._engine.start()
        size = self._engine.prefix_cache_size() if isinstance(self._engine, HasCache) else CacheSize(0)
        tokens = self._given_capacity or size.tokens
        if tokens:
            self._piece = max(tokens // _PIECES_A_CACHE, _SMALLEST_PIECE)
            capacity = math.inf if self._given_capacity == 0 else tokens
            self._block = size.block
            # A context's last block is half empty, on average.
            self._admission = Admission(capacity, self._piece, size.per_context + size.block // 2)
        return vocabulary

    async def generate(self, request: Request) -> Completion:
        if not request.episode:
            return await self._engine.generate(request)
        now = asyncio.get_running_loop().time
        context = self._context_of(request)
        seen = self._admission.tokens_seen(request.episode, context)
        ticket = self._admission.ask(request.episode, context)
        first_prompt = self._admission.first_prompt(request.episode)
        self._tokens[request.episode] = first_prompt, context.tokens
        sampled = 0
        try:
            paused = await self._wait_for_room(ticket)
            completion = await self._engine.generate(request)
            sampled = len(completion.token_ids)
            self._tokens[request.episode] = first_prompt, context.tokens + sampled
            self._count(context.tokens, seen, completion)
            return replace(completion, paused_seconds=paused) if paused else completion
        finally:
            self._admission.leave(ticket, now(), sampled)
            self._admit()

    async def exchange(self, ended: Sequence[str]) -> EngineReport:
        """The driver says which episodes have ended, since a worker that dies could not."""
        for episode in ended:
            self._admission.end(episode)
        self._admit()
        pauses = self._admission.take_pauses(asyncio.get_running_loop().time())
        report = EngineReport(self._tokens, pauses, self._admission.paused, self._use)
        self._tokens = {}
        self._use = CacheUse()
        return report

    def _context_of(self, request: Request) -> Context:
        ids = request.prompt_ids
        if not self._piece:
            return Context(len(ids))
        pieces = []
        so_far = request.cache_version
        for end in range(self._piece, len(ids) + 1, self._piece):
            so_far = hash((so_far, ids[end - self._piece : end].tobytes()))
            pieces.append(so_far)
        return Context(len(ids), tuple(pieces))

    async def _wait_for_room(self, ticket: Ticket) -> float:
        """Returns the seconds that it waited."""
        self._admit()
        if ticket.is_admitted:
            return 0.0
        now = asyncio.get_running_loop().time
        began = now()
        self._turns[ticket] = asyncio.Event()
        try:
            await self._turns[ticket].wait()
        finally:
            del self._turns[ticket]
        return now() - began

    def _admit(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        for ticket in self._admission.admit(now):
            if ticket in self._turns:
                self._turns[ticket].set()
        if self._timer:
            self._timer.cancel()
        expiry = self._admission.next_expiry(now)
        # A loop may run a timer a little early, so it is never set for less than a moment.
        self._timer = loop.call_later(max(expiry - now, 0.001), self._admit) if expiry < math.inf else None

    def _count(self, prompt_tokens: int, seen: int, completion: Completion) -> None:
        cached = completion.cached_tokens
        if cached is None:
            return
        self._admission.note_prefill(prompt_tokens - cached, completion.prefill_seconds)
        # An engine caches whole blocks, so a shortfall of less is no loss.
        recomputed = seen - cached if seen - cached >= self._block else 0
        self._use.add(CacheUse(prompt_tokens, cached, recomputed))
