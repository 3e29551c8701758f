"""What the engine samples is what the learner has, in bfloat16."""

import asyncio
import importlib.util
import pkgutil
import re
from dataclasses import replace

import numpy as np
import pytest

from sandloop.actors.engines.protocol import Engine, Request
from sandloop.actors.errors import DriftError
from sandloop.actors.records import Batch, Sample, Segment
from sandloop.orchestrator.cluster.weight_sync import WeightSync
from tests.support.engines import OpenVllm
from tests.support.learning import TEMPERATURE, awkward_batch
from tests.support.models import plain_model, save_tiny_model, save_tiny_multimodal_model, with_torchvision
from tests.support.syncing import synced

pytestmark = pytest.mark.slow
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed")
PLANTING = {
    "kind": "tests.support.engines:OpenVllm",
    "weight_sync": "nccl",
    "options": {"worker_cls": "tests.support.stale.Worker"},
}
TEXTS = np.random.default_rng(0).integers(0, 256, (20, 26)).astype(np.int32)
ENDS = np.arange(2, 26)
PROMPTS = [text[:end] for text in TEXTS for end in ENDS]


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def model_and_env(folder, architecture, **config):
    env = {"WIRE_FUSE": str(folder / "fuse")}
    if architecture.startswith("qwen3_5"):
        env["PYTHONPATH"] = with_torchvision(folder)
        return save_tiny_multimodal_model(folder / "model", architecture), env
    return save_tiny_model(folder / "model", architecture, **config), env


async def in_worker(run, method, *arguments):
    return await run.engines.actors[0].call(OpenVllm.in_worker, method, *arguments)


async def named_by_the_check(weights, run):
    with pytest.raises(DriftError, match="engine 0 does not compute with") as caught:
        await run.engines.sync(weights)
    return re.search(r"the learner's (.*)\. Its episodes", str(caught.value))[1].split(", ")


async def draw(run, version):
    """One token after each prompt, with the same seeds each time."""
    requests = [Request(ids, 1, TEMPERATURE, seed=n, cache_version=version) for n, ids in enumerate(PROMPTS)]
    replies = await asyncio.gather(*(run.engines.actors[0].call(Engine.generate, request) for request in requests))
    assert {int(reply.versions[0]) for reply in replies} == {version}
    return np.array([reply.token_ids[0] for reply in replies]), np.array([reply.logprobs[0] for reply in replies])


async def score(run, tokens):
    rows = zip(TEXTS, tokens.reshape(len(TEXTS), -1), strict=True)
    return np.concatenate([await run.learners.score(text, ENDS - 1, targets) for text, targets in rows])


async def share_of_five_small_steps(run):
    """How far the engine's log-probabilities of the rewarded tokens have moved, over how far the learner's have."""
    tokens, engine_before = await draw(run, 0)
    learner_before = await score(run, tokens)
    samples = []
    for prompt, token, logprob in zip(PROMPTS, tokens, engine_before, strict=True):
        ids = np.append(prompt, token).astype(np.int32)
        mask = np.arange(len(ids)) == len(prompt)
        samples.append(Sample(Segment(ids, mask, (mask * logprob).astype(np.float32), np.zeros_like(ids)), 1))
    for step in range(1, 6):
        await run.learners.step(Batch(step, tuple(samples)))
        assert (await run.engines.sync(run.weights)).failed == {}
    again, engine_after = await draw(run, 5)
    learner_after = await score(run, tokens)
    same = again == tokens
    assert same.mean() > 0.5
    moves = [np.mean((engine_after - engine_before)[same]), np.mean((learner_after - learner_before)[same])]
    print(f"The engine moved by {moves[0]:.4f} and the learner by {moves[1]:.4f}, over {same.sum()} tokens.")
    return moves[0] / moves[1]


@needs_vllm
@pytest.mark.parametrize("architecture", ["qwen3", *exhaustive("qwen3_moe", "glm4_moe", "qwen3_5", "qwen3_5_moe")])
async def test_vllm_follows_five_small_lora_steps_and_a_stale_matrix_stops_the_run(
    ray_cluster, tmp_path, architecture, caplog
):
    # Every token takes every expert. Where rounding changes a token's experts, it moves by more than five steps do.
    routing = {"num_experts_per_tok": 8} if architecture in ("qwen3_moe", "glm4_moe") else {}
    name, env = model_and_env(tmp_path, architecture, **routing)
    # A merge loses a quarter or more of these steps. At a low rank they would be lost in a tiny model's noise.
    learner = {"lora_rank": 100, "lora_alpha": 250, "learning_rate": 2e-5}
    async with synced(name, PLANTING, learner, dtype="bfloat16", env=env) as run:
        await run.engines.sync(run.weights)
        places = await in_worker(run, "note_old_values")
        assert 0.9 < await share_of_five_small_steps(run) < 1.1
        sent = [name for bucket in await run.learners.publish_weights(True) for name in await bucket]
        assert all(".lora_" in name for name in sent)
        assert "cannot read back" not in caplog.text

        for place in places:
            if ".1." in place and "lora_" in place:
                await in_worker(run, "plant", place)
                (wrong,) = await named_by_the_check(run.weights, run)
                assert f".lora_{'A' if 'lora_a' in place else 'B'}." in wrong


@needs_vllm
@pytest.mark.parametrize("architecture", ["glm4_moe", *exhaustive("qwen3_moe", "qwen3_5_moe", "qwen3", "qwen3_5")])
async def test_each_stale_tensor_in_vllm_stops_the_run_on_either_path(ray_cluster, tmp_path, architecture, caplog):
    name, env = model_and_env(tmp_path, architecture)
    async with synced(name, PLANTING, dtype="bfloat16", env=env) as run:
        await run.learners.actors[0]._actor.__ray_call__.remote(pkgutil.resolve_name("tests.support.wire:install"))
        spec = run.engines.spec
        by_store = replace(spec, settings=spec.settings.model_copy(update={"weight_sync": "object_store"}))
        paths = [run.weights, WeightSync(run.learners, by_store, run.vocabulary)]
        places = await in_worker(run, "note_old_values")
        await run.learners.step(awkward_batch(plain_model(name), 1))
        everything = {name for bucket in await run.learners.publish_weights() for name in await bucket}

        for weights in paths:
            await in_worker(run, "plant", None)
            delivery = await run.engines.sync(weights)
            assert delivery.failed == {} and delivery.drift < 0.1
            for place in places:
                await in_worker(run, "plant", place)
                wrong = await named_by_the_check(weights, run)
                assert len(wrong) <= 3 and set(wrong) <= everything
                assert all(re.findall(r"\.\d+\.", one) == re.findall(r"\.\d+\.", place) for one in wrong)
            if "moe" in architecture:
                await in_worker(run, "plant", "experts left unpacked")
                assert all(".experts." in one for one in await named_by_the_check(weights, run))
        assert "cannot read back" not in caplog.text
