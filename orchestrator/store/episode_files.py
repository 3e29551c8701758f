"""Episodes as Parquet: a row for each segment, and one row for an episode that has none."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from sandloop.actors.records import Episode, GraderLog, Message, Outcome, ReplySpan, Segment, Turn
from sandloop.orchestrator.store.journal import FORMAT
from sandloop.orchestrator.store.writer import whole_file

_ARRAYS = ("token_ids", "loss_mask", "logprobs", "versions")
_COUNTS = ("deaths", "recoveries", "restarts")
# Rows are converted this many tokens at a time. That bounds the memory, and how long one call holds the GIL.
_TOKENS_A_GROUP = 1 << 19
_ROWS_A_GROUP = 256


class Fate(StrEnum):
    """What the run did with a group."""

    TRAINED = "trained"
    FILTERED = "filtered"
    """Its rewards were all equal."""
    STALE = "stale"
    EXCLUDED = "excluded"
    """Fewer than two of its episodes survived."""
    SKIPPED = "skipped"
    """Its batch had a reward that nothing should be trained on."""
    UNUSED = "unused"
    """The run ended first."""
    EVALUATED = "evaluated"
    SERVED = "served"
    """It went to a client of `sandloop serve`."""


@dataclass(frozen=True, slots=True)
class StoredEpisode:
    """An episode with what the run made of it. Only a trained one has an advantage."""

    episode: Episode
    fate: Fate
    advantage: float | None = None
    turn_advantages: tuple[float, ...] = ()
    """One for each turn, if they differ. `advantage` is then their mean over the trained tokens."""


def _schema() -> Any:
    import pyarrow as pa

    text = pa.string()
    number = pa.float64()
    message = pa.struct({"role": text, "content": text, "extra": text})
    turn = pa.struct({"command": text, "observation": text, "exit_code": pa.int32(), "timed_out": pa.bool_()})
    columns = dict.fromkeys(
        ("episode_id", "task_id", "group_id", "fate", "outcome", "blame", "detail", "image"), text
    ) | {
        "reward": number,
        "advantage": number,
        "seconds": number,
        "turns": pa.list_(turn),
        "grader_output": text,
        "grader_exit_code": pa.int32(),
        "segment": pa.int32(),
        "messages": pa.list_(message),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "truncated": pa.bool_(),
        **dict.fromkeys(_COUNTS, pa.int32()),
        "call_seconds": pa.list_(number),
        "stage_seconds": pa.map_(text, number),
        "reward_parts": pa.map_(text, number),
        "turn_rewards": pa.list_(number),
        "turn_advantages": pa.list_(number),
        "tools": text,
        "replies": pa.list_(pa.struct(dict.fromkeys(("turn", "start", "end"), pa.int32()))),
    }
    return pa.schema(columns, metadata={"sandloop_format": str(FORMAT)})


def storable(value: Any) -> Any:
    """JSON lets a lone surrogate into a string, and Parquet does not."""
    if isinstance(value, str):
        return str(value).encode(errors="replace").decode()
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    return [storable(item) for item in value] if isinstance(value, list) else value


def _message(message: Message) -> dict[str, Any]:
    plain = {key: message[key] for key in ("role", "content") if isinstance(message.get(key), str)}
    extra = {key: value for key, value in message.items() if key not in plain}
    return plain | {"extra": json.dumps(extra, default=repr) if extra else None}


def _turn(turn: Turn) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in ("command", "observation", "exit_code", "timed_out")}


def _rows(stored: StoredEpisode) -> Iterator[dict[str, Any]]:
    episode = stored.episode
    common = {
        "episode_id": episode.id,
        "task_id": episode.task_id,
        "group_id": episode.group_id,
        "fate": stored.fate,
        "outcome": episode.outcome,
        "blame": episode.blame,
        "detail": episode.detail,
        "image": episode.image,
        "reward": episode.reward,
        "advantage": stored.advantage,
        "seconds": episode.seconds,
        "turns": [_turn(turn) for turn in episode.turns],
        "grader_output": episode.grader.output,
        "grader_exit_code": episode.grader.exit_code,
        "truncated": episode.truncated,
        **{name: getattr(episode, name) for name in _COUNTS},
        "call_seconds": episode.call_seconds,
        "stage_seconds": dict(episode.stage_seconds),
        "reward_parts": dict(episode.reward_parts),
        "turn_rewards": episode.turn_rewards,
        "turn_advantages": stored.turn_advantages,
    }
    for index, segment in enumerate(episode.segments or (Segment.empty(),)):
        arrays = {name: getattr(segment, name) for name in _ARRAYS}
        own = {
            "segment": index,
            "messages": list(map(_message, segment.messages)),
            "tools": json.dumps(segment.tools, default=repr) if segment.tools else None,
            "replies": list(map(asdict, segment.replies)),
        }
        yield storable(common | own) | arrays


def _row_groups(episodes: Sequence[StoredEpisode]) -> Iterator[list[dict[str, Any]]]:
    group = []
    tokens = 0
    for stored in episodes:
        for row in _rows(stored):
            group.append(row)
            tokens += len(row["token_ids"])
            if tokens >= _TOKENS_A_GROUP or len(group) >= _ROWS_A_GROUP:
                yield group
                group = []
                tokens = 0
    if group:
        yield group


def _column(field: Any, values: list[Any]) -> Any:
    import pyarrow as pa

    if field.name not in _ARRAYS:
        return pa.array(values, field.type)
    # Given a list of arrays, Arrow would go through them item by item, and hold the GIL.
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(np.concatenate(values), field.type.value_type), field.type)


def write_episodes(path: Path, episodes: Sequence[StoredEpisode]) -> None:
    """Blocks. The file appears only once it is whole, and on the disk."""
    import pyarrow
    import pyarrow.parquet

    schema = _schema()
    # Log-probabilities hardly ever repeat, so a dictionary makes the file a fifth larger, and twice as slow to write.
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with whole_file(path) as file, pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
        for rows in _row_groups(episodes):
            columns = [_column(field, [row[field.name] for row in rows]) for field in schema]
            writer.write_table(pyarrow.Table.from_arrays(columns, schema=schema))


def read_episodes(path: Path) -> list[StoredEpisode]:
    """Blocks. In their order, and as they were written, but for what `storable` and JSON cannot hold."""
    import pyarrow.parquet

    episodes: list[list[dict[str, Any]]] = []
    with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            for number, row in enumerate(table.drop_columns(list(_ARRAYS)).to_pylist()):
                for name in _ARRAYS:
                    row[name] = table[name][number].values.to_numpy(zero_copy_only=False, writable=True)
                if row["segment"] == 0:
                    episodes.append([])
                episodes[-1].append(row)
    return [_stored_episode(rows) for rows in episodes]


def read_message(stored: dict[str, Any]) -> Message:
    """One item of the column `messages`, as it was before it was stored."""
    plain = {key: stored[key] for key in ("role", "content") if stored[key] is not None}
    return plain | dict(json.loads(stored["extra"] or "{}"))


def _segment(row: dict[str, Any]) -> Segment:
    return Segment(
        row["token_ids"],
        row["loss_mask"],
        row["logprobs"],
        row["versions"],
        tuple(map(read_message, row["messages"])),
        tools=tuple(json.loads(row.get("tools") or "[]")),
        replies=tuple(ReplySpan(**reply) for reply in row.get("replies", ())),
    )


def _stored_episode(rows: list[dict[str, Any]]) -> StoredEpisode:
    """Older files lack the columns that are read with a default."""
    row = rows[0]
    has_no_segment = len(rows) == 1 and not len(row["token_ids"]) and not row["messages"]
    episode = Episode(
        row["episode_id"],
        row["task_id"],
        row["group_id"],
        Outcome(row["outcome"]),
        row["reward"],
        reward_parts=dict(row.get("reward_parts", ())),
        turn_rewards=tuple(row.get("turn_rewards", ())),
        detail=row["detail"],
        segments=() if has_no_segment else tuple(map(_segment, rows)),
        turns=tuple(Turn(**turn) for turn in row["turns"]),
        grader=GraderLog(row["grader_output"], row["grader_exit_code"]),
        image=row["image"],
        truncated=row.get("truncated", False),
        seconds=row["seconds"],
        deaths=row.get("deaths", 0),
        recoveries=row.get("recoveries", 0),
        restarts=row.get("restarts", 0),
        call_seconds=tuple(row.get("call_seconds", ())),
        stage_seconds=dict(row.get("stage_seconds", ())),
    )
    return StoredEpisode(episode, Fate(row["fate"]), row["advantage"], tuple(row.get("turn_advantages", ())))
