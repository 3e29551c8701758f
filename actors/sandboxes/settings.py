"""The `sandbox` section, and a table in it for each service."""

import ipaddress
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sandloop.actors.plugins import check_name
from sandloop.actors.sandboxes.catalog import CATALOG
from sandloop.actors.settings import Delay, Duration, Settings, Size

BACKENDS = {name: entry.path for name, entry in CATALOG.items()}
LOCAL_BACKENDS = tuple(name for name, entry in CATALOG.items() if entry.local)
_LIST_PRICES = ", and ".join(
    f"${entry.list_price.cpu} and ${entry.list_price.gib} on `{name}` ({entry.list_price.seller}'s prices)"
    for name, entry in CATALOG.items()
    if entry.list_price
)


def _a_tag(value: str) -> str:
    """Kubernetes has the strictest rule for a label."""
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", value):
        raise ValueError("should be at most 63 letters, digits and -_. with a letter or digit at each end")
    return value


def _a_network(value: str) -> str:
    try:
        return str(ipaddress.IPv4Network(value, strict=False))
    except ValueError:
        raise ValueError("should be an IPv4 address or network, such as 10.0.0.0/8") from None


def _absolute(path: str) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if path == "/":
        raise ValueError("should not be the whole machine")
    return path


def _docker_hosts(hosts: list[str]) -> list[str]:
    if not all(host.startswith(("unix://", "tcp://", "http://", "https://", "ssh://")) for host in hosts):
        raise ValueError("should each start with unix://, tcp://, https:// or ssh://")
    return list(dict.fromkeys(hosts))


class FaultSettings(Settings):
    """`sandbox.faults`: delays, deaths and a capacity to add to any backend, for a rehearsal."""

    create_latency: Delay = Field(0, description="For testing: a delay that is added to each create.")
    exec_latency: Delay = Field(0, description="For testing: a delay that is added to each command and transfer.")
    mean_life: Delay | None = Field(
        None, description="For testing: sandboxes die at random, after this long on average."
    )
    capacity: int | None = Field(
        None,
        ge=1,
        description="For testing: the service acts as if it were full at this many sandboxes, which are divided among "
        "the workers.",
    )


class OpenSandboxSettings(Settings):
    """`sandbox.opensandbox`: which server to use, and how to reach its sandboxes."""

    domain: str | None = Field(
        None, description="The server. Unset: `OPEN_SANDBOX_DOMAIN`. It is https unless it starts with `http://`."
    )
    allow: list[str] = Field(
        [],
        description="The only hosts that sandboxes may reach, as names, `*.name` or address ranges. The server needs "
        "an egress sidecar.",
    )
    use_server_proxy: bool = Field(
        False,
        description="Reach sandboxes through the server, for workers that cannot reach them directly. An outage of the "
        "server then ends running episodes.",
    )
    adoption_wait: Duration = Field(
        30, description="After a create got no answer, how long its sandbox may take to appear in the server's list."
    )


class ModalSettings(Settings):
    """`sandbox.modal`: where in a Modal workspace the sandboxes go."""

    app: str | None = Field(None, description="The Modal app, which is created if missing. Unset: `sandbox.app`.")
    environment: str | None = Field(
        None, description="The Modal environment. Unset: `MODAL_ENVIRONMENT`, or else that of your Modal profile."
    )
    add_python: str = Field(
        "3.12", description="The version that is added to an image without `python`. Its own `python3` comes first."
    )


class DockerSettings(Settings):
    """`sandbox.docker`: the hosts that run the containers."""

    hosts: Annotated[list[str], AfterValidator(_docker_hosts)] = Field(
        [], description="Docker or Podman endpoints. Unset: `DOCKER_HOST`, else each worker's local socket."
    )
    cooldown: Duration = Field(300, description="About how long a host that failed is passed over.")


class ApptainerSettings(Settings):
    """`sandbox.apptainer`: how a node starts instances."""

    flags: list[str] = Field([], description='More flags for `instance start`, such as `["--memory", "2G"]`.')


class HuggingFaceSettings(Settings):
    """`sandbox.huggingface`: the hardware of each sandbox's job, and who pays for it."""

    flavor: str = Field("cpu-basic", description="The hardware, which sets the CPUs and the memory.")
    namespace: str | None = Field(None, description="The user or organisation that pays. Unset: the token's user.")


class AioSettings(Settings):
    """`sandbox.aio`: the one server that all episodes share."""

    url: str = Field(
        "http://localhost:8080", pattern="^https?://", description="The server. `AIO_API_KEY` is sent as its token."
    )
    dir: str = Field(
        "sandloop", description="Holds the episodes' folders, from the server's home. Not in /tmp, which nono shares."
    )


class SandboxSettings(Settings):
    """The `sandbox` section: which backend makes the sandboxes, their limits, and how fast they are created."""

    backend: Annotated[str, AfterValidator(lambda name: check_name(name, BACKENDS))] = Field(
        "auto",
        description=f"{', '.join(f'`{name}`' for name in BACKENDS)} or `package.module:Name`. "
        "`auto` takes whichever of the first two works. An environment that runs nothing gets `none`.",
    )
    app: Annotated[str, AfterValidator(_a_tag)] = Field(
        "sandloop", description="A tag on every sandbox, by which `sandloop janitor` finds those of many runs."
    )
    image: str = Field(
        "python:3.12-slim",
        min_length=1,
        description="The container image for tasks that name none. On `apptainer`, it may be a SIF file or a folder.",
    )
    image_prefix: str | None = Field(
        None,
        description="A pull-through mirror for Docker Hub. `mirror.example/hub` turns `ubuntu` into "
        "`mirror.example/hub/library/ubuntu`, and leaves names with a registry as they are. The nodes need their own "
        "credentials for the mirror.",
    )
    network: bool | Literal["host"] | None = Field(
        None,
        description="`true` gives sandboxes a network, but not this machine's own ports. `host` lets them reach those "
        "too. Unset: off on your own machines, and a service's default on a service.",
    )
    blocked: list[Annotated[str, AfterValidator(_a_network)]] = Field(
        [], description="IPv4 addresses and networks that `bubblewrap` sandboxes cannot reach under `network = true`."
    )
    cpus: float = Field(1, gt=0, description="CPUs for a sandbox, where the backend limits them.")
    memory: Size = Field(2 << 30, ge=64 << 20, description="Memory for all of a sandbox's processes together.")
    disk: Size = Field(
        1 << 30,
        ge=1 << 20,
        description="Space for a local sandbox's files. Under `bubblewrap`, a task's `storage_mb` can raise it to a "
        "quarter of the machine's memory. A sandbox that uses the extra space ends as `host_disk_full` when under 15% "
        "of that memory is available.",
    )
    processes: int = Field(256, ge=8, description="Processes and threads in a sandbox, where the backend limits them.")
    python: str | None = Field(
        None,
        description="The interpreter or virtual environment behind `python3` in local sandboxes. "
        "Unset: the system's, else the one that runs sandloop.",
    )
    share: list[Annotated[str, AfterValidator(_absolute)]] = Field(
        [],
        description="Files and folders of the node that local sandboxes may read and run, at the same paths. "
        "`bubblewrap` mounts them once, when a worker starts its first sandbox.",
    )
    ignore_needs: bool = Field(
        False,
        description="Run every task as it is, even if the backend lacks what it needs. No task is skipped, no "
        "Dockerfile is built, and `bubblewrap` uses no image.",
    )
    lease: Duration = Field(
        900,
        description="If its run stops renewing a sandbox, for example after a crash, the sandbox ends after this long. "
        "An outage of the service loses nothing if it is shorter than two thirds of this.",
    )
    lifetime: Duration = Field(
        2 * 3600,
        description="A sandbox is destroyed at this age, renewed or not. Its episode is replayed in a new one, without "
        "using up `env.recoveries`. If that fails, or takes a whole lifetime, it is excluded as `sandbox_lost`.",
    )
    create_timeout: Duration = Field(600, description="Deadline for one attempt to create a sandbox.")
    create_retries: int = Field(3, ge=0, description="How many times a failed create is tried again.")
    creates_in_flight: int = Field(
        64,
        ge=1,
        description="How many sandboxes the whole run creates at once, to begin with. The limit halves when the "
        "service is overloaded, and grows while creates succeed.",
    )
    max_creates_in_flight: int = Field(512, ge=1, description="The most that `creates_in_flight` may grow to.")
    probe_timeout: Duration = Field(
        10,
        description="When a command has run for 3 s, sandloop checks that its sandbox still answers, and repeats that "
        "at least this often. A sandbox that does not answer for this long counts as lost. On a saturated machine "
        "it gets up to 12 times as long.",
    )
    budget_usd: float | None = Field(
        None,
        gt=0,
        description="A run or service stops when its sandboxes have cost this much, over all its resumes. Each counts "
        "from its request to its destroy, or to the end of its lease if the destroy failed. One that died early still "
        "counts, so `sandloop cost` can show less.",
    )
    usd_per_hour: float | None = Field(
        None,
        ge=0,
        description="What one sandbox costs an hour. Unset: a guess from list prices. A CPU-hour and a GiB-hour cost "
        f"{_LIST_PRICES}.",
    )
    options: dict[str, Any] = Field({}, description="Settings for a backend of your own.")
    faults: FaultSettings = FaultSettings()
    opensandbox: OpenSandboxSettings = OpenSandboxSettings()
    modal: ModalSettings = ModalSettings()
    docker: DockerSettings = DockerSettings()
    apptainer: ApptainerSettings = ApptainerSettings()
    huggingface: HuggingFaceSettings = HuggingFaceSettings()
    aio: AioSettings = AioSettings()
