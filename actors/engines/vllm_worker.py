"""What runs inside vLLM's worker, which is another process."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file

from sandloop.actors.engines.syncing import Shapes
from sandloop.actors.engines.vllm_readback import CopyWatcher, Part, Readback, Reading
from sandloop.actors.modeling.adapter import is_matrix

_ADAPTER_ID = 1
# Parameters in vLLM that are buffers in transformers. A trainer that sends only its parameters never changes them.
_BUFFERS = (".e_score_correction_bias",)


def adapter_request() -> Any:
    """Every request names this one adapter, whose matrices are replaced under it. Its path is never read."""
    from vllm.lora.request import LoRARequest

    return LoRARequest("policy", _ADAPTER_ID, "/dev/null/adapter")


def _tensors_in(paths: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for path in paths:
        yield from load_file(path).items()


class WeightLoader:
    """Loads new weights or a new adapter, and reads them back. vLLM mixes it into its worker class."""

    readback: Readback | None = None
    adapter_parts: tuple[Part, ...] = ()

    def load_weight_files(self: Any, paths: list[str]) -> None:
        self.begin_update()
        try:
            self.reload_weights(weights_iterator=_tensors_in(paths))
        except BaseException:
            del self.model_runner.get_model().load_weights
            raise
        self.end_update()

    def begin_update(self: Any) -> None:
        """vLLM does no more than warn of a weight that never came, so this keeps count."""
        model = self.model_runner.get_model()
        load = model.load_weights
        self.weights_awaited = {
            _without_lora(name) for name, _ in model.named_parameters() if not name.endswith(_BUFFERS)
        }

        def load_and_note(weights: Any) -> Any:
            loaded = load(weights)
            if loaded is None:  # Some models do not say what they loaded.
                self.weights_awaited.clear()
            else:
                self.weights_awaited -= set(map(_without_lora, loaded))
            return loaded

        model.load_weights = load_and_note
        if self.device.type == "cpu":
            for layer in model.modules():
                if hasattr(layer, "w13_weight"):
                    # On a CPU, experts are packed for their kernel only when that is built.
                    layer.quant_method.moe_kernel = None

    def end_update(self: Any) -> None:
        del self.model_runner.get_model().load_weights
        if self.weights_awaited and self.model_config.quantization is None:
            raise RuntimeError(f"The update left these weights as they were: {sorted(self.weights_awaited)}")
        self.pack_tied_head()
        if self.lora_config:
            self.blank_adapter()

    def pack_tied_head(self: Any) -> None:
        """On a CPU the output head computes with a packed copy. If it is tied, an update does not pack it again."""
        if self.device.type == "cpu" and self.model_config.hf_text_config.tie_word_embeddings:
            model = self.model_runner.get_model()
            head = getattr(model, "language_model", model).lm_head
            head.quant_method.process_weights_after_loading(head)

    def blank_adapter(self: Any) -> None:
        """An adapter of zeros, so that a request that starts before the first real one goes on with that."""
        self.adapter_parts = ()
        self.remove_lora(_ADAPTER_ID)
        self.model_runner.lora_manager.add_dummy_lora(adapter_request(), self.lora_config.max_lora_rank)

    @torch.inference_mode()
    def load_adapter_files(self: Any, paths: list[str], rank: int) -> None:
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper

        # On their device and in their type already, they reach the kernels' buffers in one copy that can be watched.
        matrices = {
            name: matrix.to(self.device, self.lora_config.lora_dtype, copy=True) for name, matrix in _tensors_in(paths)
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
        """This rank's parts of the learner's tensors. `shapes` is the same at every call."""
        readings = []
        if self.adapter_parts and _ADAPTER_ID in self.model_runner.lora_manager._adapter_manager.lora_index_to_id:
            readings += [part.read(part.target, getattr(torch, shapes[part.name][0])) for part in self.adapter_parts]
        if self.model_config.quantization is None:
            if self.readback is None:
                of_the_model = {name: shape for name, shape in shapes.items() if not is_matrix(name)}
                self.readback = Readback(self.model_runner.get_model(), of_the_model)
            readings += self.readback.readings()
        return readings


def _without_lora(name: str) -> str:
    return name.replace(".base_layer.", ".")
