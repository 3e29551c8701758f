"""Runs a page's blocks in one shell, as a reader who pastes them in turn."""

import re
import shlex
import sys
from pathlib import Path

from tests.support.runs import SANDLOOP, flags
from tests.support.tasks import write_files

_BLOCK = re.compile(r"^(`{3,})(\w+)\n(.*?)^\1$", re.DOTALL | re.MULTILINE)
_STRICTLY = "set -ex\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"


def script_of(page):
    """Its `sh` blocks. A Python or TOML block is saved under the name in its first line."""
    steps = [_STRICTLY]
    for _, language, text in _BLOCK.findall(page):
        if language == "sh":
            steps.append(text)
        elif language != "text":
            steps.append(f"cat > {text.split()[1]} <<'END_OF_FILE'\n{text}END_OF_FILE\n")
    return "".join(steps)


def as_words(settings):
    return shlex.join(flags(settings))


def path_with(folder, cases, **programs):
    """A PATH whose `sandloop` first looks its command up in `cases`, which have bash that may change the arguments."""
    choices = "".join(f"{command}) {script};;\n" for command, script in cases.items())
    programs["sandloop"] = f'case $1 in\n{choices}esac\nexec {SANDLOOP} "$@"'
    write_files(folder, {name: f"#!/bin/bash\nset -e\n{script}\n" for name, script in programs.items()})
    for name in programs:
        (folder / name).chmod(0o755)
    return f"{folder}:{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"


def adding(settings):
    """A case for `path_with`."""
    return f'set -- "$@" {as_words(settings)}'
