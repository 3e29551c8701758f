import contextlib
import sqlite3
import time

import pytest

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.serve.database import Accepted, Database


def accepted(rollout_id, owner="owner"):
    return Accepted(owner, rollout_id, "client", "", 0, "digest", time.time())


async def test_a_result_expires_after_its_time_and_its_number_is_never_given_again(tmp_path, monkeypatch):
    database = Database(tmp_path / "rollouts.db", keep=100, timeout=60)
    waiting = await database.accept(accepted("waiting"), b"request")
    number = await database.accept(accepted("old"), b"request")
    await database.end(number, b"result")
    await database.note_file([number], 1)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 90)
    await database.forget_expired()
    assert (await database.ended("owner", ["old"]))["old"].result == b"result"
    monkeypatch.setattr(time, "time", lambda: now + 110)
    assert await database.ended("owner", ["old"]) == {}
    await database.forget_expired()
    await database.close()
    with contextlib.closing(sqlite3.connect(tmp_path / "rollouts.db")) as connection:
        assert connection.execute("SELECT id FROM rollouts").fetchall() == [("waiting",)]
        assert connection.execute("SELECT * FROM results").fetchall() == []

    database = Database(tmp_path / "rollouts.db", keep=100, timeout=60)
    assert [(row[0], row[2]) for row in await database.unfinished()] == [(waiting, b"request")]
    assert await database.accept(accepted("old"), b"request") > number
    await database.close()


async def test_a_rollout_whose_file_was_never_written_is_found_however_often_that_happens(tmp_path):
    database = Database(tmp_path / "rollouts.db", keep=100, timeout=60)
    written, lost, never_noted, _ = [await database.accept(accepted(name), b"") for name in "abcd"]
    for number in (written, lost, never_noted):
        await database.end(number, b"result")
    await database.note_file([written], 1)
    await database.note_file([lost], 2)
    assert await database.without_a_file(last_file=1) == [lost, never_noted]
    await database.note_file([never_noted], 2)
    assert await database.without_a_file(last_file=2) == [lost]
    await database.close()


async def test_results_past_the_size_are_known_but_left_for_the_next_call(tmp_path):
    database = Database(tmp_path / "rollouts.db", keep=100, timeout=60)
    for name in "abc":
        await database.end(await database.accept(accepted(name), b""), name.encode() * 10)
    found = await database.ended("owner", ["a", "b", "c", "d"], size=15)
    assert {name: one and one.result for name, one in found.items()} == {"a": b"a" * 10, "b": b"b" * 10, "c": None}
    await database.close()


def test_a_file_that_it_cannot_read_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 100)
    with pytest.raises(BadInputError, match="cannot be opened"):
        Database(tmp_path / "damaged.db", keep=100, timeout=60)
    assert (tmp_path / "damaged.db").read_bytes() == b"not a database" * 100
    newer = sqlite3.connect(tmp_path / "newer.db")
    newer.execute("PRAGMA user_version = 2")
    newer.close()
    with pytest.raises(BadInputError, match="needs a newer sandloop"):
        Database(tmp_path / "newer.db", keep=100, timeout=60)
