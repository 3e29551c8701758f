"""Reads a run folder and writes its page."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from sandloop.orchestrator.ops.cost import PARTS, Pricing
from sandloop.orchestrator.ops.failures import HOSTS_ARE_WORKERS
from sandloop.orchestrator.ops.report.browser import Browser, Choice, Limits, browse
from sandloop.orchestrator.ops.report.changes import Branch, Change
from sandloop.orchestrator.ops.report.charts import charts_of
from sandloop.orchestrator.ops.report.facts import Facts, read_facts
from sandloop.orchestrator.ops.report.rendering import write_page
from sandloop.orchestrator.ops.report.served import ClientSummary
from sandloop.orchestrator.ops.report.task_states import MEANINGS, TaskRow, TaskState
from sandloop.orchestrator.ops.report.verdict import Verdict, verdict_on
from sandloop.orchestrator.store.saved_run import SavedRun, State
from sandloop.orchestrator.telemetry import figures

_COLUMNS = ("episode_id", "step", "task_id", "fate", "outcome", "reward", "advantage", "transcript")
_MAX_CLIENTS = 200


@dataclass(frozen=True)
class Report:
    """A summary of the page that was written. These are the fields of `sandloop report --json`."""

    path: str
    bytes: int
    state: State
    verdict: Verdict
    episodes_stored: int
    episodes_listed: int
    transcripts: int
    notes: list[str]
    """What the page leaves out."""
    tasks: dict[TaskState, int]
    branch: Branch | None
    changes: list[Change]
    clients: list[ClientSummary]
    """Of a service."""


def _notes(facts: Facts, browser: Browser, choice: Choice, transcripts: int) -> list[str]:
    notes = []
    first_flag = "--client" if facts.is_service else "--step"
    if choice.filters:
        notes.append(f"Only episodes that match {choice.flags} are here.")
    if transcripts < browser.stored:
        notes.append(
            f"Of {browser.stored:,} episodes, {len(browser.rows):,} are listed and {transcripts:,} have their "
            "transcript: a sample spread over the run, in which rare outcomes come first. For others, run "
            f"`sandloop report` again with {first_flag}, --task, --outcome or --episode."
        )
    if not browser.has_tokenizer:
        notes.append(
            "The run's tokenizer is not on this machine, so transcripts show messages, and only the bar above each "
            "shows the trained tokens. Name it with --tokenizer."
        )
    if browser.unreadable_files:
        notes.append(f"Could not be read: {', '.join(browser.unreadable_files[:10])}.")
    if facts.history.unreadable_lines:
        notes.append(f"Lines of the journal that could not be read: {facts.history.unreadable_lines:,}.")
    return notes


def _tiles(facts: Facts) -> list[tuple[str, str, str]]:
    """A label, a figure, and a few words under it."""
    found = facts.failures
    cost = facts.cost
    steps = facts.steps
    held_out = [row.get("eval/scores") for row in facts.rows if "eval/scores" in row or "eval/excluded" in row]
    rewards = facts.timeline.rewards.columns[1]
    tiles = []
    if steps:
        pace = f"{facts.total('time/total') / len(steps):,.1f} s each"
        tiles.append(("Steps", f"{steps[-1]['training_step']:,} of {facts.run.setting('run.steps'):,}", pace))
    if facts.is_service:
        completed = sum(client.rollouts.get("completed", 0) for client in facts.clients)
        tiles.append(("Rollouts completed", f"{completed:,}", f"for {figures.counted(len(facts.clients), 'client')}"))
    elif len(held_out) > 1:
        ends = f"{figures.two_places(held_out[0])} → {figures.two_places(held_out[-1])}"
        tiles.append(("Held-out reward", ends, "first and last"))
    elif rewards.size:
        tiles.append(("Mean reward", f"{rewards.mean():.2f}", "of all graded episodes"))
    deaths = f"{found.recovered:,} recovered, {found.restarted:,} restarted"
    return [
        *tiles,
        ("Episodes", f"{found.episodes:,}", f"{found.excluded:,} excluded"),
        ("Sandbox deaths", f"{facts.count('sandbox_died'):,}", deaths),
        (
            "Sandbox-hours",
            figures.hours(cost.sandbox_hours),
            f"{figures.counted(cost.leaked_sandboxes, 'sandbox')} leaked",
        ),
        ("Cost", figures.dollars(cost.usd), "the price is a guess" if cost.price_is_a_guess else "of the sandboxes"),
    ]


def _write(output: Path, facts: Facts, browser: Browser, verdict: Verdict, notes: list[str], limits: Limits) -> None:
    charts = charts_of(facts)
    columns = (*_COLUMNS, "client") if facts.is_service else _COLUMNS
    data = {
        "run": shlex.quote(str(facts.run.path)),
        "charts": {section: [*map(asdict, own)] for section, own in charts.items()},
        "seconds": max(facts.history.seconds, 1e-3),
        "columns": columns,
        "episodes": [[row.get(name) for name in columns] for row in browser.rows],
        "task_columns": TaskRow._fields,
        "tasks": facts.tasks.rows[: limits.tasks],
    }
    write_page(
        output,
        "page.html",
        ("charts.js", "browser.js", "tasks.js"),
        data,
        read_at=facts.history.read_at,
        title=facts.run.name,
        facts=facts,
        verdict=verdict,
        notes=notes,
        tiles=_tiles(facts),
        parts=PARTS,
        hosts_are_workers=HOSTS_ARE_WORKERS,
        charts=charts,
        meanings=MEANINGS,
        most_tasks=limits.tasks,
        most_clients=_MAX_CLIENTS,
        has_episodes=bool(browser.rows),
    )


def write_report(run: SavedRun, output: Path, pricing: Pricing, choice: Choice, limits: Limits) -> Report:
    facts = read_facts(run, pricing)
    verdict = verdict_on(facts)
    browser = browse(run, choice, limits, facts.served.owners)
    transcripts = sum("transcript" in row for row in browser.rows)
    notes = _notes(facts, browser, choice, transcripts)
    kind = "served" if facts.is_service else "step"
    first_file = min((path.name for path in run.path.glob(f"episodes/{kind}-*.parquet")), default=None)
    if run.setting("run.max_episodes_size") and first_file not in (None, f"{kind}-000001.parquet"):
        notes.append("The oldest episodes were removed (run.max_episodes_size). The figures and charts include them.")
    _write(output, facts, browser, verdict, notes, limits)
    return Report(
        path=str(output),
        bytes=output.stat().st_size,
        state=facts.history.state,
        verdict=verdict,
        episodes_stored=browser.stored,
        episodes_listed=len(browser.rows),
        transcripts=transcripts,
        notes=notes,
        tasks=facts.tasks.counts,
        branch=facts.change_log.branch,
        changes=facts.change_log.changes,
        clients=facts.clients,
    )
