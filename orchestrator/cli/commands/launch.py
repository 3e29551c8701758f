"""`launch ray` and `launch beaker`, which submit a job, and `launch node`, which runs on each of its replicas."""

import logging
import shlex
from argparse import Namespace
from typing import Any

import yaml  # type: ignore[import-untyped]

from sandloop.actors.errors import BadInputError
from sandloop.actors.plugins import require_extra
from sandloop.actors.redaction import without_url_passwords
from sandloop.orchestrator.cli.commands import Overrides, Result
from sandloop.orchestrator.cli.commands.sandboxes import load_from_flags
from sandloop.orchestrator.cli.launch_flags import LOAD_FLAGS
from sandloop.orchestrator.launch.beaker_request import BeakerRequest, beaker_request
from sandloop.orchestrator.launch.job import Job, JobDraft, LoadTests, draft_job, name_job
from sandloop.orchestrator.launch.mason import mason_command, run_mason
from sandloop.orchestrator.launch.node import Node, NodeSettings
from sandloop.orchestrator.launch.ray_job import RayJob
from sandloop.orchestrator.launch.ray_request import RUNS_DIR, ray_request

log = logging.getLogger("sandloop")

_ADDRESS_IN_THE_LOG = "The job's log will have the service's address, after `Serving at`."


def ray(arguments: Namespace, overrides: Overrides) -> Result:
    job = name_job(_draft_of(arguments, overrides), arguments.runs_dir, RUNS_DIR)
    request = ray_request(
        job, arguments.address, arguments.env, arguments.secret, arguments.working_dir, arguments.dry_run
    )
    fields = {"address": without_url_passwords(request.address)} | request.submission()
    if arguments.dry_run:
        return _job_result(job, fields, _as_yaml(fields))
    submitted = RayJob(request, arguments.submit_timeout)
    submitted.submit()
    hints = f"Follow it with {submitted.hint('logs --follow')}; stop it with {submitted.hint('stop')}."
    if arguments.no_wait:
        where = f" {_ADDRESS_IN_THE_LOG}" if arguments.serve else ""
        return _job_result(job, fields, f"Submitted {request.submission_id}. {hints}{where}")
    log.info("Submitted %s. It goes on after Ctrl-C. %s", request.submission_id, hints)
    if arguments.serve:
        status, exit_code, url = submitted.follow_until_serving()
        fields["service_url"] = url if status == "RUNNING" else None
    else:
        status, exit_code = submitted.follow()
    fields |= {"status": status, "exit_code": exit_code}
    if fields.get("service_url"):
        return _job_result(job, fields, f"Serving at {fields['service_url']}\n{hints}")
    text = f"The job ended as {status}, with status {exit_code}." if exit_code else f"The job ended as {status}."
    return _job_result(job, fields, text, ok=status == "SUCCEEDED")


def beaker(arguments: Namespace, overrides: Overrides) -> Result:
    request = beaker_request(_draft_of(arguments, overrides), arguments)
    if arguments.mason:
        command = mason_command(request, arguments.mason)
        if arguments.dry_run:
            return _job_result(request.job, {"mason": command}, shlex.join(command))
        run_mason(command)
        where = f" {_ADDRESS_IN_THE_LOG}" if arguments.serve else ""
        return _job_result(request.job, {"mason": command}, f"Handed to mason.py.{where}")
    require_extra("launch beaker", "beaker")
    from sandloop.orchestrator.launch.beaker_job import experiment_spec, submit

    if arguments.dry_run:
        spec = experiment_spec(request, {name: name for name in request.usual_secrets}).to_json()
        where = f"# Workspace: {request.workspace or 'your default'}."
        return _job_result(request.job, {"workspace": request.workspace, "spec": spec}, f"{where}\n{_as_yaml(spec)}")
    sent = submit(request, arguments.submit_timeout)
    fields = {"workspace": request.workspace, "spec": sent.spec.to_json(), "id": sent.id, "url": sent.url}
    if not arguments.serve:
        return _job_result(request.job, fields, f"Submitted {sent.url}")
    url = None if arguments.no_wait else _service_url_on_beaker(request, sent.id, sent.url, arguments.submit_timeout)
    where = f"Once it has started, it serves at {url}" if url else _ADDRESS_IN_THE_LOG
    return _job_result(request.job, fields | {"service_url": url}, f"Submitted {sent.url}\n{where}")


def _service_url_on_beaker(request: BeakerRequest, experiment_id: str, page: str, patience: float) -> str | None:
    """The job has its node's network, so it is that node's name. None if only the job itself will know."""
    from sandloop.orchestrator.launch.beaker_job import wait_for_host

    settings = request.job.draft.config.serve
    if not settings.port:
        return None
    if settings.host not in ("0.0.0.0", "::"):
        host: str | None = f"[{settings.host}]" if ":" in settings.host else settings.host
    elif len(request.hostnames) == 1:
        host = request.hostnames[0]
    else:
        log.info("Submitted %s. Waiting up to %g s for its node. It goes on after Ctrl-C.", page, patience)
        host = wait_for_host(request, experiment_id, patience)
    return f"http://{host}:{settings.port}" if host else None


def node(arguments: Namespace, overrides: Overrides) -> Result:
    if overrides:
        raise BadInputError(
            f"--{next(iter(overrides))}: `launch node` takes no settings. Put them in the command after -c."
        )
    settings = NodeSettings(
        commands=arguments.commands,
        sweeps=arguments.sweep,
        podman=arguments.podman,
        wait_for_nodes=arguments.wait_for_nodes,
        grace=arguments.grace,
        config_text=arguments.config_text,
    )
    status = Node(settings).run()
    return Result({"status": status}, f"This node ends with status {status}.", ok=not status, failure_status=status)


def _draft_of(arguments: Namespace, overrides: Overrides) -> JobDraft:
    """The job that the arguments describe: a training run, a service, or load tests."""
    values = {flag.name: getattr(arguments, flag.field) for flag in LOAD_FLAGS}
    values["--environment"] = arguments.environment
    given = {name: value for name, value in values.items() if value is not None}
    if not arguments.loadtest:
        if given:
            raise BadInputError(f"{next(iter(given))}: it is for a job with --loadtest N.")
        return draft_job(arguments.config, overrides, serves=arguments.serve)
    if arguments.serve:
        raise BadInputError("--serve and --loadtest: a job does only one of the two. Leave one out.")
    # A value that the node would refuse is refused now, before the job waits in a queue.
    load_from_flags({flag.field: given.get(flag.name, flag.default) for flag in LOAD_FLAGS})
    flags = [f"{name}={value}" for name, value in given.items()]
    return draft_job(arguments.config, overrides, LoadTests(arguments.loadtest, flags, arguments.environment))


def _job_result(job: Job, fields: dict[str, Any], text: str, ok: bool = True) -> Result:
    """The heading is a comment, so that what a dry run prints is still YAML, or a shell command."""
    heading = f"# Run {job.name!r}: folder {job.run_dir!r}, sandboxes tagged app={job.app}."
    return Result({"name": job.name, "run_dir": job.run_dir, "app": job.app} | fields, f"{heading}\n{text}", ok)


class _BlockDumper(yaml.SafeDumper):  # type: ignore[misc]
    """Writes text of several lines, such as a script, as a block."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _as_yaml(value: Any) -> str:
    return str(yaml.dump(value, Dumper=_BlockDumper, sort_keys=False)).removesuffix("\n")
