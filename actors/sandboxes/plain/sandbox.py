"""The worker's side of a sandbox without an image."""

import socket
from typing import Any

from sandloop.actors.errors import SandboxGoneError
from sandloop.actors.sandboxes.local.base import LocalBackend
from sandloop.actors.sandboxes.local.channel import GraderChannel
from sandloop.actors.sandboxes.local.kept import KeptSandbox
from sandloop.actors.sandboxes.local.network import resolver_settings
from sandloop.actors.sandboxes.plain.command import PYTHON_LINKS
from sandloop.actors.sandboxes.plain.starter import PlainKeeper, PlainStarter
from sandloop.actors.sandboxes.protocol import TESTS_DIR, VERIFIER_DIR, WORKDIR, SandboxSpec

_HOME = "/agent"


class PlainSandbox(KeptSandbox):
    """Runs on the machine's own system folders. `plain/keeper.py` says how."""

    _keeper: PlainKeeper | None = None

    def __init__(self, backend: LocalBackend, spec: SandboxSpec, starter: PlainStarter) -> None:
        super().__init__(backend, spec)
        self._starter = starter

    def _side(self, folders: list[str], grader: bool) -> dict[str, Any]:
        config = self._supervisor_config(WORKDIR, PYTHON_LINKS, {"HOME": _HOME}, grader)
        config["rlimits"]["RLIMIT_NPROC"] = self._backend.settings.processes
        return config | {"folders": folders}

    async def _start_keeper(self, agent: int, held: list[int]) -> None:
        config = {
            "disk": self._disk,
            "own_network": not self._has_machines_network,
            "resolver": resolver_settings(self._has_machines_network) if self._online else "",
            "side": self._side([WORKDIR, _HOME, "/tmp"], grader=False) | self._agents_limits(),
        }
        self._keeper = await self._starter.new_keeper()
        await self._keeper.start(self._label, config, agent, held)

    async def _orders(self) -> socket.socket:
        if self._grader_socket is None and self._keeper and not self._destroying:
            side = self._side([TESTS_DIR, VERIFIER_DIR], grader=True) | {"disk": self._backend.settings.disk}
            config = {"own_network": not self._has_machines_network, "side": side}
            self._grader_socket, theirs = socket.socketpair()
            with theirs:
                await self._keeper.attend(config, theirs.fileno())
        if self._grader_socket is None or self._destroying:
            raise SandboxGoneError()
        return self._grader_socket

    async def _restart_grader(self, grader: GraderChannel) -> None:
        await grader.call("start_anew")
        grader.greet(b"grade\n")
        await grader.call("probe")
