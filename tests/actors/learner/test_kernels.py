"""The attention that a GPU runs, on a CPU. Torch's own `varlen_attn` is called, with a stand-in for its CUDA kernel."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from sandloop.actors.learner.packing import Packer
from sandloop.actors.learner.scorer import Scorer
from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.learner.throughput import Throughput
from sandloop.actors.modeling import attention, varlen
from sandloop.actors.modeling.attention import Branch, TreeLayout
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.records import Sample, Segment
from tests.actors.engines.test_batcher import add, assert_exact, drain, new_batcher
from tests.support.learning import TEMPERATURE, awkward_batch
from tests.support.models import plain_logprobs, plain_model, save_tiny_model

CPU = torch.device("cpu")


def _as_flash_attention(query, key, value, row_bounds, key_bounds, max_q, max_k, scale, left, right):
    """After `mha_varlen_fwd` in torch's flash_api.cpp: its checks, and masks that end at each sequence's last key."""
    assert row_bounds.dtype == key_bounds.dtype == torch.int32
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert (max_q, max_k) == (row_bounds.diff().max(), key_bounds.diff().max())
    assert (row_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    key_head = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    outputs = []
    for rows, keys in zip(pairwise(row_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        behind = torch.arange(*rows)[:, None] - rows[1] + keys[1] - torch.arange(*keys)
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", query[slice(*rows)], key[slice(*keys), key_head]) * scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[slice(*keys), key_head]))
    return torch.cat(outputs)


@pytest.fixture
def flash_calls(monkeypatch):
    """Makes every layout choose flash attention. It lists the number of queries in each forward call."""
    calls = []

    def forward(*arguments, scale, window_size_left, window_size_right, **_):
        calls.append(len(arguments[0]))
        output = _as_flash_attention(*arguments[:7], scale, window_size_left, window_size_right)
        return output, *(torch.empty(0) for _ in range(4))

    def backward(gradient, query, key, value, _output, _sums, *arguments, scale, window_size_left, window_size_right):
        def attend(*parts):
            return _as_flash_attention(*parts, *arguments[:4], scale, window_size_left, window_size_right)

        # A kernel runs below autograd, which has to be let back in.
        with (
            torch.enable_grad(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        ):
            parts = [part.detach().requires_grad_() for part in (query, key, value)]
            return torch.autograd.grad(attend(*parts), parts, gradient)

    monkeypatch.setattr(attention, "attention_kernel", lambda *_: varlen.FLASH_VARLEN)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _by_ancestry(branches, query, key, value, window):
    """Attention with one mask over the whole pack."""
    visible = torch.zeros(len(query), len(query), dtype=torch.bool)
    for branch in branches:
        for end in range(len(branch.slots) - branch.new + 1, len(branch.slots) + 1):
            visible[branch.slots[end - 1], branch.slots[:end][-(window or end) :]] = True
    key, value = (part.repeat_interleave(2, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", (scores * 0.3).softmax(-1), value)


@pytest.mark.parametrize("window", [None, 1, 7, 300, 599, 600])
@pytest.mark.parametrize("kernel", ["sdpa", "flash_varlen"])
def test_each_kernel_attends_to_a_tokens_ancestors_in_its_window(request, kernel, window):
    if kernel == "flash_varlen":
        request.getfixturevalue("flash_calls")
    # Below the first sequence a long branch, a short one and a single token, and then a sequence of one token.
    slots = [np.r_[:600], np.r_[:40, 600:900], np.r_[:40, 600:880, 900:905], np.r_[:500, 905], np.r_[906]]
    branches = [Branch(one, new) for one, new in zip(slots, (600, 300, 5, 1, 1), strict=True)]
    torch.manual_seed(0)
    parts = [torch.randn(907, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    upstream = torch.randn(907, 4, 8)
    ours = TreeLayout(branches, CPU).attend(0, *parts, 0.3, window)
    expected = _by_ancestry(branches, *parts, window)
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(output, parts, upstream) for output in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=0)


def scorer_of(name):
    spec = LearnerSpec(LearnerSettings(), LossSettings(), ModelSettings(name=name), Hardware(), TEMPERATURE)
    return Scorer(spec, None, trained=True)


@pytest.mark.parametrize(("architecture", "calls"), [("glm4_moe", 2), ("qwen3_5_text", 1)])
def test_a_pack_takes_one_call_of_flash_attention_a_layer_and_a_shared_prefix_is_computed_once(
    tmp_path, flash_calls, architecture, calls
):
    model = plain_model(name := save_tiny_model(tmp_path, architecture))
    samples = awkward_batch(model, 1).samples
    scorer = scorer_of(name)
    (pack,) = Packer(1, 4096, share_prefixes=scorer.can_share_prefixes).packs(samples, 0)
    logprobs, _ = scorer(pack)
    assert flash_calls == [len(pack.tokens)] * calls
    assert (len(pack.tokens) < 1000) == (architecture == "glm4_moe")
    expected = [plain_logprobs(model, s.segment.token_ids, TEMPERATURE)[s.segment.loss_mask[1:]] for s in samples]
    torch.testing.assert_close(logprobs.sort().values, torch.cat(expected).sort().values, atol=1e-4, rtol=0)


def test_the_transformers_engine_decodes_exactly_through_flash_attention(tiny_model, flash_calls, monkeypatch):
    monkeypatch.setattr(attention, "_decodes_with_masks", lambda _: False)  # As on a GPU.
    batcher = new_batcher(tiny_model)
    jobs = [add(batcher, range(length), seed=length) for length in (50, 40, 1)]
    drain(batcher)
    assert sum(flash_calls) == 2 * batcher.tokens_computed
    for job in jobs:
        assert_exact(plain_model(tiny_model), job)


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "width", "name"),
    [
        ("cuda", (9, 0), torch.bfloat16, 128, "flash_varlen"),
        ("cuda", (8, 0), torch.bfloat16, 256, "flash_varlen"),
        ("cuda", (9, 0), torch.float32, 128, "sdpa"),
        ("cuda", (9, 0), torch.bfloat16, 512, "sdpa"),
        ("cuda", (9, 0), torch.bfloat16, 100, "sdpa"),
        ("cuda", (7, 5), torch.bfloat16, 128, "sdpa"),
        ("cpu", None, torch.bfloat16, 128, "sdpa"),
    ],
)
def test_flash_attention_is_chosen_only_where_it_can_run(monkeypatch, device, capability, dtype, width, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    try:
        assert varlen.attention_kernel(torch.device(device), dtype, width).name == name
    finally:
        varlen.attention_kernel.cache_clear()


def test_a_model_that_is_not_packed_is_kept_off_cudnn_too(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert scorer_of(save_tiny_model(tmp_path, "phi")).kernels.attention == "transformers"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_model_flops_count_only_the_chosen_experts_and_the_keys_in_the_window(tmp_path):
    scorer = scorer_of(save_tiny_model(tmp_path, "qwen3_moe", use_sliding_window=True, sliding_window=3))
    ids = np.arange(6, dtype=np.int32)
    packs = Packer(1, 100).packs([Sample(Segment(ids, ids == 5, np.zeros(6, np.float32), ids), 1.0)], 0)
    projections = 2 * 128 * 128 + 2 * 128 * 64
    norms = 2 * 128 + 2 * 32
    router_and_two_experts = 8 * 128 + 2 * 3 * 128 * 32
    body = 2 * (projections + norms + router_and_two_experts) + 128
    pairs = 2 * (1 + 2 + 3 + 3 + 3)
    assert Throughput(scorer, "cpu").flops(packs) == 6 * (5 * body + 258 * 128) + 12 * 128 * pairs
