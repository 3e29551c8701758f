"""`/metrics`. The figures are read when they are asked for, and each key sees only its own clients."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from sandloop.orchestrator.serve.service import Service


class ServiceMetrics(Collector):
    """The service as one key sees it."""

    def __init__(self, service: Service, owner: str) -> None:
        self._service = service
        self._owner = owner

    def collect(self) -> Iterator[Metric]:
        yield from self._of_pools()
        yield from self._of_clients()

    def _of_pools(self) -> list[Metric]:
        by = ["pool"]
        size = GaugeMetricFamily("sandloop_pool_size", "Slots.", labels=by)
        in_use = GaugeMetricFamily("sandloop_pool_in_use", "Slots that hold an episode.", labels=by)
        waiting = GaugeMetricFamily("sandloop_pool_waiting", "Episodes that wait for a slot.", labels=by)
        for_images = GaugeMetricFamily("sandloop_pool_waiting_for_images", "Episodes that wait for one.", labels=by)
        waits = SummaryMetricFamily("sandloop_pool_acquire_wait_seconds", "Waits for a slot.", labels=by)
        for pool in self._service.pools:
            size.add_metric([pool.name], pool.slots.size)
            in_use.add_metric([pool.name], pool.slots.in_use)
            waiting.add_metric([pool.name], pool.slots.waiting)
            for_images.add_metric([pool.name], pool.images.waiting)
            waits.add_metric([pool.name], pool.slots.acquires, pool.slots.seconds_waited)
        return [size, in_use, waiting, for_images, waits]

    def _of_clients(self) -> list[Metric]:
        by = ["client"]
        in_use = GaugeMetricFamily("sandloop_client_in_use", "Slots that hold the client's episodes.", labels=by)
        unfinished = GaugeMetricFamily("sandloop_client_unfinished", "Episodes of its open rollouts.", labels=by)
        version = GaugeMetricFamily("sandloop_client_version", "Of its server's weights.", labels=by)
        tokens = CounterMetricFamily("sandloop_client_sampled_tokens", "In its ended rollouts.", labels=by)
        episodes = CounterMetricFamily("sandloop_client_episodes", "Of its ended rollouts.", labels=[*by, "outcome"])
        rollouts = CounterMetricFamily("sandloop_client_rollouts", "Those that have ended.", labels=[*by, "status"])
        for client in self._service.clients:
            if client.owner != self._owner:
                continue
            in_use.add_metric([client.name], self._service.pools.slots_held_by(client.label))
            unfinished.add_metric([client.name], client.unfinished_episodes)
            version.add_metric([client.name], client.version)
            tokens.add_metric([client.name], client.sampled_tokens)
            for outcome, count in client.outcomes.items():
                episodes.add_metric([client.name, outcome], count)
            for status, count in client.statuses.items():
                rollouts.add_metric([client.name, status], count)
        return [in_use, unfinished, version, tokens, episodes, rollouts]
