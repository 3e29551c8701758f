"""Runs the agent's command until it exits, uses up its time, or can be served no more."""

import asyncio
import shlex
import time
from collections.abc import Mapping
from dataclasses import replace

from actors.gateway.session import Session
from actors.sandboxes.protocol import TIMEOUT_EXIT_CODE, CommandResult, Shell

_STOP_FILE = '"${TMPDIR:-/tmp}/.sandloop-stop"'
# No backend can cancel a command, so a watcher beside it kills it once a file appears.
_LAUNCH = """cd {start}
set -m
{{ printf %s {instruction} | "$BASH" --norc -c {command}; }} &
agent=$!
{{ until [ -e {stop} ]; do sleep 0.5; done; kill -KILL -- -$agent; }} &>/dev/null &
watcher=$!
set +m
exec 2>/dev/null
wait $agent
code=$?
kill -- -$watcher
exit $code
"""
_LAST_WORDS = 3.0
_STOP_TIMEOUT = 30.0
_MAX_OUTPUT = 100_000


async def run_agent(
    sandbox: Shell, session: Session, script: str, variables: Mapping[str, str], seconds: float, at_most: float
) -> CommandResult:
    """The time in which it waits for the model does not count: a slow engine is not the policy's fault."""
    running = asyncio.ensure_future(sandbox.run(script, timeout=at_most, env=variables, max_output=_MAX_OUTPUT))
    over, began = asyncio.ensure_future(session.over.wait()), time.monotonic()
    try:
        while not (running.done() or over.done()):
            if (left := seconds - (time.monotonic() - began - session.sampling_seconds)) <= 0:
                break
            await asyncio.wait([running, over], timeout=max(left, 0.1), return_when=asyncio.FIRST_COMPLETED)
        timed_out = not (running.done() or over.done())
        session.over.set()
        if (await asyncio.wait([running], timeout=0 if timed_out else _LAST_WORDS))[0]:
            return running.result()
        await sandbox.run(f": > {_STOP_FILE}", timeout=_STOP_TIMEOUT, env=variables)
        # The policy's commands may have ended the watcher. The agent gets no further reply in any case.
        ended = (await asyncio.wait([running], timeout=_STOP_TIMEOUT))[0]
        result = running.result() if ended else CommandResult(TIMEOUT_EXIT_CODE)
        return replace(result, exit_code=TIMEOUT_EXIT_CODE, timed_out=True) if timed_out else result
    finally:
        running.cancel()
        over.cancel()
        await asyncio.gather(running, over, return_exceptions=True)


def launch_script(command: str, instruction: str, start: str) -> str:
    words = {"command": command, "instruction": instruction.replace("\0", ""), "start": start}
    return _LAUNCH.format(stop=_STOP_FILE, **{name: shlex.quote(word) for name, word in words.items()})
