"""Keeps the model in Hugging Face format: on a schedule, at the end, and when the run has to stop early."""

import logging

from orchestrator.cluster.learner_group import LearnerGroup
from orchestrator.config import RunSettings
from orchestrator.run_folder import RunFolder
from orchestrator.telemetry.watchdog import Watchdog

log = logging.getLogger("sandloop")


class Exports:
    def __init__(self, run: RunSettings, learners: LearnerGroup, folder: RunFolder, watchdog: Watchdog) -> None:
        self._run, self._learners, self._folder, self._watchdog = run, learners, folder, watchdog

    async def save_if_due(self, step: int) -> None:
        if step == self._run.steps or (self._run.export_every and step % self._run.export_every == 0):
            await self._save(step)

    async def _save(self, step: int) -> None:
        if not (path := self._folder.model(step)).exists():
            async with self._watchdog.phase("export", deadline=self._run.phase_timeout):
                await self._learners.export(path)
            self._folder.journal.emit("model_exported", step=step, path=str(path))

    async def save_early(self, step: int) -> None:
        await self._save(step)
        log.info("The model as of step %d is in %s.", step, self._folder.model(step))
