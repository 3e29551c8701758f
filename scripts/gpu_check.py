"""Checks and times the learner on one GPU. It needs no Ray, vLLM, model files, network or install of sandloop.

It exits with 0 if all that was chosen passed, 1 if something did not, and 2 if nothing could be checked.
docs/gpus.md says what each stage does.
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


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million seconds")
    return float(text)


def parse() -> argparse.Namespace:
    listed = "".join(f"\n  {part.name:28}{part.time_limit:4.0f} s" for part in PARTS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"The parts, and their time limits:{listed}",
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
