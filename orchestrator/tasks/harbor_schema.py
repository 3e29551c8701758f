"""Every key of Harbor's `task.toml`, schema 1.4. A test holds these tables to Harbor's own models."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from sandloop.actors.errors import BadInputError
from sandloop.actors.settings import Size
from sandloop.orchestrator.tasks.text import parse_toml
from sandloop.orchestrator.tasks.wrong_values import wrong_value

MAIN_SERVICE = "main"


def _as_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


def _without_dot_dot(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError("must not contain `..`")
    if not path.strip("/."):
        raise ValueError("must not be the whole file system")
    return path


def _as_artifact(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


Variables = dict[str, str | bool | int | float]
_Keyword = Annotated[str, BeforeValidator(_as_keyword)]
_User = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class _Table(BaseModel):
    """Like Harbor, it lets unknown keys pass. They are kept, so that the user can be told of them."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key.lower(): value for key, value in values.items() if key.lower() not in values or key == key.lower()}

    def unknown_keys(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for name in type(self).model_fields:
            value = getattr(self, name)
            for table in value if isinstance(value, list) else [value]:
                if isinstance(table, _Table):
                    yield from (f"{name}.{key}" for key in table.unknown_keys())


class Networked(_Table):
    """A table that can say which network its commands have."""

    network_mode: Annotated[Literal["public", "no-network", "allowlist"], BeforeValidator(_as_keyword)] | None = None
    allowed_hosts: list[str] | None = None


class HealthcheckTable(_Table):
    """`[environment.healthcheck]`, or that of a step."""

    command: str
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: NonNegativeInt = 3


class EnvironmentTable(Networked):
    """`[environment]`, or that of a separate verifier."""

    docker_image: str = ""
    build_timeout_sec: PositiveFloat | None = None
    os: _Keyword = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    workdir: str = ""
    env: Variables = {}
    healthcheck: HealthcheckTable | None = None
    gpus: NonNegativeInt = 0
    gpu_types: list[str] = []
    tpu: dict[str, Any] | None = None
    mcp_servers: list[dict[str, Any]] = []
    skills_dir: str = ""
    # Older spellings, which Harbor still reads.
    allow_internet: bool | None = None
    memory: Size | None = None
    storage: Size | None = None

    @property
    def network(self) -> str:
        return self.network_mode or ("no-network" if self.allow_internet is False else "public")

    @property
    def memory_bytes(self) -> int | None:
        return self.memory_mb << 20 if self.memory_mb else self.memory

    @property
    def storage_bytes(self) -> int | None:
        return self.storage_mb << 20 if self.storage_mb else self.storage


class AgentTable(Networked):
    """`[agent]`, or that of a step."""

    timeout_sec: PositiveFloat | None = None
    user: _User | None = None


class CollectTable(_Table):
    """One `[[verifier.collect]]`."""

    command: str
    service: str = MAIN_SERVICE
    timeout_sec: PositiveFloat = 60
    user: _User | None = None


class VerifierTable(Networked):
    """`[verifier]`, or that of a step."""

    timeout_sec: PositiveFloat | None = None
    env: Variables = {}
    user: _User | None = None
    environment_mode: Annotated[Literal["shared", "separate"], BeforeValidator(_as_keyword)] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = []

    @model_validator(mode="after")
    def _shared_has_no_environment(self) -> "VerifierTable":
        if self.environment_mode == "shared" and self.environment:
            raise ValueError('environment_mode is "shared", so it cannot have an environment of its own')
        return self

    @property
    def mode(self) -> str | None:
        return self.environment_mode or ("separate" if self.environment else None)


class ArtifactTable(_Table):
    """One entry of `artifacts`. `destination` only names Harbor's copy on the host."""

    source: Annotated[str, Field(min_length=1), AfterValidator(_without_dot_dot)]
    destination: str | None = None
    exclude: list[str] = []
    service: str = MAIN_SERVICE


_Artifacts = list[Annotated[ArtifactTable, BeforeValidator(_as_artifact)]]


class StepTable(_Table):
    """One `[[steps]]`."""

    name: str = Field(min_length=1)
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    min_reward: float | dict[str, float] | None = None
    healthcheck: HealthcheckTable | None = None
    artifacts: _Artifacts = []


class SolutionTable(_Table):
    """`[solution]`."""

    env: Variables = {}


class TaskFile(_Table):
    """The whole file."""

    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    environment: EnvironmentTable = EnvironmentTable()
    solution: SolutionTable = SolutionTable()
    steps: list[StepTable] = []
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], BeforeValidator(_as_keyword)] = "mean"
    artifacts: _Artifacts = []
    metadata: dict[str, Any] = {}
    # These describe the task, and have no bearing on how it runs.
    schema_version: Any = None
    version: Any = None
    task: Any = None
    source: Any = None

    @field_validator("steps")
    @classmethod
    def _each_has_its_own_name(cls, steps: list[StepTable]) -> list[StepTable]:
        names = [step.name for step in steps]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two steps are named {name}")
        return steps

    def is_separate(self, step: StepTable | None) -> bool:
        """Whether the tests run in a sandbox of their own."""
        own_mode = step.verifier.mode if step else None
        return (own_mode or self.verifier.mode) == "separate"

    def verifier_environment(self, step: StepTable | None) -> EnvironmentTable:
        own = step.verifier.environment if step else None
        return own or self.verifier.environment or self.environment


def read_task_file(data: bytes, where: str) -> TaskFile:
    try:
        return TaskFile.model_validate(parse_toml(data, where))
    except ValidationError as error:
        first = error.errors()[0]
        # Where a key may have several types, pydantic's path ends with the first that it tried.
        key = ".".join(str(part) for part in first["loc"] if part not in ("str", "float"))
        raise BadInputError(f"{where}: {key}: {wrong_value(first, first['input'])}") from None
