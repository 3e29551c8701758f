"""LoRA inside vLLM's worker. Only an engine that serves an adapter imports this, and its worker before any model.

On a CPU, an adapter moves Qwen3's log-probabilities in vLLM by 1.00 times the learner's change, and those of mixtures
of experts by 0.93 to 1.16 times. tests/orchestrator/cluster/test_exact_weights.py measures that. vLLM's Triton kernels
for LoRA and its CUDA graphs are untested.
"""

from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from sandloop.actors.engines.syncing import Shapes
from sandloop.actors.engines.vllm_readback import CopyWatcher, Part, Reading
from sandloop.actors.engines.vllm_worker import WeightLoader, tensors_in_files
from sandloop.actors.modeling.adapter import is_matrix

_ADAPTER_ID = 1


def adapter_request() -> Any:
    """Every request names this one adapter, whose matrices are replaced under it. Its path is never read."""
    return LoRARequest("policy", _ADAPTER_ID, "/dev/null/adapter")


def _choose_expert_kernels_as_without_lora() -> None:
    """Our experts have no adapter. vLLM would still give them a kernel for one, of which a CPU has none."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    select = method.select_unquantized_moe_backend

    def select_without_lora(moe_config: Any) -> Any:
        moe_config.is_lora_enabled = False
        return select(moe_config)

    method.select_unquantized_moe_backend = select_without_lora


# vLLM calls nothing of a worker's extension before it builds the model.
_choose_expert_kernels_as_without_lora()


class AdapterLoader(WeightLoader):
    """Also loads adapters, and reads them back. vLLM mixes it into its worker class."""

    adapter_parts: tuple[Part, ...] = ()

    def end_update(self: Any) -> None:
        """vLLM drops its adapters when the weights change."""
        super().end_update()
        self.blank_adapter()

    def blank_adapter(self: Any) -> None:
        """An adapter of zeros, so that a request that starts before the first real one goes on with that."""
        self.adapter_parts = ()
        self.remove_lora(_ADAPTER_ID)
        self.model_runner.lora_manager.add_dummy_lora(adapter_request(), self.lora_config.max_lora_rank)

    @torch.inference_mode()
    def load_adapter_files(self: Any, paths: list[str], rank: int) -> None:
        # On their device and in their type already, they reach the kernels' buffers in one copy that can be watched.
        matrices = {
            name: matrix.to(self.device, self.lora_config.lora_dtype, copy=True)
            for name, matrix in tensors_in_files(paths)
        }
        manager = self.model_runner.lora_manager._adapter_manager
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        adapter = LoRAModel.from_lora_tensors(
            _ADAPTER_ID,
            matrices,
            PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),
            device=self.device,
            weights_mapper=mapper.get_rename_mapper() if mapper else None,
        )
        manager.remove_adapter(_ADAPTER_ID)
        manager.add_adapter(adapter)
        watcher = CopyWatcher(matrices)
        with watcher:
            manager.activate_adapter(_ADAPTER_ID)
        self.adapter_parts = tuple(watcher.parts)
        ignored = matrices.keys() - {part.name for part in watcher.parts}
        if ignored:
            raise RuntimeError(
                f"vLLM has no place for {len(ignored)} of the adapter's matrices, such as {min(ignored)}. "
                "Leave those layers out of learner.lora_modules."
            )

    def read_weights(self: Any, shapes: Shapes) -> list[Reading]:
        readings = super().read_weights({name: shape for name, shape in shapes.items() if not is_matrix(name)})
        if _ADAPTER_ID in self.model_runner.lora_manager._adapter_manager.lora_index_to_id:
            readings += [part.read(part.target, getattr(torch, shapes[part.name][0])) for part in self.adapter_parts]
        return readings
