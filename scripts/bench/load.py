"""Runs `sandloop loadtest` on real local sandboxes with production's latencies: 5.3 s a create and 1.05 s a call.

Nothing else may run meanwhile, since CPU and memory are those of the whole machine.

The rate is counted. The slots start one by one over an episode's length, and are then kept full. A wave is as many
episodes as there are slots. The count runs from the middle of the first wave's endings to the middle of the last
wave's, so both edges fall at the same point of a wave. The bound is the rate that the latencies and the thinking alone
allow, for the calls that the episodes really made.

The row `held` starts all its episodes at once, which saturates two cores, so its creates are slow. Its totals are
the rise in the whole machine's memory, without cached files. Its parts do not add up exactly, since PSS includes mapped
files.

In the row `recovery`, sandboxes die at random times. A recovery is a create, the set-up and one call for the replay,
7.4 s in all, so latencies alone allow 0.978 of the rate without faults. A local sandbox's closed connection lets that
start during the thinking. A service has no such connection, and there they allow 0.97; the row `found-by-a-call` runs
that case. The random deaths move a run's ratio by about 0.01.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from sandloop.actors.errors import SandboxGoneError
from sandloop.actors.leases.admission import Admission
from sandloop.actors.records import Event
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.orchestrator.store.journal import read_lines

EXCLUSION_ONLY = {"env.replay": False, "env.restarts": 0}
SET_UP_CALLS = 1
GRADING_CALLS = 2
KERNEL_MEMORY = {
    "page_tables": "PageTables",
    "stacks": "KernelStack",
    "slab": "Slab",
    "per_cpu": "Percpu",
    "tmpfs": "Shmem",
}


class FixedAdmission(Bubblewrap):
    """The baseline: in a worker that has this backend, admission learns nothing from refusals or successes."""

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        Admission.refused = Admission.failed = Admission.created = Admission.withdrawn


class Unconnected(Bubblewrap):
    """The baseline: as on a service, no closed connection tells of a death, so the episode's next call finds it."""

    async def create(self, spec: SandboxSpec) -> Any:
        sandbox = await super().create(spec)
        sandbox.wait_closed = asyncio.Event().wait  # type: ignore[method-assign,assignment]
        return sandbox


@dataclass(frozen=True)
class Latencies:
    """The seconds that are added to each create and each call."""

    create: float = 5.3
    call: float = 1.05

    def settings(self) -> dict[str, float]:
        return {"sandbox.faults.create_latency": self.create, "sandbox.faults.exec_latency": self.call}

    def episode_seconds(self, turns: float, think: float, calls: float | None = None) -> float:
        """From latencies alone. The first reply overlaps the create and the set-up, and `calls` come after that."""
        if calls is None:
            calls = turns + GRADING_CALLS
        return max(think, self.create + SET_UP_CALLS * self.call) + (turns - 1) * think + calls * self.call


@dataclass(frozen=True)
class Row:
    """One load test. It runs `episodes` that start at once, or else `waves` whose starts are spread evenly."""

    slots: int
    turns: int
    think: float
    waves: int | None = None
    episodes: int | None = None
    dying: float = 0
    """The share of sandboxes that would not outlive their episode."""
    settings: dict[str, Any] = field(default_factory=dict)

    def scaled(self, factor: float) -> "Row":
        sizes = ("pool.workers", "sandbox.faults.capacity")
        return replace(
            self,
            slots=math.ceil(self.slots * factor),
            turns=math.ceil(self.turns * factor),
            think=self.think * factor,
            episodes=self.episodes and math.ceil(self.episodes * factor),
            settings={key: math.ceil(size * factor) if key in sizes else size for key, size in self.settings.items()},
        )

    def flags(self, latencies: Latencies) -> dict[str, Any]:
        seconds = latencies.episode_seconds(self.turns, self.think)
        flags: dict[str, Any] = {"turns": self.turns, "think": self.think, "pool.size": self.slots}
        flags |= {"waves": self.waves, "ramp": seconds} if self.waves else {"episodes": self.episodes}
        if self.dying:
            flags["sandbox.faults.mean_life"] = (seconds - latencies.create) / -math.log(1 - self.dying)
        return flags | latencies.settings() | self.settings


CALM = Row(slots=428, turns=8, think=4, waves=4)
FITTING = Row(slots=480, turns=4, think=15, episodes=1440, settings={"sandbox.faults.capacity": 480})
TABLES = {
    "scale": {
        "4-turns": Row(slots=2048, turns=4, think=30, waves=3),
        "8-turns": Row(slots=2048, turns=8, think=30, waves=3),
    },
    "memory": {
        "held": Row(slots=4096, turns=3, think=45, episodes=4096),
        "a-worker-each": Row(slots=12, turns=1, think=15, episodes=12, settings={"pool.workers": 12}),
    },
    "deaths": {
        "no-faults": CALM,
        "recovery": replace(CALM, dying=0.15),
        "found-by-a-call": replace(CALM, dying=0.15, settings={"sandbox.backend": "load:Unconnected"}),
        "exclusion-only": replace(CALM, dying=0.15, settings=EXCLUSION_ONLY),
    },
    "capacity": {
        "pool-of-480": FITTING,
        "pool-of-768": replace(FITTING, slots=768),
        "fixed-admission": replace(
            FITTING, slots=768, settings=FITTING.settings | {"sandbox.backend": "load:FixedAdmission"}
        ),
    },
}
ROWS = {name: row for table in TABLES.values() for name, row in table.items()}


def machines_memory() -> dict[str, int]:
    """In bytes. `used` is all that is neither free nor a cached copy of a file, so the kernel's is in it."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    sizes = {words[0].rstrip(":"): 1024 * int(words[1]) for words in lines}
    cached_files = sizes["Buffers"] + sizes["Cached"] - sizes["Shmem"]
    used = sizes["MemTotal"] - sizes["MemFree"] - cached_files
    return {"used": used} | {part: sizes.get(name, 0) for part, name in KERNEL_MEMORY.items()}


def pss_of(pids: set[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied:  # To an ordinary user, for a supervisor. This is more than its PSS.
                total += process.memory_info().rss
    return total


class Census:
    """Follows one run from outside. A sample reads a few small files, and the processes are gone through only once."""

    def __init__(self, journal: Path, slots: int) -> None:
        """Make it before the run starts, while the machine is idle."""
        self._journal = journal
        self._slots = slots
        self._read_to = 0
        self._idle = machines_memory()
        self._workers: set[int] = set()
        self._live = 0
        self._has_an_ending = False
        self._peak_used = 0
        self._parts: dict[str, float] = {}
        self._busy: dict[float, float] = {}
        """The share of the cores that was in use, by the time of the sample."""
        self._load = 0.0
        psutil.cpu_percent()

    def sample(self, driver: int) -> None:
        self._follow_journal()
        self._busy[time.time()] = psutil.cpu_percent() / 100
        self._load = max(self._load, os.getloadavg()[0])
        self._peak_used = max(self._peak_used, machines_memory()["used"] - self._idle["used"])
        # The pool is full by now, and the window has yet to open.
        is_full = self._live >= self._slots or self._has_an_ending
        if is_full and self._live and not self._parts:
            self._parts = self._take_apart(driver)

    def _follow_journal(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._journal.open("rb") as file:
            file.seek(self._read_to)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_to += len(line)
                if b'"sandbox_created"' in line:
                    self._live += 1
                elif b'"sandbox_destroyed"' in line:
                    self._live -= 1
                elif b'"episode_ended"' in line:
                    self._has_an_ending = True
                elif b'"worker_started"' in line:
                    self._workers.add(json.loads(line)["pid"])

    def _take_apart(self, driver: int) -> dict[str, float]:
        """For each sandbox that is alive. Whatever a worker has started counts as the sandboxes'."""
        began = time.process_time()
        now = machines_memory()
        children = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process.pid)

        def below(parents: set[int]) -> set[int]:
            found = {child for parent in parents for child in children[parent]}
            return found | below(found) if found else found

        sandboxes = below(self._workers)
        sizes = {
            "sandboxes_pss": pss_of(sandboxes),
            "workers_pss": pss_of(self._workers),
            "driver_engine_and_ray_pss": pss_of(({driver} | below({driver})) - self._workers - sandboxes),
        }
        sizes |= {part: now[part] - self._idle[part] for part in (*KERNEL_MEMORY, "used")}
        return {
            "sandboxes": self._live,
            "processes_each": len(sandboxes) / self._live,
            **{f"{part}_mb": size / self._live / 1e6 for part, size in sizes.items()},
            "cpu_seconds_to_measure": time.process_time() - began,
        }

    def summary(self, events: list[Event]) -> dict[str, Any]:
        """The machine's CPU counts from the first episode's end to the last one's."""
        most_sandboxes = most_sandboxes_at_once(events)
        ends = [event["time"] for event in events if event["event"] == "episode_ended"]
        busy = [share for at, share in self._busy.items() if ends[0] <= at <= ends[-1]]
        return {
            "sandboxes_at_once": most_sandboxes,
            "peak_mb_a_sandbox": self._peak_used / most_sandboxes / 1e6,
            "memory_when_first_full": self._parts,
            "machine_busy": statistics.fmean(busy) if busy else None,
            "highest_load_average": self._load,
        }


def most_sandboxes_at_once(events: list[Event]) -> int:
    live = 0
    most = 0
    for event in events:
        if event["event"] == "sandbox_created":
            live += 1
        elif event["event"] == "sandbox_destroyed":
            live -= 1
        most = max(most, live)
    return most


def deaths_among(events: list[Event], row: Row) -> dict[str, int]:
    """A planted death always shows as a sandbox that is gone. Any other is a healthy one that was taken for dead."""
    errors = [event["error"] for event in events if event["event"] == "sandbox_died"]
    planted = errors.count(str(SandboxGoneError())) if row.dying else 0
    suspected = sum(event["event"] == "sandbox_suspected" for event in events)
    return {"deaths": planted, "false_deaths": len(errors) - planted, "suspected": suspected}


def load_test(row: Row, latencies: Latencies, sample_every: float, folder: Path) -> dict[str, Any]:
    flags = row.flags(latencies) | {"run.dir": folder}
    command = [sys.executable, "-m", "sandloop", "loadtest", "--json", *(f"--{k}={v}" for k, v in flags.items())]
    journal = folder / "events.jsonl"
    census = Census(journal, row.slots)
    # From this folder, the run can import the baselines' backends.
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as process:
        while process.poll() is None:
            time.sleep(sample_every)
            census.sample(process.pid)
        result: dict[str, Any] = json.loads(process.communicate()[0])
    if "error" in result or not result["graded"]:
        sys.exit(result.get("error", f"No episode was graded: {result['failures']}"))
    events = sorted(read_lines(journal), key=lambda event: event["time"])
    graded = [event for event in events if event["event"] == "episode_ended" and event["reward"] is not None]
    calls = min(event["calls"] for event in graded)
    seconds = latencies.episode_seconds(row.turns, row.think, calls)
    bound = row.slots / seconds
    window = result["window"]
    kept = ("episodes", "graded", "recovered", "restarted", "wrong_rewards", "leaked", "failures")
    return {
        **{name: result[name] for name in kept},
        **deaths_among(events, row),
        "window": window,
        "bound": bound,
        "of_the_bound": window["graded_per_s"] / bound if window else None,
        "whole_runs_rate": result["episodes_per_s"],
        "calls_after_set_up": calls,
        "episode_seconds": {
            "bound": seconds,
            "shortest": min(event["seconds"] for event in graded),
            "median": statistics.median(event["seconds"] for event in graded),
        },
        **{name: result[name] for name in ("create_p50", "create_p95", "exec_p50", "exec_p95")},
        **census.summary(events),
    }


def add_latency_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--create-latency", type=float, default=Latencies.create, help="in seconds")
    parser.add_argument("--call-latency", type=float, default=Latencies.call, help="in seconds")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = "; ".join(f"{name} ({', '.join(table)})" for name, table in TABLES.items())
    parser.add_argument("names", nargs="*", default=list(TABLES), help=f"tables, or single rows: {choices}")
    parser.add_argument("--size", type=float, default=1, help="a factor on the slots, episodes, turns and thinking")
    parser.add_argument("--slots", type=int, help="in place of each row's")
    parser.add_argument("--waves", type=int, help="in place of each row's waves or episodes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the runs")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each row's run folder in this new one")
    parser.add_argument("--sample-every", type=float, default=2, help="seconds between readings of memory and CPU")
    add_latency_flags(parser)
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in TABLES | ROWS:
            parser.error(f"{name} is no table or row. There are: {choices}")
    if not all("=" in setting for setting in arguments.set):
        parser.error("--set takes KEY=VALUE, such as pool.workers=4")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep: {arguments.keep} exists. Name a new folder.")
    return arguments


def as_asked(row: Row, arguments: argparse.Namespace) -> Row:
    row = row.scaled(arguments.size)
    settings = row.settings | dict(setting.split("=", 1) for setting in arguments.set)
    return replace(row, slots=arguments.slots or row.slots, waves=arguments.waves or row.waves, settings=settings)


def main() -> None:
    arguments = parse_arguments()
    latencies = Latencies(arguments.create_latency, arguments.call_latency)
    names = dict.fromkeys(row for name in arguments.names for row in TABLES.get(name, [name]))
    rates = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).absolute()
        for name in names:
            result = load_test(as_asked(ROWS[name], arguments), latencies, arguments.sample_every, folder / name)
            if name in TABLES["deaths"] and result["window"]:
                rates[name] = result["window"]["graded_per_s"]
                if "no-faults" in rates:
                    result["of_no_faults"] = rates[name] / rates["no-faults"]
            rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
            print(json.dumps({name: rounded}, indent=1), flush=True)


if __name__ == "__main__":
    main()
