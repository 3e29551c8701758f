"""What is wrong with a run, apart from its speed, and what to do about it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sandloop.actors.records import Event, Outcome
from sandloop.orchestrator.ops.cost import janitor_advice
from sandloop.orchestrator.ops.failures import INFRASTRUCTURE, POLICY, TASK
from sandloop.orchestrator.ops.report.facts import Facts, qualified
from sandloop.orchestrator.store.saved_run import State
from sandloop.orchestrator.telemetry.bottleneck import PHASES
from sandloop.orchestrator.telemetry.figures import counted, hours

# Shares of episodes or of time, from which a finding is worth the reader's attention.
_MANY_EXCLUDED = 0.02
_MANY_DEATHS = 0.05
_MANY_FAULTS = 0.1
_MUCH_TIME = 0.25
_MUCH_RECOMPUTED = 0.25
_MAX_NAMED = 5
# Engine and learner differ by about 0.01 to 0.1 in bfloat16, and by more than 1 when weights are out of date.
_LOGPROB_GAP = 0.3
_FOR_AN_API = (
    "Pass --outcome engine_lost for the API's words on each. Leave out tasks that its content filter stops, and raise "
    "engine.timeout if it was slow or down."
)


@dataclass(frozen=True)
class Finding:
    """One problem, and what to do about it. The page marks the grave ones."""

    what: str
    remedy: str
    grave: bool = False


def _for_a_load_test(judged: Event) -> str:
    remedies = []
    if judged.get("wrong_rewards"):
        remedies.append("Wrong rewards mean that commands were lost or ran twice, at any size. Run `sandloop doctor`.")
    if judged.get("leaked"):
        remedies.append("Destroys do not take effect. `sandloop janitor` lists what is left.")
    if judged.get("graded") == 0:
        remedies.append("`sandloop doctor` finds the step at which episodes fail.")
    # Each of those answers one reason. The other reasons are slow creates and failures, which load can cause.
    if len(judged["reasons"]) > len(remedies):
        remedies.append("Try a smaller pool.size.")
    return " ".join(remedies)


def _about_its_end(facts: Facts) -> Iterator[Finding]:
    *earlier, last = facts.history.attempts
    if last.state is State.FAILED:
        yield Finding(f"The run failed: {last.error[:1000]}", "Mend that, and run the same command again.", grave=True)
    if last.maybe_live:
        what = "The run holds no lock here, but its last event is recent: it may be live elsewhere, or just killed."
        remedy = "Find out which before you run the same command again, or destroy its sandboxes."
        yield Finding(what, remedy, grave=True)
    elif last.state is State.CRASHED:
        what = "The run ended without a word: it was killed, its node was lost, or this is a copy of a live run."
        then = "Its clients carry on." if facts.is_service else "Training resumes from its last checkpoint."
        yield Finding(what, f"Run the same command again. {then}", grave=True)
    lost = sum(attempt.state in (State.FAILED, State.CRASHED) for attempt in earlier)
    if lost:
        steps = " With a lower checkpoint.every, fewer steps are lost." if facts.steps else ""
        what = f"{counted(lost, 'earlier attempt')} failed or crashed."
        yield Finding(what, f"Cost and failures cover every attempt.{steps}")
    reasons = facts.timeline.loadtest.get("reasons")
    if reasons:
        what = f"The load test failed: {'; '.join(reasons)}."
        yield Finding(what, _for_a_load_test(facts.timeline.loadtest), grave=True)
    stalls = facts.count("stalled")
    if stalls:
        phase = facts.failures.kinds[INFRASTRUCTURE]["stalled"].example
        yield Finding(f"Stalls: {stalls:,}, the last in the {phase} phase.", "The run's stderr has every stack.")


def _about_the_infrastructure(facts: Facts) -> Iterator[Finding]:
    found = facts.failures
    episodes = max(found.episodes, 1)
    where = "the service's own records" if found.hosts_are_workers else "the worst hosts below"
    share = found.ended_by[INFRASTRUCTURE] / episodes
    if share >= _MANY_EXCLUDED:
        kind = next(name for name in found.kinds[INFRASTRUCTURE] if name.startswith("excluded_"))
        what = f"{share:.1%} of episodes were lost to the infrastructure, mostly as {kind.removeprefix('excluded_')}."
        remedy = f"See the worst images and {where}, and run `sandloop doctor`."
        if kind == f"excluded_{Outcome.ENGINE_LOST}" and facts.run.setting("engine.kind") == "api":
            last = found.kinds[INFRASTRUCTURE][kind].example
            what = f"{share:.1%} of episodes were excluded, mostly for want of a reply. The last one: {last}."
            remedy = _FOR_AN_API
        yield Finding(what, remedy, grave=share >= _MANY_FAULTS)
    deaths = facts.count("sandbox_died")
    if deaths / episodes >= _MANY_DEATHS:
        what = f"{counted(deaths, 'sandbox')} died. Of the episodes, {found.recovered:,} recovered and "
        what += f"{found.restarted:,} restarted."
        key = "sandbox.faults.mean_life"
        names = facts.run.environments or [""]
        injected = [qualified(key, name) for name in names if facts.run.setting(key, name)]
        yield Finding(what, f"{injected[0]} injects such deaths." if injected else f"See {where}.")


def _about_the_policy_and_tasks(facts: Facts) -> Iterator[Finding]:
    found = facts.failures
    episodes = max(found.episodes, 1)
    tampered = facts.count(Outcome.TAMPERED)
    share = (found.ended_by[POLICY] - tampered) / episodes
    if share >= _MANY_FAULTS:
        kind = next(name for name in found.kinds[POLICY] if name != Outcome.TAMPERED)
        what = f"{share:.0%} of episodes ended by the policy's fault, mostly as {kind}."
        yield Finding(what, "Read some below, and see whether the timeouts and limits suit the tasks.")
    if tampered:
        example = found.kinds[POLICY][Outcome.TAMPERED].example
        what = f"{counted(tampered, 'episode')} tampered with the grading and got the lowest reward: {example}."
        remedy = "Choose the outcome `tampered` below to read them, or pass --outcome tampered for all of them."
        yield Finding(what, remedy, grave=tampered / episodes >= _MANY_FAULTS)
    broken = found.ended_by[TASK]
    if broken:
        what = f"{counted(broken, 'episode')} met a broken task."
        yield Finding(what, "`sandloop check` says what is wrong with each.")
    if found.set_aside:
        named = "; ".join(f"{task_id} ({why})" for task_id, why in list(found.set_aside.items())[:_MAX_NAMED])
        what = f"Tasks set aside: {len(found.set_aside):,}, such as {named}."
        yield Finding(what, "`sandloop failures` lists them, and `sandloop play` runs one.")
    skips = facts.count("batch_skipped")
    if skips:
        what = f"Batches skipped: {skips:,}, the last as {found.kinds[TASK]['batch_skipped'].example}."
        yield Finding(what, "The events `batch_skipped` name the episodes. See what gave them their rewards.")


def _about_the_clients(facts: Facts) -> Iterator[Finding]:
    """One client's trouble can be lost in the figures of the whole service."""
    failed = facts.count("rollout_failed")
    if failed:
        last = facts.failures.kinds[INFRASTRUCTURE]["rollout_failed"].example
        what = f"{counted(failed, 'rollout')} failed, the last with: {last}"
        yield Finding(what, "The events `rollout_ended` name their clients.", grave=True)
    unlucky = [one for one in facts.clients if one.episodes and one.excluded / one.episodes >= _MANY_FAULTS]
    for client in unlucky[:_MAX_NAMED]:
        kinds = facts.failures.clients[client.name].kinds
        kind = max((name for name in kinds if name.startswith("excluded_")), key=kinds.__getitem__, default="unknown")
        share = client.excluded / client.episodes
        what = f"Client {client.name} lost {share:.0%} of its episodes, mostly as {kind.removeprefix('excluded_')}."
        remedy = "Look at its server." if kind == f"excluded_{Outcome.ENGINE_LOST}" else "Read some of them below."
        yield Finding(what, remedy, grave=True)


def _about_leaks(facts: Facts) -> Iterator[Finding]:
    leaked = facts.cost.parts["leaked"].sandbox_hours
    if leaked:
        what = f"{counted(facts.cost.leaked_sandboxes, 'sandbox')} leaked, for {hours(leaked)} sandbox-hours"
        what += " if the service honours their leases." if facts.cost.unswept else "."
        remedy = "A shorter lease ends a leak sooner."
        if facts.cost.unswept:
            remedy = f"{janitor_advice(facts.run)} {remedy}"
        yield Finding(what, remedy, grave=bool(facts.cost.maybe_still_running))


def _about_learning(facts: Facts) -> Iterator[Finding]:
    rewards = facts.timeline.rewards.columns[1]
    steps = facts.steps
    if rewards.size > 1 and not np.ptp(rewards) and facts.timeline.hardware.get("learners"):
        what = f"All {rewards.size:,} rewards are {rewards[0]:g}, so there is nothing to learn from."
        yield Finding(what, "`sandloop check` tells broken tasks from hard ones.", grave=True)
    diverged = [row for row in steps if not math.isfinite(row.get("optim/grad_norm", 0))]
    if diverged:
        what = f"The gradient was not finite at step {diverged[0]['training_step']}."
        yield Finding(what, "Lower learner.learning_rate.", grave=True)
    unscored = [row for row in facts.rows if "eval/excluded" in row and "eval/scores" not in row]
    if unscored:
        what = f"Evaluations that lost too many episodes to have a score: {len(unscored):,}."
        yield Finding(what, "The events `eval_incomplete` say which episodes, and why.", grave=True)
    gaps = [row.get("debug/vllm_vs_local_logprob_diff_mean", 0) for row in steps]
    gap = np.median(gaps) if gaps else 0
    if gap > _LOGPROB_GAP and facts.timeline.hardware.get("engine") != "scripted":
        what = f"Engine and learner differ by {gap:.2g} in a token's log-probability."
        yield Finding(what, "Lower grpo.async_steps or learner.learning_rate, or set model.fp32_head.")
    for metric, key in (("time/eval", "eval.every"), ("time/saving", "checkpoint.every")):
        share = facts.total(metric) / (facts.total("time/total") or math.inf)
        if share >= _MUCH_TIME:
            what = f"{PHASES[metric].capitalize()} took {share:.0%} of the loop's time."
            yield Finding(what, f"Raise {key} from {facts.run.setting(key)}.")


def for_a_larger_cache(facts: Facts) -> tuple[str, str]:
    """The setting that gives the episodes more cache, and how to change it."""
    setting = facts.run.setting
    fewer = "A lower pool.size holds fewer sandboxes that only wait."
    if setting("engine.cache_tokens"):
        given = setting("engine.cache_tokens")
        return "engine.cache_tokens", f"Raise engine.cache_tokens from {given:,} if the cache holds more. {fewer}"
    if facts.timeline.hardware.get("device") == "cpu":
        return "engine.cache_size", f"Raise engine.cache_size if there is memory to spare. {fewer}"
    return "engine.count", (
        f"Raise engine.count from {setting('engine.count')}, or give each engine more memory with "
        f"engine.gpu_memory_utilization or engine.tensor_parallel. {fewer}"
    )


def _about_the_cache(facts: Facts) -> Iterator[Finding]:
    found, lost = facts.timeline.cache_rates or (0, 0)
    if lost < _MUCH_RECOMPUTED:
        return
    what = (
        f"The engines' cache thrashes: {lost:.0%} of prompt tokens had been dropped from it between an episode's "
        f"turns, and were computed again. Its hit rate is {found:.0%}."
    )
    given = facts.run.setting("engine.cache_tokens")
    if given is None:
        yield Finding(what, f"Episodes keep their room only during short commands. {for_a_larger_cache(facts)[1]}")
    else:
        yield Finding(what, f"Unset engine.cache_tokens, which is {given:,}, so that episodes wait for room in it.")


def findings_in(facts: Facts) -> list[Finding]:
    """The grave ones first."""
    found = [
        *_about_its_end(facts),
        *_about_the_infrastructure(facts),
        *_about_the_policy_and_tasks(facts),
        *_about_the_clients(facts),
        *_about_leaks(facts),
        *_about_the_cache(facts),
        *_about_learning(facts),
    ]
    return sorted(found, key=lambda finding: not finding.grave)
