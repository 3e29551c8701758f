"""The `generate` of a training episode: it samples from the engines and keeps the tokens."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from actors.engines.protocol import Completion, Request
from actors.envs.protocol import Reply
from actors.errors import ActorLostError, EngineLostError, OutOfTokensError, TaskBrokenError
from actors.records import Assignment, Message, Segment
from actors.tokens.conversation import Conversation
from actors.tokens.template import ChatTemplate, Tools
from actors.tokens.tool_calls import MalformedCallError, parse_tool_calls, without_reasoning
from actors.worker.settings import RolloutSettings

Sampler = Callable[[Request], Awaitable[Completion]]


class EngineRouter:
    """A worker's view of the engines. An episode stays on its own, for the prefix cache, for as long as that lives."""

    def __init__(
        self, engines: Mapping[int, Sampler], on_loss: Callable[[int, str], None], patience: float = 0
    ) -> None:
        """`patience` is how long a request waits for a new engine when none is live."""
        self._live, self._on_loss, self._patience = dict(engines), on_loss, patience
        self._arrived = asyncio.Event()
        self.in_flight = 0

    def update(self, live: Sequence[int], new: Mapping[int, Sampler]) -> None:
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

    async def generate(self, preferred: int, request: Request) -> Completion:
        why = "every engine is dead"
        while await self._has_engine():
            index = preferred if preferred in self._live else sorted(self._live)[preferred % len(self._live)]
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


class Policy:
    def __init__(
        self, template: ChatTemplate, engines: EngineRouter, settings: RolloutSettings, assignment: Assignment
    ) -> None:
        self._template, self._engines, self._settings, self._assignment = template, engines, settings, assignment
        self._conversations: list[Conversation] = []
        self._turns = 0

    def restart(self) -> None:
        """Forget every token, and sample other ones from now on."""
        self._conversations, self._turns = [], 0
        self._assignment = replace(self._assignment, seed=self._assignment.seed + (1 << 32))

    @property
    def has_tools(self) -> bool:
        return self._template.tool_format is not None

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(conversation.segment for conversation in self._conversations)

    async def __call__(
        self, messages: Sequence[Message], *, tools: Tools | None = None, stop_after: tuple[str, ...] = ()
    ) -> Reply:
        # Out of the list while it is in use, so that parallel calls from one history become separate segments.
        conversation = next((c for c in reversed(self._conversations) if c.is_continued_by(messages, tools)), None)
        if conversation:
            self._conversations.remove(conversation)
        conversation = conversation or Conversation(self._template, tools)
        try:
            return await self._reply(conversation, messages, tools, stop_after)
        finally:
            if conversation.segment.token_ids.size:
                self._conversations.append(conversation)

    async def _reply(
        self, conversation: Conversation, messages: Sequence[Message], tools: Tools | None, stop_after: tuple[str, ...]
    ) -> Reply:
        prompt, assignment, turn = conversation.prompt(messages), self._assignment, self._turns
        limit = min(self._settings.max_tokens, self._template.vocabulary.context_length)
        room = limit - len(prompt.token_ids)
        if room <= 0:
            why = f"the prompt has {len(prompt.token_ids)} tokens, and rollout.max_tokens or the model allows {limit}"
            raise OutOfTokensError(why) if turn else TaskBrokenError(why)
        self._turns += 1
        request = Request(
            prompt.token_ids,
            max_tokens=min(self._settings.turn_tokens, room),
            temperature=assignment.temperature,
            stop_after=stop_after,
            seed=int(np.random.SeedSequence([assignment.seed, turn]).generate_state(1)[0]),
            cache_version=assignment.version,
            turn=turn,
        )
        completion = await self._engines.generate(assignment.engine, request)
        content = conversation.text_of(completion)
        message = {"role": "assistant", "content": content}
        conversation.record(prompt, completion, message)
        # Some templates open the reasoning themselves.
        thinking = self._template.decode(prompt.token_ids[-8:].tolist()).rstrip().endswith("<think>")
        text = without_reasoning("<think>" + content if thinking else content)
        try:
            return Reply(text, message, tuple(parse_tool_calls(text)) if tools else (), truncated=completion.truncated)
        except MalformedCallError as error:
            return Reply(text, message, malformed=str(error), truncated=completion.truncated)
