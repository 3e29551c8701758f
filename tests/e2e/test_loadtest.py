import random
import re

import pytest

from sandloop.actors.records import Episode, Outcome, Turn
from sandloop.orchestrator.ops.load_verdict import Ending, Load, count_window, judge
from sandloop.orchestrator.telemetry.bottleneck import limiting_stage
from tests.support.runs import Run


def test_dying_sandboxes_on_a_full_service_give_no_wrong_reward_and_leak_nothing(joined, tmp_path, bubblewrap):
    settings = {"pool.size": 24, "pool.workers": 2, "sandbox.faults.mean_life": 8, "sandbox.faults.capacity": 16}
    flags = ["--episodes", 80, "--turns", 4, "--think", 0.3, "--max-failure-rate", 0.1, "--json"]
    run = Run(tmp_path, "loadtest", *flags, settings=settings).finish()
    result = run.result
    assert (result["episodes"], result["wrong_rewards"], result["leaked"], result["passed"]) == (80, 0, 0, True)
    assert result["recovered"] >= 3 and 0 < result["failures"]["service_full"] < 60 and not run.processes()
    assert {0, 1} <= {event["reward"] for event in run.events("episode_ended")}


@pytest.mark.slow
def test_a_slow_service_fails_it_and_nothing_is_created_after_the_deadline(joined, tmp_path):
    settings = {"pool.size": 4, "sandbox.faults.create_latency": 1}
    run = Run(tmp_path, "loadtest", "--duration", "5s", "--max-create-p95", 0.5, settings=settings).finish(1)
    p95 = re.search(r"Failed: .*the create p95 is ([\d.]+) s, above 0.5", run.stdout)
    assert p95 and float(p95[1]) >= 1 and not run.processes(), run.stdout
    (ended,) = [event["time"] for event in run.events("phase") if event["phase"] == "load"]
    assert max(event["time"] - event["seconds"] for event in run.events("sandbox_created")) < ended


def test_the_verdict_leaves_out_the_ramp_and_catches_wrong_rewards_in_both_directions():
    def ending(word, reward, began):
        episode = Episode("e", "t", "g", Outcome.SUBMITTED, reward, turns=(Turn(f"echo {word} >> turns", ""),))
        return Ending.of(episode, began, began + 10)

    load = Load(episodes=4, duration=None, turns=1, think=0, max_create_p95=30, max_failure_rate=0.02)
    events = [
        {"event": "sandbox_created", "episode_id": str(n), "seconds": 170 if n < 2 else 2, "waited": 3}
        for n in range(4)
    ]
    events.append({"event": "create_failed", "episode_id": "0"})
    first_wave = [ending("done", 1, 0), ending("done", None, 0)]
    verdict = judge(load, [*first_wave, ending("done", 1, 10), ending("wrong", 0, 10)], events, 0, 2, 2, "")
    assert (verdict.passed, verdict.create_p95, verdict.failure_rate, verdict.episodes_per_s) == (True, 5, 0, 3 / 20)
    verdict = judge(load, [*first_wave, ending("done", 0, 10), ending("wrong", 1, 10)], events, 1, 2, 2, "")
    assert verdict.reasons == ["2 rewards were wrong", "1 sandboxes leaked"]
    assert len(judge(load, first_wave, events, 0, 2, 2, "").reasons) == 2


def simulated(slots, length, excluded=lambda: False, **flags):
    """The window of a pool whose slots each run one episode after another, each of `length()` seconds."""
    unused = {"episodes": None, "duration": None, "turns": 1, "think": 0, "max_create_p95": 1, "max_failure_rate": 0}
    load = Load(**unused | flags)
    endings = []
    for slot in range(slots):
        now = load.ramp * slot / slots
        for _ in range(30):
            began, now = now, now + length()
            endings.append(Ending(began, now, "sandbox_lost" if excluded() else None, False, False, False, ()))
    if load.episodes:
        endings = sorted(endings, key=lambda one: one.began)[: load.episodes]
    endings = sorted((one for one in endings if one.ended <= (load.duration or 1e9)), key=lambda one: one.ended)
    return count_window(load, endings[: int(min(load.endings_wanted(slots), 1e9))], slots)


@pytest.mark.parametrize("ramp", [0, 3, 17, 40, 55, 130])
@pytest.mark.parametrize("end", [{"waves": 5}, {"episodes": 650}, *({"duration": at} for at in (239, 241, 260))])
def test_the_window_gives_the_true_rate_whatever_the_phase_of_the_waves(ramp, end):
    assert simulated(100, lambda: 40, ramp=ramp, **end).graded_per_s == pytest.approx(100 / 40)


@pytest.mark.parametrize(("waves", "ramp"), [(3, 40), (4, 45), (4, 20)])
def test_the_window_shows_what_delays_and_exclusions_cost(waves, ramp):
    rng = random.Random(0)
    delayed = simulated(4000, lambda: 45 + 9 * (rng.random() < 0.15), waves=waves, ramp=ramp)
    assert delayed.graded_per_s == pytest.approx(4000 / (45 + 9 * 0.15), rel=0.004)
    assert (delayed.waves, delayed.episodes) == (waves - 1, 4000 * (waves - 1))
    thinned = simulated(4000, lambda: 45, lambda: rng.random() < 0.15, waves=waves, ramp=ramp)
    assert thinned.graded_per_s == pytest.approx(0.85 * 4000 / 45, rel=0.015)


def test_a_pool_that_was_not_full_for_a_whole_wave_has_no_window():
    assert simulated(100, lambda: 40, episodes=249) is None and simulated(100, lambda: 40, duration=30) is None
    assert simulated(100, lambda: 40, episodes=250).episodes == 100


def test_the_limiting_stage_is_the_learner_unless_that_waits():
    seconds = {"pool_size": 1, "creates": 9, "commands": 3, "engines": 5}
    stages = [limiting_stage(*case, seconds) for case in ((5, 1, 0.5), (1, 5, 0.5), (1, 5, 0.1))]
    assert stages == ["learner", "staleness", "creates"]
