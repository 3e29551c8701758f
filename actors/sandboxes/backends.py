"""Chooses a backend, and refuses tasks that it cannot run."""

import asyncio
from collections.abc import Iterable, Mapping

from actors.errors import BadInputError, EpisodeError
from actors.plugins import resolve
from actors.records import Need, Task
from actors.sandboxes.protocol import Backend, SandboxSpec
from actors.sandboxes.settings import BACKENDS, SandboxSettings

_LACKS = {
    Need.IMAGE: "a container image",
    Need.PRIVATE_PATHS: "private paths such as /tests, which bubblewrap gives",
}


async def open_backend(settings: SandboxSettings) -> Backend:
    """A local backend counts as working only once it has really run a command here."""
    if settings.backend != "auto" and settings.backend not in BACKENDS:
        return _construct(settings.backend, settings)
    reasons = []
    for name in BACKENDS if settings.backend == "auto" else [settings.backend]:
        try:
            backend = _construct(name, settings)
            await _try_out(backend)
            return backend
        except (EpisodeError, OSError) as error:
            reasons.append(f"{name}: {error or 'no answer'}")
    raise BadInputError(f"sandbox.backend: {settings.backend} does not work on this machine ({'; '.join(reasons)}).")


def _construct(name: str, settings: SandboxSettings) -> Backend:
    backend: Backend = resolve("sandbox.backend", name, BACKENDS)(settings)
    return backend


async def _try_out(backend: Backend) -> None:
    async with asyncio.timeout(120):
        sandbox = await backend.create(SandboxSpec())
        try:
            result = await sandbox.run("python3 -S -c pass", timeout=60)
        finally:
            await sandbox.destroy()
    if result.exit_code:
        raise OSError(f"python3 does not start in it: {result.text.strip()}")


def refuse_unmet_needs(
    backend: str, provides: frozenset[Need], settings: SandboxSettings, tasks: Iterable[Task]
) -> None:
    if settings.ignore_needs:
        return
    if unfit := [task for task in tasks if task.needs - provides]:
        lacks = " and ".join(_LACKS[need] for need in sorted(unfit[0].needs - provides))
        others = f" ({len(unfit) - 1} more tasks need too much)" if len(unfit) > 1 else ""
        raise BadInputError(
            f"Task {unfit[0].id} needs {lacks}; the {backend} backend cannot give that{others}. "
            "To run such tasks anyway, pass --sandbox.ignore_needs true, and test them first with `sandloop check`."
        )


async def sweep(backend: Backend, tags: Mapping[str, str]) -> list[str]:
    """Destroy every sandbox with these tags, and return their ids."""
    found = await backend.find(tags)
    await asyncio.gather(*map(backend.destroy, found))
    return found
