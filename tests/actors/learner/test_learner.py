"""Real DeepSpeed actors against a reference that takes no shortcut."""

import asyncio
import contextlib

import numpy as np
import pytest
import ray
import torch

from actors.errors import LearnerLostError
from actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from actors.modeling.settings import Hardware, ModelSettings
from actors.modeling.weights import tensors_in
from actors.records import Batch, Sample, Segment
from orchestrator.cluster.learner_group import LearnerGroup
from tests.support.models import plain_logprobs, plain_model, save_tiny_model

TEMPERATURE, LEARNING_RATE = 0.7, 1e-3


def reference_step(model, start, optimizer, batch, beta):
    total, tokens = 0, sum(sample.segment.loss_mask.sum() for sample in batch.samples)
    for sample in batch.samples:
        ids, mask, advantage = sample.segment.token_ids, sample.segment.loss_mask[1:], sample.advantage
        new, frozen = (
            plain_logprobs(model, ids, TEMPERATURE)[mask],
            plain_logprobs(start, ids, TEMPERATURE)[mask].detach(),
        )
        ratio = (new - torch.tensor(sample.segment.logprobs[1:][mask])).exp()
        policy = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.272))
        total = total + (policy + beta * ((frozen - new).exp() - 1 + new - frozen)).sum() / tokens
    total.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step(), optimizer.zero_grad()
    return total.item(), norm.item()


def awkward_batch(model, step):
    """Shared prefixes, duplicates with other advantages, a prefix of another sample, no advantage, many lengths."""
    draw = np.random.default_rng(step)
    system, samples = draw.integers(0, 256, 20), []
    for _ in range(3):
        prompt = np.concatenate([system, draw.integers(0, 256, draw.integers(2, 9))])
        replies = [draw.integers(0, 256, length) for length in (1, 9, 30, 150)]
        replies += [replies[1], replies[2][:12], np.concatenate([replies[2][:5], replies[1]])]
        for reply, advantage in zip(replies, (1.5, -1, 0.5, -0.25, 0.75, 0, -2), strict=True):
            ids = np.concatenate([prompt, reply]).astype(np.int32)
            mask = np.concatenate([np.zeros(len(prompt), bool), np.arange(len(reply)) % 7 < 4])
            with torch.no_grad():
                exact = np.concatenate([[0], plain_logprobs(model, ids, TEMPERATURE).numpy()])
            sampled = ((exact + draw.choice([-0.5, -0.1, 0, 0.1, 0.5], len(ids))) * mask).astype(np.float32)
            samples.append(Sample(Segment(ids, mask, sampled, np.zeros(len(ids), np.int32)), advantage))
    return Batch(step, tuple(samples))


@contextlib.asynccontextmanager
async def learners(name, beta=0.0, **settings):
    learner = LearnerSettings(learning_rate=LEARNING_RATE, **{"pack_length": 200} | settings)
    spec = LearnerSpec(learner, LossSettings(beta=beta), ModelSettings(name=name), Hardware(sharing=2), TEMPERATURE)
    group = LearnerGroup(spec, num_cpus=0)
    try:
        await group.start()
        yield group
    finally:
        await group.close()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "beta", "settings"),
    [
        ("llama", 0.0, {"count": 1}),
        ("llama", 0.0, {"count": 2}),
        ("qwen3", 0.5, {"count": 2, "zero_stage": 3, "gradient_checkpointing": True}),
        slow("llama", 0.5, {"count": 2, "zero_stage": 2}),
        slow("llama", 0.0, {"count": 2, "zero_stage": 1, "share_prefixes": False}),
        slow("qwen3_5_text", 0.5, {"count": 1}),
    ],
    ids=str,
)
async def test_steps_equal_the_reference(ray_cluster, tmp_path, architecture, beta, settings):
    name = save_tiny_model(tmp_path / "model", architecture, attention_dropout=0.3)
    model, start = plain_model(name), plain_model(name)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    async with learners(name, beta, **settings) as group:
        for step in (1, 2, 3):
            batch = awkward_batch(model, step)
            # One sample leaves the second rank with nothing to do.
            batch = Batch(step, batch.samples[3:4]) if step == 3 else batch
            stats = await group.step(batch)
            loss, norm = reference_step(model, start, optimizer, batch, beta)
            assert stats["loss/total_avg"] == pytest.approx(loss, abs=1e-5)
            assert stats["optim/grad_norm"] == pytest.approx(norm, rel=1e-4)
            assert stats["policy/clipfrac_avg"] > 0 and (stats["loss/kl_avg"] > 1e-6) == (beta > 0 and step > 1)
            weights = dict(tensors_in(ray.get((await group.current_weights())[0])))
            ours, theirs = (torch.cat([w[name].flatten() for name in weights]) for w in (weights, model.state_dict()))
            # AdamW moves a weight by the learning rate even for a gradient that is all rounding, so allow a few such.
            assert ((ours - theirs).abs() > LEARNING_RATE / 100).float().mean() < 1e-3
        await group.export(tmp_path / "export")
    exported = plain_model(tmp_path / "export").state_dict()
    assert all(torch.equal(exported[name], weight) for name, weight in weights.items())


@pytest.mark.parametrize(
    "settings", [{"count": 1}, slow({"count": 2, "zero_stage": 2}), slow({"count": 2, "zero_stage": 3})], ids=str
)
async def test_new_learners_go_on_from_a_checkpoint_exactly_as_the_old_would(
    ray_cluster, tiny_model, tmp_path, settings
):
    batches = [awkward_batch(plain_model(tiny_model), step) for step in (1, 2)]

    async def second_step(group):
        stats = await group.step(batches[1])
        return stats, torch.cat([w.flatten() for _, w in tensors_in(ray.get((await group.current_weights())[0]))])

    # With the KL, which must go on being taken against the starting model.
    async with learners(tiny_model, 0.5, **settings) as group:
        await group.step(batches[0])
        await group.save(tmp_path)
        expected = await second_step(group)
    async with learners(tiny_model, 0.5, **settings) as group:
        await group.load(tmp_path, 1)
        stats, weights = await second_step(group)
    assert stats == expected[0] and torch.equal(weights, expected[1])


async def test_a_dead_rank_raises_at_once_and_does_not_leave_the_driver_waiting(ray_cluster, tiny_model):
    async with learners(tiny_model, count=2, zero_stage=3) as group:
        group.actors[1].kill()
        with pytest.raises(LearnerLostError, match="learner 1"):
            await asyncio.wait_for(group.current_weights(), 120)
        assert not group.sound
