"""What an episode did to its sandbox, in a form that can be replayed in another and compared. Pure."""

import hashlib
import posixpath
import re
import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sandloop.actors.records import File
from sandloop.actors.sandboxes.hosted.scripts import CLOCK, quote
from sandloop.actors.sandboxes.local import digest_rules as rules
from sandloop.actors.sandboxes.protocol import CommandResult

_TIMES = re.compile(
    rb"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?)?"
    rb"|\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? +\d\d:\d\d"
    rb"(?::\d\d)?|\b\d\d?:\d\d:\d\d(?:[.,]\d+)?|\b(?:\d+m)?\d+(?:\.\d+)? ?(?:ms|s|secs?|seconds?)\b"
)
# Where a Python object lies, gcc's temporary files, and the line of our own wrapping and the pid of a failed command.
_PLACES = re.compile(rb" at 0x[0-9a-f]+>|/cc\w{6}\.[os]\b|\bbash: (?:eval: )?line \d+(?:: +\d+ )?")
# For a command that timed out, or a sandbox without /proc. Otherwise its processes are seen too.
BACKGROUND = re.compile(
    r"(?<![&<>|])&(?![&>])|\b(nohup|setsid|disown|service|tmux|screen|(re)?start|nginx|httpd|sshd)\b|daemon|\.sh\b"
)

_BY_NAME = (*(f"*{ending}" for ending in rules.BY_NAME), f"{rules.OWN_PREFIX}*")
_STAMP = '"$HOME/.sandloop-start"'
# A file's time is coarse, and one that changed in the stamp's own tick would not count as newer.
_MAKE_STAMP = f": >{_STAMP}; sleep 0.02\n"
# One `find`, since starting processes is most of a call's cost. Its paths must be the same in every sandbox, so a
# home beside the work folder is named from there.
_DIGEST = r"""exec 2>/dev/null; [ -e {stamp} ] || exit
set -o pipefail; export LC_ALL=C; roots=(.)
for root in {roots}; do
  [[ ../${{root##*/}} -ef $root ]] && root=../${{root##*/}}
  [[ $root -ef . ]] || roots+=("$root")
done
home=${{roots[1]}}; [[ $HOME -ef . ]] && home=.
installed=()
for folder in {installs}; do
  [[ $folder -nt {stamp} ]] && installed+=("$folder"/*)
done
{{ for name in "${{installed[@]}}"; do [[ $name == */__pycache__ ]] || echo "$name"; done
exec timeout 5 find -H "${{roots[@]}}" -xdev \
  \( {ignored} {own} -o -path '*/.git/*' ! -name HEAD ! -name packed-refs ! -path '*/.git/refs*' \) -prune \
  -o -printf '%p %m %y %l\n' -type f -cnewer {stamp} ! \( {by_name} \) -exec md5sum {{}} +; }} | sort | md5sum
(($? < 2))"""
# Whether a process is alive that is younger than this shell, and is not the backend's own. It starts none itself.
_FIND_LEFT = r"""__left=0
{ read -r __stat </proc/$PPID/stat; __theirs=(${__stat##*) })
for __pid in /proc/[1-9]*; do
  ((${__pid#/proc/} > $$)) && kill -0 "${__pid#/proc/}" && read -r __stat <"$__pid/stat" || continue
  __fields=(${__stat##*) })
  [[ ${__fields[0]} == Z || ${__fields[3]} == "${__theirs[3]}" ]] || { __left=1; break; }
done; } 2>/dev/null
"""
# Given a delimiter and not a count, `read` would take a pipe's bytes one by one. With a count, bash 4 garbles
# characters of several bytes unless the locale is C.
_READ_SCRIPT = 'LC_ALL=C IFS= read -rN 999999999 __script; exec </dev/null; eval "$__script"'
_OWN_SHELL = f'"$BASH" --norc -c {quote(_READ_SCRIPT)} bash'
_OF_NOTHING = hashlib.md5(usedforsecurity=False).hexdigest()
MIN_OUTPUT = 1024
"""With a lower limit on its output, a command has no room for the digest."""


@dataclass(frozen=True, slots=True)
class Command:
    """A command with all that it takes to run it again."""

    text: str
    timeout: float
    env: Mapping[str, str]
    max_output: int
    left_running: bool = False
    """Whether it was seen to leave a process behind."""


@dataclass(frozen=True, slots=True)
class Ran:
    """A command in an episode's history, with enough of its result to tell whether a replay gave the same."""

    command: Command
    seen: bytes
    """A hash of its result, with times masked."""
    output_size: int
    began: float
    ended: float
    plain: bool
    """Whether it can share a call with others: it ended by itself, with whole output, and left nothing running."""

    @classmethod
    def of(cls, command: Command, result: CommandResult, began: float, ended: float) -> "Ran":
        command = replace(command, left_running=command.left_running or result.left_running)
        plain = not (result.timed_out or result.dropped or result.exit_code > 128 or starts_something(command))
        return cls(command, _hash_of(result), len(result.stdout) + len(result.stderr), began, ended, plain)

    def matches(self, result: CommandResult) -> bool:
        return _hash_of(result) == self.seen


HistoryItem = Ran | Mapping[str, File]


def starts_something(command: Command) -> bool:
    return command.left_running or bool(BACKGROUND.search(command.text))


def masked(output: bytes) -> bytes:
    """Without what may differ in a replay that did the same."""
    return _PLACES.sub(b"PLACE", _TIMES.sub(b"TIME", output))


def _hash_of(result: CommandResult) -> bytes:
    streams = [masked(result.stdout), masked(result.stderr)]
    return hashlib.blake2b(repr((result.exit_code, result.timed_out, streams)).encode(), digest_size=16).digest()


def _any_name(names: Sequence[str]) -> str:
    return " -o ".join(f"-name {shlex.quote(name)}" for name in names)


class Scripts:
    """Wraps commands so that the same call also returns a digest of the files that the episode can have changed."""

    def __init__(self, folders: Sequence[str], own_files: Sequence[str] = ()) -> None:
        """The work folder and the home are always among the folders. `own_files`, in the home, are left out."""
        self._mark = secrets.token_hex(8)
        roots = " ".join(['"$HOME"', *(shlex.quote(posixpath.join(".", folder)) for folder in folders)])
        own = " ".join(f'-o -path "$home"/{shlex.quote(pattern)}' for pattern in own_files)
        take = _DIGEST.format(
            stamp=_STAMP,
            roots=roots,
            installs=" ".join(rules.INSTALLS),
            ignored=_any_name(rules.IGNORED),
            own=own,
            by_name=_any_name(_BY_NAME),
        )
        self._digest = f'__digest=$({take}) || __digest=\nprintf "<{self._mark} %.32s>" "$__digest" >&2\n'

    def _alone(self, command: Command, prefix: str = "") -> str:
        """In a shell of its own. Bash's notice that this was killed is not the command's output."""
        return f"{{ printf %s {quote(command.text)} | {prefix}{_OWN_SHELL} 2>&3 3>&-; }} 3>&2 2>/dev/null"

    def digest_only(self, first: bool) -> str:
        return _MAKE_STAMP + self._digest if first else self._digest

    def with_digest(self, command: Command, first: bool) -> str:
        """The command is timed here, since the backend's time includes the digest."""
        start = _MAKE_STAMP if first else ""
        return (
            f"{CLOCK}{start}__clock; __began=$__now\n"
            f"{self._alone(command)}; __code=$?; __clock\n{_FIND_LEFT}"
            f'printf "<{self._mark}=%d_%d_%d>" $__code $__left $((__now > __began ? __now - __began : 0)) >&2\n'
            f"{self._digest}exit $__code"
        )

    def split(self, result: CommandResult) -> tuple[CommandResult, str | None]:
        """The command's own result, and the digest: None if it was not reached, empty if it cannot be taken."""
        mark = self._mark.encode()
        ended = re.search(rb"<%s=(\d+)_([01])_(\d+)>" % mark, result.stderr)
        digest = re.search(rb"<%s ([0-9a-f]*)>" % mark, result.stderr)
        result = replace(result, stderr=re.sub(rb"<%s[= ]\w*>" % mark, b"", result.stderr))
        if ended:  # The deadline may have come during the digest.
            result = replace(result, exit_code=int(ended[1]), timed_out=False, seconds=int(ended[3]) / 1e6)
            result = replace(result, left_running=ended[2] == b"1")
        return result, digest[1].decode().replace(_OF_NOTHING, "") if digest else None

    def batch_with_digest(self, commands: Sequence[Command], first: bool) -> str:
        start = _MAKE_STAMP if first else ""
        return f"{start}{self.batch(commands)}\n{self._digest}"

    def batch(self, commands: Sequence[Command]) -> str:
        """One script that runs plain commands in turn, and prints their results."""
        kept = '"${TMPDIR:-/tmp}"/.sandloop-' + self._mark
        lines = []
        for command in commands:
            variables = shlex.join(f"{name}={value}" for name, value in command.env.items())
            # Through pipes, since a command that opens /dev/stdout would empty a file.
            lines.append(
                f"{{ {{ {self._alone(command, f'env -- {variables} ')}; }} 2>&1 >&4 4>&- | cat >{kept}; "
                f'__code=${{PIPESTATUS[0]}}; }} 4>&1; printf "<{self._mark}/>"; cat {kept}; '
                f'printf "<{self._mark}/$__code>"'
            )
        return "\n".join([*lines, f"rm -f {kept}"])

    def results_of(self, batch: CommandResult) -> list[CommandResult]:
        parts = re.split(rb"<%s/(\d*)>" % self._mark.encode(), batch.stdout)
        return [CommandResult(int(parts[at + 3] or -1), parts[at], parts[at + 2]) for at in range(0, len(parts) - 3, 4)]
