"""Outages and delays around an agent that owns its loop are not the policy's fault, and give it no way out."""

import asyncio
import contextlib
import socket
import time

import pytest

from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from tests.actors.envs.test_agent import SOLVE, rig
from tests.support.agents import small_agent
from tests.support.gateway import call
from tests.support.tasks import terminal_task

pytestmark = pytest.mark.usefixtures("bubblewrap")


class Remote(Bubblewrap):
    """Real sandboxes, far away. `drop`: the connections to the gateway, by number, that break. `late`: each result."""

    connections = 0

    async def create(self, spec):
        sandbox = await super().create(spec)
        run, listen = sandbox.run, sandbox.listen

        async def run_with_a_late_result(command, **options):
            result = await run(command, **options)
            if "OPENAI_API_KEY" in (options.get("env") or {}):
                await asyncio.sleep(self.settings.options.get("late", 0))
            return result

        async def listen_and_drop():
            return Dropping(self, (await listen()).detach())

        sandbox.run = run_with_a_late_result
        sandbox.listen = listen_and_drop
        return sandbox


class Dropping(socket.socket):
    def __init__(self, backend, descriptor):
        super().__init__(fileno=descriptor)
        self._backend = backend

    def dup(self):
        return Dropping(self._backend, socket.dup(self.fileno()))

    def accept(self):
        connection, address = super().accept()
        self._backend.connections += 1
        if self._backend.connections in self._backend.settings.options.get("drop", ()):
            with contextlib.closing(connection):
                raise BlockingIOError
        return connection, address


def remote(*script, options, **env):
    return rig(*script, backend=f"{__name__}:Remote", sandbox={"options": options}, **env)


@pytest.mark.parametrize("drop", [[1], [2], [2, 3]], ids=["the first call", "a later call", "the replay too"])
@pytest.mark.parametrize("ending", ["", "; true"], ids=["exits with 1", "exits with 0"])
async def test_an_agent_that_gave_up_in_an_outage_goes_on_with_the_tokens_that_it_had(drop, ending):
    script = call(command="printf 4 > answer"), call(command="echo 2 >> answer"), "Done."
    made = remote(*script, options={"drop": drop}, command=small_agent() + ending)
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward, episode.restarts) == (Outcome.SUBMITTED, 1, 0)
    assert len(episode.segments) == 1 and len(made.tap.requests) == 3
    made.tap.assert_exact(episode.segments)


@pytest.mark.parametrize("when", ["true", "((RANDOM % 2))"], ids=["always", "by chance"])
async def test_a_policy_that_ends_its_own_agent_keeps_its_0_and_all_its_tokens(when):
    made = rig(call(command="echo 41 > answer"), call(command=f"{when} && kill -9 $PPID"), "Done.")
    async with made.worker() as worker:
        episodes = await asyncio.gather(*(worker.run_episode(terminal_task(), Assignment(n, "g")) for n in "abcd"))
    assert [(episode.reward, episode.restarts) for episode in episodes] == [(0, 0)] * 4
    made.tap.assert_exact([segment for episode in episodes for segment in episode.segments])


async def test_an_agent_that_ends_at_a_tool_of_its_own_is_run_again_only_the_first_time():
    made = rig(SOLVE, call("finish", command="kill -9 $PPID"), command=f"{small_agent()}; true")
    async with made.worker() as worker:
        episodes = [await worker.run_episode(terminal_task(), Assignment(name, "g")) for name in "ab"]
    assert [episode.reward for episode in episodes] == [1, 1] and made.count("sandbox_created") == 3


@pytest.mark.parametrize(
    "sandbox", [{"faults": {"exec_latency": 2.5}}, {"options": {"late": 2.5}}], ids=["out", "back"]
)
@pytest.mark.slow
async def test_the_services_latency_is_not_the_agents_time(sandbox):
    made = rig(SOLVE, "Done.", backend=f"{__name__}:Remote", sandbox=sandbox, command_timeout=2, grade_at_limit=False)
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.SUBMITTED, 1)


async def test_a_blocked_worker_is_not_the_agents_time():
    made = rig(call(command="sleep 0.5"), SOLVE, "Done.", command_timeout=2)

    async def block_after_the_first_reply(request):
        if not request.turn:
            asyncio.get_running_loop().call_later(0.2, time.sleep, 3)
        return await made.engine.generate(request)

    made.engines = {0: block_after_the_first_reply}
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.SUBMITTED, 1)
