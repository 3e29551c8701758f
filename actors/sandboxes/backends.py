"""Opens the chosen backend, and checks that it works and can run the tasks."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from sandloop.actors.errors import BadInputError, CredentialsError, EpisodeError, RunError
from sandloop.actors.plugins import require_extra, resolve
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.catalog import AUTO, HOST_NETWORK, entry_for
from sandloop.actors.sandboxes.faults import FaultyBackend
from sandloop.actors.sandboxes.needs import refuse_unmet_needs
from sandloop.actors.sandboxes.protocol import Backend, SandboxSpec, Tags
from sandloop.actors.sandboxes.settings import BACKENDS, LOCAL_BACKENDS, FaultSettings, SandboxSettings

CALL_TIMEOUT = 60.0
_LIST_ATTEMPTS = 3
_TRIAL_ATTEMPTS = 3


def service_variables(backend: str) -> dict[str, str]:
    """What workers on other nodes need of this process's environment."""
    variables = entry_for(backend).variables
    return {name: value for name, value in os.environ.items() if variables.includes(name)}


def _why_exposing(backend: str, settings: SandboxSettings) -> str | None:
    if settings.network is not True or not entry_for(backend).exposes_machine:
        return None
    return (
        f"with a network, {backend} cannot keep sandboxes from the machine's own ports, and through Ray's they can run "
        f'any code on it. Use bubblewrap, or accept that by setting sandbox.network to "{HOST_NETWORK}"'
    )


def refuse_exposing_network(settings: SandboxSettings) -> None:
    why = _why_exposing(settings.backend, settings)
    if why:
        raise BadInputError(f"sandbox.network: {why}.")


async def open_backend(settings: SandboxSettings) -> Backend:
    backend = await _open(settings)
    return backend if settings.faults == FaultSettings() else FaultyBackend(backend)


async def _open(settings: SandboxSettings) -> Backend:
    """A local backend counts as working only once it has really run a command here. A service is not called."""
    refuse_exposing_network(settings)
    entry = entry_for(settings.backend)
    if not entry.local:
        return backend_class(settings.backend)(settings)
    candidates = LOCAL_BACKENDS if settings.backend == AUTO else [settings.backend]
    reasons = []
    for name in candidates:
        why = _why_exposing(name, settings)
        if why:
            reasons.append(why)
            continue
        try:
            backend = backend_class(name)(settings)
            async with AsyncExitStack() as unless_it_works:
                unless_it_works.push_async_callback(backend.close)
                await _try_out(backend)
                unless_it_works.pop_all()
            return backend
        except (EpisodeError, OSError) as error:
            reasons.append(f"{name}: {error or 'no answer'}")
    raise BadInputError(f"sandbox.backend: {settings.backend} does not work on this machine ({'; '.join(reasons)}).")


@asynccontextmanager
async def opened_backend(settings: SandboxSettings) -> AsyncIterator[Backend]:
    backend = await open_backend(settings)
    try:
        yield backend
    finally:
        await backend.close()


def backend_class(name: str) -> type[Backend]:
    """For `auto`, that of its first choice."""
    if name == AUTO:
        name = LOCAL_BACKENDS[0]
    sdk = entry_for(name).sdk
    if sdk:
        require_extra("sandbox.backend", name, sdk)
    found = resolve("sandbox.backend", name, BACKENDS)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise BadInputError(f"sandbox.backend: {name} must be a subclass of HostedBackend.")
    missing = set(found.__abstractmethods__)
    if not hasattr(found, "name"):
        missing.add("name")
    if missing:
        raise BadInputError(f"sandbox.backend: {name} lacks {', '.join(sorted(missing))}.")
    return found


async def _try_out(backend: Backend) -> None:
    """A sandbox that happens to be killed must not end the run, nor make `auto` choose another backend."""
    for _ in range(_TRIAL_ATTEMPTS - 1):
        with suppress(EpisodeError, TimeoutError):
            await _run_a_command(backend)
            return
    await _run_a_command(backend)


async def _run_a_command(backend: Backend) -> None:
    async with asyncio.timeout(120):
        sandbox = await backend.create(SandboxSpec())
        try:
            result = await sandbox.run("python3 -S -c pass", timeout=60)
        finally:
            await sandbox.destroy()
    if result.exit_code:
        raise OSError(f"python3 does not start in it: {result.text.strip()}")


async def check_backend(settings: SandboxSettings, tasks: Iterable[Task]) -> None:
    """Before any work starts: the backend can run these tasks, and its service knows us."""
    async with opened_backend(settings) as backend:
        refuse_unmet_needs(backend.name, backend.provides, settings, tasks)
        if backend.outlives_worker:
            await list_sandboxes(backend, {"app": settings.app, "run": "none"})


async def list_sandboxes(backend: Backend, tags: Tags) -> dict[str, Tags]:
    """`find` for a caller that cannot go on without it, with errors for the user."""
    failures = 0
    while True:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                return await backend.find(tags)
        except CredentialsError as error:
            raise BadInputError(f"{backend.name}: {error}") from None
        except (EpisodeError, OSError) as error:
            failures += 1
            if failures == _LIST_ATTEMPTS:
                why = str(error) or f"no answer in {CALL_TIMEOUT:g} s"
                raise RunError(f"{backend.name}: {why} (`sandloop doctor` tests each step of the way.)") from None
        await asyncio.sleep(failures / 2)
