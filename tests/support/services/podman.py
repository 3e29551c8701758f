"""The real Podman, in a network and mount namespace of its own, with its state in a temporary folder.

Its Docker Hub is a stand-in registry on that namespace's loopback. Without cgroups it ignores memory and pid limits.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.processes import in_pid_namespace_of
from tests.support.services.background import serve

_CLONE_NEWNET = 0x40000000
_START = """
ip link set lo up
[ ! -d /sys/fs/cgroup/unified ] || mount --bind /sys/fs/cgroup/unified /sys/fs/cgroup
mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mount -t tmpfs none /dev/shm
echo 127.0.0.1 localhost docker.io registry-1.docker.io > /run/hosts; mount --bind /run/hosts /etc/hosts
echo containers:100000:1000000 > /run/ids
for file in /etc/subuid /etc/subgid; do [ ! -e $file ] || mount --bind /run/ids $file; done
exec podman system service --time=0 "unix://$0"
"""
_CONTAINERS = """
[containers]
cgroups = "disabled"
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "cni"
network_config_dir = "{0}/cni"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 86400
runtime = "crun"
tmp_dir = "{0}/tmp"
"""
_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{0}/graph"\nrunroot = "{0}/run"'
_REGISTRIES = """
unqualified-search-registries = ["docker.io"]
[[registry]]
location = "docker.io"
insecure = true
[[registry]]
location = "127.0.0.1"
insecure = true
"""


def _with(own, conf):
    if conf is None:
        return own
    # Every job's container has that folder, but not every machine.
    theirs = conf.read_text().replace("/dev/mqueue:", "/dev/shm:")
    table = tomllib.loads(own)["containers"] | tomllib.loads(theirs)["containers"]
    lines = "".join(f"{name} = {json.dumps(value)}\n" for name, value in table.items())
    return f"[containers]\n{lines}{own[own.index('[network]') :]}"


def _listen_in(pid, port):
    def listen():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return socket.create_server(("127.0.0.1", port))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(listen).result()


class Podman:
    def __init__(self, registry, conf=None):
        """`conf` is the path of a containers.conf whose `containers` table is used too."""
        self.folder = folder = Path(tempfile.mkdtemp(prefix="podman"))
        self.socket, self.registry = folder / "api.sock", registry
        (folder / "cni").mkdir()
        network = {"cniVersion": "0.4.0", "name": "podman", "plugins": [{"type": "loopback"}]}
        (folder / "cni/podman.conflist").write_text(json.dumps(network))
        files = {
            "CONTAINERS_CONF": _with(_CONTAINERS.format(folder), conf),
            "CONTAINERS_REGISTRIES_CONF": _REGISTRIES,
            "CONTAINERS_STORAGE_CONF": _STORAGE.format(folder),
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--mount", "sh", "-ec", _START, self.socket],
                env={"PATH": os.environ["PATH"], "HOME": str(folder)} | {name: str(folder / name) for name in files},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.api = httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket)), base_url="http://e", timeout=120)
        while not self.socket.exists():
            assert self.process.poll() is None, (folder / "log").read_text()
            time.sleep(0.02)
        self._namespace = os.readlink(f"/proc/{self.process.pid}/ns/mnt")
        _, self._stop_registry = serve(registry.handle, _listen_in(self.process.pid, 80))
        self.url, self.env = f"unix://{self.socket}", {}
        self.settings = {"backend": "docker", "image": "base", "docker": {"hosts": [self.url]}}
        self.pull("base")

    def pull(self, name):
        self.api.post("/images/create", params={"fromImage": name, "tag": "latest"}).raise_for_status()

    def containers(self, mark=None):
        listed = self.api.get("/v4.0.0/libpod/containers/json", params={"all": True}).raise_for_status().json()
        return [one for one in listed if mark in (None, one["Id"], *(one["Labels"] or {}).values())]

    def images(self):
        return [name for image in self.api.get("/images/json").json() for name in image["RepoTags"] or ()]

    def remains(self, mark):
        return sorted(container["Id"] for container in self.containers(mark))

    def processes(self, mark):
        return [process for one in self.containers(mark) if one["Pid"] for process in in_pid_namespace_of(one["Pid"])]

    def _own_processes(self):
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{pid}/ns/mnt") == self._namespace:
                    yield psutil.Process(pid)

    def end_idle_monitors(self):
        """Each exec leaves one, which slows every look at /proc and, at `exit_command_delay`, starts a whole Podman."""
        for process in self._own_processes():
            with contextlib.suppress(OSError, psutil.Error):
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                if "--exec-attach" in process.cmdline() and not children:
                    process.kill()

    def close(self):
        for container in self.containers():
            self.api.delete(f"/v4.0.0/libpod/containers/{container['Id']}", params={"force": True, "timeout": 0})
        self._stop_registry()
        for process in self._own_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()  # The search above can miss it.
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
