"""A request and its answer as bytes, which is how they pass from the router to a worker."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import ModuleType

from sandloop.actors.gateway import anthropic, openai, responses
from sandloop.actors.gateway.exchange import RefusedError

DIALECTS: dict[str, ModuleType] = {openai.PATH: openai, responses.PATH: responses, anthropic.PATH: anthropic}


@dataclass(frozen=True, slots=True)
class Call:
    """An HTTP request whose path and key have been checked, and whose body has not been parsed."""

    path: str
    key: str
    body: bytes


@dataclass(frozen=True, slots=True)
class Answer:
    """The HTTP response to a `Call`. The body of a stream holds all of its events."""

    status: int
    body: bytes
    is_stream: bool = False


NOT_YET = Answer(202, b"", is_stream=True)
"""For a streamed request that is still being sampled. The same call then waits on."""

Handler = Callable[[Call], Awaitable[Answer]]
Lookup = Callable[[str], Handler | None]
"""Finds who answers for a key."""


def refusal(path: str, error: RefusedError) -> Answer:
    dialect = anthropic if path.startswith(anthropic.PATH) else openai
    return Answer(error.status, json.dumps(dialect.error(error)).encode())


def unknown_key() -> RefusedError:
    return RefusedError("This key belongs to no running episode.", 401)
