"""A machine as bare as the one that the GPU check is made for, less its GPU."""

import importlib.metadata
import json
import shutil
import subprocess

from gpu_checks import staging
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT
from tests.support.installs import Venv


def bare_python(folder):
    """It has PyTorch, pip and what would be staged, and no other package. Liger and fla are not installed here."""
    venv = Venv(folder)
    waiting = [Requirement(line) for line in ("torch", "numpy", "pip", *staging.requirements())]
    seen = {"liger-kernel", "flash-linear-attention"}
    while waiting:
        name = canonicalize_name(waiting.pop().name)
        if name in seen:
            continue
        seen.add(name)
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (venv.site / top).exists():
                (venv.site / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or ())
        waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return venv.python


class Checkout:
    """A copy of the source that has lost its symbolic links. Commands run in it with no network and no variables."""

    def __init__(self, folder, python):
        self.root = folder / "source"
        self.temporary = folder / "tmp"
        self.output = self.root / "runs/gpu-check.json"
        self._python = python

        def unwanted(parent, names):
            return [name for name in names if name == "__pycache__" or (ROOT / parent / name).is_symlink()]

        for name in ("actors", "orchestrator", "sandloop", "scripts", "tests/support"):
            shutil.copytree(ROOT / name, self.root / name, ignore=unwanted)
        shutil.copy(ROOT / "tests/__init__.py", self.root / "tests")
        self.temporary.mkdir()

    def append(self, path, code):
        with (self.root / path).open("a") as file:
            file.write(f"\n{code}\n")

    def replace_stage(self, stage, *lines):
        body = "".join(f"    {line}\n" for line in lines)
        (self.root / f"scripts/gpu_checks/{stage}.py").write_text(f"import os, time\ndef run(check):\n{body}")

    def start(self, *arguments, offline=True):
        command = [self._python, "scripts/gpu_check.py", *map(str, arguments)]
        if offline:
            command = [shutil.which("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", *command]
        variables = {"PATH": "/usr/bin:/bin", "HOME": self.temporary.parent, "TMPDIR": self.temporary}
        variables |= {"OMP_WAIT_POLICY": "PASSIVE", "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.Popen(
            command, cwd=self.root, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def check(self, *arguments):
        """The exit code, and what was printed."""
        process = self.start(*arguments)
        printed, _ = process.communicate()
        return process.returncode, printed

    @property
    def parts(self):
        return json.loads(self.output.read_text())["parts"]

    @property
    def statuses(self):
        return {name: part["status"] for name, part in self.parts.items()}
