"""The worker's end of the server in `keeper.py`, and the `bwrap` command line under which that runs."""

import asyncio
import contextlib
import marshal
import os
import shlex
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandloop.actors.images import namespaces
from sandloop.actors.images.ids import NOBODY, can_become
from sandloop.actors.sandboxes.local import digest, digest_rules, keeping, supervisor
from sandloop.actors.sandboxes.local.base import ETC_FILES
from sandloop.actors.sandboxes.local.channel import MARSHAL_VERSION
from sandloop.actors.sandboxes.local.interpreter import SYSTEM_FOLDERS, SYSTEM_PATH, Interpreter, bytecode, open_to_all
from sandloop.actors.sandboxes.local.process import Process, send_signal, wait_until_readable
from sandloop.actors.sandboxes.plain import keeper, roots
from sandloop.actors.sandboxes.protocol import PYTEST_FILES, TESTS_DIR, VERIFIER_DIR

if TYPE_CHECKING:
    from sandloop.actors.sandboxes.plain.roots import Layout

PYTHON_LINKS = f"{roots.OWN}/bin"
# Each imports only those before it.
_MODULES = (namespaces, supervisor, keeping, digest_rules, digest, roots, keeper)
_PATIENCE = 60.0

# The program comes in a descriptor, because its files may be where the sandbox's user cannot read.
_BOOTSTRAP = """
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    modules, layout = marshal.load(file)
while modules:
    name, code = modules.pop(0)
    package, _, last = name.rpartition(".")
    module = sys.modules[name] = type(sys)(name)
    setattr(sys.modules.setdefault(package, type(sys)(package)), last, module)
    exec(marshal.loads(code), vars(module))
module.serve(layout)
"""


def _program(name: str) -> str:
    found = shutil.which(name)
    if not found:
        raise FileNotFoundError(f"{name} is not installed")
    return found


def _drop_root(shared: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The start of a command line, and where each shared path then is.

    Started by root, bubblewrap would ignore the process limit and leave /proc/sys writable.
    """
    in_place = {path: path for path in shared}
    if not can_become(NOBODY):
        return [], in_place
    drop = [_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    if open_to_all(*shared):
        return drop, in_place
    # That user cannot enter root's home, so root first mounts the interpreter where it can, in private.
    sources = {path: f"/dev/shm/{index}" for index, path in enumerate(shared)}
    steps = [f"PATH={SYSTEM_PATH}", "mount -t tmpfs none /dev/shm"]
    for path, staged in sources.items():
        make = "mkdir" if os.path.isdir(path) else ": >"
        steps += [f"{make} {staged}", shlex.join(["mount", "--bind", path, staged])]
    return [_program("unshare"), "--mount", "/bin/sh", "-ec", "\n".join([*steps, 'exec "$@"']), "sh", *drop], sources


def _layout(shared: Sequence[str]) -> "Layout":
    present = list(filter(os.path.exists, SYSTEM_FOLDERS))
    own = {*SYSTEM_FOLDERS, "/etc", "/proc", "/dev", roots.OWN, TESTS_DIR, VERIFIER_DIR, *shared}
    above = {str(folder).rstrip("/") for path in own for folder in Path(path).parents}
    folders = [path for path in present if not os.path.islink(path)]
    return {
        "links": [(path, os.readlink(path)) for path in present if os.path.islink(path)],
        "mounts": [*folders, "/dev", "/etc", PYTHON_LINKS, *shared],
        "above": sorted(above),
        "unshared": own | above | {f"/{name}" for name in PYTEST_FILES},
    }


def _bwrap_options(layout: "Layout", sources: Mapping[str, str], python: str) -> list[str]:
    # Each sandbox gets a network of its own from the server, unless it is to have the machine's.
    options = ["--unshare-all", "--share-net", "--unshare-user", "--hostname", "sandbox", "--die-with-parent"]
    options += ["--uid", "0", "--gid", "0", "--cap-add", "CAP_SETFCAP", "--proc", "/proc", "--dev", "/dev"]
    for path, target in layout["links"]:
        options += ["--symlink", target, path]
    folders = [path for path in SYSTEM_FOLDERS if not os.path.islink(path)]
    files = [path for path in ETC_FILES if path != roots.RESOLVER]
    for path in (*folders, *files):
        options += ["--ro-bind-try", path, path]
    for path, source in sources.items():
        options += ["--ro-bind", source, path]
    for name in ("python", "python3"):
        options += ["--symlink", python, f"{PYTHON_LINKS}/{name}"]
    for path in (roots.AGENTS_ROOT, roots.GRADERS_ROOT, roots.SCRATCH):
        options += ["--dir", path]
    return [*options, "--chdir", "/", "--as-pid-1"]


class PlainKeeper:
    """The worker's hold on one keeper, from the moment that it is asked for."""

    def __init__(self, server: Process, errors: int, announcement: socket.socket) -> None:
        self._server = server
        self._errors = errors
        self._announcement: socket.socket | None = announcement
        self._pidfd: int | None = None

    async def started(self) -> None:
        """Also returns if it never will. A server that does not answer is ended, and the next create starts another."""
        if self._announcement is None:
            return
        try:
            async with asyncio.timeout(_PATIENCE):
                await wait_until_readable(self._announcement.fileno())
        except TimeoutError:
            self._server.kill_children()
        with self._announcement, contextlib.suppress(OSError, ValueError):
            (self._pidfd,) = socket.recv_fds(self._announcement, 1, 1)[1]
            os.set_inheritable(self._pidfd, False)
        self._announcement = None

    def errors(self) -> str:
        own = os.pread(self._errors, 2000, 0).decode(errors="replace").strip()
        return own or self._server.errors()

    async def end(self) -> None:
        try:
            await self.started()
            if self._pidfd is not None:
                send_signal(self._pidfd, signal.SIGKILL)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE):
                        await wait_until_readable(self._pidfd)
        finally:
            os.close(self._errors)
            if self._pidfd is not None:
                os.close(self._pidfd)


class PlainStarter:
    """One for each backend. Its server starts with the first sandbox, and again if it has ended.

    The sandboxes end with their server, and the server with the worker, even if they are frozen.
    """

    def __init__(self, python: Interpreter, shared: Sequence[str]) -> None:
        bwrap = _program("bwrap")
        as_user, sources = _drop_root(shared)
        layout = _layout(shared)
        self._bwrap = [*as_user, bwrap, *_bwrap_options(layout, sources, python.executable)]
        self._python = python.executable
        modules = [(module.__name__, bytecode(python.executable, module.__file__)) for module in _MODULES]
        self._program = marshal.dumps((modules, dict(layout)), MARSHAL_VERSION)
        self._server: Process | None = None
        self._requests: socket.socket | None = None
        self._replacing = asyncio.Lock()

    def _start_server(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        self._requests = ours
        with theirs, open(os.memfd_create("program"), "w+b") as program, open(os.devnull, "rb") as nothing:
            program.write(self._program)
            program.seek(0)
            # A sandbox with a network mounts its own file on this empty one.
            argv = [*self._bwrap, "--perms", "644", "--file", str(nothing.fileno()), roots.RESOLVER]
            argv += ["--remount-ro", "/dev", "--remount-ro", "/"]
            argv += [self._python, "-I", "-S", "-c", _BOOTSTRAP, str(program.fileno()), " " * keeping.MAX_LABEL]
            self._server = Process(argv, theirs.fileno(), [program.fileno(), nothing.fileno()])

    def _is_serving(self) -> bool:
        """The server never writes, so its socket has nothing to read until it has ended."""
        if self._server is None or self._requests is None:
            return False
        try:
            self._requests.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def start(self, label: str, config: dict[str, Any], orders: int, others: Sequence[int]) -> PlainKeeper:
        """`others` are the agent's socket, and any descriptors to hold."""
        if len(label) > keeping.MAX_LABEL:
            raise OSError(f"a sandbox's tags are longer than {keeping.MAX_LABEL} characters")
        async with self._replacing:
            if not self._is_serving():
                await self.close()
                self._start_server()
        assert self._server and self._requests
        request = marshal.dumps({**config, "label": label.encode()}, MARSHAL_VERSION)
        errors = os.memfd_create("stderr")
        announcement, theirs = socket.socketpair()
        announcement.setblocking(False)
        # If the server has just ended, the keeper is never announced, and the server's last words say why.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [request], [orders, errors, theirs.fileno(), *others])
        return PlainKeeper(self._server, errors, announcement)

    async def close(self) -> None:
        server = self._server
        self._server = None
        if self._requests:
            self._requests.close()
        if server:
            await asyncio.shield(server.end())
