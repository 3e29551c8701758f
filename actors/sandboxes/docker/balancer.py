"""Chooses the host for the next container. Pure."""

import random
from collections.abc import Callable


class Balancer:
    def __init__(self, hosts: int, cooldown: float, clock: Callable[[], float]) -> None:
        self.loads = [0] * hosts
        self._cooldown, self._clock = cooldown, clock
        self._cooling_until = [float("-inf")] * hosts

    def healthy(self) -> list[int]:
        return [host for host, until in enumerate(self._cooling_until) if until <= self._clock()]

    def take(self) -> int:
        """The least loaded of the healthy hosts. With none, the one whose cooling ends first."""
        hosts = self.healthy() or [self._cooling_until.index(min(self._cooling_until))]
        # At random among equals, or every worker would pick the same one.
        host = min(random.sample(hosts, len(hosts)), key=self.loads.__getitem__)
        self.loads[host] += 1
        return host

    def release(self, host: int) -> None:
        self.loads[host] = max(self.loads[host] - 1, 0)

    def failed(self, host: int) -> None:
        """With jitter, so that the workers do not all come back at once."""
        self._cooling_until[host] = self._clock() + self._cooldown * random.uniform(0.9, 1.1)

    def worked(self, host: int) -> None:
        self._cooling_until[host] = float("-inf")
