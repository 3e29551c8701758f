"""One episode's calls to the gateway: which are turns, which are retries or side calls, and when they must end."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sandloop.actors.errors import PromptTooLongError, TaskBrokenError, TooLongError
from sandloop.actors.gateway.exchange import ChatRequest, ChatResponse, RefusedError, ToolUse
from sandloop.actors.gateway.history import ReplyHistory, ResolvedHistory, StoredReply
from sandloop.actors.records import Message, Outcome
from sandloop.actors.tokens.generate import Generate, Reply
from sandloop.actors.tokens.tool_calls import ToolCall, with_declared_types

UNTRAINED_MODEL = "untrained"
_OF_THE_CHAT = r"(for |of )?(this|the|our) (conversation|chat|session|thread)\b"
_TITLE = re.compile(rf"You are a title generator|\btitle {_OF_THE_CHAT}", re.IGNORECASE)
_SUMMARY = re.compile(rf"Your task is to create a detailed summary of|\bsummar(y|i[sz]e) {_OF_THE_CHAT}", re.IGNORECASE)
# An agent that sends one request more often than this wants another reply, not the one that it missed.
_RETRIES = 3
# An agent that can shorten its history has done so by then.
_OVERFLOWS = 10
_SPARE_SIDE_CALLS = 8
_TOOL_SETS = 16


@dataclass
class _Answering:
    """A request whose reply is being sampled, or has been. A retry of it gets that same reply."""

    task: "asyncio.Task[StoredReply]"
    tools: object
    """Kept alive, since its id is part of the key."""
    given: int = 0
    """How often the agent has been handed the reply."""

    def is_wanted_again(self) -> bool:
        if not self.task.done() or self.task.cancelled():
            return True
        return not self.task.exception() and not self.task.result().came_back and self.given <= _RETRIES


class _BusyClock:
    """Measures for how long at least one of several calls has been under way."""

    def __init__(self) -> None:
        self._calls = 0
        self._busy_since = 0.0
        self._earlier_seconds = 0.0

    @property
    def seconds(self) -> float:
        if self._calls:
            return self._earlier_seconds + time.monotonic() - self._busy_since
        return self._earlier_seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._calls:
            self._busy_since = time.monotonic()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._earlier_seconds += time.monotonic() - self._busy_since


class Session:
    """Turns one agent's requests into calls of the policy, within the episode's limits.

    The agent environment makes one for each episode. Once the agent has ended, it reads here how the calls went.

    Each sampled token is trained in one segment only. After a malformed call, the model is told and tries again, which
    costs a turn. A request past the episode's limits is refused, and ten overflows of the context in a row end the
    agent's work.
    """

    def __init__(self, generate: Generate, max_turns: int, tell_of_malformed_calls: bool = True) -> None:
        self._generate = generate
        self._max_turns = max_turns
        self._tell_of_malformed_calls = tell_of_malformed_calls
        self._history = ReplyHistory()
        self._answering: dict[int, _Answering] = {}
        self._tasks: set[asyncio.Task[StoredReply]] = set()
        self.turns = 0
        self._side_calls = 0
        self._overflows = 0
        """Trained calls in a row whose history was too long."""
        self._tool_sets: list[list[dict[str, Any]]] = []
        self._has_tools = False
        self._lone: list[tuple[StoredReply, Reply]] = []
        """Trained replies to requests without tools that continued nothing. They may turn out to be titles."""
        self.last_reply: ChatResponse | None = None
        self.last_result: str | None = None
        """The last result of a tool that the policy was shown."""
        self.limit: Outcome | None = None
        """The limit that its last call met."""
        self.failure: Exception | None = None
        """What went wrong on our side. It excludes the episode."""
        self.too_long: PromptTooLongError | None = None
        self.over = asyncio.Event()
        """Set once no further call can be served."""
        self.answered_tools: set[str] = set()
        """The tools whose calls the agent has sent back."""
        self.was_called = False
        self.turned_away = False
        """Whether a call came after it was over."""
        self._sampling_clock = _BusyClock()

    @property
    def sampling_seconds(self) -> float:
        """For how long at least one call has been waiting for an engine."""
        return self._sampling_clock.seconds

    async def reply(self, request: ChatRequest, patience: float | None = None) -> ChatResponse | None:
        """None if it takes longer than `patience`: asking again then waits on. A caller that leaves cancels nothing."""
        self.was_called = True
        self.answered_tools.update(use.name for message in request.messages for use in message.uses)
        answering = self._answering_for(request)
        done, _ = await asyncio.wait([answering.task], timeout=patience)
        if not done:
            return None
        if answering.task.cancelled():
            raise RefusedError("The episode has ended.", 401)
        answering.given += 1
        return answering.task.result().response

    def _answering_for(self, request: ChatRequest) -> _Answering:
        """That of an earlier request which this one repeats, or else a new one."""
        history = self._history.resolve(request.messages)
        tools = self._shared_copy_of(request.tools)
        key = hash((history.digest, id(tools), request.model, request.max_tokens, request.stop))
        earlier = self._answering.get(key)
        if earlier and earlier.is_wanted_again():
            return earlier
        task = asyncio.create_task(self._answer(replace(request, tools=tools), history))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: self._drop_if_failed(key, done))
        self._answering[key] = _Answering(task, tools)
        return self._answering[key]

    def _shared_copy_of(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Equal lists of tools become one object, whose id can then stand for them in a key."""
        if tools not in self._tool_sets:
            self._tool_sets = [*self._tool_sets[-_TOOL_SETS:], tools]
        return self._tool_sets[self._tool_sets.index(tools)]

    def _drop_if_failed(self, key: int, task: "asyncio.Task[StoredReply]") -> None:
        if (task.cancelled() or task.exception()) and key in self._answering and self._answering[key].task is task:
            del self._answering[key]

    async def close(self) -> None:
        self.over.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _asks_for_a_title_or_summary(self, request: ChatRequest) -> bool:
        """Before the first turn, or in a request that starts to use tools, such words are the task's own."""
        first = request.messages[0]
        last = request.messages[-1]
        texts = []
        if first.role == "system" and not request.tools:
            texts.append(first.text)
        if last.role == "user" and (not request.tools or len(request.messages) > 3):
            texts.append(last.text)
        patterns = [_TITLE, _SUMMARY] if self.turns else [_TITLE]
        return any(pattern.search(text[:2000]) for pattern in patterns for text in texts)

    def _is_side_call(self, request: ChatRequest, history: ResolvedHistory) -> bool:
        if request.model == UNTRAINED_MODEL:
            return True
        continues_without_tools = history.last_reply is not None and history.last_reply.is_plain_turn
        # An agent that has tools offers them in every real turn.
        return self._has_tools and not request.tools and not continues_without_tools

    async def _answer(self, request: ChatRequest, history: ResolvedHistory) -> StoredReply:
        is_side_call = self._is_side_call(request, history)
        train = not is_side_call and not self._asks_for_a_title_or_summary(request)
        # Those words can come from a command's output, which must not buy the policy a free turn.
        is_turn = train or (not is_side_call and history.last_reply is not None)
        if train and request.tools:
            self._has_tools = True
            self._forget_titles()
        reply, hidden = await self._sample_until_well_formed(request, history.messages, train, is_turn)
        response = _response(reply, request.tools)
        stored = StoredReply(response, (*hidden, reply.message), is_plain_turn=is_turn and not request.tools)
        self._history.store(history, stored)
        if train:
            results = (message.text for message in reversed(request.messages) if message.role == "tool")
            self.last_reply = response
            self.last_result = next(results, self.last_result)
        if train and not request.tools and history.last_reply is None:
            self._lone.append((stored, reply))
            self._forget_titles()
        return stored

    async def _sample_until_well_formed(
        self, request: ChatRequest, messages: list[Message], train: bool, is_turn: bool
    ) -> tuple[Reply, list[Message]]:
        """Also returns the malformed replies before it, with what the model was told of them.

        The agent never sees those: it would take a reply without a call for the final one.
        """
        hidden: list[Message] = []
        while True:
            reply = await self._sample(request, [*messages, *hidden], train, is_turn)
            if not reply.malformed or not train:
                return reply, hidden
            if reply.stopped_at or (reply.truncated and reply.sampled_tokens == request.max_tokens):
                return reply, hidden  # The agent's own bound cut it, and would cut the next.
            if not self._tell_of_malformed_calls:
                raise self._end(Outcome.MALFORMED_CALL, reply.malformed)
            advice = "Your reply was cut off." if reply.truncated else reply.malformed
            hidden += [reply.message, {"role": "tool", "content": advice}]

    def _forget_titles(self) -> None:
        """A title is often asked for before the first request shows that the agent has tools."""
        while self._has_tools and self._lone:
            stored, reply = self._lone.pop()
            if not stored.came_back:
                self._generate.forget(reply)
                self.turns -= 1

    def _end(self, limit: Outcome, why: str) -> RefusedError:
        self.limit = limit
        self.over.set()
        return RefusedError(why)

    async def _sample(self, request: ChatRequest, messages: list[Message], train: bool, is_turn: bool) -> Reply:
        if self.over.is_set():
            self.turned_away = True
            raise RefusedError("The episode takes no more calls.")
        if is_turn and self.turns >= self._max_turns:
            raise self._end(Outcome.TURN_LIMIT, f"The episode has used its {self._max_turns} turns.")
        if not is_turn and self._side_calls >= self._max_turns + _SPARE_SIDE_CALLS:
            raise RefusedError("The episode has made too many calls that are not turns.")
        length = min(request.max_tokens or self._generate.turn_tokens, self._generate.turn_tokens)
        self._count(is_turn, 1)  # Before sampling, since other calls may arrive meanwhile.
        try:
            with self._sampling_clock.running():
                reply = await self._generate(
                    messages, tools=request.tools, max_tokens=length, stop=request.stop, train=train
                )
        except (TaskBrokenError, TooLongError, RecursionError) as error:
            self._count(is_turn, -1)
            raise self._refusal(error, train) from None
        except Exception as error:
            self.failure = error
            self.over.set()
            raise RefusedError("The model is not available.", 500) from None
        if train and not self.over.is_set():
            self.limit = None
            self._overflows = 0
        return reply

    def _count(self, is_turn: bool, change: int) -> None:
        if is_turn:
            self.turns += change
        else:
            self._side_calls += change

    def _refusal(self, error: Exception, train: bool) -> RefusedError:
        if not isinstance(error, TooLongError):
            return RefusedError(f"The messages cannot be used: {str(error)[:500]}")
        if train:
            self.limit = Outcome.TOKEN_LIMIT
            self._overflows += 1
            self.too_long = error if isinstance(error, PromptTooLongError) else None
            if self._overflows >= _OVERFLOWS and self.turns:
                self.over.set()
        return RefusedError(str(error), overflow=(error.tokens, error.limit))


def _tool_use(call: ToolCall, tools: Sequence[Mapping[str, Any]]) -> ToolUse:
    arguments = with_declared_types(call, tools).arguments
    # Through JSON, since Python reads NaN and the agents' parsers do not.
    return ToolUse(f"call_{secrets.token_hex(12)}", call.name, json.loads(json.dumps(arguments), parse_constant=str))


def _response(reply: Reply, tools: Sequence[Mapping[str, Any]]) -> ChatResponse:
    text = reply.text
    if reply.tool_calls:
        text = reply.prose.strip()
    elif reply.reasoning:
        text = text.lstrip()
    return ChatResponse(
        id=secrets.token_hex(12),
        text=text,
        reasoning=reply.reasoning,
        uses=tuple(_tool_use(call, tools) for call in reply.tool_calls),
        truncated=reply.truncated,
        stopped_at=reply.stopped_at,
        prompt_tokens=reply.prompt_tokens,
        sampled_tokens=reply.sampled_tokens,
    )
