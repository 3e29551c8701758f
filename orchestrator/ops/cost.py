"""`sandloop cost`: sandbox-hours and dollars from the journal.

A sandbox that its backend reported dead counts until midway between its last answer and that report.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from sandloop.actors.records import Event
from sandloop.actors.sandboxes.prices import LIST_PRICES, SPOT_SHARE, list_price
from sandloop.actors.settings import Settings
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.store.saved_run import ATTEMPT_OVER, Handlers, RunHistory, SavedRun, State
from sandloop.orchestrator.telemetry.figures import counted
from sandloop.orchestrator.telemetry.spending import SandboxLife, Spending

PARTS = {
    "used": "a command, a transfer or the grader was running",
    "idle": "starting, or waiting for the model",
    "leaked": "without an owner, until a sweep or the end of its lease",
    "unsplit": "used or idle: it is still running, or its worker never said",
}
# The fields of `sandbox_created` that a sandbox's price depends on.
_PRICED_BY = ("backend", "cpus", "memory", "usd_per_hour", "price_given")


class Pricing(Settings):
    """The command's flags. With none, each sandbox has the price that the run gave it."""

    pricing: Literal["on-demand", "spot"] | None = None
    usd_per_hour: float | None = Field(None, ge=0)
    cluster_usd_per_hour: float | None = Field(None, ge=0)


@dataclass(frozen=True)
class Price:
    """What one sandbox costs an hour, and in words where that figure comes from."""

    usd_per_hour: float
    basis: str
    guess: bool


@dataclass
class Amount:
    """The time and money that went into one of `PARTS`."""

    sandbox_hours: float = 0.0
    usd: float = 0.0


@dataclass
class ClientCost:
    """What the sandboxes of one client of a service cost."""

    sandboxes: int = 0
    sandbox_hours: float = 0.0
    usd: float = 0.0


@dataclass(frozen=True)
class Cost:
    """What a run's sandboxes cost, over all its attempts. These are the fields of `sandloop cost --json`."""

    run_dir: str
    state: State
    attempts: int
    run_hours: float
    sandboxes: int
    sandbox_hours: float
    usd: float
    parts: dict[str, Amount]
    starting_hours: float
    """A part of `idle` and `unsplit`."""
    leaked_sandboxes: int
    maybe_still_running: int
    """Leaked sandboxes whose lease has not ended yet."""
    unswept: int
    """Leaked sandboxes that no recorded sweep destroyed. Each is taken to end with its lease."""
    strays: int
    """Swept sandboxes whose creation is not in the journal. Their age is not known, so they are not counted."""
    prices: list[str]
    price_is_a_guess: bool
    warnings: list[str]
    unreadable_lines: int
    clients: dict[str, ClientCost]
    """Of a service, the dearest first. They add up to the whole."""


def janitor_advice(run: SavedRun) -> str:
    return (
        f"`sandloop janitor --run {shlex.quote(str(run.path))} --dry-run` lists the run's sandboxes. Without that flag "
        "it destroys them all, so first be sure that the run is not live anywhere."
    )


class CostReader:
    """Adds up a `Cost` from the events that `SavedRun.scan` gives to its `handlers`. It serves one scan."""

    def __init__(
        self,
        run: SavedRun,
        pricing: Pricing,
        owners: Owners,
        on_end: Callable[[SandboxLife, float], None] | None = None,
    ) -> None:
        """`owners` takes part in the same scan. `on_end` gets each sandbox's life, and its price an hour."""
        self._run = run
        self._pricing = pricing
        self._owners = owners
        self._on_end = on_end
        self._clients: defaultdict[str, ClientCost] = defaultdict(ClientCost)
        self._spending = Spending(run.setting("sandbox.lease"), on_end=self._add)
        self._prices: dict[tuple[Any, ...], Price] = {}
        self._parts: defaultdict[str, Amount] = defaultdict(Amount)
        self._sandboxes = 0
        self._leaked = 0
        self._strays = 0
        self._starting = 0.0

    @property
    def handlers(self) -> Handlers:
        observed = ("sandbox_created", "sandbox_destroyed", "sandbox_destroy_failed", "worker_lost")
        return dict.fromkeys(observed, self._observe) | {"sandboxes_swept": self._swept, ATTEMPT_OVER: self._over}

    def _observe(self, event: Event) -> None:
        self._spending.observe((event,), event["time"])

    def _swept(self, event: Event) -> None:
        self._strays += len(set(event["sandbox_ids"]) - self._spending.open.keys())
        self._observe(event)

    def _over(self, event: Event) -> None:
        if event["maybe_live"]:
            self._spending.end_held(event["time"])
        else:
            self._spending.abandon_all(event["time"])

    def _price(self, created: Event) -> Price:
        flags = self._pricing
        recorded = created.get("usd_per_hour")
        if flags.usd_per_hour is not None:
            return Price(flags.usd_per_hour, "as given", guess=False)
        given = created.get("price_given", self._run.setting("sandbox.usd_per_hour") is not None)
        if given and recorded is not None and not flags.pricing:
            return Price(recorded, "the run's sandbox.usd_per_hour", guess=False)
        spot = flags.pricing == "spot"
        backend = created.get("backend")
        listed = backend if backend in LIST_PRICES and not spot else "opensandbox"
        cpus = created.get("cpus") or self._run.setting("sandbox.cpus")
        memory = created.get("memory") or self._run.setting("sandbox.memory")
        basis = (
            f"{LIST_PRICES[listed].seller}'s list price {'for spot' if spot else 'on demand'}, "
            f"for {cpus:g} CPU and {memory / (1 << 30):g} GiB"
        )
        if listed != backend:
            basis += f", although the run used {backend}"
        return Price(list_price(listed, cpus, memory) * (SPOT_SHARE if spot else 1), basis, guess=True)

    def _add(self, life: SandboxLife) -> None:
        key = tuple(life.created.get(name) for name in _PRICED_BY)
        if key not in self._prices:
            self._prices[key] = self._price(life.created)
        if life.dead:
            life.released = life.ended = max(life.ended - life.dead, life.began)
        held = life.released - life.began
        rate = self._prices[key].usd_per_hour
        if life.busy is None:
            self._charge("unsplit", held, rate)
        else:
            used = min(life.busy, held)
            self._charge("used", used, rate)
            self._charge("idle", held - used, rate)
        if life.ended > life.released:
            self._charge("leaked", life.ended - life.released, rate)
            self._leaked += 1
        self._sandboxes += 1
        self._starting += life.created["seconds"]
        if self._owners.is_service:
            own = self._clients[self._owners.of_episode(life.created.get("episode_id")).client]
            hours = (max(life.ended, life.released) - life.began) / 3600
            own.sandboxes += 1
            own.sandbox_hours += hours
            own.usd += hours * rate
        if self._on_end:
            self._on_end(life, rate)

    def _charge(self, part: str, seconds: float, usd_per_hour: float) -> None:
        amount = self._parts[part]
        amount.sandbox_hours += seconds / 3600
        amount.usd += seconds / 3600 * usd_per_hour

    def result(self, history: RunHistory) -> Cost:
        now = history.read_at
        unswept = [life.ended for life in self._spending.open.values() if life.released < life.ended]
        maybe_still_running = sum(now < ended for ended in unswept)
        self._spending.end_all(now)
        parts = {name: self._parts[name] for name in PARTS}
        hours = sum(one.sandbox_hours for one in parts.values())
        usd = sum(one.usd for one in parts.values())
        prices = sorted(set(self._prices.values()), key=lambda price: (price.usd_per_hour, price.basis))
        bases = [f"${price.usd_per_hour:.4g} a sandbox-hour: {price.basis}" for price in prices]
        guess = any(price.guess for price in prices)
        flat = self._pricing.cluster_usd_per_hour
        if flat is not None:
            usd = flat * history.seconds / 3600
            bases = [f"${flat:g} for each hour of the run, as given"]
            guess = False
            shares: list[Amount | ClientCost] = [*parts.values(), *self._clients.values()]
            for one in shares:
                one.usd = usd * one.sandbox_hours / hours if hours else 0.0
        return Cost(
            run_dir=str(self._run.path),
            state=history.state,
            attempts=len(history.attempts),
            run_hours=history.seconds / 3600,
            sandboxes=self._sandboxes,
            sandbox_hours=hours,
            usd=usd,
            parts=parts,
            starting_hours=self._starting / 3600,
            leaked_sandboxes=self._leaked,
            maybe_still_running=maybe_still_running,
            unswept=len(unswept),
            strays=self._strays,
            prices=bases,
            price_is_a_guess=guess,
            warnings=self._warnings(history, guess, len(unswept)),
            unreadable_lines=history.unreadable_lines,
            clients=dict(sorted(self._clients.items(), key=lambda item: (-item[1].usd, -item[1].sandbox_hours))),
        )

    def _warnings(self, history: RunHistory, price_is_a_guess: bool, unswept: int) -> list[str]:
        advice = janitor_advice(self._run)
        warnings = []
        if price_is_a_guess:
            warnings.append("THE PRICE IS A GUESS. Pass --sandbox.usd_per_hour with what one sandbox costs you.")
        if history.attempts[-1].maybe_live:
            warnings.append(
                "The run's last event is recent, so it may be live elsewhere. Its sandboxes count until that event, "
                f"and not as leaked. {advice}"
            )
        if unswept:
            warnings.append(
                f"No sweep is recorded for {counted(unswept, 'leaked sandbox')}, which may still be running. The "
                f"figures assume that the service ends each with its lease. {advice}"
            )
        if self._strays:
            strays = counted(self._strays, "stray sandbox")
            warnings.append(f"Not counted: {strays} of unknown age, which a sweep found.")
        return warnings


def cost(run: SavedRun, pricing: Pricing) -> Cost:
    owners = Owners(run)
    reader = CostReader(run, pricing, owners)
    return reader.result(run.scan(owners.handlers, reader.handlers))
