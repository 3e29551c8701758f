import pytest

from actors.sandboxes.backends import open_backend
from actors.sandboxes.protocol import SandboxSpec
from actors.sandboxes.settings import SandboxSettings


@pytest.fixture
async def create(backend_name):
    made = []

    async def create(spec=None, **settings):
        backend = await open_backend(SandboxSettings(backend=backend_name, **settings))
        made.append(await backend.create(spec or SandboxSpec()))
        return made[-1]

    yield create
    for sandbox in made:
        await sandbox.destroy()


@pytest.fixture
async def sandbox(create):
    return await create()


@pytest.fixture
async def backend(backend_name):
    return await open_backend(SandboxSettings(backend=backend_name))
