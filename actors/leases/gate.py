"""Where creates wait for `Admission`: first come, first served, but never behind an image that cannot be started."""

import asyncio
import itertools
import random
from collections import deque
from typing import NamedTuple

from sandloop.actors.errors import CreateFailedError, ServiceFullError
from sandloop.actors.leases.admission import Admission
from sandloop.actors.leases.image_health import Image, ImageHealth


class _Waiter(NamedTuple):
    ticket: int
    """The lowest goes first. Urgent creates have negative ones."""
    turn: asyncio.Future[float]


class Gate:
    """The queue of a worker's creates. The supplier owns it.

    Each `enter` that returns is followed by one call of `created`, `failed` or `withdrawn`.
    Each `created` is followed by `destroyed`.
    """

    def __init__(self, admission: Admission, retries: int = 0) -> None:
        """An image that fails more than `retries` times in a row, while others work, fails all who wait for it."""
        self.admission = admission
        self._retries = retries
        self._images = ImageHealth(admission.clock)
        self._waiting: dict[Image, deque[_Waiter]] = {}
        self._tickets = itertools.count(1)
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, urgent: bool, image: Image = None) -> float:
        """Waits for a turn, and returns the time at which it came. An `urgent` create goes to the front."""
        turn: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(image, deque())
        if urgent:
            queue.appendleft(_Waiter(-next(self._tickets), turn))
        else:
            queue.append(_Waiter(next(self._tickets), turn))
        self.let_in()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():  # Its turn had come, and it had not yet woken.
                self.withdrawn(image)
            raise

    def created(self, image: Image, entered: float) -> None:
        self.admission.created()
        self._images.created(image, entered, self.admission.limit)
        self.let_in()

    def destroyed(self) -> None:
        self.admission.destroyed()
        self.let_in()

    def withdrawn(self, image: Image) -> None:
        """The create ended for a reason that says nothing about the service."""
        self.admission.withdrawn()
        self._images.withdrawn(image)
        self.let_in()

    def failed(self, image: Image, entered: float, error: CreateFailedError) -> None:
        if isinstance(error, ServiceFullError):
            self.admission.refused()
            self._images.withdrawn(image)
        else:
            self._note_failure(image, entered, error)
        self.let_in()

    def _note_failure(self, image: Image, entered: float, error: CreateFailedError) -> None:
        is_overload = self._images.failed(image, entered, self.admission.limit)
        if is_overload:
            self.admission.failed()
        else:
            self.admission.withdrawn()
        if self.has_given_up(image):
            for _, turn in self._waiting.pop(image, ()):
                if not turn.done():
                    turn.set_exception(CreateFailedError(f"its image keeps failing while others work: {error}"))

    @property
    def is_at_ease(self) -> bool:
        """Whether one more create would go at once, to a service that has not lately been full or overloaded."""
        return not self._waiting and self.admission.is_at_ease

    def has_given_up(self, image: Image) -> bool:
        return self._images.strikes(image) > self._retries

    def let_in(self) -> None:
        """To be called after each change of the admission."""
        while self._let_one_in():
            pass
        if self._waiting and not self._timer:  # The room also grows with time.
            self._timer = asyncio.get_running_loop().call_later(random.uniform(0.5, 1), self._look_again)

    def _let_one_in(self) -> bool:
        apart = self._images.creating_apart
        for image in sorted(self._waiting, key=lambda image: self._waiting[image][0].ticket):
            queue = self._waiting[image]
            turn = queue[0].turn
            if not turn.done():
                if not self._admit(image, apart):
                    continue
                self._images.sent(image)
                turn.set_result(self.admission.clock())
            queue.popleft()
            if not queue:
                del self._waiting[image]
            return True
        return False

    def _admit(self, image: Image, apart: int) -> bool:
        """`apart` is how many creates are in flight for images that are set apart. They take no other image's slot."""
        admission = self.admission
        images = self._images
        if images.is_apart(image):
            has_room = apart < admission.most and images.has_room(image, admission.limit)
            return has_room and admission.admit(beyond_limit=float("inf"))
        if not images.has_room(image):
            return False
        if images.may_test_the_service(image):
            return admission.admit(beyond_limit=float("inf"))
        return admission.admit(beyond_limit=apart)

    def _look_again(self) -> None:
        self._timer = None
        self.let_in()
