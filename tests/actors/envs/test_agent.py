"""Agents that own their loop, in real sandboxes."""

import asyncio
import shlex
import socket
import sys
from dataclasses import replace

import pytest

from sandloop.actors.envs.agent.presets import PRESETS
from sandloop.actors.errors import BadInputError, EngineLostError
from sandloop.actors.records import Assignment, Outcome
from sandloop.orchestrator.tasks.loading import load_tasks
from sandloop.orchestrator.tasks.settings import TaskSettings
from tests.support.agents import dying_at, examples, require, shell_call, small_agent
from tests.support.episodes import Rig
from tests.support.gateway import Tap, call, vocabulary_with
from tests.support.processes import eventually, running, unique_sleep
from tests.support.tasks import HUMANEVAL_ROW, SUBMIT, terminal_task, write_rows

pytestmark = pytest.mark.usefixtures("bubblewrap")
SOLVE = call(command="echo 42 > answer")


def rig(*script, template=None, backend="bubblewrap", sandbox=(), rollout=(), **env):
    env = env if "agent" in env else {"command": small_agent()} | env
    vocabulary = vocabulary_with(template)
    made = Rig(backend, list(script), kind="agent", env=env, sandbox=sandbox, rollout=rollout, vocabulary=vocabulary)
    made.engines = {0: (tap := Tap(made.engine.generate))}
    made.tap = tap
    return made


@pytest.mark.parametrize(
    "slim",
    [
        # The training step in tests/e2e/test_agents.py runs each slim agent too.
        pytest.param(True, id="slim", marks=pytest.mark.exhaustive),
        pytest.param(False, id="as it ships", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("agent", PRESETS)
async def test_a_real_agent_outlives_its_sandbox_in_one_segment_of_exactly_the_sampled_tokens(agent, slim):
    def step(thought, command):
        name, arguments = shell_call(agent, command)
        return f"<think>\n{thought}\n</think>\n\nNext step.\n{call(name, **arguments)}"

    last = step("Done.", SUBMIT) if agent == "mini-swe-agent" else "<think>\nDone.\n</think>\n\nIt is written."
    # Two of the agents save so long an output under a random name. What opencode keeps of it would differ from run
    # to run if it were over 100 kB, where whole chunks are dropped, or if the shell exited before the last was read.
    look = step("Look.", "cd /app && cat note; echo; date +%T.%N; seq 15000; cat note; sleep 2")
    script = look, step("Write.", "echo 42 > answer"), last
    limits = {"rollout": {"max_tokens": 200_000}, "sandbox": {"memory": "4GB"}}
    made = rig(*script, agent=require(agent), slim_agent=slim, template="qwen3", **limits)
    episode = await dying_at(made, 2).run(terminal_task(files={"seeds/note": "a secret wörd"}))
    assert (episode.recoveries, episode.restarts) == (1, 0), made.events
    assert (episode.outcome, episode.reward, len(episode.segments)) == (Outcome.SUBMITTED, 1, 1), episode
    assert len(made.tap.requests) == 3 and "a secret w" in str(episode.segments[0].messages)
    made.tap.assert_exact(episode.segments)
    print(f"{agent}'s first prompt has {len(made.tap.requests[0].prompt_ids)} tokens, a byte each")


async def test_the_manuals_agent_for_the_responses_api_works():
    command = f"python3 -c {shlex.quote(examples('python')['responses_agent.py'])}"
    made = rig(call(input="echo 42 | tee answer"), "Done.", command=command, sandbox={"python": sys.prefix})
    episode = await made.run(terminal_task())
    assert (episode.reward, len(episode.segments), episode.segments[0].messages[2]["content"]) == (1, 1, "42\n")
    made.tap.assert_exact(episode.segments)


async def test_without_a_network_it_reaches_the_gateway_and_not_this_machine():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        probe = f"(: </dev/tcp/127.0.0.1/{ours.getsockname()[1]}) 2>&1; grep -c : /proc/net/dev; echo 42 > answer"
        episode = await rig(call(command=probe), "Done.").run(terminal_task())
    seen = episode.segments[0].messages[2]["content"]
    assert episode.reward == 1 and "Connection refused" in seen and seen.split()[-1] == "1"


async def test_the_instruction_stays_text_and_the_key_is_not_stored():
    text = "Say '$(touch ran)' and \"`touch ran`\"\n\\ é"
    task = replace(
        terminal_task('[ ! -e ran ]; echo $((!$?)) > "$SANDLOOP_VERIFIER/reward.txt"'),
        messages=({"role": "user", "content": text},),
    )
    episode = await rig("Done.", command=f"{small_agent()}; echo $ANTHROPIC_API_KEY").run(task)
    assert (episode.reward, episode.segments[0].messages[0]["content"]) == (1, text)
    assert "<key>" in episode.turns[0].observation and "sk-" not in episode.turns[0].observation


async def test_an_agent_that_times_out_is_stopped_and_graded_and_waits_for_the_model_do_not_count():
    made = rig(SOLVE, call(command=(sleep := unique_sleep())), command_timeout=2)
    made.tap.delay = 1.5
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward, len(made.tap.requests)) == (Outcome.TIME_LIMIT, 1, 2) and not running(
        sleep
    )


@pytest.mark.parametrize(
    ("script", "limits", "outcome"),
    [
        ([SOLVE], {"max_turns": 2}, Outcome.TURN_LIMIT),
        ([SOLVE, call(command="seq 9999")], {"rollout": {"max_tokens": 3000}}, Outcome.TOKEN_LIMIT),
    ],
)
@pytest.mark.parametrize("graded", [True, False])
@pytest.mark.slow
async def test_at_a_limit_even_an_agent_that_tries_for_ever_is_stopped(script, limits, outcome, graded):
    stubborn = f"task=$(cat); {small_agent()} <<< $task; while :; do seq 9999 | {small_agent()}; done"
    episode = await rig(*script, command=stubborn, grade_at_limit=graded, **limits).run(terminal_task())
    assert (episode.outcome, episode.reward) == (outcome, graded)


async def test_an_agent_that_never_ran_a_prompt_that_never_fits_and_a_lost_engine_give_no_reward():
    episode = await rig(SOLVE, command="no-such-agent").run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.TASK_BROKEN, None) and "no-such-agent" in episode.detail
    episode = await rig(SOLVE, rollout={"max_tokens": 50}).run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.TASK_BROKEN, None) and "rollout.max_tokens" in episode.detail

    async def dies_at_the_second_turn(request):
        if request.turn:
            raise EngineLostError("gone")
        return await made.engine.generate(request)

    (made := rig(SOLVE)).engines = {0: dies_at_the_second_turn}
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward) == (Outcome.ENGINE_LOST, None)


async def test_without_recoveries_a_dead_sandbox_restarts_the_episode():
    made = rig(call(command=f"timeout 3 {(sleep := unique_sleep())}; echo 42 > answer"), "Done.", recoveries=0)
    async with made.worker() as worker:
        playing = asyncio.create_task(worker.run_episode(terminal_task(), Assignment("e", "g")))
        await eventually(lambda: running(sleep))
        await made.kill_sandbox(worker)
        episode = await playing
    assert (episode.reward, episode.recoveries, episode.restarts, len(episode.segments)) == (1, 0, 1, 1)
    made.tap.assert_exact(episode.segments, untrained={0})


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ([call(command="echo 'def double(x): return x + x' > solution.py"), "Done."], 1),
        (
            [
                call(command="echo 'def double(x): return x' > solution.py"),
                "```python\ndef double(x): return 2 * x\n```",
            ],
            0,
        ),
        (["```python\ndef double(x): return 2 * x\n```"], 1),
    ],
    ids=["the file", "a wrong file", "the last reply"],
)
async def test_a_code_task_is_graded_by_its_file_or_else_the_last_reply(tmp_path, script, reward):
    (task,) = load_tasks(TaskSettings(path=str(write_rows(tmp_path / "rows.jsonl", HUMANEVAL_ROW))))
    episode = await rig(*script).run(task)
    assert (episode.outcome, episode.reward) == (Outcome.SUBMITTED, reward)


async def test_nono_without_a_network_is_refused_with_the_way_out(nono):
    with pytest.raises(BadInputError, match=r"sandbox\.network: an agent in a nono sandbox needs .host."):
        await rig(SOLVE, backend=nono).run(terminal_task())
