"""What every sandbox backend provides. `tests/actors/sandboxes/test_conformance.py` holds each backend to it.

A call raises `SandboxLostError` when the sandbox cannot be used any more, `SandboxGoneError` if it is known to have
ended, and `MemoryLimitError` or `DiskLimitError` if its own limit ended it. A call to a frozen sandbox may never
return, so the worker puts its own deadline around each.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from sandloop.actors.images.local import LocalImage
from sandloop.actors.images.settings import DEFAULT_DISK
from sandloop.actors.records import Build, File, Need, Task
from sandloop.actors.sandboxes.settings import SandboxSettings

TIMEOUT_EXIT_CODE = 124
MAX_OUTPUT = 1 << 20
MAX_DOWNLOAD = 64 << 20
# A fixed hash seed and no bytecode files help a replay to give the same outputs and files.
COMMAND_VARIABLES = {"TERM": "dumb", "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}

# On a backend with private paths.
WORKDIR = "/workspace"
TESTS_DIR = "/tests"
VERIFIER_DIR = "/logs/verifier"

IMAGE_FOLDER = "SANDLOOP_IMAGE_FOLDER"
"""A grader's variable for the image's own working folder, where there is an image."""
# pytest looks for these above /tests, where the agent could use them to choose which tests run.
PYTEST_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "setup.cfg", "setup.py", "tox.ini", "__init__.py"),
)

Tags = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """What one task asks for. None leaves the choice to the backend's settings."""

    tags: Tags = field(default_factory=dict)
    image: str | None = None
    cpus: float | None = None
    memory: int | None = None
    offline: bool = False
    disk: int | None = None
    user: str | None = None
    """Who runs the agent's commands, as a name or a number. None is the image's user."""
    grader_user: str | None = None
    needs_image_user: bool = False
    """Without this, bubblewrap and a container engine run as root whatever the image's user is."""
    folders: tuple[str, ...] = ()
    """If the agent is not root, those that are missing are made for it."""
    local_image: LocalImage | None = None
    """The image's files, for a backend that takes them from the cache. They stay until the sandbox is destroyed."""
    build: Build | None = None
    """For a backend that builds images by itself. `image` is then only a name for the result."""
    image_disk: int = DEFAULT_DISK
    """`images.disk`, for a backend whose hosts keep copies of images."""


def is_root(user: str) -> bool:
    return user in ("root", "0", "root:root", "0:0")


class Takes(Enum):
    """The form in which a backend with `Need.IMAGE` gets an image, besides a name."""

    NAMES = auto()
    """None. What sandloop builds is pushed to `images.registry`."""
    FILES = auto()
    """Every image comes as `SandboxSpec.local_image`."""
    NAMES_OR_FILES = auto()
    """It pulls by itself. Unless `images.registry` is set, what sandloop builds comes as `SandboxSpec.local_image`."""
    NAMES_OR_BUILDS = auto()
    """It pulls by itself. Unless `images.registry` is set, it also builds by itself, from `SandboxSpec.build`."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a command ended, and what it printed."""

    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    dropped: int = 0
    """Bytes cut from the middle of the streams."""
    seconds: float = field(default=0.0, compare=False)
    """How long the command ran, by the sandbox's own clock. No delay of the service or the worker is in it."""
    left_running: bool = field(default=False, compare=False)
    """Whether it was seen to leave a process behind. Not every backend looks."""

    @property
    def text(self) -> str:
        return (self.stdout + self.stderr).decode(errors="replace")


class Shell(Protocol):
    """Commands and file transfers in a sandbox, as the agent or as the grader. Both start in its work folder."""

    async def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        """Run a bash script with a closed stdin, and return when it ends, whatever it left in the background.

        At the timeout its process group gets SIGVTALRM, at which bash runs its EXIT trap, and is killed a quarter of a
        second later. The exit code is then 124. A stream longer than `max_output` bytes keeps its two ends.
        """

    async def upload(self, files: Mapping[str, File]) -> None:
        """Write files and links, making their folders. Raises `OSError` where a path cannot be written."""

    async def download(self, path: str, *, max_bytes: int = MAX_DOWNLOAD) -> bytes:
        """Raises `OSError` for a file that is missing, not a regular file, or too large."""


def folder_modes(files: Mapping[str, File]) -> list[tuple[str, int]]:
    """The modes that an upload sets last. Inner folders come first, since an outer one's mode may close it."""
    modes = [(path, file.mode) for path, file in files.items() if path.endswith("/") and file.mode is not None]
    return sorted(modes, reverse=True)


class Grader(Shell, Protocol):
    """Sees the agent's files and services. Only in a plain container can the agent's processes see its folders."""

    tests_dir: str
    verifier_dir: str


class Sandbox(Shell, Protocol):
    """A backend's sandbox, as the agent's shell. The supplier renews and destroys it; environments never see it."""

    id: str
    image_folder: str | None
    """The working folder of its image, if it has one."""

    async def grader(self) -> Grader:
        """The sandbox's one grader. Its folders start empty, and it has none of the agent's variables."""

    async def reset_grader(self) -> None:
        """After more work of the agent's: the grader sees all of it, and its folders are empty again."""

    async def probe(self) -> None:
        """Return if the sandbox is alive, even while a command runs."""

    async def renew(self) -> None:
        """Start the lease anew."""

    async def destroy(self) -> None:
        """End every process and remove every file. Quiet if the sandbox is already gone."""


class Listening(Protocol):
    """A sandbox of a backend that provides `Need.LISTENER`."""

    async def listen(self) -> socket.socket:
        """A listening socket on the sandbox's loopback, which it reaches even without a network."""


class Digesting(Protocol):
    """A sandbox of a backend that provides `Need.DIGEST`. Its commands' results also tell `left_running`."""

    async def digest(self, folders: Sequence[str], own_files: Sequence[str], home: str | None, first: bool) -> str:
        """Of the work folder, the home and `folders`, without the patterns `own_files` in the home.

        `first` starts the count of changes. `home` is None for the usual one. It is empty if it cannot be taken.
        """


class Backend(ABC):
    """What makes sandboxes, finds them by their tags, and destroys them. Whoever opens one closes it."""

    name: str
    provides: frozenset[Need] = frozenset()
    takes = Takes.NAMES
    has_users = True
    """Whether commands in an image can run as another user than root."""
    outlives_worker = False
    """Whether its sandboxes survive the process that made them. If so, workers look for strays while they run."""
    addresses: tuple[str, ...] = ()
    """The service's URLs, for `sandloop doctor`."""
    why_no_images: str | None = None
    """What this machine lacks, if the backend would otherwise provide `Need.IMAGE`."""
    why_no_owners: str | None = None
    """What this machine lacks, if all the files and processes in an image have one owner."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings

    @property
    def default_image(self) -> str | None:
        """The name of the image for a task that has none. None if such a task runs without one."""
        return None

    def provides_for(self, task: Task) -> frozenset[Need]:
        """What the sandboxes of this task have."""
        is_left_unbuilt = self.settings.ignore_needs and task.build and not task.image
        return self.provides - {Need.IMAGE} if is_left_unbuilt else self.provides

    async def prepare(self, spec: SandboxSpec) -> None:  # noqa: B027
        """Do the slow work that an image needs once, such as unpacking it, so that no create has to.

        It comes before admission, and raises as `create` does. A create may still come without it.
        """

    @abstractmethod
    async def create(self, spec: SandboxSpec) -> Sandbox:
        """Raises `CreateFailedError`, `ServiceFullError`, or `TaskBrokenError` for an image that does not exist.

        A cancelled create leaves nothing behind.
        """

    @abstractmethod
    async def find(self, tags: Tags) -> dict[str, Tags]:
        """The tags, by id, of the sandboxes that carry all these tags, whoever created them."""

    @abstractmethod
    async def destroy(self, sandbox_id: str) -> None:
        """Quiet if the sandbox is already gone. Like `find` and `renew`, it raises `ServiceError` if it fails."""

    def unlisted(self) -> Mapping[str, str]:
        """The error, by address, for each part of the service that the last `find` could not ask."""
        return {}

    def host_of(self, sandbox_id: str) -> str | None:
        """The machine that runs a sandbox, if that is known and is not the worker's."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Release the connections."""
