"""A group as it is ordered from the rollout core, and as it comes back."""

from dataclasses import dataclass

from sandloop.actors.records import ClientServer, Episode, Outcome, Task
from sandloop.orchestrator.algorithms.advantages import Advantage
from sandloop.orchestrator.algorithms.by_token import mean_advantage, turn_advantages

_TO_TRAIN = "g"


@dataclass(frozen=True, slots=True)
class Order:
    """Asks the rollout core for one group: several episodes of one task."""

    number: int
    task: Task
    samples: int
    temperature: float
    version: int
    """The step whose weights every engine has as the group starts."""
    prefix: str = _TO_TRAIN
    """Keeps the ids of an evaluation's groups, and so their seeds, apart from those of training."""
    pilot: int = 0
    """If set, so many episodes run first. If they have no signal, they are the whole group."""
    client: str = ""
    server: ClientServer | None = None
    """For a service: who asked, and where that client's episodes sample."""

    @property
    def group_id(self) -> str:
        return f"{self.prefix}{self.number}"

    @property
    def needs_advantages(self) -> bool:
        """An algorithm may keep statistics, into which held-out tasks must not leak."""
        return self.prefix == _TO_TRAIN

    @property
    def episode_ids(self) -> list[str]:
        return [f"{self.group_id}-{index}" for index in range(self.samples)]

    @property
    def first_ids(self) -> list[str]:
        """Of the episodes that start at once."""
        return self.episode_ids[: self.pilot or self.samples]

    def cancelled_episode(self, episode_id: str) -> Episode:
        """Stands for one of its episodes that did not end."""
        return Episode(episode_id, self.task.id, self.group_id, Outcome.CANCELLED, image=self.task.image)


@dataclass(frozen=True, slots=True)
class FinishedGroup:
    """What came of an `Order`, whether it ran to its end, was cancelled, or failed."""

    order: Order
    episodes: tuple[Episode, ...] = ()
    advantages: tuple[Advantage | None, ...] = ()
    """One for each episode. None for an episode that must not be trained."""
    has_signal: bool = False
    error: Exception | None = None
    """Why the run cannot go on, such as a spent budget. None of its episodes then has an advantage."""

    @property
    def trainable(self) -> list[Episode]:
        pairs = zip(self.episodes, self.advantages, strict=True)
        return [episode for episode, advantage in pairs if advantage is not None]

    @property
    def is_lost(self) -> bool:
        """Whether too few episodes are left to compare. One that the algorithm chose to leave out was compared."""
        pairs = zip(self.episodes, self.advantages, strict=True)
        return sum(advantage is not None or not episode.excluded for episode, advantage in pairs) < 2

    @property
    def first_excluded(self) -> Episode | None:
        return next((episode for episode in self.episodes if episode.excluded), None)

    @property
    def oldest_version(self) -> int:
        versions = (episode.oldest_version for episode in self.episodes)
        return min((version for version in versions if version is not None), default=self.order.version)


@dataclass(frozen=True, slots=True)
class RunningGroup:
    """A group as a checkpoint finds it: its order, and those of its episodes that need not run again."""

    order: Order
    episodes: tuple[Episode, ...]

    @property
    def unfinished_ids(self) -> list[str]:
        finished = {episode.id for episode in self.episodes}
        return [episode_id for episode_id in self.order.episode_ids if episode_id not in finished]


@dataclass(frozen=True)
class Group:
    """The episodes of one task, as a trainer gets them from `RolloutService`, and as a user's task sampler does."""

    task: Task
    episodes: tuple[Episode, ...]
    advantages: tuple[float | None, ...]
    """By `grpo.advantage`. None for an excluded episode, which must not be trained."""
    turn_advantages: tuple[tuple[float, ...], ...] = ()
    """For each episode, those of its turns, if they have their own. `advantages` then has their mean by token."""

    @classmethod
    def of(cls, group: FinishedGroup) -> "Group":
        pairs = zip(group.episodes, group.advantages, strict=True)
        means = tuple(None if advantage is None else mean_advantage(episode, advantage) for episode, advantage in pairs)
        return cls(group.order.task, group.episodes, means, tuple(map(turn_advantages, group.advantages)))
