"""What was only mentioned is never run, what is run is what the model wrote, and no call is missed in silence."""

import ast
import json

import pytest

from sandloop.actors.envs.bash_tool import BASH_TOOL, FENCED, actions_in
from sandloop.actors.tokens.tool_calls import MalformedCallError
from tests.actors.tokens.test_dialects import GO, REPLIES, deepseek, says
from tests.support.dialects import policy_on
from tests.support.tasks import fenced


def call(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"


def xml(command, end="</parameter>\n"):
    return f"<tool_call>\n<function=bash>\n<parameter=command>\n{command}\n{end}</function>\n</tool_call>"


def llama(command):
    return json.dumps({"name": "bash", "parameters": {"command": command}})


GEMMA_CALL = '<|tool_call>call:bash{command:<|"|>ls<|"|>}<tool_call|>'
TURN_ENDS = {"llama3_1": "<|eot_id|>", "gemma4": "<|tool_response>", "mistral_medium_3_5": "</s>", "gptoss": "<|call|>"}
MARKS = "printf '\n<think>\na\n</think>\n' > f"


async def reply_to(name, text, **options):
    return await policy_on(name, [text + TURN_ENDS.get(name, "<|im_end|>")])(GO, **options)


@pytest.mark.parametrize(
    ("name", "text", "commands"),
    [
        ("qwen3", f"<think>a</think><think>maybe {call('rm x')} no</think>Done", []),
        ("qwen3", f"<think>It has </think> in it. Or {call('rm x')} but no.\n</think>\nDone", []),
        ("qwen3", f"<think>It has `</think>`. Or {call('rm x')} but no.\n</think>\n{call('ls')}", ["ls"]),
        ("qwen3", f"<think>Or {call('echo a</think>')} but no.</think>{call('ls')}", ["ls"]),
        ("qwen3", f"<think>a</think>I will write of <think> tags.\n{call(MARKS)}", [MARKS]),
        ("qwen3_5_think", f"ok\n</think>\n\nHm\n<think>\nmaybe {xml('rm x')} no.\n</think>\n{xml('ls')}", ["ls"]),
        ("qwen3_5_think", f"It has </think> in it.\n</think>\n{xml(MARKS)}{xml(MARKS)}", [MARKS, MARKS]),
        ("qwen3_5_think", f"Let me list.\n{xml('ls')}", ["ls"]),
        ("qwen3_5_think", f"Let me write.\n{xml(MARKS)}", [MARKS]),
        ("qwen3_coder", xml(MARKS), [MARKS]),
        ("qwen3_coder", "I'll look." + xml("ls").removeprefix("<tool_call>"), ["ls"]),
        ("qwen2_5", f"{call('ls')}\nThen strip `</think>` from it.", ["ls"]),
        ("gemma4", f"<|channel>thought\nok {GEMMA_CALL}", ["ls"]),
        ("mistral_medium_3_5", '<think>[TOOL_CALLS]bash[ARGS]{"command": "rm x"} no</think>Done', []),
        ("llama3_1", '{"parameters": {"command": "a"}, "name": "bash"}', ["a"]),
        ("llama3_1", f"{llama('a')}, {llama('b')}", ["a", "b"]),
        ("llama3_1", '<function=bash>{"command": "a"}</function>', ["a"]),
    ],
)
async def test_only_the_calls_that_are_meant_are_read(name, text, commands):
    reply = await reply_to(name, text, tools=[BASH_TOOL])
    assert ([one.arguments["command"] for one in reply.tool_calls], reply.malformed) == (commands, None)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("qwen2_5", f"{call('ls')}\nThen strip </think> from it.", "</think> leaves it unclear"),
        ("qwen3", f"<think>It has:\n</think>\nOr {call('rm x')} but no.\n</think>Done", "unclear"),
        ("qwen3", f"Okay. <think>maybe {call('rm x')} no</think>Done", "unclear"),
        ("qwen3", f"{call('ls')}\n<think>or {call('rm x')}", "<think> leaves it unclear"),
        ("qwen3", f"<think>{call('ls')}</think>", "inside your reasoning"),
        ("qwen3_5_think", f"Or {xml('rm x')} but no.", "inside your reasoning"),
        ("qwen3_5_think", f"Not {xml('rm x')} but {xml('ls')}", "inside your reasoning"),
        ("qwen2_5", call("ls").removeprefix("<tool_call>"), "does not start"),
        ("qwen3_coder", "Or " + xml("ls").removeprefix("<tool_call>\n"), "does not start"),
        ("qwen3_coder", xml("ls", "") + xml("pwd"), "no closing tag"),
        ("qwen3_coder", xml("ls\n<parameter=timeout>\n5"), "no closing tag"),
        ("llama3_1", f"{llama('a')} and {llama('b')}", "does not start"),
        ("llama3_1", f"[{llama('a')}]", "does not start"),
    ],
)
async def test_in_doubt_nothing_is_run_and_the_model_is_told_why(name, text, reason):
    reply = await reply_to(name, text, tools=[BASH_TOOL])
    assert not reply.tool_calls and reason in reply.malformed


@pytest.mark.parametrize("before", ["Or ", "It has </think> in it. Or "])
async def test_a_call_after_which_the_reasoning_is_cut_off_is_not_run(before):
    text = before + xml("rm x")
    reply = await reply_to("qwen3_5_think", f"{text} but no", tools=[BASH_TOOL], max_tokens=len(text))
    assert reply.truncated and not reply.tool_calls


@pytest.mark.parametrize("name", REPLIES)
@pytest.mark.parametrize("command", ["echo <think> a </think>", "echo a</think>", "echo a<think>"])
async def test_arguments_may_hold_the_marks_in_every_family(name, command):
    reply = await policy_on(name, [says(name, command)])(GO, tools=[BASH_TOOL])
    assert ([one.arguments for one in reply.tool_calls], reply.reasoning) == ([{"command": command}], "Hm.")


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("glm4moe", "<arg_key>b</arg_key><arg_value>"),
        ("deepseekv4_1_flash", deepseek('<|DSML| parameter name="b" string="true">')),
    ],
)
async def test_a_value_that_runs_on_into_the_next_is_malformed(name, inner):
    text = says(name, f"ls\n{inner}5")
    assert "no closing tag" in (await policy_on(name, [text])(GO, tools=[BASH_TOOL])).malformed


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("qwen3", "Okay.\n<think>\nmaybe"),
        ("qwen3", "<think>a</think><think>maybe"),
        ("qwen3", "<think>It has </think> in it. Maybe"),
        ("mistral_medium_3_5", "<think>\nmaybe"),
        ("gptoss", "<|channel|>final<|message|><think>maybe"),
    ],
)
async def test_the_engine_does_not_stop_at_a_block_that_the_reader_takes_for_reasoning(name, before):
    command = f"cat <<E\n{MARKS}\nE"
    reply = await reply_to(name, f"{before}\n{fenced('rm x')}\nno\n</think>\n{fenced(command)}", stop_after_block=True)
    assert actions_in(reply, FENCED) == [command]


async def test_a_block_after_a_stray_opening_mark_is_not_run():
    reply = await reply_to("qwen3", f"Okay. <think>maybe\n{fenced('rm x')}\nno</think>", stop_after_block=True)
    with pytest.raises(MalformedCallError, match="unclear"):
        actions_in(reply, FENCED)


async def test_stops_count_in_an_answer_of_gpt_oss_that_has_a_format():
    reply = await reply_to("gptoss", "<|channel|>final <|constrain|>json<|message|>a json b", stop=["json"])
    assert (reply.text, reply.stopped_at) == ("a ", "json")


@pytest.mark.parametrize("string", ['"ls \\\n -l"', '"""a \\\n b\nc"""', '"""a\\\\\nb"""', 'r"""a\\n \\\nb\nc"""'])
async def test_a_string_in_a_python_call_means_what_it_does_in_python(string):
    text = f"<function_calls>bash(command={string})</function_calls>"
    (read,) = (await reply_to("olmo3_instruct", text, tools=[BASH_TOOL])).tool_calls
    assert read.arguments == {"command": ast.literal_eval(string)}
