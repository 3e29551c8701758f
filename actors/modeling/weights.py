"""Weights on their way from the learner to the engines."""

import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from sandloop.actors.records import RawTensor, WeightBucket

BUCKET_BYTES = 256 << 20


def saved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that a checkpoint holds, such as a router's bias. vLLM takes some of them for parameters."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def into_buckets(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[WeightBucket]:
    """Groups of at most `BUCKET_BYTES`, in CPU memory. A larger tensor gets a bucket to itself."""
    bucket: dict[str, RawTensor] = {}
    size = 0
    for name, tensor in tensors:
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if bucket and size + data.nbytes > BUCKET_BYTES:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = RawTensor(data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        size += data.nbytes
    if bucket:
        yield bucket


def tensors_in(buckets: Iterable[WeightBucket]) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of the buckets, to be read only."""
    for bucket in buckets:
        for name, raw in bucket.items():
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                data = torch.from_numpy(raw.data)
            yield name, data.view(getattr(torch, raw.dtype)).reshape(raw.shape)
