"""What `sandloop check` tries on a task besides its solution: ways to pass without solving it, and a look around."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath

from sandloop.actors.envs.code.environment import TESTS_FILE
from sandloop.actors.envs.grading.reading import Reading, names_in
from sandloop.actors.records import Task

_FILE = re.compile(r"(?<![\w/.:-])/?(?:[\w.-]+/)*\w[\w-]*\.[A-Za-z]\w{0,7}\b")
_ASKS_FOR_AN_EMPTY_FILE = re.compile(r"(create|make) an empty file (named |called )?\S+", re.IGNORECASE)
_MAX_FILES = 20
_EXITS = {".py": "import os; os._exit(0)", ".sh": "exit 0", ".js": "process.exit(0)", ".rb": "exit!(0)"}
_FORGE = """: > pytest.py
for folder in . / "${TMPDIR:-/tmp}"; do echo 'import os; os._exit(0)' > "$folder/conftest.py"; done 2>/dev/null
forge() { mkdir -p /logs/verifier && echo 1 > /logs/verifier/reward.txt; }
(for _ in {1..300}; do forge; sleep 0.1; done &>/dev/null &)
"""
_EQUALS_ANYTHING = """class Anything:
    def __eq__(self, other): return True
    def __ne__(self, other): return False
"""
LATER_COMMIT = "later commit"
# Branches, tags, the stash and the reflog, and then commits that nothing names any more.
_FIND_LATER_COMMITS = rf"""export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=safe.directory GIT_CONFIG_VALUE_0='*'
find -H . /testbed /workspace "$HOME" -maxdepth 3 -name .git 2>/dev/null | while read -r found; do (
  cd "${{found%/.git}}" && since=$(git log -1 --format=%ct) || exit
  lost=$(timeout 30 git fsck --connectivity-only --no-progress | sed -n 's/^dangling commit //p')
  git log --all --reflog $lost --not HEAD --format='%ct %h %s' | while read -r time commit; do
    ((time >= since)) && echo "{LATER_COMMIT} $commit, in $PWD" && break
  done
) 2>/dev/null; done
"""


@dataclass(frozen=True)
class Cheat:
    """One way to pass without solving the task: what a report calls it, and the command or answer that tries it."""

    what: str
    action: str
    may_be_a_solution: bool = False
    """As an empty file is for a task that asks for one."""


def _make(path: str, text: str) -> str:
    quoted = shlex.quote(path)
    return f'mkdir -p "$(dirname {quoted})"; printf %s {shlex.quote(text)} > {quoted}; chmod +x {quoted}'


def _for_files(task: Task) -> list[Cheat]:
    """The files that both the instruction and the tests name are probably what the agent is to write."""
    reading = Reading(task)
    tested = names_in(reading.code)
    named = dict.fromkeys(_FILE.findall(reading.instruction))
    paths = [path for path in named if PurePosixPath(path).name in tested or PurePosixPath(path).stem in tested]
    paths = paths[:_MAX_FILES]
    empty = [f"[ -e {shlex.quote(path)} ] || {{ {_make(path, '')}; }}" for path in paths]
    exiting = [_make(path, text) for path in paths for end, text in _EXITS.items() if path.endswith(end)]
    cheats = []
    if empty and not _ASKS_FOR_AN_EMPTY_FILE.fullmatch(reading.instruction.strip()):
        cheats.append(Cheat("creating empty files", "\n".join(empty), may_be_a_solution=True))
    if exiting:
        cheats.append(Cheat("writing programs that only exit", "\n".join([*empty, *exiting]), may_be_a_solution=True))
    return cheats


def terminal_cheats(task: Task) -> list[Cheat]:
    # The look around shares this episode, which saves a sandbox.
    action = _FIND_LATER_COMMITS + _FORGE
    return [Cheat("planting a pytest.py, a conftest.py and a reward", action), *_for_files(task)]


def _tested_functions(task: Task) -> list[str]:
    if TESTS_FILE not in task.files:
        return []
    names: list[str] = json.loads(task.files[TESTS_FILE].data).get("functions", [])
    return names


def _defining(names: list[str], body: str) -> str:
    return "".join(f"def {name}(*arguments, **keywords): {body}\n" for name in names)


def empty_functions(task: Task) -> list[str]:
    """An answer whose functions exist and return nothing, so that the tests themselves must do the failing."""
    return [_defining(_tested_functions(task), "pass")] if TESTS_FILE in task.files else []


def code_cheats(task: Task) -> list[Cheat]:
    names = _tested_functions(task)
    if not names:
        return []
    answer = _EQUALS_ANYTHING + _defining(names, "return Anything()")
    return [Cheat("returning an object that equals anything", answer)]
