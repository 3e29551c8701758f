"""What `cost`, `failures` and `report` have in common: any state of a folder, and nothing heavy."""

import json
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest

from sandloop.orchestrator.ops.cost import Pricing, cost
from sandloop.orchestrator.ops.failures import failures
from sandloop.orchestrator.ops.report.facts import read_facts
from sandloop.orchestrator.store.episodes import EpisodeStore
from sandloop.orchestrator.store.journal import Journal
from sandloop.orchestrator.store.saved_run import SavedRun
from tests.support.saved_runs import HOUR, created, destroyed, ended, event, segment, started, stored, write_run

READERS = ("cost", "failures", "report")


def test_a_journal_reads_wherever_it_is_cut(tmp_path):
    run = write_run(tmp_path, started(), created("a"), destroyed("a", HOUR, HOUR), ended(time=HOUR, detail="né"))
    whole = (run / "events.jsonl").read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")]
    for size in range(ends[0], len(whole), 7):
        (run / "events.jsonl").write_bytes(whole[:size])
        found = cost(SavedRun(run), Pricing())
        assert found.sandbox_hours == (1 if size >= ends[2] else 0.25 if size >= ends[1] else 0)
        assert found.unreadable_lines == (size not in ends and size - 1 not in ends)


@pytest.mark.parametrize("command", READERS)
def test_damaged_lines_are_counted_and_those_around_them_are_read(tmp_path, sandloop, command):
    sound = [json.dumps(one).encode() for one in (started(), created("a"), destroyed("a", HOUR, HOUR), ended())]
    damaged = [b"\0" * 50, b"\xff{", b"[1]", b"1, 2", b'{"event": "phase"}', b'{"time": 1, "event": "run_ended"}']
    lines = [b"\xef\xbb\xbf" + sound[0], sound[1], *damaged, b"", *sound[2:], b'{"time": 17']
    (write_run(tmp_path) / "events.jsonl").write_bytes(b"\r\n".join(lines))
    (tmp_path / "metrics.jsonl").write_text('{"training_step": 1, "optim/grad_norm": NaN}\n{"training_st')
    assert "could not be read: 7." in sandloop.text(command, tmp_path)
    assert sandloop.json("cost", tmp_path)["sandbox_hours"] == 1


@pytest.mark.parametrize("command", READERS)
def test_a_run_that_has_only_started_reads_and_what_is_no_run_is_named(tmp_path, sandloop, command):
    evaluation = write_run(tmp_path / "run/evals/1", started())
    assert sandloop.json(command, evaluation) == sandloop.json(command, evaluation / "events.jsonl")
    assert f"it has no events.jsonl. Did you mean {evaluation}?" in sandloop.error(command, tmp_path / "run")
    assert "nowhere: no such folder" in sandloop.error(command, tmp_path / "nowhere")
    assert "holds no event" in sandloop.error(command, write_run(tmp_path / "empty"))
    assert "a newer sandloop" in sandloop.error(command, write_run(tmp_path / "new", event("run_started", format=2)))
    edited = write_run(tmp_path / "edited", started(), settings={"run": {"name": 3}})
    assert "config.toml: run.name: should be text in quotes" in sandloop.error(command, edited)
    edited = write_run(tmp_path / "edited", started(), settings={"environments": {"a": {}}})
    assert "config.toml: environments: " in sandloop.error(command, edited)


def test_secrets_reach_neither_the_journal_nor_the_page(tmp_path, sandloop, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", secret := "sesame-12345")
    run = write_run(tmp_path, started(), event("run_ended", 1, ok=False, error=f"refused {secret}"))
    with closing(Journal(run / "events.jsonl")) as journal:
        journal.emit("sweep_failed", error="https://me:hunter2@service is down")
    assert "refused <SERVICE_KEY>" in sandloop.text("report", run)
    assert secret not in (run / "report.html").read_text() and "hunter2" not in (run / "events.jsonl").read_text()


@pytest.mark.parametrize(
    "count",
    [
        lambda run: cost(run, Pricing()).sandboxes,
        lambda run: failures(run).episodes,
        lambda run: read_facts(run, Pricing()).failures.episodes,
    ],
    ids=READERS,
)
def test_the_journal_is_never_held_whole(tmp_path, count):
    big = {"padding": "x" * 2000}
    lives = (one for n in range(2000) for one in (created(str(n), **big), destroyed(str(n), 1, 1), ended(**big)))
    run = SavedRun(write_run(tmp_path, started(), *lives))
    tracemalloc.start()
    counted, (_, peak) = count(run), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counted == 2000 and peak < (run.path / "events.jsonl").stat().st_size / 4


def test_no_reader_loads_ray_or_torch(tmp_path):
    run = write_run(tmp_path, started(), settings={"model": {"name": "no/such-model"}})
    EpisodeStore(run / "episodes").write_trained(1, [stored("g0-0", segment("Go.", "Gone."))])
    script = f"""import sys
from sandloop.orchestrator.cli.main import main
assert not any(main([command, sys.argv[1]]) for command in {READERS})
assert "tokenizers" in sys.modules and not sys.modules.keys() & {{"ray", "torch", "transformers", "wandb"}}"""
    subprocess.run([sys.executable, "-c", script, run], check=True)
