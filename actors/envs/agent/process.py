"""Runs the agent's command until it exits, uses up its time, or can be served no more."""

import asyncio
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandloop.actors.errors import EngineLostError
from sandloop.actors.gateway.session import Session
from sandloop.actors.sandboxes.protocol import TIMEOUT_EXIT_CODE, CommandResult, Shell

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
# An agent that is refused for good gets this long to exit by itself.
_TIME_TO_EXIT = 3.0
_STOP_TIMEOUT = 30.0
_MAX_OUTPUT = 100_000
_KILLED = 137
# Until its first call, an agent may still be on its way to the sandbox. This much of that wait is free.
_TIME_TO_START = 120.0
_MIN_TICK = 0.05
_MAX_TICK = 1.0


@dataclass
class AgentClock:
    """The time that counts against an agent's limit. `run_agent` advances it, and a replay sets it."""

    limit: float = float("inf")
    seconds: float = 0.0


async def _count_time(session: Session, clock: AgentClock, ends: list["asyncio.Future[Any]"]) -> None:
    """Returns once the clock reaches its limit, or one of `ends` is done.

    It counts in ticks. What a tick takes beyond its length is a blocked worker, which answers no call meanwhile.
    """
    tick = min(max(clock.limit / 50, _MIN_TICK), _MAX_TICK)
    start_by = time.monotonic() + _TIME_TO_START
    while clock.seconds < clock.limit and not any(end.done() for end in ends):
        began = time.monotonic()
        sampled = session.sampling_seconds
        has_started = session.was_called or began > start_by
        await asyncio.wait(ends, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
        if has_started:
            clock.seconds += max(min(time.monotonic() - began, tick) - (session.sampling_seconds - sampled), 0)


async def run_agent(
    sandbox: Shell, session: Session, script: str, variables: Mapping[str, str], clock: AgentClock, at_most: float
) -> CommandResult:
    """Its waits for the model do not count on the clock, and neither do the service's or the worker's delays."""
    running = asyncio.ensure_future(sandbox.run(script, timeout=at_most, env=variables, max_output=_MAX_OUTPUT))
    over = asyncio.ensure_future(session.over.wait())
    began = time.monotonic()
    try:
        await _count_time(session, clock, [running, over])
        excused = time.monotonic() - began - clock.seconds
        timed_out = not (running.done() or over.done())
        session.over.set()
        await asyncio.wait([running], timeout=0 if timed_out else _TIME_TO_EXIT)
        if running.done():
            if running.result().timed_out and not timed_out and time.monotonic() - began >= at_most:
                # The episode's own deadline is as long and began earlier, so only pauses can have kept that away.
                raise EngineLostError(
                    "with its pauses for room in the engine's cache, the agent took longer than env.episode_timeout"
                )
            return running.result()
        await sandbox.run(f": > {_STOP_FILE}", timeout=_STOP_TIMEOUT, env=variables)
        # The policy's commands may have ended the watcher. The agent gets no further reply in any case.
        await asyncio.wait([running], timeout=_STOP_TIMEOUT)
        ended = running.done()
        result = running.result() if ended else CommandResult(TIMEOUT_EXIT_CODE)
        # It may have ended in time, while its result was still on the way. The sandbox's own clock tells.
        was_stopped = not ended or result.exit_code == _KILLED or session.turned_away
        if timed_out and (was_stopped or result.seconds - excused > clock.limit):
            return replace(result, exit_code=TIMEOUT_EXIT_CODE, timed_out=True)
        return result
    finally:
        running.cancel()
        over.cancel()
        await asyncio.gather(running, over, return_exceptions=True)


def launch_script(command: str, instruction: str, start: str) -> str:
    words = {"command": command, "instruction": instruction.replace("\0", ""), "start": start}
    return _LAUNCH.format(stop=_STOP_FILE, **{name: shlex.quote(word) for name, word in words.items()})
