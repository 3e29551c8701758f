"""One pack split between ranks, as in DeepSpeed-Ulysses.

Each rank holds a run of the pack's rows. In layers where tokens meet, the ranks exchange them (all-to-all), so that
each has all tokens of some heads. DeepSpeed's own version does that only around the attention function, so
linear-attention layers would see just their rank's rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from sandloop.actors.modeling.attention import Branch, TreeLayout


class _AllToAll(torch.autograd.Function):
    """Part i goes to rank i. That is its own transpose, so gradients go back the same way."""

    @staticmethod
    def forward(context: Any, parts: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        context.group = group
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        torch.distributed.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _all_to_all(gradient, context.group), None


_all_to_all: Callable[[torch.Tensor, ProcessGroup], torch.Tensor] = _AllToAll.apply


def local_share(count: int, group: ProcessGroup | None) -> slice:
    """This rank's part of `count` rows or heads. With no group, it has them all."""
    if not group:
        return slice(0, count)
    each = count // group.size()
    return slice(each * group.rank(), each * (group.rank() + 1))


class SplitLayout(TreeLayout):
    """The layout of a pack whose rows the ranks of `group` share evenly. The `Scorer` makes one for each pass."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, group: ProcessGroup | None) -> None:
        super().__init__(branches, device)
        self._group = group
        self._ranks = group.size() if group else 1
        self.local_rows = local_share(sum(self._rows), group)
        self.bounds = {"cu_seqlens": self._row_bounds.long(), "cu_seqlens_cpu": self._row_bounds.long().cpu()}
        """Where the sequences start and end, as flash-linear-attention's keywords."""

    def local_heads(self, count: int) -> slice:
        return local_share(count, self._group)

    def to_heads(self, values: torch.Tensor) -> torch.Tensor:
        """From this rank's tokens of all heads to all tokens of its heads. Tensors are token, head, and so on."""
        if not self._group:
            return values
        return _all_to_all(values.unflatten(1, (self._ranks, -1)).transpose(0, 1), self._group).flatten(0, 1)

    def to_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_heads`."""
        if not self._group:
            return values
        return _all_to_all(values.unflatten(0, (self._ranks, -1)), self._group).transpose(0, 1).flatten(1, 2)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None = None,
    ) -> torch.Tensor:
        # Ranks whose queries share a key head each need a copy of it.
        copies = self._ranks // math.gcd(self._ranks, key.shape[1])
        if copies > 1:
            key = key.repeat_interleave(copies, 1)
            value = value.repeat_interleave(copies, 1)
        query, key, value = map(self.to_heads, (query, key, value))
        return self.to_tokens(super().attend(layer, query, key, value, scale, window))
