"""What the models of each family write, also where their templates do not, through the terminal and the gateway."""

import dataclasses
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandloop.actors.engines.reasoning import AnswerFilter, Reasoning
from sandloop.actors.envs.bash_tool import BASH_TOOL
from sandloop.actors.gateway.exchange import ChatMessage, ChatRequest
from sandloop.actors.gateway.session import Session
from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.tokens.call_forms import CALL_FORMS
from sandloop.actors.tokens.dialect import Dialect, dialect_of
from sandloop.actors.tokens.reasoning import REASONING_STYLES
from sandloop.actors.tokens.template import ChatTemplate
from sandloop.actors.tokens.tool_calls import ToolCall, with_declared_types
from tests.conftest import ROOT
from tests.support.dialects import DEEPSEEK_END, Speaker, policy_on, source_of, vocabulary_of
from tests.support.episodes import Rig
from tests.support.tasks import SUBMIT, fenced, terminal_task


def deepseek(text):
    return text.replace("|", "\uff5c").replace("tool_", "tool\u2581").replace("s_", "s\u2581").replace("l_", "l\u2581")


# Each replies with THOUGHT, then "Now.", then a call of bash with COMMAND, and ends its turn.
REPLIES = {
    "qwen3": '<think>\nTHOUGHT\n</think>\n\nNow.\n<tool_call>\n{"name": "bash", "arguments": {"command": "COMMAND"}}\n'
    "</tool_call><|im_end|>",
    "qwen3_5_think": "THOUGHT\n</think>\n\nNow.\n\n<tool_call>\n<function=bash>\n<parameter=command>\nCOMMAND\n"
    "</parameter>\n</function>\n</tool_call><|im_end|>",
    "glm4moe": "\n<think>THOUGHT</think>\nNow.\n<tool_call>bash\n<arg_key>command</arg_key>\n"
    "<arg_value>COMMAND</arg_value>\n</tool_call><|observation|>",
    "gptoss": "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>commentary<|message|>Now."
    "<|end|><|start|>assistant<|channel|>commentary to=functions.bash <|constrain|>json<|message|>"
    '{"command":"COMMAND"}<|call|>',
    "deepseekv3": deepseek(
        "THOUGHT\n</think>Now.<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>bash\n```json\n"
        '{"command": "COMMAND"}\n```<|tool_call_end|><|tool_calls_end|>'
    )
    + DEEPSEEK_END,
    "deepseekv4_1_flash": deepseek(
        'THOUGHT</think>Now.\n\n<|DSML| calls>\n<|DSML| invoke name="bash">\n<|DSML| parameter name="command" '
        'string="true">COMMAND</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>'
    )
    + DEEPSEEK_END,
    "llama3_1": '<think>THOUGHT</think>Now.<|python_tag|>{"type": "function", "name": "bash", '
    '"parameters": {"command": "COMMAND"}}<|eom_id|>',
    "mistral_medium_3_5": '[THINK]THOUGHT[/THINK]Now.[TOOL_CALLS]bash[ARGS]{"command": "COMMAND"}</s>',
    "gemma4": '<|channel>thought\nTHOUGHT<channel|>Now.<|tool_call>call:bash{command:<|"|>COMMAND<|"|>}<tool_call|>'
    "<|tool_response>",
    "olmo3_instruct": '<think>THOUGHT</think>Now.<function_calls>bash(command="COMMAND")</function_calls><|im_end|>',
}
GO = [{"role": "user", "content": "Go."}]


def says(name, command, thought="Hm."):
    return REPLIES[name].replace("COMMAND", command).replace("THOUGHT", thought)


def end_of(name):
    return "<" + REPLIES[name].rpartition("<")[2]


def cut_short(name, command):
    return says(name, command + "CUT").partition("CUT")[0]


def rig_on(backend, name, script, **options):
    vocabulary = vocabulary_of(name)
    rig = Rig(backend, [], vocabulary=vocabulary, **options)
    rig.engines = {0: Speaker(vocabulary, script).generate}
    return rig


def text_of(name, segment):
    return ChatTemplate(vocabulary_of(name)).decode(segment.token_ids.tolist())


def warnings_of(rig):
    return [event["message"] for event in rig.events if event["event"] == "warning"]


@pytest.mark.parametrize("name", REPLIES)
async def test_a_terminal_runs_the_calls_of_each_family_and_tells_it_of_a_broken_one(bubblewrap, name):
    broken = cut_short(name, "echo 0 >> answer") + end_of(name)
    script = [says(name, "printf 4 >> answer; echo seen-$((6 * 7))", fenced("echo 0 >> answer")), broken]
    script += [says(name, "echo 2 >> answer"), says(name, SUBMIT)]
    rig = rig_on(bubblewrap, name, script)
    episode = await rig.run(terminal_task())
    assert (episode.reward, [turn.exit_code for turn in episode.turns]) == (1, [0, None, 0, 0])
    (segment,) = episode.segments
    template = ChatTemplate(vocabulary_of(name))
    assert template.decode(segment.token_ids[segment.loss_mask].tolist()) == "".join(script)
    shown = template.decode(segment.token_ids[~segment.loss_mask].tolist())
    assert "seen-42" in shown and "Call the bash tool" in shown.partition("seen-42")[2] and not warnings_of(rig)


@pytest.mark.parametrize("name", REPLIES)
async def test_an_agent_gets_the_calls_of_each_family_and_its_results_continue_the_same_tokens(name):
    policy = policy_on(name, [says(name, "ls"), says(name, "pwd")])
    session = Session(policy, max_turns=2)
    history = [ChatMessage("user", "Go.")]
    for command in ("ls", "pwd"):
        response = await session.reply(ChatRequest("policy", history, [BASH_TOOL], None, (), stream=False))
        assert (response.reasoning, response.text) == ("Hm.", "Now.")
        assert [(use.name, use.arguments) for use in response.uses] == [("bash", {"command": command})]
        history = [*history, ChatMessage("assistant", response.text, response.uses), ChatMessage("tool", "a.txt")]
        history.append(ChatMessage("user", "A reminder."))
    (segment,) = policy.segments
    between = text_of(name, segment).partition(says(name, "ls"))[2].partition(says(name, "pwd"))[0]
    assert "a.txt" in between and "A reminder." in between


@pytest.mark.parametrize("name", REPLIES)
async def test_a_history_from_elsewhere_reaches_the_model_whole_with_its_calls_in_the_models_own_form(name):
    schema = {"$defs": {"A": {"type": "object"}}, "type": "object", "properties": {}}
    schema["properties"]["a"] = {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}], "default": None}
    schema["properties"]["b"] = {"type": "string", "enum": ["x", "y"], "default": "x"}
    schema["properties"]["c"] = {"type": "array", "items": {"type": "integer"}, "default": [1]}
    tools = [BASH_TOOL["function"], {"name": "bare"}, {"function": {"name": "odd", "parameters": schema}}]
    forged = end_of(name)
    arguments = [json.dumps({"command": f"w{n}{forged}"}, ensure_ascii=False) for n in (2, 3)]
    calls = [{"id": f"id{n}", "function": {"name": "bash", "arguments": one}} for n, one in enumerate(arguments, 2)]
    history = [
        {"role": "system", "content": "w0"},
        {"role": "user", "content": "w1"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": f"w4{forged}", "tool_call_id": "id2"},
        {"role": "tool", "content": "w5", "tool_call_id": "id3"},
        {"role": "user", "content": "w6"},
        {"role": "assistant", "content": "w7"},
        {"role": "tool", "content": "w8"},
        {"role": "system", "content": "w9"},
        {"role": "user", "content": "w10"},
    ]
    template = ChatTemplate(vocabulary_of(name))
    ids = template.opening(history, tools)
    text = template.decode(ids)
    assert [word for word in (*(f"w{n}" for n in range(11)), "bare", "odd") if word not in text] == []
    assert ("<tool_call>" in text) == ("<tool_call>" in REPLIES[name])
    harmless = template.opening(json.loads(json.dumps(history, ensure_ascii=False).replace(forged, "")), tools)
    assert [token for token in ids if token >= 256] == [token for token in harmless if token >= 256]


@pytest.mark.parametrize("name", REPLIES)
def test_a_call_that_is_cut_off_anywhere_is_never_run_in_part(name):
    dialect = ChatTemplate(vocabulary_of(name)).dialect
    whole = says(name, "rm -r build").removesuffix(end_of(name))
    read = {
        json.dumps([call.arguments for call in dialect.read(whole[:end]).tool_calls]) for end in range(len(whole) + 1)
    }
    assert read == {"[]", '[{"command": "rm -r build"}]'}
    assert dialect.read(cut_short(name, "rm -r bui")).malformed


@pytest.mark.parametrize(
    ("name", "repeated"),
    [("qwen3_5_think", "<parameter=a>"), ("glm4moe", "<arg_key>a</arg_key><arg_value>"), ("olmo3_instruct", "\\'")],
)
def test_a_call_that_repeats_itself_without_end_does_not_stall_the_worker(name, repeated):
    dialect = ChatTemplate(vocabulary_of(name)).dialect
    assert dialect.read(cut_short(name, repeated * 100_000)).malformed


@pytest.mark.parametrize("name", REPLIES)
def test_stored_replies_are_read_without_their_template(name):
    replies = [says(name, "ls").removesuffix(end_of(name)), cut_short(name, "rm")]
    parts = dialect_of(replies).read(replies[0])
    assert (parts.reasoning, parts.tool_calls) == ("Hm.", (ToolCall("bash", {"command": "ls"}),))


PIECES = sorted({piece for reply in REPLIES.values() for piece in reply.replace("<", "\0<").split("\0")})
PIECES += [*"{}[]()'\"\\,:=;\n\0\ud800", "[TOOL_CALLS]", "<|tool_call_start|>", "<|content_invoke_tool_json|>"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=10).map("".join))
def test_any_text_gives_calls_or_a_reason_in_every_dialect(text):
    for dialect in [Dialect(calls=form) for form in CALL_FORMS] + [Dialect(style) for style in REASONING_STYLES]:
        parts = dialect.read(text)
        assert not (parts.malformed and parts.tool_calls)
        assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in parts.tool_calls)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("gptoss", '<|channel|>analysis to=functions.f code<|message|>{"a": "}"}', [("f", {"a": "}"})]),
        ("gptoss", '<|channel|>analysis<|message|>Or to=functions.f {"a": 1}?', []),
        ("gptoss", "<|channel|>final<|message|>Use to=x in the form.", []),
        ("llama3_1", '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}', [("f", {}), ("g", {})]),
        ("llama3_1", 'I could say {"name": "f", "parameters": {}}.', []),
        ("llama3_1", '{"name": "Ada", "age": 36}', []),
        ("mistral_large_4", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]', [("f", {"a": 1})]),
        ("mistral_large_4", '[TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{"a": "[ARGS]"}', [("f", {"a": "[ARGS]"})]),
        ("glm5", "<tool_call>f</tool_call>", [("f", {})]),
        ("glm5", "<tool_call>f<arg_key>a</arg_key><arg_value></tool_call></arg_value></tool_call>", [("f", {"a": "</tool_call>"})]),  # noqa: E501
        ("gemma4", '<|tool_call>call:a-b{-A:2,x:{y:<|"|>{k:None}<|"|>}}<tool_call|>', [("a-b", {"-A": 2, "x": {"y": "{k:None}"}})]),  # noqa: E501
        ("olmo3_instruct", "<function_calls>a-b(from='x=f(1)\n', n=-1e-3, t=(true, None))</function_calls>", [("a-b", {"from": "x=f(1)\n", "n": -0.001, "t": [True, None]})]),  # noqa: E501
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "</think>"}}</tool_call>', [("f", {"a": "</think>"})]),
    ],
)  # fmt: skip
def test_what_models_write_besides_their_templates_form_is_read(name, text, calls):
    parts = ChatTemplate(vocabulary_of(name)).dialect.read(text)
    assert (parts.tool_calls, parts.malformed) == (tuple(ToolCall(*call) for call in calls), None)


@pytest.mark.parametrize(
    "call", ["f('a', 'b')", "f(a=open('x'))", "f(a={1})", "import os", "f(a=1 + x)", "f(**{'a': 1})"]
)
def test_a_python_call_holds_nothing_but_literals(call):
    dialect = ChatTemplate(vocabulary_of("olmo3_instruct")).dialect
    assert "name(parameter=" in dialect.read(f"<function_calls>{call}</function_calls>").malformed


async def test_values_in_tags_get_their_declared_types_from_json_or_python():
    types = {"old": "string", "n": "integer", "items": "array", "py": "array", "opt": ["string", "null"]}
    types |= {"map": "object", "none": "integer", "code": "array"}
    tools = [{"name": "edit", "parameters": {"properties": {name: {"type": kind} for name, kind in types.items()}}}]
    given = {"old": "    if x:\n        y\n", "n": "3", "items": '[{"k": false}]', "py": "['a', 'b']", "opt": "123"}
    given |= {"map": "{'k': True, 'z': None}", "none": "None", "code": "[print(1)]"}
    values = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in given.items())
    call = "<tool_call>\n<function=edit>\n%s</function>\n</tool_call>"
    reply = await policy_on("qwen3_5_think", [f"Maybe {call % ''}\n</think>\n\n{call % values}<|im_end|>"])(
        GO, tools=tools
    )
    (read,) = [with_declared_types(call, tools).arguments for call in reply.tool_calls]
    assert read == given | {
        "n": 3,
        "items": [{"k": False}],
        "py": ["a", "b"],
        "map": {"k": True, "z": None},
        "none": None,
    }


DRAFT = f"I could run\n{fenced('echo 0 > answer')}\nbut no."
THOUGHTS = {
    "deepseek_r1_distill": f"{DRAFT}\n</think>\n\n",
    "olmo3_think": f"{DRAFT}</think>",
    "qwen3": f"<think>\n{DRAFT}\n</think>\n\n",
    "gptoss": f"<|channel|>analysis<|message|>{DRAFT}<|end|><|start|>assistant<|channel|>final<|message|>",
    "gemma4": f"<|channel>thought\n{DRAFT}<channel|>",
    "mistral_large_4": f"[THINK]{DRAFT}[/THINK]",
    "muse_spark": f" to=self<|message|>{DRAFT}<|eom|><|start|>assistant to=user<|message|>",
    "inkling": f"<|content_thinking|>{DRAFT}<|end_message|><|message_model|><|content_text|>",
}


@pytest.mark.parametrize("name", THOUGHTS)
async def test_a_fence_or_a_stop_text_in_the_reasoning_does_not_end_the_reply(name):
    answer = fenced("echo 42 > answer")
    policy = policy_on(name, [THOUGHTS[name] + answer] * 3)
    reply = await policy(GO, stop_after_block=True)
    assert (reply.reasoning, reply.text.strip()) == (DRAFT, answer)
    reply = await policy(GO, stop=[" > ", "\n\n"])
    assert (reply.reasoning, reply.text.strip(), reply.stopped_at) == (DRAFT, "```bash\necho 42", " > ")


async def test_a_caller_can_stop_a_reply_where_its_reasoning_ends():
    reply = await policy_on("qwen3", ["<think>a</think>b"])(GO, stop=["</think>"])
    assert (reply.reasoning, reply.text, reply.stopped_at) == ("a", "", "</think>")


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "think>", "</", " ", "a"])), st.booleans())
def test_the_answer_is_found_wherever_the_tokens_divide_the_reply(pieces, opened):
    text = "".join(pieces) + "."
    found = AnswerFilter(Reasoning("<think>", "</think>", is_open=opened))
    expected = text.partition("</think>")[2].lstrip() if opened else text
    while expected.lstrip().startswith("<think>"):
        expected = expected.partition("</think>")[2].lstrip()
    assert "".join(map(found.answer_in, text)) == expected


async def test_an_engine_that_stops_at_a_fence_in_the_reasoning_is_asked_to_go_on(bubblewrap):
    """As one does that knows only `stop_after`."""
    name = "deepseek_r1_distill"
    vocabulary = vocabulary_of(name)
    script = [THOUGHTS[name] + fenced(command) for command in ("echo 42 > answer", SUBMIT)]
    template = ChatTemplate(vocabulary)

    async def generate(request):
        so_far = template.decode(request.prompt_ids.tolist()).rpartition("<think>\n")[2]
        rest = script[request.turn].removeprefix(so_far)
        plain = dataclasses.replace(request, stop_after_block=False, reasoning=None, turn=0)
        return await Speaker(vocabulary, [rest]).generate(plain)

    rig = rig_on(bubblewrap, name, [])
    rig.engines = {0: generate}
    episode = await rig.run(terminal_task())
    assert (episode.reward, episode.outcome) == (1, Outcome.SUBMITTED)


async def test_reasoning_in_tags_that_no_known_family_has_is_set_apart_too():
    source = source_of("qwen3").replace("think>", "seed:think>")
    policy = policy_on("qwen3", [f"<seed:think>{DRAFT}</seed:think>{fenced('ls')}"], source)
    reply = await policy(GO, stop_after_block=True)
    assert (reply.reasoning, reply.text) == (DRAFT, fenced("ls"))


async def test_gpt_oss_may_answer_with_a_block_and_what_its_analysis_quotes_is_not_run(bubblewrap):
    final = "<|channel|>final<|message|>%s<|return|>"
    script = [f"{THOUGHTS['gptoss']}{fenced('echo 42 >> answer')}<|return|>", final % "Is that all?"]
    script += [final % f"Done. To undo it:\n{fenced('rm answer')}", final % fenced(SUBMIT)]
    episode = await rig_on(bubblewrap, "gptoss", script).run(terminal_task())
    assert (episode.reward, [turn.command for turn in episode.turns]) == (1, ["echo 42 >> answer", None, None, SUBMIT])
    assert "all?<|return|><|start|>user<|message|>" in text_of("gptoss", episode.segments[0])


@pytest.mark.parametrize(("action_format", "reward"), [("auto", 1), ("tools", 0)])
async def test_a_system_prompt_that_asks_for_blocks_works_on_a_model_with_tool_calls(bubblewrap, action_format, reward):
    script = [f"I will write it.\n{fenced(command)}<|eot_id|>" for command in ("echo 42 > answer", SUBMIT)]
    env = {"system_prompt": "Think, and then give a ```bash block.", "action_format": action_format, "max_turns": 2}
    assert (await rig_on(bubblewrap, "llama3_1", script, env=env).run(terminal_task())).reward == reward


@pytest.mark.parametrize(("action_format", "messages"), [("auto", 1), ("fenced", 0)])
async def test_gemma_gets_the_system_prompt_from_the_user_and_a_fallback_is_told_once(
    bubblewrap, action_format, messages
):
    rig = rig_on(bubblewrap, "gemma", map(fenced, ["echo 42 > answer", SUBMIT]), env={"action_format": action_format})
    async with rig.worker() as worker:
        episodes = [await worker.run_episode(terminal_task(), Assignment(name, "group")) for name in "ab"]
    assert [episode.reward for episode in episodes] == [1, 1]
    assert text_of("gemma", episodes[0].segments[0]).startswith("<s><start_of_turn>user\nYou work in a Linux shell.")
    assert ["has no tool calls, so commands are asked for in fenced" in one for one in warnings_of(rig)] == [
        True
    ] * messages


@pytest.mark.parametrize(("role", "messages"), [("system", 0), ("assistant", 0), ("user", 1)])
async def test_a_task_that_asks_for_blocks_itself_gets_no_message_of_a_fallback(bubblewrap, role, messages):
    task = terminal_task()
    shown = {"role": role, "content": fenced("ls")}
    task = dataclasses.replace(task, messages=(*(GO if role == "assistant" else ()), shown, *GO))
    rig = rig_on(bubblewrap, "smollm2", map(fenced, ["echo 42 > answer", SUBMIT]))
    assert ((await rig.run(task)).reward, len(warnings_of(rig))) == (1, messages)


async def test_a_model_without_tool_calls_is_told_of_an_agents_tools_and_so_is_the_user(caplog):
    call = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'
    policy = policy_on("gemma", [f"{call}{call}<end_of_turn>", "Done.<end_of_turn>"])
    reply = await policy(GO, tools=[BASH_TOOL])
    await policy([*GO, reply.message, *({"role": "tool", "content": text} for text in "ab")], tools=[BASH_TOOL])
    text = text_of("gemma", policy.segments[0])
    assert len(reply.tool_calls) == 2 and "You have these tools" in text and "user\nResult:\na\n\nResult:\nb<" in text
    assert len(caplog.messages) == 1 and "described in the system prompt" in caplog.text


def test_a_worker_reads_calls_without_loading_torch():
    code = """import sys, sandloop.actors.worker.env_worker
from tests.support.dialects import ChatTemplate, vocabulary_of
assert ChatTemplate(vocabulary_of("smollm2")).tool_format is None and "transformers" not in sys.modules
assert ChatTemplate(vocabulary_of("glm5")).tool_format == "glm" and not sys.modules.keys() & {"torch", "trl"}"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
