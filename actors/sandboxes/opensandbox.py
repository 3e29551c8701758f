"""Sandboxes of an OpenSandbox server. Creates, leases and lists go to the server; commands go straight to a sandbox.

A create has no idempotency key, and a gateway can answer 504 after the pod was made. So when its answer is lost,
the sandbox is looked for by its `create` tag.

Server 1.3.1 reports a missing image, so its task counts as broken at once. With 1.1.1, the episodes end as
`create_failed` after their retries. Commands run with `TMPDIR` unset, even if the image sets it.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import math
import os
import random
import re
import secrets
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from opensandbox import Sandbox
from opensandbox.adapters import AdapterFactory
from opensandbox.config import ConnectionConfig
from opensandbox.exceptions import SandboxApiException, SandboxConnectionException, SandboxException
from opensandbox.models.execd import ExecutionHandlers, OutputMessage
from opensandbox.models.sandboxes import (
    NetworkPolicy,
    NetworkRule,
    SandboxFilter,
    SandboxImageAuth,
    SandboxImageSpec,
    SandboxInfo,
)
from opensandbox.transport import RetryPolicy

from sandloop.actors.errors import (
    BadInputError,
    CreateFailedError,
    CredentialsError,
    EpisodeError,
    SandboxGoneError,
    ServiceError,
    ServiceFullError,
    TaskBrokenError,
)
from sandloop.actors.images.names import qualified, says_no_such_image
from sandloop.actors.sandboxes.hosted import scripts
from sandloop.actors.sandboxes.hosted.backend import HostedBackend, one_line
from sandloop.actors.sandboxes.hosted.container import wordless_entrypoint
from sandloop.actors.sandboxes.hosted.link import Link
from sandloop.actors.sandboxes.protocol import SandboxSpec, Tags
from sandloop.actors.sandboxes.settings import SandboxSettings

log = logging.getLogger("sandloop")

# So a sandbox whose run is killed during its create stays for at least this long, whatever `sandbox.lease` is.
_MIN_LEASE = 60
_MAX_PAGE = 200
# The daemon passes a command to bash as one argument, which holds 128 kB.
_MAX_INLINE = 90_000
_ENDED = ("Stopping", "Terminated", "Failed")
_FULL = ("KUBERNETES::QUOTA_EXCEEDED", "KUBERNETES::POOL_CAPACITY_EXHAUSTED")
_PULL_FAILED = "DOCKER::SANDBOX_IMAGE_PULL_FAILED"
_NOT_READY = "KUBERNETES::POD_READY_TIMEOUT"
_DIAGNOSTICS_TIMEOUT = 10.0
_DAEMON_FOLDER = "/opt/opensandbox"
_DAEMON_VARIABLES = {
    # It keeps each command's output in a file there. In /tmp the agent would see those, and remove them.
    "TMPDIR": _DAEMON_FOLDER,
    # It adds what this file holds to each command's variables, the grader's included.
    "EXECD_ENVS": "/dev/null",
    # It holds each answer open for this long, by default for a second. No call waits for that, but its connection does.
    "EXECD_API_GRACE_SHUTDOWN": "50ms",
}
# The daemon reads the output by its path, so a file that the command removed is put back from our own descriptor.
_PRELUDE = f"""
for __output in "${{TMPDIR:-/tmp}}"/*.stdout ''; do [[ $__output -ef /dev/fd/1 ]] && break; done
__put_back() {{ [[ -e $__output ]] || {{ mkdir -p "${{__output%/*}}" && cat </dev/fd/1 >"$__output"; }}; }}
[[ $__output ]] && trap __put_back EXIT
unset {" ".join(_DAEMON_VARIABLES)}
""".encode()


def _status(error: Exception) -> int | None:
    return error.status_code if isinstance(error, SandboxApiException) else None


def _code(error: Exception) -> str:
    """The SDK reads the server's code only for the statuses that its specification lists."""
    if not isinstance(error, SandboxApiException):
        return ""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(error.response_body or b"")["code"])
    return error.error.code


def _blames_image(message: str, image: str) -> bool:
    """Whether a pod's troubles include that this image does not exist. It also pulls the server's own images."""
    for item in re.split(r"[;:] (?=(?:init )?container \S+ (?:waiting|terminated)|event )", message):
        is_anothers = re.match(r"init container |container (?!sandbox )", item)
        named = re.search(r'image \\?"([^"\\]+)', item)
        if not is_anothers and (not named or _same_image(named[1], image)) and says_no_such_image(item):
            return True
    return False


def _same_image(one: str, other: str) -> bool:
    return qualified(one).removesuffix(":latest") == qualified(other).removesuffix(":latest")


def _may_have_been_admitted(error: SandboxException) -> bool:
    status = _status(error)
    # A 503 without a code is a gateway's, whose connection to the server may have broken after the request.
    return not status or status in (408, 502, 504) or (status == 503 and _code(error) == "UNEXPECTED_RESPONSE")


def _running_first(info: SandboxInfo) -> tuple[bool, bool]:
    """A sort key: running, then still starting, then ended."""
    return info.status.state in _ENDED, info.status.state != "Running"


class OpenSandbox(HostedBackend):
    """A client of one OpenSandbox server. It makes its own retries, since the SDK's could create duplicates."""

    name = "opensandbox"

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        domain = (settings.opensandbox.domain or os.environ.get("OPEN_SANDBOX_DOMAIN", "")).strip()
        if not domain:
            raise BadInputError("sandbox.opensandbox.domain: not set. Name the server there or in OPEN_SANDBOX_DOMAIN.")
        self.addresses = (domain if domain.startswith(("http://", "https://")) else f"https://{domain}",)
        # It logs a traceback for each failed call, with the server's echo of the request.
        logging.getLogger("opensandbox").setLevel(logging.CRITICAL)
        # Each sandbox gets a transport of its own from this, since one pool slows down with its connections squared.
        self._config = ConnectionConfig(
            domain=self.addresses[0],
            protocol=self.addresses[0].partition(":")[0],
            api_key=os.environ.get("OPEN_SANDBOX_API_KEY", "").strip() or None,
            use_server_proxy=settings.opensandbox.use_server_proxy,
            retry_policy=RetryPolicy.disabled(),
            disable_metrics=True,
        )
        self._control = self._config.with_transport_if_missing(max_connections=None)
        self.service = AdapterFactory(self._control).create_sandbox_service()
        self._diagnostics = AdapterFactory(self._control).create_diagnostics_service()
        patient = self._control.model_copy(update={"request_timeout": timedelta(seconds=settings.create_timeout)})
        self._creator = AdapterFactory(patient).create_sandbox_service()
        self._has_diagnostics = True

    def classify(self, error: Exception) -> EpisodeError:
        status = _status(error)
        code = _code(error)
        message = one_line(error)
        if status in (429, 503) or code in _FULL:
            return ServiceFullError(message)
        if status in (401, 403):
            return CredentialsError(f"the server refused the key ({message}). Set OPEN_SANDBOX_API_KEY.")
        if status == 404 and code.endswith("SANDBOX_NOT_FOUND"):
            return SandboxGoneError()
        if code == _PULL_FAILED and says_no_such_image(message):
            return TaskBrokenError(message)
        if status == 500 and "stdlog descriptor" in message and "permission denied" in message.lower():
            return TaskBrokenError(f"the image's user cannot write to {_DAEMON_FOLDER}: {message}")
        if isinstance(error, SandboxConnectionException) and self._config.protocol == "http":
            message += ". A server that expects https resets plain http: try the domain without http://."
        elif isinstance(error, SandboxConnectionException):
            message += ". If the server has no TLS, start the domain with http://."
        return ServiceError(message)

    def _network_policy(self, spec: SandboxSpec) -> NetworkPolicy | None:
        allowed = [] if spec.offline else self.settings.opensandbox.allow
        if self.is_online(spec) and not allowed:
            return None
        return NetworkPolicy(defaultAction="deny", egress=[NetworkRule(action="allow", target=to) for to in allowed])

    async def _request(self, spec: SandboxSpec) -> str:
        settings = self.settings
        pull = self._pull(spec)
        login = None
        if pull.credentials:
            login = SandboxImageAuth(username=pull.credentials.user, password=pull.credentials.token)
        memory = math.ceil((spec.memory or settings.memory) / (1 << 20))
        resources = {"cpu": f"{math.ceil((spec.cpus or settings.cpus) * 1000)}m", "memory": f"{memory}Mi"}
        if spec.disk:
            resources["ephemeral-storage"] = f"{math.ceil(spec.disk / (1 << 20))}Mi"
        created = await self._creator.create_sandbox(
            spec=SandboxImageSpec(pull.name, auth=login),
            # The server's reaper stops under overload, so the sandbox also ends itself, at its lifetime.
            entrypoint=wordless_entrypoint(settings.lifetime),
            env=_DAEMON_VARIABLES,
            metadata=dict(spec.tags),
            timeout=timedelta(seconds=max(_MIN_LEASE, math.ceil(settings.lease))),
            resource=resources,
            network_policy=self._network_policy(spec),
            extensions={},
            volumes=None,
        )
        return created.id

    async def start(self, spec: SandboxSpec) -> Link:
        began = time.monotonic()
        sandbox_id = await self._admitted(spec, began)
        link = _Link(self, await self._wait_until_ready(sandbox_id, self._pull(spec).name, began))
        if self.settings.lease < _MIN_LEASE or time.monotonic() - began > self.settings.lease / 50:
            with contextlib.suppress(SandboxException):
                await link.renew()
        return link

    async def _admitted(self, spec: SandboxSpec, began: float) -> str:
        while True:
            try:
                return await self.commit(spec, self._request(spec))
            except SandboxException as error:
                if not _may_have_been_admitted(error):
                    raise
                if _code(error) != _NOT_READY:
                    return await self._adopt(spec, began, error)
                if _blames_image(str(error), self._pull(spec).name):
                    raise TaskBrokenError(f"its image cannot be pulled: {one_line(error)}") from None
                # The server has deleted it, by default after 60 s, and a new node takes longer than that.
                if not await self._pause(began):
                    raise CreateFailedError(
                        f"the server gave up on a sandbox that was stuck Pending: {one_line(error)}. Check the image's "
                        "name and the cluster's room, or raise the server's kubernetes.sandbox_create_timeout_seconds."
                    ) from None

    async def _pause(self, began: float) -> bool:
        """Longer the longer it has been, so that waiting sandboxes do not add to an overload. False at the deadline."""
        waited = time.monotonic() - began
        await asyncio.sleep(random.uniform(0.5, 1) * min(max(waited / 4, 0.1), 10))
        return time.monotonic() - began < self.settings.create_timeout

    async def _adopt(self, spec: SandboxSpec, began: float, cause: SandboxException) -> str:
        """The id of the sandbox that a create made, although its answer was lost."""
        absent_since = None
        while True:
            try:
                listed = await self._list({"create": spec.tags["create"]})
            except SandboxException as error:
                why = f"the server's list cannot be read either, so it may exist ({self.classify(error)})"
            else:
                found = [info for info in listed if info.status.state != "Stopping"]
                if found:
                    best, *duplicates = sorted(found, key=_running_first)
                    for duplicate in duplicates:
                        self.in_background(self.destroy(duplicate.id))
                    return best.id
                why = "the sandbox was never admitted"
                absent_since = absent_since or time.monotonic()
                if time.monotonic() - absent_since >= self.settings.opensandbox.adoption_wait:
                    break
            if not await self._pause(began):
                break
        if _status(cause) == 503 and absent_since:
            raise ServiceFullError(one_line(cause))
        raise CreateFailedError(f"the create got no answer, and {why}: {self.classify(cause)}")

    async def _wait_until_ready(self, sandbox_id: str, image: str, began: float) -> Sandbox:
        state = "never seen by the server"
        renewed = began
        while True:
            try:
                status = (await self.service.get_sandbox_info(sandbox_id)).status
                state = f"{status.state} ({status.reason}: {status.message})"
                if status.state != "Running" and _blames_image(status.message or "", image):
                    raise TaskBrokenError(f"its image cannot be pulled: sandbox {sandbox_id} is {state}")
                if status.state in _ENDED:
                    raise CreateFailedError(f"sandbox {sandbox_id} is {state}.{await self._events_of(sandbox_id)}")
                if time.monotonic() - renewed > self.settings.lease / 4:
                    await self.extend(sandbox_id)
                    renewed = time.monotonic()
                if status.state == "Running":
                    return await Sandbox.connect(
                        sandbox_id,
                        self._config,
                        connect_timeout=timedelta(seconds=min(30, self.settings.create_timeout)),
                    )
            except SandboxException as error:
                if _status(error) in (401, 403, 404):
                    raise
                state = f"{state.partition(', and ')[0]}, and cannot be reached: {one_line(error)}"
            if not await self._pause(began):
                why = f"sandbox {sandbox_id} is stuck {state}.{await self._events_of(sandbox_id)}"
                kind = TaskBrokenError if says_no_such_image(why) else CreateFailedError
                raise kind(f"after {self.settings.create_timeout:g} s, {why}")

    async def _events_of(self, sandbox_id: str) -> str:
        if not self._has_diagnostics:
            return ""
        try:
            async with asyncio.timeout(_DIAGNOSTICS_TIMEOUT):
                events = await self._diagnostics.get_events(sandbox_id, "all")
        except (SandboxException, TimeoutError) as error:
            if self._has_diagnostics and (_code(error) == "DIAGNOSTICS_NOT_IMPLEMENTED" or _status(error) == 501):
                self._has_diagnostics = False
                log.warning("The OpenSandbox server has no diagnostics, so failed creates come without their events.")
            return ""
        return f" Events: {(events.content or events.content_url or 'none')[-1000:]}"

    async def extend(self, sandbox_id: str) -> None:
        until = datetime.now(UTC) + timedelta(seconds=self.settings.lease)
        await self.service.renew_sandbox_expiration(sandbox_id, until)

    async def _list(self, tags: Tags) -> list[SandboxInfo]:
        found: list[SandboxInfo] = []
        for page in itertools.count(1):
            wanted = SandboxFilter(metadata=dict(tags), page=page, page_size=_MAX_PAGE)
            listed = await self.service.list_sandboxes(wanted)
            found += [info for info in listed.sandbox_infos if tags.items() <= (info.metadata or {}).items()]
            if not listed.pagination.has_next_page or not listed.sandbox_infos:
                break
        # Pages shift while sandboxes come and go, so one may be listed twice.
        return list({info.id: info for info in found}.values())

    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        return {info.id: info.metadata or {} for info in await self._list(tags) if info.status.state != "Stopping"}

    async def remove(self, sandbox_id: str) -> None:
        try:
            await self.service.kill_sandbox(sandbox_id)
        except SandboxException as error:
            # A 404 from a gateway that has lost its route says nothing about the sandbox.
            if not isinstance(self.classify(error), SandboxGoneError):
                raise

    async def close(self) -> None:
        await super().close()
        await self._control.close_transport_if_owned()


class _Link(Link):
    def __init__(self, backend: OpenSandbox, sandbox: Sandbox) -> None:
        self.id = sandbox.id
        self._backend = backend
        self._sandbox = sandbox

    async def execute(self, script: bytes) -> str:
        if len(script) > _MAX_INLINE:
            path = f"{_DAEMON_FOLDER}/.sandloop-{secrets.token_hex(8)}"
            await self.write(path, script)
            script = f'script=$(<{path}) && rm {path} && eval "$script"'.encode()
        return await self._output_of(f"exec {scripts.inline(_PRELUDE + script)}")

    async def _output_of(self, command: str) -> str:
        """Returns at the daemon's last event, which from execd 1.0.2 follows all the output.

        The SDK would wait for the daemon's sleep after that. Hanging up would cost the connection, so the stream is
        read to its end in the background.
        """
        lines: list[str] = []
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def note_line(line: OutputMessage) -> None:
            lines.append(line.text)

        async def note_end(_: object) -> None:
            if not ended.done():
                ended.set_result(None)

        handlers = ExecutionHandlers(
            on_stdout=note_line, on_execution_complete=note_end, on_error=note_end, skip_accumulation=True
        )
        stream = self._backend.in_background(self._sandbox.commands.run(command, handlers=handlers))
        either: list[asyncio.Future[Any]] = [ended, stream]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            stream.cancel()  # The daemon kills a command whose caller hangs up.
            raise
        if not ended.done():
            stream.result()
        return "\n".join(lines)

    async def write(self, path: str, data: bytes) -> bool:
        await self._sandbox.files.write_file(path, data, mode=600)
        return True

    async def renew(self) -> None:
        await self._backend.extend(self.id)

    async def close(self) -> None:
        await self._sandbox.close()
