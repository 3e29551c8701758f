"""A model behind an OpenAI-compatible chat API, as an engine. It has no tokens and takes no weights."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from sandloop.actors.engines.api_client import ApiClient
from sandloop.actors.engines.api_failures import LENGTH_NAMES, Failure, Meaning
from sandloop.actors.engines.chat import NO_VOCABULARY, ChatAnswer, ChatPrompt
from sandloop.actors.engines.protocol import Completion, EngineRefusedError, Request, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.engines.throttle import Throttle
from sandloop.actors.errors import BadInputError, EpisodeError
from sandloop.actors.records import Outcome, WeightBucket

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
# A wrong address looks like an outage, and nobody should wait long to hear of it.
_START_PATIENCE = 5.0
# Enough for a limit by the minute, and for a server that loads its model at the first request.
_START_TIMEOUT = 180.0
_PROBE = Request(ChatPrompt(messages=[{"role": "user", "content": "Say OK."}]).as_ids(), max_tokens=16)


class ApiFailedError(EpisodeError):
    """The API gave no reply to one episode, which is excluded. Another engine would do no better."""

    outcome = Outcome.ENGINE_LOST


class ApiEngine:
    """Asks the API until it replies, and decides whether a failure ends the episode or the run.

    - After a 429, all requests wait, as the `Throttle` says.
    - After a 408, 409, 5xx or a broken connection, a request is retried for `engine.timeout`. Its episode is then
      excluded.
    - A 401, 402, 403, 404 or spent quota stops the run. So does a model that refuses tools or the reply's length.
    - If the context is too long, it asks for a shorter reply. If none fits, the episode has reached its token limit.
    - A content filter or any other 400 excludes the episode.
    - A sampling setting that the model refuses is dropped, with a warning.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._model = spec.settings.served_name or spec.model.given_name
        self._throttle = Throttle(spec.settings.max_requests)
        self._last_reply_at = 0.0
        self._refused: set[str] = set()
        """The parameters that the model has said it does not take."""
        self._length_names = list(LENGTH_NAMES)
        """What to call the limit on a reply: the first of these that is not refused."""
        self._notices: dict[str, bool] = {}
        """Whether each has been passed on."""
        self._refusal: EngineRefusedError | None = None

    async def start(self) -> Vocabulary:
        """Asks for one short reply, since a list of models shows neither that a key works nor that it has quota."""
        key = self._spec.key
        if key and not (key.isascii() and key.isprintable()):
            raise BadInputError(f"{self._settings.traits.key_variable}: it has a character that no key has.")
        self._client = ApiClient(self._settings.url or "", key, self._settings.timeout)
        try:
            result = await self._first_reply()
            if isinstance(result, Failure):
                raise EngineRefusedError(
                    f"engine.url: {self._client.url} gives no reply from {self._model} ({result}). "
                    "Check engine.url, model.name and engine.options."
                )
        except EngineRefusedError as error:
            await self.close()
            raise BadInputError(str(error)) from None
        return NO_VOCABULARY

    async def _first_reply(self) -> ChatAnswer | Failure:
        timeout = min(_START_TIMEOUT, self._settings.timeout)
        try:
            async with asyncio.timeout(timeout):
                return await self._ask(_PROBE, min(_START_PATIENCE, timeout / 2))
        except TimeoutError:
            return Failure(f"silence, or a rate limit, for {timeout:g} s")

    async def generate(self, request: Request) -> Completion:
        try:
            result = await self._ask(request, self._settings.timeout)
            if isinstance(result, Failure):
                await self._give_up(result)
        except EngineRefusedError as error:
            self._refusal = self._refusal or error
            # Until the driver has stopped the run. If episodes ended now, an evaluation could finish without them.
            await asyncio.Event().wait()
            raise
        notices = [notice for notice, is_told in self._notices.items() if not is_told]
        self._notices = dict.fromkeys(self._notices, True)
        return result.model_copy(update={"notices": notices}).as_completion()

    async def _give_up(self, failure: Failure) -> NoReturn:
        """If the simplest request fails too, the API is down, and every other episode would be lost in turn."""
        if failure.meaning is Meaning.FILTERED:
            raise ApiFailedError(f"the API's content filter stopped it ({failure})")
        if failure.meaning is not Meaning.BAD_REQUEST and isinstance(await self._ask(_PROBE, patience=0), Failure):
            raise EngineRefusedError(
                f"{self._client.url} gives no reply within engine.timeout, which is {self._settings.timeout:g} s "
                f"({failure})."
            )
        raise ApiFailedError(f"the API gave no reply ({failure})")

    async def _ask(self, request: Request, patience: float) -> ChatAnswer | Failure:
        """Retries what may pass. A rate limit is waited out for as long as other requests get their replies."""
        first_met: dict[Meaning, float] = {}
        for tries in itertools.count():
            backoff = min(_FIRST_PAUSE * 2 ** min(tries, 10), _LONGEST_PAUSE) * random.uniform(0.75, 1)
            result = await self._try(request, backoff)
            if isinstance(result, ChatAnswer) or result.meaning not in (Meaning.PASSING, Meaning.RATE_LIMIT):
                break
            now = time.monotonic()
            failing_since = first_met.setdefault(result.meaning, now)
            pause = result.retry_after or backoff
            if result.meaning is Meaning.RATE_LIMIT:
                self._notices.setdefault(f"The API limits the rate of requests, so they wait ({result.code}).", False)
                is_hopeless = now + pause > max(failing_since, self._last_reply_at) + self._settings.timeout
            else:
                is_hopeless = now + pause > failing_since + patience
            if is_hopeless:
                break
            await asyncio.sleep(pause)
        return result if isinstance(result, ChatAnswer) else self._judge(result)

    async def _try(self, request: Request, backoff: float) -> ChatAnswer | Failure:
        prompt = ChatPrompt.from_ids(request.prompt_ids)
        limits_length = True
        async with self._throttle.place():
            while True:
                if self._refusal:
                    raise self._refusal
                parameters = self._parameters(request, limits_length)
                tools = {"tools": prompt.tools} if prompt.tools else {}
                result = await self._client.complete(
                    self._model, prompt.messages, parameters | self._settings.options | tools
                )
                if isinstance(result, ChatAnswer):
                    self._note_reply(request, result)
                    return result
                pause = result.retry_after or backoff
                if result.meaning is Meaning.RATE_LIMIT and pause < self._settings.timeout:
                    self._throttle.note_limit(pause)
                if result.meaning is Meaning.NO_ROOM and limits_length:
                    # Servers count the longest reply against the context. With no limit, they give what room is left.
                    limits_length = False
                elif not self._drop_refused(parameters, result):
                    return result

    def _parameters(self, request: Request, limits_length: bool) -> dict[str, Any]:
        length_name = next((name for name in self._length_names if name not in self._refused), LENGTH_NAMES[0])
        wanted = {length_name: request.max_tokens, "temperature": request.temperature, **request.shaping}
        if request is _PROBE:
            del wanted["temperature"]
        if not limits_length:
            del wanted[length_name]
        return {name: value for name, value in wanted.items() if name not in self._refused}

    def _drop_refused(self, parameters: dict[str, Any], failure: Failure) -> bool:
        """Returns whether to ask again without one. The user's own options are never dropped."""
        for name, value in parameters.items():
            if name not in self._settings.options and failure.refuses(name):
                self._refused.add(name)
                if name not in LENGTH_NAMES:
                    self._notices.setdefault(f"{self._model} refuses {name} {value:g}, and uses its own.", False)
                return True
        return False

    def _note_reply(self, request: Request, answer: ChatAnswer) -> None:
        self._last_reply_at = time.monotonic()
        self._throttle.note_reply()
        if (answer.completion_tokens or 0) > request.max_tokens:
            # Some servers know only the older name, and ignore the newer without a word.
            self._length_names = list(reversed(LENGTH_NAMES))
        if answer.ending == "cut_off" and request is not _PROBE:
            self._note_cut_off()

    def _note_cut_off(self) -> None:
        notice = "A reply was cut off. Reasoning counts towards rollout.turn_tokens and rollout.max_tokens."
        self._notices.setdefault(notice, False)

    def _judge(self, failure: Failure) -> ChatAnswer | Failure:
        """Raises `EngineRefusedError` for what every later request would meet too."""
        url = self._client.url
        variable = self._settings.traits.key_variable
        match failure.meaning:
            case Meaning.NO_ROOM:
                return ChatAnswer(ending="no_room", message={"content": failure.message})
            case Meaning.ALL_SPENT:
                if self._last_reply_at:
                    self._note_cut_off()
                self._last_reply_at = time.monotonic()
                return ChatAnswer(ending="cut_off", message={"role": "assistant", "content": ""})
            case Meaning.WRONG_KEY if self._spec.key:
                # The server's words would quote a part of the key.
                why = f"{variable}: {url} refuses this key ({failure.status} {failure.code}). Set a valid one."
            case Meaning.WRONG_KEY:
                why = f"{variable}: not set, and {url} wants a key."
            case Meaning.FORBIDDEN:
                why = f"{variable}: {url} does not let this key use {self._model} ({failure})."
            case Meaning.NOT_FOUND:
                why = f"model.name: {url} has no chat model {self._model} ({failure}). Check that and engine.url."
            case Meaning.NO_QUOTA:
                why = f"{variable}: its account at {url} has no quota left ({failure})."
            case Meaning.NO_TOOLS:
                why = (
                    f"model.name: {self._model} takes no tools at {url} ({failure}). "
                    'For terminal tasks, set env.action_format to "fenced".'
                )
            case Meaning.BAD_LENGTH:
                why = f"rollout.turn_tokens: {self._model} does not allow a reply of that length ({failure})."
            case _:
                return failure
        raise EngineRefusedError(why)

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        """Its weights are the provider's."""

    async def seconds_stuck(self) -> float:
        """Each request has a deadline of its own."""
        if self._refusal:
            raise self._refusal
        return 0.0

    async def close(self) -> None:
        await self._client.close()
