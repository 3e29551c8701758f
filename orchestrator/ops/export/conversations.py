"""A stored segment as a conversation that any model's template can render.

A local model's reply is stored as it was sampled, with its reasoning and its calls in the text. Here they are set
apart, as a chat API gives them, so that a student's template writes them in its own way.

The family that reads the most replies is used. Text after a reply's first call is dropped. Feedback on a reply without
a valid call becomes a user message, since many templates refuse a result without a call.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandloop.actors.envs.bash_tool import BASH_TOOL, TOOLS
from sandloop.actors.records import Message
from sandloop.actors.tokens.chat_messages import as_function_tool, paired, read_call
from sandloop.actors.tokens.dialect import Dialect, dialect_of
from sandloop.actors.tokens.tool_calls import MalformedCallError, ToolCall, with_declared_types
from sandloop.orchestrator.ops.export.choosing import Chosen, Row
from sandloop.orchestrator.store.episode_files import read_message

Tools = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Conversation:
    """One segment. Its calls have ids, and their arguments as objects. An API's replies keep their `usage`."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    malformed: bool
    """Whether a reply has a call that cannot be read, and so stays text."""
    lacks_tools: bool
    """Whether tools were called whose schemas the run did not store."""


def conversations_of(episode: Chosen) -> list[Conversation]:
    return [_conversation(row, episode) for row in episode.rows]


def _conversation(row: Row, episode: Chosen) -> Conversation:
    stored = [read_message(message) for message in row["messages"]]
    tools = json.loads(row["tools"] or "[]") if "tools" in row else _tools_of_an_older_run(stored, episode)
    lacks_tools = tools is None
    tools = [as_function_tool(tool) for tool in tools or ()]
    # In an API's reply, text that looks like a call was none.
    calls_are_text = (bool(tools) or lacks_tools) and "usage" not in stored[-1]
    dialect = dialect_of([str(message.get("content")) for message in stored if message["role"] == "assistant"])
    messages = []
    malformed = False
    for message in stored:
        if message["role"] != "assistant":
            messages.append({"role": message["role"], "content": message.get("content") or ""})
            continue
        reply, is_readable = _reply(message, tools, dialect, calls_are_text)
        messages.append(reply)
        malformed = malformed or not is_readable
    return Conversation(paired(_with_named_results(messages, stored)), tools, malformed, lacks_tools)


def _with_named_results(messages: list[dict[str, Any]], stored: Sequence[Message]) -> list[dict[str, Any]]:
    """A rollout of the user's may have said which call a result answers."""
    return [
        message | {"tool_call_id": given["tool_call_id"]} if "tool_call_id" in given else message
        for message, given in zip(messages, stored, strict=True)
    ]


def _tools_of_an_older_run(messages: Sequence[Message], episode: Chosen) -> Tools | None:
    """It stored none, but the terminal had only one. None if others were called."""
    has_results = any(message["role"] == "tool" for message in messages)
    has_calls = any(one["role"] == "assistant" and "<tool_call>" in str(one.get("content")) for one in messages)
    if not (has_results or has_calls or TOOLS.how in str(messages[0].get("content"))):
        return ()
    run = episode.run
    environment = episode.rows[0]["task_id"].partition("/")[0] if run.environments else None
    return (BASH_TOOL,) if run.setting("env.kind", environment) == "terminal" else None


def _reply(message: Message, tools: Tools, dialect: Dialect, calls_are_text: bool) -> tuple[dict[str, Any], bool]:
    """Also returns whether its calls could be read."""
    text = message.get("content") or ""
    reasoning = message.get("reasoning_content") or ""
    given = message.get("tool_calls") or ()
    calls = []
    is_readable = True
    if isinstance(text, str) and not reasoning:
        parts = dialect.read(text, with_calls=calls_are_text and not given)
        reasoning = parts.reasoning
        text = text if parts.text == text else parts.text.lstrip()
        is_readable = not parts.malformed
        if parts.tool_calls:
            calls = [_call(with_declared_types(call, tools)) for call in parts.tool_calls]
            text = parts.text[: parts.calls_at].strip()
    try:
        calls += [_call(read_call(call), call.get("id")) for call in given]
    except MalformedCallError:
        is_readable = False
        text = "\n".join(filter(None, [text, *map(_as_text, given)]))
    optional = {"reasoning_content": reasoning, "tool_calls": calls, "usage": message.get("usage")}
    reply = {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}
    return reply, is_readable


def _call(call: ToolCall, call_id: str | None = None) -> dict[str, Any]:
    # Through JSON, since Python reads NaN and other readers do not.
    arguments = json.loads(json.dumps(call.arguments), parse_constant=str)
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _as_text(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    return f"{function.get('name')}({function.get('arguments')})"
