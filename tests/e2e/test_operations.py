"""`cost`, `failures`, `report` and `dashboard` on real runs, against counts that were taken outside the journal."""

import re
import time

import pytest
from pytest import approx

from sandloop.orchestrator.ops.dashboard import SECTIONS
from tests.support.ledger import FIRST_TURN, Books
from tests.support.processes import eventually, kill_at_once
from tests.support.runs import Run, json_lines
from tests.support.tasks import GRADE_ANSWER, SUBMIT, fenced, write_files

BACKEND = {"sandbox.backend": "tests.support.ledger:Bookkeeper", "sandbox.usd_per_hour": 3}
# Only a learner with a certain device or setting reports these.
OPTIONAL_METRICS = {"debug/weight_sync_drift", "learner/mfu"}
# The scripted engine has no cache, and its episodes may all begin and end between two of its reports.
OPTIONAL_METRICS |= {"engine/cache_hit_rate", "engine/recomputed_rate", "engine/fullest_over_mean"}


@pytest.mark.slow
def test_cost_and_failures_agree_with_the_services_own_books(joined, tmp_path, sandloop, bubblewrap):
    faults = {"sound": 12, "mortal": 3, "forgetful": 1, "flaky": 2, "full": 2, "unpullable": 1, "missing": 1}
    faults |= {"stuck": 1, "ungraded": 2}
    for name in (f"{fault}-{number}" for fault, count in faults.items() for number in range(count)):
        test = "true" if name.startswith("ungraded") else GRADE_ANSWER
        write_files(tmp_path / "tasks" / name, {"instruction.md": "Go.", "image.txt": name, "tests/test.sh": test})
    script = [fenced(f"{FIRST_TURN}; cat /tmp/mark"), fenced("echo 42 > answer; sleep 1"), fenced(SUBMIT)]
    settings = BACKEND | {
        "tasks.path": "tasks",
        "engine.kind": "scripted",
        "engine.script": script,
        "engine.latency": 1,
    }
    settings |= {"sandbox.options": {"ledger": str(tmp_path / "ledger"), "kill_after": 0.5, "outlives_worker": True}}
    folder = Run(tmp_path, "eval", "--json", settings=settings).finish().result["run_dir"]
    books, cost, (found,) = (
        Books(tmp_path / "ledger"),
        sandloop.json("cost", folder),
        sandloop.json("failures", folder)["runs"],
    )

    assert (cost["sandboxes"], cost["leaked_sandboxes"], cost["unreadable_lines"]) == (books.count("created"), 1, 0)
    assert (cost["sandbox_hours"], cost["usd"]) == approx((books.hours(), 3 * books.hours()), rel=0.02)
    stuck = books.entries["refused_destroy"][-1]
    in_calls = sum(call["seconds"] for call in books.entries["call"])
    swept = next(entry for entry in books.entries["destroyed"] if entry["id"] == stuck["id"])
    within = {"abs": 0.02 * books.hours()}
    assert cost["parts"]["used"]["sandbox_hours"] == approx(in_calls / 3600, abs=0.1 * books.hours())
    assert cost["parts"]["leaked"]["sandbox_hours"] == approx((swept["at"] - stuck["at"]) / 3600, **within)

    assert [books.count(what) for what in ("killed", "CreateFailedError", "ServiceFullError")] == [4, 2 + 4, 2]
    assert {group: {name: kind["count"] for name, kind in own.items()} for group, own in found["kinds"].items()} == {
        "fatal": {},
        "infrastructure": {
            "sandbox_died": books.count("killed"),
            "create_failed": books.count("CreateFailedError"),
            "service_full": books.count("ServiceFullError"),
            "sandbox_destroy_failed": faults["stuck"],
            "replay_failed": faults["forgetful"],
            "episode_restarted": faults["forgetful"],
            "excluded_create_failed": faults["unpullable"],
        },
        "policy": {"no_reward": faults["ungraded"]},
        "task": {"excluded_task_broken": books.count("TaskBrokenError")},
    }
    assert [found[name] for name in ("episodes", "recovered", "restarted", "excluded")] == [25, 3, 1, 2]
    failing = {"mortal", "forgetful", "unpullable", "missing", "ungraded"}
    for worst in (found["worst_tasks"], found["worst_images"]):
        assert len(worst) == 8 and {one["name"].partition("-")[0] for one in worst} == failing
    hosts = [(one["name"], one["failed"], one["of"]) for one in found["worst_hosts"]]
    assert hosts == [("preemptible", 4, 4), ("steady", 1, books.count("created") - 4)]
    assert sandloop.json("report", folder)["transcripts"] == 25


@pytest.mark.slow
async def test_a_load_test_reads_while_it_runs_after_kill_9_and_after_another_attempt(tmp_path, sandloop, bubblewrap):
    settings = BACKEND | {"pool.size": 16, "sandbox.faults.mean_life": 10}
    settings |= {"sandbox.options": {"ledger": str(tmp_path / "killed")}}
    flags = ["--turns", 4, "--think", 0.5, "--max-failure-rate", 1]
    with Run(tmp_path, "loadtest", "--duration", "10m", *flags, settings=settings) as run:
        await eventually(lambda: len(run.events("episode_ended")) > 100, 300)
        assert sandloop.json("report", run.dir)["state"] == "running"
        kill_at_once(run.processes())
        killed_at = time.time()
        run.process.wait()
    await eventually(lambda: sandloop.json("cost", run.dir)["state"] == "crashed")
    first = sandloop.json("cost", run.dir)
    # What the worker had not yet reported is lost with it.
    assert 0.8 < first["sandbox_hours"] / Books(tmp_path / "killed").hours(killed_at) < 1.02

    settings |= {"sandbox.options": {"ledger": str(tmp_path / "whole")}}
    Run(tmp_path, "loadtest", "--episodes", 128, *flags, settings=settings).finish()
    both, books = sandloop.json("cost", run.dir), Books(tmp_path / "whole")
    assert both["sandbox_hours"] - first["sandbox_hours"] == approx(books.hours(), rel=0.02)
    assert (both["sandboxes"] - first["sandboxes"], both["leaked_sandboxes"]) == (books.count("created"), 0)
    (found,) = sandloop.json("failures", run.dir)["runs"]
    assert (found["state"], found["attempts"], list(found["kinds"]["fatal"])) == ("finished", 2, ["run_crashed"])


@pytest.mark.slow
def test_a_training_run_emits_each_metric_of_the_dashboard_and_agrees_with_its_readers(
    joined, tmp_path, sandloop, scripted
):
    run = Run(tmp_path, "train", settings=scripted | {"eval.held_out_share": 0.25, "sandbox.usd_per_hour": 3}).finish()
    emitted = {name for row in run.metrics for name in row}
    for panel in (panel for panels in SECTIONS.values() for panel in panels):
        plotted = {name.replace("*", "terminal") for name in panel.metrics}
        assert plotted - OPTIONAL_METRICS <= emitted
        assert not panel.pattern or {name for name in emitted if re.search(panel.pattern, name)} == plotted

    report = sandloop.json("report", run.dir)
    assert report["transcripts"] == len({row["episode_id"] for row in run.episodes("*")}) and not report["notes"]
    assert any(row.get(f"limited_by/{report['verdict']['limited_by']}") for row in run.metrics)
    cost, events = sandloop.json("cost", run.dir), json_lines(run.dir / "events.jsonl")
    created = {event["sandbox_id"]: event for event in run.events("sandbox_created")}
    assert cost["sandboxes"] == len(created)

    # The last row follows the last evaluation. Of a sandbox whose end was reported later, it may hold any part.
    evaluated = {row["episode_id"] for row in run.episodes("eval-*")}
    last = max(n for n, one in enumerate(events) if one["event"] == "episode_ended" and one["episode_id"] in evaluated)
    late = [(created[one["sandbox_id"]], one) for one in events[last:] if one["event"] == "sandbox_destroyed"]
    least = cost["sandbox_hours"] - sum(start["seconds"] + end["seconds"] for start, end in late) / 3600
    most = least + sum(events[-1]["time"] - start["time"] + start["seconds"] for start, _ in late) / 3600
    assert least - 1e-6 <= run.metrics[-1]["cost/sandbox_hours"] <= most + 1e-6
