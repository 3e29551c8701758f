"""Writes an export. It appears only once it is whole, and replaces nothing but an earlier export."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.ops.export.atif import trajectories
from sandloop.orchestrator.ops.export.choosing import Choice, Chosen, chosen_episodes
from sandloop.orchestrator.ops.export.conversations import Conversation, conversations_of
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.store.writer import disk_error, whole_file

Format = Literal["chat", "atif"]

# How each format's files begin.
_CHAT_START = b'{"run": '
_ATIF_START = b'{\n "schema_version": "ATIF'
_EARLY_BYTES = 2 << 20
_MAX_MOVED = 32
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.-]")


@dataclass
class Exported:
    """What an export holds, and what it leaves out."""

    path: str
    episodes: int = 0
    conversations: int = 0
    """Rows, or trajectories: one for each segment."""
    by_model: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    """Episodes, by the reason."""
    malformed: int = 0
    """Conversations with a call that stays text."""
    without_tools: int = 0
    """Conversations that call tools whose schemas the run did not store."""

    def left_out_in_words(self) -> str:
        return ", ".join(f"{count} {why}" for why, count in self.left_out.most_common() if count)


def export(runs: Sequence[SavedRun], choice: Choice, form: Format, output: Path, force: bool = False) -> Exported:
    """Chat rows go in a file, and ATIF in a folder. It holds one episode in memory at a time."""
    exported = Exported(str(output))
    output = output.resolve()
    _refuse_to_replace(output, form, force)
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write = _write_chat if form == "chat" else _write_atif
        write(partial, _episodes(runs, choice, exported))
        if not exported.episodes:
            others = exported.left_out_in_words()
            where = ", ".join(str(run.path) for run in runs)
            raise BadInputError(f"No episode is chosen: {others}." if others else f"{where}: it has no episodes yet.")
        _refuse_to_replace(output, form, force)
        if output.is_dir():
            shutil.rmtree(output)
        partial.replace(output)
    except OSError as error:
        error.filename = exported.path
        raise disk_error(output, error) from None
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        elif partial.exists():
            partial.unlink()
    return exported


def _starts_with(path: Path, start: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _refuse_to_replace(output: Path, form: Format, force: bool) -> None:
    if not output.exists():
        return
    if form == "chat":
        is_empty = output.is_file() and not output.stat().st_size
        is_an_export = _starts_with(output, _CHAT_START)
    else:
        is_empty = output.is_dir() and not any(output.iterdir())
        is_an_export = output.is_dir() and all(_starts_with(path, _ATIF_START) for path in output.iterdir())
    if is_empty:
        return
    if not is_an_export:
        kind = "file of chat rows" if form == "chat" else "folder of trajectories"
        raise BadInputError(
            f"--output: {output} exists and is no exported {kind}, so it is not replaced. Name another."
        )
    if not force:
        raise BadInputError(f"--output: {output} holds an earlier export. Name another, or replace it with --force.")


@dataclass(frozen=True)
class _Episode:
    chosen: Chosen
    conversations: list[Conversation]
    facts: dict[str, Any]


def _episodes(runs: Sequence[SavedRun], choice: Choice, exported: Exported) -> Iterator[_Episode]:
    for run in runs:
        for chosen in chosen_episodes(run, choice, exported.left_out):
            model = chosen.owner.model
            conversations = conversations_of(chosen)
            exported.episodes += 1
            exported.by_model[model] += 1
            exported.conversations += len(conversations)
            exported.malformed += sum(one.malformed for one in conversations)
            exported.without_tools += sum(one.lacks_tools for one in conversations)
            facts = {"run": str(run.path), "model": model, "source": chosen.source, "step": chosen.step}
            if chosen.step is None:
                facts["client"] = chosen.owner.client
            facts |= {name: chosen.rows[0][name] for name in ("episode_id", "task_id", "outcome", "reward")}
            yield _Episode(chosen, conversations, facts)


def _as_json(value: Any, indent: int | None = None) -> bytes:
    return f"{json.dumps(value, ensure_ascii=False, indent=indent)}\n".encode(errors="replace")


def _chat_rows(episodes: Iterator[_Episode]) -> Iterator[dict[str, Any]]:
    for episode in episodes:
        for number, conversation in enumerate(episode.conversations):
            messages = [{key: one[key] for key in one if key != "usage"} for one in conversation.messages]
            own = {"segment": number, "malformed": conversation.malformed}
            yield episode.facts | own | {"messages": messages, "tools": conversation.tools}


def _shapes_in(row: dict[str, Any]) -> set[object]:
    """All by which the type of one of its columns can differ from another row's."""
    of_messages = {(*message, type(message["content"])) for message in row["messages"]}
    return {*of_messages, hash(json.dumps(row["tools"])), type(row["reward"]), type(row["step"])}


def _write_chat(path: Path, episodes: Iterator[_Episode]) -> None:
    """`datasets` takes the columns' types from a file's first 10 MB, and fails at a later row of another shape.

    So the first row of each shape goes to the front, if it would come too late.
    """
    seen: set[object] = set()
    to_the_front: list[bytes] = []
    with path.open("wb") as file:
        for row in _chat_rows(episodes):
            shapes = _shapes_in(row)
            if not shapes <= seen and file.tell() > _EARLY_BYTES and len(to_the_front) < _MAX_MOVED:
                to_the_front.append(_as_json(row))
            else:
                file.write(_as_json(row))
            seen |= shapes
    if to_the_front:
        with path.open("rb") as others, whole_file(path) as file:
            file.writelines(to_the_front)
            shutil.copyfileobj(others, file)


def _write_atif(folder: Path, episodes: Iterator[_Episode]) -> None:
    folder.mkdir()
    times_used: Counter[str] = Counter()
    for episode in episodes:
        first = episode.chosen.rows[0]
        name = _UNFIT_FOR_A_NAME.sub("_", first["episode_id"]).lstrip(".")
        times_used[name] += 1
        if times_used[name] > 1:  # Each run numbers its episodes from the start.
            name = f"{name}+{times_used[name]}"
        facts = episode.facts | {"reward_parts": dict(first.get("reward_parts") or ())}
        for file_name, trajectory in trajectories(name, episode.conversations, first["turns"], facts):
            (folder / file_name).write_bytes(_as_json(trajectory, indent=1))
