"""The digest of a sandbox's files, as its supervisor takes it without starting a process.

It notices what the script in `recovery/replay.py` does, though its value is another. The agent controls every path
here, so the walk follows no link, stays on one file system, and never waits for a file.
"""

from __future__ import annotations

import os
import stat
import time

from sandloop.actors.sandboxes.local.digest_rules import BY_NAME, IGNORED, INSTALLS, OWN_PREFIX
from sandloop.actors.sandboxes.local.supervisor import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator, Sequence
    from hashlib import blake2b
    from typing import Any
else:
    from _blake2 import blake2b  # The wrapper loads OpenSSL, which every fork would then have to copy.

_GITS_OWN = ("HEAD", "packed-refs")
_MAX_DEPTH = 200
_CHUNK = 1 << 16
_COARSE_CLOCK = 5
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _matches(pattern: str, text: str) -> bool:
    """As `find -path` does. Python's own module for this would import `re`."""
    return not libc.fnmatch(os.fsencode(pattern), os.fsencode(text), 0)


def _tree_of(patterns: Sequence[str]) -> dict[str, Any]:
    """Nested by folder, so that one which is missing is looked for once. A pattern ends at the key ""."""
    tree: dict[str, Any] = {}
    for pattern in patterns:
        branch = tree
        for name in [*pattern.split("/")[1:], ""]:
            branch = branch.setdefault(name, {})
    return tree


_INSTALLS_TREE = _tree_of(INSTALLS)


def _open_folder(parent: int, name: str) -> int | None:
    """None if it is missing, closed, a link, or on another file system."""
    try:
        folder = os.open(name, _FOLDER, dir_fd=parent)
    except OSError:
        return None
    if os.fstat(folder).st_dev == os.fstat(parent).st_dev:
        return folder
    os.close(folder)
    return None


def _names_in(folder: int) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _is_ignored(path: str, name: str, own: Sequence[str]) -> bool:
    if name in IGNORED or ("/.git/" in path and name not in _GITS_OWN and "/.git/refs" not in path):
        return True
    return bool(own) and any(_matches(pattern, path) for pattern in own)


class Digester:
    """One for the agent's supervisor.

    `writes` is the descriptor of an overlay's upper folder. What is not in there is as the image has it, so only that
    is walked.
    """

    def __init__(self, workdir: str, home: str, writes: int | None = None) -> None:
        self._workdir = workdir
        self._home = home
        self._writes = writes
        self._since: int | None = None

    def take(self, request: dict[str, Any]) -> Generator[None, None, bytes]:
        """Yields after each small piece of work. The digest is empty if it cannot be taken."""
        if request["first"]:
            self._start_counting()
        if self._since is None:
            return b""
        # A sum does not depend on the order in which a folder lists its names.
        total = 0
        try:
            for fact in self._facts(request, self._since):
                if fact:
                    total += int.from_bytes(blake2b(os.fsencode(fact), digest_size=16).digest(), "little")
                yield
        except (RecursionError, OSError, ValueError):
            return b""
        return b"%032x" % (total % (1 << 128))

    def _start_counting(self) -> None:
        self._since = time.time_ns()
        # A file's time is coarse, and one that changed in this very tick would not count as newer.
        while 0 <= self._since - time.clock_gettime_ns(_COARSE_CLOCK) < 1e9:
            time.sleep(0.004)

    def _facts(self, request: dict[str, Any], since: int) -> Iterator[str]:
        home = os.path.realpath(request["home"] or self._home)
        own = [os.path.join(home, pattern) for pattern in request["own_files"]]
        others = [os.path.join(self._workdir, folder) for folder in (".", *request["folders"])]
        top = os.open("/", _FOLDER) if self._writes is None else os.dup(self._writes)
        try:
            yield from _installed(top, "", _INSTALLS_TREE, since)
            for root in {home, *filter(os.path.isdir, map(os.path.realpath, others))}:
                yield root
                folder = _open_root(top, root)
                if folder is not None:
                    yield f"{root} {os.fstat(folder).st_mode}"
                    yield from _walk(folder, root.rstrip("/"), since, own, depth=0)
        finally:
            os.close(top)


def _open_root(top: int, path: str) -> int | None:
    """`path` has no link in it. If it lies in a mount, such as /dev/shm, the walk is in that."""
    try:
        if os.stat(path).st_dev != os.stat("/").st_dev:
            return os.open(path, _FOLDER)
        return os.open("." + path, _FOLDER, dir_fd=top)
    except OSError:
        return None


def _installed(folder: int, path: str, tree: dict[str, Any], since: int) -> Iterator[str]:
    for pattern, below in tree.items():
        if not pattern:
            if os.fstat(folder).st_mtime_ns > since:
                yield from (f"{path}/{name}" for name in _names_in(folder) if name != "__pycache__")
            continue
        names = [name for name in _names_in(folder) if _matches(pattern, name)] if "*" in pattern else [pattern]
        for name in names:
            yield ""
            inner = _open_folder(folder, name)
            if inner is not None:
                try:
                    yield from _installed(inner, f"{path}/{name}", below, since)
                finally:
                    os.close(inner)


def _walk(folder: int, path: str, since: int, own: Sequence[str], depth: int) -> Iterator[str]:
    """Every name with its mode, each link's target, and the contents of what changed. It closes `folder`."""
    try:
        if depth > _MAX_DEPTH:
            raise RecursionError("too many folders are open")
        for name in _names_in(folder):
            entry = f"{path}/{name}"
            if _is_ignored(entry, name, own):
                yield ""
                continue
            try:
                status = os.lstat(name, dir_fd=folder)
                target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(status.st_mode) else ""
            except OSError:  # A process of the agent's has just removed it.
                continue
            yield f"{entry}\0{status.st_mode}\0{target}"
            if stat.S_ISDIR(status.st_mode):
                inner = _open_folder(folder, name)
                if inner is not None:
                    yield from _walk(inner, entry, since, own, depth + 1)
            elif stat.S_ISREG(status.st_mode) and status.st_ctime_ns > since and _counts_by_content(name):
                yield from _content(folder, name, entry, status.st_size)
    finally:
        os.close(folder)


def _counts_by_content(name: str) -> bool:
    return not name.endswith(BY_NAME) and not name.startswith(OWN_PREFIX)


def _content(folder: int, name: str, entry: str, size: int) -> Iterator[str]:
    try:
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    except OSError:
        return
    try:
        hasher = blake2b(digest_size=16)
        for _ in range(0, size, _CHUNK):
            hasher.update(os.read(file, _CHUNK))
            yield ""
        yield f"{entry}\0{hasher.hexdigest()}"
    finally:
        os.close(file)
