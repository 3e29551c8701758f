"""An index of the files in a folder or an archive. Contents are read only when a task is sent to a worker.

An archive is never unpacked into a folder: its members are copied into one nameless temporary file. So it cannot
write anywhere, and leaves no cache that could be found half-written.
"""

import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from actors.errors import BadInputError
from actors.records import File
from orchestrator.tasks.foreign import refuse_foreign
from orchestrator.tasks.settings import TaskSettings
from orchestrator.tasks.text import runnable

_MAX_ENTRIES = 2_000_000
_MAX_PADDING = 16 << 20
_LITTER = (".DS_Store", "__MACOSX", "__pycache__")
ARCHIVE_ERRORS = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)


class _Spool:
    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its tasks)
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True, slots=True)
class Stored:
    source: "str | _Spool | None"
    """None for an empty folder."""
    size: int = 0
    executable: bool = False
    offset: int = 0

    def read(self) -> bytes:
        if self.source is None:
            return b""
        if isinstance(self.source, str):
            with open(self.source, "rb") as file:
                return file.read()
        return os.pread(self.source.file.fileno(), self.size, self.offset)


FileTree = dict[str, Stored]
"""By relative path. A path that ends in a slash is an empty folder."""


class LazyFiles(Mapping[str, File]):
    """A task's files. Pickling reads them, so a worker gets them whole and needs no shared disk."""

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree

    def __getitem__(self, path: str) -> File:
        stored = self._tree[path]
        return File(runnable(path, stored.read()), stored.executable)

    def __contains__(self, path: object) -> bool:
        return path in self._tree

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _is_litter(name: str) -> bool:
    return name in _LITTER or name.startswith("._")


def _refuse_too_many(count: int, where: Path) -> None:
    if count > _MAX_ENTRIES:
        raise BadInputError(f"{where}: has more than {_MAX_ENTRIES:,} files.")


def index_folder(root: Path) -> FileTree:
    tree: FileTree = {}
    real_root = root.resolve()
    pending: list[tuple[str, str, tuple[str, ...]]] = [(str(real_root), "", (str(real_root),))]
    while pending:
        folder, prefix, above = pending.pop()
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not _is_litter(entry.name) and (prefix or entry.name != ".git")]
        if prefix and not entries:
            tree[prefix] = Stored(None)
        for entry in entries:
            path = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if path != entry.path:
                # Tasks and archives may be linked in from elsewhere. A link within a task must not hand a sandbox
                # one of the user's other files.
                inside = any(Path(path).is_relative_to(place) for place in above[:2])
                if not os.path.exists(path) or path in above or (not inside and (prefix or not entry.is_dir())):
                    raise BadInputError(
                        f"{root / prefix / entry.name}: this link is broken, or leads out of the tasks."
                    )
            if entry.is_dir():
                pending.append((path, f"{prefix}{entry.name}/", (*above, path)))
            elif stat.S_ISREG((status := entry.stat()).st_mode):
                tree[prefix + entry.name] = Stored(path, status.st_size, bool(status.st_mode & stat.S_IXUSR))
        _refuse_too_many(len(tree), root)
    return tree


def _member_path(archive: Path, name: str, relative_to: str = "") -> str:
    path = posixpath.normpath(posixpath.join(relative_to, name))
    if path.startswith("/") or path.split("/")[0] == "..":
        raise BadInputError(f"{archive}: {name!r} leads out of the archive.")
    return path


def index_archive(archive: Path, settings: TaskSettings) -> FileTree:
    tree: FileTree = {}
    links: dict[str, str] = {}
    folders = set()
    spool = _Spool()
    try:
        with tarfile.open(archive) as members:
            for count, member in enumerate(members):
                path, offset = _member_path(archive, member.name), spool.file.tell()
                _refuse_too_many(count, archive)
                settings.refuse_above("max_task_size", member.size, f"{archive}: {path}")
                settings.refuse_above("max_size", offset + member.size, archive)
                if any(map(_is_litter, path.split("/"))):
                    continue
                if member.issym() or member.islnk():
                    links[path] = _member_path(
                        archive, member.linkname, posixpath.dirname(path) if member.issym() else ""
                    )
                elif member.isdir():
                    folders.add(path)
                elif member.isfile() and (content := members.extractfile(member)):
                    shutil.copyfileobj(content, spool.file)
                    tree[path] = Stored(spool, member.size, bool(member.mode & stat.S_IXUSR), offset)
            # The checksum comes after the last member's padding, and is tested only if it is read.
            if members.fileobj:
                members.fileobj.read(_MAX_PADDING)
    except (*ARCHIVE_ERRORS, OSError) as error:
        refuse_foreign(archive)
        raise BadInputError(f"{archive}: the archive is damaged or cut short ({error}).") from None
    spool.file.flush()
    for path, target in links.items():
        if target in tree:
            tree[path] = tree[target]
        elif target in folders:
            tree |= {path + name[len(target) :]: file for name, file in tree.items() if name.startswith(target + "/")}
        else:
            raise BadInputError(f"{archive}: {path} is a link to {target}, which is no file or folder in the archive.")
        _refuse_too_many(len(tree), archive)
    filled = {posixpath.dirname(path) for path in (*tree, *folders)}
    return tree | {f"{folder}/": Stored(None) for folder in folders - filled - {"."}}
