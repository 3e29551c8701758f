"""The service's clients: where each one's episodes sample, with which weights, and until when it is believed alive."""

import itertools
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandloop.actors.engines.vllm_api import needs_processed_logprobs
from sandloop.orchestrator.config.sections import ServeSettings
from sandloop.orchestrator.serve.keys import Keys
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.servers import CheckedServer
from sandloop.orchestrator.wire import ClientState, Code, Server

UNNAMED = "(unnamed)"
"""The client of the requests that name none. No request can give this name."""


@dataclass(eq=False)
class Client:
    """One trainer, or any other caller that has a share of the pool. `Clients` owns it."""

    owner: str
    name: str
    label: str
    lease: float
    is_registered: bool
    """False after a restart. Only the client can say which weights its server has by now, so its rollouts wait."""
    server: CheckedServer | None = None
    seen: float = field(default_factory=time.monotonic)
    unfinished_episodes: int = 0
    brought_size: int = 0
    """Of the tasks that its unfinished rollouts have brought, in bytes."""
    outcomes: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    sampled_tokens: int = 0

    def count(self, episodes: int, brought_size: int) -> None:
        """Of a rollout that begins or, with both negated, of one that ends."""
        self.unfinished_episodes += episodes
        self.brought_size += brought_size

    def renew(self) -> None:
        self.seen = time.monotonic()

    @property
    def is_gone(self) -> bool:
        return time.monotonic() - self.seen > self.lease

    @property
    def asked_server(self) -> Server | None:
        return self.server.asked if self.server else None

    @property
    def version(self) -> int:
        return self.server.for_workers.version if self.server else 0

    @property
    def model(self) -> str:
        """Empty if the service's own engine samples for it."""
        return self.server.for_workers.model if self.server else ""

    def why_not_at(self, temperature: float) -> str:
        """Why its log-probabilities would be wrong at this temperature, if they would."""
        if self.server and needs_processed_logprobs(temperature) and not self.server.has_processed_logprobs:
            return (
                f"temperature: the log-probabilities of {self.server.asked.url} ignore it. Start that server with "
                "--logprobs-mode processed_logprobs and register anew, or ask for a temperature of 1."
            )
        return ""

    def state(self) -> ClientState:
        return ClientState(
            name=self.name, version=self.version, lease=self.lease, unfinished_episodes=self.unfinished_episodes
        )


class Clients:
    """Every client that has a lease, by its key and its name."""

    def __init__(self, settings: ServeSettings, keys: Keys) -> None:
        self._settings = settings
        self._keys = keys
        self._all: dict[tuple[str, str], Client] = {}
        self._news = itertools.count(1)

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._all.values()))

    def find(self, owner: str, name: str) -> Client | None:
        return self._all.get((owner, name))

    def find_or_add(self, owner: str, name: str) -> Client:
        if (owner, name) not in self._all:
            label = self._keys.label(owner, name)
            self._all[owner, name] = Client(owner, name, label, self._settings.lease, is_registered=name == UNNAMED)
        return self._all[owner, name]

    def registered(self, owner: str, name: str | None) -> Client:
        """A forgotten client is refused: the service's own engine would give it another model's tokens."""
        client = self.find(owner, name) if name else self.find_or_add(owner, UNNAMED)
        if client is None or not client.is_registered:
            raise RefusedError(
                Code.NOT_REGISTERED,
                f"client: {name} is not registered. Its lease may have ended, or the service started again. "
                f"Send PUT /v1/clients/{name}.",
            )
        return client

    def refuse_one_too_many(self, owner: str, name: str) -> None:
        others = [client for client in self if client.owner == owner and client.name not in (name, UNNAMED)]
        if len(others) >= self._settings.max_clients:
            first_to_end = min(client.seen + client.lease for client in others) - time.monotonic()
            raise RefusedError(
                Code.FULL,
                f"This key has {len(others)} clients, which is the service's serve.max_clients. Delete one.",
                max(1, round(first_to_end)),
            )

    def note_version(self, server: CheckedServer, version: int) -> None:
        server.for_workers.version = version
        server.for_workers.salt = secrets.token_hex(8)
        server.for_workers.news = next(self._news)

    def extend_leases(self, seconds: float) -> None:
        for client in self:
            client.seen = min(client.seen + seconds, time.monotonic())

    def forget(self, client: Client) -> None:
        if self.find(client.owner, client.name) is client:
            del self._all[client.owner, client.name]
