"""Finds out whether an episode's last turn killed its sandbox, which must be no escape from a low reward.

The episode's replies are played again in two to five fresh sandboxes. If one survives, the policy is not blamed. It is
blamed once so many have died at that turn that the chance of it, at the run's recent rate of deaths, is under one in a
million. One more sandbox must also survive harmless calls and a grader. If more than about 6% of turns lose their
sandbox anyway, a replay cannot tell a lethal command from bad luck, and the policy is not blamed.
"""

from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.errors import EpisodeError, SandboxExpiredError, SandboxLostError
from sandloop.actors.leases.prepared import PreparedSandbox
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.records import Task
from sandloop.actors.recovery.recorder import RecordedReplies, Recorder, SurvivedError

INITIAL_DEATH_RATE = 0.02
_MAX_TRIALS = 5
_CHANCE = 1e-6
_CONTROL_TIMEOUT = 60.0


def trials_to_convict(death_rate: float) -> int | None:
    """How many fresh sandboxes must die at the same turn to rule out chance. None if too many die anyway.

    The death that raised the suspicion does not count: it was picked for being one.
    """
    return next((trials for trials in range(2, _MAX_TRIALS + 1) if death_rate**trials < _CHANCE), None)


class LethalTurnTrial:
    """Plays an episode's replies again in fresh sandboxes, to see whether those die too. A worker has one."""

    def __init__(self, supplier: SandboxSupplier, environment: LoadedEnvironment) -> None:
        self._supplier = supplier
        self._environment = environment
        self.death_rate = INITIAL_DEATH_RATE
        """The chance that a sandbox dies in any one turn, in the whole run. The pool keeps the worker told."""

    async def convicts(self, task: Task, recorded: Recorder, episode_id: str) -> bool:
        if not recorded.replies:
            return False
        deaths = 0
        # The rate is read anew each time: if these deaths are an outage, it is rising.
        while (needed := trials_to_convict(self.death_rate)) is not None:
            if deaths >= needed:
                return await self._works_without_the_policy(task, episode_id)
            if not await self._dies_again(task, RecordedReplies(recorded), episode_id):
                return False
            deaths += 1
        return False

    async def _dies_again(self, task: Task, replies: RecordedReplies, episode_id: str) -> bool:
        try:
            async with PreparedSandbox(self._supplier, self._environment, task, episode_id) as sandbox:
                await sandbox.ready()
                try:
                    await self._environment.rollout(task, sandbox, replies)
                except SandboxLostError as death:
                    return not replies.left and not isinstance(death, SandboxExpiredError)
        except (EpisodeError, SurvivedError):
            pass
        return False

    async def _works_without_the_policy(self, task: Task, episode_id: str) -> bool:
        """The control: deaths say nothing about the policy if harmless calls fail too."""
        if not self._environment.needs_sandbox:
            return True  # Each trial got as far as the last turn, which is all the control that there is.
        try:
            async with PreparedSandbox(self._supplier, self._environment, task, episode_id) as sandbox:
                await sandbox.run("true", timeout=_CONTROL_TIMEOUT)
                grader = await sandbox.grader()
                await grader.upload(task.files_under("tests", to=grader.tests_dir))
                await grader.run("true", timeout=_CONTROL_TIMEOUT)
        except EpisodeError:
            return False
        return True
