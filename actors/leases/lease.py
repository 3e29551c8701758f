"""What the supplier hands out: a sandbox for one holder, or a spare that a holder may come to need."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from sandloop.actors.leases.usage import Usage
from sandloop.actors.sandboxes.protocol import Sandbox


@dataclass(frozen=True, slots=True)
class Lease:
    """A sandbox that the supplier keeps alive for one holder, who makes each call through `usage`."""

    sandbox: Sandbox
    usage: Usage
    create_id: str
    """The value of its `create` tag, which is new for each request to the backend."""
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a renewal or a closed connection shows that it has ended before its lifetime."""


class Spare:
    """A sandbox that is created in case another is dead. Nothing runs in it until it is taken.

    Whoever asked for it takes it or dismisses it. The supplier owns its task, which may outlast them.
    """

    def __init__(self, lease: Callable[[asyncio.Event], AbstractAsyncContextManager[Lease]]) -> None:
        """`lease` gets the event that says that the sandbox is no longer wanted."""
        self.is_taken = False
        self._unwanted = asyncio.Event()
        self._created: asyncio.Future[Lease | Exception] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(lease(self._unwanted)), name="a spare sandbox")

    async def _hold(self, leasing: AbstractAsyncContextManager[Lease]) -> None:
        try:
            async with leasing as lease:
                self._created.set_result(lease)
                await self._unwanted.wait()
        except Exception as error:
            self._created.set_result(error)

    def dismiss(self) -> None:
        """A create that has been sent is left to end, so that the sandbox that it makes is in the books."""
        self._unwanted.set()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[Lease]:
        """As `SandboxSupplier.lease`."""
        self.is_taken = True
        try:
            created = await asyncio.shield(self._created)
            if isinstance(created, Exception):
                raise created
            yield created
        finally:
            self.dismiss()
            if not self._created.done():
                self.task.cancel()
            await asyncio.wait([self.task])
