"""Decides which episodes may use an engine now, so that their contexts stay in its cache. Pure: the caller gives times.

Episodes rank by their first request. A request goes ahead if its episode fits into the cache beside all older ones, and
otherwise waits. So the oldest never waits, and every episode gets its turn.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

# Shares of the cache, which apply only once it is overfull. The rest is for replies that are being sampled, and for
# what ended and paused episodes have left there, which an engine that evicts by age may keep longer than a live one.
_TO_GO_ON = 0.85
# Lower, so that an episode that starts or resumes is not paused again as soon as the others grow.
_TO_START = 0.7
# While the older episodes use less than this, one large context must not leave the rest of the cache idle.
_MOSTLY_FREE = 0.5
# Bounds on how long an episode keeps its room while it is away, in seconds.
_LEAST_PATIENCE = 2.0
_MOST_PATIENCE = 60.0
_PATIENCE_UNMEASURED = 10.0


@dataclass(frozen=True, slots=True)
class Context:
    """The tokens of one conversation, as far as the cache is concerned."""

    tokens: int
    pieces: tuple[int, ...] = ()
    """For each whole piece of its prompt, a hash of everything up to that piece's end."""


@dataclass(eq=False, slots=True)
class Ticket:
    """One request, from `Admission.ask` to `Admission.leave`."""

    episode: str
    context: Context
    is_admitted: bool = False


@dataclass(slots=True)
class _Claim:
    first_prompt: int
    tickets: list[Ticket] = field(default_factory=list)
    kept: Context | None = None
    """What its last reply left in the cache."""
    replies: int = 0
    away_since: float = 0.0
    has_room: bool = False
    has_ended: bool = False

    @property
    def waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets if not ticket.is_admitted]


class Admission:
    """The books of one engine's cache. Its `EngineHost` calls `admit` after each change, and at `next_expiry`."""

    def __init__(self, capacity: float, piece: int = 1, per_context: int = 0) -> None:
        """All three are in tokens. `per_context` is what a context takes whatever its length."""
        self._capacity = capacity
        self._piece = piece
        self._per_context = per_context
        self._claims: dict[str, _Claim] = {}
        """The oldest first."""
        self._at_most = 0
        """The size of all contexts, if none shared a token. While that fits, nothing has to be worked out."""
        self._waiting: dict[Ticket, None] = {}
        self._paused_since: dict[str, float] = {}
        self._pauses: defaultdict[str, float] = defaultdict(float)
        self._came_back: Counter[int] = Counter()
        """How many episodes asked again, by their number of replies until then."""
        self._ended: Counter[int] = Counter()
        self._prefill_rate = 0.0

    @property
    def paused(self) -> int:
        return len(self._paused_since)

    @property
    def patience(self) -> float:
        """The time to compute a whole cache. Room that stays unused for longer costs more than filling it again."""
        if not self._prefill_rate:
            return _PATIENCE_UNMEASURED
        return min(max(self._capacity / self._prefill_rate, _LEAST_PATIENCE), _MOST_PATIENCE)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Only the fastest counts, since the others have also waited for their turn."""
        if seconds > 0:
            self._prefill_rate = max(self._prefill_rate, tokens / seconds)

    def tokens_seen(self, episode: str, context: Context) -> int:
        """How much of this context the episode's last request had too."""
        claim = self._claims.get(episode)
        if claim is None or claim.kept is None:
            return 0
        return _count_known(context, set(claim.kept.pieces)) * self._piece

    def first_prompt(self, episode: str) -> int:
        return self._claims[episode].first_prompt

    def ask(self, episode: str, context: Context) -> Ticket:
        claim = self._claims.setdefault(episode, _Claim(context.tokens))
        if claim.kept:
            self._came_back[claim.replies] += 1
        claim.has_ended = False
        self._keep(claim, None)
        ticket = Ticket(episode, context)
        claim.tickets.append(ticket)
        self._waiting[ticket] = None
        self._at_most += self._size(context)
        return ticket

    def leave(self, ticket: Ticket, now: float, sampled: int = 0) -> None:
        """The request has ended in whichever way, admitted or not."""
        claim = self._claims[ticket.episode]
        claim.tickets.remove(ticket)
        self._waiting.pop(ticket, None)
        self._at_most -= self._size(ticket.context)
        if not claim.waiting:
            self._end_pause(ticket.episode, now)
        if ticket.is_admitted:
            claim.replies += 1
            claim.away_since = now
            self._keep(claim, Context(ticket.context.tokens + sampled, ticket.context.pieces))
        if claim.has_ended:
            self.end(ticket.episode)

    def end(self, episode: str) -> None:
        """It is forgotten, as soon as it has no request open."""
        claim = self._claims.get(episode)
        if claim is None:
            return
        claim.has_ended = True
        if not claim.tickets:
            self._ended[claim.replies] += 1
            self._keep(claim, None)
            del self._claims[episode]

    def admit(self, now: float) -> list[Ticket]:
        """The waiting requests that may now go ahead."""
        if not self._waiting:
            return []
        admitted = list(self._waiting) if self._at_most <= self._capacity else self._those_that_fit(now)
        for ticket in admitted:
            ticket.is_admitted = True
            del self._waiting[ticket]
            self._claims[ticket.episode].has_room = True
            self._end_pause(ticket.episode, now)
        for ticket in self._waiting:
            self._claims[ticket.episode].has_room = False
            self._paused_since.setdefault(ticket.episode, now)
        return admitted

    def next_expiry(self, now: float) -> float:
        """When an episode that is away next loses its room, if anyone waits for that."""
        if not self._waiting:
            return math.inf
        held = (claim.away_since for claim in self._claims.values() if self._holds_room(claim, now))
        return min(held, default=math.inf) + self.patience

    def take_pauses(self, now: float) -> dict[str, float]:
        """For how many seconds each episode has been paused since the last call."""
        for episode in list(self._paused_since):
            self._end_pause(episode, now)
            self._paused_since[episode] = now
        pauses = dict(self._pauses)
        self._pauses.clear()
        return pauses

    def _those_that_fit(self, now: float) -> list[Ticket]:
        fitting = []
        known: set[int] = set()
        older = 0
        is_overfull = False
        for claim in self._claims.values():
            tokens, pieces = self._needs(claim, known, now)
            total = older + tokens
            is_mostly_free = older < _MOSTLY_FREE * self._capacity
            share = _TO_GO_ON if claim.has_room else _TO_START
            if not older or total <= (1 if is_mostly_free else share) * self._capacity:
                fitting += claim.waiting
            elif is_mostly_free and claim.tickets and claim.waiting == claim.tickets:
                is_overfull = True
                continue  # Younger ones may use the room that it waits for, since they never hold it up.
            if total > self._capacity:
                return fitting
            older = total
            known |= pieces
        return fitting if is_overfull else list(self._waiting)

    def _needs(self, claim: _Claim, known: set[int], now: float) -> tuple[int, set[int]]:
        """The tokens and the pieces that an episode adds to the known ones. A shared prefix counts once."""
        contexts = [ticket.context for ticket in claim.tickets]
        if claim.kept and self._holds_room(claim, now):
            contexts.append(claim.kept)
        tokens = 0
        pieces: set[int] = set()
        for context in contexts:
            shared = _count_known(context, known, pieces)
            pieces.update(context.pieces[shared:])
            tokens += self._size(context) - shared * self._piece
        return tokens, pieces

    def _holds_room(self, claim: _Claim, now: float) -> bool:
        """No room is kept after a reply that has been most episodes' last, as the only one of a maths task is."""
        is_expected_back = self._came_back[claim.replies] >= self._ended[claim.replies]
        return claim.kept is not None and is_expected_back and now < claim.away_since + self.patience

    def _keep(self, claim: _Claim, context: Context | None) -> None:
        self._at_most += self._size(context) - self._size(claim.kept)
        claim.kept = context

    def _size(self, context: Context | None) -> int:
        return context.tokens + self._per_context if context else 0

    def _end_pause(self, episode: str, now: float) -> None:
        if episode in self._paused_since:
            self._pauses[episode] += now - self._paused_since.pop(episode)


def _count_known(context: Context, *known: set[int]) -> int:
    """A piece's hash covers all pieces before it, so the known ones come first."""
    return bisect_left(context.pieces, True, key=lambda piece: not any(piece in one for one in known))
