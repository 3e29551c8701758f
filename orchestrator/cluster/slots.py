"""A pool's slots, shared fairly among its clients."""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator


class Slots:
    """A semaphore that keeps the pool's statistics. An `EnvironmentPool` owns it.

    A freed slot goes to the waiting client that holds the fewest, and there to the episode that came first.
    A run has one client. Nobody loses a slot, and none stays free while anyone waits.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._queues: dict[str, OrderedDict[asyncio.Future[None], None]] = {}
        self._held: Counter[str] = Counter()
        self.in_use = 0
        self.peak = 0
        self.acquires = 0
        self.seconds_waited = 0.0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def held_by(self, client: str) -> int:
        return self._held[client]

    @contextlib.asynccontextmanager
    async def held(self, client: str = "") -> AsyncIterator[float]:
        """Gives the seconds that it had to wait."""
        asked = time.monotonic()
        if self.in_use < self.size:
            self._take(client)
        else:
            await self._wait_in_turn(client)
        waited = time.monotonic() - asked
        self.acquires += 1
        self.seconds_waited += waited
        try:
            yield waited
        finally:
            self._release(client)

    async def _wait_in_turn(self, client: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(client, OrderedDict())[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._leave_queue(client, turn)
            else:
                self._release(client)
            raise

    def _leave_queue(self, client: str, turn: asyncio.Future[None]) -> None:
        """The client goes to the back, so that those who hold equally many take turns."""
        queue = self._queues.pop(client, OrderedDict())
        queue.pop(turn, None)
        if queue:
            self._queues[client] = queue

    def _take(self, client: str) -> None:
        self._held[client] += 1
        self.in_use += 1
        self.peak = max(self.peak, self.in_use)

    def _release(self, client: str) -> None:
        self.in_use -= 1
        self._held[client] -= 1
        if not self._held[client]:
            del self._held[client]
        while self._queues and self.in_use < self.size:
            neediest = min(self._queues, key=self.held_by)
            turn = next(iter(self._queues[neediest]))
            self._leave_queue(neediest, turn)
            if not turn.cancelled():
                self._take(neediest)
                turn.set_result(None)
