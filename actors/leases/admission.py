"""How many creates a worker may have in flight, and how many sandboxes the service has room for. Pure.

The first halves on overload and grows on success. The second is set to what the worker holds when the service says
that it is full, and then rises ever faster, so that a full service gets a request every few seconds, not hundreds.

Each worker starts with an even share of `sandbox.creates_in_flight`. `image_health.py` decides which failures are
overload, and `gate.py` queues the creates, with those for episodes that lost a sandbox first.
"""

from collections.abc import Callable

# Creates that were sent together fail together, and are one sign of overload, not many.
ONE_OVERLOAD = 5.0
# After a refusal, the room above what the worker held then doubles this often.
_DOUBLING = 5.0
# After this long without a refusal, the room is taken to be unlimited.
_FORGET = 75.0
# What each success adds to a limit.
GROWTH = 0.5


class Admission:
    """A worker's counts of creates and live sandboxes, and its limits on both. The `Gate` owns it."""

    def __init__(self, first: int, most: int, clock: Callable[[], float]) -> None:
        self.limit = float(first)
        self.most = max(first, most)
        self.clock = clock
        self.creating = 0
        self.live = 0
        self._halved_at = float("-inf")
        self._refused_at = float("-inf")
        self._held_when_refused = 0

    @property
    def room(self) -> float:
        """How many sandboxes the worker may hold, with those that it is creating."""
        waited = self.clock() - self._refused_at
        if waited >= _FORGET:
            return float("inf")
        return self._held_when_refused + int(2 ** (waited / _DOUBLING)) - 1

    @property
    def is_at_ease(self) -> bool:
        calm_for = self.clock() - max(self._refused_at, self._halved_at)
        return calm_for >= _FORGET and self.creating < int(self.limit)

    def admit(self, beyond_limit: float = 0) -> bool:
        """Counts one more create if there is room. `beyond_limit` of those in flight are exempt from the limit."""
        if self.creating >= int(self.limit) + beyond_limit:
            return False
        if self.creating + self.live >= max(self.room, 1):
            return False
        self.creating += 1
        return True

    def created(self) -> None:
        # A limit that is not being used has not been shown to be too low.
        if self.creating >= self.limit / 2:
            self.limit = min(self.limit + GROWTH, self.most)
        self.creating -= 1
        self.live += 1

    def withdrawn(self) -> None:
        """The create ended for a reason that says nothing about the service."""
        self.creating -= 1

    def failed(self) -> None:
        self.withdrawn()
        self._halve()

    def refused(self) -> None:
        """The service said that it is full."""
        self.withdrawn()
        if self.room == float("inf"):  # Later refusals are only the answers to our own trials.
            self._halve()
        self._refused_at = self.clock()
        self._held_when_refused = self.creating + self.live

    def destroyed(self) -> None:
        self.live -= 1

    def _halve(self) -> None:
        now = self.clock()
        if now - self._halved_at >= ONE_OVERLOAD:
            self.limit = max(self.limit / 2, 1)
            self._halved_at = now
