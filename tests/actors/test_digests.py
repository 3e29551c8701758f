"""The checksum by which the learner's tensors are compared with an engine's."""

import pytest
import torch

from sandloop.actors.modeling.digests import digest

SHAPES = [(), (7,), (5, 3), (3, 1, 4), (2, 300, 250), (70_000,)]


def random(shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "integer"), [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
def test_it_is_the_polynomial_of_the_bits(shape, dtype, integer):
    values = random(shape, dtype)
    expected = 0
    for bits in reversed(values.flatten().view(integer).tolist()):
        expected = (expected * 0x9E3779B97F4A7C15 + bits) % 2**64
    assert digest(values) == expected


@pytest.mark.parametrize("axis", range(3))
def test_the_shares_of_several_gpus_add_up_to_the_whole(axis):
    whole = random((4, 6, 8))
    shares = [digest(share.contiguous(), share.stride(), share.storage_offset()) for share in whole.chunk(2, axis)]
    assert sum(shares) % 2**64 == digest(whole)


def test_the_same_values_in_another_order_differ_and_the_sign_of_a_zero_does_not():
    experts = random((4, 256, 256))
    assert len({digest(one) for one in (experts, experts[[1, 0, 2, 3]], experts.transpose(1, 2), -experts)}) == 4
    assert digest(torch.tensor([1.0, -0.0])) == digest(torch.tensor([1.0, 0.0]))
