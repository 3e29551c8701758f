"""What a service keeps when it is stopped or killed, and what it refuses to start with."""

import signal
import socket
import sqlite3

import pytest

from tests.support.over_http import SCRIPTED, Caller, start_service, task_files, until, write_tasks
from tests.support.processes import kill_at_once
from tests.support.tasks import SUBMIT, fenced

SCRIPT = [fenced("echo 42 > answer"), fenced("bash act.sh"), fenced(SUBMIT)]


def events_of(run, name, rollout_id):
    (group_id,) = {event["group_id"] for event in run.events("rollout_accepted") if event["rollout_id"] == rollout_id}
    return [event for event in run.events(name) if event["episode_id"].startswith(f"{group_id}-")]


@pytest.mark.slow
def test_neither_sigterm_nor_kill_9_loses_a_result_a_request_or_the_work_in_flight(joined, bubblewrap, tmp_path):
    tasks = write_tasks(tmp_path / "tasks", quick="true", slow="sleep 8", endless="sleep 100", removed="true")
    settings = SCRIPTED | {"engine.script": SCRIPT, "tasks.path": tasks, "pool.size": 3, "serve.save_every": 0.5}

    first, url = start_service(tmp_path, settings | {"serve.drain": 100})
    with first:
        caller = Caller(url)
        assert caller.send("GET", "/v1/tasks", Host="rebound.example").status == 401
        caller.submit("finished", task_id="quick")
        finished = caller.result("finished")
        caller.register("named")
        caller.submit("draining", task_id="slow", samples=2)
        caller.submit("endless", task_id="endless")
        caller.submit("queued", task={"files": task_files("true")})
        caller.submit("of-a-client", task_id="quick", client="named")
        caller.submit("removed", task_id="removed")
        first.process.send_signal(signal.SIGTERM)
        until(lambda: caller.send("GET", "/health").status == 503)
        refused = caller.submit("late", task_id="quick")
        assert refused.status == 503 and refused.headers["Retry-After"]
        drained = caller.result("draining")
        assert [episode["reward"] for episode in drained["episodes"]] == [1, 1]
        assert caller.state("queued")["status"] == "queued" and caller.state("endless")["status"] == "running"
        first.process.send_signal(signal.SIGINT)
        first.finish()
    assert not first.processes() and "goes on with 4 unfinished rollouts" in first.stderr

    write_tasks(tasks, endless="true")
    second, url = start_service(tmp_path, settings | {"tasks.ids": ["quick", "slow", "endless"]} | {"pool.size": 2})
    with second:
        caller = Caller(url)
        assert (caller.state("finished"), caller.state("draining")) == (finished, drained)
        assert [caller.result(one)["episodes"][0]["reward"] for one in ("endless", "queued")] == [1, 1]
        assert "no task 'removed'" in caller.result("removed")["detail"]
        assert "PUT /v1/clients/named" in caller.state("of-a-client")["detail"]
        caller.register("named")
        assert caller.result("of-a-client")["status"] == "completed"

        caller.submit("half-done", task_id="slow", samples=3)
        until(lambda: len(events_of(second, "sandbox_created", "half-done")) == 3)
        third_episode = events_of(second, "sandbox_created", "half-done")[-1]["episode_id"]
        saved = next(second.dir.glob("work/*"))
        until(lambda: third_episode.encode() in (saved / "episode_logs.msgpack").read_bytes())
        before = (saved / "episodes.parquet").stat().st_mtime_ns
        until(lambda: (saved / "episodes.parquet").stat().st_mtime_ns > before)
        caller.submit("last-moment", task_id="quick")
        last = caller.result("last-moment")
        caller.submit("just-accepted", task_id="slow")
        kill_at_once([second.driver, *second.processes()])

    third, url = start_service(tmp_path, settings | {"tasks.ids": ["quick", "slow", "endless"]})
    with third:
        caller = Caller(url)
        assert (caller.state("finished"), caller.state("last-moment")) == (finished, last)
        assert caller.submit("finished", task_id="slow").json["code"] == "id_taken"
        episodes = caller.result("half-done")["episodes"]
        assert [(episode["reward"], episode["recoveries"]) for episode in episodes] == [(1, 0), (1, 0), (1, 1)]
        assert len(events_of(third, "sandbox_created", "half-done")) == 4
        assert caller.result("just-accepted")["status"] == "completed"
        third.process.send_signal(signal.SIGTERM)
        third.finish()
    assert not third.processes()
    ended = [event["episode_id"] for event in third.events("episode_ended")]
    assert len(ended) == len(set(ended))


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
