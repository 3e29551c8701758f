"""The engine for machines without a GPU. The model runs on one thread of its own, which `Batcher` drives.

`scripts/gpu_check.py` drives it directly, so nothing that this module imports may need Ray.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import nn

from sandloop.actors.engines.batcher import BatchedRequest, Batcher
from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import CacheSize, Completion, Request, StallClock, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.engines.syncing import WRONG, Shapes
from sandloop.actors.engines.transformers_adapter import ServedAdapter
from sandloop.actors.engines.vocabulary import load_vocabulary
from sandloop.actors.errors import BadInputError, EngineLostError
from sandloop.actors.modeling.adapter import adapted_layers, read_adapter
from sandloop.actors.modeling.attention import has_plain_attention
from sandloop.actors.modeling.digests import digest
from sandloop.actors.modeling.loading import load_config, load_model
from sandloop.actors.modeling.projection import Float32Head
from sandloop.actors.modeling.weights import saved_buffers, tensors_in
from sandloop.actors.records import WeightBucket

T = TypeVar("T")
_MOST_DECODING_ROWS = 96


class TransformersEngine:
    """Samples from a Hugging Face model in this process, and loads new weights between two passes."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._replies: dict[BatchedRequest, asyncio.Future[Completion]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._stall_clock = StallClock()
        self._version = 0
        self._adapter: ServedAdapter | None = None

    async def _on_model_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def start(self) -> Vocabulary:
        return await self._on_model_thread(self._load)

    def _load(self) -> Vocabulary:
        spec = self._spec
        if not has_plain_attention(load_config(spec.model)):
            raise BadInputError(
                f"engine.kind: the transformers engine runs models with plain attention only, which {spec.model.name} "
                "is not. Use vllm."
            )
        self._vocabulary = load_vocabulary(spec.model)
        self._tokenizer = Tokenizer.from_str(self._vocabulary.tokenizer_json)
        self._model = load_model(spec.first_weights, spec.hardware).requires_grad_(False)
        layers = adapted_layers(self._model, spec.adapter.modules) if spec.adapter else []
        nn.Module.to(self._model, spec.hardware.device)
        if spec.model.fp32_head:
            self._model.set_output_embeddings(Float32Head(self._model.get_output_embeddings()))
        if spec.hardware.device == "cpu":
            _use_onednn(self._model)
        if spec.adapter:
            self._adapter = ServedAdapter(self._model, layers)
            exported = spec.adapter.exported
            if exported:
                self._adapter.load(dict(read_adapter(exported.folder, exported.scale)))
        self._batcher = Batcher(self._model, spec.settings.cache_size, spec.settings.max_requests)
        longest = min(spec.max_tokens, self._vocabulary.context_length)
        if self._batcher.capacity < longest:
            raise BadInputError(
                f"engine.cache_size holds {self._batcher.capacity} tokens of this model, but one episode may have "
                f"{longest}. Raise it, or lower rollout.max_tokens."
            )
        return self._vocabulary

    def prefix_cache_size(self) -> CacheSize:
        return CacheSize(self._batcher.capacity)

    async def generate(self, request: Request) -> Completion:
        if self._failure:
            raise EngineLostError(repr(self._failure))
        partial = PartialCompletion(request, self._tokenizer, self._vocabulary.end_ids)
        job = BatchedRequest(request, partial, np.random.default_rng(request.seed))
        reply: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._replies[job] = reply
        self._thread.submit(self._batcher.add, job)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            with self._stall_clock.request():
                return await reply
        except asyncio.CancelledError:
            self._thread.submit(self._batcher.remove, job)
            raise
        finally:
            self._replies.pop(job, None)

    async def _step_until_idle(self) -> None:
        try:
            while self._replies:
                for job in await self._on_model_thread(self._step):
                    reply = self._replies.pop(job, None)
                    if reply is not None and not reply.done():
                        reply.set_result(job.partial.completion())
        except Exception as error:
            self._failure = error
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(EngineLostError(repr(error)))

    def _step(self) -> list[BatchedRequest]:
        self._stall_clock.note_progress()
        return [] if self._batcher.idle else self._batcher.step(self._version)

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        @torch.no_grad()
        def load() -> None:
            weights = dict(tensors_in(buckets))
            for name, parameter in self._model.named_parameters():
                parameter.copy_(weights[name])
            for name, buffer in saved_buffers(self._model).items():
                buffer.copy_(weights.get(name, buffer))
            if self._adapter:
                self._adapter.matrices = {}
            self._version = version

        await self._on_model_thread(load)

    async def load_adapter(self, buckets: Sequence[WeightBucket], version: int) -> None:
        def load() -> None:
            assert self._adapter is not None
            self._adapter.load(dict(tensors_in(buckets)))
            self._version = version

        await self._on_model_thread(load)

    async def weight_digests(self, shapes: Shapes) -> dict[str, int]:
        def read() -> dict[str, int]:
            tensors = dict(self._model.named_parameters()) | saved_buffers(self._model)
            if self._adapter:
                tensors |= self._adapter.matrices
            return {name: digest(tensors[name]) if name in tensors else WRONG for name in shapes}

        return await self._on_model_thread(read)

    async def seconds_stuck(self) -> float:
        return self._stall_clock.seconds_stuck()

    async def close(self) -> None:
        if self._stepping:
            self._stepping.cancel()


class _OneDnnLinear(nn.Module):
    """For decoding on a CPU, where a pass has a few rows and reading the weights is most of the work.

    A matrix product first copies its second operand into blocks. So the few rows go second, and the weights are read
    once, where they lie. For 4 to 16 rows that takes a third less time.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        if not 1 < len(rows) <= _MOST_DECODING_ROWS:
            return nn.functional.linear(inputs, self.weight, self.bias)
        columns: torch.Tensor = torch.ops.mkldnn._linear_pointwise(self.weight, rows.contiguous(), None, "none", [], "")
        output = columns.T.contiguous().view(*inputs.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


def _use_onednn(model: nn.Module) -> None:
    """The layers keep their weights, so an update needs no repacking. They have no gradient."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.weight.dtype == torch.float32 and torch.backends.mkl.is_available():
            model.set_submodule(name, _OneDnnLinear(layer))
