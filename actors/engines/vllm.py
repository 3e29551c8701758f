"""vLLM's `AsyncLLM` as an engine."""

import asyncio
import contextlib
import itertools
import math
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import CacheSize, Completion, Request, StallClock, Vocabulary
from sandloop.actors.engines.settings import AdapterSpec, EngineSpec
from sandloop.actors.engines.syncing import WRONG, Shapes
from sandloop.actors.engines.vllm_readback import whole_digests
from sandloop.actors.engines.vllm_worker import WeightLoader
from sandloop.actors.engines.vocabulary import load_vocabulary
from sandloop.actors.errors import BadInputError, EngineLostError, RunError
from sandloop.actors.log_tail import LogFiles
from sandloop.actors.modeling.adapter import adapted_layers, is_matrix, read_adapter
from sandloop.actors.modeling.attention import has_plain_attention
from sandloop.actors.modeling.loading import load_config
from sandloop.actors.modeling.weights import into_buckets, tensors_in
from sandloop.actors.plugins import require_extra
from sandloop.actors.process import heavy_imports
from sandloop.actors.records import BroadcastStage, WeightBucket
from sandloop.actors.redaction import redact

_PARTS_OF_A_MULTIMODAL_MODEL = ("model.language_model.", "model.visual.", "model.vision_", "model.multi_modal_")
_CORE_DIED = "vLLM's engine core died"
# The sizes in which vLLM makes room for an adapter.
_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_OUTPUTS = ("/proc/self/fd/1", "/proc/self/fd/2")
# The last line of a traceback, after the name of the process and the logger's own prefix.
_EXCEPTION = re.compile(r"^(?:.*?[\])m] )?((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)


def _prepare_for_cpu(spec: EngineSpec) -> None:
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(math.ceil(spec.settings.cache_size / (1 << 30)))
    os.environ["OMP_NUM_THREADS"] = str(spec.hardware.threads())
    if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
        # The model then runs in the engine core, as on a GPU. A worker process is only needed to bind threads.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    if spec.settings.options.get("enforce_eager", True):
        # Even then it would compile its sampler, which needs g++ and holds up the first request.
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")


def _adapter_arguments(adapter: AdapterSpec, config: PreTrainedConfig) -> dict[str, Any]:
    room = next((rank for rank in _ADAPTER_RANKS if rank >= adapter.rank), None)
    if room is None:
        raise BadInputError(f"learner.lora_rank: vLLM serves adapters of a rank up to {_ADAPTER_RANKS[-1]}.")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    # Left alone, it would also wrap the experts, the routers and the head, and compute a product of zeros for each.
    modules = {name.rpartition(".")[2] for name in adapted_layers(skeleton, adapter.modules)}
    if "shared_expert_gate" in modules:
        modules.add("expert_gate")  # vLLM calls the same layer by this name, and would miss its adapter.
    if "kv_b_proj" in modules:
        raise BadInputError(
            "learner.lora_modules: vLLM folds this model's kv_b_proj into its attention, and would not apply an "
            f"adapter there. Name the other layers: {', '.join(sorted(modules - {'kv_b_proj'}))}."
        )
    return {
        "enable_lora": True,
        "max_loras": 1,
        "max_lora_rank": room,
        "lora_target_modules": sorted(modules),
        "worker_extension_cls": "sandloop.actors.engines.vllm_adapter.AdapterLoader",
    }


def _first_exception(offsets: dict[str, int]) -> str | None:
    """The first that vLLM's processes have printed since these offsets. Later ones only follow from it."""
    for path, offset in offsets.items():
        with open(path, "rb") as file:
            file.seek(offset)
            printed = file.read().decode(errors="replace")
        # It also prints the tracebacks of optional imports, as warnings.
        found = _EXCEPTION.search("\n".join(line for line in printed.splitlines() if "WARNING" not in line))
        if found:
            return redact(found[1])
    return None


class VllmEngine:
    """Runs vLLM beside its actor. New weights come as files, or over NCCL as a `BroadcastReceiver`."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._ids = itertools.count()
        self._stall_clock = StallClock()
        self._version = 0
        self._llm: Any = None
        self._adapter_request: Any = None

    async def start(self) -> Vocabulary:
        require_extra("engine.kind", "vllm")
        spec = self._spec
        self._vocabulary = await asyncio.to_thread(load_vocabulary, spec.model)
        self._tokenizer = Tokenizer.from_str(self._vocabulary.tokenizer_json)
        # vLLM reads these when it is imported.
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        if spec.hardware.device == "cpu":
            _prepare_for_cpu(spec)
        with heavy_imports():
            from vllm import AsyncEngineArgs
            from vllm.usage.usage_lib import UsageContext
            from vllm.v1.engine.async_llm import AsyncLLM

        config = await asyncio.to_thread(load_config, spec.first_weights)
        # Of a model that can also see, such as Qwen3.5, the learner holds and sends only the language model.
        self._multimodal = hasattr(config, "vision_config")
        self._has_plain_attention = has_plain_attention(config)
        arguments = AsyncEngineArgs(**self._engine_arguments(config))
        offsets = {path: os.path.getsize(path) for path in _OUTPUTS if os.path.isfile(path)}
        try:
            # A server's batches are four times as large on an H100 as those that it would choose otherwise.
            self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)
        except RuntimeError as error:
            # Its core is another process, which only prints why it failed.
            cause = _first_exception(offsets)
            if cause is None:
                raise
            raise RunError(f"vLLM could not start: {cause}{LogFiles.of_this_process().tail()}") from error
        if spec.adapter:
            await self._start_adapter(spec.adapter)
        return self._vocabulary

    async def _start_adapter(self, adapter: AdapterSpec) -> None:
        from sandloop.actors.engines.vllm_adapter import AdapterLoader, adapter_request

        self._adapter_request = adapter_request()
        await self._llm.collective_rpc(AdapterLoader.blank_adapter.__name__)
        if adapter.exported:
            matrices = read_adapter(adapter.exported.folder, adapter.exported.scale)
            await self.load_adapter(list(into_buckets(matrices)), 0)

    def _engine_arguments(self, config: PreTrainedConfig) -> dict[str, Any]:
        spec = self._spec
        settings = spec.settings
        defaults: dict[str, Any] = {
            "model": spec.first_weights.name,
            "revision": spec.first_weights.revision,
            "dtype": spec.model.dtype_on(spec.hardware),
            "max_model_len": min(spec.max_tokens, self._vocabulary.context_length),
            "max_num_seqs": settings.max_requests,
            "enable_prefix_caching": True,
            "disable_log_stats": True,
            "tensor_parallel_size": settings.tensor_parallel,
        }
        if settings.tensor_parallel > 1:
            # Left alone in an actor, it may want more actors, and so more GPUs.
            defaults["distributed_executor_backend"] = "mp"
        if spec.takes_broadcasts:
            defaults["weight_transfer_config"] = {"backend": "nccl"}
        if self._multimodal:
            defaults["language_model_only"] = True
        if spec.hardware.device == "cpu":
            defaults["enforce_eager"] = True
            if self._has_plain_attention:
                # On a CPU, vLLM crashes when it splits a seeded request's prompt. Recurrent layers need the splitting.
                defaults["enable_chunked_prefill"] = False
        else:
            defaults["gpu_memory_utilization"] = settings.memory_share
            if spec.follows_learner and "quantization" not in settings.options:
                # Its default on an H100. The others shuffle the experts, which could then not be read back.
                defaults["moe_backend"] = "triton"

        head_overrides = {"head_dtype": "float32"} if spec.model.fp32_head else {}
        fixed = {
            "hf_overrides": settings.options.get("hf_overrides", {}) | head_overrides,
            "scheduling_policy": "priority",
            # Exact tokens rest on these, so the options cannot change them.
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "worker_extension_cls": f"{WeightLoader.__module__}.{WeightLoader.__name__}",
        }
        if spec.adapter:
            fixed |= _adapter_arguments(spec.adapter, config)
        return defaults | settings.options | fixed

    def prefix_cache_size(self) -> CacheSize:
        config = self._llm.vllm_config
        cache = config.cache_config
        if not (cache.enable_prefix_caching and cache.kv_cache_size_tokens):
            return CacheSize(0)
        # Its figures are each replica's, but for the number of blocks.
        replicas = config.parallel_config.data_parallel_size
        if not config.model_config.is_hybrid:
            return CacheSize(replicas * cache.kv_cache_size_tokens, cache.block_size)
        # vLLM's figure holds for contexts of the greatest length. The states of recurrent layers take the same blocks
        # for a short one, from the same pool.
        blocks_of_longest = round(cache.num_gpu_blocks / replicas / cache.kv_cache_max_concurrency)
        states = blocks_of_longest - math.ceil(config.model_config.max_model_len / cache.block_size)
        return CacheSize(cache.num_gpu_blocks * cache.block_size, cache.block_size, states * cache.block_size)

    async def generate(self, request: Request) -> Completion:
        with self._stall_clock.request():
            return await self._generate(request)

    async def _generate(self, request: Request) -> Completion:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.engine.exceptions import EngineDeadError

        sampling = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            seed=request.seed,
            logprobs=0,
            stop_token_ids=sorted(self._vocabulary.end_ids),
            ignore_eos=True,  # Its own idea of the end token may not be one of those.
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            **request.shaping,
        )
        prompt = {"prompt_token_ids": request.prompt_ids.tolist(), "cache_salt": f"version-{request.cache_version}"}
        partial = PartialCompletion(request, self._tokenizer, self._vocabulary.end_ids)
        priority = -1 if request.urgent else 0  # The lowest goes first.
        try:
            # Closing the stream aborts the request.
            stream = self._llm.generate(
                prompt, sampling, str(next(self._ids)), lora_request=self._adapter_request, priority=priority
            )
            async with contextlib.aclosing(stream):
                async for output in stream:
                    self._stall_clock.note_progress()
                    partial.cached_tokens = output.num_cached_tokens
                    new = output.outputs[0]
                    for token, logprobs in zip(new.token_ids, new.logprobs or (), strict=True):
                        if partial.add(token, logprobs[token].logprob, self._version):
                            return partial.completion()
        except EngineDeadError as error:
            raise EngineLostError(_CORE_DIED) from error
        raise RuntimeError("vLLM ended a request before its reply was complete")

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        await self._load(WeightLoader.load_weight_files.__name__, buckets, version)

    async def load_adapter(self, buckets: Sequence[WeightBucket], version: int) -> None:
        from sandloop.actors.engines.vllm_adapter import AdapterLoader

        assert self._spec.adapter is not None
        await self._load(AdapterLoader.load_adapter_files.__name__, buckets, version, self._spec.adapter.rank)

    async def _load(self, method: str, buckets: Sequence[WeightBucket], version: int, *arguments: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="sandloop-weights-") as folder:
            paths = [f"{folder}/{index}.safetensors" for index in range(len(buckets))]
            for path, bucket in zip(paths, buckets, strict=True):
                tensors = {self._vllm_name(name): tensor for name, tensor in tensors_in([bucket])}
                await asyncio.to_thread(save_file, tensors, path)
            await self._pause()
            await self._llm.collective_rpc(method, args=(paths, *arguments))
        await self._resume(version)

    async def weight_digests(self, shapes: Shapes) -> dict[str, int]:
        renamed = {self._vllm_name(name): shape for name, shape in shapes.items()}
        ranks = await self._llm.collective_rpc(WeightLoader.read_weights.__name__, args=(renamed,))
        found = whole_digests(itertools.chain(*ranks), renamed)
        digests = {name: WRONG for name in shapes if is_matrix(name)}  # An adapter can always be read.
        return digests | {name: found[self._vllm_name(name)] for name in shapes if self._vllm_name(name) in found}

    async def receive_broadcast(self, stage: BroadcastStage, details: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

        timeout = self._spec.settings.timeout
        try:
            async with asyncio.timeout(timeout):
                if stage == "join":
                    await self._llm.shutdown_weight_transfer_engine()
                    await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(details))
                elif stage == "start":
                    await self._pause()
                    await self._llm.collective_rpc(WeightLoader.begin_update.__name__)
                    await self._llm.start_weight_update()
                elif stage == "receive":
                    names = [self._vllm_name(name) for name in details["names"]]
                    await self._llm.update_weights(WeightTransferUpdateRequest(details | {"names": names}))
                else:
                    await self._llm.finish_weight_update()
                    await self._llm.collective_rpc(WeightLoader.end_update.__name__)
                    await self._resume(details["version"])
        except TimeoutError:
            raise EngineLostError(f"the broadcast's {stage} stage took over {timeout:g} s") from None

    def _vllm_name(self, name: str) -> str:
        if self._multimodal and name.startswith("model.") and not name.startswith(_PARTS_OF_A_MULTIMODAL_MODEL):
            return name.replace("model.", "model.language_model.", 1)
        return name

    async def _pause(self) -> None:
        # Clearing the cache would recompute every running context. The salt keeps new groups off it instead.
        await self._llm.pause_generation(mode="keep", clear_cache=False)

    async def _resume(self, version: int) -> None:
        # Every token from before the pause has been delivered by now, so each is labelled with its own weights.
        self._version = version
        await self._llm.resume_generation()

    async def seconds_stuck(self) -> float:
        # vLLM never answers a call that its core dies in, such as a broadcast, and all other engines wait for that.
        if self._llm.errored:
            raise EngineLostError(_CORE_DIED)
        return self._stall_clock.seconds_stuck()

    async def close(self) -> None:
        if self._llm is not None:
            self._llm.shutdown(timeout=2)
