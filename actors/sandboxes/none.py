"""The backend of environments that run nothing, such as an OpenEnv server's."""

import uuid
from typing import Any, NoReturn

from actors.errors import TaskBrokenError
from actors.records import Need
from actors.sandboxes.protocol import Sandbox, SandboxSpec, Tags
from actors.sandboxes.settings import SandboxSettings


class _Nothing:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:16]

    async def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TaskBrokenError("the environment used its sandbox, but sandbox.backend is none")

    async def _pass(self) -> None:
        """There is nothing to ask, keep or end."""

    run = upload = download = grader = _refuse
    probe = renew = destroy = _pass


class NoBackend:
    name, outlives_worker = "none", False
    provides: frozenset[Need] = frozenset()

    def __init__(self, settings: SandboxSettings) -> None:
        """It has no settings."""

    async def create(self, spec: SandboxSpec) -> Sandbox:
        return _Nothing()

    async def find(self, tags: Tags) -> dict[str, Tags]:
        return {}

    async def destroy(self, sandbox_id: str) -> None:
        """`find` names none."""

    async def close(self) -> None:
        """It holds nothing."""
