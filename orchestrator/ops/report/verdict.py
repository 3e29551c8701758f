"""What limits a run, and which setting to change."""

from dataclasses import dataclass

import numpy as np

from sandloop.orchestrator.config.sections import GrpoSettings
from sandloop.orchestrator.ops.report.facts import Facts, qualified
from sandloop.orchestrator.ops.report.findings import Finding, findings_in, for_a_larger_cache
from sandloop.orchestrator.telemetry.bottleneck import PHASES, WORDS
from sandloop.orchestrator.telemetry.figures import counted

_MANY_FAILED_CREATES = 0.1
# A smaller share would be printed as 0%.
_LEAST_SHARE = 0.005
_TO_RESUME = " To resume with that, add `--run.accept_changes true`."


@dataclass(frozen=True)
class Verdict:
    """The top of the report: the stage that limits the run, the setting to change, and other problems."""

    limited_by: str | None
    headline: str
    evidence: str
    setting: str | None
    remedy: str
    findings: list[Finding]


def _limit(facts: Facts) -> tuple[str | None, str]:
    """The stage that limits the run, and the evidence for it."""
    found = _limit_of_steps(facts) or _limit_of_episodes(facts)
    if found:
        return found
    if facts.count("service_full") or facts.count("create_failed"):
        return "creates", "Creates were refused or failed, and no episode has got further."
    return None, "No step has ended, and no episode has said where its time went."


def _limit_of_steps(facts: Facts) -> tuple[str, str] | None:
    """Each step names its own limit, and counts by its length."""
    steps = facts.steps
    seconds = dict.fromkeys(WORDS, 0.0)
    for row in steps:
        length = row.get("time/total", 0) - row.get("time/eval", 0) - row.get("time/saving", 0)
        for stage in WORDS:
            seconds[stage] += length * row.get(f"limited_by/{stage}", 0)
    if not any(seconds.values()):
        return None
    stage = max(seconds, key=seconds.__getitem__)
    spent = {words: facts.total(metric) for metric, words in PHASES.items()}
    whole = max(facts.total("time/total"), sum(spent.values()), 1e-9)
    shares = [f"{words} {part / whole:.0%}" for words, part in spent.items() if part / whole >= _LEAST_SHARE]
    count = facts.total(f"limited_by/{stage}")
    evidence = f"That was so in {count:,.0f} of {counted(len(steps), 'step')}. The loop's time: {', '.join(shares)}."
    return stage, evidence


def _limit_of_episodes(facts: Facts) -> tuple[str, str] | None:
    """For a run without steps: where the episodes spent their time."""
    waits = {stage: float(values.sum()) for stage, values in facts.timeline.stage_seconds().items()}
    if not facts.is_service:
        del waits["pool_size"]  # An evaluation queues more episodes than any pool holds.
    whole = sum(waits.values())
    if not whole:
        return None
    ranked = sorted(waits, key=lambda stage: -waits[stage])
    shown = [stage for stage in ranked if waits[stage] / whole >= _LEAST_SHARE]
    shares = [f"{waits[stage] / whole:.0%} for {WORDS[stage]}" for stage in shown]
    time = "their time" if facts.is_service else "their time in a slot"
    return ranked[0], f"Of {time}, episodes waited {', '.join(shares)}."


def _environment(stage: str, facts: Facts) -> str | None:
    """The one that the remedy is for, if the run has several."""
    if stage != "pool_size" or facts.is_service:
        return facts.timeline.slowest_environment(stage)
    last = facts.steps[-1]
    return max(facts.run.environments, key=lambda one: last.get(f"pool/{one}/acquire_wait_s_mean", 0), default=None)


def _for_the_pool(facts: Facts, name: str | None) -> tuple[str, str]:
    run = facts.run
    key = "pool.size"
    size = run.setting(key, name)
    batch = run.setting("grpo.prompts_per_step") * run.setting("grpo.samples_per_prompt")
    ahead = batch * (run.setting("grpo.async_steps") + 1)
    if not name and ahead > size and not facts.is_service:
        return key, f"Raise {key} from {size:,} towards {ahead:,}, the episodes that the loop starts at a time."
    return key, f"Raise {key} from {size:,}, for example to {2 * size:,}."


def _for_creates(facts: Facts, name: str | None) -> tuple[str, str]:
    _, waited, took = facts.timeline.creates.columns
    refusals = facts.count("service_full")
    if refusals and waited.sum() >= took.sum():
        return "pool.size", (
            f"The service was full {counted(refusals, 'time')}. Give it more room, or lower pool.size from "
            f"{facts.run.setting('pool.size', name):,} to the level at which the plot of saturation flattens."
        )
    if not took.size or facts.count("create_failed") > _MANY_FAILED_CREATES * took.size:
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
    """The setting to change, and how. `name` is the environment's, if the run has several."""
    setting = facts.run.setting
    cores = " On CPUs, that helps only with cores to spare." if facts.timeline.hardware.get("device") == "cpu" else ""
    match stage:
        case "pool_size":
            return _for_the_pool(facts, name)
        case "images":
            return "images.parallel", (
                "Run `sandloop images build` on the tasks before the run, or raise images.parallel if there are "
                "cores to spare."
            )
        case "creates":
            return _for_creates(facts, name)
        case "commands" if facts.timeline.is_loadtest:
            return "pool.workers", "The commands do no work, so this is the service's latency, or too few pool.workers."
        case "commands":
            more = " A higher grpo.async_steps hides the wait, at the price of staler samples." if facts.steps else ""
            return "sandbox.cpus", (
                f"Raise sandbox.cpus from {setting('sandbox.cpus', name):g} if commands compute, or lower "
                f"env.command_timeout if they hang.{more}"
            )
        case "engines" if facts.timeline.is_loadtest:
            return "pool.size", "That is the load test's own --think, so the service keeps up. Try a larger pool.size."
        case "engines" if facts.is_service:
            return "pool.size", (
                "An episode holds its slot while it waits for a reply. Give slow clients' servers more room, or raise "
                f"pool.size from {setting('pool.size', name):,} if they can take more requests at once."
            )
        case "engines" if setting("engine.kind") in ("api", "server"):
            return "pool.size", (
                f"The model runs elsewhere. Raise pool.size from {setting('pool.size', name):,} if its server has room "
                "for more requests at once. If it limits their rate, that does not help."
            )
        case "engines":
            return "engine.count", f"Raise engine.count from {setting('engine.count')}.{cores}"
        case "cache":
            return for_a_larger_cache(facts)
        case "staleness":
            ahead = setting("grpo.async_steps")
            most = setting("grpo.max_staleness")
            bound = GrpoSettings.model_construct(async_steps=ahead, max_staleness=most).staleness_bound
            return (
                "grpo.max_staleness",
                f"Long episodes are dropped. Raise grpo.max_staleness from {bound}.{_TO_RESUME}",
            )
    if facts.total("time/weight_sync") > facts.total("time/training"):
        return "grpo.prompts_per_step", (
            "Sending the weights takes longer than training. Raise grpo.prompts_per_step from "
            f"{setting('grpo.prompts_per_step')}, so that it happens less often.{_TO_RESUME}"
        )
    return "learner.count", f"Raise learner.count from {setting('learner.count')}.{cores}"


def verdict_on(facts: Facts) -> Verdict:
    findings = findings_in(facts)
    stage, evidence = _limit(facts)
    if stage is None:
        return Verdict(None, "What limits this run is not known yet.", evidence, None, "", findings)
    rates = facts.timeline.cache_rates
    if rates and stage in ("engines", "cache"):
        evidence += f" The prefix cache's hit rate was {rates[0]:.0%}."
    name = _environment(stage, facts)
    setting, remedy = (qualified(text, name) for text in _remedy(stage, facts, name))
    return Verdict(stage, f"This run is limited by {WORDS[stage]}.", evidence, setting, remedy, findings)
