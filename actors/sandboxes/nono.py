"""Sandboxes that are a folder each, with commands confined to it by Landlock through nono. Needs no namespaces."""

import asyncio
import contextlib
import importlib.util
import os
import secrets
import signal
import socket
import sys
from pathlib import Path

import psutil

from sandloop.actors.errors import SandboxLostError
from sandloop.actors.images.ids import NOBODY, can_become
from sandloop.actors.records import Need
from sandloop.actors.sandboxes.local.base import ETC_FILES, LocalBackend, LocalSandbox
from sandloop.actors.sandboxes.local.channel import Channel, GraderChannel
from sandloop.actors.sandboxes.local.confined import remove_folder
from sandloop.actors.sandboxes.local.interpreter import SYSTEM_FOLDERS, open_to_all
from sandloop.actors.sandboxes.local.labels import folder_of
from sandloop.actors.sandboxes.local.process import Process
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings

_START = (
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!r});"
    "from sandloop.actors.sandboxes.local.confined import main; main(eval(sys.argv[1]))"
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# Far above any account, and wide enough that two sandboxes are unlikely ever to share an id.
_SPARE_UIDS = range(0x7000_0000, 0x7F00_0000)


def _clean_up_after_supervisor(folder: Path) -> None:
    """A supervisor that was killed could not end its commands. They are known by their TMPDIR."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.environ().get("TMPDIR", "")).is_relative_to(folder):
                process.kill()
    remove_folder(str(folder))


class Nono(LocalBackend):
    """The local backend for machines on which bubblewrap cannot make namespaces. It has no private paths.

    The agent can write only to its work, home and temporary folders, whose total size is checked only after each
    command. Without a network it has no sockets at all. Unless root starts sandloop, a command can lower the priority
    of the user's other processes. From Linux 6.12, it cannot signal a service that an earlier command started.
    """

    name = "nono"
    provides = frozenset({Need.SEPARATE_GRADER})

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        package = importlib.util.find_spec("nono_py")
        if package is None or package.origin is None:
            raise FileNotFoundError("nono-py is not installed")
        self.nono_folder = os.path.dirname(package.origin)

    def _new_sandbox(self, spec: SandboxSpec) -> LocalSandbox:
        return _NonoSandbox(self, spec)

    async def destroy(self, sandbox_id: str) -> None:
        await super().destroy(sandbox_id)
        await asyncio.to_thread(remove_folder, str(folder_of(sandbox_id)))


class _NonoSandbox(LocalSandbox):
    _backend: Nono

    def __init__(self, backend: Nono, spec: SandboxSpec) -> None:
        super().__init__(backend, spec)
        self._folder = folder_of(self.id)
        self._supervisors: list[Process] = []
        self._uid = next(filter(can_become, (secrets.choice(_SPARE_UIDS), NOBODY)), None)

    def _make(self, *names: str) -> list[str]:
        folders = [self._folder / name for name in names]
        for folder in folders:
            folder.mkdir(mode=0o700)
            if self._uid is not None:
                os.chown(folder, self._uid, self._uid)
        return [str(folder) for folder in folders]

    def _supervise(self, *grader_folders: str) -> socket.socket:
        """Starts a supervisor, and returns the socket to it. It is the grader's if it is given the grader's folders."""
        settings = self._backend.settings
        shared = self._backend.shared
        links, work, home, temporary = (str(self._folder / name) for name in ("bin", "work", "home", "tmp"))
        config = self._supervisor_config(work, links, {"HOME": home, "TMPDIR": temporary}, bool(grader_folders))
        if self._uid not in (None, NOBODY):
            config["rlimits"]["RLIMIT_NPROC"] = settings.processes  # Counted by user, so it needs an id of its own.
        config |= {
            "folder": str(self._folder),
            "nono_folder": self._backend.nono_folder,
            "readable": [*SYSTEM_FOLDERS, *ETC_FILES, *shared, links],
            "writable": [*_DEVICES, work, home, temporary, *grader_folders],
            "network": self._online,
            "disk": self._disk,
            "uid": self._uid,
            "pass_closed_folders": not open_to_all(self._folder, *shared),
        }
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-I", "-S", "-c", _START, repr(config), self._label]
            self._supervisors.append(Process(argv, stdin=theirs.fileno()))
        return ours

    async def start(self) -> None:
        links = self._folder / "bin"
        # These two stay the worker's, so that an agent with an id of its own cannot close them to the grader.
        for folder in (self._folder, links):
            folder.mkdir()
            folder.chmod(0o700 if self._uid is None else 0o711)
        self._make("work", "home", "tmp")
        for name in ("python", "python3"):
            os.symlink(self._backend.python.executable, links / name)
        self._agent = await Channel.open(self._supervise())

    async def _start_grader(self) -> GraderChannel:
        try:
            tests, verifier = self._make("tests", "verifier")
        except OSError as error:
            raise SandboxLostError(f"cannot make the grader's folders: {error}") from error
        grader = GraderChannel(self._agent, tests, verifier)
        await grader.connect(self._supervise(tests, verifier))
        return grader

    def errors(self) -> str:
        return "".join(supervisor.errors() for supervisor in self._supervisors)

    async def _tear_down(self) -> None:
        statuses = []
        for supervisor in self._supervisors:
            # For an ordinary user it is two processes, and waits for the second, which may have been stopped.
            supervisor.signal_group(signal.SIGCONT)
            await supervisor.wait(30)
            statuses.append(await supervisor.close())
        if any(statuses) or self._folder.exists():
            await asyncio.to_thread(_clean_up_after_supervisor, self._folder)
