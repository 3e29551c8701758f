"""A user's shell for `sandloop launch`, and what its dry runs print."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sandloop.orchestrator.config import load_config
from tests.conftest import ROOT

LAUNCH = ROOT / "launch"
NODE = str(LAUNCH / "node.sh")
MASON = ROOT / "tests/support/mason.py"
AWKWARD = """it's "so" $HOME `id` $(id) {a} </b> \\n \\ ; & | é accelerate --num_processes 2\nand a second line"""
# Goes after `private`. Ray wants an address that is not loopback; this one leads nowhere.
ON_ONE_ADDRESS = (
    *("sh", "-ec"),
    """mount -t tmpfs none /run; ip link set lo up; ip address add 10.77.0.1/32 dev lo
    RAY_TMPDIR=/run RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=500000000 exec "$@" """,
    "sh",
)
_NOT_INHERITED = ("BEAKER_", "OPEN_SANDBOX_", "MODAL_", "DOCKER", "WANDB_", "RAY_", "IMAGE_PREFIX", "SWERL_")
# In place of sandloop on a node. It runs the commands of `launch node`, and keeps each one's words and config.
_RECORDER = r"""#!/bin/bash
[[ $1 == launch ]] || { cp "$2" config.toml; printf '%s\0' "$@" > "run-$(ls | wc -l)"; exit; }
printf '%s\0' "$@" > node
export SANDLOOP_CONFIG=$PWD/sent.toml
while (($#)); do
  [[ $1 != --config-text=* ]] || printf %s "${1#*=}" > "$SANDLOOP_CONFIG"
  [[ $1 != -c ]] || bash -c "$2"
  shift
done
"""


def shell(**variables):
    """It knows no account, so nothing can be sent to a real service."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "BEAKER_CONFIG": os.devnull, "LOGNAME": "ada"}
    return env | {"RAY_USAGE_STATS_ENABLED": "0"} | {name: str(value) for name, value in variables.items()}


def run(*command, status=0, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        env=shell(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=550,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def private(*command):
    """As the first process of new namespaces, with no network, so that all that it starts ends with it."""
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    return ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc", *command]


def beaker_task(config, *flags):
    done = run("sandloop", "launch", "beaker", LAUNCH / "configs" / config, "--dry-run", "--json", *flags)
    return json.loads(done.stdout)["spec"]["tasks"][0]


def as_received(command, folder):
    """Passes a job's command through a shell. Returns the words that the node gets, and each run's words and config."""
    (folder := folder / "node").mkdir()
    (folder / "sandloop").write_text(_RECORDER)
    (folder / "sandloop").chmod(0o755)
    run("bash", "-c", command, cwd=folder, PATH=f"{folder}:{os.environ['PATH']}", TMPDIR=folder)
    node, *runs = (path.read_text().split("\0")[:-1] for path in [folder / "node", *sorted(folder.glob("run-*"))])

    def config(words):
        pairs = [word.removeprefix("--").split("=", 1) for word in words[2:]]
        return load_config(folder / "config.toml", {key: value for key, value in pairs if "." in key})

    return node, [(words, config(words)) for words in runs]
