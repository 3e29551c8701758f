"""What each client of a service asked for and got, and how long it waited.

The tasks' pass rates, by contrast, mix all clients. Transcripts are decoded with each client's own tokenizer, if that
is on this machine.
"""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from sandloop.actors.records import Event, Outcome
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.ops.cost import ClientCost, Cost
from sandloop.orchestrator.ops.failures import ClientFailures, Failures
from sandloop.orchestrator.ops.report.timeline import Samples
from sandloop.orchestrator.store.saved_run import Handlers


@dataclass(frozen=True)
class ClientSummary:
    """One line of the page's table of clients, and one of `clients` in `sandloop report --json`."""

    name: str
    model: str
    rollouts: dict[str, int]
    """By status. Those that have not ended are `unfinished`."""
    episodes: int
    excluded: int
    mean_reward: float | None
    slot_wait_s: float | None
    """An episode's mean."""
    rollout_p50_s: float | None
    rollout_p95_s: float | None
    """From its request to its result, of those that completed."""
    sandbox_hours: float
    usd: float
    left: str | None
    """Why, if it is no longer registered."""


@dataclass
class ClientRecord:
    """What the journal says of one client."""

    rewards: Samples = field(default_factory=Samples)
    """When each graded episode ended, and its reward."""
    slot_waits: Samples = field(default_factory=Samples)
    """When each episode ended, and how long it had waited for its slot."""
    rollout_seconds: "array[float]" = field(default_factory=lambda: array("d"))
    accepted: int = 0
    ended: Counter[str] = field(default_factory=Counter)
    left: str | None = None


class Served:
    """Gathers each client's record in one scan of the journal, in which `owners` must take part too."""

    def __init__(self, owners: Owners) -> None:
        self.owners = owners
        self.records: defaultdict[str, ClientRecord] = defaultdict(ClientRecord)

    @property
    def handlers(self) -> Handlers:
        return {
            "client_registered": self._registered,
            "client_left": self._left,
            "rollout_accepted": self._accepted,
            "rollout_ended": self._rollout_ended,
            "episode_ended": self._episode_ended,
        }

    def _registered(self, event: Event) -> None:
        self.records[str(event["client"])].left = None

    def _left(self, event: Event) -> None:
        self.records[str(event["client"])].left = str(event["why"])

    def _accepted(self, event: Event) -> None:
        self.records[str(event["client"])].accepted += 1

    def _rollout_ended(self, event: Event) -> None:
        record = self.records[str(event["client"])]
        record.ended[str(event["status"])] += 1
        if event["status"] == "completed":
            record.rollout_seconds.append(event["seconds"])

    def _episode_ended(self, event: Event) -> None:
        if not self.owners.is_service or event["outcome"] == Outcome.CANCELLED:
            return
        record = self.records[self.owners.of_group(event["group_id"]).client]
        record.slot_waits.add(event["time"], (event.get("stage_seconds") or {}).get("pool_size", 0))
        if event["reward"] is not None:
            record.rewards.add(event["time"], event["reward"])

    def summaries(self, failures: Failures, cost: Cost) -> list[ClientSummary]:
        """The client with the most episodes comes first."""
        summaries = []
        for name, record in self.records.items():
            owner = self.owners.latest.get(name)
            own = failures.clients.get(name, ClientFailures())
            spent = cost.clients.get(name, ClientCost())
            rewards = record.rewards.columns[1]
            waits = record.slot_waits.columns[1]
            seconds = record.rollout_seconds
            summary = ClientSummary(
                name=name,
                model=owner.model if owner else "",
                rollouts={**record.ended, "unfinished": max(record.accepted - record.ended.total(), 0)},
                episodes=own.episodes,
                excluded=own.excluded,
                mean_reward=float(rewards.mean()) if rewards.size else None,
                slot_wait_s=float(waits.mean()) if waits.size else None,
                rollout_p50_s=float(np.percentile(seconds, 50)) if seconds else None,
                rollout_p95_s=float(np.percentile(seconds, 95)) if seconds else None,
                sandbox_hours=spent.sandbox_hours,
                usd=spent.usd,
                left=record.left,
            )
            summaries.append(summary)
        return sorted(summaries, key=lambda one: -one.episodes)
