"""The one Ray actor class, which hosts a plain async object, and a typed handle to it."""

import asyncio
import os
import pkgutil
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sandloop.actors.errors import ActorLostError, BadInputError, EpisodeError, RunError
from sandloop.actors.log_tail import HEADING, LogFiles
from sandloop.actors.process import format_stacks, heavy_imports
from sandloop.actors.redaction import redact

Part = TypeVar("Part")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Ray's default is 1,000 calls at a time, past which an actor would not even answer its control exchange.
_MAX_CONCURRENCY = 1_000_000
# The episodes of a dead worker wait for its log, which on another node takes the start of a process.
_LOG_TIMEOUT = 15.0

TORCH_VARIABLES = {
    # Threads that spin while they wait stall each other whenever a sandbox takes a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Each step on a CPU allocates its gradients anew. Huge pages spare it most of the page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}
"""What torch reads as it loads. Each actor sets those that the user has not."""


@dataclass(frozen=True)
class _Failure:
    """Returned, not raised, because Ray would change the error's type and text."""

    error: Exception


@dataclass(frozen=True)
class Fetch:
    """Stands for a list of objects in Ray's store, which the actor fetches before the call."""

    references: list[Any]


def share(value: Result) -> Result:
    """Stands for the value as an argument of calls. It then reaches each node once, however many calls there are."""
    return cast(Result, ray.put(value))


async def call_on_node(node: str, function: Callable[[Any], Result], argument: object) -> Result:
    """For the files that a dead actor left on its node. Raises `RayError` if that node is gone too."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    result: Result = await task.remote(argument)
    return result


@ray.remote
class ActorHost:
    """Builds its part on the first call, and passes every call on to it. Only `Remote` talks to it."""

    def __init__(self, name: str, factory: str, arguments: tuple[Any, ...]) -> None:
        for variable, value in TORCH_VARIABLES.items():
            os.environ.setdefault(variable, value)
        self._name = name
        self._factory = factory
        self._arguments = arguments
        self._part: Any = None
        self._logs = LogFiles.of_this_process()

    def __repr__(self) -> str:
        return self._name

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            if self._part is None:
                with heavy_imports():
                    build = pkgutil.resolve_name(self._factory)
                self._part = build(*self._arguments)
            fetched = [await asyncio.gather(*a.references) if isinstance(a, Fetch) else a for a in arguments]
            return await getattr(self._part, method)(*fetched)
        except (BadInputError, RunError, EpisodeError) as error:
            return _Failure(error)
        except Exception:
            # The cause may be in the log alone, as when vLLM's core fails in a process of its own.
            trace = redact(traceback.format_exc()).rstrip()
            return _Failure(RunError(f"{self._name} failed in {method}:\n{trace}{self._logs.tail()}"))

    async def logs(self) -> tuple[str, LogFiles]:
        """Its node's id, and its files there."""
        return ray.get_runtime_context().get_node_id(), self._logs

    async def ping(self) -> tuple[str, int]:
        """Answers, with its host and pid, once the actor has a node, and for as long as its event loop runs."""
        return socket.gethostname(), os.getpid()

    async def stacks(self) -> str:
        return format_stacks(asyncio.get_running_loop())


class Remote(Generic[Part]):
    """Starts a Ray actor around a part, such as an `EnvWorker`, and calls that part's methods with their types.

    `factory` is the part's class as `module:Name`. It is imported in the actor only.
    """

    def __init__(self, name: str, factory: str, *arguments: Any, **options: Any) -> None:
        self.name = name
        host: Any = ActorHost
        self._actor = host.options(max_concurrency=_MAX_CONCURRENCY, **options).remote(name, factory, arguments)
        self._logs = self._actor.logs.remote()
        """Asked for now, while the actor can answer."""
        self._awaits_logs = True
        self._log_tail: asyncio.Task[str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Only the process that started the actor fetches its log."""
        return vars(self) | {"_logs": None, "_awaits_logs": False, "_log_tail": None}

    async def call(
        self,
        method: Callable[Concatenate[Part, Arguments], Awaitable[Result]],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Arguments are positional. Cancelling this cancels the call in the actor."""
        if self._awaits_logs:
            # If the call killed the actor at once, Ray might never send the answer that says where its log is.
            with suppress(RayError):
                await self._logs
            self._awaits_logs = False
        result: Result | _Failure = await self._wait(self._actor.call.remote(method.__name__, *arguments))
        if isinstance(result, _Failure):
            raise result.error
        return result

    def bound(
        self, method: Callable[Concatenate[Part, Arguments], Awaitable[Result]]
    ) -> Callable[Arguments, Awaitable[Result]]:
        """A function that another actor can be sent, and can call without knowing of Ray."""
        call: Callable[..., Awaitable[Result]] = self.call
        return partial(call, method)

    async def ping(self) -> tuple[str, int]:
        place: tuple[str, int] = await self._wait(self._actor.ping.remote())
        return place

    async def node(self) -> str:
        """The id of the node that it runs on."""
        node, _ = await self._wait(self._actor.logs.remote())
        return str(node)

    async def _wait(self, reference: Any) -> Any:
        try:
            return await reference
        except asyncio.CancelledError:
            # The actor cancels its own calls. If Ray did, it could see one fail first, and take an engine for dead.
            ray.cancel(reference, recursive=False)
            raise
        except RayError as error:
            # The host returns its part's errors, so this is Ray's own: a dead actor or node, or its memory killer.
            raise ActorLostError(await self.with_log(f"{self.name} died: {error}")) from None

    async def with_log(self, why: str) -> str:
        """`why` it is lost, and the end of its log if that can be had."""
        if self._logs is None or HEADING in why:
            return why
        if self._log_tail is None:
            self._log_tail = asyncio.create_task(self._fetch_log_tail())
        return why + await asyncio.shield(self._log_tail)

    async def _fetch_log_tail(self) -> str:
        try:
            async with asyncio.timeout(_LOG_TIMEOUT):
                node, files = await self._logs
                return redact(await _tail_on(node, files))
        except (RayError, TimeoutError):
            return ""

    def stacks(self, timeout: float) -> str:
        """Blocks, so that it works from the watchdog's thread while the driver's event loop is stuck."""
        try:
            return str(ray.get(self._actor.stacks.remote(), timeout=timeout))
        except RayError as error:
            return f"no answer ({type(error).__name__}): it is dead, frozen, or its event loop is blocked"

    def kill(self) -> None:
        ray.kill(self._actor)


async def _tail_on(node: str, files: LogFiles) -> str:
    if node == ray.get_runtime_context().get_node_id():
        return files.tail()
    return await call_on_node(node, LogFiles.tail, files)
