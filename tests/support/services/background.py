"""An event loop on a thread, on which stand-in servers run while a test does anything else."""

import asyncio
import functools
import socket
import threading

from aiohttp import web

MAX_BODY = 1 << 30


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stand-ins", daemon=True).start()
    return loop


def wait_for(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(120)


def listening_socket():
    return socket.create_server(("127.0.0.1", 0), backlog=2048)


def serve(handler_or_routes, listener=None, tls=None):
    """Returns the port, and a function that stops the server."""
    listener = listener or listening_socket()

    async def start():
        app = web.Application(client_max_size=MAX_BODY)
        is_handler = callable(handler_or_routes)
        app.add_routes([web.route("*", "/{path:.*}", handler_or_routes)] if is_handler else handler_or_routes)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=tls, backlog=2048).start()
        return runner

    runner = wait_for(start())
    return listener.getsockname()[1], lambda: wait_for(runner.cleanup())
