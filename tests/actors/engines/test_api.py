"""The `api` engine and its policy, through the real `openai` SDK, against a stand-in API."""

import asyncio
import contextlib
import email.utils
import json
import time

import pytest
from aiohttp import web

import sandloop
from sandloop.actors.envs.bash_tool import BASH_TOOL
from sandloop.actors.errors import BadInputError, EpisodeError, OutOfTokensError, PromptTooLongError
from sandloop.actors.records import Assignment, Blame, Outcome, Task
from sandloop.actors.worker.env_worker import Control, LogSoFar
from sandloop.orchestrator.cluster.episode_logs import LogCopy
from sandloop.orchestrator.tasks.loading import load_tasks
from sandloop.orchestrator.tasks.settings import TaskSettings
from tests.support.agents import dying_at, require, shell_call, small_agent
from tests.support.code import block
from tests.support.processes import eventually
from tests.support.services.background import listening_socket
from tests.support.services.chat_api import (
    KEY,
    error,
    no_quota,
    rate_limit,
    replies_in,
    runs,
    says,
    server_error,
    too_long,
)
from tests.support.tasks import HUMANEVAL_ROW, SUBMIT, fenced, terminal_task, write_rows
from tests.support.teachers import episode_on, policy_on, refusal_of, rig_on, started

QUESTION = [{"role": "user", "content": "What is 6 times 7?"}]


@contextlib.asynccontextmanager
async def policy_for(api, engine=(), **options):
    async with started(**{"url": api.url} | dict(engine)) as running:
        yield policy_on(running, **options)


# Starting.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": "sk-proj-another-key-9911"}, r"^OPENAI_API_KEY: \S+ refuses this key \(401 invalid_api_key\)"),
        ({"key": None}, "^OPENAI_API_KEY: not set"),
        ({"key": "sk-proj-two\nlines-9911"}, "^OPENAI_API_KEY: it has a character"),
        ({"model": "teachr"}, "^model.name: .* has no chat model teachr"),
        ({"options": {"reasoning_efort": "low"}}, "reasoning_efort.* engine.options"),
    ],
)
async def test_a_wrong_key_model_or_option_is_refused_at_the_start(api, settings, message):
    with pytest.raises(BadInputError, match=message) as refused:
        async with started(api.url, **settings):
            pass
    assert "sk-proj" not in str(refused.value) and "9911" not in str(refused.value)
    assert len(api.refused) <= 1


async def test_an_address_with_no_api_is_refused_at_the_start():
    with listening_socket() as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    with pytest.raises(BadInputError, match=r"^engine.url: .* \(no connection"):
        async with started(url, timeout=2):
            pass


async def test_an_api_that_stays_silent_is_refused_at_the_start(api):
    api.greeter = lambda body: None
    with pytest.raises(BadInputError, match=r"^engine.url: .* \((silence|no reply)"):
        async with started(api.url, timeout=0.5):
            pass


@pytest.mark.parametrize("ending", ["", "/v1/", "/v1/chat/completions"])
async def test_the_address_may_be_written_in_the_usual_ways_and_needs_no_key(api, ending):
    api.key = None
    api.answers(says("42"))
    async with policy_for(api, {"url": api.url.removesuffix("/v1") + ending, "key": None}) as generate:
        assert (await generate(QUESTION)).text == "42"


# Parameters.


async def test_a_request_has_the_runs_settings_and_options(api):
    api.answers(says("42"))
    engine = {"options": {"reasoning_effort": "low"}}
    async with policy_for(api, engine, temperature=0.3, turn_tokens=77) as generate:
        await generate(QUESTION)
    expected = {"max_completion_tokens": 77, "temperature": 0.3, "reasoning_effort": "low", "messages": QUESTION}
    assert api.asked == [{"model": "vendor/teacher:large", **expected}]


async def test_a_reasoning_model_that_refuses_temperature_and_stop_is_asked_without_and_the_user_told(api, caplog):
    api.is_a_reasoning_model = True
    api.teacher = lambda body: says("42\nQuestion: and 8?")
    async with policy_for(api, temperature=0.3) as generate:
        replies = [await generate(QUESTION, stop=["Question:"]) for _ in range(2)]
    assert [(reply.text, reply.stopped_at) for reply in replies] == [("42\n", "Question:")] * 2
    assert [one["param"] for one in api.refused].count("temperature") == 1
    assert caplog.messages == ["vendor/teacher:large refuses temperature 0.3, and uses its own."]


@pytest.mark.parametrize("refuses", [True, False], ids=["refuses the new name", "ignores it"])
async def test_a_server_that_knows_only_max_tokens_gets_that(api, refuses):
    def older_server(body):
        if refuses and "max_completion_tokens" in body:
            return error(400, "Unrecognized request argument supplied: max_completion_tokens")
        return says("OK", usage=(5, min(body.get("max_tokens", 500), 500)))

    api.greeter = api.teacher = older_server
    async with policy_for(api, turn_tokens=77) as generate:
        assert (await generate(QUESTION)).sampled_tokens == 77


# Retries and rate limits.


@pytest.mark.parametrize(
    "failure",
    [
        server_error,
        lambda: web.Response(status=502, text="<html>Bad Gateway</html>"),
        lambda: web.Response(text="<html>Sign in</html>"),
        lambda: web.json_response({"error": {"code": 502, "message": "Provider returned error"}}),
        lambda: web.json_response({"choices": []}),
        lambda: says("4", finish="error"),
    ],
    ids=["500", "a proxy's 502", "a page", "an error with status 200", "no choice", "a broken reply"],
)
async def test_a_failure_that_may_pass_is_tried_again(api, failure):
    api.answers(failure(), says("42"))
    async with policy_for(api) as generate:
        assert (await generate(QUESTION)).text == "42"
    assert api.asked[0] == api.asked[1]


@pytest.mark.parametrize("header", ["seconds", "milliseconds", "date"])
async def test_retry_after_holds_up_every_request(api, header):
    async with started(api.url) as engine:
        headers = {
            "seconds": {"Retry_After": "1"},
            "milliseconds": {"retry_after_ms": "1000", "Retry_After": "30"},
            "date": {"Retry_After": email.utils.formatdate(time.time() + 2.2, usegmt=True)},
        }
        api.answers(rate_limit(**headers[header]), says("42"), says("42"))
        first = asyncio.create_task(policy_on(engine)(QUESTION))
        await eventually(lambda: api.asked, every=0.01)
        await asyncio.sleep(0.3)
        replies = await asyncio.gather(first, policy_on(engine)(QUESTION))
    assert [reply.text for reply in replies] == ["42", "42"]
    assert 0.99 < api.times[1] - api.times[0] < 10


async def test_time_spent_on_a_rate_limit_does_not_use_up_the_retries_of_a_server_error(api):
    api.answers(rate_limit(Retry_After="1.8"), server_error(), says("42"))
    async with policy_for(api, {"timeout": 2}) as generate:
        assert (await generate(QUESTION)).text == "42"


async def test_many_episodes_all_get_through_a_narrow_rate_limit_with_few_refusals(api):
    open_now = set()

    async def four_at_a_time(body):
        if len(open_now) >= 4:
            return rate_limit(retry_after_ms="30")
        open_now.add(id(body))
        await asyncio.sleep(0.03)
        open_now.remove(id(body))
        return says("42")

    api.teacher = four_at_a_time
    async with started(api.url) as engine:
        replies = await asyncio.gather(*(policy_on(engine)(QUESTION) for _ in range(60)))
    assert [reply.text for reply in replies] == ["42"] * 60
    # If all that wait were sent again each time, there would be 56 + 52 + ... + 4 = 420 refusals.
    assert len(api.asked) - 60 < 210


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (no_quota, "has no quota left (429 insufficient_quota"),
        (lambda: error(401, f"Incorrect API key provided: {KEY}", "invalid_api_key"), "refuses this key"),
        (lambda: error(403, f"{KEY} may not use this model"), "(403 invalid_request_error: <key> may not"),
        (lambda: error(400, '"auto" tool choice requires --enable-auto-tool-choice'), "env.action_format"),
        (lambda: error(400, "max_tokens is too large: 1024.", "invalid_value", "max_tokens"), "rollout.turn_tokens"),
    ],
    ids=["quota", "a revoked key", "no permission", "no tools", "too long a reply"],
)
async def test_what_every_request_would_meet_stops_the_run_without_a_retry(api, failure, message):
    api.answers(failure())
    async with started(api.url) as engine:
        refusal = await refusal_of(engine, policy_on(engine)(QUESTION, tools=[BASH_TOOL]))
    assert message in refusal and KEY not in refusal
    assert len(api.asked) == 1


@pytest.mark.parametrize("failure", [server_error, lambda: rate_limit(Retry_After="86400")], ids=["down", "for a day"])
async def test_an_api_that_answers_nobody_stops_the_run(api, failure):
    async with started(api.url, timeout=2) as engine:
        api.greeter = api.teacher = lambda body: failure()
        assert "gives no reply within engine.timeout" in await refusal_of(engine, policy_on(engine)(QUESTION))


@pytest.mark.parametrize(
    ("failure", "detail"),
    [
        (server_error, "500 server_error"),
        (lambda: None, "no reply within engine.timeout"),
        (lambda: says("I", finish="content_filter"), "content filter"),
        (lambda: error(400, "The prompt was filtered.", "content_filter", "prompt"), "content filter"),
        (lambda: error(400, "Invalid 'messages[3]'."), "Invalid 'messages[3]'"),
        (lambda: error(429, "Request too large on tokens per min (TPM).", "rate_limit_exceeded"), "too large"),
    ],
    ids=["500", "silence", "a filtered reply", "a filtered prompt", "400", "more than a minute's tokens"],
)
async def test_an_episode_that_the_api_fails_has_no_reward_although_its_work_was_done(api, bubblewrap, failure, detail):
    api.teacher = lambda body: failure() if replies_in(body) else runs("echo 42 > answer")
    episode = await episode_on(api, terminal_task(), {"timeout": 2})
    assert (episode.reward, episode.blame) == (None, Blame.INFRA)
    assert detail in episode.detail


# Replies.


@pytest.mark.parametrize(
    "reply",
    [
        lambda: says("42", reasoning_content="Six sevens."),
        lambda: says("42", reasoning="Six sevens."),
        lambda: says("<think>\nSix sevens.\n</think>\n\n42"),
        lambda: says([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}], reasoning="Six sevens."),
    ],
    ids=["reasoning_content", "reasoning", "in the text", "content in parts"],
)
async def test_reasoning_is_kept_apart_and_not_sent_back(api, reply):
    api.answers(reply(), says("Yes."))
    async with policy_for(api) as generate:
        first = await generate(QUESTION)
        await generate([*QUESTION, first.message, {"role": "user", "content": "Sure?"}])
    assert (first.text, first.reasoning) == ("42", "Six sevens.")
    assert api.asked[1]["messages"][1] == {"role": "assistant", "content": "42"}
    (segment,) = generate.segments
    assert segment.messages[1]["reasoning_content"] == "Six sevens."


async def test_the_reasoning_of_a_tool_call_goes_back_as_it_came(api):
    api.answers(runs("ls", reasoning_content="Look first."), says("Done."))
    async with policy_for(api) as generate:
        first = await generate(QUESTION, tools=[BASH_TOOL])
        await generate([*QUESTION, first.message, {"role": "tool", "content": "a"}], tools=[BASH_TOOL])
    assert api.asked[1]["messages"][1]["reasoning_content"] == "Look first."


async def test_a_history_that_branches_is_a_new_segment_and_a_side_call_is_none(api):
    api.teacher = lambda body: says(f"Reply {len(api.asked)}.")
    async with policy_for(api) as generate:
        first = await generate(QUESTION)
        await generate([{"role": "user", "content": "A title?"}], train=False, top_p=0.5)
        for follow_up in ("Why?", "How?"):
            await generate([*QUESTION, first.message, {"role": "user", "content": follow_up}])
    texts = [[message["content"] for message in segment.messages[1:]] for segment in generate.segments]
    assert texts == [["Reply 1.", "Why?", "Reply 3."], ["Reply 1.", "How?", "Reply 4."]]
    assert api.asked[1]["top_p"] == 0.5


async def test_the_limit_on_tokens_goes_by_the_apis_counts(api):
    api.answers(says("a", usage=(100, 50)), says("b", usage=(160, 140)))
    more = {"role": "user", "content": "?"}
    async with policy_for(api, max_tokens=300) as generate:
        history = [*QUESTION, (await generate(QUESTION)).message, more]
        history += [(await generate(history)).message, more]
        with pytest.raises(OutOfTokensError):
            await generate(history)
    # 150 are used, and the new message is a few more.
    assert 140 < api.asked[1]["max_completion_tokens"] < 150


async def test_a_first_prompt_that_the_model_has_no_room_for_is_the_tasks_fault(api):
    api.answers(too_long(), too_long())
    async with policy_for(api) as generate:
        with pytest.raises(PromptTooLongError, match="maximum context length is 128000"):
            await generate(QUESTION)


async def test_a_reply_gets_the_room_that_is_left_where_the_longest_would_not_fit(api):
    api.teacher = lambda body: too_long() if "max_completion_tokens" in body else says("42")
    async with policy_for(api) as generate:
        assert (await generate(QUESTION)).text == "42"


async def test_a_lone_surrogate_in_a_reply_can_be_sent_back(api):
    api.answers(says("half \ud83d"), says("Yes."))
    async with policy_for(api) as generate:
        first = await generate(QUESTION)
        assert (await generate([*QUESTION, first.message, {"role": "user", "content": "\udc00"}])).text == "Yes."


async def test_a_request_that_the_api_calls_bad_ends_only_its_own_episode(api):
    api.answers(error(400, "Invalid 'messages[0]'."), says("42"))
    async with started(api.url) as engine:
        with pytest.raises(EpisodeError, match="Invalid"):
            await policy_on(engine)(QUESTION)
        assert (await policy_on(engine)(QUESTION)).text == "42"


# Environments.


async def test_a_terminal_episode_uses_native_calls_and_has_messages_and_tools_but_no_tokens(api, bubblewrap):
    api.answers(runs("echo 42 > answer", "cat answer"), runs(SUBMIT))
    episode = await episode_on(api, terminal_task())
    assert (episode.reward, episode.outcome, episode.sampled_tokens) == (1, Outcome.SUBMITTED, 0)
    *_, reply, first, second = api.asked[1]["messages"]
    assert [first["tool_call_id"], second["tool_call_id"]] == [call["id"] for call in reply["tool_calls"]]
    assert second["content"] == "42\n(exit_code=0)"
    (segment,) = episode.segments
    assert (len(segment.token_ids), segment.tools) == (0, (BASH_TOOL,))
    assert [one["role"] for one in segment.messages] == ["system", "user", "assistant", "tool", "tool", "assistant"]


async def test_a_model_is_told_of_its_bad_calls_in_a_form_that_the_api_takes(api, bubblewrap):
    api.answers(
        says(None, ("bash", '{"command": "touch broken'), ("bash", {"command": "touch beside"})),
        says("I will do it now."),
        says(None, ("python", {})),
        runs("echo 42 > answer; ls"),
        runs(SUBMIT),
    )
    episode = await episode_on(api, terminal_task())
    assert episode.reward == 1 and not api.refused
    told = [(one["role"], one["content"][:26]) for one in api.asked[-1]["messages"][2:] if one["role"] != "assistant"]
    assert told == [
        ("tool", "The tool call is not valid"),
        ("tool", "This call was not run."),
        ("user", "Your reply has no command."),
        ("tool", "There is no tool named 'py"),
        ("tool", "answer\n(exit_code=0)"),
    ]


async def test_a_fenced_reply_ends_with_its_first_block(api, bubblewrap):
    heredoc = fenced("cat > notes <<END\n```\nEND\necho 42 > answer")
    api.answers(says(f"{heredoc}\nIt printed nothing.\n{fenced('rm answer')}", finish="length"), says(fenced(SUBMIT)))
    episode = await episode_on(api, terminal_task(), env={"action_format": "fenced"})
    assert episode.reward == 1 and "tools" not in api.asked[0]
    assert api.asked[1]["messages"][2]["content"] == heredoc


async def test_a_full_context_is_the_token_limit(api, bubblewrap):
    api.answers(runs("echo 42 > answer"), too_long(), too_long())
    assert (await episode_on(api, terminal_task())).outcome is Outcome.TOKEN_LIMIT


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (HUMANEVAL_ROW, block("def double(x):\n    return x + x"), block("def double(x):\n    return x * x")),
        ({"question": "9 * 2?", "answer": "#### 18"}, r"\boxed{18}", r"\boxed{17}"),
    ],
    ids=["code", "maths"],
)
async def test_the_answer_is_graded_and_not_the_reasoning(api, bubblewrap, tmp_path, row, right, wrong):
    (task,) = load_tasks(TaskSettings(path=str(write_rows(tmp_path / "rows.jsonl", row))))
    api.answers(says(right, reasoning=wrong), says(wrong, reasoning=right))
    async with started(api.url) as engine, rig_on(engine, kind=task.kind).worker() as worker:
        episodes = [await worker.run_episode(task, Assignment(name, "g")) for name in "ab"]
    assert [episode.reward for episode in episodes] == [1, 0]


class Adding(sandloop.Environment):
    needs_sandbox = False

    @sandloop.tool
    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    async def reward(self):
        return float(self.messages[-1]["content"] == "It is 5.")


async def test_an_environment_of_the_users_has_its_tools_called(api):
    def teacher(body):
        last = body["messages"][-1]
        return says(f"It is {last['content']}.") if last["role"] == "tool" else says(None, ("add", {"a": 2, "b": 3}))

    api.teacher = teacher
    task = Task("sum", "rows", tuple(QUESTION))
    episode = await episode_on(api, task, backend="none", kind="tests.actors.engines.test_api:Adding")
    assert episode.reward == 1
    assert api.asked[0]["tools"][0]["function"]["description"] == "Add two numbers."


def in_two_commands(body):
    commands = ["printf 4 >> answer; env | grep -c Zq83hTw0", "echo 2 >> answer"]
    turn = replies_in(body)
    return runs(commands[turn], reasoning_content=f"Step {turn}.") if turn < 2 else says("Done.")


async def test_an_agent_works_through_the_gateway_outlives_its_sandbox_and_never_has_the_key(
    api, bubblewrap, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    api.teacher = in_two_commands
    async with started(api.url) as engine:
        episode = await dying_at(rig_on(engine, kind="agent", env={"command": small_agent()}), 1).run(terminal_task())
    assert (episode.reward, episode.recoveries, episode.restarts, len(api.asked)) == (1, 1, 0, 3)
    (segment,) = episode.segments
    assert [one["content"] for one in segment.messages if one["role"] == "tool"] == ["0\n", ""]


@pytest.mark.parametrize("kind", ["terminal", "agent"])
async def test_an_episode_that_loses_its_worker_pays_for_no_reply_twice(api, bubblewrap, kind):
    log = LogCopy()
    options = {"kind": kind, "env": {"command": small_agent()} if kind == "agent" else {}}
    api.teacher = lambda body: in_two_commands(body) if replies_in(body) < 2 else None
    async with started(api.url) as engine:
        async with rig_on(engine, **options).worker() as worker:
            playing = asyncio.create_task(worker.run_episode(terminal_task(), Assignment("e", "g"), LogSoFar(0)))
            await eventually(lambda: len(api.asked) == 3, every=0.01)
            playing.cancel()
            await asyncio.wait([playing])
            for _, index, data in (await worker.exchange(Control((0,), 0))).log_parts:
                log.put(index, data)
        api.answers(says("Done.") if kind == "agent" else runs(SUBMIT))
        async with rig_on(engine, **options).worker() as worker:
            episode = await worker.run_episode(terminal_task(), Assignment("e", "g"), LogSoFar(0, log.joined()))
    assert (episode.reward, episode.recoveries, episode.restarts) == (1, 1, 0)
    assert json.dumps(api.asked[3]) == json.dumps(api.asked[2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", ["mini-swe-agent", "opencode", "claude-code", "codex"])
async def test_the_real_agents_work_with_a_teacher(api, bubblewrap, agent):
    def teacher(body):
        if not body.get("tools") or (replies_in(body) and agent != "mini-swe-agent"):
            return says("It is written.")
        command = SUBMIT if replies_in(body) else "echo 42 > answer"
        return says(None, shell_call(agent, command), reasoning="So.")

    api.teacher = teacher
    options = {"kind": "agent", "env": {"agent": require(agent)}}
    episode = await episode_on(api, terminal_task(), **options)
    assert (episode.reward, episode.outcome, len(episode.segments), api.refused) == (1, Outcome.SUBMITTED, 1, [])
