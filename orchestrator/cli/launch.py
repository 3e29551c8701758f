"""The `launch` command: its flags, and its results."""

import logging
import shlex
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orchestrator.cli.result import NewCommand, Overrides, Result

if TYPE_CHECKING:
    from orchestrator.ops.launch.job import Draft, Job

log = logging.getLogger("sandloop")

_LOAD_FLAGS = ("episodes", "duration", "turns", "think", "max_create_p95", "max_failure_rate")
_PRIORITIES = ("low", "normal", "high", "urgent", "immediate")
_MAX_SECONDS = 10 * 365 * 86400


def _seconds(text: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from actors.settings import Delay

    try:
        seconds: float = TypeAdapter(Delay).validate_python(text)
    except ValidationError:
        raise ArgumentTypeError(f"should be a duration such as 90m, not {text!r}") from None
    if seconds > _MAX_SECONDS:
        raise ArgumentTypeError(f"{text} is more than ten years")
    return seconds


def _seconds_with_unit(text: str) -> float:
    """Beaker's tools disagree on whether a bare number is seconds or nanoseconds."""
    seconds = _seconds(text)
    if not text.strip()[-1].isalpha():
        raise ArgumentTypeError(f"needs a unit, as in {text}s, {text}m or {text}h")
    return seconds


def _count(least: int, most: int = 10_000) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"should be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return count


def _flag(parser: ArgumentParser, name: str, metavar: str | None, summary: str, **options: Any) -> None:
    """mason writes underscores and sandloop's other commands dashes, so both are taken."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    if metavar:
        options["metavar"] = metavar
    parser.add_argument(*spellings, help=summary, **options)


def add_commands(command: NewCommand) -> None:
    launch = command("launch", "Submit a run to a Ray cluster or to Beaker.")
    targets = launch.add_subparsers(dest="target", required=True, metavar="TARGET")

    def target(name: str, summary: str, handler: Callable[[Namespace, Overrides], Result]) -> ArgumentParser:
        form: dict[str, Any] = {"epilog": launch.epilog, "formatter_class": launch.formatter_class}
        sub = targets.add_parser(name, help=summary, description=summary, allow_abbrev=False, **form)
        # With a default, it would undo a --json before the target.
        sub.add_argument("--json", action="store_true", default=SUPPRESS, help="print one JSON object on stdout")
        sub.set_defaults(handler=handler)
        return sub

    ray = target("ray", "Submit a run to a Ray cluster's job server, and follow it.", _ray)
    beaker = target("beaker", "Submit a run to Beaker, with mason's flags.", _beaker)
    for sub in (ray, beaker):
        _add_job_flags(sub)
    _flag(ray, "address", "URL", "the job server (default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS, or this machine's)")
    _flag(ray, "working_dir", "FOLDER", "upload it, and run in the copy: for your own modules and task files")
    _flag(ray, "secret", "NAME", "send this shell's variable, without printing it", action="append", default=[])
    _flag(ray, "no_wait", None, "return once the job is submitted", action="store_true")
    _add_beaker_flags(beaker)
    node = target("node", "On each replica of a job: form the Ray cluster, run the commands, then sweep.", _node)
    repeated: dict[str, Any] = {"action": "append", "default": []}
    node.add_argument("-c", dest="commands", metavar="CMD", required=True, action="append", help="several run at once")
    _flag(node, "sweep", "RUN", "a run folder, whose sandboxes are destroyed at the end", **repeated)
    _flag(node, "podman", None, "start Podman's service on this node, for the docker backend", action="store_true")
    _flag(node, "wait_for_nodes", "S", "for the cluster to form (%(default)s)", type=_seconds, default="30m")
    _flag(node, "grace", "S", "for the commands to end after a signal (%(default)s)", type=_seconds, default="7m")


def _add_job_flags(sub: ArgumentParser) -> None:
    sub.add_argument("config", metavar="CONFIG", help="a TOML file or built-in recipe; it travels with the job")
    sub.add_argument("--dry-run", "--dry_run", action="store_true", help="print what would be sent, and send nothing")
    _flag(sub, "runs_dir", "FOLDER", "on the cluster; the run folder is FOLDER/<run.name>")
    _flag(sub, "env", "NAME=VALUE", "a variable for the job; may be repeated", action="append", default=[])
    _flag(sub, "submit_timeout", "S", "for the server to answer (%(default)s)", type=_seconds, default="5m")
    _flag(sub, "loadtest", "N", "in place of training, run N load tests side by side", type=_count(1))
    _flag(sub, "environment", "NAME", "which of the config's [[environments]] the load tests use")
    for name in _LOAD_FLAGS:
        _flag(sub, name, "X", "as for `sandloop loadtest`")


def _add_beaker_flags(sub: ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    _flag(sub, "cluster", "NAME", "where the job may run (default: BEAKER_CLUSTER)", **several)
    _flag(sub, "hostname", "NAME", "the only hosts on which it may run", **several)
    _flag(sub, "workspace", "NAME", "default: BEAKER_WORKSPACE, else that of your Beaker config")
    _flag(sub, "budget", "NAME", "default: the workspace's")
    _flag(sub, "image", "NAME", "a Beaker image with sandloop in it (default: BEAKER_IMAGE)")
    _flag(sub, "description", "TEXT", "default: from run.name")
    _flag(sub, "task_name", "NAME", "default: from run.name")
    _flag(sub, "priority", None, "default: %(default)s", choices=_PRIORITIES, default="normal")
    _flag(sub, "preemptible", None, "it may be preempted, and then resumes", action="store_true", default=None)
    _flag(sub, "no_preemptible", None, "undo --preemptible", action="store_false", dest="preemptible", default=None)
    _flag(sub, "min_runtime", "DURATION", "the same, but only after this long, such as 8h", type=_seconds_with_unit)
    _flag(sub, "timeout", "DURATION", "Beaker ends the job after this long", type=_seconds_with_unit)
    _flag(sub, "max_retries", "N", "after a failure (%(default)s)", type=_count(0), default=0)
    _flag(sub, "num_nodes", "N", "default: as few as the run fits on", type=_count(1))
    _flag(sub, "gpus", "N", "on each node (default: as few as the run needs)", type=_count(0))
    _flag(sub, "shared_memory", "SIZE", "on each node (%(default)s)", default="10.24gb")
    _flag(sub, "secret", "VARIABLE=NAME", "a Beaker secret; may be repeated", action="append", default=[])
    _flag(sub, "beaker_datasets", "PATH:DATASET", "datasets to mount", **several)
    _flag(sub, "weka", "BUCKET", "mount these at /weka/BUCKET; the first holds the run folder", **several)
    for name in ("pure_docker_mode", "no_auto_dataset_cache"):
        _flag(sub, name, None, "always so; taken for mason's sake", action="store_true")
    _flag(sub, "mason", "MASON", "submit through this mason.py, or a command such as 'uv run python mason.py'")


def _draft(arguments: Namespace, overrides: Overrides) -> "Draft":
    from pydantic import ValidationError

    from actors.errors import BadInputError
    from orchestrator.config import problem_with_value
    from orchestrator.ops.launch.job import LoadTests, draft_job
    from orchestrator.ops.loadtest import Load

    given = {name: value for name in (*_LOAD_FLAGS, "environment") if (value := getattr(arguments, name)) is not None}
    if given and not arguments.loadtest:
        raise BadInputError(f"--{next(iter(given))}: it is for a job with --loadtest N.")
    try:
        Load.model_validate({name: given.get(name, 1) for name in _LOAD_FLAGS})
    except ValidationError as error:
        raise BadInputError(f"--{error.errors()[0]['loc'][0]}: {problem_with_value(error)}") from None
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    load_tests = LoadTests(arguments.loadtest, flags, arguments.environment) if arguments.loadtest else None
    return draft_job(arguments.config, overrides, load_tests)


def _result(job: "Job", fields: dict[str, Any], text: str, ok: bool = True) -> Result:
    """The heading is a comment, so that what a dry run prints is still YAML, or a shell command."""
    heading = f"# Run {job.name!r}: folder {job.run_dir!r}, sandboxes tagged app={job.app}."
    return Result({"name": job.name, "run_dir": job.run_dir, "app": job.app} | fields, f"{heading}\n{text}", ok)


def _yaml(value: Any) -> str:
    import yaml  # type: ignore[import-untyped]

    def text(dumper: Any, text: str) -> Any:
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)

    dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
    dumper.add_representer(str, text)
    return str(yaml.dump(value, Dumper=dumper, sort_keys=False)).removesuffix("\n")


def _ray(arguments: Namespace, overrides: Overrides) -> Result:
    from actors.redaction import without_url_passwords
    from orchestrator.ops.launch.job import name_job
    from orchestrator.ops.launch.ray_job import RUNS_DIR, RayJob, ray_request

    job = name_job(_draft(arguments, overrides), arguments.runs_dir, RUNS_DIR)
    request = ray_request(
        job, arguments.address, arguments.env, arguments.secret, arguments.working_dir, arguments.dry_run
    )
    fields = {"address": without_url_passwords(request.address)} | request.submission()
    if arguments.dry_run:
        return _result(job, fields, _yaml(fields))
    submitted = RayJob(request, arguments.submit_timeout)
    submitted.submit()
    hints = f"Follow it with {submitted.hint('logs --follow')}; stop it with {submitted.hint('stop')}."
    if arguments.no_wait:
        return _result(job, fields, f"Submitted {request.submission_id}. {hints}")
    log.info("Submitted %s. It goes on after Ctrl-C. %s", request.submission_id, hints)
    status, exit_code = submitted.follow()
    text = f"The job ended as {status}" + f", with status {exit_code}" * bool(exit_code) + "."
    return _result(job, fields | {"status": status, "exit_code": exit_code}, text, ok=status == "SUCCEEDED")


def _beaker(arguments: Namespace, overrides: Overrides) -> Result:
    from actors.plugins import require_extra
    from orchestrator.ops.launch.beaker_request import beaker_request
    from orchestrator.ops.launch.mason import mason_command, run_mason

    request = beaker_request(_draft(arguments, overrides), arguments)
    if arguments.mason:
        command = mason_command(request, arguments.mason)
        if not arguments.dry_run:
            run_mason(command)
        text = shlex.join(command) if arguments.dry_run else "Handed to mason.py."
        return _result(request.job, {"mason": command}, text)
    require_extra("launch beaker", "beaker")
    from orchestrator.ops.launch.beaker_job import experiment_spec, submit

    if arguments.dry_run:
        spec = experiment_spec(request, {name: name for name in request.usual_secrets}).to_json()
        where = f"# Workspace: {request.workspace or 'your default'}."
        return _result(request.job, {"workspace": request.workspace, "spec": spec}, f"{where}\n{_yaml(spec)}")
    sent = submit(request, arguments.submit_timeout)
    fields = {"workspace": request.workspace, "spec": sent.spec.to_json(), "id": sent.id, "url": sent.url}
    return _result(request.job, fields, f"Submitted {sent.url}")


def _node(arguments: Namespace, overrides: Overrides) -> Result:
    from actors.errors import BadInputError
    from orchestrator.ops.launch.node import Node, NodeSettings

    if overrides:
        raise BadInputError(f"--{next(iter(overrides))}: settings go inside the command of -c.")
    settings = NodeSettings(
        arguments.commands, arguments.sweep, arguments.podman, arguments.wait_for_nodes, arguments.grace
    )
    status = Node(settings).run()
    return Result({"status": status}, f"This node ends with status {status}.", ok=not status, failure_status=status)
