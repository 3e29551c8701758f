"""The numbers behind each plot. The page draws them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from sandloop.orchestrator.config.sections import pool_label
from sandloop.orchestrator.ops.report.effort import Effort
from sandloop.orchestrator.ops.report.facts import Facts, Rows
from sandloop.orchestrator.ops.report.timeline import Numbers, Timeline
from sandloop.orchestrator.store.saved_run import RunHistory, SavedRun
from sandloop.orchestrator.telemetry.bottleneck import PHASES

_FINE_SPANS = 120
_COARSE_SPANS = 30
_MAX_STEPS = 1000
_MAX_BARS = 100
_MAX_KINDS = 5
_MAX_CLIENTS = 6
_MAX_PARTS = 24
_PART = re.compile(r"(?P<kind>env|eval)(?:/(?P<environment>[^/]+))??/reward/(?P<part>.+)", re.DOTALL)
HELD_OUT = "eval/scores"
TRAINING_REWARD = "val/avg_group_performance_pre_filter"
NO_MEASURE_OF_PROGRESS = "The training reward depends on which tasks are drawn. Judge progress by the held-out reward."
LEARNER = {
    "optim/grad_norm": "Gradient norm",
    "policy/entropy_avg": "Entropy",
    "debug/vllm_vs_local_logprob_diff_mean": "Log-probability gap",
    "val/sequence_lengths": "Sampled tokens an episode",
    "lr": "Learning rate",
    "debug/weight_sync_drift": "Drift after a weight sync",
    "learner/tokens_per_s": "Learner's tokens a second",
    "learner/mfu": "Share of peak FLOPs",
}
Axis = Literal["step", "episodes", "time"]


@dataclass(frozen=True)
class Series:
    """One line, or one set of bars, of a chart."""

    name: str
    points: list[tuple[float, float]]
    style: Literal["line", "dots", "joined", "area", "bars", "limit"] = "line"
    """Bars are stacked, and all of a chart's have the same x values."""
    colour: int | None = None
    """Unset: by its place in the chart."""


@dataclass(frozen=True)
class Mark:
    """A line across a chart, where a run's settings changed or where it branched off."""

    x: float
    label: str
    colour: int | None = None


@dataclass(frozen=True)
class Chart:
    """One plot, as `charts.js` takes it. `resumes` marks where later attempts began."""

    title: str
    x: Axis
    series: list[Series]
    unit: Literal["", "s", "$"] = ""
    resumes: list[float] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    note: str = ""


class Clock:
    """Cuts the time for which the run was running into equal spans. The pauses between attempts take no room."""

    def __init__(self, history: RunHistory, spans: int) -> None:
        lengths = [attempt.ended - attempt.began for attempt in history.attempts]
        self._wall = np.maximum.accumulate([time for one in history.attempts for time in (one.began, one.ended)])
        # For the start and the end of each attempt, `_wall` has the time and this has the seconds run until then.
        self._running = np.repeat(np.cumsum([0, *lengths]), 2)[1:-1]
        self.edges = np.linspace(0, max(history.seconds, 1e-3), spans + 1)
        self.middles = (self.edges[:-1] + self.edges[1:]) / 2
        self.resumes: list[float] = self._running[2::2].tolist()

    def _elapsed(self, times: Numbers | Sequence[float]) -> Numbers:
        return np.asarray(np.interp(times, self._wall, self._running))

    def sums(self, times: Numbers | Sequence[float], weights: Numbers | None = None) -> Numbers:
        return np.histogram(self._elapsed(times), self.edges, weights=weights)[0].astype(float)

    def means(self, times: Numbers, values: Numbers) -> Numbers:
        counts = self.sums(times)
        return np.asarray(self.sums(times, values) / np.where(counts, counts, np.nan))

    def percentile(self, times: Numbers, values: Numbers, rank: float) -> Numbers:
        """NaN for a span that has no value."""
        spans = np.digitize(self._elapsed(times), self.edges[1:-1])
        own = (values[spans == span] for span in range(len(self.middles)))
        return np.array([np.percentile(part, rank) if part.size else np.nan for part in own])

    def accrued(self, began: Numbers, ended: Numbers, rates: Numbers) -> Numbers:
        """At each edge, the sum of each interval's seconds so far times its rate."""

        def since(times: Numbers) -> Numbers:
            # The sum of rate * (edge - time), over the times before each edge.
            total_rate = self.sums(times, rates).cumsum()
            weighted_times = self.sums(times, rates * self._elapsed(times)).cumsum()
            return np.concatenate([[0], self.edges[1:] * total_rate - weighted_times])

        return np.maximum(since(began) - since(ended), 0)


def _points(xs: Iterable[float], ys: Iterable[float]) -> list[tuple[float, float]]:
    return [(round(float(x), 3), float(f"{y:.5g}")) for x, y in zip(xs, ys, strict=True) if math.isfinite(y)]


def by_step(rows: Rows, metric: str, most: int = _MAX_STEPS) -> list[tuple[float, float]]:
    """Beyond `most` steps, the means of neighbours."""
    pairs = np.array([(row["training_step"], row[metric]) for row in rows if metric in row], float).reshape(-1, 2)
    if len(pairs) > most:
        pairs = np.array([part.mean(axis=0) for part in np.array_split(pairs, most)])
    return _points(pairs[:, 0], pairs[:, 1])


def on_axis(rows: Rows, axis: Axis, effort: Effort) -> Rows:
    """For the axis of episodes, each row has the episodes spent so far in place of its step."""
    if axis != "episodes":
        return rows
    spent = effort.spent_by([int(row["training_step"]) for row in rows])
    return [row | {"training_step": episodes} for row, episodes in zip(rows, spent, strict=True)]


def marks_of(facts: Facts, axis: Axis, colour: int | None = None) -> list[Mark]:
    """A chart by time has none, since it marks every resume."""
    if axis == "time":
        return []
    labels = facts.change_log.labels()
    places = facts.effort.spent_by(list(labels)) if axis == "episodes" else list(labels)
    return [Mark(x, label, colour) for x, label in zip(places, labels.values(), strict=True)]


def reward_parts(rows: Rows) -> dict[str, dict[str, str]]:
    """The metrics of a reward's parts, by the part's name and then by what each is of. Of very many, the first."""
    parts: dict[str, dict[str, str]] = {}
    for metric in dict.fromkeys(metric for row in rows for metric in row):
        named = _PART.fullmatch(metric)
        if named and (named["part"] in parts or len(parts) < _MAX_PARTS):
            words = ["held-out" if named["kind"] == "eval" else None, named["environment"]]
            parts.setdefault(named["part"], {})[" ".join(filter(None, words))] = metric
    return parts


def _parts(rows: Rows) -> list[Chart]:
    """Each on its own, since one may be a share and the next a count of tokens."""
    charts = []
    for part, metrics in reward_parts(rows).items():
        series = [
            Series(name, by_step(rows, metric), "dots" if metric.startswith("eval/") else "line")
            for name, metric in sorted(metrics.items(), key=lambda item: item[1])
        ]
        charts.append(Chart(part, "step", series))
    return charts


def _held_out_by_episodes(facts: Facts) -> list[Chart]:
    points = by_step(on_axis(facts.rows, "episodes", facts.effort), HELD_OUT)
    if len({episodes for episodes, _ in points}) < 2:
        return []
    return [Chart("Held-out reward", "episodes", [Series("held-out", points, "joined", colour=1)])]


def _reward(run: SavedRun, rows: Rows, timeline: Timeline, clock: Clock) -> Chart:
    if not any(row["training_step"] for row in rows):
        means = _points(clock.middles, clock.means(*timeline.rewards.columns))
        return Chart("Reward", "time", [Series("mean of graded episodes", means)], resumes=clock.resumes)
    series = [
        Series("before active sampling", by_step(rows, TRAINING_REWARD)),
        Series("held-out", by_step(rows, HELD_OUT), "dots"),
        *(Series(name, by_step(rows, f"env/{name}/scores")) for name in run.environments),
    ]
    return Chart("Reward", "step", series, note=NO_MEASURE_OF_PROGRESS)


def _by_client(facts: Facts, clock: Clock) -> list[Chart]:
    """Each client keeps its colour. Their models differ, so a mean of all their rewards would say nothing."""
    rewards = []
    episodes = []
    waits = []
    for colour, client in enumerate(facts.clients[:_MAX_CLIENTS]):
        record = facts.served.records[client.name]
        ended, waited = record.slot_waits.columns
        means = clock.means(*record.rewards.columns)
        rewards.append(Series(client.name, _points(clock.middles, means), "joined", colour))
        episodes.append(Series(client.name, _points(clock.middles, clock.sums(ended)), "bars", colour))
        waits.append(Series(client.name, _points(clock.middles, clock.means(ended, waited)), "joined", colour))
    note = f"Only the {_MAX_CLIENTS} clients with the most episodes." if len(facts.clients) > _MAX_CLIENTS else ""
    return [
        Chart("Reward by client", "time", rewards, resumes=clock.resumes, note=note),
        Chart("Episodes by client", "time", episodes, resumes=clock.resumes, note=note),
        Chart("Mean wait for a slot, by client", "time", waits, "s", clock.resumes, note=note),
    ]


def _saturation(run: SavedRun, timeline: Timeline, clock: Clock) -> list[Chart]:
    charts = []
    for pool, lives in sorted(timeline.lives.items()):
        began, released, _, _ = lives.columns
        alive = np.diff(clock.accrued(began, released, np.ones_like(began))) / np.diff(clock.edges)
        name = next((name for name in run.environments if pool_label(name) == pool), None)
        size = run.setting("pool.size", name)
        series = [
            Series("live sandboxes", _points(clock.middles, alive.round(3)), "area"),
            Series("pool.size", _points(clock.edges[[0, -1]], [size, size]), "limit"),
        ]
        title = f"Pool saturation: {name}" if name else "Pool saturation"
        charts.append(Chart(title, "time", series, resumes=clock.resumes))
    return charts


def _slots(run: SavedRun, rows: Rows) -> list[Chart]:
    """As each step left them. An environment without sandboxes has slots too."""
    last = rows[-1] if rows else {}
    names = [metric.split("/")[1] for metric in last if metric.startswith("pool/") and metric.endswith("/size")]
    charts = []
    for name in names:
        series = [
            Series("slots in use", by_step(rows, f"pool/{name}/in_use"), "area"),
            Series("episodes waiting", by_step(rows, f"pool/{name}/waiting")),
            Series("pool.size", by_step(rows, f"pool/{name}/size")),
        ]
        title = f"Slots and queue: {name}" if run.environments else "Slots and queue"
        charts.append(Chart(title, "step", series))
    return charts


def _latencies(timeline: Timeline, clock: Clock) -> list[Chart]:
    def chart(title: str, times: Numbers, seconds: Numbers) -> Chart:
        ranks = (Series(f"p{n}", _points(clock.middles, clock.percentile(times, seconds, n))) for n in (50, 95))
        return Chart(title, "time", list(ranks), "s", clock.resumes)

    ready, waited, took = timeline.creates.columns
    ended, calls = timeline.episodes.columns[:2]
    stages = timeline.stage_seconds()
    return [
        chart("Create latency", ready, waited + took),
        chart("Call latency, as an episode's mean", ended[calls > 0], stages["commands"][calls > 0] / calls[calls > 0]),
        chart("Wait for a slot", ended, stages["pool_size"]),
        chart("An episode's wait for the engines", ended, stages["engines"] + stages["cache"]),
    ]


def _cache(timeline: Timeline, clock: Clock) -> list[Chart]:
    times, prompt, cached, recomputed, paused = timeline.cache.columns
    charts = []
    if prompt.any():
        whole = clock.sums(times, prompt)
        whole[whole == 0] = np.nan
        parts = {"found in the cache": cached, "lost, and computed again": recomputed}
        series = [
            Series(name, _points(clock.middles, clock.sums(times, part) / whole), "joined")
            for name, part in parts.items()
        ]
        charts.append(Chart("Share of prompt tokens", "time", series, resumes=clock.resumes))
    if paused.any():
        series = [Series("episodes", _points(clock.middles, clock.means(times, paused)), "joined")]
        charts.append(Chart("Paused for room in the cache", "time", series, resumes=clock.resumes))
    return charts


def _failures(timeline: Timeline, clock: Clock) -> Chart:
    kinds = sorted(timeline.failures.items(), key=lambda item: -len(item[1]))
    rest = [time for _, times in kinds[_MAX_KINDS:] for time in times]
    if rest:
        kinds = [*kinds[:_MAX_KINDS], ("other", rest)]
    series = [Series(kind, _points(clock.middles, clock.sums(times)), "bars") for kind, times in kinds]
    return Chart("Failures", "time", series, resumes=clock.resumes)


def _cost(timeline: Timeline, clock: Clock) -> Chart:
    held = np.zeros_like(clock.edges)
    leaked = np.zeros_like(clock.edges)
    for lives in timeline.lives.values():
        began, released, ended, price = lives.columns
        held += clock.accrued(began, released, price / 3600)
        # A leak can outlast the run, so all of it is put where it starts.
        leaked[1:] += clock.sums(released, (ended - released) * price / 3600).cumsum()
    series = []
    if timeline.lives:
        series.append(Series("all sandboxes", _points(clock.edges, held + leaked), "area"))
    if leaked.any():
        series.append(Series("leaked", _points(clock.edges, leaked)))
    return Chart("Cost so far", "time", series, "$", clock.resumes)


def charts_of(facts: Facts) -> dict[str, list[Chart]]:
    """By section. A series without points is left out, and so is a chart of the learner that has none."""
    run = facts.run
    rows = facts.rows
    timeline = facts.timeline
    fine = Clock(facts.history, _FINE_SPANS)
    coarse = Clock(facts.history, _COARSE_SPANS)
    phases = [Series(words, by_step(rows, metric, _MAX_BARS), "bars") for metric, words in PHASES.items()]
    creates, *latencies = _latencies(timeline, coarse)
    alive = _saturation(run, timeline, fine)
    slots = _slots(run, rows)
    rewards = _by_client(facts, coarse) if facts.is_service else [_reward(run, rows, timeline, coarse)]
    main = [*rewards, *_held_out_by_episodes(facts), *(alive or slots)]
    if any(series.points for series in phases):
        main.append(Chart("Time a step", "step", phases, "s"))
    main += [creates, _failures(timeline, coarse), _cost(timeline, fine)]
    if alive:
        main += slots
    main += latencies
    main += _cache(timeline, coarse)
    learner = [Chart(title, "step", [Series(name, by_step(rows, name))]) for name, title in LEARNER.items()]
    parts = _parts(rows)
    marks = {axis: marks_of(facts, axis) for axis in {chart.x for chart in (*main, *parts, *learner)}}
    for chart in (*main, *parts, *learner):
        chart.series[:] = [series for series in chart.series if series.points]
        chart.marks.extend(marks[chart.x])
    return {"run": main, "parts": parts, "learner": [chart for chart in learner if chart.series]}
