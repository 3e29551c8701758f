"""HTTP to the rollout service. Every request is safe to repeat, so whatever may pass is retried until a deadline."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, ValidationError

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.redaction import redact
from sandloop.orchestrator.wire import KEY_VARIABLE, Code, Refusal

log = logging.getLogger("sandloop")
# Not the global generator, which the trainer may have seeded.
_jitter = random.Random()
T = TypeVar("T")
Answer = TypeVar("Answer", bound=BaseModel)

_CONNECT_TIMEOUT = 10.0
_ANSWER_TIMEOUT = 60.0
_TRANSFER_TIMEOUT = 600.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 3.0
_LONGEST_RETRY_AFTER = 60.0
_QUIET_AT_FIRST = 2.0
_BETWEEN_WARNINGS = 30.0
# Under uvicorn's 5 s, so that a request seldom meets a connection that the service is closing.
_KEEP_ALIVE = 3.0
# A proxy in front of the service gives these too, in words of its own.
_MAY_PASS = {408, 429, 500, 502, 503, 504}


class RefusedError(BadInputError):
    """The service will not take this request as it is."""

    def __init__(self, message: str, code: Code | None = None) -> None:
        super().__init__(message)
        self.code = code


class TryAgainError(Exception):
    """A request failed in a way that may pass. Only `Connection.retrying` catches it."""

    def __init__(self, why: str, retry_after: float = 0.0, is_full: bool = False) -> None:
        super().__init__(why)
        self.retry_after = retry_after
        self.is_full = is_full


def checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        is_plain = not (parts.query or parts.fragment or "@" in parts.netloc)
    except (ValueError, AttributeError):
        is_usable = is_plain = False
    if not (is_usable and is_plain):
        raise BadInputError(f"Client: url should be like http://127.0.0.1:8700, not {redact(str(url))!r}.")
    return url.rstrip("/").removesuffix("/v1")


class Connection:
    """Sends requests to one service. A `Session` owns it, on one event loop."""

    def __init__(self, url: str, key: str, retry_for: float) -> None:
        self.url = url
        self.interrupted = asyncio.Event()
        """Set whenever the service may have restarted."""
        self._retry_for = retry_for
        self._warned_at = -math.inf
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        )

    async def close(self) -> None:
        await self._http.close()

    async def ask(
        self, method: str, path: str, answer: type[Answer], body: BaseModel | None = None, wait: float = _ANSWER_TIMEOUT
    ) -> Answer:
        """One try. The service may stay silent for `wait` seconds."""
        data = await self.send(method, path, body, wait)
        try:
            return answer.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise RunError(
                f"{self.url}{path} gave an answer that this client cannot read ({first['msg']}). "
                "Check that it is `sandloop serve`, of the same version."
            ) from None

    async def send(self, method: str, path: str, body: BaseModel | None = None, wait: float = _ANSWER_TIMEOUT) -> bytes:
        data = body.model_dump_json(exclude_none=True).encode() if body else None
        timeout = aiohttp.ClientTimeout(total=wait + _TRANSFER_TIMEOUT, sock_connect=_CONNECT_TIMEOUT, sock_read=wait)
        try:
            # A redirect could take a key or a task to another host.
            request = self._http.request(method, self.url + path, data=data, timeout=timeout, allow_redirects=False)
            async with request as response:
                content = await response.read()
        except aiohttp.ClientSSLError as error:
            raise BadInputError(f"Client: no secure connection to {self.url} ({error}).") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            self.interrupted.set()
            raise TryAgainError(f"cannot be reached ({str(error) or 'no answer'})") from None
        if response.status >= 300:
            raise self._failure(response, content)
        return content

    def _failure(self, response: aiohttp.ClientResponse, content: bytes) -> Exception:
        status = response.status
        try:
            refusal = Refusal.model_validate_json(content)
        except ValidationError:
            refusal = None
        words = refusal.error if refusal else repr(content[:200].decode(errors="replace"))
        if status in _MAY_PASS:
            if status != Code.FULL.status:
                self.interrupted.set()
            return TryAgainError(f"answers {status} ({words})", _retry_after(response), status == Code.FULL.status)
        if not refusal:
            return RefusedError(f"{self.url} answered {status}, and not as `sandloop serve` does: {words}")
        if refusal.code is Code.UNAUTHORISED:
            return RefusedError(f"{self.url} refused the key. Set {KEY_VARIABLE} to the service's.", refusal.code)
        return RefusedError(words, refusal.code)

    async def retrying(self, attempt: Callable[[], Awaitable[T]], is_served: Callable[[], bool] = lambda: False) -> T:
        """A full queue is no outage while `is_served()`: the caller's own rollouts will make room in it."""
        since = time.monotonic()
        pause = _FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except TryAgainError as error:
                failure = error
            if failure.is_full and is_served():
                since = time.monotonic()
            waited = time.monotonic() - since
            left = self._retry_for - waited
            if left <= 0:
                raise RunError(f"The rollout service at {self.url} {failure}. Gave up after {waited:.0f} s.")
            if waited > _QUIET_AT_FIRST:
                self._warn(f"The rollout service at {self.url} {failure}. Trying for {left:.0f} s more.")
            # The jitter keeps many requests from all coming back at once.
            await asyncio.sleep(min(max(pause, failure.retry_after) * _jitter.uniform(1, 1.25), left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _warn(self, message: str) -> None:
        """One warning stands for all the requests that wait."""
        if time.monotonic() - self._warned_at > _BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("%s", message)


def _retry_after(response: aiohttp.ClientResponse) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(float(seconds), _LONGEST_RETRY_AFTER) if seconds.isdecimal() else 0.0
