"""How fast a step was. Model FLOPs are those that the result needs: recomputing does not count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from sandloop.actors.learner.packing import Pack
from sandloop.actors.learner.scorer import Scorer

# Dense bfloat16, from the data sheets. The first of these names that is part of the GPU's name counts.
_PEAK_TFLOPS = {"B200": 2250, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "L40S": 362, "A100": 312}
_SOFTMAX_LAYERS = ("full_attention", "sliding_attention")


def _flops_per_token(weight: nn.Parameter) -> int:
    """A forward product, one for the input's gradient and, unless the weight is frozen, one for its own."""
    products = 3 if weight.requires_grad else 2
    return 2 * products * weight.numel()


def _body_flops(model: PreTrainedModel, embeddings: set[Any]) -> float:
    """For each token. Of a layer's experts, only those that it is routed to count."""
    shares: dict[nn.Parameter, float] = dict.fromkeys(embeddings, 0.0)
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    for name, module in model.named_modules():
        if chosen and name.endswith(".experts"):
            count = max(getattr(part, "num_experts", chosen) for part in module.modules())
            shares |= dict.fromkeys(module.parameters(), chosen / count)
    return sum(shares.get(weight, 1) * _flops_per_token(weight) for weight in model.parameters())


def _pairs(length: int, window: int | None) -> float:
    """How many pairs of a query and a key the first `length` tokens of a sequence have."""
    seen = min(length, window or length)
    return seen * (seen + 1) / 2 + (length - seen) * seen


class Throughput:
    """Counts a step's FLOPs, for its metrics. The `Trainer` makes it before the weights are sharded."""

    def __init__(self, scorer: Scorer, device: str) -> None:
        model = scorer.model
        embeddings = {model.get_input_embeddings().weight, scorer.head.weight}
        self._body_flops = _body_flops(model, embeddings)
        self._head_flops = _flops_per_token(scorer.head.weight)

        config = model.config.get_text_config()
        window = getattr(config, "sliding_window", None)
        usual_type = "sliding_attention" if window else "full_attention"
        layer_types = getattr(config, "layer_types", None) or [usual_type] * config.num_hidden_layers
        self._layers_by_window = Counter(
            window if kind == "sliding_attention" else None for kind in layer_types if kind in _SOFTMAX_LAYERS
        )
        head_dim = getattr(config, "head_dim", None)
        width = getattr(config, "num_attention_heads", 0) * head_dim if head_dim else config.hidden_size
        # For each pair of a query and a key that it attends to, in one layer.
        self._attention_flops = 12 * width

        gpu = torch.cuda.get_device_name() if device == "cuda" else ""
        self._peak = next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in gpu), None)

    def flops(self, packs: Sequence[Pack]) -> float:
        tokens = sum(len(pack.tokens) for pack in packs)
        projected_rows = sum(len(np.unique(pack.sources)) for pack in packs)
        branches = [branch for pack in packs for branch in pack.branches]
        pairs = sum(
            layers * (_pairs(len(branch.slots), window) - _pairs(len(branch.slots) - branch.new, window))
            for branch in branches
            for window, layers in self._layers_by_window.items()
        )
        return float(tokens * self._body_flops + projected_rows * self._head_flops + pairs * self._attention_flops)

    def metrics(self, tokens: float, flops: float, seconds: float, ranks: int) -> dict[str, float]:
        rate_per_rank = flops / seconds / ranks
        metrics = {"learner/tokens_per_s": tokens / seconds, "learner/tflops": rate_per_rank / 1e12}
        if self._peak:
            metrics["learner/mfu"] = rate_per_rank / self._peak
        return metrics
