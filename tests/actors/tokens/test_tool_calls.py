import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandloop.actors.tokens.tool_calls import (
    MalformedCallError,
    ToolCall,
    fenced_blocks,
    parse_tool_calls,
    split_reasoning,
)

PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=p>", "</parameter>", "\n", "```"]
PIECES += ['{"name": "f"', ', "arguments": ', "{}", "}", "[", '"', "1", "é"]
mixtures = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


@given(mixtures)
def test_any_command_survives_the_json_form(command):
    text = f"Now:\n<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"
    assert parse_tool_calls(text * 2) == [ToolCall("bash", {"command": command})] * 2


@given(mixtures.filter(lambda text: "</parameter>" not in text))
def test_a_command_survives_the_xml_form_unless_it_opens_another_value(command):
    text = f"<tool_call>\n<function=bash>\n<parameter=command>\n{command}\n</parameter>\n</function>\n</tool_call>"
    if "<parameter=p>" in command:  # The very text of a call that lacks a closing tag.
        with pytest.raises(MalformedCallError, match="no closing tag before <parameter=p>"):
            parse_tool_calls(text)
    else:
        assert parse_tool_calls(text * 2) == [ToolCall("bash", {"command": command})] * 2


@given(mixtures)
def test_any_text_gives_calls_or_the_one_error(text):
    try:
        assert len(parse_tool_calls(text)) <= text.count("</tool_call>")
    except MalformedCallError:
        assert "tool_call>" in text or "<function=" in text


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "bash", "arguments": {"command": "ls"}</tool_call>',
        '{"name": "bash", "arguments": {"command": "ls"}}',
        '["bash"]</tool_call>',
        '{"name": "bash", "arguments": 3}</tool_call>',
        "<function=bash><parameter=command>rm -rf bui",
        "[" * 100_000,
    ],
    ids=range(6),
)
def test_a_broken_or_cut_call_is_malformed(call):
    with pytest.raises(MalformedCallError):
        parse_tool_calls("<tool_call>" + call)


def test_fenced_blocks_know_their_language_and_whether_they_closed():
    blocks = fenced_blocks("Try: ```Bash\nls\necho '```'\n```\ntext\n```\ncut")
    assert [(b.language, b.text, b.closed) for b in blocks] == [("bash", "ls\necho '```'", True), ("", "cut", False)]


@pytest.mark.parametrize("line", ["`" * 1_000_000 + "!", "```" + " " * 1_000_000 + "!"], ids=["backticks", "spaces"])
def test_a_reply_that_repeats_one_character_does_not_stall_the_search_for_a_fence(line):
    assert fenced_blocks(line) == []


def test_unfinished_reasoning_holds_no_action():
    assert [split_reasoning(text) for text in ("<think>a", "<think>a</think>b", "b")] == [
        ("a", ""),
        ("a", "b"),
        ("", "b"),
    ]
