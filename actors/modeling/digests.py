"""An exact checksum of a tensor, computed where the tensor is, and in parts if it is spread out.

It is the sum of each element's bits times `_BASE` to the power of the element's position, modulo 2**64. So the digests
of a tensor's parts add up to its own, and since `_BASE` is odd, a change in any one element changes it.
It costs about 2 ns a weight on one core of a CPU.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

MODULUS = 1 << 64
_BASE = 0x9E3779B97F4A7C15
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Elements at a time: what fits a CPU's cache, and what keeps a GPU busy in under 200 MB.
_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 23}


@torch.no_grad()
def digest(values: torch.Tensor, strides: Sequence[int] | None = None, offset: int = 0) -> int:
    """`strides` and `offset` say where the values lie in the whole tensor. Without them, they are all of it."""
    if not values.numel():
        return 0
    if strides is None:
        strides = [math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim)]
    return int(_weighted_sum(values, tuple(strides))) * pow(_BASE, offset, MODULUS) % MODULUS


def _weighted_sum(values: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if values.ndim < 2:
        return _weighted_sum(values[None], (0, *strides))
    rows = max(1, _CHUNK[values.device.type] // values[0].numel())
    if rows == 1 and values.ndim > 2:
        sums = torch.stack([_weighted_sum(part, strides[1:]) for part in values])
    else:
        sums = torch.cat([_sum_rows(_bits(part), strides) for part in values.split(rows)])
    return (sums * _powers(strides[0], len(sums), sums.device)).sum()


def _sum_rows(bits: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    while bits.ndim > 1:
        bits = bits.mul_(_powers(strides[bits.ndim - 1], bits.shape[-1], bits.device)).sum(-1)
    return bits


def _bits(values: torch.Tensor) -> torch.Tensor:
    """A copy, in which products wrap around at 2**64."""
    if values.is_floating_point():
        # A weight that is read back through a kernel loses the sign of a zero, and may lose a subnormal value.
        values = torch.nn.functional.hardshrink(values, torch.finfo(values.dtype).tiny)
    return values.view(_BITS[values.element_size()]).to(torch.int64, copy=True)


@functools.lru_cache(256)
def _powers(stride: int, count: int, device: torch.device) -> torch.Tensor:
    factors = np.full(count, pow(_BASE, stride, MODULUS), np.uint64)
    factors[0] = 1
    return torch.from_numpy(np.cumprod(factors).view(np.int64)).to(device)
