"""What both trainers are given, and what is measured of either."""

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sandloop.orchestrator.config import Config, load_config
from sandloop.orchestrator.config.plan import Plan, plan_training

CASES = ("quickstart", "long")

# Active sampling would give sandloop more episodes a step than TRL gets.
_BOTH = {"grpo.active_sampling": "false"}
_LONG = {
    "env.kind": "reply",
    "eval.every": "0",
    "env.reward": "trl_race.checksum:reward",
    "rollout.temperature": "1",
    "rollout.turn_tokens": "128",
    "grpo.prompts_per_step": "2",
    "grpo.samples_per_prompt": "4",
    "learner.share_prefixes": "false",
    # Random rewards at the quick start's rate would soon change how long the replies are.
    "learner.learning_rate": "1e-6",
}
_HEROES = ("Pirates", "Robots", "Foxes", "Miners", "Twins", "Monks", "Sailors", "Dragons")
_PLACES = ("Mars", "Rome", "winter", "space", "Egypt", "town", "Japan", "exile")


@dataclass(frozen=True)
class Race:
    """The quick start with `overrides` on top."""

    overrides: dict[str, str]
    seed: int

    @cached_property
    def plan(self) -> Plan:
        return plan_training(load_config("quickstart", self.overrides))

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def batch(self) -> int:
        return self.config.grpo.prompts_per_step * self.config.grpo.samples_per_prompt


def make_race(case: str, overrides: dict[str, str], seed: int, folder: Path) -> Race:
    if case == "quickstart":
        return Race(_BOTH | overrides, seed)
    # A system message takes the place of the template's own, which is long and would be common to all prompts.
    conversations = [
        [{"role": "system", "content": f"{hero} in {place}."}, {"role": "user", "content": "Write a long story."}]
        for place in _PLACES
        for hero in _HEROES
    ]
    rows = folder / "stories.jsonl"
    rows.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return Race(_BOTH | _LONG | {"tasks.path": str(rows)} | overrides, seed)


@dataclass(frozen=True)
class Step:
    """One step of either trainer."""

    seconds: float
    phases: dict[str, float]
    """The parts of `seconds`."""
    episodes: int
    tokens: dict[str, float]
    """Those `sampled`, those of them that were `trained` with a gradient, and all that the model `read` to train."""
    cpu_seconds: dict[str, float] = field(default_factory=dict)


def mean_step(steps: Sequence[Step], batch: int) -> dict[str, object]:
    """For a batch of episodes: TRL's asynchronous trainer fills a step by tokens, with more or fewer of them."""
    scale = batch / statistics.fmean(step.episodes for step in steps)

    def means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
        return {name: round(scale * statistics.fmean(row.get(name, 0) for row in rows), 2) for name in rows[-1]}

    return {
        "step_s": scale * statistics.fmean(step.seconds for step in steps),
        "each_step_s": [round(step.seconds, 1) for step in steps],
        "phase_s": means([step.phases for step in steps]),
        "cpu_s": means([step.cpu_seconds for step in steps]),
        "tokens": means([step.tokens for step in steps]),
    }


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
