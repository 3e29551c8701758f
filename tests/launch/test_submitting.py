"""The scripts and the command, as far as the submission: to a stand-in behind beaker-py, and to one for mason.py."""

import functools
import json
import os
import shutil
import socket

import pytest

from tests.conftest import ROOT
from tests.support.command import Command
from tests.support.launching import AWKWARD, LAUNCH, MASON, as_received, run, shell

USER = {"BEAKER_IMAGE": "ada/sandloop", "OPEN_SANDBOX_DOMAIN": "sandbox.test", "IMAGE_PREFIX": "mirror.test/hub"}
TOY = ("launch", "beaker", LAUNCH / "configs/toy.toml", "--cluster", "ai2/jupiter", "--image", "ada/i")
SCRIPTS = {
    "toy-opensandbox.sh": (2, 2, "opensandbox", "SmolLM2-135M-Instruct"),
    "toy-modal.sh": (2, 2, "modal", "SmolLM2-135M-Instruct"),
    "toy-podman.sh": (2, 2, "docker", "SmolLM2-135M-Instruct"),
    "tmax-4b-opensandbox.sh": (4, 8, "opensandbox", "Qwen3.5-4B"),
    "tmax-9b-opensandbox.sh": (4, 8, "opensandbox", "Qwen3.5-9B"),
    "loadtest-opensandbox.sh": (1, 0, "opensandbox", ""),
}


@pytest.fixture
def submit(beaker_service, capfd, monkeypatch, tmp_path):
    """The command in this process, in a shell whose only account is the stand-in's."""
    import grpc

    # gRPC reads the variable for its root certificates only once in a process.
    roots = beaker_service.env["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"].read_bytes()
    monkeypatch.setattr(grpc, "ssl_channel_credentials", functools.partial(grpc.ssl_channel_credentials, roots))
    command = Command(capfd, monkeypatch, tmp_path)

    def submit(*words, status=0, **variables):
        env = shell(**beaker_service.env | variables)
        for name in os.environ.keys() - env.keys():
            monkeypatch.delenv(name)
        for name, value in env.items() - os.environ.items():
            monkeypatch.setenv(name, value)
        command.text(*words, status=status)
        return command

    return submit


def words_of(folder, script, *flags, **variables):
    """What the script passes to sandloop."""
    (folder / "sandloop").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    (folder / "sandloop").chmod(0o755)
    return run(LAUNCH / script, *flags, PATH=f"{folder}:{os.environ['PATH']}", **variables).stdout.split("\0")[:-1]


def test_every_script_passes_shellcheck_and_has_a_test():
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    scripts = sorted(LAUNCH.glob("*.sh"))
    run("shellcheck", *scripts, *ROOT.glob("tests/support/*.sh"))
    assert {path.name for path in scripts} == {*SCRIPTS, "common.sh", "node.sh", "build-image.sh"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_submits_the_same_job_by_itself_and_through_mason(beaker_service, submit, tmp_path, script):
    nodes, gpus, backend, model = SCRIPTS[script]
    variables = USER | {"MASON_SAVES_TO": tmp_path / "mason.json", "BEAKER_CLUSTER": "ai2/titan"}
    command = words_of(tmp_path, script, "--run.name", "first", "--env.system_prompt", AWKWARD, **variables)
    assert f"{beaker_service.url}/ex/experiment-1" in submit(*command, **variables).stdout
    submit(*command, "--mason", MASON, **variables)
    ((task,),), mason = (
        (one["tasks"] for one in beaker_service.experiments),
        json.loads((tmp_path / "mason.json").read_text()),
    )
    assert (task["replicas"], task["resources"]["gpuCount"]) == (mason["num_nodes"], mason["gpus"]) == (nodes, gpus)
    assert task["constraints"]["cluster"] == mason["cluster"] == ["ai2/titan"]
    assert task["context"]["preemptible"] and mason["preemptible"] and mason["workspace"] == "team/agents"
    assert ("OPEN_SANDBOX_DOMAIN=sandbox.test" in mason["env"]) == (backend == "opensandbox")
    assert ("MODAL_TOKEN_SECRET=MODAL_TOKEN_SECRET" in mason["secret"]) == (backend == "modal")

    node, runs = as_received(task["arguments"][0], tmp_path)
    (other := tmp_path / "mason").mkdir()
    masons_node, masons_runs = as_received(mason["command"], other)
    assert masons_node == node and [config for _, config in masons_runs] == [config for _, config in runs]
    assert ("--podman" in node) == ("BEAKER_ALLOW_SUBCONTAINERS=1" in mason["env"]) == (backend == "docker")
    expected = [("train", "first")] if model else [("loadtest", "first-1"), ("loadtest", "first-2")]
    assert [(words[0], config.run.name) for words, config in runs] == expected
    assert len({config.run.dir for _, config in runs}) == len(runs)
    for _, config in runs:
        assert config.run.dir.startswith("/weka/oe-adapt-default/") and f"--sweep={config.run.dir}" in node
        assert (config.sandbox.backend, config.sandbox.app, config.env.system_prompt) == (backend, "first", AWKWARD)
        assert config.sandbox.image_prefix == (None if backend == "modal" else "mirror.test/hub")
        assert config.sandbox.opensandbox.domain is None
        assert config.model.name.endswith(model) if model else config.pool.size == 1024


def test_a_script_takes_grpo_fasts_mirror_and_can_be_made_not_preemptible(beaker_service):
    variables = USER | beaker_service.env | {"IMAGE_PREFIX": "", "SWERL_OPENSANDBOX_IMAGE_PREFIX": "old.test/hub"}
    run(LAUNCH / "toy-opensandbox.sh", "--cluster", "a/no-weka", "--no-preemptible", **variables)
    ((task,),) = (one["tasks"] for one in beaker_service.experiments)
    assert not task["context"].get("preemptible") and "--sandbox.image_prefix=old.test/hub" in task["arguments"][0]


def test_secrets_are_looked_up_by_name_and_the_users_own_come_first(beaker_service, submit):
    beaker_service.secrets = ["WANDB_API_KEY", "ada_WANDB_API_KEY", "HF_TOKEN", "MODAL_TOKEN_ID", "other"]
    flags = ["--json", "--sandbox.backend", "modal", "--wandb.enabled", "true", "--secret", "MINE=other"]
    done = submit(*TOY, *flags, WANDB_API_KEY="value-in-the-shell")
    (spec,) = beaker_service.experiments
    assert {one["name"]: one["secret"] for one in spec["tasks"][0]["envVars"] if "secret" in one} == {
        "WANDB_API_KEY": "ada_WANDB_API_KEY",
        "HF_TOKEN": "HF_TOKEN",
        "MODAL_TOKEN_ID": "MODAL_TOKEN_ID",
        "MINE": "other",
    }
    assert json.loads(done.stdout)["spec"] == spec and "The job gets no MODAL_TOKEN_SECRET" in done.stderr
    assert "value-in-the-shell" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("state", "flags", "variables", "status", "message"),
    [
        ({}, ["--secret", "K=absent"], {}, 2, "--secret K: the workspace has no secret of the name"),
        ({}, ["--workspace", "team/typo"], {}, 2, "Beaker has no workspace team/typo"),
        ({}, ["--image", ""], {}, 2, "--image: not given"),
        ({}, [], {"BEAKER_CONFIG": "nowhere"}, 2, "Set BEAKER_TOKEN"),
        ({}, [], {"BEAKER_TOKEN": "expired"}, 1, "Beaker: invalid token"),
        ({"refusal": "no such budget"}, [], {}, 2, "Beaker refused the job: [code=400] no such budget"),
    ],
)
def test_a_failed_submission_says_why(beaker_service, submit, state, flags, variables, status, message):
    vars(beaker_service).update(state)
    stderr = submit(*TOY, *flags, status=status, **variables).stderr
    assert message in stderr and "Traceback" not in stderr and not beaker_service.experiments


def test_a_beaker_that_is_down_is_given_up(beaker_service):
    """In a process of its own, which must end although beaker-py goes on trying."""
    beaker_service.is_down = True
    stderr = run("sandloop", *TOY, "--submit-timeout", 0.2, status=1, **beaker_service.env).stderr
    assert "Beaker gave no answer in 0.2 s" in stderr and "Traceback" not in stderr and not beaker_service.experiments


def test_a_failing_mason_fails_the_launch(submit):
    assert "mason.py ended with status 3" in submit(*TOY, "--mason", "sh -c 'exit 3'", status=1).stderr


def test_a_job_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        flags = ["ray", "--address", address, "--submit-timeout", "0.2"]
        stderr = run(LAUNCH / "toy-modal.sh", *flags, status=1, no_proxy="127.0.0.1").stderr
    assert f"Ray's job server at http://{address} gave no answer in 0.2 s" in stderr


SERVICE = ("launch", "beaker", "serve.toml", "--serve", "--cluster", "a/any", "--image", "ada/i", "--json")


def test_a_service_gets_its_key_as_a_secret_and_its_address_is_the_leaders(beaker_service, submit, tmp_path):
    (tmp_path / "serve.toml").write_text("serve.models = ['Qwen/*']\nserve.port = 9000\n")
    assert "The service needs a key" in submit(*SERVICE, status=2).stderr and not beaker_service.experiments
    beaker_service.secrets = ["ada_SANDLOOP_API_KEY"]
    beaker_service.nodes = ["leader.test", "follower.test"]
    done = submit(*SERVICE, "--num_nodes", "2", SANDLOOP_API_KEY="value-in-the-shell")
    assert json.loads(done.stdout)["service_url"] == "http://leader.test:9000"
    assert "value-in-the-shell" not in done.stdout + done.stderr + json.dumps(beaker_service.experiments)
    ((task,),) = (one["tasks"] for one in beaker_service.experiments)
    assert {"name": "SANDLOOP_API_KEY", "secret": "ada_SANDLOOP_API_KEY"} in task["envVars"]
    _, ((words, config),) = as_received(task["arguments"][0], tmp_path)
    assert (words[0], config.serve.host, task["resources"].get("gpuCount", 0)) == ("serve", "0.0.0.0", 0)

    beaker_service.nodes = [""]
    queued = submit(*SERVICE[:-1], "--submit-timeout", "4")
    assert "/ex/experiment-2" in queued.stdout and "log will have the service's address" in queued.stdout


@pytest.mark.parametrize(("count", "each", "size"), [(1, 1, (1, 1)), (3, 4, (2, 8)), (5, 3, (3, 6))])
def test_a_service_asks_for_gpus_only_for_its_engines(submit, tmp_path, count, each, size):
    (tmp_path / "serve.toml").write_text(
        f"model.name = 'a/b'\nengine = {{ count = {count}, tensor_parallel = {each} }}"
    )
    (task,) = json.loads(submit(*SERVICE, "--dry-run").stdout)["spec"]["tasks"]
    assert (task["replicas"], task["resources"]["gpuCount"]) == size
