"""The `Backend` protocol for a service: its errors as ours, and creates that leave nothing behind when they fail."""

import asyncio
import contextlib
import uuid
from abc import abstractmethod
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from sandloop.actors.errors import CreateFailedError, EpisodeError, ServiceError, ServiceFullError, TaskBrokenError
from sandloop.actors.images.names import Pull, pull_for
from sandloop.actors.records import Need
from sandloop.actors.redaction import redact
from sandloop.actors.sandboxes.catalog import entry_for
from sandloop.actors.sandboxes.hosted import container, room, users
from sandloop.actors.sandboxes.hosted.identity import Identity
from sandloop.actors.sandboxes.hosted.link import Layout, Link
from sandloop.actors.sandboxes.hosted.sandbox import HostedSandbox
from sandloop.actors.sandboxes.protocol import IMAGE_FOLDER, Backend, SandboxSpec, Tags, is_root
from sandloop.actors.sandboxes.settings import SandboxSettings

T = TypeVar("T")
# How long a failed create, or `close`, waits for the clean-up. After that it goes on in the background.
_CLEAN_UP_WAIT = 10.0
_MAX_MESSAGE = 2000


def one_line(error: BaseException) -> str:
    return " ".join(redact(str(error) or type(error).__name__).split())[:_MAX_MESSAGE]


class HostedBackend(Backend):
    """A backend for any service that can start a container and run a script in it.

    Users subclass this too, so these docstrings and the example in `docs/sandboxes.md` are a promise. sandloop adds
    deadlines, output limits, file transfers, grading and clean-up, and never sends a command twice.

    A subclass sets `name`, and writes `start`, `list_tagged` and `remove`. It may also have `classify`, `close`,
    `addresses` (the service's URLs, for `sandloop doctor`) and `host_of` (a sandbox's machine, for
    `sandloop failures`). `self.settings` is the config's `sandbox` section, whose `options` holds the subclass's own
    settings. Its module and its credentials must be on every node.
    """

    provides = frozenset({Need.IMAGE, Need.PRIVATE_PATHS})
    outlives_worker = True

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self._requests: dict[str, asyncio.Task[Any]] = {}
        self._background: set[asyncio.Task[Any]] = set()

    @property
    def default_image(self) -> str | None:
        return self.settings.image

    @abstractmethod
    async def start(self, spec: SandboxSpec) -> Link:
        """Makes a sandbox that carries `spec.tags`, and ends `settings.lease` seconds after its last renewal.

        Await the request that makes it through `commit`, so that a cancelled or failed create is cleaned up.
        `spec.image`, `spec.cpus` and `spec.memory` (in bytes) are None where the settings decide. A run's tags are
        `app`, `run`, `attempt`, `worker` and `create`.
        """

    @abstractmethod
    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        """The tags, by id, of at least the live sandboxes that carry all these, whichever process made them."""

    @abstractmethod
    async def remove(self, sandbox_id: str) -> None:
        """Ends a sandbox, and raises nothing if it is already gone."""

    def classify(self, error: Exception) -> EpisodeError:
        """Turns an error of the SDK into one of ours.

        With `ServiceFullError` the run waits, and `CredentialsError` is bad input. `TaskBrokenError` says that there is
        no such image, and `SandboxGoneError` that the sandbox is no longer billed. Any other error fails the create or
        loses the sandbox, and never counts against the model.
        """
        return ServiceError(one_line(error))

    async def _lay_out(self, link: Link, spec: SandboxSpec) -> Layout:
        identity = Identity()
        printed = await link.execute(identity.greeting + container.GREETING + room.greeting(spec.disk))
        identity.learn(printed)
        room.check(printed, spec.disk)
        layout = replace(container.layout_from(printed, self._pull(spec).name), identity=identity)
        if spec.local_image and spec.local_image.workdir:  # Apptainer starts elsewhere.
            variables = {**layout.grader.env, IMAGE_FOLDER: spec.local_image.workdir}
            layout = replace(layout, grader=replace(layout.grader, env=variables))
        return await self._with_users(layout, link, spec)

    async def _with_users(self, layout: Layout, link: Link, spec: SandboxSpec) -> Layout:
        """The link runs as root, so each command of another user changes to that."""
        image = self._pull(spec).name
        usual = link.image_user if spec.needs_image_user else None
        agent = spec.user or usual
        grader = spec.grader_user or usual
        if agent and not is_root(agent):
            printed = await link.execute(users.look_up(agent, spec.folders))
            layout = replace(layout, agent=users.as_user(layout.agent, printed, image))
        if grader and not is_root(grader):
            printed = await link.execute(users.look_up(grader, ()))
            clear = f"{layout.clear} && {users.opening(grader, layout.tests_dir, layout.verifier_dir)}"
            layout = replace(layout, grader=users.as_user(layout.grader, printed, image), clear=clear)
        return layout

    def _pull(self, spec: SandboxSpec) -> Pull:
        return pull_for(spec.image or self.settings.image, self.settings.image_prefix)

    def is_online(self, spec: SandboxSpec) -> bool:
        network = self.settings.network
        return not spec.offline and (entry_for(self.name).online if network is None else bool(network))

    @contextlib.contextmanager
    def translating(self, kind: type[EpisodeError] = EpisodeError) -> Iterator[None]:
        """Raises any error of the block as one of ours, of this `kind`, without its cause, which can hold secrets."""
        try:
            yield
        except Exception as error:
            ours = error if isinstance(error, EpisodeError) else self.classify(error)
            raised = type(ours) if isinstance(ours, kind) else kind
            raise raised(one_line(ours)) from None

    def in_background(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background_task_ended)
        return task

    def _background_task_ended(self, task: "asyncio.Task[Any]") -> None:
        self._background.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs an error that nobody has awaited.

    async def commit(self, spec: SandboxSpec, request: Coroutine[Any, Any, T]) -> T:
        """A service carries on when its caller hangs up. So the request is kept, to clean up when it has ended."""
        task = self.in_background(request)
        self._requests[spec.tags["create"]] = task
        return await asyncio.shield(task)

    async def create(self, spec: SandboxSpec) -> HostedSandbox:
        spec = replace(spec, tags={"create": uuid.uuid4().hex, **spec.tags})
        link = None
        try:
            with self.translating():
                link = await self.start(spec)
                return HostedSandbox(self, link, await self._lay_out(link, spec))
        except BaseException as error:
            request = self._requests.get(spec.tags["create"])
            # A full service has made nothing, and must not get more requests for it.
            if request and not isinstance(error, ServiceFullError):
                await asyncio.wait([self.in_background(self._abandon(request, link, spec))], timeout=_CLEAN_UP_WAIT)
            if isinstance(error, EpisodeError) and not isinstance(error, CreateFailedError | TaskBrokenError):
                raise CreateFailedError(str(error)) from None
            raise
        finally:
            self._requests.pop(spec.tags["create"], None)

    async def _abandon(self, request: "asyncio.Task[Any]", link: Link | None, spec: SandboxSpec) -> None:
        """Destroys what a failed create made, both while its request lasts and once that has ended.

        A request that waits for its sandbox to be ready may end only when the sandbox is destroyed.
        """
        if link:
            await link.close()
        pause = 4.0
        ended = False
        while not ended:
            await asyncio.wait([request], timeout=pause)
            pause *= 2
            ended = request.done()
            await self._destroy_tagged({"create": spec.tags["create"]})

    async def _destroy_tagged(self, tags: Tags) -> None:
        """A busy engine fails a call now and then. What this misses, the worker's next look for strays finds."""
        for pause in (0, 0.2, 1):
            await asyncio.sleep(pause)
            with contextlib.suppress(EpisodeError):
                await asyncio.gather(*map(self.destroy, await self.find(tags)))
                return

    async def find(self, tags: Tags) -> dict[str, Tags]:
        with self.translating():
            found = await self.list_tagged(tags)
        # A server that ignored the filter must not make us destroy another run's sandboxes.
        return {name: found[name] for name in sorted(found) if tags.items() <= found[name].items()}

    async def destroy(self, sandbox_id: str) -> None:
        with self.translating():
            await self.remove(sandbox_id)

    async def close(self) -> None:
        """Releases the connections. An override must first await `super().close()`."""
        if self._background:
            _, unfinished = await asyncio.wait(self._background, timeout=_CLEAN_UP_WAIT)
            for task in unfinished:
                task.cancel()
