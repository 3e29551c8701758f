"""`Client`: rollouts from `sandloop serve`, behind blocking calls. It needs only aiohttp, NumPy and pydantic."""

import itertools
import operator
import os
import queue
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.records import Task
from sandloop.orchestrator.client.brought import folder_fields, row_fields
from sandloop.orchestrator.client.connection import Connection, checked_url
from sandloop.orchestrator.client.loop_thread import CLOSED, LoopThread, result_of
from sandloop.orchestrator.client.session import Session
from sandloop.orchestrator.rollouts.groups import Group
from sandloop.orchestrator.rollouts.sampler import ShuffledPasses
from sandloop.orchestrator.wire import (
    KEY_VARIABLE,
    ClientName,
    Registration,
    Rollout,
    RolloutId,
    RolloutRequest,
    Status,
)

AnyTask = Task | str | os.PathLike[str] | Mapping[str, Any]
"""One of `Client.tasks` or its id, the path of a task folder, or a row."""

_NAME: TypeAdapter[str] = TypeAdapter(ClientName)
_ID: TypeAdapter[str] = TypeAdapter(RolloutId)
# The arguments of `Client`, by their places in a `Registration`.
_ARGUMENTS = {
    "server.url": "server",
    "server.model": "model",
    "server.served_name": "served_name",
    "server.api_key": "server_key",
}


@dataclass(frozen=True)
class _Open:
    """What a client has inside its `with` block."""

    thread: LoopThread
    session: Session
    tasks: dict[str, Task]
    sampler: ShuffledPasses


class Client:
    """Rollouts from a service at a URL, for a trainer of your own. Any thread may call it.

    Use it in a `with` block. Meanwhile it keeps its lease, and rides out the service's outages and restarts.
    Leaving the block cancels its unfinished groups. Interrupting `run`, or closing the iterator of `groups`, cancels
    those of that call.

    A task is one of `tasks` or its id, a row as a dict, or a task folder as a `pathlib.Path`. A request cannot carry a
    symbolic link, so a folder's `setup.sh` must make any that it needs. `samples` is the number of episodes in a group.
    It defaults to the service's, as does `temperature`.

    A refused key, model or task raises `BadInputError`. A failed group, as when the budget is spent, raises `RunError`.
    If a group is cancelled by someone else or by an expired lease, `run` and `groups` ask for it again, at most twice.
    """

    name: str
    server: str | None
    model: str | None

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        key: str | None = None,
        server: str | None = None,
        model: str | os.PathLike[str] | None = None,
        served_name: str | None = None,
        server_key: str | None = None,
        version: int = 0,
        lease: float = 60,
        retry_for: float = 600,
        seed: int = 0,
    ) -> None:
        """`url` is the service's address, and `key` its key, by default the first in `SANDLOOP_API_KEY`.

        `name` must differ between live clients, and is random by default. Where `RANK` is above 0, it ends in `.RANK`,
        so each process of a trainer gets its own share of the service.

        `server` is the URL of your vLLM server, as the service reaches it. Unset, the service's engine samples. `model`
        is that server's model, and `served_name` its name for it, if that differs. `server_key` is its API key, and
        `version` that of its starting weights.

        The service cancels the client's rollouts after `lease` seconds of silence, or `serve.lease` if that is less.
        A request is retried for `retry_for` seconds, and then raises `RunError`. Waiting for room in the service's
        queue does not count while the client also waits for groups. `seed` sets the order in which `groups` draws.
        """
        self.server = server
        self.model = None if model is None else os.fspath(model)
        if (server is None) != (model is None) or (server is None and (served_name or server_key)):
            raise BadInputError("Client: give both server and model, or none of the arguments about a server.")
        if not retry_for >= 0:
            raise BadInputError("Client: retry_for should be 0 seconds or more.")
        self._url = checked_url(url)
        # The service's own shell may list several.
        keys = (os.environ.get(KEY_VARIABLE, "") if key is None else key).replace(",", " ").split()
        self._key = keys[0] if keys else ""
        if not re.fullmatch(r"[!-~]*", self._key):
            raise BadInputError(f"Client: the key ({KEY_VARIABLE}) has a character that HTTP cannot carry.")
        # The processes of a distributed trainer must not share a lease, or draw the same tasks.
        rank = int(os.environ.get("RANK") or 0)
        name = f"client-{secrets.token_hex(4)}" if name is None else name
        with _as_bad_input("Client: name"):
            self.name = _NAME.validate_python(f"{name}.{rank}" if rank else name)
        about = {"url": server, "model": self.model, "served_name": served_name, "api_key": server_key or None}
        fields = {"server": None if server is None else about, "version": version, "lease": lease}
        with _as_bad_input("Client"):
            self._registration = Registration.model_validate(_without_numpy(fields))
        self._retry_for = retry_for
        self._seed = seed + (rank << 32)
        self._open: _Open | None = None

    def __enter__(self) -> Self:
        if self._open:
            raise RunError("The client is open already.")
        thread = LoopThread()
        session = thread.call(self._new_session())
        try:
            listed = thread.call(session.open())
        except BaseException:
            thread.stop(session.close())
            raise
        tasks = {task.id: Task(task.id, "", (), environment=task.environment) for task in listed.tasks}
        sampler = ShuffledPasses(list(tasks.values()), listed.weights, self._seed)
        self._open = _Open(thread, session, tasks, sampler)
        return self

    def __exit__(self, *_: object) -> None:
        """Cancels this client's unfinished rollouts."""
        opened = self._open
        self._open = None
        if opened:
            opened.thread.stop(opened.session.close())
            self._registration = self._registration.model_copy(update={"version": opened.session.lease.version})

    @property
    def tasks(self) -> list[Task]:
        """Those that the service has loaded. Each has only its `id` and its `environment`."""
        return list(self._opened().tasks.values())

    @property
    def version(self) -> int:
        """Of the weights that its server has."""
        return self._open.session.lease.version if self._open else self._registration.version

    def run(
        self,
        tasks: Iterable[AnyTask],
        samples: int | None = None,
        temperature: float | None = None,
        *,
        environment: str | None = None,
    ) -> list[Group]:
        """A group for each of these tasks, in their order. `environment` runs those that are brought."""
        if isinstance(tasks, Task | str | os.PathLike | Mapping):
            raise BadInputError("run: give a list of tasks, even if it has only one.")
        requests = [self._request(task, samples, temperature, environment) for task in tasks]
        groups = dict(self._finished(requests, at_once=len(requests)))
        return [groups[place] for place in range(len(requests))]

    def groups(
        self, count: int | None = None, samples: int | None = None, temperature: float | None = None, at_once: int = 16
    ) -> Iterator[Group]:
        """Groups of the service's tasks as they finish, in shuffled passes, with `at_once` under way.

        It follows the weights of the service's environments. Without `count` it never ends.
        """
        opened = self._opened()
        if not opened.tasks:
            raise BadInputError("groups: the service has loaded no tasks. Bring yours to run or submit.")
        if at_once < 1 or (count is not None and count < 0):
            raise BadInputError("groups: at_once should be 1 or more, and count 0 or more.")
        endless = iter(lambda: opened.thread.call(_draw(opened.sampler)), None)
        requests = (self._request(task, samples, temperature) for task in itertools.islice(endless, count))
        return (group for _, group in self._finished(requests, at_once))

    def submit(
        self,
        task: AnyTask,
        samples: int | None = None,
        temperature: float | None = None,
        *,
        environment: str | None = None,
        id: str | None = None,
    ) -> str:
        """Returns the rollout's id once the service has accepted it. The same request with that `id` runs once."""
        opened = self._opened()
        request = self._request(task, samples, temperature, environment, id)
        opened.thread.call(opened.session.submit(request))
        return request.id

    def wait(self, id: str, timeout: float | None = None) -> Group:
        """Returns a submitted group, even to a later process with the same key.

        Raises `RunError` if the rollout was cancelled or failed. After a `TimeoutError` it runs on.
        """
        opened = self._opened()
        try:
            return opened.thread.call(self._waited(opened, _checked_id(id)), timeout)
        except TimeoutError:
            raise TimeoutError(f"Rollout {id} has not ended after {timeout} s.") from None

    def cancel(self, id: str) -> bool:
        """Ends a submitted rollout. Returns False if it had completed or failed already."""
        opened = self._opened()
        return opened.thread.call(opened.session.cancel(_checked_id(id))).status is Status.CANCELLED

    def load_weights(self, *, version: int | None = None) -> int:
        """Call it once your server has new weights. Later tokens carry the version: by default, the next."""
        opened = self._opened()
        if self.server is None:
            raise BadInputError("load_weights: the service's own engine takes no weights. Give the Client a server.")
        if version is not None:
            with _as_bad_input("load_weights"):
                version = Registration(version=operator.index(version)).version
        return opened.thread.call(opened.session.lease.advance(version))

    async def _new_session(self) -> Session:
        return Session(Connection(self._url, self._key, self._retry_for), self.name, self._registration)

    def _opened(self) -> _Open:
        opened = self._open
        if not opened:
            raise RunError(CLOSED)
        return opened

    def _request(
        self,
        task: AnyTask,
        samples: int | None,
        temperature: float | None,
        environment: str | None = None,
        rollout_id: str | None = None,
    ) -> RolloutRequest:
        fields: dict[str, Any] = {"samples": samples, "temperature": temperature, "client": self.name}
        fields["id"] = f"{self.name}-{secrets.token_hex(8)}" if rollout_id is None else rollout_id
        if isinstance(task, os.PathLike):
            fields["task"] = folder_fields(task) | {"environment": environment}
        elif isinstance(task, Mapping):
            fields["task"] = row_fields(task) | {"environment": environment}
        elif isinstance(task, str):
            fields["task_id"] = task
        elif isinstance(task, Task) and task == self._opened().tasks.get(task.id):
            fields["task_id"] = task.id
        else:
            raise BadInputError(
                f"{task!r:.80} is none of Client.tasks. Give one of those, its id, the Path of a folder, or a row."
            )
        with _as_bad_input("A rollout"):
            return RolloutRequest.model_validate(_without_numpy(fields))

    def _finished(self, requests: Iterable[RolloutRequest], at_once: int) -> Iterator[tuple[int, Group]]:
        """Each group with the place of its request. Those that the caller leaves behind are cancelled."""
        opened = self._opened()
        numbered = enumerate(requests)
        places: dict[futures.Future[Group], int] = {}
        ended: queue.SimpleQueue[futures.Future[Group]] = queue.SimpleQueue()
        try:
            while True:
                for place, request in itertools.islice(numbered, at_once - len(places)):
                    future = opened.thread.start(self._ran(opened, request))
                    places[future] = place
                    future.add_done_callback(ended.put)
                if not places:
                    return
                future = ended.get()
                yield places.pop(future), result_of(future)
        finally:
            for future in places:
                future.cancel()

    @staticmethod
    async def _ran(opened: _Open, request: RolloutRequest) -> Group:
        return _group_of(await opened.session.run(request), opened.tasks)

    @staticmethod
    async def _waited(opened: _Open, rollout_id: str) -> Group:
        return _group_of(await opened.session.wait(rollout_id), opened.tasks)


def _group_of(rollout: Rollout, loaded: Mapping[str, Task]) -> Group:
    return Group(
        loaded.get(rollout.task_id) or Task(rollout.task_id, "", ()),
        tuple(episode.as_episode(rollout.task_id) for episode in rollout.episodes),
        tuple(episode.advantage for episode in rollout.episodes),
        tuple(tuple(episode.turn_advantages) for episode in rollout.episodes),
    )


async def _draw(sampler: ShuffledPasses) -> Task | None:
    """A coroutine, so that the draws of all threads take turns on the client's."""
    return sampler.draw(set_aside=())


def _checked_id(rollout_id: str) -> str:
    with _as_bad_input("A rollout: id"):
        return _ID.validate_python(rollout_id)


def _without_numpy(fields: dict[str, Any]) -> dict[str, Any]:
    """The requests are strict about types, and a trainer's numbers are often NumPy's."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in fields.items()}


@contextmanager
def _as_bad_input(where: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        # The value is left out, since it may be a key.
        raise BadInputError(": ".join(filter(None, [where, _ARGUMENTS.get(place, place), first["msg"]]))) from None
