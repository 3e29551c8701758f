"""What the run's sandboxes have cost so far, from their events. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass

from actors.records import Event


@dataclass(slots=True)
class _Meter:
    worker: str | None
    usd_per_hour: float
    since: float
    until: float = float("inf")


class Spending:
    """Times are the caller's, since the workers' clocks may differ."""

    def __init__(self, lease: float, hours: float = 0.0, usd: float = 0.0) -> None:
        self._lease, self._hours, self._usd = lease, hours, usd
        self._meters: dict[str, _Meter] = {}

    def observe(self, events: Iterable[Event], now: float) -> None:
        for event in events:
            match event["event"]:
                case "sandbox_created":
                    # A service bills from the request.
                    meter = _Meter(event.get("worker"), event.get("usd_per_hour") or 0.0, now - event["seconds"])
                    self._meters[event["sandbox_id"]] = meter
                case "sandbox_destroyed":
                    if ended := self._meters.get(event["sandbox_id"]):
                        self._end(event["sandbox_id"], max(now, ended.since + event["seconds"]))
                case "sandboxes_swept":
                    for sandbox_id in event["sandbox_ids"]:
                        self._end(sandbox_id, now)
                case "sandbox_destroy_failed" if event["sandbox_id"] in self._meters:
                    self._abandon([self._meters[event["sandbox_id"]]], now)
                case "worker_lost":
                    self._abandon([one for one in self._meters.values() if one.worker == event["worker"]], now)

    def _abandon(self, meters: list[_Meter], now: float) -> None:
        for meter in meters:
            meter.until = min(meter.until, now + self._lease)

    def _end(self, sandbox_id: str, now: float) -> None:
        if meter := self._meters.pop(sandbox_id, None):
            self._hours += (hours := (min(now, meter.until) - meter.since) / 3600)
            self._usd += hours * meter.usd_per_hour

    def total(self, now: float) -> tuple[float, float]:
        """Sandbox-hours, and dollars."""
        for sandbox_id in [name for name, meter in self._meters.items() if meter.until <= now]:
            self._end(sandbox_id, now)
        running = [((now - meter.since) / 3600, meter.usd_per_hour) for meter in self._meters.values()]
        return self._hours + sum(hours for hours, _ in running), self._usd + sum(h * rate for h, rate in running)

    def abandon_all(self, now: float) -> None:
        self._abandon(list(self._meters.values()), now)


def spent_in(journal: Iterable[Event], lease: float, now: float) -> tuple[float, float]:
    """Sandbox-hours and dollars. What an attempt left running counts for one lease past that attempt's last event."""
    spending, last = Spending(lease), 0.0
    for event in journal:
        if event["event"] == "run_started":
            spending.abandon_all(last)
        spending.observe([event], last := event["time"])
    return spending.total(now)
