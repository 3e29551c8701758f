"""One episode's life: a sandbox, a rollout, and exactly one `Episode`, whatever goes wrong."""

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, runtime_checkable

from sandloop.actors.envs.agent.replayable import ReplayAgentError
from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.envs.played import Played
from sandloop.actors.envs.protocol import Grade, PendingGrade
from sandloop.actors.envs.rewards import BadRewardError, Reward
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import (
    EpisodeError,
    KilledSandboxError,
    NoRewardError,
    SandboxExpiredError,
    SandboxLostError,
    TaskBrokenError,
)
from sandloop.actors.leases.prepared import PreparedSandbox
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.records import SLOW_OR_SILENT, Assignment, Blame, Episode, Outcome, Segment, Task, last_command
from sandloop.actors.recovery.agent import AgentRecovery
from sandloop.actors.recovery.log import EpisodeLog, LogDiffersError
from sandloop.actors.recovery.recorder import Recorder
from sandloop.actors.recovery.sandbox import RecoveringSandbox
from sandloop.actors.recovery.trial import LethalTurnTrial
from sandloop.actors.redaction import redact
from sandloop.actors.tokens.generate import Generate

# No HTTP client gives up sooner, and the engine's two accounts of one pause differ by far less.
_LONG_PAUSE = 0.25


@runtime_checkable
class ModelPolicy(Protocol):
    """What a `Generate` has besides, if a model is behind it: it keeps its conversations, and can start again."""

    log: EpisodeLog
    paused_seconds: float

    @property
    def segments(self) -> tuple[Segment, ...]: ...

    def restart(self) -> None: ...


class EpisodeRunner:
    """Runs episodes of one environment, many at a time. An env worker has one, and so do `play` and `check`."""

    def __init__(self, settings: EnvSettings, environment: LoadedEnvironment, supplier: SandboxSupplier) -> None:
        self.settings = settings
        self.environment = environment
        self.supplier = supplier
        self.trial = LethalTurnTrial(supplier, environment)
        self._timed: dict[str, _RunningEpisode] = {}

    @contextlib.contextmanager
    def timing(self, episode_id: str, episode: "_RunningEpisode") -> Iterator[None]:
        """While the episode's deadline is in force."""
        self._timed[episode_id] = episode
        try:
            yield
        finally:
            if self._timed.get(episode_id) is episode:
                del self._timed[episode_id]

    def note_pause(self, episode_id: str, seconds: float) -> None:
        """An engine has had no room for the episode for so much longer."""
        if episode_id in self._timed:
            self._timed[episode_id].note_pause(seconds)

    async def run(self, task: Task, assignment: Assignment, generate: Generate) -> Episode:
        """Raises nothing but `CancelledError`.

        In a run, `generate` is a `ModelPolicy`. With any other, as in `play`, the episode has no tokens and is never
        restarted, since nothing could give it other replies.
        """
        return await _RunningEpisode(self, task, assignment, generate).run()


@dataclass(frozen=True)
class _Ending:
    outcome: Outcome
    reward: float | None
    detail: str = ""
    parts: Mapping[str, float] = field(default_factory=dict)
    turn_rewards: tuple[float, ...] = ()


class _RunningEpisode:
    """It may take several tries, each with a sandbox and a recorder of its own. The last try is the episode."""

    def __init__(self, runner: EpisodeRunner, task: Task, assignment: Assignment, generate: Generate) -> None:
        self._settings = runner.settings
        self._environment = runner.environment
        self._supplier = runner.supplier
        self._trial = runner.trial
        self._timing = runner.timing
        self._task = task
        self._assignment = assignment
        self._id = assignment.episode_id
        self._generate = generate
        self._policy = generate if isinstance(generate, ModelPolicy) else None
        # One setting bounds both kinds of replay: of commands in a new sandbox, and of replies to an agent.
        self._replays = self._settings.recoveries if self._settings.replay else 0
        self._log = self._policy.log if self._policy else EpisodeLog()
        self._counts = self._log.counts
        self._report = partial(self._supplier.emit, episode_id=self._id, task_id=task.id)
        self._sampling_seconds = 0.0
        self._reported_pauses = 0.0
        self._begin_try()

    def _begin_try(self) -> None:
        self._pauses: defaultdict[int, float] = defaultdict(float)
        """Seconds, by the number of replies before them."""
        self._recorder = Recorder(self._generate, lambda: self._sandbox.turns)
        self._agent = AgentRecovery(self._recorder, self._replays, self._log, self._report)
        self._new_sandbox()

    def _new_sandbox(self) -> None:
        recoveries = self._replays if self._environment.recoverable else 0
        self._sandbox = RecoveringSandbox(
            self._supplier, self._environment, self._task, self._id, recoveries, self._log
        )

    def note_pause(self, seconds: float) -> None:
        self._reported_pauses += seconds
        self._pauses[len(self._recorder.replies)] += seconds
        self._log.clock.set(max(self._log.clock.now() - seconds, 0))

    def _unless_its_agent_gave_up(self, ending: _Ending) -> _Ending:
        """An agent that ends during a long pause has met its own timeout, through no fault of the policy or task."""
        is_misconduct = ending.outcome.blame is Blame.POLICY and ending.outcome not in SLOW_OR_SILENT
        if is_misconduct or not (self._policy and self._environment.needs_gateway):
            return ending
        # The news of a pause may come after the reply that ended it.
        unanswered = self._reported_pauses - self._policy.paused_seconds
        pause = min(self._pauses[len(self._recorder.replies)], unanswered)
        if pause < _LONG_PAUSE or ending.outcome.blame is Blame.INFRA:
            return ending
        detail = (
            f"the agent ended while its request had waited {pause:.3g} s for room in the engine's cache. "
            "Give its HTTP client a longer timeout, or lower pool.size"
        )
        return _Ending(Outcome.ENGINE_LOST, None, detail)

    async def run(self) -> Episode:
        ending = self._unless_its_agent_gave_up(await self._run_to_its_end())
        counts = self._counts
        segments = self._policy.segments if self._policy else ()
        paused = self._policy.paused_seconds if self._policy else 0.0
        return Episode(
            self._id,
            self._task.id,
            self._assignment.group_id,
            ending.outcome,
            ending.reward,
            reward_parts=ending.parts,
            turn_rewards=_for_every_reply(ending.turn_rewards, segments),
            detail=redact(ending.detail),
            segments=segments,
            turns=tuple(self._sandbox.turns),
            grader=self._sandbox.grader_log,
            image=self._task.image,
            truncated=self._recorder.truncated,
            seconds=self._log.clock.now(),
            deaths=counts.deaths,
            recoveries=counts.recoveries,
            restarts=counts.restarts,
            call_seconds=tuple(counts.call_seconds),
            # Each key names the stage that the run reports as its bottleneck if most time is spent there.
            stage_seconds={
                "creates": counts.create_seconds,
                "commands": sum(counts.call_seconds),
                "engines": max(self._sampling_seconds - paused, 0.0),
                "cache": paused,
                "pool_size": self._assignment.waited_for_slot,
                "images": self._assignment.waited_for_image,
            },
        )

    async def _run_to_its_end(self) -> _Ending:
        deadline = self._log.clock.deadline(self._settings.episode_timeout)
        try:
            async with deadline:
                with self._timing(self._id, self):
                    self._start_log()
                    return await self._try_until_graded()
        except EpisodeError as error:
            return self._without_grade(error.outcome, str(error))
        except Exception:
            if deadline.expired():
                return self._without_grade(Outcome.DEADLINE, "it took longer than env.episode_timeout")
            return self._without_grade(Outcome.INTERNAL_ERROR, traceback.format_exc())

    def _without_grade(self, outcome: Outcome, detail: str) -> _Ending:
        """A fault of the policy's gets the lowest reward. Any other fault gets none, which excludes the episode."""
        if outcome.blame in (Blame.INFRA, Blame.TASK) or self._settings.excludes(outcome):
            return _Ending(outcome, None, detail)
        return _Ending(outcome, self._environment.lowest_reward, detail)

    def _start_log(self) -> None:
        """With a stored log, the first try is the one that wrote it."""
        can_go_on = self._environment.recoverable or self._environment.needs_gateway
        if not (self._policy and self._settings.replay and can_go_on):
            return
        try:
            self._log.start(self._id, self._task.id, self._report)
        except LogDiffersError as error:
            self._restart(self._policy, error)
            return
        for _ in range(self._counts.restarts):
            self._policy.restart()
        self._begin_try()

    async def _try_until_graded(self) -> _Ending:
        while True:
            recorder = self._recorder
            sampled_before = recorder.seconds
            try:
                return await self._try_once()
            except ReplayAgentError:
                self._new_sandbox()
            except SandboxExpiredError:
                raise  # A restart would take as long, and keep only the tries that happen to be short.
            except LogDiffersError as difference:
                assert self._policy is not None
                self._restart(self._policy, difference)
            except SandboxLostError as death:
                spent = self._counts.restarts - self._counts.refused_logs
                if self._policy is None or spent >= self._settings.restarts:
                    raise
                self._restart(self._policy, death)
            finally:
                self._sampling_seconds += recorder.seconds - sampled_before

    def _restart(self, policy: ModelPolicy, cause: SandboxLostError | LogDiffersError) -> None:
        """This discards the reward that the try would have got, so the event says what the policy was doing."""
        self._report("episode_restarted", last_command=last_command(self._sandbox.turns), error=str(cause))
        self._counts.restarts += 1
        if isinstance(cause, LogDiffersError):
            self._counts.refused_logs += 1
        self._counts.replays = 0
        self._recorder.close()
        policy.restart()
        self._log.restart()
        self._begin_try()

    async def _try_once(self) -> _Ending:
        task = self._task
        environment = self._environment
        try:
            async with self._playing() as generate, self._sandbox as sandbox:
                with self._log.followed():
                    grade = await environment.rollout(task, sandbox, generate)
                if not self._settings.grades(grade.outcome):
                    return _Ending(grade.outcome, environment.lowest_reward)
                if isinstance(grade, Grade):
                    ending = await self._graded(grade.reward, grade.outcome)
        except SandboxExpiredError:
            raise  # Fresh sandboxes would end at the same turn, through no doing of the policy's.
        except SandboxLostError:
            can_be_tried = self._sandbox.was_set_up and self._settings.replay
            if can_be_tried and await self._trial.convicts(task, self._recorder, self._id):
                raise KilledSandboxError("its last turn kills every fresh sandbox too") from None
            raise
        except NoRewardError:
            await self._settle_doubts()
            raise
        if isinstance(grade, PendingGrade):
            ending = await self._finish(grade)
        await self._settle_doubts()
        return ending

    def _playing(self) -> contextlib.AbstractAsyncContextManager[Generate]:
        if self._environment.needs_gateway and self._settings.replay:
            return self._agent.playing_in(self._sandbox)
        return contextlib.nullcontext(self._recorder)

    async def _graded(self, reward: Reward, outcome: Outcome) -> _Ending:
        """A bad reward is returned and not raised, so that an episode that tampered is still found out."""
        messages, text = self._recorder.last_exchange
        try:
            played = Played(
                outcome=outcome,
                messages=messages,
                text=text,
                turns=self._sandbox.turns,
                replies=self._recorder.trained_replies(),
                grader_output=self._sandbox.grader_log.output,
            )
            final = await self._environment.final_reward(self._task, self._sandbox, reward, played)
        except BadRewardError as error:
            return self._without_grade(error.outcome, str(error))
        return _Ending(outcome, final.reward, parts=final.parts, turn_rewards=final.turn_rewards or ())

    async def _finish(self, grade: PendingGrade) -> _Ending:
        if self._environment.reward_needs_sandbox:
            raise TaskBrokenError("env.reward takes the sandbox, which is gone when a separate verifier has run")
        try:
            reward = await grade.finish(self._fresh_sandbox)
        except NoRewardError:
            await self._settle_doubts()
            raise
        return await self._graded(reward, grade.outcome)

    def _fresh_sandbox(self, task: Task | None = None, *, set_up: bool = True) -> PreparedSandbox:
        return PreparedSandbox(self._supplier, self._environment if set_up else None, task or self._task, self._id)

    async def _settle_doubts(self) -> None:
        """Some results of a grader can be believed only after a look at a sandbox that no agent has touched."""
        for doubt in self._sandbox.doubts:
            await doubt.settle(self._fresh_sandbox)


def _for_every_reply(turn_rewards: tuple[float, ...], segments: tuple[Segment, ...]) -> tuple[float, ...]:
    """A call that the rollout left behind may have got its reply during the grading. That one earned nothing."""
    late = sum(len(segment.replies) for segment in segments) - len(turn_rewards)
    return turn_rewards + (0.0,) * late if turn_rewards else ()
