"""The `images` section."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from sandloop.actors.settings import Duration, Settings, Size

DEFAULT_DISK = 100 << 30
_TAR = re.compile(r"^[/.~]|\.(tar(\.\w+)?|tgz|txz|tbz2?)$")
_NAME = re.compile(r"[A-Za-z0-9][\w.:@/-]*")
_REGISTRY = re.compile(r"(https?://)?(localhost|[\w-]+(\.[\w-]+)+|[\w-]+(?=:))(:\d+)?(/[a-z0-9]+([._-]+[a-z0-9]+)*)*")


def _folder(path: str) -> str:
    if not path:
        raise ValueError("should name a folder")
    # With `~`, each node finds its own home.
    return path if path.startswith("~") else os.path.abspath(path)


def _replacements(table: dict[str, str]) -> dict[str, str]:
    """From here on, a tar file is told from an image's name by its leading slash."""
    checked = {}
    for pattern, replacement in table.items():
        if _TAR.search(replacement):
            checked[pattern] = os.path.abspath(os.path.expanduser(replacement))
        elif _NAME.fullmatch(replacement):
            checked[pattern] = replacement
        else:
            raise ValueError(f"should give an image's name or a tar file for {pattern}")
    return checked


def _a_registry(address: str) -> str:
    address = address.rstrip("/")
    if not _REGISTRY.fullmatch(address):
        raise ValueError("should be a registry's host, with any path in lower case, such as registry.example.com/team")
    return address


class ImageSettings(Settings):
    """The `images` section: how the images of tasks are built, and where they are kept."""

    substitute: Annotated[dict[str, str], AfterValidator(_replacements)] = Field(
        {},
        description="A table that replaces images, also in `sandbox.image`, `FROM` and `COPY --from`. A key is an "
        "image's name or a pattern such as `*`. Its value is another image, or a tar of a root file system, which may "
        "be compressed with gzip, bzip2 or xz and sets no variable but `PATH`.",
    )
    registry: Annotated[str, AfterValidator(_a_registry)] | None = Field(
        None,
        description="The registry to which builds are pushed, as `host/path`, under the name "
        "`host/path/sandloop:KEY`. Every backend then pulls them from there by digest, and an image that is already "
        "there is not rebuilt. It uses https unless it starts with `http://`.",
    )
    cache_dir: Annotated[str, AfterValidator(_folder)] = Field(
        "~/.cache/sandloop/images",
        description="The folder in which each node keeps its images, the builder's state and the logs of builds.",
    )
    disk: Size = Field(
        DEFAULT_DISK,
        description="The most disk space for that folder, and for sandloop's images on a Docker host. Each layer "
        "counts both packed and unpacked, and cached build steps take up to a third. An image that a sandbox is using "
        "is never removed.",
    )
    parallel: int = Field(4, ge=1, description="How many builds a node runs at once. It runs as many pulls.")
    build_timeout: Duration | None = Field(
        None, description="The time limit of one build. Unset: the task's own, or else an hour."
    )
    host_network: bool = Field(
        False,
        description="Let the steps of a Dockerfile reach this machine's ports and link-local addresses, as for a "
        "proxy that runs on it.",
    )
