"""An image's users, and how a command becomes one."""

from __future__ import annotations

import os

from sandloop.actors.sandboxes.local.supervisor import keep_capabilities, limit_capabilities

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, SYS_CHROOT, AUDIT_WRITE and
# SETFCAP: what root has in a container, but for raw sockets and devices.
CONTAINER_CAPABILITIES = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 29, 31})
CAP_SYS_PTRACE = 19
_MAX_TABLE = 16 << 20


class UnfitImageError(Exception):
    """The image lacks what its task needs of it. The message goes on from "the image NAME"."""


def _table(path: str, columns: int) -> list[list[str]]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        lines = file.read(_MAX_TABLE).decode(errors="replace").splitlines()
    rows = [line.split(":") for line in lines]
    return [row for row in rows if len(row) >= columns and row[2].isdecimal()]


class User:
    """`USER` or `USER:GROUP`, each a name or a number, as the `/etc` of the present root has it."""

    def __init__(self, text: str) -> None:
        name, _, group = text.partition(":")
        name = name or "0"
        accounts = [row for row in _table("/etc/passwd", 6) if name in (row[0], row[2]) and row[3].isdecimal()]
        if accounts:
            name, _, uid, gid, _, self.home = accounts[0][:6]
        elif name.isdecimal() or name == "root":
            uid = "0" if name == "root" else name
            gid = "0"
            self.home = "/"
        else:
            raise UnfitImageError(f"has no user {name}")
        groups = _table("/etc/group", 4)
        if group:
            gid = next((row[2] for row in groups if row[0] == group), "0" if group == "root" else group)
            if not gid.isdecimal():
                raise UnfitImageError(f"has no group {group}")
        self.uid = int(uid)
        self.gid = int(gid)
        joined = [] if group else [int(row[2]) for row in groups if name in row[3].split(",")]
        self.groups = sorted({self.gid, *joined})


def become(user: User, capabilities: frozenset[int], has_own_id: bool) -> None:
    """Root keeps `capabilities`, and so does a set-id program such as sudo.

    Without an id of its own, the user's namespace has already given the one id that user's number.
    """
    limit_capabilities(capabilities)
    if has_own_id:
        for descriptor in (1, 2):
            os.fchown(descriptor, user.uid, user.gid)  # So that /dev/stdout opens.
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
    kept = 0 if user.uid else sum(1 << number for number in capabilities)
    keep_capabilities(kept)
