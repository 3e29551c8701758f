"""Starts Ray or joins a cluster, and checks that the run fits."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from types import ModuleType

import psutil

from actors.errors import BadInputError, RunError

log = logging.getLogger("sandloop")

_ACTOR_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps every port on loopback. It would refuse joining nodes, so it is not for clusters.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's default of 15, sandboxes and the driver would starve the learner.
    "RAY_worker_niceness": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def joins_a_cluster() -> bool:
    """`ray job submit` sets the variable too."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def _import_ray() -> ModuleType:
    """Ray reads its variables when it is imported, so this must come before any other import of it."""
    for name, value in ({} if joins_a_cluster() else _EMBEDDED_ENVIRONMENT | _ACTOR_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    import ray

    return ray


@contextlib.contextmanager
def ray_session() -> Iterator[None]:
    """A session that the caller's program already has is used and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    ray = _import_ray()
    others = set(psutil.Process().children(recursive=True))
    on_terminate = signal.getsignal(signal.SIGTERM)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if joins_a_cluster():
            try:
                ray.init(**quiet)
            except (ConnectionError, ValueError) as error:
                raise RunError(
                    f"Cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}"
                ) from None
        else:
            ray.init(address="local", include_dashboard=False, **quiet)
        # Ray's own handler would exit without destroying the sandboxes.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, on_terminate)
        yield
    finally:
        ours = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        _end(ours)


def _end(processes: set[psutil.Process]) -> None:
    """Ray's agents and vLLM's core outlive a shutdown by some seconds."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def has_gpus() -> bool:
    return bool(_import_ray().cluster_resources().get("GPU", 0))


async def wait_for_room(needed: Mapping[str, float], why: str, patience: float) -> None:
    """`needed` is by Ray's resource names."""
    ray = _import_ray()
    deadline, told = time.monotonic() + (patience if joins_a_cluster() else 0), False
    while True:
        total, free = ray.cluster_resources(), ray.available_resources()
        short = next((name for name, amount in needed.items() if amount > free.get(name, 0) + 1e-6), None)
        if short is None:
            return
        has = f"{total.get(short, 0):g}"
        if free.get(short, 0) < total.get(short, 0):
            has += f", of which {free.get(short, 0):g} are free"
        message = f"The run needs {needed[short]:g} {short}s ({why}), but the Ray cluster has {has}."
        if time.monotonic() >= deadline:
            raise BadInputError(message)
        if not told:
            log.warning("%s Waiting up to %g s for more nodes.", message, patience)
            told = True
        await asyncio.sleep(0.5)
