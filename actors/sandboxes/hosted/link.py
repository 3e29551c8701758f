"""The little that a service must do for one sandbox, and where in it commands run."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandloop.actors.sandboxes.hosted import scripts
from sandloop.actors.sandboxes.hosted.identity import Identity


@dataclass(frozen=True)
class Side:
    """Where and how the agent's commands, or the grader's, are run."""

    workdir: str
    prefix: tuple[str, ...] = ()
    """A command line that runs the rest of its arguments, such as one that confines them."""
    env: Mapping[str, str] = field(default_factory=dict)
    is_root: bool = True
    """Whether it is the user as whom the link runs scripts."""


@dataclass(frozen=True)
class Layout:
    """Where things are in one sandbox, as its backend found or arranged them when it was new."""

    agent: Side
    grader: Side
    tests_dir: str
    verifier_dir: str
    clear: str
    """A script that gives the grader empty folders."""
    has_python: bool = True
    identity: Identity | None = None
    """None where the link itself checks that each call reaches the same sandbox."""


class Link(ABC):
    """The connection to one sandbox of a service. It raises the SDK's own errors, which the backend translates.

    A subclass sets `id` to the sandbox's id, and writes `execute`. The other methods are optional.
    """

    id: str
    image_user: str | None = None
    """The image's `USER`, if the service has started the container as root in its place."""

    @abstractmethod
    async def execute(self, script: bytes) -> str:
        """Run a bash script of any size, with no timeout, and return what it printed.

        Line ends and stderr may be lost. Calls may overlap.
        """

    async def write(self, path: str, data: bytes) -> bool:
        """Store a piece of a large upload in /tmp, where commands can read it. False: there is no way but a script."""
        return False

    async def renew(self) -> None:
        """Renew the lease. The default runs a command, which suits a service with an idle timeout."""
        await self.execute(b":")

    async def ran_out_of_memory(self) -> bool:
        """Whether the sandbox's own limit on memory killed a command. It is asked after a command was killed."""
        return False

    async def close(self) -> None:  # noqa: B027
        """Release the connections."""


class PipedLink(Link):
    """For a service that can feed a command's stdin."""

    @abstractmethod
    async def pipe(self, argv: list[str], stdin: bytes) -> str:
        """Returns the command's stdout."""

    async def execute(self, script: bytes) -> str:
        return await self.pipe(scripts.reading_stdin(script), script)

    async def write(self, path: str, data: bytes) -> bool:
        text = base64.b64encode(data)
        await self.pipe(scripts.storing_stdin(path, len(text)), text)
        return True
