"""A request and its reply, apart from any dialect, and the checks that every dialect reads a body with."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_MAX_STOPS = 16
_MAX_STOP_LENGTH = 1000
_MAX_MESSAGES = 20_000
_TEXT_PARTS = ("text", "input_text", "output_text")
_NAMES = {str: "a string", list: "an array", dict: "an object", int: "an integer", bool: "a boolean"}


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A call of a tool, under the id by which the agent knows it."""

    id: str
    name: str
    arguments: Mapping[str, Any] | str
    """In a request, they may still be JSON text."""


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """A message of a request, as the agent sent it. `ReplyHistory` turns these into the policy's messages."""

    role: str
    text: str
    uses: tuple[ToolUse, ...] = ()


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool as the agent knows it, which may be otherwise than the policy does."""

    name: str
    namespace: str = ""
    is_custom: bool = False
    """Whether it takes plain text, and not arguments."""


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """What an agent asks of the policy, in any dialect. Its sampling settings are dropped."""

    model: str
    messages: list[ChatMessage]
    tools: list[dict[str, Any]]
    """In OpenAI's form."""
    max_tokens: int | None
    stop: tuple[str, ...]
    stream: bool
    wants_usage: bool = True
    declared: Mapping[str, DeclaredTool] = dataclasses.field(default_factory=dict)
    """By their names in `tools`. Only the Responses API has any."""


@dataclass(frozen=True, slots=True)
class ChatResponse:
    """The policy's reply, before a dialect writes it out."""

    id: str
    text: str
    reasoning: str
    uses: tuple[ToolUse, ...]
    truncated: bool
    stopped_at: str | None
    prompt_tokens: int
    sampled_tokens: int


class RefusedError(Exception):
    """It ends this request, and nothing else."""

    def __init__(self, message: str, status: int = 400, overflow: tuple[int, int] | None = None) -> None:
        """`overflow` is the tokens of a prompt that is too long, and the limit."""
        super().__init__(message)
        self.status = status
        self.overflow = overflow


def field(holder: object, name: str, kind: type[T], default: T | None = None) -> T:
    """Null counts as absent. Without a default it is required."""
    if not isinstance(holder, dict):
        raise RefusedError(f"{name}: expected an object that holds it.")
    value = default if holder.get(name) is None else holder[name]
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
        raise RefusedError(f"{name}: should be {_NAMES[kind]}.")
    return value


def messages_in(body: object, name: str = "messages") -> list[Any]:
    messages = field(body, name, list)
    if not 0 < len(messages) <= _MAX_MESSAGES:
        raise RefusedError(f"{name}: should have from 1 to {_MAX_MESSAGES} items.")
    return messages


def text_of(content: object, name: str = "content") -> str:
    """Of a string, or of a list of parts. The policy reads only text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RefusedError(f"{name}: should be a string or an array.")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: object) -> str:
    kind = field(part, "type", str)
    return field(part, "text", str) if kind in _TEXT_PARTS else f"[{kind[:40]} left out]"


def length_in(body: dict[str, Any], name: str) -> int | None:
    if body.get(name) is None:
        return None
    length = field(body, name, int)
    if length < 1:
        raise RefusedError(f"{name}: should be at least 1.")
    return length


def stops_in(body: dict[str, Any], name: str) -> tuple[str, ...]:
    stops = [body[name]] if isinstance(body.get(name), str) else field(body, name, list, [])
    if len(stops) > _MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= _MAX_STOP_LENGTH for stop in stops):
        raise RefusedError(f"{name}: should be at most {_MAX_STOPS} short strings.")
    return tuple(stop.encode(errors="replace").decode() for stop in stops if stop)


def function_tool(holder: object, schema_name: str) -> dict[str, Any]:
    function = {"name": field(holder, "name", str), "description": field(holder, "description", str, "")}
    return {"type": "function", "function": {**function, "parameters": field(holder, schema_name, dict, {})}}


def event(data: object, name: str | None = None) -> str:
    """One server-sent event."""
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {json.dumps(data)}\n\n"
