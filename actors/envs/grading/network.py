"""Whether a run of the tests failed for lack of a network. Pure.

Many graders try to install what the image already has, and go on when that fails. So an error of the network counts
only together with its effect.

The error must end test.sh, leave a package missing, or come from a download in the tests themselves. It never counts
for a task that is meant to be offline.
"""

import re

from sandloop.actors.envs.grading.reading import Reading, names_in, without_comments
from sandloop.actors.envs.grading.run import TestRun

_UNREACHABLE = re.compile(
    r"Could not resolve (?:host|proxy|')|Couldn't resolve host|[Uu]nable to resolve host address"
    r"|Temporary failure (?:in name resolution|resolving)|Name or service not known|[Nn]etwork is unreachable"
    r"|getaddrinfo (?:EAI_AGAIN|ENOTFOUND)|dns error|dial (?:tcp|udp).*lookup|UnknownHostException"
)
_INSTALLS = re.compile(
    r"^.*\b(?:(?:apt|apt-get|yum|dnf|pip[\d.]*|conda) .*\b(?:install|update)|apk .*\badd)\b.*$", re.M
)
_OF_AN_INSTALLER = re.compile(r"resolving|resolve '|Failed to fetch|Retrying \(Retry|pip\._vendor|/simple/|conda")
_FETCHES = re.compile(
    r"\b(?:https?|git|ftp)://(?!localhost\b|127\.|0\.0\.0\.0)[\w-]+\.[A-Za-z]"
    r"|\b(?:npm|yarn|pnpm|bundle|gem|cargo|go|uv|composer)\W+(?:install|ci|add|get|fetch|mod|pip|sync)\b"
    r"|\b(?:npx|uvx|mvn|gradle)\b"
)
_MISSING = re.compile(r"No module named '?(\w+)|([\w.+-]+): (?:command )?not found")
_STOPS_AT_ERRORS = re.compile(r"^\s*set -\w*e|^#!.* -\w*e", re.MULTILINE)


def lacked_the_network(reading: Reading, run: TestRun, errors: str) -> bool:
    """`errors` is the part of the output that can have kept the tests from passing."""
    if not _UNREACHABLE.search(run.errors):
        return False
    installs = "\n".join(_INSTALLS.findall(reading.commands))
    installed = {name.lower().removeprefix("python3-").replace("-", "_") for name in names_in(installs)}
    missing = {"".join(found).lower().replace("-", "_") for found in _MISSING.findall(errors)}
    if missing & installed:
        return True
    stops_there = _STOPS_AT_ERRORS.search(reading.texts.get("test.sh", "")) or re.search(r"\|\|.*exit", installs)
    if installs and stops_there and _ended_in_an_installer(run):
        return True
    others = [line for line in errors.splitlines() if _UNREACHABLE.search(line) and not _OF_AN_INSTALLER.search(line)]
    return bool(others and _FETCHES.search(without_comments(reading.code)))


def _ended_in_an_installer(run: TestRun) -> bool:
    last_lines = "\n".join(run.log.output.strip().splitlines()[-3:])
    return not run.sessions and bool(
        re.search(r"^(?:E: |ERROR: (?:No matching|Could not)|CondaHTTPError)", last_lines, re.M)
    )
