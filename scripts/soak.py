"""Trains a tiny model in real sandboxes while its processes are killed or frozen at random, and checks the result.

It prints its figures as JSON, and exits with 1 if a reward was wrong, a task was lost or trained twice, something
leaked, or the run stalled. The seed fixes the model, the tasks and the faults, but not what each one hits.

It uses the `transformers` engine, a learner and bubblewrap. In each of an episode's three turns the reply changes a
number in the sandbox, and the last number is the reward. One task in ten prints noise, so that it cannot be replayed.
The command is started again as a scheduler would. The deadlines for silent actors are 30 s, and a checkpoint is saved
every two steps. The script keeps books of its own, and reads what was trained from the run's episode files:

- Rewards. Each trained episode's observations, reward and advantage are worked out again from its tokens. No episode
  may blame the policy or the task.
- Tokens. Each trained turn is in the engine's own ledger, with its prompt and log-probabilities, and is within the
  bound on staleness.
- Tasks. There are just enough for one pass, and each is trained once. Only a group that was excluded may be replaced,
  and at most 5% of episodes may be excluded.
- Leaks. No process is left 30 s after a command has ended, a frozen process is ended, and the finished run leaves no
  temporary file.
- Stalls. A new step comes at least every 300 s, and the command never gives up by itself.
"""

import argparse
import fnmatch
import json
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import tomli_w
from soaking.books import Books
from soaking.faults import RATES, draw_faults
from soaking.game import TURNS
from soaking.inputs import write_model, write_tasks
from soaking.job import Job

GROUP_SIZE = 8
MAX_STALENESS = 4
BREACHES_SHOWN = 20


def kinds_matching(patterns: str) -> list[str]:
    chosen = set()
    for pattern in filter(None, patterns.split(",")):
        matching = fnmatch.filter(RATES, pattern)
        if not matching:
            raise argparse.ArgumentTypeError(f"{pattern} is none of {', '.join(RATES)}")
        chosen.update(matching)
    return [kind for kind in RATES if kind in chosen]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("should be at least 1")
    return int(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"Kinds of fault: {', '.join(RATES)}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--episodes", type=positive, default=20_000, help="to train on, rounded up to whole steps")
    add("--groups", type=positive, default=4, help=f"in a step, of {GROUP_SIZE} episodes each")
    add("--seed", type=int, default=0)
    add("--faults", type=kinds_matching, default="*", help="kinds, or patterns such as 'sandbox-*,*-kill'")
    add("--rate", type=positive, default=1, help="times as many faults")
    add(
        "--patience",
        type=positive,
        default=30,
        help="seconds until a silent actor is given up, or a process has leaked",
    )
    add("--stall", type=positive, default=300, help="seconds without a new step that count as a stall")
    add("--keep", action="store_true", help="keep the folder even if all went well")
    return parser.parse_args()


def settings(flags: argparse.Namespace, folder: Path, steps: int) -> dict[str, Any]:
    """Deadlines are shorter and checkpoints more frequent than by default, as a step takes only seconds."""
    return {
        "run": {"dir": "run", "steps": steps, "seed": flags.seed, "device": "cpu"},
        "model": {"name": "model"},
        "tasks": {"path": "tasks.jsonl"},
        "env": {"kind": "soaking.game:rollout"},
        "sandbox": {"backend": "bubblewrap"},
        "rollout": {"turn_tokens": 2, "max_tokens": 64},
        "engine": {
            "kind": "soaking.engine:NotingEngine",
            "options": {"ledger": str(folder / "ledger.jsonl")},
            "cache_size": "16MB",
            "timeout": flags.patience,
        },
        "learner": {"learning_rate": 1e-4},
        "grpo": {
            "prompts_per_step": flags.groups,
            "samples_per_prompt": GROUP_SIZE,
            "max_staleness": MAX_STALENESS,
            # Then every task must be trained.
            "active_sampling": False,
        },
        "pool": {"workers": 2, "worker_timeout": flags.patience},
        "watchdog": {"silent_after": flags.patience},
        "checkpoint": {"every": 2, "resumes": 20},
        "eval": {"every": 0},
    }


def soak(flags: argparse.Namespace, folder: Path) -> dict[str, Any]:
    steps = -(-flags.episodes // (flags.groups * GROUP_SIZE))
    write_model(folder / "model", flags.seed)
    tasks = write_tasks(folder / "tasks.jsonl", steps * flags.groups, flags.seed)
    (folder / "soak.toml").write_text(tomli_w.dumps(settings(flags, folder, steps)))
    (folder / "ledger.jsonl").touch()
    (folder / "tmp").mkdir()
    books = Books({task["id"]: task for task in tasks}, steps, GROUP_SIZE, MAX_STALENESS, flags.stall)
    faults = draw_faults(flags.faults, flags.episodes, flags.rate, flags.seed)
    job = Job(folder, books, faults, len(tasks) * GROUP_SIZE * TURNS, flags.patience)
    job.run()
    books.read_episodes(folder / "run/episodes")
    breaches = books.breaches()
    for breach in breaches[:BREACHES_SHOWN]:
        print(f"{breach.kind}: {breach.detail}", file=sys.stderr)
    return books.figures() | {
        "seconds": round(books.progress[-1] - books.progress[0]),
        "commands": job.commands,
        "attempts": job.attempts,
        "faults": {kind: job.struck[kind] for kind in flags.faults},
        "faults_too_late": len(faults) - job.struck.total(),
        "breaches": Counter(breach.kind for breach in breaches),
    }


def main() -> int:
    flags = parse_flags()
    # So that it takes its processes with it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Ray's sockets lie in it, and their paths must be short.
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp"))
    print(f"The run's own output is in {folder / 'output.log'}.", file=sys.stderr)
    figures = soak(flags, folder)
    print(json.dumps(figures, indent=2))
    if not figures["breaches"] and not flags.keep:
        shutil.rmtree(folder)
    return 1 if figures["breaches"] else 0


if __name__ == "__main__":
    sys.exit(main())
