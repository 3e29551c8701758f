"""Episodes that share one AIO server: a folder each, with commands confined to it by the `nono` command.

The server has no create and no kill. An episode's processes are known by their limit on file locks, which the kernel
ignores, which every child inherits, and which /proc shows. A watcher outside the confinement holds the lease.
After a restart of the server, a folder stays until the next sweep.
"""

import base64
import contextlib
import json
import os
import re
import secrets
import shlex

import httpx
from agent_sandbox import AsyncSandbox
from agent_sandbox.core.api_error import ApiError

from sandloop.actors.errors import CredentialsError, EpisodeError, SandboxGoneError, ServiceError
from sandloop.actors.records import Need
from sandloop.actors.sandboxes.hosted import scripts
from sandloop.actors.sandboxes.hosted.backend import HostedBackend, one_line
from sandloop.actors.sandboxes.hosted.link import Layout, Link, Side
from sandloop.actors.sandboxes.protocol import SandboxSpec, Tags
from sandloop.actors.sandboxes.settings import SandboxSettings

_MAX_INLINE = 90_000
_STOP = """
for ((round = 0; round < 1000; round++)); do
  mapfile -t marked < <(grep -lE '^Max file locks +[0-9]+ +{number} ' /proc/[0-9]*/limits)
  found=0
  for path in "${{marked[@]}}"; do
    read -r stat <"${{path%limits}}stat" && [[ ${{stat##*) }} != Z* ]] && kill -KILL "${{path//[^0-9]/}}" && found=1
  done
  ((found)) || break
done 2>/dev/null
"""
# First, or a command that is killed with its episode would seem to have failed by itself.
_GIVE_UP = 'rm -f "$folder/watcher"'
_REMOVE = 'chmod -R u+rwX "$folder" 2>/dev/null; rm -rf "$folder"'
_START = """
type -P nono >/dev/null || {{ echo 'the server has no nono command'; exit; }}
mkdir -p "$folder"/{{work,home,tmp}} 2>&1 && cd "$folder" && printf %s {tags} >tags || exit
folder=$PWD setsid bash --norc -c {watcher} "sandloop-aio-{id}" </dev/null >/dev/null 2>&1 &
echo $! >watcher
echo "<folder>$PWD<folder>"
"""
# Its pid may since have gone to another process.
_FIND_WATCHER = '{{ read -r watcher <"$folder/watcher" && grep -q "sandloop-aio-{id}" "/proc/$watcher/cmdline"; }}'


def _stop_processes(sandbox_id: str) -> str:
    return _STOP.format(number=int(sandbox_id, 16))


class Aio(HostedBackend):
    """A sandbox is a folder on an AIO server, so there are no images and no private paths."""

    name = "aio"
    provides = frozenset({Need.SEPARATE_GRADER})

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self.addresses = (settings.aio.url.rstrip("/"),)
        self._tls = httpx.create_ssl_context()
        self._control = _Server(self)

    def new_client(self) -> httpx.AsyncClient:
        """One for each sandbox, since a pool slows down with its connections squared."""
        key = os.environ.get("AIO_API_KEY", "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.AsyncClient(verify=self._tls, headers=headers, timeout=self.settings.lifetime)

    def classify(self, error: Exception) -> EpisodeError:
        if not isinstance(error, ApiError):
            return ServiceError(one_line(error))
        if error.status_code in (401, 403):
            return CredentialsError(f"the server refused the token (HTTP {error.status_code}). Set AIO_API_KEY.")
        return ServiceError(f"HTTP {error.status_code}: {error.body}")

    def at(self, sandbox_id: str) -> str:
        """A line that sets `$folder`."""
        root = self.settings.aio.dir.removeprefix("~/")
        return f"folder={'' if root.startswith('/') else '$HOME/'}{scripts.quote(root)}/{sandbox_id}\n"

    async def start(self, spec: SandboxSpec) -> Link:
        sandbox_id = secrets.token_hex(7)
        keeper = scripts.keeper(self.settings.lease, self.settings.lifetime)
        script = _START.format(
            id=sandbox_id,
            tags=base64.b64encode(json.dumps(dict(spec.tags)).encode()).decode(),
            watcher=scripts.quote(
                f"cd /; trap renewed=1 USR1\n{keeper}{_GIVE_UP}{_stop_processes(sandbox_id)}{_REMOVE}"
            ),
        )
        printed = await self.commit(spec, self._control.execute((self.at(sandbox_id) + script).encode()))
        if "<folder>" not in printed:
            raise ServiceError(printed or "the episode's folder could not be made")
        return _Link(self, sandbox_id, printed.split("<folder>")[1])

    async def _lay_out(self, link: Link, spec: SandboxSpec) -> Layout:
        assert isinstance(link, _Link)
        work = f"{link.folder}/work"
        home = f"{link.folder}/home"
        tmp = f"{link.folder}/tmp"
        tests = f"{link.folder}/tests"
        verifier = f"{link.folder}/verifier"

        def side(*more: str, **env: str) -> Side:
            nono = ["nono", "run", "--silent", "--allow-cwd"]
            for folder in (work, home, tmp, *more):
                nono += ["--allow", folder]
            if not self.is_online(spec):
                nono.append("--block-net")
            marked = ["bash", "--norc", "-c", f'ulimit -x {int(link.id, 16)} && exec "$@"', "sandloop"]
            # The server's variables may hold its own secrets.
            clean = ["bash", "--norc", "-c", 'exec env --default-signal -i PATH="$PATH" LANG=C.UTF-8 "$@"', "sandloop"]
            return Side(work, (*marked, *nono, "--", *clean), {"HOME": home, "TMPDIR": tmp, **env})

        agent = side()
        grader = side(tests, verifier, PYTHONNOUSERSITE="1")
        # Were nono to fail, its message would pass for a command's output, and every reward would be 0.
        trial = scripts.Run(f": >{shlex.quote(tmp)}/t && ! cat ../tags", work, agent.prefix, 60, 1000)
        result = trial.result(await link.execute(trial.script.encode()))
        if result is None or result.exit_code:
            raise ServiceError(f"nono does not confine a command to {work}: {result.text if result else 'no answer'}")
        clear = f"rm -rf {shlex.join([tests, verifier])} && mkdir {shlex.join([tests, verifier])}"
        return Layout(agent, grader, tests, verifier, clear)

    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        script = 'for file in "$folder"*/tags; do IFS= read -r line <"$file"; echo "<$file $line>"; done; echo listed'
        printed = await self._control.execute((self.at("") + script).encode())
        if not printed.rstrip().endswith("listed"):
            raise ServiceError(f"the episodes' folders could not be listed: {printed[-200:]}")
        listed = re.findall(r"/([0-9a-f]{14})/tags ([\w+/=]+)>", printed)
        return {sandbox_id: json.loads(base64.b64decode(encoded)) for sandbox_id, encoded in listed}

    async def remove(self, sandbox_id: str) -> None:
        script = f'{_FIND_WATCHER.format(id=sandbox_id)} 2>/dev/null && kill -KILL "$watcher"'
        script += f"{_stop_processes(sandbox_id)}{_REMOVE} 2>&1 && echo removed"
        printed = await self._control.execute((self.at(sandbox_id) + script).encode())
        if not printed.rstrip().endswith("removed"):
            raise ServiceError(f"its folder could not be removed: {printed[-200:]}")

    async def close(self) -> None:
        await super().close()
        await self._control.close()


class _Server:
    """Runs scripts outside any confinement, each in a session of its own."""

    def __init__(self, backend: Aio) -> None:
        self._backend = backend
        self._http = backend.new_client()
        self._sdk = AsyncSandbox(base_url=backend.addresses[0], httpx_client=self._http)

    async def execute(self, script: bytes, stage: str = "") -> str:
        if len(script) > _MAX_INLINE:
            path = f"{stage}/script-{secrets.token_hex(8)}"
            await self._sdk.file.write_file(file=path, content=base64.b64encode(script).decode(), encoding="base64")
            script = f'script=$(<{scripts.quote(path)}) && rm {scripts.quote(path)} && eval "$script"'.encode()
        session = f"sandloop-{secrets.token_hex(8)}"
        try:
            await self._sdk.bash.create_session(session_id=session)
            reply = await self._sdk.bash.exec(command=scripts.inline(script), session_id=session, max_output_length=0)
        finally:
            self._backend.in_background(self._end(session))
        if reply.data is None:
            raise ServiceError(reply.message or "the server ran nothing")
        return reply.data.stdout or ""

    async def _end(self, session: str) -> None:
        # The sandbox's own client may be closed by now.
        async with self._backend.new_client() as http:
            with contextlib.suppress(ApiError, httpx.HTTPError):
                await AsyncSandbox(base_url=self._backend.addresses[0], httpx_client=http).bash.close_session(session)

    async def close(self) -> None:
        await self._http.aclose()


class _Link(Link):
    def __init__(self, backend: Aio, sandbox_id: str, folder: str) -> None:
        self.id = sandbox_id
        self.folder = folder
        self._server = _Server(backend)
        alive = f"{_FIND_WATCHER.format(id=sandbox_id)} 2>/dev/null"
        self._if_alive = f"{backend.at(sandbox_id)}{alive} || exit\n(\n".encode()
        # Or a command that was killed with its episode would seem to have failed by itself.
        self._still_alive = f"\n)\n{alive} && echo '<alive>'".encode()

    async def execute(self, script: bytes) -> str:
        printed = await self._server.execute(self._if_alive + script + self._still_alive, stage=self.folder)
        if not printed.rstrip().endswith("<alive>"):
            raise SandboxGoneError()
        return printed

    async def renew(self) -> None:
        await self.execute(b'kill -USR1 "$watcher"')

    async def close(self) -> None:
        await self._server.close()
