"""What limits a run, which setting to change, and what else is wrong with it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from actors.records import Event
from orchestrator.ops.cost import Cost, janitor_advice
from orchestrator.ops.failures import INFRASTRUCTURE, POLICY, TASK, Failures
from orchestrator.ops.figures import counted, hours
from orchestrator.ops.report.charts import Rows
from orchestrator.ops.report.timeline import Timeline
from orchestrator.scheduler import GrpoSettings
from orchestrator.telemetry.bottleneck import PHASES, WORDS
from orchestrator.telemetry.saved_run import History, SavedRun, State

# Shares of rollouts or of time, from which a finding is worth the reader's attention.
_MANY_EXCLUDED, _MANY_DEATHS, _MANY_FAULTS, _MUCH_TIME = 0.02, 0.05, 0.1, 0.25
# Engine and learner differ by about 0.01 to 0.1 in bfloat16, and by more than 1 when weights are out of date.
_LOGPROB_GAP = 0.3
_NEW_RUN = " A run does not resume with that changed."
_OF_AN_ENVIRONMENT = re.compile(r"\b(?:env|pool|sandbox)\.[a-z_]+")


@dataclass(frozen=True)
class Finding:
    what: str
    remedy: str
    grave: bool = False


@dataclass(frozen=True)
class Verdict:
    limited_by: str | None
    headline: str
    evidence: str
    setting: str | None
    remedy: str
    findings: list[Finding]


@dataclass(frozen=True)
class Facts:
    run: SavedRun
    history: History
    rows: Rows
    timeline: Timeline
    failures: Failures
    cost: Cost

    @property
    def steps(self) -> Rows:
        return [row for row in self.rows if row["training_step"]]

    def total(self, metric: str) -> float:
        return sum(row.get(metric, 0) for row in self.steps)

    def count(self, kind: str) -> int:
        return sum(kinds[kind].count for kinds in self.failures.kinds.values() if kind in kinds)


def _limit(facts: Facts) -> tuple[str | None, str]:
    """Steps count by their length. Without any, the episodes say where their time went."""
    steps, seconds = facts.steps, defaultdict[str, float](float)
    for row in steps:
        own = row.get("time/total", 0) - row.get("time/eval", 0) - row.get("time/saving", 0)
        for stage in WORDS:
            seconds[stage] += own * row.get(f"limited_by/{stage}", 0)
    if any(seconds.values()):
        stage = max(seconds, key=seconds.__getitem__)
        spent = {words: facts.total(metric) for metric, words in PHASES.items()}
        whole = max(facts.total("time/total"), sum(spent.values()), 1e-9)
        shares = [f"{words} {part / whole:.0%}" for words, part in spent.items() if part / whole >= 0.005]
        count = facts.total(f"limited_by/{stage}")
        return (
            stage,
            f"That was so in {count:,.0f} of {counted(len(steps), 'step')}. The loop's time: {', '.join(shares)}.",
        )
    waits = {stage: float(values.sum()) for stage, values in facts.timeline.stage_seconds().items()}
    del waits["pool_size"]  # An evaluation queues more episodes than any pool holds.
    if whole := sum(waits.values()):
        ranked = sorted(waits, key=lambda stage: -waits[stage])
        shares = [f"{waits[stage] / whole:.0%} for {WORDS[stage]}" for stage in ranked if waits[stage] / whole >= 0.005]
        return ranked[0], f"Of their time in a slot, episodes waited {', '.join(shares)}."
    if facts.count("service_full") or facts.count("create_failed"):
        return "creates", "Creates were refused or failed, and no episode has got further."
    return None, "No step has ended, and no episode has said where its time went."


def _qualified(text: str, environment: str | None) -> str:
    return _OF_AN_ENVIRONMENT.sub(lambda key: f"environments.{environment}.{key[0]}", text) if environment else text


def _environment(stage: str, facts: Facts) -> str | None:
    """The one that the remedy is for, if the run has several."""
    if stage != "pool_size":
        return facts.timeline.slowest_environment(stage)
    last = facts.steps[-1]
    return max(facts.run.environments, key=lambda one: last.get(f"pool/{one}/acquire_wait_s_mean", 0), default=None)


def _for_the_pool(facts: Facts, name: str | None) -> tuple[str, str]:
    run, key = facts.run, "pool.size"
    size = run.setting(key, name)
    batch = run.setting("grpo.prompts_per_step") * run.setting("grpo.samples_per_prompt")
    ahead = batch * (run.setting("grpo.async_steps") + 1)
    if not name and ahead > size:
        return key, f"Raise {key} from {size:,} towards {ahead:,}, the episodes that the loop starts at a time."
    return key, f"Raise {key} from {size:,}, for example to {2 * size:,}."


def _for_creates(facts: Facts, name: str | None) -> tuple[str, str]:
    _, waited, took = facts.timeline.creates.columns
    if (refusals := facts.count("service_full")) and waited.sum() >= took.sum():
        return "pool.size", (
            f"The service was full {counted(refusals, 'time')}. Give it more room, or lower pool.size from "
            f"{facts.run.setting('pool.size', name):,} to the level at which the plot of saturation flattens."
        )
    if not took.size or facts.count("create_failed") > _MANY_FAULTS * took.size:
        return "sandbox.create_timeout", (
            "Creates fail. `sandloop doctor` finds the step at which; if they time out, raise sandbox.create_timeout."
        )
    if waited.sum() > took.sum():
        return "sandbox.creates_in_flight", (
            "Creates wait for their turn longer than they take. Raise sandbox.creates_in_flight from "
            f"{facts.run.setting('sandbox.creates_in_flight', name):,}, and sandbox.max_creates_in_flight with it."
        )
    return "sandbox.image_prefix", (
        f"A create takes {np.median(took):.3g} s at the median, and {np.percentile(took, 95):.3g} s at p95. If pulls "
        "are the cause, set sandbox.image_prefix to a mirror near the nodes. Else keep more nodes warm."
    )


def _remedy(stage: str, facts: Facts, name: str | None) -> tuple[str, str]:
    setting = facts.run.setting
    cores = " On CPUs, that helps only with cores to spare." * (facts.timeline.hardware.get("device") == "cpu")
    match stage:
        case "pool_size":
            return _for_the_pool(facts, name)
        case "creates":
            return _for_creates(facts, name)
        case "commands" if facts.timeline.is_loadtest:
            return "pool.workers", "The commands do no work, so this is the service's latency, or too few pool.workers."
        case "commands":
            more = " A higher grpo.async_steps hides the wait, at the price of staler samples." * bool(facts.steps)
            return "sandbox.cpus", (
                f"Raise sandbox.cpus from {setting('sandbox.cpus', name):g} if commands compute, or lower "
                f"env.command_timeout if they hang.{more}"
            )
        case "engines" if facts.timeline.is_loadtest:
            return "pool.size", "That is the load test's own --think, so the service keeps up. Try a larger pool.size."
        case "engines":
            return "engine.count", f"Raise engine.count from {setting('engine.count')}.{cores}"
        case "staleness":
            ahead, most = setting("grpo.async_steps"), setting("grpo.max_staleness")
            bound = GrpoSettings.model_construct(async_steps=ahead, max_staleness=most).staleness_bound
            return "grpo.max_staleness", f"Long episodes are dropped. Raise grpo.max_staleness from {bound}.{_NEW_RUN}"
    if facts.total("time/weight_sync") > facts.total("time/training"):
        return "grpo.prompts_per_step", (
            "Sending the weights takes longer than training. Raise grpo.prompts_per_step from "
            f"{setting('grpo.prompts_per_step')}, so that it happens less often.{_NEW_RUN}"
        )
    return "learner.count", f"Raise learner.count from {setting('learner.count')}.{cores}"


def _for_a_load_test(judged: Event) -> str:
    remedies = {
        "Wrong rewards mean that commands were lost or ran twice, at any size. Run `sandloop doctor`.": (
            judged.get("wrong_rewards")
        ),
        "Destroys do not take effect. `sandloop janitor` lists what is left.": judged.get("leaked"),
        "`sandloop doctor` finds the step at which episodes fail.": judged.get("graded") == 0,
    }
    found = [remedy for remedy, applies in remedies.items() if applies]
    # Each of those is one reason. The others are slow creates and failures, which load can cause.
    return " ".join(found + ["Try a smaller pool.size."] * (len(judged["reasons"]) > len(found)))


def _about_its_end(facts: Facts) -> Iterator[Finding]:
    *earlier, last = facts.history.attempts
    if last.state is State.FAILED:
        yield Finding(f"The run failed: {last.error[:1000]}", "Mend that, and run the same command again.", grave=True)
    if last.maybe_live:
        what = "The run holds no lock here, but its last event is recent: it may be live elsewhere, or just killed."
        yield Finding(what, "Find out which before you run the same command again, or destroy its sandboxes.", True)
    elif last.state is State.CRASHED:
        what = "The run ended without a word: it was killed, its node was lost, or this is a copy of a live run."
        yield Finding(what, "Run the same command again. Training resumes from its last checkpoint.", grave=True)
    if lost := sum(attempt.state in (State.FAILED, State.CRASHED) for attempt in earlier):
        steps = " With a lower checkpoint.every, fewer steps are lost." * bool(facts.steps)
        what = f"{counted(lost, 'earlier attempt')} failed or crashed."
        yield Finding(what, f"Cost and failures cover every attempt.{steps}")
    if reasons := facts.timeline.loadtest.get("reasons"):
        what = f"The load test failed: {'; '.join(reasons)}."
        yield Finding(what, _for_a_load_test(facts.timeline.loadtest), grave=True)
    if stalls := facts.count("stalled"):
        phase = facts.failures.kinds[INFRASTRUCTURE]["stalled"].example
        yield Finding(f"Stalls: {stalls:,}, the last in the {phase} phase.", "The run's stderr has every stack.")


def _about_rollouts(facts: Facts) -> Iterator[Finding]:
    found, rollouts = facts.failures, max(facts.failures.rollouts, 1)
    where = "the service's own records" if found.hosts_are_workers else "the worst hosts below"
    if (share := found.ended_by[INFRASTRUCTURE] / rollouts) >= _MANY_EXCLUDED:
        kind = next(name for name in found.kinds[INFRASTRUCTURE] if name.startswith("excluded_"))
        what = f"{share:.1%} of rollouts were lost to the infrastructure, mostly as {kind.removeprefix('excluded_')}."
        yield Finding(what, f"See the worst images and {where}, and run `sandloop doctor`.", share >= _MANY_FAULTS)
    if (deaths := facts.count("sandbox_died")) / rollouts >= _MANY_DEATHS:
        what = f"{counted(deaths, 'sandbox')} died. Of the rollouts, {found.recovered:,} recovered and "
        what += f"{found.restarted:,} restarted."
        key, names = "sandbox.faults.mean_life", facts.run.environments or [""]
        injected = [_qualified(key, name) for name in names if facts.run.setting(key, name)]
        yield Finding(what, f"{injected[0]} injects such deaths." if injected else f"See {where}.")
    if (share := found.ended_by[POLICY] / rollouts) >= _MANY_FAULTS:
        what = f"{share:.0%} of rollouts ended by the policy's fault, mostly as {next(iter(found.kinds[POLICY]))}."
        yield Finding(what, "Read some below, and see whether the timeouts and limits suit the tasks.")
    if broken := found.ended_by[TASK]:
        what = f"{counted(broken, 'rollout')} met a broken task. Tasks set aside: {facts.count('task_set_aside'):,}."
        yield Finding(what, "`sandloop check` says what is wrong with each.")
    if leaked := facts.cost.parts["leaked"].sandbox_hours:
        what = f"{counted(facts.cost.leaked_sandboxes, 'sandbox')} leaked, for {hours(leaked)} sandbox-hours"
        what += " if the service honours their leases." if facts.cost.unswept else "."
        remedy = f"{janitor_advice(facts.run)} " * bool(facts.cost.unswept) + "A shorter lease ends a leak sooner."
        yield Finding(what, remedy, grave=bool(facts.cost.maybe_still_running))


def _about_learning(facts: Facts) -> Iterator[Finding]:
    rewards, steps = facts.timeline.rewards.columns[1], facts.steps
    if rewards.size > 1 and not np.ptp(rewards) and facts.timeline.hardware.get("learners"):
        what = f"All {rewards.size:,} rewards are {rewards[0]:g}, so there is nothing to learn from."
        yield Finding(what, "`sandloop check` tells broken tasks from hard ones.", grave=True)
    if diverged := [row for row in steps if not math.isfinite(row.get("optim/grad_norm", 0))]:
        what = f"The gradient was not finite at step {diverged[0]['training_step']}."
        yield Finding(what, "Lower learner.learning_rate.", grave=True)
    gaps = [row.get("debug/vllm_vs_local_logprob_diff_mean", 0) for row in steps]
    if gaps and facts.timeline.hardware.get("engine") != "scripted" and (gap := np.median(gaps)) > _LOGPROB_GAP:
        what = f"Engine and learner differ by {gap:.2g} in a token's log-probability."
        yield Finding(what, "Lower grpo.async_steps or learner.learning_rate, or set model.fp32_head.")
    for metric, key in (("time/eval", "eval.every"), ("time/saving", "checkpoint.every")):
        if (share := facts.total(metric) / (facts.total("time/total") or math.inf)) >= _MUCH_TIME:
            what = f"{PHASES[metric].capitalize()} took {share:.0%} of the loop's time."
            yield Finding(what, f"Raise {key} from {facts.run.setting(key)}.")


def verdict_on(facts: Facts) -> Verdict:
    found = [*_about_its_end(facts), *_about_rollouts(facts), *_about_learning(facts)]
    findings = sorted(found, key=lambda finding: not finding.grave)
    stage, evidence = _limit(facts)
    if stage is None:
        return Verdict(None, "What limits this run is not known yet.", evidence, None, "", findings)
    name = _environment(stage, facts)
    setting, remedy = (_qualified(text, name) for text in _remedy(stage, facts, name))
    return Verdict(stage, f"This run is limited by {WORDS[stage]}.", evidence, setting, remedy, findings)
