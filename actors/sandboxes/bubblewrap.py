"""Sandboxes made of Linux namespaces: those of `plain/`, and for a task with an image those of `overlay/`.

`bwrap` maps a single user and disables set-id programs, and an image's accounts, its packages and its `sudo` need both.
So only plain sandboxes run under it.
"""

import logging
from pathlib import Path

from sandloop.actors.images.ids import own_ids, why_one_id
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.images.unpacking import unpack, unpacked_layers
from sandloop.actors.records import Need, Task
from sandloop.actors.sandboxes.local.base import LocalBackend, LocalSandbox
from sandloop.actors.sandboxes.local.kept import most_disk
from sandloop.actors.sandboxes.local.network import find_slirp4netns
from sandloop.actors.sandboxes.overlay.sandbox import OverlaySandbox, why_no_images
from sandloop.actors.sandboxes.overlay.starter import OverlayStarter
from sandloop.actors.sandboxes.plain.command import ServerCommand
from sandloop.actors.sandboxes.plain.sandbox import PlainSandbox
from sandloop.actors.sandboxes.plain.starter import PlainStarter
from sandloop.actors.sandboxes.protocol import SandboxSpec, Takes
from sandloop.actors.sandboxes.settings import SandboxSettings

log = logging.getLogger("sandloop")


class Bubblewrap(LocalBackend):
    """Owns the two servers from which a worker's sandboxes are forked."""

    name = "bubblewrap"
    provides = frozenset({Need.PRIVATE_PATHS, Need.LISTENER, Need.SEPARATE_GRADER, Need.IMAGE, Need.DIGEST})
    takes = Takes.FILES

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self._plain_starter = PlainStarter(ServerCommand(self.python, self.shared))
        if settings.network is True:
            find_slirp4netns()
        self._ids = own_ids()
        self.why_no_owners = why_one_id(self._ids)
        self._unpacking = SingleFlight[list[Path]]()
        self._overlay_starter = OverlayStarter()
        self._warned: set[str] = set()
        self.why_no_images = "sandbox.ignore_needs turns images off" if settings.ignore_needs else why_no_images()
        if self.why_no_images:
            self.provides = self.provides - {Need.IMAGE}

    def provides_for(self, task: Task) -> frozenset[Need]:
        """In an image the agent can change the system's programs."""
        has_image = (task.image or task.build) and Need.IMAGE in self.provides
        return self.provides - {Need.SEPARATE_GRADER} if has_image else self.provides

    async def prepare(self, spec: SandboxSpec) -> None:
        image = spec.local_image
        if image and not unpacked_layers(image, self._ids):
            await self._unpacking.run((image.unpacked, image.digest), lambda: unpack(image, self._ids))

    async def create(self, spec: SandboxSpec) -> LocalSandbox:
        if spec.disk and spec.disk > most_disk(self.settings):
            self._warn_once(
                f"bubblewrap holds a sandbox's files in memory, so tasks that ask for more storage than "
                f"{most_disk(self.settings) / 2**30:.1f} GiB get that much. To give them more, raise sandbox.disk."
            )
        await self.prepare(spec)
        return await super().create(spec)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    async def close(self) -> None:
        self._overlay_starter.close()
        await self._plain_starter.close()
        await self._unpacking.close()

    def _new_sandbox(self, spec: SandboxSpec) -> LocalSandbox:
        if spec.local_image:
            layers = unpacked_layers(spec.local_image, self._ids)
            return OverlaySandbox(self, spec, self._overlay_starter, self._ids, layers)
        return PlainSandbox(self, spec, self._plain_starter)
