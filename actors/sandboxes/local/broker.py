"""Guards what Landlock does not, for commands that run as the user: the modes, owners, times and extended attributes of
files, the limits of other processes, and on older kernels signals and truncation.

A seccomp filter hands these calls to a broker outside the confinement. For a file, the broker opens the path, checks
where that led, and makes the call itself on what it opened, so a link that is swapped meanwhile gains nothing.

Like `supervisor`, it starts once for each sandbox and imports little.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import select
import struct

from sandloop.actors.sandboxes.local.supervisor import keep_capabilities, libc, prctl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    Instruction = tuple[int, int, int, int]

_IS_ARM = os.uname().machine == "aarch64"
_ARCHITECTURE = 0xC00000B7 if _IS_ARM else 0xC000003E
# The calls' numbers on x86-64, and on ARM where it has them.
_NUMBERS = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "truncate": (76, 45),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_open": (434, 434),
    "prlimit64": (302, 261),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "fchmodat2": (452, 452),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "fcntl": (72, 25),
    "seccomp": (317, 277),
    "socket": (41, 198),
    "setuid": (105, 146),
    "setgid": (106, 144),
    "setreuid": (113, 145),
    "setregid": (114, 143),
    "setresuid": (117, 147),
    "setresgid": (119, 149),
    "setgroups": (116, 159),
}
_NUMBERS_HERE = {name: on_arm if _IS_ARM else on_x86 for name, (on_x86, on_arm) in _NUMBERS.items()}
_CALLS = {name: number for name, number in _NUMBERS_HERE.items() if number is not None}
_NAMES = {number: name for name, number in _CALLS.items()}

# For each call on a file: what it does, and how its first arguments name the file.
_ON_FILES = {
    "chmod": ("chmod", "path"),
    "fchmod": ("chmod", "descriptor"),
    "fchmodat": ("chmod", "at"),
    "chown": ("chown", "path"),
    "fchown": ("chown", "descriptor"),
    "lchown": ("chown", "link"),
    "fchownat": ("chown", "at"),
    "utimensat": ("utimensat", "at"),
    "setxattr": ("setxattr", "path"),
    "lsetxattr": ("setxattr", "link"),
    "fsetxattr": ("setxattr", "descriptor"),
    "removexattr": ("removexattr", "path"),
    "lremovexattr": ("removexattr", "link"),
    "fremovexattr": ("removexattr", "descriptor"),
    "truncate": ("truncate", "path"),
}
_FLAGS_ARGUMENT = {"fchownat": 4, "utimensat": 3}
_SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_open")
# Other ways to do the same, which C libraries either never take or fall back from.
_ABSENT = ("utime", "utimes", "futimesat", "fchmodat2", "setxattrat", "removexattrat", "file_setattr", "io_uring_setup")
# What `chattr` sends; and the requests that name a process for SIGIO.
_FILE_FLAG_IOCTLS = (0x40086602, 0x401C5820)
_OWNER_IOCTLS = (0x8901, 0x8902)
_OWNER_FCNTLS = (8, 15)
# The versions of Landlock that guard these by themselves.
_GUARDS_TRUNCATION = 3
_GUARDS_SIGNALS = 6

# A filter's instructions. Each is (code, how many to skip if true, how many if false, value).
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_ANSWER = 0x06
# Its answers. An errno is added to FAIL.
_ALLOW = 0x7FFF0000
FAIL = 0x00050000
_ASK = 0x7FC00000
# Offsets in the record of a call that it reads.
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
_OTHER_ABI = 0x40000000
# The operation of seccomp(2), and its flags.
_SET_FILTER = 1
_NEW_LISTENER = 8
_WAIT_KILLABLE = 32
# The listener's ioctls, and their records.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_IS_VALID = 0x40082102
_REQUEST = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1
_PR_SET_NO_NEW_PRIVS = 38
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_MAX_PATH = 4096
_MAX_ATTRIBUTE = 1 << 16
_LANDLOCK_CREATE_RULESET = 444


def landlock_version() -> int:
    version: int = libc.syscall(_LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    return version


def install_filter(rules: Sequence[Instruction], flags: int = 0, other_abi: int = FAIL | errno.EACCES) -> int:
    """The rules start with the call's number loaded. A call that none of them answers is allowed."""
    foreign = (_ANSWER, 0, 0, other_abi)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE), foreign]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _OTHER_ABI), foreign, *rules, (_ANSWER, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    result: int = _checked(libc.syscall(_CALLS["seccomp"], _SET_FILTER, flags, header))
    return result


def answering(names: Sequence[str], answer: int) -> list[Instruction]:
    numbers = [_CALLS[name] for name in names if name in _CALLS]
    return [step for number in numbers for step in ((_IF_EQUAL, 0, 1, number), (_ANSWER, 0, 0, answer))]


def feign_changes_of_user() -> None:
    """Where one id stands for all users, these calls succeed and do nothing. Otherwise dpkg and tar would fail."""
    owners = ["chown", "fchown", "lchown", "fchownat"]
    users = ["setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setgroups"]
    no_error = FAIL | 0
    install_filter(answering(owners + users, no_error), other_abi=_ALLOW)


def _by_argument(name: str, argument: int, values: Sequence[int], answer: int, otherwise: int) -> list[Instruction]:
    tests = [step for value in values for step in ((_IF_EQUAL, 0, 1, value), (_ANSWER, 0, 0, answer))]
    body = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument), *tests, (_ANSWER, 0, 0, otherwise)]
    return [(_IF_EQUAL, 0, len(body), _CALLS[name]), *body]


def _listen(landlock: int) -> int:
    refuse = FAIL | errno.EPERM
    asked = [name for name in _ON_FILES if name != "truncate" or landlock < _GUARDS_TRUNCATION]
    rules = answering(asked, _ASK) + answering(_ABSENT, FAIL | errno.ENOSYS)
    rules += _by_argument("prlimit64", 0, [0], _ALLOW, _ASK)
    if landlock < _GUARDS_SIGNALS:
        rules += answering(_SIGNALS, _ASK) + _by_argument("fcntl", 1, _OWNER_FCNTLS, refuse, _ALLOW)
        rules += _by_argument("ioctl", 1, _FILE_FLAG_IOCTLS + _OWNER_IOCTLS, refuse, _ALLOW)
    else:
        rules += _by_argument("ioctl", 1, _FILE_FLAG_IOCTLS, refuse, _ALLOW)
    try:
        return install_filter(rules, _NEW_LISTENER | _WAIT_KILLABLE)
    except OSError:  # Before Linux 5.19 a signal can interrupt the wait for the broker.
        return install_filter(rules, _NEW_LISTENER)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "a system call failed")
    return result


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _parent_and_group(pid: int | str) -> tuple[int, int]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        raise OSError(errno.ESRCH, "no such process") from None
    return int(fields[1]), int(fields[2])


class _Caller:
    """The thread that waits for an answer. Its memory and its descriptors are read through /proc."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._opened: list[int] = []

    def close(self) -> None:
        for descriptor in self._opened:
            os.close(descriptor)

    def _open(self, path: str | bytes, flags: int, folder: int | None = None) -> int:
        self._opened.append(os.open(path, flags, dir_fd=folder))
        return self._opened[-1]

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._open(f"/proc/{self._thread}/mem", os.O_RDONLY), size, address)

    def text(self, address: int) -> bytes:
        text, end, _ = self.read(address, _MAX_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "too long")
        return text

    def descriptor(self, number: int) -> int:
        name = "cwd" if number == _AT_FDCWD else f"fd/{number}"
        try:
            return self._open(f"/proc/{self._thread}/{name}", os.O_PATH)
        except FileNotFoundError:
            raise OSError(errno.EBADF, "no such descriptor") from None

    def file(self, folder: int, address: int, flags: int) -> int:
        path = self.text(address)
        if not path and flags & _AT_EMPTY_PATH:
            return self.descriptor(folder)
        for own in (b"/proc/self/fd/", b"/dev/fd/"):
            if path.startswith(own):
                path = b"/proc/%d/fd/%s" % (self._thread, path.removeprefix(own))
        start = None if path.startswith(b"/") else self.descriptor(folder)
        return self._open(path, os.O_PATH | os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else os.O_PATH, start)


class _Broker:
    """Answers the calls of `guarded` and its descendants, which may change only `writable` and each other."""

    def __init__(self, listener: int, guarded: int, writable: Sequence[str]) -> None:
        self._listener = listener
        self._guarded = guarded
        self._folders = tuple(os.path.realpath(path) + "/" for path in writable if os.path.isdir(path))
        self._devices = [path for path in writable if not os.path.isdir(path)]

    def answer_one(self) -> None:
        request = bytearray(_REQUEST.size)
        fcntl.ioctl(self._listener, _RECEIVE, request)
        request_id, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
        name = _NAMES[number]
        caller = _Caller(thread)
        failure = 0
        try:
            if name in _ON_FILES:
                self._change_file(request_id, caller, name, arguments)
            elif thread != self._guarded:
                self._check_process(name, _signed(arguments[0]))
        except OSError as error:
            failure = error.errno or errno.EPERM
        except (OverflowError, ValueError):
            failure = errno.EINVAL
        finally:
            caller.close()
        flags = 0 if failure or name in _ON_FILES else _CONTINUE
        fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(request_id, 0, -failure, flags))

    def _check_process(self, name: str, pid: int) -> None:
        if name == "kill" and pid < -1:
            # Each command starts a session, so a group that has one of the sandbox's processes has no others.
            pid = self._member_of(-pid)
        if pid and not self._is_inside(pid):
            raise OSError(errno.EPERM, "not the sandbox's process")

    def _member_of(self, group: int) -> int:
        for name in filter(str.isdigit, os.listdir("/proc")):
            try:
                if _parent_and_group(name)[1] == group:
                    return int(name)
            except OSError:
                continue
        raise OSError(errno.ESRCH, "no such group")

    def _is_inside(self, pid: int) -> bool:
        while pid > 1:
            pid = _parent_and_group(pid)[0]
            if pid == self._guarded:
                return True
        return False

    def _change_file(self, request_id: int, caller: _Caller, name: str, arguments: list[int]) -> None:
        action, form = _ON_FILES[name]
        flags = arguments[_FLAGS_ARGUMENT[name]] if name in _FLAGS_ARGUMENT else 0
        if form == "descriptor" or (name == "utimensat" and not arguments[1]):
            file = caller.descriptor(_signed(arguments[0]))
        elif form == "at":
            file = caller.file(_signed(arguments[0]), arguments[1], flags)
        else:
            file = caller.file(_AT_FDCWD, arguments[0], _AT_SYMLINK_NOFOLLOW if form == "link" else 0)
        # The thread may have died, and its id gone to another.
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", request_id))
        opened = f"/proc/self/fd/{file}"
        if not self._may_change(os.readlink(opened), action):
            raise OSError(errno.EPERM, "not the sandbox's file")
        _carry_out(action, opened, caller, arguments[2:] if form == "at" else arguments[1:])

    def _may_change(self, path: str, action: str) -> bool:
        is_pipe_or_memory = not path.startswith("/") or (path.startswith("/memfd:") and path.endswith(" (deleted)"))
        touches_device = action == "utimensat" and path in self._devices
        return (path + "/").startswith(self._folders) or is_pipe_or_memory or touches_device


def _carry_out(action: str, path: str, caller: _Caller, arguments: list[int]) -> None:
    if action == "chmod":
        os.chmod(path, arguments[0] & 0o7777)
    elif action == "chown":
        os.chown(path, _signed(arguments[0]), _signed(arguments[1]))
    elif action == "truncate":
        os.truncate(path, arguments[0])
    elif action == "utimensat":
        times = caller.read(arguments[0], 32).ljust(32) if arguments[0] else None
        _checked(libc.utimensat(_AT_FDCWD, path.encode(), times, 0))
    elif action == "removexattr":
        os.removexattr(path, caller.text(arguments[0]))
    elif arguments[2] > _MAX_ATTRIBUTE:
        raise OSError(errno.E2BIG, "too large")
    else:
        os.setxattr(path, caller.text(arguments[0]), caller.read(arguments[1], arguments[2]), _signed(arguments[3]))


def run_guarded(work: Callable[[], None], writable: Sequence[str], landlock: int) -> int:
    """Runs `work` in a child, which must adopt its own orphans, and answers for it. Returns the child's exit status.

    The broker is the parent, since many systems let only an ancestor read a process's memory.
    """
    import _socket  # The wrapper is slow to import.

    ours, theirs = _socket.socketpair()
    child = os.fork()
    if not child:
        ours.close()
        listener = _listen(landlock)
        theirs.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)
        work()
        os._exit(0)
    theirs.close()
    os.close(0)  # Whoever is at its other end must see it close with the child.
    # As root it would otherwise do for a command what the command may not.
    keep_capabilities(0)
    for _, _, data in ours.recvmsg(1, _socket.CMSG_SPACE(4))[1]:
        listener = struct.unpack("i", data)[0]
        broker = _Broker(listener, child, writable)
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        poller.register(ours, select.POLLIN)
        while poller.poll() == [(listener, select.POLLIN)]:
            try:
                broker.answer_one()
            except OSError:  # Its caller was killed meanwhile.
                continue
        os.close(listener)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
