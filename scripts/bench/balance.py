"""How evenly the 9B recipe's episodes fill its engines, and how often a group's prompt is computed for that.

The real scheduler, rollout core, pool and balance run in virtual time, through the tests' simulation. Workers, engines
and the learner are made up. An episode's turns and tokens come from its seed, so both ways get the same ones.

It simulates 40 steps with 512 slots, 16 engines and groups of 32. Episodes have log-normal lengths (median 14 turns, at
most 64), and half of that variance is their task's. The figures are means over the run, without its drain. The engines
are equally fast at any load and their caches never fill, so this does not show what balance gains in time.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import statistics
import sys
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from sandloop.actors.engines.host import EngineReport
from sandloop.actors.records import Assignment
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.support.simulation import Simulation  # noqa: E402

RECIPE = tomllib.loads((ROOT / "launch/configs/tmax-9b-dppo.toml").read_text())
PROMPT_TOKENS = 1500
MEDIAN_TURNS = 14
MEDIAN_REPLY_TOKENS = 350
MEDIAN_OUTPUT_TOKENS = 250
TOKENS_A_SECOND = 50
CREATE_SECONDS = 5.3
CALL_SECONDS = 1.05
SAMPLE_EVERY = 10


class Recipe(Simulation):
    """Keeps books of its own on where each episode runs, and how long its context is."""

    def __init__(self, path: Path, steps: int, seed: int, by_group: bool) -> None:
        settings = {f"grpo.{name}": value for name, value in RECIPE["grpo"].items()}
        settings |= {"pool.size": RECIPE["pool"]["size"], "engine.count": RECIPE["engine"]["count"], "run.steps": steps}
        super().__init__(path, self._episode_of, tasks=2000, settings=settings)
        self._seed = seed
        self._by_group = by_group
        self._engines = range(self.config.engine.count)
        self._engine_of_group: dict[str, int] = {}
        self._contexts: list[dict[str, int]] = [{} for _ in self._engines]
        self.engines_of_group: defaultdict[str, set[int]] = defaultdict(set)
        self.samples: list[tuple[list[int], list[int]]] = []
        """The tokens and the episodes on each engine."""
        self.new_tokens = 0
        """Of prompts after the first, what no cache can hold yet."""

    async def _episode_of(self, task: int, assignment: Assignment) -> None:
        """Half of the spread in turns is the task's, so a group's episodes are long or short together."""
        engine = self._engine_of_group[assignment.group_id] if self._by_group else assignment.engine
        self.engines_of_group[assignment.group_id].add(engine)
        draw = random.Random(f"{self._seed}/{assignment.seed}")
        median = MEDIAN_TURNS * random.Random(f"{self._seed}/task {task}").lognormvariate(0, 0.55)
        turns = min(math.ceil(median * draw.lognormvariate(0, 0.55)), RECIPE["env"]["max_turns"])
        contexts = self._contexts[engine]
        name = assignment.episode_id
        contexts[name] = PROMPT_TOKENS
        try:
            await asyncio.sleep(CREATE_SECONDS)
            for _ in range(turns):
                reply = min(MEDIAN_REPLY_TOKENS * draw.lognormvariate(0, 0.9), RECIPE["rollout"]["turn_tokens"])
                output = round(MEDIAN_OUTPUT_TOKENS * draw.lognormvariate(0, 1))
                await asyncio.sleep(reply / TOKENS_A_SECOND + CALL_SECONDS)
                if contexts[name] + reply + output > RECIPE["rollout"]["max_tokens"]:
                    break
                contexts[name] += round(reply) + output
                self.new_tokens += output
                self.make_progress(assignment)
        finally:
            del contexts[name]

    def _tie_groups_to_engines(self, core: Any) -> None:
        """The baseline: as a group is ordered, all of it is given to the engine with the fewest groups."""
        start = core.start
        groups: Counter[int] = Counter()

        def start_on_an_engine(order: Order, receive: Callable[[FinishedGroup], None], kept: Any = None) -> None:
            engine = min(self._engines, key=groups.__getitem__)
            self._engine_of_group[order.group_id] = engine
            groups[engine] += 1

            def finish(group: FinishedGroup) -> None:
                groups[engine] -= 1
                receive(group)

            start(order, finish, kept)

        core.start = start_on_an_engine

    async def _follow(self, engine: int) -> None:
        async def exchange(_ended: Sequence[str]) -> EngineReport:
            await asyncio.sleep(2)  # Four times as seldom as a real engine reports, which saves the simulation time.
            return EngineReport({name: (PROMPT_TOKENS, tokens) for name, tokens in self._contexts[engine].items()})

        await self.engines.traffic.follow(engine, exchange)

    async def _sample(self) -> None:
        """Until the scheduler has ordered its last groups, after which the pool only drains."""
        while len(self.step_times) < self.config.run.steps - self.config.grpo.async_steps:
            await asyncio.sleep(SAMPLE_EVERY)
            if self.running:
                tokens = [sum(contexts.values()) for contexts in self._contexts]
                self.samples.append((tokens, [len(contexts) for contexts in self._contexts]))

    @contextlib.asynccontextmanager
    async def core(self, folder: Any) -> AsyncIterator[Any]:
        async with super().core(folder) as core:
            tasks = [asyncio.create_task(self._sample())]
            if self._by_group:
                self._tie_groups_to_engines(core)
            else:
                tasks += [asyncio.create_task(self._follow(engine)) for engine in self._engines]
            try:
                yield core
            finally:
                for task in tasks:
                    task.cancel()


def summary(run: Recipe) -> dict[str, Any]:
    by_tokens = [max(tokens) / statistics.fmean(tokens) for tokens, _ in run.samples]
    by_episodes = [max(episodes) / statistics.fmean(episodes) for _, episodes in run.samples]
    prefills = sum(map(len, run.engines_of_group.values()))
    groups = len(run.engines_of_group)
    least = groups * PROMPT_TOKENS + run.new_tokens
    return {
        "fullest_over_mean": round(statistics.fmean(by_tokens), 3),
        "its_95th_percentile": round(sorted(by_tokens)[int(0.95 * len(by_tokens))], 3),
        "by_episodes": round(statistics.fmean(by_episodes), 3),
        "usual_episodes_on_an_engine": [
            statistics.median_low(pick(episodes) for _, episodes in run.samples) for pick in (min, max)
        ],
        "episodes": len(run.played),
        "prefills_of_a_groups_prompt": round(prefills / groups, 2),
        "prompt_tokens_over_the_least": round(1 + (prefills - groups) * PROMPT_TOKENS / least, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learner-seconds", type=float, default=60, help="that a step takes")
    parser.add_argument("--seed", type=int, default=0)
    sizes = parser.parse_args()
    for name, by_group in (("a group to an engine", True), ("by tokens", False)):
        with tempfile.TemporaryDirectory() as folder:
            run = Recipe(Path(folder), sizes.steps, sizes.seed, by_group)
            run.train(sizes.learner_seconds, give_up_after=1e6)
        print(json.dumps({name: summary(run)}), flush=True)


if __name__ == "__main__":
    main()
