"""One row of metrics for each step, under grpo_fast's names, so that existing dashboards work.

Step 0 is the first evaluation. `env/<env>/recovered` also counts episodes that went on after `sandbox.lifetime`, and
agents that went on after stopping short. `learner/optimizer_s` is the part of `time/training` that went to clipping and
applying the gradient.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sandloop.actors.records import Blame, Episode, Outcome
from sandloop.orchestrator.store.episodes import Fate, StoredEpisode
from sandloop.orchestrator.store.journal import FORMAT
from sandloop.orchestrator.telemetry.bottleneck import WORDS, limiting_stage
from sandloop.orchestrator.telemetry.reward_parts import PartMetrics, mean_parts
from sandloop.orchestrator.telemetry.watchdog import Watchdog

Row = dict[str, float]
Sink = Callable[[Row], None]


class MeasuredPool(Protocol):
    """What the metrics read of an `EnvironmentPool`."""

    name: str

    def stats(self) -> Row: ...


@dataclass
class Tally:
    """Counts of what happened to groups since the batch before, whether they were trained or not."""

    fates: Counter[Fate] = field(default_factory=Counter)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    group_means: list[float] = field(default_factory=list)
    group_parts: list[Row] = field(default_factory=list)
    """For each of `group_means`, the means of its rewards' parts."""
    commands: int = 0
    failed_commands: int = 0
    excluded: int = 0
    deaths: int = 0
    recovered: int = 0
    restarted: int = 0
    stage_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    by_environment: "defaultdict[str, Tally]" = field(default_factory=lambda: defaultdict(Tally))

    def add(self, environment: str, group: Sequence[Episode]) -> None:
        self._add(group)
        self.by_environment[environment]._add(group)

    def split_off(self, taken: int, waiting: int) -> "Tally":
        """The next batch's tally. It takes the newest means, as many as belong to groups that are still waiting.

        Otherwise a step whose groups all finished early would have no point on the learning curve. They are chosen by
        their time, and not by their fate, so that each point has its share of filtered groups.
        """
        kept = len(self.group_means) - len(self.group_means) * waiting // (taken + waiting)
        later = Tally(group_means=self.group_means[kept:], group_parts=self.group_parts[kept:])
        del self.group_means[kept:]
        del self.group_parts[kept:]
        for name, own in self.by_environment.items():
            later.by_environment[name] = own.split_off(taken, waiting)
        return later

    def _add(self, group: Sequence[Episode]) -> None:
        rewards = [episode.reward for episode in group if episode.reward is not None]
        if rewards:
            self.group_means.append(sum(rewards) / len(rewards))
            self.group_parts.append(mean_parts(episode.reward_parts for episode in group))
        for episode in group:
            self.outcomes[episode.outcome] += 1
            self.deaths += episode.deaths
            if episode.excluded:
                self.excluded += 1
            elif episode.restarts:
                self.restarted += 1
            elif episode.recoveries:
                self.recovered += 1
            for stage, seconds in episode.stage_seconds.items():
                self.stage_seconds[stage] += seconds
            self.commands += len(episode.turns)
            self.failed_commands += sum(turn.timed_out or turn.exit_code is None for turn in episode.turns)


class Metrics:
    """Makes each step's row, and sends it to the sinks: the run folder, the terminal and wandb."""

    def __init__(
        self, pools: Mapping[str, MeasuredPool], of_fleet: Callable[[], Row], watchdog: Watchdog, sinks: Sequence[Sink]
    ) -> None:
        """`pools` is by `Task.environment`. `of_fleet` gives the cost and the engines' figures, once a step."""
        self._pools = pools
        self._parts = {environment: PartMetrics(pool.name) for environment, pool in pools.items()}
        self._of_fleet = of_fleet
        self._watchdog = watchdog
        self._sinks = sinks
        self._episodes = 0
        self._step_began = time.monotonic()
        self.steps_with_signal = 0

    def state(self) -> dict[str, int]:
        return {"episodes": self._episodes, "steps_with_signal": self.steps_with_signal}

    def restore(self, state: Mapping[str, int]) -> None:
        self._episodes = state["episodes"]
        self.steps_with_signal = state["steps_with_signal"]

    def restart_clock(self) -> None:
        """The time until now belongs to no step."""
        self._watchdog.take_seconds()
        self._step_began = time.monotonic()

    def publish(self, step: int, trained: Sequence[StoredEpisode], tally: Tally, stats: Row) -> None:
        """`stats` are what the learners, the weight sync and the evaluation have measured."""
        self._episodes += len(trained)
        if any(one.advantage for one in trained):
            self.steps_with_signal += 1
        row = _episode_metrics(step, [one.episode for one in trained])
        row |= stats
        row |= _tally_metrics(tally)
        row["episode"] = self._episodes
        row |= self._of_fleet()
        row |= self._time_metrics(tally)
        for environment, pool in self._pools.items():
            row |= _pool_metrics(tally.by_environment[environment], pool)
            row |= self._parts[environment].row(tally.by_environment[environment].group_parts)
        self.send(step, row)

    def send(self, step: int, row: Row) -> None:
        for sink in self._sinks:
            sink({"training_step": step, **row, "format": FORMAT})

    def _time_metrics(self, tally: Tally) -> Row:
        seconds = self._watchdog.take_seconds()
        began = self._step_began
        self._step_began = time.monotonic()
        stale = tally.fates[Fate.STALE]
        stage = limiting_stage(
            busy=seconds["train"] + seconds["weight_sync"],
            idle=seconds["rollouts"],
            stale_share=stale / max(len(tally.group_means), stale, 1),
            episode_seconds=tally.stage_seconds,
        )
        return {
            "time/total": self._step_began - began,
            "time/training": seconds["train"],
            "time/weight_sync": seconds["weight_sync"],
            "time/trainer_idle_waiting_for_inference": seconds["rollouts"],
            "time/eval": seconds["eval"],
            "time/saving": seconds["export"] + seconds["checkpoint"],
            **{f"limited_by/{name}": int(name == stage) for name in WORDS},
        }


def _means(columns: Mapping[str, Iterable[float]]) -> Row:
    """A mean of nothing is left out."""
    lists = {name: list(values) for name, values in columns.items()}
    return {name: statistics.fmean(values) for name, values in lists.items() if values}


def _episode_metrics(step: int, episodes: Sequence[Episode]) -> Row:
    oldest_versions = [episode.oldest_version for episode in episodes]
    return _means(
        {
            "scores": (episode.reward or 0.0 for episode in episodes),
            "val/sequence_lengths": (episode.sampled_tokens for episode in episodes),
            "val/stop_rate": (not episode.truncated for episode in episodes),
            "val/non_submitting_completion_fraction": (
                episode.outcome is not Outcome.SUBMITTED for episode in episodes
            ),
            "val/staleness": (step - 1 - version for version in oldest_versions if version is not None),
        }
    )


def _tally_metrics(tally: Tally) -> Row:
    infra = sum(count for outcome, count in tally.outcomes.items() if outcome.blame is Blame.INFRA)
    return {
        "stale_results_dropped": tally.fates[Fate.STALE],
        "batch/filtered_prompts": tally.fates[Fate.FILTERED],
        "batch/excluded_prompts": tally.fates[Fate.EXCLUDED],
        "batch/excluded_episodes": tally.excluded,
        "val/infra_failed_count": infra,
        "val/infra_failed_rate": infra / max(tally.outcomes.total(), 1),
        **_means({"val/avg_group_performance_pre_filter": tally.group_means}),
    }


def _pool_metrics(tally: Tally, pool: MeasuredPool) -> Row:
    env = pool.name
    outcomes = [outcome for outcome in Outcome if outcome is not Outcome.CANCELLED]
    return {
        **{f"pool/{env}/{name}": value for name, value in pool.stats().items()},
        f"env/{env}/trained_groups": tally.fates[Fate.TRAINED],
        f"env/{env}/sandbox_died": tally.deaths,
        f"env/{env}/recovered": tally.recovered,
        f"env/{env}/restarted": tally.restarted,
        f"env/{env}/oom_killed": tally.outcomes[Outcome.MEMORY_LIMIT],
        f"tools/{env}/failure_rate": tally.failed_commands / max(tally.commands, 1),
        **{f"env/{env}/outcome/{outcome}": tally.outcomes[outcome] for outcome in outcomes},
        **_means({f"env/{env}/scores": tally.group_means}),
    }
