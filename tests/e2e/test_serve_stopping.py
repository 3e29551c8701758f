"""What a service keeps when it is stopped or killed, and what it refuses to start with."""

import contextlib
import os
import shutil
import signal
import socket
import sqlite3

import psutil
import pytest
from tokenizers import Tokenizer

from sandloop.actors.engines.scripted import byte_vocabulary
from tests.support.models import END
from tests.support.over_http import SCRIPTED, Caller, PacedServer, start_service, task_files, until, write_tasks
from tests.support.processes import kill_at_once
from tests.support.tasks import SUBMIT, fenced

SCRIPT = [fenced("echo 42 > answer"), fenced("bash act.sh"), fenced(SUBMIT)]


def at_a_gate(run):
    """How many episodes are in their second turn."""
    found = set()
    for process in run.processes():
        with contextlib.suppress(psutil.Error, OSError):
            if process.cmdline() == ["bash", "act.sh"]:
                found.add(os.readlink(f"/proc/{process.pid}/ns/pid"))
    return len(found)


def wait_for_a_save(run):
    saved = until(lambda: next(run.dir.glob("work/*/episodes.parquet"), None))
    before = saved.stat().st_mtime_ns
    until(lambda: saved.stat().st_mtime_ns > before)


def rewards_and_recoveries(caller, rollout_id):
    return [(episode["reward"], episode["recoveries"]) for episode in caller.result(rollout_id)["episodes"]]


@pytest.mark.slow
def test_neither_sigterm_nor_kill_9_loses_a_result_a_request_or_the_work_in_flight(joined, bubblewrap, tmp_path):
    gates = tmp_path / "gates"
    gates.mkdir()
    waits = {name: f"until [ -e {gates}/{name} ]; do sleep 0.1; done" for name in ("draining", "saved", "killed")}
    tasks = write_tasks(tmp_path / "tasks", quick="true", removed="true", edited=waits["saved"], **waits)
    settings = SCRIPTED | {"engine.script": SCRIPT, "tasks.path": tasks, "sandbox.share": [str(gates)]}
    settings |= {"pool.size": 4, "serve.save_every": 0.5, "serve.drain": 100}

    first, url = start_service(tmp_path, settings)
    with first:
        caller = Caller(url)
        assert caller.send("GET", "/v1/tasks", Host="rebound.example").status == 401
        caller.submit("finished", task_id="quick")
        finished = caller.result("finished")
        caller.register("named")
        caller.submit("draining", task_id="draining", samples=2)
        caller.submit("saved", task_id="saved")
        caller.submit("edited", task_id="edited")
        caller.submit("queued", task={"files": task_files("true")})
        caller.submit("of-a-client", task_id="quick", client="named")
        caller.submit("removed", task_id="removed")
        until(lambda: at_a_gate(first) == 4)
        first.process.send_signal(signal.SIGTERM)
        until(lambda: caller.send("GET", "/health").status == 503)
        refused = caller.submit("late", task_id="quick")
        assert refused.status == 503 and refused.headers["Retry-After"]
        (gates / "draining").touch()
        drained = caller.result("draining")
        assert [episode["reward"] for episode in drained["episodes"]] == [1, 1]
        assert caller.state("queued")["status"] == "queued" and caller.state("saved")["status"] == "running"
        until(lambda: first.process.send_signal(signal.SIGINT) or "Hurrying" in first.stderr)
        first.finish()
    assert not first.processes() and "goes on with 5 unfinished rollouts" in first.stderr

    (gates / "saved").touch()
    (tasks / "edited/tests/test.sh").write_text('echo 0.5 > "$SANDLOOP_VERIFIER/reward.txt"')
    shutil.rmtree(tasks / "removed")
    second, url = start_service(tmp_path, settings)
    with second:
        caller = Caller(url)
        assert (caller.state("finished"), caller.state("draining")) == (finished, drained)
        assert (rewards_and_recoveries(caller, "saved"), rewards_and_recoveries(caller, "queued")) == (
            [(1, 1)],
            [(1, 0)],
        )
        assert rewards_and_recoveries(caller, "edited") == [(0.5, 0)]
        assert "no task 'removed'" in caller.result("removed")["detail"]
        assert "PUT /v1/clients/named" in caller.state("of-a-client")["detail"]
        caller.register("named")
        assert caller.result("of-a-client")["status"] == "completed"

        caller.submit("killed", task_id="killed", samples=2)
        until(lambda: at_a_gate(second) == 2)
        for _ in range(2):  # The first save may have begun before.
            wait_for_a_save(second)
        caller.submit("last-moment", task_id="quick")
        last = caller.result("last-moment")
        caller.submit("just-accepted", task_id="killed")
        kill_at_once([second.driver, *second.processes()])

    (gates / "killed").touch()
    max(second.dir.glob("episodes/served-*")).unlink()  # As if the kill had come before it was written.
    third, url = start_service(tmp_path, settings)
    with third:
        caller = Caller(url)
        assert (caller.state("finished"), caller.state("last-moment")) == (finished, last)
        assert caller.submit("finished", task_id="killed").json["code"] == "id_taken"
        assert rewards_and_recoveries(caller, "killed") == [(1, 1), (1, 1)]
        assert caller.result("just-accepted")["status"] == "completed"
        third.process.send_signal(signal.SIGTERM)
        third.finish()
    assert not third.processes()
    ended = [event["episode_id"] for event in third.events("episode_ended")]
    assert len(ended) == len(set(ended))
    archived = [row["episode_id"] for row in third.episodes("served-*")]
    assert len(archived) == len(set(archived)) == 12


@pytest.mark.slow
def test_a_service_with_no_model_and_no_tasks_keeps_the_finished_part_of_a_group(
    joined, bubblewrap, tmp_path, tiny_model
):
    """Its one slot has ended one episode, and the client's server holds the next."""
    tokens = Tokenizer.from_str(byte_vocabulary().tokenizer_json).encode(fenced(f"echo 42 > answer; {SUBMIT}")).ids
    server = PacedServer(tiny_model, lambda _: [*[None] * (len(server.requests) > 1), *tokens, END])
    server.go_on = False
    own = {"url": server.url, "model": str(tiny_model)}
    settings = {"serve.models": [str(tiny_model)], "pool.size": 1, "serve.drain": 0}
    task = {"files": task_files("true")}

    first, url = start_service(tmp_path, settings)
    with first:
        caller = Caller(url)
        assert "no model of its own" in caller.submit("group", task=task).json["error"]
        caller.register("trainer", server=own, version=3)
        caller.submit("group", task=task, samples=2, client="trainer")
        until(lambda: server.waiting)
        caller.register("goes-back", server=own, version=9)
        caller.submit("abandoned", task=task, client="goes-back")
        first.process.send_signal(signal.SIGTERM)
        first.finish()
    assert [event["actor"] for event in first.events("actor_started")] == ["env worker terminal-0"]

    server.go_on = True
    second, url = start_service(tmp_path, settings)
    with second:
        caller = Caller(url)
        caller.register("trainer", server=own, version=4)
        episodes = caller.result("group")["episodes"]
        caller.register("goes-back", server=own, version=5)
        assert "older weights" in caller.result("abandoned")["detail"]
    server.stop()
    assert [(one["reward"], max(one["segments"][0]["versions"])) for one in episodes] == [(1, 3), (1, 4)]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.1.2.3", "trainer.example"])
@pytest.mark.parametrize("key", ["", " , "])
def test_it_does_not_start_beyond_loopback_without_a_key(sandloop, monkeypatch, tmp_path, host, key):
    monkeypatch.setenv("SANDLOOP_API_KEY", key)
    assert "SANDLOOP_API_KEY" in sandloop.error("serve", "--serve.host", host)
    assert not (tmp_path / "runs").exists()


def test_a_port_that_is_taken_is_named(sandloop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in sandloop.error("serve", "--serve.port", port)


def test_a_service_and_a_training_never_share_a_folder(sandloop, tmp_path, tiny_model):
    (tmp_path / "trained/checkpoints").mkdir(parents=True)
    assert "holds a training run" in sandloop.error("serve", "--run.dir", "trained")
    (tmp_path / "served").mkdir()
    sqlite3.connect(tmp_path / "served/rollouts.db").close()
    training = ("train", "--run.dir", "served", "--model.name", tiny_model, "--tasks.path", "builtin:shell")
    assert "the folder of `sandloop serve`" in sandloop.error(*training)
