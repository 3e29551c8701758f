"""Fetches the wheels that scripts/gpu_check.py needs on a Linux machine with PyTorch and no network.

Run it on a machine with `packaging`, where pip works. It follows pip's own configuration. It fills numbered subfolders,
in case you can upload only so much at once. Python 3.12 gets three, of about 39, 49 and 28 MiB, and the last two are
only for tilelang. The checkout adds 6 MiB.
"""

import argparse
import sys
from pathlib import Path

from gpu_checks import staging
from gpu_checks.plan import ROOT, CannotCheckError

NEXT_STEPS = """The GPU machine needs Python 3.11 or later, pip, torch, triton and NumPy.
Copy the folders and the checkout there, and run:

python3 scripts/gpu_check.py --wheels build/wheels

The wheels are installed under build/ and stay there, so the folders can arrive one at a time. If a command may take
only ten minutes, send one folder with each of these:

python3 scripts/gpu_check.py --wheels build/wheels --total-time 570 attention gradients/plain gradients/liger \\
    resume learning
python3 scripts/gpu_check.py --wheels build/wheels --total-time 570 speed/qwen3-4b-16k speed/qwen3-4b-64k
python3 scripts/gpu_check.py --wheels build/wheels --total-time 570 gradients/liger-fla speed/qwen3.5-4b-16k \\
    gradients/fla
"""


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows the defaults, and keeps the commands on their own lines."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=NEXT_STEPS, formatter_class=HelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build/wheels", help="a new or empty folder")
    parser.add_argument("--python", default="3.12", help="that machine's version of Python")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="that machine's")
    parser.add_argument("--have", type=Path, metavar="FILE", help="its `pip freeze`; what that satisfies is left out")
    parser.add_argument("--load-mib", type=float, default=56, help="the most in each numbered subfolder")
    parser.add_argument(
        "--no-tilelang",
        action="store_true",
        help="leave out tilelang, which (with nvcc) only an H100 or H200 with triton from 3.4 to 3.7.0 needs",
    )
    arguments = parser.parse_args()
    groups = [staging.requirements()] if arguments.no_tilelang else [staging.requirements(), staging.TILELANG]
    try:
        have = staging.read_freeze(arguments.have) if arguments.have else {}
        target = staging.Target(arguments.python, arguments.processor, have)
        loads = staging.stage(groups, target, arguments.folder, arguments.load_mib * 2**20)
    except CannotCheckError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for load in loads:
        wheels = sorted(load.iterdir())
        size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        print(f"{load} ({size:.1f} MiB): {', '.join(wheel.name.partition('-')[0] for wheel in wheels)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
