"""Submits a job to a Ray cluster's job server, and follows it."""

import asyncio
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from sandloop.actors.errors import RunError
from sandloop.actors.plugins import require_extra
from sandloop.actors.redaction import redact, without_url_passwords
from sandloop.orchestrator.launch.deadline import within
from sandloop.orchestrator.launch.ray_request import RayRequest

log = logging.getLogger("sandloop")

T = TypeVar("T")
_POLL = 10.0
_WAIT_FOR_LAST_LINES = 30.0
# What `sandloop serve` prints once it takes requests.
_SERVING = re.compile(r"Serving at (http://\S+),")


class RayJob:
    """One job on a Ray job server, as `sandloop launch ray` sees it. Each request has `patience` seconds."""

    def __init__(self, request: RayRequest, patience: float) -> None:
        require_extra("launch ray", "cluster", "aiohttp_cors")
        from ray.job_submission import JobSubmissionClient

        self._request = request
        self._patience = patience
        self._awaits_service = False
        self._service_url: str | None = None
        self._address = without_url_passwords(request.address)
        # The client prefers the variables to its argument.
        os.environ["RAY_API_SERVER_ADDRESS"] = request.address
        self._client = self._ask(lambda: JobSubmissionClient(request.address))

    def _ask(self, call: Callable[[], T]) -> T:
        where = f"Ray's job server at {self._address}"
        try:
            return within(self._patience, call, f"{where} gave no answer in {self._patience:g} s.")
        except RunError:
            raise
        except Exception as error:  # The client's errors have no common base.
            reason = (str(error).strip() or repr(error)).splitlines()[-1]
            raise RunError(f"{where}: {reason}") from None

    def hint(self, verb: str) -> str:
        return f"`ray job {verb} --address {self._address} {self._request.submission_id}`"

    def submit(self) -> None:
        try:
            self._ask(lambda: self._client.submit_job(**self._request.submission(os.environ.__getitem__)))
        except RunError as error:
            raise RunError(
                f"{str(error).rstrip('.')}. The job may have arrived, so try {self.hint('status')} before you submit "
                "it again."
            ) from None

    def follow_until_serving(self) -> tuple[str, int | None, str | None]:
        """As `follow`, but it returns once the job's service takes requests, and then with its URL."""
        self._awaits_service = True
        return *self.follow(), self._service_url

    def follow(self) -> tuple[str, int | None]:
        """Copies the job's log to stderr until it ends. Returns Ray's status, and the exit status if it has one."""
        # The log's stream has no timeout, and can stay open after the job or the server has gone.
        copying = threading.Thread(target=self._copy_log, daemon=True)
        copying.start()
        while True:
            streaming = copying.is_alive()
            info = self._info()
            if info.status.is_terminal():
                break
            if self._service_url:
                return str(info.status), None
            if not streaming:
                raise RunError(f"The job is still running. Follow it with {self.hint('logs --follow')}.")
            copying.join(_POLL)
        copying.join(_WAIT_FOR_LAST_LINES)
        if copying.is_alive():
            log.warning("The job has ended, but its log has not. Read all of it with %s.", self.hint("logs"))
        if info.status == "FAILED" and info.driver_exit_code is None:
            log.warning("%s", redact(info.message or ""))  # It never started, so it has no log.
        return str(info.status), info.driver_exit_code

    def _info(self) -> Any:
        """One failed request must not end the following of a job that runs for days."""
        give_up = time.monotonic() + self._patience
        while True:
            try:
                return self._ask(lambda: self._client.get_job_info(self._request.submission_id))
            except RunError as error:
                if time.monotonic() + _POLL >= give_up:
                    hint = self.hint("logs --follow")
                    raise RunError(f"{str(error).rstrip('.')}. The job may still be running: try {hint}.") from None
            time.sleep(_POLL)

    def _copy_log(self) -> None:
        from aiohttp import ClientError

        async def copy() -> None:
            last_line = ""
            async for lines in self._client.tail_job_logs(self._request.submission_id):
                print(redact(lines), end="", file=sys.stderr, flush=True)
                serving = _SERVING.search(last_line + lines)
                if serving and self._awaits_service:
                    self._service_url = serving[1]
                    return
                last_line = (last_line + lines).rpartition("\n")[2]

        try:
            asyncio.run(copy())
        except (ClientError, OSError, RuntimeError) as error:
            log.warning("The job's log broke off: %s", redact(str(error)))
