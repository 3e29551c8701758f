"""Finds Codex's native program. What npm puts on `PATH` only starts it, and needs Node, which a sandbox may lack."""

import platform
from pathlib import Path

from sandloop.actors.errors import BadInputError

_NPM_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}
# With these beside it, Codex gives its commands the `rg` that its prompt recommends. The rest of the package is for
# features that are off.
_COMPANIONS = ("codex-package.json", "codex-path")


def native_files(found: Path) -> list[Path]:
    """The program, and then what else it needs."""
    program = _started_by(found) if found.suffix == ".js" else found
    companions = [program.parent.parent / name for name in _COMPANIONS]
    return [program, *companions] if all(path.exists() for path in companions) else [program]


def _started_by(launcher: Path) -> Path:
    """The platform's package is looked for as Node would: in the `node_modules` of each folder above."""
    machine = platform.machine()
    package = f"@openai/codex-linux-{_NPM_ARCHITECTURES.get(machine, machine)}"
    for folder in launcher.parents:
        program = folder / "node_modules" / package / "vendor" / f"{machine}-unknown-linux-musl" / "bin" / "codex"
        if program.is_file():
            return program.resolve()
    raise BadInputError(
        f"env.agent: {launcher} starts a program in the package {package}, which is not installed. "
        "Install @openai/codex again with its optional dependencies, or name the native program in env.agent_path."
    )
