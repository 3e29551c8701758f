"""The flags of `launch ray`, checked and completed: what to ask of the job server."""

import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.launch.job import Job
from sandloop.orchestrator.launch.sweeping import JANITOR_TIMEOUT
from sandloop.orchestrator.launch.variables import (
    check_hosts,
    check_name,
    needed_secrets,
    plain_variables,
    unnamed_server,
)
from sandloop.orchestrator.wire import KEY_VARIABLE

log = logging.getLogger("sandloop")

RUNS_DIR = "~/sandloop-runs"
_LOCAL_SERVER = "http://127.0.0.1:8265"


@dataclass(frozen=True)
class RayRequest:
    """One submission to a Ray job server. It holds no secret's value, so a dry run can print it."""

    address: str
    submission_id: str
    entrypoint: str
    variables: dict[str, str]
    secrets: Sequence[str]
    """Variables of this shell. They are read only when the job is sent."""
    working_dir: str | None

    def submission(self, value_of: Callable[[str], str] = "<{}>".format) -> dict[str, Any]:
        """The arguments of Ray's `submit_job`. `value_of` gives each secret's value; by default, a placeholder."""
        runtime_env: dict[str, Any] = {"env_vars": self.variables | {name: value_of(name) for name in self.secrets}}
        if self.working_dir:
            runtime_env["working_dir"] = self.working_dir
        return {"submission_id": self.submission_id, "entrypoint": self.entrypoint, "runtime_env": runtime_env}


def ray_request(
    job: Job, address: str | None, env: Sequence[str], secrets: Sequence[str], working_dir: str | None, dry_run: bool
) -> RayRequest:
    for secret in secrets:
        name, equals, _ = secret.partition("=")
        check_name("--secret", name)
        if equals or not os.environ.get(name):
            raise BadInputError("--secret: for Ray, give only the name of a variable that is set in this shell.")
    if working_dir:
        working_dir = _checked_working_dir(working_dir, job)
        _warn_of_ignored_files(job, Path(working_dir))
    _warn_of_unsent_files(job, working_dir)
    config = job.draft.config
    # Ray's default gives a stopped job three seconds, in which it can neither save nor destroy its sandboxes.
    stop_wait = job.grace + JANITOR_TIMEOUT * len(job.runs()) * len(config.parts())
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(stop_wait)} | plain_variables(config, env)
    check_hosts(config, variables, dry_run)
    if job.draft.serves and os.environ.get(KEY_VARIABLE) and KEY_VARIABLE not in secrets:
        secrets = [*secrets, KEY_VARIABLE]
    sent = [*variables, *secrets]
    unsent = needed_secrets(config, sent)
    if job.draft.serves and KEY_VARIABLE not in sent:
        unsent.append(KEY_VARIABLE)
    server = unnamed_server(config, sent)
    if server:
        unsent.insert(0, server.variable)
    if unsent:
        log.warning("The job does not carry %s. Set each on the nodes, or pass --secret NAME.", ", ".join(unsent))
    return RayRequest(_server(address), job.new_id(), job.command(), variables, secrets, working_dir)


def _checked_working_dir(given: str, job: Job) -> str:
    folder = Path(given).expanduser()
    if not folder.is_dir():
        raise BadInputError(f"--working-dir: {given}: no such folder.")
    if not job.run_dir.startswith(("/", "~")):
        raise BadInputError(f"run.dir: {job.run_dir} would be in Ray's copy of --working-dir, which Ray deletes.")
    return str(folder.resolve())


def _warn_of_unsent_files(job: Job, working_dir: str | None) -> None:
    for key, path in job.draft.paths.items():
        if os.path.isabs(path) or not os.path.exists(path):
            continue
        if not working_dir:
            log.warning("%s: %s is not sent. Pass --working-dir, unless the nodes have it.", key, path)
        elif not os.path.exists(os.path.join(working_dir, path)):
            log.warning("%s: %s is not sent. Copy it into %s, unless the nodes have it.", key, path, working_dir)


def _warn_of_ignored_files(job: Job, working_dir: Path) -> None:
    """Ray leaves out what a `.gitignore` lists, and that is where run folders, with their evaluations, usually are."""
    if not shutil.which("git") or os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1":
        return
    for key, path in job.draft.paths.items():
        if os.path.isabs(path) or not os.path.exists(working_dir / path):
            continue
        command = ["git", "-C", str(working_dir), "check-ignore", "--quiet", "--no-index", "--", path]
        if subprocess.run(command, capture_output=True, check=False).returncode == 0:
            log.warning("%s: git ignores %s, and Ray sends nothing that a .gitignore lists. Move it.", key, path)


def _server(address: str | None) -> str:
    # RAY_ADDRESS often names the cluster's own port, which takes no jobs.
    known = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
    address = address or next((one for one in known if one.startswith(("http://", "https://"))), _LOCAL_SERVER)
    if "://" in address and not address.startswith(("http://", "https://")):
        raise BadInputError(f"--address: should be the job server's, such as {_LOCAL_SERVER}, not {address}.")
    return (address if "://" in address else f"http://{address}").rstrip("/")
