"""LoRA through peft. Engines are sent the adapter itself, and an export holds it beside the merged weights.

An engine gets merged weights only in float32 on a GPU, where they lose nothing, or if it has no `load_adapter`.
A new run on an export starts from its merged weights.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from sandloop.actors.learner.settings import LearnerSettings
from sandloop.actors.modeling.adapter import PEFT_PREFIX, PEFT_WEIGHTS, adapted_layers, matrix_names
from sandloop.actors.modeling.exported_adapter import note_base
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.plugins import require_extra

_NAME = "default"


@dataclass(frozen=True)
class Weight:
    """One of the model's weights, under the name that it has without LoRA."""

    name: str
    base: nn.Parameter
    adapter: tuple[nn.Parameter, nn.Parameter] | None = None
    """LoRA's matrices A and B."""
    scale: float = 0.0

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [self.base, *(self.adapter or ())]

    def merged(self) -> torch.Tensor:
        base = self.base.detach()
        if self.adapter is None:
            return base
        lora_a, lora_b = (matrix.detach().float() for matrix in self.adapter)
        return torch.addmm(base.float(), lora_b, lora_a, alpha=self.scale).to(base.dtype)


class Adapters:
    """Adds LoRA layers to a model, in place. The policy's `Scorer` owns it."""

    def __init__(self, model: PreTrainedModel, settings: LearnerSettings) -> None:
        require_extra("learner.lora_rank", "lora", "peft")
        import peft

        self._settings = settings
        # Whole names, since peft would take a bare `up_proj` to mean a mixture's routed experts too.
        self._names = adapted_layers(model, settings.lora_modules)
        peft.inject_adapter_in_model(self._config(), model, _NAME)
        self._layers: list[Any] = [model.get_submodule(name) for name in self._names]
        self._by_base = {layer.base_layer.weight: layer for layer in self._layers}
        self.scale = settings.alpha / settings.lora_rank
        self.matrices = [
            Weight(name, matrix[_NAME].weight)
            for layer_name, layer in zip(self._names, self._layers, strict=True)
            for name, matrix in zip(matrix_names(layer_name), (layer.lora_A, layer.lora_B), strict=True)
        ]
        """Each layer's A and B, under the names that engines and exports know them by."""

    def _config(self, **fields: Any) -> Any:
        import peft

        alpha = self._settings.alpha
        return peft.LoraConfig(
            r=self._settings.lora_rank,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
            target_modules=self._names,
            **fields,
        )

    def export(self, folder: Path, matrices: Mapping[str, torch.Tensor], base: ModelSettings) -> None:
        """Writes the whole `matrices` in peft's format."""
        config = self._config(task_type="CAUSAL_LM", base_model_name_or_path=base.name, revision=base.revision)
        config.save_pretrained(folder)
        save_file({PEFT_PREFIX + name: matrix for name, matrix in matrices.items()}, folder / PEFT_WEIGHTS)
        note_base(folder, base.name)

    def attached_to(self, weight: Weight) -> Weight:
        """The weight together with its adapter, if it has one."""
        layer = self._by_base.get(weight.base)
        if layer is None:
            return weight
        adapter = (layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight)
        return Weight(weight.name, weight.base, adapter, self.scale)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        """The model is then the starting one, so the KL needs no second copy."""
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)
