"""Which links among a task's files stay links, and where the others lead. Pure.

Among the files that the agent starts with, a link stays a link unless it points elsewhere in the tasks. Other links
within the tasks become copies, and any other link that leads out of the tasks is refused.
"""

import posixpath
import re
from collections.abc import Container, Mapping

_MAX_HOPS = 40
_SEEDS = re.compile(r"(?<![^/])environment/seeds/", re.IGNORECASE)
# The loader itself needs these two, so they are followed.
_BUILD_CONTEXT = re.compile(r"(?<![^/])environment/(?!(seeds|dockerfile)\Z)", re.IGNORECASE)


def agents_folder(path: str, lowered_paths: Container[str]) -> str | None:
    """The folder of files for the agent that holds this path: a task's seeds, or a Harbor task's build context."""
    seeds = _SEEDS.search(path)
    if seeds:
        return path[: seeds.end()]
    for context in _BUILD_CONTEXT.finditer(path):
        if path[: context.start()].lower() + "task.toml" in lowered_paths:
            return path[: context.end()]
    return None


def stays_within(folder: str, link: str, target: str) -> bool:
    """Whether a link means the same wherever that folder is put."""
    start = posixpath.dirname(link.removeprefix(folder))
    return not leads_out(posixpath.normpath(posixpath.join(start, target)))


def leads_out(normal_path: str) -> bool:
    return normal_path.split("/")[0] in ("", "..")


def follow(path: str, links: Mapping[str, str]) -> str | None:
    """The path without links in it. None if it leads out of the tree, or round in a circle."""
    done: list[str] = []
    ahead = path.split("/")
    hops = 0
    while ahead:
        name = ahead.pop(0)
        target = links.get("/".join([*done, name]))
        if target is not None:
            hops += 1
            if hops > _MAX_HOPS or target.startswith("/"):
                return None
            ahead = target.split("/") + ahead
        elif name == "..":
            if not done:
                return None
            done.pop()
        elif name not in ("", "."):
            done.append(name)
    return "/".join(done)
