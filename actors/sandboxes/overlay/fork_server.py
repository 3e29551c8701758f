"""The process that starts a worker's keepers. Starting Python anew for each would be half of a create.

A request on descriptor 0 is a sandbox's label, with descriptors. The answer is the keeper's pid. It ends when that
socket closes, and no sandbox depends on it.
"""

import os

from sandloop.actors.sandboxes.local import keeping
from sandloop.actors.sandboxes.overlay import keeper

_CLONE_PARENT = 0x8000
"""The new process is the worker's child, as if the worker had started it."""


def _become_keeper(label: bytes, descriptors: list[int]) -> None:
    """Any descriptors after the first four only stay open."""
    orders, errors, config, agent = descriptors[:4]
    os.setsid()
    for source, target in ((orders, 0), (errors, 2)):
        os.dup2(source, target)
        os.close(source)
    keeping.set_command_line(b"keeper\0" + label, padding=b" ")
    keeper.main(config, agent)


def main() -> None:
    while True:
        label, descriptors = keeping.receive_request(keeping.MAX_LABEL)
        if not label:
            return
        pid = keeping.clone(_CLONE_PARENT)
        if not pid:
            _become_keeper(label, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        os.write(0, b"%d" % pid)
