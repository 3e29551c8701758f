"""The server that forks a worker's plain sandboxes, and the keeper of each.

    server: under bwrap, where it sees the system folders, read-only, and nothing of the user's
      keeper: user, network, mount and pid namespaces; a tmpfs of `sandbox.disk`
        agent's supervisor: that tmpfs as its root, its own pids
        attendant: joins the keeper's namespaces once a listener or a grader is needed
          grader's supervisor: its own root and pids, with the agent's files bound in

Agent and grader are siblings, so they share files and loopback but neither sees the other's processes. Python is
started for none of them, which makes a create cheap and lets all the sandboxes share most of its memory. Each fork of
it still costs most of a megabyte, so a keeper that has done its work becomes a waiting `sh`.

The server, the keeper and each supervisor are the first process of a pid namespace, so all below one ends with it.
If the server dies, its sandboxes therefore end, and their episodes are recovered.
"""

from __future__ import annotations

import gc
import marshal
import os
import select
import sys

from sandloop.actors.images import namespaces
from sandloop.actors.sandboxes.local import keeping
from sandloop.actors.sandboxes.local.digest import Digester
from sandloop.actors.sandboxes.local.supervisor import START_ANEW, Supervisor, keep_capabilities, limit_capabilities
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


def _take_over(orders: int, errors: int) -> None:
    """As descriptors 0 and 2, where the server has its own."""
    for source, target in ((orders, 0), (errors, 2)):
        os.dup2(source, target)
        os.close(source)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _enter(root: str, layout: Layout, side: dict[str, Any]) -> None:
    keeping.set_command_line(b"init", padding=b"\0")
    roots.enter(root, layout, side["folders"])
    # The limit on processes is counted for each user namespace, so the two sides do not share it.
    namespaces.unshare(namespaces.USERS)
    _map_root()
    limit_capabilities(frozenset())
    keep_capabilities(0)


def _keep(layout: Layout, config: dict[str, Any], descriptors: list[int]) -> None:
    """Any descriptors after the first three only stay open, in the agent's supervisor."""
    errors, agent_socket, announcement = descriptors[:3]
    _take_over(agent_socket, errors)
    keeping.set_command_line(b"keeper\0" + config["label"], padding=b" ")
    # The worker is in another pid namespace, so it gets a descriptor with which to end this process.
    own = keeping.open_process(os.getpid())
    keeping.send_descriptor(announcement, own)
    os.close(own)
    _map_root()
    if config["own_network"]:
        keeping.bring_up_loopback()
    if config["resolver"]:
        roots.set_resolver(config["resolver"])
    roots.mount_memory(roots.AGENTS_ROOT, config["disk"])
    # Only the supervisor keeps the other end of this pipe, so the `read` ends when that does.
    lifeline, _ = os.pipe()
    _start(_A_SIDE, lambda: _supervise_agent(layout, config["side"], announcement))
    os.dup2(lifeline, 0)
    # The label cannot be read while the program changes, so the worker waits until this socket is closed.
    os.set_inheritable(announcement, True)
    os.execve("/bin/sh", ["sh", "-c", f"exec {announcement}>&-; read line", config["label"]], {})


def _supervise_agent(layout: Layout, side: dict[str, Any], announcement: int) -> None:
    os.close(announcement)
    _enter(roots.AGENTS_ROOT, layout, side)
    Supervisor(side, digest=Digester(side["workdir"], side["env"]["HOME"]).take).serve()


def _join(keeper: int, kinds: list[str]) -> None:
    """`keeper` is a process's descriptor. Only from Linux 5.8 can its namespaces be joined by that alone."""
    with open(f"/proc/self/fdinfo/{keeper}", "rb") as file:
        words = file.read().split()
    pid = int(words[words.index(b"Pid:") + 1])
    opened = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    if select.select([keeper], [], [], 0)[0]:
        raise OSError("the sandbox has ended")  # Its pid may be another's by now.
    for namespace in opened:
        namespaces.join(namespace)
        os.close(namespace)


def _attend(layout: Layout, config: dict[str, Any], descriptors: list[int]) -> None:
    errors, orders, keeper = descriptors
    _take_over(orders, errors)
    _join(keeper, ["user", "mnt", "pid", "net"] if config["own_network"] else ["user", "mnt", "pid"])
    # Only a child is in the pid namespace that was joined.
    _start(0, lambda: _follow_orders(layout, config["side"], keeper))


def _follow_orders(layout: Layout, side: dict[str, Any], keeper: int) -> None:
    while keeping.wait_for_grading(keeper):
        grader = _start(_A_SIDE, lambda: _supervise_grader(layout, side, keeper))
        if os.waitstatus_to_exitcode(os.waitpid(grader, 0)[1]) != START_ANEW:
            return


def _supervise_grader(layout: Layout, side: dict[str, Any], keeper: int) -> None:
    os.close(keeper)
    roots.mount_memory(roots.GRADERS_ROOT, side["disk"])
    roots.share_with_grader(layout)
    _enter(roots.GRADERS_ROOT, layout, side)
    Supervisor(side).serve()


def _start_as_asked(layout: Layout, config: dict[str, Any], descriptors: list[int]) -> None:
    if config["role"] == "attendant":
        _start(0, lambda: _attend(layout, config, descriptors))
        return
    new_namespaces = namespaces.USERS | namespaces.MOUNTS | namespaces.PIDS
    if config["own_network"]:
        new_namespaces |= namespaces.NETWORK
    _start(new_namespaces, lambda: _keep(layout, config, descriptors))


def serve(layout: Layout) -> None:
    """A request on descriptor 0 is a config, with descriptors of which the first is for errors.

    It ends when that socket closes.
    """
    sys.meta_path.clear()  # In a sandbox, an import could run the agent's code.
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps its children.
    # A collection would write to every object, and so give each sandbox its own copy of them all.
    gc.freeze()
    while True:
        request, descriptors = keeping.receive_request(MAX_REQUEST)
        if not request:
            return
        try:
            _start_as_asked(layout, marshal.loads(request), descriptors)
        except OSError as error:
            os.write(descriptors[0], str(error).encode())
        for descriptor in descriptors:
            os.close(descriptor)
