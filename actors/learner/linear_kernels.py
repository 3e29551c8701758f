"""The three kernels of a linear-attention layer: flash-linear-attention's, and plain torch with the same signatures.

Tensors are a batch of one, then tokens. `cu_seqlens` has the bounds of the sequences, which lie end to end.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen


@dataclass(frozen=True)
class LinearKernels:
    """The functions that the layers of `linear_attention.py` call, under flash-linear-attention's names."""

    name: str
    causal_conv1d: Callable[..., Any]
    chunk_gated_delta_rule: Callable[..., Any]
    rms_norm_gated: Callable[..., Any]


def fla_kernels() -> LinearKernels:
    """Each makes one call for a whole pack."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return LinearKernels("fla", causal_conv1d, chunk_gated_delta_rule, rms_norm_gated)


# Left wrapped, these would call a GPU's kernel whenever one is installed, even for tensors on a CPU.
_convolve = inspect.unwrap(qwen.causal_conv1d_fn)
_delta_rule = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)


def _causal_conv1d(
    x: torch.Tensor, weight: torch.Tensor, *, activation: str, cu_seqlens: torch.Tensor, cu_seqlens_cpu: torch.Tensor
) -> tuple[torch.Tensor, None]:
    sequences = x.split(cu_seqlens_cpu.diff().tolist(), 1)
    outputs = [_convolve(sequence.mT, weight, activation=activation).mT for sequence in sequences]
    return torch.cat(outputs, 1), None


def _chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: torch.Tensor,
) -> tuple[torch.Tensor, None]:
    # Neighbouring value heads share a key head.
    q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], 2) for part in (q, k))
    lengths = cu_seqlens_cpu.diff().tolist()
    sequences = zip(*(part.split(lengths, 1) for part in (q, k, v, g, beta)), strict=True)
    outputs = [_delta_rule(*sequence, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for sequence in sequences]
    return torch.cat(outputs, 1), None


def _rms_norm_gated(x: torch.Tensor, g: torch.Tensor, weight: torch.Tensor, bias: None, *, eps: float) -> torch.Tensor:
    normed = nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return (normed * nn.functional.silu(g.float())).to(x.dtype)


TORCH_KERNELS = LinearKernels("torch", _causal_conv1d, _chunk_gated_delta_rule, _rms_norm_gated)
