"""What is checked before a request's body is read: its key and its size. And the one form of every refusal."""

import json

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandloop.orchestrator.serve.keys import Keys, is_loopback
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.wire import KEY_VARIABLE, Code

OPEN_PATHS = ("/health", "/openapi.json")


def answer_to(refused: RefusedError) -> Response:
    headers = {"Retry-After": str(refused.retry_after)} if refused.retry_after else {}
    if refused.code is Code.UNAUTHORISED:
        headers["WWW-Authenticate"] = "Bearer"
    # As ASCII, since a message may quote half a character from the request.
    body = json.dumps({"code": refused.code, "error": str(refused)})
    return Response(body, refused.code.status, headers, "application/json")


class Guard:
    """ASGI middleware. It puts the key's owner in the request's state."""

    def __init__(self, app: ASGIApp, keys: Keys, max_size: int) -> None:
        self._app = app
        self._keys = keys
        self._max_size = max_size
        self._too_large = f"A request may have {max_size:,} bytes, by the service's serve.max_request_size."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if scope["path"] not in OPEN_PATHS:
                scope["state"] = {"owner": self._owner(headers)}
            if int(headers.get("content-length", 0)) > self._max_size:
                raise RefusedError(Code.TOO_LARGE, self._too_large)
        except RefusedError as refused:
            await answer_to(refused)(scope, receive, send)
            return
        await self._app(scope, self._counting(receive), send)

    def _owner(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        owner = self._keys.owner_of(token.strip() if scheme.lower() == "bearer" else "")
        if owner is None:
            raise RefusedError(Code.UNAUTHORISED, f"Send one of the service's {KEY_VARIABLE} as a bearer token.")
        # A web page can point a name of its own at 127.0.0.1, and a browser would then let it read the answers.
        if not self._keys and not _names_loopback(headers.get("host", "localhost")):
            raise RefusedError(Code.UNAUTHORISED, "A service without a key answers only as localhost or 127.0.0.1.")
        return owner

    def _counting(self, receive: Receive) -> Receive:
        """For a body that is sent in chunks, and so has no stated length."""
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_size:
                raise HTTPException(Code.TOO_LARGE.status, self._too_large)  # FastAPI passes on only this kind.
            return message

        return counted


def _names_loopback(host_and_port: str) -> bool:
    host, _, port = host_and_port.rpartition(":")
    return is_loopback((host if port.isdigit() else host_and_port).strip("[]"))
