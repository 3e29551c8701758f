import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.learner.losses import token_terms
from actors.learner.packing import packs_for_rank
from actors.learner.settings import LossSettings
from actors.records import Sample, Segment


def sample(ids, trained, advantage=1.0):
    mask = np.arange(len(ids)) >= len(ids) - trained
    return Sample(Segment(np.array(ids, np.int32), mask, np.zeros(len(ids), np.float32), np.zeros(len(ids))), advantage)


def test_a_shared_prefix_is_computed_once_and_only_trained_positions_are_projected():
    prompt = list(range(125))
    samples = [sample(prompt + reply, 3) for reply in ([1, 2, 3], [1, 2, 3], [1, 2, 4], [1, 5, 6])]
    (pack,) = packs_for_rank(samples, 0, 1, pack_length=2048, share_prefixes=True)
    assert (len(pack.tokens), len(pack.projected), len(pack.targets)) == (125 + 3, 4, 12)
    (pack,) = packs_for_rank(samples, 0, 1, pack_length=2048, share_prefixes=False)
    assert len(pack.tokens) == 4 * 127


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(0, 30),
    st.booleans(),
)
def test_each_trained_token_is_packed_once_after_its_own_history(sequences, ranks, pack_length, share):
    samples = [sample(ids, len(ids) // 2, advantage=number) for number, ids in enumerate(sequences)]
    by_rank = [
        packs_for_rank(samples, rank, ranks, pack_length=pack_length, share_prefixes=share) for rank in range(ranks)
    ]
    assert len({len(packs) for packs in by_rank}) == 1
    found = []
    for pack in (pack for packs in by_rank for pack in packs):
        assert len(pack.tokens) <= pack_length or len(pack.branches) == 1
        history = {
            row: pack.tokens[b.slots[: at + 1]].tolist() for b in pack.branches for at, row in enumerate(b.slots)
        }
        rows = zip(pack.projected[pack.sources], pack.targets, pack.advantages, strict=True)
        found += [(int(advantage), [*history[row], target]) for row, target, advantage in rows]
    ends = [
        (n, ids[:end]) for n, ids in enumerate(sequences) for end in range(len(ids) - len(ids) // 2 + 1, len(ids) + 1)
    ]
    assert sorted(found) == sorted(ends)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.544, False), (1.5, -2, 3, True), (0.5, 2, -1, True), (0.5, -2, 1.6, False)],
)
def test_dapo_clips_only_moves_that_have_gone_far_enough(ratio, advantage, loss, has_gradient):
    logprob = torch.tensor([math.log(0.1 * ratio)], requires_grad=True)
    terms = token_terms(logprob, torch.tensor([math.log(0.1)]), None, torch.tensor([advantage]), LossSettings())
    terms["loss/total_avg"].backward()
    assert (terms["loss/total_avg"].item(), bool(logprob.grad)) == (pytest.approx(loss), has_gradient)
