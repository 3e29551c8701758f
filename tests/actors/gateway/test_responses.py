"""The official SDK against the Responses API. Each reply and event must also pass the SDK's own models, strictly."""

import asyncio
import json

import pytest
from pydantic import BaseModel, TypeAdapter

from sandloop.actors.errors import EngineLostError
from sandloop.actors.gateway.gateway import Gateway
from sandloop.actors.records import Outcome
from tests.support.gateway import SCHEMA, call, served

openai = pytest.importorskip("openai", reason="the openai SDK is not installed")
types = pytest.importorskip("openai.types.responses")
EVENT = TypeAdapter(types.ResponseStreamEvent)
ASK = [{"role": "user", "content": "List the files."}]
BASH = {"type": "function", "name": "bash", "description": "Run it.", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file.", "format": GRAMMAR}
REMOTE = {"type": "namespace", "name": "remote", "description": "On the server.", "tools": [BASH, PATCH]}


def without_unknown_fields(value):
    """The SDK's models keep a field that they do not know, so a misspelt one would pass."""
    if isinstance(value, BaseModel):
        assert not value.model_extra, value
        without_unknown_fields([field for _, field in value])
    elif isinstance(value, list):
        for item in value:
            without_unknown_fields(item)
    return value


def written_in(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def response_in(stream):
    """The last event's response, once the events before it have been seen to build up just that."""
    events = []
    for block in stream.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(without_unknown_fields(EVENT.validate_json(data.removeprefix("data: "), strict=True)))
            assert name == f"event: {events[-1].type}"
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert (events[0].response.id, events[0].response.output) == (response.id, [])
    for index, item in enumerate(response.output):
        added, *filling, done = (event for event in events if getattr(event, "output_index", None) == index)
        assert (added.item.id, written_in(added.item), done.item) == (item.id, "", item)
        assert {event.item_id for event in filling} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in filling) == written_in(item)
    return response


class Client:
    def __init__(self, gateway, stream, key=None):
        self.sdk = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key or gateway.key, max_retries=0)
        self._stream = stream

    async def ask(self, items, **options):
        raw = await self.sdk.responses.with_raw_response.create(
            model="any", input=items, stream=self._stream, **options
        )
        text = (await raw.http_response.aread()).decode()
        if not self._stream:
            return without_unknown_fields(types.Response.model_validate_json(text, strict=True))
        async for _ in raw.parse():  # The SDK raises at an error in mid-stream.
            pass
        return response_in(text)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
async def connect(request):
    made = []
    yield lambda gateway, **options: made.append(Client(gateway, request.param, **options)) or made[-1]
    for client in made:
        await client.sdk.close()


def answered(history, response):
    """The history that an agent sends next."""
    calls = [item for item in response.output if item.type.endswith("_call")]
    outputs = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "a b"} for item in calls]
    return [*history, *response.output, *outputs]


def kinds(response):
    return [item.type for item in response.output]


def prompt_of(gateway, turn=0):
    return gateway.policy._template.decode(gateway.tap.requests[turn].prompt_ids.tolist())


XML = "<tool_call>\n<function=bash>\n<parameter=command>\n7\n</parameter>\n<parameter=timeout>\n5\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_5_think"])
async def test_a_tool_loop_with_reasoning_is_one_segment_of_exactly_the_sampled_tokens(connect, template):
    opening, first = ("", XML) if template == "qwen3_5_think" else ("<think>\n", call(command="7", timeout=5))
    script = [
        f"{opening}Hm, é.\n</think>\n\nLooking.\n{first}\n{first}",
        f"{opening}More.\n</think>\n\n{first}",
        f"{opening}So.\n</think>\n\nTwo.",
    ]
    options = {"tools": [BASH], "instructions": "Be brief.", "store": False, "include": ["reasoning.encrypted_content"]}
    async with served(*script, template=template) as gateway:
        client = connect(gateway)
        response = await client.ask(ASK, **options)
        assert kinds(response) == ["reasoning", "message", "function_call", "function_call"]
        thought, _, one, other = response.output
        assert (written_in(thought), response.output_text, response.status) == ("Hm, é.", "Looking.", "completed")
        assert (one.name, one.namespace, json.loads(one.arguments)) == ("bash", None, {"command": "7", "timeout": 5})
        assert one.call_id != other.call_id
        history = answered(ASK, response)
        response = await client.ask(history, **options)
        assert kinds(response) == ["reasoning", "function_call"]
        # Many agents drop the reasoning.
        history = [item for item in answered(history, response) if getattr(item, "type", "") != "reasoning"]
        response = await client.ask(history, **options)
        assert (kinds(response), response.output_text) == (["reasoning", "message"], "Two.")
        usage = (await client.ask([*answered(history, response), *ASK], **options)).usage
    sizes = len(gateway.tap.requests[3].prompt_ids), len(script[2]) + 1
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (*sizes, sum(sizes))
    assert len(gateway.policy.segments) == 1 and "Be brief." in prompt_of(gateway)
    gateway.tap.assert_exact(gateway.policy.segments)


async def test_custom_tools_and_namespaces_are_functions_to_the_model_and_themselves_to_the_agent(connect):
    calls = [
        call("patch", input='+"é"\n'),
        call("remote__bash", command="ls"),
        call("remote__patch", input="-\ud800"),
        call("patch", file="a"),
        call("made_up"),
    ]
    async with served("\n".join(calls), "Done.") as gateway:
        client = connect(gateway)
        response = await client.ask(ASK, tools=[BASH, PATCH, REMOTE])
        assert [(item.type, item.namespace, item.name, written_in(item)) for item in response.output] == [
            ("custom_tool_call", None, "patch", '+"é"\n'),
            ("function_call", "remote", "bash", '{"command": "ls"}'),
            ("custom_tool_call", "remote", "patch", "-?"),
            ("custom_tool_call", None, "patch", '{"file": "a"}'),
            ("function_call", None, "made_up", "{}"),
        ]
        await client.ask(answered(ASK, response), tools=[BASH, PATCH, REMOTE])
    assert all(shown in prompt_of(gateway) for shown in ("remote__patch", "On the server.", "[+-].*"))
    assert prompt_of(gateway, 1).count("<tool_response>\na b") == 5 and len(gateway.policy.segments) == 1
    gateway.tap.assert_exact(gateway.policy.segments)


async def test_a_history_from_elsewhere_is_shown_in_the_models_own_form_and_not_trained(connect):
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [REMOTE]},
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Look."}, picture]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"},
        {"type": "custom_tool_call", "call_id": "1", "namespace": "remote", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Applied."}]},
    ]
    async with served(call("remote__bash")) as gateway:
        (item,) = (await connect(gateway).ask(history)).output
    assert (item.namespace, item.name) == ("remote", "bash")
    for shown in ("Look.\n[input_image left out]", call("remote__patch", input="+a"), "<tool_response>\nApplied."):
        assert shown in prompt_of(gateway)
    gateway.tap.assert_exact(gateway.policy.segments)


async def test_a_cut_reply_is_incomplete_and_it_and_an_empty_one_are_continued_in_the_same_segment(connect):
    async with served("one two", "<think>\nHm, well", "", f"{call()} and so on", turn_tokens=70) as gateway:
        client = connect(gateway)
        response = await client.ask("List the files.", tools=[BASH], max_output_tokens=3, temperature=0, top_p=0.1)
        assert (response.output_text, response.status, response.output[0].status) == ("one", *["incomplete"] * 2)
        assert response.incomplete_details.reason == "max_output_tokens"
        history = [*answered(ASK, response), *ASK]
        response = await client.ask(history, tools=[BASH], max_output_tokens=10)
        assert ([written_in(item) for item in response.output], response.status) == (["Hm", ""], "incomplete")
        history = [*answered(history, response), *ASK]
        response = await client.ask(history, tools=[BASH])
        assert (kinds(response), response.status, response.incomplete_details) == (["message"], "completed", None)
        response = await client.ask([*answered(history, response), *ASK], tools=[BASH], max_output_tokens=65)
        assert gateway.tap.completions[3].truncated
        assert (kinds(response), response.status) == (["function_call"], "completed")
    assert {(request.temperature, len(request.shaping)) for request in gateway.tap.requests} == {(0.7, 0)}
    assert len(gateway.policy.segments) == 1
    gateway.tap.assert_exact(gateway.policy.segments)


async def test_the_sdks_stream_helper_builds_up_and_parses_the_reply():
    class Bash(BaseModel):
        command: str

    reply = f"<think>\nHm.\n</think>\n\nLooking.\n{call('Bash', command='ls')}\n{call('patch', input='+a')}"
    async with served(reply, gateway=Gateway(keep_alive=0.02)) as gateway, Client(gateway, True).sdk as sdk:
        gateway.tap.delay = 0.1
        tools = [openai.pydantic_function_tool(Bash), PATCH]
        async with sdk.responses.stream(model="any", input=ASK, tools=tools) as stream:
            snapshots = [event.snapshot async for event in stream if hasattr(event, "snapshot")]
            response = await stream.get_final_response()
    assert snapshots == ["Looking.", '{"command": "ls"}']
    assert (response.output[2].parsed_arguments, response.output[3].input) == (Bash(command="ls"), "+a")


async def test_retries_record_one_turn_whether_they_overlap_follow_or_follow_a_hang_up(connect):
    async with served([call(command=str(n)) for n in range(99)]) as gateway:
        client = connect(gateway)
        gateway.tap.delay = 0.3
        asking = asyncio.create_task(client.ask(ASK, tools=[BASH]))
        while not gateway.session.was_called:
            await asyncio.sleep(0.01)
        asking.cancel()
        # Codex sends other metadata with each try.
        tries = [client.ask(ASK, tools=[BASH], extra_body={"client_metadata": {"try": str(n)}}) for n in range(2)]
        one, other = await asyncio.gather(*tries)
        assert one.output == other.output == (await client.ask(ASK, tools=[BASH])).output
        await client.ask(answered(ASK, one), tools=[BASH])
    assert (len(gateway.tap.requests), len(gateway.policy.segments)) == (2, 1)
    gateway.tap.assert_exact(gateway.policy.segments)


async def test_overflow_has_its_code_and_a_shorter_history_goes_on(connect):
    async with served("Yes.", max_tokens=2000) as gateway:
        client = connect(gateway)
        history = answered(ASK, await client.ask(ASK))
        with pytest.raises(openai.BadRequestError) as refused:
            await client.ask([*history, {"role": "user", "content": "x" * 2000}])
        assert (refused.value.code, gateway.session.limit) == ("context_length_exceeded", Outcome.TOKEN_LIMIT)
        await client.ask("In short.")
        assert gateway.session.limit is None and len(gateway.policy.segments) == 2


UNSERVED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id: .* send the whole history in input"),
    ({"conversation": "conv_1"}, "conversation: .* send the whole history in input"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt: .* Send its text in instructions"),
    ({"background": True}, "background: "),
    ({"context_management": [{"type": "compaction"}]}, "context_management: "),
    ({"tools": [{"type": "web_search"}]}, "the type web_search is not served. Offer function and custom tools"),
    ({"tools": [REMOTE | {"tools": [REMOTE]}]}, "the type namespace is not served"),
    ({"tools": [REMOTE, BASH | {"name": "remote__bash"}]}, "two of them as remote__bash. Rename one"),
    ({"items": [*ASK, {"type": "item_reference", "id": "msg_1"}]}, "by its id, .* Set store to false"),
    ({"items": [*ASK, {"id": "msg_1"}]}, "by its id"),
    ({"items": [{"type": "compaction", "encrypted_content": "."}]}, "the type compaction is not served"),
    ({"items": [{"type": "reasoning", "id": "rs_1", "summary": []}]}, "at least one message"),
    ({"items": [{"role": "narrator", "content": "."}]}, "role: should be"),
]


async def test_what_is_not_served_is_refused_with_the_way_out_and_costs_no_turn(connect):
    async with served("Yes.", max_turns=1) as gateway:
        client = connect(gateway)
        for options, why in UNSERVED:
            with pytest.raises(openai.BadRequestError, match=why):
                await client.ask(**{"items": ASK} | options)
        with pytest.raises(openai.NotFoundError, match=r"Only POST to .*/v1/responses"):
            await client.sdk.responses.retrieve("resp_1")
        with pytest.raises(openai.AuthenticationError):
            await connect(gateway, key=gateway.key[:-1]).ask(ASK)
        history = answered(ASK, await client.ask(ASK, background=False, previous_response_id=None))
        with pytest.raises(openai.BadRequestError, match="has used its 1 turns"):
            await client.ask([*history, *ASK])


async def test_a_slow_reply_arrives_whole_and_a_lost_engine_is_an_error_even_in_mid_stream(connect):
    async def fail(request):
        raise EngineLostError("gone")

    async with served("Yes.", gateway=Gateway(keep_alive=0.02)) as gateway:
        client = connect(gateway)
        gateway.tap.delay = 0.2
        response = await client.ask(ASK)
        assert response.output_text == "Yes." and len(gateway.tap.requests) == 1
        gateway.tap._generate = fail
        with pytest.raises(openai.APIError, match="not available"):
            await client.ask([*answered(ASK, response), *ASK])
        assert isinstance(gateway.session.failure, EngineLostError)


async def test_an_overflow_in_mid_stream_is_an_error_event_with_its_code_in_both_places():
    malformed = f"<tool_call>\n{'x' * 900}"
    async with served(malformed, max_tokens=2000, gateway=Gateway(keep_alive=0.02)) as gateway:
        gateway.tap.delay = 0.1
        status, text = await gateway.post({"input": ASK, "tools": [BASH], "stream": True}, "/v1/responses")
    event = EVENT.validate_json(text.rpartition("data: ")[2], strict=True)
    assert (status, event.type, event.code, event.error["code"]) == (200, "error", *["context_length_exceeded"] * 2)
