"""When a sandbox counts as lost, in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from sandloop.actors.errors import SandboxLostError
from sandloop.actors.leases import watcher
from sandloop.actors.leases.lease import Lease
from sandloop.actors.leases.usage import Usage
from tests.support.virtual_time import VirtualTimeLoop

NEVER = 1e9


@pytest.fixture
def watch(monkeypatch):
    """With a `probe_timeout` of 10 s. Returns when the wait ended, whether in a loss, and when there was suspicion."""

    def watch(call, probe, load=1, timeout=1000):
        monkeypatch.setattr(watcher, "machine_load", lambda: load)
        suspected = []

        async def wait():
            now = asyncio.get_running_loop().time
            lease = Lease(SimpleNamespace(probe=probe), Usage(now), "")
            watching = watcher.Watcher(lease, 10, lambda is_suspect: is_suspect and suspected.append(now()))
            try:
                await watching.watch(asyncio.sleep(call), timeout)
            except SandboxLostError:
                return round(now()), True, suspected
            return round(now()), False, suspected

        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            return runner.run(wait())

    return watch


def taking(seconds):
    return lambda: asyncio.sleep(seconds)


def test_a_frozen_sandbox_is_suspected_after_two_seconds_of_its_probe_and_lost_after_ten(watch):
    assert watch(NEVER, taking(NEVER)) == (3 + 10, True, [3 + 2])


def test_a_sandbox_whose_every_probe_is_slow_is_suspected_only_once(watch):
    assert watch(100, taking(5)) == (100, False, [3 + 2])


def test_a_call_that_ends_does_not_wait_for_its_probe(watch):
    assert watch(4, taking(NEVER)) == (4, False, [])


def test_on_a_saturated_machine_a_slow_probe_is_no_evidence_but_a_frozen_sandbox_is_still_found(watch):
    assert watch(300, taking(90), load=50) == (300, False, [])
    ended, is_lost, suspected = watch(NEVER, taking(NEVER), load=5000)
    assert (ended, is_lost, suspected) == (pytest.approx(3 + 120, abs=1), True, [])


def test_a_late_loop_is_no_evidence(watch):
    async def answered_while_the_loop_is_held_up():
        for _hop in range(8):
            asyncio.get_running_loop()._selector.now += 15
            await asyncio.sleep(0)

    _, is_lost, suspected = watch(500, answered_while_the_loop_is_held_up)
    assert not is_lost and not suspected


def test_a_lost_call_is_given_up_a_minute_past_its_timeout_or_later_on_a_saturated_machine(watch):
    ended, is_lost, _ = watch(NEVER, taking(0), timeout=100)
    assert is_lost and 160 <= ended <= 170
    assert watch(400, taking(0), timeout=100, load=50) == (400, False, [])


def test_the_load_is_the_tasks_that_want_a_core(monkeypatch, tmp_path):
    assert watcher.machine_load() > 0  # This process is running.
    (tmp_path / "loadavg").write_text("3.00 1.00 0.50 120/9000 4242\n")
    monkeypatch.setattr(watcher, "open", lambda _: (tmp_path / "loadavg").open(), raising=False)
    monkeypatch.setattr(watcher.os, "sched_getaffinity", lambda _: {0, 1})
    assert watcher.machine_load() == 60
