"""One episode's grades, stage by stage, and the reward that they add up to.

A separate verifier runs only after the agent's sandbox is gone. If episodes held one sandbox while they waited for
another, a full service would never give any of them its second.

So a step with a separate verifier is graded after the last step. If it misses its `min_reward`, the later steps have
already run, but do not count. If a sandbox dies after a step's tests have run in it, the episode cannot be replayed and
starts again.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from sandloop.actors.envs.grading.artifacts import Artifacts, TooLargeError
from sandloop.actors.envs.grading.controls import Bench, NeedsEarlierWorkError, at_its_start
from sandloop.actors.envs.grading.grader import Score, TerminalGrader
from sandloop.actors.envs.grading.run import remove_the_tests
from sandloop.actors.envs.grading.verifier import finish_work, opened_verifier
from sandloop.actors.envs.protocol import Doubt, Entry, EpisodeSandbox, FreshSandbox, Grade, PendingGrade
from sandloop.actors.envs.rewards import TURN_REWARDS, Reward, finite
from sandloop.actors.envs.set_up import begin_step
from sandloop.actors.errors import KilledSandboxError, SandboxExpiredError, SandboxLostError, TaskBrokenError
from sandloop.actors.records import GraderLog, Outcome, Task

# At the highest rate of deaths at which a lethal turn is still judged, so many in a row are one chance in a million.
_VERIFIER_TRIES = 5


@dataclass(frozen=True)
class _Line:
    stage: Task
    score: Score | Callable[[FreshSandbox], Awaitable[Score]]


class Scorecard:
    """Each rollout of a terminal task makes one, and calls `begin` and `grade` for each stage while they allow."""

    def __init__(self, grader: TerminalGrader, task: Task, sandbox: EpisodeSandbox) -> None:
        self._grader = grader
        self._task = task
        self._sandbox = sandbox
        self._lines: list[_Line] = []
        self._output = ""

    async def begin(self, stage: Task) -> bool:
        """False if the step cannot be set up. It then counts as failed, unless a control cannot set it up either."""
        if not self._lines:
            return True  # The sandbox's own set-up has done it.
        try:
            await begin_step(stage, stage.steps[-1], self._sandbox)
        except TaskBrokenError as error:
            self._record(stage, GraderLog(f"{error}\n"))
            self._sandbox.record(Doubt(partial(self._settle_set_up, stage)))
            self._lines.append(_Line(stage, Score(self._grader.failing_reward, {})))
            return False
        return True

    async def grade(self, stage: Task, last_output: bytes) -> bool:
        """False if it is known to be the last."""
        sandbox = self._sandbox
        try:
            artifacts = await finish_work(stage, sandbox)
        except TooLargeError:
            sandbox.record(Doubt(partial(self._settle_size, stage)))
            raise
        if stage.verifier:
            self._lines.append(_Line(stage, partial(self._verify, stage, artifacts, last_output)))
            return True
        if self._lines:
            await sandbox.reset_grader()
        score = await self._grader.grade(stage, Bench(stage, sandbox, last_output), partial(self._record, stage))
        self._lines.append(_Line(stage, score))
        if len(stage.steps) < len(self._task.steps):
            await remove_the_tests(sandbox)
        return _lets_it_go_on(stage, score)

    def result(self, outcome: Outcome) -> Grade | PendingGrade:
        scores = [line.score for line in self._lines if isinstance(line.score, Score)]
        if len(scores) < len(self._lines):
            return PendingGrade(self._finish, outcome)
        return Grade(self._total(scores), outcome)

    async def _finish(self, fresh: FreshSandbox) -> Reward:
        scores = []
        for line in self._lines:
            scores.append(line.score if isinstance(line.score, Score) else await line.score(fresh))
            if not _lets_it_go_on(line.stage, scores[-1]):
                break
        return self._total(scores)

    def _total(self, scores: list[Score]) -> Reward:
        """As in Harbor, the mean is that of the steps that were reached. A part's is over those that gave it."""
        counted = scores[-1:] if self._task.step_reward == "final" else scores
        parts = defaultdict(list)
        for score in counted:
            for name, value in score.parts.items():
                # Tests know nothing of turns. A value that is no number must not get in the way of the reward.
                if name != TURN_REWARDS and finite(value) is not None:
                    parts[name].append(value)
        means = {name: sum(value / len(values) for value in values) for name, values in parts.items()}
        return means | {"reward": fmean(score.reward for score in counted)}

    def _record(self, stage: Task, entry: Entry) -> None:
        """An episode has one log, so that of a step is added to those before it."""
        if isinstance(entry, GraderLog) and stage.steps:
            self._output += f"[step {stage.steps[-1].name}]\n{entry.output}"
            entry = GraderLog(self._output, entry.exit_code)
        self._sandbox.record(entry)

    async def _verify(self, stage: Task, artifacts: Artifacts, last_output: bytes, fresh: FreshSandbox) -> Score:
        """The tests may run the agent's code, and killing their sandbox must be no escape from a low reward."""
        for _ in range(_VERIFIER_TRIES):
            try:
                async with opened_verifier(stage, artifacts, fresh) as (task, sandbox):
                    bench = Bench(task, sandbox, last_output)
                    return await self._grader.grade(stage, bench, partial(self._record, stage))
            except SandboxExpiredError:
                raise
            except SandboxLostError:
                continue
        await self._grader.try_untouched(stage, fresh)
        raise KilledSandboxError("its artifacts kill every fresh sandbox of the verifier")

    async def _settle_set_up(self, stage: Task, fresh: FreshSandbox) -> None:
        with suppress(NeedsEarlierWorkError):
            async with at_its_start(stage, fresh, self._grader.timeout_for(stage)):
                return

    async def _settle_size(self, stage: Task, fresh: FreshSandbox) -> None:
        with suppress(NeedsEarlierWorkError):
            async with at_its_start(stage, fresh, self._grader.timeout_for(stage)) as sandbox:
                try:
                    await finish_work(stage, sandbox)
                except TooLargeError as error:
                    raise TaskBrokenError(f"before the agent has done anything, {error}") from None


def _lets_it_go_on(stage: Task, score: Score) -> bool:
    least = stage.steps[-1].min_reward if stage.steps else {}
    return all(key in score.parts and score.parts[key] >= value for key, value in least.items())
