"""Any OpenEnv server, over its WebSocket. The policy sees observations as JSON, and answers with an action."""

import asyncio
import contextlib
import itertools
import json
import random
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from sandloop.actors.envs.protocol import EpisodeSandbox, Grade
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import BadInputError, OutOfTokensError, SandboxLostError, ServiceError, TaskBrokenError
from sandloop.actors.records import Outcome, Task, Turn
from sandloop.actors.redaction import redact
from sandloop.actors.tokens.generate import Generate, Reply

_CALL_TIMEOUT = 120.0
_MAX_BACK_OFF = 5.0
_RAISED = "EXECUTION_ERROR"
_REFUSED_ACTION = ("VALIDATION_ERROR", _RAISED)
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
    if not number:
        return None
    return {required[0]: int(number[0]) if kind == "integer" else float(number[0])}


def _shown(observation: Any) -> str:
    if isinstance(observation, dict):
        observation = {name: value for name, value in observation.items() if name != "metadata"}
    return json.dumps(observation, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class _Step:
    """An action that reached the environment's own code on the server."""

    seen: str
    """The observation before it."""
    action: dict[str, Any]
    error: str | None
    """What the server raised at it, if anything."""
    reply: Reply
    reward: float


class OpenEnvEnvironment:
    """Plays each episode in a session of its own on the server at `env.url`. The reward is the sum of the steps'.

    The policy sees the action's schema, and the task's prompt before the first observation. A refused action is
    explained to it, and costs a turn.

    An exception on the server counts as a refused action, unless the server is at fault. To find out, an episode that
    did not win is repeated in a new session. It is excluded if a step then goes differently, or if the server now
    raises at a step that worked in another episode. This needs repeatable games.
    """

    lowest_reward = -1.0
    highest_reward = 1.0
    needs_sandbox = False

    def __init__(self, settings: EnvSettings) -> None:
        if not settings.url:
            raise BadInputError("env.url: not set. Give the address of the OpenEnv server.")
        self._settings = settings
        self._url = re.sub("^ws", "http", settings.url.rstrip("/").removesuffix("/ws"))
        self._range = settings.reward_range(self.lowest_reward, self.highest_reward)
        self._timeout = settings.command_timeout or _CALL_TIMEOUT
        self._schema: dict[str, Any] | None = None
        self._control: tuple[Task, _Step] | None = None
        """The last first step that the server took without an exception."""

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """The server holds the state."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        await sandbox.ready()  # From here on, a lost session is tried like a lost sandbox.
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout)) as client:
                if self._schema is None:
                    async with client.get(f"{self._url}/schema", raise_for_status=True) as response:
                        self._schema = (await response.json())["action"]
                steps: list[_Step] = []
                async with self._session(client, task) as (connection, state):
                    total, outcome = await self._play(task, sandbox, generate, connection, state, steps)
                has_won = outcome is Outcome.SUBMITTED and total >= self._range.highest
                await self._rule_out_the_server(client, task, steps, has_won)
                return self._grade(total, outcome, steps)
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise SandboxLostError(redact(f"the OpenEnv server at {self._url}: {str(error) or 'no answer'}")) from None

    def _grade(self, total: float, outcome: Outcome, steps: list[_Step]) -> Grade:
        """The `total` is the same either way. What is not a step's own, such as the cost of stalling, comes last."""
        if self._settings.step_rewards == "sum":
            return Grade(total, outcome)
        for step in steps:
            step.reply.add_reward(step.reward)
        return Grade(total - sum(step.reward for step in steps), outcome)

    async def _rule_out_the_server(
        self, client: aiohttp.ClientSession, task: Task, steps: list[_Step], has_won: bool
    ) -> None:
        """A server reports an illegal action and a fault of its own alike. Only the first follows from the actions."""
        if steps and steps[0].error is None:
            self._control = task, steps[0]
        raised = [number for number, step in enumerate(steps) if step.error is not None]
        if not raised or has_won or not self._settings.replay:
            return
        why = await self._fault_in(client, task, steps[: raised[-1] + 1])
        if why:
            raise ServiceError(f"the OpenEnv server raised at an action that it takes at other times: {why}")
        # Nothing has shown that it still takes any action.
        if steps[-1].error is not None and self._control:
            known_task, known_step = self._control
            why = await self._fault_in(client, known_task, [known_step])
            if why:
                raise ServiceError(f"the OpenEnv server raises at an action that it took before: {why}")

    async def _fault_in(self, client: aiohttp.ClientSession, task: Task, steps: list[_Step]) -> str | None:
        """Repeats the steps in a new session. Returns an exception that only one of the two sessions met."""
        async with self._session(client, task) as (connection, start):
            seen = _shown(start["observation"])
            for step in steps:
                if seen != step.seen:
                    break  # In another game other actions are legal.
                ok, answer = await connection.call("step", step.action)
                if ok and step.error is not None:
                    return step.error or "no message"
                if not ok and step.error is None:
                    return _complaint(answer) or "no message"
                if ok:
                    seen = _shown(answer["observation"])
        return None

    def _unfinished(self, total: float, outcome: Outcome) -> tuple[float, Outcome]:
        """It keeps what it earned, and the rest counts as lost. Otherwise stalling would beat losing."""
        lowest = self._range.lowest
        reward = max(total + min(lowest, 0), lowest) if self._settings.grade_at_limit else lowest
        return min(total, reward), outcome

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
            back_off = min(2 * back_off, _MAX_BACK_OFF)
            await asyncio.sleep(random.uniform(0.5, 1) * back_off)

    def _opening_messages(self, task: Task, schema: dict[str, Any]) -> list[Any]:
        """The task's messages, with the form of an action added to the system prompt."""
        fields = {name: value for name, value in schema.get("properties", {}).items() if name != "metadata"}
        how = f"Reply to each observation with one action, as a JSON object with these fields: {json.dumps(fields)}"
        if "$defs" in schema:
            how += f" {json.dumps(schema['$defs'])}"
        messages = self._settings.opening_messages(task, None)
        if messages and messages[0]["role"] == "system":
            how = "\n".join([messages.pop(0)["content"], how])
        return [{"role": "system", "content": how}, *messages]

    async def _play(
        self,
        task: Task,
        sandbox: EpisodeSandbox,
        generate: Generate,
        connection: "_Connection",
        state: Any,
        steps: list[_Step],
    ) -> tuple[float, Outcome]:
        """Returns the reward and the outcome. Adds to `steps` each action that reached the environment's own code."""
        assert self._schema is not None
        messages = self._opening_messages(task, self._schema)
        seen = _shown(state["observation"])
        total = 0.0
        wasted_a_turn = False
        if messages[-1]["role"] == "user":
            seen = f"{messages.pop()['content']}\n\n{seen}"
        for _ in range(self._settings.max_turns_for(task)):
            if state.get("done"):
                break
            messages = [*messages, {"role": "user", "content": seen}]
            try:
                reply = await generate(messages)
            except OutOfTokensError:
                return self._unfinished(total, Outcome.TOKEN_LIMIT)
            messages.append(reply.message)
            action = read_action(reply.text, self._schema)
            ok, answer = (False, {}) if action is None else await connection.call("step", action)
            reward = (answer.get("reward") or 0) if ok else 0
            if action is not None and (ok or answer.get("code") == _RAISED):
                error = None if ok else _complaint(answer)
                steps.append(_Step(_shown(state["observation"]), action, error, reply, reward))
            if ok:
                state = answer
                seen = _shown(answer["observation"])
                total += reward
                sandbox.record(Turn(json.dumps(action), seen, 0))
                continue
            if action is not None and answer.get("code") not in _REFUSED_ACTION:
                raise SandboxLostError(f"the OpenEnv session failed: {answer.get('message')}")
            wasted_a_turn = True
            seen = f"That is no valid action. {_complaint(answer)}".strip()
            sandbox.record(Turn(None, seen))
            if self._settings.on_malformed_call == "end":
                return self._unfinished(total, Outcome.MALFORMED_CALL)
        if state.get("done"):
            return total, Outcome.SUBMITTED
        if self._settings.grade_at_limit and not wasted_a_turn:
            return total, Outcome.TURN_LIMIT
        return self._unfinished(total, Outcome.TURN_LIMIT)


def _complaint(error: dict[str, Any]) -> str:
    problems = [f"{'.'.join(map(str, one.get('loc', ())))}: {one.get('msg')}" for one in error.get("errors", ())]
    return ("; ".join(problems) or str(error.get("message", "")))[:500]


class _Connection:
    """One session's WebSocket, on which each request gets one answer."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, timeout: float) -> None:
        self._socket = socket
        self._timeout = timeout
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
        text = await asyncio.wait_for(self._received.get(), self._timeout)
        if text is None:
            raise ConnectionError("it closed the session")
        answer = json.loads(text)
        return answer["type"] == "observation", answer["data"]

    async def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": "close"})
        self._reading.cancel()
        await asyncio.wait([self._reading])
