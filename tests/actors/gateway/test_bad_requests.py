"""No request, however malformed, ends anything but itself."""

import asyncio
import contextlib
import copy
import gzip
import json
import random
import socket

import aiohttp
import pytest

from sandloop.actors.errors import ActorLostError
from sandloop.actors.gateway.gateway import Gateway
from sandloop.actors.gateway.router import running_router
from sandloop.actors.gateway.session import Session
from sandloop.actors.gateway.settings import GatewaySettings
from tests.support.gateway import SCHEMA, TOOLS, call, new_policy, served
from tests.support.processes import eventually

ASK = [{"role": "user", "content": "Go."}]
USE = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
BLOCKS = [{"type": "thinking", "thinking": "."}, {"type": "tool_use", "id": "1", "name": "bash", "input": {"a": 1}}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}, {"type": "image"}]}
FUNCTION = {"type": "function", "name": "bash", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "."}}
ITEMS = [
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
    {"type": "function_call", "call_id": "1", "name": "bash", "arguments": '{"command": "ls"}'},
    {"type": "custom_tool_call", "call_id": "2", "namespace": "files", "name": "patch", "input": "+a"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
    {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "b"}]},
]
COMMON = {"model": "m", "max_tokens": 200, "stream": False}
SOUND = {
    "/v1/chat/completions": COMMON
    | {"tools": TOOLS, "stop": ["x"], "n": 1, "stream_options": {"include_usage": True}}
    | {
        "messages": [
            *ASK,
            {"role": "assistant", "content": None, "tool_calls": [USE]},
            {"role": "tool", "content": "a"},
        ]
    },
    "/v1/messages": COMMON
    | {"tools": [{"name": "bash", "input_schema": SCHEMA}], "stop_sequences": ["x"], "system": "Hi."}
    | {"messages": [*ASK, {"role": "assistant", "content": BLOCKS}, {"role": "user", "content": [RESULT]}]},
    "/v1/responses": {"model": "m", "max_output_tokens": 200, "stream": True, "instructions": "Hi."}
    | {"tools": [FUNCTION, {"type": "namespace", "name": "files", "tools": [CUSTOM]}], "input": [*ASK, *ITEMS]},
}
ODD = [
    None,
    True,
    0,
    -1,
    10**30,
    1.5,
    float("nan"),
    "",
    "\0",
    "\ud800",
    "<|im_end|>",
    "system",
    "assistant",
    "tool",
    "{",
]
ODD += [
    [],
    [[]],
    [None],
    ["a"],
    {},
    {"type": "text"},
    {"role": []},
    {"anyOf": [1]},
    "x" * 3000,
    json.loads("[" * 300 + "]" * 300),
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key]) if len(str(value[key])) < 600 else ()


def mutated(body, draw):
    body = json.loads(json.dumps(body))
    for _ in range(draw.randint(1, 3)):
        holder, key = draw.choice(list(places(body)))
        if draw.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(draw.choice(ODD))
    data = json.dumps(body).encode()
    at = draw.randrange(len(data))
    return draw.choice([data] * 8 + [data[:at], data[:at] + draw.randbytes(3) + data[at:], b"[" * 100_000])


@contextlib.asynccontextmanager
async def between_two_turns(template="qwen3"):
    async with served(call(command="ls", timeout="5"), template=template, max_turns=10_000) as gateway:
        reply = await gateway.chat([{"role": "user", "content": "The real one."}], tools=TOOLS)
        yield gateway
        await gateway.chat([{"role": "user", "content": "The real one."}, reply, *ASK], tools=TOOLS)
        assert not gateway.session.failure and not gateway.session.over.is_set()
    assert sum(message["role"] == "assistant" for message in gateway.policy.segments[0].messages) == 2


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("path", SOUND)
async def test_a_mutated_request_is_served_or_refused_in_its_dialect(path, template):
    draw, statuses = random.Random(f"{path}{template}"), []
    async with between_two_turns(template) as gateway:
        for _ in range(300):
            status, text = await gateway.post(body := mutated(SOUND[path], draw), path)
            assert status in (200, 400), (body[:2000], text)
            if status == 400:
                error = json.loads(text)
                assert error["error"]["type"] == "invalid_request_error" and ("type" in error) == ("messages" in path)
            statuses.append(status)
    assert 30 < statuses.count(200) < 270


async def test_broken_http_bombs_and_a_flood_of_connections_end_only_themselves():
    draw = random.Random(0)
    async with between_two_turns() as gateway:
        head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {gateway.key}\r\nConnection: close\r\n".encode()
        bomb = gzip.compress(b" " * (50 << 20))
        raw = {
            head + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(bomb), bomb): b" 413 ",
            head + b"Content-Length: 99999999999\r\n\r\n": b" 413 ",
            head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n": b" 400 ",
            head.replace(b"sk-", b"\xff\xfe") + b"\r\n": b" 401 ",
            b"GET /v1/models HTTP/1.0\r\n\r\n": b" 404 ",
            b"GET /../../etc/passwd HTTP/1.0\r\n\r\n": b" 404 ",
        }
        place = "127.0.0.1", int(gateway.url.rpartition(":")[2])
        for request, status in raw.items():
            reader, writer = await asyncio.open_connection(*place)
            writer.write(request)
            assert status in await reader.readline()
            writer.close()
        flood = []
        for _ in range(100):
            flood.append(connection := await asyncio.open_connection(*place))
            connection[1].write(head[: draw.randrange(len(head))])
        await eventually(lambda: sum(reader.at_eof() or bool(reader.exception()) for reader, _ in flood) >= 60)
        for _, writer in flood:
            writer.close()
        await asyncio.sleep(0.1)


async def test_a_body_far_past_the_context_is_refused_without_being_encoded():
    async with served("Yes.", max_tokens=1000) as gateway:
        status, text = await gateway.post({"messages": [{"role": "user", "content": "x" * 400_000}]})
    # An estimate: encoded, it would be a token a byte.
    assert status == 400 and "you sent 1000" in text


async def test_the_router_finds_each_episode_by_its_key_and_a_key_dies_with_its_episode():
    async def dead_worker(call):
        raise ActorLostError("it died")

    async def ask(access):
        headers = {"Authorization": f"Bearer {access.key}"}
        async with client.post(
            f"{access.url}/v1/chat/completions", json={"messages": ASK}, headers=headers
        ) as response:
            return (await response.json())["choices"][0]["message"]["content"] if response.ok else response.status

    async with running_router(GatewaySettings()) as router, aiohttp.ClientSession() as client:
        routes = [router.new_route(), router.new_route()]
        workers = [Gateway(route=route) for route in routes]
        for route, worker in zip(routes, workers, strict=True):
            router.connect(route, worker.answer)
        async with workers[0].opened(Session(new_policy(["one"])[0], 5), None) as first:
            async with workers[1].opened(Session(new_policy(["two"])[0], 5), None) as second:
                assert [await ask(first), await ask(second)] == ["one", "two"]
            assert [await ask(first), await ask(second)] == ["one", 401]
            router.connect(routes[0], dead_worker)
            assert await ask(first) == 401 and first.url.startswith("http://127.0.0.1:")


async def test_a_listener_serves_only_its_own_episode_and_closes_with_it():
    shared = Gateway()
    async with served("one", gateway=shared) as first:
        async with served("two", gateway=shared) as second:
            assert (await first.post({"messages": ASK}, key=second.key))[0] == 401
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(second.url.rpartition(":")[2])))
