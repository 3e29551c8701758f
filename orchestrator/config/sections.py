"""The sections that the driver reads. Those of the actors are beside the code that uses them."""

import math
import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sandloop.actors.learner.settings import LossSettings
from sandloop.actors.plugins import check_name
from sandloop.actors.settings import Delay, Duration, Settings, Size

AdvantageForm = Literal["centered", "standard", "maxrl"]

# One event loop carries this many episodes with ease.
_SLOTS_A_WORKER = 256


class PoolSettings(Settings):
    """How many episodes run at once, and on how many env workers."""

    size: int = Field(64, ge=1, le=1_000_000, description="Episodes, and so sandboxes, at one time.")
    workers: int | None = Field(None, ge=1, description="Env workers that share them. Unset: one for each 256.")
    retries: int = Field(2, ge=0, description="How often an episode moves to another worker after its own died.")
    worker_timeout: Duration = Field(120, description="A worker that is silent for this long is killed and replaced.")
    hang_after: Duration = Field(
        60,
        description="No episode is taken for hung until it has made no progress for this long, and for several times "
        "as long as the slowest one took.",
    )

    @property
    def worker_count(self) -> int:
        return self.workers or -(-self.size // _SLOTS_A_WORKER)


def pool_label(name: str) -> str:
    """How the names of a pool's workers start. Every service takes that as a tag."""
    return re.sub("[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "env"


class CheckpointSettings(Settings):
    """When checkpoints are saved, and how a run goes back to one."""

    enabled: bool = Field(True, description="Save checkpoints: on schedule, at the end, and when the run is stopped.")
    every: int = Field(50, ge=0, description="Steps between checkpoints; 0 leaves it to `interval`.")
    interval: Duration = Field(
        1800, description="Time between checkpoints. If no step has ended since the last, only work in flight is saved."
    )
    keep: int = Field(2, ge=1, description="How many stay. An old one goes only once the new one is whole.")
    grace: Delay = Field(120, description="How long Ctrl-C or SIGTERM waits for a training step, in order to save it.")
    resumes: int = Field(
        3, ge=0, description="How often a run resumes by itself from one checkpoint, if a learner or Ray is lost."
    )


class RunSettings(Settings):
    """What the run is called, where it is kept, and how long it goes on."""

    name: str = Field("run", pattern=r"^[^/\x00]+$", description="Unset: the name of the config file.")
    dir: str | None = Field(None, description="The run folder. Unset: `runs/<name>`.")
    steps: int = Field(100, ge=1, description="Training steps.")
    seed: int = Field(0, ge=0, description="Seeds the order of tasks and the sampling.")
    accept_changes: bool = Field(
        False, description="Resume even though settings or tasks have changed. Each change is recorded at its step."
    )
    init_from: str | None = Field(
        None,
        description="Start a new run from this checkpoint, or the last one of this run folder, with its optimiser and "
        "reference model.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` uses GPUs if the cluster has any.")
    export_every: int = Field(0, ge=0, description="Steps between model exports. The last step is always exported.")
    wait_for_nodes: Delay = Field(30, description="How long a cluster may take to answer, or to grow large enough.")
    phase_timeout: Duration = Field(2 * 3600, description="Deadline for the start, one step, export or checkpoint.")
    max_episodes_size: Size | None = Field(
        None, description="The oldest files of `episodes/` are removed to keep it within this. Unset: all stay."
    )

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.dir or f"runs/{self.name}"))


class GrpoSettings(LossSettings):
    """How groups are sampled and compared, on top of the settings of the loss."""

    prompts_per_step: int = Field(8, ge=1, description="Groups in a batch. A group is the episodes of one task.")
    samples_per_prompt: int = Field(8, ge=2, description="Episodes in a group.")
    async_steps: int = Field(1, ge=0, description="How many steps ahead of training groups may start; 0 is on-policy.")
    max_staleness: int | None = Field(
        None, ge=0, description="Steps by which a group's oldest token may lag. Unset: 4 times `async_steps`."
    )
    advantage: AdvantageForm = Field(
        "centered", description="Reward minus the group's mean; `standard` divides by the spread, `maxrl` by the mean."
    )
    turn_discount: float = Field(
        1, ge=0, le=1, description="How much of a turn's reward counts for the turn before it. 0 keeps it to its own."
    )
    algorithm: str = Field("grpo", description="What turns rewards into advantages: `grpo`, or `package.module:Name`.")
    algorithm_options: dict[str, Any] = Field({}, description="Keyword arguments for an algorithm of your own.")
    sampler: str = Field(
        "auto",
        description="What draws the tasks: `pass_rate`, `shuffled`, or `package.module:Name`. `auto` is `pass_rate` "
        "with active sampling, and `shuffled` without.",
    )
    sampler_options: dict[str, Any] = Field({}, description="Keyword arguments for a sampler of your own.")
    pilot: int | None = Field(
        None,
        ge=0,
        description="Episodes that `pass_rate` runs before the rest of a group, where that pays; 0 is never. Unset: "
        "the square root of the group's size.",
    )
    active_sampling: bool = Field(True, description="Replace groups whose rewards are all equal.")
    max_resampling: float = Field(
        4,
        ge=0,
        description="Batches' worth of groups that one step may replace. Further ones fill it, with no advantage.",
    )
    mask_infra_failed: bool = Field(
        True, description="If false, an excluded episode counts as reward 0, as in grpo_fast."
    )
    max_idle_steps: int = Field(
        10, ge=1, description="Stop after this many steps in a row in which no group has spread."
    )
    outage_timeout: Duration = Field(1800, description="Stop when every group has been excluded for this long.")

    @field_validator("algorithm")
    @classmethod
    def _known_algorithm(cls, name: str) -> str:
        if name != "grpo" and ":" not in name:
            raise ValueError("should be grpo, or your own as package.module:Name")
        return name

    @field_validator("sampler")
    @classmethod
    def _known_sampler(cls, name: str) -> str:
        return check_name(name, dict.fromkeys(("pass_rate", "shuffled"), ""))

    @model_validator(mode="after")
    def _nothing_is_set_in_vain(self) -> Self:
        if self.algorithm_options and ":" not in self.algorithm:
            raise ValueError("algorithm_options are for an algorithm of your own")
        if self.sampler_options and ":" not in self.sampler:
            raise ValueError("sampler_options are for a sampler of your own")
        if self.pilot and not (self.pilot_size and self.sampler in ("auto", "pass_rate")):
            raise ValueError(
                "pilot should be at least 2 and less than samples_per_prompt, and needs active_sampling, the pass_rate "
                "sampler and the grpo algorithm"
            )
        return self

    @property
    def pilot_size(self) -> int:
        """0 if no group may have a pilot. What one would do to a user's own algorithm is not known."""
        if not self.active_sampling or self.algorithm != "grpo":
            return 0
        size = round(math.sqrt(self.samples_per_prompt)) if self.pilot is None else self.pilot
        return size if 2 <= size < self.samples_per_prompt else 0

    def loss_settings(self) -> LossSettings:
        return LossSettings(**{name: getattr(self, name) for name in LossSettings.model_fields})

    @property
    def staleness_bound(self) -> int:
        return 4 * self.async_steps if self.max_staleness is None else self.max_staleness


class EvalSettings(Settings):
    """Which tasks are held out, and when and how they are run."""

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
    episode_timeout: Duration | None = Field(
        None, description="An episode that takes longer is left out. Unset: only one that hangs is."
    )
    max_excluded: float = Field(
        0.25, ge=0, le=1, description="An evaluation that loses more than this share of its episodes has no score."
    )
    resume: bool | None = Field(
        None,
        description="For `sandloop eval`: continue an unfinished evaluation of the same model, tasks and settings. "
        "Unset: yes, but not with the `server` or `api` engine, whose weights cannot be compared.",
    )
    held_out_only: bool = Field(False, description="For `sandloop eval`: take only the held-out share of `tasks.path`.")


class ServeSettings(Settings):
    """Where `sandloop serve` listens, and what its clients may ask for."""

    host: str = Field(
        "127.0.0.1", min_length=1, description="Anywhere but on loopback, `SANDLOOP_API_KEY` must be set."
    )
    port: int = Field(8700, ge=0, le=65535, description="0 takes a free one.")
    models: list[str] = Field(
        [],
        description="The models that clients may register a server for, besides `model.name`: folders, Hub names, or "
        "patterns of those names, such as `Qwen/*`.",
    )
    lease: Duration = Field(300, description="A client's rollouts are cancelled after this long without a request.")
    queue_size: int | None = Field(
        None,
        ge=1,
        description="Unfinished episodes that a client may have. Unset: 4 for each slot, and at least 1,024.",
    )
    max_clients: int = Field(64, ge=1, description="Clients that one key may have registered.")
    max_request_size: Size = Field(
        16 << 20, description="Of a request's body. A task that it brings may unpack to 4 times this."
    )
    max_brought_size: Size = Field(1 << 30, description="Of all the tasks that a client's unfinished rollouts brought.")
    keep_results: Duration = Field(86400, description="How long a result can be fetched, and its id stays taken.")
    save_every: Duration = Field(60, description="Time between saves of the work in flight, and of `episodes/`.")
    drain: Delay = Field(60, description="How long Ctrl-C or SIGTERM waits for running rollouts.")


class WandbSettings(Settings):
    """Whether and where metrics go to wandb."""

    enabled: bool = Field(False, description="Send metrics to wandb. Its own variables, such as `WANDB_MODE`, apply.")
    project: str | None = Field(None, description="Unset: `WANDB_PROJECT`, else `sandloop`.")
    entity: str | None = Field(None, description="The team or user that owns the project.")
    exit_timeout: Delay = Field(30, description="How long the end of a run waits for wandb.")

    @property
    def project_name(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT", "sandloop")


class WatchdogSettings(Settings):
    """When a long wait is reported, and when a silent part is given up."""

    stall_after: Duration = Field(
        1800, description="After this long in one phase, and each time again, stacks are dumped."
    )
    report_interval: Duration = Field(120, description="How often a long phase says what it is waiting for.")
    silent_after: Duration = Field(
        180, description="A learner, or Ray's GCS, that does not answer for this long is given up, and the run resumes."
    )
