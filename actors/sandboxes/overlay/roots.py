"""The root of a sandbox on an image, and the grader's folders in it. They are mounted in the keeper's namespace."""

from __future__ import annotations

import os
import stat

from sandloop.actors.images import namespaces
from sandloop.actors.images.namespaces import (
    BIND,
    NO_PROGRAMS,
    READ_ONLY,
    REMOUNT,
    SHARED,
    SLAVE,
    Inside,
    mount,
    open_path,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_SCRATCH = "/tmp"
ROOT = f"{_SCRATCH}/root"
_WRITES = f"{_SCRATCH}/writes"
_GRADERS_FILES = f"{_SCRATCH}/graders-files"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_SHARED_MEMORY = 64 << 20
_ROOM_FOR_GRADING = 64 << 20
_BYTES_PER_FILE = 4096
_TTY_GROUP = 5
_SYSTEM_MOUNTS = ("/proc", "/dev", "/sys")


def _room(size: int) -> str:
    """Empty files take memory too, so their number is limited as on a disk."""
    return f"size={size},nr_inodes={size // _BYTES_PER_FILE + 1024}"


def _mount_root(layers: Sequence[int], size: int) -> None:
    mount("tmpfs", _SCRATCH, "tmpfs")
    os.mkdir(ROOT)
    os.mkdir(_WRITES)
    mount("tmpfs", _WRITES, "tmpfs", options=f"{_room(size)},mode=755")
    os.mkdir(f"{_WRITES}/upper")
    os.mkdir(f"{_WRITES}/work")
    namespaces.mount_overlay(layers, _WRITES, ROOT)


def _make_like(descriptor: int, path: str) -> None:
    """Something on which that file or folder can be mounted."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.exists(path):
        return
    if os.path.lexists(path):
        os.unlink(path)
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        os.mkdir(path)
    else:
        os.mknod(path)


def _make_system_folders(devices: Mapping[str, int], has_groups: bool) -> None:
    for path in _SYSTEM_MOUNTS:
        remove_file(path)
        os.makedirs(path, exist_ok=True)
    mount("tmpfs", "/dev", "tmpfs", options=f"{_room(1 << 16)},mode=755")
    for name, device in devices.items():
        os.mknod(f"/dev/{name}")
        mount(str(device), f"/dev/{name}", flags=BIND)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"/dev/{name}")
    os.mkdir("/dev/pts")
    os.mkdir("/dev/shm")
    mount("tmpfs", "/dev/shm", "tmpfs", options=_room(_SHARED_MEMORY))
    group = f",gid={_TTY_GROUP}" if has_groups else ""
    mount("devpts", "/dev/pts", "devpts", options=f"newinstance,ptmxmode=666,mode=620{group}")
    try:  # noqa: SIM105 (contextlib is slow to import)
        mount("sysfs", "/sys", "sysfs", READ_ONLY | NO_PROGRAMS)
    except PermissionError:  # It has the machine's network, or the container around sandloop hides parts of /sys.
        pass


def build_root(layers: Sequence[int], shared: Mapping[str, int], disk: int, has_groups: bool) -> None:
    devices = {name: open_path(f"/dev/{name}") for name in _DEVICES}
    _mount_root(layers, disk)
    with Inside(ROOT):
        _make_system_folders(devices, has_groups)
        for path, source in shared.items():
            _make_like(source, path)
            namespaces.bind_read_only(str(source), path)
    for descriptor in (*layers, *shared.values(), *devices.values()):
        os.close(descriptor)
    # So that what `_pin` mounts later reaches the agent's namespace.
    mount("none", ROOT, flags=SHARED)


def try_replacing_a_folder() -> None:
    """Raises where the kernel cannot give a sandbox its overlay. Before 6.6 it mounts one, but fails at this."""
    mount("tmpfs", _SCRATCH, "tmpfs")
    os.mkdir(f"{_SCRATCH}/folder")
    _mount_root([open_path(_SCRATCH)], 1 << 20)
    os.rmdir(f"{ROOT}/folder")
    os.mkdir(f"{ROOT}/folder")


def remove_file(path: str) -> None:
    """Anything but a folder."""
    if os.path.islink(path) or (os.path.lexists(path) and not os.path.isdir(path)):
        os.unlink(path)


def _pin(path: str) -> None:
    """Makes a folder that the agent can neither rename nor remove, since it is a mount point."""
    remove_file(path)
    os.makedirs(path, exist_ok=True)
    folder = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    mount(str(folder), str(folder), flags=BIND)
    if not os.path.samestat(os.lstat(path), os.fstat(folder)):
        raise OSError(f"a process of the agent's has replaced {path}")
    os.close(folder)


class GradersFolders:
    """The folders whose contents only the grader's processes see. All the rest of the root is the agent's too."""

    def __init__(self, disk: int, owner: tuple[int, int]) -> None:
        self._owner = owner
        self._paths: list[str] = []
        os.mkdir(_GRADERS_FILES)
        mount("tmpfs", _GRADERS_FILES, "tmpfs", options=_room(disk))
        # The agent may have left none.
        mount("tmpfs", _WRITES, flags=REMOUNT, options=_room(disk + _ROOM_FOR_GRADING))

    def add(self, path: str) -> None:
        """It starts empty, whatever the agent has there."""
        names = path.split("/")
        with Inside(ROOT):
            for count in range(2, len(names) + 1):
                _pin("/".join(names[:count]))
        os.makedirs(_GRADERS_FILES + path)
        os.chown(_GRADERS_FILES + path, *self._owner)
        self._paths.append(path)

    def add_new_tops(self, paths: Sequence[str]) -> None:
        """For an upload. The folders that it would make at the top are the secret ones of the tests."""
        for path in paths:
            top, slash, _ = path[1:].partition("/")
            if path.startswith("/") and slash and not os.path.lexists(f"{ROOT}/{top}"):
                self.add(f"/{top}")

    def enter(self) -> None:
        namespaces.unshare(namespaces.MOUNTS, SLAVE)
        for path in self._paths:
            mount(_GRADERS_FILES + path, ROOT + path, flags=BIND)
        _change_root(proc_options="")


def open_writes() -> int:
    """The overlay's upper folder, which holds all that the sandbox has changed."""
    return os.open(f"{_WRITES}/upper", os.O_RDONLY)


def enter_as_agent() -> None:
    namespaces.unshare(namespaces.MOUNTS, SLAVE)
    _change_root(proc_options="hidepid=ptraceable")


def _change_root(proc_options: str) -> None:
    """For a process of the sandbox's pid namespace. Its mount namespace then holds nothing else."""
    mount("proc", f"{ROOT}/proc", "proc", NO_PROGRAMS, proc_options)
    for path in (f"{ROOT}/proc/sys", f"{ROOT}/proc/sysrq-trigger"):
        if os.path.exists(path):
            namespaces.bind_read_only(path, path)
    namespaces.make_root(ROOT)
