import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def own_python():
    """The executable of a Python outside the system's folders, as pyenv or conda would install one."""
    executable = Path(sys._base_executable).resolve()
    if not executable.is_relative_to("/usr"):
        yield executable
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as closed:
        prefix, library = Path(closed, "python"), Path(sysconfig.get_path("stdlib"))
        unneeded = shutil.ignore_patterns("test", "config-*", "site-packages")
        shutil.copytree(library, prefix / library.relative_to(sys.base_prefix), ignore=unneeded)
        os.mkdir(prefix / "bin")
        yield Path(shutil.copy(executable, prefix / "bin"))
