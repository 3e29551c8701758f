"""What the keepers of plain sandboxes and of those on an image have in common. It imports little."""

from __future__ import annotations

import _socket  # The wrapper is slow to import.
import ctypes
import fcntl
import os
import select
import struct

from sandloop.actors.images.namespaces import check, libc

MAX_LABEL = 4096
"""A server's own command line must be longer, since each keeper writes its label over that."""
_MAX_DESCRIPTORS = 8
_CLONE = 220 if os.uname().machine == "aarch64" else 56
_PIDFD_OPEN = 434
_SET_INTERFACE_FLAGS = 0x8914
_UP = 1
_PR_SET_NAME = 15


def _find_command_line() -> tuple[int, int]:
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b") ")[2].split()[45:47])
    return start, end


_COMMAND_LINE = _find_command_line()


def set_command_line(text: bytes, padding: bytes) -> None:
    """Its length cannot change. NUL parts the arguments in `text`."""
    start, end = _COMMAND_LINE
    room = end - start - 1
    ctypes.memmove(start, text.ljust(room, padding), room)
    libc.prctl(_PR_SET_NAME, text)


def clone(flags: int) -> int:
    """As `os.fork`, with the kernel's flags."""
    zero = ctypes.c_ulong(0)
    return check(libc.syscall(_CLONE, ctypes.c_ulong(flags), zero, zero, zero, zero), "start a process")


def open_process(pid: int) -> int:
    """Some builds of Python lack `os.pidfd_open`."""
    return check(libc.syscall(_PIDFD_OPEN, pid, 0), "watch a process")


def receive_request(max_size: int) -> tuple[bytes, list[int]]:
    """The next message on descriptor 0, with its descriptors. It is empty once the worker has closed its end."""
    worker = _socket.socket(fileno=0)
    room = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
    message, attached, _, _ = worker.recvmsg(max_size, room, _socket.MSG_CMSG_CLOEXEC)
    worker.detach()
    return message, [number for _, _, data in attached for (number,) in struct.iter_unpack("i", data)]


def send_descriptor(connection: int, descriptor: int) -> None:
    worker = _socket.socket(fileno=connection)
    worker.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))])
    worker.detach()


def bring_up_loopback() -> None:
    connection = _socket.socket()
    fcntl.ioctl(connection.fileno(), _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    connection.close()


def write_file(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def wait_for_grading(ended: int) -> bool:
    """Follows the orders on descriptor 0. False if that closes first, or the process with the descriptor `ended`."""
    poller = select.poll()
    poller.register(0, select.POLLIN)
    poller.register(ended, select.POLLIN)
    try:
        while ended not in dict(poller.poll()):
            if _read_line() != b"listen":
                return True
            _send_listener()
    except (EOFError, ConnectionError):
        pass
    return False


def _read_line() -> bytes:
    """Byte by byte, since what follows may be the grader's."""
    line = b""
    while not line.endswith(b"\n"):
        byte = os.read(0, 1)
        if not byte:
            raise EOFError
        line += byte
    return line.strip()


def _send_listener() -> None:
    """A socket stays in the network namespace in which it was made, so the worker can serve this one from outside."""
    server = _socket.socket()
    server.bind(("127.0.0.1", 0))
    server.listen()
    send_descriptor(0, server.fileno())
    server.close()
