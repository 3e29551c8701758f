"""What local sandboxes keep from the agent, and hold it to."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from sandloop.actors.errors import BadInputError, CreateFailedError, DiskLimitError, MemoryLimitError
from sandloop.actors.records import File
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from sandloop.actors.sandboxes.plain import starter
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from tests.conftest import ROOT
from tests.support.processes import eventually, processes_of_sandboxes, running, signal_sandboxes, unique_sleep

only_bubblewrap = pytest.mark.parametrize("backend_name", ["bubblewrap"], indirect=True)
only_nono = pytest.mark.parametrize("backend_name", ["nono"], indirect=True)

OWNER = """
import asyncio, sys
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings

async def main(backend, mark, *commands):
    sandbox = await (await open_backend(SandboxSettings(backend=backend))).create(SandboxSpec({"run": mark}))
    try:
        for command in commands:
            shell = await sandbox.grader() if command.startswith("#grader") else sandbox
            print((await shell.run(command, timeout=900)).text, end="", flush=True)
    finally:
        await sandbox.destroy()

asyncio.run(main(*sys.argv[1:]))
"""


def connect(family, address):
    return f'python3 -c "import socket; socket.socket(socket.{family}).connect({address!r})"'


async def test_there_is_no_network_unless_asked_for(create):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = connect("AF_INET", server.getsockname())
        assert (await (await create()).run(command, timeout=30)).exit_code == 1
        assert (await (await create(network="host")).run(command, timeout=30)).exit_code == 0
        assert (await (await create(SandboxSpec(offline=True), network="host")).run(command, timeout=30)).exit_code == 1


async def test_the_machines_unix_sockets_are_out_of_reach(sandbox):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/service")
        server.listen()
        for name in (folder, path):
            os.chmod(name, 0o777)
        assert subprocess.run(connect("AF_UNIX", path), shell=True, check=False).returncode == 0
        assert (await sandbox.run(connect("AF_UNIX", path), timeout=30)).exit_code == 1


@pytest.mark.parametrize("system_python", [True, False])
async def test_neither_the_users_home_nor_their_secrets_are_visible(create, monkeypatch, own_python, system_python):
    monkeypatch.setenv("SERVICE_API_KEY", "hunter2")
    with tempfile.NamedTemporaryFile("w", dir=Path.home()) as file:
        print("hunter2", file=file, flush=True)
        os.chmod(file.name, 0o666)
        sandbox = await create(python=None if system_python else str(own_python))
        result = await sandbox.run(f"env; cat {file.name} /proc/*/environ; echo changed > {file.name}", timeout=30)
        assert "PATH=" in result.text and "hunter2" not in result.text
        assert Path(file.name).read_text() == "hunter2\n"


async def test_a_virtual_environment_brings_its_packages(create):
    sandbox = await create(python=sys.prefix)
    assert (await sandbox.run("python3 -c 'import numpy; print(numpy.ones(3).sum())'", timeout=60)).text == "3.0\n"


async def test_one_process_cannot_allocate_past_the_limit(create):
    result = await (await create(memory="128MB")).run("python3 -c 'bytearray(300 << 20)'", timeout=30)
    assert "MemoryError" in result.text


async def test_processes_that_together_pass_the_memory_limit_end_the_sandbox(create):
    sandbox = await create(memory="128MB")
    hog = "python3 -c 'import time; x = b\"x\" * (70 << 20); time.sleep(60)'"
    with pytest.raises(MemoryLimitError):
        await sandbox.run(f"{hog} & {hog} & {hog}", timeout=60)


async def test_the_number_of_processes_is_limited(create, backend_name):
    if backend_name == "nono" and os.geteuid():
        pytest.skip("nono limits processes only when started by root")
    sandbox = await create(processes=16)
    threads = "import _thread, time\nfor n in range(40): _thread.start_new_thread(time.sleep, (9,)); print(n)"
    result = await sandbox.run(f"python3 -c '{threads}'", timeout=30)
    assert 8 < len(result.stdout.split()) < 16 and "can't start new thread" in result.text


@only_bubblewrap
async def test_a_full_sandbox_refuses_writes_and_can_still_be_graded(create):
    sandbox = await create(disk="4MB")
    result = await sandbox.run("for f in a /tmp/b; do head -c 3000000 /dev/zero > $f; done", timeout=30)
    assert "No space left" in result.text
    grader = await sandbox.grader()
    await grader.upload({"/tests/test.sh": File(b"wc -c < a")})
    assert (await grader.run("bash /tests/test.sh", timeout=30)).text == "3000000\n"


@only_nono
async def test_files_past_the_disk_limit_end_a_nono_sandbox_and_are_removed(create):
    sandbox = await create(disk="4MB")
    folder = Path((await sandbox.run("mkdir -p locked/in; chmod 0 locked; pwd", timeout=30)).text.strip())
    with pytest.raises(DiskLimitError):
        await sandbox.run("for f in a b; do head -c 3000000 /dev/zero > $f; done", timeout=30)
    await sandbox.destroy()
    assert not folder.parent.exists()


@only_bubblewrap
async def test_the_agent_cannot_end_or_break_its_supervisor(sandbox):
    namespace = (await sandbox.run("readlink /proc/self/ns/pid", timeout=30)).text.strip()
    assert namespace.startswith("pid:") and namespace != os.readlink("/proc/self/ns/pid")
    await sandbox.run("kill -9 -1; kill -9 1; kill -STOP 1; kill -INT 1; echo junk > /proc/1/fd/0", timeout=30)
    assert (await sandbox.run("test -w /proc/sys/kernel/core_pattern || echo alive", timeout=30)).text == "alive\n"


@only_bubblewrap
async def test_the_grader_reaches_the_agents_service_but_not_its_planted_programs(sandbox, tmp_path):
    (tmp_path / "private").write_text("private")
    await sandbox.run(
        f"ln -s {tmp_path} /link; mkdir /data; echo served > /data/page;"
        "python3 -m http.server 8123 -d /data -b 127.0.0.1 &"
        f"until {connect('AF_INET', ('127.0.0.1', 8123))}; do sleep 0.1; done;"
        "mkdir -p /tests; echo 1 > /tests/planted",
        timeout=60,
    )
    fetch = "python3 -c \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:8123/page').read())\""
    result = await (await sandbox.grader()).run(f"{fetch}; cat /data/page /link/private; ls /tests", timeout=30)
    assert result.stdout == b"b'served\\n'\nserved\n"


async def test_a_sandbox_dies_with_its_owner(backend_name):
    mark, sleep = uuid.uuid4().hex, unique_sleep()
    command = [sys.executable, "-c", OWNER, backend_name, mark, f"pwd; setsid {sleep} &", f"#grader\n{sleep}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:
        try:
            await eventually(lambda: len(running(sleep)) == 2)
        finally:
            owner.kill()
        folder = Path(owner.stdout.readline().strip())
    await eventually(lambda: not running(sleep) and not processes_of_sandboxes(mark))
    assert backend_name == "bubblewrap" or not folder.parent.exists()


async def test_a_frozen_sandbox_dies_with_its_owner(bubblewrap):
    mark, sleep = uuid.uuid4().hex, unique_sleep()
    with subprocess.Popen([sys.executable, "-c", OWNER, "bubblewrap", mark, sleep]) as owner:
        try:
            await eventually(lambda: running(sleep))
            signal_sandboxes(mark, signal.SIGSTOP)
        finally:
            owner.kill()
    await eventually(lambda: not running(sleep) and not processes_of_sandboxes(mark))


@only_bubblewrap
async def test_sandboxes_are_made_again_after_their_server_is_killed(backend):
    first = await backend.create(SandboxSpec())
    processes_of_sandboxes(first.id)[0].parent().kill()
    await first.wait_closed()
    await eventually(lambda: not processes_of_sandboxes(first.id))
    await first.destroy()
    second = await backend.create(SandboxSpec())
    assert (await second.run("echo here", timeout=30)).text == "here\n"
    await second.destroy()


@only_bubblewrap
async def test_a_shared_file_that_is_replaced_reaches_new_sandboxes_and_ends_no_old_one(open_with, tmp_path):
    shared = tmp_path / "shared"
    shared.write_text("old")
    backend = await open_with(share=[str(shared), "/etc/resolv.conf"])
    old = await backend.create(SandboxSpec())
    old_server = processes_of_sandboxes(old.id)[0].parent()
    (tmp_path / "next").write_text("new")
    (tmp_path / "next").rename(shared)
    new = await backend.create(SandboxSpec())
    assert [(await one.run(f"cat {shared}", timeout=30)).text for one in (old, new)] == ["old", "new"]
    await asyncio.gather(old.destroy(), new.destroy())
    await (await backend.create(SandboxSpec())).destroy()
    assert not old_server.is_running()


@only_bubblewrap
async def test_a_backend_that_is_closed_amid_creates_leaves_no_process(backend):
    first = await backend.create(SandboxSpec())
    server = processes_of_sandboxes(first.id)[0].parent()
    others = set(psutil.Process().children()) - {server.parent()}
    creates = asyncio.gather(*(backend.create(SandboxSpec()) for _ in range(20)), return_exceptions=True)
    await asyncio.sleep(0)
    await backend.close()
    made = [one for one in await creates if not isinstance(one, CreateFailedError)]
    await asyncio.gather(*(one.destroy() for one in (first, *made)))
    assert len(made) < 20 and not server.is_running()
    assert set(psutil.Process().children()) <= others


@only_bubblewrap
async def test_a_worker_that_stalls_during_a_create_keeps_its_sandboxes(backend, monkeypatch):
    monkeypatch.setattr(starter, "_WAIT", 0.02)
    first = await backend.create(SandboxSpec())
    wait = starter.wait_until_readable

    async def stall_once(descriptor):
        monkeypatch.setattr(starter, "wait_until_readable", wait)
        time.sleep(1.5)
        await wait(descriptor)

    monkeypatch.setattr(starter, "wait_until_readable", stall_once)
    for sandbox in (await backend.create(SandboxSpec()), first):
        assert (await sandbox.run("echo here", timeout=30)).text == "here\n"
        await sandbox.destroy()


@only_bubblewrap
async def test_sandboxes_of_one_server_share_nothing_that_they_can_change(backend):
    one, other = [await backend.create(SandboxSpec()) for _ in range(2)]
    everywhere = "/ /tmp /dev /dev/shm /etc /.sandloop /.sandloop/bin /usr"
    await one.run(f"for folder in {everywhere}; do touch $folder/mark; done; sleep 99 </dev/ptmx &", timeout=30)
    assert (await one.run("ls /dev/pts /dev/shm", timeout=30)).text.split()[1::3] == ["0", "mark"]
    look = f"find {everywhere} /dev/pts -maxdepth 1 -name mark -o -name 0; ls -d /proc/[0-9]* | wc -l"
    own = "readlink /proc/self/ns/{ipc,mnt,pid,user}"
    shells = [one, other, await other.grader()]
    for shell in shells[1:]:
        assert int((await shell.run(look, timeout=30)).text) <= 4
    namespaces = [name for shell in shells for name in (await shell.run(own, timeout=30)).text.split()]
    assert len(set(namespaces)) == 12
    for shell in shells:
        status = (await shell.run("grep -E 'Cap(Eff|Bnd)|NoNewPrivs' /proc/self/status", timeout=30)).text
        assert [int(word, 16) for word in status.split()[1::2]] == [0, 0, 1]
        assert (await shell.run("ls /proc/self/fd", timeout=30)).text.split() == ["0", "1", "2", "3"]
    await asyncio.gather(one.destroy(), other.destroy())


@only_bubblewrap
async def test_a_start_up_file_of_bash_is_under_the_limits_too(create):
    sandbox = await create(processes=50, memory="128MB")
    await sandbox.run("echo 'ulimit -Hu; ulimit -Hd' > /tmp/start", timeout=30)
    assert (await sandbox.run("bash /tmp/start", timeout=30)).text == "50\n131072\n"
    assert (await sandbox.run("true", timeout=30, env={"BASH_ENV": "/tmp/start"})).text == "50\n131072\n"


@only_bubblewrap
async def test_a_command_line_that_only_looks_like_a_label_is_not_listed(backend, create):
    sandbox, sleep = await create(SandboxSpec(tags := {"run": uuid.uuid4().hex})), unique_sleep()
    label = {"backend": "bubblewrap", "id": "0" * 16, "tags": tags}
    fakes = [[], {"backend": "bubblewrap"}, label | {"tags": 1}, label | {"id": "x/../y"}]
    for fake in fakes:
        await sandbox.run(f"bash -c '{sleep}; :' 'sandloop-sandbox={json.dumps(fake)}' &", timeout=30)
    await eventually(lambda: len(running(sleep)) == len(fakes))
    assert list(await backend.find(tags)) == [sandbox.id]


def altered_machine(python_prefix, *mounts):
    """A command prefix: this machine, with every folder above that Python and this project open to all users."""
    needed = [python_prefix, Path(sys.prefix), ROOT]
    closed = {folder for path in needed for folder in (path, *path.parents)[1:] if not folder.stat().st_mode & 1}
    prefix = ["bwrap", "--dev-bind", "/", "/"]
    prefix += [word for folder in sorted(closed) for word in ("--tmpfs", str(folder))]
    prefix += [word for path in needed for word in ("--dir", str(path), "--bind", str(path), str(path))]
    return [*prefix, *mounts]


@pytest.mark.parametrize("user", [0, 54321])
@pytest.mark.parametrize("system_python", [True, False])
def test_python_runs_for_root_and_ordinary_users_with_or_without_a_system_python(
    root_user, backend_name, own_python, user, system_python
):
    system, own_prefix = os.path.realpath("/usr/bin/python3"), own_python.parents[1]
    hide = [] if system_python else ["--ro-bind", "/dev/null", system]
    prefix = ["bwrap", "--dev-bind", "/", "/", *hide]
    if user:
        prefix = [
            *altered_machine(own_prefix, *hide),
            "setpriv",
            f"--reuid={user}",
            f"--regid={user}",
            "--clear-groups",
        ]
    which = "python -c 'import json, sqlite3, sys; print(sys.base_prefix)'"
    commands = [f"{which} > prefix", f"#grader\ncat prefix; {which}"]
    prefix += ["prlimit", "--cpu=10"]  # It needs under a second, whoever runs it.
    prefix += ["env", f"PYTHONPATH={ROOT}:{sysconfig.get_path('purelib')}"]
    done = subprocess.run(
        [*prefix, own_python, "-c", OWNER, backend_name, "", *commands], capture_output=True, text=True, check=False
    )
    assert done.stdout.split() == ["/usr" if system_python else str(own_prefix)] * 2, done.stderr


def test_a_full_disk_on_the_host_is_not_the_agents_doing(root_user, nono, tmp_path):
    small = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--size",
        str(4 << 20),
        "--tmpfs",
        tmp_path,
        "--setenv",
        "TMPDIR",
        tmp_path,
    ]
    command = [*small, sys.executable, "-c", OWNER, nono, "", "head -c 5000000 /dev/zero > file"]
    assert "HostDiskFullError" in subprocess.run(command, capture_output=True, text=True, check=False).stderr


async def test_auto_prefers_bubblewrap_and_falls_back_to_nono(bubblewrap, nono, monkeypatch, tmp_path):
    assert (await open_backend(SandboxSettings())).name == "bubblewrap"
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission to create namespaces' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert (await open_backend(SandboxSettings())).name == "nono"
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BadInputError, match="bwrap is not installed"):
        await open_backend(SandboxSettings(backend="bubblewrap"))


async def test_auto_stays_with_bubblewrap_when_its_first_sandbox_is_killed(bubblewrap, monkeypatch):
    async def create_and_kill(backend, spec):
        monkeypatch.undo()
        sandbox = await backend.create(spec)
        await backend.destroy(sandbox.id)
        return sandbox

    monkeypatch.setattr(Bubblewrap, "create", create_and_kill)
    assert (await open_backend(SandboxSettings())).name == "bubblewrap"


async def test_many_sandboxes_cost_no_threads_and_leave_no_descriptors(backend):
    descriptors, threads = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))
    sandboxes = await asyncio.gather(*(backend.create(SandboxSpec()) for _ in range(40)))
    try:
        results = await asyncio.gather(*(box.run(f"echo {n}", timeout=60) for n, box in enumerate(sandboxes)))
        assert [int(result.text) for result in results] == list(range(40))
        assert len(os.listdir("/proc/self/task")) < threads + 10
    finally:
        await asyncio.gather(*(sandbox.destroy() for sandbox in sandboxes))
    assert len(os.listdir("/proc/self/fd")) < descriptors + 10
