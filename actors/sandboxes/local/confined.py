"""The supervisor of the nono backend. It stays outside the confinement, and confines each job that it forks.

Like `supervisor`, it starts once for each sandbox and imports little.
"""

import errno
import os
import sys

from sandloop.actors.sandboxes.local import broker
from sandloop.actors.sandboxes.local.supervisor import (
    DISK_LIMIT,
    DONE,
    HOST_DISK_FULL,
    Supervisor,
    keep_capabilities,
    prctl,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_CAP_DAC_READ_SEARCH = 2
_LOW_SPACE = 1 << 20


def _forbid_sockets() -> None:
    """Landlock does not guard Unix sockets, through which a command could reach Docker, Ray or the user's session."""
    broker.install_filter(broker.answering(["socket"], broker.FAIL | errno.EACCES))


def _drop_privileges(uid: "int | None", pass_closed_folders: bool) -> None:
    if uid is not None:
        for descriptor in (1, 2):
            os.fchown(descriptor, uid, uid)  # So that /dev/stdout opens.
        prctl(_PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    # An interpreter in root's home is behind a closed folder. Landlock still decides what may be opened.
    kept = 1 << _CAP_DAC_READ_SEARCH if uid is not None and pass_closed_folders else 0
    keep_capabilities(kept, inheritable=kept)
    if kept:
        prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_DAC_READ_SEARCH)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _disk_status(folder: str, limit: int) -> int:
    used = 0
    for _, _, names, parent in os.fwalk(folder):
        for name in names:
            try:
                used += os.stat(name, dir_fd=parent, follow_symlinks=False).st_blocks * 512
            except OSError:
                continue
    if used > limit:
        return DISK_LIMIT
    space = os.statvfs(folder)
    return HOST_DISK_FULL if space.f_bavail * space.f_frsize < _LOW_SPACE else DONE


def remove_folder(folder: str) -> None:
    """Also where the agent took away its own permissions, or nested folders deeper than Python recurses."""
    script = 'rm -rf -- "$0" || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
    os.spawnve(os.P_WAIT, "/bin/sh", ["sh", "-c", f"exec 2>/dev/null; {script}", folder], {"PATH": os.defpath})


def main(config: "dict[str, Any]") -> None:
    # The package around the extension imports pydantic, which takes ten times as long as the whole start.
    sys.path.append(config["nono_folder"])
    import _nono_py as nono

    rules = nono.CapabilitySet()
    for paths, mode in ((config["readable"], nono.AccessMode.READ), (config["writable"], nono.AccessMode.READ_WRITE)):
        for path in filter(os.path.exists, paths):
            if os.path.isdir(path):
                rules.allow_path(path, mode)
            else:
                rules.allow_file(path, mode)
    if not config["network"]:
        rules.block_network()

    # With an id of its own, a command owns nothing outside the sandbox.
    is_the_user = config["uid"] is None

    def confine() -> None:
        _drop_privileges(config["uid"], config["pass_closed_folders"])
        if is_the_user:
            prctl(_PR_SET_DUMPABLE, 1)  # So that the broker can serve an upload, which starts no new program.
        nono.apply_seccomp(rules)
        if not config["network"]:
            _forbid_sockets()

    def serve() -> None:
        Supervisor(config, confine, lambda: _disk_status(config["folder"], config["disk"])).serve()

    try:
        if not is_the_user:
            serve()
        elif broker.run_guarded(serve, config["writable"], broker.landlock_version()):
            sys.exit(1)
    finally:
        # Also when the worker was killed, and so cannot do it.
        remove_folder(config["folder"])
