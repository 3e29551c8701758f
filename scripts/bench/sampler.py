"""How many episodes a training spends until its held-out reward reaches a target, with each way to draw tasks.

It trains the quick start on `builtin:shell-mixed`, and counts in the journal every training episode that had ended by
the step that was evaluated, whether it was trained or not.

Of those 96 tasks, a third are too easy for the model and a third are out of its reach. It evaluates every second step.
The way `told` draws only tasks like the middle third, which shows the most that a sampler could save. The way
`no-pilots` shows what the pilots add.

Much of what the default spends beyond `told` goes to tasks that the model solves once in 30 tries, which look just like
those that are out of reach.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sandloop.orchestrator.store.journal import read_lines

COMMON = [
    "tasks.path=builtin:shell-mixed",
    "grpo.max_resampling=4",
    "run.steps=40",
    "eval.every=2",
    "checkpoint.enabled=false",
]
WAYS = {
    "shuffled": ["grpo.sampler=shuffled"],
    "default": [],
    "no-pilots": ["grpo.pilot=0"],
    # What a sampler would spend that knew from the start which two thirds to leave out.
    "told": ["grpo.sampler=shuffled", "tasks.path=builtin:shell"],
}


def held_out(folder: Path) -> dict[int, float]:
    path = folder / "metrics.jsonl"
    rows = read_lines(path) if path.exists() else []
    return {row["training_step"]: row["eval/scores"] for row in rows if "eval/scores" in row}


def episodes_by_step(folder: Path) -> dict[int, int]:
    spent = {0: 0}
    count = 0
    for event in read_lines(folder / "events.jsonl"):
        if event["event"] == "episode_ended" and event["group_id"].startswith("g"):
            count += 1
        elif event["event"] == "group_settled" and event["fate"] == "trained":
            spent[event["step"]] = count
    return spent


def train(folder: Path, settings: list[str], target: float) -> dict[str, Any]:
    """Stops the run at the first evaluation that reaches the target."""
    flags = [f"--{setting}" for setting in (*COMMON, *settings, f"run.dir={folder}")]
    command = [sys.executable, "-m", "sandloop", "train", "quickstart", *flags]
    log = folder.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        while process.poll() is None and max(held_out(folder).values(), default=-1) < target:
            time.sleep(0.5)
        if process.poll():
            sys.exit(log.read_text())
        process.send_signal(signal.SIGTERM)
    spent = episodes_by_step(folder)
    curve = [(step, spent[step], round(score, 3)) for step, score in held_out(folder).items()]
    step, episodes, score = next((point for point in curve if point[2] >= target), curve[-1])
    return {"reached": score >= target, "step": step, "episodes": episodes, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", type=float, default=0.7)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=["shuffled", "default"], help="the first is the base"
    )
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs here")
    arguments = parser.parse_args()
    totals = dict.fromkeys(arguments.ways, 0)
    missed = 0
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.keep or Path(temporary)
        root.mkdir(parents=True, exist_ok=True)
        for seed in arguments.seeds:
            for way in arguments.ways:
                settings = [*WAYS[way], f"run.seed={seed}", *arguments.set]
                result = train(root / f"{way}-{seed}", settings, arguments.target)
                print(json.dumps({"way": way, "seed": seed, **result}), flush=True)
                totals[way] += result["episodes"]
                missed += not result["reached"]
    base = totals[arguments.ways[0]]
    ratios = {way: round(total / base, 2) for way, total in totals.items()} if base else {}
    print(json.dumps({"episodes": totals, "ratios": ratios, "runs_below_the_target": missed}))


if __name__ == "__main__":
    main()
