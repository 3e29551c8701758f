"""Lays out a sandbox that is a whole container, which the agent and the grader share."""

import shlex

from actors.errors import SandboxLostError, TaskBrokenError
from actors.sandboxes.hosted.link import Layout, Side
from actors.sandboxes.hosted.scripts import NO_BASH
from actors.sandboxes.protocol import PYTEST_FILES, TESTS_DIR, VERIFIER_DIR, WORKDIR

_TOOLS = "base64 cat dd env head mkdir rm setsid tail tar tee wc"
_START_TIME = 'read -r stat <"$process/stat" && set -- ${stat##*) } && started=${20}'

GREETING = f"""
unset missing home absent resets python
for tool in {_TOOLS}; do type -P $tool >/dev/null || missing+=" $tool"; done
mkdir -p {WORKDIR} 2>/dev/null
[ -w {WORKDIR} ] && [ -w / ] || missing+=" a user who can write to /"
[ -d "$HOME" ] && [ -w "$HOME" ] || home=/tmp
for name in {" ".join(PYTEST_FILES)}; do [ -e /$name ] || absent+=" /$name"; done
env --default-signal true 2>/dev/null && resets=1
process=/proc/$$; {_START_TIME}
[ -x "$(type -P python3)" ] && python=1
echo "<hello>$missing;$home;$absent;$resets;$started;$python<hello>"
""".encode()

# The service's own processes are older than the greeting, or are above this script.
_STOP = f"""
spared=" " process=/proc/$$
while {_START_TIME} && spared+="$process " && (($2 > 0)); do process=/proc/$2; done
for ((round = 0, found = 1; found && round < 1000; round++)); do
  found=0
  for process in /proc/[0-9]*; do
    [[ $spared != *" $process "* ]] && {_START_TIME} && ((started > greeted)) && [[ $1 != Z ]] || continue
    kill -KILL "${{process#/proc/}}" && found=1
  done
done 2>/dev/null
((!found)) || exit
"""


def layout_from(printed: str, image: str) -> Layout:
    """Reads the answer to `GREETING`."""
    if NO_BASH in printed:
        raise TaskBrokenError(f"the image {image} has no bash")
    try:
        missing, home, absent, resets, greeted, python = printed.split("<hello>")[1].split(";")
    except (IndexError, ValueError):
        raise SandboxLostError(f"the new sandbox did not answer: {printed[-300:].strip() or 'no output'}") from None
    if missing:
        raise TaskBrokenError(f"the image {image} lacks{missing}")
    # A daemon that was started in the background hands on an ignored SIGINT, which bash cannot undo.
    side = Side(WORKDIR, ("env", "--default-signal") if resets else (), env={"HOME": home} if home else {})
    folders = shlex.join([TESTS_DIR, VERIFIER_DIR])
    clear = f"rm -rf {folders} {absent} && mkdir -p {folders}"
    return Layout(side, side, TESTS_DIR, VERIFIER_DIR, clear, f"greeted={int(greeted or 0)}\n{_STOP}", bool(python))
