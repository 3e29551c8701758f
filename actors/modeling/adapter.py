"""Which layers get LoRA, and what their matrices are called. Learners and engines agree on both through this."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from sandloop.actors.errors import BadInputError

PEFT_PREFIX = "base_model.model."
"""What peft's files put before a matrix's name."""
PEFT_WEIGHTS = "adapter_model.safetensors"
_A = ".lora_A.weight"
_B = ".lora_B.weight"


def matrix_names(layer: str) -> tuple[str, str]:
    return layer + _A, layer + _B


def is_matrix(name: str) -> bool:
    return name.endswith((_A, _B))


def scaled(name: str, matrix: torch.Tensor, scale: float) -> torch.Tensor:
    """A matrix as engines take it: B has the scale in it."""
    return matrix * scale if name.endswith(_B) else matrix


def read_adapter(folder: str, scale: float) -> Iterator[tuple[str, torch.Tensor]]:
    """An exported adapter's matrices, as engines take them."""
    for name, matrix in load_file(Path(folder, PEFT_WEIGHTS)).items():
        yield name.removeprefix(PEFT_PREFIX), scaled(name, matrix, scale)


def adapted_layers(model: PreTrainedModel, wanted_modules: Sequence[str]) -> list[str]:
    """The full names of the wanted linear layers, or of all. Routers and routed experts are not linear layers."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
    if not names:
        raise BadInputError("learner.lora_rank: this model's layers are not plain linear ones.")
    chosen = set()
    for wanted in wanted_modules:
        matches = {name for name in names if f".{name}".endswith(f".{wanted}")}
        if not matches:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise BadInputError(f"learner.lora_modules: {wanted} is none of the model's linear layers ({known}).")
        chosen |= matches
    return [name for name in names if name in chosen or not wanted_modules]
