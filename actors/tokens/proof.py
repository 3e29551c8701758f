"""Finds a model's dialect by trying its template: calls are rendered, and must be read back as they were.

A template's name or its tags prove nothing. GLM writes `<tool_call>` as Qwen does, with other things inside.
The proof costs each worker about 0.7 s of CPU and 22 MB.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sandloop.actors.errors import BadInputError, TaskBrokenError
from sandloop.actors.records import Message
from sandloop.actors.tokens.call_forms import CALL_FORMS, QWEN_JSON, QWEN_XML
from sandloop.actors.tokens.call_reader import ToolCall
from sandloop.actors.tokens.dialect import Dialect
from sandloop.actors.tokens.message_rules import MessageRules
from sandloop.actors.tokens.reasoning import REASONING_STYLES, THINK, ReasoningStyle, Tags
from sandloop.actors.tokens.rendering import Renderer
from sandloop.actors.tokens.tool_calls import with_declared_types

_QUESTION = "sandloop-question"
_ANSWER = "sandloop-answer"
_THOUGHT = "sandloop-thought"
_FURTHER = "sandloop-further"
_PURPOSE = "sandloop-purpose"
_LAST_VALUE = "sandloop-last-value"
_RESULTS = ("sandloop-result-one", "sandloop-result-two")

_USER = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}
_NEXT = {"role": "user", "content": _FURTHER}
_THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_TYPES = {"count": "integer", "names": "array", "text": "string"}
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_FUNCTION = {"name": "note", "description": _PURPOSE, "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
# With all that a command may hold and a template may fail to escape. Some templates sort the keys.
_CALLS = (
    ToolCall("note", {"text": '  echo "it\'s" \\n <é>\n\tls\n'}),
    ToolCall("note", {"count": 3, "names": ["a", True], "text": _LAST_VALUE}),
)
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*$")


@dataclass(frozen=True)
class Findings:
    """All that the proof found out about one template."""

    dialect: Dialect
    rules: MessageRules
    ends: frozenset[str]
    """The tokens that end a turn."""
    closing: str
    """What stands between a reply's text and its end token."""
    opens_user: str | None = None
    """An end token that is also the header of the user's message, as GLM's is."""
    no_calls_because: str | None = None
    example_call: str | None = None
    """For a template that has tool calls and does not describe the tools: a call of NAME, as it writes one."""


def prove(renderer: Renderer, tokens: Collection[str], declared_ends: Collection[str]) -> Findings:
    """`tokens` are the tokenizer's control tokens, and `declared_ends` those at which the model says that it stops."""
    rules = _rules_for_text(renderer)
    dialect = Dialect(_reasoning_style(renderer, rules))
    between = _between(renderer.attempt(rules.fit([_USER, _REPLY, _NEXT])), _ANSWER, _FURTHER)
    ends = frozenset(declared_ends) | {token for token in dialect.ends if token in tokens}
    if not dialect.ends:
        # Some models declare only the token that ends a document, and would write the user's next message too.
        ends |= {token for token in tokens if between.lstrip().startswith(token)}
    at = first_of(ends, between)
    opens_user = between.strip() if between.strip() in ends else None
    without_calls = Findings(dialect, rules, ends, between[:at] if at else "", opens_user)
    try:
        return _with_calls(renderer, without_calls, tokens)
    except _NotProvedError as error:
        return replace(without_calls, no_calls_because=str(error))


def check_variables(source: str, special_tokens: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
    """Refuses variables with which the template fails on messages that it takes without them."""
    if not variables:
        return
    plain = Renderer(source, special_tokens)
    given = Renderer(source, {**special_tokens, **variables})
    rules = _rules_for_text(plain)
    for messages, tools in (([_USER], None), ([_USER, _REPLY, _NEXT], None), ([_USER], _TOOLS)):
        fitted = rules.fit(messages)
        try:
            given.render(fitted, tools)
        except TaskBrokenError as error:
            if not plain.attempt(fitted, tools):
                continue
            alone = {name: Renderer(source, {**special_tokens, name: value}) for name, value in variables.items()}
            names = [name for name in variables if not alone[name].attempt(fitted, tools)] or list(variables)
            refused = ", ".join(f"{name} = {variables[name]!r}" for name in names)
            raise BadInputError(
                f"rollout.template_variables: the model's chat template refuses {refused}. "
                f"Change that or leave it out. The template says: {error.__cause__}"
            ) from None


def first_of(tokens: Collection[str], text: str) -> int | None:
    return min((text.index(token) for token in tokens if token in text), default=None)


class _NotProvedError(Exception):
    """Says why, as a clause about the template."""


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _shows(text: str, *parts: str) -> bool:
    """Whether all of them are in it, in this order."""
    return re.search(".*".join(parts), text, re.DOTALL) is not None


def _rules_for_text(renderer: Renderer) -> MessageRules:
    as_parts = MessageRules(content_as_parts=True)
    needs_parts = _QUESTION not in renderer.attempt([_USER]) and _QUESTION in renderer.attempt(as_parts.fit([_USER]))
    rules = MessageRules(content_as_parts=needs_parts, takes_lone_results=True)

    def takes(*messages: Message) -> bool:
        return _shows(renderer.attempt(rules.fit(messages)), *(message["content"] for message in messages))

    system = {"role": "system", "content": _PURPOSE}
    takes_system = takes(system, _USER)
    return replace(
        rules,
        takes_system=takes_system,
        takes_later_system=takes(_USER, _REPLY, system, _NEXT),
        takes_lone_results=takes(_USER, _REPLY, {"role": "tool", "content": _RESULTS[0]}),
        # A system message that becomes the user's is part of the user's first message.
        takes_users_in_a_row=takes_system and takes(_USER, _NEXT),
    )


def _reasoning_style(renderer: Renderer, rules: MessageRules) -> ReasoningStyle:
    known = next((style for style in REASONING_STYLES if style.sign in renderer.source), None)
    if known:
        return known
    text = renderer.attempt(rules.fit([_USER, _REPLY | _THINKING]))
    tags = re.search(rf"({_TAG})\s*{_THOUGHT}\s*({_TAG})", text)
    return Tags(tags[1], tags[2]) if tags else THINK


def _with_calls(renderer: Renderer, findings: Findings, tokens: Collection[str]) -> Findings:
    opening = renderer.attempt(findings.rules.fit([_USER]), _TOOLS)
    if "tool_calls" in renderer.source:
        ways = [
            replace(findings.rules, calls_as=calls_as, takes_several_calls=several)
            for several in (True, False)
            for calls_as in ("objects", "json_text")
        ]
    elif _PURPOSE in opening and QWEN_JSON.position_in(opening) is not None:
        # It asks for calls in Qwen's tags, and leaves them in the content.
        ways = [findings.rules]
    else:
        raise _NotProvedError("has no tool calls")
    reasons = []
    for rules in ways:
        try:
            proved = _round_trip(renderer, replace(findings, rules=rules), tokens)
        except _NotProvedError as error:
            reasons.append(error)
        else:
            further = renderer.attempt(rules.fit([*_exchange(_CALLS[1:]), _NEXT]), _TOOLS)
            takes_further = _shows(further, _RESULTS[0], _FURTHER)
            proved = replace(proved, rules=replace(rules, takes_user_after_result=takes_further))
            return proved if _PURPOSE in opening else replace(proved, example_call=_example_call(renderer, proved))
    raise reasons[0]


def _exchange(calls: Sequence[ToolCall], **fields: Any) -> list[Message]:
    """A question, a reply with these calls, and their results."""
    given = [{"name": call.name, "arguments": call.arguments} for call in calls]
    results = [{"role": "tool", "content": result} for result in _RESULTS[: len(calls)]]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": given, **fields}, *results]


def _reply_in(renderer: Renderer, rules: MessageRules, messages: Sequence[Message]) -> tuple[str, str]:
    """What comes before the first reply, and all that follows."""
    try:
        prompt = renderer.render(rules.fit([_USER]), _TOOLS).partition(_QUESTION)[2]
        whole = renderer.render(rules.fit(messages), _TOOLS).partition(_QUESTION)[2]
    except TaskBrokenError as error:
        raise _NotProvedError(f"fails on a tool call ({error.__cause__})") from None
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (they are texts, not paths)
    if shared != prompt:  # As when the prompt switches reasoning off, and the reply has some.
        shared = _HALF_A_TAG.sub("", shared)
    return shared, whole.removeprefix(shared)


def _round_trip(renderer: Renderer, findings: Findings, tokens: Collection[str]) -> Findings:
    """With the first form that reads the calls back, apart from the reasoning, up to a token that ends the turn."""
    calls: tuple[ToolCall, ...] = _CALLS
    if not findings.rules.takes_several_calls:
        calls = (ToolCall("note", {**_CALLS[1].arguments, "text": _CALLS[0].arguments["text"] + _LAST_VALUE}),)
    prompt, rest = _reply_in(renderer, findings.rules, _exchange(calls, **_THINKING))
    if _LAST_VALUE not in rest:
        raise _NotProvedError("leaves tool calls out")
    if not _shows(rest, _LAST_VALUE, *_RESULTS[: len(calls)]):
        raise _NotProvedError("leaves the results of tool calls out")
    start, _, tail = rest.partition(_RESULTS[0])[0].partition(_LAST_VALUE)
    why = "writes tool calls in a way that cannot be read back"
    for form in CALL_FORMS:
        dialect = replace(findings.dialect, calls=QWEN_XML if form is QWEN_JSON and "<function=" in start else form)
        ends = findings.ends | {token for token in dialect.ends if token in tokens}
        at = first_of(ends, tail)
        parts = dialect.read(start + _LAST_VALUE + tail[:at], prompt)
        if tuple(with_declared_types(call, _TOOLS) for call in parts.tool_calls) != calls or _THOUGHT in parts.text:
            continue
        if at is not None:
            return replace(findings, dialect=dialect, ends=ends)
        why = "has no end token after a tool call"
    raise _NotProvedError(why)


def _example_call(renderer: Renderer, findings: Findings) -> str:
    _, reply = _reply_in(renderer, findings.rules, _exchange([ToolCall("NAME", {"PARAMETER": "VALUE"})]))
    reply = reply[: first_of(findings.ends, reply)]
    return reply[findings.dialect.calls.position_in(reply) :]
