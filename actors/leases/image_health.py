"""Tells an image whose creates hang or fail from a service that is overloaded. Pure.

A service may give no reason why a sandbox never became ready. But if a create of another image was sent well after
this one began to wait, and succeeded, then the service works. The image is then set apart: its creates take none of the
others' slots, and its failures say nothing about the service.

If it then fails more than `sandbox.create_retries` times, all the episodes that wait for it end as `create_failed`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sandloop.actors.leases.admission import GROWTH, ONE_OVERLOAD

Image = str | None
"""None is `sandbox.image`."""

# About three usual creates.
_PATIENCE = 15.0
_FORGET = 3600.0


@dataclass
class _Record:
    waiting_since: float
    """Its last success, or its first create if it has had none."""
    creating: int = 0
    limit: float = float("inf")
    halved: float = float("-inf")
    failing: bool = False
    """Whether the last create that ended has failed."""
    strikes: int = 0
    """Rounds of creates that have failed while it was set apart."""
    struck: float = float("-inf")


class ImageHealth:
    """What a worker's recent creates have shown of each image. The `Gate` owns it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._records: dict[Image, _Record] = {}
        self._last_sent = float("-inf")
        self._last_success_sent = float("-inf")
        self._failed_in_a_row: set[Image] = set()

    def _is_apart(self, record: _Record) -> bool:
        return self._last_success_sent >= record.waiting_since + _PATIENCE

    def is_apart(self, image: Image) -> bool:
        return image in self._records and self._is_apart(self._records[image])

    @property
    def creating_apart(self) -> int:
        return sum(record.creating for record in self._records.values() if self._is_apart(record))

    def has_room(self, image: Image, limit: float = float("inf")) -> bool:
        """Each image also has a limit of its own, which its own failures halve."""
        record = self._records.get(image)
        return record is None or record.creating + 1 <= min(record.limit, limit)

    def may_test_the_service(self, image: Image) -> bool:
        """When every slot has been held for long, only a create of some other image can show whose doing that is."""
        record = self._records.get(image)
        is_idle = record is None or not (record.creating or record.failing)
        return is_idle and self._clock() >= self._last_sent + _PATIENCE

    def strikes(self, image: Image) -> int:
        return self._records[image].strikes if image in self._records else 0

    def sent(self, image: Image) -> None:
        now = self._clock()
        record = self._records.setdefault(image, _Record(now))
        if not (record.creating or record.failing):
            record.waiting_since = now
        record.creating += 1
        if not self._is_apart(record):
            self._last_sent = now

    def withdrawn(self, image: Image) -> None:
        record = self._records[image]
        record.creating -= 1
        if not record.creating and not record.failing and record.limit == float("inf"):
            del self._records[image]

    def created(self, image: Image, sent: float, limit: float) -> None:
        record = self._records[image]
        record.limit += GROWTH
        if record.limit >= limit or self._is_apart(record):
            record.limit = float("inf")
        record.waiting_since = self._clock()
        record.failing = False
        record.strikes = 0
        self._last_success_sent = max(self._last_success_sent, sent)
        self._failed_in_a_row.clear()
        self.withdrawn(image)

    def failed(self, image: Image, sent: float, limit: float) -> bool:
        """Whether it is a sign of overload: one image after another fails, with no success between them."""
        now = self._clock()
        record = self._records[image]
        is_news = not record.failing and not self._is_apart(record)
        record.failing = True
        record.creating -= 1
        if now - record.halved >= ONE_OVERLOAD:
            record.limit = max(min(record.limit, limit) / 2, 1)
            record.halved = now
        if self._is_apart(record) and sent >= record.struck:
            record.strikes += 1
            record.struck = now
        self._records = {name: one for name, one in self._records.items() if one.creating or now - one.halved < _FORGET}
        if is_news:
            self._failed_in_a_row.add(image)
        return is_news and len(self._failed_in_a_row) > 1
