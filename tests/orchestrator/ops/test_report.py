"""The page, as headless Chromium shows it."""

import subprocess
from collections import Counter
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sandloop.actors.records import GraderLog, Segment
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.ops.cost import Pricing
from sandloop.orchestrator.ops.report.browser import Choice, Limits, browse
from sandloop.orchestrator.ops.report.page import write_report
from sandloop.orchestrator.store.episodes import EpisodeStore
from sandloop.orchestrator.store.saved_run import SavedRun
from sandloop.orchestrator.store.task_list import write_task_list
from tests.support.saved_runs import (
    changed,
    created,
    destroyed,
    ended,
    event,
    finished,
    group,
    segment,
    started,
    stored,
    write_run,
)
from tests.support.tasks import terminal_task

HOSTILE = (
    "</script><!--<script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">{{ 7*7 }}&lt;"
)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


@pytest.fixture
def run(tmp_path):
    rows = [
        {"training_step": step, "limited_by/engines": 1, "time/total": 5, "time/training": 1, "optim/grad_norm": 2}
        | {"val/avg_group_performance_pre_filter": step / 4}
        for step in (1, 2, 3)
    ]
    events = [created("a", 2, seconds=2), event("sandbox_died", 5), destroyed("a", 9, 7)]
    write_run(tmp_path, started(), *events, ended(time=9, stage_seconds={"engines": 5}), finished(15), metrics=rows)
    store, talk = EpisodeStore(tmp_path / "episodes"), segment("List the files.", "ls né", "a.txt", "done")
    store.write_trained(1, [stored(f"g0-{n}", talk, task_id="sort", reward=n % 2) for n in range(25)])
    store.write_trained(2, [stored("g1-0", talk, segment("Summary.", "ok"), task_id="list", outcome="turn_limit")])
    lost = stored("g3-0", task_id="lost", outcome="sandbox_lost", reward=None, fate="excluded", detail="it is gone")
    store.write_untrained(2, [stored("g2-0", talk, task_id="easy", fate="filtered"), lost])
    return tmp_path


def test_it_opens_with_the_verdict_and_then_draws_the_plots(run, sandloop, open_page):
    assert sandloop.text("report", run).startswith("This run is limited by the engines. Raise engine.count from 1.")
    page = open_page(run / "report.html")
    assert texts(page, "main > :first-child :is(h2, .setting)") == [
        "This run is limited by the engines.",
        "engine.count",
    ]
    titles = page.locator("figure svg").evaluate_all("plots => plots.map(plot => plot.ariaLabel)")
    assert {"Reward", "Pool saturation", "Create latency", "Failures", "Cost so far", "Gradient norm"} <= set(titles)
    reward = page.locator("figure").first
    heights = [float(point.split(",")[1]) for point in reward.locator("polyline").get_attribute("points").split()]
    assert heights[0] - heights[1] == pytest.approx(heights[1] - heights[2]) and heights[0] > heights[1]
    reward.locator("svg").hover(position={"x": reward.locator("svg").bounding_box()["width"] - 5, "y": 50})
    assert texts(reward, ".tip > *") == ["step 3", "before active sampling: 0.75"]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_exactly_the_trained_tokens_are_marked(run, sandloop, open_page):
    sandloop.text("report", run)
    page = open_page(run / "report.html")
    assert texts(page, "#episode .trained pre .token") == [*"ls né", *"done", *"ok"]
    assert texts(page, "#episode .given") == ["List the files.", "a.txt", "Summary."]
    assert texts(page, "#episode h4")[0] == "Segment 1: 10 of 30 tokens were trained"
    assert page.locator("pre .token").nth(4).get_attribute("title") == "log-probability -0.5"
    page.locator("#list td", has_text="easy").click()
    assert not texts(page, "#episode .trained") and texts(page, "#episode .untrained .sampled") == ["ls né", "done"]
    page.keyboard.press("ArrowDown")
    assert texts(page, "#episode pre") == ["it is gone"]


def test_episodes_are_found_by_step_task_reward_and_outcome(run, sandloop, open_page):
    sandloop.text("report", run)
    page = open_page(run / "report.html")

    def tasks_with(**fields):
        for name in ("step", "outcome", "fate"):
            page.select_option(f"[name={name}]", fields.get(name, ""))
        for name in ("task", "low", "high"):
            page.fill(f"[name={name}]", fields.get(name, ""))
        return Counter(texts(page, "#list td.name"))

    assert tasks_with(step="2") == {"list": 1, "easy": 1, "lost": 1}
    assert tasks_with(task="LI") == tasks_with(outcome="turn_limit") == {"list": 1}
    assert tasks_with(high="0.5") == {"sort": 13} and tasks_with(low="1", step="1") == {"sort": 12}
    assert not tasks_with(fate="filtered", high="0") and texts(page, "#episode") == ["No episode matches."]
    assert tasks_with().total() == 20
    page.click("#later")
    assert texts(page, "#count") == ["21 to 28 of 28"]
    page.click("[data-sort=reward]", click_count=2)
    assert texts(page, "#list td:nth-child(3)") == ["0"] * 13 + ["1"] * 7


def test_hostile_text_stays_text_wherever_it_comes_from(tmp_path, sandloop, open_page):
    events = [
        event("worker_started", worker="terminal-0", host=HOSTILE),
        created("a", backend=HOSTILE, price_given=False),
    ]
    events += [event("sandbox_died", episode_id="a", error=HOSTILE + "\ud800")]
    events += [ended(HOSTILE, "breaker", image=HOSTILE, detail=HOSTILE, last_command=HOSTILE + "\x1b\u202e")]
    events += [event("run_ended", 2, ok=False, error=f"`{HOSTILE}`")]
    run = write_run(tmp_path / "<b>", started(), *events, settings={"model": {"name": HOSTILE}, "run": {"name": "<i>"}})
    fields = {"task_id": HOSTILE, "image": HOSTILE, "detail": HOSTILE, "grader": GraderLog(HOSTILE)}
    talk = segment(HOSTILE, HOSTILE, "\x1b[2J\u202e\0")
    EpisodeStore(run / "episodes").write_trained(1, [stored("g0-0", talk, **fields)])
    sandloop.text("report", run)
    page = open_page(run / "report.html")
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("<i> · sandloop", 2, 0)
    assert texts(page, "#episode pre") == [HOSTILE, HOSTILE * 2 + r"\u{1b}[2J\u{202e}\u{0}", HOSTILE]
    assert texts(page, "#failures small") == [HOSTILE + r"\x1b\u202e"]
    for place in ("header", "#verdict", "#failures .indented ~ .name", "#failures small", "#cost", "#list"):
        assert any(HOSTILE in text for text in texts(page, place)), place


def test_a_run_that_crashed_at_its_start_has_a_page(tmp_path, sandloop, open_page):
    sandloop.text("report", write_run(tmp_path, started()))
    page = open_page(tmp_path / "report.html")
    assert texts(page, "#state") == ["crashed"] and "ended without a word" in texts(page, ".grave")[0]


@pytest.fixture
def large(tmp_path):
    store, talk = EpisodeStore(write_run(tmp_path, started()) / "episodes"), segment("Go. " * 500, "x" * 999 + "!")
    for step in range(1, 21):
        episodes = [stored(f"g{step}{n // 4}-{n % 4}", talk) for n in range(20)]
        store.write_trained(step, [*episodes, stored(f"rare{step}-0", talk, outcome="breaker")])
    return SavedRun(tmp_path)


SMALL = Limits(listed=100, text_bytes=60_000, files=5, tokens_read=4 * 21 * 3000, tokens_shown=600)


def test_a_large_run_is_sampled_over_all_steps_with_its_rare_outcomes(large):
    found = browse(large, Choice(), SMALL, Owners(large))
    assert (found.stored, Counter(row["outcome"] for row in found.rows)) == (420, {"submitted": 80, "breaker": 20})
    assert len({row["group_id"] for row in found.rows}) == 40
    assert {row["step"] for row in found.rows if "transcript" in row} == {1, 10, 15, 20}
    assert len(browse(large, Choice(step=7, outcome="submitted"), SMALL, Owners(large)).rows) == 20


def test_the_page_says_what_it_left_out_and_gives_the_command_that_shows_it(large, open_page, sandloop):
    report = write_report(large, path := large.path / "report.html", Pricing(), Choice(), SMALL)
    page = open_page(path)
    assert f"Of 420 episodes, 100 are listed and {report.transcripts} have" in texts(page, "#episodes .note")[0]
    assert report.transcripts >= 8 and report.bytes < 120_000 and "2,400 tokens are left out" in texts(page, ".cut")[0]
    page.uncheck("[name=readable]")
    page.select_option("[name=step]", "7")
    (command,) = texts(page, "#episode .note code")
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True, check=True)
    assert sandloop.json(*words.stdout.splitlines()[1:])["transcripts"] == 1
    assert path.stat().st_size == report.bytes
    assert texts(open_page(large.path / "selection.html"), "#episode pre") == ["Go. " * 500 + "x" * 999 + "!"]


def test_the_tokenizer_is_the_one_that_gives_back_the_prompt(tmp_path, sandloop, open_page):
    def saved(folder, words):
        tokenizer = Tokenizer(models.WordLevel({f"▁{word}": n for n, word in enumerate(words.split())}, "▁a"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        folder.mkdir(parents=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        return tokenizer

    run = write_run(tmp_path / "run", started())
    talk = segment("say hi", "hi there", tokenizer=saved(tmp_path / "right", "a say hi there"))
    saved(run / "models/step-1", "a there hi say")
    EpisodeStore(run / "episodes").write_trained(1, [stored("g0-0", talk)])
    assert "tokenizer is not on this machine" in sandloop.text("report", run)
    page = open_page(run / "report.html")
    assert texts(page, "#episode :is(h4, pre)") == ["2 of 4 tokens were trained", "user\nsay hi", "assistant\nhi there"]
    sandloop.text("report", run, "--tokenizer", tmp_path / "right")
    assert texts(open_page(run / "report.html"), "pre .token") == [" hi", " there"]
    assert "does not turn this run's tokens" in sandloop.error("report", run, "--tokenizer", run / "models/step-1")


def test_a_damaged_file_is_named_and_so_is_a_bad_flag(run, sandloop):
    (run / "episodes/step-000001.parquet").write_bytes(b"PAR1")
    report = sandloop.json("report", run, "--output", run / "other.html")
    assert (report["episodes_stored"], report["notes"]) == (3, ["Could not be read: step-000001.parquet."])
    assert (run / "other.html").exists() and not (run / "report.html").exists()
    assert "--step 9: " in sandloop.error("report", run, "--step", 9)
    assert "--tokenizer: " in sandloop.error("report", run, "--tokenizer", run / "events.jsonl")
    assert "--output: " in sandloop.error("report", run, "--output", run)
    assert "is not replaced" in sandloop.error("report", run, "--output", run / "events.jsonl")
    assert "no such episode" in sandloop.error("report", run, "--task", "\udcff")
    assert "Cannot write" in sandloop.error("report", run, "--output", run / "no/such.html")


def test_changes_are_listed_and_marked_at_their_steps(tmp_path, sandloop, open_page):
    rows = [{"training_step": step, "val/avg_group_performance_pre_filter": 0.5} for step in (1, 2, 3, 4)]
    events = [event("run_branched", source=HOSTILE, step=40), changed(2, "learner.learning_rate", 1e-5, 2e-5)]
    write_run(tmp_path, started(), *events, changed(3, "env.system_prompt", None, HOSTILE), metrics=rows)
    assert "After step 2, learner.learning_rate: 1e-05 → 2e-05" in sandloop.text("report", tmp_path)
    report = sandloop.json("report", tmp_path)
    assert report["branch"] == {"source": HOSTILE, "step": 40}
    assert report["changes"][1] == {"step": 3, "setting": "env.system_prompt", "old": None, "new": HOSTILE}
    page = open_page(tmp_path / "report.html")
    assert texts(page, "#changes p") == [f"Branched from {HOSTILE}, at its step 40."]
    assert texts(page, "#changes td")[:7] == [
        *("2", "learner.learning_rate", "1e-05", "2e-05"),
        *("3", "env.system_prompt", "unset"),
    ]
    reward = page.locator("figure").first
    one, two, three, _ = (float(xy.split(",")[0]) for xy in reward.locator("polyline").get_attribute("points").split())
    marks = [float(line.get_attribute("x1")) for line in reward.locator(".change").all()]
    assert marks == pytest.approx([one - (two - one), two, three])
    reward.locator("svg").hover(position={"x": reward.locator("svg").bounding_box()["width"] * two / 380, "y": 50})
    assert texts(reward, ".tip .changed") == ["▾ learner.learning_rate: 1e-05 → 2e-05"]


def test_a_rewards_parts_have_curves_and_are_shown_with_each_episode(tmp_path, sandloop, open_page):
    rows = [
        {"training_step": n, "env/a/reward/tests": n, "env/b/reward/tests": 0, "env/a/reward/x/y": 9} for n in (1, 2)
    ]
    rows[0] |= {"eval/reward/tests": 1, "eval/a/reward/tests": 1}
    store = EpisodeStore(write_run(tmp_path, started(), metrics=rows) / "episodes")
    amounts = {"reward_parts": {"tests": 0.75, HOSTILE: float("nan")}, "turn_rewards": (0.25, -0.5)}
    episode = stored("g0-0", segment("Go.", "a", "More.", "b"), **amounts)
    store.write_trained(1, [replace(episode, turn_advantages=(1.5, -1))])
    sandloop.text("report", tmp_path)
    page = open_page(tmp_path / "report.html")
    assert texts(page, "[data-charts=parts] h3") == ["tests, by step", "x/y, by step"]
    assert texts(page, "[data-charts=parts] .legend span") == ["a", "b", "held-out a", "held-out", "a"]
    assert texts(page, "#reward-parts li") == ["tests 0.75", f"{HOSTILE} \N{EN DASH}"]
    assert texts(page, "#turn-rewards li") == ["reply 1: 0.25", "reply 2: -0.5"]
    assert texts(page, "#turn-advantages li") == ["reply 1: 1.5", "reply 2: -1"]


def test_an_episode_without_tokens_shows_its_messages_and_asks_for_no_tokenizer(tmp_path, sandloop, open_page):
    call = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
    messages = (
        {"role": "user", "content": "List."},
        {"role": "assistant", "content": None, "reasoning_content": "Easy.", "tool_calls": [call], "usage": {"n": 1}},
        {"role": "tool", "content": HOSTILE, "tool_call_id": "c1"},
    )
    write_run(tmp_path, started(), settings={"model": {"name": "llama3:8b"}})
    talk = replace(Segment.empty(), messages=messages)
    EpisodeStore(tmp_path / "episodes").write_evaluated(0, [stored("eval0.0-0", talk, fate="evaluated")])
    assert sandloop.json("report", tmp_path)["notes"] == []
    assert texts(open_page(tmp_path / "report.html"), "#episode :is(h4, pre)") == [
        "3 messages. The engine gave no tokens",
        "user\nList.",
        'assistant\n[reasoning] Easy.\n[call] bash {"command": "ls"}',
        f"tool\n{HOSTILE}",
    ]


def list_tasks(folder, ids, highest_rewards):
    write_task_list(folder, [replace(terminal_task(), id=task_id) for task_id in ids], highest_rewards)


def test_tasks_stand_by_their_recent_episodes_of_any_fate(tmp_path, sandloop, open_page):
    groups = {
        "learned": [[0] * 8, [2] * 8, [2] * 7 + [0]],
        "forgotten": [[2] * 8, [1] * 16],
        "edge": [[2, 0, None, 0]],
        "edge-2": [[0, 0], [0, 0]],
        "piloted": [[0, 0]],
        "broken": [[None] * 8],
        "removed": [[2, 0]],
    }
    every = [(task_id, rewards) for task_id, own in groups.items() for rewards in own]
    events = [one for number, (task_id, rewards) in enumerate(every) for one in group(number, task_id, rewards)]
    ignored = [ended("fresh", "cancelled", group_id="g99", reward=None), ended("held-out", group_id="eval0.0")]
    write_run(tmp_path, started(), *events, *ignored)
    list_tasks(tmp_path, [*groups.keys() - {"removed"}, "fresh", HOSTILE], {"": 2.0})
    episodes = [stored(f"g{n}-0", segment("Go.", "a"), task_id=name) for n, name in enumerate(groups)]
    EpisodeStore(tmp_path / "episodes").write_trained(1, episodes)
    summary = "Tasks: 1 solved, 1 learning, 2 out of reach, 2 barely tried, 2 not yet tried."
    assert summary in sandloop.text("report", tmp_path)
    page = open_page(tmp_path / "report.html")
    assert texts(page, "#tasks tbody tr:first-child td") == [
        "learned",
        "solved",
        "94% (15 of 16)",
        "0%",
        "1.88",
        "24",
        "1",
    ]
    assert texts(page, "#tasks .note") == ["Tasks that the run tried but no longer has, and that are left out here: 1."]
    for state, ids in {"out_of_reach": ["forgotten", "edge-2"], "not_yet_tried": ["fresh", HOSTILE]}.items():
        page.select_option("#tasks [name=state]", state)
        assert texts(page, "#tasks td.name") == ids
    page.select_option("#tasks [name=state]", "learning")
    page.click("#tasks td a")
    assert texts(page, "#list td.name") == ["edge"]


def test_each_environment_has_its_own_pass_and_a_run_may_lack_its_list_of_tasks(tmp_path, sandloop):
    settings = {"environments": [{"name": "a"}, {"name": "b", "env": {"highest_reward": 5}}]}
    write_run(tmp_path, started(), *group(0, "a/x", [1] * 4), *group(1, "b/x", [1] * 4), settings=settings)
    expected = {"solved": 1, "learning": 0, "out_of_reach": 1, "barely_tried": 0}
    assert sandloop.json("report", tmp_path)["tasks"] == expected
    (tmp_path / "task_list.json").write_text('{"ids": 3}')
    assert sandloop.json("report", tmp_path)["tasks"] == expected


def test_one_of_fifty_thousand_tasks_can_be_found(tmp_path, sandloop, open_page):
    write_run(tmp_path, started(), *group(0, "task-49999", [0, 1]))
    list_tasks(tmp_path, [f"task-{number}" for number in range(50_000)], {"": 1.0})
    assert sandloop.json("report", tmp_path)["bytes"] < 4_000_000
    page = open_page(tmp_path / "report.html")
    page.click("#tasks .pager button:last-child")
    assert texts(page, "#tasks .pager span") == ["16 to 30 of 50,000"] and page.locator("#tasks tbody tr").count() == 15
    page.fill("#tasks [name=id]", "-31415")
    assert texts(page, "#tasks td")[:2] == ["task-31415", "not yet tried"]


def test_a_length_penalty_puts_no_solved_task_out_of_reach(tmp_path, sandloop):
    rewards = {"always": [0.97, 0.9, 0.95, 0.8], "at times": [0.9, 0, 0.85, -0.1], "never": [-0.1, 0, -0.2, 0.1]}
    write_run(tmp_path, started(), *(one for n, task in enumerate(rewards) for one in group(n, task, rewards[task])))
    assert "Tasks: 1 nearly solved, 1 learning, 1 out of reach." in sandloop.text("report", tmp_path)
