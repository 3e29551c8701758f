"""The worker's end of `fork_server`."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sandloop.actors.sandboxes.local.keeping import MAX_LABEL
from sandloop.actors.sandboxes.local.kept import Keeper
from sandloop.actors.sandboxes.local.process import Process

_TIMEOUT = 60.0


def python_calling(module: str, call: str) -> list[str]:
    """The command line for a function of this package. It loads nothing but the standard library and sandloop."""
    start = f"import sys; sys.path.append({str(Path(__file__).parents[4])!r})"
    return [sys.executable, "-I", "-S", "-c", f"{start}; from {__package__} import {module}; {module}.{call}"]


class _Keeper(Process):
    """A child that the server made."""

    def __init__(self, pid: int, errors: int) -> None:
        self.pid = pid
        self._errors = errors

    def _reap(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, os.WNOHANG)[1])


class OverlayStarter:
    """One for each backend. Its server starts with the first sandbox on an image, and again if it has ended."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None

    def _start_server(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_TIMEOUT)
        argv = [*python_calling("fork_server", "main()"), " " * MAX_LABEL]
        with theirs:
            self._server = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env={}, cwd="/", start_new_session=True
            )

    def start(self, label: str, orders: int, others: Sequence[int]) -> Keeper:
        """`others` are the config, the agent's socket, and any descriptors to hold. It blocks as briefly as a fork."""
        if len(label) > MAX_LABEL:
            raise OSError(f"a sandbox's tags are longer than {MAX_LABEL} characters")
        if self._server is None or self._server.poll() is not None:
            self.close()
            self._start_server()
        errors = os.memfd_create("stderr")
        try:
            socket.send_fds(self._socket, [label.encode()], [orders, errors, *others])
            return _Keeper(int(self._socket.recv(32)), errors)
        except (OSError, ValueError) as error:
            os.close(errors)
            self.close()
            raise OSError("the process that starts sandboxes did not answer") from error

    def close(self) -> None:
        if self._server:
            self._socket.close()
            self._server.kill()
            self._server.wait()
            self._server = None
