"""Runs `sandloop loadtest` on real local sandboxes with production's latencies: 5.3 s a create and 1.05 s a call.

It compares 128 slots with no faults, with 15% of sandboxes dying, and with those deaths and no recovery.
"""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from orchestrator.telemetry.journal import read_lines

CREATE, CALL = 5.3, 1.05


def episode_seconds(turns: int, think: float) -> float:
    """From latencies alone. The first reply overlaps the create and the set-up, and grading takes two calls."""
    return max(think, CREATE + CALL) + (turns - 1) * think + (turns + 2) * CALL


def load_test(slots: int, episodes: int, turns: int, think: float, **settings: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"episodes": episodes, "turns": turns, "think": think, "pool.size": slots, "run.dir": folder}
        flags |= {"sandbox.faults.create_latency": CREATE, "sandbox.faults.exec_latency": CALL, **settings}
        command = [sys.executable, "-m", "sandloop", "loadtest", "--json", *(f"--{k}={v}" for k, v in flags.items())]
        journal, workers, memory = Path(folder, "events.jsonl"), set[int](), 0
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                time.sleep(5)
                workers |= {event["pid"] for event in read_lines(journal) if event["event"] == "worker_started"}
                with contextlib.suppress(psutil.Error):
                    memory = max(memory, sum(psutil.Process(pid).memory_full_info().pss for pid in workers))
            result: dict[str, Any] = json.loads(process.communicate()[0])
        if "error" in result:
            sys.exit(result["error"])
        events = sorted(read_lines(journal), key=lambda event: event["time"])
    live = most = 0
    for event in events:
        live += (event["event"] == "sandbox_created") - (event["event"] == "sandbox_destroyed")
        most = max(most, live)
    mean = statistics.fmean(event["seconds"] for event in events if event["event"] == "episode_ended")
    return result | {
        # A short run's own rate would mostly measure its last episode.
        "steady_rate": slots / mean * result["graded"] / result["episodes"],
        "bound": slots / episode_seconds(turns, think),
        "sandboxes_at_once": most,
        "worker_mb_a_slot": memory / slots / 1e6,
    }


def deaths() -> dict[str, dict[str, Any]]:
    shape = {"slots": 128, "episodes": 256, "turns": 8, "think": 4}
    dying = {"sandbox.faults.mean_life": (episode_seconds(8, 4) - CREATE) / -math.log(0.85)}
    return {
        "no faults": load_test(**shape),
        "recovery": load_test(**shape, **dying),
        "exclusion only": load_test(**shape, **dying, **{"env.replay": False, "env.restarts": 0}),
    }


if __name__ == "__main__":
    print(json.dumps(deaths(), indent=1))
