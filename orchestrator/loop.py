"""The training loop."""

from collections.abc import Callable, Sequence

from orchestrator.cluster.fleet import Fleet
from orchestrator.evaluator import Evaluator
from orchestrator.exports import Exports
from orchestrator.groups import GroupRunner
from orchestrator.plan import Plan
from orchestrator.rollouts import Rollouts
from orchestrator.run_folder import RunFolder
from orchestrator.telemetry.metrics import Metrics, Row
from orchestrator.telemetry.watchdog import Watchdog


class Loop:
    def __init__(
        self, plan: Plan, fleet: Fleet, folder: RunFolder, watchdog: Watchdog, sinks: Sequence[Callable[[Row], None]]
    ) -> None:
        assert fleet.learners is not None
        run = plan.config.run
        runner = GroupRunner(fleet.pool, fleet.engines, folder.journal, run.seed)
        self._learners, self._engines, self._watchdog, self._deadline = (
            fleet.learners,
            fleet.engines,
            watchdog,
            run.phase_timeout,
        )
        self._evaluator = Evaluator(plan, runner, folder, watchdog)
        self._exports = Exports(run, fleet.learners, folder, watchdog)
        self.rollouts = Rollouts(plan, runner, folder, watchdog)
        self.metrics = Metrics(fleet.pool, fleet.budget, watchdog, sinks)
        watchdog.describe = lambda: f"{self.rollouts.describe()}; {fleet.pool.describe()}"

    async def run(self) -> None:
        async with self._exports.on_early_stop(), self.rollouts:
            self.metrics.publish_start(await self._evaluator.metrics_if_due(0))
            async for harvest in self.rollouts.batches():
                step = harvest.batch.step
                async with self._watchdog.phase("train", self._deadline):
                    stats = await self._learners.step(harvest.batch)
                async with self._watchdog.phase("weight_sync", self._deadline):
                    await self._engines.load_weights(await self._learners.publish_weights(), version=step)
                self.rollouts.advance(harvest)
                await self._exports.save_if_due(step)
                self.metrics.publish(harvest, stats | await self._evaluator.metrics_if_due(step))
