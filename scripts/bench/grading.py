"""The CPU time that grading a quick-start episode costs the whole machine on bubblewrap.

It is the difference between episodes that are graded and the same ones left ungraded. Given other checkouts, it
measures them in turn with this one, and gives the ratios. They must have the modules that it imports.

Those tasks run no Python, so the guard is not in the figure. To compare with commit 0296115, run this script as it is
at commit 71046a5, which has that commit's layout.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
AT_ONCE = 8


def cpu_ms() -> float:
    machine = psutil.cpu_times()
    return 1000 * (machine.user + machine.nice + machine.system + machine.softirq)


async def cost_of_an_episode(episodes: int, graded: bool) -> float:
    # These come from the checkout that is measured.
    from sandloop.actors.records import Assignment
    from sandloop.orchestrator.tasks.builtin import BUILT_IN
    from tests.support.episodes import Rig

    tasks = BUILT_IN["shell"](False)[:episodes]
    async with Rig("bubblewrap", ["```bash\nls\n```"], env={"grade_at_limit": graded}).worker() as worker:
        before = cpu_ms()
        for first in range(0, episodes, AT_ONCE):
            wave = tasks[first : first + AT_ONCE]
            ended = await asyncio.gather(*(worker.run_episode(task, Assignment(task.id, "group")) for task in wave))
            assert all(episode.outcome == "turn_limit" for episode in ended), ended
        return (cpu_ms() - before) / episodes


def measure(checkout: Path, episodes: int) -> float:
    command = [sys.executable, __file__, "--inside", str(checkout), "--episodes", str(episodes)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("others", nargs="*", type=Path, metavar="CHECKOUT")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        sys.path.insert(0, arguments.inside)
        graded = asyncio.run(cost_of_an_episode(arguments.episodes, graded=True))
        ungraded = asyncio.run(cost_of_an_episode(arguments.episodes, graded=False))
        print(graded - ungraded)
        return
    checkouts = [ROOT, *arguments.others]
    rounds = [[measure(checkout, arguments.episodes) for checkout in checkouts] for _ in range(arguments.rounds)]
    ours, *others = map(statistics.median, zip(*rounds, strict=True))
    ratios = {str(path): {"ms": ms, "ratio": ours / ms} for path, ms in zip(arguments.others, others, strict=True)}
    print(json.dumps({"grading_ms": ours, "against": ratios}, indent=1))


if __name__ == "__main__":
    main()
