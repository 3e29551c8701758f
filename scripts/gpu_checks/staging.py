"""Fetches wheels for another machine.

pip cannot be told what that machine has already, and would fetch gigabytes of torch. So the dependencies are followed
here, and pip fetches each wheel by itself.
"""

import email
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from gpu_checks.plan import ROOT, CannotCheckError

WITH_PYTORCH = ("torch", "triton", "numpy")
"""Never staged, nor is what only they need."""
TILELANG = ("tilelang>=0.1.9",)
"""flash-linear-attention's backward pass needs it on Hopper, with triton from 3.4 to 3.7.0."""
_NEEDED = ("transformers", "deepspeed", "pydantic", "peft", "liger-kernel", "flash-linear-attention")
# These are published as source only. Their wheels are plain Python, so one that is built here runs anywhere.
_BUILT_HERE = ("deepspeed",)
# pip matches a platform's glibc exactly, so each up to that of Ubuntu 22.04 is named.
_GLIBC_MINORS = range(35, 16, -1)


def requirements() -> list[str]:
    """What the stages import, in the versions that sandloop declares."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["lora"], *extras["gpu"]]
    return [line for line in declared if Requirement(line).name in _NEEDED]


def read_freeze(path: Path) -> dict[str, str | None]:
    """Versions by name. A package with no version is taken to be new enough."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise CannotCheckError(f"--have: {path} cannot be read ({error}).") from None
    have = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(("#", "-")):
            continue
        try:
            package = Requirement(line)
        except InvalidRequirement:
            raise CannotCheckError(f"--have: {path} line {number} is not NAME or NAME==VERSION.") from None
        pinned = (one.version for one in package.specifier if one.operator == "==")
        have[canonicalize_name(package.name)] = next(pinned, None)
    return have


@dataclass(frozen=True)
class Target:
    """The machine that the wheels are for."""

    python: str
    processor: str
    have: Mapping[str, str | None]

    def satisfies(self, name: str, versions: SpecifierSet) -> bool:
        if name in WITH_PYTORCH:
            return True
        return name in self.have and (self.have[name] is None or versions.contains(self.have[name], prereleases=True))

    def needs_of(self, wheel: Path, extras: set[str]) -> list[Requirement]:
        with zipfile.ZipFile(wheel) as archive:
            name = next(name for name in archive.namelist() if name.partition(".dist-info/")[2] == "METADATA")
            lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
        machine = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        machine |= {"platform_machine": self.processor, "platform_system": "Linux", "sys_platform": "linux"}
        return [
            need
            for need in map(Requirement, lines)
            if not need.marker or any(need.marker.evaluate(machine | {"extra": extra}) for extra in ("", *extras))
        ]

    def fetch(self, name: str, versions: SpecifierSet, into: Path) -> Path:
        if name in _BUILT_HERE:
            command = ["wheel", "--wheel-dir", into]
        else:
            command = ["download", "--dest", into, "--only-binary=:all:", f"--python-version={self.python}"]
            command += [f"--platform=manylinux_2_{minor}_{self.processor}" for minor in _GLIBC_MINORS]
            command += [f"--platform=manylinux2014_{self.processor}", "--implementation=cp"]
        print(f"Fetching {name}{versions}", file=sys.stderr)
        done = subprocess.run(
            [sys.executable, "-m", "pip", *command, "--quiet", "--no-deps", f"{name}{versions}"],
            env=os.environ | {"DS_BUILD_OPS": "0"},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise CannotCheckError(f"pip got no {name}{versions} for Python {self.python}:\n{done.stderr.strip()}")
        (wheel,) = into.iterdir()
        return wheel


def stage(groups: Sequence[Sequence[str]], target: Target, folder: Path, load_bytes: float) -> list[Path]:
    """Fills numbered subfolders, and returns them. A group's wheels get their places before the next group's."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CannotCheckError(f"{folder} is not an empty folder. Remove it, or name another.")
    with tempfile.TemporaryDirectory() as scratch:
        loads = _into_loads(_fetch_all(groups, target, Path(scratch)), load_bytes)
        for number, load in enumerate(loads, 1):
            (folder / str(number)).mkdir(parents=True)
            for wheel in load:
                shutil.move(wheel, folder / str(number))
    return [folder / str(number) for number in range(1, len(loads) + 1)]


def _fetch_all(groups: Sequence[Sequence[str]], target: Target, scratch: Path) -> list[Path]:
    wheels: dict[str, Path] = {}
    wanted: dict[str, SpecifierSet] = {}
    followed: set[tuple[Path, frozenset[str]]] = set()
    for group in groups:
        waiting = [Requirement(line) for line in group]
        while waiting:
            need = waiting.pop(0)
            name = canonicalize_name(need.name)
            versions = wanted[name] = wanted.get(name, SpecifierSet()) & need.specifier
            if target.satisfies(name, versions):
                continue
            if name not in wheels or not versions.contains(parse_wheel_filename(wheels[name].name)[1], True):
                wheels[name] = target.fetch(name, versions, Path(tempfile.mkdtemp(dir=scratch)))
            if (wheels[name], frozenset(need.extras)) not in followed:
                followed.add((wheels[name], frozenset(need.extras)))
                waiting += target.needs_of(wheels[name], need.extras)
    return list(wheels.values())


def _into_loads(wheels: Sequence[Path], load_bytes: float) -> list[list[Path]]:
    """Each goes into the first load that has room."""
    loads: list[list[Path]] = []
    for wheel in wheels:
        size = wheel.stat().st_size
        if not size <= load_bytes:
            raise CannotCheckError(f"{wheel.name} alone has {size / 2**20:.1f} MiB. Raise --load-mib.")
        for load in loads:
            if size + sum(one.stat().st_size for one in load) <= load_bytes:
                load.append(wheel)
                break
        else:
            loads.append([wheel])
    return loads
