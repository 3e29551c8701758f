"""One running service, as plain HTTP clients see it."""

import base64
import http.client
import json
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from sandloop.actors.engines.scripted import byte_vocabulary
from sandloop.actors.process import reserved_port
from tests.support.models import END
from tests.support.over_http import SCRIPTED, Caller, PacedServer, start_service, task_files, until, write_tasks
from tests.support.processes import processes_of_sandboxes, running, unique_sleep
from tests.support.tasks import HUMANEVAL_ROW, SUBMIT, fenced

pytestmark = pytest.mark.slow

KEYS = ("first-key-0123456789", "second-key-0123456789")
SLOTS = 4
TOKENIZER = Tokenizer.from_str(byte_vocabulary().tokenizer_json)


@pytest.fixture(scope="module")
def service(tmp_path_factory, ray_cluster, bubblewrap, tiny_model, base_tar):
    import ray

    folder = tmp_path_factory.mktemp("service")
    acts = {"right": "echo 42 > answer", "wrong": "echo 41 > answer", "slow": "sleep 100", "brief": "sleep 0.3"}
    acts["chance"] = "echo $((41 + RANDOM % 2)) > answer"
    settings = SCRIPTED | {"tasks.path": write_tasks(folder / "tasks", **acts), "pool.size": SLOTS}
    settings |= {
        "serve.queue_size": 48,
        "serve.max_request_size": "1MB",
        "serve.max_brought_size": "2MB",
        "serve.max_clients": 20,
    }
    settings |= {"serve.models": [str(tiny_model)], "engine.timeout": 8, "serve.drain": 0}
    settings |= {"images.substitute": {"*": str(base_tar)}, "images.cache_dir": folder / "images", "images.parallel": 1}
    variables = {"SANDLOOP_API_KEY": ", ".join(KEYS), "VLLM_API_KEY": "the-services-own"}
    run, run.url = start_service(folder, settings, RAY_ADDRESS=ray.get_runtime_context().gcs_address, **variables)
    with run:
        yield run
        run.process.send_signal(signal.SIGTERM)
        run.finish()
    assert "Traceback" not in run.stderr and not run.processes()
    stored = b"".join(path.read_bytes() for path in run.dir.rglob("*") if path.is_file()) + run.stderr.encode()
    assert not any(secret.encode() in stored for secret in (*KEYS, "the-servers-key"))


@pytest.fixture
def caller(service):
    yield Caller(service.url, KEYS[0])
    until(lambda: not Caller(service.url, KEYS[0]).metric("pool_in_use"))


def sandboxes_of(service):
    return processes_of_sandboxes((service.dir / "run_id").read_text().strip())


def test_a_rollout_is_answered_at_once_and_then_has_true_rewards_and_exact_tokens(caller):
    assert {task["id"] for task in caller.send("GET", "/v1/tasks").json["tasks"]} >= {"right", "wrong"}
    accepted = caller.submit("right", task_id="right", samples=2)
    assert (accepted.status, accepted.json["status"], accepted.json["episodes"]) == (202, "queued", [])
    caller.submit("wrong", task_id="wrong")
    assert [episode["reward"] for episode in caller.result("wrong")["episodes"]] == [0]
    rollout = caller.result("right")
    assert [(one["reward"], one["outcome"], one["blame"]) for one in rollout["episodes"]] == [
        (1, "submitted", "none")
    ] * 2
    (segment,) = rollout["episodes"][0]["segments"]
    sampled = [
        token for token, is_sampled in zip(segment["token_ids"], segment["loss_mask"], strict=True) if is_sampled
    ]
    assert TOKENIZER.decode(sampled) == "".join(SCRIPTED["engine.script"])
    assert segment["versions"] == [0 if is_sampled else -1 for is_sampled in segment["loss_mask"]]
    assert len(segment["logprobs"]) == len(segment["token_ids"])


def test_advantages_are_those_of_the_group(caller):
    caller.submit("chance", task_id="chance", samples=24)
    episodes = caller.result("chance")["episodes"]
    mean = sum(episode["reward"] for episode in episodes) / 24
    assert 0 < mean < 1
    assert [one["advantage"] for one in episodes] == pytest.approx([one["reward"] - mean for one in episodes])


def test_a_repeated_id_runs_once_and_another_body_is_refused(caller, service):
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: caller.submit("twice", task_id="right"), range(8)))
    assert sorted(answer.status for answer in answers) == [200] * 7 + [202]
    assert caller.submit("twice", task_id="wrong").json["code"] == "id_taken"
    result = caller.result("twice")
    reordered = b'{ "task_id": "right", "task": null, "samples": 1,\n"id": "twice" }'
    assert caller.send("POST", "/v1/rollouts", reordered).json == result
    assert caller.submit("twice", task_id="right", samples=2).status == 409
    until(lambda: [event for event in service.events("rollout_ended") if event["rollout_id"] == "twice"])
    assert len([event for event in service.events("rollout_accepted") if event["rollout_id"] == "twice"]) == 1


def test_a_key_sees_only_its_own_rollouts_and_clients(caller, service):
    other = Caller(service.url, KEYS[1])
    caller.register("private")
    caller.submit("mine", task_id="slow", client="private")
    assert [other.send(method, "/v1/rollouts/mine").status for method in ("GET", "DELETE")] == [404, 404]
    assert other.send("POST", "/v1/results", {"ids": ["mine"]}).json == {"rollouts": [], "unknown": ["mine"]}
    assert other.submit("theirs", task_id="right", client="private").json["code"] == "not_registered"
    assert "private" in caller.send("GET", "/metrics").text and "private" not in other.send("GET", "/metrics").text
    other.send("DELETE", "/v1/clients/private")
    assert other.submit("mine", task_id="right").status == 202
    assert other.result("mine")["status"] == "completed" and caller.state("mine")["status"] == "running"
    caller.send("DELETE", "/v1/clients/private")
    assert caller.result("mine")["status"] == "cancelled"


@pytest.mark.parametrize("key", [None, "wrong", KEYS[0][:-1], ",".join(KEYS)])
def test_without_its_key_only_health_and_the_spec_answer(service, key):
    stranger = Caller(service.url, key)
    assert [stranger.send("GET", path).status for path in ("/health", "/openapi.json")] == [200, 200]
    assert [stranger.send("GET", path).status for path in ("/metrics", "/v1/tasks", "/v1/rollouts/right")] == [401] * 3
    assert stranger.submit("stranger", task_id="right").status == 401


def test_cancelling_frees_the_slots_and_gives_no_reward(caller, service):
    caller.submit("held", task_id="slow", samples=SLOTS)
    caller.submit("behind", task_id="right")
    until(lambda: sandboxes_of(service) and caller.metric("pool_waiting") == 1)
    assert (caller.state("held")["status"], caller.state("behind")["status"]) == ("running", "queued")
    assert caller.metric("pool_in_use") == SLOTS
    assert caller.send("POST", "/v1/results", {"ids": ["held", "behind"], "wait": 0.2}).json["rollouts"] == []
    cancelled = caller.send("DELETE", "/v1/rollouts/held").json
    assert cancelled["status"] == "cancelled"
    assert [(one["outcome"], one["reward"], one["advantage"]) for one in cancelled["episodes"]] == [
        ("cancelled", None, None)
    ] * SLOTS
    (behind,) = caller.send("POST", "/v1/results", {"ids": ["behind"], "wait": 60}).json["rollouts"]
    assert caller.send("DELETE", "/v1/rollouts/behind").json == behind and behind["status"] == "completed"
    assert caller.metric("pool_acquire_wait_seconds_sum") > 0.2
    until(lambda: not sandboxes_of(service))


def test_a_client_that_goes_away_loses_its_rollouts_and_one_that_only_waits_does_not(caller, service):
    for name in ("gone", "patient"):
        assert caller.register(name, lease=2).json["lease"] == 2
        caller.submit(name, task_id="slow", client=name)
    while not [event for event in service.events("rollout_ended") if event["rollout_id"] == "gone"]:
        assert caller.send("GET", "/v1/rollouts/patient?wait=60").json["status"] in ("queued", "running")
    assert "lease of 2 s" in caller.state("gone")["detail"] and caller.state("patient")["status"] == "running"
    assert caller.submit("late", task_id="right", client="gone").json["code"] == "not_registered"


def test_the_time_for_which_the_service_stands_still_is_not_counted_against_a_lease(caller, service):
    caller.register("waiting", lease=3)
    caller.submit("waiting", task_id="slow", client="waiting")
    service.driver.suspend()
    time.sleep(3.5)
    service.driver.resume()
    time.sleep(0.2)
    assert caller.state("waiting")["status"] in ("queued", "running")
    caller.send("DELETE", "/v1/clients/waiting")


def test_a_full_queue_says_when_to_come_back_and_is_full_only_for_its_client(caller, service):
    for name in ("greedy", "modest"):
        caller.register(name)
    caller.submit("many", task_id="brief", samples=48, client="greedy")
    refused = caller.submit("one-more", task_id="right", client="greedy")
    assert refused.status == 429 and 1 <= int(refused.headers["Retry-After"]) <= 60
    assert caller.submit("many", task_id="brief", samples=48, client="greedy").status == 200
    assert caller.submit("never", task_id="right", samples=49, client="modest").status == 422
    caller.submit("few", task_id="brief", samples=2, client="modest")
    assert caller.result("few")["status"] == "completed"
    assert caller.metric("pool_waiting") > 0, "it was served only after all that came before it"
    caller.send("DELETE", "/v1/rollouts/many")
    assert caller.submit("one-more", task_id="right", client="greedy").status == 202


def test_a_brought_task_runs_and_two_of_one_name_stay_apart(caller):
    program = {"base64": base64.b64encode(b"#!/bin/sh\n# \xff\necho 42").decode(), "executable": True}
    files = {"BZh.txt": ""} | task_files("test -d empty && ./program > answer")
    files |= {"environment/seeds/program": program, "environment/seeds/empty/": ""}
    caller.submit("brought-1", task={"id": "same", "files": files})
    caller.submit("brought-2", task={"id": "same", "files": task_files("true")})
    first, second = caller.result("brought-1"), caller.result("brought-2")
    assert [rollout["episodes"][0]["reward"] for rollout in (first, second)] == [1, 0]
    assert first["task_id"].startswith("same@") and first["task_id"] != second["task_id"]


def test_the_build_of_a_cancelled_rollout_makes_room_for_the_next(caller):
    def with_a_dockerfile(step):
        return {
            "files": task_files("cp /built answer")
            | {"task.toml": "", "environment/Dockerfile": f"FROM debian:12\nRUN {step}\n"}
        }

    endless = unique_sleep()
    caller.submit("endless-build", task=with_a_dockerfile(endless))
    until(lambda: running(endless))
    caller.submit("next-build", task=with_a_dockerfile("echo 42 > /built"))
    until(lambda: caller.state("next-build")["detail"] == "It waits for its image.")
    caller.send("DELETE", "/v1/rollouts/endless-build")
    assert caller.result("next-build")["episodes"][0]["reward"] == 1 and not running(endless)


def test_the_tasks_that_a_client_has_brought_may_take_only_so_much_memory(caller):
    large = {"files": task_files("sleep 100") | {"environment/seeds/data": "x" * 800_000}}
    caller.register("bringing")
    assert [caller.submit(f"large-{n}", task=large, client="bringing").status for n in range(3)] == [202, 202, 429]
    caller.send("DELETE", "/v1/rollouts/large-0")
    assert caller.submit("large-2", task=large, client="bringing").status == 202
    caller.send("DELETE", "/v1/clients/bringing")


MANY_COPIES = {"task.toml": "", "environment/blob": "x" * 500_000}
MANY_COPIES["environment/Dockerfile"] = "FROM scratch\n" + "".join(f"COPY blob /a{n}\n" for n in range(20))


def brought(**files):
    return {"task": {"files": task_files("true") | files}}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"task_id": "nothing"}, 404, "no task 'nothing'"),
        ({"task_id": "/etc/passwd"}, 404, "no task"),
        ({}, 422, "either task_id or task"),
        ({"task_id": "right", "samples": 0}, 422, "samples"),
        ({"task_id": "right", "samples": 10**9}, 422, "256"),
        ({"task_id": "right", "samples": True}, 422, "samples"),
        ({"task_id": "right", "temperature": float("nan")}, 422, "temperature"),
        ({"task_id": "right", "id": "../a"}, 422, "id"),
        ({"task_id": "right", "id": "a\n"}, 422, "id"),
        ({"task_id": "\ud800"}, 422, "task_id"),
        ({"task_id": "right", "env": {"kind": "os:system"}}, 422, "env"),
        ({"task": {"path": "/etc"}}, 422, "task.path"),
        ({"task": {"files": {}}}, 422, "one task folder"),
        ({"task": {"row": {"\ud800": 1}}}, 422, "task.row"),
        ({"task": {"row": {"prompt": json.loads("[" * 300 + "]" * 300)}}}, 422, "nested"),
        ({"task": {"row": HUMANEVAL_ROW}}, 422, "is for code"),
        ({"task": {"row": {"messages": [], "env_config": {"task_id": "../right"}}}}, 422, "task folders"),
        ({"task": {"files": task_files("true"), "environment": "other"}}, 422, "task.environment"),
        (brought(**{"../../escape": ""}), 422, "leads out"),
        (brought(**{"tests/data": {"base64": "?"}}), 422, "base64"),
        (brought(**{"tests/data": "\ud800"}), 422, "tests/data"),
        (brought(**{"image.txt": "/var/lib/root.tar"}), 422, "image in a registry"),
        (brought(**{"image.txt": "oci:/var/lib/image"}), 422, "image in a registry"),
        (brought(**{"task.toml": "[environment]\ngpus = 1"}), 422, "GPU"),
        (brought(**{"tests/test.sh/a": ""}), 422, "both a file and a folder"),
        (brought(**{"task.toml": f"[metadata]\n{'a.' * 2000}a = 1"}), 422, "nested too deeply"),
        (brought(**MANY_COPIES), 422, "with its copies of files"),
        (brought(**{"task.toml": "["}), 422, "task.toml"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause_and_takes_no_id(caller, fields, status, words):
    refused = caller.submit("bad", **fields)
    assert refused.status == status and words in refused.json["error"], refused.text
    assert caller.send("GET", "/v1/rollouts/bad").status == 404


def test_a_body_that_is_no_json_is_refused(caller):
    for body in (b"{", b"\xff\xfe\xfd", b"[" * 100_000):
        assert caller.send("POST", "/v1/rollouts", body).json["code"] == "malformed"
    # A web page can send this type to any address without asking first.
    plain = caller.send("POST", "/v1/rollouts", {"id": "plain", "task_id": "right"}, Content_Type="text/plain")
    assert plain.status == 400 and "application/json" in plain.json["error"]


@pytest.mark.parametrize("header", [("Content-Length", str(1 << 40)), ("Transfer-Encoding", "chunked")])
def test_a_body_that_is_too_large_is_refused_before_its_end(service, header):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", "/v1/rollouts")
    for pair in (header, ("Authorization", f"Bearer {KEYS[0]}"), ("Content-Type", "application/json")):
        connection.putheader(*pair)
    connection.endheaders()
    if "chunked" in header:
        connection.send(b"100001\r\n" + b" " * 0x100001 + b"\r\n")
    response = connection.getresponse()
    assert response.status == 413 and "serve.max_request_size" in json.load(response)["error"]
    connection.close()


def submitting_reply(_prompt):
    tokens = TOKENIZER.encode(fenced(f"echo 42 > answer; {SUBMIT}")).ids
    return [*tokens[:10], None, *tokens[10:], END]


@pytest.fixture
def own_server(tiny_model):
    server = PacedServer(tiny_model, submitting_reply, key="the-servers-key", processed_logprobs=False)
    server.fields = {"url": server.url, "model": str(tiny_model), "api_key": "the-servers-key"}
    yield server
    server.stop()


def sampled_versions(rollout):
    return [version for version in rollout["episodes"][0]["segments"][0]["versions"] if version >= 0]


def test_tokens_carry_the_version_of_their_moment_and_new_weights_never_read_the_old_cache(caller, own_server):
    own_server.go_on = False
    assert caller.register("trainer", server=own_server.fields, version=6).json["version"] == 6
    caller.submit("before", task_id="right", client="trainer", samples=SLOTS)
    caller.submit("queued", task_id="right", client="trainer")
    until(lambda: own_server.waiting == SLOTS and caller.metric("pool_waiting") == 1)
    # Once the worker has taken the first, it has surely read the tokens that were sent before.
    for version in (7, 8):
        caller.register("trainer", server=own_server.fields, version=version)
    own_server.go_on = True
    versions = sampled_versions(caller.result("before"))
    assert set(versions[:10]) <= {6, 7} and set(versions[10:]) == {8}
    assert (
        set(sampled_versions(caller.result("queued"))) == {8} and caller.state("queued")["episodes"][0]["reward"] == 1
    )
    assert caller.register("trainer", server=own_server.fields, version=7).json["code"] == "older_version"

    caller.send("DELETE", "/v1/clients/trainer")
    caller.register("trainer", server=own_server.fields, version=6)
    caller.submit("resumed", task_id="right", client="trainer")
    assert set(sampled_versions(caller.result("resumed"))) == {6}
    salts = [request["cache_salt"] for request in own_server.requests]
    assert len(set(salts[:SLOTS])) == 1 and len(set(salts)) == 3


def test_a_server_that_fails_is_tried_again_and_one_that_stays_away_never_becomes_a_reward(caller, own_server):
    caller.register("flaky", server=own_server.fields)
    own_server.failures_to_come = 2
    caller.submit("flaky", task_id="right", client="flaky")
    assert caller.result("flaky")["episodes"][0]["reward"] == 1 and not own_server.failures_to_come
    own_server.failures_to_come = 10**6
    caller.submit("dead", task_id="right", client="flaky")
    diverged = PacedServer(own_server.fields["model"], submitting_reply)
    diverged.logprob = float("nan")
    caller.register("diverged", server={"url": diverged.url, "model": own_server.fields["model"]})
    caller.submit("diverged", task_id="right", client="diverged")
    caller.submit("beside-it", task_id="right")
    assert caller.result("beside-it")["episodes"][0]["reward"] == 1
    (episode,) = caller.result("dead")["episodes"]
    assert (episode["outcome"], episode["blame"], episode["reward"], episode["advantage"]) == (
        "engine_lost",
        "infra",
        None,
        None,
    )

    (episode,) = caller.result("diverged")["episodes"]
    diverged.stop()
    assert episode["reward"] is None and "log-probability nan" in episode["detail"]


def test_a_server_that_cannot_give_exact_tokens_is_refused_with_the_remedy(caller, own_server, tiny_model):
    def refusal(**changes):
        return caller.register("checked", server=own_server.fields | changes).json["error"]

    assert "wants a key" in refusal(api_key=None)
    assert "It has: policy" in refusal(served_name="another")
    assert "serve.models" in refusal(model="/etc")
    with reserved_port() as port:
        assert "no vLLM server answers" in refusal(url=f"http://127.0.0.1:{port}")
    short = PacedServer(tiny_model, submitting_reply, max_model_len=100)
    assert "--max-model-len" in refusal(url=short.url, api_key=None)
    short.stop()
    assert caller.submit("unchecked", task_id="right", client="checked").json["code"] == "not_registered"
    caller.register("checked", server=own_server.fields)
    assert (
        "processed_logprobs" in caller.submit("warm", task_id="right", client="checked", temperature=0.7).json["error"]
    )
    assert "own engine keeps its weights" in caller.register("serverless", version=1).json["error"]


CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "ignored_auth",
)


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_spec(service, tmp_path):
    """It cannot guess the one model that may be registered, so no address that it makes up is ever called."""
    if not shutil.which("schemathesis"):
        pytest.skip("schemathesis is not installed")
    flags = f"--seed 17 --max-examples 60 --generation-database none --checks {','.join(CHECKS)} --no-color"
    command = ["schemathesis", "run", f"{service.url}/openapi.json", "-H", f"Authorization: Bearer {KEYS[1]}"]
    began = time.time()
    done = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [event for event in service.events("rollout_accepted") if event["time"] > began]
