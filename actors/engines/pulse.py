"""Notices a model that has hung behind an event loop that still answers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pulse:
    def __init__(self) -> None:
        self._requests = 0
        self._last = 0.0

    def beat(self) -> None:
        self._last = time.monotonic()

    @contextmanager
    def request(self) -> Iterator[None]:
        if not self._requests:
            self.beat()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def seconds_stuck(self) -> float:
        return time.monotonic() - self._last if self._requests else 0.0
