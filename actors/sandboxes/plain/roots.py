"""The roots of a plain sandbox's agent and grader. Each is put together from the mounts that the server has."""

from __future__ import annotations

import os
import stat

from sandloop.actors.images.namespaces import BIND, NO_PROGRAMS, READ_ONLY, REMOUNT, make_root, mount
from sandloop.actors.sandboxes.local.keeping import write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Sequence
    from typing import TypedDict

    class Layout(TypedDict):
        """What all of a backend's sandboxes have in common."""

        links: Sequence[tuple[str, str]]
        """Each is a path and its target."""
        mounts: Sequence[str]
        """The server's read-only files and folders that a sandbox sees too."""
        above: Sequence[str]
        """The folders above a mount point, outermost first and with no slash at the end."""
        unshared: Container[str]
        """The paths of which the grader does not get the agent's."""


OWN = "/.sandloop"
AGENTS_ROOT = f"{OWN}/agent"
GRADERS_ROOT = f"{OWN}/grader"
SCRATCH = f"{OWN}/scratch"
RESOLVER = "/etc/resolv.conf"
_SHARED_MEMORY = 64 << 20
_NO_SET_ID = 2
_NO_DEVICES = 4
_NO_EXECUTION = 8


def mount_memory(path: str, size: int) -> None:
    mount("tmpfs", path, "tmpfs", _NO_SET_ID | _NO_DEVICES, f"size={size},mode=755")


def set_resolver(settings: str) -> None:
    mount_memory(SCRATCH, 1 << 16)
    write_file(f"{SCRATCH}/resolver", settings)
    mount("tmpfs", SCRATCH, flags=REMOUNT | READ_ONLY | _NO_SET_ID | _NO_DEVICES)
    mount(f"{SCRATCH}/resolver", RESOLVER, flags=BIND)


def _bind(source: str, target: str, is_folder: bool) -> None:
    if is_folder:
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    mount(source, target, flags=BIND)


def enter(root: str, layout: Layout, folders: Sequence[str]) -> None:
    """For the first process of a pid namespace. Its mount namespace then holds nothing else."""
    for path, target in layout["links"]:
        os.symlink(target, root + path)
    for path in layout["mounts"]:
        _bind(path, root + path, os.path.isdir(path))
    mount_memory(f"{root}/dev/shm", _SHARED_MEMORY)
    mount("devpts", f"{root}/dev/pts", "devpts", _NO_SET_ID | _NO_EXECUTION, "newinstance,ptmxmode=666,mode=620")
    for path in ("/proc", *folders):
        os.makedirs(root + path, exist_ok=True)
    mount("proc", f"{root}/proc", "proc", NO_PROGRAMS)
    make_root(root)


def share_with_grader(layout: Layout) -> None:
    """The agent can rename a folder above a mount point. So the grader has its own copy of each such folder, and
    shares the rest of what is in it one by one.

    The agent's processes run on meanwhile, so no link of theirs is followed.
    """
    opened = {"": os.open(AGENTS_ROOT, os.O_PATH)}
    for folder in layout["above"]:
        if folder not in opened:
            continue
        parent = opened[folder]
        for name in os.listdir(f"/proc/self/fd/{parent}"):
            path = f"{folder}/{name}"
            try:
                entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
                if path in layout["above"] and stat.S_ISDIR(os.fstat(entry).st_mode):
                    opened[path] = entry
                    continue
                if path not in layout["unshared"]:
                    _share(entry, GRADERS_ROOT + path)
                os.close(entry)
            except FileNotFoundError:
                continue
    for descriptor in opened.values():
        os.close(descriptor)


def _share(entry: int, target: str) -> None:
    mode = os.fstat(entry).st_mode
    if stat.S_ISLNK(mode):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.symlink(os.readlink("", dir_fd=entry), target)
    else:
        _bind(f"/proc/self/fd/{entry}", target, stat.S_ISDIR(mode))
