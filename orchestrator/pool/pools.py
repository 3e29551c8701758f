"""A run's pools, one for each environment."""

from collections.abc import Iterator
from typing import Any

from actors.records import Assignment, Episode, Task
from orchestrator.pool.environment_pool import EnvironmentPool


class Pools:
    def __init__(self) -> None:
        self.by_environment: dict[str, EnvironmentPool] = {}

    def __iter__(self) -> Iterator[EnvironmentPool]:
        return iter(self.by_environment.values())

    async def run(self, task: Task, assignment: Assignment, shared_task: Any = None) -> Episode:
        return await self.by_environment[task.environment].run(task, assignment, shared_task)

    def stop(self, reason: Exception) -> None:
        for pool in self:
            pool.stop(reason)

    def describe(self) -> str:
        return "; ".join(f"{source}: " * bool(source) + pool.describe() for source, pool in self.by_environment.items())
