"""How the server in `keeper.py` is started: its `bwrap` command line, and its program."""

import marshal
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sandloop.actors.images import namespaces
from sandloop.actors.images.ids import NOBODY, can_become
from sandloop.actors.sandboxes.local import digest, digest_rules, keeping, supervisor
from sandloop.actors.sandboxes.local.base import ETC_FILES
from sandloop.actors.sandboxes.local.channel import MARSHAL_VERSION
from sandloop.actors.sandboxes.local.interpreter import SYSTEM_FOLDERS, SYSTEM_PATH, Interpreter, bytecode, open_to_all
from sandloop.actors.sandboxes.local.process import Process
from sandloop.actors.sandboxes.plain import keeper, roots
from sandloop.actors.sandboxes.protocol import PYTEST_FILES, TESTS_DIR, VERIFIER_DIR

if TYPE_CHECKING:
    from sandloop.actors.sandboxes.plain.roots import Layout

PYTHON_LINKS = f"{roots.OWN}/bin"
# Each imports only those before it.
_MODULES = (namespaces, supervisor, keeping, digest_rules, digest, roots, keeper)

# The program comes in a descriptor, because its files may be where the sandbox's user cannot read.
_BOOTSTRAP = """
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    modules, layout = marshal.load(file)
while modules:
    name, code = modules.pop(0)
    package, _, last = name.rpartition(".")
    module = sys.modules[name] = type(sys)(name)
    setattr(sys.modules.setdefault(package, type(sys)(package)), last, module)
    exec(marshal.loads(code), vars(module))
module.serve(layout)
"""


def _program(name: str) -> str:
    found = shutil.which(name)
    if not found:
        raise FileNotFoundError(f"{name} is not installed")
    return found


def _drop_root(shared: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The start of a command line, and where each shared path then is.

    Started by root, bubblewrap would ignore the process limit and leave /proc/sys writable.
    """
    in_place = {path: path for path in shared}
    if not can_become(NOBODY):
        return [], in_place
    drop = [_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    if open_to_all(*shared):
        return drop, in_place
    # That user cannot enter root's home, so root first mounts the interpreter where it can, in private.
    sources = {path: f"/dev/shm/{index}" for index, path in enumerate(shared)}
    steps = [f"PATH={SYSTEM_PATH}", "mount -t tmpfs none /dev/shm"]
    for path, staged in sources.items():
        make = "mkdir" if os.path.isdir(path) else ": >"
        steps += [f"{make} {staged}", shlex.join(["mount", "--bind", path, staged])]
    return [_program("unshare"), "--mount", "/bin/sh", "-ec", "\n".join([*steps, 'exec "$@"']), "sh", *drop], sources


def _layout(shared: Sequence[str]) -> "Layout":
    present = list(filter(os.path.exists, SYSTEM_FOLDERS))
    own = {*SYSTEM_FOLDERS, "/etc", "/proc", "/dev", roots.OWN, TESTS_DIR, VERIFIER_DIR, *shared}
    above = {str(folder).rstrip("/") for path in own for folder in Path(path).parents}
    folders = [path for path in present if not os.path.islink(path)]
    return {
        "links": [(path, os.readlink(path)) for path in present if os.path.islink(path)],
        "mounts": [*folders, "/dev", "/etc", PYTHON_LINKS, *shared],
        "above": sorted(above),
        "unshared": own | above | {f"/{name}" for name in PYTEST_FILES},
    }


def _bwrap_options(layout: "Layout", sources: Mapping[str, str], python: str) -> list[str]:
    # Each sandbox gets a network of its own from the server, unless it is to have the machine's.
    options = ["--unshare-all", "--share-net", "--unshare-user", "--hostname", "sandbox", "--die-with-parent"]
    options += ["--uid", "0", "--gid", "0", "--cap-add", "CAP_SETFCAP", "--proc", "/proc", "--dev", "/dev"]
    for path, target in layout["links"]:
        options += ["--symlink", target, path]
    folders = [path for path in SYSTEM_FOLDERS if not os.path.islink(path)]
    files = [path for path in ETC_FILES if path != roots.RESOLVER]
    for path in (*folders, *files):
        options += ["--ro-bind-try", path, path]
    for path, source in sources.items():
        options += ["--ro-bind", source, path]
    for name in ("python", "python3"):
        options += ["--symlink", python, f"{PYTHON_LINKS}/{name}"]
    for path in (roots.AGENTS_ROOT, roots.GRADERS_ROOT, roots.SCRATCH):
        options += ["--dir", path]
    return [*options, "--chdir", "/", "--as-pid-1"]


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class ServerCommand:
    """Worked out once for a backend. Making it raises `OSError` if a program is missing."""

    def __init__(self, python: Interpreter, shared: Sequence[str]) -> None:
        bwrap = _program("bwrap")
        as_user, sources = _drop_root(shared)
        layout = _layout(shared)
        self._shared = shared
        self._bwrap = [*as_user, bwrap, *_bwrap_options(layout, sources, python.executable)]
        self._python = python.executable
        modules = [(module.__name__, bytecode(python.executable, module.__file__)) for module in _MODULES]
        self._program = marshal.dumps((modules, dict(layout)), MARSHAL_VERSION)

    def mounted_files(self) -> list[tuple[int, int] | None]:
        """It differs once one of them is replaced. A running server still has the old one."""
        return [_identity(path) for path in (*self._shared, *ETC_FILES) if path != roots.RESOLVER]

    def start(self, requests: int) -> Process:
        with open(os.memfd_create("program"), "w+b") as program, open(os.devnull, "rb") as nothing:
            program.write(self._program)
            program.seek(0)
            argv = list(self._bwrap)
            if not any(Path(roots.RESOLVER).is_relative_to(path) for path in self._shared):
                # A sandbox with a network mounts its own file on this empty one.
                argv += ["--perms", "644", "--file", str(nothing.fileno()), roots.RESOLVER]
            argv += ["--remount-ro", "/dev", "--remount-ro", "/"]
            argv += [self._python, "-I", "-S", "-c", _BOOTSTRAP, str(program.fileno()), " " * keeping.MAX_LABEL]
            return Process(argv, requests, [program.fileno(), nothing.fileno()])
