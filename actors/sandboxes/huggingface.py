"""Hugging Face sandboxes, a job each. The lease is the idle timeout, and a command renews it.

If the service counts a background process as activity, a sandbox may outlast its lease and stay for 24 hours.
`sandbox.lifetime` holds only while the worker lives.
"""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from sandloop.actors.errors import (
    BadInputError,
    CredentialsError,
    EpisodeError,
    ServiceError,
    ServiceFullError,
    TaskBrokenError,
)
from sandloop.actors.images.names import says_no_such_image
from sandloop.actors.sandboxes.hosted.backend import HostedBackend, one_line
from sandloop.actors.sandboxes.hosted.link import Link, PipedLink
from sandloop.actors.sandboxes.protocol import SandboxSpec, Tags
from sandloop.actors.sandboxes.settings import SandboxSettings

T = TypeVar("T")
_ENDED = ("COMPLETED", "ERROR", "DELETED", "CANCELED")


async def _on_a_thread(call: Callable[[], T]) -> T:
    """The SDK is synchronous. In a pool, long commands would hold up probes, and a stuck one the worker's exit."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=work, name="huggingface", daemon=True).start()
    return await asyncio.wrap_future(result)


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


class HuggingFace(HostedBackend):
    """Starts sandboxes through the Hub's SDK, and finds and ends them through its Jobs API."""

    name = "huggingface"

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        if not hasattr(huggingface_hub, "Sandbox"):
            raise BadInputError(
                "sandbox.backend: this huggingface_hub has no sandboxes. "
                "In sandloop's folder, run: pip install -e '.[huggingface]'"
            )
        self._api = huggingface_hub.HfApi()
        self._namespace = settings.huggingface.namespace
        self.addresses = (self._api.endpoint,)

    def classify(self, error: Exception) -> EpisodeError:
        status = _status(error)
        message = one_line(error)
        if status in (401, 402, 403):
            return CredentialsError(f"the Hub refused the token ({message}). Set HF_TOKEN to one that may run Jobs.")
        if says_no_such_image(message):
            return TaskBrokenError(message)
        if status == 429:
            return ServiceFullError(message)
        return ServiceError(message)

    async def start(self, spec: SandboxSpec) -> Link:
        def create() -> huggingface_hub.Sandbox:
            return huggingface_hub.Sandbox.create(
                self._pull(spec).name,
                flavor=self.settings.huggingface.flavor,
                idle_timeout=math.ceil(self.settings.lease),
                namespace=self._namespace,
                labels=dict(spec.tags),
                network=None if self.is_online(spec) else "none",
                start_timeout=self.settings.create_timeout,
            )

        return _Link(await self.commit(spec, _on_a_thread(create)))

    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        jobs = self._api.list_jobs(status=["SCHEDULING", "RUNNING"], labels=dict(tags), namespace=self._namespace)
        return await _on_a_thread(lambda: {job.id: job.labels or {} for job in jobs if job.status.stage not in _ENDED})

    async def remove(self, sandbox_id: str) -> None:
        def cancel() -> None:
            """Not `Sandbox.kill`, which only logs a failure."""
            try:
                self._api.cancel_job(job_id=sandbox_id, namespace=self._namespace)
            except HfHubHTTPError as error:
                if _status(error) != 404:
                    job = self._api.inspect_job(job_id=sandbox_id, namespace=self._namespace)
                    if job.status.stage not in _ENDED:
                        raise

        await _on_a_thread(cancel)


class _Link(PipedLink):
    def __init__(self, sandbox: "huggingface_hub.Sandbox") -> None:
        self.id = sandbox.id
        self._sandbox = sandbox

    async def pipe(self, argv: list[str], stdin: bytes) -> str:
        argv = ["env", "-u", "SBX_TOKEN", *argv]
        result = await _on_a_thread(lambda: self._sandbox.run(argv, shell=False, stdin=stdin.decode(), check=False))
        return result.stdout

    async def close(self) -> None:
        with contextlib.suppress(Exception):
            await _on_a_thread(self._sandbox.close)
