"""Recovers an agent that owns its loop: it is started again in a new sandbox, and gets the replies that it had.

After the loss of its sandbox or its worker, the episode goes on only if the agent repeats each request and leaves the
same files. The policy then sees the history as it first was, so its tokens continue.

An agent that stopped short in a living sandbox is replayed and compared in the same way. But a policy can stop its
own agent at will, and must not get a restart by it. So there a difference discards nothing: the agent gets the
remaining replies in order, and the policy goes on from the outputs as they now are.

A replay may differ in times, dates, untrained calls and random ids. It cannot match under `nono` or `aio` if the
agent's prompt names its folder, since each sandbox there has other paths. Tracking the files costs one call to the
sandbox for each turn, and one at the agent's start and end.
"""

import asyncio
import contextlib
import posixpath
import shlex
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NoReturn, Unpack

from sandloop.actors.envs.agent.process import AgentClock
from sandloop.actors.envs.agent.replayable import ReplayAgentError
from sandloop.actors.errors import EpisodeError, SandboxExpiredError, SandboxLostError, TooLongError
from sandloop.actors.records import Blame, Emit, Message, Outcome
from sandloop.actors.recovery.agent_calls import Call, FirstSeen, moved_outputs
from sandloop.actors.recovery.agent_handles import Handles
from sandloop.actors.recovery.agent_record import AgentRecord, Ending
from sandloop.actors.recovery.log import EpisodeLog
from sandloop.actors.recovery.replay import BACKGROUND
from sandloop.actors.recovery.sandbox import MAX_SETTLING, RecoveringSandbox
from sandloop.actors.tokens.generate import Generate, Options, Reply

_LINK_TIMEOUT = 60.0


class _DiffersError(Exception):
    """A replay that had to match did not."""


class AgentRecovery:
    """Decides when an agent is replayed, and what follows from the replay. Each try of an episode has one."""

    def __init__(self, generate: Generate, recoveries: int, log: EpisodeLog, report: Emit) -> None:
        self.record = AgentRecord(generate, log)
        self._recoveries = recoveries
        self._log = log
        self._report = report
        self._is_from_log = False
        self._loss: SandboxLostError | None = None
        self._last_loss: tuple[int, bool] | None = None
        self._stopped_at: int | None = None
        self._has_stopped = False
        """Whether the agent has stopped short, and not asked for more since."""

    @contextlib.asynccontextmanager
    async def playing_in(self, sandbox: RecoveringSandbox) -> AsyncIterator[Generate]:
        """Turns the loss of the sandbox into `ReplayAgentError`, if the episode may go on in another."""
        if self._log.is_replaying:
            self._is_from_log = True
            await self.record.read_log()
            if not self.record.can_be_checked:
                self._log.refuse("the digest of its files could not be taken")
        play = _Play(self, sandbox)
        try:
            yield play
        except _DiffersError as difference:
            self._give_up(str(difference))
        except SandboxLostError as loss:
            if not self._goes_on_after(loss, play.has_had_every_turn):
                raise
            self._loss = loss
            raise ReplayAgentError from None
        except EpisodeError as error:
            # What ends only the replay, such as a memory limit, is no doing of the policy's or the task's.
            if self._must_match and error.outcome.blame is not Blame.INFRA:
                self._give_up(f"the replay ended otherwise: {error}")
            raise
        if self._must_match:
            self._give_up("the rollout ended earlier than before")

    @property
    def _must_match(self) -> bool:
        """It stays true until a replay has matched."""
        return self._is_from_log or self._loss is not None

    def _give_up(self, why: str) -> NoReturn:
        if self._is_from_log:
            self._log.refuse(why)
        self._report("replay_failed", error=why)
        raise self._loss or SandboxLostError(why) from None

    def _goes_on_after(self, loss: SandboxLostError, was_at_the_last_turn: bool) -> bool:
        """Not if two sandboxes in a row were lost at the last turn. It may be killing them, which the trial decides."""
        expired = isinstance(loss, SandboxExpiredError)
        if was_at_the_last_turn or expired:
            place = (self.record.progress, expired)
            if place == self._last_loss:
                return False
            self._last_loss = place
        if not self.record.can_be_checked:
            return False
        return self._recoveries > 0 if expired else self._take_a_replay()  # The allowance is not for lifetimes.

    def _take_a_replay(self) -> bool:
        if self._log.counts.replays >= self._recoveries:
            return False
        self._log.counts.replays += 1
        return True

    def note_stop(self, is_at_the_last_turn: bool) -> None:
        """Asks for a replay, unless the agent has stopped here before. That stop is its own."""
        if is_at_the_last_turn:
            if self._stopped_at == self.record.progress:
                return
            self._stopped_at = self.record.progress
        if self.record.is_whole and self._take_a_replay():
            self._has_stopped = True
            raise ReplayAgentError

    def note_new_turn(self) -> None:
        if self._has_stopped:
            self._has_stopped = False
            self._log.counts.recoveries += 1

    def note_difference(self, what: str) -> None:
        if self._must_match:
            raise _DiffersError(what)
        self._report("replay_failed", error=what)

    def note_match(self, seconds: float) -> None:
        if self._is_from_log:
            self._log.go_on()
        elif self._loss:
            self._log.counts.recoveries += 1
            self._report("episode_recovered", calls=len(self.record.calls), seconds=seconds)
        else:
            return
        self._is_from_log = False
        self._loss = None
        self._has_stopped = False


class _Play:
    """The `Replayable` for one sandbox. It gives the recorded answers for as long as there are any, then new ones."""

    def __init__(self, recovery: AgentRecovery, sandbox: RecoveringSandbox) -> None:
        record = recovery.record
        self.has_tools = record.generate.has_tools
        self.turn_tokens = record.generate.turn_tokens
        self._recovery = recovery
        self._record = record
        self._sandbox = sandbox
        self._began = time.monotonic()
        self._left = list(record.calls)
        self._being_checked = 0
        """Turns that are no longer left, and not yet known to match."""
        self._endings_left = len(record.endings)
        self._first_seen = FirstSeen()
        self._handles = Handles()
        self._differs = False
        self._settling = 0.0
        """How much longer to wait, in all, for what a replayed command has started in the background."""
        self._step = -1
        self._clock = AgentClock()
        self._own_files: Sequence[str] = ()
        self._variables: Mapping[str, str] = {}

    @property
    def has_had_every_turn(self) -> bool:
        return not any(call.is_turn for call in self._left)

    def _turns_left(self) -> list[Call]:
        """In this step."""
        return [call for call in self._left if call.is_turn and call.step == self._step]

    async def agent_starts(self, clock: AgentClock, own_files: Sequence[str], variables: Mapping[str, str]) -> None:
        self._step += 1
        self._clock = clock
        self._own_files = own_files
        self._variables = variables
        if not self._step:
            await self._digest(first=True)
            self._note_if_caught_up()

    async def __call__(self, messages: Sequence[Message], **options: Unpack[Options]) -> Reply:
        seen = self._first_seen.restore(messages, self._handles)
        call = self._recorded_call_for(seen, options)
        if call is None:
            call = await self._new_call(seen, options)
        else:
            await self._repeat(call, messages, seen)
        answer = call.answer
        if answer is None:
            if call.is_turn:
                self._recovery.note_new_turn()
            if self._differs:
                call.messages = list(messages)
            answer = await self._record.answer(call)
        if isinstance(answer, TooLongError):
            raise answer
        return self._handles.for_agent(answer)

    def _recorded_call_for(self, messages: Sequence[Message], options: Options) -> Call | None:
        """Calls are found by what they ask, since those that overlap may come in another order."""
        alike = [call for call in self._left if call.step == self._step and call.is_like(options)]
        for call in alike:
            if call.is_repeated_by(messages, options):
                return call
        if options.get("train", True) and (self._turns_left() or self._endings_left):
            self._note_difference("the agent's request came out differently")
        return alike[0] if alike and self._differs else None

    async def _repeat(self, call: Call, sent: Sequence[Message], seen: Sequence[Message]) -> None:
        """Only the last digest is compared, since the episode goes on from those files."""
        is_last_digest = [left for left in self._turns_left() if left.digest is not None] == [call]
        self._left.remove(call)
        self._handles.learn(sent, call.messages)
        if not self._differs:
            self._first_seen.learn(sent, call.messages)
        if not call.is_turn:
            return
        self._being_checked += 1
        if not self._differs:
            await self._link(moved_outputs(call.messages, seen))
        if is_last_digest and await self._digest() != call.digest:
            self._note_difference("the files came out differently")
        await self._settle(call)
        # Each repeated turn may take the whole time. After the last, the agent has what it had left.
        self._clock.seconds = 0.0 if self._turns_left() else call.used
        self._being_checked -= 1
        self._note_if_caught_up()

    async def _link(self, moved: Mapping[str, str]) -> None:
        """The model may yet read a file by the name that it was told."""
        for old, new in moved.items():
            script = f"mkdir -p {shlex.quote(posixpath.dirname(old))} && {shlex.join(['ln', '-f', new, old])}"
            if (await self._sandbox.run(script, timeout=_LINK_TIMEOUT)).exit_code:
                self._note_difference("a long output was not saved again")

    async def _settle(self, call: Call) -> None:
        """The model's thinking gave a server time to come up, so a replay gives it as long."""
        pause = min(call.waited, self._settling)
        self._settling -= pause
        await asyncio.sleep(pause)
        if isinstance(call.answer, Reply) and _may_start_something(call.answer):
            self._settling = MAX_SETTLING

    async def _new_call(self, messages: list[Message], options: Options) -> Call:
        """The digest comes first, so that the model never sees an output whose files cannot be compared."""
        digest = None
        if options.get("train", True):
            # If the sandbox is lost, the agent's own command will say so. A trial takes no digests, and so could not
            # convict a policy that only makes these fail.
            with contextlib.suppress(SandboxLostError):
                digest = await self._digest()
        call = Call(self._step, messages, options, digest, self._clock.seconds)
        self._record.add(call)
        return call

    def forget(self, reply: Reply) -> None:
        self._record.forget(reply)

    def agent_stopped_short(self) -> None:
        is_at_the_last_turn = not self._turns_left()
        was_graded_here = is_at_the_last_turn and self._endings_left
        if not was_graded_here:
            self._recovery.note_stop(is_at_the_last_turn)

    async def agent_ended(self, outcome: Outcome) -> None:
        ending = Ending(outcome, await self._digest())
        if self._turns_left() or self._being_checked:
            self._note_difference("the agent ended earlier than before")
        if not self._endings_left:
            self._record.end(ending)
            return
        if ending != self._record.endings[self._step]:
            self._note_difference("the files, or the way in which the agent ended, came out differently")
        self._endings_left -= 1
        self._note_if_caught_up()

    async def _digest(self, first: bool = False) -> str:
        if not self._record.can_be_checked:
            return ""  # One that took too long would do so again.
        return await self._sandbox.digest(first, self._own_files, self._variables)

    def _note_difference(self, what: str) -> None:
        if not self._differs:
            self._recovery.note_difference(what)
            self._differs = True
            self._first_seen = FirstSeen()

    def _note_if_caught_up(self) -> None:
        if self.has_had_every_turn and not self._being_checked and not self._endings_left:
            self._recovery.note_match(time.monotonic() - self._began)


def _may_start_something(reply: Reply) -> bool:
    actions = [str(call.arguments) for call in reply.tool_calls] or [reply.text]
    return any(map(BACKGROUND.search, actions))
