"""Reads the actions in a text whose model is not known: tool calls in Qwen's forms, or fenced blocks."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandloop.actors.engines.fences import FENCE, SHELLS, block_opened_by
from sandloop.actors.tokens.call_bodies import python_literal
from sandloop.actors.tokens.call_forms import QWEN_JSON
from sandloop.actors.tokens.call_reader import MalformedCallError as MalformedCallError
from sandloop.actors.tokens.call_reader import ToolCall as ToolCall
from sandloop.actors.tokens.reasoning import THINK

FENCE_STOP = ("```", "\n```")
"""The `stop_after` that ends a reply at the first line that may close a block."""


@dataclass(frozen=True, slots=True)
class FencedBlock:
    """A block of code in a reply. It is not `closed` if the reply ends inside it."""

    language: str
    text: str
    closed: bool


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and the rest. What a model wrote while thinking is not an action."""
    return THINK.split(text)


def written(call: ToolCall) -> str:
    """In Qwen's JSON form."""
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def parse_tool_calls(text: str) -> list[ToolCall]:
    return QWEN_JSON.read(text)


def fenced_blocks(text: str, unnamed: str = "python", cut_short: bool = False) -> list[FencedBlock]:
    """`unnamed` is the language of a block that names none.

    In a text that was not `cut_short`, a block whose quote or heredoc never ends is faulty code, and not a longer
    block. It ends at a fence all the same.
    """
    lines = text.split("\n")
    blocks = []
    knows_syntax = True
    at = 0
    while at < len(lines):
        block = block_opened_by(lines[at], unnamed)
        at += 1
        if block is None:
            continue
        start = at
        while at < len(lines) and not block.ends_at(lines[at]):
            if knows_syntax:
                block.syntax.read(lines[at])
            at += 1
        if at == len(lines) and not cut_short:
            at = _likeliest_end(lines, start, block.language or unnamed)
            knows_syntax = False  # Or each further block could be read to the end of the text again.
        blocks.append(FencedBlock(block.language, "\n".join(lines[start:at]), closed=at < len(lines)))
        at += 1
    return blocks


def _likeliest_end(lines: list[str], start: int, language: str) -> int:
    """The first fence, since another block may follow. With a heredoc it is the last.

    Bash runs a heredoc that lacks its last line, so a cut at a fence inside one would write half a file.
    """
    fences = [at for at in range(start, len(lines)) if lines[at].lstrip().startswith(FENCE)]
    if not fences:
        return len(lines)
    holds_heredoc = language in SHELLS and any("<<" in line for line in lines[start : fences[0]])
    return fences[-1] if holds_heredoc else fences[0]


def with_declared_types(call: ToolCall, tools: Sequence[Mapping[str, Any]]) -> ToolCall:
    """Some forms give every value as text. Those that the tool declares otherwise are read as JSON, or as Python."""
    functions = (tool.get("function", tool) for tool in tools)
    declared = next(
        (one.get("parameters", {}).get("properties") for one in functions if one["name"] == call.name), None
    )
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        schema = declared.get(name) if isinstance(declared, dict) else None
        if isinstance(value, str) and isinstance(schema, dict) and not _takes_text(schema):
            with contextlib.suppress(ValueError):
                arguments[name] = _value_of(value)
    return ToolCall(call.name, arguments)


def _value_of(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return python_literal(text)


def _takes_text(schema: Mapping[str, Any]) -> bool:
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return any(isinstance(choice, dict) and _takes_text(choice) for choice in choices)
    return "string" in str(schema.get("type", "object" if "$ref" in schema else "string"))
