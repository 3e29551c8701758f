"""The entries of an episode's log, and their bytes. Pure.

Checkpoints hold these bytes, so later releases must read them: a new field needs a default, and any other change a new
`FORMAT`. What a rollout asked for is kept only as a hash, since it asks again when it is run again. So no variable of a
command and no uploaded file is ever in a log. Neither is a prompt, except in the notes of an agent that owns its loop.
"""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import msgpack
import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.records import File
from sandloop.actors.recovery.replay import Command
from sandloop.actors.sandboxes.protocol import CommandResult

FORMAT = 1


class Start(BaseModel, frozen=True):
    """The first entry. A restart begins a new log."""

    kind: Literal["start"] = "start"
    format: int = FORMAT
    episode_id: str
    task_id: str
    date: int
    """Git's, in seconds since 1970."""


class Progress(BaseModel, frozen=True):
    """What the episode has used up, over all of its tries. The last one counts."""

    kind: Literal["progress"] = "progress"
    at: float
    """On the episode's own clock, as are all times in a log."""
    counts: dict[str, int]


class Sampled(BaseModel, frozen=True):
    """An engine's reply, by the number of the policy's call."""

    kind: Literal["sampled"] = "sampled"
    call: int
    asked: bytes
    at: float
    token_ids: bytes
    logprobs: bytes
    versions: bytes
    truncated: bool

    @classmethod
    def of(cls, call: int, request: Request, completion: Completion, at: float) -> Self:
        return cls(
            call=call,
            asked=hash_of_request(request),
            at=at,
            token_ids=completion.token_ids.astype("<i4").tobytes(),
            logprobs=completion.logprobs.astype("<f4").tobytes(),
            versions=completion.versions.astype("<i4").tobytes(),
            truncated=completion.truncated,
        )

    def completion(self) -> Completion:
        return Completion(
            np.frombuffer(self.token_ids, "<i4"),
            np.frombuffer(self.logprobs, "<f4"),
            np.frombuffer(self.versions, "<i4"),
            self.truncated,
        )


class Executed(BaseModel, frozen=True):
    """A command in the sandbox, with the result that the rollout got and the digest of the files after it."""

    kind: Literal["executed"] = "executed"
    asked: bytes
    began: float
    at: float
    result: CommandResult
    left_running: bool
    digest: str


class Uploaded(BaseModel, frozen=True):
    """Files that the rollout put in the sandbox."""

    kind: Literal["uploaded"] = "uploaded"
    asked: bytes
    at: float


class Note(BaseModel, frozen=True):
    """What a kind of environment needs besides, in the types that msgpack has. Tuples come back as lists."""

    kind: Literal["note"] = "note"
    topic: str
    data: Any


Entry = Start | Progress | Sampled | Executed | Uploaded | Note
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def pack(entry: Entry) -> bytes:
    stored = entry.model_dump(exclude={"result": {"left_running"}})  # That stands beside the result.
    return bytes(msgpack.packb(stored, unicode_errors="surrogatepass"))


def frame(packed: bytes) -> bytes:
    """A log is these, one after the other. The compression's checksum finds damage."""
    return bytes(msgpack.packb(zlib.compress(packed, level=1)))


def decode(data: bytes) -> Iterator[Entry]:
    """Raises `ValueError` if it is damaged."""
    frames = msgpack.Unpacker()
    try:
        frames.feed(data)
        while frames.tell() < len(data):
            packed = zlib.decompress(frames.unpack())
            yield _ENTRY.validate_python(msgpack.unpackb(packed, unicode_errors="surrogatepass"))
    except (ValueError, TypeError, zlib.error, msgpack.UnpackException):
        raise ValueError("it is damaged, or of another release's format") from None


def _hash(*values: object) -> bytes:
    return hashlib.sha256(msgpack.packb(values, unicode_errors="surrogatepass")).digest()[:16]


def hash_of_request(request: Request) -> bytes:
    """Of all that decides which replies are possible, and how likely each is."""
    return _hash(
        request.prompt_ids.astype("<i4", copy=False).tobytes(),
        request.max_tokens,
        float(request.temperature),
        request.stop,
        request.stop_after,
        sorted(request.shaping.items()),
    )


def hash_of_command(command: Command) -> bytes:
    """Without the variables' values, since a key may have been renewed. The replay shows whether they matter."""
    return _hash(command.text, float(command.timeout), sorted(command.env), command.max_output)


def hash_of_files(files: Mapping[str, File]) -> bytes:
    return _hash(*((path, file.data, file.mode, file.executable, file.link) for path, file in sorted(files.items())))
