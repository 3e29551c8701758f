"""One node of a job. tests/e2e/test_cluster.py has two."""

import fcntl
import json
import shutil
import subprocess

import pytest

from sandloop.orchestrator.launch import node as node_module
from sandloop.orchestrator.launch.replicas import Replica
from tests.support.launching import AWKWARD, NODE, ON_ONE_ADDRESS, private, run, shell
from tests.support.processes import eventually, running, unique_sleep
from tests.support.services.fixtures import flags_of, on

# A driver that is killed while it has a sandbox.
KILLED = """
import asyncio, json, os, sys
from pathlib import Path
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.store.run_folder import open_run_folder

async def main(config):
    with open_run_folder(Path(sys.argv[1]), config) as folder:
        await (await open_backend(config.sandbox)).create(SandboxSpec(tags={"run": folder.run_id, "create": "1"}))
        os.kill(os.getpid(), 9)

asyncio.run(main(load_config(None, json.loads(sys.argv[2]))))
"""
# A head whose clock jumps an hour once the roll call has counted it.
IMPATIENT = """
import sys, time
from pathlib import Path
from sandloop.orchestrator.cli.main import main

clock = time.monotonic
time.monotonic = lambda: clock() + 3600 * (b"1 of 2 nodes have joined" in Path("log").read_bytes())
sys.exit(main(["launch", "node", "--wait-for-nodes", "400", "-c", "touch ran"]))
"""
TWO_REPLICAS = {"BEAKER_REPLICA_COUNT": 2, "BEAKER_LEADER_REPLICA_HOSTNAME": "10.77.0.1", "BEAKER_WORKLOAD_ID": "01JOB"}


def test_the_command_gets_its_words_and_gives_the_node_its_status(tmp_path):
    run(NODE, "--grace", "5", "sh", "-c", 'printf %s "$0" > got; exit 7', AWKWARD, cwd=tmp_path, status=7)
    assert (tmp_path / "got").read_text() == AWKWARD


def test_the_config_is_a_file_for_as_long_as_the_commands_run(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    node = ["sandloop", "launch", "node", f"--config-text={AWKWARD}"]
    run(*node, "-c", 'cp "$SANDLOOP_CONFIG" got; exit 3', cwd=tmp_path, status=3, TMPDIR=temporary)
    assert (tmp_path / "got").read_text() == AWKWARD
    assert list(temporary.iterdir()) == []


def test_commands_run_side_by_side_and_either_fails_the_job(tmp_path):
    first = "touch first; until [ -e second ]; do sleep 0.1; done; sleep 0.5; touch finished"
    second = "until [ -e first ]; do sleep 0.1; done; touch second; exit 3"
    run("sandloop", "launch", "node", "-c", first, "-c", second, cwd=tmp_path, status=3)
    assert (tmp_path / "finished").exists()


@pytest.mark.slow
async def test_a_signal_reaches_the_command_before_its_children_and_no_stranger(tmp_path):
    helper, stubborn, stranger = unique_sleep(), unique_sleep(), unique_sleep()
    saving = f"{helper} & trap 'sleep 0.5; kill -0 $! && exit 9' TERM; touch ready; wait"
    command = ["sandloop", "launch", "node", "--grace", "5", "-c", saving, "-c", f"trap '' TERM; {stubborn}"]
    with subprocess.Popen(stranger.split()) as other, subprocess.Popen(command, cwd=tmp_path, env=shell()) as node:
        try:
            await eventually(lambda: (tmp_path / "ready").exists() and running(stubborn))
            node.terminate()
            assert node.wait(120) == 9
            await eventually(lambda: not running(helper) and not running(stubborn))
            assert other.poll() is None
        finally:
            other.kill()
            node.kill()


@on("huggingface")
def test_the_janitor_sweeps_a_killed_run_but_not_one_that_another_job_has(service, tmp_path):
    killed = ["python", "-c", KILLED, tmp_path / "run", json.dumps(flags_of(service))]
    run(*killed, status=-9, **service.env)
    run_id = (tmp_path / "run/run_id").read_text().strip()
    # A job that never opened the folder, and one that lost it to another.
    run(NODE, "--sweep", tmp_path / "run", "false", status=1, **service.env)
    with (tmp_path / "run/run_id").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        run(NODE, "--sweep", "run", "sh", "-c", "echo >> run/attempt.json", cwd=tmp_path, **service.env)
    assert len(service.remains(run_id)) == 1
    assert "Destroyed 2 sandboxes" in run(NODE, "--sweep", tmp_path / "run", *killed, status=137, **service.env).stderr
    assert not service.remains(run_id)


def test_a_replica_without_a_head_fails_at_the_deadline(root_user, tmp_path):
    command = private(*ON_ONE_ADDRESS, NODE, "--wait-for-nodes", 0.2, "touch", "ran")
    stderr = run(*command, cwd=tmp_path, status=1, BEAKER_REPLICA_RANK=1, **TWO_REPLICAS).stderr
    assert "After 0.2 s, no Ray head answers at 10.77.0.1:" in stderr and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_head_that_nobody_joins_fails_at_the_deadline(root_user, tmp_path):
    command = private(*ON_ONE_ADDRESS, "sh", "-c", 'exec python -c "$0" 2>> log', IMPATIENT)
    run(*command, cwd=tmp_path, status=1, **TWO_REPLICAS)
    assert "After 400 s, not all 2 nodes have joined." in (tmp_path / "log").read_text()
    assert not (tmp_path / "ran").exists()


def test_a_replica_joins_a_head_that_answered_only_once(monkeypatch):
    answers, started = iter(["10.77.0.2", TimeoutError(), ConnectionRefusedError()]), []
    monkeypatch.setattr(node_module, "reach", lambda *_: next(answers))
    monkeypatch.setattr(node_module, "Child", lambda _, command, __: started.extend(command))
    monkeypatch.setattr(node_module.Node, "_ended_service", lambda _: None)
    monkeypatch.setattr(node_module, "reap_orphans", lambda _: None)
    monkeypatch.setattr(node_module, "_HEAD_POLL", 0)
    node = node_module.Node(node_module.NodeSettings([], [], False, 60, 60))
    assert node._serve(Replica(1, 2, "first", 20000), "10.77.0.1") == 0
    assert {"--node-ip-address=10.77.0.2", "--address=10.77.0.1:20000"} <= set(started)


def test_a_run_on_one_of_several_replicas_needs_their_cluster(tmp_path):
    command = ["sandloop", "loadtest", "--episodes", 1, "--pool.size", 1]
    stderr = run(*command, cwd=tmp_path, status=2, **TWO_REPLICAS).stderr
    assert "RAY_ADDRESS: not set" in stderr and "launch/node.sh" in stderr


@pytest.mark.slow
def test_a_node_starts_podman_for_its_command(root_user, tmp_path):
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    (tmp_path / "containers.conf").write_text('[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n')
    apart = (
        'for folder in /var/lib /dev/shm /etc/cni; do [ ! -d $folder ] || mount -t tmpfs none $folder; done; exec "$@"'
    )
    janitor = [NODE, "--podman", "sandloop", "janitor", "--sandbox.backend", "docker"]
    command = private(*ON_ONE_ADDRESS, "sh", "-ec", apart, "sh", *janitor)
    done = run(*command, CONTAINERS_CONF=tmp_path / "containers.conf", STORAGE_DRIVER="vfs", HOME=tmp_path)
    assert "Found 0 sandboxes on docker" in done.stderr
