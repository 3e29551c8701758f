"""What a pause for room in an engine's cache does to an agent that will not wait for it."""

import asyncio
import shlex
from dataclasses import replace

import pytest

from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.worker.env_worker import Control
from tests.support.episodes import Rig
from tests.support.tasks import terminal_task

IMPATIENT = """
import json, os, urllib.request as r
messages = []
for timeout in (None, float(os.environ["PATIENCE"])):
    messages.append({"role": "user", "content": "Go on."})
    body = json.dumps({"model": "m", "messages": messages}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    answer = r.urlopen(r.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key), timeout=timeout)
    messages.append(json.load(answer)["choices"][0]["message"])
"""


@pytest.mark.parametrize(
    ("pause", "is_answered", "expected"),
    [
        (600, False, (Outcome.ENGINE_LOST, None)),
        (0, False, (Outcome.SUBMITTED, 0)),
        (600, True, (Outcome.SUBMITTED, 0)),
    ],
)
async def test_an_agent_that_gives_up_during_a_pause_is_not_graded(bubblewrap, pause, is_answered, expected):
    async def generate(request):
        if request.turn:
            await worker.exchange(Control((0,), 0, pauses={request.episode: pause}))
            if not is_answered:
                await asyncio.Event().wait()
        return replace(await rig.engine.generate(request), paused_seconds=pause * request.turn)

    command = f"PATIENCE={60 if is_answered else 1} python3 -c {shlex.quote(IMPATIENT)}"
    rig = Rig(bubblewrap, ["Thinking."], kind="agent", env={"command": command, "recoveries": 0})
    rig.engines = {0: generate}
    async with rig.worker() as worker:
        episode = await worker.run_episode(terminal_task(), Assignment("episode", "group"))
    assert (episode.outcome, episode.reward) == expected


async def test_an_agent_that_is_paused_past_the_episodes_timeout_neither_hangs_nor_meets_its_time_limit(bubblewrap):
    async def generate(request):
        while True:
            await asyncio.sleep(0.1)
            await worker.exchange(Control((0,), 0, pauses={request.episode: 60}))

    env = {"command": f"PATIENCE=60 python3 -c {shlex.quote(IMPATIENT)}", "episode_timeout": 4}
    rig = Rig(bubblewrap, [], kind="agent", env=env)
    rig.engines = {0: generate}
    async with rig.worker() as worker:
        episode = await worker.run_episode(terminal_task(), Assignment("episode", "group"))
    assert (episode.outcome, episode.reward) == (Outcome.ENGINE_LOST, None) and "episode_timeout" in episode.detail
