"""Times a training step of sandloop and of TRL, one after the other, in two cases. Needs the `bench` extra.

`quickstart` is that recipe: 4 x 8 replies of about 11 tokens, after prompts of about 140 that are mostly the same, with
rewards from sandboxes. In `long` there are 2 x 4 replies of 128 tokens, after prompts of about 24. Each has an
advantage and no prefix is shared, so both train on as many tokens.

Both get the same model in float32, tasks, batch, loss, optimiser, reward and cores, with active sampling off. sandloop
samples one step ahead, as its recipe does. Both get OMP_WAIT_POLICY=PASSIVE and THP_MEM_ALLOC_ENABLE=1, which sandloop
sets for its actors. TRL is then tuned further: its allocator keeps freed memory, its threads spin, and it takes passes
of 2 episodes without gradient checkpointing. That matters, since on a CPU it projects every position onto the
vocabulary, and larger passes spend their time on page faults.

The first step of each is left out. sandloop's quick start is timed over steps 2 to 20, since a group of equal rewards
costs it nothing and so its steps vary. TRL computes every sample, and is timed over steps 2 and 3. It samples in the
mode that `--survey` found to be the fastest for the case: continuous batching for `quickstart`, and plain generation
for `long`. vLLM in the trainer's process was slower in both. TRL's vLLM server mode needs NCCL, and its
AsyncGRPOTrainer needs CUDA and FlashAttention-3, so neither runs on a CPU.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trl_race import ours
from trl_race.cases import CASES, Race, make_race, mean_step, say
from trl_race.grading import held_out_reward
from trl_race.modes import MODES
from trl_race.theirs import TrlFailedError, trl_steps

from sandloop.actors.remote import TORCH_VARIABLES

# What `--survey` found fastest for TRL: its mode, and the episodes in one forward pass.
BEST = {"quickstart": ("batching", 2), "long": ("generate", 2)}
# The steps that are timed after the first. TRL's are all alike, while sandloop's vary with what has an advantage.
TRL_STEPS = 2
OUR_STEPS = {"quickstart": 19, "long": 4}


def time_trl(race: Race, mode: str, per_pass: int, folder: Path, count: int) -> dict[str, object]:
    taken = []
    with contextlib.closing(trl_steps(race, mode, per_pass, folder)) as steps:
        for _, step in itertools.islice(steps, count + 1):
            say(f"TRL, {mode}: {step}")
            taken.append(step)
    return {"mode": mode, "per_pass": per_pass} | mean_step(taken[1:] or taken, race.batch)


def survey(race: Race, modes: list[str], per_pass: int, folder: Path, count: int) -> dict[str, object]:
    found = {}
    for mode in modes:
        try:
            found[mode] = time_trl(race, mode, per_pass, folder / mode, count)
        except TrlFailedError as error:
            found[mode] = {"error": str(error)}
    return found


def compare_steps(race: Race, mode: str, per_pass: int, folder: Path, steps: tuple[int, int]) -> dict[str, object]:
    our_count, their_count = steps
    theirs = time_trl(race, mode, per_pass, folder / "trl", their_count)
    mine = mean_step(ours.steady_steps(race, folder / "sandloop", our_count), race.batch)
    speedup = theirs["step_s"] / mine["step_s"]
    # Replies that end early must not favour the trainer that happened to draw more of them.
    by_token = speedup * mine["tokens"]["sampled"] / theirs["tokens"]["sampled"]
    return {"step_speedup": speedup, "speedup_by_sampled_token": by_token, "sandloop": mine, "trl": theirs}


def judge(race: Race, name: str, models: Iterator[tuple[float, Path]], target: float) -> dict[str, object]:
    """Scores each step's weights on the held-out tasks, while no trainer runs, until one reaches the target."""
    scores = []
    for seconds, model in models:
        scores.append(asyncio.run(held_out_reward(race.plan, model)))
        say(f"{name}, step {len(scores)}: {seconds:.0f} s from the start, held-out reward {scores[-1]:.2f}")
        if scores[-1] >= target:
            break
    return {"seconds": seconds, "reached": scores[-1] >= target, "held_out_rewards": scores}


def compare_learning(race: Race, mode: str, per_pass: int, folder: Path, target: float) -> dict[str, object]:
    with contextlib.closing(trl_steps(race, mode, per_pass, folder / "trl", save=True)) as steps:
        theirs = judge(race, "TRL", ((seconds, folder / "trl") for seconds, _ in steps), target)
    mine = judge(race, "sandloop", ours.saved_models(race, folder / "sandloop"), target)
    return {
        "time_to_reward_speedup": theirs["seconds"] / mine["seconds"] if mine["reached"] else None,
        # If TRL never got there, it needs at least as long as it ran.
        "is_a_lower_bound": not theirs["reached"],
        "sandloop": mine,
        "trl": theirs,
    }


def download(model: str) -> None:
    """Neither trainer's time is to include it."""
    from huggingface_hub import hf_hub_download

    if not Path(model).is_dir():
        for file in ("model.safetensors", "tokenizer.json"):
            hf_hub_download(model, file)


def run_case(case: str, arguments: argparse.Namespace, folder: Path) -> dict[str, object]:
    race = make_race(case, dict(pair.split("=", 1) for pair in arguments.set), arguments.seed, folder)
    download(race.config.model.name)
    best_mode, best_per_pass = BEST[case]
    mode = arguments.trl or best_mode
    per_pass = arguments.per_pass or best_per_pass
    if arguments.survey is not None:
        return survey(race, arguments.survey or list(MODES), per_pass, folder, arguments.trl_steps)
    result = compare_steps(race, mode, per_pass, folder, (arguments.steps or OUR_STEPS[case], arguments.trl_steps))
    if arguments.target is not None and case == "quickstart":
        result["learning"] = compare_learning(race, mode, per_pass, folder / "learning", arguments.target)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print the result on one line")
    parser.add_argument("--case", choices=CASES, help="run only this one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="of sandloop that are timed, after the first")
    parser.add_argument("--trl-steps", type=int, default=TRL_STEPS, help="of TRL likewise; 0 times the first")
    parser.add_argument("--trl", choices=MODES, help="TRL's mode, in place of its fastest")
    parser.add_argument("--per-pass", type=int, help="episodes in one of TRL's forward passes")
    parser.add_argument("--survey", nargs="*", choices=MODES, help="time only TRL, in these modes or in all")
    parser.add_argument("--target", type=float, help="also train the quick start with both, to this held-out reward")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for both trainers")
    arguments = parser.parse_args()

    # Unwinds, so that the trainers are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    paths = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(paths)}
    variables = {name: os.environ.setdefault(name, value) for name, value in TORCH_VARIABLES.items()}
    result = {"variables": variables}
    for case in [arguments.case] if arguments.case else CASES:
        with tempfile.TemporaryDirectory() as folder:
            result[case] = run_case(case, arguments, Path(folder))
        say(f"{case}: {result[case]}")
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
