"""`sandloop.Client` and its trainers, against one real service."""

import contextlib
import itertools
import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import sandloop as library
from sandloop import BadInputError, Client, RunError
from tests.support.clients import KEY, MANUAL, PROGRAMS, SLOTS, Proxy, Service, until
from tests.support.installs import call
from tests.support.models import save_tiny_model
from tests.support.runs import Run, json_lines
from tests.support.services.trainable_vllm import real_vllm, stand_in_vllm, wait_until_up
from tests.support.tasks import write_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """On a CPU, vLLM's reload leaves a tied head as it was."""
    folder = tmp_path_factory.mktemp("models")
    kinds = {"own-grpo": ("llama", 1), "trl": ("qwen3", 2)}
    return {name: save_tiny_model(folder / name, *kind, tie_word_embeddings=False) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def service(ray_cluster, bubblewrap, models, tmp_path_factory):
    import ray

    service = Service(tmp_path_factory.mktemp("service"), list(models.values()), ray.get_runtime_context().gcs_address)
    service.start()
    yield service
    with service.run:
        pass


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SANDLOOP_API_KEY", KEY)


@pytest.fixture
def proxy(service):
    with contextlib.closing(Proxy(service.url)) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def server(models):
    with stand_in_vllm(models["trl"]) as url:
        yield {"server": url, "model": models["trl"]}


def versions_in(groups):
    segments = [segment for group in groups for episode in group.episodes for segment in episode.segments]
    return {int(version) for segment in segments for version in segment.versions[segment.loss_mask]}


def test_the_manuals_client_runs_from_an_install_with_only_the_listed_packages(service, installs, tmp_path):
    venv = installs.install("wheel", tmp_path / "venv")
    venv.uv("install", *re.search(r"pip install --no-deps \.\npip install (.*)", MANUAL)[1].split())
    names = "sandloop.TrlRollouts, sandloop.Group, sandloop.Episode, sandloop.RunError, sandloop.BadInputError"
    absent = "import importlib.util as i; print([n for n in ('torch', 'ray', 'pyarrow', 'psutil') if i.find_spec(n)])"
    write_files(tmp_path, {"main.py": f"{PROGRAMS['first_client.py']}\n{names}\n{absent}"})
    *lines, found = call(venv.python, "main.py", service.url, cwd=tmp_path).splitlines()
    assert sorted(line.split()[0] for line in lines) == [f"bytes/t{n}" for n in range(4)] and found == "[]"
    assert [event["why"] for event in service.of("first", "client_left")] == ["it has left"]


def test_using_a_client_loads_neither_torch_nor_ray_where_they_are_installed(service, tmp_path):
    loaded = "print([name for name in ('torch', 'ray', 'transformers') if name in sys.modules])"
    write_files(tmp_path, {"main.py": f"{PROGRAMS['first_client.py']}\nsandloop.TrlRollouts\n{loaded}"})
    program = ["sh", "-c", f"exec {sys.executable} main.py {service.url}"]
    assert Run(tmp_path, program=program).finish().stdout.endswith("\n[]\n")


def test_a_brought_folder_arrives_with_its_bytes_modes_and_empty_folders(service, tmp_path):
    test = """[ "$(stat -c %a tool secret | xargs)" = "755 600" ] && [ -d empty ] && cmp data <(printf '\\xff\\0')
    echo $(($? == 0)) > "$SANDLOOP_VERIFIER/reward.txt"
    """
    seeds = {"tool": "echo 42", "secret": "x", "data": b"\xff\0"}
    files = {f"environment/seeds/{name}": content for name, content in seeds.items()}
    folder = write_files(
        tmp_path / "mine", files | {"instruction.md": "Do it.", "tests/test.sh": f"#!/bin/bash\n{test}"}
    )
    (folder / "environment/seeds/tool").chmod(0o755)
    (folder / "environment/seeds/secret").chmod(0o600)
    (folder / "environment/seeds/empty").mkdir()
    row = {"prompt": "Née 2x.", "gate": str(tmp_path / "none"), "numbers": np.arange(2)}
    with Client(service.url) as client:
        (group,) = client.run([folder], np.int64(1), environment="shell")
        assert group.task.id.rpartition("/")[2].startswith("mine@") and group.episodes[0].reward == 1, group.episodes[
            0
        ].grader
        (group,) = client.run([row], 1, environment="bytes")
        assert group.episodes[0].segments[0].messages[0]["content"] == "Née 2x."
        (folder / "environment/seeds/link").symlink_to("tool")
        with pytest.raises(BadInputError, match="link: a request cannot bring a symbolic link"):
            client.submit(folder, environment="shell")


def test_lost_answers_resets_and_refusals_are_retried_and_each_group_runs_once(service, proxy, server):
    faults = ["reset", "lose", 429, 503, 502]
    proxy.faults = {kind: list(faults) for kind in ("PUT clients", "POST rollouts", "POST results")}
    with Client(proxy.url, name="flaky", **server) as client:
        tasks = client.tasks[::-1]
        groups = client.run(tasks, samples=2, temperature=0.5)
    assert not any(proxy.faults.values()) and [group.task for group in groups] == tasks
    assert [event["status"] for event in service.of("flaky", "rollout_ended")] == ["completed"] * 4
    for group in groups:
        rewards = [episode.reward for episode in group.episodes]
        assert isinstance(group, library.Group)
        assert group.advantages == pytest.approx([reward - sum(rewards) / 2 for reward in rewards])


def test_threads_share_a_client_and_no_older_version_follows_a_newer(service, proxy, server):
    with Client(proxy.url, name="threads", lease=1, **server) as client, ThreadPoolExecutor(8) as threads:
        proxy.faults["PUT clients"] = ["lose", None, 503, "reset", None, "lose"]
        assert sorted(threads.map(lambda _: client.load_weights(), range(16))) == list(range(1, 17))
        groups = list(threads.map(lambda task: client.run([task], 1)[0], client.tasks))
        with pytest.raises(BadInputError, match="version 3 is older than the present one, 16"):
            client.load_weights(version=3)
        sent = [json.loads(body)["version"] for kind, body in proxy.seen if kind == "PUT clients"]
        assert sent == sorted(sent) and versions_in(groups) == {16}


def test_a_trainer_that_resumes_from_an_older_checkpoint_takes_over_its_name(service, proxy, server):
    with Client(proxy.url, name="again", version=9, **server):
        proxy.is_down = True  # So it cannot say goodbye.
    with Client(service.url, name="again", version=5, **server) as client:
        assert versions_in(client.run(client.tasks[:1], 1)) == {5}


def test_a_thousand_episodes_share_two_polls_and_are_cancelled_with_their_call(service, proxy):
    with Client(proxy.url, name="many") as client, ThreadPoolExecutor(1) as thread, service.holding():
        # The queue takes 128 of them, and the others wait at the client.
        running = thread.submit(client.run, client.tasks * 33, 8)
        until(lambda: len(service.of("many", "rollout_accepted")) == 128)
        polls = lambda: [json.loads(body)["ids"] for kind, body in proxy.seen if kind == "POST results"]  # noqa: E731
        until(lambda: len(set(itertools.chain(*polls()))) == 128)
        client.__exit__()
        with pytest.raises(RunError, match="not open"):
            running.result()
    assert proxy.most_open["POST results"] == 2
    until(lambda: [event["status"] for event in service.of("many", "rollout_ended")] == ["cancelled"] * 128)


def test_a_lease_is_kept_while_idle_and_groups_lost_with_it_are_asked_for_again(service, proxy, caplog):
    with Client(proxy.url, name="cut-off", lease=3) as client, ThreadPoolExecutor(1) as thread:
        until(lambda: sum(kind == "PUT clients" for kind, _ in proxy.seen) > 5)
        with service.holding() as held:
            running = thread.submit(client.run, client.tasks[:1], 2)
            until(lambda: held() >= 2)
            proxy.is_down = True
            until(lambda: service.of("cut-off", "rollout_ended"))
        proxy.is_down = False
        assert not any(episode.excluded for episode in running.result()[0].episodes)
    assert "was cancelled (Client cut-off is gone" in caplog.text


def test_rollouts_are_submitted_awaited_and_cancelled_by_id(service):
    with Client(service.url, name="by-id") as client:
        task = client.tasks[0]
        assert client.submit(task, 2, id="mine") == client.submit(task.id, 2, id="mine") == "mine"
        first = client.wait("mine")
        with service.holding() as held:
            stuck = client.submit(task, 1)
            with pytest.raises(TimeoutError, match="has not ended"):
                client.wait(stuck, timeout=0.1)
            until(held)
        assert client.cancel(stuck) and not client.cancel("mine")
        with pytest.raises(RunError, match="was cancelled: Its client cancelled it"):
            client.wait(stuck)
        with pytest.raises(BadInputError, match="used for another request"):
            client.submit(task, 3, id="mine")
        with service.holding():
            with pytest.raises(BadInputError, match="no task 'typo'"):
                client.run([task, "typo"], 1)
            assert until(lambda: service.of("by-id", "rollout_ended")[2:])[0]["status"] == "cancelled"
    with Client(service.url) as later:
        assert [episode.id for episode in later.wait("mine").episodes] == [episode.id for episode in first.episodes]


def test_mistakes_are_refused_at_once_and_say_what_to_do(service, server, tmp_path):
    for arguments, message in [
        ({"url": "127.0.0.1:8700"}, "url should be like"),
        ({"key": "another-key"}, "refused the key. Set SANDLOOP_API_KEY"),
        ({"name": "a/b"}, "Client: name: "),
        ({"server": server["server"]}, "both server and model"),
        (server | {"server": "ftp://x"}, "Client: server: "),
        (server | {"model": "other/model"}, "not in the service's serve.models"),
        ({"url": server["server"]}, "not as `sandloop serve` does"),
    ]:
        with pytest.raises(BadInputError, match=message), Client(**{"url": service.url} | arguments):
            pass
    with Client(service.url) as client:
        task = client.tasks[0]
        for mistake, message in [
            (lambda: client.run(task.id), "give a list"),
            (lambda: client.run([task], 0), "samples: "),
            (lambda: client.run([replace(task, messages=({"role": "user", "content": "x"},))]), "none of Client.tasks"),
            (lambda: client.submit(tmp_path / "absent"), "no such folder"),
            (lambda: client.submit({"prompt": float("nan")}), "what JSON can hold"),
            (lambda: client.submit({"prompt": "x" * (17 << 20)}, environment="bytes"), "max_request_size"),
            (lambda: client.wait("never"), "has no rollout never"),
            (lambda: client.cancel("../tasks"), "id: "),
            (client.load_weights, "takes no weights"),
            (lambda: library.TrlRollouts(client), "give the Client a server"),
        ]:
            with pytest.raises(BadInputError, match=message):
                mistake()
    with pytest.raises(RunError, match="`with` block"):
        client.run([task.id])


def test_a_service_that_stays_down_is_warned_of_and_given_up(caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(f"http://127.0.0.1:{closed.getsockname()[1]}", retry_for=4.5)
        with pytest.raises(RunError, match=r"cannot be reached .* Gave up after"), client:
            pass
    assert caplog.text.count("Trying for") == 1


def test_trl_is_trusted_to_update_the_server_only_in_its_server_mode(service, server):
    """TRL's own sender needs CUDA. This trainer is as TRL leaves it, just before it asks for rollouts."""
    accelerator = SimpleNamespace(unwrap_model=lambda model: model, wait_for_everyone=lambda: None)
    args = SimpleNamespace(use_vllm=True, vllm_mode="colocate", temperature=1.0)
    trainer = SimpleNamespace(args=args, accelerator=accelerator, model=None, state=SimpleNamespace(global_step=0))
    with Client(service.url, **server) as client:
        rollouts = library.TrlRollouts(client)
        with pytest.raises(BadInputError, match='vllm_mode="server"'):
            rollouts.rollout_func(["bytes/t0"], trainer)
        args.vllm_mode = "server"
        versions = []
        for trainer.state.global_step in (0, 0, 1):
            assert len(rollouts.rollout_func(["bytes/t0"], trainer)["completion_ids"]) == 1
            versions.append(client.version)
    assert versions == [1, 1, 2]


# Goes before a program of the manual. It waits for the test's word before each batch, and then records how far the
# sampled log-probabilities are from those of the trainer's present weights, and from those of its first.
WATCH = """
import itertools, json, os, sys, time
import sandloop, torch, transformers
from tests.support.models import plain_logprobs, plain_model
del sys.argv[5:]
torch.set_num_threads(1)
first, sound, numbers = plain_model(sys.argv[3]), sandloop.Client.run, itertools.count(1)

def gap(model, segments, temperature):
    with torch.no_grad():
        gaps = [plain_logprobs(model, s.token_ids, temperature).numpy() - s.logprobs[1:] for s in segments]
    return max(float(abs(one[s.loss_mask[1:]]).max()) for one, s in zip(gaps, segments))

def watched(client, tasks, samples, temperature):
    number = next(numbers)
    while not os.path.exists(f"go-{number}"):
        time.sleep(0.02)
    groups = sound(client, tasks, samples, temperature)
    segments = [segment for group in groups for episode in group.episodes for segment in episode.segments]
    own = trainer.model if "trainer" in globals() else model
    row = {"gap": gap(own, segments, temperature), "gap_to_first": gap(first, segments, temperature)}
    row["versions"] = sorted({int(version) for s in segments for version in s.versions[s.loss_mask]})
    row["rewards"] = [episode.reward for group in groups for episode in group.episodes]
    print(json.dumps(row), file=open("batches.jsonl", "a"), flush=True)
    return groups

sandloop.Client.run = watched
sandloop.Client.__init__.__kwdefaults__["lease"] = 8
"""
# Larger steps than the manual's, so that stale weights would show.
TUNING = {
    "own-grpo": ("own_grpo.py", "lr=2e-5", "lr=1e-2"),
    "trl": (
        "served_trl.py",
        '"trl-run",',
        '"trl-run", learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none",',
    ),
}


class Trainer(Run):
    def __init__(self, folder, name, *arguments):
        program, old, new = TUNING[name]
        assert old in PROGRAMS[program] and len(PROGRAMS[program].splitlines()) < 60
        self._folder = write_files(folder / name, {"main.py": WATCH + PROGRAMS[program].replace(old, new)})
        super().__init__(self._folder, *arguments, program=[sys.executable, "main.py"])

    def go(self, *batches):
        write_files(self._folder, {f"go-{number}": "" for number in batches})

    def batches(self, count):
        until(lambda: len(json_lines(self._folder / "batches.jsonl")) >= count or self.process.poll() is not None)
        batches = json_lines(self._folder / "batches.jsonl")
        assert len(batches) == count, self.stderr
        return batches


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("vllm", [stand_in_vllm, pytest.param(real_vllm, marks=pytest.mark.exhaustive)])
def test_two_trainers_share_the_service_through_its_death_and_that_of_one_of_them(
    vllm, service, models, tmp_path, sandloop
):
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(vllm(model)) for name, model in models.items()}
        for url in urls.values():
            wait_until_up(url)
        script, trl = (
            stack.enter_context(Trainer(tmp_path, name, service.url, urls[name], models[name], 5)) for name in models
        )
        bystander = stack.enter_context(Client(service.url))
        kept = bystander.wait(bystander.submit(bystander.tasks[0], 2, id=tmp_path.name))
        for trainer in (script, trl):
            trainer.go(1, 2)
        script.batches(2)
        trl.batches(2)

        # The service dies with a batch of each trainer accepted.
        accepted = len(service.events("rollout_accepted"))
        with service.holding() as held:
            script.go(3)
            trl.go(3)
            until(lambda: held() == SLOTS and len(service.events("rollout_accepted")) == accepted + 4)
            service.kill()
        service.start()
        script.batches(3)
        trl.batches(3)
        assert len(service.events("rollout_accepted")) == accepted + 4
        for before, after in zip(kept.episodes, bystander.wait(tmp_path.name).episodes, strict=True):
            assert (before.id, before.reward, before.turns) == (after.id, after.reward, after.turns)
            assert np.array_equal(before.segments[0].token_ids, after.segments[0].token_ids)

        # One trainer dies with every slot in its hands.
        with service.holding() as held:
            script.go(4)
            until(lambda: held() == SLOTS)
        script.process.send_signal(signal.SIGKILL)
        trl.go(4, 5)
        trl.finish()
        batches = {"own-grpo": script.batches(3), "trl": trl.batches(5)}

    assert "lease of 8 s" in service.of("own-grpo", "client_left")[-1]["why"]
    assert [event["status"] for event in service.of("own-grpo", "rollout_ended")[-2:]] == ["cancelled"] * 2
    for own in batches.values():
        assert [batch["versions"] for batch in own] == [[number] for number in range(1, len(own) + 1)]
        assert all(batch["gap"] < 1e-3 and len(batch["rewards"]) == 8 and None not in batch["rewards"] for batch in own)
        assert own[0]["gap_to_first"] < 1e-3 and own[-1]["gap_to_first"] > 0.1

    graded = [event for event in service.events("episode_ended") if event["reward"] is not None]
    clients = {one["name"]: one for one in sandloop.json("report", service.dir)["clients"]}
    assert clients["trl"]["model"] == models["trl"] and clients["trl"]["episodes"] % 40 == 0
    assert sum(one["episodes"] for one in clients.values()) == len({event["episode_id"] for event in graded})
    assert "(none)" not in sandloop.json("cost", service.dir)["clients"]
