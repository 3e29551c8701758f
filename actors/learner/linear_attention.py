"""Qwen3.5's linear-attention layers for a pack: convolution and recurrent state start afresh with each sequence.

The replacements keep the parameters and their names.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet

from sandloop.actors.learner.linear_kernels import LinearKernels
from sandloop.actors.learner.sequence_parallel import SplitLayout


class _Convolution(nn.Module):
    """The layer's causal convolution, which sees nothing of the sequence before."""

    def __init__(self, layer: Any, kernels: LinearKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self.weight = layer.conv1d.weight
        self._activation = layer.activation
        self._widths = [layer.key_dim, layer.key_dim, layer.value_dim]
        self._heads = layer.num_k_heads

    def _by_head(self, channels: torch.Tensor) -> torch.Tensor:
        """Puts each key head's query, key and values side by side, so that one all-to-all moves them together."""
        return torch.cat([part.unflatten(1, (self._heads, -1)) for part in channels.split(self._widths, 1)], 2)

    def forward(self, mixed: torch.Tensor, layout: SplitLayout) -> torch.Tensor:
        """Each channel is convolved alone, so a rank needs only its heads' filters. Returns token, head, channel."""
        mixed = layout.to_heads(self._by_head(mixed))
        filters = self._by_head(self.weight[:, 0].T)[:, layout.local_heads(self._heads)].flatten(1).T.contiguous()
        channels = mixed.flatten(1)[None]
        convolved, _ = self._kernels.causal_conv1d(channels, filters, activation=self._activation, **layout.bounds)
        output: torch.Tensor = convolved.reshape(mixed.shape)
        return output


class _GatedNorm(nn.Module):
    """An RMS norm, times the SiLU of a gate."""

    def __init__(self, norm: Any, kernels: LinearKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self.weight = norm.weight
        self._epsilon = norm.variance_epsilon

    def forward(self, values: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self._kernels.rms_norm_gated(values, gate, self.weight, None, eps=self._epsilon)
        return output


class _GatedDeltaNet(nn.Module):
    """Stands in for transformers' `Qwen3_5GatedDeltaNet`."""

    def __init__(self, layer: Any, kernels: LinearKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self.dt_bias = layer.dt_bias
        self.A_log = layer.A_log
        self.conv1d = _Convolution(layer, kernels)
        self.norm = _GatedNorm(layer.norm, kernels)
        self.out_proj = layer.out_proj
        self.in_proj_qkv = layer.in_proj_qkv
        self.in_proj_z = layer.in_proj_z
        self.in_proj_b = layer.in_proj_b
        self.in_proj_a = layer.in_proj_a
        self._key_width = layer.head_k_dim
        self._value_width = layer.head_v_dim
        self._values_per_key = layer.num_v_heads // layer.num_k_heads

    def forward(self, hidden_states: torch.Tensor, tree_layout: SplitLayout, **_: Any) -> torch.Tensor:
        hidden = hidden_states[0]
        layout = tree_layout
        widths = [self._key_width, self._key_width, self._value_width * self._values_per_key]
        query, key, value = self.conv1d(self.in_proj_qkv(hidden), layout).split(widths, 2)
        value = value.reshape(len(value), -1, self._value_width)
        decay = -self.A_log.float().exp() * nn.functional.softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        inputs = query, key, value, layout.to_heads(decay), layout.to_heads(self.in_proj_b(hidden).sigmoid())
        recalled, _state = self._kernels.chunk_gated_delta_rule(
            *(part[None] for part in inputs), use_qk_l2norm_in_kernel=True, **layout.bounds
        )
        mixed = layout.to_tokens(recalled[0]).reshape(-1, self._value_width)
        gated = self.norm(mixed, self.in_proj_z(hidden).reshape(mixed.shape))
        output: torch.Tensor = self.out_proj(gated.reshape(1, len(hidden), -1))
        return output


def make_packable(model: PreTrainedModel, kernels: LinearKernels) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, Qwen3_5GatedDeltaNet | Qwen3_5MoeGatedDeltaNet):
            model.set_submodule(name, _GatedDeltaNet(module, kernels))
