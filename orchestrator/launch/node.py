"""What every replica of a job runs. Together they form a Ray cluster; the first runs the commands, and then sweeps.

One replica alone forms none: its run starts Ray itself, on loopback. Nor does one that is already in a cluster.
"""

import logging
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.process import reserved_port
from sandloop.orchestrator.cluster.signals import Interrupted
from sandloop.orchestrator.config.ray_environment import joins_a_cluster
from sandloop.orchestrator.launch.children import Child, end, reap_orphans, wait_until
from sandloop.orchestrator.launch.replicas import Replica, ray_follower, ray_head, ray_token, reach
from sandloop.orchestrator.launch.sweeping import Sweep

log = logging.getLogger("sandloop")

T = TypeVar("T")
_RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's default of 15, sandboxes and the driver would starve the learner.
    "RAY_worker_niceness": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray is ended only after the run, when there is nothing left to drain.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
_SERVICE_GRACE = 10.0
_HEAD_POLL = 1.0
# Longer than Ray's own patience with a silent head, so this never ends a node that Ray would have kept.
_HEAD_SILENCE = 120.0


@dataclass(frozen=True)
class NodeSettings:
    """The flags of `sandloop launch node`."""

    commands: Sequence[str]
    sweeps: Sequence[str]
    podman: bool
    wait_for_nodes: float
    grace: float
    config_text: str | None = None


def _way_to(ip: str, port: int) -> str | None:
    """This node's own address on the way there, or None if nothing answers."""
    answer = reach(ip, port)
    return answer if isinstance(answer, str) else None


class Node:
    """One replica of a job. It owns the services (Ray, Podman) and the commands that it starts, and ends them all."""

    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._services: list[Child] = []
        self._jobs: list[Child] = []
        self._signal = 0
        self._start_by = time.monotonic() + settings.wait_for_nodes

    def run(self) -> int:
        """Returns the exit status."""
        replica = None if joins_a_cluster() else Replica.from_variables()
        signal.signal(signal.SIGINT, self._note_signal)
        signal.signal(signal.SIGTERM, self._note_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Unless under nohup.
            signal.signal(signal.SIGHUP, self._note_signal)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandloop-node-")))
            stack.callback(lambda: end(self._services, _SERVICE_GRACE))
            if self._settings.config_text is not None:
                config = folder / "config.toml"
                config.write_text(self._settings.config_text, encoding="utf-8")
                os.environ["SANDLOOP_CONFIG"] = str(config)
            if self._settings.podman:
                self._start_podman(folder / "podman.sock")
            if replica and replica.count > 1:
                os.environ.update(_RAY_DEFAULTS | ray_token() | dict(os.environ))
                head_ip = self._await(replica.leader_ip, f"the name {replica.leader} was not found")
                if replica.rank:
                    return self._serve(replica, head_ip)
                self._lead(replica, head_ip, stack.enter_context(reserved_port(head_ip)))
            return self._run_commands()

    def _note_signal(self, number: int, _frame: object) -> None:
        if not self._signal:
            self._signal = number

    def _ended_service(self) -> str | None:
        ended = next((service for service in self._services if service.status is not None), None)
        return f"{ended.name} ended on this node, with status {ended.status}." if ended else None

    def _await(self, find: Callable[[], T | None], otherwise: str) -> T:
        """A wait of the start, all of which has one deadline. Returns what it found, since asking again may fail."""
        found: T | None = None

        def over() -> bool:
            nonlocal found
            if self._signal or self._ended_service():
                return True
            found = find()
            return bool(found)

        wait_until(over, self._start_by - time.monotonic())
        if self._signal:
            raise Interrupted(self._signal)
        problem = self._ended_service()
        if problem:
            raise RunError(problem)
        if not found:
            raise RunError(f"After {self._settings.wait_for_nodes:g} s, {otherwise}.")
        return found

    def _start_podman(self, socket: Path) -> None:
        if not shutil.which("podman"):
            raise BadInputError("--podman: podman is not installed on this node.")
        url = f"unix://{socket}"
        self._services.append(Child("Podman", ["podman", "system", "service", "--time=0", url], os.environ))
        self._await(socket.is_socket, "Podman has no socket")
        os.environ["DOCKER_HOST"] = url

    def _lead(self, replica: Replica, ip: str, client_port: int) -> None:
        if _way_to(ip, replica.port):
            raise RunError(f"Port {replica.port} of {replica.leader} is in use, so Ray cannot start there.")
        self._services.append(Child("Ray", ray_head(ip, replica.port, client_port), os.environ))
        self._await(lambda: _way_to(ip, replica.port), "Ray has not started")
        os.environ["RAY_ADDRESS"] = f"{ip}:{replica.port}"
        command = [sys.executable, "-P", "-m", "sandloop.orchestrator.launch.roll_call", str(replica.count)]
        roll_call = Child("the roll call", command, os.environ)
        try:
            self._await(lambda: roll_call.status is not None, f"not all {replica.count} nodes have joined")
        finally:
            end([roll_call], grace=0)
        if roll_call.status:
            raise RunError("Ray started, but could not be asked for its nodes.")

    def _serve(self, replica: Replica, head_ip: str) -> int:
        """Ends well when the head does, for any reason: the head's status is the job's, and it may be sweeping."""
        head = f"{replica.leader}:{replica.port}"
        log.info("Replica %d of %d waits for the Ray head at %s.", replica.rank, replica.count, head)
        own_ip = self._await(lambda: _way_to(head_ip, replica.port), f"no Ray head answers at {head}")
        self._services.append(Child("Ray", ray_follower(own_ip, head_ip, replica.port), os.environ))
        heard = time.monotonic()
        leave_by = math.inf
        while time.monotonic() < leave_by:
            # Ray ends here when the head does. That is a failure only if the head still answers afterwards.
            problem = self._ended_service()
            answer = reach(head_ip, replica.port)
            if isinstance(answer, ConnectionRefusedError) or time.monotonic() > heard + _HEAD_SILENCE:
                log.info("The head has ended, so this replica does too.")
                break
            if isinstance(answer, str):
                if problem:
                    raise RunError(problem)
                heard = time.monotonic()
            if self._signal:
                # A preemption signals all replicas at once, and the head needs this one's learners for its checkpoint.
                leave_by = min(leave_by, time.monotonic() + self._settings.grace)
            reap_orphans(self._services)
            time.sleep(_HEAD_POLL)
        return 128 + self._signal if self._signal else 0

    def _run_commands(self) -> int:
        sweeps = [Sweep(folder) for folder in self._settings.sweeps]

        def over() -> object:
            reap_orphans(self._services + self._jobs)
            return self._signal or self._ended_service() or all(job.status is not None for job in self._jobs)

        try:
            for command in self._settings.commands:
                self._jobs.append(Child("the command", ["bash", "-c", command], os.environ))
            wait_until(over, math.inf)
            problem = self._ended_service()
            if problem:
                log.warning("%s", problem)
        finally:
            end(self._jobs, self._settings.grace)
            unswept = [sweep for sweep in sweeps if not sweep.run()]
        for job in self._jobs:
            status = job.status
            if status != 0:
                return 1 if status is None else status
        return 1 if problem or unswept else 0
