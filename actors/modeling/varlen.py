"""Causal attention over many sequences in one call. Every kernel is called as torch's `varlen_attn` is.

Tensors are token, head and width, with the sequences end to end. A sequence may have fewer queries than keys: they are
then those of its last tokens, as in flash attention. Several query heads may share a key head.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

# A mask has a cell for each pair of a query and a key, so no mask gets more rows than this.
_MAX_MASK_ROWS = 256


@dataclass(frozen=True)
class AttentionKernel:
    """One way to compute a pack's attention."""

    name: str
    attend: Callable[..., Any]


def sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, mask: torch.Tensor | None
) -> torch.Tensor:
    """One call of torch's attention. With no mask it is causal, and there must be one query, or one for each key."""
    if query.is_cuda:
        # Of a GPU's kernels, only flash attention takes grouped heads. Torch would fall back to a full score matrix.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    q, k, v = (part.transpose(0, 1)[None] for part in (query, key, value))
    causal = mask is None and len(query) > 1
    grouped = query.shape[1] > key.shape[1]
    output = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return output[0].transpose(0, 1)


def _attend_to_all(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    prefix = len(key) - len(query)
    if prefix == 0:
        return sdpa(query, key, value, scale, None)
    if len(query) <= _MAX_MASK_ROWS:
        return sdpa(query, key, value, scale, causal_lower_right(len(query), len(key)))
    # With blank queries for the prefix, plain causal attention does the job.
    padded = torch.cat([query.new_zeros(prefix, *query.shape[1:]), query])
    return sdpa(padded, key, value, scale, None)[prefix:]


def _attend_in_window(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, reach: int
) -> torch.Tensor:
    """Each query sees its own key and the `reach` before it. It takes a few rows at a time, with only their keys."""
    # Past the first window the masks are views of this one, so a long sequence keeps no more of them.
    visible = torch.ones(_MAX_MASK_ROWS, _MAX_MASK_ROWS + reach, dtype=torch.bool, device=query.device)
    band = visible.triu_().tril_(reach).to(query.dtype).log_()
    outputs = []
    end = len(key) - len(query)
    for rows in query.split(_MAX_MASK_ROWS):
        earlier = min(reach, end)
        keys = slice(end - earlier, end + len(rows))
        mask = band[: len(rows), reach - earlier : reach + len(rows)]
        if earlier < reach:
            mask = mask.clone()  # A GPU's kernel needs a mask to start at an aligned address.
        outputs.append(sdpa(rows, key[keys], value[keys], scale, mask))
        end += len(rows)
    return torch.cat(outputs)


def _sequence_by_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seq_q: torch.Tensor,
    cu_seq_k: torch.Tensor,
    max_q: int,
    max_k: int,
    *,
    scale: float,
    window_size: tuple[int, int],
) -> torch.Tensor:
    """What `varlen_attn` computes if its window ends at the query, on any device and in any type."""
    reach, _ = window_size
    rows = cu_seq_q.diff().tolist()
    lengths = cu_seq_k.diff().tolist()
    outputs = []
    for q, k, v in zip(query.split(rows), key.split(lengths), value.split(lengths), strict=True):
        if 0 <= reach < len(k) - 1:
            outputs.append(_attend_in_window(q, k, v, scale, reach))
        else:
            outputs.append(_attend_to_all(q, k, v, scale))
    return torch.cat(outputs)


# Flash attention takes grouped heads as they are. Torch 2.13 wants to be told of them, and 2.11 has no such keyword.
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
FLASH_VARLEN = AttentionKernel(
    "flash_varlen", functools.partial(varlen_attn, enable_gqa=True) if _TAKES_GQA else varlen_attn
)
SDPA = AttentionKernel("sdpa", _sequence_by_sequence)


@functools.cache
def attention_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> AttentionKernel:
    """Flash attention wherever it can run. Neither the lengths nor what else a process has imported has a say."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return SDPA
    if head_width > 256 or head_width % 8 or torch.cuda.get_device_capability(device) < (8, 0):
        return SDPA
    return FLASH_VARLEN


def keep_sdpa_off_cudnn() -> None:
    """On an H100 torch may prefer cuDNN, which builds a graph for each new length. It holds for the whole process.

    Importing vLLM does the same, so without this a rank that sends weights would differ from the others.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
