"""The CPU time that an episode costs the whole machine on bubblewrap, and the env worker's part of it.

Episodes of few and of many commands are played by the scripted engine. Their difference gives the cost of a command
with its digest. The rest is that of creating, setting up, grading and destroying.

The baseline for `--against` is `bench_sandbox.py` in a checkout of commit 0296115, which kept only the shell's folder
and exported variables between commands. In a profile of a command that cost 5.3 ms, carrying the shell's whole state
over took 2 ms, the start of bash 1.5 ms, and the worker 1.1 ms.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from sandloop.actors.records import Assignment
from tests.support.episodes import Rig
from tests.support.tasks import SUBMIT, fenced, terminal_task

AT_ONCE = 8
Costs = dict[str, dict[str, float]]


def cpu_ms() -> np.ndarray:
    """The machine's, and this process's."""
    machine = psutil.cpu_times()
    return 1000 * np.array([machine.user + machine.nice + machine.system + machine.softirq, time.process_time()])


async def cost_of_an_episode(episodes: int, commands: int) -> np.ndarray:
    script = [fenced("echo 42 > answer")] * (commands - 1) + [fenced(SUBMIT)]
    assignments = [Assignment(str(number), "group") for number in range(episodes)]
    async with Rig("bubblewrap", script).worker() as worker:
        before = cpu_ms()
        for first in range(0, episodes, AT_ONCE):
            wave = assignments[first : first + AT_ONCE]
            ended = await asyncio.gather(*(worker.run_episode(terminal_task(), one) for one in wave))
            assert all(episode.reward == 1 and len(episode.turns) == commands for episode in ended), ended
        return (cpu_ms() - before) / episodes


def measure(sizes: argparse.Namespace) -> Costs:
    short = asyncio.run(cost_of_an_episode(sizes.episodes, sizes.few))
    long = asyncio.run(cost_of_an_episode(sizes.episodes, sizes.many))
    command = (long - short) / (sizes.many - sizes.few)
    costs = {"a command": command, "the rest of an episode": short - sizes.few * command}
    return {name: {"machine_ms": machine, "worker_ms": worker} for name, (machine, worker) in costs.items()}


def measure_other(script: str) -> Costs:
    done = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True)
    costs: Costs = json.loads(done.stdout)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=256, help="of each length")
    parser.add_argument("--few", type=int, default=2, help="commands in a short episode")
    parser.add_argument("--many", type=int, default=10, help="commands in a long episode")
    parser.add_argument("--against", metavar="SCRIPT", help="this benchmark in a checkout of another commit")
    sizes = parser.parse_args()
    costs = measure(sizes)
    if sizes.against:
        for name, theirs in measure_other(sizes.against).items():
            costs[name]["baseline_ms"] = theirs["machine_ms"]
            costs[name]["ratio"] = costs[name]["machine_ms"] / theirs["machine_ms"]
    print(json.dumps(costs, indent=1))


if __name__ == "__main__":
    main()
