"""Which stage limits a step. Pure."""

from collections.abc import Mapping

WORDS = {
    "pool_size": "the pool's size",
    "images": "building and pulling images",
    "creates": "creating sandboxes",
    "commands": "sandbox commands",
    "engines": "the engines",
    "cache": "the size of the engines' cache",
    "learner": "the learner",
    "staleness": "staleness",
}
PHASES = {
    "time/trainer_idle_waiting_for_inference": "waiting for rollouts",
    "time/training": "training",
    "time/weight_sync": "weight sync",
    "time/eval": "evaluation",
    "time/saving": "saving",
}
_MANY_STALE = 0.25


def limiting_stage(busy: float, idle: float, stale_share: float, episode_seconds: Mapping[str, float]) -> str:
    """`busy` and `idle` are the learner's seconds. `episode_seconds` is where the step's episodes spent theirs."""
    if busy >= idle or not episode_seconds:
        return "learner"
    return "staleness" if stale_share >= _MANY_STALE else max(episode_seconds, key=episode_seconds.__getitem__)
