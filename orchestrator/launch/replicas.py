"""A job's replicas as a Ray cluster: who leads, where, and how each starts Ray."""

import hashlib
import ipaddress
import os
import socket
import sys
import zlib
from dataclasses import dataclass

from sandloop.actors.errors import BadInputError

_CONNECT_TIMEOUT = 5.0
# Between the ports of Ray's workers and those that Linux hands out.
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Replica:
    """This node's place among a Beaker job's nodes. Rank 0 is the leader, which starts Ray's head at `port`."""

    rank: int
    count: int
    leader: str
    port: int

    @classmethod
    def from_variables(cls) -> "Replica":
        rank = _number("BEAKER_REPLICA_RANK", 0)
        count = _number("BEAKER_REPLICA_COUNT", 1)
        leader = os.environ.get("BEAKER_LEADER_REPLICA_HOSTNAME", "")
        if rank >= count:
            raise BadInputError(f"BEAKER_REPLICA_RANK is {rank}, but BEAKER_REPLICA_COUNT is {count}.")
        if count > 1 and not leader:
            raise BadInputError("BEAKER_LEADER_REPLICA_HOSTNAME: not set. The task needs leader selection.")
        # Jobs that share a host share its ports, and a replica must not join another job's head.
        return cls(rank, count, leader, _PORTS[zlib.crc32(_job_id().encode()) % len(_PORTS)])

    def leader_ip(self) -> str | None:
        try:
            ip = socket.gethostbyname(self.leader)
        except (OSError, UnicodeError):
            return None
        # Many hosts resolve their own name to loopback, where the other replicas could not reach the head.
        if self.rank == 0 and ipaddress.ip_address(ip).is_loopback:
            from ray.util import get_node_ip_address

            return str(get_node_ip_address())
        return ip


def _job_id() -> str:
    return os.environ.get("BEAKER_WORKLOAD_ID") or os.environ.get("BEAKER_EXPERIMENT_ID", "")


def ray_token() -> dict[str, str]:
    """Ray needs the same token on every node. Unless the user gives one, the nodes share only the job's id."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ or not _job_id():
        return {}
    return {"RAY_AUTH_TOKEN": hashlib.sha256(f"sandloop {_job_id()}".encode()).hexdigest()}


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise BadInputError(f"{variable}: should be a number, not {text!r}.")
    return int(text)


def reach(ip: str, port: int) -> str | OSError:
    """This node's address on the way there, or why there is no way."""
    try:
        with socket.create_connection((ip, port), _CONNECT_TIMEOUT) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        return error


def ray_head(ip: str, port: int, client_port: int) -> list[str]:
    """The client server cannot be turned off, and two jobs on a node would both ask for its default port."""
    head = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}", "--include-dashboard=false"]
    return [*_ray_start(ip), *head]


def ray_follower(own_ip: str, head_ip: str, port: int) -> list[str]:
    return [*_ray_start(own_ip), f"--address={head_ip}:{port}"]


def _ray_start(own_ip: str) -> list[str]:
    """With `--block`, Ray's processes stay the command's children. Its other ports are any that are free."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--node-ip-address={own_ip}", "--dashboard-agent-listen-port=0"]
    return [*command, "--min-worker-port=0", "--max-worker-port=0"]
