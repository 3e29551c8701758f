"""Submits a job to a Ray cluster's job server, and follows it."""

import asyncio
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from actors.errors import BadInputError, RunError
from actors.plugins import require_extra
from actors.redaction import redact, without_url_passwords
from orchestrator.ops.launch.deadline import within
from orchestrator.ops.launch.job import Job
from orchestrator.ops.launch.sweeping import JANITOR_TIMEOUT
from orchestrator.ops.launch.variables import (
    DOMAIN,
    check_hosts,
    check_name,
    lacks_a_server,
    needed_secrets,
    plain_variables,
)

log = logging.getLogger("sandloop")

T = TypeVar("T")
RUNS_DIR = "~/sandloop-runs"
_LOCAL_SERVER = "http://127.0.0.1:8265"
_POLL = 10.0
_WAIT_FOR_LAST_LINES = 30.0


@dataclass(frozen=True)
class RayRequest:
    address: str
    submission_id: str
    entrypoint: str
    variables: dict[str, str]
    secrets: Sequence[str]
    """Variables of this shell. They are read only when the job is sent."""
    working_dir: str | None

    def submission(self, value_of: Callable[[str], str] = "<{}>".format) -> dict[str, Any]:
        runtime_env: dict[str, Any] = {"env_vars": self.variables | {name: value_of(name) for name in self.secrets}}
        runtime_env |= {"working_dir": self.working_dir} if self.working_dir else {}
        return {"submission_id": self.submission_id, "entrypoint": self.entrypoint, "runtime_env": runtime_env}


def ray_request(
    job: Job, address: str | None, env: Sequence[str], secrets: Sequence[str], working_dir: str | None, dry_run: bool
) -> RayRequest:
    for name in secrets:
        if not os.environ.get(check_name("--secret", name.partition("=")[0])) or "=" in name:
            raise BadInputError("--secret: for Ray, give only the name of a variable that is set in this shell.")
    if working_dir:
        if not (folder := Path(working_dir).expanduser()).is_dir():
            raise BadInputError(f"--working_dir: {working_dir}: no such folder.")
        if not job.run_dir.startswith(("/", "~")):
            raise BadInputError(f"run.dir: {job.run_dir} would be in Ray's copy of --working_dir, which Ray deletes.")
        working_dir = str(folder.resolve())
    for key, path in job.draft.paths.items():
        if not working_dir and not os.path.isabs(path) and os.path.exists(path):
            log.warning("%s: %s is not sent. Pass --working_dir, or a path that the nodes have.", key, path)
    config = job.draft.config
    # Ray's default gives a stopped job three seconds, in which it can neither save nor destroy its sandboxes.
    stop_wait = job.grace + JANITOR_TIMEOUT * len(job.runs()) * len(config.parts())
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(stop_wait)} | plain_variables(config, env)
    check_hosts(config, variables, dry_run)
    sent = [*variables, *secrets]
    if unsent := [DOMAIN] * lacks_a_server(config, sent) + needed_secrets(config, sent):
        log.warning("The job does not carry %s. Set each on the nodes, or pass --secret NAME.", ", ".join(unsent))
    submission_id = f"{job.tag}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return RayRequest(_server(address), submission_id, job.command(), variables, secrets, working_dir)


def _server(address: str | None) -> str:
    # RAY_ADDRESS often names the cluster's own port, which takes no jobs.
    known = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
    address = address or next((one for one in known if one.startswith(("http://", "https://"))), _LOCAL_SERVER)
    if "://" in address and not address.startswith(("http://", "https://")):
        raise BadInputError(f"--address: should be the job server's, such as {_LOCAL_SERVER}, not {address}.")
    return (address if "://" in address else f"http://{address}").rstrip("/")


class RayJob:
    def __init__(self, request: RayRequest, patience: float) -> None:
        require_extra("launch ray", "cluster", "aiohttp_cors")
        from ray.job_submission import JobSubmissionClient

        self._request, self._patience = request, patience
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

    def follow(self) -> tuple[str, int | None]:
        """Copies the job's log to stderr until it ends. Returns Ray's status, and the exit status if it has one."""
        # The log's stream has no timeout, and can stay open after the job or the server has gone.
        copying = threading.Thread(target=self._copy_log, daemon=True)
        copying.start()
        while True:
            streaming = copying.is_alive()
            if (info := self._info()).status.is_terminal():
                break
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
        async def copy() -> None:
            async for lines in self._client.tail_job_logs(self._request.submission_id):
                print(redact(lines), end="", file=sys.stderr, flush=True)

        try:
            asyncio.run(copy())
        except (aiohttp.ClientError, OSError, RuntimeError) as error:
            log.warning("The job's log broke off: %s", redact(str(error)))
