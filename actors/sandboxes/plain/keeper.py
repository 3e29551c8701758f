"""The server that forks a worker's plain sandboxes, and the keeper of each.

    server: under bwrap, where it sees the system folders, read-only, and nothing of the user's
      keeper: user, network, mount and pid namespaces; a tmpfs of `sandbox.disk`
        agent's supervisor: that tmpfs as its root, its own pids
        grader's supervisor: its own root and pids, with the agent's files bound in

Agent and grader are siblings, so they share files and loopback but neither sees the other's processes. No program is
started for any of them, which makes a create cheap and lets all the sandboxes share most of Python's memory.

Each of these processes is the first of a pid namespace, so all below it ends with it.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys

from sandloop.actors.images import namespaces
from sandloop.actors.sandboxes.local import keeping
from sandloop.actors.sandboxes.local.digest import Digester
from sandloop.actors.sandboxes.local.supervisor import START_ANEW, Supervisor, drop_capabilities
from sandloop.actors.sandboxes.plain import roots

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any, NoReturn

    from sandloop.actors.sandboxes.plain.roots import Layout
else:
    import _signal as signal  # The wrapper imports enum.

MAX_REQUEST = 1 << 16
_A_SIDE = namespaces.MOUNTS | namespaces.PIDS | namespaces.IPC


def _start(new_namespaces: int, work: Callable[[], None]) -> int:
    pid = keeping.clone(new_namespaces | signal.SIGCHLD)
    if not pid:
        _run_and_exit(work)
    return pid


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except Exception as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _map_root() -> None:
    """In a new user namespace, whose one user is the one who made it."""
    keeping.write_file("/proc/self/setgroups", "deny")
    keeping.write_file("/proc/self/uid_map", "0 0 1")
    keeping.write_file("/proc/self/gid_map", "0 0 1")


class _Keeper:
    def __init__(self, layout: Layout, config: dict[str, Any], descriptors: list[int]) -> None:
        """Any descriptors after the first four only stay open."""
        self._layout = layout
        self._config = config
        self._orders, self._errors, self._announcement, self._agent_socket = descriptors[:4]

    def keep(self) -> None:
        for source, target in ((self._orders, 0), (self._errors, 2)):
            os.dup2(source, target)
            os.close(source)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keeping.set_command_line(b"keeper\0" + self._config["label"], padding=b" ")
        self._announce()
        _map_root()
        if self._config["own_network"]:
            keeping.bring_up_loopback()
        if self._config["resolver"]:
            roots.set_resolver(self._config["resolver"])
        roots.mount_memory(roots.AGENTS_ROOT, self._config["disk"])
        agent = _start(_A_SIDE, self._supervise_agent)
        os.close(self._agent_socket)
        ended = keeping.open_process(agent)
        while keeping.wait_for_grading(ended):
            grader = _start(_A_SIDE, self._supervise_grader)
            pid, status = os.wait()
            if pid != grader or os.waitstatus_to_exitcode(status) != START_ANEW:
                return

    def _announce(self) -> None:
        """The worker is in another pid namespace, so it gets a descriptor with which to end this process."""
        own = keeping.open_process(os.getpid())
        keeping.send_descriptor(self._announcement, own)
        os.close(own)
        os.close(self._announcement)

    def _enter(self, root: str, side: dict[str, Any]) -> None:
        keeping.set_command_line(b"init", padding=b"\0")
        roots.enter(root, self._layout, side["folders"])
        # The limit on processes is counted for each user namespace, so the two sides do not share it.
        namespaces.unshare(namespaces.USERS)
        _map_root()
        drop_capabilities()

    def _supervise_agent(self) -> None:
        os.dup2(self._agent_socket, 0)
        os.close(self._agent_socket)
        side = self._config["agent"]
        self._enter(roots.AGENTS_ROOT, side)
        Supervisor(side, digest=Digester(side["workdir"], side["env"]["HOME"]).take).serve()

    def _supervise_grader(self) -> None:
        side = self._config["grader"]
        roots.mount_memory(roots.GRADERS_ROOT, side["disk"])
        roots.share_with_grader(self._layout)
        self._enter(roots.GRADERS_ROOT, side)
        Supervisor(side).serve()


def serve(layout: Layout) -> None:
    """A request on descriptor 0 is a sandbox's config, with descriptors. It ends when that socket closes."""
    sys.meta_path.clear()  # In a sandbox, an import could run the agent's code.
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the keepers.
    # A collection would write to every object, and so give each sandbox its own copy of them all.
    gc.freeze()
    while True:
        request, descriptors = keeping.receive_request(MAX_REQUEST)
        if not request:
            return
        config = marshal.loads(request)
        new_namespaces = namespaces.USERS | namespaces.MOUNTS | namespaces.PIDS
        if config["own_network"]:
            new_namespaces |= namespaces.NETWORK
        try:
            _start(new_namespaces, _Keeper(layout, config, descriptors).keep)
        except OSError as error:
            os.write(descriptors[1], str(error).encode())
        for descriptor in descriptors:
            os.close(descriptor)
