"""Reads a request. Its history is a flat list of items, in which one reply of the policy takes several."""

from collections.abc import Iterator
from typing import Any

from sandloop.actors.gateway import exchange
from sandloop.actors.gateway.exchange import ChatMessage, ChatRequest, RefusedError, ToolUse, field, text_of
from sandloop.actors.gateway.responses.tools import CUSTOM_ARGUMENT, FlatTools, flat_name

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_CALLS = ("function_call", "custom_tool_call")
_NOTHING_IS_STORED = "the gateway stores no responses. Set store to false, and send the whole history in input."
# Ignoring one of these would answer another question than the one that was asked.
_UNSERVED = {
    "previous_response_id": _NOTHING_IS_STORED,
    "conversation": _NOTHING_IS_STORED,
    "prompt": "the gateway stores no prompts. Send its text in instructions.",
    "background": "the gateway answers only while you wait. Leave it out.",
    "context_management": "the gateway does not compact a history. Shorten it in the agent.",
}


def read(body: Any) -> ChatRequest:
    instructions = field(body, "instructions", str, "")
    for name, why in _UNSERVED.items():
        if body.get(name):
            raise RefusedError(f"{name}: {why}")
    items = _items_in(body)
    messages = [message for group in _grouped(items) for message in _messages(group)]
    if not messages:
        raise RefusedError("input: should hold at least one message.")
    if instructions:
        messages.insert(0, ChatMessage("system", instructions))
    added = [tool for item in items if _kind_of(item) == "additional_tools" for tool in field(item, "tools", list)]
    tools = FlatTools([*field(body, "tools", list, []), *added])
    return ChatRequest(
        model=field(body, "model", str, ""),
        messages=messages,
        tools=tools.functions,
        max_tokens=exchange.length_in(body, "max_output_tokens"),
        stop=(),
        stream=field(body, "stream", bool, False),
        declared=tools.declared,
    )


def _items_in(body: dict[str, Any]) -> list[Any]:
    if isinstance(body.get("input"), str):
        return [{"role": "user", "content": body["input"]}]
    return exchange.messages_in(body, "input")


def _kind_of(item: Any) -> str:
    """A message may leave its type out, and so may a reference, which is only an id."""
    is_reference = isinstance(item, dict) and "id" in item and "role" not in item
    return field(item, "type", str, "item_reference" if is_reference else "message")


def _grouped(items: list[Any]) -> list[list[Any]]:
    """Each call joins the reply that it follows: the reply's reasoning, its text or another of its calls."""
    groups: list[list[Any]] = []
    is_in_a_reply = False
    for item in items:
        kind = _kind_of(item)
        if kind in _CALLS and is_in_a_reply:
            groups[-1].append(item)
        else:
            groups.append([item])
        is_in_a_reply = kind in (*_CALLS, "reasoning") or (kind == "message" and item.get("role") == "assistant")
    return groups


def _messages(group: list[Any]) -> Iterator[ChatMessage]:
    """One, or none for a group that says nothing."""
    first = group[0]
    uses = tuple(_use(item) for item in group if _kind_of(item) in _CALLS)
    match _kind_of(first):
        case "message":
            role = _ROLES.get(field(first, "role", str))
            if role is None:
                raise RefusedError(f"role: should be one of {', '.join(_ROLES)}.")
            yield ChatMessage(role, text_of(first.get("content")), uses)
        case "reasoning" | "function_call" | "custom_tool_call":
            if uses:  # The stored turn has the reasoning, as it was sampled.
                yield ChatMessage("assistant", "", uses)
        case "function_call_output" | "custom_tool_call_output":
            yield ChatMessage("tool", text_of(first.get("output"), "output"))
        case "additional_tools":
            pass
        case "item_reference":
            raise RefusedError(f"input: an item cannot be named by its id, since {_NOTHING_IS_STORED}")
        case other:
            raise RefusedError(
                f"input: the type {other[:40]} is not served. "
                "Send messages, reasoning, calls of function and custom tools, and their outputs."
            )


def _use(call: dict[str, Any]) -> ToolUse:
    name = flat_name(field(call, "namespace", str, ""), field(call, "name", str))
    if call["type"] == "custom_tool_call":
        return ToolUse(field(call, "call_id", str), name, {CUSTOM_ARGUMENT: field(call, "input", str, "")})
    return ToolUse(field(call, "call_id", str), name, field(call, "arguments", str, ""))
