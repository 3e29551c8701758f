import fcntl
import time

import pytest
from pytest import approx

from sandloop.orchestrator.store.journal import read_lines
from sandloop.orchestrator.telemetry.spending import spent_in
from tests.support.saved_runs import HOUR, created, destroyed, event, finished, started, write_run


def hours_by_part(cost):
    return {name: part["sandbox_hours"] for name, part in cost["parts"].items()}


@pytest.fixture
def one_hour(tmp_path):
    """Of one sandbox with 2 CPUs and 4 GiB, in a run of two hours."""

    def write(**fields):
        sandbox = created("a", **{"cpus": 2, "memory": 4 << 30, "price_given": False} | fields)
        return write_run(tmp_path, started(), sandbox, destroyed("a", HOUR, HOUR), finished(2 * HOUR))

    return write


def test_time_is_split_into_used_idle_and_leaked_and_the_budget_counts_the_dead_too(tmp_path, sandloop):
    run = write_run(
        tmp_path,
        started(),
        created("plain", HOUR, seconds=HOUR),
        created("died", HOUR),
        created("swept", HOUR, worker="terminal-1"),
        created("stuck", HOUR),
        event("worker_lost", 2 * HOUR, worker="terminal-1"),
        event("sandboxes_swept", 2.1 * HOUR, sandbox_ids=["swept", "stray"]),
        event("sandbox_destroy_failed", 3 * HOUR, sandbox_id="stuck"),
        destroyed("plain", 4 * HOUR, 3 * HOUR, busy=HOUR),
        destroyed("died", 4 * HOUR, 3 * HOUR, busy=HOUR / 2, dead=2 * HOUR),
        finished(4 * HOUR),
    )
    cost = sandloop.json("cost", run)
    assert hours_by_part(cost) == approx({"used": 1.5, "idle": 3.5, "leaked": 0.1 + 0.25, "unsplit": 1 + 2})
    assert (cost["sandbox_hours"], cost["usd"], cost["starting_hours"]) == approx((8.35, 16.7, 1))
    assert (cost["sandboxes"], cost["leaked_sandboxes"], cost["strays"], cost["price_is_a_guess"]) == (4, 2, 1, False)
    assert spent_in(read_lines(run / "events.jsonl"), 900, time.time()) == approx((10.35, 20.7))
    assert "$16.70\n" in sandloop.text("cost", run) and "1 stray sandbox of" in sandloop.stdout


def test_a_crash_leaks_for_one_lease_unless_the_sandboxes_die_with_their_worker(tmp_path, sandloop):
    first = [started(), created("a"), created("b", outlives_worker_by=0), event("phase", HOUR)]
    second = [started(100 * HOUR), created("c", 100 * HOUR), destroyed("c", 101 * HOUR, HOUR), finished(101 * HOUR)]
    cost = sandloop.json("cost", write_run(tmp_path, *first, *second))
    assert hours_by_part(cost) == approx({"used": 0, "idle": 1, "leaked": 0.25, "unsplit": 2})
    assert (cost["state"], cost["attempts"], cost["run_hours"], cost["maybe_still_running"]) == ("finished", 2, 2, 0)
    assert cost["unswept"] == 1 and "assume that the service ends each with its lease" in sandloop.stderr


def test_a_live_run_is_billed_until_now_and_the_same_folder_without_its_owner_is_a_leak(tmp_path, sandloop):
    then = time.time() - 10 * HOUR
    run = write_run(tmp_path, started(then), created("a", then, outlives_worker_by=24 * HOUR))
    with (run / "run_id").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        live = sandloop.json("cost", run)
    assert (live["state"], live["warnings"], hours_by_part(live)["unsplit"]) == ("running", [], approx(10, rel=0.02))
    dead = sandloop.json("cost", run)
    assert (dead["state"], hours_by_part(dead)["leaked"]) == ("crashed", approx(10, rel=0.02))
    assert f"sandloop janitor --run {run} --dry-run" in sandloop.stderr


def test_a_copy_of_a_live_run_has_leaked_nothing(tmp_path, sandloop):
    now = time.time()
    run = write_run(tmp_path, started(now - HOUR), created("a", now - HOUR), event("phase", now - 60))
    cost = sandloop.json("cost", run)
    assert (cost["leaked_sandboxes"], cost["sandbox_hours"]) == (0, approx(59 / 60))
    assert "may be live elsewhere" in sandloop.stderr and "--dry-run" in sandloop.stderr
    assert "may be live elsewhere" in sandloop.text("report", run) and "janitor" not in sandloop.stdout


@pytest.mark.parametrize(
    ("fields", "flags", "usd", "guess"),
    [
        ({}, [], 2 * 0.0445 + 4 * 0.0049, True),
        ({"backend": "modal"}, [], 2 * 0.142 + 4 * 0.024, True),
        ({"backend": "bubblewrap", "usd_per_hour": None}, [], 2 * 0.0445 + 4 * 0.0049, True),
        ({"price_given": True}, [], 2, False),
        ({"price_given": True, "usd_per_hour": 0}, [], 0, False),
        ({"price_given": True}, ["--pricing", "on-demand"], 2 * 0.0445 + 4 * 0.0049, True),
        ({}, ["--pricing", "spot"], 0.3 * (2 * 0.0445 + 4 * 0.0049), True),
        ({}, ["--sandbox.usd_per_hour", "0.5"], 0.5, False),
        ({}, ["--cluster-usd-per-hour", "7"], 14, False),
    ],
)
def test_each_way_to_price_and_a_warning_for_each_guess(one_hour, sandloop, fields, flags, usd, guess):
    cost = sandloop.json("cost", run := one_hour(**fields), *flags)
    assert (cost["usd"], sum(part["usd"] for part in cost["parts"].values())) == approx((usd, usd))
    assert cost["price_is_a_guess"] == ("GUESS" in sandloop.stderr) == guess
    assert ("WARNING: THE PRICE IS A GUESS" in sandloop.text("cost", run, *flags)) == guess


def test_events_without_a_shape_or_busy_time_take_the_runs_settings(tmp_path, sandloop):
    bare = event("sandbox_created", sandbox_id="a", worker="w", backend="opensandbox", seconds=0, usd_per_hour=1)
    events = [
        started(),
        bare,
        bare | {"sandbox_id": "b"},
        event("sandbox_destroyed", HOUR, sandbox_id="a", seconds=HOUR),
    ]
    settings = {"sandbox": {"cpus": 4, "memory": "8GB", "lease": "30m", "of_another_version": 1}}
    cost = sandloop.json("cost", write_run(tmp_path, *events, settings=settings))
    assert hours_by_part(cost) == approx({"used": 0, "idle": 0, "leaked": 0.5, "unsplit": 2})
    assert cost["usd"] == approx(2.5 * (4 * 0.0445 + 8 * 0.0049))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sandbox.usd_per_hour -1", "--sandbox.usd_per_hour: should be at least 0"),
        ("--cluster-usd-per-hour nan", "--cluster-usd-per-hour: should be a finite number"),
        ("--pricing spot --sandbox.usd_per_hour 1", "each sets the price"),
        ("--pool.size 4", "--pool.size: this command takes only --sandbox.usd_per_hour"),
    ],
)
def test_a_bad_price_is_named(one_hour, sandloop, flags, message):
    assert message in sandloop.error("cost", one_hour(), *flags.split())
