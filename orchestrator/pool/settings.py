"""The `pool` section."""

import re

from pydantic import Field

from actors.settings import Duration, Settings

# One event loop carries this many episodes with ease.
_SLOTS_A_WORKER = 256


class PoolSettings(Settings):
    size: int = Field(64, ge=1, le=1_000_000, description="Episodes, and so sandboxes, at one time.")
    workers: int | None = Field(None, ge=1, description="Env workers that share them. Unset: one for each 256.")
    retries: int = Field(2, ge=0, description="How often an episode starts again after its worker died.")
    worker_timeout: Duration = Field(120, description="A worker that is silent for this long is killed and replaced.")

    @property
    def worker_count(self) -> int:
        return self.workers or -(-self.size // _SLOTS_A_WORKER)


def pool_label(name: str) -> str:
    """How the names of a pool's workers start. Every service takes that as a tag."""
    return re.sub("[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "env"
