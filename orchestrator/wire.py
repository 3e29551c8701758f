"""What `sandloop serve` and its clients send each other. These models check the requests, and make `/openapi.json`.

A client imports this, so it needs nothing but pydantic and NumPy.
"""

import json
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from sandloop.actors.records import Blame, Episode, GraderLog, Outcome, ReplySpan, Segment, Turn

KEY_VARIABLE = "SANDLOOP_API_KEY"
MAX_WAIT = 60.0
MAX_IDS = 10_000
MAX_SAMPLES = 256
MAX_FILES = 10_000
_MAX_DEPTH = 64

RolloutId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:=@+-]*$", max_length=200)]
ClientName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=64)]
_Name = Annotated[str, Field(min_length=1, max_length=1000)]


_EXAMPLE: dict[str, Any] = {
    "id": "greet-1",
    "samples": 2,
    "task": {
        "files": {
            "instruction.md": "Write hi to the file note.",
            "tests/test.sh": 'if grep -qx hi note; then echo 1; else echo 0; fi > "$SANDLOOP_VERIFIER/reward.txt"',
        }
    },
}


def canonical_json(value: Any) -> bytes:
    """The same for two bodies that differ only in their spacing, or in the order of their keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _one_of(**types: str) -> dict[str, Any]:
    """Tells the spec that exactly one of these fields is given."""
    return {"oneOf": [{"required": [name], "properties": {name: {"type": kind}}} for name, kind in types.items()]}


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class BinaryFile(_Request):
    """A file of a task that is no text, or that is executable."""

    base64: str
    executable: bool = False
    mode: int | None = Field(None, ge=0, le=0o777, description="Its exact permissions, in place of `executable`.")


class BroughtTask(_Request):
    """A task that the service has not loaded. It has either `files` or `row`.

    It can name an image or bring a Dockerfile, but cannot name code to import or a file on the service's machine.
    All clients' builds share one queue, and a build stops if all its rollouts are cancelled. Reading the task may take
    50 s and 2 GB of memory. A service without tasks expects terminal tasks, unless it sets `env.kind`.
    """

    model_config = ConfigDict(json_schema_extra=_one_of(files="object", row="object"))

    id: _Name = Field("task", description="For reports. The service adds a hash of the task to it.")
    files: dict[_Name, str | BinaryFile] | None = Field(
        None,
        max_length=MAX_FILES,
        description="A task folder, by relative path: `instruction.md`, `tests/test.sh` and so on. "
        "A path that ends in a slash is an empty folder.",
    )
    row: dict[str, Any] | None = Field(
        None, description="One row of a task file, in any format that needs no other file."
    )
    environment: _Name | None = Field(
        None, description="Which of the service's environments runs it, if it has several."
    )

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.files is None) == (self.row is None):
            raise ValueError("give either files or row")
        if _is_deeper(self.row, _MAX_DEPTH):
            raise ValueError(f"row is nested more than {_MAX_DEPTH} deep")
        return self


def _is_deeper(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_is_deeper(item, limit - 1) for item in items)


class RolloutRequest(_Request):
    """Asks for one group: several episodes of one task. It has either `task_id` or `task`."""

    model_config = ConfigDict(json_schema_extra=_one_of(task_id="string", task="object") | {"examples": [_EXAMPLE]})

    id: RolloutId = Field(
        description="Chosen by the caller. A repeated request with this id runs once, and another body is refused."
    )
    task_id: _Name | None = Field(None, description="One of `GET /v1/tasks`.")
    task: BroughtTask | None = None
    samples: int | None = Field(
        None, ge=1, le=MAX_SAMPLES, description="Episodes. Unset: the service's `grpo.samples_per_prompt`."
    )
    temperature: float | None = Field(None, ge=0, le=2, description="Unset: the service's `rollout.temperature`.")
    client: ClientName | None = Field(
        None, description="A registered client. Unset: the key's own, for which the service's engine samples."
    )

    @model_validator(mode="after")
    def _has_one_task(self) -> Self:
        if (self.task_id is None) == (self.task is None):
            raise ValueError("give either task_id or task")
        return self


class ResultsRequest(_Request):
    """Waits for the first of several rollouts to end."""

    ids: list[RolloutId] = Field(max_length=MAX_IDS)
    wait: float = Field(
        0, ge=0, le=MAX_WAIT, description="Seconds to wait, if none has ended yet. It is cut to half the lease."
    )


class Server(_Request):
    """A client's own vLLM server, which every node of the service must reach. The client updates its weights.

    If it keeps failing for `engine.timeout`, the episode ends as `engine_lost`, with no reward.
    """

    url: str = Field(pattern=r"^https?://[^\s?#@/]+(/[^\s?#]*)?$", max_length=1000)
    model: _Name = Field(description="Whose tokenizer and chat template it has. `serve.models` must allow it.")
    served_name: _Name | None = Field(None, description="What the server calls the model. Unset: `model`.")
    api_key: str | None = Field(
        None, pattern=r"^[!-~]+$", max_length=1000, repr=False, description="For that server. It is never stored."
    )


class Registration(_Request):
    """All that the service knows of a client. Sending it again renews the lease, and tells of new weights.

    Tokens that arrive after the answer carry the new version, even in the middle of a reply. Episodes that start later
    use nothing that the server cached under older weights. A lower version is refused, since it may be a delayed
    request, so to go back to a checkpoint, delete the client first. Another server resets the version.

    After a restart of the service, a client's rollouts wait until it registers again. They are cancelled if it returns
    with an older version.
    """

    server: Server | None = Field(None, description="Unset: the service's own engine samples.")
    version: int = Field(0, ge=0, lt=1 << 31, description="Of the weights that the server has now. Tokens carry it.")
    lease: float | None = Field(None, ge=1, description="In seconds. Unset, and at most: `serve.lease`.")


class ClientState(BaseModel):
    """A registered client."""

    name: str
    version: int
    lease: float = Field(description="Its rollouts are cancelled after so many seconds without a request.")
    unfinished_episodes: int


class Status(StrEnum):
    """Where a rollout stands. The last three are final."""

    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"


class SegmentResult(BaseModel):
    """One unbroken history of tokens. The four lists have the same length."""

    token_ids: list[int]
    loss_mask: list[bool] = Field(description="True for the tokens that were sampled, and are to be trained.")
    logprobs: list[float] = Field(description="At the sampling temperature; 0 where masked.")
    versions: list[int] = Field(description="Of the weights that sampled each token; -1 where masked.")
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    replies: list[ReplySpan]

    def as_segment(self) -> Segment:
        return Segment(
            np.array(self.token_ids, np.int32),
            np.array(self.loss_mask, np.bool_),
            np.array(self.logprobs, np.float32),
            np.array(self.versions, np.int32),
            tuple(self.messages),
            tools=tuple(self.tools),
            replies=tuple(self.replies),
        )


class EpisodeResult(BaseModel):
    """One try at the task."""

    id: str
    group_id: str
    reward: float | None = Field(description="Null if the episode is excluded. It must then not be trained.")
    outcome: Outcome
    blame: Blame
    detail: str
    advantage: float | None = Field(
        description="Within its rollout, by the service's `grpo.advantage`. Null if it must not be trained."
    )
    turn_advantages: list[float] = Field(description="One for each turn, if they differ.")
    reward_parts: dict[str, float]
    turn_rewards: list[float]
    segments: list[SegmentResult]
    turns: list[Turn]
    grader: GraderLog
    truncated: bool
    seconds: float
    deaths: int
    recoveries: int
    restarts: int
    stage_seconds: dict[str, float]

    def as_episode(self, task_id: str) -> Episode:
        return Episode(
            self.id,
            task_id,
            self.group_id,
            self.outcome,
            self.reward,
            reward_parts=self.reward_parts,
            turn_rewards=tuple(self.turn_rewards),
            detail=self.detail,
            segments=tuple(segment.as_segment() for segment in self.segments),
            turns=tuple(self.turns),
            grader=self.grader,
            truncated=self.truncated,
            seconds=self.seconds,
            deaths=self.deaths,
            recoveries=self.recoveries,
            restarts=self.restarts,
            stage_seconds=self.stage_seconds,
        )


class Rollout(BaseModel):
    """A group that was asked for. It has its episodes once its status is final.

    If it was cancelled, its finished episodes keep their rewards, but get no advantages.
    """

    id: str
    task_id: str
    status: Status
    detail: str = Field("", description="Why it waits, was cancelled or failed.")
    episodes: list[EpisodeResult] = []


class Results(BaseModel):
    """Of a `ResultsRequest`. If many have ended, it holds only the first few: ask again for the rest."""

    rollouts: list[Rollout] = Field(description="Those whose status is final.")
    unknown: list[str] = Field(description="The ids that this key has no rollout of.")


class LoadedTask(BaseModel):
    """A task that a request can name."""

    id: str
    environment: str = Field(description="Empty if the service has only one.")


class Tasks(BaseModel):
    """The tasks that the service has loaded."""

    tasks: list[LoadedTask]
    weights: dict[str, float] = Field(description="Of each environment, as the service's config has them.")


class Health(BaseModel):
    """The service is up, and takes requests."""

    status: Literal["ok"] = "ok"


class Code(StrEnum):
    """Why a request was refused. Each has one HTTP status."""

    status: int

    def __new__(cls, value: str, status: int = 400) -> "Code":
        member = str.__new__(cls, value)
        member._value_ = value
        member.status = status
        return member

    MALFORMED = "malformed", 400
    UNAUTHORISED = "unauthorised", 401
    NOT_FOUND = "not_found", 404
    WRONG_METHOD = "wrong_method", 405
    ID_TAKEN = "id_taken", 409
    OLDER_VERSION = "older_version", 409
    NOT_REGISTERED = "not_registered", 409
    TOO_LARGE = "too_large", 413
    INVALID = "invalid", 422
    SERVER_UNREACHABLE = "server_unreachable", 424
    FULL = "full", 429
    UNAVAILABLE = "unavailable", 503


class Refusal(BaseModel):
    """The body of every answer that is no success. With `full` and `unavailable`, `Retry-After` gives a wait."""

    code: Code
    error: str
