"""A supervisor's digest notices the same changes as the script's, in which `find` and `md5sum` do the work."""

import asyncio

import pytest

from sandloop.actors.recovery.digests import BySandbox, ByScript
from sandloop.actors.recovery.replay import Command
from sandloop.actors.sandboxes.backends import opened_backend
from sandloop.actors.sandboxes.protocol import CommandResult, SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from tests.support.services.fixtures import ON_AN_IMAGE, on

SET_UP = (
    "mkdir -p /srv/app/old r/.git/{refs/heads,objects} ~/state /opt; ln -s /srv/app /app; echo 1 | tee /app/old/{a,b}"
)
# Each is a command, and whether the digest must differ after it.
CHANGES = [
    ("true", False),
    ("echo 1 > new", True),
    ("echo 2 > new", True),
    ("echo 2 > new", False),
    ("touch -r /app/old/a /tmp/t; echo 2 > /app/old/a; touch -r /tmp/t /app/old/a", True),
    ("rm /app/old/b", True),
    ("chmod 600 new", True),
    ("mv new $'odd\\n\\377 name'", True),
    ("ln -s /etc link", True),
    ("ln -sfn /usr link", True),
    ("mkfifo pipe", True),
    ("echo 1 > ~/.data", True),
    ("echo 1 > run.log", True),
    ("echo 2 > run.log", False),
    ("mkdir __pycache__ ~/.cache; echo 1 > __pycache__/m", False),
    ("echo 1 | tee r/.git/index r/.git/objects/x", False),
    ("echo 1 > r/.git/refs/heads/main", True),
    ("echo 1 > r/.git/HEAD", True),
    ("echo 1 > ~/state/session-1", False),
    ("echo 1 > ~/state/other", True),
    ("echo 1 > /tmp/elsewhere", False),
    ("mkdir -p /opt/c/envs/e/lib/python3.9/site-packages", True),
    ("mkdir /opt/c/envs/e/lib/python3.9/site-packages/tool", True),
    ("mkdir /opt/c/envs/e/lib/python3.9/site-packages/{__pycache__,tool/inner}", False),
    ("rm /app; mkdir /dev/shm/app; ln -s /dev/shm/app /app", True),
    ("echo 1 > /app/in-a-mount", True),
]


@pytest.fixture
async def sandbox(service):
    async with opened_backend(SandboxSettings(**service.settings)) as backend:
        sandbox = await backend.create(SandboxSpec())
        assert (await sandbox.run(SET_UP, timeout=30)).exit_code == 0
        yield sandbox
        await sandbox.destroy()


@on("bubblewrap", ON_AN_IMAGE)
@pytest.mark.parametrize("way", [ByScript, BySandbox])
async def test_a_digest_differs_after_just_the_changes_that_count(sandbox, way):
    digests = way(["/app"])
    before = await digests.take(sandbox, True, ["state/session-*"], {})
    seen = []
    for command, _ in CHANGES:
        assert (await sandbox.run(command, timeout=30)).exit_code == 0, command
        after = await digests.take(sandbox, False, ["state/session-*"], {})
        assert after, command
        seen.append((command, after != before))
        before = after
    assert seen == CHANGES


@on("bubblewrap")
@pytest.mark.parametrize("way", [ByScript, BySandbox])
async def test_a_command_sees_the_same_shell_in_a_batch_as_by_itself(sandbox, way):
    digests = way([])
    command = Command("echo $SHLVL $- $0; env | sort; ulimit -a; trap; echo 1 > ~/a", 30, {"HOME": "/srv"}, 1 << 16)
    alone, digest = await digests.run(sandbox, command, first=True)
    assert await digests.run_batch(sandbox, [command], 30, first=False) == ([alone], digest)


@on("bubblewrap", ON_AN_IMAGE)
async def test_a_removed_file_of_the_image_or_the_set_up_is_noticed(sandbox, backend_name):
    folder = "/etc" if backend_name == ON_AN_IMAGE else "/app/old"
    before = await sandbox.digest([folder], [], None, True)
    await sandbox.run(f"rm -f {folder}/{{passwd,a}}", timeout=30)
    assert await sandbox.digest([folder], [], None, False) not in ("", before)


@on("bubblewrap")
async def test_a_tree_too_deep_has_no_digest_and_costs_no_descriptors(sandbox):
    before = await sandbox.digest([], [], None, True)
    await sandbox.run("mkdir -p $(printf 'd/%.0s' {1..300})", timeout=30)
    count = "ls /proc/1/fd | wc -l"
    descriptors = await sandbox.run(count, timeout=30)
    assert await sandbox.digest([], [], None, False) == ""
    await sandbox.run("rm -r d", timeout=30)
    assert await sandbox.digest([], [], None, False) == before
    assert await sandbox.run(count, timeout=30) == descriptors


@on("bubblewrap")
async def test_a_home_behind_endless_links_does_not_end_the_sandbox(sandbox):
    chain = "import os; [os.symlink(f'/tmp/{n + 1}', f'/tmp/{n}') for n in range(1100)]"
    await sandbox.run(f'python3 -c "{chain}"; rm -r ~; ln -s /tmp/0 ~', timeout=30)
    await sandbox.digest([], [], None, True)
    assert (await sandbox.run("echo here", timeout=30)).text == "here\n"


@on("bubblewrap")
async def test_a_sandbox_answers_while_it_digests_more_than_it_can(sandbox):
    await sandbox.digest([], [], None, True)
    await sandbox.run("truncate -s 100M {1..2000}", timeout=120)
    digesting = asyncio.create_task(sandbox.digest([], [], None, False))
    await asyncio.sleep(0)
    assert (await sandbox.run("echo here", timeout=30)).text == "here\n"
    assert not digesting.done()
    assert await digesting == ""


@on("bubblewrap")
async def test_the_script_has_no_digest_once_its_stamp_is_gone(sandbox):
    command = Command("rm ~/.sandloop-start", 30, {}, 4096)
    assert await ByScript([]).run(sandbox, command, first=True) == (CommandResult(0), "")
