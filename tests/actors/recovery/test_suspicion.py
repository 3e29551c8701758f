"""Recovery that begins before a call has met the death, on real sandboxes. Each test waits for events, not for time."""

import asyncio
import signal

import pytest

from sandloop.actors.errors import ServiceFullError
from sandloop.actors.leases import watcher
from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from tests.support.episodes import Rig
from tests.support.processes import eventually, processes_of_sandboxes, signal_sandboxes
from tests.support.tasks import SUBMIT, fenced, terminal_task

pytestmark = pytest.mark.usefixtures("bubblewrap")
FIRST = "printf 4 >> answer"
SECOND = "echo 2 >> answer"


class Observed(Bubblewrap):
    """Real sandboxes, whose commands are noted. A test sets what happens before each create, command and destroy."""

    made = ran = before_create = before_run = before_destroy = None

    async def create(self, spec):
        await Observed.before_create()
        sandbox = await super().create(spec)
        number = len(self.made)
        self.made.append(sandbox)
        run, destroy = sandbox.run, sandbox.destroy

        async def noted_run(command, **options):
            await Observed.before_run(number, command)
            result = await run(command, **options)
            self.ran.append((number, command))
            return result

        async def held_destroy():
            await Observed.before_destroy(number)
            await destroy()

        sandbox.run, sandbox.destroy = noted_run, held_destroy
        return sandbox


class Unconnected(Observed):
    """As on a service: only a call or a renewal shows a death."""

    async def create(self, spec):
        sandbox = await super().create(spec)
        sandbox.wait_closed = asyncio.Event().wait
        return sandbox


@pytest.fixture(autouse=True)
def observed(monkeypatch):
    async def nothing(*_):
        pass

    monkeypatch.setattr(watcher, "machine_load", lambda: 0)
    monkeypatch.setattr(watcher, "_FIRST_PROBE", 0.05)
    for name in ("made", "ran"):
        monkeypatch.setattr(Observed, name, [])
    for name in ("before_create", "before_run", "before_destroy"):
        monkeypatch.setattr(Observed, name, nothing)


def rig_for(backend="Observed", commands=(FIRST, SECOND, SUBMIT), env=(), **sandbox):
    return Rig(f"{__name__}:{backend}", [*map(fenced, commands)], env=env, sandbox=sandbox)


def while_thinking(rig, turn, happening):
    async def generate(request):
        if request.turn == turn:
            await happening()
        return await rig.engine.generate(request)

    rig.engines = {0: generate}
    return rig


def send(number, sign):
    signal_sandboxes(Observed.made[number].id, sign)


def has_run(number, text=""):
    return any(at == number and text in command for at, command in Observed.ran)


def counts(episode):
    return episode.reward, episode.deaths, episode.recoveries, episode.restarts


def stopped_until(condition, numbers=(0,)):
    """Those sandboxes stand still from their second command on, until the condition holds."""
    wakers = []

    async def wake(number):
        await eventually(condition, 20)
        send(number, signal.SIGCONT)

    async def stop(number, command):
        if number in numbers and SECOND in command:
            send(number, signal.SIGSTOP)
            wakers.append(asyncio.create_task(wake(number)))

    Observed.before_run = stop


@pytest.mark.parametrize(("backend", "lease"), [("Unconnected", 3), ("Observed", 900)], ids=["renewal", "connection"])
async def test_a_death_during_the_thinking_is_made_good_before_the_reply_and_before_the_destroy(backend, lease):
    async def die():
        send(0, signal.SIGKILL)
        await eventually(lambda: has_run(1, FIRST), 20)

    Observed.before_destroy = lambda number: eventually(lambda: has_run(1, SUBMIT))
    rig = while_thinking(rig_for(backend, lease=lease), 1, die)
    assert counts(await rig.run(terminal_task())) == (1, 1, 1, 0)
    assert rig.count("sandbox_created") == rig.count("sandbox_destroyed") == 2


async def test_a_successor_that_dies_during_the_same_thinking_costs_no_restart():
    async def die_twice():
        send(0, signal.SIGKILL)
        await eventually(lambda: has_run(1, FIRST), 20)
        send(1, signal.SIGKILL)

    episode = await while_thinking(rig_for(), 1, die_twice).run(terminal_task())
    assert (episode.reward, episode.deaths, episode.restarts) == (1, 2, 0)


async def test_a_replay_during_the_thinking_is_checked_like_any_other():
    async def die_once():
        if len(Observed.made) == 1:
            send(0, signal.SIGKILL)
            await eventually(lambda: has_run(1, FIRST), 20)

    rig = rig_for(commands=(f"{FIRST}; head -c 9 /dev/urandom > data", SECOND, SUBMIT))
    assert counts(await while_thinking(rig, 1, die_once).run(terminal_task())) == (1, 1, 0, 1)


async def test_a_death_that_no_call_meets_does_not_spare_a_policy_its_lowest_reward():
    async def die():
        send(0, signal.SIGKILL)
        await eventually(lambda: not processes_of_sandboxes(Observed.made[0].id) and len(Observed.made) == 2, 20)

    env = {"max_turns": 2, "grade_at_limit": False}
    rig = Rig(f"{__name__}:Observed", [fenced("echo $RANDOM$RANDOM"), "No command."], env=env)
    assert counts(await while_thinking(rig, 1, die).run(terminal_task())) == (0, 0, 0, 0)


async def test_a_sandbox_that_its_own_limit_ends_during_the_thinking_gets_no_successor():
    async def until_it_has_ended():
        await eventually(lambda: not processes_of_sandboxes(Observed.made[0].id), 20)

    hog = "(sleep 0.5; python3 -c 'import time; x = b\"x\" * (70 << 20); time.sleep(60)') &>/dev/null &"
    rig = while_thinking(rig_for(commands=(f"{hog} {hog}", SUBMIT), memory="128MB"), 1, until_it_has_ended)
    episode = await rig.run(terminal_task())
    assert (episode.outcome, counts(episode), len(Observed.made)) == (Outcome.MEMORY_LIMIT, (0, 0, 0, 0), 1)


async def test_a_frozen_sandboxs_successor_is_made_before_it_is_lost_and_replays_only_after_it_is_destroyed():
    seen = []

    async def freeze(number, command):
        if number == 0 and SECOND in command:
            send(0, signal.SIGSTOP)
        if number == 1 and FIRST in command:
            seen.append(processes_of_sandboxes(Observed.made[0].id))

    Observed.before_run = freeze
    rig = rig_for(probe_timeout=2)
    assert counts(await rig.run(terminal_task())) == (1, 1, 1, 0)
    order = [event["event"] for event in rig.events if event["event"].startswith("sandbox_")]
    assert order[:4] == ["sandbox_created", "sandbox_suspected", "sandbox_created", "sandbox_died"]
    assert seen == [[]] and len(Observed.made) == 2


@pytest.mark.parametrize("is_created", [True, False], ids=["after the create", "during the create"])
async def test_a_false_suspicion_runs_nothing_counts_no_death_and_is_in_the_books(is_created):
    asked = []

    async def create():
        asked.append(True)
        if len(asked) == 2 and not is_created:
            await eventually(lambda: has_run(0, SECOND))

    async def until_the_spare_has_gone():
        await eventually(lambda: len(Observed.made) == 2 and not processes_of_sandboxes(Observed.made[1].id), 20)

    Observed.before_create = create
    stopped_until(lambda: len(Observed.made if is_created else asked) == 2)
    rig = while_thinking(rig_for(probe_timeout=3), 2, until_the_spare_has_gone)
    assert counts(await rig.run(terminal_task())) == (1, 0, 0, 0) and not has_run(1)
    for kind in ("sandbox_created", "sandbox_destroyed"):
        assert {event["sandbox_id"] for event in rig.events if event["event"] == kind} == {s.id for s in Observed.made}


async def run_all(rig, count, suspicions):
    async with rig.worker() as worker:
        emit = worker._supplier.emit
        worker._supplier.emit = lambda event, **fields: (
            suspicions.extend([fields] * (event == "sandbox_suspected")),
            emit(event, **fields),
        )
        runs = [worker.run_episode(terminal_task(), Assignment(str(number), "group")) for number in range(count)]
        return await asyncio.wait_for(asyncio.gather(*runs), 60)


async def test_many_suspects_at_once_get_one_spare_between_them():
    suspicions = []
    stopped_until(lambda: len(suspicions) == 4, numbers=range(4))
    episodes = await run_all(rig := rig_for(probe_timeout=4), 4, suspicions)
    assert {counts(episode) for episode in episodes} == {(1, 0, 0, 0)}
    assert [suspicion["spare"] for suspicion in suspicions] == [True, False, False, False]
    assert len(Observed.made) <= 5 and not processes_of_sandboxes(rig.run_id)


async def test_a_service_that_was_lately_full_is_asked_for_no_spare():
    refusals = [ServiceFullError("full")]
    suspicions = []

    async def refuse_once():
        if refusals:
            raise refusals.pop()

    Observed.before_create = refuse_once
    stopped_until(lambda: suspicions)
    (episode,) = await run_all(rig_for(probe_timeout=3), 1, suspicions)
    assert (counts(episode), len(Observed.made)) == ((1, 0, 0, 0), 1)


async def test_a_spare_that_is_refused_gets_the_place_of_the_sandbox_that_it_replaces():
    async def freeze(number, command):
        if number == 0 and SECOND in command:
            send(0, signal.SIGSTOP)

    Observed.before_run = freeze
    rig = rig_for(probe_timeout=1, faults={"capacity": 1})
    episode = await asyncio.wait_for(rig.run(terminal_task()), 60)
    assert (episode.outcome, counts(episode)) == (Outcome.SUBMITTED, (1, 1, 1, 0)) and rig.count("service_full")
