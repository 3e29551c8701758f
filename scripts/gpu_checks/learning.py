"""Stage 5: the `transformers` engine samples, the learner trains, the weights go back, and the reward must rise.

Each of two prompts asks for tokens from one half of the vocabulary, and a reply earns the share of its tokens that are.
A policy that ignores its prompt earns at most 0.5.
"""

import asyncio
import statistics
from typing import Any

import numpy as np

from gpu_checks.check import Check
from gpu_checks.device import join_alone, learner_spec
from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.settings import AdapterSpec, EngineSettings, EngineSpec
from sandloop.actors.engines.transformers import TransformersEngine
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.modeling.weights import into_buckets
from sandloop.actors.records import Batch, Episode, Outcome, Sample, Segment
from sandloop.orchestrator.algorithms.advantages import Grpo
from tests.support.models import save_tiny_model

_CASES = {"whole model": {"learning_rate": 3e-3}, "LoRA": {"learning_rate": 1e-2, "lora_rank": 8}}
_PROMPTS = (np.array([40, 41, 42, 43], np.int32), np.array([200, 201, 202, 203], np.int32))
_GROUP_SIZE = 32
_REPLY_TOKENS = 4
_MAX_STEPS = 60
_STEPS_AVERAGED = 3
_WANTED_REWARD = 0.8
_MAX_LOGPROB_GAP = 0.1


def run(check: Check) -> None:
    # LoRA leaves the head as it is, so that must be able to give large logits. A tied one would echo the prompt.
    model = save_tiny_model(check.folder / "model", "qwen3", head_dim=64, tie_word_embeddings=False)
    join_alone(check.device)
    for case, settings in _CASES.items():
        with check.case(case):
            asyncio.run(_learn(check, model, settings))


async def _learn(check: Check, model: str, settings: dict[str, Any]) -> None:
    spec = learner_spec(check.device, model, **settings)
    adapter = AdapterSpec(spec.settings.lora_rank) if spec.settings.lora_rank else None
    engine_settings = EngineSettings(cache_size=64 << 20)
    engine = TransformersEngine(
        EngineSpec(engine_settings, spec.model, spec.hardware, max_tokens=64, adapter=adapter, follows_learner=True)
    )
    await engine.start()
    trainer = Trainer(spec)
    rewards = []
    gaps = []
    for step in range(1, _MAX_STEPS + 1):
        groups = await asyncio.gather(*(_group(engine, half, step) for half in (0, 1)))
        samples = [
            Sample(episode.segments[0], advantage)
            for group in groups
            for episode, advantage in zip(group, Grpo().advantages(group), strict=True)
        ]
        stats = trainer.step(Batch(step, tuple(samples)))
        if adapter:
            await engine.load_adapter(list(into_buckets(trainer.adapter())), step)
        else:
            await engine.load_weights(list(into_buckets(trainer.tensors())), step)

        rewards.append(statistics.mean(episode.reward for group in groups for episode in group))
        gaps.append(stats.get("debug/vllm_vs_local_logprob_diff_mean", 0.0))
        reward = statistics.mean(rewards[-_STEPS_AVERAGED:])
        gap = float(np.max(gaps))
        check.record(steps=step, first_reward=rewards[0], last_reward=reward, logprob_gap=gap, rewards=rewards)
        if reward >= _WANTED_REWARD or not gap < _MAX_LOGPROB_GAP:
            break
    unlike = await _unlike_tensors(trainer, engine, merged=not adapter)
    await engine.close()
    check.require(not unlike, f"{len(unlike)} of the engine's tensors are not the learner's: {', '.join(unlike[:2])}")
    check.require(reward >= _WANTED_REWARD, f"the reward went from {rewards[0]:.2f} to {reward:.2f} in {step} steps")
    check.require(gap < _MAX_LOGPROB_GAP, f"the engine's log-probabilities were {gap:.2g} from the learner's")


async def _unlike_tensors(trainer: Trainer, engine: TransformersEngine, merged: bool) -> list[str]:
    """By the digests that a run compares after each sync."""
    ours = trainer.digests(merged)
    theirs = await engine.weight_digests({name: (dtype, shape) for name, (dtype, shape, _) in ours.items()})
    return [name for name, (_, _, digest) in ours.items() if theirs.get(name) != digest]


async def _group(engine: TransformersEngine, half: int, step: int) -> list[Episode]:
    seeds = np.random.default_rng([step, half]).integers(0, 2**31, _GROUP_SIZE).tolist()
    return await asyncio.gather(*(_episode(engine, half, step, seed) for seed in seeds))


async def _episode(engine: TransformersEngine, half: int, step: int, seed: int) -> Episode:
    prompt = _PROMPTS[half]
    reply = await engine.generate(Request(prompt, _REPLY_TOKENS, seed=seed, cache_version=step - 1))
    before = (len(prompt), 0)
    segment = Segment(
        token_ids=np.concatenate([prompt, reply.token_ids]),
        loss_mask=np.pad(np.ones(len(reply.token_ids), bool), before),
        logprobs=np.pad(reply.logprobs, before),
        versions=np.pad(reply.versions, before, constant_values=-1),
    )
    reward = float(np.mean(reply.token_ids // 128 == half))
    return Episode(str(seed), str(half), f"{step}-{half}", Outcome.SUBMITTED, reward, segments=(segment,))
