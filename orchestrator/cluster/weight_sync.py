"""Takes the learners' weights to engines, and checks that both then hold the same tensors and agree on tokens.

The checksums show a single stale element. The tokens show a model that the two sides compute differently from the same
weights. An engine that does not take the weights within `engine.timeout` is replaced, as are all engines in a broken
broadcast. If the learners stay stuck, the run goes back to its checkpoint.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from sandloop.actors.engines.protocol import BroadcastReceiver, Completion, Engine, Request, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.engines.syncing import AdapterServer, Shapes, WeightReader
from sandloop.actors.errors import DriftError, EngineLostError, RunError
from sandloop.actors.records import Broadcast
from sandloop.actors.remote import Fetch, Remote
from sandloop.orchestrator.cluster.learner_group import LearnerGroup

log = logging.getLogger("sandloop")

T = TypeVar("T")
Engines = Mapping[int, Remote[Engine]]
_Digests = dict[str, int]

# Ordinary text: after random tokens, two sound bfloat16 implementations differ by more.
_PROBE = "To list the files in a folder, open a terminal and run the command"
_PROBE_TOKENS = 12
# Sound engines differ from the learner by about 1e-5 and 0.03. A stale output head gives 1 or more.
_MAX_DRIFT = {"float32": 0.01, "bfloat16": 0.3}
# The engines' own deadline comes first, since it costs only engines.
_LEARNERS_GRACE = 60.0
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Delivery:
    """What came of sending one version of the weights to some engines."""

    version: int
    failed: Mapping[int, str] = field(default_factory=dict)
    """Why, by the engine's number. These must not sample again: their weights are old or half loaded."""
    drift: float | None = None
    """The largest of the others', if it was measured."""


async def _ask_each(
    engines: Engines, call: Callable[[Remote[Engine]], Awaitable[T]], timeout: float, what: str
) -> tuple[dict[int, T], dict[int, str]]:
    """Returns the answers, and why the other engines gave none, each by the engine's number."""
    answers = {}
    failed = {}

    async def ask(number: int) -> None:
        try:
            answers[number] = await asyncio.wait_for(call(engines[number]), timeout)
        except (RunError, EngineLostError, TimeoutError) as error:
            failed[number] = str(error) or f"it did not {what} in {timeout:g} s"

    await asyncio.gather(*map(ask, engines))
    return answers, failed


class WeightSource(Protocol):
    """Where the engines' weights come from."""

    async def send(self, engines: Engines) -> Delivery: ...


@dataclass(frozen=True)
class SharedWeights:
    """A `WeightSource` of one version, whose buckets are in Ray's object store."""

    buckets: list[Any]
    version: int
    timeout: float
    adapter_only: bool = False

    async def send(self, engines: Engines) -> Delivery:
        def load(engine: Remote[Engine]) -> Awaitable[None]:
            buckets = cast(Any, Fetch(self.buckets))
            if self.adapter_only:
                return cast(Remote[AdapterServer], engine).call(AdapterServer.load_adapter, buckets, self.version)
            return engine.call(Engine.load_weights, buckets, self.version)

        _, failed = await _ask_each(engines, load, self.timeout, "load the weights")
        return Delivery(self.version, failed)


def _some_of(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class WeightSync:
    """The `WeightSource` of a training run: the learners' weights as they are at the time."""

    def __init__(self, learners: LearnerGroup, spec: EngineSpec, vocabulary: Vocabulary) -> None:
        self._learners = learners
        self._settings = spec.settings
        self._adapter_only = spec.adapter is not None
        self._broadcasts = spec.takes_broadcasts
        self._reads_back = spec.settings.provides("weight_digests")
        self._shapes: Shapes = {}
        self._has_named_unread = False
        self._temperature = spec.temperature
        self._limit = spec.settings.max_drift or _MAX_DRIFT[spec.model.dtype_on(spec.hardware)]
        self._probe: NDArray[np.int32] | None = None
        if vocabulary.has_model:
            tokens = Tokenizer.from_str(vocabulary.tokenizer_json).encode(_PROBE).ids
            self._probe = np.array(tokens[: min(_PROBE_TOKENS, max(1, spec.max_tokens - 1))], np.int32)

    async def send(self, engines: Engines) -> Delivery:
        """Raises `DriftError` if an engine then disagrees with the learners."""
        async with self._learners.one_at_a_time:
            version = self._learners.steps
            failed = dict(await self._transfer(engines))
            loaded = {number: engine for number, engine in engines.items() if number not in failed}
            failed |= await self._compare_tensors(loaded, version)
            checked = {number: engine for number, engine in engines.items() if number not in failed}
            drifts, silent = await self._drifts(checked, version)
        for number, drift in drifts.items():
            if not drift <= self._limit:
                raise DriftError(self._explain(number, drift, version))
        return Delivery(version, failed | silent, max(drifts.values(), default=None))

    @property
    def _needs_transfer(self) -> bool:
        """Engines start with the model's own weights. A broadcast or an adapter goes anyway, to show a fault early."""
        return self._learners.steps > 0 or self._learners.has_loaded or self._broadcasts or self._adapter_only

    async def _transfer(self, engines: Engines) -> Mapping[int, str]:
        version = self._learners.steps
        timeout = self._settings.timeout
        if not engines or not self._needs_transfer:
            return {}
        if not self._broadcasts:
            buckets = await self._learners.publish_weights(self._adapter_only)
            return (await SharedWeights(buckets, version, timeout, self._adapter_only).send(engines)).failed
        # One that died since it was last asked would cost all the others their weights.
        alive, dead = await _ask_each(engines, lambda engine: engine.call(Engine.seconds_stuck), timeout, "answer")
        receivers = {
            number: cast(Remote[BroadcastReceiver], engines[number]).bound(BroadcastReceiver.receive_broadcast)
            for number in sorted(alive)
        }
        if not receivers:
            return dead
        broadcast = Broadcast(receivers, self._settings.tensor_parallel, version)
        return dead | await self._learners.broadcast_weights(broadcast, timeout + _LEARNERS_GRACE)

    async def _compare_tensors(self, engines: Engines, version: int) -> dict[int, str]:
        """Raises `DriftError` if an engine computes with any other bit than the learners. Returns the silent ones."""
        if not engines or not self._reads_back:
            return {}
        ours, answers, silent = await self._read_both_sides(engines)
        for number, theirs in answers.items():
            wrong = [name for name, digest in ours.items() if theirs.get(name, digest) != digest]
            if wrong:
                raise DriftError(
                    f"{self._when(version)}engine {number} does not compute with the learner's {_some_of(wrong)}. "
                    "Its episodes would come from another model than the one that is trained."
                )
            unread = [name for name in ours if name not in theirs]
            if unread and not self._has_named_unread:
                self._has_named_unread = True
                log.warning("The engines cannot read back %s. Only engine.max_drift checks those.", _some_of(unread))
        return silent

    async def _read_both_sides(self, engines: Engines) -> tuple[_Digests, dict[int, _Digests], dict[int, str]]:
        """The learners' digests, the engines', and why the other engines gave none."""

        async def of_learners() -> _Digests:
            found = await self._learners.digests(not self._adapter_only)
            self._shapes = {name: (dtype, shape) for name, (dtype, shape, _) in found.items()}
            return {name: digest for name, (_, _, digest) in found.items()}

        def read(engine: Remote[Engine]) -> Awaitable[_Digests]:
            return cast(Remote[WeightReader], engine).call(WeightReader.weight_digests, self._shapes)

        of_engines = partial(_ask_each, engines, read, self._settings.timeout, "read its weights back")
        if self._shapes:
            ours, (answers, silent) = await asyncio.gather(of_learners(), of_engines())
        else:
            # The first time, the engines must wait to hear which tensors there are.
            ours = await of_learners()
            answers, silent = await of_engines()
        return ours, answers, silent

    async def _drifts(self, engines: Engines, version: int) -> tuple[dict[int, float], dict[int, str]]:
        """Each engine draws one token after each prefix of the probe, which takes it and the learners one pass."""
        probe = self._probe
        if probe is None:
            return {}, {}
        # A lone one-token prompt crashes vLLM's linear attention on a CPU with bfloat16 instructions.
        ends = range(min(2, len(probe)), len(probe) + 1)
        requests = [
            Request(probe[:end], 1, self._temperature, seed=version + end, cache_version=version, urgent=True)
            for end in ends
        ]

        def draw(engine: Remote[Engine]) -> Awaitable[list[Completion]]:
            return asyncio.gather(*(engine.call(Engine.generate, request) for request in requests))

        drawn, silent = await _ask_each(engines, draw, self._settings.timeout, "sample after the sync")
        if not drawn:
            return {}, silent
        tokens = np.array([[one.token_ids[0] for one in replies] for replies in drawn.values()]).T
        theirs = np.array([[one.logprobs[0] for one in replies] for replies in drawn.values()]).T
        ours = await self._learners.score(probe, np.repeat(ends, len(drawn)) - 1, tokens.ravel())
        # A low temperature magnifies rounding as much as it does a fault.
        drifts = np.abs(np.reshape(ours, theirs.shape) - theirs).mean(0) * min(1, self._temperature)
        return dict(zip(drawn, drifts.tolist(), strict=True)), silent

    def _when(self, version: int) -> str:
        if not self._needs_transfer:
            return "Before any training, "
        return f"After the weights of step {version} were sent ({'nccl' if self._broadcasts else 'object_store'}), "

    def _explain(self, engine: int, drift: float, version: int) -> str:
        cause = self._when(version)
        if self._needs_transfer:
            advice = "The engine did not take all of them, or computes the model differently"
        else:
            advice = "They do not compute the same model"
        return (
            f"{cause}engine {engine}'s log-probabilities differ from the learner's by {drift:.3g} on average, and the "
            f"limit is {self._limit:g}. {advice}. If engine.options change its precision, raise engine.max_drift."
        )
