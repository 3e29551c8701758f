"""A user's function that hangs, exits or crashes costs its own episode, and no other."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandloop.actors.envs.functions.notes import Call, Note, take_notes
from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Assignment, Outcome, Task
from tests.support.episodes import Rig
from tests.support.gateway import call
from tests.support.plugins import STRIKE
from tests.support.processes import eventually, running, unique_sleep

HERE = "tests.support.functions"
TROUBLED = "tests.support.plugins:Troubled"
FORMS = {
    "def": {"kind": "reply", "reward": f"{HERE}:plain"},
    "async def": {"kind": "reply", "reward": f"{HERE}:asynchronous"},
    "with sandbox": {"kind": "reply", "reward": f"{HERE}:with_sandbox"},
    "tool": {"kind": f"{HERE}:Tools"},
    "rollout": {"kind": f"{HERE}:rollout"},
}


def rig(settings, script=None, backend="none", **env):
    settings = settings | env
    return Rig(backend, script or [call("act")], kind=settings.pop("kind"), env=settings)


def start(worker, does=None, **data):
    task = Task(does or "sound", "reply", ({"role": "user", "content": "Go."},), data={"does": does, **data})
    return asyncio.ensure_future(worker.run_episode(task, Assignment(os.urandom(8).hex(), "group")))


def pids(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


@pytest.mark.parametrize("form", ["def", "tool"])
async def test_64_calls_run_at_once_beside_hung_ones(form):
    async with rig(FORMS[form]).worker() as worker:
        hung = [start(worker, "hang" if form == "def" else "hang on a thread") for _ in range(40)]
        episodes = await asyncio.gather(*(start(worker, "meet") for _ in range(64)))
        assert [episode.reward for episode in episodes] == [1] * 64
        assert not any(episode.done() for episode in hung)


@pytest.mark.parametrize("form", ["def", "async def", "with sandbox", "tool"])
async def test_a_hung_call_ends_at_its_deadline_and_gets_no_reward(form):
    async with rig(FORMS[form], grader_timeout=1, command_timeout=1).worker() as worker:
        episode = await start(worker, "hang")
    assert (episode.outcome, episode.reward) == (Outcome.DEADLINE, None)
    assert HERE in episode.detail and "did not return within 1 s" in episode.detail


async def test_a_tool_is_not_charged_for_its_sandboxs_time():
    async with rig(FORMS["tool"], backend="auto", command_timeout=2).worker() as worker:
        assert (await start(worker, command="sleep 3")).reward == 1


@pytest.mark.slow
async def test_nor_is_it_in_the_trials_that_convict_a_policy_of_killing_its_sandbox(bubblewrap):
    env = {"command_timeout": 2}
    sandbox = {"options": {"signal": "SIGKILL", "times": 99}}
    lethal = Rig(TROUBLED, [call("act")], kind=f"{HERE}:SlowTools", env=env, sandbox=sandbox)
    lethal.death_rate = 1e-9
    async with lethal.worker() as worker:
        episode = await start(worker, command=STRIKE)
    assert (episode.outcome, episode.reward) == (Outcome.KILLED_SANDBOX, 0)


@pytest.mark.parametrize("form", FORMS)
async def test_what_would_end_the_event_loop_ends_one_episode(form):
    faults = ["exit", "cancel", "interrupt"] + ([] if form == "def" else ["cancel itself", "exit in a task"])
    async with rig(FORMS[form]).worker() as worker:
        sound, *failed = await asyncio.gather(*(start(worker, does) for does in [None, *faults]))
        assert sound.reward == (await start(worker)).reward == 1
    assert {(episode.outcome, episode.reward) for episode in failed} == {(Outcome.INTERNAL_ERROR, None)}
    assert "SystemExit(3) at " in failed[0].detail and "support/functions.py line" in failed[0].detail
    assert "CancelledError" in failed[1].detail


@pytest.mark.parametrize("form", ["async def", "rollout"])
async def test_a_library_that_looks_into_the_tasks_that_it_starts_works(form):
    async with rig(FORMS[form]).worker() as worker:
        episode = await start(worker, "cancel with anyio")
    assert (episode.reward, episode.detail) == (1, "")


@pytest.mark.parametrize(("does", "words"), [("os._exit", "exit status 7"), ("segfault", "Segmentation fault")])
async def test_a_reward_that_ends_its_process_is_named_and_its_neighbours_are_graded(does, words, tmp_path):
    started = tmp_path / "started"
    async with rig(FORMS["def"]).worker() as worker:
        neighbours = [start(worker, started=started, until=tmp_path / "go") for _ in range(2)]
        await eventually(lambda: len(pids(started)) == 2)
        culprit = await start(worker, does)
        (tmp_path / "go").touch()
        assert [episode.reward for episode in await asyncio.gather(*neighbours)] == [1, 1]
    assert (culprit.outcome, culprit.reward) == (Outcome.TASK_BROKEN, None)
    assert culprit.detail == f"env.reward ({HERE}:plain) ends its process on the task {does}: {words}"


async def test_a_reward_that_holds_the_gil_does_not_hold_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sandloop.actors.envs.functions.processes._PATIENCE", 2)
    started = tmp_path / "started"
    async with rig(FORMS["def"]).worker() as worker:
        neighbour = start(worker, started=started, until=tmp_path / "go")
        await eventually(lambda: pids(started))
        culprit = start(worker, "regex", started=started)
        await eventually(lambda: len(pids(started)) == 4)
        (tmp_path / "go").touch()
        assert (await neighbour).reward == (await start(worker)).reward == 1
        assert not culprit.done()
        culprit.cancel()
        await eventually(lambda: sum(map(psutil.pid_exists, set(pids(started)))) == 1)  # The neighbour's, now idle.


async def test_a_reward_whose_process_is_killed_is_asked_again(tmp_path):
    started = tmp_path / "started"
    async with rig(FORMS["def"]).worker() as worker:
        episode = start(worker, started=started, until=tmp_path / "go")
        for kills in (1, 2):
            await eventually(lambda kills=kills: len(pids(started)) == kills)
            os.kill(pids(started)[-1], signal.SIGKILL)
        (tmp_path / "go").touch()
        assert (await episode).reward == 1


async def test_a_workers_notes_name_the_episode_whose_code_is_running_and_none_that_waits(tmp_path):
    started = tmp_path / "started"
    async with rig(FORMS["tool"]).worker() as worker:
        waiting = start(worker, after=tmp_path / "go")
        busy = start(worker, "work on a thread", started=started, until=tmp_path / "go")
        await eventually(lambda: pids(started))
        notes = take_notes(await worker.notes_path())
        (tmp_path / "go").touch()
        await asyncio.gather(waiting, busy)
    assert notes == [Note(Call(f"{HERE}:Tools.act", "work on a thread"), busy.result().id, on_the_loop=False)]


async def test_all_calls_share_the_state_of_the_rewards_module():
    async with rig({"kind": "reply", "reward": f"{HERE}:counts"}).worker() as worker:
        assert [(await start(worker)).reward for _ in range(3)] == [1, 2, 3]


def test_a_module_that_exits_when_it_is_imported_is_named_before_the_run(tmp_path, monkeypatch):
    (tmp_path / "leaves.py").write_text("raise SystemExit(4)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BadInputError, match="reward: importing leaves:reward ended its process"):
        LoadedEnvironment(EnvSettings(kind="reply", reward="leaves:reward"))


async def test_a_rewards_processes_end_when_their_worker_is_killed(tmp_path):
    command = unique_sleep()
    program = f"""
import asyncio
from sandloop.actors.envs.functions.notes import Call
from sandloop.actors.envs.functions.processes import RewardProcesses
from sandloop.actors.records import Task
task = Task("t", "reply", (), data={{"does": "spawn", "command": {command!r}}})
asyncio.run(RewardProcesses("{HERE}:plain", 600).call(Call("f", "t"), {{"task": task}}, 600))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        try:
            await eventually(lambda: running(command), 180)
            family = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    assert len(family) >= 2
    await eventually(lambda: all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in family))


@pytest.mark.parametrize(
    ("settings", "endless"),
    [
        ({"kind": "reply", "reward": f"{HERE}:verifies"}, "9^{9^{9^9}}"),
        ({"kind": "reply", "reward": f"{HERE}:verifies_asynchronously"}, "9^{9^{9^9}}"),
        ({"kind": "reply", "reward": f"{HERE}:verifies_with_sandbox"}, r"\sum_{k=1}^{10^9} \sin(k^2)"),
        ({"kind": f"{HERE}:Verifies"}, r"\sum_{k=1}^{10^9} \sin(k^2)"),
    ],
    ids=["def", "async def", "with sandbox", "Environment"],
)
def test_math_verify_and_its_time_limit_work_off_the_main_thread_as_in_a_ray_actor(settings, endless):
    async def rewards():
        async with rig(settings, [r"It is $\frac{1}{2}$."]).worker() as worker:
            return [
                (await start(worker, answer="$0.5$")).reward,
                (await start(worker, answer="$2$")).reward,
                (await start(worker, answer=f"${endless}$", limit=1)).reward,
            ]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, rewards()).result() == [1, 0, 0]
