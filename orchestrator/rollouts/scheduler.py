"""Decides which groups start, and what becomes of each that finishes. Pure: no I/O, and time comes from a clock."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sandloop.actors.errors import RunError
from sandloop.actors.records import Task
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.rollouts.groups import FinishedGroup, Order
from sandloop.orchestrator.rollouts.sampler import TaskSampler
from sandloop.orchestrator.rollouts.task_health import TaskHealth
from sandloop.orchestrator.store.episodes import Fate

# A group gets a pilot where most end with it. So two such groups start in the place of one, and keep the pool as busy.
_PILOT_WEIGHT = 0.5


class Scheduler:
    """Knows where every training group is. `BatchFeed` owns it, and carries out what it decides.

    A group goes from `running` to `ready` to `in_training`, or else is dropped on the way with a `Fate` that says why.
    One that lags by more than `grpo.max_staleness` is cancelled, and its task is queued again. That bound is loose by
    default, because a tight one drops mostly long episodes. One whose rewards are all equal is replaced, but only up to
    `grpo.max_resampling`, since few groups have any spread once a policy nears a perfect score.
    """

    def __init__(self, tasks: Sequence[Task], config: Config, sampler: TaskSampler, clock: Callable[[], float]) -> None:
        self._tasks = tasks
        self._config = config
        self._settings = config.grpo
        self._sampler = sampler
        self.health = TaskHealth(tasks, config, clock)
        self.version = 0
        """The steps trained so far, whose weights every engine has."""

        self.running: dict[int, Order] = {}
        self.ready: list[FinishedGroup] = []
        self.in_training: list[FinishedGroup] = []
        self._dropped: list[tuple[Fate, FinishedGroup]] = []
        self._cut_short: list[FinishedGroup] = []
        """Groups that came back as the run was ending. Their orders stay in `running`, so a checkpoint has them."""
        self._interrupted: deque[tuple[int, Task]] = deque()
        """Groups of an earlier attempt that start from nothing again. They keep their numbers, and so their seeds."""
        self._stale_tasks: deque[Task] = deque()
        """The tasks of groups that were dropped as stale. They go before any new draw."""

        self._last_number = 0
        self._batches_taken = 0
        self._filtered_this_step = 0.0
        """In groups. One that ended with its pilot counts by its share of the episodes."""
        self._steps_without_signal = 0
        self._stop_reason: str | None = None
        self._halted = False

    @property
    def steps_trained(self) -> int:
        """Ahead of `version` from the end of a step until the engines have its weights."""
        return self._batches_taken - 1 if self.in_training else self._batches_taken

    @property
    def doubts_the_rewards(self) -> bool:
        """Whether the run stops because of its rewards. They will be mended, so the untrained ones are of no use."""
        return self._stop_reason is not None

    def next_orders(self) -> list[Order]:
        """The groups to start now: enough to fill the batches up to `grpo.async_steps` ahead of training."""
        if self._halted or self.health.paused:
            return []
        last_batch = min(self.version + 1 + self._settings.async_steps, self._config.run.steps)
        needed = (last_batch - self._batches_taken) * self._settings.prompts_per_step
        orders = []
        missing = needed - len(self.ready) - sum(map(self._weight, self.running.values()))
        while missing > 0 and (order := self._next_order()):
            self.running[order.number] = order
            orders.append(order)
            missing -= self._weight(order)
        return orders

    def _weight(self, order: Order) -> float:
        """How much of a batch it is expected to fill. Too low a guess leaves groups over, which must not go stale."""
        can_wait = self._settings.staleness_bound > self._settings.async_steps
        return _PILOT_WEIGHT if order.pilot and can_wait else 1.0

    def upcoming(self) -> list[Task]:
        """The tasks of about one more batch than has been ordered. There are none once the last batch has been."""
        if self._halted or self.version + 1 + self._settings.async_steps >= self._config.run.steps:
            return []
        return self._sampler.upcoming(self._settings.prompts_per_step)

    def _next_order(self) -> Order | None:
        if self._interrupted:
            number, interrupted = self._interrupted.popleft()
            return self._order(number, interrupted)
        task = self._next_stale_task() or self._sampler.draw(self.health.not_to_draw())
        if task is None:
            return None
        self._last_number += 1
        return self._order(self._last_number, task)

    def _next_stale_task(self) -> Task | None:
        self._stale_tasks = deque(task for task in self._stale_tasks if self.health.may_run(task.id))
        for index, task in enumerate(self._stale_tasks):
            if task.id not in self.health.withheld:
                del self._stale_tasks[index]
                return task
        return None

    def _order(self, number: int, task: Task) -> Order:
        samples = self._settings.samples_per_prompt
        temperature = self._config.rollout.temperature
        return Order(number, task, samples, temperature, self.version, pilot=self._sampler.pilot(task))

    def finish(self, group: FinishedGroup) -> bool:
        """Takes each group back, once. Returns whether it ran to its end, and was neither cancelled nor cut short."""
        was_cancelled_as_stale = group.order.number not in self.running
        if was_cancelled_as_stale:
            self._dropped.append((Fate.STALE, group))
            return False
        if self._halted or group.error:
            self._cut_short.append(group)
            return False
        del self.running[group.order.number]
        self._sampler.observe(group)
        self.health.observe(group, self.running.values())
        if group.is_lost:
            self._dropped.append((Fate.EXCLUDED, group))
        elif not group.has_signal and self._may_filter():
            self._filtered_this_step += len(group.episodes) / group.order.samples
            self._dropped.append((Fate.FILTERED, group))
        else:
            self.ready.append(group)
        return True

    def _may_filter(self) -> bool:
        allowed = self._settings.max_resampling * self._settings.prompts_per_step
        return self._settings.active_sampling and self._filtered_this_step < allowed

    def take_batch(self) -> list[FinishedGroup] | None:
        """The oldest finished groups, once there are enough. Raises `RunError` if the run should stop instead."""
        stop_reason = self.health.stop_reason or self._stop_reason
        if stop_reason:
            raise RunError(stop_reason)
        size = self._settings.prompts_per_step
        if len(self.ready) < size:
            return None
        self.ready.sort(key=lambda group: group.order.number)
        self.in_training = self.ready[:size]
        self.ready = self.ready[size:]
        self._batches_taken += 1
        self._filtered_this_step = 0
        self._check_for_signal(self.in_training)
        return self.in_training

    def _check_for_signal(self, batch: Sequence[FinishedGroup]) -> None:
        if any(group.has_signal for group in batch):
            self._steps_without_signal = 0
            return
        self._steps_without_signal += 1
        if self._steps_without_signal >= self._settings.max_idle_steps:
            rewards = {episode.reward or 0.0 for group in batch for episode in group.trainable}
            seen = ", ".join(f"{reward:g}" for reward in sorted(rewards)[:5])
            self._stop_reason = (
                f"Nothing to learn from: for {self._steps_without_signal} steps (grpo.max_idle_steps) the episodes of "
                f"each group got the same reward (last seen: {seen}). The tasks are broken, too hard or too easy; "
                "try `sandloop check`."
            )

    def take_trained(self) -> list[FinishedGroup]:
        """The learners have taken their step on the last batch. Returns its groups."""
        trained = self.in_training
        self.in_training = []
        return trained

    def advance(self, version: int) -> list[Order]:
        """Every engine now has these weights. Returns the running groups that must be cancelled as stale."""
        self.version = version
        self.in_training = []
        self._sampler.advance(version)
        oldest_allowed = version - self._settings.staleness_bound
        for group in self.ready:
            if group.oldest_version < oldest_allowed:
                self._dropped.append((Fate.STALE, group))
                self._stale_tasks.append(group.order.task)
        self.ready = [group for group in self.ready if group.oldest_version >= oldest_allowed]
        if self._halted or self._cut_short:
            return []  # The run is ending, and these groups may be back already. A resume finds the stale ones.
        stale = [order for order in self.running.values() if order.version < oldest_allowed]
        self.give_up(stale)
        return stale

    def give_up(self, orders: Sequence[Order]) -> None:
        """These running groups count as stale, and must be cancelled."""
        for order in orders:
            del self.running[order.number]
            self.queue_again(order.task)

    def queue_again(self, task: Task) -> None:
        self._stale_tasks.append(task)

    @property
    def is_near_its_end(self) -> bool:
        """Whether the last step would wait for a group that starts now, before that could become stale."""
        return self.version + self._settings.staleness_bound + self._settings.async_steps + 2 >= self._config.run.steps

    def is_under_way(self, task_id: str) -> bool:
        """Whether one of its groups is running, or is among the next to start."""
        is_queued = task_id not in self.health.withheld and any(task.id == task_id for task in self._stale_tasks)
        return is_queued or any(order.task.id == task_id for order in self.running.values())

    def skip_batch(self) -> None:
        """The last batch will not be trained. Another is gathered for the same step."""
        self._dropped += [(Fate.SKIPPED, group) for group in self.in_training]
        self.in_training = []
        self._batches_taken -= 1

    def stop_for_rewards(self, reason: str) -> None:
        self._stop_reason = reason

    def take_dropped(self) -> list[tuple[Fate, FinishedGroup]]:
        """The groups that will not be trained, since the last call."""
        dropped = self._dropped
        self._dropped = []
        return dropped

    def halt(self) -> list[Order]:
        """No group starts from now on. Returns the running groups, which must be cancelled."""
        self._halted = True
        return list(self.running.values())

    def unused(self) -> list[FinishedGroup]:
        """After `halt`, once the cancelled groups are back: all that were neither trained nor dropped."""
        return [*self.in_training, *self.ready, *self._cut_short]

    def state(self) -> dict[str, Any]:
        """For a checkpoint, as JSON holds it. Of an untrained group it has only the task."""
        orders = [*self.running.values(), *(group.order for group in self.in_training + self.ready)]
        untrained = [(order.number, order.task.id) for order in orders]
        untrained += [(number, task.id) for number, task in self._interrupted]
        return {
            "version": self.steps_trained,
            "filtered": self._filtered_this_step,
            "last_number": self._last_number,
            "untrained": sorted(untrained),
            "pilots": [(order.number, order.pilot) for order in self.running.values() if order.pilot],
            "again": [task.id for task in self._stale_tasks],
            **self._sampler.state(),
            **self.health.state(),
        }

    def restore(
        self, state: Mapping[str, Any], ready: Sequence[FinishedGroup] = (), running: Sequence[Order] = ()
    ) -> None:
        """`ready` and `running` are the untrained groups whose work was kept. `advance` then finds the stale ones."""
        self.ready = list(ready)
        pilots = dict(state.get("pilots", ()))
        self.running = {order.number: replace(order, pilot=pilots.get(order.number, 0)) for order in running}
        kept = {*self.running, *(group.order.number for group in ready)}
        untrained = [(number, task_id) for number, task_id in state["untrained"] if number not in kept]
        by_id = {task.id: task for task in self._tasks}
        self.version = state["version"]
        self._batches_taken = state["version"]
        self._last_number = state["last_number"]
        self._interrupted = deque((number, by_id[task_id]) for number, task_id in untrained if task_id in by_id)
        self._filtered_this_step = state.get("filtered", 0)
        self._stale_tasks = deque(by_id[task_id] for task_id in state["again"] if task_id in by_id)
        self._sampler.restore(state)
        self.health.restore(state)
