"""A port for a server that must be told its number before it starts."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port(host: str = "127.0.0.1") -> Iterator[int]:
    """While it is held, Linux gives it to nobody who asks for any free port, as each of Ray's processes does.

    A server that names it and sets SO_REUSEADDR can still listen there, since this socket does not.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
