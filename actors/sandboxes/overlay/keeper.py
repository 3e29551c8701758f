"""The process that makes a sandbox on an image, and later supervises its grader.

    keeper: a user namespace with the image's ids; network, IPC and mount namespaces
      agent's supervisor: the first process of a pid namespace, in the root
        commands: in a user namespace within the keeper's
      grader's commands: in that pid namespace and that root too, with their own folders mounted on it

So the tests see the agent's files and processes, as in a container. The agent cannot see or trace their processes,
which belong to an outer user namespace. Both supervisors run the node's Python and load all of it first, so the image
needs none.

It takes its orders on descriptor 0, and ends with the sandbox when that closes.
"""

from __future__ import annotations

import _socket  # The wrapper is slow to import.
import ctypes
import marshal
import os
import resource
import struct
import sys

from sandloop.actors.images import namespaces
from sandloop.actors.images.namespaces import Inside, count_of, libc, open_path
from sandloop.actors.sandboxes.local.broker import feign_changes_of_user
from sandloop.actors.sandboxes.local.digest import Digester
from sandloop.actors.sandboxes.local.keeping import bring_up_loopback, set_command_line, wait_for_grading, write_file
from sandloop.actors.sandboxes.local.supervisor import Supervisor
from sandloop.actors.sandboxes.overlay import roots
from sandloop.actors.sandboxes.overlay.users import (
    CAP_SYS_PTRACE,
    CONTAINER_CAPABILITIES,
    UnfitImageError,
    User,
    become,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from sandloop.actors.images.namespaces import IdMap

UNFIT = "unfit: "
"""How the message starts when the fault is the image's."""
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_SCOPE_SIGNAL = 2
_SIGKILL = 9
_APT_SETTINGS = "/etc/apt/apt.conf.d"


def _replace(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path):
        os.unlink(path)
    write_file(path, text)


def _keep_signals_inside() -> None:
    """From Linux 6.12 the agent cannot signal the tests. Before that it can, as in a container."""
    ruleset = struct.pack("3Q", 0, 0, _LANDLOCK_SCOPE_SIGNAL)
    descriptor = libc.syscall(_LANDLOCK_CREATE_RULESET, ruleset, ctypes.c_size_t(len(ruleset)), 0)
    if descriptor >= 0:
        libc.syscall(_LANDLOCK_RESTRICT_SELF, descriptor, 0)
        os.close(descriptor)


def _make_network(groups: int) -> None:
    namespaces.unshare(namespaces.NETWORK)
    bring_up_loopback()
    # No command has a capability over the network. These give what a container's root would use one for.
    write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    write_file("/proc/sys/net/ipv4/ping_group_range", f"0 {groups - 1}")


class _Keeper:
    def __init__(self, config: dict[str, Any], agent_socket: int) -> None:
        self._agent_socket = agent_socket
        self._config = config
        self._ids: IdMap = config["ids"]
        self._has_all_ids = count_of(self._ids["users"]) > 1

    def set_up(self) -> None:
        config = self._config
        os.umask(0o022)
        os.chdir(config["cache"])
        namespaces.enter_user_namespace(self._ids)
        namespaces.unshare(namespaces.MOUNTS | namespaces.IPC | namespaces.HOST_NAME)
        # While it is still the user, whose folders may be closed to the image's root.
        layers = [open_path(path) for path in config["layers"]]
        shared = {path: open_path(path) for path in config["shared"]}
        namespaces.become_root()
        _socket.sethostname("sandbox")
        if config["own_network"]:
            _make_network(count_of(self._ids["groups"]))
        roots.build_root(layers, shared, config["disk"], self._has_all_ids)
        with Inside(roots.ROOT):
            self._agent = self._user(config["agent"])
            self._grader = self._user(config["grader"])
            self._furnish()
            self._absent = [path for path in config["unwanted"] if not os.path.lexists(path)]
        self._agents_namespace = self._namespace_for(self._agent, config["agent"])
        self._graders_namespace = None
        if self._grader.uid and not self._has_all_ids:
            self._graders_namespace = self._namespace_for(self._grader, config["grader"])
        # As under Docker. In a namespace of its own, the agent could move the grader's folders away.
        write_file("/proc/sys/user/max_user_namespaces", "0")
        if not self._has_all_ids:
            feign_changes_of_user()

    def _user(self, side: dict[str, Any]) -> User:
        """Also completes that side's config with what only the image's files tell."""
        user = User(side["user"])
        is_beyond = user.uid >= count_of(self._ids["users"]) or max(user.groups) >= count_of(self._ids["groups"])
        if self._has_all_ids and is_beyond:
            raise UnfitImageError(f"gives the user {side['user']} a higher id than this machine can map")
        side["env"].setdefault("HOME", user.home if user.home != "/" and os.path.isdir(user.home) else "/tmp")
        folders = [folder for folder in side["env"]["PATH"].split(":") if folder.startswith("/")]
        shells = [f"{folder}/bash" for folder in ("/bin", "/usr/bin", *folders)]
        side["bash"] = next((shell for shell in shells if os.access(shell, os.X_OK)), None)
        if not side["bash"]:
            raise UnfitImageError("has no bash")
        return user

    def _owner(self, user: User) -> tuple[int, int]:
        return (user.uid, user.gid) if self._has_all_ids else (0, 0)

    def _furnish(self) -> None:
        for path, text in self._config["files"].items():
            _replace(path, text)
        if not os.path.lexists("/tmp"):
            os.mkdir("/tmp")
            os.chmod("/tmp", 0o1777)
        for path in self._config["folders"]:
            if not os.path.lexists(path):
                os.makedirs(path)
                os.chown(path, *self._owner(self._agent))
        if not self._has_all_ids and os.path.isdir(_APT_SETTINGS):
            # apt would change to a user of its own, and notice that it has not.
            _replace(f"{_APT_SETTINGS}/99sandloop", 'APT::Sandbox::User "root";\n')

    def _namespace_for(self, user: User, side: dict[str, Any]) -> int:
        """Its maker's limit on processes holds for all of its users together."""
        if self._has_all_ids:
            users = [(first, first, count) for first, _, count in self._ids["users"]]
            groups = [(first, first, count) for first, _, count in self._ids["groups"]]
        else:
            users = [(user.uid, 0, 1)]
            groups = [(user.gid, 0, 1)]
        before = resource.getrlimit(resource.RLIMIT_NPROC)
        limit = side["rlimits"]["RLIMIT_NPROC"]
        if before[1] == resource.RLIM_INFINITY or limit < before[1]:
            resource.setrlimit(resource.RLIMIT_NPROC, (limit, before[1]))
        try:
            return namespaces.new_user_namespace({"users": users, "groups": groups, "programs": []})
        finally:
            resource.setrlimit(resource.RLIMIT_NPROC, before)

    def _confine_agent(self) -> None:
        namespaces.join(self._agents_namespace)
        # Without tracing, root could not see the processes of the image's other users.
        become(self._agent, CONTAINER_CAPABILITIES | {CAP_SYS_PTRACE}, self._has_all_ids)

    def _confine_grader(self) -> None:
        self._graders_folders.enter()
        if self._graders_namespace is not None:
            namespaces.join(self._graders_namespace)
        become(self._grader, CONTAINER_CAPABILITIES, self._has_all_ids)

    def _supervise_agent(self) -> NoReturn:
        try:
            namespaces.die_with_parent()
            os.dup2(self._agent_socket, 0)
            os.close(self._agent_socket)
            # The tests may search the processes for the agent's `python`.
            set_command_line(b"init", padding=b"\0")
            side = self._config["agent"]
            digester = Digester(side["workdir"], side["env"]["HOME"], roots.open_writes())
            roots.enter_as_agent()
            _keep_signals_inside()
            Supervisor(side, self._confine_agent, digest=digester.take).serve()
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
        finally:
            os._exit(0)

    def _supervise_grader(self) -> None:
        self._graders_folders = roots.GradersFolders(self._config["disk"], self._owner(self._grader))
        for path in self._config["own"]:
            self._graders_folders.add(path)
        self._prepare_upload([])
        Supervisor(self._config["grader"], self._confine_grader, before_upload=self._prepare_upload).serve()

    def _prepare_upload(self, paths: list[str]) -> None:
        """Each step of a task uploads its tests, and the agent has been at work before each."""
        with Inside(roots.ROOT):
            for path in self._absent:
                roots.remove_file(path)
        self._graders_folders.add_new_tops(paths)

    def serve(self) -> None:
        sys.meta_path.clear()  # From here on an import could run the image's code.
        namespaces.unshare(namespaces.PIDS)
        first = os.fork()
        if not first:
            self._supervise_agent()
        os.close(self._agent_socket)
        if wait_for_grading(os.pidfd_open(first)):
            self._supervise_grader()
            return
        os.kill(first, _SIGKILL)
        os.waitpid(first, 0)


def main(config: int, agent_socket: int) -> NoReturn:
    """`config` is the descriptor of a file."""
    try:
        with open(config, "rb") as file:
            keeper = _Keeper(marshal.load(file), agent_socket)
        keeper.set_up()
        keeper.serve()
    except UnfitImageError as error:
        sys.exit(f"{UNFIT}{error}")
    except OSError as error:
        sys.exit(str(error))
    os._exit(0)


def try_overlay(ids: IdMap) -> None:
    try:
        namespaces.enter_user_namespace(ids)
        namespaces.unshare(namespaces.MOUNTS)
        namespaces.become_root()
        roots.try_replacing_a_folder()
    except OSError as error:
        sys.exit(str(error))
