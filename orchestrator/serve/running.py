"""One attempt of the service: its start, its chores, and its drain."""

import asyncio
import logging
import socket
import time
from contextlib import AsyncExitStack

from sandloop.actors.errors import DiskError
from sandloop.actors.process import raise_descriptor_limit
from sandloop.orchestrator.cluster.signals import current_stop
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.serve.archive import Archive
from sandloop.orchestrator.serve.clients import Clients
from sandloop.orchestrator.serve.database import Database
from sandloop.orchestrator.serve.keys import Keys
from sandloop.orchestrator.serve.listening import listening, url_of
from sandloop.orchestrator.serve.rollouts import Rollouts
from sandloop.orchestrator.serve.routes import build_app
from sandloop.orchestrator.serve.saved_work import SavedWork
from sandloop.orchestrator.serve.service import Service
from sandloop.orchestrator.store.identity import SERVICE_DATABASE
from sandloop.orchestrator.store.run_folder import RunFolder, open_run_folder
from sandloop.orchestrator.telemetry.figures import counted
from sandloop.orchestrator.training.attempt import Runtime, started

log = logging.getLogger("sandloop")

_CHORES_EVERY = 0.5
_DISK_TIMEOUT = 30.0


async def run_service(plan: Plan, keys: Keys, bound: socket.socket) -> None:
    """Returns once a signal has stopped it. Raises if its pools cannot go on."""
    config = plan.config
    raise_descriptor_limit()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(open_run_folder(config.run.folder, config, skipped=plan.skipped, serves=True))
        database = Database(folder.path / SERVICE_DATABASE, config.serve.keep_results, _DISK_TIMEOUT)
        stack.push_async_callback(database.close)
        log.info("Starting a service with %s, in %s.", counted(len(plan.eval_tasks), "task"), folder.path)
        runtime = await stack.enter_async_context(started(plan, folder))
        await _Attempt(plan, keys, folder, runtime, database).serve(bound)


class _Attempt:
    """Gives the service's parts their collaborators, and runs them."""

    def __init__(self, plan: Plan, keys: Keys, folder: RunFolder, runtime: Runtime, database: Database) -> None:
        self._config = plan.config
        self._keys = keys
        self._folder = folder
        self._core = runtime.core
        self._fleet = runtime.fleet
        self._pools = runtime.fleet.pools
        self._watchdog = runtime.watchdog
        self._database = database
        self._archive = Archive(database, folder)
        self._work = SavedWork(plan.config, folder, runtime.core.logs)
        self._rollouts = Rollouts(runtime.core, self._pools, database, self._archive, folder.journal)
        self._clients = Clients(plan.config.serve, keys)
        self._service = Service(plan, self._pools, self._clients, self._rollouts, database, folder.journal.emit)
        self._is_stopping = False

    async def serve(self, bound: socket.socket) -> None:
        keys = self._keys
        await self._archive.catch_up()
        try:
            restored = await self._service.restore(self._work)
        except BaseException:
            self._rollouts.begin_draining()  # Or the core's end would pass for that of the rollouts.
            raise
        if restored:
            log.info("Going on with %s.", counted(restored, "unfinished rollout"))
        async with listening(build_app(self._service, keys, self._config.serve.max_request_size), bound):
            url = url_of(bound)
            self._folder.journal.emit("service_listening", url=url)
            log.info("Serving at %s, %s.", url, f"with {counted(len(keys), 'key')}" if keys else "without a key")
            saving = asyncio.create_task(self._save_on_schedule(), name="saving")
            try:
                await self._do_chores(saving)
            except asyncio.CancelledError:
                if current_stop().has_lost_ray:
                    raise
                # A signal is how a service ends well. The timeouts that follow must not see it.
                this_task = asyncio.current_task()
                assert this_task
                this_task.uncancel()
            finally:
                self._is_stopping = True
                await self._drain()
                await self._stop(saving)

    async def _do_chores(self, saving: asyncio.Task[None]) -> None:
        reported = time.monotonic()
        while not saving.done():
            self._watchdog.beat("serve", self._fleet)
            due = time.monotonic() + _CHORES_EVERY
            await asyncio.sleep(_CHORES_EVERY)
            # No request is read while this process stands still, so that time is not the clients' silence.
            self._clients.extend_leases(time.monotonic() - due)
            if self._pools.failure:
                raise self._pools.failure
            self._service.registry.dismiss_the_silent()
            if time.monotonic() - reported >= self._config.watchdog.report_interval:
                reported = time.monotonic()
                self._report()

    def _report(self) -> None:
        busy = [client for client in self._clients if client.unfinished_episodes]
        if busy:
            shares = ", ".join(f"{client.label} {client.unfinished_episodes}" for client in busy)
            log.info("%s. Unfinished episodes: %s.", self._pools.describe(), shares)

    async def _save_on_schedule(self) -> None:
        """It is never cancelled, since a write that is given up might land after the last save."""
        saved = time.monotonic()
        while not self._is_stopping:
            await asyncio.sleep(_CHORES_EVERY)
            is_due = time.monotonic() - saved >= self._config.serve.save_every
            try:
                if is_due or self._archive.is_full:
                    await self._archive.write()
                if is_due:
                    saved = time.monotonic()
                    await self._work.save(list(self._rollouts))
                    await self._database.forget_expired()
            except DiskError as error:
                self._folder.journal.emit("warning", message=f"The service cannot save its work: {error}")

    async def _drain(self) -> None:
        self._watchdog.beat("drain", self._fleet)
        self._rollouts.begin_draining()
        await self._core.wait_for_cancelled()
        stop = current_stop()
        seconds = self._config.serve.drain
        deadline = time.monotonic() + seconds
        if self._rollouts.running and seconds:
            log.info("Waiting up to %g s for %s.", seconds, counted(self._rollouts.running, "running rollout"))
        while self._rollouts.running and time.monotonic() < deadline:
            if stop.is_hurried or stop.has_lost_ray or self._pools.failure:
                return
            await asyncio.sleep(0.1)

    async def _stop(self, saving: asyncio.Task[None]) -> None:
        await self._core.close()
        await self._rollouts.close(_DISK_TIMEOUT)
        self._folder.disk.hurry()
        await self._service.registry.close()
        self._service.tasks.close()
        await saving
        await self._archive.write()
        await self._work.save(list(self._rollouts))
        left = len(list(self._rollouts))
        if left:
            log.info("The same command goes on with %s.", counted(left, "unfinished rollout"))
