"""Prints a learner's tokens a second and model FLOPs utilisation, with random weights and Qwen3.5's kinds of layer.

It uses every GPU of this node. With none, it runs a tiny model on the CPU, where there is no peak to compare with.
Each step has new lengths, as in a real run, since a kernel may pay for each new shape. The last step repeats the
lengths of the one before, so the difference between the two is that cost.
"""

import argparse
import asyncio
import tempfile

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.records import Batch, Sample, Segment
from sandloop.orchestrator.config.ray_environment import prepare_ray_environment

# About 1.9 billion parameters, so that one GPU holds the optimiser too.
LARGE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "vocab_size": 248_320}
LARGE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
TINY = LARGE | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 1024}
TINY |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# Each step's name, and the seed of its lengths. The first compiles kernels and allocates the optimiser's state.
STEPS = [("warm-up", 0), ("new lengths", 1), ("new lengths", 2), ("new lengths", 3), ("the same lengths", 3)]


def varied_lengths(seed: int, packs: int, longest: int) -> list[int]:
    """From an eighth of `longest` up to it, until they would fill so many packs."""
    random = np.random.default_rng(seed)
    lengths: list[int] = []
    while sum(lengths) < packs * longest:
        lengths.append(int(random.integers(max(2, longest // 8), longest + 1)))
    return lengths


def batch_of(step: int, lengths: list[int]) -> Batch:
    """About half of each episode is trained, in turns of 256 tokens that end with the episode."""
    random = np.random.default_rng(step)
    samples = []
    for length in lengths:
        ids = random.integers(0, 1024, length).astype(np.int32)
        mask = np.arange(length)[::-1] % 512 < 256
        mask[0] = False
        samples.append(Sample(Segment(ids, mask, np.full(length, -12, np.float32), np.zeros_like(ids)), 1.0))
    return Batch(step, tuple(samples))


async def measure(name: str, gpus: int, length: int, split: int) -> None:
    prepare_ray_environment()
    from sandloop.orchestrator.cluster.learner_group import LearnerGroup
    from sandloop.orchestrator.cluster.ray_session import ray_session

    count = max(gpus, 1)
    hardware = Hardware("cuda" if gpus else "cpu", count)
    settings = LearnerSettings(count=count, sequence_parallel=split, pack_length=length, gradient_checkpointing=True)
    spec = LearnerSpec(settings, LossSettings(loss="dppo"), ModelSettings(name=name, fp32_head=True), hardware, 1.0)
    with ray_session():
        learners = LearnerGroup(spec, lambda _: {"num_cpus": 0, "num_gpus": min(gpus, 1)})
        await learners.start()
        for step, (kind, seed) in enumerate(STEPS, 1):
            stats = await learners.step(batch_of(step, varied_lengths(seed, 4 * count // split, length)))
            used = f"{stats['learner/mfu']:.1%}" if "learner/mfu" in stats else "unknown on this device"
            speed = f"{stats['learner/tokens_per_s']:,.0f} tokens a second, {stats['learner/tflops']:.3g} TFLOPs a rank"
            print(f"step {step}, {kind}: {speed}, model FLOPs utilisation {used}")
        await learners.close()


def main() -> None:
    found = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, in place of the random one")
    parser.add_argument("--tokens", type=int, default=32_768 if found else 1024, help="in the longest episode")
    parser.add_argument("--sequence-parallel", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model:
            config = AutoConfig.for_model("qwen3_5_text", tie_word_embeddings=True, **LARGE if found else TINY)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        asyncio.run(measure(arguments.model or folder, found, arguments.tokens, arguments.sequence_parallel))


if __name__ == "__main__":
    main()
