"""What a chat template demands of messages, and how any history is brought into that form. Pure.

Templates refuse what they do not expect, or drop it without a word. Nothing that the model must read may be lost.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sandloop.actors.records import Message
from sandloop.actors.tokens.call_reader import MalformedCallError, ToolCall
from sandloop.actors.tokens.chat_messages import read_call
from sandloop.actors.tokens.tool_calls import written


@dataclass(frozen=True)
class MessageRules:
    """What one template takes, as found by trying it."""

    content_as_parts: bool = False
    """Whether it shows text only as a list of parts, as the templates of some vision models do."""
    takes_system: bool = True
    takes_later_system: bool = True
    takes_users_in_a_row: bool = True
    calls_as: Literal["objects", "json_text", "content"] = "content"
    """Whether calls go to it with their arguments as objects, or as JSON text, or are written into the content."""
    takes_several_calls: bool = True
    takes_lone_results: bool = False
    """Whether a result may follow a reply without a call, as the advice after a malformed one does."""
    takes_user_after_result: bool = True

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        fitted: list[Message] = []
        for message in self._with_calls_and_results(messages):
            self._append(fitted, message)
        return [_with_parts(message) for message in fitted] if self.content_as_parts else fitted

    def _append(self, fitted: list[Message], message: Message) -> None:
        role = message["role"]
        previous = fitted[-1]["role"] if fitted else None
        is_system = role == "system" and self.takes_system and (self.takes_later_system or not fitted)
        if role == "system" and not is_system:
            role = "user"
        if message["role"] == previous == "system" and not is_system:
            joins = True
        elif previous == "user":
            joins = role == "user" and not self.takes_users_in_a_row
        else:
            joins = role == "user" and previous == "tool" and not self.takes_user_after_result
        if joins:
            fitted[-1] = {**fitted[-1], "content": f"{fitted[-1]['content']}\n\n{message['content']}"}
        else:
            fitted.append({**message, "role": role})

    def _with_calls_and_results(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Each result gets the id and the name of its call. Without an id of its own, it answers the next in order."""
        unanswered: list[tuple[Any, dict[str, Any]]] = []
        """Calls, each after the id that it came with."""
        is_first_result = False
        count = 0
        for message in messages:
            if message["role"] == "tool" and unanswered:
                ids = [given_id for given_id, _ in unanswered]
                named = message.get("tool_call_id")
                in_order = named not in ids or not self.takes_several_calls
                _, call = unanswered.pop(0 if in_order else ids.index(named))
                if not self.takes_several_calls and not is_first_result:
                    yield {"role": "assistant", "content": "", "tool_calls": [call]}
                is_first_result = False
                yield {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
            elif message["role"] == "tool":
                yield message if self.takes_lone_results else from_the_user(message)
            elif message.get("tool_calls") and self.calls_as != "content":
                given = message["tool_calls"]
                calls = [self._call(call, count + number) for number, call in enumerate(given, start=1)]
                count += len(calls)
                unanswered = [(one.get("id"), call) for one, call in zip(given, calls, strict=True)]
                is_first_result = True
                shown = calls if self.takes_several_calls else calls[:1]
                yield {**message, "content": message.get("content") or "", "tool_calls": shown}
            else:
                unanswered = []
                yield _with_calls_in_the_content(message)

    def _call(self, call: Mapping[str, Any], number: int) -> dict[str, Any]:
        arguments = call["arguments"]
        if self.calls_as == "json_text":
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call["name"], "arguments": arguments}
        # Nine letters and digits, which is all that Mistral's templates take.
        return {"id": f"call{number:05}", "type": "function", "function": function}


def with_arguments_read(call: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of `tool_calls`, in the form that `fit` takes. Arguments that cannot be read are shown as they came."""
    function = call.get("function", call)
    try:
        arguments = read_call(call).arguments
    except MalformedCallError:
        arguments = {"arguments": function.get("arguments")}
    return {"id": call.get("id"), "name": function.get("name") or "unnamed", "arguments": arguments}


def _with_calls_in_the_content(message: Message) -> Message:
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    calls = [written(ToolCall(call["name"], call["arguments"])) for call in message.get("tool_calls") or ()]
    return plain | {"content": "\n".join(filter(None, [message.get("content"), *calls]))} if calls else plain


def from_the_user(result: Message) -> Message:
    return {"role": "user", "content": f"Result:\n{result['content']}"}


def _with_parts(message: Message) -> Message:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message
