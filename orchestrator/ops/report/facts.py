"""All that the report knows about a run, read in one pass over its journal."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.ops.cost import Cost, CostReader, Pricing
from sandloop.orchestrator.ops.failures import FailureReader, Failures
from sandloop.orchestrator.ops.report.changes import ChangeLog
from sandloop.orchestrator.ops.report.effort import Effort
from sandloop.orchestrator.ops.report.served import ClientSummary, Served
from sandloop.orchestrator.ops.report.task_states import TaskStates, task_states
from sandloop.orchestrator.ops.report.timeline import Timeline
from sandloop.orchestrator.store.saved_run import RunHistory, SavedRun

Rows = Sequence[dict[str, float]]
_OF_AN_ENVIRONMENT = re.compile(r"\b(?:env|pool|sandbox)\.[a-z_]+")


@dataclass(frozen=True)
class Facts:
    """What the verdict, the findings and the plots are made from."""

    run: SavedRun
    history: RunHistory
    rows: Rows
    """The lines of `metrics.jsonl`."""
    timeline: Timeline
    failures: Failures
    cost: Cost
    effort: Effort
    change_log: ChangeLog
    served: Served

    @property
    def is_service(self) -> bool:
        return self.served.owners.is_service

    @cached_property
    def clients(self) -> list[ClientSummary]:
        return self.served.summaries(self.failures, self.cost)

    @cached_property
    def tasks(self) -> TaskStates:
        is_training = bool(self.steps or self.effort.trained or self.timeline.hardware.get("learners"))
        return task_states(self.run, self.effort, is_training, self.is_service)

    @property
    def steps(self) -> Rows:
        """The rows of training steps, without that of an evaluation before the first."""
        return [row for row in self.rows if row["training_step"]]

    def total(self, metric: str) -> float:
        return sum(row.get(metric, 0) for row in self.steps)

    def count(self, kind: str) -> int:
        """How often a kind of failure happened."""
        return sum(kinds[kind].count for kinds in self.failures.kinds.values() if kind in kinds)


def read_facts(run: SavedRun, pricing: Pricing) -> Facts:
    timeline = Timeline(run.environments)
    owners = Owners(run)
    served = Served(owners)
    cost = CostReader(run, pricing, owners, timeline.add_life)
    failures = FailureReader(run, owners, timeline.add_failure)
    effort = Effort()
    changes = ChangeLog()
    history = run.scan(*(reader.handlers for reader in (owners, served, cost, failures, timeline, effort, changes)))
    return Facts(
        run, history, run.metrics(), timeline, failures.result(history), cost.result(history), effort, changes, served
    )


def qualified(text: str, environment: str | None) -> str:
    """With the settings in it named as those of one environment, if the run has several."""
    return _OF_AN_ENVIRONMENT.sub(lambda key: f"environments.{environment}.{key[0]}", text) if environment else text
