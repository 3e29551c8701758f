"""The HTTP API of a running vLLM server, with token ids in and out. It loads neither torch nor transformers."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import aiohttp

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.errors import BadInputError, EngineLostError, EpisodeError
from sandloop.actors.redaction import redact

CONNECT_TIMEOUT = 30.0
_LARGEST_LOGPROB = 1e38  # As float32 holds it.
# The server would fill these in from the model's own generation defaults.
_UNSHAPED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
NOT_VLLM = (aiohttp.ClientError, TimeoutError, AttributeError, LookupError, TypeError, ValueError)
"""What asking for its models raises, if nothing answers at an address, or something else does."""


def new_session(connections: int = 0, silence: float | None = None) -> aiohttp.ClientSession:
    """A request fails once its server has sent nothing for `silence` seconds."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=connections, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=silence),
        read_bufsize=1 << 22,  # The first event repeats the prompt, on one line.
    )


def needs_processed_logprobs(temperature: float) -> bool:
    return temperature not in (0, 1)


def model_among(models: list[dict[str, Any]], names: tuple[str, ...], by_root: bool) -> dict[str, Any] | None:
    """vLLM gives the name or folder that it loaded a model from as its `root`, whatever it calls the model."""
    wanted = [name.rstrip("/") for name in names]
    for field in ("id", "root") if by_root else ("id",):
        for model in models:
            if str(model.get(field)).rstrip("/") in wanted:
                return model
    return None


class WrongKeyError(BadInputError):
    """The server wants a key, or another one."""


class VllmApi:
    """One server. The caller owns the session."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None, is_trusted: bool = True) -> None:
        """A server that is not trusted cannot redirect a request to another address."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self._session = session
        self._key = key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._options: dict[str, Any] = {"headers": headers, "allow_redirects": is_trusted}

    def _quoted(self, said: object) -> str:
        """A server's error can repeat the request's headers."""
        text = str(said).replace(self._key, "<its key>") if self._key else str(said)
        return redact(text)[:500]

    async def models(self) -> list[dict[str, Any]]:
        """Raises `WrongKeyError`, or one of `NOT_VLLM`."""
        asking = self._session.get(f"{self.url}/v1/models", **self._options)
        async with asyncio.timeout(CONNECT_TIMEOUT), asking as response:
            if response.status == 401:
                raise WrongKeyError(f"{self.url} wants a key.")
            return [dict(model, id=str(model["id"])) for model in (await response.json())["data"]]

    async def has_processed_logprobs(self, model: str) -> bool:
        """With one candidate left, a log-probability that reflects the sampling settings is 0."""
        fields = {"model": model, "prompt": [0], "max_tokens": 4, "top_k": 1}
        return min([logprob async for _, logprob in self._tokens(fields)]) >= -1e-6

    async def complete(
        self,
        model: str,
        request: Request,
        partial: PartialCompletion,
        end_ids: frozenset[int],
        cache_salt: str,
        version: Callable[[], int],
    ) -> Completion:
        """`version` is asked as each token arrives. Cancelling the call aborts the request."""
        fields = {
            "model": model,
            "prompt": request.prompt_ids.tolist(),
            "cache_salt": cache_salt,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(end_ids),
            **request.shaping,
        }
        async with contextlib.aclosing(self._tokens(fields)) as tokens:
            async for token, logprob in tokens:
                if partial.add(token, logprob, version()):
                    return partial.completion()
        raise EngineLostError(f"{self.url} ended a reply before it was complete")

    async def _tokens(self, fields: dict[str, Any]) -> AsyncGenerator[tuple[int, float], None]:
        """Each token of one completion, with its log-probability."""
        body = {"stream": True, "return_token_ids": True, "logprobs": 0, "ignore_eos": True}
        body |= {"temperature": 1, **_UNSHAPED, **fields}
        try:
            async with self._session.post(f"{self.url}/v1/completions", json=body, **self._options) as response:
                if response.status != 200:
                    error_type = EpisodeError if response.status == 400 else EngineLostError
                    text = await response.text(errors="replace")
                    raise error_type(redact(f"{self.url} answered {response.status}: {self._quoted(text)}"))
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        for pair in self._tokens_in(json.loads(line.removeprefix(b"data: "))):
                            yield pair
        except aiohttp.ClientError as error:
            raise EngineLostError(redact(f"{self.url}: {error}")) from None
        except (LookupError, TypeError, ValueError) as error:
            raise EngineLostError(redact(f"{self.url} does not stream as vLLM does ({error!r:.200})")) from None

    def _tokens_in(self, event: dict[str, Any]) -> Iterator[tuple[int, float]]:
        if "error" in event:
            raise EngineLostError(redact(f"{self.url}: {self._quoted(event['error'])}"))
        for choice in event["choices"]:
            if not choice["token_ids"]:
                continue
            for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                # Weights that have diverged give NaN. An id may lie past the tokenizer's, in a padded vocabulary.
                is_token = isinstance(token, int) and 0 <= token < 1 << 31
                if not is_token or logprob is None or not abs(logprob) < _LARGEST_LOGPROB:
                    raise EngineLostError(
                        redact(f"{self.url} gave the token {token} with the log-probability {logprob}")
                    )
                yield token, logprob
