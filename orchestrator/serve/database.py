"""`rollouts.db`: each request that was accepted, and its result once it has one. It is what survives a restart.

It is an SQLite database whose `user_version` is its format. Results are stored as compressed JSON.
"""

import asyncio
import json
import sqlite3
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sandloop.actors.errors import BadInputError, DiskError
from sandloop.orchestrator.store.writer import Writer

T = TypeVar("T")

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE rollouts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    client TEXT NOT NULL,
    model TEXT NOT NULL,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL,
    accepted REAL NOT NULL,
    ended REAL,
    file INTEGER NOT NULL DEFAULT 0,
    request BLOB,
    UNIQUE (owner, id)
);
CREATE TABLE results (
    number INTEGER PRIMARY KEY REFERENCES rollouts ON DELETE CASCADE,
    result BLOB NOT NULL
);
CREATE INDEX by_end ON rollouts (ended);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_FORGOTTEN_AT_ONCE = 1000


@dataclass(frozen=True, slots=True)
class Accepted:
    """What is known of a rollout from the moment it is accepted."""

    owner: str
    id: str
    client: str
    model: str
    """Of its client's server. Empty if the service's own engine samples."""
    version: int
    """Of that server's weights, at the time."""
    digest: str
    """Of the request."""
    time: float


@dataclass(frozen=True, slots=True)
class Ended:
    """A rollout with a final status."""

    digest: str
    client: str
    result: bytes
    """A `Rollout`, as JSON."""


class Database:
    """A write is on the disk when its call returns. Each call raises `DiskError` if it fails, or takes too long."""

    def __init__(self, path: Path, keep: float, timeout: float) -> None:
        """The caller holds the folder's lock."""
        self._path = path
        self._keep = keep
        self._timeout = timeout
        try:
            self._connection = _connect(path)
        except sqlite3.Error as error:
            raise BadInputError(
                f"run.dir: {path} cannot be opened ({error}). Restore it, or choose another --run.dir."
            ) from None
        self._thread = Writer()
        self._thread.start()

    async def _call(self, function: Callable[..., T], *arguments: object, patient: bool = False) -> T:
        """A `patient` call has no deadline, for a write whose caller must know whether it was made."""
        done: Future[T] = self._thread.submit(self._path, partial(function, *arguments))
        try:
            async with asyncio.timeout(None if patient else self._timeout):
                return await asyncio.shield(asyncio.wrap_future(done))
        except TimeoutError:
            raise DiskError(f"The disk of {self._path} has not answered for {self._timeout:g} s.") from None
        except sqlite3.Error as error:
            raise DiskError(f"Cannot use {self._path}: {error}.") from None

    async def accept(self, accepted: Accepted, request: bytes) -> int:
        """Returns its number, which no other rollout of this folder ever has."""
        return await self._call(self._accept, accepted, request, patient=True)

    def _accept(self, accepted: Accepted, request: bytes) -> int:
        # It replaces only a result that has expired, and is still to be removed.
        cursor = self._connection.execute(
            "INSERT OR REPLACE INTO rollouts (owner, id, client, model, version, digest, accepted, request) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*astuple(accepted), request),
        )
        assert cursor.lastrowid
        return cursor.lastrowid

    async def end(self, number: int, result: bytes) -> None:
        packed = await asyncio.to_thread(zlib.compress, result, 1)
        await self._call(self._end, number, packed)

    def _end(self, number: int, packed: bytes) -> None:
        with self._connection:
            self._connection.execute("BEGIN")
            self._execute("UPDATE rollouts SET ended = ?, request = NULL WHERE number = ?", (time.time(), number))
            self._execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (number, packed))

    def _execute(self, statement: str, values: Sequence[object]) -> int:
        """Returns how many rows it changed."""
        return self._connection.execute(statement, values).rowcount

    async def ended(self, owner: str, ids: Sequence[str], size: int = 0) -> dict[str, Ended | None]:
        """Those of the ids that have a result. Once the results have passed `size` bytes, the others are None."""
        return await self._call(self._ended, owner, ids, size)

    def _ended(self, owner: str, ids: Sequence[str], size: int) -> dict[str, Ended | None]:
        found: dict[str, Ended | None] = {}
        where = "FROM rollouts JOIN results USING (number) WHERE owner = ? AND id = ? AND ended > ?"
        for rollout_id in ids:
            columns = "digest, client, result" if size >= 0 else "digest, client, NULL"
            values = (owner, rollout_id, time.time() - self._keep)
            for digest, client, packed in self._connection.execute(f"SELECT {columns} {where}", values):
                result = zlib.decompress(packed) if packed else b""
                found[rollout_id] = Ended(digest, client, result) if result else None
                size -= len(result)
        return found

    async def unfinished(self) -> list[tuple[int, Accepted, bytes]]:
        """Each with its number and its request, in the order in which they came."""
        statement = (
            "SELECT number, owner, id, client, model, version, digest, accepted, request FROM rollouts "
            "WHERE ended IS NULL ORDER BY number"
        )
        rows = await self._call(self._select, statement, (), patient=True)
        return [(number, Accepted(*fields), request) for number, *fields, request in rows]

    async def note_file(self, numbers: Sequence[int], file: int) -> None:
        """The number of the file in `episodes/` that these rollouts are about to be written to."""
        statement = "UPDATE rollouts SET file = ? WHERE number IN (SELECT value FROM json_each(?))"
        await self._call(self._execute, statement, (file, json.dumps(numbers)))

    async def without_a_file(self, last_file: int) -> list[int]:
        """The numbers of the ended rollouts that are in no file up to this one. It notes that they are in none."""
        await self._call(self._execute, "UPDATE rollouts SET file = 0 WHERE file > ?", (last_file,), patient=True)
        statement = "SELECT number FROM rollouts WHERE ended IS NOT NULL AND file = 0 ORDER BY ended"
        return [number for (number,) in await self._call(self._select, statement, (), patient=True)]

    async def result(self, number: int) -> bytes:
        ((packed,),) = await self._call(self._select, "SELECT result FROM results WHERE number = ?", (number,))
        return zlib.decompress(packed)

    def _select(self, statement: str, values: Sequence[object]) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    async def forget_expired(self) -> None:
        """Only those that are in `episodes/`, and a few at a time, so that requests get their turns in between."""
        statement = (
            "DELETE FROM rollouts WHERE number IN (SELECT number FROM rollouts WHERE ended <= ? AND file > 0 LIMIT ?)"
        )
        while await self._call(self._execute, statement, (time.time() - self._keep, _FORGOTTEN_AT_ONCE)):
            pass

    async def close(self) -> None:
        try:
            await self._call(self._connection.close)
        finally:
            self._thread.stop()


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        # With an exclusive lock the log needs no shared memory, which a network file system cannot give.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        (stored_format,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_format > _FORMAT:
            raise BadInputError(f"run.dir: {path} has format {stored_format}, which needs a newer sandloop.")
        if not stored_format:
            connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection
