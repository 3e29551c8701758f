import re

import pytest
from pytest import approx

from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.ops.cost import Pricing
from sandloop.orchestrator.ops.report.charts import charts_of
from sandloop.orchestrator.ops.report.facts import read_facts
from sandloop.orchestrator.ops.report.verdict import verdict_on
from sandloop.orchestrator.store.saved_run import SavedRun
from tests.support.saved_runs import HOUR, created, destroyed, ended, event, finished, started, write_run

TWO_POOLS = {"environments": [{"name": "small__one", "pool": {"size": 2}}, {"name": "large", "pool": {"size": 50}}]}


def step(number, stage, seconds=10, **metrics):
    return {"training_step": number, f"limited_by/{stage}": 1, "time/total": seconds, **metrics}


def facts_of(folder, *events, **files):
    return read_facts(SavedRun(write_run(folder, started(), *events, **files)), Pricing())


@pytest.mark.parametrize(
    ("stage", "events", "metrics", "setting", "words"),
    [
        ("pool_size", [], {}, "pool.size", "from 64 towards 128"),
        ("creates", [created("a", waited=9), event("service_full")], {}, "pool.size", "lower pool.size"),
        ("creates", [created("a", seconds=1, waited=9)], {}, "sandbox.creates_in_flight", "from 64"),
        (
            "creates",
            [created("a", seconds=9, waited=1), event("service_full")],
            {},
            "sandbox.image_prefix",
            "takes 9 s",
        ),
        ("creates", [created("a"), event("create_failed")], {}, "sandbox.create_timeout", "doctor"),
        ("commands", [], {}, "sandbox.cpus", "env.command_timeout"),
        ("engines", [], {}, "engine.count", "from 1"),
        ("cache", [], {}, "engine.count", "engine.gpu_memory_utilization"),
        ("cache", [event("actors_requested", device="cpu")], {}, "engine.cache_size", "lower pool.size"),
        ("staleness", [], {}, "grpo.max_staleness", "from 4"),
        ("learner", [], {"time/training": 9, "time/weight_sync": 1}, "learner.count", "from 1"),
        ("learner", [], {"time/training": 1, "time/weight_sync": 9}, "grpo.prompts_per_step", "the weights"),
    ],
)
def test_each_limit_has_a_real_setting_as_its_remedy(tmp_path, stage, events, metrics, setting, words):
    verdict = verdict_on(facts_of(tmp_path, *events, metrics=[step(1, stage, **metrics)]))
    assert (verdict.limited_by, verdict.setting) == (stage, setting) and words in verdict.remedy
    config = load_config()
    for section, name in re.findall(r"\b([a-z]+)\.([a-z_]+)", verdict.remedy):
        assert hasattr(getattr(config, section), name)


def test_steps_count_by_their_length_without_evaluation_and_the_full_pool_is_named(tmp_path):
    waits = {"pool/large/acquire_wait_s_mean": 9, "pool/small__one/acquire_wait_s_mean": 1}
    rows = [step(1, "learner"), step(2, "learner", 1010, **{"time/eval": 1000}), step(3, "pool_size", 30, **waits)]
    verdict = verdict_on(facts_of(tmp_path, finished(1), metrics=rows, settings=TWO_POOLS))
    assert verdict.setting == "environments.large.pool.size" and "from 50" in verdict.remedy
    assert "1 of 3 steps" in verdict.evidence
    assert [finding.remedy for finding in verdict.findings] == ["Raise eval.every from 10."]


def test_without_steps_the_episodes_say_what_they_waited_for(tmp_path):
    episode = ended(stage_seconds={"commands": 1, "engines": 3, "pool_size": 5})
    verdict = verdict_on(facts_of(tmp_path, episode, finished(1)))
    assert (verdict.setting, verdict.findings) == ("engine.count", []) and "75% for the engines" in verdict.evidence
    hosted = verdict_on(facts_of(tmp_path / "hosted", episode, settings={"engine": {"kind": "api"}}))
    assert hosted.setting == "pool.size" and "runs elsewhere" in hosted.remedy
    assert "--think" in verdict_on(facts_of(tmp_path, episode | {"group_id": "load"})).remedy
    assert verdict_on(facts_of(tmp_path)).limited_by is None


def cache_used(time, cached, recomputed, paused=0):
    return event(
        "cache_used", time, prompt_tokens=1000, cached_tokens=cached, recomputed_tokens=recomputed, paused=paused
    )


def test_a_cache_that_is_too_small_is_named_with_its_hit_rate_and_plotted(tmp_path):
    episode = ended(stage_seconds={"engines": 1, "cache": 3})
    facts = facts_of(tmp_path, cache_used(1, 900, 0), cache_used(9, 700, 200, paused=5), episode, finished(10))
    verdict = verdict_on(facts)
    assert (verdict.limited_by, verdict.findings) == ("cache", []) and "hit rate was 80%" in verdict.evidence
    charts = {chart.title: [[y for _, y in one.points] for one in chart.series] for chart in charts_of(facts)["run"]}
    assert charts["Share of prompt tokens"] == [[0.9, 0.7], [0, 0.2]]
    assert charts["Paused for room in the cache"] == [[0, 5]]


@pytest.mark.parametrize(
    ("engine", "words"), [({"cache_tokens": 0}, "Unset engine.cache_tokens"), ({}, "engine.count")]
)
def test_a_cache_that_thrashes_is_a_finding(tmp_path, engine, words):
    facts = facts_of(tmp_path, cache_used(1, 100, 800), finished(2), settings={"engine": engine})
    (finding,) = verdict_on(facts).findings
    assert "thrashes: 80%" in finding.what and "hit rate is 10%" in finding.what and words in finding.remedy


def test_what_is_grave_comes_first(tmp_path):
    events = [event("actors_requested", learners=1), created("a"), event("sandbox_died"), *[ended(reward=0)] * 5]
    events += [ended(outcome="sandbox_lost"), ended(outcome="task_broken"), ended(outcome="breaker", reward=0)]
    events += [event("stalled", phase="train"), event("run_ended", 2, ok=False, error="No engine is left.")]
    row = step(1, "learner", **{"optim/grad_norm": float("nan"), "debug/vllm_vs_local_logprob_diff_mean": 1.4})
    findings = verdict_on(facts_of(tmp_path, *events, metrics=[row])).findings
    expected = ["No engine is left", "12.5% of episodes were lost", "All 6 rewards are 0", "not finite at step 1"]
    expected += ["train phase", "1 sandbox died", "mostly as breaker", "broken task", "leaked", "differ by 1.4"]
    assert all(words in finding.what for words, finding in zip(expected, findings, strict=True))
    assert [finding.grave for finding in findings] == [True] * 4 + [False] * 6


def test_plots_leave_out_the_pause_between_attempts_and_end_at_the_runs_cost(tmp_path):
    small, large = {"worker": "small-one-0"}, {"worker": "large-3"}
    first = [created("a", **small), created("b", HOUR / 2, **small), destroyed("a", HOUR, HOUR)]
    second = [started(99 * HOUR), created("c", 99 * HOUR, **large), destroyed("c", 100 * HOUR, HOUR)]
    facts = facts_of(tmp_path, *first, *second, finished(100 * HOUR), settings=TWO_POOLS)
    charts = {chart.title: chart for chart in charts_of(facts)["run"]}
    alive, size = charts["Pool saturation: small__one"].series
    assert [count for _, count in alive.points] == [1] * 30 + [2] * 30 + [0] * 60
    assert size.points == [(0, 2), (2 * HOUR, 2)] and charts["Failures"].resumes == [HOUR]
    spent, leaked = charts["Cost so far"].series
    assert (spent.points[-1][1], leaked.points[-1][1], facts.cost.usd) == approx((5.5, 0.5, 5.5))


def test_a_remedy_names_the_environment_that_it_is_for(tmp_path):
    settings = {"environments": [{"name": "quick"}, {"name": "slow", "sandbox": {"cpus": 3}, "pool": {"size": 7}}]}
    episodes = [ended("quick/a", stage_seconds={"commands": 1}), ended("slow/a", stage_seconds={"commands": 9})]
    verdict = verdict_on(facts_of(tmp_path, *episodes, settings=settings))
    assert verdict.setting == "environments.slow.sandbox.cpus" and "slow.sandbox.cpus from 3" in verdict.remedy
    verdict = verdict_on(facts_of(tmp_path, event("service_full", worker="slow-0"), settings=settings))
    assert "lower environments.slow.pool.size from 7" in verdict.remedy


@pytest.mark.parametrize(
    ("fields", "words"), [({"wrong_rewards": 1}, "ran twice"), ({"leaked": 1}, "janitor"), ({}, "smaller")]
)
def test_a_failed_load_test_gets_the_remedy_for_its_reason(tmp_path, fields, words):
    judged = event("loadtest_judged", reasons=["one"], graded=9, **fields)
    (finding,) = verdict_on(facts_of(tmp_path, judged, finished(1))).findings
    assert words in finding.remedy and ("smaller" in finding.remedy) == (not fields)


def test_a_run_without_sandboxes_plots_its_slots_and_its_queue(tmp_path):
    pool = {"pool/guess/size": 4, "pool/guess/in_use": 3, "pool/guess/waiting": 9}
    facts = facts_of(tmp_path, metrics=[step(1, "engines", **pool)])
    chart = charts_of(facts)["run"][1]
    assert (chart.title, [one.points for one in chart.series]) == ("Slots and queue", [[(1, 3)], [(1, 9)], [(1, 4)]])


def test_a_single_tampering_episode_is_a_finding(tmp_path):
    cheat = ended(outcome="tampered", detail="pytest.py stands in for the test runner")
    (finding,) = verdict_on(facts_of(tmp_path, *[ended()] * 99, cheat, finished(2))).findings
    assert "1 episode tampered" in finding.what and "pytest.py stands in" in finding.what
    assert "--outcome tampered" in finding.remedy


def test_episodes_that_an_api_ended_are_not_blamed_on_the_sandboxes(tmp_path):
    filtered = ended(outcome="engine_lost", detail="the API's content filter stopped it (400 invalid_prompt: No)")
    events = [*[ended()] * 3, filtered, finished(2)]
    (finding,) = verdict_on(facts_of(tmp_path, *events, settings={"engine": {"kind": "api"}})).findings
    assert "25.0% of episodes" in finding.what and "content filter stopped it (400 invalid_prompt" in finding.what
    assert "--outcome engine_lost" in finding.remedy and "doctor" not in finding.remedy
