"""Codex gives a random id to each command that it leaves running, and to each subagent. Pure.

A replay draws other ids. The model goes on using those that it was first told, so they are translated both ways.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sandloop.actors.records import Message
from sandloop.actors.tokens.generate import Reply

_ID = re.compile(r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+)\b")
# Where an id is given out. Both stand before anything that a command has printed.
_GIVEN = re.compile(
    r'\AChunk ID: \w+\nWall time: .*\nProcess running with session ID (\d+)|\A\{"agent_id":"([0-9a-f-]{36})"'
)
# Where Codex speaks of one again. Elsewhere, the same number is a command's output.
_MENTION = re.compile(
    r"(?:Process running with session ID|Unknown process id) \d+"
    r"|\A<command_sessions>[^<]*"
    r'|(?:"(?:agent_id|agent_path|submission_id)":|"status":\{|\},)"[0-9a-f-]{36}"'
)
_NICKNAME = re.compile(r'(?<=",)"nickname":"[^"]*"')
_ID_ARGUMENTS = ("session_id", "id", "target", "targets")


def without_handles(text: str) -> str:
    masked = _MENTION.sub(lambda mention: _ID.sub("ID", mention[0]), text)
    return _NICKNAME.sub("NICKNAME", masked)


class Handles:
    """Pairs the ids that the model knows with those of one replay."""

    def __init__(self) -> None:
        self._now: dict[str, str] = {}
        """By the id that the model knows."""
        self._first: dict[str, str] = {}
        """The other way round."""

    def learn(self, sent: Sequence[Message], seen: Sequence[Message]) -> None:
        for again, first in zip(sent, seen, strict=False):
            new = _given_in(again)
            old = _given_in(first)
            if new and old and new != old:
                self._now[old] = new
                self._first[new] = old

    def for_model(self, message: Message) -> Message:
        if not self._first or message["role"] == "assistant":
            return message
        return {**message, "content": _MENTION.sub(self._with_first_ids, message["content"])}

    def _with_first_ids(self, mention: re.Match[str]) -> str:
        return _ID.sub(lambda found: self._first.get(found[0], found[0]), mention[0])

    def for_agent(self, reply: Reply) -> Reply:
        """Only the calls change. The message, which holds the sampled tokens' text, stays."""
        if not self._now or not reply.tool_calls:
            return reply
        calls = [replace(call, arguments=self._with_current_ids(call.arguments)) for call in reply.tool_calls]
        return replace(reply, tool_calls=tuple(calls))

    def _with_current_ids(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._current(value) if name in _ID_ARGUMENTS else value for name, value in arguments.items()}

    def _current(self, value: Any) -> Any:
        """A value keeps its type, so a call that the agent refused the first time is refused again."""
        if isinstance(value, list):
            return [item if isinstance(item, list) else self._current(item) for item in value]
        if isinstance(value, str):
            return _ID.sub(lambda found: self._now.get(found[0], found[0]), value)
        if type(value) is int:
            return int(self._now.get(str(value), value))
        return value


def _given_in(message: Message) -> str | None:
    given = _GIVEN.match(message["content"]) if message["role"] == "tool" else None
    return (given[1] or given[2]) if given else None
