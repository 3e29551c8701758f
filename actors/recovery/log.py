"""An episode's log: written as the episode runs, and read when it has to go on in another worker.

To go on, the rollout is run again from its start. It gets the logged replies and results for as long as it asks for
the very same things, and its sandbox replays the commands and checks them. At any difference the log is refused.

Entries leave the worker with the next reply. So a log ends with a reply, and a command of which the model has seen
nothing is simply run again. So is the grading, and that of a task's earlier steps. Every part of a log from its start
is a valid log too.

Commands are no longer logged once calls to the sandbox overlap, one is cancelled or fails, a digest is too slow or the
outputs pass `MAX_CALL_BYTES`. None is logged if `env.recoveries` is 0. Such commands run again without pauses, and
their files are not compared. The replies after them are kept only if every prompt comes out exactly as before, which is
also how an OpenEnv session's observations are checked. The log ends altogether before an output or a reply that holds
the value of one of the worker's secret variables.

A refused or damaged log restarts the episode, which does not count against `env.restarts`. That is the usual end of a
rollout that holds several conversations of several turns at once, since its requests come in another order. It also
happens under `nono` and `aio` if an output showed a path of the old sandbox.

The task's time, `env.episode_timeout`, `env.recoveries` and `env.restarts` go on from where they were. Neither the time
without a worker nor the replay counts against them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.errors import EpisodeError
from sandloop.actors.records import Blame, Emit
from sandloop.actors.recovery import entries
from sandloop.actors.recovery.counts import EpisodeClock, SandboxCounts
from sandloop.actors.recovery.entries import Entry, Executed, Note, Progress, Sampled, Start, Uploaded
from sandloop.actors.redaction import secrets_in_environment

Call = TypeVar("Call", Executed, Uploaded)

MAX_CALL_BYTES = 2 << 20
"""Of an episode's compressed outputs. The driver holds every log, and a command can print without end."""
_LOGGED_COUNTS = ("deaths", "recoveries", "restarts", "refused_logs", "replays")


class LogDiffersError(EpisodeError):
    """The episode cannot go on from its log, and restarts."""


class EpisodeLog:
    """One run of an episode owns it, and its `Policy` and its sandbox write to it and read from it.

    `send(index, data)` passes on a part, which replaces those from that index on. `stored` is the part with the index
    0. Without `send`, or until `start`, it keeps nothing.
    """

    def __init__(self, stored: bytes = b"", send: Callable[[int, bytes], None] | None = None) -> None:
        self.counts = SandboxCounts()
        self.clock = EpisodeClock()
        self.date = int(time.time())
        """Git's, in the episode's commands."""
        self._stored = stored
        self._send = send
        self._first: Start | None = None
        self._clear()

    def _clear(self) -> None:
        self._replies: dict[int, Sampled] = {}
        self._calls: deque[Executed | Uploaded] = deque()
        self._notes: list[Note] = []
        self._refusal: str | None = None
        self._ends_at = 0.0
        self._is_read_ahead = False
        self._stored_replies: list[Sampled] = []
        self._unsent: list[bytes] = []
        self._parts = 0
        self._sent_counts: dict[str, int] = {}
        self._call_bytes = 0
        self._is_open = self._first is not None
        self._calls_are_open = True

    def start(self, episode_id: str, task_id: str, emit: Emit) -> None:
        """Takes in the stored log, with the episode's counts. Raises `LogDiffersError` if that cannot be read."""
        if self._send is None:
            return
        self._emit = emit
        self._secrets = [secret.encode(errors="replace") for secret in secrets_in_environment().values()]
        self._first = Start(episode_id=episode_id, task_id=task_id, date=self.date)
        self._is_open = True
        stored = self._stored
        self._stored = b""
        if not stored:
            self._add(self._first)
            return
        try:
            first, *others = entries.decode(stored)
        except ValueError as error:
            self.refuse(str(error))
        if not isinstance(first, Start) or first.format != entries.FORMAT:
            self.refuse("it is of another release's format")
        if (first.episode_id, first.task_id) != (episode_id, task_id):
            self.refuse(f"it is that of {first.episode_id} of the task {first.task_id}")
        self.date = first.date
        self._parts = 1
        for entry in others:
            self._take_in(entry)
        if not self.is_replaying:
            self.clock.set(self._ends_at)

    def _take_in(self, entry: Entry) -> None:
        if isinstance(entry, Note):
            self._notes.append(entry)
        elif isinstance(entry, Sampled):
            self._replies[entry.call] = entry
            self._stored_replies.append(entry)
        elif isinstance(entry, Executed | Uploaded):
            self._calls.append(entry)
        elif isinstance(entry, Progress):
            for name in _LOGGED_COUNTS:
                setattr(self.counts, name, entry.counts.get(name, 0))
        if not isinstance(entry, Note | Start):
            self._ends_at = max(self._ends_at, entry.at)

    def restart(self) -> None:
        """Begins a new log. It replaces the old one at once, since the episode has given that up."""
        if self.is_replaying or self._is_read_ahead or self._refusal:
            self.clock.set(self._ends_at)
        self._clear()
        self.date = int(time.time())
        if self._first:
            self._add(self._first.model_copy(update={"date": self.date}))
            self.flush()

    # Reading.

    @property
    def is_replaying(self) -> bool:
        return bool(self._replies or self._calls)

    @property
    def has_calls(self) -> bool:
        """Whether the sandbox's next call is answered from the log."""
        return bool(self._calls)

    @contextmanager
    def read_ahead(self) -> Iterator[None]:
        """For a caller that takes the replies at once, in the order in which they ended, and checks its sandbox later.

        It then calls `go_on` or `refuse`. Replies that it leaves are dropped.
        """
        self._replies = dict(enumerate(self._stored_replies))
        self._is_read_ahead = True
        yield
        self._replies = {}

    def now(self) -> float:
        """The episode's time. In a replay, that of the next reply."""
        return next((reply.at for reply in self._replies.values()), self.clock.now())

    def notes(self, topic: str) -> list[Any]:
        """Those of the stored log."""
        return [note.data for note in self._notes if note.topic == topic]

    def reply(self, call: int, request: Request) -> Completion | None:
        """The reply to the policy's call with this number. None if it has yet to be sampled."""
        self.raise_if_refused()
        logged = self._replies.get(call)
        if logged is None:
            return None
        if logged.asked != entries.hash_of_request(request):
            self.refuse(f"the prompt of reply {call + 1} came out differently")
        del self._replies[call]
        self._go_on_at_its_end()
        return logged.completion()

    def next_call(self, kind: type[Call], asked: bytes) -> Call:
        logged = self._calls[0]
        if not isinstance(logged, kind) or logged.asked != asked:
            self.refuse("the rollout made another call to its sandbox")
        self._calls.popleft()
        self._go_on_at_its_end()
        return logged

    def _go_on_at_its_end(self) -> None:
        if not self.is_replaying and not self._is_read_ahead:
            self.go_on()

    def go_on(self) -> None:
        self._is_read_ahead = False
        self.counts.recoveries += 1
        self._emit("episode_continued", replies=len(self._stored_replies), seconds=self.clock.now())
        self.clock.set(self._ends_at)

    def refuse(self, why: str) -> NoReturn:
        """It stays refused, even if the rollout catches the error."""
        self._refusal = self._refusal or f"it cannot go on from its log: {why}"
        self._is_open = False
        raise LogDiffersError(self._refusal)

    def raise_if_refused(self) -> None:
        if self._refusal:
            raise LogDiffersError(self._refusal)

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Around the rollout. One that ends before its log does has gone another way, and must not be graded."""
        try:
            yield
        except Exception as error:
            self.raise_if_refused()
            if not (isinstance(error, EpisodeError) and error.outcome.blame is Blame.INFRA):
                self._refuse_what_is_left()
            raise
        self.raise_if_refused()
        self._refuse_what_is_left()

    def _refuse_what_is_left(self) -> None:
        if self.is_replaying:
            self.refuse("the rollout ended earlier than before")

    # Writing.

    @property
    def takes_calls(self) -> bool:
        return self._is_open and self._calls_are_open

    def close_calls(self) -> None:
        """No later call to the sandbox is logged. Replies still are, and are given again for exactly equal prompts."""
        self._calls_are_open = False

    def add_call(self, call: Executed | Uploaded) -> None:
        if not self.takes_calls:
            return
        self._add(call)
        if self._is_open:
            self._call_bytes += len(self._unsent[-1])
            if self._call_bytes > MAX_CALL_BYTES:
                self._unsent.pop()
                self.close_calls()

    def add_reply(self, call: int, request: Request, completion: Completion, text: str) -> None:
        if self._is_open:
            self._close_at_a_secret(text.encode(errors="replace"))
            self._add(Sampled.of(call, request, completion, self.clock.now()))
            self.flush()

    def note(self, topic: str, data: Any) -> None:
        self._add(Note(topic=topic, data=data))

    def _add(self, entry: Entry) -> None:
        if self._is_open:
            packed = entries.pack(entry)
            self._close_at_a_secret(packed)
            self._unsent.append(entries.frame(packed))

    def _close_at_a_secret(self, data: bytes) -> None:
        """For good, since the model may repeat what it has seen."""
        if any(secret in data for secret in self._secrets):
            self._is_open = False

    def flush(self) -> None:
        counts = {name: getattr(self.counts, name) for name in _LOGGED_COUNTS}
        if counts != self._sent_counts:
            self._sent_counts = counts
            self._add(Progress(at=self.clock.now(), counts=counts))
        if self._is_open and self._send:
            self._send(self._parts, b"".join(self._unsent))
            self._parts += 1
        self._unsent = []
