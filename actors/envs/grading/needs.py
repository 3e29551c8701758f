"""Finds the signs that a grader could not work: what it lacks, and what is wrong with its own files. Pure.

A sign proves nothing alone, since the agent can remove a program or print any message. It counts only once a sandbox
that no agent has touched shows the same.

Nothing counts as missing that the agent should provide: what the instruction or its files name, what the solution
supplies, or what the agent is asked to install.
"""

import re
from dataclasses import dataclass

from sandloop.actors.envs.grading.network import lacked_the_network
from sandloop.actors.envs.grading.reading import Reading, names_in
from sandloop.actors.envs.grading.run import TestRun

_MISSING_MODULE = re.compile(r"No module named '?(\w+)")
_MISSING_NODE_MODULE = re.compile(r"Cannot find (?:module|package) '([\w@][^']*)'")
_MISSING_COMMAND = re.compile(
    r"(?:\.sh: line \d+: (?:exec: )?|sh: \d+: |env: .|failed to run command .)([\w.+-]+).?: "
    r"(?:(?:command )?not found|No such file or directory)"
)
_MISSING_SYSTEM_PROGRAM = re.compile(r"\.sh: line \d+: (/(?:usr|opt|s?bin)(?:/[\w.+-]+)*)/([\w.+-]+): No such file")
_MISSING_CHILD = re.compile(r"FileNotFoundError: .*No such file or directory: '([\w.+-]+)'")
_IN_TESTS = r"(?<![\w/.])(?:/\S*sandloop\S*)?/tests/"
_OWN_FAULTS = (
    rf"{_IN_TESTS}[\w/.-]+\.sh: line \d+: (?:syntax error|unexpected EOF).*",
    rf"ERROR: file or directory not found: {_IN_TESTS}\S+",
    rf"can't open file '{_IN_TESTS}[^']+'",
    r"error: unrecognized arguments: --.*(?=\n\s*inifile)",
    r"fixture '\w+' not found",
    r"ImportError: cannot import name '\w+' from '(?:typing|collections|enum|itertools|datetime)'",
)
_BAD_SYNTAX = re.compile(r'File "[^"]*/([^"/]+)", line \d+\n(?:.*\n){1,3}?.*\b(SyntaxError|IndentationError)')
_BEFORE_A_COMMAND = r"""(?:^|[;&|`!]|\(f?["']?|\b(?:if|then|do|else|exec|env|sudo|timeout \S+|\w+=\S*) )"""
_RUNNERS = {"pytest", "uv", "uvx"}
# A grader that cannot install goes on to the program that it really lacks, or finds it there.
_NEVER_NEEDED = {"apt", "apt-get", "apk", "yum", "dnf", "pip", "pip3", "tput", "clear"}
_USUAL_ANSWERS = {"solution", "answer", "main", "app", "src", "lib", "utils", "program", "submission"}
# An instruction that names one of these means that it is there to be used.
_COMMON = set(
    """numpy pandas scipy sklearn torch matplotlib yaml requests psutil PIL cv2 bs4 lxml flask networkx
    python python3 node jq bc curl git gcc make sqlite3""".split()  # noqa: SIM905
)
_ASKS_TO_INSTALL = re.compile(r"\binstall(?:ing)?\b|dependenc|requirements\.txt|missing (?:pack|modul|libr)", re.I)


@dataclass(frozen=True)
class Sign:
    """One reason why a grader may be unable to work."""

    why: str
    name: str = ""
    """Of what is missing, if anything is."""
    probe: str = ""
    """A command that fails where it is missing."""


def _imports(reading: Reading, name: str) -> bool:
    return bool(re.search(rf"(?<!\w)(?:import (?:\w+, *)*|from |-m +|import_module\(.){name}\b", reading.code))


def _is_needed(reading: Reading, program: str) -> bool:
    """Whether the tests call it, and not only to explain a failure."""
    call = re.compile(rf"{_BEFORE_A_COMMAND}[ \t]*(?:/\S*/)?{re.escape(program)}(?![\w=.+-])", re.MULTILINE)
    if program in _NEVER_NEEDED or not call.search(reading.code):
        return False
    without_failure_branches = re.sub(r"\|\|.*|(?s:\belse\b.*?\bfi\b)", "", reading.commands)
    return not call.search(reading.commands) or bool(call.search(without_failure_branches))


def _missing_modules(reading: Reading, errors: str) -> set[Sign]:
    modules = {name for name in _MISSING_MODULE.findall(errors) if _imports(reading, name)}
    packages = {name for name in _MISSING_NODE_MODULE.findall(errors) if name in "".join(reading.texts.values())}
    signs = {Sign(f"its tests cannot import {name}", name, f"python3 -c 'import {name}'") for name in modules}
    return signs | {Sign(f"its tests cannot import {name}", name) for name in packages}


def _missing_programs(reading: Reading, run: TestRun) -> set[Sign]:
    by_path = _MISSING_SYSTEM_PROGRAM.findall(run.errors)
    called = {name for folder, name in by_path if folder.removesuffix("/bin") not in reading.instruction}
    programs = {name for name in called.union(_MISSING_COMMAND.findall(run.errors)) if _is_needed(reading, name)}
    children = _MISSING_CHILD.findall(run.errors)
    programs |= {name for name in children if re.search(rf"\[\s*.{re.escape(name)}\b", reading.code)}
    if run.sessions:
        programs -= names_in(reading.before_pytest)
    return {Sign(f"its tests need the program {name}", name, f"type -P {name}") for name in programs}


def _is_the_agents_to_provide(reading: Reading, name: str) -> bool:
    if name in _RUNNERS:
        return bool(re.search(rf"\binstall(?:ing)?\b[^.\n]*\b{name}\b", reading.instruction, re.IGNORECASE))
    if _ASKS_TO_INSTALL.search(reading.instruction):
        return True
    if name in _COMMON:
        return False
    texts = (reading.instruction, *reading.given_texts)
    return name in _USUAL_ANSWERS or any(re.search(rf"\b{re.escape(name)}\b", text, re.IGNORECASE) for text in texts)


def signs_in(reading: Reading, run: TestRun) -> frozenset[Sign]:
    # Once pytest has run its tests, nothing that test.sh missed on the way has kept it from that.
    errors = "\n".join(re.findall(r"^E .*", run.errors, re.MULTILINE)) if any(run.sessions) else run.errors
    missing = _missing_modules(reading, errors) | _missing_programs(reading, run)
    signs = {sign for sign in missing if not _is_the_agents_to_provide(reading, sign.name)}
    faults = [found for pattern in _OWN_FAULTS for found in re.findall(pattern, errors)]
    own_files = {*reading.files, *(document.path.rpartition("/")[2] for document in reading.written_out)}
    faults += [f"{error} in {name}" for name, error in _BAD_SYNTAX.findall(errors) if name in own_files]
    signs |= {Sign(why) for why in run.faults}
    if reading.may_use_the_network and lacked_the_network(reading, run, errors):
        signs.add(Sign("its tests need the network, and cannot reach it (see sandbox.network)"))
    # The agent may be asked to write the fixtures.
    faults = [fault for fault in faults if not (fault.startswith("fixture") and "fixture" in reading.instruction)]
    return frozenset(signs | {Sign(f"its tests do not start: {fault}") for fault in faults})


def may_be_the_answer(sign: Sign) -> bool:
    """Whether a file of the image could still ask the agent for it."""
    return bool(sign.name) and sign.name not in _RUNNERS | _COMMON
