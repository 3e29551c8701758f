"""The gateway's requests and streams. Whole requests are mutated in tests/actors/gateway/test_bad_requests.py."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandloop.actors.gateway import anthropic, openai, responses
from sandloop.actors.gateway.exchange import ChatMessage, ChatRequest, ChatResponse, RefusedError, ToolUse
from tests.properties.strategies import examples, json_values, mixtures, names, with_one_odd_value

texts = mixtures("\n\n", "\r", "data: ", "[DONE]", "\u2028", size=4)
uses = st.lists(
    st.builds(ToolUse, names, names, st.dictionaries(names, json_values, min_size=1, max_size=2)), max_size=2
)


def in_openais_words(system, question, text, calls, output):
    functions = [{"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in calls]
    messages = [
        {"role": "developer", "content": system},
        {"role": "user", "content": [{"type": "text", "text": question}]},
        {"role": "assistant", "content": text, "tool_calls": functions},
        {"role": "tool", "content": output},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    return {"messages": messages, "tools": [tool], "max_tokens": 5, "stop": "x"}


def in_anthropics_words(system, question, text, calls, output):
    blocks = [{"type": "tool_use", "id": one.id, "name": one.name, "input": one.arguments} for one in calls]
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": text}, *blocks]},
        {"role": "user", "content": [{"type": "tool_result", "content": output}]},
    ]
    tool = {"name": "f", "input_schema": {"type": "object"}}
    return {"system": system, "messages": messages, "tools": [tool], "max_tokens": 5, "stop_sequences": ["x"]}


def in_the_words_of_responses(system, question, text, calls, output):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": question}]},
        {"type": "reasoning", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
        *({"type": "function_call", "call_id": one.id, "name": one.name, "arguments": one.arguments} for one in calls),
        {"type": "function_call_output", "output": output},
    ]
    for item in items[3:-1]:
        item["arguments"] = json.dumps(item["arguments"])
    tool = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    return {"instructions": system, "input": items, "tools": [tool], "max_output_tokens": 5}


def with_every_kind_of_tool(*said):
    body = in_the_words_of_responses(*said)
    custom = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "."}}
    body["input"] += [
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [custom]}]},
        {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "c", "input": "i"},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "o"}]},
    ]
    return body


@examples(30)
@given(texts.filter(bool), texts, texts, uses, texts)
def test_a_conversation_is_heard_alike_in_every_dialect(system, question, text, calls, output):
    said = (system, question, text, calls, output)
    one, other = openai.read(in_openais_words(*said)), anthropic.read(in_anthropics_words(*said))
    heard = [ChatMessage("system", system), ChatMessage("user", question), ChatMessage("assistant", text, tuple(calls))]
    assert one.messages == other.messages == [*heard, ChatMessage("tool", output)]
    assert (
        (one.tools, one.max_tokens, one.stop) == (other.tools, 5, ("x",)) == (other.tools, other.max_tokens, other.stop)
    )
    third = responses.read(in_the_words_of_responses(*said))
    as_text = tuple(ToolUse(use.id, use.name, json.dumps(use.arguments)) for use in calls)
    assert third.messages == [*heard[:2], ChatMessage("assistant", text, as_text), ChatMessage("tool", output)]
    assert (third.tools, third.max_tokens) == (one.tools, 5)


@pytest.mark.parametrize(
    ("dialect", "write"),
    [(openai, in_openais_words), (anthropic, in_anthropics_words), (responses, with_every_kind_of_tool)],
)
def test_a_request_with_any_one_odd_value_is_heard_as_text_or_refused(dialect, write):
    for body in with_one_odd_value(write("s", "q", "t", [ToolUse("1", "f", {"a": 1})], "o")):
        try:
            assert all(isinstance(message.text, str) for message in dialect.read(body).messages)
        except RefusedError as error:
            assert error.status == 400


def events(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


@examples(30)
@given(texts, uses)
def test_a_stream_adds_up_to_the_reply(text, calls):
    ask, said = (
        ChatRequest("m", [], [], None, (), True, False),
        ChatResponse("1", text, "", tuple(calls), False, None, 1, 1),
    )
    arguments = [one.arguments for one in calls]
    deltas = [event["choices"][0]["delta"] for event in events(openai.streamed(ask, said))]
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert [json.loads(c["function"]["arguments"]) for d in deltas for c in d.get("tool_calls", ())] == arguments
    deltas = [event.get("delta", {}) for event in events(anthropic.streamed(ask, said))]
    assert "".join(delta.get("text", "") for delta in deltas) == text
    assert [json.loads(delta["partial_json"]) for delta in deltas if "partial_json" in delta] == arguments
    deltas = [(event["type"], event["delta"]) for event in events(responses.streamed(ask, said)) if "delta" in event]
    assert "".join(delta for kind, delta in deltas if "output_text" in kind) == text
    assert [json.loads(delta) for kind, delta in deltas if "arguments" in kind] == arguments


@examples(30)
@given(texts, texts, uses)
def test_the_items_of_a_response_are_heard_as_the_one_reply_that_they_came_from(text, reasoning, calls):
    ask = ChatRequest("m", [], [], None, (), False)
    items = responses.whole(ask, ChatResponse("1", text, reasoning, tuple(calls), False, None, 1, 1))["output"]
    (heard,) = responses.read({"input": items}).messages
    assert (heard.role, heard.text, [use.id for use in heard.uses]) == ("assistant", text, [use.id for use in calls])
