"""What the `Sandbox` protocol promises. Every backend passes all of it."""

import asyncio
import contextlib
import signal
import time
import uuid

import pytest
import pytest_asyncio

from sandloop.actors.errors import SandboxGoneError, SandboxLostError, ServiceError
from sandloop.actors.records import File
from sandloop.actors.sandboxes.backends import opened_backend
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import BACKENDS, LOCAL_BACKENDS, SandboxSettings
from tests.support.processes import eventually, running, signal_all, unique_sleep
from tests.support.services.fixtures import HOSTED, ON_AN_IMAGE, serving, settings_of

EVERY_BYTE = bytes(range(256)) + b"\r\n\n\r"
EVERY_BACKEND = [*(name for name in BACKENDS if name != "none"), ON_AN_IMAGE]


@pytest.fixture(params=EVERY_BACKEND)
def backend_name(request):
    return request.param


@pytest.mark.asyncio(loop_scope="class")
class TestCommandsAndFiles:
    """These share a sandbox, as an episode's turns do."""

    @pytest.fixture(scope="class", params=EVERY_BACKEND)
    @staticmethod
    def service(request):
        with serving(request, request.param) as service:
            yield service

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @staticmethod
    async def sandbox(service):
        async with opened_backend(SandboxSettings(**service.settings)) as backend:
            yield (sandbox := await backend.create(SandboxSpec()))
            await sandbox.destroy()

    async def test_output_is_byte_exact_and_the_streams_stay_apart(self, sandbox):
        await sandbox.upload({"bytes": File(EVERY_BYTE)})
        result = await sandbox.run("cat bytes; printf 'no newline' >/dev/stderr; exit 7", timeout=30)
        assert (result.exit_code, result.stdout, result.stderr, result.timed_out) == (
            7,
            EVERY_BYTE,
            b"no newline",
            False,
        )

    async def test_stdin_is_closed(self, sandbox):
        result = await sandbox.run("cat; read line; echo $?", timeout=30)
        assert (result.stdout, result.timed_out) == (b"1\n", False)

    async def test_variables_arrive_as_text_and_only_for_that_command(self, sandbox):
        value = "$(touch pwned) 'a' \"b\"\n;"
        assert (await sandbox.run('printf %s "$V"; ls pwned 2>/dev/null', timeout=30, env={"V": value})).text == value
        assert (await sandbox.run('printf %s "$V"', timeout=30)).text == ""

    async def test_a_command_may_be_longer_than_an_argument(self, sandbox):
        assert (await sandbox.run(f"x={'a' * 500_000}; echo ${{#x}}", timeout=30)).text == "500000\n"

    async def test_a_background_child_neither_holds_the_call_nor_dies_of_its_output(self, sandbox):
        child = "until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero && touch wrote; sleep 900"
        result = await sandbox.run(f"({child}) & echo back", timeout=60)
        assert (result.stdout, result.timed_out) == (b"back\n", False)
        later = await sandbox.run("touch go; until [ -e wrote ]; do sleep 0.05; done", timeout=30)
        assert (later.exit_code, later.stdout) == (0, b"")

    async def test_a_timeout_kills_the_process_group_and_spares_the_sandbox(self, sandbox):
        earlier, child = unique_sleep(), unique_sleep()
        await sandbox.run(f"{earlier} &", timeout=30)
        result = await sandbox.run(f"trap '' TERM; echo started; {child} & {child}", timeout=1)
        assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"started\n")
        await eventually(lambda: not running(child))
        assert running(earlier)

    async def test_a_command_is_timed_in_the_sandbox(self, sandbox):
        began = time.monotonic()
        result = await sandbox.run("sleep 0.3", timeout=30)
        assert 0.2 <= result.seconds <= time.monotonic() - began

    async def test_a_command_that_exits_with_124_did_not_time_out(self, sandbox):
        assert not (await sandbox.run("exit 124", timeout=30)).timed_out

    async def test_huge_output_keeps_its_ends(self, sandbox):
        result = await sandbox.run("printf head; head -c 200000000 /dev/zero; printf tail", timeout=120, max_output=10)
        assert (result.stdout, result.dropped) == (b"head\0\0tail", 200_000_000 - 2)

    async def test_files_go_up_and_come_down_unchanged(self, sandbox):
        large, awkward = EVERY_BYTE * 20_000, "a dir/$(x) 'ü'"
        await sandbox.upload({awkward: File(large), "run.sh": File(b"echo ran", executable=True), "empty/": File(b"")})
        assert await sandbox.download(awkward) == large
        assert (await sandbox.run("./run.sh; ls -d empty/", timeout=30)).text == "ran\nempty/\n"

    async def test_an_upload_keeps_the_modes_of_files_and_folders_and_makes_links(self, sandbox):
        modes = {"m/": 0o555, "m/in/": 0o1777, "m/in/key": 0o600, "m/all": 0o666, "m/tool": 0o4711, "m/none/": 0o700}
        links = {"m/near": "in/key", "m/folder": "in", "new/gone": "/no/such " + "x" * 200}
        files = {path: File(b"", link=target) for path, target in links.items()}
        await sandbox.upload(files | {path: File(b"k", mode=mode) for path, mode in modes.items()})
        listing = "find m new ! -type l -printf '%p=%m\\n' -o -printf '%p=%l\\n'; cat m/near m/folder/key >&2"
        result = await sandbox.run(listing, timeout=30)
        expected = {path.rstrip("/"): f"{mode:o}" for path, mode in modes.items()} | links | {"new": "755"}
        assert dict(line.split("=") for line in result.stdout.decode().splitlines()) == expected
        assert result.stderr == b"kk"

    async def test_bad_transfers_raise_oserror_and_do_not_hang(self, sandbox):
        await sandbox.run("mkfifo pipe; echo 1234 > five", timeout=30)
        with pytest.raises(FileNotFoundError):
            await sandbox.download("missing")
        with pytest.raises(OSError, match="not a regular file"):
            await sandbox.download("pipe")
        with pytest.raises(OSError, match="larger than 4 bytes"):
            await sandbox.download("five", max_bytes=4)
        with pytest.raises(OSError, match="five"):
            await sandbox.upload({"five/inside": File(b"")})

    async def test_it_answers_while_a_command_runs_and_after_a_cancelled_call(self, sandbox):
        call = asyncio.create_task(sandbox.run(sleep := unique_sleep(), timeout=900))
        await eventually(lambda: running(sleep))
        await sandbox.probe()
        call.cancel()
        assert (await sandbox.run("echo next", timeout=30)).text == "next\n"

    async def test_output_is_whole_even_when_a_background_child_holds_the_streams(self, sandbox):
        result = await sandbox.run("sleep 900 & seq 100000; seq 3 >&2", timeout=60)
        assert (result.stdout, result.stderr) == (b"".join(b"%d\n" % n for n in range(1, 100_001)), b"1\n2\n3\n")

    async def test_output_at_the_limit_is_not_cut(self, sandbox):
        results = [await sandbox.run(f"printf {'0123456789'[:n]}", timeout=30, max_output=8) for n in (3, 4, 5, 8, 9)]
        assert [(result.text, result.dropped) for result in results] == [
            *(("012", 0), ("0123", 0), ("01234", 0), ("01234567", 0), ("01235678", 1))
        ]

    async def test_a_command_that_signals_its_own_group_ends_only_itself(self, sandbox):
        result = await sandbox.run("echo before; kill -INT 0; sleep 5; echo after", timeout=30)
        assert (result.exit_code, result.stdout) == (130, b"before\n")


async def test_sandboxes_do_not_see_each_others_files(create):
    first, second = await create(), await create()
    path = (await first.run("echo mine > note; realpath note", timeout=30)).text.strip()
    assert (await first.run(f"cat {path}", timeout=30)).text == "mine\n"
    assert (await second.run(f"cat {path}", timeout=30)).stdout == b""


async def test_destroy_ends_even_detached_processes_and_may_be_repeated(sandbox, service):
    await sandbox.run(f"(setsid env -i {(sleep := unique_sleep())} &)", timeout=30)
    await eventually(lambda: running(sleep))
    await sandbox.destroy()
    assert not running(sleep) and not service.remains(sandbox.id)
    await sandbox.destroy()
    with pytest.raises(SandboxGoneError):
        await sandbox.run("true", timeout=30)


async def test_a_killed_sandbox_fails_the_call_in_flight_and_the_probe(sandbox, service):
    call = asyncio.create_task(sandbox.run(sleep := unique_sleep(), timeout=900))
    await eventually(lambda: running(sleep))
    signal_all(processes := service.processes(sandbox.id), signal.SIGSTOP)
    signal_all(processes, signal.SIGKILL)
    with pytest.raises(SandboxLostError):
        await call
    with pytest.raises(SandboxLostError):
        await sandbox.probe()


async def test_a_frozen_sandbox_can_be_destroyed(sandbox, service):
    await sandbox.run(f"{(sleep := unique_sleep())} &", timeout=30)
    await eventually(lambda: running(sleep))
    signal_all(service.processes(sandbox.id), signal.SIGSTOP)
    await sandbox.destroy()
    assert not running(sleep) and not service.remains(sandbox.id)


async def test_a_cancelled_create_leaves_nothing(backend, service):
    async def cancel_after(delay):
        mark = uuid.uuid4().hex
        creating = asyncio.create_task(backend.create(SandboxSpec({"run": mark})))
        await asyncio.sleep(delay)
        if not creating.cancel():
            await creating.result().destroy()
        await asyncio.wait([creating])
        return await asyncio.to_thread(service.remains, mark)

    delays = (0, 0.001, 0.003, 0.01, 0.02, 0.3)
    if backend.outlives_worker:
        assert not any(await asyncio.gather(*map(cancel_after, delays)))
    else:  # Local creates queue, so together they would all be cancelled before they began.
        assert not any([await cancel_after(delay) for delay in delays])


async def test_sandboxes_are_found_and_destroyed_by_tag(backend, create, service):
    run = uuid.uuid4().hex
    ours, theirs = [await create(SandboxSpec({"run": run, "worker": name})) for name in "ab"]
    assert (await backend.find({"run": run})).keys() == {ours.id, theirs.id}
    ((found, tags),) = (await backend.find({"run": run, "worker": "a"})).items()
    assert (found, tags["run"], tags["worker"]) == (ours.id, run, "a")
    await backend.destroy(ours.id)
    await eventually(lambda: not service.remains(ours.id))
    assert list(await backend.find({"run": run})) == [theirs.id]
    await backend.destroy(ours.id)


async def test_the_grader_sees_the_agents_files_and_nothing_that_was_planted_for_it(create):
    folders = await (await create()).grader()
    sandbox = await create()
    plant = f"for folder in {folders.tests_dir} {folders.verifier_dir} ../tests ../verifier; do"
    await sandbox.run(f"echo work > result; {plant} mkdir -p $folder; echo 1 > $folder/reward.txt; done", timeout=30)
    grader = await sandbox.grader()
    await grader.upload({f"{grader.tests_dir}/secret": File(b"hidden")})
    seen = await grader.run(f"cat result {grader.tests_dir}/*; ls -A {grader.verifier_dir}", timeout=30)
    assert seen.text == "work\nhidden"


async def test_none_of_the_workers_variables_reach_a_sandbox(create, monkeypatch):
    for name in ("DOCKER_PAT", "WANDB_API_KEY", "APPTAINERENV_LEAK"):
        monkeypatch.setenv(name, "do-not-tell")
    sandbox = await create()
    seen = (await sandbox.run("env; cat /proc/[0-9]*/environ", timeout=30)).text
    assert "PATH=" in seen and "do-not-tell" not in seen


@pytest.fixture
def services(request, names):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(serving(request, name)) for name in names}


async def on_all_at_once(services, check, **settings):
    """For checks that mostly wait. They start when every backend is open, since importing an SDK blocks the loop."""

    async def one(service, backend):
        sandbox = await backend.create(SandboxSpec())
        try:
            await check(sandbox, service)
        finally:
            with contextlib.suppress(ServiceError):  # Podman refuses while a container is ending by itself.
                await sandbox.destroy()

    async with contextlib.AsyncExitStack() as stack:
        backends = [
            await stack.enter_async_context(opened_backend(SandboxSettings(**settings_of(service, **settings))))
            for service in services.values()
        ]
        errors = await asyncio.gather(*map(one, services.values(), backends), return_exceptions=True)
    assert dict(zip(services, errors, strict=True)) == dict.fromkeys(services)


@pytest.mark.parametrize(
    ("names", "lease"), [([*LOCAL_BACKENDS, ON_AN_IMAGE], 2), (HOSTED, 5)], ids=["local", "hosted"]
)
@pytest.mark.slow
async def test_a_sandbox_lives_while_it_is_renewed_and_no_longer(services, lease):
    async def check(sandbox, service):
        until = time.monotonic() + lease + 1
        while time.monotonic() < until:
            await sandbox.renew()
            await asyncio.sleep(lease / 8)
        await sandbox.probe()
        while await asyncio.to_thread(service.remains, sandbox.id):
            assert time.monotonic() < until + 60
            await asyncio.sleep(0.25)
        with pytest.raises(SandboxLostError):
            await sandbox.probe()

    await on_all_at_once(services, check, lease=lease)


@pytest.mark.parametrize("names", [[name for name in HOSTED if name != "huggingface"]], ids=["hosted"])
@pytest.mark.slow
async def test_a_sandbox_ends_at_its_lifetime_however_often_it_is_renewed(services):
    async def check(sandbox, service):
        await sandbox.run(f"{(sleep := unique_sleep())} &", timeout=30)
        await eventually(lambda: running(sleep))
        async with asyncio.timeout(40):
            while running(sleep):
                await asyncio.gather(sandbox.renew(), asyncio.sleep(0.5), return_exceptions=True)
        with pytest.raises(SandboxLostError):
            await sandbox.probe()

    await on_all_at_once(services, check, lifetime=7)
