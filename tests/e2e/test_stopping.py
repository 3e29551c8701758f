"""However a run ends, it says why and leaves no process and no sandbox."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.processes import actors_among, eventually, running, signal_all, unique_sleep
from tests.support.runs import SANDLOOP, Run, flags, json_lines
from tests.support.tasks import SUBMIT, fenced

LOOPBACK_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@pytest.mark.parametrize(
    ("number", "backend_name"),
    [
        (signal.SIGINT, "bubblewrap"),
        pytest.param(signal.SIGTERM, "nono", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "nono", marks=pytest.mark.exhaustive),
        pytest.param(signal.SIGTERM, "bubblewrap", marks=pytest.mark.exhaustive),
    ],
    indirect=["backend_name"],
)
@pytest.mark.slow
async def test_ctrl_c_in_mid_episode_leaves_nothing(tmp_path, scripted, number, backend_name):
    sleep = unique_sleep()
    settings = {"engine.script": [fenced(f"setsid {sleep} & {sleep}")], "sandbox.backend": backend_name}
    with Run(tmp_path, "train", settings=scripted | settings) as run:
        await eventually(lambda: len(running(sleep)) == 32, 180)
        # A terminal sends Ctrl-C to the whole group, and people press it twice.
        for _ in range(2):
            (os.killpg if number == signal.SIGINT else os.kill)(run.process.pid, number)
            await eventually(lambda: "Stopping" in run.stderr)
        run.finish(128 + number)
    assert not run.processes() and not running(sleep) and "Traceback" not in run.stderr
    assert len(run.events("sandbox_destroyed")) == 16 and run.events("work_saved")[-1]["running_groups"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("processes", [3, 7], ids=["while Ray starts", "while actors start"])
async def test_ctrl_c_at_the_start_leaves_nothing(tmp_path, scripted, processes):
    with Run(tmp_path, "train", settings=scripted) as run:
        await eventually(lambda: run.events("run_started") and len(run.processes()) >= processes, 180)
        os.killpg(run.process.pid, signal.SIGINT)
        run.finish(130)
    assert not run.processes() and "Traceback" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", pytest.param("driver", marks=pytest.mark.exhaustive)])
async def test_nothing_outlives_a_killed_driver_not_even_a_frozen_actor(tmp_path, scripted, victim):
    with Run(tmp_path, "eval", settings=scripted | {"engine.script": [fenced(sleep := unique_sleep())]}) as run:
        await eventually(lambda: len(running(sleep)) == 4, 180)
        events = json_lines(next(run.dir.glob("evals/*/events.jsonl")))
        signal_all(actors_among([event for event in events if event["event"] == "actor_started"]), signal.SIGSTOP)
        (run.process if victim == "command" else run.driver).kill()
        assert run.process.wait(60) in (-9, 128 + 9)
    # Left to themselves, Ray's agents would stay for a minute or more.
    await eventually(lambda: not running(sleep) and not run.processes(), 30)


@contextlib.asynccontextmanager
async def run_with_a_frozen_learner(folder, settings):
    endless = {"run.steps": 10_000, "eval.every": 0, "engine.latency": 0.5, "pool.workers": 1}
    with Run(folder, "train", settings=settings | endless) as run:
        await eventually(lambda: run.metrics, 180)
        run.actor("learner 0").suspend()
        yield run
    assert "Traceback" not in run.stderr and not run.processes()


@pytest.mark.slow
async def test_a_repeated_ctrl_c_does_not_wait_for_a_frozen_learner(joined, tmp_path, scripted):
    async with run_with_a_frozen_learner(tmp_path, scripted) as run:
        while "Hurrying" not in run.stderr:
            answers = run.stderr.count("Stopping") + run.stderr.count("Still cleaning")
            assert answers < 3
            os.killpg(run.process.pid, signal.SIGINT)
            await eventually(lambda n=answers: len(re.findall("Stopping|Still cleaning|Hurrying", run.stderr)) > n)
        run.finish(130)
    assert "The learners are given up, as Ctrl-C was repeated" in run.stderr


@pytest.mark.slow
async def test_sigterm_ends_a_run_whose_learner_is_frozen(joined, tmp_path, scripted):
    async with run_with_a_frozen_learner(tmp_path, scripted | {"checkpoint.grace": 14}) as run:
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert run.events("run_ended") and not run.events("checkpoint_saved")


@pytest.mark.exhaustive
async def test_a_run_gives_up_a_frozen_learner_by_itself_and_resumes(joined, tmp_path, scripted):
    async with run_with_a_frozen_learner(tmp_path, scripted | {"watchdog.silent_after": 10}) as run:
        await eventually(lambda: len(run.events("run_started")) == 2, 180)
        await eventually(lambda: run.stderr.count("step     1/") == 2, 180)
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert "learner 0 has been silent for 10 s" in run.stderr


def test_an_engine_that_fails_to_start_brings_the_end_of_its_log(tmp_path, scripted, joined):
    settings = scripted | {"engine.kind": "tests.support.plugins:FailsInItsCore", "pool.workers": 1}
    run = Run(tmp_path, "eval", settings=settings).finish(1)
    assert "ValueError: no room for a cache" in run.stderr.partition("See root cause above")[2]


def test_a_run_too_large_for_the_cluster_is_an_error_with_both_numbers(joined, tmp_path, scripted):
    run = Run(
        tmp_path, "train", settings=scripted | {"run.device": "cuda", "learner.count": 96, "run.wait_for_nodes": 0}
    ).finish(2)
    assert "needs 96 GPUs" in run.stderr and "but the Ray cluster has " in run.stderr and not run.processes()


def test_an_address_where_no_cluster_answers_is_an_error(tmp_path, scripted):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        env = {"RAY_ADDRESS": f"127.0.0.1:{unanswered.getsockname()[1]}"}
        run = Run(tmp_path, "train", settings=scripted | {"run.wait_for_nodes": 1}, env=env).finish(2)
    assert "no Ray cluster answers at 127.0.0.1" in run.stderr


@pytest.mark.slow
async def test_a_live_run_holds_its_folder_and_listens_on_loopback_only(tmp_path, scripted):
    settings = scripted | {"engine.latency": 600, "learner.count": 2}
    # The tests set this for themselves, and here the run must.
    with Run(tmp_path, "train", settings=settings, program=["env", "-u", LOOPBACK_VARIABLE, SANDLOOP]) as run:
        await eventually(lambda: run.events("sandbox_created"), 180)
        assert "another run is using" in Run(tmp_path, "train", settings=scripted).finish(2).stderr
        pids = {process.pid for process in run.processes()}
        listening = [c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN]
    assert len(listening) > 5 and {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_when_all_rewards_are_zero_the_run_stops_with_the_reason_and_keeps_its_model(joined, tmp_path, scripted):
    settings = {"engine.script": [fenced(SUBMIT)], "grpo.max_idle_steps": 2, "grpo.max_resampling": 1, "run.steps": 50}
    run = Run(tmp_path, "train", settings=scripted | settings).finish(1)
    assert "same reward (last seen: 0)" in run.stderr and (run.dir / "models/step-2/model.safetensors").exists()


@pytest.mark.slow
def test_an_error_in_weight_sync_ends_the_run_and_leaves_no_side_waiting(joined, tmp_path, scripted):
    run = Run(
        tmp_path, "train", settings=scripted | {"engine.kind": "tests.support.plugins:FailsToLoadWeights"}
    ).finish(1)
    assert "No engine is left" in run.stderr and "no space for the weights" in run.stderr and not run.processes()
    assert (run.dir / "models/step-2").is_dir()


@pytest.mark.slow
async def test_a_stalled_run_says_what_it_waits_for_and_dumps_every_actors_stacks(joined, tmp_path, scripted):
    settings = {"engine.latency": 600, "watchdog.stall_after": 3, "watchdog.report_interval": 1}
    with Run(tmp_path, "train", settings=scripted | settings) as run:
        await eventually(
            lambda: run.stderr.partition("s in the rollouts phase. Driver")[2].count("Stacks of env") >= 2, 180
        )
    dumps = run.stderr.partition("s in the rollouts phase. Driver")[2]
    assert "0 of 2 groups ready, 4 running; 16 of 64 slots in use (16 sampling" in dumps
    for expected in (
        "in BatchFeed.next_batch",
        "Stacks of learner 0",
        "Stacks of engine 0",
        "16 asyncio task(s)",
        "in EngineRouter.generate",
    ):
        assert expected in dumps


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FreezesOnce", "HangsOnce"])
def test_a_frozen_or_hung_engine_is_given_up_and_the_run_goes_on(joined, tmp_path, scripted, kind):
    engine = {"engine.kind": f"tests.support.plugins:{kind}", "engine.count": 2, "engine.timeout": 3}
    engine["engine.options"] = {"file": str(tmp_path / "frozen")}
    run = Run(tmp_path, "train", settings=scripted | engine).finish()
    assert len(run.events("engine_lost")) == 1 and not run.processes()
    assert {event["outcome"] for event in run.events("episode_ended")} == {"submitted"}


def test_timeouts_across_unrelated_tasks_at_once_are_excluded_and_not_penalised(joined, tmp_path, scripted):
    settings = {"engine.script": [fenced("sleep 60")], "env.command_timeout": 0.5, "eval.samples": 2}
    result = Run(tmp_path, "eval", "--json", settings=scripted | settings).finish(1).result
    assert (result["excluded"], result["mean_reward"]) == (8, None)


@pytest.mark.slow
def test_a_terminal_gets_the_live_panel(joined, tmp_path, scripted):
    ours, theirs = pty.openpty()
    command = [SANDLOOP, "train", *flags(scripted | {"engine.latency": 0.5, "run.dir": tmp_path / "run"})]
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
        assert b"Trained 3 steps" in process.stdout.read()
    assert b"slots in use" in screen and b"step 3/3" in screen and b"\x1b[2K" in screen


def test_a_ray_that_cannot_start_is_tried_again_and_is_then_an_error_with_the_cause(tmp_path, scripted):
    run = Run(tmp_path, "eval", settings=scripted, env={"RAY_TMPDIR": str(tmp_path / ("long" * 30))}).finish(1)
    assert run.stderr.count("Ray did not start, and is started again") == 3
    assert "error: Ray did not start in 4 tries" in run.stderr and "AF_UNIX path length" in run.stderr
    assert "Traceback" not in run.stderr and not run.processes()
