"""The HTTP server, for one sandbox's own listener or for the router's. It serves three paths and no other."""

import asyncio
import contextlib
import json
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from sandloop.actors.gateway.exchange import RefusedError
from sandloop.actors.gateway.wire import DIALECTS, NOT_YET, Answer, Call, Handler, Lookup, refusal, unknown_key

REQUESTS_AT_ONCE = 32
_BODY_TIMEOUT = 120.0
_IDLE = 75.0
# Clients that hang up or send garbage are the policy's doing, and no news for the user.
_QUIET = logging.Logger("gateway", logging.CRITICAL)


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, find: Lookup, max_body: int, max_connections: int) -> AsyncIterator[None]:
    """It takes the listener over. The limit on connections keeps one agent from using up a worker's descriptors."""

    in_flight: Counter[str] = Counter()

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        try:
            key, handler = _authorise(request, find)
            if in_flight[key] >= REQUESTS_AT_ONCE:
                raise RefusedError(f"An episode may have {REQUESTS_AT_ONCE} requests at a time.", 429)
            in_flight[key] += 1
            try:
                return await _respond(request, handler, Call(request.path, key, await _body_of(request, max_body)))
            finally:
                in_flight[key] -= 1
                if not in_flight[key]:
                    del in_flight[key]
        except RefusedError as error:
            return _plain(refusal(request.path, error))

    http = web.Server(handle, logger=_QUIET, access_log=None, handler_cancellation=True, keepalive_timeout=_IDLE)
    with listener:
        server = await asyncio.get_running_loop().create_server(
            lambda: http() if len(http.connections) < max_connections else _HangUp(),
            sock=listener,
            backlog=max_connections,
        )
        try:
            yield
        finally:
            server.close()
            http.pre_shutdown()
            await http.shutdown(0.1)


def _authorise(request: web.BaseRequest, find: Lookup) -> tuple[str, Handler]:
    """The key is checked before any of the body is read."""
    if request.method != "POST" or request.path not in DIALECTS:
        raise RefusedError(f"Only POST to {' or '.join(DIALECTS)} is served.", 404)
    api_key = request.headers.get("x-api-key", "")
    bearer_token = request.headers.get("Authorization", "").partition(" ")[2].strip()
    for key in (api_key, bearer_token):
        handler = find(key)
        if handler:
            return key, handler
    raise unknown_key()


async def _body_of(request: web.BaseRequest, max_body: int) -> bytes:
    too_large = RefusedError(f"The request is larger than {max_body} bytes (gateway.max_body).", 413)
    if (request.content_length or 0) > max_body:
        raise too_large
    if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT):
            async for chunk in request.content.iter_any():
                if len(body) + len(chunk) > max_body:
                    raise too_large
                body += chunk
    except (TimeoutError, HttpProcessingError, web.RequestPayloadError):
        raise RefusedError("The request's body did not arrive whole.") from None
    return bytes(body)


def _plain(answer: Answer) -> web.Response:
    kind = "text/event-stream" if answer.is_stream else "application/json"
    return web.Response(status=answer.status, body=answer.body, content_type=kind)


async def _respond(request: web.BaseRequest, handler: Handler, call: Call) -> web.StreamResponse:
    """A reply is sent once it is whole. Until then a stream gets signs of life, or proxies would cut it."""
    answer = await handler(call)
    if answer != NOT_YET:
        return _plain(answer)
    dialect = DIALECTS[call.path]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while answer == NOT_YET:
        await response.write(dialect.KEEP_ALIVE.encode())
        answer = await handler(call)
    await response.write_eof(answer.body if answer.is_stream else dialect.error_event(json.loads(answer.body)).encode())
    return response
