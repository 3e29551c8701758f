"""Runs the held-out tasks. The loop waits for it, so each episode is sampled by the weights it is filed under.

Training groups go on being sampled meanwhile.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from sandloop.actors.records import Episode
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order
from sandloop.orchestrator.store.episodes import Fate, StoredEpisode
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.store.unfinished_evaluation import Subject, UnfinishedEvaluation, subject_of
from sandloop.orchestrator.telemetry.figures import counted
from sandloop.orchestrator.telemetry.watchdog import Watchdog, Watched
from sandloop.orchestrator.training.eval_deadline import EvalDeadline
from sandloop.orchestrator.training.results import Evaluation, summarise

log = logging.getLogger("sandloop")

# So `kill -9` costs the episodes that ended within about this long.
_KEEP_EVERY = 1.0


class _Keeper:
    """Stores and reports each graded episode of one evaluation as it ends. Excluded ones get another try."""

    def __init__(self, folder: RunFolder, core: RolloutCore, earlier: Sequence[Episode]) -> None:
        self._disk = folder.disk
        self._store = UnfinishedEvaluation(folder.path)
        self._core = core
        self._earlier: defaultdict[str, dict[str, Episode]] = defaultdict(dict)
        for episode in earlier:
            self._earlier[episode.group_id][episode.id] = episode
        self._running: dict[str, dict[str, Episode]] = {}
        """What the core has kept of each group so far."""
        self._of_finished_groups: list[Episode] = []
        self.stored = {episode.id for episode in earlier}

    def start(self, order: Order) -> dict[str, Episode]:
        return self._running.setdefault(order.group_id, self._earlier[order.group_id])

    def finish(self, group: FinishedGroup) -> None:
        del self._running[group.order.group_id]
        self._of_finished_groups += group.episodes
        self._core.settle([episode for episode in group.episodes if episode.excluded])

    def store(self) -> None:
        ended = self._of_finished_groups + [episode for kept in self._running.values() for episode in kept.values()]
        self._of_finished_groups = []
        new = [episode for episode in ended if not episode.excluded and episode.id not in self.stored]
        if new:
            self.stored.update(episode.id for episode in new)
            self._disk.files.write(self._store.path, partial(self._store.add, new))
            self._core.settle(new)


class Evaluator:
    """Scores the engines' present weights on the plan's evaluation tasks, and stores those episodes."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        fleet: Watched,
        core: RolloutCore,
        watchdog: Watchdog,
        subject: Subject | None = None,
    ) -> None:
        """`subject` is for a caller that has worked it out already."""
        self._plan = plan
        self._config = plan.config
        self._folder = folder
        self._fleet = fleet
        self._core = core
        self._watchdog = watchdog
        self._subject = subject
        self._unfinished = UnfinishedEvaluation(folder.path)
        self.kept = 0
        """How many episodes of an evaluation that was interrupted are stored."""

    async def metrics_if_due(self, step: int) -> dict[str, float]:
        is_due = self._plan.eval_tasks and (step % self._config.eval.every == 0 or step == self._config.run.steps)
        if is_due and not self._folder.episodes.was_evaluated(step):
            return (await self.evaluate(step)).metrics()
        if step == self._folder.step:
            # What an earlier attempt left is of a later step, whose weights this attempt will not make again.
            await self._folder.disk.call(self._unfinished.path, self._unfinished.remove)
        return {}

    async def evaluate(self, step: int) -> Evaluation:
        """The episodes of step 0 stay kept, since an attempt that starts there again has no file of them."""
        async with self._watchdog.phase("eval", self._fleet):
            groups = await self._run(step)
        stored = [StoredEpisode(episode, Fate.EVALUATED) for group in groups for episode in group.episodes]
        # Nothing is awaited from here on: a resume takes this file for proof that the metrics have the scores.
        self._folder.episodes.write_evaluated(step, stored)
        if step:
            self.forget_kept()
        evaluation = self._summarise(groups)
        if self._config.environments:
            evaluation = self._by_environment(evaluation, groups)
        if evaluation.left_out:
            self._report_left_out(step, evaluation)
        return evaluation

    def forget_kept(self) -> None:
        """Takes effect once the whole evaluation's file is written, and not if that fails."""
        files = self._folder.disk.files

        def remove() -> None:
            if not files.failure:
                self._unfinished.remove()

        files.write(self._unfinished.path, remove)

    async def _run(self, step: int) -> list[FinishedGroup]:
        if self._subject is None:
            self._subject = await asyncio.to_thread(subject_of, self._config, self._plan.eval_tasks)
        earlier = await self._folder.disk.call(self._unfinished.path, self._unfinished.begin, self._subject, step)
        if earlier:
            total = counted(len(self._plan.eval_tasks) * self._config.eval.samples, "episode")
            log.info("Continuing an interrupted evaluation, which has %d of its %s.", len(earlier), total)
        keeper = _Keeper(self._folder, self._core, earlier)
        deadline = EvalDeadline(self._plan, self._core.stragglers, _prefix(step))
        names = sorted({task.environment for task in self._plan.eval_tasks})
        running = [asyncio.create_task(self._run_environment(name, step, keeper)) for name in names]
        try:
            pending = set(running)
            while pending:
                done, pending = await asyncio.wait(pending, timeout=_KEEP_EVERY, return_when=asyncio.FIRST_EXCEPTION)
                for task in done:
                    task.result()
                deadline.enforce()
                keeper.store()
        finally:
            keeper.store()
            self.kept = len(keeper.stored)
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        return sorted((group for task in running for group in task.result()), key=lambda group: group.order.number)

    async def _run_environment(self, name: str, step: int, keeper: _Keeper) -> list[FinishedGroup]:
        settings = self._config.eval
        temperature = self._config.rollout.temperature if settings.temperature is None else settings.temperature
        orders = (
            Order(number, task, settings.samples, temperature, version=step, prefix=_prefix(step))
            for number, task in enumerate(self._plan.eval_tasks)
            if task.environment == name
        )
        # Each group holds its task's files in memory, so only enough start to keep the pool full.
        at_once = 2 * self._config.parts()[name].pool.size // settings.samples + 1
        groups = []
        async for group in self._core.stream(orders, at_once, keeper.start):
            keeper.finish(group)
            groups.append(group)
        return groups

    def _summarise(self, groups: list[FinishedGroup]) -> Evaluation:
        highest_rewards = [self._plan.highest_rewards[group.order.task.environment] for group in groups]
        return summarise([group.episodes for group in groups], highest_rewards, self._config.eval.max_excluded)

    def _by_environment(self, whole: Evaluation, groups: list[FinishedGroup]) -> Evaluation:
        names = sorted({group.order.task.environment for group in groups})
        each = {name: self._summarise([one for one in groups if one.order.task.environment == name]) for name in names}
        if any(own.mean_reward is None for own in each.values()):  # The whole would be of another mix of tasks.
            return replace(whole, environments=each, mean_reward=None, pass_at={}, reward_parts={})
        return replace(whole, environments=each)

    def _report_left_out(self, step: int, evaluation: Evaluation) -> None:
        self._folder.journal.emit(
            "eval_incomplete",
            step=step,
            has_score=evaluation.mean_reward is not None,
            left_out=[asdict(one) for one in evaluation.left_out],
            error=evaluation.losses_in_words(),
        )


def _prefix(step: int) -> str:
    return f"eval{step}."
