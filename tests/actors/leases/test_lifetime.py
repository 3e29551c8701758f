"""Episodes that outlive `sandbox.lifetime`, on real sandboxes."""

import asyncio

import pytest

from sandloop.actors.records import Outcome
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from tests.support.agents import small_agent
from tests.support.episodes import Rig
from tests.support.gateway import call, vocabulary_with
from tests.support.plugins import STRIKE
from tests.support.processes import eventually, processes_of_sandboxes
from tests.support.tasks import SUBMIT, fenced, terminal_task

pytestmark = pytest.mark.usefixtures("bubblewrap")
TROUBLED = "tests.support.plugins:Troubled"


class CountsFromTheRequest(Bubblewrap):
    """As on a service: the sandbox ends itself, and has aged by the time that the create returns."""

    async def create(self, spec):
        sandbox = await super().create(spec)
        asyncio.get_running_loop().call_later(self.settings.lifetime, self._end, sandbox)
        await asyncio.sleep(1.5)
        return sandbox

    def _end(self, sandbox):
        self._ending = asyncio.create_task(sandbox.destroy())


class EndedByTheStrike(Bubblewrap):
    async def create(self, spec):
        sandbox = await super().create(spec)
        run = sandbox.run

        async def run_or_end(command, **options):
            if STRIKE in command:
                await sandbox.destroy()
            return await run(command, **options)

        sandbox.run = run_or_end
        return sandbox


ENDS_ITSELF = f"{__name__}:CountsFromTheRequest"
whoever_ends_it = pytest.mark.parametrize(
    ("backend", "lifetime"), [("bubblewrap", 3), (ENDS_ITSELF, 4.5)], ids=["the worker", "the sandbox"]
)


def thinking_until_the_sandbox_is_gone(rig, *turns):
    async def generate(request):
        if request.turn in turns:
            await eventually(lambda: not processes_of_sandboxes(rig.run_id))
        return await rig.engine.generate(request)

    rig.engines = {0: generate}
    return rig


@whoever_ends_it
@pytest.mark.slow
async def test_an_episode_goes_on_in_new_sandboxes_that_count_neither_as_deaths_nor_as_recoveries_spent(
    backend, lifetime
):
    script = [fenced("printf 4 > answer"), fenced("echo 2 >> answer"), fenced(SUBMIT)]
    rig = Rig(backend, script, sandbox={"lifetime": lifetime}, env={"recoveries": 1})
    episode = await thinking_until_the_sandbox_is_gone(rig, 1, 2).run(terminal_task())
    assert (episode.outcome, episode.reward, episode.deaths, episode.restarts) == (Outcome.SUBMITTED, 1, 0, 0)
    assert rig.count("lifetime_reached") >= 2 and not rig.count("sandbox_died")


@whoever_ends_it
@pytest.mark.parametrize("commands", [["sleep 60"], ["sleep 2", "sleep 2"]], ids=["one command", "all together"])
@pytest.mark.slow
async def test_commands_that_outlast_a_lifetime_exclude_the_episode_after_one_more_sandbox(backend, lifetime, commands):
    rig = Rig(backend, [*map(fenced, commands), fenced(SUBMIT)], sandbox={"lifetime": lifetime})
    episode = await rig.run(terminal_task())
    assert (episode.outcome, episode.reward, episode.deaths) == (Outcome.SANDBOX_LOST, None, 0)
    assert "sandbox.lifetime" in episode.detail and rig.count("sandbox_created") == 2


async def test_an_agent_whose_one_command_outlives_two_sandboxes_is_excluded():
    env = {"command": small_agent()}
    script = [call(command="sleep 60")]
    rig = Rig("bubblewrap", script, kind="agent", env=env, sandbox={"lifetime": 2}, vocabulary=vocabulary_with(None))
    episode = await rig.run(terminal_task())
    assert (episode.outcome, episode.reward, rig.count("sandbox_created")) == (Outcome.SANDBOX_LOST, None, 2)


async def test_a_trial_that_outlives_its_sandbox_convicts_nobody():
    sandbox = {"lifetime": 3, "options": {"signal": "SIGKILL"}}
    rig = Rig(TROUBLED, [fenced(f"{STRIKE}; sleep 60")], sandbox=sandbox, env={"recoveries": 0, "restarts": 0})
    episode = await rig.run(terminal_task())
    assert (episode.outcome, episode.reward, episode.deaths) == (Outcome.SANDBOX_LOST, None, 1)


async def test_waiting_out_a_lifetime_does_not_spare_a_policy_that_kills_its_sandbox():
    rig = Rig(f"{__name__}:EndedByTheStrike", [fenced("echo 42 > answer"), fenced(STRIKE)], sandbox={"lifetime": 4})
    episode = await thinking_until_the_sandbox_is_gone(rig, 1).run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.KILLED_SANDBOX, 0), episode.detail
