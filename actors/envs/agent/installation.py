"""The user's own copy of an agent, on the worker's node. A local sandbox is shown it; another gets it uploaded."""

import asyncio
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from sandloop.actors.errors import BadInputError, TaskBrokenError
from sandloop.actors.records import File
from sandloop.actors.sandboxes.local.interpreter import find_interpreter
from sandloop.actors.sandboxes.protocol import Shell

# An upload is held in memory a few times over, for each sandbox that is being set up.
_PART = 12 << 20
_UPLOADS_AT_ONCE = 16
_UNPACK_TIMEOUT = 600.0
_STAGE = ".sandloop-agent"

NativeFiles = Callable[[Path], list[Path]]
"""From what is on `PATH` to the native program that it starts, followed by what else that needs."""


class Installation:
    """The files of one agent on this node. A worker's agent environment owns it, and packs it at most once."""

    def __init__(self, executable: str, companions: Sequence[str] = ()) -> None:
        """A native program comes only with its `companions`. A Python script brings its environment and interpreter."""
        self.executable = os.path.realpath(executable)
        self.paths: tuple[str, ...] = (self.executable, *companions)
        self._venv: str | None = None
        with open(self.executable, "rb") as file:
            first_line = file.readline(4096)
        if first_line.startswith(b"#!"):
            python = Path(self.executable).with_name("python")
            if not python.exists():
                raise BadInputError(
                    f"env.agent_path: {self.executable} is a script, and no Python environment lies beside it. Name "
                    "the native program, or the script in a virtual environment."
                )
            interpreter = find_interpreter(str(python))
            self._venv = interpreter.venv
            # A virtual environment holds the script itself.
            self.paths = interpreter.paths if self._venv else (*interpreter.paths, self.executable)
        self._archive: asyncio.Future[IO[bytes]] | None = None
        self._uploading = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    @classmethod
    def find(cls, program: str, chosen: str | None, native_files: NativeFiles | None = None) -> "Installation | None":
        found = shutil.which(os.path.expanduser(chosen or program))
        if chosen and not found:
            raise BadInputError(f"env.agent_path: {chosen} is not a program on this machine.")
        if not found:
            return None
        if not native_files:
            return cls(found)
        executable, *companions = map(str, native_files(Path(found).resolve()))
        return cls(executable, companions)

    def _is_needed(self, entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """A virtual environment uses neither its interpreter's other packages nor Python's own tests."""
        path = Path("/", entry.name)
        in_base = self._venv and not path.is_relative_to(self._venv) and path.parent.name.startswith("python3")
        return None if in_base and path.name.startswith(("site-packages", "test", "config-")) else entry

    def _pack(self) -> IO[bytes]:
        packed = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the worker)
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for path in self.paths:
                archive.add(path, filter=self._is_needed)
        packed.flush()
        return packed

    async def upload_to(self, sandbox: Shell) -> None:
        """To the paths that it has here, which its scripts name."""
        self._archive = self._archive or asyncio.ensure_future(asyncio.to_thread(self._pack))
        archive = (await asyncio.shield(self._archive)).fileno()
        try:
            async with self._uploading:
                for number, start in enumerate(range(0, os.fstat(archive).st_size, _PART)):
                    await sandbox.upload({f"{_STAGE}/{number:05}": File(os.pread(archive, _PART, start))})
        except OSError as error:
            raise TaskBrokenError(f"the agent cannot be uploaded: {error}") from error
        unpack = f"cat {_STAGE}/* | tar -xzo -C / && rm -r {_STAGE}"
        result = await sandbox.run(unpack, timeout=_UNPACK_TIMEOUT)
        if result.exit_code:
            raise TaskBrokenError(f"the agent cannot be unpacked: {result.text.strip()[-500:]}")
