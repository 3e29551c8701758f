"""An episode in Harbor's Agent Trajectory Interchange Format, with a trajectory for each segment.

An API's replies have token counts in `metrics`, but token ids are not exported.
"""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

from sandloop.orchestrator.ops.export.choosing import Row
from sandloop.orchestrator.ops.export.conversations import Conversation

_SCHEMA = "ATIF-v1.8"
_OUR_VERSION = version("sandloop")


def trajectories(
    name: str, conversations: Sequence[Conversation], turns: Sequence[Row], facts: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the name of its file. As in Harbor, the second is `NAME.cont-1.json`, and the first refers to it."""
    ids = [f"{name}.cont-{number}" if number else name for number in range(len(conversations))]
    earlier: set[str] = set()
    for number, conversation in enumerate(conversations):
        steps = _steps(conversation)
        if len(conversations) == 1:
            _add_last_results(steps, conversation, turns)
        _mark_copies(steps, earlier)
        agent = {"name": "sandloop", "version": _OUR_VERSION, "model_name": facts["model"] or None}
        trajectory = {
            "schema_version": _SCHEMA,
            "session_id": name,
            "trajectory_id": ids[number],
            "agent": _without_none(agent | {"tool_definitions": conversation.tools or None}),
            "steps": steps,
            "final_metrics": _totals(steps),
            "continued_trajectory_ref": f"{ids[number + 1]}.json" if number + 1 < len(ids) else None,
            "extra": facts | {"segment": number},
        }
        yield f"{ids[number]}.json", _without_none(trajectory)


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _steps(conversation: Conversation) -> list[dict[str, Any]]:
    """A tool's result belongs to the step that called it."""
    steps: list[dict[str, Any]] = []
    for message in conversation.messages:
        role = message["role"]
        if role == "tool":
            _observe(steps[-1], _text(message["content"]), message["tool_call_id"])
            continue
        calls = [
            {
                "tool_call_id": call["id"],
                "function_name": call["function"]["name"],
                "arguments": call["function"]["arguments"],
            }
            for call in message.get("tool_calls", ())
        ]
        step = {
            "step_id": len(steps) + 1,
            "source": {"assistant": "agent", "user": "user"}.get(role, "system"),
            "message": _text(message["content"]),
            "reasoning_content": message.get("reasoning_content"),
            "tool_calls": calls or None,
            "metrics": message.get("usage"),
        }
        steps.append(_without_none(step))
    return steps


def _observe(step: dict[str, Any], content: str, call_id: str) -> None:
    observation = step.setdefault("observation", {"results": []})
    observation["results"].append({"source_call_id": call_id, "content": content})


def _add_last_results(steps: list[dict[str, Any]], conversation: Conversation, turns: Sequence[Row]) -> None:
    """A segment ends with a reply. What its calls then gave is known only from the episode's turns."""
    shown = [message["content"] for message in conversation.messages if message["role"] in ("tool", "user")]
    unshown = [turn["observation"] for turn in turns]
    for content in shown:
        if unshown and unshown[0] == content:
            del unshown[0]
    calls = steps[-1].get("tool_calls", ())
    if len(unshown) <= len(calls):  # Otherwise the turns are not those of these calls.
        for call, content in zip(calls, unshown, strict=False):
            _observe(steps[-1], content, call["tool_call_id"])


def _mark_copies(steps: list[dict[str, Any]], earlier: set[str]) -> None:
    """Those that an earlier segment has too. The last step is the segment's own reply, even if it repeats one."""
    keys = []
    for step in steps:
        calls = [[call["function_name"], call["arguments"]] for call in step.get("tool_calls", ())]
        keys.append(json.dumps([step["source"], step["message"], calls]))
    for step, key in zip(steps[:-1], keys, strict=False):
        if key in earlier and "metrics" not in step:
            step["is_copied_context"] = True
    earlier.update(keys)


def _totals(steps: Sequence[dict[str, Any]]) -> dict[str, int]:
    totals = {"total_steps": len(steps)}
    usages = [step["metrics"] for step in steps if "metrics" in step]
    for name in ("prompt_tokens", "completion_tokens") if usages else ():
        totals[f"total_{name}"] = sum(usage[name] for usage in usages)
    return totals
