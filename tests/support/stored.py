"""Copies of the folders that releases have stored in tests/release."""

import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "release"


def copy_stored(name, target):
    """Digests of tasks cover their files' modes, which a checkout takes from the umask."""
    shutil.copytree(RELEASE / name, target, dirs_exist_ok=True)
    for path in target.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return target
