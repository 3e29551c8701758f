"""What each request about a rollout does, apart from HTTP."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import Sequence
from weakref import WeakValueDictionary

from sandloop.actors.records import Emit, Task
from sandloop.orchestrator.cluster.environment_pool import Pools
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.groups import Order
from sandloop.orchestrator.serve.clients import Client, Clients
from sandloop.orchestrator.serve.database import Accepted, Database, Ended
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.registry import Registry
from sandloop.orchestrator.serve.rollouts import OpenRollout, Rollouts
from sandloop.orchestrator.serve.saved_work import SavedWork
from sandloop.orchestrator.serve.tasks import RequestedTask, TaskSource
from sandloop.orchestrator.wire import MAX_WAIT, Code, RolloutRequest, canonical_json

_RESULTS_SIZE = 32 << 20
_CANCEL_TIMEOUT = 30.0


class Service:
    """The service's requests. Results are returned as JSON, since that is how they are stored.

    Each method takes the caller's `owner`, finds nothing of another's, and may raise `RefusedError` or `DiskError`.
    """

    def __init__(
        self, plan: Plan, pools: Pools, clients: Clients, rollouts: Rollouts, database: Database, emit: Emit
    ) -> None:
        self._config = plan.config
        self._database = database
        self._emit = emit
        self.pools = pools
        self.clients = clients
        self.rollouts = rollouts
        self.tasks = TaskSource(plan)
        self.registry = Registry(plan, pools, clients, rollouts, emit)
        self._slots = sum(part.pool.size for part in plan.config.parts().values())
        self._queue_size = plan.config.serve.queue_size or max(4 * self._slots, 1024)
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def submit(self, owner: str, request: RolloutRequest) -> tuple[bytes, bool]:
        """The rollout, and whether it is new."""
        body = canonical_json(request.model_dump(exclude_none=True))
        digest = hashlib.sha256(body).hexdigest()
        # A retry may arrive while its first try is still being answered.
        async with self._locks.setdefault((owner, request.id), asyncio.Lock()):
            known = await self._find(owner, request.id)
            if known is None:
                return self._shown(await self._accept(owner, request, body, digest)), True
        if digest != (known.digest if isinstance(known, Ended) else known.accepted.digest):
            raise RefusedError(Code.ID_TAKEN, f"id: {request.id} was used for another request. Choose a new id.")
        return self._shown(known), False

    async def _accept(self, owner: str, request: RolloutRequest, body: bytes, digest: str) -> OpenRollout:
        self.rollouts.refuse_if_draining()
        requested = await self.tasks.task_of(owner, request)
        size = requested.brought_size
        client = self.clients.registered(owner, request.client)
        client.renew()
        samples, temperature = self._sampling(request)
        self._refuse_if_it_cannot_run(client, temperature)
        self._refuse_if_full(client, samples, size)
        accepted = Accepted(owner, request.id, client.name, client.model, client.version, digest, time.time())
        client.count(samples, size)
        try:
            number = await self._database.accept(accepted, body)
        except BaseException:
            client.count(-samples, -size)
            raise
        rollout = OpenRollout(
            accepted, Order(number, requested.task, samples, temperature, version=0), client, requested
        )
        self._emit(
            "rollout_accepted",
            group_id=rollout.order.group_id,
            rollout_id=request.id,
            client=client.label,
            task_id=requested.task.id,
            samples=samples,
        )
        has_left = self.clients.find(owner, client.name) is not client
        self.rollouts.add(rollout, "Its client left while it was being accepted." if has_left else "")
        return rollout

    def _sampling(self, request: RolloutRequest) -> tuple[int, float]:
        samples = request.samples or self._config.grpo.samples_per_prompt
        return samples, self._config.rollout.temperature if request.temperature is None else request.temperature

    def _refuse_if_it_cannot_run(self, client: Client, temperature: float) -> None:
        if not client.server:
            self.registry.refuse_if_without_engines("client")
        why_not = client.why_not_at(temperature)
        if why_not:
            raise RefusedError(Code.INVALID, why_not)

    def _refuse_if_full(self, client: Client, samples: int, brought_size: int) -> None:
        if samples > self._queue_size:
            raise RefusedError(Code.INVALID, f"samples: the service's serve.queue_size allows {self._queue_size}.")
        excess = client.unfinished_episodes + samples - self._queue_size
        if excess > 0:
            raise RefusedError(
                Code.FULL,
                f"This client has {client.unfinished_episodes} unfinished episodes, and the service's "
                f"serve.queue_size allows {self._queue_size}.",
                self._seconds_for(client, excess),
            )
        most = self._config.serve.max_brought_size
        if client.brought_size and client.brought_size + brought_size > most:
            raise RefusedError(
                Code.FULL,
                f"This client's unfinished rollouts have brought {client.brought_size:,} bytes of tasks, and the "
                f"service's serve.max_brought_size allows {most:,}.",
                self._seconds_for(client, samples),
            )

    def _seconds_for(self, client: Client, episodes: int) -> int:
        """About how long so many of its episodes take to end, but not so long that its lease would."""
        held = self.pools.slots_held_by(client.label)
        seconds = self.rollouts.mean_seconds * episodes / max(held, 1)
        return max(1, math.ceil(min(seconds, MAX_WAIT, client.lease / 2)))

    async def _find(self, owner: str, rollout_id: str) -> OpenRollout | Ended | None:
        """Asking about a rollout renews its client's lease."""
        rollout = self.rollouts.find(owner, rollout_id)
        if rollout:
            rollout.client.renew()
            return rollout
        ended = (await self._database.ended(owner, [rollout_id])).get(rollout_id)
        self._renew_client_of(owner, ended)
        return ended

    def _renew_client_of(self, owner: str, ended: Ended | None) -> None:
        client = self.clients.find(owner, ended.client) if ended else None
        if client:
            client.renew()

    def _shown(self, rollout: OpenRollout | Ended) -> bytes:
        if isinstance(rollout, Ended):
            return rollout.result
        return self.rollouts.state_of(rollout).model_dump_json().encode()

    async def get(self, owner: str, rollout_id: str, wait: float = 0) -> bytes:
        rollout = self.rollouts.find(owner, rollout_id)
        if rollout and wait:
            await self._wait_for_any([rollout], wait)
        found = await self._find(owner, rollout_id)
        if found is None:
            raise RefusedError(
                Code.NOT_FOUND,
                f"This key has no rollout {rollout_id}. A result is kept for {self._config.serve.keep_results:g} s.",
            )
        return self._shown(found)

    async def _wait_for_any(self, rollouts: Sequence[OpenRollout], seconds: float) -> None:
        """It ends well within the lease, so a client that only waits is not taken for gone."""
        for client in {rollout.client for rollout in rollouts}:
            client.renew()
            seconds = min(seconds, client.lease / 2)
        await self.rollouts.wait_for_any(rollouts, seconds)

    async def results(self, owner: str, ids: Sequence[str], wait: float) -> bytes:
        ids = list(dict.fromkeys(ids))
        still_open = [rollout for one in ids if (rollout := self.rollouts.find(owner, one))]
        if still_open:
            await self._wait_for_any(still_open, wait if len(still_open) == len(ids) else 0)
        others = [one for one in ids if not self.rollouts.find(owner, one)]
        found = await self._database.ended(owner, others, _RESULTS_SIZE) if others else {}
        ended = [one for one in found.values() if one]
        for one in ended:
            self._renew_client_of(owner, one)
        unknown = json.dumps([one for one in others if one not in found]).encode()
        return b'{"rollouts":[%b],"unknown":%b}' % (b",".join(one.result for one in ended), unknown)

    async def cancel(self, owner: str, rollout_id: str) -> bytes:
        rollout = self.rollouts.find(owner, rollout_id)
        if rollout:
            self.rollouts.cancel(rollout, "Its client cancelled it.")
            await self.rollouts.wait_for_any([rollout], _CANCEL_TIMEOUT)
        return await self.get(owner, rollout_id)

    async def restore(self, work: SavedWork) -> int:
        """Goes on with the rollouts that an earlier attempt left. Returns how many there are."""
        restored = [await self._restored(*row) for row in await self._database.unfinished()]
        await work.load([rollout for rollout, _ in restored])
        for rollout, why_not in restored:
            rollout.client.count(rollout.order.samples, rollout.requested.brought_size)
            rollout.client.renew()
            self.rollouts.add(rollout, why_not)
        return len(restored)

    async def _restored(self, number: int, accepted: Accepted, body: bytes) -> tuple[OpenRollout, str]:
        """With the reason why it cannot run under the present settings, if there is one."""
        request = RolloutRequest.model_validate(json.loads(body))
        why_not = ""
        try:
            requested = await self.tasks.task_of(accepted.owner, request)
            if not accepted.model:
                self.registry.refuse_if_without_engines("client")
        except RefusedError as error:
            requested = RequestedTask(Task(request.task_id or "task", "", ()), digest=None)
            why_not = f"The service has started again with other settings. {error}"
        order = Order(number, requested.task, *self._sampling(request), version=0)
        client = self.clients.find_or_add(accepted.owner, accepted.client)
        return OpenRollout(accepted, order, client, requested), why_not
