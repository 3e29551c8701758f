"""The `generate` of a training episode: it samples from the engines and keeps the tokens."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Unpack

import numpy as np
from pydantic import Field, ValidationError

from sandloop.actors.engines.fences import FirstBlock
from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.engines.reasoning import AnswerFilter, Reasoning
from sandloop.actors.errors import ActorLostError, EngineLostError, OutOfTokensError, PromptTooLongError, TooLongError
from sandloop.actors.records import Assignment, Message, Segment
from sandloop.actors.recovery.log import EpisodeLog
from sandloop.actors.settings import Settings
from sandloop.actors.tokens.conversation import Conversation, Ids, Prompt, TokenCache
from sandloop.actors.tokens.generate import Options, Reply
from sandloop.actors.tokens.template import ChatTemplate, Tools
from sandloop.actors.tokens.tool_calls import FENCE_STOP
from sandloop.actors.worker.settings import RolloutSettings

# Text with more characters than this for each token of the limit is refused unread: encoding it would hold up the
# worker's other episodes.
_MOST_CHARACTERS = 32
# Below this a call is greedy, since dividing by its temperature would overflow.
_LOWEST_TEMPERATURE = 0.01
# Enough for the longest mark that opens reasoning, at one byte a token.
_PROMPT_END_TOKENS = 32
_FENCED_INSTEAD = 'commands are asked for in fenced blocks. Set env.action_format to "fenced" to choose that yourself'
_DESCRIBED_INSTEAD = "the tools are described in the system prompt, and the model is asked to call them in JSON"
_Text = Annotated[str, Field(min_length=1)]


class _TrainableOptions(Settings):
    """Checked here, since a bad value would fail inside an engine that others share."""

    max_tokens: int | None = Field(None, ge=1)
    stop: tuple[_Text, ...] = ()
    stop_after: tuple[_Text, ...] = ()
    stop_after_block: bool = False


class AllOptions(_TrainableOptions):
    """With those that only a call that is not trained may set."""

    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = Field(None, ge=0, lt=1 << 63)
    top_p: float = Field(1, ge=1e-6, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)


def checked_options(options: Options) -> AllOptions:
    given = {name: value for name, value in options.items() if name not in ("tools", "train", "for_lack_of_tools")}
    for name in ("stop", "stop_after"):
        if isinstance(given.get(name), str):
            given[name] = [given[name]]
    try:
        overrides = AllOptions.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"generate: {first['loc'][0]}: {first['msg']}") from None
    refused = given.keys() - _TrainableOptions.model_fields.keys()
    if refused and options.get("train", True):
        raise ValueError(f"generate: the learner could not reproduce {min(refused)}. Pass train=False with it.")
    return overrides


def episode_limit(settings: RolloutSettings, prompt_size: int, context: int) -> int:
    """How many tokens an episode may have, which depends on its first prompt. Raises if that is too long."""
    longest = settings.prompt_tokens
    if longest and prompt_size > longest:
        raise PromptTooLongError(
            f"the prompt has {prompt_size} tokens, and rollout.prompt_tokens allows {longest}", prompt_size, longest
        )
    return min(context, prompt_size + (settings.response_tokens or context))


class Policy:
    """The `Generate` of one episode. It turns messages into tokens, samples a reply, and keeps both for training.

    Each unbroken history is one `Conversation`, and becomes one segment of the episode.
    """

    def __init__(
        self,
        template: ChatTemplate,
        engines: "EngineRouter",
        settings: RolloutSettings,
        assignment: Assignment,
        log: EpisodeLog | None = None,
    ) -> None:
        self.log = log or EpisodeLog()
        self._template = template
        self._engines = engines
        self._assignment = assignment
        self.turn_tokens = settings.turn_tokens
        self.has_tools = template.tool_format is not None
        self.paused_seconds = 0.0
        """How long its requests have waited for room in an engine's cache, over all tries."""
        self._settings = settings
        self._context = min(settings.max_tokens, template.vocabulary.context_length)
        self._forget_all()

    def _forget_all(self) -> None:
        self._in_use: set[Conversation] = set()
        self._last_replies: dict[Conversation, Message] = {}
        """Of the conversations that are trained."""
        self._sampled: list[Message] = []
        """The replies to trained calls, in the order in which they came. A conversation's spans index this list."""
        self._token_cache = TokenCache()
        self._turns = 0
        """The calls so far that are trained."""
        self._calls = 0
        self._limit = self._context

    def restart(self) -> None:
        """Forget every token, and sample other ones from now on."""
        self._forget_all()
        self._assignment = replace(self._assignment, seed=self._assignment.seed + (1 << 32))

    def forget(self, reply: Reply) -> None:
        self._last_replies = {one: last for one, last in self._last_replies.items() if last is not reply.message}
        self._turns -= 1

    @property
    def segments(self) -> tuple[Segment, ...]:
        """Their turns are numbered without the gaps that forgotten conversations leave."""
        turns = {number: turn for turn, number in enumerate(self._kept_numbers())}
        segments = []
        for conversation in self._last_replies:
            spans = tuple(replace(span, turn=turns[span.turn]) for span in conversation.segment.replies)
            segments.append(replace(conversation.segment, replies=spans))
        return tuple(segments)

    @property
    def trained_messages(self) -> list[Message]:
        """The `Reply.message` of each turn."""
        return [self._sampled[number] for number in self._kept_numbers()]

    def _kept_numbers(self) -> list[int]:
        return sorted(span.turn for conversation in self._last_replies for span in conversation.segment.replies)

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        overrides = checked_options(options)
        tools = options.get("tools") or None
        train = options.get("train", True)
        if tools or options.get("for_lack_of_tools"):
            self._template.tell_of_fallback(_DESCRIBED_INSTEAD if tools else _FENCED_INSTEAD)
        conversation = self._conversation_for(messages, tools, train)
        prompt = self._prompt(conversation, messages, tools, train)
        if train and not self._turns:
            self._limit = episode_limit(self._settings, len(prompt.token_ids), self._context)
        request = self._request(prompt, overrides)
        call = self._calls
        self._calls += 1
        if train:
            self._turns += 1
        self._in_use.add(conversation)
        this_try = self._assignment  # A restart replaces it.
        try:
            logged = self.log.reply(call, request)
            completion = logged or await self._sample(request)
        except asyncio.CancelledError:
            if this_try is self._assignment:
                self._take_back(call, train)
            raise
        finally:
            self._in_use.discard(conversation)
        if this_try is not self._assignment:
            raise asyncio.CancelledError  # The new try's reward owes nothing to this reply.
        message = {"role": "assistant", "content": conversation.text_of(completion)}
        if not logged:
            self.log.add_reply(call, request, completion, message["content"])
        conversation.record(prompt, completion, message, len(self._sampled))
        if train:
            self._sampled.append(message)
            self._last_replies[conversation] = message
        return self._read(message, request, completion, tools)

    def _take_back(self, call: int, train: bool) -> None:
        """A replayed agent asks for a cancelled turn again. A call's number makes its seed, so no two may share one."""
        if call == self._calls - 1:
            self._calls -= 1
        if train:
            self._turns -= 1

    async def _sample(self, request: Request) -> Completion:
        """An engine that knows only `stop_after` stops at a fence inside a block too, and is then asked to go on."""
        completion = await self._ask_engine(request)
        while request.stop_after_block and self._stopped_inside_a_block(request, completion):
            sampled = len(completion.token_ids)
            if sampled >= request.max_tokens:
                return replace(completion, truncated=True)
            rest = replace(
                request,
                prompt_ids=np.concatenate([request.prompt_ids, completion.token_ids]),
                max_tokens=request.max_tokens - sampled,
                stop_after=("`",),
                stop_after_block=False,
                reasoning=None,
                seed=request.seed ^ sampled,
            )
            more = await self._ask_engine(rest)
            completion = Completion(
                np.concatenate([completion.token_ids, more.token_ids]),
                np.concatenate([completion.logprobs, more.logprobs]),
                np.concatenate([completion.versions, more.versions]),
                more.truncated,
            )
            if not len(more.token_ids):
                break
        return completion

    async def _ask_engine(self, request: Request) -> Completion:
        completion = await self._engines.generate(self._assignment.engine, request)
        self.paused_seconds += completion.paused_seconds
        return completion

    def _stopped_inside_a_block(self, request: Request, completion: Completion) -> bool:
        ids = completion.token_ids.tolist()
        if completion.truncated or not ids or ids[-1] in self._template.end_ids:
            return False
        text = self._template.decode(ids)
        answer = AnswerFilter(request.reasoning) if request.reasoning else None
        if answer:
            text = answer.answer_in(text)
        at_a_fence = "`" in self._template.decode(ids[-1:]) and not any(stop in text for stop in request.stop)
        return at_a_fence and (bool(answer and answer.in_doubt) or not FirstBlock().ends_with(text))

    def _conversation_for(self, messages: Sequence[Message], tools: Tools | None, train: bool) -> Conversation:
        """The one that the messages continue. Where they branch off, or two calls continue one, a new segment."""
        best = None
        most_shared = 0
        for conversation in reversed(self._last_replies):
            shared = conversation.shared_with(messages, tools)
            wins_a_tie = shared == most_shared and self._can_continue(conversation, shared, train)
            if shared > most_shared or wins_a_tie:
                best = conversation
                most_shared = shared
        if best is None:
            return Conversation(self._template, tools, self._token_cache)
        return best if self._can_continue(best, most_shared, train) else best.fork(most_shared)

    def _can_continue(self, conversation: Conversation, shared: int, train: bool) -> bool:
        return train and shared == len(conversation.segment.messages) and conversation not in self._in_use

    def _prompt(
        self, conversation: Conversation, messages: Sequence[Message], tools: Tools | None, train: bool
    ) -> Prompt:
        known = len(conversation.segment.messages)
        characters = sum(len(str(message)) for message in messages[known:])
        if not known:
            characters += len(str(tools))
        if characters > _MOST_CHARACTERS * self._limit:
            raise self._too_long(characters // 4, train)  # An estimate of its tokens.
        prompt = conversation.prompt(messages)
        if len(prompt.token_ids) >= self._limit:
            raise self._too_long(len(prompt.token_ids), train)
        return prompt

    def _too_long(self, tokens: int, train: bool) -> TooLongError:
        source = "rollout.max_tokens or the model" if self._limit == self._context else "rollout.response_tokens"
        kind = PromptTooLongError if train and not self._turns else OutOfTokensError
        return kind(f"the prompt has {tokens} tokens, and {source} allows {self._limit}", tokens, self._limit)

    def _request(self, prompt: Prompt, overrides: AllOptions) -> Request:
        temperature = overrides.temperature
        if temperature is None:
            temperature = self._assignment.temperature
        elif temperature < _LOWEST_TEMPERATURE:
            temperature = 0.0
        seed = overrides.seed
        if seed is None:
            seed = int(np.random.SeedSequence([self._assignment.seed, self._calls]).generate_state(1)[0])
        return Request(
            prompt.token_ids,
            max_tokens=min(overrides.max_tokens or self.turn_tokens, self._limit - len(prompt.token_ids)),
            temperature=temperature,
            stop_after=FENCE_STOP if overrides.stop_after_block else overrides.stop_after,
            stop_after_block=overrides.stop_after_block,
            stop=overrides.stop,
            reasoning=self._reasoning_to_skip(prompt, overrides),
            end_ids=self._template.end_ids - self._template.vocabulary.end_ids,
            seed=seed,
            cache_version=self._assignment.version,
            turn=self._turns,
            episode=self._assignment.episode_id,
            shaping=overrides.model_dump(
                exclude={"temperature", "seed", *_TrainableOptions.model_fields}, exclude_unset=True
            ),
        )

    def _reasoning_to_skip(self, prompt: Prompt, overrides: AllOptions) -> Reasoning | None:
        """None if the caller wants the reply to stop where its reasoning does."""
        reasoning = self._template.dialect.reasoning.after(self._end_of(prompt.token_ids))
        if any(reasoning.closes in stop for stop in (*overrides.stop, *overrides.stop_after)):
            return None
        return reasoning

    def _end_of(self, prompt_ids: Ids) -> str:
        return self._template.decode(prompt_ids[-_PROMPT_END_TOKENS:].tolist())

    def _read(self, message: Message, request: Request, completion: Completion, tools: Tools | None) -> Reply:
        content = message["content"]
        answer = _answer_in(content, request)
        stopped_at = min((stop for stop in request.stop if stop in answer), key=answer.index, default=None)
        if stopped_at:  # Reasoning may stand between two parts of the answer, so the cut is found from the end.
            before, found, _ = content.rpartition(answer[answer.index(stopped_at) :])
            content = before if found else content
        has_end = any(int(token) in self._template.end_ids for token in completion.token_ids[-1:])
        prompt = self._end_of(request.prompt_ids)
        parts = self._template.dialect.read(content, prompt, with_calls=bool(tools), cut_short=not has_end)
        return Reply(
            text=parts.text,
            message=message,
            tool_calls=parts.tool_calls,
            calls_at=parts.calls_at,
            malformed=parts.malformed,
            truncated=completion.truncated,
            reasoning=parts.reasoning,
            stopped_at=stopped_at,
            prompt_tokens=len(request.prompt_ids),
            sampled_tokens=len(completion.token_ids),
        )


def _answer_in(text: str, request: Request) -> str:
    """The end of a reply, in which its request's stops count."""
    return request.reasoning.answer_in(text) if request.reasoning else text


EngineCall = Callable[[Request], Awaitable[Completion]]
"""One engine actor's `generate`, as `EngineGroup.generate_calls` hands it to the workers."""


class EngineRouter:
    """A worker's view of the engines. An episode stays on its own engine, for the prefix cache, while that lives."""

    def __init__(
        self, engines: Mapping[int, EngineCall], on_loss: Callable[[int, str], None], patience: float = 0
    ) -> None:
        """`patience` is how long a request waits for a new engine when none is live."""
        self._live = dict(engines)
        self._on_loss = on_loss
        self._patience = patience
        self._arrived = asyncio.Event()
        self.in_flight = 0

    def update(self, live: Sequence[int], new: Mapping[int, EngineCall]) -> None:
        self._live = {index: engine for index, engine in {**self._live, **new}.items() if index in live}
        if new:
            self._arrived.set()

    async def _has_engine(self) -> bool:
        if not self._live:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    while not self._live:
                        self._arrived.clear()
                        await self._arrived.wait()
        return bool(self._live)

    def _stand_in_for(self, episode: str) -> int:
        """Spreads a lost engine's episodes over the others. Few of them move again when its replacement comes."""
        return max(self._live, key=lambda index: hashlib.sha256(f"{episode}/{index}".encode()).digest())

    async def generate(self, preferred: int, request: Request) -> Completion:
        why = "every engine is dead"
        while await self._has_engine():
            index = preferred if preferred in self._live else self._stand_in_for(request.episode)
            self.in_flight += 1
            try:
                return await self._live[index](request)
            except (ActorLostError, EngineLostError) as error:
                why = str(error)
                if self._live.pop(index, None):
                    self._on_loss(index, why)
            finally:
                self.in_flight -= 1
        raise EngineLostError(why)
