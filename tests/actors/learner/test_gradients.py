"""Real DeepSpeed ranks with their shortcuts, against a reference that takes none.

Every pair of settings is tried together. `-m exhaustive` runs the rest of their product.
"""

import functools
import itertools
import operator
from typing import NamedTuple
from unittest import mock

import numpy as np
import peft
import pytest
import torch

from sandloop.actors.learner import kernels
from sandloop.actors.learner.settings import SKIPPED_UPDATES, LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.modeling.varlen import FLASH_VARLEN
from sandloop.actors.records import Batch, Sample, Segment
from tests.support.learning import TEMPERATURE, awkward_batch, reference_step
from tests.support.models import MIXTURES, plain_logprobs, plain_model, save_tiny_model
from tests.support.ranks import RankError, Ranks, train, weights_of

ARCHITECTURES = ("llama", "qwen3", "qwen3_5_text")
PRODUCTION = pytest.param("qwen3_5_text", 3, 2, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def ranks():
    """Only one set is kept, so the tests are in order of their rank count."""
    current = Ranks(0)

    def of(count):
        nonlocal current
        if current.count != count:
            current.close()
            current = Ranks(count)
        return current

    yield of
    current.close()


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def saved(architecture, **config):
        tied = {"tie_word_embeddings": architecture not in ("qwen3", *MIXTURES)}
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **tied | config)

    return saved


def spec_of(name, loss=(), model=(), **settings):
    usual = {"learning_rate": 1, "max_grad_norm": 0, "pack_length": 200}
    learner, model = LearnerSettings(**usual | settings), ModelSettings(name=name, **dict(model))
    return LearnerSpec(learner, LossSettings(**dict(loss)), model, Hardware(sharing=64), TEMPERATURE)


@functools.cache
def batch_of(name, kind):
    batch = awkward_batch(plain_model(name), 1)
    if kind == "lopsided":
        # One episode leaves other ranks nothing, and its first half leaves them no trained token.
        return Batch(1, batch.samples[1:2])
    if kind == "two_words":
        words = [np.array(ids, np.int32) for ids in ([1, 2, 3], [101, 102, 103])]
        with torch.no_grad():
            sampled = [np.r_[0, plain_logprobs(plain_model(name), ids, TEMPERATURE)] for ids in words]
        segments = [
            Segment(ids, np.arange(3) > 0, logprobs.astype(np.float32), np.zeros(3, np.int32))
            for ids, logprobs in zip(words, sampled, strict=True)
        ]
        return Batch(1, (Sample(segments[0], 0.05), Sample(segments[1], -0.1)))
    if kind == "long":
        start = batch.samples[3].segment
        parts = [np.r_[getattr(start, name), np.resize(getattr(start, name)[-7 * n :], 300)] for n in (3, 4) for name in
                 ("token_ids", "loss_mask", "logprobs", "versions")]  # fmt: skip
        return Batch(1, (Sample(Segment(*parts[:4]), 1.0), Sample(Segment(*parts[4:]), -0.5)))
    return batch


@functools.cache
def expected(name, kind, rate=1.0, **loss):
    model, batch = plain_model(name), batch_of(name, kind)
    total, norm = reference_step(model, plain_model(name), torch.optim.SGD(model.parameters(), rate), batch, **loss)
    return batch, total, norm, {name: weight.detach().numpy() for name, weight in model.named_parameters()}


def assert_equals_reference(ranks, name, kind="awkward", loss=(), **settings):
    spec = spec_of(name, loss, **settings)
    rate = spec.settings.learning_rate
    batch, total, norm, weights = expected(name, kind, rate, **dict(loss))
    (stats,), ours = ranks(spec.settings.count).run(train, spec, [batch])
    assert stats["loss/total_avg"] == pytest.approx(total, abs=1e-5)
    assert stats["optim/grad_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0.1
    assert ours.keys() == weights.keys()
    assert max(np.abs(ours[key] - weights[key]).max() for key in weights) < 1e-5 * rate + 2e-7
    return stats


class Case(NamedTuple):
    """One value of each factor."""

    parallelism: tuple[int, int]
    """The ranks, and how many of them split each pack. As one factor, each form of it meets every other value."""
    architecture: str
    stage: int
    layout: str
    tile: int | None

    def __str__(self):
        count, split = self.parallelism
        return f"{count}-{self.architecture}-{self.stage}-{split}-{self.layout}-{self.tile}"

    @property
    def is_possible(self):
        _, split = self.parallelism
        return self.layout != "shared" or (self.architecture != "qwen3_5_text" and split == 1)


FACTORS = ([(1, 1), (2, 1), (2, 2)], ARCHITECTURES, range(4), ["apart", "packed", "shared"], [None, 7])
ALL_CASES = [case for case in itertools.starmap(Case, itertools.product(*FACTORS)) if case.is_possible]


def pairwise_cover(cases):
    """A few of the cases, which between them have every pair of values that any case has. Greedy, and repeatable."""
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    missing = set().union(*pairs.values())
    chosen = []
    while missing:
        best = max(cases, key=lambda case: len(pairs[case] & missing))
        chosen.append(best)
        missing -= pairs[best]
    return chosen


COVER = pairwise_cover(ALL_CASES)


def test_the_cover_has_every_possible_pair_of_values_in_few_cases():
    assert len(ALL_CASES) == 176 and len(COVER) <= 20
    for factors in itertools.combinations(Case._fields, 2):
        values = operator.attrgetter(*factors)
        assert set(map(values, COVER)) == set(map(values, ALL_CASES)), factors


def cases_with(ranks):
    return [
        pytest.param(case, id=str(case), marks=[] if case in COVER else pytest.mark.exhaustive)
        for case in ALL_CASES
        if case.parallelism[0] == ranks
    ]


def assert_case_equals_reference(ranks, model_of, case):
    count, split = case.parallelism
    stats = assert_equals_reference(
        ranks,
        model_of(case.architecture),
        count=count,
        zero_stage=case.stage,
        sequence_parallel=split,
        tile=case.tile,
        # Recomputing goes with tiling, as it does in a long run.
        gradient_checkpointing=case.tile is not None,
        pack_length=1 if case.layout == "apart" else 200,
        share_prefixes=case.layout == "shared",
    )
    assert (stats["learner/computed_tokens"] < 1000) == (case.layout == "shared")


@pytest.mark.parametrize("case", cases_with(ranks=1))
def test_one_rank_gives_the_references_loss_and_gradients(ranks, model_of, case):
    assert_case_equals_reference(ranks, model_of, case)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.5}),
        ("phi", {"tie_word_embeddings": False}),
        ("mixtral", {"router_jitter_noise": 0.1}),
        pytest.param("phimoe", {"input_jitter_noise": 0.1}, marks=pytest.mark.exhaustive),
    ],
)
def test_other_models_get_a_pass_an_episode_and_their_own_kind_of_head(ranks, model_of, architecture, config):
    assert_equals_reference(ranks, model_of(architecture, **config), tile=7)


def _passes(spec, batch):
    """How many forward passes a step makes."""
    trainer = Trainer(spec)
    passes = []

    def count(module, arguments):
        if isinstance(module, torch.nn.Embedding):
            passes.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        trainer.step(batch)
    return len(passes)


@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_mixture_of_experts_is_packed_exactly_and_without_its_routers_own_loss(ranks, model_of, architecture):
    # As some checkpoints ask for it. It would outweigh the policy's loss.
    name = model_of(architecture, output_router_logits=True, router_aux_loss_coef=100.0)
    stats = assert_equals_reference(ranks, name, pack_length=2048)
    assert (stats["learner/computed_tokens"] < 1000) == (architecture != "qwen3_5_moe_text")
    assert ranks(1).run(_passes, spec_of(name, pack_length=2048), batch_of(name, "awkward")) == 1


WINDOWED = [
    ("mistral", {"sliding_window": 16}),
    ("olmo3", {"sliding_window": 16, "num_hidden_layers": 4}),  # The fourth layer has no window.
    ("qwen2", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}),
    ("qwen3", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}),
    ("qwen3_moe", {"sliding_window": 16, "use_sliding_window": True}),
]


@pytest.mark.parametrize(("architecture", "config"), WINDOWED, ids=[name for name, _ in WINDOWED])
def test_a_sliding_window_is_exact_below_a_shared_prefix(ranks, model_of, architecture, config):
    stats = assert_equals_reference(ranks, model_of(architecture, **config))
    assert stats["learner/computed_tokens"] < 1000


def test_a_long_branch_below_a_shared_prefix_is_exact_without_a_mask(ranks, model_of):
    stats = assert_equals_reference(ranks, model_of("llama"), "long", pack_length=2048)
    assert stats["learner/computed_tokens"] < 800


def test_a_gradient_past_the_limit_is_scaled_down_to_it(ranks, model_of):
    batch, _, norm, _ = expected(name := model_of("llama"), "awkward")
    _, weights = ranks(1).run(train, spec_of(name, max_grad_norm=norm / 4), [batch])
    moves = [weights[key] - weight.detach().numpy() for key, weight in plain_model(name).named_parameters()]
    assert np.sqrt(sum(np.square(move).sum() for move in moves)) == pytest.approx(norm / 4, rel=1e-4)


def _largest_tensors(spec, batch):
    """The bytes of the largest tensor that a step makes, and of all that a pass keeps for its backward half."""
    from torch.utils._python_dispatch import TorchDispatchMode

    largest, kept = [0], {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor):
                largest[0] = max(largest[0], result.untyped_storage().nbytes())
            return result

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    trainer = Trainer(spec)
    with Watch(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.step(batch)
    return largest[0], sum(kept.values())


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_memory_grows_neither_with_length_times_vocabulary_nor_with_the_square_of_the_pack(
    ranks, model_of, architecture
):
    name, found = model_of(architecture, vocab_size=4096, hidden_size=32), {}
    for length in (1024, 4096):
        ids = np.random.default_rng(0).integers(0, 4096, (2, length)).astype(np.int32)
        ids[1, : length // 2] = ids[0, : length // 2]
        segments = [Segment(one, np.arange(length) > 0, np.full(length, -8, np.float32), one) for one in ids]
        batch = Batch(1, tuple(Sample(segment, 1.0) for segment in segments))
        found[length] = ranks(1).run(_largest_tensors, spec_of(name, pack_length=2 * length, tile=64), batch)
    whole_logits = 4096 * 4096 * 4
    assert found[4096][0] < whole_logits / 4
    assert found[4096][1] < 4.1 * found[1024][1]


@pytest.mark.slow
def test_settings_that_the_model_cannot_follow_are_refused(ranks, model_of):
    with pytest.raises(RankError, match=r"^BadInputError: learner.lora_modules: lm_head is none .*q_proj"):
        ranks(1).run(train, spec_of(model_of("llama"), lora_rank=2, lora_modules=["lm_head"]), [])


@pytest.mark.parametrize("case", cases_with(ranks=2))
@pytest.mark.slow
def test_two_ranks_give_the_references_loss_and_gradients(ranks, model_of, case):
    assert_case_equals_reference(ranks, model_of, case)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(("architecture", "split"), [("llama", 1), ("qwen3_5_text", 2)])
def test_a_rank_with_nothing_to_train_keeps_in_step(ranks, model_of, architecture, split, stage):
    assert_equals_reference(
        ranks, model_of(architecture), "lopsided", count=2, zero_stage=stage, sequence_parallel=split
    )


def mixture_cases():
    """Each family is split under ZeRO-3. The rest of the product is exhaustive."""
    for architecture, stage, split in itertools.product(MIXTURES, range(4), (1, 2)):
        marks = [] if (stage, split) == (3, 2) else pytest.mark.exhaustive
        yield pytest.param(architecture, stage, split, marks=marks)


@pytest.mark.parametrize(("architecture", "stage", "split"), list(mixture_cases()))
@pytest.mark.slow
def test_two_ranks_give_a_mixture_of_experts_the_references_gradients(ranks, model_of, architecture, stage, split):
    settings = {"count": 2, "zero_stage": stage, "sequence_parallel": split, "gradient_checkpointing": True}
    assert_equals_reference(ranks, model_of(architecture), **settings)


def experts_used(name, sample):
    """Those of the last layer."""
    model = plain_model(name)
    used = set()
    experts = model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: used.update(arguments[1].flatten().tolist()))
    plain_logprobs(model, sample.segment.token_ids[:-1], TEMPERATURE)
    return used


@pytest.mark.parametrize("stage", [pytest.param(stage, marks=pytest.mark.exhaustive) for stage in range(3)] + [3])
@pytest.mark.parametrize("architecture", MIXTURES)
def test_ranks_may_use_different_experts_and_leave_some_unused(ranks, model_of, architecture, stage):
    name = model_of(architecture)
    first, second = (experts_used(name, sample) for sample in batch_of(name, "two_words").samples)
    assert first - second and second - first and len(first | second) < 8
    assert_equals_reference(ranks, name, "two_words", count=2, zero_stage=stage)


def test_a_rank_with_nothing_to_train_keeps_in_step_with_experts(ranks, model_of):
    assert_equals_reference(ranks, model_of("glm4_moe"), "lopsided", count=2, zero_stage=3)


def test_a_sliding_window_reaches_into_another_ranks_rows(ranks, model_of):
    assert_equals_reference(ranks, model_of("mistral", sliding_window=16), count=2, sequence_parallel=2)


def _train_and_export(spec, batch, folder):
    trainer = Trainer(spec)
    stats = trainer.step(batch)
    trainer.export(folder)
    return stats


def test_glms_routing_bias_stays_in_float32_and_untrained_in_a_bfloat16_model(ranks, model_of, tmp_path):
    batch, total, norm, _ = expected(name := model_of("glm4_moe"), "awkward")
    spec = spec_of(name, model={"dtype": "bfloat16"}, count=2, zero_stage=3, learning_rate=1e-2)
    stats = ranks(2).run(_train_and_export, spec, batch, str(tmp_path))
    assert (stats["loss/total_avg"], stats["optim/grad_norm"]) == pytest.approx((total, norm), rel=0.1, abs=0.01)
    before, after = (plain_model(folder).model.layers[1].mlp.gate for folder in (name, tmp_path))
    assert torch.equal(before.e_score_correction_bias, after.e_score_correction_bias)
    assert (before.weight - after.weight).abs().mean() > 5e-3


def test_ranks_may_outnumber_key_heads(ranks, model_of):
    assert_equals_reference(ranks, model_of("llama", num_key_value_heads=1), count=2, sequence_parallel=2)


@pytest.mark.parametrize(("stage", "offload"), [(1, "optimizer"), (2, "optimizer"), (3, "parameters"), (3, "both")])
def test_offloading_changes_no_gradient(ranks, model_of, stage, offload):
    assert_equals_reference(ranks, model_of("llama"), count=2, zero_stage=stage, offload=offload)


@pytest.mark.parametrize("old", ["engine", "learner"])
@pytest.mark.parametrize(("architecture", "stage", "split"), [("llama", 0, 1), ("qwen3", 2, 1), PRODUCTION])
def test_epochs_of_minibatches_with_a_kl_equal_the_reference(ranks, model_of, architecture, stage, split, old):
    loss = {"beta": 0.5, "epochs": 2, "minibatches": 3, "old_logprobs": old}
    # Qwen3.5's gradients are so steep that longer steps would magnify rounding without bound.
    rate = 2.5e-4 if architecture == "qwen3_5_text" else 0.02
    settings = {"count": 2, "zero_stage": stage, "sequence_parallel": split, "learning_rate": rate}
    assert assert_equals_reference(ranks, model_of(architecture), loss=loss, **settings)["loss/kl_avg"] > 1e-4


def _first_adapters(spec):
    torch.manual_seed(spec.seed)
    from sandloop.actors.learner.scorer import Scorer

    return {name: w.detach().numpy() for name, w in Scorer(spec, None, True).model.named_parameters() if "lora" in name}


def _train_lora_and_export(spec, batches, folder):
    with mock.patch("tests.support.ranks.weights_of", lambda trainer: trainer):
        stats, trainer = train(spec, batches)
    trainer.export(folder)
    return stats, weights_of(trainer), {name: matrix.numpy().copy() for name, matrix in trainer.adapter()}


@pytest.mark.parametrize(
    ("architecture", "stage", "split"),
    [("llama", 0, 1), ("llama", 2, 1), PRODUCTION, ("qwen3_moe", 2, 1), ("qwen3_5_moe_text", 3, 2), ("glm4_moe", 3, 1)],
)
@pytest.mark.slow
def test_lora_trains_as_peft_does_and_is_exported_both_merged_and_apart(
    ranks, model_of, architecture, stage, split, tmp_path
):
    settings = {"count": 2, "zero_stage": stage, "sequence_parallel": split, "gradient_checkpointing": True}
    # As above, a long step would magnify Qwen3.5's rounding.
    rate = 0.02 if architecture.startswith("qwen3_5") else 0.1
    spec = spec_of(name := model_of(architecture), {"beta": 0.5}, lora_rank=4, learning_rate=rate, **settings)
    linear = [key for key, layer in plain_model(name).model.named_modules() if isinstance(layer, torch.nn.Linear)]
    model = peft.get_peft_model(plain_model(name), peft.LoraConfig(r=4, lora_alpha=8, target_modules=linear))
    adapters = {key: torch.tensor(value) for key, value in ranks(2).run(_first_adapters, spec).items()}
    assert not model.base_model.model.load_state_dict(adapters, strict=False).unexpected_keys
    batch, optimizer = batch_of(name, "awkward"), torch.optim.SGD(model.parameters(), rate)
    losses = [reference_step(model, plain_model(name), optimizer, batch, beta=0.5)[0] for _ in range(2)]
    stats, weights, sent = ranks(2).run(_train_lora_and_export, spec, [batch, batch], str(tmp_path))
    assert [one["loss/total_avg"] for one in stats] == pytest.approx(losses, abs=1e-5)
    assert stats[0]["loss/kl_avg"] == 0 < stats[1]["loss/kl_avg"]
    for key, matrix in sent.items():
        theirs = model.base_model.model.get_parameter(key.replace(".weight", ".default.weight")).detach().numpy()
        assert np.abs(matrix - theirs * (2 if "lora_B" in key else 1)).max() < 1e-4 * rate
    assert len(sent) == 2 * len(linear)

    model = model.merge_and_unload()
    merged = model.state_dict()
    assert weights.keys() == dict(model.named_parameters()).keys()
    assert max(np.abs(weights[key] - merged[key].numpy()).max() for key in weights) < 1e-5 * rate
    apart = peft.PeftModel.from_pretrained(plain_model(name), tmp_path / "adapter").merge_and_unload()
    for exported in (plain_model(tmp_path).state_dict(), apart.state_dict()):
        assert max((exported[key] - merged[key]).abs().max() for key in merged) < 1e-5 * rate


@pytest.mark.parametrize("stage", range(4))
def test_bfloat16_follows_the_float32_gradient(ranks, model_of, stage):
    batch, total, norm, weights = expected(name := model_of("qwen3_5_text"), "awkward")
    spec = spec_of(name, model={"dtype": "bfloat16", "fp32_head": True}, count=2, zero_stage=stage, sequence_parallel=2)
    (stats,), ours = ranks(2).run(train, spec, [batch])
    start = {key: weight.detach().bfloat16().float().numpy() for key, weight in plain_model(name).named_parameters()}
    moves = [torch.tensor(np.concatenate([(w[key] - start[key]).ravel() for key in start])) for w in (ours, weights)]
    assert (stats["loss/total_avg"], stats["optim/grad_norm"]) == pytest.approx((total, norm), rel=0.1, abs=0.01)
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


def _with_and_without_a_spoilt_batch(spec, batch, advantage):
    spoilt = Batch(1, (*batch.samples[:-1], Sample(batch.samples[-1].segment, advantage)))
    straight = train(spec, [batch, batch], plain_descent=False)
    return straight, train(spec, [batch, spoilt, batch], plain_descent=False)


def spoilt_batch_cases():
    """With 1e25 only the gradient's norm overflows, and with 1e300 the loss does too."""
    sampled = [(0, "float32", 1e25), (2, "bfloat16", 1e25), (3, "bfloat16", 1e300)]
    for case in itertools.product(range(4), ("float32", "bfloat16"), (1e25, 1e300)):
        stage, _, advantage = case
        if (stage, advantage) != (3, 1e25):  # ZeRO-3 takes the norm in float64, and so clips such a gradient.
            yield pytest.param(*case, marks=[] if case in sampled else pytest.mark.exhaustive)


@pytest.mark.parametrize(("stage", "dtype", "advantage"), list(spoilt_batch_cases()))
def test_a_gradient_that_is_not_finite_leaves_no_trace_in_weights_or_optimiser(
    ranks, model_of, stage, dtype, advantage
):
    name = model_of("llama")
    spec = spec_of(name, model={"dtype": dtype}, count=2, zero_stage=stage, learning_rate=1e-2, max_grad_norm=1)
    batch = Batch(1, batch_of(name, "awkward").samples[:3])
    (_, straight), (stats, weights) = ranks(2).run(_with_and_without_a_spoilt_batch, spec, batch, advantage)
    assert [one.get(SKIPPED_UPDATES) for one in stats] == [None, 1, None]
    assert np.isfinite(list(stats[1].values())).all()
    assert all(np.array_equal(straight[key], weights[key]) for key in straight)


def _as_in_a_run(spec, batch):
    trainer, tokens = Trainer(spec), np.arange(8, dtype=np.int32)
    for _ in range(3):
        trainer.step(batch)
        sent = weights_of(trainer)
        trainer.score(tokens, np.arange(8), tokens)
    return sent, weights_of(trainer)


def test_sharded_weights_can_be_exported_after_the_syncs_check(ranks, model_of):
    spec = spec_of(name := model_of("qwen3_5_text"), count=2, zero_stage=3, learning_rate=1e-3)
    sent, exported = ranks(2).run(_as_in_a_run, spec, batch_of(name, "awkward"))
    assert all(np.array_equal(sent[key], exported[key]) for key in sent)


def _score(spec, tokens, sources):
    return Trainer(spec).score(tokens, sources, tokens[sources + 1])


def test_bfloat16_keeps_far_positions_apart_and_a_float32_head_its_logits(ranks, model_of):
    name = model_of("llama", initializer_range=0.2)
    tokens, sources = np.random.default_rng(0).integers(0, 256, 3001).astype(np.int32), np.arange(2900, 3000)
    with torch.no_grad():
        same_type = plain_logprobs(plain_model(name, torch.bfloat16), tokens, TEMPERATURE)[sources].numpy()
    errors = {}
    for exact in (False, True):
        spec = spec_of(name, model={"dtype": "bfloat16", "fp32_head": exact}, count=2, zero_stage=3)
        errors[exact] = np.abs(ranks(2).run(_score, spec, tokens, sources) - same_type).mean()
    # Rotary frequencies that were rounded with the weights would be off by 1 or so.
    assert errors[False] < 1e-3 < errors[True] < 0.05


@pytest.mark.slow
def test_a_split_that_the_model_cannot_follow_is_refused(ranks, model_of):
    name = model_of("llama", num_attention_heads=1, num_key_value_heads=1)
    with pytest.raises(RankError, match=r"^BadInputError: learner.sequence_parallel: 2 does not divide"):
        ranks(2).run(train, spec_of(name, count=2, sequence_parallel=2), [])


@pytest.mark.slow
def test_a_mixture_with_another_kind_of_attention_is_not_split(ranks, model_of):
    name = model_of("gpt_oss", num_local_experts=4)
    with pytest.raises(RankError, match=r"^BadInputError: learner.sequence_parallel: this gpt_oss .* set it to 1"):
        ranks(2).run(train, spec_of(name, count=2, sequence_parallel=2), [])


def _with_other_kernels_on_the_second_rank(spec):
    """As on a node with another kind of GPU."""
    if torch.distributed.get_rank() == 1:
        kernels.attention_kernel = lambda *_: FLASH_VARLEN
    Trainer(spec)


@pytest.mark.slow
def test_ranks_with_unlike_kernels_are_refused(ranks, model_of):
    with pytest.raises(RankError, match=r"^BadInputError: learner: rank 0 .*'sdpa'.* rank 1 .*'flash_varlen'"):
        ranks(2).run(_with_other_kernels_on_the_second_rank, spec_of(model_of("llama"), count=2))


def three_rank_cases():
    """Each stage runs with one architecture. The rest of the product is exhaustive."""
    sampled = [("llama", 0), ("qwen3", 1), ("llama", 2), ("qwen3_5_text", 3)]
    for case in itertools.product(ARCHITECTURES, range(4)):
        yield pytest.param(*case, marks=pytest.mark.slow if case in sampled else pytest.mark.exhaustive)


@pytest.mark.parametrize(("architecture", "stage"), list(three_rank_cases()))
def test_three_ranks_share_the_work_unevenly(ranks, model_of, architecture, stage):
    assert_equals_reference(ranks, model_of(architecture), count=3, zero_stage=stage, tile=7)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "split"), [("awkward", 2), ("lopsided", 2), ("awkward", 4)])
@pytest.mark.parametrize(
    "architecture", ["qwen3", "qwen3_5_text", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in MIXTURES)]
)
def test_four_ranks_split_sequences_and_the_batch_at_once(ranks, model_of, architecture, kind, split):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8} if architecture.startswith("qwen3_5") else {}
    settings = {"count": 4, "zero_stage": 3, "sequence_parallel": split, "gradient_checkpointing": True}
    assert_equals_reference(ranks, model_of(architecture, **heads), kind, **settings)
