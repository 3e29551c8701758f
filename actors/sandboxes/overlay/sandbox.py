"""The worker's side of a sandbox on an image."""

import functools
import marshal
import os
import socket
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandloop.actors.errors import SandboxLostError, TaskBrokenError
from sandloop.actors.images.ids import own_ids
from sandloop.actors.images.local import LocalImage
from sandloop.actors.sandboxes.local.base import LocalBackend
from sandloop.actors.sandboxes.local.interpreter import SYSTEM_PATH
from sandloop.actors.sandboxes.local.kept import KeptSandbox
from sandloop.actors.sandboxes.local.network import resolver_settings
from sandloop.actors.sandboxes.overlay.keeper import UNFIT
from sandloop.actors.sandboxes.overlay.starter import OverlayStarter, python_calling
from sandloop.actors.sandboxes.protocol import (
    COMMAND_VARIABLES,
    IMAGE_FOLDER,
    PYTEST_FILES,
    TESTS_DIR,
    VERIFIER_DIR,
    WORKDIR,
    SandboxSpec,
)

if TYPE_CHECKING:
    from sandloop.actors.images.namespaces import IdMap

_HOSTS = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\tsandbox\n"


@functools.cache
def why_no_images() -> str | None:
    """None if this machine can run them."""
    command = python_calling("keeper", f"try_overlay({own_ids()!r})")
    try:
        tried = subprocess.run(command, capture_output=True, text=True, env={}, cwd="/", timeout=60, check=False)
    except subprocess.TimeoutExpired:
        return "mounting an overlay took over a minute"
    if not tried.returncode:
        return None
    return (
        "that takes Linux 6.6 or later and the right to mount an overlay in a user namespace, "
        f"and a trial on this Linux {os.uname().release} failed ({tried.stderr.strip()[-300:]})"
    )


class OverlaySandbox(KeptSandbox):
    """Runs on an overlay of the unpacked `layers`. `overlay/keeper.py` says how.

    The image's variables apply, but its devices and file capabilities do not. Harbor tasks take its user and working
    folder, and other tasks run as root. The agent cannot make namespaces or devices, or open raw sockets. Without ids
    in `/etc/subuid`, it owns every file, and `chown` and `su` have no effect.
    """

    def __init__(
        self, backend: LocalBackend, spec: SandboxSpec, starter: OverlayStarter, ids: "IdMap", layers: list[Path]
    ) -> None:
        super().__init__(backend, spec)
        self._starter = starter
        assert spec.local_image is not None
        self._image: LocalImage = spec.local_image
        self._ids = ids
        self._layers = layers

    def _side(self, user: str | None, variables: dict[str, str], processes: int) -> dict[str, Any]:
        env = {"PATH": SYSTEM_PATH, "HOSTNAME": "sandbox", **self._image.variables, **COMMAND_VARIABLES, **variables}
        usual = self._image.user if self._spec.needs_image_user else None
        return {
            **self._limits(),
            # As in a container, only memory and space that are used count. A sanitizer maps terabytes.
            "rlimits": {"RLIMIT_NPROC": processes, "RLIMIT_CORE": 0},
            "workdir": WORKDIR,
            "env": env,
            "user": user or usual or "0",
        }

    def _config(self) -> dict[str, Any]:
        settings = self._backend.settings
        cache = self._image.unpacked.absolute()
        folder = self.image_folder or "/"
        files = {"/etc/hosts": _HOSTS, "/etc/hostname": "sandbox\n"}
        if self._online:
            files["/etc/resolv.conf"] = resolver_settings(self._has_machines_network)
        return {
            "ids": self._ids,
            "cache": str(cache),
            "layers": [str(layer.relative_to(cache)) for layer in self._layers],
            "shared": sorted(set(settings.share)),
            "disk": self._disk,
            "own_network": not self._has_machines_network,
            "files": files,
            "folders": [WORKDIR, folder, *self._spec.folders],
            "own": [TESTS_DIR, VERIFIER_DIR],
            "unwanted": [f"/{name}" for name in PYTEST_FILES],
            "agent": self._side(self._spec.user, {}, settings.processes) | self._agents_limits(),
            # The agent's processes count against the grader too, and must not leave it none.
            "grader": self._side(self._spec.grader_user, {IMAGE_FOLDER: folder}, 2 * settings.processes),
        }

    async def _start_keeper(self, agent: int, held: list[int]) -> None:
        self._grader_socket, orders = socket.socketpair()
        with orders, open(os.memfd_create("config"), "w+b") as config:
            marshal.dump(self._config(), config)
            config.seek(0)
            self._keeper = self._starter.start(self._label, orders.fileno(), [config.fileno(), agent, *held])

    async def _orders(self) -> socket.socket:
        assert self._grader_socket is not None
        return self._grader_socket

    async def start(self) -> None:
        try:
            await super().start()
            await self.probe()
        except SandboxLostError:
            if self.errors().startswith(UNFIT):
                raise TaskBrokenError(f"the image {self._spec.image} {self.errors().removeprefix(UNFIT)}") from None
            raise
