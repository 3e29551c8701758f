"""The results of `cost` and `failures`, as text for people."""

from collections.abc import Callable, Sequence

from orchestrator.cli.result import listed
from orchestrator.ops.cost import PARTS, Cost
from orchestrator.ops.failures import CLASSES, FATAL, HOSTS_ARE_WORKERS, Culprit, Failures
from orchestrator.ops.figures import counted, dollars, duration, hours, share
from orchestrator.telemetry.progress import printable

_MAX_CULPRITS, _MAX_CELL = 5, 70


def _cell(text: str) -> str:
    line = printable(text.replace("\n", " ").replace("\t", " "))
    return line if len(line) <= _MAX_CELL else f"{line[: _MAX_CELL // 2]}...{line[3 - _MAX_CELL // 2 :]}"


def _table(rows: Sequence[Sequence[str]], alignment: str) -> list[str]:
    """`alignment` has a `<` or a `>` for each column."""
    cells = [[_cell(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, alignment, widths, strict=True)).rstrip()
        for row in cells
    ]


def _attempts(count: int) -> str:
    return f", {count} attempts" * (count > 1)


def _unreadable(run_dir: str, lines: int) -> list[str]:
    return [f"Lines of {run_dir}/events.jsonl that could not be read: {lines:,}."] * bool(lines)


def cost_text(cost: Cost) -> str:
    parts = {name: part for name, part in cost.parts.items() if part.sandbox_hours or name != "unsplit"}
    rows = [
        [name, hours(part.sandbox_hours), share(part.sandbox_hours, cost.sandbox_hours), dollars(part.usd), PARTS[name]]
        for name, part in parts.items()
    ]
    total = ["total", hours(cost.sandbox_hours), "", dollars(cost.usd), "a guess" * cost.price_is_a_guess]
    lines = [
        f"{cost.run_dir} ({cost.state}{_attempts(cost.attempts)}): {counted(cost.sandboxes, 'sandbox')} in "
        f"{duration(cost.run_hours * 3600)}.",
        "",
        *_table([["", "sandbox-hours", "share", "dollars", ""], *rows, total], "<>>><"),
        "",
        *listed([f"{price}." for price in cost.prices]),
        *_unreadable(cost.run_dir, cost.unreadable_lines),
        *(f"WARNING: {warning}" for warning in cost.warnings),
    ]
    return "\n".join(lines).rstrip()


def _culprits(title: str, of: str, culprits: list[Culprit]) -> list[str]:
    rows = [
        [f"  {one.name}", f"{one.failed:,} of {one.of:,}", one.mostly, one.last_command or ""]
        for one in culprits[:_MAX_CULPRITS]
    ]
    last = "last command" * any(row[3] for row in rows)
    return ["", *_table([[title, of, "mostly", last], *rows], "<><<")] if rows else []


def failures_text(runs: Sequence[Failures]) -> str:
    def row(label: str, count: Callable[[Failures], int], rated: bool = True) -> list[str]:
        pairs = ((f"{count(run):,}", share(count(run), run.rollouts) * rated) for run in runs)
        return [label, *(text for pair in pairs for text in pair)]

    def of_kind(group: str, kind: str) -> Callable[[Failures], int]:
        return lambda run: run.kinds[group][kind].count if kind in run.kinds[group] else 0

    def ended_by(group: str) -> Callable[[Failures], int]:
        return lambda run: run.ended_by[group]

    names = [run.name if len({run.name for run in runs}) == len(runs) else run.run_dir for run in runs]
    rows = [
        ["", *(text for name in names for text in (name, "a rollout"))],
        ["state", *(text for run in runs for text in (run.state + _attempts(run.attempts), ""))],
        row("rollouts", lambda run: run.rollouts, rated=False),
        row("  recovered", lambda run: run.recovered),
        row("  restarted", lambda run: run.restarted),
        row("  excluded", lambda run: run.excluded),
    ]
    for group in CLASSES:
        rows.append(
            row(f"{group}: {'attempts' if group == FATAL else 'rollouts'} ended", ended_by(group), group != FATAL)
        )
        kinds = dict.fromkeys(kind for run in runs for kind in run.kinds[group])
        rows += [row(f"  {kind}", of_kind(group, kind), group != FATAL) for kind in kinds]
    lines = _table(rows, "<" + ">>" * len(runs))
    for name, run in zip(names, runs, strict=True):
        where = f" of {name}" * (len(runs) > 1)
        examples = [(kind, one.example) for kinds in run.kinds.values() for kind, one in kinds.items() if one.example]
        if examples:
            lines += ["", f"Last messages{where}"]
            lines += [f"  {kind}: {text}" for kind, text in examples]
        lines += _culprits(f"Worst tasks{where}", "rollouts", run.worst_tasks)
        lines += _culprits(f"Worst images{where}", "rollouts", run.worst_images)
        lines += _culprits(f"Worst hosts{where}", "sandboxes", run.worst_hosts)
        lines += [HOSTS_ARE_WORKERS] * bool(run.worst_hosts and run.hosts_are_workers)
        lines += _unreadable(run.run_dir, run.unreadable_lines)
    return "\n".join(lines)
