"""The manual's example of a user's own backend, on a service that runs commands in namespaces."""

import itertools
import shutil
import sys
import uuid
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sandloop.actors.errors import BadInputError, CreateFailedError, SandboxLostError, ServiceFullError
from sandloop.actors.records import File, Outcome
from sandloop.actors.sandboxes.backends import open_backend, opened_backend
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from tests.conftest import ROOT
from tests.support.episodes import Rig
from tests.support.services.box import Box, BoxService
from tests.support.tasks import SUBMIT, fenced, terminal_task


class QuotaError(Exception):
    pass


class Acme(BoxService):
    full = False

    async def create(self, image, labels, idle_timeout, network):
        if self.full:
            raise QuotaError("no room")
        name = uuid.uuid4().hex
        self.boxes[name] = await Box(labels).start()
        return name

    async def run(self, name, argv, stdin):
        return (await self.boxes[name].run(argv, stdin))[1].decode()

    async def list(self, labels):
        return {name: box.tags for name, box in self.boxes.items() if box.alive}

    async def delete(self, name, missing_ok):
        await self.boxes[name].kill()


@pytest.fixture
async def acme(root_user, tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs/examples/acme_backend.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    service = Acme()
    monkeypatch.setitem(sys.modules, "acme", SimpleNamespace(sandboxes=service, QuotaError=QuotaError))
    yield service
    sys.modules.pop("acme_backend", None)
    await service.kill_all()


async def test_the_manuals_backend_runs_an_episode_and_leaves_nothing(acme):
    rig = Rig("acme_backend:Acme", [fenced("cat; cat seed > answer"), fenced(SUBMIT)])
    episode = await rig.run(terminal_task(files={"seeds/seed": "42\n"}))
    assert (episode.reward, episode.outcome) == (1, Outcome.SUBMITTED)
    assert len(acme.boxes) == 1 and not acme.remains(rig.run_id)


async def test_the_manuals_backend_tells_a_full_service_from_a_failure(acme):
    acme.full = True
    async with opened_backend(SandboxSettings(backend="acme_backend:Acme")) as backend:
        with pytest.raises(ServiceFullError, match="no room"):
            await backend.create(SandboxSpec())


async def test_a_failed_create_is_cleaned_up_even_if_the_first_list_fails(acme):
    async def fail_once(labels):
        del acme.list
        raise OSError("busy")

    acme.list, acme.run = fail_once, AsyncMock(side_effect=OSError("reset"))
    async with opened_backend(SandboxSettings(backend="acme_backend:Acme")) as backend:
        with pytest.raises(CreateFailedError, match="reset"):
            await backend.create(SandboxSpec({"run": "ours"}))
    assert len(acme.boxes) == 1 and not acme.remains("ours")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("json:dumps", "must be a subclass of HostedBackend"),
        ("sandloop.actors.sandboxes.hosted.backend:HostedBackend", "lacks list_tagged, name, remove, start"),
    ],
)
async def test_a_class_that_is_no_backend_is_refused_with_what_it_lacks(name, said):
    with pytest.raises(BadInputError, match=f"sandbox.backend: {name} {said}"):
        await open_backend(SandboxSettings(backend=name))


@pytest.mark.parametrize("has_run", [True, False], ids=["after a command", "before any"])
async def test_no_call_takes_a_blank_container_for_the_sandbox_that_it_replaced(acme, has_run):
    async with opened_backend(SandboxSettings(backend="acme_backend:Acme")) as backend:
        sandbox = await backend.create(SandboxSpec())
        if has_run:
            await sandbox.run("true", timeout=30)
        grader = await sandbox.grader()
        await acme.boxes[sandbox.id].kill()
        acme.boxes[sandbox.id] = blank = await Box().start()
        calls = [
            lambda shell: shell.run("touch /ran", timeout=30),
            lambda shell: shell.upload({"/ran": File(b"")}),
            lambda shell: shell.download("/bin/sh"),
            lambda _: sandbox.probe(),
        ]
        for shell, call in itertools.product((sandbox, grader), calls):
            with pytest.raises(SandboxLostError, match="replaced"):
                await call(shell)
    assert (await blank.run(["test", "-e", "/ran"]))[0]


async def test_a_service_that_gives_each_call_its_own_processes_loses_a_sandbox_only_with_its_files(acme):
    async def run_apart(name, argv, stdin):
        apart = ["unshare", "--pid", "--fork", "--mount-proc"]
        return (await acme.boxes[name].run([*apart, *argv], stdin))[1].decode()

    acme.run = run_apart
    async with opened_backend(SandboxSettings(backend="acme_backend:Acme")) as backend:
        sandbox = await backend.create(SandboxSpec())
        for _ in range(3):
            assert (await sandbox.run("sleep 0.02; echo same", timeout=30)).text == "same\n"
        await acme.boxes[sandbox.id].kill()
        acme.boxes[sandbox.id] = await Box().start()
        with pytest.raises(SandboxLostError, match="replaced"):
            await sandbox.probe()
