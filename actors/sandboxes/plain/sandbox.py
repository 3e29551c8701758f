"""The worker's side of a sandbox without an image."""

from typing import Any

from sandloop.actors.sandboxes.local.base import LocalBackend
from sandloop.actors.sandboxes.local.channel import GraderChannel
from sandloop.actors.sandboxes.local.kept import Keeper, KeptSandbox
from sandloop.actors.sandboxes.local.network import resolver_settings
from sandloop.actors.sandboxes.plain.starter import PYTHON_LINKS, PlainStarter
from sandloop.actors.sandboxes.protocol import TESTS_DIR, VERIFIER_DIR, WORKDIR, SandboxSpec

_HOME = "/agent"


class PlainSandbox(KeptSandbox):
    """Runs on the machine's own system folders. `plain/keeper.py` says how."""

    def __init__(self, backend: LocalBackend, spec: SandboxSpec, starter: PlainStarter) -> None:
        super().__init__(backend, spec)
        self._starter = starter

    def _side(self, folders: list[str], grader: bool) -> dict[str, Any]:
        config = self._supervisor_config(WORKDIR, PYTHON_LINKS, {"HOME": _HOME}, grader)
        config["rlimits"]["RLIMIT_NPROC"] = self._backend.settings.processes
        return config | {"folders": folders}

    async def _start_keeper(self, stdin: int, agent: int, held: list[int]) -> Keeper:
        config = {
            "disk": self._disk,
            "own_network": not self._has_machines_network,
            "resolver": resolver_settings(self._has_machines_network) if self._online else "",
            "agent": self._side([WORKDIR, _HOME, "/tmp"], grader=False) | self._agents_limits(),
            "grader": self._side([TESTS_DIR, VERIFIER_DIR], grader=True) | {"disk": self._backend.settings.disk},
        }
        return await self._starter.start(self._label, config, stdin, [agent, *held])

    async def _restart_grader(self, grader: GraderChannel) -> None:
        await grader.call("start_anew")
        grader.greet(b"grade\n")
        await grader.call("probe")
