"""Writes a reply out, as one response or as the events that build it up."""

import json
import time
from collections.abc import Iterator
from typing import Any

from sandloop.actors.gateway.exchange import ChatRequest, ChatResponse, DeclaredTool, ToolUse, event
from sandloop.actors.gateway.responses.tools import custom_input

_Json = dict[str, Any]
# For each kind of call, the field that holds what the model wrote, and the name of the events that carry it.
_CALL_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


def whole(request: ChatRequest, response: ChatResponse) -> _Json:
    # An agent gives up at an incomplete response, so one whose calls are whole counts as complete.
    is_cut = response.truncated and not response.uses
    status = "incomplete" if is_cut else "completed"
    return {
        "id": f"resp_{response.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": list(_items(request, response, status)),
        "usage": _usage(response),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],  # The field is required. Repeating the request's would add them to a stream three times.
    }


def _usage(response: ChatResponse) -> _Json:
    """The details are required, and the policy does not count them."""
    return {
        "input_tokens": response.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": response.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": response.prompt_tokens + response.sampled_tokens,
    }


def _items(request: ChatRequest, response: ChatResponse, status: str) -> Iterator[_Json]:
    if response.reasoning:
        thought = {"type": "reasoning_text", "text": response.reasoning}
        yield {"type": "reasoning", "id": f"rs_{response.id}", "summary": [], "content": [thought]}
    # Even an empty reply is an item, or it could not be known when the history comes back.
    if response.text or not response.uses:
        text = {"type": "output_text", "text": response.text, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{response.id}", "role": "assistant", "status": status, "content": [text]}
    for use in response.uses:
        # A name that the model made up goes on as it is, and the agent says that it has no such tool.
        yield _call(use, request.declared.get(use.name) or DeclaredTool(use.name))


def _call(use: ToolUse, tool: DeclaredTool) -> _Json:
    item = {"call_id": use.id, "name": _valid_text(tool.name)}
    if tool.namespace:
        item["namespace"] = tool.namespace
    number = use.id.removeprefix("call_")
    if tool.is_custom:
        return item | {"type": "custom_tool_call", "id": f"ctc_{number}", "input": _valid_text(custom_input(use))}
    arguments = json.dumps(use.arguments)
    return item | {"type": "function_call", "id": f"fc_{number}", "arguments": arguments, "status": "completed"}


def _valid_text(text: str) -> str:
    """A model can write half a surrogate pair in JSON. Codex would drop the call in silence, and end its work."""
    return text.encode(errors="replace").decode()


def streamed(request: ChatRequest, response: ChatResponse) -> str:
    final = whole(request, response)
    nothing_yet: _Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    opening: _Json = final | nothing_yet
    events: list[_Json] = [{"type": kind, "response": opening} for kind in ("response.created", "response.in_progress")]
    for index, item in enumerate(final["output"]):
        events.append({"type": "response.output_item.added", "output_index": index, "item": _emptied(item)})
        filling = _call_events(item) if item["type"] in _CALL_FIELDS else _text_events(item["content"][0])
        events += [one | {"item_id": item["id"], "output_index": index} for one in filling]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{final['status']}", "response": final})
    return "".join(event(one | {"sequence_number": number}, one["type"]) for number, one in enumerate(events))


def _emptied(item: _Json) -> _Json:
    nothing_yet: _Json = {"content": [], "arguments": "", "input": "", "status": "in_progress"}
    return {name: nothing_yet.get(name, value) for name, value in item.items()}


def _call_events(item: _Json) -> list[_Json]:
    name, kind = _CALL_FIELDS[item["type"]]
    return [{"type": f"{kind}.delta", "delta": item[name]}, {"type": f"{kind}.done", name: item[name]}]


def _text_events(part: _Json) -> list[_Json]:
    logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    events = [
        {"type": "response.content_part.added", "part": part | {"text": ""}},
        {"type": f"response.{part['type']}.delta", "delta": part["text"], **logprobs},
        {"type": f"response.{part['type']}.done", "text": part["text"], **logprobs},
        {"type": "response.content_part.done", "part": part},
    ]
    return [one | {"content_index": 0} for one in events]


def error_event(body: _Json) -> str:
    """The specification has the error's fields in the event itself. Codex and the SDK look for them in `error`."""
    return event(body["error"] | body | {"type": "error", "sequence_number": 0}, "error")
