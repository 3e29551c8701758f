"""The service's socket, and the HTTP server on it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.config.sections import ServeSettings

_CLOSE_TIMEOUT = 5
# Longer than clients keep an idle connection, so that none sends a request on one that is just being closed.
_KEEP_ALIVE = 75


def bound_socket(settings: ServeSettings) -> socket.socket:
    """It does not listen yet. While the service starts, a client is refused, and does not wait in a backlog."""
    bound = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        bound.close()
        raise _cannot_listen(settings.host, settings.port, error) from None
    return bound


def _cannot_listen(host: str, port: int, error: Exception) -> BadInputError:
    why = getattr(error, "strerror", None) or error
    return BadInputError(f"Cannot listen on {host} port {port}: {why}. Choose another serve.host or serve.port.")


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    if host in ("0.0.0.0", "::"):
        host = os.environ.get("BEAKER_NODE_HOSTNAME") or socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The driver has its own handlers, and the server must go on answering while the service drains."""
        yield


@contextlib.asynccontextmanager
async def listening(app: ASGIApp, bound: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=_CLOSE_TIMEOUT,
    )
    try:
        bound.listen(config.backlog)
    except OSError as error:  # Another service was starting at the same time.
        host, port, *_ = bound.getsockname()
        raise _cannot_listen(host, port, error) from None
    server = _Server(config)
    serving = asyncio.create_task(server.serve([bound]), name="HTTP server")
    try:
        yield
    finally:
        server.should_exit = True
        await serving
