"""Times the `transformers` engine beside transformers' own continuous batching, on steps of the quick start.

The gain comes from long shared prompts and short replies, and shrinks as replies grow.
"""

import argparse
import asyncio
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.engines.transformers import TransformersEngine
from sandloop.actors.modeling.settings import Hardware
from sandloop.actors.tokens.template import ChatTemplate
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.tasks.loading import load_tasks

CONFIG = load_config("quickstart")
Prompt = list[int]


async def ours(sizes: argparse.Namespace) -> tuple[float, list[list[Prompt]]]:
    """The seconds that a step takes, and the prompts of each step."""
    engine = TransformersEngine(EngineSpec(CONFIG.engine, CONFIG.model, Hardware(), CONFIG.rollout.max_tokens))
    template = ChatTemplate(await engine.start())
    tasks = load_tasks(CONFIG.tasks)[: sizes.steps * sizes.prompts]
    prompts = [template.opening(task.messages, None) for task in tasks]
    steps = [prompts[start : start + sizes.prompts] * sizes.samples for start in range(0, len(prompts), sizes.prompts)]
    temperature = CONFIG.rollout.temperature
    began = time.perf_counter()
    for version, step in enumerate(steps):
        requests = [
            Request(np.array(prompt, np.int32), sizes.tokens, temperature, seed=seed, cache_version=version)
            for seed, prompt in enumerate(step)
        ]
        await asyncio.gather(*map(engine.generate, requests))
    return (time.perf_counter() - began) / sizes.steps, steps


def theirs(steps: list[list[Prompt]], sizes: argparse.Namespace) -> float:
    """At its best: small pages, the prompts cached before their groups start, and a cache that is never cleared."""
    model = AutoModelForCausalLM.from_pretrained(CONFIG.model.name, dtype=torch.float32)
    manager = model.init_continuous_batching(
        GenerationConfig(do_sample=True, temperature=CONFIG.rollout.temperature, top_k=0, eos_token_id=2),
        ContinuousBatchingConfig(page_size=16, num_blocks=2048, max_batch_tokens=512, return_logprobs=True),
    )
    manager.start()
    began = time.perf_counter()
    for step in steps:
        for prompts, tokens in ((step[:1], 1), (step[1 : sizes.prompts], 1), (step, sizes.tokens)):
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=tokens)
            for _ in prompts:
                manager.get_result(timeout=600)
    seconds = (time.perf_counter() - began) / sizes.steps
    manager.stop()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--samples", type=int, default=8, help="of a prompt")
    parser.add_argument("--tokens", type=int, default=10, help="in a reply, at most")
    sizes = parser.parse_args()
    our_seconds, steps = asyncio.run(ours(sizes))
    their_seconds = theirs(steps, sizes)
    ratio = their_seconds / our_seconds
    print(f"ours {our_seconds:.1f} s a step, transformers' {their_seconds:.1f} s: {ratio:.1f} times")


if __name__ == "__main__":
    main()
