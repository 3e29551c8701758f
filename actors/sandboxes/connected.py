"""What a backend's sandbox may provide besides the `Sandbox` protocol, so that its death is noticed between calls."""

import asyncio
from typing import Protocol, runtime_checkable


@runtime_checkable
class Connected(Protocol):
    """A sandbox to which the worker holds a connection for as long as it lives."""

    async def wait_closed(self) -> None:
        """Return when that connection has closed. A probe then says why."""


async def wait_closed(sandbox: object) -> None:
    """It never returns for a sandbox that has no such connection."""
    if isinstance(sandbox, Connected):
        await sandbox.wait_closed()
    else:
        await asyncio.Event().wait()
