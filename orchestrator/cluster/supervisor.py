"""Runs the driver as a child of the command, so that a lost Ray costs a process and not the run.

Ray's client ends its process at the first use of a dead raylet's object store, and blocks for ever on a frozen one's,
even with the GIL held. So no code in the driver can be relied on to recover. This module must not import Ray.

So signals go to the command, but a profiler must be attached to its child.
"""

import contextlib
import ctypes
import json
import logging
import os
import select
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sandloop.actors.errors import RayLostError
from sandloop.orchestrator.cluster import signals
from sandloop.orchestrator.cluster.ray_processes import Daemons, end_marked

log = logging.getLogger("sandloop")

_PR_SET_PDEATHSIG = 1
# How long the driver's event loop may stand still: once Ray is lost or Ctrl-C was repeated, after one signal, and
# while Ray starts. At other times it may be waiting for a disk, or be in a debugger.
_SILENCE_IN_A_HURRY = 15
_SILENCE_AFTER_A_SIGNAL = 100
_SILENCE_AT_THE_START = 600
# How Ray's client ends a process.
_CRASHES = (1, 128 + signal.SIGABRT, 128 + signal.SIGSEGV, 128 + signal.SIGBUS)


@dataclass
class _Report:
    """What the driver has told its supervisor."""

    step: int = 0
    """Of the checkpoint that the attempt started from."""
    resumes: int = 0
    """How often the run may resume from there."""
    mark: str = ""
    """Of the processes of its Ray. Empty while it uses none."""
    daemons: dict[str, int] | None = None
    """The ids of those on this machine, by name, once Ray is up."""
    leaving: bool = False
    """Whether it is shutting its Ray down."""
    lost: str = ""


@dataclass
class _Link:
    """The driver's end."""

    pipe: int | None = None
    follows_a_loss: bool = False


_link = _Link()


def is_supervised() -> bool:
    return _link.pipe is not None


def follows_a_loss() -> bool:
    """Whether this driver takes over from one that lost Ray."""
    return _link.follows_a_loss


def tell_supervisor(**fields: Any) -> None:
    """The fields are those of `_Report`. With none, it only shows that the driver's event loop runs."""
    if _link.pipe is not None:
        with contextlib.suppress(BlockingIOError):  # The supervisor is suspended.
            os.write(_link.pipe, json.dumps(fields).encode() + b"\n")


def hand_over(error: RayLostError) -> None:
    """Ends a driver that has a supervisor, without the clean-up of Ray's client. Elsewhere it does nothing."""
    if is_supervised():
        tell_supervisor(lost=str(error))
        os._exit(os.EX_TEMPFAIL)


def supervise() -> int | None:
    """Returns None in each driver, which goes on with the command, and the exit status in the supervisor.

    Raises `RayLostError` in the supervisor if the run may not resume again. Call it before any thread is started.
    """
    resumes_from: Counter[int] = Counter()
    supervisor = _Supervisor()
    while supervisor.fork():
        status, report = supervisor.wait()
        if supervisor.received:
            return 128 + supervisor.received[0] if status else 0
        if not report.lost or status == 0:
            return status
        resumes_from[report.step] += 1
        if resumes_from[report.step] > report.resumes:
            raise RayLostError(f"{report.lost} Once Ray works, the same command resumes the run.")
        log.warning("%s The run starts again from what it has saved.", report.lost)
        _link.follows_a_loss = True
    return None


@dataclass
class _Supervisor:
    """Starts one driver after another, and passes signals on to it."""

    received: list[int] = field(default_factory=list)
    _numbers: list[signal.Signals] = field(default_factory=signals.signals_to_catch)
    _driver: int = 0
    _pipe: int = -1

    def fork(self) -> bool:
        """Returns False in the new driver."""
        parent = os.getpid()
        self._pipe, writer = os.pipe()
        sys.stdout.flush()
        with _blocked([*self._numbers, signals.PASSED_ON_CTRL_C]):
            self._driver = os.fork()
            if self._driver:
                os.close(writer)
                for number in self._numbers:
                    signal.signal(number, self._pass_on)
                return True
            os.close(self._pipe)
            os.set_blocking(writer, False)
            _link.pipe = writer
            for number in self._numbers:
                signal.signal(number, signal.SIG_DFL)
            signals.take_ctrl_c_from_the_supervisor()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent or self.received:
                os._exit(1)
            return False

    def _pass_on(self, number: int, _frame: object) -> None:
        self.received.append(number)
        self._signal_driver(signals.PASSED_ON_CTRL_C if number == signal.SIGINT else number)

    def _signal_driver(self, number: int) -> None:
        if self._driver:
            os.kill(self._driver, number)

    def wait(self) -> tuple[int, _Report]:
        """Returns the driver's status as a shell gives it, once the processes of its Ray are gone too."""
        report = _Report()
        daemons = Daemons({})
        silence = 0
        for fields in self._messages():
            if fields is not None:
                vars(report).update(fields)
                daemons = Daemons(report.daemons or {}) if "daemons" in fields else daemons
                silence = 0
                continue
            silence += 1
            if not report.leaving or silence >= _SILENCE_AFTER_A_SIGNAL:
                report.lost = report.lost or daemons.check()
            if report.mark and report.daemons is None and silence >= _SILENCE_AT_THE_START:
                report.lost = f"Ray did not start in {_SILENCE_AT_THE_START} s."
            if self._has_waited_enough(report, silence):
                self._signal_driver(signal.SIGKILL)
        driver = self._driver
        self._driver = 0  # Once it is reaped, its id may pass to a stranger.
        code = os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1])
        status = code if code >= 0 else 128 - code
        if report.mark:
            end_marked(report.mark, os.getsid(0))
            if status in _CRASHES and not report.lost:
                report.lost = f"The driver ended abruptly with status {status}, as it does when Ray's raylet dies."
        return status, report

    def _has_waited_enough(self, report: _Report, silence: int) -> bool:
        if report.lost or self.received.count(signal.SIGINT) > 1:
            return silence >= _SILENCE_IN_A_HURRY
        return bool(self.received) and silence >= _SILENCE_AFTER_A_SIGNAL

    def _messages(self) -> Iterator[dict[str, Any] | None]:
        """Until the driver has ended. None stands for a second without one: a suspended job's time does not count."""
        unread = b""
        with open(self._pipe, "rb", buffering=0) as pipe:
            while True:
                if select.select([pipe], [], [], 1)[0]:
                    received = pipe.read(65536)
                    if not received:
                        return
                    *lines, unread = (unread + received).split(b"\n")
                    yield from map(json.loads, lines)
                elif os.waitid(os.P_PID, self._driver, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return  # A fork of the driver still holds the pipe.
                else:
                    yield None


@contextlib.contextmanager
def _blocked(numbers: list[signal.Signals]) -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
