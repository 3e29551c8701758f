"""The commands that show how runs went: `cost`, `failures`, `report` and `dashboard`."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.cli.commands import Overrides, Result, listed
from sandloop.orchestrator.cli.tables import table
from sandloop.orchestrator.config import load_config, problem_with_value
from sandloop.orchestrator.ops.cost import PARTS, Cost, Pricing
from sandloop.orchestrator.ops.cost import cost as read_cost
from sandloop.orchestrator.ops.dashboard import SECTIONS, save_dashboard
from sandloop.orchestrator.ops.failures import CLASSES, FATAL, HOSTS_ARE_WORKERS, Culprit, Failures
from sandloop.orchestrator.ops.failures import failures as read_failures
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.telemetry.figures import counted, dollars, duration, hours, share, two_places
from sandloop.orchestrator.telemetry.progress import printable

if TYPE_CHECKING:
    from sandloop.orchestrator.ops.report.served import ClientSummary

log = logging.getLogger("sandloop")

_PRICE_SETTING = "sandbox.usd_per_hour"
_PRICE_FLAGS = {
    "pricing": "--pricing",
    "usd_per_hour": f"--{_PRICE_SETTING}",
    "cluster_usd_per_hour": "--cluster-usd-per-hour",
}
_MAX_CULPRITS = 5
_MAX_CLIENTS = 20


def cost(arguments: Namespace, overrides: Overrides) -> Result:
    found = read_cost(SavedRun(arguments.run), _pricing_of(arguments, overrides))
    if arguments.json:
        for warning in found.warnings:
            log.warning("%s", warning)
    return Result(asdict(found), _cost_text(found))


def failures(arguments: Namespace, overrides: Overrides) -> Result:
    _refuse_settings(overrides)
    runs = [SavedRun(path) for path in arguments.runs]
    found = [read_failures(run) for run in runs]
    return Result({"runs": [asdict(one) for one in found]}, _failures_text(found))


def report(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.ops.report.browser import Choice, Limits
    from sandloop.orchestrator.ops.report.changes import in_words
    from sandloop.orchestrator.ops.report.page import write_report

    if len(arguments.runs) > 1:
        return _comparison(arguments, overrides)
    run = SavedRun(arguments.runs[0])
    pricing = _pricing_of(arguments, overrides)
    choice = Choice(
        arguments.step, arguments.task, arguments.outcome, arguments.episode, arguments.tokenizer, arguments.client
    )
    output = _output(arguments, run.path / ("selection.html" if choice.filters else "report.html"))
    written = write_report(run, output, pricing, choice, Limits())
    verdict = written.verdict
    tasks = ", ".join(f"{count:,} {state.words}" for state, count in written.tasks.items() if count)
    lines = [
        f"{verdict.headline} {verdict.remedy}".strip(),
        verdict.evidence,
        *(f"- {finding.what} {finding.remedy}" for finding in verdict.findings),
        *([f"Tasks: {tasks}."] if tasks else []),
        *_clients_table(written.clients),
        *map(printable, in_words(written.branch, written.changes)),
        *written.notes,
        f"Report: {written.path}",
    ]
    return Result(asdict(written), "\n".join(lines))


def _clients_table(clients: Sequence["ClientSummary"]) -> list[str]:
    rows = [["client", "rollouts", "episodes", "excluded", "mean reward", "dollars", "model"]]
    for one in clients[:_MAX_CLIENTS]:
        counts = [f"{count:,}" for count in (sum(one.rollouts.values()), one.episodes, one.excluded)]
        rows.append([one.name, *counts, two_places(one.mean_reward), dollars(one.usd), one.model])
    return [*_of_clients(rows, "<>>>>><", len(clients)), ""] if clients else []


def _of_clients(rows: list[list[str]], alignment: str, count: int) -> list[str]:
    """The table, which has a heading and at most `_MAX_CLIENTS` of `count` clients."""
    more = [f"And {counted(count - _MAX_CLIENTS, 'more client')}: see --json."] if count > _MAX_CLIENTS else []
    return ["", *table(rows, alignment), *more] if count else []


def _comparison(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.cli.comparison_text import comparison_text
    from sandloop.orchestrator.ops.report.comparison import compare, read_runs
    from sandloop.orchestrator.ops.report.comparison_page import write_comparison

    for flag in ("step", "task", "outcome", "episode", "tokenizer", "client"):
        if getattr(arguments, flag) is not None:
            raise BadInputError(f"--{flag}: a comparison shows no episodes. Name just one run.")
    output = _output(arguments, SavedRun(arguments.runs[0]).path / "comparison.html")
    runs = read_runs(arguments.runs, _pricing_of(arguments, overrides))
    comparison = compare(runs)
    write_comparison(comparison, runs, output)
    return Result({"path": str(output), **asdict(comparison)}, f"{comparison_text(comparison)}\nReport: {output}")


def _output(arguments: Namespace, usual: Path) -> Path:
    output = Path(arguments.output).expanduser() if arguments.output else usual
    if output.exists() and not output.is_file():
        raise BadInputError(f"--output: {output} is not a plain file. Name the file to write.")
    if output.exists() and output.resolve().suffix.lower() != ".html":
        raise BadInputError(f"--output: {output} exists and is no .html file, so it is not replaced. Name another.")
    return output


def dashboard(arguments: Namespace, overrides: Overrides) -> Result:
    settings = load_config(arguments.config, overrides).wandb
    sections = {name: {panel.title: panel.metrics for panel in panels} for name, panels in SECTIONS.items()}
    if not arguments.dry_run:
        url = save_dashboard(settings, arguments.name, arguments.replace)
        return Result({"url": url, "sections": sections}, f"Dashboard: {url}")
    lines = []
    for name, panels in sections.items():
        lines.append(name)
        lines += [f"  {title}: {', '.join(metrics)}" for title, metrics in panels.items()]
    return Result({"url": None, "sections": sections}, "\n".join(lines))


def _refuse_settings(overrides: Overrides, but: str | None = None) -> None:
    taken = f"only --{but}" if but else "no settings"
    for key in overrides:
        if key.replace("-", "_") != but:
            raise BadInputError(f"--{key}: this command takes {taken}.")


def _pricing_of(arguments: Namespace, overrides: Overrides) -> Pricing:
    _refuse_settings(overrides, but=_PRICE_SETTING)
    values = vars(arguments) | {"usd_per_hour": next(iter(overrides.values()), None)}
    given = {name: values[name] for name in _PRICE_FLAGS if values.get(name) is not None}
    flags = [_PRICE_FLAGS[name] for name in given]
    if len(flags) > 1:
        raise BadInputError(f"{' and '.join(flags)}: each sets the price. Pass one.")
    try:
        return Pricing(**given)
    except ValidationError as error:
        raise BadInputError(f"{flags[0]}: {problem_with_value(error)}") from None


def _cost_text(found: Cost) -> str:
    rows = [["", "sandbox-hours", "share", "dollars", ""]]
    for name, part in found.parts.items():
        if part.sandbox_hours or name != "unsplit":
            of_all = share(part.sandbox_hours, found.sandbox_hours)
            rows.append([name, hours(part.sandbox_hours), of_all, dollars(part.usd), PARTS[name]])
    remark = "a guess" if found.price_is_a_guess else ""
    rows.append(["total", hours(found.sandbox_hours), "", dollars(found.usd), remark])
    clients = [["client", "sandboxes", "sandbox-hours", "share", "dollars"]]
    for name, own in list(found.clients.items())[:_MAX_CLIENTS]:
        of_all = share(own.sandbox_hours, found.sandbox_hours)
        clients.append([name, f"{own.sandboxes:,}", hours(own.sandbox_hours), of_all, dollars(own.usd)])
    lines = [
        f"{found.run_dir} ({_state_of(found)}): {counted(found.sandboxes, 'sandbox')} in "
        f"{duration(found.run_hours * 3600)}.",
        "",
        *table(rows, "<>>><"),
        *_of_clients(clients, "<>>>>", len(found.clients)),
        "",
        *listed([f"{price}." for price in found.prices]),
        *_note_on_unreadable_lines(found),
        *(f"WARNING: {warning}" for warning in found.warnings),
    ]
    return "\n".join(lines).rstrip()


def _failures_text(runs: Sequence[Failures]) -> str:
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [run.run_dir for run in runs]
    lines = _counts_table(runs, names)
    for name, run in zip(names, runs, strict=True):
        lines += _failure_details(run, f" of {name}" if len(runs) > 1 else "")
    return "\n".join(lines)


def _counts_table(runs: Sequence[Failures], names: Sequence[str]) -> list[str]:
    """The runs side by side, each with a column of counts and one of rates."""

    def row(label: str, counts: Sequence[int], with_rates: bool = True) -> list[str]:
        cells = [label]
        for run, count in zip(runs, counts, strict=True):
            cells += [f"{count:,}", share(count, run.episodes) if with_rates else ""]
        return cells

    heading = [""]
    states = ["state"]
    for name, run in zip(names, runs, strict=True):
        heading += [name, "per episode"]
        states += [_state_of(run), ""]
    rows = [
        heading,
        states,
        row("episodes", [run.episodes for run in runs], with_rates=False),
        row("  recovered", [run.recovered for run in runs]),
        row("  restarted", [run.restarted for run in runs]),
        row("  excluded", [run.excluded for run in runs]),
    ]
    for group in CLASSES:
        ends_episodes = group != FATAL
        label = f"{group}: {'episodes' if ends_episodes else 'attempts'} ended"
        rows.append(row(label, [run.ended_by[group] for run in runs], with_rates=ends_episodes))
        for kind in dict.fromkeys(kind for run in runs for kind in run.kinds[group]):
            counts = [run.kinds[group][kind].count if kind in run.kinds[group] else 0 for run in runs]
            rows.append(row(f"  {kind}", counts, with_rates=ends_episodes))
    return table(rows, "<" + ">>" * len(runs))


def _failure_details(run: Failures, of_run: str) -> list[str]:
    """`of_run` ends each title."""
    lines = []
    for kinds in run.kinds.values():
        lines += [f"  {name}: {kind.example}" for name, kind in kinds.items() if kind.example]
    if lines:
        lines = ["", f"Last messages{of_run}", *lines]
    lines += _failures_by_client(run, of_run)
    if run.set_aside:
        lines += ["", f"Tasks set aside{of_run}", *listed([f"  {task}: {why}" for task, why in run.set_aside.items()])]
    lines += _culprits_table(f"Worst tasks{of_run}", "episodes", run.worst_tasks)
    lines += _culprits_table(f"Worst images{of_run}", "episodes", run.worst_images)
    lines += _culprits_table(f"Worst hosts{of_run}", "sandboxes", run.worst_hosts)
    if run.worst_hosts and run.hosts_are_workers:
        lines.append(HOSTS_ARE_WORKERS)
    return lines + _note_on_unreadable_lines(run)


def _failures_by_client(run: Failures, of_run: str) -> list[str]:
    """Those with the most failures come first."""
    rows = [[f"Clients{of_run}", "episodes", "excluded", "cancelled", "failed rollouts", "mostly"]]
    for name, own in sorted(run.clients.items(), key=lambda item: -sum(item[1].kinds.values()))[:_MAX_CLIENTS]:
        counts = [f"{count:,}" for count in (own.episodes, own.excluded, own.cancelled, own.failed_rollouts)]
        rows.append([f"  {name}", *counts, max(own.kinds, key=own.kinds.__getitem__, default="")])
    return _of_clients(rows, "<>>>><", len(run.clients))


def _culprits_table(title: str, unit: str, culprits: list[Culprit]) -> list[str]:
    worst = culprits[:_MAX_CULPRITS]
    if not worst:
        return []
    heading = [title, unit, "mostly", "last command" if any(one.last_command for one in worst) else ""]
    rows = [[f"  {one.name}", f"{one.failed:,} of {one.of:,}", one.mostly, one.last_command or ""] for one in worst]
    return ["", *table([heading, *rows], "<><<")]


def _state_of(run: Cost | Failures) -> str:
    return f"{run.state}, {run.attempts} attempts" if run.attempts > 1 else run.state


def _note_on_unreadable_lines(run: Cost | Failures) -> list[str]:
    if not run.unreadable_lines:
        return []
    return [f"Lines of {run.run_dir}/events.jsonl that could not be read: {run.unreadable_lines:,}."]
