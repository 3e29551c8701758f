"""Everything that crosses a process boundary. Records are frozen; per-token data is in arrays."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Message = Mapping[str, Any]
"""A chat message in the form that chat templates take: `role`, `content` and so on."""

Event = dict[str, Any]
"""One line of the journal: `time`, `event`, and fields that JSON can hold."""

Emit = Callable[..., None]
"""Takes an event's name, and its fields as keywords."""


@dataclass(frozen=True, slots=True)
class File:
    """A file to put in a sandbox. Under a path that ends in a slash, it is a folder."""

    data: bytes
    executable: bool = False
    _: KW_ONLY
    mode: int | None = None
    """Its exact permissions. None is 755 for a new folder or an executable file, and 644 for any other."""
    link: str | None = None
    """Makes it a symbolic link with this target."""

    @property
    def permissions(self) -> int:
        if self.mode is not None:
            return self.mode
        return 0o755 if self.executable else 0o644


class Need(StrEnum):
    """What a task asks of a sandbox that not every backend can give."""

    IMAGE = "image"
    PRIVATE_PATHS = "private_paths"
    LISTENER = "listener"
    """A port on the sandbox's own loopback at which the worker answers."""
    SEPARATE_GRADER = "separate_grader"
    """The agent can neither see the grader's folders nor change the system's programs."""
    DIGEST = "digest"
    """The sandbox takes the digest of its files itself, so that no script has to."""
    UNSUPPORTED = "unsupported"
    """No backend provides it. `Task.unsupported` says what it is."""


@dataclass(frozen=True, slots=True)
class Build:
    """An image that a task ships as a Dockerfile."""

    context: Mapping[str, File]
    """By relative path, as in `Task.files`. The Dockerfile is `Dockerfile`."""
    timeout: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Healthcheck:
    """A command that must succeed before the agent starts. Times are in seconds."""

    command: str
    timeout: float
    interval: float
    retries: int
    start_period: float
    """Failures within it spend no retry, and are `start_interval` apart."""
    start_interval: float


@dataclass(frozen=True, slots=True)
class Hook:
    """A command that runs after the agent and before the tests, to write some state to a file."""

    command: str
    timeout: float


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file or a folder of the agent's that a separate verifier gets, at the same path."""

    path: str
    exclude: tuple[str, ...] = ()
    """Patterns for `tar --exclude`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verifier:
    """A sandbox of the tests' own, which has nothing of the agent's but the artifacts. Its fields are as in `Task`."""

    artifacts: tuple[Artifact, ...]
    image: str | None = None
    build: Build | None = None
    """With neither, it has the task's image and is sent the task's tests. With either, the tests are in the image."""
    workdir: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    offline: bool = False
    user: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One of several parts of a task, which share its sandbox. Each has a conversation and a grade of its own."""

    name: str
    messages: tuple[Message, ...]
    files: Mapping[str, File]
    """`tests/`, `solution/`, and the `seeds/` and `setup.sh` that it adds to the start folder."""
    min_reward: Mapping[str, float] = field(default_factory=dict)
    """By the key in its reward. With less than any of these, it is the last step."""
    time_limit: float | None = None
    grader_timeout: float | None = None
    grader_variables: Mapping[str, str] = field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    hooks: tuple[Hook, ...] = ()
    verifier: Verifier | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """A prompt, with all that it takes to set up its sandbox and to grade it. Many episodes share one."""

    id: str
    kind: str
    """The kind of environment that the task was written for."""
    messages: tuple[Message, ...]
    files: Mapping[str, File] = field(default_factory=dict)
    """By relative path; a path that ends in a slash is a folder. Each environment names its own."""
    _: KW_ONLY
    image: str | None = None
    build: Build | None = None
    """How to make its image, if it names none."""
    needs: frozenset[Need] = frozenset()
    unsupported: tuple[str, ...] = ()
    """What it needs that sandloop cannot give, in words that follow "needs", such as "a GPU (environment.gpus)"."""
    ignored: tuple[str, ...] = ()
    """What it states and runs without, in words for the user."""
    only_in_image: tuple[str, ...] = ()
    """What it loses if it runs without its image, likewise."""
    workdir: str | None = None
    starts_in_image_folder: bool = False
    """Whether its image's own working folder goes before `workdir`, which is then only for a run without the image."""
    folders: tuple[str, ...] = ()
    """Those of them that are missing are made first, as the agent's."""
    graded_in_image_folder: bool = False
    """Whether the tests start in the image's own working folder, as tmax's do, and not where the agent started."""
    variables: Mapping[str, str] = field(default_factory=dict)
    grader_variables: Mapping[str, str] = field(default_factory=dict)
    max_turns: int | None = None
    time_limit: float | None = None
    """Seconds that the agent's commands may take in all."""
    grader_timeout: float | None = None
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    offline: bool = False
    """No network, even where the run allows it."""
    asks_for_network: bool = False
    user: str | None = None
    """Who runs the agent's commands, as a name or a number. None is the image's user."""
    grader_user: str | None = None
    needs_image_user: bool = False
    """Without this, bubblewrap and a container engine run as root whatever the image's user is."""
    entrypoint: tuple[str, ...] = ()
    """A command line that starts its services, where it runs in its image."""
    solution_variables: Mapping[str, str] = field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    hooks: tuple[Hook, ...] = ()
    verifier: Verifier | None = None
    """None if the tests run in the agent's sandbox."""
    steps: tuple[Step, ...] = ()
    """If it has any, `messages` are those of the first."""
    step_reward: Literal["mean", "final"] = "mean"
    data: Mapping[str, Any] = field(default_factory=dict)
    """The columns of a plain row, or a Harbor task's metadata."""
    environment: str = ""
    """The name of its entry in `environments`, if the run has several."""

    def files_under(self, folder: str, to: str | None = None) -> dict[str, File]:
        """By their paths in that folder, or by those that they would have in the folder `to`."""
        old = f"{folder}/"
        new = "" if to is None else f"{to}/"
        inside = (path for path in self.files if path.startswith(old) and path != old)
        return {new + path.removeprefix(old): self.files[path] for path in inside}


class Blame(StrEnum):
    """Whose fault it is that an episode ended badly. With `INFRA` or `TASK`, the episode gets no reward."""

    NONE = "none"
    POLICY = "policy"
    INFRA = "infra"
    TASK = "task"


class Outcome(StrEnum):
    """How an episode ended. Each outcome has exactly one blame."""

    blame: Blame

    def __new__(cls, value: str, blame: Blame = Blame.NONE) -> "Outcome":
        member = str.__new__(cls, value)
        member._value_ = value
        member.blame = blame
        return member

    SUBMITTED = "submitted"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    TIME_LIMIT = "time_limit"
    MALFORMED_CALL = "malformed_call"

    BREAKER = "breaker", Blame.POLICY
    GRADER_TIMEOUT = "grader_timeout", Blame.POLICY
    NO_REWARD = "no_reward", Blame.POLICY
    MEMORY_LIMIT = "memory_limit", Blame.POLICY
    DISK_LIMIT = "disk_limit", Blame.POLICY
    KILLED_SANDBOX = "killed_sandbox", Blame.POLICY
    TAMPERED = "tampered", Blame.POLICY

    STARVED = "starved", Blame.INFRA
    SANDBOX_LOST = "sandbox_lost", Blame.INFRA
    HOST_DISK_FULL = "host_disk_full", Blame.INFRA
    CREATE_FAILED = "create_failed", Blame.INFRA
    WORKER_LOST = "worker_lost", Blame.INFRA
    ENGINE_LOST = "engine_lost", Blame.INFRA
    DEADLINE = "deadline", Blame.INFRA
    CANCELLED = "cancelled", Blame.INFRA
    INTERNAL_ERROR = "internal_error", Blame.INFRA

    TASK_BROKEN = "task_broken", Blame.TASK


SLOW_OR_SILENT = frozenset({Outcome.BREAKER, Outcome.GRADER_TIMEOUT, Outcome.NO_REWARD})
"""The policy's faults that a starved machine can cause just as well."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One action and what the model saw. `command` is None where the reply held no valid action."""

    command: str | None
    observation: str
    exit_code: int | None = None
    timed_out: bool = False


def last_command(turns: Sequence[Turn]) -> str | None:
    """Cut to a length that suits an event."""
    return (turns[-1].command or "")[:1000] if turns else None


@dataclass(frozen=True, slots=True)
class GraderLog:
    """What the task's tests printed, and how they exited."""

    output: str = ""
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class ReplySpan:
    """Where one trained reply lies in its segment's tokens."""

    turn: int
    """Its place among the trained replies of the whole episode, from 0."""
    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """One unbroken token history. The arrays have equal lengths, and the mask is true for sampled tokens only."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    """At the sampling temperature; 0 where masked."""
    versions: NDArray[np.int32]
    """The training step whose weights sampled the token; -1 where masked."""
    messages: tuple[Message, ...] = ()
    _: KW_ONLY
    tools: tuple[Mapping[str, Any], ...] = ()
    """The schemas of the tools that the model was offered."""
    replies: tuple[ReplySpan, ...] = ()

    @classmethod
    def empty(cls) -> "Segment":
        return cls(np.empty(0, np.int32), np.empty(0, bool), np.empty(0, np.float32), np.empty(0, np.int32))


@dataclass(slots=True, eq=False)
class ClientServer:
    """The vLLM server of one of a service's clients.

    The driver changes the last three fields in place, so that an episode which has waited for its slot is sent them
    as they are by then.
    """

    url: str
    key: str | None = field(repr=False)
    served_name: str
    model: str
    vocabulary: Awaitable[Any]
    """That model's, in Ray's object store."""
    version: int = 0
    salt: str = ""
    """For the server's prefix cache. It is random, since a trainer that resumes gives old versions to new weights."""
    news: int = 0
    """Grows with each change, also when the client registers anew with an older version."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """One episode that the driver asks for."""

    episode_id: str
    group_id: str
    seed: int = 0
    temperature: float = 1.0
    version: int = 0
    """The weights that every engine had when the group started."""
    engine: int = 0
    """The pool chooses it when the episode has its slot."""
    waited_for_slot: float = 0.0
    waited_for_image: float = 0.0
    """In seconds. The pool fills it in, and the episode reports it."""
    client: str = ""
    """Whose share of the pool it counts for."""
    server: ClientServer | None = None
    """It samples there, and not from the run's engines."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One try at a task: what the policy did, the tokens that it sampled, and its reward.

    The worker that ran it builds it, whole, at its end.
    """

    id: str
    task_id: str
    group_id: str
    outcome: Outcome
    reward: float | None = None
    """None for an excluded episode."""
    _: KW_ONLY
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    """Named figures that came with the reward. They are reported, and not trained on."""
    turn_rewards: tuple[float, ...] = ()
    """What each trained reply earned by itself, by `ReplySpan.turn`. `reward` includes them. It may be empty."""
    detail: str = ""
    segments: tuple[Segment, ...] = ()
    turns: tuple[Turn, ...] = ()
    grader: GraderLog = GraderLog()
    image: str | None = None
    truncated: bool = False
    """Whether the engine cut the last reply short."""
    seconds: float = 0.0
    deaths: int = 0
    """Of its sandboxes."""
    recoveries: int = 0
    restarts: int = 0
    call_seconds: tuple[float, ...] = ()
    """Of each call to its sandboxes."""
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    """How long it waited for each stage of the run."""

    @classmethod
    def without_turns(cls, task: Task, assignment: Assignment, outcome: Outcome, detail: str = "") -> "Episode":
        """For an assignment that no worker saw through. It is excluded."""
        return cls(assignment.episode_id, task.id, assignment.group_id, outcome, detail=detail, image=task.image)

    @property
    def blame(self) -> Blame:
        return self.outcome.blame

    @property
    def excluded(self) -> bool:
        return self.reward is None

    @property
    def sampled_tokens(self) -> int:
        return sum(int(segment.loss_mask.sum()) for segment in self.segments)

    @property
    def oldest_version(self) -> int | None:
        sampled = (segment.versions[segment.loss_mask] for segment in self.segments)
        return min((int(versions.min()) for versions in sampled if versions.size), default=None)


@dataclass(frozen=True, slots=True)
class Sample:
    """What the learners train on: a segment, with the advantage of its episode or of each of its trained tokens."""

    segment: Segment
    advantage: float | NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Batch:
    """The samples of one training step. Every learner gets all of them, and takes its own part."""

    step: int
    samples: tuple[Sample, ...]


@dataclass(frozen=True, slots=True, eq=False)
class RawTensor:
    """As bytes, because NumPy has no bfloat16 and Ray shares only NumPy arrays without a copy."""

    data: NDArray[np.uint8]
    dtype: str
    shape: tuple[int, ...]


WeightBucket = Mapping[str, RawTensor]

BroadcastStage = Literal["join", "start", "receive", "finish"]
Receiver = Callable[[BroadcastStage, dict[str, Any]], Awaitable[None]]
"""Takes an engine through one stage of a broadcast."""


@dataclass(frozen=True, slots=True)
class Broadcast:
    """Tells the learners which engines to send their weights to over NCCL."""

    receivers: Mapping[int, Receiver]
    """By the engine's number."""
    gpus_each: int
    version: int
