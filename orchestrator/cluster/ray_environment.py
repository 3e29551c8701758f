"""The variables that Ray reads when it is imported. This module must not import it."""

import os

_EMBEDDED = {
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


def prepare_ray_environment() -> None:
    if not joins_a_cluster():
        for name, value in _EMBEDDED.items():
            os.environ.setdefault(name, value)
