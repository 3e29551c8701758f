"""What runs inside vLLM's worker, which is another process."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file

from sandloop.actors.engines.syncing import Shapes
from sandloop.actors.engines.vllm_readback import Readback, Reading

# Parameters in vLLM that are buffers in transformers. A trainer that sends only its parameters never changes them.
_BUFFERS = (".e_score_correction_bias",)


def tensors_in_files(paths: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for path in paths:
        yield from load_file(path).items()


class WeightLoader:
    """Loads new weights, and reads them back. vLLM mixes it into its worker class."""

    readback: Readback | None = None

    def load_weight_files(self: Any, paths: list[str]) -> None:
        self.begin_update()
        try:
            self.reload_weights(weights_iterator=tensors_in_files(paths))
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

    def pack_tied_head(self: Any) -> None:
        """On a CPU the output head computes with a packed copy. If it is tied, an update does not pack it again."""
        if self.device.type == "cpu" and self.model_config.hf_text_config.tie_word_embeddings:
            model = self.model_runner.get_model()
            head = getattr(model, "language_model", model).lm_head
            head.quant_method.process_weights_after_loading(head)

    def read_weights(self: Any, shapes: Shapes) -> list[Reading]:
        """This rank's parts of the learner's tensors. `shapes` is the same at every call."""
        if self.model_config.quantization is not None:
            return []
        if self.readback is None:
            self.readback = Readback(self.model_runner.get_model(), shapes)
        return list(self.readback.readings())


def _without_lora(name: str) -> str:
    return name.replace(".base_layer.", ".")
