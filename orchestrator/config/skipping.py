"""Leaves out the tasks that cannot run on their backend, before any work starts.

Tasks are held out before any is skipped, so a change of backend never moves a training task into the held-out set. To
resume on a backend that skips other tasks takes `run.accept_changes`.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sandloop.actors.leases.image_limits import ImageLimits
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.backends import backend_class, opened_backend
from sandloop.actors.sandboxes.catalog import entry_for, has_own_listener
from sandloop.actors.sandboxes.needs import Offer, Skipped, by_reason, refusal
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.shortfalls import shortfalls

log = logging.getLogger("sandloop")


def find_skipped(config: Config, tasks: Sequence[Task], on_a_cluster: bool = False) -> list[Skipped]:
    if not any(task.needs or task.ignored or task.asks_for_network or task.offline for task in tasks):
        return []
    offer = offer_of(config, on_a_cluster)
    skipped = unfit_for(config, offer, tasks)
    if config.sandbox.ignore_needs:
        for sentence in by_reason(skipped):
            log.warning("Ignored, as sandbox.ignore_needs asks: %s", sentence)
        skipped = []
    for message in shortfalls(without(skipped, tasks), config.sandbox, offer.provides):
        log.warning("%s", message)
    return skipped


def unfit_for(config: Config, offer: Offer, tasks: Sequence[Task]) -> list[Skipped]:
    skipped = offer.unfit(tasks)
    return skipped + _cut_off_from_the_gateway(config, without(skipped, tasks))


def needs_router(config: Config) -> bool:
    """Whether agents reach their worker through the driver, for want of a listener in each sandbox."""
    return config.env.traits.needs_gateway and not has_own_listener(config.sandbox.backend, config.sandbox.network)


def _cut_off_from_the_gateway(config: Config, tasks: Sequence[Task]) -> list[Skipped]:
    if not needs_router(config):
        return []
    why = "may have no network, without which an agent reaches the gateway only under bubblewrap"
    return [Skipped(task.id, why) for task in tasks if task.offline]


def offer_of(config: Config, on_a_cluster: bool) -> Offer:
    """No service is called. What a local backend gives depends on the machine, so it is tried if this is the one."""
    if on_a_cluster or not entry_for(config.sandbox.backend).local:
        declared = backend_class(config.sandbox.backend)
        limits = ImageLimits(declared, config.images, is_here=not on_a_cluster)
        return Offer(declared.name, declared.provides, why_not_its_images=limits.why_unfit)
    # The caller's thread may have an event loop already, as a notebook's has.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _tried_here(config)).result()


async def _tried_here(config: Config) -> Offer:
    async with opened_backend(config.sandbox) as backend:
        limits = ImageLimits(backend, config.images, is_here=True)
        return Offer(backend.name, backend.provides, backend.why_no_images, limits.why_unfit)


def without(skipped: Sequence[Skipped], tasks: Sequence[Task]) -> list[Task]:
    ids = {task.id for task in skipped}
    return [task for task in tasks if task.id not in ids]


def refuse_if_none_left(left: Sequence[Task], skipped: Sequence[Skipped], to: str = "run") -> None:
    if skipped and not left:
        raise refusal(f"No task is left to {to}.", skipped)


def summary(skipped: Sequence[Skipped], left: int) -> list[str]:
    """The count, and a line for each reason. Nothing if no task is skipped."""
    if not skipped:
        return []
    count = f"Skipped: {len(skipped):,} of {len(skipped) + left:,} tasks; {left:,} can run."
    return [count, *(f"  {sentence}" for sentence in by_reason(skipped))]


def runnable(config: Config, tasks: Sequence[Task]) -> tuple[list[Task], list[Skipped]]:
    """For a command that runs tasks in its own process: those that it can run, and the others."""
    skipped = find_skipped(config, tasks)
    left = without(skipped, tasks)
    refuse_if_none_left(left, skipped)
    return left, skipped
