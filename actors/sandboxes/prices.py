"""What a sandbox costs."""

from actors.sandboxes.protocol import SandboxSpec
from actors.sandboxes.settings import SandboxSettings

# Dollars an hour for a CPU and for a GiB. For OpenSandbox, those of GKE Autopilot on demand.
_LIST_PRICES = {"opensandbox": (0.0445, 0.0049), "modal": (0.142, 0.024)}


def usd_per_hour(settings: SandboxSettings, spec: SandboxSpec) -> float | None:
    if settings.backend == "none":
        return None
    if settings.usd_per_hour is not None or settings.backend not in _LIST_PRICES:
        return settings.usd_per_hour
    cpu, gib = _LIST_PRICES[settings.backend]
    return cpu * (spec.cpus or settings.cpus) + gib * (spec.memory or settings.memory) / (1 << 30)
