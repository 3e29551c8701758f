"""Checks and times the learner on one GPU. It needs no Ray, vLLM, model files, network or install of sandloop.

It uses the first visible GPU. Each part has its own process, so the check goes on after a failure, crash or timeout.
It exits with 0 if all that was chosen passed, 1 if something did not, and 2 if nothing could be checked.
"""

import argparse
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_checks import wheels
from gpu_checks.plan import MACHINE, PARTS, ROOT, CannotCheckError, Part, choose
from gpu_checks.results import Results, describe
from gpu_checks.runner import Runner

STAGES = """The stages, whose files in scripts/gpu_checks/ have all their tolerances:
  attention  checks that the kernel is fused, that a new sequence length costs no extra time, and that its results
             and memory are right at 64k tokens.
  gradients  compares one step of tiny Qwen3, Mistral, Qwen3.5 and mixture-of-experts models with transformers' own
             in float32 on the CPU. It covers LoRA and ZeRO-3 with offload, with and without Liger and
             flash-linear-attention (fla). The gradient may be off by 0.1% in float32, 5% with fla, or 10% in bfloat16.
  speed      trains LoRA in bfloat16, with gradient checkpointing, a float32 head, and Liger and fla if they are
             installed. After a warm-up it times two steps of two long episodes, which is what the target measures,
             and two steps of shorter, packed ones. Missing a target is not a failure.
  resume     checks that a checkpoint restores every weight and optimiser state, and that the next step agrees.
  learning   must raise a tiny model's reward to 0.8 within 60 steps, with the engine's weights matching the learner's.
"""
RESULTS = """The file of results keeps the parts of earlier commands. Under `parts`, each has these keys:
  status          passed, failed, timed out, not run, or skipped for GPU libraries on a CPU
  reason, log     what went wrong, and the end of the output, with stacks after a timeout or crash
  machine, tiny   the device and library versions, and whether the sizes were tiny
  seconds, ended  how long it took, and when it ended
  cases           the figures

The figures of `speed` are:
  tokens_per_s    tokens read a second, over whole steps
  tflops, mfu     model FLOPs without recomputation, and their share of the GPU's peak if that is known
  peak_gib        the most memory that torch has reserved, or on a CPU the process's peak
  times_target    tokens_per_s divided by the target, which is fair only on an H100
"""


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million seconds")
    return float(text)


def parse() -> argparse.Namespace:
    listed = "".join(f"\n  {part.name:28}{part.time_limit:4.0f} s" for part in PARTS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"{STAGES}\nThe parts, and their time limits:{listed}\n\n{RESULTS}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="stages or parts, in order (default: all)")
    parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu-check.json", help="the file of results")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at tiny sizes")
    parser.add_argument("--tiny", action="store_true", help="use the tiny sizes on a GPU too")
    parser.add_argument("--time-limit", type=seconds, metavar="SECONDS", help="for each part, in place of its own")
    parser.add_argument("--total-time", type=seconds, metavar="SECONDS", default=math.inf, help="for the whole command")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="as scripts/gpu_check_wheels.py staged it")
    return parser.parse_args()


def check(arguments: argparse.Namespace, parts: list[Part], work: Path) -> bool:
    deadline = time.monotonic() + arguments.total_time
    results = Results(arguments.output)
    site = wheels.install(arguments.wheels) if arguments.wheels else None
    runner = Runner(work, arguments.device, arguments.tiny or arguments.device == "cpu", site, deadline)
    probe = runner.run(MACHINE, MACHINE.time_limit)
    if probe["status"] != "passed":
        raise CannotCheckError(probe["reason"])
    machine = probe["cases"]["machine"]
    print(", ".join(f"{name} {value}" for name, value in machine.items() if value), flush=True)

    # If the command is killed, the file must not show an older result as if it were this one's.
    for part in parts:
        results.put(part.name, {"status": "not run", "reason": "the command ended before this part did"})
    passed = True
    for part in parts:
        result = runner.run(part, arguments.time_limit or part.time_limit)
        results.put(part.name, result | {"machine": machine})
        print(describe(part.name, result), flush=True)
        passed &= result["status"] in ("passed", "skipped")
    print(f"The results are in {arguments.output}.")
    return passed


def main() -> int:
    arguments = parse()
    # So that the running part is stopped, and the models on disk are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        parts = choose(arguments.stages)
        with tempfile.TemporaryDirectory(prefix="sandloop-gpu-check-") as work:
            return 0 if check(arguments, parts, Path(work)) else 1
    except CannotCheckError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Stopped. The parts that ended are in {arguments.output}.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
