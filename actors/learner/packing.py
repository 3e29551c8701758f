"""Turns samples into forward passes. Pure, and the same on every rank, so the ranks need not agree on a plan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from actors.modeling.attention import Branch
from actors.records import Sample


@dataclass(frozen=True, slots=True)
class Pack:
    """One pass. The last four arrays have an entry for each trained token of each sample."""

    tokens: NDArray[np.int32]
    branches: list[Branch]
    projected: NDArray[np.int64]
    """The rows that predict a trained token."""
    sources: NDArray[np.int64]
    """Indices into `projected`."""
    targets: NDArray[np.int32]
    sampling_logprobs: NDArray[np.float32]
    advantages: NDArray[np.float32]


def _inputs(sample: Sample) -> NDArray[np.int32]:
    """Nothing from the last trained token on predicts anything."""
    return sample.segment.token_ids[: np.flatnonzero(sample.segment.loss_mask)[-1]]


def _shared(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


def _pack(samples: Sequence[Sample], share_prefixes: bool) -> Pack:
    tokens, branches, sources = [], [], []
    previous, rows, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
    for sample in samples:
        inputs = _inputs(sample)
        shared = _shared(previous, inputs) if share_prefixes else 0
        new = len(inputs) - shared
        previous, rows = inputs, np.concatenate([rows[:shared], np.arange(size, size + new)])
        size += new
        if new:
            tokens.append(inputs[shared:])
            branches.append(Branch(rows, new))
        sources.append(rows[np.flatnonzero(sample.segment.loss_mask) - 1])
    projected, indices = np.unique(np.concatenate(sources), return_inverse=True)
    return Pack(
        np.concatenate(tokens),
        branches,
        projected,
        indices,
        np.concatenate([sample.segment.token_ids[sample.segment.loss_mask] for sample in samples]),
        np.concatenate([sample.segment.logprobs[sample.segment.loss_mask] for sample in samples]),
        np.repeat(np.array([sample.advantage for sample in samples], np.float32), list(map(len, sources))),
    )


def _filler() -> Pack:
    none = np.empty(0, np.int64)
    rows = np.zeros(1, np.int64)
    return Pack(
        rows.astype(np.int32), [Branch(rows, 1)], rows, none, none.astype(np.int32), *[none.astype(np.float32)] * 2
    )


def packs_for_rank(
    samples: Sequence[Sample], rank: int, ranks: int, *, pack_length: int, share_prefixes: bool
) -> list[Pack]:
    """Every rank gets equally many packs, empty ones if need be: ZeRO waits for all ranks in every pass.

    A `pack_length` of 0 gives each sample its own pass.
    """
    # In this order, what a sample shares with any earlier one it shares with the one before it.
    ordered = sorted(samples, key=lambda sample: _inputs(sample).astype(">u4").tobytes())
    inputs = [_inputs(sample) for sample in ordered]
    added = [
        len(current) - (_shared(inputs[index - 1], current) if share_prefixes and index else 0)
        for index, current in enumerate(inputs)
    ]
    limit = min(pack_length, -(-sum(added) // ranks) + max(map(len, inputs), default=0))
    groups: list[list[Sample]] = []
    sizes: list[int] = []
    for sample, whole, new in zip(ordered, inputs, added, strict=True):
        if groups and limit and (new == 0 or sizes[-1] + new <= limit):
            groups[-1].append(sample)
            sizes[-1] += new
        else:
            groups.append([sample])
            sizes.append(len(whole))
    # Ranks move in step, so each round takes packs of like size.
    by_size = sorted(range(len(groups)), key=lambda index: -sizes[index])
    packs = [_pack(groups[index], share_prefixes) for index in by_size[rank::ranks]]
    return packs + [_filler()] * (-(-len(groups) // ranks) - len(packs))
