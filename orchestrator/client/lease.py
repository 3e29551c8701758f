"""Keeps a client registered, with its newest version."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from sandloop.actors.errors import BadInputError, RunError
from sandloop.orchestrator.client.connection import Connection, RefusedError, TryAgainError
from sandloop.orchestrator.wire import ClientState, Code, Registration

log = logging.getLogger("sandloop")

# The service loads the model's tokenizer, and waits for the client's server.
_REGISTER_TIMEOUT = 300.0
_LEAST_TIMEOUT = 10.0
_RENEWALS_A_LEASE = 4


class Lease:
    """One registration is on its way at a time, and each is made as it is sent. So versions leave in order.

    The service refuses one that was delayed on its way and is out of date.
    """

    def __init__(self, connection: Connection, name: str, registration: Registration) -> None:
        self.name = name
        self.version = registration.version
        self._connection = connection
        self._registration = registration
        self._path = f"/v1/clients/{name}"
        self._lock = asyncio.Lock()
        self._seconds = 0.0
        self._is_held = False

    async def begin(self) -> None:
        try:
            await self._connection.retrying(self._register)
        except RefusedError as error:
            if error.code is not Code.OLDER_VERSION:
                raise
            # An earlier process of this name got further. Its unfinished rollouts are of weights that are gone.
            await self._connection.retrying(self._leave)
            await self._connection.retrying(self._register)

    async def advance(self, version: int | None) -> int:
        version = self.version + 1 if version is None else version
        if version < self.version:
            raise BadInputError(f"load_weights: version {version} is older than the present one, {self.version}.")
        self.version = version
        await self._connection.retrying(self.renew)
        return version

    async def renew(self) -> None:
        """One try."""
        try:
            await self._register()
        except RefusedError as error:
            if error.code is Code.SERVER_UNREACHABLE:  # It did answer once, so it may be restarting too.
                raise TryAgainError(f"cannot reach this client's server ({error})") from None
            if error.code is Code.OLDER_VERSION:
                raise RunError(f"Another process uses the client name {self.name}. Give each its own.") from None
            raise

    async def keep(self, on_failure: Callable[[Exception], None]) -> None:
        """A restarted service holds back a client's rollouts until it registers, so an interruption renews at once."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds / _RENEWALS_A_LEASE):
                    await self._connection.interrupted.wait()
            try:
                await self._connection.retrying(self.renew)
            except (BadInputError, RunError) as error:
                log.warning("The lease of client %s was not renewed: %s", self.name, error)
                on_failure(error)
                await asyncio.sleep(self._seconds / _RENEWALS_A_LEASE)

    async def end(self) -> None:
        """One try is enough, since the lease runs out by itself."""
        if self._seconds:
            with contextlib.suppress(TryAgainError, BadInputError):
                await self._leave()

    async def _register(self) -> None:
        async with self._lock:
            interrupted = self._connection.interrupted
            # A plain renewal that hangs must leave time for another within the lease.
            is_plain = self._is_held and not interrupted.is_set()
            wait = max(self._seconds / _RENEWALS_A_LEASE, _LEAST_TIMEOUT) if is_plain else _REGISTER_TIMEOUT
            interrupted.clear()
            self._is_held = False
            registration = self._registration.model_copy(update={"version": self.version})
            state = await self._connection.ask("PUT", self._path, ClientState, registration, wait)
            self._seconds = state.lease
            self._is_held = True

    async def _leave(self) -> None:
        self._is_held = False
        try:
            await self._connection.send("DELETE", self._path, wait=_LEAST_TIMEOUT)
        except RefusedError as error:
            if error.code not in (Code.NOT_FOUND, Code.NOT_REGISTERED):
                raise
