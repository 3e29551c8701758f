"""The `generate` of an episode whose model is behind a chat API: it keeps the messages, and has no tokens."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from sandloop.actors.engines.chat import ChatAnswer, ChatPrompt
from sandloop.actors.engines.partial_completion import up_to_its_stop
from sandloop.actors.engines.protocol import Request
from sandloop.actors.errors import OutOfTokensError, PromptTooLongError, TooLongError
from sandloop.actors.records import Assignment, Message, Segment
from sandloop.actors.recovery.log import EpisodeLog
from sandloop.actors.tokens.chat_messages import as_function_tool, for_the_api, read_call
from sandloop.actors.tokens.dialect import Dialect
from sandloop.actors.tokens.generate import Options, Reply
from sandloop.actors.tokens.tool_calls import MalformedCallError
from sandloop.actors.worker.policy import EngineRouter, checked_options, episode_limit
from sandloop.actors.worker.settings import RolloutSettings

log = logging.getLogger("sandloop")

_CHARACTERS_A_TOKEN = 4
_REASONING_FIELDS = ("reasoning_content", "reasoning")
# Some providers refuse a later request if a reply with tool calls comes back without its reasoning.
_SENT_BACK = ("role", "content", "tool_calls", *_REASONING_FIELDS, "reasoning_details", "extra_content")
_NOT_FOR_THE_API = {"temperature", "max_tokens", "stop", "stop_after", "stop_after_block"}


@dataclass(eq=False)
class _Conversation:
    """One unbroken history, which becomes one segment."""

    tools: list[dict[str, Any]]
    messages: list[Message] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    tokens: int = 0
    """As the API counted them, without the reasoning."""
    last_reply: Message | None = None
    in_use: bool = False


class ChatPolicy:
    """The `Generate` of one episode with the `api` engine. Its segments have messages and tools, and empty arrays.

    Stop texts are applied here and never sent, since some models refuse them and others take only four.

    So the rest of a reply after a stop text is still paid for. `rollout.max_tokens` goes by the API's counts, and new
    text is estimated. Reasoning is stored, but never graded.
    """

    has_tools = True

    paused_seconds = 0.0
    """An API's cache is not ours to keep."""

    def __init__(
        self, engines: EngineRouter, settings: RolloutSettings, assignment: Assignment, log: EpisodeLog | None = None
    ) -> None:
        self.log = log or EpisodeLog()
        self.turn_tokens = settings.turn_tokens
        self._engines = engines
        self._settings = settings
        self._assignment = assignment
        self._restarts = 0
        self._forget_all()

    def _forget_all(self) -> None:
        self._conversations: list[_Conversation] = []
        self._as_received: dict[str, Message] = {}
        """The replies that have tool calls, by their keys."""
        self._calls = 0
        self._limit = self._settings.max_tokens

    def restart(self) -> None:
        self._restarts += 1
        self._forget_all()

    def forget(self, reply: Reply) -> None:
        self._conversations = [one for one in self._conversations if one.last_reply is not reply.message]

    @property
    def segments(self) -> tuple[Segment, ...]:
        empty = Segment.empty()
        return tuple(
            replace(empty, messages=tuple(one.messages), tools=tuple(one.tools)) for one in self._conversations
        )

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        train = options.get("train", True)
        is_first = train and not self._conversations
        tools = [as_function_tool(tool) for tool in options.get("tools") or ()]
        messages = [dict(message) for message in messages]  # The caller may change its own later.
        keys = [_key(message) for message in messages]
        conversation = self._conversation_for(keys, tools) if train else _Conversation(tools)
        known = len(conversation.keys)
        tokens = conversation.tokens + _estimate(*keys[known:], "" if known or not tools else json.dumps(tools))
        if tokens >= self._limit:
            why = f"the prompt has about {tokens} tokens, and the rollout settings allow {self._limit}"
            raise _too_long(why, tokens, self._limit, is_first)
        sent = [self._as_received.get(key, message) for key, message in zip(keys, messages, strict=True)]
        request = self._request(ChatPrompt(messages=for_the_api(sent), tools=tools), options, self._limit - tokens)
        conversation.in_use = True
        try:
            answer = await self._answer(request)
        finally:
            conversation.in_use = False
        if answer.ending == "no_room":
            # An agent shortens its history by these two figures, of which the API gives neither in a fixed form.
            raise _too_long(f"the API says: {answer.message['content']}", tokens, tokens * 3 // 4, is_first)
        reply = _read(answer, request, tokens)
        if is_first:
            self._limit = episode_limit(self._settings, reply.prompt_tokens, self._settings.max_tokens)
        if "tool_calls" in reply.message:
            received = {name: value for name, value in answer.message.items() if name in _SENT_BACK}
            self._as_received[_key(reply.message)] = received
        if train:
            self._record(conversation, messages[known:], reply)
            conversation.tokens = reply.prompt_tokens + max(0, reply.sampled_tokens - answer.reasoning_tokens)
        return reply

    def _conversation_for(self, keys: list[str], tools: list[dict[str, Any]]) -> _Conversation:
        """The longest that the messages continue. Where they branch off, or two calls continue one, a new one."""
        free = [one for one in self._conversations if one.tools == tools and not one.in_use]
        continued = [one for one in free if one.keys == keys[:-1][: len(one.keys)]]
        return max(continued, key=lambda one: len(one.keys), default=_Conversation(tools))

    def _request(self, prompt: ChatPrompt, options: Options, room: int) -> Request:
        overrides = checked_options(options)
        return Request(
            prompt.as_ids(),
            max_tokens=min(overrides.max_tokens or self.turn_tokens, room),
            temperature=self._assignment.temperature if overrides.temperature is None else overrides.temperature,
            stop=overrides.stop,
            stop_after=overrides.stop_after,
            stop_after_block=overrides.stop_after_block,
            turn=self._calls,
            shaping=overrides.model_dump(exclude=_NOT_FOR_THE_API, exclude_unset=True, exclude_none=True),
        )

    async def _answer(self, request: Request) -> ChatAnswer:
        """From the episode's log if it is there, so that no reply is paid for twice."""
        call = self._calls
        self._calls += 1
        restarts = self._restarts
        logged = self.log.reply(call, request)
        if logged:
            return ChatAnswer.from_ids(logged.token_ids)
        try:
            completion = await self._engines.generate(self._assignment.engine, request)
        except asyncio.CancelledError:
            if restarts == self._restarts and call == self._calls - 1:
                self._calls -= 1  # A replayed agent asks for a cancelled turn again.
            raise
        if restarts != self._restarts:
            raise asyncio.CancelledError  # The new try's reward owes nothing to this reply.
        answer = ChatAnswer.from_ids(completion.token_ids)
        self.log.add_reply(call, request, completion, answer.as_json().decode())
        for notice in answer.notices:
            log.warning("%s", notice)
        return answer

    def _record(self, conversation: _Conversation, added: Sequence[Message], reply: Reply) -> None:
        """Only the segment's copy of a reply has its reasoning and its usage."""
        stored = dict(reply.message)
        if reply.reasoning:
            stored["reasoning_content"] = reply.reasoning
        stored["usage"] = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens}
        conversation.messages += [*added, stored]
        conversation.keys += map(_key, [*added, stored])
        conversation.last_reply = reply.message
        if conversation not in self._conversations:
            self._conversations.append(conversation)


def _key(message: Message) -> str:
    return json.dumps([message["role"], message.get("content"), message.get("tool_calls")], ensure_ascii=False)


def _estimate(*texts: str) -> int:
    return sum(map(len, texts)) // _CHARACTERS_A_TOKEN


def _too_long(why: str, tokens: int, limit: int, is_first: bool) -> TooLongError:
    return (PromptTooLongError if is_first else OutOfTokensError)(why, tokens, limit)


def _read(answer: ChatAnswer, request: Request, estimated_prompt: int) -> Reply:
    received = answer.message
    reasoning = next((received[name] for name in _REASONING_FIELDS if isinstance(received.get(name), str)), "")
    whole_text = received["content"]
    unclear = None
    if not reasoning:
        parts = Dialect().read(whole_text, with_calls=False, cut_short=answer.ending == "cut_off")
        reasoning, whole_text, unclear = parts.reasoning, parts.text, parts.malformed
        whole_text = whole_text.lstrip() if reasoning else whole_text
    calls = [{name: call[name] for name in ("id", "type", "function")} for call in received.get("tool_calls", ())]
    # The API writes calls after the text, so a stop in the text would take them away.
    content = whole_text if calls else up_to_its_stop(whole_text, request)
    stops_met = [stop for stop in request.stop if stop in content and not calls]
    stopped_at = min(stops_met, key=content.index, default=None)
    message = {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
    reply = Reply(
        text=content.partition(stopped_at)[0] if stopped_at else content,
        message=message,
        truncated=answer.ending == "cut_off" and content == whole_text and not stopped_at,
        malformed=None if calls else unclear,
        reasoning=reasoning,
        stopped_at=stopped_at,
        prompt_tokens=answer.prompt_tokens or estimated_prompt,
        sampled_tokens=answer.completion_tokens or _estimate(_key(message)),
    )
    try:
        return replace(reply, tool_calls=tuple(map(read_call, calls)))
    except MalformedCallError as error:
        return replace(reply, malformed=str(error))
