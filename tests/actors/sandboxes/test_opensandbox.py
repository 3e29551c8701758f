"""The real SDK and the real server, with a gateway between them that fails as production's does."""

import asyncio
import json
import logging
import random
import ssl
import time
import uuid

import jsonschema
import pytest
import trustme
from aiohttp import web

from sandloop.actors.errors import CreateFailedError, CredentialsError, ServiceError, ServiceFullError, TaskBrokenError
from sandloop.actors.leases.sweep import sweep
from sandloop.actors.records import Assignment, Outcome
from sandloop.actors.sandboxes.protocol import SandboxSpec
from tests.support.episodes import Rig
from tests.support.processes import eventually
from tests.support.services.background import serve
from tests.support.services.fixtures import on
from tests.support.services.opensandbox import reset
from tests.support.tasks import SUBMIT, fenced, terminal_task

opensandbox = pytest.importorskip("sandloop.actors.sandboxes.opensandbox", reason="pip install '.[opensandbox]'")
pytestmark = on("opensandbox")


def gateway_timeout():
    return web.Response(status=504, text="upstream request timeout")


def meddling(service, **by_kind):
    async def meddle(request, kind, forward):
        return await (by_kind[kind](request, forward) if kind in by_kind else forward(stream=True))

    service.meddle = meddle


def answering(status, code, message=""):
    async def answer(request, forward):
        return web.json_response({"code": code, "message": message or await request.text()}, status=status)

    return answer


def not_ready(*details):
    """Server 1.3.1's words, around the kubelet's."""
    message = "Timeout waiting for sandbox s to be Running with IP. Elapsed: 60.0s, Last state: Pending"
    return f"{message}. Pod startup details: pod s-0: {'; '.join(details)}"


def failed_pull(image, why, container="container sandbox"):
    return not_ready(
        f'{container} waiting: ImagePullBackOff (Back-off pulling image "{image}")',
        "event Failed (Error: ErrImagePull)",
        f'event Failed (Failed to pull image "{image}": {why})',
    )


NOT_FOUND = 'failed to pull and unpack image "{0}": failed to resolve reference "{0}": {0}: not found'


@pytest.fixture
def tags():
    return {"run": uuid.uuid4().hex}


@pytest.mark.parametrize(
    "lose",
    [lambda _: gateway_timeout(), lambda _: web.Response(status=503, text="upstream reset"), reset],
    ids=["504", "503", "reset"],
)
async def test_a_create_whose_answer_is_lost_is_adopted_and_its_duplicate_destroyed(create, service, tags, lose):
    async def twice(request, forward):
        await asyncio.gather(forward(), forward())
        return lose(request)

    meddling(service, create=twice)
    before, sandbox = len(service.creates), await create(SandboxSpec(tags))
    assert (await sandbox.run("echo adopted", timeout=30)).text == "adopted\n"
    await eventually(lambda: service.remains(tags["run"]) == [sandbox.id])
    assert len(service.creates) == before + 1


async def test_a_create_that_never_arrived_is_called_never_admitted(create, service):
    async def drop(request, forward):
        return gateway_timeout()

    meddling(service, create=drop)
    with pytest.raises(CreateFailedError, match=r"never admitted.*504"):
        await create(opensandbox={"adoption_wait": 0.5})


@pytest.mark.parametrize("diagnostics", [True, False])
async def test_a_sandbox_stuck_pending_is_explained_and_destroyed(open_with, service, tags, caplog, diagnostics):
    pending = {"state": "Pending", "reason": "Unschedulable", "message": "0/3 nodes are available"}

    async def stay_pending(request, forward):
        if "diagnostics" in request.path and not diagnostics:
            return await answering(501, "DIAGNOSTICS_NOT_IMPLEMENTED", "no")(request, forward)
        reply = await forward()
        if reply.body and "status" in (info := json.loads(reply.body)):
            return web.json_response(info | {"status": info["status"] | pending})
        return reply

    async def time_out(request, forward):
        await forward()
        return gateway_timeout()

    meddling(service, control=stay_pending, create=time_out)
    backend = await open_with(create_timeout=5)
    (logger := logging.getLogger("sandloop")).addHandler(caplog.handler)
    errors = await asyncio.gather(*(backend.create(SandboxSpec(tags)) for _ in range(2)), return_exceptions=True)
    logger.removeHandler(caplog.handler)
    for error in errors:
        assert "stuck Pending (Unschedulable: 0/3 nodes are available)" in str(error)
        assert ("Events: " in str(error)) == diagnostics
    assert len({id(record) for record in caplog.records if "no diagnostics" in record.message}) == (not diagnostics)
    assert not service.remains(tags["run"])


async def test_the_request_follows_the_servers_contract_and_carries_the_limits(create, service, monkeypatch):
    monkeypatch.setenv("DOCKERHUB_USERNAME", "me")
    monkeypatch.setenv("DOCKER_PAT", "dckr_pat_do-not-tell")
    meddling(service, create=answering(422, "INVALID"))
    settings = {"cpus": 0.5, "lease": 30, "opensandbox": {"allow": ["*.example.com"]}}
    for spec, more in ((SandboxSpec(memory=3 << 30), {}), (SandboxSpec(offline=True), {"image_prefix": "m.example"})):
        # This server quotes the request in its refusal, as FastAPI's do.
        with pytest.raises(CreateFailedError) as refusal:
            await create(spec, **settings, **more)
        assert "resourceLimits" in str(refusal.value) or "image" in str(refusal.value)
        assert "do-not-tell" not in str(refusal.value)
    direct, mirrored = service.creates[-2:]
    contract = service.api.get("/openapi.json").json()
    jsonschema.validate(direct, contract | {"$ref": "#/components/schemas/CreateSandboxRequest"})
    assert direct["image"] == {"uri": "base", "auth": {"username": "me", "password": "dckr_pat_do-not-tell"}}
    assert (direct["resourceLimits"], direct["timeout"]) == ({"cpu": "500m", "memory": "3072Mi"}, 60)
    allowed = [{"action": "allow", "target": "*.example.com"}]
    assert direct["networkPolicy"] == {"defaultAction": "deny", "egress": allowed}
    assert mirrored["image"] == {"uri": "m.example/library/base"}
    assert mirrored["networkPolicy"]["defaultAction"] == "deny" and not mirrored["networkPolicy"].get("egress")


async def test_a_server_that_cannot_cut_the_network_does_not_run_an_offline_task(create):
    with pytest.raises(CreateFailedError, match="egress"):
        await create(SandboxSpec(offline=True))


@pytest.mark.parametrize(("status", "code"), [(429, "ANY"), (503, "ANY"), (403, "KUBERNETES::QUOTA_EXCEEDED")])
async def test_a_full_service_is_told_from_a_failure(create, service, status, code):
    meddling(service, create=answering(status, code))
    with pytest.raises(ServiceFullError):
        await create()


@pytest.mark.parametrize(
    ("status", "code", "message", "kind", "said"),
    [
        (500, "DOCKER::SANDBOX_IMAGE_PULL_FAILED", "404 Client Error: manifest unknown", TaskBrokenError, "manifest"),
        (500, "DOCKER::SANDBOX_IMAGE_PULL_FAILED", "toomanyrequests", CreateFailedError, "toomanyrequests"),
        (504, "KUBERNETES::POD_READY_TIMEOUT", "Last state: Pending", CreateFailedError, "gave up.*stuck Pending"),
        *[
            (504, "KUBERNETES::POD_READY_TIMEOUT", message, TaskBrokenError, "cannot be pulled")
            for message in (
                failed_pull("base", NOT_FOUND.format("docker.io/library/base:latest")),
                failed_pull("base", "pull access denied, repository does not exist or may require authorization"),
                not_ready("container sandbox waiting: ErrImagePull (rpc error: code = NotFound desc = no image)"),
                not_ready("container sandbox waiting: InvalidImageName (Failed to apply default image tag)"),
            )
        ],
        *[
            (504, "KUBERNETES::POD_READY_TIMEOUT", message, CreateFailedError, "gave up")
            for message in (
                failed_pull("base", "429 Too Many Requests: toomanyrequests"),
                failed_pull("execd:v9", NOT_FOUND.format("execd:v9"), "init container execd-installer"),
                not_ready("not scheduled: Unschedulable (0/3 nodes are available)"),
            )
        ],
    ],
)
async def test_the_servers_own_refusals_are_told_apart(create, service, status, code, message, kind, said):
    meddling(service, create=answering(status, code, message))
    with pytest.raises(kind, match=said):
        await create(create_timeout=1)


async def test_a_create_that_the_server_gave_up_on_is_sent_again_within_our_own_deadline(create, service):
    async def give_up_once(request, forward):
        service.meddle = None
        return await answering(504, "KUBERNETES::POD_READY_TIMEOUT")(request, forward)

    meddling(service, create=give_up_once)
    assert (await (await create()).run("echo ready", timeout=30)).text == "ready\n"


async def test_an_adopted_sandbox_whose_image_does_not_exist_is_not_waited_for(create, service, tags):
    pending = {"state": "Pending", "reason": "IMAGE_PULL_FAILING", "message": NOT_FOUND.format("base")}

    async def stay_pending(request, forward):
        reply = await forward()
        if reply.body and "status" in (info := json.loads(reply.body)):
            return web.json_response(info | {"status": info["status"] | pending})
        return reply

    meddling(service, control=stay_pending)
    with pytest.raises(TaskBrokenError, match="cannot be pulled"):
        await create(SandboxSpec(tags), create_timeout=20)
    assert not service.remains(tags["run"])


async def test_a_wrong_key_names_its_variable(open_with, monkeypatch):
    monkeypatch.setenv("OPEN_SANDBOX_API_KEY", "wrong")
    with pytest.raises(CredentialsError, match="Set OPEN_SANDBOX_API_KEY"):
        await (await open_with()).find({})


async def test_https_is_the_default_and_plain_http_gets_a_hint(open_with, service, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    port, stop = serve(service.handle, tls=tls)
    assert await (await open_with(opensandbox={"domain": f"127.0.0.1:{port}"})).find({"run": "none"}) == {}
    with pytest.raises(ServiceError, match="expects https resets plain http"):
        await (await open_with(opensandbox={"domain": f"http://127.0.0.1:{port}"})).find({})
    stop()


async def test_a_sweep_reads_every_page_and_spares_other_runs_even_if_the_filter_is_ignored(backend, service, tags):
    async def unfiltered_pages_of_two(request, forward):
        if request.path != "/v1/sandboxes":
            return await forward()
        query = {"page": request.query["page"], "pageSize": 2}
        return web.json_response((await asyncio.to_thread(service.api.get, request.path, params=query)).json())

    *ours, theirs = await asyncio.gather(*(backend.create(SandboxSpec(one)) for one in [tags] * 5 + [{"run": "other"}]))
    meddling(service, control=unfiltered_pages_of_two)
    assert sorted((await sweep(backend, tags)).destroyed) == sorted(sandbox.id for sandbox in ours)
    assert not service.remains(tags["run"]) and service.remains("other") == [theirs.id]
    await asyncio.gather(*(sandbox.destroy() for sandbox in (*ours, theirs)))


async def test_a_gateways_404_is_not_taken_for_a_destroyed_sandbox(sandbox, service):
    async def no_route(request, forward):
        return web.Response(status=404, text="default backend - 404")

    meddling(service, control=no_route)
    with pytest.raises(ServiceError):
        await sandbox.destroy()
    service.meddle = None


def start(worker, count):
    return asyncio.gather(*(worker.run_episode(terminal_task(), Assignment(str(n), "g", seed=n)) for n in range(count)))


async def test_a_duplicate_that_arrives_late_is_destroyed_while_the_episode_runs(service):
    late = []

    async def again_later(request, forward):
        async def repeat():
            await asyncio.sleep(2)
            return json.loads((await forward()).body)["id"]

        late.append(asyncio.create_task(repeat()))
        return await forward()

    meddling(service, create=again_later)
    script = [fenced(f"until [ -e /run/go ]; do sleep 0.1; done; echo 42 > answer; {SUBMIT}")]
    rig = Rig("opensandbox", script, sandbox=service.settings | {"lease": 20})
    async with rig.worker() as worker:
        episodes = start(worker, 1)
        await eventually(lambda: late and late[0].done() and not service.podman.remains(late[0].result()))
        open(f"/proc/{service.processes(rig.run_id)[0].pid}/root/run/go", "w").close()
        assert (await episodes)[0].reward == 1
    assert [e["sandbox_ids"] for e in rig.events if e["event"] == "sandboxes_swept"] == [[late[0].result()]]


@pytest.mark.slow
async def test_a_gateway_that_fails_in_every_way_causes_no_wrong_reward_and_no_leak(service):
    chance, struck, swallowed = random.Random(0), set(), set()

    async def meddle(request, kind, forward):
        faults = {"create": ["504", "duplicate", "reset"], "command": ["swallow", "reset", "reset first"]}
        share = {"create": 0.6, "command": 0.06}.get(kind, 0.15)
        fault = chance.choice(faults.get(kind, ["504", "reset", "reset first"])) if chance.random() < share else None
        struck.add((kind, fault))
        if fault == "swallow" or (kind == "command" and request.path in swallowed):
            swallowed.add(request.path)  # As a preempted node does, from now on.
            await asyncio.sleep(600)
        if fault == "reset first":
            return reset(request)
        reply, *_ = await asyncio.gather(*(forward() for _ in range(1 + (fault == "duplicate"))))
        return gateway_timeout() if fault == "504" else reset(request) if fault == "reset" else reply

    service.meddle = meddle
    script = [[fenced("printf 4 > answer"), fenced("printf 5 > answer")], fenced("echo 2 >> answer"), fenced(SUBMIT)]
    rig = Rig("opensandbox", script, sandbox=service.settings | {"probe_timeout": 8, "creates_in_flight": 4})
    rig.death_rate = 0.06
    async with rig.worker() as worker:
        episodes = await start(worker, 40)
    graded = [episode for episode in episodes if not episode.excluded]
    for episode in graded:
        assert (episode.outcome, episode.reward) == (Outcome.SUBMITTED, episode.turns[0].command.count("4"))
    assert {episode.outcome for episode in episodes if episode.excluded} <= {Outcome.SANDBOX_LOST}
    assert len(graded) >= 20 and {episode.reward for episode in graded} == {0, 1}
    assert struck >= {("create", "504"), ("create", "duplicate"), ("command", "swallow"), ("command", "reset")}
    assert not service.podman.remains(rig.run_id)


@pytest.mark.slow
async def test_an_outage_of_two_thirds_of_a_lease_at_the_worst_moment_loses_no_episode(service):
    """Nor does a silent command that outlasts the SDK's request timeout of 30 s."""
    lease, renewals, outage_ends = 45, [], []

    async def fail_from_a_renewal_on(request, forward):
        renewals.extend([request.path] * request.path.endswith("renew-expiration"))
        # Each sandbox's first renewal comes with its create. The second is due when its lease is at its shortest.
        if not outage_ends and renewals.count(request.path) == 2:
            outage_ends.append(time.monotonic() + lease * 2 / 3)
        return reset(request) if outage_ends and time.monotonic() < outage_ends[0] else await forward()

    meddling(service, control=fail_from_a_renewal_on)
    script = [fenced(f"sleep {seconds}; echo x >> turns") for seconds in (32, 10, 10)]
    script.append(fenced(f"echo $((14 * $(wc -l < turns))) > answer; {SUBMIT}"))
    rig = Rig("opensandbox", script, sandbox=service.settings | {"lease": lease, "probe_timeout": 5})
    async with rig.worker() as worker:
        assert [episode.reward for episode in await start(worker, 4)] == [1] * 4
    assert rig.count("renew_failed") == rig.count("sandbox_created") == 4 and not service.remains(rig.run_id)


async def test_no_call_waits_for_the_daemons_sleep_and_none_loses_output(create, monkeypatch):
    """The daemon sleeps for longer than this test may take."""
    monkeypatch.setitem(opensandbox._DAEMON_VARIABLES, "EXECD_API_GRACE_SHUTDOWN", "3600s")
    async with asyncio.timeout(120):
        sandbox = await create()
        result = await sandbox.run("seq 100000; printf last; exit 3", timeout=30)
        assert (result.exit_code, result.text) == (3, "".join(f"{n}\n" for n in range(1, 100001)) + "last")
        assert await sandbox._link.execute(b"printf failed; exit 1") == "failed"
        await sandbox.probe()
        await sandbox.destroy()
        await eventually(lambda: not sandbox._backend._background)


async def test_the_daemons_sleep_is_short_and_the_connection_is_used_again_after_it(create, service):
    ports = []

    async def note_connection(request, forward):
        ports.append(request.transport.get_extra_info("peername")[1])
        return await forward(stream=True)

    sandbox = await create()
    assert service.creates[-1]["env"]["EXECD_API_GRACE_SHUTDOWN"] == "50ms"
    meddling(service, command=note_connection)
    for _ in range(4):
        await eventually(lambda: not sandbox._backend._background)
        await sandbox.probe()
    assert len(ports) == 4 and len(set(ports)) == 1


@pytest.mark.parametrize("turn", [1, 2], ids=["before a command", "before the submission"])
async def test_an_episode_whose_pod_comes_back_blank_is_recovered(service, turn):
    script = [fenced("printf 4 > answer"), fenced("echo 2 >> answer"), fenced(SUBMIT)]
    rig = Rig("opensandbox", script, sandbox=service.settings)
    blanks = []

    async def preempt(request):
        if request.turn == turn:
            blanks.append(await asyncio.to_thread(service.replace_container, *service.remains(rig.run_id)))
        return await rig.engine.generate(request)

    rig.engines = {0: preempt}
    episode = await rig.run(terminal_task())
    service.api.delete(f"/v1/sandboxes/{blanks[0]}")
    assert (episode.reward, episode.deaths, episode.recoveries) == (1, 1, 1) and not service.remains(rig.run_id)


async def test_a_command_keeps_its_output_whatever_it_removes(sandbox):
    for removal in ("rm -rf /tmp/*", "rm -rf /tmp", "find / -xdev -name '*.stdout' -delete", "rm -rf /opt"):
        assert (await sandbox.run(f"echo before; {removal}; echo after", timeout=30)).text == "before\nafter\n"
    await sandbox.run("while sleep 0.001; do rm -rf /tmp/*; done &", timeout=30)
    for _ in range(5):
        assert (await sandbox.run("echo kept", timeout=30)).text == "kept\n"


async def test_the_daemons_files_and_variables_are_no_part_of_the_task(sandbox):
    await sandbox.run("echo PLANTED=1 >> /opt/opensandbox/.env", timeout=30)
    for shell in (sandbox, await sandbox.grader()):
        assert (await shell.run("ls -A /tmp; env | grep -E '^(TMPDIR|EXECD_|PLANTED)'", timeout=30)).text == ""


async def test_an_image_whose_user_cannot_write_is_the_tasks_fault(create, service):
    message = (
        "error running commands failed to get stdlog descriptor: open /opt/opensandbox/a.stdout: permission denied"
    )
    meddling(service, command=answering(500, "RUNTIME_ERROR", message))
    with pytest.raises(TaskBrokenError, match="cannot write"):
        await create()
