"""Where creates wait for `Admission`, first come, first served."""

import asyncio
import random
from collections import deque

from actors.worker.admission import Admission


class Gate:
    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, urgent: bool) -> None:
        """An episode that is under way, and has lost its sandbox, goes before those that have not begun."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if urgent else self._waiting.append)(turn)
        self.let_in()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.admission.withdrawn()
                self.let_in()
            raise

    def let_in(self) -> None:
        """To be called after each change of the admission."""
        while self._waiting and (self._waiting[0].done() or self.admission.admit()):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        if self._waiting and not self._timer:  # The room also grows with time.
            self._timer = asyncio.get_running_loop().call_later(random.uniform(0.5, 1), self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        self.let_in()
