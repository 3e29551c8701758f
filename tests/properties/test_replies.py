"""What a model writes. The tool calls' own forms are in tests/actors/tokens/test_tool_calls.py."""

import json

from hypothesis import given
from hypothesis import strategies as st

from sandloop.actors.envs.bash_tool import FENCED, actions_in
from sandloop.actors.envs.code.environment import extract_code
from sandloop.actors.envs.openenv import read_action
from sandloop.actors.tokens.generate import Reply
from sandloop.actors.tokens.tool_calls import (
    MalformedCallError,
    ToolCall,
    fenced_blocks,
    parse_tool_calls,
    split_reasoning,
    with_declared_types,
    written,
)
from tests.properties.strategies import examples, json_values, mixtures, names

prose = st.text("ab .\n`{", max_size=8).filter(lambda text: "```" not in text)
bodies = mixtures("ls", " ", "\n", "`", "echo '```'", "<tool_call>", size=5).filter(
    lambda text: not any(line.lstrip().startswith("```") for line in text.split("\n"))
)
near_fences = mixtures("```", "bash", "python", "\n", "\r", " ", "\0", "\ud800", "def f", "<think>", "</think>")


@examples(50)
@given(st.lists(st.tuples(prose, st.sampled_from(["", "bash", "Python", "c++"]), bodies), max_size=3))
def test_fenced_blocks_come_back_as_they_were_written(blocks):
    text = "".join(f"{before}\n```{language}\n{body}\n```\n" for before, language, body in blocks)
    found = [(block.language, block.text, block.closed) for block in fenced_blocks(text)]
    assert found == [(language.lower(), body, True) for _, language, body in blocks]


@examples(100)
@given(near_fences, st.sampled_from(["", "```bash\n"]), st.sampled_from(["", "\n```"]))
def test_any_reply_gives_one_command_that_bash_can_take_or_is_malformed(text, before, after):
    try:
        (command,) = actions_in(Reply(before + text + after, {}), FENCED)
    except MalformedCallError as error:
        assert "command" in str(error)
    else:
        assert b"\0" not in command.encode() and command in (before + text).encode(errors="replace").decode()


@examples(50)
@given(st.lists(prose, max_size=2), st.lists(prose, max_size=2), prose)
def test_the_answer_is_the_block_that_defines_the_function(before, after, tail):
    code = f"def f():\n    return {tail!r}"
    reply = "".join(f"```python\n{body}\n```\n" for body in (*before, code, *after))
    assert extract_code(reply, {"functions": ["f"]}) == code


@examples(50)
@given(near_fences.filter(lambda text: "</think>" not in text), near_fences, st.booleans())
def test_what_was_thought_is_never_part_of_the_answer(thought, answer, template_opened_it):
    assert split_reasoning(f"{'' if template_opened_it else '<think>'}{thought}</think>{answer}")[1] == answer


@examples(50)
@given(st.dictionaries(names, json_values, max_size=3), st.sampled_from(["json", "xml"]))
def test_a_call_that_we_write_reads_back_with_its_declared_types(arguments, form):
    types = {name: {"type": "string" if isinstance(value, str) else "object"} for name, value in arguments.items()}
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in arguments.items()}
    tagged = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    xml = f"<tool_call>\n<function=f>\n{tagged}</function>\n</tool_call>"
    (call,) = parse_tool_calls(xml if form == "xml" else written(ToolCall("f", arguments)))
    assert with_declared_types(call, [{"name": "f", "parameters": {"properties": types}}]).arguments == arguments


@examples(50)
@given(st.text("ab }\n", max_size=5), st.dictionaries(names, json_values, max_size=3), prose)
def test_an_openenv_action_is_found_among_prose(before, action, after):
    assert read_action(before + json.dumps(action) + after, {}) == action


@examples(100)
@given(
    mixtures("{", "}", '"a"', ":", "-", "9" * 400, ".5", "1e999", "NaN", '{"a":', "[" * 5000, size=6),
    st.sampled_from(["string", "integer", "number", "array"]),
)
def test_any_reply_gives_an_action_that_json_can_hold_or_none(text, kind):
    action = read_action(text, {"required": ["a"], "properties": {"a": {"type": kind}}})
    assert json.loads(json.dumps(action)) == action and (action is not None or kind != "string")
