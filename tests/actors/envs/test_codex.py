"""The real Codex, in real sandboxes. What all agents have in common is in test_agent.py."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sandloop.actors.engines.scripted import ScriptedEngine
from sandloop.actors.envs.agent import presets
from sandloop.actors.envs.agent.codex_package import native_files
from sandloop.actors.errors import BadInputError
from sandloop.actors.gateway import front
from sandloop.actors.gateway.router import running_router
from sandloop.actors.gateway.settings import GatewaySettings
from sandloop.actors.process import reserved_port
from sandloop.actors.records import Assignment, Outcome
from tests.actors.envs.test_agent import rig
from tests.actors.envs.test_agent_delays import Remote
from tests.actors.envs.test_steps import TWO_STEPS, WRITE_A_THEN_B, harbor_task
from tests.support.agents import dying_at, require
from tests.support.episodes import scripted_spec
from tests.support.gateway import Tap, call
from tests.support.services.box import Box
from tests.support.services.fixtures import on
from tests.support.tasks import terminal_task, write_files

pytestmark = pytest.mark.usefixtures("bubblewrap")
PATCH = "*** Begin Patch\n*** Add File: answer\n+42\n*** End Patch\n"
APPLY_PATCH = f"apply_patch <<'E'\n{PATCH}E"


def runs(command, **arguments):
    return call("exec_command", cmd=command, **arguments)


SOLVE = runs("echo 42 > answer")


def codex(*script, slim=True, **options):
    return rig(*script, agent=require("codex"), slim_agent=slim, template="qwen3", **options)


def reading_its_prompt(made, write):
    """A scripted policy whose reply is `write(prompt)`, for ids that no script can know."""

    async def generate(request):
        reply = write(made.engine._tokenizer.decode(request.prompt_ids.tolist()))
        return await ScriptedEngine(scripted_spec([reply])).generate(request)

    made.tap = Tap(generate)
    made.engines = {0: made.tap}
    return made


def with_arguments(monkeypatch, change):
    """Changes how Codex is started, to reach what a user's own `env.command` could."""
    preset = presets.PRESETS["codex"]

    def invocation(slim):
        usual = preset.invocation(slim)
        return replace(usual, arguments=change(usual.arguments))

    monkeypatch.setitem(presets.PRESETS, "codex", replace(preset, invocation=invocation))


def results(segment):
    return [message["content"] for message in segment.messages if message["role"] == "tool"]


def assert_solved_in_one_segment(made, episode, recoveries=0):
    assert (episode.outcome, episode.reward, len(episode.segments)) == (Outcome.SUBMITTED, 1, 1), episode
    assert (episode.recoveries, episode.restarts) == (recoveries, 0), made.events
    made.tap.assert_exact(episode.segments)


async def test_it_solves_a_task_in_one_segment_of_exactly_the_sampled_tokens_with_the_tasks_path_and_its_own_tools():
    script = [
        f"<think>\nLook.\n</think>\n\nFirst, é.\n{runs('rg secret')}\n{runs('echo $PATH')}\n{call('goals__get_goal')}",
        '<tool_call>\n{"name": "exec_command"',
        f"{call('made_up')}\n{runs(APPLY_PATCH)}",
        "<think>\nDone.\n</think>\n\nIt is written.",
    ]
    made = codex(*script, slim=False)
    task = terminal_task(files={"seeds/note": "a secret wörd"}, variables={"PATH": "/of/the/task:/usr/bin:/bin"})
    episode = await made.run(task)
    assert_solved_in_one_segment(made, episode)
    found, path, goal, advice, unknown, patched = results(episode.segments[0])
    assert "note:a secret wörd" in found and ":/of/the/task:" in path and '"goal":null' in goal
    assert "not valid JSON" in advice and "unsupported call: made_up" in unknown and "A answer" in patched
    assert len(made.tap.requests) == 4


@pytest.mark.parametrize("slim", [True, False])
async def test_it_asks_for_nothing_but_its_turns(monkeypatch, slim):
    """Its proxy is the gateway's own port, where a call to any other host shows as a CONNECT."""
    asked = []
    authorise = front._authorise
    monkeypatch.setattr(front, "_authorise", lambda *a: asked.append(f"{a[0].method} {a[0].path}") or authorise(*a))
    launch = presets.PRESETS["codex"].invocation(slim).arguments
    program = native_files(Path(shutil.which(require("codex"))).resolve())[0]
    command = f"https_proxy=$ANTHROPIC_BASE_URL {program} {launch}"
    made = rig(runs("sleep 1; echo 42 > answer"), "Done.", command=command, sandbox={"share": [str(program)]})
    assert_solved_in_one_segment(made, await made.run(terminal_task()))
    assert asked == ["POST /v1/responses"] * 2


async def test_it_calls_a_custom_tool_where_it_has_one(monkeypatch):
    with_arguments(monkeypatch, lambda usual: usual.replace("--model policy", "--model gpt-5.5"))
    made = codex(call("apply_patch", input=PATCH), "Done.")
    episode = await made.run(terminal_task())
    assert_solved_in_one_segment(made, episode)
    assert "A answer" in results(episode.segments[0])[0]


async def test_its_summary_is_not_trained_and_starts_a_segment(monkeypatch):
    with_arguments(monkeypatch, lambda usual: f"{usual} -c model_auto_compact_token_limit=4200")

    def write(prompt):
        if "CHECKPOINT COMPACTION" in prompt:
            return "I have counted."
        if "Process exited" in prompt:
            return "Done."
        return SOLVE if "I have counted." in prompt else runs("seq 1500")

    made = reading_its_prompt(codex(), write)
    episode = await made.run(terminal_task())
    assert (episode.reward, len(episode.segments), len(made.tap.requests)) == (1, 2, 4)
    made.tap.assert_exact(episode.segments, untrained={1})


@pytest.mark.parametrize(
    ("last", "limits", "outcome", "said"),
    [
        (runs("seq 9999"), {"rollout": {"max_tokens": 8000}}, Outcome.TOKEN_LIMIT, "ran out of room in the model's"),
        (runs("true"), {"max_turns": 2}, Outcome.TURN_LIMIT, "has used its 2 turns"),
        ("So " * 99, {"rollout": {"turn_tokens": 200}}, Outcome.SUBMITTED, "Incomplete response"),
    ],
    ids=["context", "turns", "a cut reply"],
)
async def test_at_a_limit_it_knows_why_and_is_graded_without_a_replay(last, limits, outcome, said):
    made = codex(SOLVE, last, **limits)
    episode = await made.run(terminal_task())
    assert (episode.outcome, episode.reward, len(made.tap.requests)) == (outcome, 1, 2)
    assert said in episode.turns[0].observation and made.count("sandbox_created") == 1, made.events


async def test_after_a_replay_the_model_reaches_a_running_command_by_the_id_that_it_was_told():
    def write(prompt):
        ids = re.findall(r"session ID (\d+)", prompt)
        if "exited with code 0" in prompt:
            return "Done."
        if not ids:
            return runs("read a; read b; read c; echo $a$b$c > answer", tty=True, yield_time_ms=250)
        return call("write_stdin", session_id=int(ids[0]), chars=["4\n", "2\n", "\n"][len(ids) - 1], yield_time_ms=500)

    made = dying_at(reading_its_prompt(codex(), write), 2, 3)
    episode = await made.run(terminal_task())
    assert_solved_in_one_segment(made, episode, recoveries=2)
    told = re.findall(r"(?:session ID|>running) (\d+)", str(episode.segments[0].messages))
    assert len(told) >= 4 and len(set(told)) == 1


async def test_a_subagent_is_a_segment_and_is_reached_after_a_replay():
    def write(prompt):
        if "Write 42" not in prompt:
            # Or it would be a race, at which turn the main agent hears that this one is done.
            return "It is 42." if "Process exited" in prompt else runs("until [ -e go ]; do sleep 0.1; done")
        if "It is 42." in prompt:
            return "Done." if "> answer" in prompt else SOLVE
        spawned = re.search(r'"agent_id":"(.*?)"', prompt)
        if spawned:
            return runs("touch go") + call("multi_agent_v1__wait_agent", targets=[spawned[1]])
        return call("multi_agent_v1__spawn_agent", message="What is it?")

    made = dying_at(reading_its_prompt(codex(slim=False), write), 5)
    episode = await made.run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts, len(episode.segments)) == (1, 1, 0, 2), made.events
    made.tap.assert_exact(episode.segments)


async def test_a_broken_connection_costs_neither_a_turn_nor_a_replay():
    made = codex(SOLVE, "Done.", backend=f"{Remote.__module__}:Remote", sandbox={"options": {"drop": [1]}})
    assert_solved_in_one_segment(made, await made.run(terminal_task()))
    assert len(made.tap.requests) == 2


async def test_a_policy_that_keeps_it_from_starting_in_the_next_step_keeps_its_low_reward(tmp_path):
    made = codex(runs("touch a; mv ~/.codex ~/.cache; touch ~/.codex"), "Done.")
    episode = await made.run(harbor_task(tmp_path, TWO_STEPS.format(""), WRITE_A_THEN_B))
    assert (episode.reward, episode.restarts, len(made.tap.requests)) == (0.5, 0, 2), episode
    assert episode.turns[1].exit_code == 1


@pytest.mark.slow
@on("huggingface")
async def test_it_is_uploaded_to_a_remote_sandbox_without_node_and_goes_through_the_router(service, monkeypatch):
    with reserved_port() as port:
        monkeypatch.setattr(service, "_new_box", lambda tags: Box(tags, forward=(8642, port)))
        made = codex(runs("echo 'a 42' | rg -o '[0-9]+' > answer"), "Done.", sandbox=service.settings)
        async with running_router(GatewaySettings(port=port, public_url="http://127.0.0.1:8642")) as router:
            made._spec = replace(made._spec, route=router.new_route())
            async with made.worker() as worker:
                router.connect(made._spec.route, worker.answer)
                episode = await worker.run_episode(terminal_task(), Assignment("e", "g"))
    assert_solved_in_one_segment(made, episode)


def test_the_native_program_is_found_in_a_global_install_and_its_lack_is_explained(tmp_path):
    installed = native_files(Path(shutil.which(require("codex"))).resolve())[0]
    package = write_files(tmp_path / "lib/node_modules/@openai/codex", {"bin/codex.js": "#!/usr/bin/env node"})
    with pytest.raises(BadInputError, match="Install @openai/codex again with its optional dependencies"):
        native_files(package / "bin/codex.js")
    nested = Path("node_modules", *installed.parts[-6:])
    write_files(package, {nested: "native"})
    assert native_files(package / "bin/codex.js") == [package / nested]
