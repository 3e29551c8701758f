"""Times a learner step on the first batch of a run, with prefixes shared and not.

The gain comes from long shared prompts and short replies, and shrinks as replies grow.
"""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet

from sandloop.actors.learner.settings import LearnerSpec
from sandloop.actors.modeling.settings import Hardware
from sandloop.actors.records import Batch, Sample, Segment
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.ray_environment import prepare_ray_environment

COLUMNS = {"token_ids": np.int32, "loss_mask": bool, "logprobs": np.float32, "versions": np.int32}


def first_batch(run: Path, episodes: int | None) -> Batch:
    samples = []
    for row in pyarrow.parquet.read_table(run / "episodes" / "step-000001.parquet").to_pylist()[:episodes]:
        segment = Segment(**{name: np.array(row[name], kind) for name, kind in COLUMNS.items()})
        samples.append(Sample(segment, row["advantage"]))
    return Batch(1, tuple(samples))


async def measure(run: Path, batch: Batch) -> None:
    prepare_ray_environment()
    from sandloop.orchestrator.cluster.learner_group import LearnerGroup
    from sandloop.orchestrator.cluster.ray_session import ray_session

    config = load_config(run / "config.toml")
    seconds = {}
    with ray_session():
        for share in (True, False):
            settings = config.learner.model_copy(update={"share_prefixes": share})
            spec = LearnerSpec(
                settings, config.grpo.loss_settings(), config.model, Hardware(), config.rollout.temperature
            )
            learners = LearnerGroup(spec, lambda _: {"num_cpus": 0})
            await learners.start()
            await learners.step(batch)  # The first step allocates the optimiser's state.
            began = time.perf_counter()
            stats = await learners.step(batch)
            seconds[share] = time.perf_counter() - began
            print(f"share_prefixes={share}: {stats['learner/computed_tokens']:.0f} tokens, {seconds[share]:.1f} s")
            await learners.close()
    print(f"{seconds[False] / seconds[True]:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("--episodes", type=int, help="take only the first of the batch")
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.run, first_batch(arguments.run, arguments.episodes)))


if __name__ == "__main__":
    main()
