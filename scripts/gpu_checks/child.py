"""The process of one part."""

import faulthandler
import importlib
import importlib.util
import json
import math
import os
import signal
import sys
from pathlib import Path

import sandloop
from gpu_checks.check import Check
from gpu_checks.plan import FLA, LIGER, MACHINE, PARTS, ROOT, CannotCheckError, Part


def choose_kernels(part: Part) -> None:
    """Before any other import, since transformers picks its kernels as it is imported."""
    if part.kernels is None:
        return
    for package in (LIGER, FLA):
        if package not in part.kernels:
            sys.modules[package] = None  # Python then neither finds nor imports it.
        elif not importlib.util.find_spec(package):
            raise CannotCheckError(f"{package} is not installed. Install the extra `gpu`, or use --wheels.")


def main(order: str, lifetime: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    # This ends the process even if the command that started it was killed.
    signal.alarm(math.ceil(float(lifetime)))
    # The links in `sandloop/` lead to the root's folders, but a copy of the checkout may have lost them.
    sandloop.__path__.insert(0, str(ROOT))

    given = json.loads(order)
    part = next(part for part in (MACHINE, *PARTS) if part.name == given["name"])
    check = Check(part, given["device"], given["tiny"], Path(given["work"]))
    with check.catching():
        choose_kernels(part)
        from sandloop.actors.process import heavy_imports

        with heavy_imports():
            stage = importlib.import_module(f"gpu_checks.{part.stage}")
        stage.run(check)
    check.finish()
    # After a fault on the GPU, shutting NCCL down can hang.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
