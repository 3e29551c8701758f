"""How much of a sandbox's life went on calls, and when it died. Pure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandloop.actors.errors import SandboxExpiredError, SandboxGoneError, SandboxLostError


class Usage:
    """One sandbox's account. The supplier opens it, and whoever holds the sandbox makes each call through it."""

    def __init__(self, clock: Callable[[], float], old_at: float = float("inf")) -> None:
        """From `old_at` on, a sandbox that is lost counts as having reached its lifetime."""
        self._clock = clock
        self._old_at = old_at
        self.expired = False
        self._created = clock()
        self._seen = self._created
        self._busy_since = self._created
        self._calls = 0
        self._busy = 0.0
        self._died: float | None = None

    @property
    def is_busy(self) -> bool:
        return self._calls > 0

    @property
    def is_old(self) -> bool:
        return self._clock() >= self._old_at

    def seen_alive(self) -> None:
        self._seen = self._clock()

    def seen_gone(self) -> None:
        """Its death is as likely early as late in the time since it was last seen alive."""
        if self._died is None:
            self._died = (self._seen + self._clock()) / 2

    @contextmanager
    def call(self) -> Iterator[None]:
        """Calls that overlap count once."""
        if not self._calls:
            self._busy_since = self._clock()
        self._calls += 1
        try:
            yield
            self.seen_alive()
        except SandboxLostError as error:
            if isinstance(error, SandboxGoneError):
                self.seen_gone()
            if self.is_old:
                self.expired = True
                raise SandboxExpiredError() from error
            raise
        finally:
            self._calls -= 1
            if not self._calls:
                busy_until = min(self._clock(), self._died or float("inf"))
                self._busy += max(busy_until - self._busy_since, 0)

    def summary(self) -> dict[str, float]:
        """Its age, the part of that in calls, and the part since it died."""
        now = self._clock()
        summary = {"seconds": now - self._created, "busy": round(self._busy, 3)}
        if self._died is not None:
            summary["dead"] = round(now - self._died, 3)
        return summary
