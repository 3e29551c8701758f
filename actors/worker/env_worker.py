"""The env worker: one event loop that runs hundreds of episodes from start to end, and calls the engines itself."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.envs.functions.notes import Notes, current_episode
from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.errors import BadInputError
from sandloop.actors.gateway.gateway import Gateway
from sandloop.actors.gateway.wire import Answer, Call
from sandloop.actors.images.cache import Entry
from sandloop.actors.images.peers import Peer, read_layer
from sandloop.actors.images.wanted import Wanted
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.process import raise_descriptor_limit
from sandloop.actors.records import Assignment, ClientServer, Emit, Episode, Event, Need, Task
from sandloop.actors.recovery.log import EpisodeLog
from sandloop.actors.redaction import redact
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.protocol import Tags
from sandloop.actors.tokens.template import ChatTemplate
from sandloop.actors.worker.chat_policy import ChatPolicy
from sandloop.actors.worker.client_servers import ClientServers
from sandloop.actors.worker.episode import EpisodeRunner
from sandloop.actors.worker.policy import EngineCall, EngineRouter, Policy
from sandloop.actors.worker.settings import WorkerSpec


@dataclass(frozen=True, slots=True)
class Control:
    """What the pool tells a worker in their exchange, twice a second."""

    live_engines: tuple[int, ...]
    death_rate: float
    new_engines: Mapping[int, EngineCall] = field(default_factory=dict)
    pauses: Mapping[str, float] = field(default_factory=dict)
    """For how many seconds an engine has paused each of these episodes, since the last exchange."""


@dataclass(frozen=True, slots=True)
class LogSoFar:
    """Has an episode's log sent to the pool. The episode goes on from `data`, unless that is empty."""

    ticket: int
    """Names this run of the episode in the reports."""
    data: bytes = b""


LogPart = tuple[int, int, bytes]
"""The ticket, the part's index in its log, and its bytes. A plain tuple, since the driver unpickles thousands."""


@dataclass(frozen=True, slots=True)
class WorkerReport:
    """What the worker answers."""

    events: list[Event]
    creating: int = 0
    generating: int = 0
    number: int = 0
    failed_engines: Mapping[int, str] = field(default_factory=dict)
    """Why a call to each of these engines has failed since the last report. The pool has them replaced."""
    making_images: tuple[str, ...] = ()
    log_parts: Sequence[LogPart] = ()
    swept: bool = False
    """In the last report: whether it made sure that none of its sandboxes is left."""


class _WarningsAsEvents(logging.Handler):
    """An actor's own log is on another node, where nobody reads it."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(logging.WARNING)
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit("warning", message=redact(record.getMessage()))


class EnvWorker:
    """The part inside an env worker actor. Its pool starts it, sends it episodes, and closes it."""

    def __init__(self, spec: WorkerSpec, engines: Mapping[int, EngineCall]) -> None:
        self._spec = spec
        self._events: list[Event] = []
        self._log_parts: list[LogPart] = []
        self._last_report = WorkerReport([])
        self._failed_engines: dict[int, str] = {}
        self._engines = EngineRouter(engines, self._note_failed_engine, spec.engine_wait)
        self._client_servers = ClientServers(spec, self._emit)
        self._episodes: set[asyncio.Task[Any]] = set()
        self._closing = False
        self._notes: Notes | None = None
        self._gateway = Gateway(spec.gateway, spec.route)
        self._warnings = _WarningsAsEvents(self._emit)

    def _emit(self, event: str, **fields: Any) -> None:
        self._events.append({"time": time.time(), "event": event, "worker": self._spec.tags.get("worker"), **fields})

    def _note_failed_engine(self, number: int, why: str) -> None:
        self._failed_engines[number] = why
        self._emit("engine_call_failed", engine=number, error=why)

    async def start(self, vocabulary: Vocabulary) -> tuple[str, frozenset[Need]]:
        """Returns its backend's name, and what that provides."""
        raise_descriptor_limit()
        for name, value in self._spec.variables.items():
            os.environ.setdefault(name, value)
        logging.getLogger("sandloop").addHandler(self._warnings)
        variables = self._spec.rollout.template_variables
        self._template = ChatTemplate(vocabulary, variables) if vocabulary.has_tokens else None
        environment = LoadedEnvironment(self._spec.env, self._gateway, keep_notes=True)
        self._notes = environment.notes
        sandbox = self._spec.sandbox
        backend = await open_backend(sandbox.model_copy(update={"share": [*sandbox.share, *environment.host_paths]}))
        if environment.needs_gateway and not (self._spec.route or Need.LISTENER in backend.provides):
            raise BadInputError(
                f'sandbox.network: an agent in a {backend.name} sandbox needs "host", to reach the gateway. '
                "With bubblewrap it needs none."
            )
        self._supplier = SandboxSupplier(backend, self._spec.sandbox, self._spec.tags, self._emit, self._spec.images)
        self._runner = EpisodeRunner(self._spec.env, environment, self._supplier)
        self._emit("worker_started", backend=backend.name, host=socket.gethostname(), pid=os.getpid())
        return backend.name, backend.provides

    async def notes_path(self) -> str | None:
        """The file that says whose code was running, should this worker be lost. None if it runs no user's code."""
        return self._notes.path if self._notes else None

    async def run_episode(self, task: Task, assignment: Assignment, so_far: LogSoFar | None = None) -> Episode:
        log = EpisodeLog(so_far.data, partial(self._send_log, so_far.ticket)) if so_far else None
        policy = await self._new_policy(assignment, log)
        if self._closing:
            raise asyncio.CancelledError
        current_episode.set(assignment.episode_id)
        # A task of its own, so that `close` can wait for its sandbox even after the driver has cancelled the call.
        running = asyncio.create_task(
            self._runner.run(task, assignment, policy), name=f"episode {assignment.episode_id}"
        )
        self._episodes.add(running)
        running.add_done_callback(self._episodes.discard)
        return await running

    async def _new_policy(self, assignment: Assignment, log: EpisodeLog | None) -> Policy | ChatPolicy:
        if assignment.server:
            template, engines = await self._client_servers.for_episode(assignment.client, assignment.server)
            return Policy(template, engines, self._spec.rollout, assignment, log)
        if self._template is None:
            return ChatPolicy(self._engines, self._spec.rollout, assignment, log)
        return Policy(self._template, self._engines, self._spec.rollout, assignment, log)

    async def note_weights(self, client: str, server: ClientServer) -> None:
        self._client_servers.note(client, server)

    def _send_log(self, ticket: int, index: int, data: bytes) -> None:
        self._log_parts.append((ticket, index, data))

    async def fetch_image(self, wanted: Wanted, peer: Peer | None) -> Entry | None:
        return await self._supplier.images.fetch(wanted, peer)

    async def cancel_unwanted_images(self) -> None:
        self._supplier.images.store.cancel_unwanted()

    async def read_layer(self, digest: str, offset: int) -> bytes:
        """For a worker on another node, which copies an image."""
        return await asyncio.to_thread(read_layer, self._supplier.images.store.cache, digest, offset)

    async def answer(self, call: Call) -> Answer:
        """For the gateway's router."""
        return await self._gateway.answer(call)

    async def exchange(self, control: Control) -> WorkerReport:
        self._engines.update(control.live_engines, control.new_engines)
        self._runner.trial.death_rate = control.death_rate
        for episode_id, seconds in control.pauses.items():
            self._runner.note_pause(episode_id, seconds)
        return self._report()

    def _report(self) -> WorkerReport:
        self._last_report = WorkerReport(
            self._events,
            creating=self._supplier.creating,
            generating=self._engines.in_flight + self._client_servers.in_flight,
            number=self._last_report.number + 1,
            failed_engines=self._failed_engines,
            making_images=tuple(self._supplier.images.store.under_way),
            log_parts=self._log_parts,
        )
        self._log_parts = []
        self._events = []
        self._failed_engines = {}
        return self._last_report

    async def sweep(self, tags: Tags, why: str) -> None:
        await self._supplier.sweep(tags, why)

    async def close(self, last_received: int | None = None) -> WorkerReport:
        """End every episode, and wait until its sandbox is destroyed.

        `last_received` is a report's number. The pool may have given up an exchange that was already answered.
        """
        self._closing = True
        if last_received not in (None, self._last_report.number):
            self._events[:0] = self._last_report.events
            self._log_parts[:0] = self._last_report.log_parts
        for episode in self._episodes:
            if not episode.cancelling():
                episode.cancel()
        await asyncio.gather(*self._episodes, return_exceptions=True)
        await self._client_servers.close()
        if self._notes:
            self._notes.close()
        swept = await self._supplier.close()
        logging.getLogger("sandloop").removeHandler(self._warnings)
        return replace(self._report(), swept=swept)
