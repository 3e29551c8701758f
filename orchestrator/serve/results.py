"""A rollout that has ended, as the JSON that its client gets."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sandloop.actors.records import GraderLog, Segment, Turn
from sandloop.orchestrator.store.episode_files import StoredEpisode, storable
from sandloop.orchestrator.wire import EpisodeResult, Rollout, SegmentResult


def encoded(rollout: Rollout, episodes: Sequence[StoredEpisode]) -> bytes:
    return rollout.model_copy(update={"episodes": list(map(_episode, episodes))}).model_dump_json().encode()


def _episode(stored: StoredEpisode) -> EpisodeResult:
    episode = stored.episode
    turns = [
        Turn(storable(turn.command), storable(turn.observation), turn.exit_code, turn.timed_out)
        for turn in episode.turns
    ]
    return EpisodeResult(
        id=episode.id,
        group_id=episode.group_id,
        reward=episode.reward,
        outcome=episode.outcome,
        blame=episode.blame,
        detail=storable(episode.detail),
        advantage=stored.advantage,
        turn_advantages=list(stored.turn_advantages),
        reward_parts={storable(name): value for name, value in episode.reward_parts.items()},
        turn_rewards=list(episode.turn_rewards),
        segments=list(map(_segment, episode.segments)),
        turns=turns,
        grader=GraderLog(storable(episode.grader.output), episode.grader.exit_code),
        truncated=episode.truncated,
        seconds=episode.seconds,
        deaths=episode.deaths,
        recoveries=episode.recoveries,
        restarts=episode.restarts,
        stage_seconds=dict(episode.stage_seconds),
    )


def _segment(segment: Segment) -> SegmentResult:
    """Not validated: the arrays have their types already, and that would take as long as writing them."""
    return SegmentResult.model_construct(
        token_ids=segment.token_ids.tolist(),
        loss_mask=segment.loss_mask.tolist(),
        logprobs=segment.logprobs.tolist(),
        versions=segment.versions.tolist(),
        messages=_as_json(segment.messages),
        tools=_as_json(segment.tools),
        replies=list(segment.replies),
    )


def _as_json(mappings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A user's rollout may put any object in a message, and a model any half of a character."""
    text = json.dumps(list(map(dict, mappings)), default=repr, skipkeys=True, ensure_ascii=False)
    return list(json.loads(text.encode(errors="replace")))
