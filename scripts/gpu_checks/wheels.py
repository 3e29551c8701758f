"""Installs staged wheels on the machine with the GPU. They go into the checkout, and no environment is changed."""

import shutil
import subprocess
import sys
from pathlib import Path

from gpu_checks.plan import ROOT, CannotCheckError


def install(folder: Path) -> Path:
    """Returns the folder to import from. It keeps what earlier commands installed, so wheels can come in loads."""
    site = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
    wheels = sorted(folder.resolve().rglob("*.whl"))
    if not wheels and not site.exists():
        raise CannotCheckError(f"--wheels: {folder} has no wheels. Stage them with scripts/gpu_check_wheels.py.")
    # pip writes a package's files one after another, so only a list of our own shows that it finished.
    record = site / "installed.txt"
    installed = set(record.read_text().split()) if record.exists() else set()
    new = [wheel for wheel in wheels if wheel.name not in installed]
    if not new:
        return site
    names = {name.partition("-")[0] for name in installed}
    if any(wheel.name.partition("-")[0] in names for wheel in new):
        shutil.rmtree(site)  # They were staged anew, and two versions of a package would be mixed.
        return install(folder)

    # Each load is unpacked apart and then merged: pip would replace a folder that two packages share.
    unpacked = site.with_name(f"{site.name}.partial")
    shutil.rmtree(unpacked, ignore_errors=True)
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", unpacked]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *new], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise CannotCheckError(f"--wheels: pip could not install those in {folder}:\n{done.stderr.strip()}")
    shutil.copytree(unpacked, site, dirs_exist_ok=True, copy_function=shutil.move)
    shutil.rmtree(unpacked)
    record.write_text("\n".join(sorted(installed | {wheel.name for wheel in new})))
    return site
