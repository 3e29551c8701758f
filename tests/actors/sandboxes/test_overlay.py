"""bubblewrap on an image. The last tests run the others again as ordinary users."""

import asyncio
import gzip
import hashlib
import io
import re
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import psutil
import pytest

from sandloop.actors.errors import HostDiskFullError, MemoryLimitError, TaskBrokenError
from sandloop.actors.images import unpacking
from sandloop.actors.images.ids import own_ids, why_one_id
from sandloop.actors.records import File
from sandloop.actors.sandboxes.local import kept
from sandloop.actors.sandboxes.protocol import IMAGE_FOLDER, SandboxSpec
from tests.conftest import ROOT
from tests.support.episodes import Rig
from tests.support.ordinary_user import ordinary_user
from tests.support.processes import eventually, processes_of_sandboxes, running, unique_sleep
from tests.support.services.fixtures import ON_AN_IMAGE, settings_of
from tests.support.services.on_an_image import image_of
from tests.support.tasks import SUBMIT, fenced, terminal_task

pytestmark = pytest.mark.parametrize("backend_name", [ON_AN_IMAGE])
ACCOUNTS = {
    "etc/passwd": b"root:x:0:0::/root:/bin/bash\nann:x:1000:1000::/home/ann:/bin/bash\n",
    "etc/group": b"root:x:0:\nann:x:1000:\nstaff:x:50:ann\n",
}


def entry(name, data=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    info.size = len(data)
    info.mode = 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def folder(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **fields)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind=kind, linkname=target)


def packed(entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), 1, mtime=0)


def programs(*names):
    """This machine's, with the libraries that the base lacks."""
    paths = [shutil.which(name, path="/usr/bin:/bin") for name in names]
    needed = subprocess.run(["ldd", *paths], capture_output=True, text=True, check=True).stdout
    libraries = sorted(set(re.findall(r"(/\S+) \(0x", needed)))
    return [entry(path, Path(path).read_bytes()) for path in paths + libraries]


def users():
    return [*(entry(path, text) for path, text in ACCOUNTS.items()), folder("home/ann", uid=1000, gid=1000)]


@pytest.fixture
def image(service, tmp_path):
    """Makes an image of the base and some more layers, each a list of entries or a file's bytes."""

    def image(*layers, **config):
        files = []
        for layer in layers:
            data = layer if isinstance(layer, bytes) else packed(layer)
            files.append(tmp_path / hashlib.sha256(data).hexdigest())
            files[-1].write_bytes(data)
        return image_of(service.cache, service.base_layer, *files, **config)

    return image


@pytest.fixture
def all_ids():
    if why_one_id(own_ids()):
        pytest.skip(why_one_id(own_ids()))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def said(shell, command):
    result = await shell.run(command, timeout=60)
    assert not result.exit_code, result.text
    return result.text


LOWER = [
    *(
        entry(f"data/{name}", name.encode())
        for name in ("kept", "gone", "tree/a", "hidden/old", "to-folder", "to-file/x")
    ),
    link("data/way", "/data/tree"),
]
UPPER = [
    entry("data/.wh.gone"),
    entry("data/hidden/before"),
    entry("data/hidden/.wh..wh..opq"),
    entry("data/hidden/after"),
    folder("data/to-folder"),
    entry("data/to-file"),
    entry("data/way/b"),
    link("data/twin", "data/kept", tarfile.LNKTYPE),
    entry("data/pipe", kind=tarfile.FIFOTYPE),
]
STACKED = """\
hidden d, hidden/after f, hidden/before f, kept f, pipe p, to-file f, to-folder d, tree d, tree/a f, tree/b f, twin f, \
way l, """


@pytest.mark.parametrize("layers_between", [0, 400], ids=["stacked", "flattened"])
async def test_later_layers_replace_hide_and_link_to_what_is_below(create, image, layers_between):
    sandbox = await create(SandboxSpec(local_image=image(LOWER, *[[]] * layers_between, UPPER)))
    listing = await said(sandbox, r"find /data -mindepth 1 -printf '%P %y\n' | LC_ALL=C sort")
    assert listing.replace("\n", ", ") == STACKED
    assert await said(sandbox, "[[ /data/twin -ef /data/kept ]] && cat /data/twin") == "kept"


async def test_owners_modes_and_times_hold(create, image, all_ids):
    layer = [
        entry("data/setuid", mode=0o4751, uid=1000, gid=50, mtime=1000),
        folder("data/shared", mode=0o3775, gid=50, mtime=2000),
        folder("data/closed", mode=0, uid=33, mtime=3000),
        entry("data/closed/inside", mode=0o400, uid=33, gid=33, mtime=4000),
    ]
    sandbox = await create(SandboxSpec(local_image=image(layer)))
    listing = await said(sandbox, r"find /data -mindepth 1 -printf '%P %m %U:%G %Ts\n' | LC_ALL=C sort")
    assert listing.splitlines() == [
        "closed 0 33:0 3000",
        "closed/inside 400 33:33 4000",
        "setuid 4751 1000:50 1000",
        "shared 3775 0:50 2000",
    ]


async def test_no_name_or_link_in_a_layer_leads_out_of_the_image(create, image, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    outside.chmod(0o777)
    (outside / "mine").write_text("mine")
    up = "../" * 20
    layer = [
        entry(f"{outside}/absolute"),
        entry(f"{up}{outside}/dots"),
        link("absolute", str(outside)),
        link("relative", f"{up}{outside}"),
        entry("absolute/through"),
    ]
    above = [entry("relative/mine", b"theirs"), entry("absolute/.wh.mine"), entry("relative/.wh...")]
    sandbox = await create(SandboxSpec(local_image=image(layer, above[:2])))
    assert await said(sandbox, f"ls {outside}") == "absolute\ndots\nmine\nthrough\n"
    await create(SandboxSpec(local_image=image(layer, above[2:])))
    with pytest.raises(TaskBrokenError, match="not a sound tar"):
        await create(SandboxSpec(local_image=image([link("stolen", f"{up}{outside}/mine", tarfile.LNKTYPE)])))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"mine": "mine"}


@pytest.mark.parametrize(
    ("layer", "fields", "message"),
    [
        (packed([entry("large", bytes(range(256)) * 4000)])[:-200], {}, "not a sound tar"),
        (b"<html>Not found</html>" * 100, {}, "not a sound tar"),
        ([entry("usr/bin/.wh.bash")], {}, "has no bash"),
        ([], {"user": "bob"}, "has no user bob"),
        ([], {"grader_user": "root:wheel"}, "has no group wheel"),
    ],
    ids=["cut short", "no tar", "no bash", "no user", "no group"],
)
async def test_an_unfit_image_is_the_tasks_fault(create, image, layer, fields, message):
    with pytest.raises(TaskBrokenError, match=message):
        await create(SandboxSpec(local_image=image(layer), **fields))


async def test_an_image_is_unpacked_once_and_can_be_removed(open_with, image):
    made = image([entry(uuid.uuid4().hex), folder("closed", mode=0, uid=33), entry("closed/file", uid=33)])
    backends = [await open_with(), await open_with()]
    await asyncio.gather(*(backend.prepare(SandboxSpec(local_image=made)) for backend in backends * 8))
    top = made.unpacked / made.layers[-1].digest
    assert len(list(top.iterdir())) == 1 and unpacking.unpacked_layers(made, own_ids())
    unpacking.remove_unpacked(top)
    assert not top.exists() and not unpacking.unpacked_layers(made, own_ids())


async def test_an_image_needs_no_python_and_keeps_its_variables_folder_and_user(create, image):
    without_python = [entry("usr/bin/.wh.python3"), entry(f"usr/lib/.wh.{Path('/usr/bin/python3').resolve().name}")]
    made = image(users() + without_python, variables={"PATH": "/usr/bin", "A": "b c"}, workdir="/new/work", user="ann")
    assert await said(await create(SandboxSpec(local_image=made)), "id -un") == "root\n"
    sandbox = await create(SandboxSpec(local_image=made, needs_image_user=True))
    command = 'echo "$(type -P python3)$PATH $A $HOME $(id -un)"; touch /new/work/made'
    assert await said(sandbox, command) == "/usr/bin b c /home/ann ann\n"
    assert await said(await sandbox.grader(), f'id -un; ls "${IMAGE_FOLDER}"') == "ann\nmade\n"


async def test_the_agent_and_the_grader_each_have_their_users_rights(create, image, all_ids):
    as_root = entry("usr/bin/id-as-root", Path("/usr/bin/id").read_bytes(), mode=0o4755)
    made = image([*users(), as_root, entry("secret", b"root's\n", mode=0o600)])
    sandbox = await create(SandboxSpec(local_image=made, user="ann", grader_user="root"))
    assert await said(sandbox, "id -G; id-as-root -u; echo mine > ~/file") == "1000 50\n0\n"
    assert (await sandbox.run("cat /secret || touch /usr/bin/new", timeout=60)).text.count("Permission denied") == 2
    assert await said(await sandbox.grader(), "cat /secret; find /home/ann/file -printf %u") == "root's\nann"

    sandbox = await create(SandboxSpec(local_image=made, grader_user="ann"))
    grader = await sandbox.grader()
    await grader.upload({"/tests/a": File(b"a"), "/own/tests/b": File(b"b")})
    command = "cat /tests/a /own/tests/b; id -un; echo 1 > /logs/verifier/reward.txt; ! cat /secret 2>/dev/null"
    assert await said(grader, command) == "abann\n"


async def test_the_agent_can_install_a_debian_package(create, image):
    if not shutil.which("dpkg-deb"):
        pytest.skip("needs Debian's dpkg")
    layer = programs("dpkg", "dpkg-deb", "dpkg-split", "diff", "chown")
    layer += [entry(f"usr/sbin/{name}", b"#!/bin/sh\n") for name in ("ldconfig", "start-stop-daemon")]
    layer += [entry(str(table), table.read_bytes()) for table in Path("/usr/share/dpkg").glob("*table")]
    sandbox = await create(SandboxSpec(local_image=image([*layer, *users(), folder("var/lib/dpkg")])))
    control = b"Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: me\nDescription: greets\n"
    files = {
        "greet/DEBIAN/control": File(control),
        "greet/DEBIAN/postinst": File(b"#!/bin/sh\nchown ann /usr/bin/greet\n", True),
        "greet/usr/bin/greet": File(b"#!/bin/sh\necho hello\n", True),
    }
    await sandbox.upload(files)
    await said(sandbox, "dpkg-deb --build greet && dpkg --install greet.deb")
    assert await said(await sandbox.grader(), "greet") == "hello\n"


async def test_what_one_sandbox_changes_reaches_its_tests_and_no_other_sandbox(create, image):
    spec = SandboxSpec(local_image=image(LOWER))
    first = await create(spec)
    await said(first, "rm -r /data/tree; mkdir /data/tree; echo changed | tee /data/kept /etc/new /top /usr/bin/new")
    look = "cat /data/kept /etc/new /top /usr/bin/new 2>/dev/null; ls /data/tree"
    assert await said(await first.grader(), look) == "changed\n" * 4
    assert await said(await create(spec), look) == "kepta\n"


async def test_the_tests_can_do_with_the_agents_files_and_processes_what_they_could_in_a_container(sandbox):
    sleep = unique_sleep()
    server = "mkfifo /run/ask /run/answer; while read -r path < /run/ask; do cat $path > /run/answer; done"
    await said(sandbox, f"mkdir -p /output/old /app; {sleep} & echo $! > /app/pid; ({server}) &")
    await said(sandbox, "until [[ -p /run/answer ]]; do sleep 0.01; done")
    grader = await sandbox.grader()
    await said(grader, "rm -r /output && mv /app /moved && ln /moved/pid /tmp/pid")
    assert await said(grader, "mkdir /new; echo hi > /new/file; echo /new/file > /run/ask; cat /run/answer") == "hi\n"
    assert await said(grader, r"tr '\0' ' ' < /proc/$(</tmp/pid)/cmdline; kill $(</tmp/pid)") == f"{sleep} "
    await eventually(lambda: not running(sleep))


async def test_a_process_that_the_agent_left_can_neither_see_nor_move_the_graders_folders(create, image):
    sandbox = await create(SandboxSpec(local_image=image(programs("unshare"))))
    sleep = unique_sleep()
    await said(sandbox, "mkdir /elsewhere; ln -s /elsewhere /logs; mkdir /tests; touch /tests/planted /conftest.py")
    grader = await sandbox.grader()
    await grader.upload({"/tests/a": File(b"hidden"), "/secret/tests/b": File(b"hidden")})
    await said(grader, f"echo hidden > /logs/verifier/c; {sleep} &")
    await eventually(lambda: running(sleep))
    attempts = f"""
        grep -rs hidden /tests /secret /logs /elsewhere /proc/*/root/tests
        grep -as {sleep[-8:-1]}[0-9] /proc/[0-9]*/cmdline
        for path in /tests /secret /logs/verifier /logs; do mv $path /moved || rm -rf $path; done 2>/dev/null
        echo 1 | tee /logs/verifier/reward.txt /secret/reward.txt > /dev/null
        unshare --user true 2>&1 | grep -q 'unshare failed'"""
    assert await said(sandbox, attempts) == ""
    found = await said(grader, "find /tests /secret /logs -type f; [[ ! -e /conftest.py ]]")
    assert found.split() == ["/tests/a", "/secret/tests/b", "/logs/verifier/c"]
    await said(sandbox, "touch /pytest.ini")
    await grader.upload({"/next-step/tests/a": File(b"")})
    await said(grader, "[[ ! -e /pytest.ini ]]")


async def test_a_task_gets_the_disk_that_it_asks_for_and_can_be_graded_when_that_is_full(create):
    sandbox = await create(SandboxSpec(disk=4 << 20), disk="1MB")
    await said(sandbox, "head -c 3000000 /dev/zero > /usr/a")
    fill = "head -c 3000000 /dev/zero > /tmp/b; n=0; while : > /tmp/$((n++)); do :; done"
    assert (await sandbox.run(fill, timeout=60)).text.count("No space left") == 2
    assert await said(await sandbox.grader(), "wc -c < /usr/a > /tmp/size; cat /tmp/size") == "3000000\n"


async def test_a_sandbox_with_more_files_than_the_run_allows_is_ended_when_the_machine_runs_short(create, monkeypatch):
    monkeypatch.setattr(kept, "SHORT_OF_MEMORY", 1.0)
    sandbox = await create(SandboxSpec(disk=16 << 20), disk="4MB")
    await said(sandbox, "head -c 3000000 /dev/zero > /a; sleep 0.6")
    with pytest.raises(HostDiskFullError):
        await sandbox.run("head -c 3000000 /dev/zero > /b; sleep 60", timeout=60)


async def test_only_memory_that_is_used_counts(create):
    sandbox = await create(memory="128MB")
    await said(sandbox, "python3 -c 'import mmap; mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)'")
    with pytest.raises(MemoryLimitError):
        await sandbox.run("python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(60)'", timeout=60)


async def test_an_episode_is_replayed_when_its_sandbox_dies(service):
    sleep = unique_sleep()
    commands = ["printf 4 > /usr/local-answer", f"timeout 1 {sleep}; echo 2 >> /usr/local-answer", SUBMIT]
    rig = Rig(service.settings["backend"], [fenced(command) for command in commands], sandbox=settings_of(service))
    grade = 'grep -qx 42 /usr/local-answer && echo 1 > "$SANDLOOP_VERIFIER/reward.txt"'
    playing = asyncio.create_task(rig.run(terminal_task(grade)))
    await eventually(lambda: running(sleep), every=0.01)
    processes_of_sandboxes(rig.run_id)[0].kill()
    episode = await playing
    assert (episode.reward, episode.deaths, episode.recoveries, episode.restarts) == (1, 1, 1, 0)


OWNER = """
import asyncio, sys
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings

async def main(settings, mark, sleep):
    backend = await open_backend(SandboxSettings.model_validate_json(settings))
    sandbox = await backend.create(SandboxSpec({"run": mark}))
    await sandbox.run(f"setsid {sleep} &", timeout=900)
    await (await sandbox.grader()).run(sleep, timeout=900)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_nothing_is_left_when_the_owner_is_killed(backend, service):
    mark = uuid.uuid4().hex
    sleep = unique_sleep()
    with subprocess.Popen([sys.executable, "-c", OWNER, backend.settings.model_dump_json(), mark, sleep]) as owner:
        try:
            await eventually(lambda: len(running(sleep)) == 2)
            processes = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    await eventually(lambda: not any(map(is_alive, processes)))
    assert len(processes) >= 5 and str(service.cache) not in Path("/proc/self/mounts").read_text()


async def test_sandboxes_outlive_the_process_that_starts_them_and_it_is_replaced(backend):
    before = set(psutil.Process().children())
    first = await backend.create(SandboxSpec())
    (server,) = set(psutil.Process().children()) - before - set(processes_of_sandboxes(first.id))
    server.kill()
    await eventually(lambda: not is_alive(server))
    for sandbox in (first, await backend.create(SandboxSpec())):
        assert await said(await sandbox.grader(), "echo alive") == "alive\n"
        await sandbox.destroy()
    await backend.close()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("subordinate_ids", [True, False])
def test_all_of_that_holds_for_an_ordinary_user(root_user, backend_name, subordinate_ids):
    if not shutil.which("newuidmap"):
        pytest.skip("newuidmap is not installed (apt install uidmap)")
    chosen = "not ordinary_user" if subordinate_ids else "no_python or debian or neither_see or out_of_the_image"
    with ordinary_user(subordinate_ids) as (prefix, home):
        command = [*prefix, "CI=true", sys.executable, "-m", "pytest", "-n0", "-p", "no:cacheprovider", "-k", chosen]
        command += ["-m", "not exhaustive", "-c", ROOT / "pyproject.toml", __file__]
        done = subprocess.run(command, capture_output=True, text=True, cwd=home, timeout=600, check=False)
    assert not done.returncode, done.stdout + done.stderr
