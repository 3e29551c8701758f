"""Long-tailed episodes through the real scheduler and pool, on real local sandboxes with production's latencies.

The learner is a sleep. Each episode's length comes from its seed, so every case draws the same lengths.

There are 128 slots and 4 s of thinking. Lengths are log-normal (median 5 turns, at most 32). A step is 8 groups of 4,
and the learner takes 6 s. There are 28 steps at `async_steps = 12`, so no group can reach the default bound on
staleness. The rate is taken from step 5 to step 22, without the ramp and the drain. Those steps' episodes are not quite
of the run's mean length, so it can pass the pool's bound.
"""

import argparse
import asyncio
import json
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from load import EXCLUSION_ONLY, Latencies, add_latency_flags

from sandloop.actors.envs.bash_tool import SUBMIT_MARKER
from sandloop.actors.records import Episode, File, Task
from sandloop.orchestrator.algorithms.advantages import Grpo
from sandloop.orchestrator.config import Config, load_config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.config.ray_environment import prepare_ray_environment
from sandloop.orchestrator.rollouts.sampler import ShuffledPasses
from sandloop.orchestrator.store.run_folder import open_run_folder

MAX_TURNS = 32
# The natural logarithm of an episode's turns.
LENGTHS = statistics.NormalDist(math.log(5), 0.8)


def goes_past(turns: int) -> float:
    return 1 - LENGTHS.cdf(math.log(turns + 0.5)) if turns else 1.0


def script() -> list[list[str]]:
    """At each turn, a hundred replies to draw from, of which those submit that give the distribution."""
    step = "```bash\necho step >> turns\n```"
    submit = f"```bash\necho {SUBMIT_MARKER}\n```"
    ending = [round(100 * (1 - goes_past(turn + 1) / goes_past(turn))) for turn in range(MAX_TURNS)]
    return [[submit] * count + [step] * (100 - count) for count in ending]


def mean_life(share: float, latencies: Latencies, think: float) -> float:
    """That at which this share of episodes lose their first sandbox."""
    chances = {turns: goes_past(turns - 1) - goes_past(turns) for turns in range(1, MAX_TURNS + 1)}
    exposed = {turns: latencies.episode_seconds(turns, think) - latencies.create for turns in chances}

    def dying(life: float) -> float:
        return sum(chance * (1 - math.exp(-exposed[turns] / life)) for turns, chance in chances.items())

    return min(range(10, 1000), key=lambda life: abs(dying(life) - share))


@dataclass(frozen=True)
class Step:
    """What one step trained on, and the pool at its end."""

    episodes: list[Episode]
    since_start: float
    slots_in_use: int


async def run(config: Config, learner_seconds: float) -> list[Step]:
    from sandloop.orchestrator.cluster.fleet import running_fleet
    from sandloop.orchestrator.cluster.weight_sync import SharedWeights
    from sandloop.orchestrator.rollouts.core import RolloutCore
    from sandloop.orchestrator.telemetry.watchdog import Watchdog
    from sandloop.orchestrator.training.batches import BatchFeed

    test = File(b'echo 1 > "$SANDLOOP_VERIFIER/reward.txt"')
    task = Task("task", "terminal", ({"role": "user", "content": "Go."},), {"tests/test.sh": test})
    plan = Plan(config, [task], [])
    steps = []
    with tempfile.TemporaryDirectory() as path, open_run_folder(Path(path), config) as folder:
        watchdog = Watchdog(config.watchdog, folder.journal.emit)
        async with running_fleet(replace(plan, train_tasks=[]), folder, watchdog) as fleet:
            core = RolloutCore(fleet.pools, Grpo(), folder.journal, seed=0)
            began = time.monotonic()
            async with BatchFeed(plan, core, ShuffledPasses([task], {}, seed=0), folder) as feed:
                for step in range(1, config.run.steps + 1):
                    batch = await feed.next_batch()
                    await asyncio.sleep(learner_seconds)
                    feed.mark_trained(batch)
                    await fleet.engines.sync(SharedWeights([], step, timeout=60))
                    feed.advance(step)
                    in_use = fleet.pools.by_environment[""].stats()["in_use"]
                    steps.append(Step([one.episode for one in batch.episodes], time.monotonic() - began, in_use))
    return steps


def summary(steps: list[Step], config: Config, latencies: Latencies, learner_seconds: float) -> dict[str, Any]:
    trained = [episode for step in steps for episode in step.episodes]
    turns = statistics.fmean(len(episode.turns) for episode in trained)
    batch = config.grpo.prompts_per_step * config.grpo.samples_per_prompt
    first = 0
    last = len(steps) - 1
    if config.grpo.async_steps:
        # From the step at which the first wave's last group can have ended, to the last with new groups still starting.
        first = config.pool.size // batch
        last -= config.grpo.async_steps // 2
    pool_bound = 3600 * config.pool.size / latencies.episode_seconds(turns, config.engine.latency) / batch
    return {
        "trained_episodes": len(trained),
        "of_them_lost_a_sandbox": sum(episode.deaths > 0 for episode in trained),
        "mean_turns": turns,
        "steps_an_hour": 3600 * (last - first) / (steps[last].since_start - steps[first].since_start),
        "bound": min(pool_bound, 3600 / learner_seconds),
        "step_times": [round(step.since_start) for step in steps],
        "slots_in_use": [step.slots_in_use for step in steps],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slots", type=int, default=128)
    parser.add_argument("--think", type=float, default=4, help="seconds that a reply takes")
    parser.add_argument("--groups", type=int, default=8, help="in a step")
    parser.add_argument("--samples", type=int, default=4, help="in a group")
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--async-steps", type=int, default=12)
    parser.add_argument("--learner-seconds", type=float, default=6, help="that a step's sleep takes")
    add_latency_flags(parser)
    sizes = parser.parse_args()
    latencies = Latencies(sizes.create_latency, sizes.call_latency)
    usual = latencies.settings() | {
        "pool.size": sizes.slots,
        "run.steps": sizes.steps,
        "env.kind": "terminal",
        "env.max_turns": MAX_TURNS,
        "engine.kind": "scripted",
        "engine.script": script(),
        "engine.latency": sizes.think,
        "grpo.prompts_per_step": sizes.groups,
        "grpo.samples_per_prompt": sizes.samples,
        "grpo.async_steps": sizes.async_steps,
        "grpo.active_sampling": False,
        "grpo.max_idle_steps": 1000,
    }
    dying = {"sandbox.faults.mean_life": mean_life(0.3, latencies, sizes.think)}
    cases = {
        "no faults": {},
        "recovery": dying,
        "exclusion only": dying | EXCLUSION_ONLY,
        "async_steps 0": {"grpo.async_steps": 0, "run.steps": 3},
    }
    prepare_ray_environment()
    from sandloop.orchestrator.cluster.ray_session import ray_session

    with ray_session():
        for name, settings in cases.items():
            config = load_config(None, usual | settings)
            steps = asyncio.run(run(config, sizes.learner_seconds))
            print(json.dumps({name: summary(steps, config, latencies, sizes.learner_seconds)}), flush=True)


if __name__ == "__main__":
    main()
