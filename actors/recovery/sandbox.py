"""An episode's sandbox that, when it dies, is replaced by one in the same state, or else stays lost.

Its history is replayed in a fresh sandbox. The episode goes on only if every command gives what it gave before, and
the files come out the same. What lies outside the digest's folders, and what processes hold, is replayed unchecked.
The call that was cut short is then made again, and the episode's tokens stay as they are.

There is no replay after calls that overlapped, as they do in a code task's grading, or after a digest that could not be
taken. Under `nono` and `aio` there is none during grading either, since a new sandbox has other paths.

The new sandbox is asked for as soon as a death is suspected, but nothing runs in it while the old one may be alive. If
the old one is known to be gone between calls, the replay does not wait for the next call. That call still decides what
counts as a death, and whether the episode goes on.

An episode that goes on from its log gets the logged results at once. Its sandbox is then behind, and catches up by the
same replay: after the last logged call, and before any call that the log cannot answer.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeVar

from sandloop.actors.envs import protocol
from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.errors import EpisodeError, SandboxExpiredError, SandboxGoneError, SandboxLostError
from sandloop.actors.leases.lease import Spare
from sandloop.actors.leases.prepared import Health, PreparedSandbox
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.leases.watcher import abandon
from sandloop.actors.records import File, GraderLog, Need, Task, Turn
from sandloop.actors.recovery import replay
from sandloop.actors.recovery.digests import MAX_BATCH_OUTPUT, BySandbox, ByScript, Digests
from sandloop.actors.recovery.entries import Executed, Uploaded, hash_of_command, hash_of_files
from sandloop.actors.recovery.log import EpisodeLog, LogDiffersError
from sandloop.actors.recovery.replay import Command, HistoryItem, Ran
from sandloop.actors.sandboxes.protocol import MAX_DOWNLOAD, MAX_OUTPUT, CommandResult, Grader

T = TypeVar("T")
# The model's thinking gave a server time to come up. A replay gives it as long, up to this.
MAX_SETTLING = 60.0
_NOT_RECOVERED = "the sandbox died, and could not be recovered"


class _MismatchError(Exception):
    """A replay came out differently, so the new sandbox is not what the old one was."""


@dataclass(frozen=True)
class _Successor:
    """A new sandbox, and the task that replays the episode's history in it."""

    sandbox: PreparedSandbox
    replaying: asyncio.Task[None]


def _in_calls(entries: list[HistoryItem]) -> Iterator[HistoryItem | list[Ran]]:
    """Joins runs of plain commands, each of which a replay then makes in one call."""
    batch: list[Ran] = []
    for entry in entries:
        if isinstance(entry, Ran) and entry.plain:
            batch.append(entry)
            if sum(ran.output_size for ran in batch) >= MAX_BATCH_OUTPUT:
                yield batch
                batch = []
        else:
            if batch:
                yield batch
                batch = []
            yield entry
    if batch:
        yield batch


class RecoveringSandbox:
    """The `EpisodeSandbox` that an environment gets. It keeps a history of its calls, to replay if it dies.

    Each try of an episode owns one, and its `async with` block ends with every sandbox that it made destroyed.
    """

    def __init__(
        self,
        supplier: SandboxSupplier,
        environment: LoadedEnvironment,
        task: Task,
        episode_id: str,
        recoveries: int,
        log: EpisodeLog,
    ) -> None:
        self._new_sandbox = partial(PreparedSandbox, supplier, environment, task, episode_id, on_health=self._plan)
        self._new_spare = partial(supplier.spare, task, episode_id)
        self._report = partial(supplier.emit, episode_id=episode_id, task_id=task.id)
        self._current = self._new_sandbox(urgent=log.counts.restarts > 0 or log.is_replaying)
        self._sandboxes = [self._current]
        self._spare: Spare | None = None
        self._successor: _Successor | None = None
        self._is_recovering = False
        """From a call's first loss of a sandbox to that call's end."""
        self._recoveries = recoveries
        self._log = log
        self._counts = log.counts
        self.provides = supplier.backend.provides_for(task)
        self.turns: list[Turn] = []
        self.grader_log = GraderLog()
        self.doubts: list[protocol.Doubt] = []
        self.was_set_up = False
        self._task = task
        self.image_folder: str | None = None
        # With these, a replayed commit gets the hash that the model saw.
        self._git_dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{log.date} +0000")
        self._history: list[HistoryItem] | None = [] if recoveries else None
        """None once the episode has done something that cannot be replayed."""
        if not recoveries:
            log.close_calls()
        self._digest: str | None = None
        self._behind: list[HistoryItem] = []
        """The calls that the log has answered, and that the sandbox has yet to replay."""
        self._digest_behind: str | None = None
        """Of the files before those calls."""
        self._catching_up = asyncio.Lock()
        self._background = _BackgroundStarts()
        self._dead: set[PreparedSandbox] = set()
        """Those whose loss has been counted, or is not to be."""
        self._in_flight = 0
        self._grader: _RecoveringGrader | None = None

    @cached_property
    def _digests(self) -> Digests:
        way = BySandbox if Need.DIGEST in self.provides else ByScript
        return way(self._folders())

    def _folders(self) -> list[str]:
        """Only a sandbox that is ready can say where the agent starts."""
        if Need.PRIVATE_PATHS not in self.provides:
            return []
        start = protocol.start_folder(self._task, self)
        return ["/app" if start == "/" else start]

    @property
    def is_busy(self) -> bool:
        """Whether a call is under way. That time does not count against the deadline of a user's function."""
        return self._in_flight > 0

    async def __aenter__(self) -> Self:
        await self._current.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        # A task that the rollout left behind may still call. It gets no new sandbox, and none of the next try's log.
        self._history = None
        self._log = EpisodeLog()
        await self._destroy_all()

    async def _destroy_all(self) -> None:
        self._dead.update(self._sandboxes)
        self._dismiss_spare()
        if self._successor:
            abandon(self._successor.replaying)
            self._successor = None
        for sandbox in self._sandboxes:
            sandbox.release()
        for sandbox in self._sandboxes:
            await sandbox.__aexit__()

    def record(self, entry: protocol.Entry) -> None:
        """A `Baseline` never comes here: it is from the set-up, which runs on the `PreparedSandbox` itself."""
        if isinstance(entry, Turn):
            self.turns.append(entry)
        elif isinstance(entry, GraderLog):
            self.grader_log = entry
        elif isinstance(entry, protocol.Doubt):
            self.doubts.append(entry)

    async def ready(self) -> None:
        await self._call_with_recovery(lambda sandbox: sandbox.ready(), timed=False, needs_files=False)

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        variables = {**self._git_dates, **(env or {})}
        entry = Command(command, timeout, variables, max_output)
        if self._log.has_calls:
            logged = self._log.next_call(Executed, hash_of_command(entry))
            ran = Ran.of(replace(entry, left_running=logged.left_running), logged.result, logged.began, logged.at)
            await self._take_as_done(ran, logged.digest)
            return logged.result

        async def run(sandbox: PreparedSandbox) -> CommandResult:
            if not self._keeps_calls:
                return await sandbox.run(command, timeout=timeout, env=variables, max_output=max_output)
            began = self._log.now()
            result, digest = await self._digests.run(sandbox, entry, first=self._digest is None)
            if not digest:
                self._stop_keeping_calls()  # A replay could not be checked.
            if self._keeps_calls:  # Another call may have ended that meanwhile.
                self._keep(Ran.of(entry, result, began, self._log.now()), result, digest)
            return result

        return await self._call_with_recovery(run)

    async def digest(self, first: bool, own_files: Sequence[str], variables: Mapping[str, str]) -> str:
        """Of the files alone, while an agent runs that owns its loop. It is empty if it cannot be taken."""
        return await self._call_with_recovery(
            lambda sandbox: self._digests.take(sandbox, first, own_files, variables), timed=False
        )

    @property
    def _keeps_calls(self) -> bool:
        """The log goes on after a grader has worked, since a rollout that is run again repeats that work."""
        return self._history is not None or self._log.takes_calls

    def _stop_keeping_calls(self) -> None:
        self._history = None
        self._log.close_calls()

    def _keep(self, ran: Ran, result: CommandResult, digest: str) -> None:
        self._digest = digest
        if self._history is not None:
            self._history.append(ran)
        if self._log.takes_calls:
            executed = Executed(
                asked=hash_of_command(ran.command),
                began=ran.began,
                at=ran.ended,
                result=result,
                left_running=ran.command.left_running,
                digest=digest,
            )
            self._log.add_call(executed)

    async def _take_as_done(self, call: HistoryItem, digest: str | None) -> None:
        """For a call that the log has answered. After the last one, the sandbox catches up."""
        self._log.raise_if_refused()
        if not self._behind:
            self._digest_behind = self._digest
        self._behind.append(call)
        self._digest = digest
        if self._history is not None:
            self._history.append(call)
        if not self._log.has_calls:
            await self._call_with_recovery(lambda sandbox: sandbox.ready(), timed=False)

    async def _catch_up(self) -> None:
        async with self._catching_up:
            self._log.raise_if_refused()
            while self._behind:
                behind = self._behind
                self._behind = []
                try:
                    asked_at = self._log.now()
                    await self._replay(self._current, behind, self._digest_behind)
                    await self._background.settle(asked_at)
                except SandboxLostError:
                    raise
                except (_MismatchError, EpisodeError, OSError) as error:
                    self._report("replay_failed", error=str(error))
                    self._log.refuse(str(error))

    async def upload(self, files: Mapping[str, File]) -> None:
        if self._log.has_calls:
            self._log.next_call(Uploaded, hash_of_files(files))
            await self._take_as_done(dict(files), self._digest)
            return

        async def upload(sandbox: PreparedSandbox) -> None:
            await sandbox.upload(files)
            # Within the call, since a successor may start from the history as soon as that ends.
            if self._history is not None:
                self._history.append(dict(files))
            if self._log.takes_calls:
                self._log.add_call(Uploaded(asked=hash_of_files(files), at=self._log.now()))

        try:
            await self._call_with_recovery(upload)
        except OSError:
            self._stop_keeping_calls()  # Some of the files may be there.
            raise

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        return await self._call_with_recovery(lambda sandbox: sandbox.download(path, max_bytes=max_bytes))

    async def listen(self) -> socket.socket:
        self._stop_keeping_calls()  # A new sandbox would not reach it.
        return await self._call_with_recovery(lambda sandbox: sandbox.listen(), timed=False)

    async def grader(self) -> Grader:
        grader = await self._call_with_recovery(lambda sandbox: sandbox.grader(), timed=False)
        if Need.PRIVATE_PATHS not in self.provides:
            self._history = None  # A new sandbox's grader would have other folders.
        # One for all who ask, so that a new sandbox gets what each of them did.
        if self._grader is None:
            self._grader = _RecoveringGrader(self, grader.tests_dir, grader.verifier_dir)
        return self._grader

    async def reset_grader(self) -> None:
        await self._call_with_recovery(lambda sandbox: sandbox.reset_grader(), timed=False)
        self._grader = None

    async def _call_with_recovery(
        self, call: Callable[[PreparedSandbox], Awaitable[T]], timed: bool = True, needs_files: bool = True
    ) -> T:
        """Makes the call, and makes it again in a rebuilt sandbox if this one is lost. `timed` ones count as commands.

        It gives up if the call loses two sandboxes in a row: the call may be killing them, and the trial decides that.
        It also gives up if the call outlives a sandbox that was just rebuilt, since it would outlive the next one too.
        """
        self._in_flight += 1
        is_behind = bool(self._behind) or self._catching_up.locked()
        is_retry = False
        has_died = False
        try:
            while True:
                began = self._log.now()
                sandbox = self._current
                try:
                    return await self._call_once(call, timed, needs_files)
                except SandboxLostError as death:
                    self._note_death(sandbox, death)
                    expired = isinstance(death, SandboxExpiredError)
                    hopeless = is_retry if expired else has_died
                    # With a successor under way, the sandbox was gone before the call, which is not to blame.
                    if self._successor is None:
                        is_retry = True
                        has_died = not expired
                    if hopeless or self._in_flight > 1 or not await self._recover(began, death):
                        raise
        except asyncio.CancelledError:
            self._stop_keeping_calls()  # The command may have run, or run on.
            if is_behind:
                with suppress(LogDiffersError):
                    self._log.refuse("the rollout did not wait for the replay")
            raise
        except EpisodeError:
            self._log.close_calls()  # It holds no errors, and the rollout may catch this one.
            raise
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._is_recovering = False
                self._plan()

    async def _call_once(self, call: Callable[[PreparedSandbox], Awaitable[T]], timed: bool, needs_files: bool) -> T:
        asked = time.monotonic()
        await self._current.ready()
        self.was_set_up = True
        self.image_folder = self._current.image_folder
        self._counts.create_seconds += time.monotonic() - asked
        if needs_files:
            await self._catch_up()
        ready = time.monotonic()
        if timed and self._in_flight > 1:
            self._stop_keeping_calls()  # The order of calls that overlap is not known.
        result = await call(self._current)
        if timed:
            self._counts.call_seconds.append(time.monotonic() - ready)
        return result

    def _note_death(self, sandbox: PreparedSandbox, death: SandboxLostError) -> None:
        """Once for each sandbox, however many calls met its death. The end of a lifetime is no death."""
        if sandbox not in self._dead and not isinstance(death, SandboxExpiredError):
            self._dead.add(sandbox)
            self._counts.deaths += 1
            self._report("sandbox_died", error=str(death), sandbox_host=sandbox.host)

    @property
    def _can_recover(self) -> bool:
        return self._history is not None and self._counts.replays < self._recoveries

    def _plan(self) -> None:
        """Starts what a recovery would need, as far as the present sandbox's health gives cause."""
        if self._is_recovering or self._successor:
            return
        health = self._current.health
        if health is Health.WELL or not self._can_recover or self._current in self._dead:
            self._dismiss_spare()
        elif health is Health.SUSPECT and not self._spare:
            self._spare = self._new_spare()
            self._report("sandbox_suspected", spare=self._spare is not None)
        # A call that is under way, or that the log answers, may still add to the history.
        elif health is Health.GONE and not self._in_flight and not self._log.has_calls:
            self._successor = self._start_successor()

    def _dismiss_spare(self) -> None:
        if self._spare:
            self._spare.dismiss()
            self._spare = None

    def _start_successor(self, maybe_alive: PreparedSandbox | None = None) -> _Successor:
        """A lost sandbox that is `maybe_alive` is destroyed before the replay, so that no command runs in both."""
        sandbox = self._new_sandbox(urgent=True, spare=self._spare)
        self._spare = None
        self._sandboxes.append(sandbox)
        sandbox.start()
        self._behind = []
        self._background = _BackgroundStarts()
        history = list(self._history or ())

        async def replay_history() -> None:
            if maybe_alive:
                await maybe_alive.__aexit__()
            await self._replay(sandbox, history)

        return _Successor(sandbox, asyncio.create_task(replay_history()))

    async def _recover(self, cut_short_at: float, death: SandboxLostError) -> bool:
        self._is_recovering = True
        expired = isinstance(death, SandboxExpiredError)
        if expired and self._history is not None:
            self._counts.replays -= 1  # The allowance is for deaths.
        lost = self._current
        lost.condemn(death)  # Whatever cuts this recovery short, no call goes to it again.
        while self._can_recover:
            self._counts.replays += 1
            began = time.monotonic()
            lost.release()
            if self._successor is None:
                self._successor = self._start_successor(None if isinstance(death, SandboxGoneError) else lost)
            successor = self._successor
            try:
                await successor.replaying
                await self._background.settle(cut_short_at)
            except SandboxExpiredError:
                self._report("replay_failed", error="its commands take longer than sandbox.lifetime")
                break
            except SandboxLostError as next_death:
                lost = successor.sandbox
                death = next_death
                self._note_death(lost, death)
                continue
            except (_MismatchError, EpisodeError, OSError) as error:
                self._report("replay_failed", error=str(error))
                break
            finally:
                self._successor = None
            self._current = successor.sandbox
            self._counts.recoveries += 1
            self._report("episode_recovered", calls=len(self._history or ()), seconds=time.monotonic() - began)
            return True
        self._stop_keeping_calls()
        # Even an environment that catches the loss must not go on in a sandbox that is not what it was.
        await self._destroy_all()
        self._current.condemn(SandboxExpiredError() if expired else SandboxLostError(_NOT_RECOVERED))
        return False

    async def _replay(self, sandbox: PreparedSandbox, entries: list[HistoryItem], digest: str | None = None) -> None:
        """Raises `_MismatchError` unless the new sandbox ends up as the old one was. `digest` is its present one."""
        background = self._background
        expected = self._digest
        first = digest is None
        await sandbox.ready()
        self.image_folder = sandbox.image_folder
        for call in _in_calls(entries):
            if isinstance(call, list):
                await background.settle(call[-1].began)
                digest = await self._replay_batch(sandbox, call, first)
                first = False
            elif isinstance(call, Ran):
                await background.settle(call.began)
                result, digest = await self._digests.run(sandbox, call.command, first)
                _compare([call], [result])
                if replay.starts_something(call.command):
                    background.note(call)
                first = False
            else:
                await sandbox.upload(call)
        if digest != expected:
            raise _MismatchError("the files came out differently")

    async def _replay_batch(self, sandbox: PreparedSandbox, batch: list[Ran], first: bool) -> str:
        """Returns the digest after it."""
        allowed = sum(min(3 * (ran.ended - ran.began) + 1, ran.command.timeout) for ran in batch)
        results, digest = await self._digests.run_batch(sandbox, [ran.command for ran in batch], allowed, first)
        _compare(batch, results)
        return digest


def _compare(before: list[Ran], again: list[CommandResult]) -> None:
    if len(again) != len(before) or not all(map(Ran.matches, before, again)):
        raise _MismatchError("a command's output or exit code came out differently")


class _BackgroundStarts:
    """Gives what a replay has started in the background, such as a server, the time that it had in the episode."""

    def __init__(self) -> None:
        self._starts: list[tuple[float, float]] = []
        """When each such command ended: in the episode, and in the replay."""

    def note(self, ran: Ran) -> None:
        self._starts.append((ran.ended, time.monotonic()))

    async def settle(self, until: float) -> None:
        """`until` is when the episode made the call that the replay is about to make."""
        due = (now + min(until - then, MAX_SETTLING) for then, now in self._starts)
        await asyncio.sleep(max(due, default=0) - time.monotonic())


class _RecoveringGrader:
    """Replays its own calls in a new sandbox, but only for as long as each command has exited with 0 and no output."""

    def __init__(self, owner: RecoveringSandbox, tests_dir: str, verifier_dir: str) -> None:
        self._owner = owner
        self.tests_dir = tests_dir
        self.verifier_dir = verifier_dir
        self._sandbox = owner._current
        self._steps: list[Callable[[Grader], Awaitable[object]]] = []

    async def _on(self, sandbox: PreparedSandbox) -> Grader:
        grader = await sandbox.grader()
        if sandbox is not self._sandbox:
            for step in self._steps:
                await step(grader)
            self._sandbox = sandbox
        return grader

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        async def run(sandbox: PreparedSandbox) -> CommandResult:
            return await (await self._on(sandbox)).run(command, timeout=timeout, env=env, max_output=max_output)

        result = await self._owner._call_with_recovery(run)
        if result == CommandResult(0):
            self._steps.append(lambda grader: grader.run(command, timeout=timeout, env=env, max_output=max_output))
        else:
            self._owner._history = None
        return result

    async def upload(self, files: Mapping[str, File]) -> None:
        async def upload(sandbox: PreparedSandbox) -> None:
            await (await self._on(sandbox)).upload(files)

        await self._owner._call_with_recovery(upload)
        self._steps.append(lambda grader: grader.upload(files))

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        async def download(sandbox: PreparedSandbox) -> bytes:
            return await (await self._on(sandbox)).download(path, max_bytes=max_bytes)

        return await self._owner._call_with_recovery(download)
