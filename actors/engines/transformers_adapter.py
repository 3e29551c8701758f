"""LoRA in the `transformers` engine. Merged into bfloat16 weights, a small update would be rounded away."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from sandloop.actors.modeling.adapter import matrix_names


class ServedAdapter:
    """Adds an adapter's product to the output of each of its layers. The engine owns it, on the model's thread."""

    def __init__(self, model: nn.Module, layers: Sequence[str]) -> None:
        self._names = [name for layer in layers for name in matrix_names(layer)]
        self._like = next(model.parameters())
        self.matrices: dict[str, torch.Tensor] = {}
        """Empty until an adapter is loaded."""
        for layer in layers:
            model.get_submodule(layer).register_forward_hook(partial(self._add_product, *matrix_names(layer)))

    def load(self, matrices: Mapping[str, torch.Tensor]) -> None:
        self.matrices = {name: matrices[name].to(self._like, copy=True) for name in self._names}

    def _add_product(
        self, name_a: str, name_b: str, _: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        if not self.matrices:
            return output
        narrow = nn.functional.linear(inputs[0], self.matrices[name_a])
        return output + nn.functional.linear(narrow, self.matrices[name_b])
