"""A load test's plan, and its verdict. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from sandloop.actors.envs.bash_tool import SUBMIT_MARKER
from sandloop.actors.records import Episode, Event, File, Task
from sandloop.actors.settings import Delay, Duration, Settings
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan

_RIGHT = "done"
_WRONG = "wrong"


class Load(Settings):
    """The command's flags."""

    episodes: int | None = Field(ge=1)
    duration: Duration | None
    waves: int | None = Field(None, ge=2)
    ramp: Delay = 0
    turns: int = Field(ge=1, le=10_000)
    think: Delay
    max_create_p95: Delay
    max_failure_rate: float = Field(ge=0, le=1)

    def endings_wanted(self, slots: int) -> float:
        """With `waves`, the test ends with its window, in the middle of the last wave."""
        return (self.waves - 1) * slots + slots // 2 + 1 if self.waves else float("inf")


@dataclass(frozen=True)
class Window:
    """The episodes that ended in a stretch of the test in which every slot was in use."""

    waves: int
    episodes: int
    seconds: float
    graded_per_s: float


@dataclass(frozen=True)
class LoadTestResult:
    """What `sandloop loadtest` measured, and whether that passes. Times are in seconds."""

    episodes: int
    graded: int
    episodes_per_s: float
    """Over the whole test, with its ramp and its drain."""
    window: Window | None
    wrong_rewards: int
    recovered: int
    restarted: int
    excluded: int
    leaked: int
    in_use_peak: int
    create_p50: float | None
    create_p95: float | None
    create_p99: float | None
    exec_p50: float | None
    exec_p95: float | None
    exec_p99: float | None
    failures: dict[str, int]
    failure_rate: float
    passed: bool
    reasons: list[str]
    run_dir: str


@dataclass(frozen=True, slots=True)
class Ending:
    """The little that is kept of an episode."""

    began: float
    ended: float
    excluded_as: str | None
    wrong: bool
    recovered: bool
    restarted: bool
    call_seconds: tuple[float, ...]

    @classmethod
    def of(cls, episode: Episode, began: float, ended: float) -> "Ending":
        deserved = bool(episode.turns) and f"echo {_RIGHT} " in (episode.turns[-1].command or "")
        if episode.excluded:
            return cls(began, ended, episode.outcome, False, False, False, episode.call_seconds)
        restarted = episode.restarts > 0
        recovered = episode.recoveries > 0 and not restarted
        return cls(began, ended, None, episode.reward != deserved, recovered, restarted, episode.call_seconds)


def plan_load(config: Config, load: Load) -> Plan:
    """Each turn adds a line to a file, so one that is lost or run twice shows. A quarter of episodes must fail."""
    lines = [f"turn-{turn}" for turn in range(1, load.turns)]
    last = [f"```bash\necho {word} >> turns; echo {SUBMIT_MARKER}\n```" for word in (_RIGHT, _RIGHT, _RIGHT, _WRONG)]
    script = [*(f"```bash\necho {line} >> turns\n```" for line in lines), last]
    expected = "\n".join([*lines, _RIGHT])
    test = f'[ "$(<turns)" = "{expected}" ]; echo $((!$?)) > "$SANDLOOP_VERIFIER/reward.txt"\n'
    task = Task("load", "terminal", ({"role": "user", "content": "Count."},), {"tests/test.sh": File(test.encode())})
    changes = {
        "engine": {"kind": "scripted", "script": script, "latency": load.think, "count": 1},
        "env": {"kind": "terminal", "max_turns": load.turns, "action_format": "fenced", "reward": None},
        "rollout": {"max_tokens": 1 << 30, "turn_tokens": 1024},
        "run": {"device": "cpu"},
    }
    sections = {name: getattr(config, name).model_copy(update=update) for name, update in changes.items()}
    return Plan(config.model_copy(update=sections), [], [task])


def _percentiles(name: str, values: Sequence[float]) -> dict[str, float | None]:
    return {f"{name}_p{rank}": float(np.percentile(values, rank)) if values else None for rank in (50, 95, 99)}


def count_window(load: Load, endings: Sequence[Ending], slots: int) -> Window | None:
    """From the middle of the first wave of endings, for as many whole waves as the pool stayed full. None if for none.

    A wave is as many endings as there are slots. Slots that start together end in bursts, so the rate in a window of
    fixed length would depend on where its edges fall. These edges fall at the same point of a wave.
    """
    if not endings:
        return None
    in_order = sorted(endings, key=lambda one: one.ended)
    full_from = min(one.began for one in endings) + load.ramp
    first = max(slots // 2, sum(one.ended < full_from for one in endings))
    last = len(in_order) - 1
    if load.episodes:
        last = min(last, load.episodes - slots)  # The first ending that leaves its slot empty.
    waves = (last - first) // slots
    if waves < 1:
        return None
    counted = in_order[first + 1 : first + 1 + waves * slots]
    seconds = counted[-1].ended - in_order[first].ended
    return Window(waves, len(counted), seconds, sum(not one.excluded_as for one in counted) / seconds)


def judge(
    load: Load, endings: Sequence[Ending], events: Iterable[Event], leaked: int, slots: int, peak: int, run_dir: str
) -> LoadTestResult:
    """The ramp is the first wave of episodes, which all ask at once. It is left out if anything comes after it."""
    kinds = ("sandbox_created", "create_failed", "service_full", "sandbox_died", "sandbox_destroy_failed")
    seen = [event for event in events if event["event"] in kinds]
    ramp_ends = min((one.ended for one in endings), default=0.0)
    steady = [one for one in endings if one.began >= ramp_ends]
    creates = [e for e in seen if e["event"] in kinds[:2] and (not steady or int(e["episode_id"]) >= peak)]
    failed = sum(e["event"] == "create_failed" for e in creates)
    rate = (failed + sum(bool(one.excluded_as) for one in steady or endings)) / max(failed + len(steady or endings), 1)
    times = _percentiles("create", [e["waited"] + e["seconds"] for e in creates if e["event"] == "sandbox_created"])
    times |= _percentiles("exec", [seconds for one in endings for seconds in one.call_seconds])
    graded = sum(not one.excluded_as for one in endings)
    wrong = sum(one.wrong for one in endings)
    p95 = times["create_p95"] or 0
    checks = {
        "no episode was graded": not graded,
        f"{wrong} rewards were wrong": wrong,
        f"{leaked} sandboxes leaked": leaked,
        f"the create p95 is {p95:.3g} s, above {load.max_create_p95:g}": p95 > load.max_create_p95,
        f"the failure rate is {rate:.1%}, above {load.max_failure_rate:.1%}": rate > load.max_failure_rate,
    }
    failures = Counter(event["event"] for event in seen if event["event"] != "sandbox_created")
    failures.update(f"excluded_{one.excluded_as}" for one in endings if one.excluded_as)
    span = max(one.ended for one in endings) - min(one.began for one in endings) if endings else 1
    return LoadTestResult(
        episodes=len(endings),
        graded=graded,
        episodes_per_s=graded / span,
        window=count_window(load, endings, slots),
        wrong_rewards=wrong,
        recovered=sum(one.recovered for one in endings),
        restarted=sum(one.restarted for one in endings),
        excluded=len(endings) - graded,
        leaked=leaked,
        in_use_peak=peak,
        **times,
        failures=dict(failures),
        failure_rate=rate,
        passed=not any(checks.values()),
        reasons=[reason for reason, holds in checks.items() if holds],
        run_dir=run_dir,
    )
