"""The commands that read run folders: `cost`, `failures`, `report` and `dashboard`."""

import logging
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.result import NewCommand, Overrides, Result

if TYPE_CHECKING:
    from orchestrator.ops.cost import Pricing

log = logging.getLogger("sandloop")

_PRICE = "sandbox.usd_per_hour"


def add_commands(command: NewCommand) -> None:
    cost = command("cost", "Add up a run's sandbox-hours and dollars: used, idle and leaked.")
    failures = command("failures", "Count what went wrong in runs, by kind, task, image and host.")
    report = command("report", "Write one HTML page about a run: its verdict, plots and episodes.")
    failures.add_argument("runs", nargs="+", metavar="RUN", help="run folders, shown side by side")
    failures.epilog = None
    for sub in (cost, report):
        sub.add_argument("run", metavar="RUN", help="a run folder, also of a live or crashed run")
        sub.add_argument("--pricing", choices=("on-demand", "spot"), help="list prices, in place of the run's own")
        sub.epilog = f"For a flat price, pass --{_PRICE} with what one sandbox costs."
    cost.add_argument("--cluster-usd-per-hour", metavar="USD", help="a flat price for all the sandboxes' nodes")
    report.add_argument("--output", metavar="FILE", help="where to write it (RUN/report.html, or selection.html)")
    report.add_argument("--step", type=int, metavar="N", help="only the episodes of this step")
    report.add_argument("--task", metavar="ID", help="only those of this task")
    report.add_argument("--outcome", metavar="NAME", help="only those with this outcome")
    report.add_argument("--episode", metavar="ID", help="only this episode, at its full length")
    report.add_argument("--tokenizer", metavar="PATH", help="the model's folder or tokenizer.json, if it has moved")
    dashboard = command("dashboard", "Save a view of the runs' metrics in their wandb project.")
    dashboard.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file, for its [wandb] section")
    dashboard.add_argument("--name", default="sandloop", help="the view's name (%(default)s)")
    dashboard.add_argument("--replace", metavar="URL", help="put the panels in this saved view, in place of its own")
    dashboard.add_argument("--dry-run", action="store_true", help="print the panels, and send nothing")
    dashboard.epilog = "--wandb.project NAME and --wandb.entity NAME say where."
    for sub, handler in ((cost, _cost), (failures, _failures), (report, _report), (dashboard, _dashboard)):
        sub.set_defaults(handler=handler)


def _refuse_settings(overrides: Overrides, but: str | None = None) -> None:
    from actors.errors import BadInputError

    if other := next((key for key in overrides if key.replace("-", "_") != but), None):
        raise BadInputError(f"--{other}: this command takes {f'only --{but}' if but else 'no settings'}.")


def _pricing(arguments: Namespace, overrides: Overrides) -> "Pricing":
    from pydantic import ValidationError

    from actors.errors import BadInputError
    from orchestrator.config import problem_with_value
    from orchestrator.ops.cost import Pricing

    _refuse_settings(overrides, but=_PRICE)
    flags = {"pricing": "--pricing", "usd_per_hour": f"--{_PRICE}", "cluster_usd_per_hour": "--cluster-usd-per-hour"}
    values = vars(arguments) | {"usd_per_hour": next(iter(overrides.values()), None)}
    given = {name: values[name] for name in flags if values.get(name) is not None}
    if len(given) > 1:
        raise BadInputError(f"{' and '.join(flags[name] for name in given)}: each sets the price. Pass one.")
    try:
        return Pricing(**given)
    except ValidationError as error:
        raise BadInputError(f"{flags[next(iter(given))]}: {problem_with_value(error)}") from None


def _cost(arguments: Namespace, overrides: Overrides) -> Result:
    from orchestrator.cli.tables import cost_text
    from orchestrator.ops.cost import cost
    from orchestrator.telemetry.saved_run import SavedRun

    found = cost(SavedRun(arguments.run), _pricing(arguments, overrides))
    for warning in found.warnings if arguments.json else ():
        log.warning("%s", warning)
    return Result(asdict(found), cost_text(found))


def _failures(arguments: Namespace, overrides: Overrides) -> Result:
    from orchestrator.cli.tables import failures_text
    from orchestrator.ops.failures import failures
    from orchestrator.telemetry.saved_run import SavedRun

    _refuse_settings(overrides)
    runs = [SavedRun(path) for path in arguments.runs]
    found = [failures(run) for run in runs]
    return Result({"runs": [asdict(one) for one in found]}, failures_text(found))


def _report(arguments: Namespace, overrides: Overrides) -> Result:
    from actors.errors import BadInputError
    from orchestrator.ops.report.browser import Choice, Limits
    from orchestrator.ops.report.page import write_report
    from orchestrator.telemetry.saved_run import SavedRun

    run, pricing = SavedRun(arguments.run), _pricing(arguments, overrides)
    choice = Choice(**{flag.name: getattr(arguments, flag.name) for flag in fields(Choice)})
    usual = run.path / ("selection.html" if choice.filters else "report.html")
    output = Path(arguments.output).expanduser() if arguments.output else usual
    if output.is_dir() or (output.exists() and not output.is_file()):
        raise BadInputError(f"--output: {output} is not a plain file. Name the file to write.")
    if output.exists() and output.resolve().suffix.lower() != ".html":
        raise BadInputError(f"--output: {output} exists and is no .html file, so it is not replaced. Name another.")
    report = write_report(run, output, pricing, choice, Limits())
    verdict = report.verdict
    lines = [f"{verdict.headline} {verdict.remedy}".strip(), verdict.evidence]
    lines += [f"- {finding.what} {finding.remedy}" for finding in verdict.findings]
    return Result(asdict(report), "\n".join([*lines, *report.notes, f"Report: {report.path}"]))


def _dashboard(arguments: Namespace, overrides: Overrides) -> Result:
    from orchestrator.config import load_config
    from orchestrator.ops.dashboard import SECTIONS, save_dashboard

    settings = load_config(arguments.config, overrides).wandb
    sections = {name: {panel.title: panel.metrics for panel in panels} for name, panels in SECTIONS.items()}
    if not arguments.dry_run:
        url = save_dashboard(settings, arguments.name, arguments.replace)
        return Result({"url": url, "sections": sections}, f"Dashboard: {url}")
    lines = []
    for name, panels in sections.items():
        lines += [name, *(f"  {title}: {', '.join(metrics)}" for title, metrics in panels.items())]
    return Result({"url": None, "sections": sections}, "\n".join(lines))
