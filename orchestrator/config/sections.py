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

    size: int = Field(64, ge=1, le=1_000_000, description="How many episodes run at once. Each has its own sandbox.")
    workers: int | None = Field(
        None, ge=1, description="How many worker processes share those episodes. Unset: one for each 256."
    )
    retries: int = Field(
        2, ge=0, description="How many times an episode may move to another worker after its own has died."
    )
    worker_timeout: Duration = Field(120, description="A worker that is silent for this long is killed and replaced.")
    hang_after: Duration = Field(
        60,
        description="An episode counts as hung only after it has made no progress for this long, and for five times "
        "as long as the slowest episode took (ten times early in a run). With `env.replay = false`, only the "
        "episode's age counts.",
    )

    @property
    def worker_count(self) -> int:
        return self.workers or -(-self.size // _SLOTS_A_WORKER)


def pool_label(name: str) -> str:
    """How the names of a pool's workers start. Every service takes that as a tag."""
    return re.sub("[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "env"


class CheckpointSettings(Settings):
    """When checkpoints are saved, and how a run goes back to one."""

    enabled: bool = Field(
        True,
        description="Save checkpoints: on schedule, at the end, and when the run is stopped. A run without them "
        "cannot resume.",
    )
    every: int = Field(50, ge=0, description="Training steps between checkpoints. With 0, only `interval` applies.")
    interval: Duration = Field(
        1800,
        description="Time between checkpoints. If no step has ended since the last one, only the untrained episodes "
        "are saved.",
    )
    keep: int = Field(
        2, ge=1, description="How many checkpoints are kept. An old one is removed only once the new one is complete."
    )
    grace: Delay = Field(120, description="How long Ctrl-C or SIGTERM waits for a training step, in order to save it.")
    resumes: int = Field(
        3,
        ge=0,
        description="How many times a run may resume by itself from the same checkpoint, if a learner or Ray is lost.",
    )


class RunSettings(Settings):
    """What the run is called, where it is kept, and how long it goes on."""

    name: str = Field("run", description="Names the run and its folder. Unset: the name of the config file.")
    dir: str | None = Field(None, description="The run folder. Unset: `runs/<name>`.")
    steps: int = Field(100, ge=1, description="How many training steps to take.")
    seed: int = Field(0, ge=0, description="Seeds the order of tasks and the sampling.")
    accept_changes: bool = Field(
        False,
        description="Resume even though settings or tasks have changed. Later resumes must give the new settings too, "
        "but not this one. The optimiser's state and the KL's reference model are kept, and a new warm-up or schedule "
        "counts from step 1.",
    )
    init_from: str | None = Field(
        None,
        description="A checkpoint, or a run folder's last one, from which a new run takes the weights, optimiser and "
        "reference model. The model and its LoRA settings must match. The source may still be running, and may be "
        "deleted once the new run has started. `sandloop eval` ignores this.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` uses GPUs if the cluster has any.")
    export_every: int = Field(0, ge=0, description="Steps between model exports. The last step is always exported.")
    wait_for_nodes: Delay = Field(
        30,
        description="How long a cluster may take to answer, to grow large enough, or to return after Ray was lost. A "
        "frozen Ray gets two minutes.",
    )
    phase_timeout: Duration = Field(
        2 * 3600, description="The run stops if its start, a step, an export or a checkpoint takes longer than this."
    )
    max_episodes_size: Size | None = Field(
        None,
        description="The oldest files of `episodes/`, but never the last step's, are removed to keep it within this "
        "size. Metrics and events stay, so reports still cover the whole run. Unset: all are kept.",
    )

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if not name:
            raise ValueError("should not be empty. Give a name such as my-run, or leave the setting out")
        if "/" in name:
            raise ValueError(f"{name!r} has a slash, which a folder's name cannot. To choose the path, set run.dir")
        if "\0" in name:
            raise ValueError("should not have a NUL character")
        return name

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.dir or f"runs/{self.name}"))


class GrpoSettings(LossSettings):
    """How groups are sampled and compared, on top of the settings of the loss."""

    prompts_per_step: int = Field(
        8, ge=1, description="How many groups a training step takes. A group is the episodes of one task."
    )
    samples_per_prompt: int = Field(8, ge=2, description="How many episodes a group has.")
    async_steps: int = Field(
        1,
        ge=0,
        description="How many steps ahead of training the sampling may run. 0 is on-policy. Without active sampling, "
        "a resumed run then ends with the same model as one that never stopped.",
    )
    max_staleness: int | None = Field(
        None,
        ge=0,
        description="A group is dropped if the weights that began it are more than this many steps old. Unset: 4 "
        "times `async_steps`.",
    )
    advantage: AdvantageForm = Field(
        "centered",
        description="`centered` is the reward minus the group's mean. `standard` also divides by the standard "
        "deviation, and `maxrl` by the mean.",
    )
    turn_discount: float = Field(
        1, ge=0, le=1, description="How much of a turn's reward also counts for the turn before it. With 0, none does."
    )
    algorithm: str = Field("grpo", description="What turns rewards into advantages: `grpo`, or `package.module:Name`.")
    algorithm_options: dict[str, Any] = Field(
        {},
        description="Keyword arguments for an algorithm of your own. One whose name marks it as a secret is not "
        "saved, so a resume does not notice if it changes.",
    )
    sampler: str = Field(
        "auto",
        description="What draws the tasks: `pass_rate`, `shuffled`, or `package.module:Name`. `auto` is `pass_rate` "
        "with active sampling, and `shuffled` without.",
    )
    sampler_options: dict[str, Any] = Field(
        {}, description="Keyword arguments for a sampler of your own. Secrets are treated as in `algorithm_options`."
    )
    pilot: int | None = Field(
        None,
        ge=0,
        description="The `pass_rate` sampler may run this many of a group's episodes first, and end the group there "
        "if their rewards are equal. It stops doing so once an environment gives a third reward value or rewards "
        "single turns, and never does with an algorithm of your own. 0 turns it off. Unset: the square root of the "
        "group's size.",
    )
    active_sampling: bool = Field(
        True, description="Replace groups whose rewards are all equal, since they teach nothing."
    )
    max_resampling: float = Field(
        4,
        ge=0,
        description="How many batches of such groups one step may replace. Further ones fill the batch, with no "
        "advantage.",
    )
    mask_infra_failed: bool = Field(
        True,
        description="Leave an episode that the infrastructure ended out of its group. If false, it counts as reward "
        "0, as in grpo_fast.",
    )
    max_idle_steps: int = Field(
        10, ge=1, description="Stop after this many steps in a row in which every group's rewards were all equal."
    )
    outage_timeout: Duration = Field(1800, description="Stop when failures have excluded every group for this long.")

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
            raise ValueError(
                "grpo.algorithm_options: these are for an algorithm of your own. Name one in grpo.algorithm, or "
                "remove them"
            )
        if self.sampler_options and ":" not in self.sampler:
            raise ValueError(
                "grpo.sampler_options: these are for a sampler of your own. Name one in grpo.sampler, or remove them"
            )
        if self.pilot and not (self.pilot_size and self.sampler in ("auto", "pass_rate")):
            raise ValueError(
                "grpo.pilot should be at least 2 and less than grpo.samples_per_prompt. It also needs "
                "grpo.active_sampling, the pass_rate sampler and the grpo algorithm. Set it to 0 for no pilot"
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
        None,
        description="The tasks to evaluate on. Unset: the built-in tasks' own held-out set, or else a share of "
        "`tasks.path` in training, and all of it in `sandloop eval`.",
    )
    split: str = Field("test", description="Which files to read if `eval.path` is a dataset with several splits.")
    held_out_share: float = Field(
        0.05,
        ge=0,
        lt=1,
        description="The share of `tasks.path` that is held out and never trained on. The tasks are chosen by id, and "
        "their number is rounded down.",
    )
    max_tasks: int = Field(128, ge=1, description="The most tasks that this share may have.")
    every: int = Field(
        10,
        ge=0,
        description="Steps between evaluations. A run also evaluates at its start and its end. 0 turns all of them "
        "off.",
    )
    samples: int = Field(1, ge=1, le=4096, description="How many episodes are run for each task.")
    temperature: float | None = Field(
        None, ge=0, description="The sampling temperature of evaluations. 0 is greedy. Unset: `rollout.temperature`."
    )
    episode_timeout: Duration | None = Field(
        None,
        description="An episode that takes longer is left out of the score. Unset: it is left out once it has stood "
        "still for twice its longest timeout, so that a model's endless loop still earns its low reward. By default "
        "that is 20 minutes, but 4 in an environment of your own, 2 hours for an agent CLI, and at least an hour when "
        "many episodes stall at once.",
    )
    max_excluded: float = Field(
        0.25,
        ge=0,
        le=1,
        description="An evaluation that loses more than this share of its episodes, or of one environment's, has no "
        "score. `sandloop eval` then exits with 1, but training goes on without `eval/scores` for that step.",
    )
    resume: bool | None = Field(
        None,
        description="For `sandloop eval`: continue an unfinished evaluation of the same model, tasks and settings. "
        "Unset: yes, but not with the `server` or `api` engine, whose weights cannot be compared.",
    )
    held_out_only: bool = Field(
        False,
        description="For `sandloop eval` without `eval.path`: take only the held-out share of `tasks.path`, and not "
        "all of it.",
    )


class ServeSettings(Settings):
    """Where `sandloop serve` listens, and what its clients may ask for."""

    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description="The address to listen on. Any address but loopback needs `SANDLOOP_API_KEY`.",
    )
    port: int = Field(8700, ge=0, le=65535, description="The port to listen on. 0 takes any free port.")
    models: list[str] = Field(
        [],
        description="The models that clients may register a server for, besides `model.name`: folders, Hub names, or "
        "patterns of those names, such as `Qwen/*`.",
    )
    lease: Duration = Field(300, description="A client's rollouts are cancelled after this long without a request.")
    queue_size: int | None = Field(
        None,
        ge=1,
        description="How many unfinished episodes a client may have. Unset: 4 times `pool.size`, and at least 1,024.",
    )
    max_clients: int = Field(64, ge=1, description="How many clients one API key may register.")
    max_request_size: Size = Field(
        16 << 20,
        description="The largest request body. A task that is sent in a request may unpack to 4 times this size.",
    )
    max_brought_size: Size = Field(
        1 << 30, description="The total size of the tasks that a client may send with its unfinished rollouts."
    )
    keep_results: Duration = Field(86400, description="How long a result can be fetched, and its id stays taken.")
    save_every: Duration = Field(60, description="Time between saves of the work in flight, and of `episodes/`.")
    drain: Delay = Field(60, description="How long Ctrl-C or SIGTERM waits for running rollouts.")


class WandbSettings(Settings):
    """Whether and where metrics go to wandb."""

    enabled: bool = Field(
        False,
        description="Send metrics to wandb. Its own variables, such as `WANDB_MODE`, apply. A slow wandb never holds "
        "up training, but misses steps once it is 1,000 behind. A resume continues the same wandb run, where repeated "
        "steps show twice.",
    )
    project: str | None = Field(None, description="The wandb project. Unset: `WANDB_PROJECT`, or else `sandloop`.")
    entity: str | None = Field(None, description="The team or user that owns the project.")
    exit_timeout: Delay = Field(30, description="How long the end of a run waits for wandb.")

    @property
    def project_name(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT", "sandloop")


class WatchdogSettings(Settings):
    """When a long wait is reported, and when a silent part is given up."""

    stall_after: Duration = Field(
        1800,
        description="The stacks of all processes are printed each time that one phase of a run has lasted this long.",
    )
    report_interval: Duration = Field(120, description="How often a long phase says what it is waiting for.")
    silent_after: Duration = Field(
        180,
        description="A learner or Ray's head (its GCS) that does not answer for this long counts as lost, and the run "
        "resumes.",
    )
