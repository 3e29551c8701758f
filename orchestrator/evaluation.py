"""Which tasks are held out, and what their episodes add up to. Pure."""

import hashlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field

from actors.records import Episode, Task
from actors.settings import Settings
from orchestrator.tasks.loading import COPY_MARK


class EvalSettings(Settings):
    path: str | None = Field(
        None, description="Held-out tasks. Unset: the built-in tasks' own, else a share of `tasks.path`."
    )
    split: str = Field("test", description="Which files to read if `eval.path` is a dataset with several splits.")
    held_out_share: float = Field(0.05, ge=0, lt=1, description="That share, rounded down. It is never trained on.")
    max_tasks: int = Field(128, ge=1, description="The most tasks that this share may have.")
    every: int = Field(
        10, ge=0, description="Steps between evaluations, besides the first and the last; 0 turns them all off."
    )
    samples: int = Field(1, ge=1, le=4096, description="Episodes for each task.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Unset: `rollout.temperature`.")
    held_out_only: bool = Field(False, description="For `sandloop eval`: take only the held-out share of `tasks.path`.")


def hold_out(tasks: Sequence[Task], settings: EvalSettings) -> tuple[list[Task], list[Task]]:
    """Tasks to train on, and held-out ones. The split goes by id alone, so every seed and file order gives the same."""
    ids = sorted(
        {_original_id(task) for task in tasks}, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest()
    )
    chosen = set(ids[: min(int(len(ids) * settings.held_out_share), settings.max_tasks)])
    return [t for t in tasks if _original_id(t) not in chosen], [t for t in tasks if _original_id(t) in chosen]


def _original_id(task: Task) -> str:
    original, mark, copy = task.id.rpartition(COPY_MARK)
    return original if mark and copy.isdigit() else task.id


@dataclass(frozen=True)
class TaskResult:
    id: str
    mean_reward: float | None
    graded: int
    passed: int
    excluded: int


@dataclass(frozen=True)
class Evaluation:
    episodes: int
    excluded: int
    mean_reward: float | None
    """Over the graded episodes; None if there is none."""
    pass_at: dict[int, float]
    """By k, the chance that one of k episodes gets the highest reward, over the tasks that have k graded."""
    tasks: list[TaskResult]
    environments: dict[str, "Evaluation"] = field(default_factory=dict)
    """Each on its own, if the run has several."""

    def metrics(self) -> dict[str, float]:
        scores = {} if self.mean_reward is None else {"eval/scores": self.mean_reward}
        return (
            scores
            | {f"eval/pass_at_{k}": chance for k, chance in self.pass_at.items()}
            | {"eval/excluded": self.excluded}
            | {
                key.replace("eval/", f"eval/{name}/"): value
                for name, own in self.environments.items()
                for key, value in own.metrics().items()
            }
        )


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Evaluation):
    run_dir: str
    """Where its episodes are: a new folder under the run folder's `evals/`."""


def summarise(groups: Sequence[Sequence[Episode]], highest_rewards: Sequence[float]) -> Evaluation:
    """`highest_rewards` has an item for each group."""
    results, everything = [], []
    for group, highest_reward in zip(groups, highest_rewards, strict=True):
        rewards = [episode.reward for episode in group if episode.reward is not None]
        everything += rewards
        passed = sum(reward >= highest_reward for reward in rewards)
        mean = statistics.fmean(rewards) if rewards else None
        results.append(TaskResult(group[0].task_id, mean, len(rewards), passed, len(group) - len(rewards)))
    most = max((result.graded for result in results), default=0)
    pass_at = {
        k: statistics.fmean(
            1 - math.comb(r.graded - r.passed, k) / math.comb(r.graded, k) for r in results if r.graded >= k
        )
        for k in sorted({*(2**power for power in range(most.bit_length())), most} - {0})
    }
    episodes = sum(map(len, groups))
    return Evaluation(
        episodes, episodes - len(everything), statistics.fmean(everything) if everything else None, pass_at, results
    )
