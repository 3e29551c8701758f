"""Waits for any number of rollouts with two requests at most."""

import asyncio
import itertools
import logging
import time

from sandloop.orchestrator.client.connection import Connection
from sandloop.orchestrator.wire import MAX_IDS, Results, ResultsRequest, Rollout

log = logging.getLogger("sandloop")

# Under the 30 s after which many proxies drop a silent request.
_LONG_POLL = 20.0
_SHORT_POLL = 0.5
_POLL_SLACK = 30.0
_BETWEEN_WARNINGS = 60.0


class Watcher:
    """One long poll covers the awaited rollouts. Those that come while it is open share a short one until it ends.

    So no poll is cut off, and no result is sent twice. A `Session` owns it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiters: dict[str, list[asyncio.Future[Rollout | None]]] = {}
        self._unpolled: dict[str, None] = {}
        """An ordered set."""
        self._polls: dict[float, asyncio.Task[None]] = {}
        """By how long each waits."""
        self._quiet_since = time.monotonic()

    def is_watching(self) -> bool:
        return bool(self._waiters)

    async def ended(self, rollout_id: str) -> Rollout | None:
        """Returns once its status is final. None if the service has no such rollout."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Rollout | None] = loop.create_future()
        if not self._waiters:
            self._quiet_since = time.monotonic()
        if rollout_id not in self._waiters:
            self._unpolled[rollout_id] = None
            loop.call_soon(self._start_poll)
        waiters = self._waiters.setdefault(rollout_id, [])
        waiters.append(future)
        try:
            return await future
        finally:
            waiters.remove(future)
            if not waiters and self._waiters.get(rollout_id) is waiters:
                del self._waiters[rollout_id]

    def fail(self, error: Exception) -> None:
        for future in itertools.chain.from_iterable(self._waiters.values()):
            if not future.done():
                future.set_exception(error)

    def _start_poll(self) -> None:
        wait = next((wait for wait in (_LONG_POLL, _SHORT_POLL) if wait not in self._polls), None)
        if wait is None:
            return
        awaited = [rollout_id for rollout_id in self._unpolled if rollout_id in self._waiters]
        self._unpolled = dict.fromkeys(awaited[MAX_IDS:])
        if awaited:
            self._polls[wait] = asyncio.create_task(self._poll(awaited[:MAX_IDS], wait))

    async def _poll(self, ids: list[str], wait: float) -> None:
        request = ResultsRequest(ids=ids, wait=wait)
        try:
            results = await self._connection.retrying(
                lambda: self._connection.ask("POST", "/v1/results", Results, request, wait + _POLL_SLACK)
            )
        except Exception as error:  # Whatever it is, the callers must hear of it and not wait for ever.
            self.fail(error)
        else:
            for rollout in results.rollouts:
                self._settle(rollout.id, rollout)
            for rollout_id in results.unknown:
                self._settle(rollout_id, None)
            await self._say_why_it_is_slow()
        self._unpolled |= dict.fromkeys(ids)
        del self._polls[wait]
        # Those who were just answered go first, and withdraw their ids.
        asyncio.get_running_loop().call_soon(self._start_poll)

    def _settle(self, rollout_id: str, rollout: Rollout | None) -> None:
        self._quiet_since = time.monotonic()
        for future in self._waiters.pop(rollout_id, ()):
            if not future.done():
                future.set_result(rollout)

    async def _say_why_it_is_slow(self) -> None:
        if not self._waiters or time.monotonic() - self._quiet_since < _BETWEEN_WARNINGS:
            return
        self._quiet_since = time.monotonic()
        oldest = next(iter(self._waiters))
        try:
            rollout = await self._connection.ask("GET", f"/v1/rollouts/{oldest}", Rollout)
            state = f"{rollout.status}: {rollout.detail}" if rollout.detail else rollout.status
        except Exception as error:  # The next poll meets it too, and deals with it.
            state = f"not known: {error}"
        log.warning("Still waiting for %d rollouts. The oldest, %s, is %s.", len(self._waiters), oldest, state)
