"""Makes training batches: it starts the groups that the scheduler orders, and stores what becomes of each.

A group that a stop cuts short enters the journal only when it ends, in a later attempt.
"""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sandloop.actors.errors import DriftError
from sandloop.actors.learner.settings import SKIPPED_UPDATES
from sandloop.actors.records import Batch, Episode
from sandloop.orchestrator.algorithms.by_token import mean_advantage, sample_of, turn_advantages
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.rollouts.core import RolloutCore
from sandloop.orchestrator.rollouts.groups import FinishedGroup, RunningGroup
from sandloop.orchestrator.rollouts.hangs import HangWatch
from sandloop.orchestrator.rollouts.odd_batches import OddBatches, Skip
from sandloop.orchestrator.rollouts.sampler import TaskSampler
from sandloop.orchestrator.rollouts.scheduler import Scheduler
from sandloop.orchestrator.store.episodes import Fate, StoredEpisode
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.telemetry.metrics import Row, Tally
from sandloop.orchestrator.training.work_in_flight import WorkInFlight, add_counts, counts_of

# Nothing announces that a pause after failures is over, so the scheduler is asked this often.
_POLL = 0.5
_LOOK_EVERY = 5.0
# A step that is long in coming must not gather untrained episodes without bound.
_MAX_UNSAVED = 2048


@dataclass(frozen=True)
class TrainingBatch:
    """One step's episodes with their advantages, and the counts of all that happened while they were gathered."""

    step: int
    episodes: list[StoredEpisode]
    tally: Tally

    def for_learners(self) -> Batch:
        """Every segment of an episode gets that episode's advantage, or those of its turns."""
        samples = []
        for one in self.episodes:
            advantage = one.turn_advantages or one.advantage or 0.0
            samples += [sample_of(segment, advantage) for segment in one.episode.segments]
        return Batch(self.step, tuple(samples))


class BatchFeed:
    """Keeps groups running while the learners train, from the start of its `async with` block to the end.

    For each step the loop calls `next_batch`, then `mark_trained`, then `advance`.
    """

    def __init__(self, plan: Plan, core: RolloutCore, sampler: TaskSampler, folder: RunFolder) -> None:
        self._batch_size = plan.config.grpo.prompts_per_step
        self._core = core
        self._folder = folder
        self.scheduler = Scheduler(plan.train_tasks, plan.config, sampler, asyncio.get_running_loop().time)
        self._hangs = HangWatch(plan.config, core.stragglers, self.scheduler)
        self._odd_batches = OddBatches(plan)
        self.worth_saving = asyncio.Event()
        """Set when a batch goes to the learners, who may not survive it, and when the feed halts."""
        self.halted = False
        self._engines_drifted = False
        self._group_came_back = asyncio.Event()
        self._failure: Exception | None = None
        self._tally = Tally()
        self._unsaved: list[StoredEpisode] = []
        self._kept: dict[int, dict[str, Episode]] = {}
        """The finished episodes of each running group, by its number. The core fills them in."""
        self._counts_of_batch: dict[str, Any] = {}

    async def restore(self, state: dict[str, Any], work: WorkInFlight, logs: Path | None) -> None:
        """Comes before the `async with` block. `logs` is where `save_logs` wrote those of this work."""
        self.scheduler.restore(state["scheduler"], work.finished, [group.order for group in work.running])
        self._hangs.restore(state.get("pace", {}))
        for counts in work.counts:
            add_counts(self._tally, counts)
        for group in work.running:
            self._kept[group.order.number] = {episode.id: episode for episode in group.episodes}
        if logs:
            await self._core.logs.load(logs)
            self._core.logs.forget([one for order in work.outdated for one in order.episode_ids])

    async def __aenter__(self) -> Self:
        for order in self.scheduler.running.values():
            self._core.start(order, self._receive, self._kept[order.number])
        # A checkpoint can come between a step and its weight sync, before the groups that it made stale were dropped.
        self.advance(self.scheduler.version)
        self._keep_looking()
        return self

    def _keep_looking(self) -> None:
        """Also while no batch is asked for: groups that hang may hold the slots that an evaluation waits for."""
        if self.halted:
            return
        try:
            self._follow_scheduler()
        except Exception as error:
            self._failure = error
        else:
            asyncio.get_running_loop().call_later(_LOOK_EVERY, self._keep_looking)

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._engines_drifted = isinstance(error, DriftError)
        self.halt()
        await self._store_dropped()

    async def _store_dropped(self) -> None:
        """On its return no cancelled group is still out, so it must not follow the scheduler, which may cancel more."""
        await self._core.wait_for_cancelled()
        for fate, group in self.scheduler.take_dropped():
            self._drop(fate, group)
        self._save_untrained()

    def give_up_untrained(self) -> None:
        """After the `async with` block, if no checkpoint has the untrained groups: they are stored as unused."""
        for group in self.scheduler.unused():
            if group.order.number in self.scheduler.running:
                self._core.settle(group.episodes)
            self._drop(Fate.UNUSED, group)
        self._save_untrained()

    async def next_batch(self) -> TrainingBatch:
        groups = await self._wait_for_groups()
        next_tally = self._tally.split_off(len(groups), len(self.scheduler.ready))
        self._counts_of_batch = counts_of(self._tally)
        self.worth_saving.set()
        episodes = []
        for group in groups:
            self._tally.by_environment[group.order.task.environment].fates[Fate.TRAINED] += 1
            for episode, advantage in zip(group.episodes, group.advantages, strict=True):
                if advantage is not None:
                    mean = mean_advantage(episode, advantage)
                    episodes.append(StoredEpisode(episode, Fate.TRAINED, mean, turn_advantages(advantage)))
        batch = TrainingBatch(self.scheduler.version + 1, episodes, self._tally)
        self._tally = next_tally
        return batch

    async def _wait_for_groups(self) -> list[FinishedGroup]:
        while not self._failure:
            groups = self.scheduler.take_batch()
            if groups:
                skip = self._odd_batches.judge(groups)
                if not skip:
                    return groups
                self.scheduler.skip_batch()
                self._report_skip(skip)
            self._follow_scheduler()
            self._group_came_back.clear()
            asyncio.get_running_loop().call_later(_POLL, self._group_came_back.set)
            await self._group_came_back.wait()
        raise self._failure

    def check_step(self, batch: TrainingBatch, stats: Row) -> None:
        """`stats` are the learners'."""
        if stats.get(SKIPPED_UPDATES):
            self._report_skip(self._odd_batches.note_bad_gradient([one.episode for one in batch.episodes]))

    def _report_skip(self, skip: Skip) -> None:
        episodes = [{"episode_id": one.id, "task_id": one.task_id, "reward": one.reward} for one in skip.episodes]
        self._folder.journal.emit("batch_skipped", step=self.scheduler.version + 1, episodes=episodes, error=skip.why)
        if self._odd_batches.stop_reason:
            self.scheduler.stop_for_rewards(self._odd_batches.stop_reason)

    def mark_trained(self, batch: TrainingBatch) -> None:
        """The learners have taken their step."""
        for group in self.scheduler.take_trained():
            self._report(Fate.TRAINED, group, step=batch.step)
            for episode, advantage in zip(group.episodes, group.advantages, strict=True):
                if advantage is None:
                    self._unsaved.append(StoredEpisode(episode, Fate.EXCLUDED))
        self._folder.episodes.write_trained(batch.step, batch.episodes)
        self._save_untrained()

    def advance(self, step: int) -> None:
        """Every engine has this step's weights."""
        stale = self.scheduler.advance(step)
        self._hangs.probe(stale)
        self._core.cancel(stale)
        self._follow_scheduler()

    def halt(self) -> None:
        """Ends every running group, and starts no more."""
        self._hangs.close()
        self._core.cancel(self.scheduler.halt())
        self.halted = True
        self.worth_saving.set()

    async def state(self) -> dict[str, Any]:
        """For a checkpoint. Each group so far is then either in a file that it lists, or is listed as untrained."""
        await self._store_dropped()
        return {
            "scheduler": self.scheduler.state(),
            "pace": self._hangs.state(),
            "untrained_files": self._folder.episodes.untrained_files(),
        }

    @property
    def can_keep_work(self) -> bool:
        """Not if the run stops because the rewards, or the weights that the engines sampled with, are wrong."""
        return not (self.scheduler.doubts_the_rewards or self._engines_drifted)

    def work_in_flight(self) -> WorkInFlight:
        """What the untrained groups of `state` have done so far. Nothing may be awaited between the two calls."""
        scheduler = self.scheduler
        if not self.can_keep_work:
            return WorkInFlight()
        running = [
            RunningGroup(order, tuple(self._kept[number].values())) for number, order in scheduler.running.items()
        ]
        counts = [self._counts_of_batch] if scheduler.in_training else []
        return WorkInFlight([*scheduler.in_training, *scheduler.ready], running, [*counts, counts_of(self._tally)])

    async def save_logs(self, folder: Path, work: WorkInFlight) -> None:
        await self._core.logs.save(folder, [one for group in work.running for one in group.unfinished_ids])

    def describe(self) -> str:
        ready = min(len(self.scheduler.ready), self._batch_size)
        dropped = "".join(f", {count} {fate}" for fate, count in self._tally.fates.items())
        return f"{ready} of {self._batch_size} groups ready, {len(self.scheduler.running)} running{dropped}"

    def _follow_scheduler(self) -> None:
        """Carries out all that it has decided since the last call."""
        for fate, group in self.scheduler.take_dropped():
            self._drop(fate, group)
        self._core.cancel(self._hangs.look())
        for change in self.scheduler.health.take_changes():
            if change.is_set_aside:
                self._folder.journal.emit("task_set_aside", task_id=change.task_id, error=change.why)
            else:
                self._folder.journal.emit("task_taken_back", task_id=change.task_id, why=change.why)
        for order in self.scheduler.next_orders():
            self._kept[order.number] = {}
            self._core.start(order, self._receive, self._kept[order.number])
        self._core.prefetch(self.scheduler.upcoming())

    def _receive(self, group: FinishedGroup) -> None:
        """Runs in the background, so a failure is kept for `next_batch` to raise."""
        self._group_came_back.set()
        try:
            ran_to_its_end = self.scheduler.finish(group)
            if group.order.number not in self.scheduler.running:
                del self._kept[group.order.number]
                self._core.settle(group.episodes)
            if ran_to_its_end and not self._odd_batches.would_spoil_metrics(group):
                self._tally.add(group.order.task.environment, group.episodes)
            if group.error:
                raise group.error
            self._follow_scheduler()
        except Exception as error:
            self._failure = error

    def _report(self, fate: Fate, group: FinishedGroup, **fields: int) -> None:
        order = group.order
        self._folder.journal.emit("group_settled", group_id=order.group_id, task_id=order.task.id, fate=fate, **fields)

    def _drop(self, fate: Fate, group: FinishedGroup) -> None:
        self._report(fate, group)
        self._tally.fates[fate] += 1
        self._unsaved += [StoredEpisode(episode, fate) for episode in group.episodes]
        if len(self._unsaved) >= _MAX_UNSAVED:
            self._save_untrained()

    def _save_untrained(self) -> None:
        unsaved = self._unsaved
        self._unsaved = []
        self._folder.episodes.write_untrained(self.scheduler.version + 1, unsaved)
