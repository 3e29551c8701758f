"""The side of `Client` that runs on its event loop."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any

from sandloop.actors.errors import BadInputError, RunError
from sandloop.orchestrator.client.connection import Connection, RefusedError, TryAgainError
from sandloop.orchestrator.client.lease import Lease
from sandloop.orchestrator.client.watcher import Watcher
from sandloop.orchestrator.wire import Code, Registration, Rollout, RolloutRequest, Status, Tasks

log = logging.getLogger("sandloop")

_REQUESTS_AT_ONCE = 16
_TRIES = 3


class Session:
    """A registered client. `Client` owns it, and its event loop, whose tasks it cancels before `close`."""

    def __init__(self, connection: Connection, name: str, registration: Registration) -> None:
        self.lease = Lease(connection, name, registration)
        self._connection = connection
        self._watcher = Watcher(connection)
        self._submitting = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._cancelling = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._background: set[asyncio.Task[None]] = set()

    async def open(self) -> Tasks:
        tasks = await self._connection.retrying(lambda: self._connection.ask("GET", "/v1/tasks", Tasks))
        await self.lease.begin()
        self._start(self.lease.keep(self._watcher.fail))
        return tasks

    async def close(self) -> None:
        await self.lease.end()
        await self._connection.close()

    async def submit(self, request: RolloutRequest) -> None:
        async with self._submitting:
            await self._connection.retrying(lambda: self._post(request), self._watcher.is_watching)

    async def wait(self, rollout_id: str) -> Rollout:
        rollout = await self._watcher.ended(rollout_id)
        if rollout is None:
            raise BadInputError(f"The service has no rollout {rollout_id}. It keeps one for serve.keep_results.")
        return _completed(rollout)

    async def cancel(self, rollout_id: str) -> Rollout:
        path = f"/v1/rollouts/{rollout_id}"
        async with self._cancelling:
            return await self._connection.retrying(lambda: self._connection.ask("DELETE", path, Rollout))

    async def run(self, request: RolloutRequest) -> Rollout:
        """Asks again if the service drops the rollout, as it does when an outage outlasts the lease."""
        first_id = request.id
        for number in range(1, _TRIES + 1):
            rollout = await self._run_once(request)
            if rollout and (rollout.status is not Status.CANCELLED or number == _TRIES):
                return _completed(rollout)
            log.warning("Rollout %s was %s.", request.id, f"cancelled ({rollout.detail})" if rollout else "forgotten")
            request = request.model_copy(update={"id": f"{first_id}.{number}"})
        raise RunError(f"The service at {self._connection.url} took rollout {first_id} {_TRIES} times, and forgot it.")

    async def _run_once(self, request: RolloutRequest) -> Rollout | None:
        sent: asyncio.Task[None] | None = None

        def post() -> asyncio.Future[None]:
            nonlocal sent
            # It goes on if the caller leaves, or else the withdrawal could overtake it.
            sent = self._start(self._post(request))
            return asyncio.shield(sent)

        try:
            async with self._submitting:
                await self._connection.retrying(post, self._watcher.is_watching)
            return await self._watcher.ended(request.id)
        except (asyncio.CancelledError, RunError):
            if sent:
                self._start(self._withdraw(request.id, sent))
            raise

    async def _withdraw(self, rollout_id: str, post: asyncio.Task[None]) -> None:
        await asyncio.gather(post, return_exceptions=True)
        with contextlib.suppress(BadInputError, RunError):
            await self.cancel(rollout_id)

    async def _post(self, request: RolloutRequest) -> None:
        try:
            await self._connection.send("POST", "/v1/rollouts", request)
        except RefusedError as error:
            if error.code is not Code.NOT_REGISTERED:
                raise
            await self.lease.renew()
            raise TryAgainError("keeps forgetting this client") from None

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


def _completed(rollout: Rollout) -> Rollout:
    if rollout.status is not Status.COMPLETED:
        how = "was cancelled" if rollout.status is Status.CANCELLED else "failed"
        raise RunError(f"Rollout {rollout.id} of task {rollout.task_id} {how}: {rollout.detail or 'no reason given'}")
    return rollout
