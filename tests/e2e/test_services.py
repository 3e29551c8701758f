"""Whole runs on the real Podman and the real OpenSandbox server."""

import asyncio
import signal

import psutil
import pytest
from aiohttp import web

from tests.support.processes import eventually, kill_at_once, running, unique_sleep
from tests.support.runs import Run, RunFolder
from tests.support.services.fixtures import flags_of, on
from tests.support.tasks import SUBMIT, fenced, write_task_folders

SECRETS = {"DOCKERHUB_USERNAME": "hub-user", "DOCKER_PAT": "dckr_pat_do-not-tell", "WANDB_API_KEY": "do-not-tell" * 4}


def events(run, name):
    """An evaluation has a folder of its own."""
    return RunFolder(next(run.dir.glob("evals/*"), run.dir)).events(name)


def run_id(run):
    return events(run, "run_started")[-1]["run_id"]


def holding_sandboxes(folder, count, command, settings):
    """An evaluation, which has a training run's pool and workers but needs no learner."""
    folder.mkdir(exist_ok=True)
    usual = {"tasks.path": write_task_folders(folder / "tasks", count=count), "pool.size": count}
    usual |= {"engine.kind": "scripted", "engine.script": [fenced(command)], "env.command_timeout": 900}
    return Run(folder, "eval", settings=usual | settings)


def kill_with_all_workers(run):
    kill_at_once(run.processes())
    run.process.wait()


@pytest.mark.parametrize(
    "backend_name",
    [pytest.param("opensandbox", marks=pytest.mark.slow), pytest.param("docker", marks=pytest.mark.exhaustive)],
)
def test_a_training_run_gets_true_rewards_leaks_nothing_and_tells_no_secret(tmp_path, scripted, service):
    refusals = iter(range(2))

    async def quote_the_request(request, kind, forward):
        if kind != "create" or next(refusals, None) is None:
            return await forward()
        return web.Response(status=500, text=f"{dict(request.headers)} {(await request.json())['image']}")

    service.meddle = quote_the_request
    script = [fenced("env; cat /proc/1/environ"), *scripted["engine.script"]]
    more = {"engine.script": script, "run.steps": 2, "eval.every": 0, "wandb.enabled": True, "pool.size": 8}
    run = Run(tmp_path, "train", settings=scripted | more | flags_of(service, usd_per_hour=1), env=SECRETS).finish()
    episodes = run.episodes("step-*")
    assert len(episodes) == 16 and all(row["reward"] == ("42" in row["turns"][1]["command"]) for row in episodes)
    assert run.metrics[-1]["optim/grad_norm"] > 0 and not service.remains(run_id(run))
    assert run.metrics[-1]["cost/usd"] == pytest.approx(run.metrics[-1]["cost/sandbox_hours"]) != 0
    # On a busy machine Podman 4.3 now and then fails to mount a new container. The run tries that create again.
    quoted = [event["error"] for event in run.events("create_failed") if "mounting storage" not in event["error"]]
    assert len(quoted) == 2 * (service.settings["backend"] == "opensandbox")
    assert all("<DOCKER_PAT>" in error and "<OPEN_SANDBOX_API_KEY>" in error for error in quoted)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files) and "PATH=" in episodes[0]["turns"][0]["observation"]
    assert not [path for path in files if b"do-not-tell" in path.read_bytes()]
    assert "do-not-tell" not in str(run.episodes("*"))


@pytest.mark.slow
@on("docker", "opensandbox")
async def test_no_sandbox_outlives_its_lease_after_kill_9_of_the_driver_and_all_workers(tmp_path, service):
    lease, sleep = 8, unique_sleep()
    with holding_sandboxes(tmp_path, 4, sleep, flags_of(service, lease=lease) | {"pool.workers": 2}) as run:
        await eventually(lambda: len(running(sleep)) == 4, 180)
        await asyncio.sleep(lease + 1)
        assert len(running(sleep)) == 4
        kill_with_all_workers(run)
    assert running(sleep)
    # Nothing is left to end them but the lease, and the default one would outlast this wait.
    await eventually(lambda: not running(sleep), 4 * lease)
    await eventually(lambda: not service.remains(run_id(run)))


@pytest.mark.slow
@on("opensandbox")
async def test_a_run_sweeps_its_earlier_attempt_and_its_own_but_never_another_run_of_its_app(
    tmp_path, scripted, service
):
    sleeps, (ours, theirs) = [unique_sleep() for _ in range(3)], (tmp_path / "ours", tmp_path / "theirs")
    common = scripted | flags_of(service) | {"pool.size": 2, "env.command_timeout": 900}

    def start(folder, sleep):
        folder.mkdir(exist_ok=True)
        return Run(folder, "train", settings=common | {"engine.script": [fenced(sleep)]})

    with holding_sandboxes(theirs, 2, sleeps[0], flags_of(service)) as other, start(ours, sleeps[1]) as first:
        await eventually(lambda: len(running(sleeps[0])) == len(running(sleeps[1])) == 2, 180)
        kill_with_all_workers(first)
        left, mark = service.remains(run_id(first)), run_id(first)
        with start(ours, sleeps[2]) as second:
            await eventually(lambda: len(running(sleeps[2])) == 2, 180)
            assert not running(sleeps[1]) and run_id(second) == mark
            second.process.terminate()
            second.finish(128 + signal.SIGTERM)
        assert sorted(second.events("sandboxes_swept")[0]["sandbox_ids"]) == left and len(left) == 2
        assert not service.remains(mark) and len(running(sleeps[0])) == 2
    assert not service.remains(run_id(other))


@pytest.mark.slow
@on("docker")
async def test_the_driver_sweeps_at_exit_for_a_worker_that_is_dead(tmp_path, service):
    with holding_sandboxes(tmp_path, 2, sleep := unique_sleep(), flags_of(service)) as run:
        await eventually(lambda: len(running(sleep)) == 2 and events(run, "worker_started"), 180)
        psutil.Process(events(run, "worker_started")[0]["pid"]).kill()
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert not service.remains(run_id(run))


@pytest.mark.slow
def test_at_the_budget_the_run_stops_in_good_order_and_says_why(joined, tmp_path, scripted):
    script = [scripted["engine.script"][0], fenced(f"sleep 1; {SUBMIT}")]
    more = {"engine.script": script, "run.steps": 1000, "eval.every": 0, "pool.size": 8}
    # A dollar a sandbox-second.
    run = Run(tmp_path, "train", settings=scripted | more | {"sandbox.budget_usd": 80, "sandbox.usd_per_hour": 3600})
    assert "The budget is spent" in run.finish(1).stderr and "sandbox.budget_usd is 80" in run.stderr
    assert (run.dir / f"models/step-{run.metrics[-1]['training_step']}").is_dir() and not run.processes()
    lives = run.events("sandbox_created") + run.events("sandbox_destroyed")
    assert len(run.events("sandbox_created")) == len(run.events("sandbox_destroyed"))
    assert 70 < sum(event["seconds"] for event in lives) < 110
