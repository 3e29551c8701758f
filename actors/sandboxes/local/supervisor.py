"""The resident process of a local sandbox. It serves requests on descriptor 0 and exits when that closes.

It runs under whichever Python the sandbox has (3.9 or later), once for each sandbox, so it imports little and only
from the standard library. Each command and transfer is carried out by a child. Only for a digest does the supervisor
itself read what the agent controls.
"""

from __future__ import annotations

import ctypes
import errno
import marshal
import os
import resource
import select
import stat
import struct
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Generator
    from typing import Any, NoReturn
else:
    import _signal as signal  # The wrapper imports enum, which takes a sixth of a create.

REQUEST = struct.Struct("<I")
"""The length of the marshalled request that follows."""
REPLY = struct.Struct("<IBiIIQd")
"""Request id, status, exit code, the lengths of the stdout and stderr that follow, bytes dropped, seconds taken."""
DONE, TIMED_OUT, MEMORY_LIMIT, DISK_LIMIT, HOST_DISK_FULL, LEFT_RUNNING = range(6)
"""`LEFT_RUNNING` is as `DONE`, for a command that has left a process behind."""
DIGEST_SECONDS = 5
"""The CPU time after which a digest is given up."""
START_ANEW = 75
"""The exit code with which a grader asks its keeper for a successor."""

_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_CAPABILITIES_VERSION = 0x20080522
# How long a digest may keep the supervisor from its other work.
_DIGEST_SLICE = 0.02
_WATCH_EVERY = 0.25
# How long a command that timed out has for its EXIT trap.
_KILL_GRACE = 0.25
# An argument holds at most 128 kB, so bash reads the script from a descriptor.
_READ_SCRIPT = 'IFS= read -rd "" -u 3 __script; exec 3<&-; eval "$__script"'

# For each limit, the flag of bash's `ulimit` and its unit.
_ULIMITS = {"RLIMIT_DATA": ("d", 1024), "RLIMIT_FSIZE": ("f", 1024), "RLIMIT_CORE": ("c", 1), "RLIMIT_NPROC": ("u", 1)}
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)

libc = ctypes.CDLL(None, use_errno=True)


def prctl(*arguments: int) -> None:
    if libc.prctl(*(ctypes.c_ulong(value) for value in (*arguments, 0, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), f"prctl{arguments} failed")


def limit_capabilities(allowed: frozenset[int]) -> None:
    """No program that this process starts can have any others."""
    for number in range(64):
        if number not in allowed and libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(number)):
            if ctypes.get_errno() != errno.EINVAL:
                raise OSError(ctypes.get_errno(), "cannot drop a capability")
            return  # The kernel has no more.


def keep_capabilities(kept: int, inheritable: int = 0) -> None:
    """This process loses all others. Each argument has a bit for each capability."""
    if libc.capset(struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.pack("6I", kept, kept, inheritable, 0, 0, 0)):
        number = ctypes.get_errno()
        raise OSError(number, f"cannot drop capabilities: {os.strerror(number)}")


def _read_proc(path: str) -> list[str]:
    try:
        with open(f"/proc/{path}", encoding="utf-8", errors="replace") as file:
            return file.read().split()
    except OSError:
        return []


def descendants() -> list[int]:
    """Orphans come back to the supervisor, so this finds processes that detached themselves too."""
    found = [os.getpid()]
    for pid in found:
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            continue
        found += [int(child) for thread in threads for child in _read_proc(f"{pid}/task/{thread}/children")]
    return found[1:]


def _has_left_a_process(job: int) -> bool:
    """Whether one is alive that is younger than that job, which has ended."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return any(pid > job and _read_proc(f"{pid}/statm")[:1] > ["0"] for pid in descendants())


def _uses_more_than(limit: int, pids: list[int]) -> bool:
    resident = {pid: sum(map(int, _read_proc(f"{pid}/statm")[1:2])) * resource.getpagesize() for pid in pids}
    if sum(resident.values()) <= limit:
        return False
    # Forked processes share pages. Counting each page once is slow, so it only confirms.
    total = 0
    for pid in pids:
        words = _read_proc(f"{pid}/smaps_rollup")
        shares = [int(words[at + 1]) << 10 for at, word in enumerate(words) if word in ("Pss_Anon:", "Pss_Shmem:")]
        total += sum(shares) if shares else resident[pid]
    return total > limit


def _kill(pid: int, number: int = signal.SIGKILL) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, number)
    except OSError:
        pass


class _Output:
    """A stream's first and last bytes, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.data = bytearray()
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        self.data += chunk
        excess = len(self.data) - self.limit
        if excess > 0:
            del self.data[self.limit // 2 : self.limit // 2 + excess]
            self.dropped += excess


class _Job:
    """A request that a forked child is carrying out. `stdout` and `stderr` are the pipes from that child."""

    def __init__(self, request: dict[str, Any], stdout: int, stderr: int) -> None:
        self.id: int = request["id"]
        self.began = time.monotonic()
        self.timeout: float = request.get("timeout", float("inf"))
        self.deadline = self.began + self.timeout
        # For a transfer, stderr holds the reason that it failed, however small the file may be.
        stderr_limit = request["max_output"] if request["op"] == "run" else 4096
        self.outputs = {stdout: _Output(request["max_output"]), stderr: _Output(stderr_limit)}
        self.timed_out = False


class _Digesting:
    """A digest that is being taken, a slice at a time, so that probes and other commands are served meanwhile."""

    def __init__(self, request_id: int, steps: Generator[None, None, bytes]) -> None:
        self.id = request_id
        self._steps = steps
        self._cpu_left: float = DIGEST_SECONDS

    def go_on(self) -> bytes | None:
        """The digest, once it is done. It is empty if it takes too long."""
        began = time.process_time()
        pause_at = time.monotonic() + _DIGEST_SLICE
        try:
            while time.monotonic() < pause_at:
                next(self._steps)
        except StopIteration as done:
            return bytes(done.value)
        # By the CPU's clock, so that a busy machine does not cost an episode its recovery.
        self._cpu_left -= time.process_time() - began
        return None if self._cpu_left > 0 else b""


def _within_own_limits(rlimits: dict[str, int]) -> dict[str, int]:
    hard = {name: resource.getrlimit(getattr(resource, name))[1] for name in rlimits}
    return {name: min(value, hard[name]) if hard[name] >= 0 else value for name, value in rlimits.items()}


def _script_file(request: dict[str, Any], flags: int) -> int:
    script = os.memfd_create("script", flags)
    unwritten = memoryview(request["command"])
    while unwritten:
        unwritten = unwritten[os.write(script, unwritten) :]
    os.lseek(script, 0, os.SEEK_SET)
    return script


def _runs_code_at_start(env: dict[str, str]) -> bool:
    """Whether bash would, before it has set its own limits."""
    return any(name.startswith(("BASH_", "LD_")) for name in env)


def _run(request: dict[str, Any], bash: str, env: dict[str, str]) -> NoReturn:
    _script_file(request, 0)  # The lowest free descriptor is 3.
    for number in _RESTORED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.execve(bash, ["bash", "--norc", "-c", _READ_SCRIPT], {**env, **request["env"]})


def _upload(request: dict[str, Any]) -> None:
    os.umask(0o022)
    for path, data, mode in request["files"]:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if not path.endswith("/"):
            # Without O_NONBLOCK, a planted FIFO would hold the call for ever.
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK), "wb") as file:
                file.write(data)
                file.flush()  # A later write would clear a set-id bit.
                os.fchmod(file.fileno(), mode)
    # After the files, so that none is written through one of these.
    for path, target in request["links"]:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if os.path.lexists(path):
            os.unlink(path)
        os.symlink(target, path)
    for path, mode in request["folders"]:
        os.chmod(path, mode)


def _download(request: dict[str, Any]) -> None:
    with open(os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK), "rb") as file, open(1, "wb") as out:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", request["path"])
        if status.st_size > request["max_output"]:
            raise OSError(errno.EFBIG, f"larger than {request['max_output']} bytes", request["path"])
        out.write(file.read(status.st_size))


class Supervisor:
    """Runs one side's commands and transfers, enforces their limits, and kills them all when it ends.

    `confine` is called in each forked child before it does its work, and `disk_status` after each has ended.
    `before_upload` gets the paths of an upload's files. `digest` takes a request for one, and yields until it has it.
    """

    def __init__(
        self,
        config: dict[str, Any],
        confine: Callable[[], None] | None = None,
        disk_status: Callable[[], int] = lambda: DONE,
        before_upload: Callable[[list[str]], None] = lambda _: None,
        digest: Callable[[dict[str, Any]], Generator[None, None, bytes]] | None = None,
    ) -> None:
        self.config = config
        self.rlimits = _within_own_limits(config["rlimits"])
        self.confine = confine
        self.disk_status = disk_status
        self.before_upload = before_upload
        self.digest = digest
        self.digesting: list[_Digesting] = []
        self.jobs: dict[int, _Job] = {}
        self.pipes: dict[int, _Output | None] = {}
        self.poller = select.poll()
        self.received = bytearray()
        self.lease_ends: float = time.monotonic() + config["lease"]
        self.next_watch: float | None = None

    def serve(self) -> None:
        prctl(_PR_SET_DUMPABLE, 0)
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The first process of a pid namespace gets no signal from inside it unless it has a handler.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.poller.register(0, select.POLLIN)
        self.poller.register(wakeup, select.POLLIN)
        try:
            while time.monotonic() < self.lease_ends:
                for descriptor, _ in self.poller.poll(self._milliseconds_to_wait()):
                    if descriptor == 0:
                        self._receive()
                    elif descriptor == wakeup:
                        os.read(wakeup, 4096)
                    else:
                        self._drain(descriptor)
                self._reap()
                self._enforce_limits()
                self._go_on_digesting()
        except (EOFError, ConnectionError):
            pass
        finally:
            self._kill_all()

    def _milliseconds_to_wait(self) -> float:
        if self.digesting:
            return 0
        moments = [self.lease_ends, self.next_watch or self.lease_ends, *(job.deadline for job in self.jobs.values())]
        return min(max(0.0, min(moments) - time.monotonic()), 3600) * 1000

    def _receive(self) -> None:
        chunk = os.read(0, 1 << 16)
        if not chunk:
            raise EOFError
        self.received += chunk
        while len(self.received) >= REQUEST.size:
            end = REQUEST.size + REQUEST.unpack_from(self.received)[0]
            if len(self.received) < end:
                return
            request = marshal.loads(self.received[REQUEST.size : end])
            del self.received[:end]
            if request["op"] == "renew":
                self.lease_ends = time.monotonic() + self.config["lease"]
            if request["op"] in ("probe", "renew"):
                self._reply(request["id"], DONE)
            elif request["op"] == "start_anew":
                self._reply(request["id"], DONE)
                os._exit(START_ANEW)
            elif request["op"] == "digest" and self.digest:
                self.digesting.append(_Digesting(request["id"], self.digest(request)))
            else:
                self._start(request)

    def _go_on_digesting(self) -> None:
        digest = self.digesting[0].go_on() if self.digesting else None
        if digest is not None:
            self._send(REPLY.pack(self.digesting.pop(0).id, DONE, 0, len(digest), 0, 0, 0.0) + digest)

    def _start(self, request: dict[str, Any]) -> None:
        if request["op"] == "upload":
            self.before_upload([path for path, _, _ in request["files"]])
        stdout, stdout_end = os.pipe()
        stderr, stderr_end = os.pipe()
        pid = self._spawn(request, stdout_end, stderr_end) or os.fork()
        if pid == 0:
            self._become_job(request, stdout_end, stderr_end)
        os.close(stdout_end)
        os.close(stderr_end)
        job = _Job(request, stdout, stderr)
        self.jobs[pid] = job
        for pipe, output in job.outputs.items():
            os.set_blocking(pipe, False)
            self.pipes[pipe] = output
            self.poller.register(pipe, select.POLLIN)
        self.next_watch = self.next_watch or time.monotonic() + _WATCH_EVERY

    def _spawn(self, request: dict[str, Any], stdout: int, stderr: int) -> int | None:
        """Starts a command without a copy of this process, which would cost as much as bash. None if that cannot be."""
        if self.confine or request["op"] != "run" or _runs_code_at_start(request["env"]):
            return None
        limits = [f"-{_ULIMITS[name][0]} {value // _ULIMITS[name][1]}" for name, value in self.rlimits.items()]
        argv = ["bash", "--norc", "-c", f"ulimit {' '.join(limits)} || exit 126; {_READ_SCRIPT}"]
        env = {**self.config["env"], **request["env"]}
        script = _script_file(request, os.MFD_CLOEXEC)
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate((stdout, stderr, script), 1)]
        try:
            self._enter_workdir()
            return os.posix_spawn(
                self.config["bash"], argv, env, file_actions=actions, setsid=True, setsigdef=_RESTORED_SIGNALS
            )
        except (OSError, ValueError, NotImplementedError):
            return None  # A forked child reports the error as the command's.
        finally:
            os.close(script)

    def _enter_workdir(self) -> None:
        """The agent may have removed the folder; its commands must still run."""
        os.chdir(self.config["workdir"] if os.access(self.config["workdir"], os.X_OK, effective_ids=True) else "/")

    def _become_job(self, request: dict[str, Any], stdout: int, stderr: int) -> NoReturn:
        code = 126
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
                os.dup2(source, target)
            if self.confine:
                self.confine()
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            for name, limit in self.rlimits.items():
                resource.setrlimit(getattr(resource, name), (limit, limit))
            self._enter_workdir()
            if request["op"] == "run":
                _run(request, self.config["bash"], self.config["env"])
            elif request["op"] == "upload":
                _upload(request)
            else:
                _download(request)
            code = 0
        except OSError as error:
            os.write(2, f"{error.strerror}: {error.filename}".encode(errors="replace"))
            if request["op"] != "run":
                code = error.errno or code
        except BaseException as error:
            os.write(2, repr(error).encode(errors="replace"))
        finally:
            os._exit(code)

    def _drain(self, pipe: int) -> bool:
        """Read once. False if there was nothing to read."""
        try:
            chunk = os.read(pipe, 1 << 20)
        except BlockingIOError:
            return False
        output = self.pipes[pipe]
        if not chunk:
            self.poller.unregister(pipe)
            del self.pipes[pipe]
            os.close(pipe)
        elif output is not None:
            output.add(chunk)
        return bool(chunk)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.next_watch = None
                return
            if pid == 0:
                return
            if pid in self.jobs:
                code = os.waitstatus_to_exitcode(status)
                self._finish(self.jobs.pop(pid), code if code >= 0 else 128 - code, _has_left_a_process(pid))

    def _finish(self, job: _Job, code: int, left_running: bool) -> None:
        seconds = min(time.monotonic() - job.began, job.timeout)
        for pipe, output in job.outputs.items():
            if self.pipes.get(pipe) is output:
                # One read empties the pipe. A background child may hold it open: what that writes later is read
                # and thrown away, so that it neither blocks nor gets SIGPIPE.
                self._drain(pipe)
                if pipe in self.pipes:
                    self.pipes[pipe] = None
        disk = self.disk_status()
        if disk != DONE:
            self._give_up(disk)
        stdout, stderr = job.outputs.values()
        status = LEFT_RUNNING if left_running else DONE
        if job.timed_out:
            status = TIMED_OUT
        dropped = stdout.dropped + stderr.dropped
        header = REPLY.pack(job.id, status, code, len(stdout.data), len(stderr.data), dropped, seconds)
        self._send(header + stdout.data + stderr.data)

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        for pid, job in self.jobs.items():
            if now >= job.deadline:
                job.timed_out = True
                job.deadline = float("inf")
                _kill(-pid, signal.SIGVTALRM)
                time.sleep(_KILL_GRACE)
                _kill(pid)
                _kill(-pid)
        if self.next_watch is not None and now >= self.next_watch:
            self.next_watch = now + _WATCH_EVERY
            if _uses_more_than(self.config["memory"], descendants()):
                self._give_up(MEMORY_LIMIT)
            if self._files_crowd_the_machine():
                self._give_up(HOST_DISK_FULL)

    def _files_crowd_the_machine(self) -> bool:
        """For a root that is held in memory."""
        if "sure_disk" not in self.config:
            return False
        root = os.statvfs("/")
        if (root.f_blocks - root.f_bfree) * root.f_frsize <= self.config["sure_disk"]:
            return False
        words = _read_proc("meminfo")
        available = 1024 * int(words[words.index("MemAvailable:") + 1])
        return bool(available < self.config["machines_reserve"])

    def _give_up(self, status: int) -> NoReturn:
        self._reply(0, status)
        raise EOFError

    def _reply(self, id: int, status: int) -> None:
        self._send(REPLY.pack(id, status, 0, 0, 0, 0, 0.0))

    def _send(self, reply: bytes) -> None:
        unsent = memoryview(reply)
        while unsent:
            unsent = unsent[os.write(0, unsent) :]

    def _kill_all(self) -> None:
        while True:
            for pid in descendants():
                _kill(pid)
            try:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    time.sleep(0.002)
            except ChildProcessError:
                return
