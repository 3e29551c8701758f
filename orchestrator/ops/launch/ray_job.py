"""Submits a job to a Ray cluster's job server, and follows it."""

import asyncio
import logging
import os
import sys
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
from orchestrator.ops.launch.variables import check_name, plain_variables

log = logging.getLogger("sandloop")

T = TypeVar("T")
RUNS_DIR = "~/sandloop-runs"
_LOCAL_SERVER = "http://127.0.0.1:8265"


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
    job: Job, address: str | None, env: Sequence[str], secrets: Sequence[str], working_dir: str | None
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
    # Ray's default gives a stopped job three seconds, in which it can neither save nor destroy its sandboxes.
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(job.grace)} | plain_variables(job.draft.config, env)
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
        self._ask(lambda: self._client.submit_job(**self._request.submission(os.environ.__getitem__)))

    def follow(self) -> tuple[str, int | None]:
        """Copies the job's log to stderr until it ends. Returns Ray's status, and the exit status if it has one."""
        try:
            asyncio.run(self._copy_log())
        except (aiohttp.ClientError, OSError, RuntimeError) as error:
            log.warning("The job's log broke off: %s", redact(str(error)))
        info = self._ask(lambda: self._client.get_job_info(self._request.submission_id))
        if not info.status.is_terminal():
            raise RunError(f"The job is still running. Follow it with {self.hint('logs --follow')}.")
        if info.status == "FAILED" and info.driver_exit_code is None:
            log.warning("%s", redact(info.message or ""))  # It never started, so it has no log.
        return str(info.status), info.driver_exit_code

    async def _copy_log(self) -> None:
        async for lines in self._client.tail_job_logs(self._request.submission_id):
            print(redact(lines), end="", file=sys.stderr, flush=True)
