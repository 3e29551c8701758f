"""Any OpenEnv server, over its WebSocket. The policy sees observations as JSON, and answers with an action."""

import asyncio
import contextlib
import itertools
import json
import random
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from actors.envs.protocol import EpisodeSandbox, Grade
from actors.envs.settings import EnvSettings
from actors.errors import BadInputError, OutOfTokensError, SandboxLostError, TaskBrokenError
from actors.records import Outcome, Task, Turn
from actors.redaction import redact
from actors.tokens.generate import Generate

_CALL_TIMEOUT = 120.0
_MAX_BACK_OFF = 5.0
_REFUSED_ACTION = ("VALIDATION_ERROR", "EXECUTION_ERROR")
_NUMBERS = {"integer": r"-?\d{1,18}", "number": r"-?\d{1,18}(\.\d+)?"}


def read_action(text: str, schema: dict[str, Any]) -> dict[str, Any] | None:
    """The first JSON object. If the action has one required field, a bare value will do."""
    required = schema.get("required", ())
    kind = schema["properties"][required[0]].get("type") if len(required) == 1 else None
    for opening in itertools.islice(re.finditer(r"\{", text), 20):
        with contextlib.suppress(ValueError, RecursionError):
            action = dict(json.JSONDecoder(parse_constant=str).raw_decode(text, opening.start())[0])
            if kind != "string" or required[0] in action:  # A bare text may hold braces of its own.
                return action
    if kind == "string":
        return {required[0]: text.strip()}
    number = re.search(_NUMBERS[kind], text) if kind in _NUMBERS else None
    return {required[0]: (int if kind == "integer" else float)(number[0])} if number else None


def _shown(observation: Any) -> str:
    if isinstance(observation, dict):
        observation = {name: value for name, value in observation.items() if name != "metadata"}
    return json.dumps(observation, ensure_ascii=False, separators=(",", ":"))


class OpenEnvEnvironment:
    lowest_reward, highest_reward = -1.0, 1.0
    needs_sandbox = False

    def __init__(self, settings: EnvSettings) -> None:
        if not settings.url:
            raise BadInputError("env.url: not set. Give the address of the OpenEnv server.")
        self._settings, self._url = settings, re.sub("^ws", "http", settings.url.rstrip("/").removesuffix("/ws"))
        self._lowest = self.lowest_reward if settings.lowest_reward is None else settings.lowest_reward
        self._timeout = settings.command_timeout or _CALL_TIMEOUT
        self._schema: dict[str, Any] | None = None

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """The server holds the state."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        await sandbox.ready()  # From here on, a lost session is tried like a lost sandbox.
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout)) as client:
                if self._schema is None:
                    async with client.get(f"{self._url}/schema", raise_for_status=True) as response:
                        self._schema = (await response.json())["action"]
                async with self._session(client, task) as (connection, state):
                    return await self._play(task, sandbox, generate, connection, state)
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise SandboxLostError(redact(f"the OpenEnv server at {self._url}: {str(error) or 'no answer'}")) from None

    @contextlib.asynccontextmanager
    async def _session(self, client: aiohttp.ClientSession, task: Task) -> AsyncIterator[tuple["_Connection", Any]]:
        """A full server is waited for."""
        back_off = 0.05
        while True:
            async with client.ws_connect(f"{self._url}/ws", max_msg_size=64 << 20) as socket:
                connection = _Connection(socket, self._timeout)
                try:
                    ok, state = await connection.call("reset", task.data.get("reset", {}))
                    if ok:
                        yield connection, state
                        return
                finally:
                    await connection.close()
            if state.get("code") != "CAPACITY_REACHED":
                kind = TaskBrokenError if state.get("code") in _REFUSED_ACTION else SandboxLostError
                raise kind(f"the OpenEnv server's reset failed: {state.get('message')}")
            await asyncio.sleep(random.uniform(0.5, 1) * (back_off := min(2 * back_off, _MAX_BACK_OFF)))

    async def _play(
        self, task: Task, sandbox: EpisodeSandbox, generate: Generate, connection: "_Connection", state: Any
    ) -> Grade:
        assert self._schema is not None
        fields = {name: value for name, value in self._schema.get("properties", {}).items() if name != "metadata"}
        how = f"Reply to each observation with one action, as a JSON object with these fields: {json.dumps(fields)}"
        how += f" {json.dumps(self._schema['$defs'])}" if "$defs" in self._schema else ""
        messages = self._settings.opening_messages(task, None)
        own = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n".join([*own, how])})
        seen, total, wasted = _shown(state["observation"]), 0.0, False
        if messages[-1]["role"] == "user":
            seen = f"{messages.pop()['content']}\n\n{seen}"
        for _ in range(self._settings.max_turns_for(task)):
            if state.get("done"):
                break
            try:
                reply = await generate(messages := [*messages, {"role": "user", "content": seen}])
            except OutOfTokensError:
                return Grade(min(total, self._lowest), Outcome.TOKEN_LIMIT)
            messages.append(reply.message)
            action = read_action(reply.text, self._schema)
            ok, answer = (False, {}) if action is None else await connection.call("step", action)
            if ok:
                state, seen, total = answer, _shown(answer["observation"]), total + (answer.get("reward") or 0)
            elif action is None or answer.get("code") in _REFUSED_ACTION:
                wasted, seen = True, f"That is no valid action. {_complaint(answer)}".strip()
            else:
                raise SandboxLostError(f"the OpenEnv session failed: {answer.get('message')}")
            sandbox.record(Turn(json.dumps(action) if ok else None, seen, 0 if ok else None))
            if not ok and self._settings.on_malformed_call == "end":
                return Grade(min(total, self._lowest), Outcome.MALFORMED_CALL)
        if state.get("done"):
            return Grade(total)
        # Otherwise a policy that is about to lose could do better by stalling.
        graded = self._settings.grade_at_limit and not wasted
        return Grade(total if graded else min(total, self._lowest), Outcome.TURN_LIMIT)


def _complaint(error: dict[str, Any]) -> str:
    problems = [f"{'.'.join(map(str, one.get('loc', ())))}: {one.get('msg')}" for one in error.get("errors", ())]
    return ("; ".join(problems) or str(error.get("message", "")))[:500]


class _Connection:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, timeout: float) -> None:
        self._socket, self._timeout = socket, timeout
        self._received: asyncio.Queue[str | None] = asyncio.Queue()
        # Reading all the time also answers the server's pings while the policy thinks.
        self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._received.put_nowait(message.data)
        finally:
            self._received.put_nowait(None)

    async def call(self, kind: str, data: Any) -> tuple[bool, dict[str, Any]]:
        """Whether an observation came back, and that or the error."""
        # A full server says so and hangs up, without waiting for a request.
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": kind, "data": data})
        if (text := await asyncio.wait_for(self._received.get(), self._timeout)) is None:
            raise ConnectionError("it closed the session")
        answer = json.loads(text)
        return answer["type"] == "observation", answer["data"]

    async def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": "close"})
        self._reading.cancel()
        await asyncio.wait([self._reading])
