"""The commands that work on a sandbox service: `doctor`, `janitor` and `loadtest`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.cli.commands import Overrides, Result, listed
from sandloop.orchestrator.cluster.signals import run_until_signalled
from sandloop.orchestrator.config import Config, load_config, problem_with_value
from sandloop.orchestrator.telemetry.figures import two_places

if TYPE_CHECKING:
    from sandloop.orchestrator.ops.load_verdict import Load


def doctor(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.ops.doctor import doctor as diagnose

    config = load_config(arguments.config, overrides).part(arguments.environment)
    diagnosis = run_until_signalled(diagnose(config, arguments.egress))
    lines = []
    for step in diagnosis.steps:
        status = "ok" if step.ok else "FAILED"
        lines.append(f"{status:<7}{step.name:<12}{step.seconds:6.2f} s  {step.detail}")
    ok = not diagnosis.fix
    lines.append(f"The {diagnosis.backend} backend works." if ok else f"Fix: {diagnosis.fix}")
    return Result(asdict(diagnosis) | {"ok": ok}, "\n".join(lines), ok)


def janitor(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.ops.janitor import janitor as list_or_destroy
    from sandloop.orchestrator.ops.janitor import run_id_of

    if "" in (arguments.run, arguments.app):
        raise BadInputError("--run and --app need a value that is not empty.")
    settings = _janitors_config(arguments, overrides).part(arguments.environment).sandbox
    tags = {}
    if arguments.run:
        tags["run"] = run_id_of(arguments.run)
    if arguments.app or not arguments.run:
        tags["app"] = arguments.app or settings.app
    only_list = arguments.dry_run or not (arguments.run or arguments.app)
    result = run_until_signalled(list_or_destroy(settings, tags, only_list))

    runs = Counter((found.get("run", "none"), found.get("attempt", "none")) for found in result.found.values())
    lines = listed([f"run {run}, attempt {attempt}: {count}" for (run, attempt), count in sorted(runs.items())])
    lines += listed([f"{sandbox_id} was not destroyed: {why}" for sandbox_id, why in result.failed.items()])
    which = f"on {result.backend} with " + " and ".join(f"{name} {value}" for name, value in tags.items())
    if only_list:
        advice = " To destroy them, pass --run or --app." if result.found and not arguments.dry_run else ""
        lines.append(f"Found {len(result.found)} sandboxes {which}.{advice}")
    else:
        lines.append(f"Destroyed {len(result.destroyed)} sandboxes {which}.")
    return Result(asdict(result), "\n".join(lines), ok=not result.failed)


def _janitors_config(arguments: Namespace, overrides: Overrides) -> Config:
    """Without CONFIG, a run folder's own settings say where its sandboxes are."""
    source = arguments.config
    if not source and arguments.run and Path(arguments.run, "config.toml").is_file():
        source = Path(arguments.run, "config.toml")
    if arguments.app:
        overrides = overrides | {"sandbox.app": arguments.app}
    return load_config(source, overrides)


def loadtest(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.ops.loadtest import loadtest as run_load

    config = load_config(arguments.config, {"run.name": "loadtest"} | overrides).part(arguments.environment)
    flags = dict(vars(arguments))
    if not (arguments.episodes or arguments.duration or arguments.waves):
        flags["episodes"] = 4 * config.pool.size
    found = run_load(config, load_from_flags(flags))
    fields = asdict(found)
    lines = [
        f"{found.episodes} episodes, {found.episodes_per_s:.2f} graded a second, up to {found.in_use_peak} at a time.",
        f"{found.recovered} recovered, {found.restarted} restarted, {found.excluded} excluded, "
        f"{found.wrong_rewards} wrong rewards, {found.leaked} leaked.",
    ]
    if found.window:
        window = found.window
        lines.append(
            f"With every slot in use, {window.graded_per_s:.2f} were graded a second, "
            f"counted over {window.episodes} episodes in {window.seconds:.1f} s."
        )
    for call in ("create", "exec"):
        percentiles = [f"p{rank} {two_places(fields[f'{call}_p{rank}'])} s" for rank in (50, 95, 99)]
        lines.append(f"{call:<7}" + "  ".join(percentiles))
    lines += [f"{kind}: {count}" for kind, count in found.failures.items()]
    lines.append("Passed." if found.passed else f"Failed: {'; '.join(found.reasons)}.")
    return Result(fields, "\n".join(lines), ok=found.passed)


def load_from_flags(flags: Mapping[str, Any]) -> "Load":
    """The fields of `Load` are named as the flags are. Other flags are ignored."""
    from sandloop.orchestrator.ops.load_verdict import Load

    try:
        return Load.model_validate({name: flags[name] for name in Load.model_fields})
    except ValidationError as error:
        flag = str(error.errors()[0]["loc"][0]).replace("_", "-")
        raise BadInputError(f"--{flag}: {problem_with_value(error)}") from None
