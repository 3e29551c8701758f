"""Real sandboxes, killed in mid-episode."""

import asyncio
import shutil

import numpy as np
import pytest

from sandloop.actors.records import Assignment, File, Outcome
from sandloop.actors.sandboxes.local.base import LocalSandbox
from tests.support.episodes import Rig
from tests.support.plugins import STRIKE
from tests.support.processes import eventually, running, unique_sleep
from tests.support.services.fixtures import on
from tests.support.tasks import SUBMIT, fenced, terminal_task

TROUBLED = "tests.support.plugins:Troubled"
pytestmark = pytest.mark.usefixtures("bubblewrap")


def struck(*commands, env=(), sandbox=(), **options):
    script = [fenced(command) for command in (*commands, SUBMIT)]
    return Rig(TROUBLED, script, env=env, sandbox={"options": {"signal": "SIGKILL"} | options} | dict(sandbox))


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("trigger", ["ln -s /workspace", STRIKE, "reward.json"], ids=["set-up", "command", "grading"])
async def test_a_recovered_episode_has_the_tokens_and_the_reward_of_one_that_was_never_struck(signal, trigger):
    commands = [
        "mkdir d; cd d; export N=4; cat nothing",
        "printf $N >> ../answer",
        f"{STRIKE}; echo 2 >> ../answer; pwd",
    ]
    calm = await struck(*commands, times=0).run(terminal_task())
    rig = struck(*commands, signal=signal, trigger=trigger, sandbox={"probe_timeout": 1})
    episode = await rig.run(terminal_task())
    assert (episode.reward, episode.deaths, episode.recoveries, episode.restarts) == (1, 1, 1, 0)
    assert episode.turns == calm.turns and np.array_equal(episode.segments[0].token_ids, calm.segments[0].token_ids)
    assert rig.count("sandbox_created") == rig.count("sandbox_destroyed") == 2


@pytest.mark.parametrize(
    "command",
    [
        "head -c 9 /dev/urandom > data",
        "head -c 9 /dev/urandom > ~/.data",
        "echo $RANDOM$RANDOM$RANDOM",
        "touch name-$RANDOM$RANDOM$RANDOM.log",
        "ln -s $RANDOM$RANDOM$RANDOM link",
        "for n in $(seq 40); do : > $n; chmod 6$((RANDOM % 8))0 $n; done",
        "for n in seed-*; do ((RANDOM % 2)) && rm $n; done; true",
        "for n in seed-*; do touch -r $n /tmp/t; echo $((RANDOM % 10)) > $n; touch -r /tmp/t $n; done",
        "mkdir -p r/.git/refs/heads; echo $RANDOM$RANDOM$RANDOM > r/.git/refs/heads/main",
        "head -c 9 /dev/urandom > data; sleep 60",
        "head -c 9 /dev/urandom > data; rm -f ~/.sandloop-*",
    ],
)
async def test_a_replay_that_comes_out_differently_restarts_the_episode_and_never_continues_it(command):
    rig = struck(command, "printf 4 >> answer", f"{STRIKE}; echo 2 >> answer", env={"command_timeout": 2})
    episode = await rig.run(terminal_task(files={f"seeds/seed-{n}": "0\n" for n in range(40)}))
    assert (episode.reward, episode.recoveries, episode.restarts, len(episode.turns)) == (1, 0, 1, 4)
    assert len(episode.segments) == 1 and sum(m["role"] == "assistant" for m in episode.segments[0].messages) == 4
    assert [STRIKE in e["last_command"] for e in rig.events if e["event"] == "episode_restarted"] == [True]


@pytest.mark.parametrize(
    "commands",
    [
        ["date; time sleep 0.05; ls -l --full-time /usr/bin/env; touch f; ls -l f", "python3 -c 'print(object())'"],
        ["git init -q .; echo a > a; git add a", "git -c user.name=n -c user.email=e commit -m first; git log"],
        ["python3 -m http.server 8123 > server.log 2>&1 & echo $! > server.pid", "sleep 1; : </dev/tcp/127.0.0.1/8123"],
        ["echo a > a; tar czf a.tgz a; mkdir .cache; date +%N > .cache/x", "sleep 60", "seq 900000", "kill -9 $$"],
        ["echo one > /dev/stderr; echo two > /dev/stderr; printf '\\0\\xff'; exit 3", "cat <<E\n$HOME 'a'\nE\nnope"],
    ],
    ids=["times", "git", "a server", "archives, caches, timeouts and floods", "streams"],
)
async def test_an_awkward_episode_is_recovered(commands):
    if "git" in commands[0] and not shutil.which("git", path="/usr/bin"):
        pytest.skip("git is not installed")
    episode = await struck(*commands, f"{STRIKE}; echo 42 > answer", env={"command_timeout": 3}).run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts) == (1, 1, 0), episode.turns


async def test_a_server_gets_the_time_to_come_up_that_it_had_before_the_death():
    rig = struck("(sleep 2; python3 -m http.server 8123) &>/dev/null &", trigger=SUBMIT)
    generate = rig.engine.generate

    async def think_before_submitting(request):
        await asyncio.sleep(4 * request.turn)
        return await generate(request)

    rig.engines = {0: think_before_submitting}
    episode = await rig.run(
        terminal_task(': </dev/tcp/127.0.0.1/8123; echo $((!$?)) > "$SANDLOOP_VERIFIER/reward.txt"')
    )
    assert (episode.reward, episode.recoveries) == (1, 1)


async def test_a_command_has_a_shell_of_its_own():
    episode = await struck("kill $$; echo after", times=0).run(terminal_task())
    assert episode.turns[0].observation == "(no output)\n(exit_code=143)"


async def test_the_time_of_a_recovery_is_not_the_agents():
    rig = struck(f"{STRIKE}; echo 42 > answer", sandbox={"faults": {"create_latency": 3}})
    episode = await rig.run(terminal_task(time_limit=2.5))
    assert (episode.outcome, episode.recoveries) == (Outcome.SUBMITTED, 1)


async def test_after_its_restart_an_episode_is_excluded():
    rig = struck(STRIKE, times=99)
    rig.death_rate = 0.3
    episode = await rig.run(terminal_task())
    assert (episode.outcome, episode.reward, episode.restarts) == (Outcome.SANDBOX_LOST, None, 1)


@pytest.mark.parametrize("before", ["true", "echo $RANDOM$RANDOM"])
async def test_neither_recovery_nor_a_restart_spares_a_policy_that_kills_its_sandbox(before):
    episode = await struck("echo 42 > answer", before, STRIKE, times=99).run(terminal_task())
    assert (episode.outcome, episode.reward, episode.restarts) == (Outcome.KILLED_SANDBOX, 0, 0)


async def test_with_replay_off_nothing_is_run_twice_but_by_a_restart():
    rig = struck("echo 42 > answer", STRIKE, env={"replay": False})
    episode = await rig.run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts, rig.count("sandbox_created")) == (1, 0, 1, 2)


@on("nono", "docker", "aio")
async def test_other_backends_recover_too(service):
    wait = f"timeout 4 {(sleep := unique_sleep())}; echo 2 >> answer"
    rig = Rig("", [*map(fenced, ["printf 4 > answer; ls", wait, SUBMIT])], sandbox=service.settings)
    async with rig.worker() as worker:
        running_episode = asyncio.create_task(worker.run_episode(terminal_task(), Assignment("e", "g")))
        await eventually(lambda: running(sleep))
        await rig.kill_sandbox(worker)
        episode = await running_episode
    assert (episode.reward, episode.recoveries, episode.restarts) == (1, 1, 0) and not service.remains(rig.run_id)


async def prepares_and_then_grades(task, sandbox, generate):
    grader = await sandbox.grader()
    await grader.run("echo 0.5 > /tests/prepared", timeout=30)
    return float((await grader.run(f"{STRIKE} >/dev/null; cat /tests/prepared", timeout=30)).text)


async def test_a_graders_silent_command_is_repeated_in_the_new_sandbox(bubblewrap):
    kind = "tests.actors.recovery.test_recovery:prepares_and_then_grades"
    rig = Rig("tests.support.plugins:Troubled", [], kind=kind, sandbox={"options": {"signal": "SIGKILL"}})
    episode = await rig.run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts) == (0.5, 1, 0)


async def uploads_and_reads(task, sandbox, generate):
    await sandbox.run("true", timeout=30)
    await sandbox.upload({"given": File(b"1")})
    return float((await sandbox.run("cat given", timeout=30)).stdout == b"1")


async def test_an_upload_whose_answer_comes_after_the_death_is_replayed(monkeypatch):
    async def upload_and_die(sandbox, files):
        monkeypatch.undo()
        await sandbox.upload(files)
        await sandbox.destroy()
        await asyncio.sleep(0.1)

    monkeypatch.setattr(LocalSandbox, "upload", upload_and_die)
    episode = await Rig("bubblewrap", ["a"], kind=f"{__name__}:uploads_and_reads").run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts) == (1, 1, 0)
