"""Tells a marker that the agent printed from one that an error message or a listing quotes. Pure.

Both arrive in one stream, so the line around the marker has to tell. A missed submit costs the agent a turn, and a
false one its episode.

The marker is seen only within the first or last 512 kB of a command's output, since no more is kept.
"""

import errno
import os
import re

from sandloop.actors.envs.bash_tool import SUBMIT_MARKER

_CONTEXT = 200
_MOST_LINES = 100

_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")
_PRINTER = r"\b(?:echo|printf)\s|\b(?:print|puts|say)\s*[\"'`]|[\w\]]!?\(+\s*\w?[\"'`]"
# These match what stands before the marker on its line.
_SOURCE_CODE = re.compile(rf"(?:{_PRINTER}).*\Z|\becho[\"'],")
_UNFINISHED_OUTPUT = re.compile(r"[^\s=:/\"'`(]\Z|\S[\"'`]\Z")
_QUOTATION = re.compile(
    r"""
      \A\s*(?:\++\s|\#|//)                                # a trace of `set -x`, or a comment
    | =\s*\w?["'`]?\Z                                     # an assignment or a comparison
    | \A\S+:\s(?:\S+:\s)?(?:line\s)?\d+:                  # a shell's message
    | \A\S*[./]\S*:\d+[:-] | \A\s*\d+(?::(?!\d)|\t|\s\|)  # a numbered line, from grep or a compiler
    | (?:Error|Exception|Warning|\berror|\bfatal)\b[^:]{0,20}:
    | \A[\w./-]+:\s.*(?:["'`\u2018]\S*|not\sfound:\s|\s--)\Z  # a program names its argument
    """,
    re.VERBOSE,
)
_REASONS = "|".join(re.escape(os.strerror(number)) for number in errno.errorcode)
_COMPLAINT = re.compile(rf"\S*: (?:{_REASONS}|(?:command )?not found|unbound variable|cannot |invalid )")
_FRAME = re.compile(r'\s*File ".*", line \d+|\S+:\d+\Z')
_STATEMENT_END = re.compile(r"[;&\n]|(?<!\\)\|")
_VIEWERS = frozenset(
    """alias cat cd cut declare diff egrep fgrep find git grep head less ls more nl pgrep printenv ps rg sed set
    sort strings tac tail type uniq wc""".split()  # noqa: SIM905
)


def submits(command: str, output: bytes) -> bool:
    """Whether the command printed the marker."""
    if SUBMIT_MARKER.encode() not in output:
        return False
    # The empty first line gives every real one a line before it.
    lines = ["", *_COLOURS.sub("", output.decode(errors="replace")).splitlines()]
    marked = [at for at, line in enumerate(lines) if SUBMIT_MARKER in line]
    if any(lines[at].strip() == SUBMIT_MARKER and not _is_in_a_traceback(lines, at) for at in marked):
        return True
    if len(marked) > 2 * _MOST_LINES:  # Only the first and the last, so that a flood of markers takes no longer.
        marked = marked[:_MOST_LINES] + marked[-_MOST_LINES:]
    for at in marked:
        before, _, after = lines[at].rpartition(SUBMIT_MARKER)
        if not _is_in_a_traceback(lines, at) and _is_printed(command, before[-_CONTEXT:], after[:_CONTEXT]):
            return True
    return False


def _is_in_a_traceback(lines: list[str], at: int) -> bool:
    return lines[at].startswith(" ") and bool(_FRAME.match(lines[at - 1][:_CONTEXT]))


def _is_printed(command: str, before: str, after: str) -> bool:
    """For a line that holds more than the marker."""
    if _COMPLAINT.match(after):
        return False
    # What came before it had no line end, as in `cat answer; echo MARKER`.
    if not after and _UNFINISHED_OUTPUT.search(before) and _spells_out(command, ""):
        return True
    if _SOURCE_CODE.search(before):
        return False
    if before and _spells_out(command, before):
        return True
    return not _QUOTATION.search(before) and not _only_views(command)


def _spells_out(command: str, before: str) -> bool:
    """Whether the command prints this very text and the marker, and not into a file."""
    text = re.escape(_unquoted(before).strip())
    statement = rf"\b(?:echo|printf?)[\s(]+(?:-\w+\s+)?{text}\s*{SUBMIT_MARKER}(?![^;&|\n]*>(?!&))"
    return bool(re.search(statement, _unquoted(command)))


def _unquoted(text: str) -> str:
    return re.sub(r"[\"'\\]", "", text)


def _only_views(command: str) -> bool:
    """Whether all of its output is text that was there before, such as a file with the task's instructions."""
    statements = [statement.split() for statement in _STATEMENT_END.split(re.sub(r"\d?>&\d", "", command))]
    return "<<" not in command and all(_views(words) for words in statements if words)


def _views(words: list[str]) -> bool:
    is_heading = words[0] == "echo" and not any(SUBMIT_MARKER in word or "$" in word for word in words)
    is_editing = words[0] == "sed" and bool(re.search(rf"\bs(\W).*\1.*{SUBMIT_MARKER}", " ".join(words)[:_CONTEXT]))
    return is_heading or (words[0] in _VIEWERS and not is_editing)
