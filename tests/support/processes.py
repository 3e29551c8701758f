"""Finding, and waiting for, processes that a test started."""

import asyncio
import contextlib
import os
import signal
import time
import uuid

import psutil


def unique_sleep():
    """A long `sleep` that can be told from every other by its argument."""
    return f"sleep 900.{uuid.uuid4().int % 10**12}"


def _where(matches):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if matches(process := psutil.Process(pid)) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def running(command):
    return _where(lambda process: process.cmdline() == command.split())


def with_variable(name, value):
    return _where(lambda process: process.environ().get(name) == value)


def actors_among(events):
    pids = {event["pid"] for event in events}
    return _where(lambda process: process.pid in pids and process.name().startswith("ray::"))


def in_pid_namespace_of(pid):
    def namespace(pid):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{pid}/ns/pid")

    wanted = namespace(pid)
    assert wanted != namespace("self")
    return _where(lambda process: wanted and namespace(process.pid) == wanted)


def processes_of_sandboxes(mark):
    """`mark` is a sandbox's id, or a run's."""

    def labelled(process):
        last = "".join(process.cmdline()[-1:])
        return last.startswith("sandloop-sandbox=") and mark in last

    found = _where(labelled)
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return list(dict.fromkeys(found))


def signal_sandboxes(mark, number):
    signal_all(processes_of_sandboxes(mark), number)


def signal_all(processes, number):
    assert processes
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_at_once(processes):
    """None of them gets to see another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(processes, number)


async def eventually(condition, seconds=60, every=0.05):
    """A costly condition, such as one that reads every process, is asked less often."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(min(max(every, 10 * (time.thread_time() - began)), 10 * every))
