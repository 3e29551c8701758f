"""Keeps the model in Hugging Face format: on a schedule, at the end, and when the run has to stop early."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from actors.errors import RunError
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

    @asynccontextmanager
    async def on_early_stop(self) -> AsyncIterator[None]:
        try:
            yield
        except RunError:
            # After a failure inside a learner call, the ranks may be out of step, or the weights half updated.
            if self._learners.sound and (step := self._learners.steps):
                try:
                    await self._save(step)
                    log.info("The model as of step %d is in %s.", step, self._folder.model(step))
                except (RunError, OSError) as error:
                    log.warning("The model could not be exported: %s", error)
            raise
