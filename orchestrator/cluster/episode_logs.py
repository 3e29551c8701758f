"""The driver's copies of the logs of running episodes. It keeps and stores their bytes, and never reads them."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import msgpack

log = logging.getLogger("sandloop")

FILE_NAME = "episode_logs.msgpack"
_MARK = {"episode_logs": 1}

OnDisk = Callable[..., Awaitable[Any]]
"""Takes a path, a function that blocks on it, and that function's arguments, as `Disk.call` does."""


async def on_a_thread(_path: Path, function: Callable[..., Any], *arguments: object) -> Any:
    return await asyncio.to_thread(function, *arguments)


class LogCopy:
    """One episode's log, in the parts in which its workers sent it."""

    def __init__(self, parts: Iterable[bytes] = ()) -> None:
        self.parts = list(parts)

    def joined(self) -> bytes:
        """For a worker that goes on from it, whose first part then has the index 1."""
        data = b"".join(self.parts)
        self.parts = [data] if data else []
        return data

    def put(self, index: int, data: bytes) -> None:
        """It replaces all that follows, so a part may come twice, and one with the index 0 starts a new log."""
        if index <= len(self.parts):
            self.parts[index:] = [data]


class EpisodeLogs:
    """The logs of a run's episodes, by id. An episode that is run with an id that has a log goes on from it.

    `Pools` owns it, and drops the log of an episode that has ended. A cancelled one's stays until it is forgotten.
    """

    def __init__(self, collect: Callable[[], Awaitable[None]], on_disk: OnDisk = on_a_thread) -> None:
        """`collect` has the workers send what they have not sent yet."""
        self._collect = collect
        self._on_disk = on_disk
        self._copies: dict[str, LogCopy] = {}

    def __len__(self) -> int:
        return len(self._copies)

    def open(self, episode_id: str) -> LogCopy:
        """For one run of the episode. What an earlier run still sends does not reach this copy."""
        earlier = self._copies.get(episode_id, LogCopy())
        self._copies[episode_id] = LogCopy(earlier.parts)
        return self._copies[episode_id]

    def forget(self, episode_ids: Iterable[str]) -> None:
        for episode_id in episode_ids:
            self._copies.pop(episode_id, None)

    def keep_only(self, episode_ids: Set[str]) -> None:
        self.forget(self._copies.keys() - episode_ids)

    async def save(self, folder: Path, episode_ids: Iterable[str]) -> None:
        """Writes one file. It has every reply that was sampled before this call, even if the episode ends meanwhile."""
        copies = {one: self._copies[one] for one in episode_ids if one in self._copies}
        if copies:
            await self._collect()
        parts = {episode_id: tuple(copy.parts) for episode_id, copy in copies.items() if copy.parts}
        path = folder / FILE_NAME
        await self._on_disk(path, _write, path, parts)

    async def load(self, folder: Path) -> None:
        """A file that is missing, damaged or of an unknown format is no error: its episodes start again."""
        path = folder / FILE_NAME
        stored: dict[str, bytes] = await self._on_disk(path, _read, path)
        for episode_id, data in stored.items():
            self._copies[episode_id] = LogCopy([data])


def _write(path: Path, logs: Mapping[str, tuple[bytes, ...]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(msgpack.packb(_MARK))
        for episode_id, parts in logs.items():
            file.write(msgpack.packb([episode_id, b"".join(parts)]))
        file.write(msgpack.packb(None))  # So that a file which was cut short can be told from a whole one.
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> dict[str, bytes]:
    """As far as the file can be read. Damage inside a log is for its worker to find."""
    logs: dict[str, bytes] = {}
    try:
        with path.open("rb") as file:
            records = msgpack.Unpacker(file)
            if records.unpack() != _MARK:
                raise ValueError("this release does not know its format")
            for episode_id, data in iter(records.unpack, None):
                if not (isinstance(episode_id, str) and isinstance(data, bytes)):
                    raise ValueError("it is damaged")
                logs[episode_id] = data
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, msgpack.UnpackException) as error:
        why = str(error) or "it is damaged"
        log.warning("Only %d episodes' logs can be read from %s: %s. The others start again.", len(logs), path, why)
    return logs
