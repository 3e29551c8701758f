"""Apptainer instances on the worker's own machine.

An instance is a daemon, so a watcher starts it and holds its lease. The watcher reads a pipe from the worker: a line
renews the lease, and the pipe's end, as after `kill -9`, stops the instance at once.
"""

import asyncio
import contextlib
import json
import math
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

from sandloop.actors.errors import BadInputError, CreateFailedError, ServiceError
from sandloop.actors.images.layouts import layout_of
from sandloop.actors.images.local import LocalImage
from sandloop.actors.images.locks import node_lock
from sandloop.actors.images.programs import require
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.sandboxes.hosted.backend import HostedBackend
from sandloop.actors.sandboxes.hosted.link import Link, PipedLink
from sandloop.actors.sandboxes.local.confined import remove_folder
from sandloop.actors.sandboxes.local.labels import ask_to_end, find_labelled, folder_of, label_for, new_id
from sandloop.actors.sandboxes.protocol import SandboxSpec, Tags, Takes
from sandloop.actors.sandboxes.settings import SandboxSettings

# Every other variable stays out, for Apptainer passes some on to the container even with --cleanenv.
_KEPT_VARIABLES = re.compile(
    r"PATH|HOME|USER|TMPDIR|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS|APPTAINER_(CONFIGDIR|CACHEDIR|TMPDIR|CONFIG_FILE)"
)
_WATCHER = """
trap '' PIPE
trap 'trap "" TERM; {stop}' EXIT
trap exit TERM
mkdir -m 700 {folder} {folder}/overlay {folder}/work && printf %s {tags} >{folder}/tags || exit
{start} </dev/null >/dev/null && echo started || exit
exec >/dev/null 2>&1
while left=$(({lifetime} - SECONDS)); ((left > 0)); do
  ((left < {whole_lease})) || left={lease}
  read -r -t "$left" || break
done
"""


def _tags_in_folders() -> dict[str, Tags]:
    """An instance whose watcher was killed has no process that carries its tags."""
    found: dict[str, Tags] = {}
    pattern = folder_of("[0-9a-f]" * len(new_id()))
    for folder in pattern.parent.glob(pattern.name):
        with contextlib.suppress(OSError, ValueError):
            if folder.lstat().st_uid == os.geteuid():
                found[folder.name.rpartition("-")[2]] = json.loads((folder / "tags").read_text())
    return found


class Apptainer(HostedBackend):
    """Unpacks each image once in the node's cache, and runs each sandbox as an instance of it with its own overlay.

    Sandboxes keep their files under `TMPDIR`. One whose watcher was killed stays until the next sweep.
    """

    name = "apptainer"
    takes = Takes.FILES
    has_users = False

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        program = shutil.which("apptainer")
        if not program:
            raise BadInputError(
                "sandbox.backend: apptainer is not on the PATH. Install it from your distribution, or with: "
                "micromamba install -c conda-forge apptainer"
            )
        if self.default_image:
            require("skopeo", "pull sandbox.image")
        self.program = program
        self.env = {name: value for name, value in os.environ.items() if _KEPT_VARIABLES.fullmatch(name)}
        self._watchers: dict[str, asyncio.subprocess.Process] = {}
        self._unpacking = SingleFlight[None]()

    @property
    def default_image(self) -> str | None:
        """Only the user may name a path. A task that could would see any folder of this machine."""
        return None if self.settings.image.startswith(("/", ".", "~")) else self.settings.image

    async def prepare(self, spec: SandboxSpec) -> None:
        await self._image(spec)

    async def _image(self, spec: SandboxSpec) -> Path:
        image = spec.local_image
        if image is None:
            if spec.image or self.default_image:
                raise CreateFailedError("apptainer takes its images from the cache, and this one was not fetched")
            return Path(self.settings.image).expanduser().absolute()
        root = image.unpacked / image.digest / "apptainer/root"
        if not root.exists():
            await self._unpacking.run(root, lambda: self._unpack(image, root))
        return root

    async def _unpack(self, image: LocalImage, root: Path) -> None:
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        work = root.with_name("partial")
        async with node_lock(root.with_name("lock")):
            if root.exists():
                return
            await asyncio.to_thread(remove_folder, str(work))
            try:
                layout = layout_of(image, work / "image")
                argv = ["build", "--disable-cache", "--fix-perms", "--sandbox", f"{work}/root"]
                env = {**self.env, "APPTAINER_TMPDIR": str(work)}
                status, said = await self.call([*argv, f"oci:{layout}"], env=env)
                if status:
                    raise CreateFailedError(f"apptainer cannot unpack the image: {said[-500:]}")
                (work / "root").rename(root)
            except OSError as error:
                raise CreateFailedError(f"images.cache_dir: {error}") from None
            finally:
                await asyncio.to_thread(remove_folder, str(work))

    async def call(self, argv: list[str], stdin: bytes = b"", env: dict[str, str] | None = None) -> tuple[int, str]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            self.program,
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            env=env or self.env,
            cwd="/",
            start_new_session=True,
        )
        try:
            said, _ = await process.communicate(stdin)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        return await process.wait(), said.decode(errors="replace")

    def _watcher(self, sandbox_id: str, image: Path, spec: SandboxSpec) -> str:
        settings = self.settings
        folder = folder_of(sandbox_id)
        instance = f"sandloop-{sandbox_id}"
        start = [self.program, "--quiet", "instance", "start", "--containall", "--no-home", "--userns"]
        start += ["--no-mount", "hostfs,cwd,bind-paths"]
        start += ["--overlay", f"{folder}/overlay", "--workdir", f"{folder}/work"]
        if os.geteuid() != 0:
            start.append("--fakeroot")
        if not self.is_online(spec):
            start += ["--net", "--network", "none"]
        stop = shlex.join([self.program, "instance", "stop", "--force", instance])
        logs = f'"${{APPTAINER_CONFIGDIR:-$HOME/.apptainer}}"/instances/logs/*/*/{instance}.*'
        remove = f"chmod -R u+rwX {shlex.quote(str(folder))}; rm -rf {shlex.quote(str(folder))} {logs}"
        return _WATCHER.format(
            folder=shlex.quote(str(folder)),
            tags=shlex.quote(json.dumps(dict(spec.tags))),
            start=shlex.join([*start, *settings.apptainer.flags, str(image), instance]),
            stop=f"{{ {stop}; {remove}; }} >/dev/null 2>&1".replace("'", "'\\''"),
            lease=f"{settings.lease:.3f}",
            whole_lease=math.ceil(settings.lease),
            lifetime=math.ceil(settings.lifetime),
        )

    async def _launch(self, image: Path, spec: SandboxSpec) -> Link:
        sandbox_id = new_id()
        pipe = asyncio.subprocess.PIPE
        label = label_for(self.name, sandbox_id, spec.tags)
        watcher = await asyncio.create_subprocess_exec(
            *("bash", "--norc", "-c", self._watcher(sandbox_id, image, spec), label),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            env=self.env,
            cwd="/",
            start_new_session=True,
        )
        assert watcher.stdout is not None
        said = b""
        async for line in watcher.stdout:
            if line == b"started\n":
                self._watchers[sandbox_id] = watcher
                return _Link(self, sandbox_id, watcher)
            said += line
        await watcher.wait()
        raise ServiceError(f"the instance did not start: {said.decode(errors='replace')[-500:]}")

    async def start(self, spec: SandboxSpec) -> Link:
        return await self.commit(spec, self._launch(await self._image(spec), spec))

    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        return await asyncio.to_thread(lambda: _tags_in_folders() | find_labelled(self.name))

    async def remove(self, sandbox_id: str) -> None:
        watcher = self._watchers.get(sandbox_id)
        if watcher:
            with contextlib.suppress(ProcessLookupError):
                watcher.terminate()
                watcher.send_signal(signal.SIGCONT)
            await watcher.wait()
            self._watchers.pop(sandbox_id, None)
        else:
            await asyncio.to_thread(ask_to_end, sandbox_id)
        if folder_of(sandbox_id).exists():  # Its watcher was killed.
            await self.call(["instance", "stop", "--force", f"sandloop-{sandbox_id}"])
            await asyncio.to_thread(remove_folder, str(folder_of(sandbox_id)))

    async def close(self) -> None:
        await self._unpacking.close()
        await super().close()


class _Link(PipedLink):
    def __init__(self, backend: Apptainer, sandbox_id: str, watcher: asyncio.subprocess.Process) -> None:
        assert watcher.stdin is not None
        self.id = sandbox_id
        self._backend = backend
        self._pipe = watcher.stdin

    async def pipe(self, argv: list[str], stdin: bytes) -> str:
        enter = ["--quiet", "exec", "--cleanenv", "--pwd", "/", f"instance://sandloop-{self.id}"]
        _, printed = await self._backend.call([*enter, *argv], stdin)
        return printed

    async def renew(self) -> None:
        self._pipe.write(b"\n")
        await self._pipe.drain()

    async def close(self) -> None:
        self._pipe.close()
