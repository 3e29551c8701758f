"""Ray's own daemons are killed or frozen under a run."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import eventually, running, unique_sleep
from tests.support.runs import Run
from tests.support.tasks import fenced

CLUSTER = """
import sys, ray
from sandloop.orchestrator.cluster.ray_session import ray_session

with ray_session():
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def daemon(parent, name):
    for process in parent.children():
        with contextlib.suppress(psutil.Error):
            if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def last_step(run):
    return max((row["training_step"] for row in run.metrics), default=0)


async def strike(run, name, number):
    """Once the attempt has trained a step. Returns the steps then done, and the start of the next attempt."""
    starts = run.events("run_started")
    await eventually(lambda: last_step(run) > starts[-1]["step"], 400)
    old = run.driver.children(recursive=True)
    done = last_step(run)
    daemon(run.driver, name).send_signal(number)
    await eventually(lambda: len(run.events("run_started")) > len(starts), 400)
    await eventually(lambda: not alive(old), 30)
    return done, run.events("run_started")[len(starts)]


@pytest.fixture
def endless(unrepeated):
    """It goes on until it is stopped, and no checkpoint falls due."""
    return unrepeated | {"pool.workers": 1, "run.steps": 40, "engine.latency": 0.5, "grpo.async_steps": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gcs_signal", "raylet_signals"),
    [
        pytest.param(signal.SIGKILL, [signal.SIGSTOP], id="killed GCS"),
        pytest.param(signal.SIGSTOP, [signal.SIGKILL, signal.SIGSTOP], id="frozen GCS", marks=pytest.mark.exhaustive),
    ],
)
async def test_a_run_resumes_by_itself_after_losing_its_gcs_and_then_its_raylet(
    tmp_path, endless, gcs_signal, raylet_signals
):
    with Run(tmp_path, "train", settings=endless) as run:
        await eventually(lambda: run.events("run_started"), 180)
        done, start = await strike(run, "gcs_server", gcs_signal)
        assert start["step"] >= done >= 1, run.stderr
        assert "Ray's GCS has" in run.events("ray_lost")[0]["error"]

        for number in raylet_signals:
            _, later = await strike(run, "raylet", number)
            assert later["step"] >= start["step"]
        assert "Ray's raylet has been frozen" in run.stderr

        await eventually(lambda: last_step(run) > later["step"], 400)
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert len(run.events("run_started")) == 2 + len(raylet_signals)
    assert "Traceback" not in run.stderr and not run.processes()
    assert [row["training_step"] for row in run.metrics] == list(range(1, last_step(run) + 1))
    assert all(row["reward"] == ("42" in row["turns"][0]["command"]) for row in run.episodes("step-*"))
    tasks = [task for _, task in {(row["group_id"], row["task_id"]) for row in run.episodes("step-*")}]
    assert len(tasks) == len(set(tasks)) == 2 * last_step(run)


@pytest.mark.slow
async def test_a_cluster_that_was_joined_is_waited_for_and_if_it_stays_away_the_status_is_75(tmp_path, scripted):
    sleep = unique_sleep()
    settings = scripted | {"engine.script": [fenced(sleep)], "pool.workers": 1, "run.wait_for_nodes": 10}
    settings |= {"env.command_timeout": 900}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        try:
            env = {"RAY_ADDRESS": cluster.stdout.readline().decode().strip()}
            gcs = daemon(psutil.Process(cluster.pid), "gcs_server")
            with Run(tmp_path, "eval", "--json", settings=settings, env=env) as run:
                await eventually(lambda: len(running(sleep)) == 4, 180)
                gcs.suspend()
                await eventually(lambda: "Ray's GCS has been frozen" in run.stderr, 180)
                await eventually(lambda: "Waiting for the Ray cluster" in run.stderr, 180)
                assert not running(sleep)
                gcs.resume()

                await eventually(lambda: len(running(sleep)) == 4, 180)
                gcs.kill()
                run.finish(75)
        finally:
            cluster.kill()
    assert "has not come back in time" in run.result["error"] and "Traceback" not in run.stderr
    assert not running(sleep) and not run.processes()


@pytest.mark.exhaustive  # Ray waits half a minute for its node.
async def test_a_start_of_ray_that_times_out_is_tried_again(tmp_path, scripted):
    with Run(tmp_path, "eval", "--json", settings=scripted) as run:
        await eventually(lambda: "Evaluating" in run.stderr, 180)
        raylet = await eventually(lambda: daemon(run.driver, "raylet"), 180, every=0.005)
        raylet.suspend()
        run.finish()
    assert "timed out during startup" in run.stderr and "Traceback" not in run.stderr
    assert run.result["episodes"] == 4 and not run.processes()
