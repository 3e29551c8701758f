"""How clients come and go: their registration, the news of their weights, and the end of their leases."""

import asyncio
import logging
import math
from weakref import WeakValueDictionary

from sandloop.actors.records import Emit
from sandloop.orchestrator.cluster.environment_pool import Pools
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.serve.clients import Client, Clients
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.rollouts import Rollouts
from sandloop.orchestrator.serve.servers import Servers
from sandloop.orchestrator.telemetry.figures import counted
from sandloop.orchestrator.wire import ClientState, Code, Registration, Server

log = logging.getLogger("sandloop")


class Registry:
    """Answers the requests about a client, and starts or cancels that client's rollouts. The `Service` owns it."""

    def __init__(self, plan: Plan, pools: Pools, clients: Clients, rollouts: Rollouts, emit: Emit) -> None:
        self._config = plan.config
        self._has_engines = plan.has_engines
        self._pools = pools
        self._clients = clients
        self._rollouts = rollouts
        self._emit = emit
        self._servers = Servers(plan.config)
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        """Of the clients about which a request is being answered."""

    def refuse_if_without_engines(self, field: str) -> None:
        if not self._has_engines:
            raise RefusedError(
                Code.INVALID,
                f"{field}: the service has no model of its own. Register a vLLM server with PUT /v1/clients/NAME, and "
                "name that client in each request.",
            )

    async def register(self, owner: str, name: str, registration: Registration) -> ClientState:
        """It returns once the workers know the version, so each token that arrives after that carries it."""
        if not registration.server:
            self.refuse_if_without_engines("server")
        if registration.version and not registration.server:
            raise RefusedError(
                Code.INVALID, "version: the service's own engine keeps its weights. To train, register a server."
            )
        async with self._locks.setdefault((owner, name), asyncio.Lock()):
            client = self._clients.find(owner, name)
            if client and client.is_registered and client.asked_server == registration.server:
                _refuse_older_version(client, registration.version)
            else:
                client = await self._enrol(owner, name, registration.server)
            client.lease = min(registration.lease or math.inf, self._config.serve.lease)
            await self._take_up(client, registration.version)
            client.renew()
            return client.state()

    async def _enrol(self, owner: str, name: str, server: Server | None) -> Client:
        """A client that the service knows only from before its restart keeps its rollouts."""
        self._rollouts.refuse_if_draining()
        self._clients.refuse_one_too_many(owner, name)
        checked = await self._servers.check(server) if server else None
        earlier = self._clients.find(owner, name)
        if earlier and earlier.is_registered:
            self._dismiss(earlier, "it has registered another server")
        client = self._clients.find_or_add(owner, name)
        client.server = checked
        self._emit("client_registered", client=client.label, model=client.model or self._config.model.name)
        log.info("Client %s samples from %s.", client.label, server.url if server else "the service's engine")
        return client

    async def _take_up(self, client: Client, version: int) -> None:
        is_new = not client.is_registered
        server = client.server if is_new or version != client.version else None
        if server:
            self._clients.note_version(server, version)
        if is_new:
            client.is_registered = True
            for rollout in self._rollouts.of(client):
                self._rollouts.start(rollout)
        if server:
            await self._pools.tell_weights(client.label, server.for_workers)

    async def unregister(self, owner: str, name: str) -> None:
        async with self._locks.setdefault((owner, name), asyncio.Lock()):
            client = self._clients.find(owner, name)
            if client:
                self._dismiss(client, "it has left")

    def dismiss_the_silent(self) -> None:
        for client in self._clients:
            if client.is_gone and (client.owner, client.name) not in self._locks:
                self._dismiss(client, f"it sent no request within its lease of {client.lease:g} s")

    def _dismiss(self, client: Client, why: str) -> None:
        self._clients.forget(client)
        rollouts = self._rollouts.of(client)
        for rollout in rollouts:
            self._rollouts.cancel(rollout, f"Client {client.name} is gone: {why}.")
        self._emit("client_left", client=client.label, why=why, cancelled=len(rollouts))
        if rollouts:
            log.info("Client %s is gone, as %s. Cancelling %s.", client.label, why, counted(len(rollouts), "rollout"))

    async def close(self) -> None:
        await self._servers.close()


def _refuse_older_version(client: Client, version: int) -> None:
    """It may be a request that was given up, and has been overtaken."""
    if version < client.version:
        raise RefusedError(
            Code.OLDER_VERSION,
            f"version: client {client.name} is at {client.version} already. If it has gone back to older weights, "
            f"send DELETE /v1/clients/{client.name} first, which also cancels its rollouts.",
        )
