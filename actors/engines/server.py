"""A vLLM server that is already running, as an engine. Its weights are its owner's business."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Any

import aiohttp
from tokenizers import Tokenizer

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Completion, Request, StallClock, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.engines.vllm_api import (
    CONNECT_TIMEOUT,
    NOT_VLLM,
    VllmApi,
    WrongKeyError,
    model_among,
    needs_processed_logprobs,
    new_session,
)
from sandloop.actors.engines.vocabulary import load_vocabulary
from sandloop.actors.errors import BadInputError
from sandloop.actors.records import WeightBucket
from sandloop.actors.redaction import redact


class ServerEngine:
    """Streams each reply from the server's `/v1/completions`, as token ids."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._stall_clock = StallClock()
        self._version = 0
        # The server's cache outlives a run, whose versions start from 0 again.
        self._salt = secrets.token_hex(8)
        self._logprobs_checked = False

    async def start(self) -> Vocabulary:
        self._session = new_session(self._spec.settings.max_requests)
        self._api = VllmApi(self._session, self._spec.settings.url or "", self._spec.key)
        vocabulary = await asyncio.to_thread(load_vocabulary, self._spec.model)
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._end_ids = vocabulary.end_ids
        served = self._named_among(await self._models())
        self._model = served["id"]
        longest = min(self._spec.max_tokens, vocabulary.context_length)
        if (served.get("max_model_len") or longest) < longest:
            raise BadInputError(
                f"rollout.max_tokens: an episode may have {longest} tokens, but the server at {self._api.url} takes "
                f"{served['max_model_len']}."
            )
        await self._check_logprobs(self._spec.temperature)
        return vocabulary

    async def _models(self) -> list[dict[str, Any]]:
        deadline = time.monotonic() + CONNECT_TIMEOUT
        while True:
            try:
                return await self._api.models()
            except WrongKeyError as error:
                raise BadInputError(f"engine.url: {error} Set VLLM_API_KEY.") from None
            except NOT_VLLM as error:
                if time.monotonic() > deadline or not isinstance(error, aiohttp.ClientConnectionError):
                    why = redact(str(error) or "no answer")
                    raise BadInputError(f"engine.url: no vLLM server answers at {self._api.url} ({why}).") from None
            await asyncio.sleep(1)

    def _named_among(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        served_name = self._spec.settings.served_name
        names = (served_name,) if served_name else (self._spec.model.given_name, self._spec.model.name)
        served = model_among(models, names, by_root=not served_name)
        if served:
            return served
        listed = ", ".join(model["id"] for model in models) or "none"
        setting = "engine.served_name" if served_name else "model.name"
        raise BadInputError(
            f"{setting}: the server at {redact(self._api.url)} has no model {names[0]}. It has: {listed}. "
            "If one of these is that model, set engine.served_name to it."
        )

    async def _check_logprobs(self, temperature: float) -> None:
        if needs_processed_logprobs(temperature) and not self._logprobs_checked:
            if not await self._api.has_processed_logprobs(self._model):
                raise BadInputError(
                    f"engine.url: the log-probabilities of {self._api.url} ignore the temperature. Start it with "
                    "--logprobs-mode processed_logprobs, or set the temperature to 1."
                )
            self._logprobs_checked = True

    async def generate(self, request: Request) -> Completion:
        await self._check_logprobs(request.temperature)
        partial = PartialCompletion(request, self._tokenizer, self._end_ids)
        salt = f"{self._salt}-{request.cache_version}"
        with self._stall_clock.request():
            return await self._api.complete(self._model, request, partial, self._end_ids, salt, self._note_token)

    def _note_token(self) -> int:
        """Returns the version that it carries."""
        self._stall_clock.note_progress()
        return self._version

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        """Only notes that the server's owner has loaded them."""
        self._version = version

    async def seconds_stuck(self) -> float:
        return self._stall_clock.seconds_stuck()

    async def close(self) -> None:
        await self._session.close()
