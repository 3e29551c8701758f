"""A container's first process is the watcher of its lease. When that ends, the engine removes it and its volumes."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import aiohttp
from aiodocker import DockerError
from aiodocker.containers import DockerContainer

from sandloop.actors.errors import EpisodeError, SandboxGoneError, ServiceError
from sandloop.actors.sandboxes.docker.hosts import ENGINE_TIMEOUT, LABEL, Balancer, Host, local_engine
from sandloop.actors.sandboxes.hosted.backend import HostedBackend, one_line
from sandloop.actors.sandboxes.hosted.container import entrypoint, new_renewal_signal
from sandloop.actors.sandboxes.hosted.link import Link, PipedLink
from sandloop.actors.sandboxes.protocol import SandboxSpec, Tags, Takes
from sandloop.actors.sandboxes.settings import SandboxSettings

log = logging.getLogger("sandloop")

_COUNT_EVERY = 5.0


def _is_the_hosts_fault(error: BaseException) -> bool:
    if isinstance(error, DockerError):
        return bool(error.status >= 500)
    return isinstance(error, aiohttp.ClientError | OSError)


class Docker(HostedBackend):
    """Spreads containers over the hosts, and passes over one that fails. Hosts are known by their place in the list."""

    name = "docker"
    takes = Takes.NAMES_OR_FILES

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        urls = settings.docker.hosts or [local_engine()]
        self._hosts = [Host(url) for url in urls]
        self.addresses = tuple(host.url for host in self._hosts)
        self._balancer = Balancer(len(self._hosts), settings.docker.cooldown, time.monotonic)
        self._host_of: dict[str, int] = {}
        self._unlisted: dict[str, str] = {}
        self._creating = [0] * len(self._hosts)
        self._counting = asyncio.Lock()
        self._counted = float("-inf")

    def classify(self, error: Exception) -> EpisodeError:
        gone = isinstance(error, DockerError) and error.status == 404
        return SandboxGoneError() if gone else ServiceError(one_line(error))

    def unlisted(self) -> dict[str, str]:
        return self._unlisted

    def host_of(self, sandbox_id: str) -> str | None:
        is_the_workers_own = len(self.addresses) == 1 and self.addresses[0].startswith("unix://")
        if is_the_workers_own or sandbox_id not in self._host_of:
            return None
        return self.addresses[self._host_of[sandbox_id]]

    def _cool_down(self, host: int, error: BaseException) -> None:
        if len(self._hosts) > 1 and host in self._balancer.healthy():
            log.warning("Docker host %s is passed over for a while: %s", self._hosts[host].url, one_line(error))
        self._balancer.failed(host)

    async def _ask_all(self, hosts: list[int], tags: Tags) -> dict[int, dict[str, Tags] | Exception]:
        async def ask(host: int) -> dict[str, Tags] | Exception:
            try:
                return await self._hosts[host].containers(tags)
            except (DockerError, aiohttp.ClientError, OSError) as error:
                self._cool_down(host, error)
                return error

        return dict(zip(hosts, await asyncio.gather(*map(ask, hosts)), strict=True))

    async def _choose_host(self) -> int:
        """Other workers and runs fill the hosts too, so the engines' own counts are read from time to time."""
        async with self._counting:
            if len(self._hosts) > 1 and time.monotonic() - self._counted > _COUNT_EVERY:
                for host, found in (await self._ask_all(self._balancer.healthy(), {})).items():
                    if not isinstance(found, Exception):
                        self._balancer.loads[host] = len(found) + self._creating[host]
                self._counted = time.monotonic()
        return self._balancer.take()

    def _container_config(self, spec: SandboxSpec, renewal_signal: int) -> dict[str, Any]:
        settings = self.settings
        memory = spec.memory or settings.memory
        return {
            "Image": self._pull(spec).name,
            "Entrypoint": entrypoint(settings.lease, settings.lifetime, renewal_signal),
            "Cmd": [],
            "User": "0",
            "Labels": {LABEL + name: value for name, value in spec.tags.items()},
            "Healthcheck": {"Test": ["NONE"]},
            "StopSignal": "SIGKILL",
            "HostConfig": {
                "AutoRemove": True,
                "Init": False,
                "Memory": memory,
                "MemorySwap": memory,
                "NanoCpus": round((spec.cpus or settings.cpus) * 1e9),
                "PidsLimit": settings.processes,
                **({} if self.is_online(spec) else {"NetworkMode": "none"}),
            },
        }

    async def _run_container(self, host: Host, spec: SandboxSpec) -> Link | None:
        """None if the host lacks the image."""
        renewal_signal = new_renewal_signal()
        async with asyncio.timeout(ENGINE_TIMEOUT):
            try:
                container = await host.engine.containers.create(self._container_config(spec, renewal_signal))
            except DockerError as error:
                if error.status == 404:
                    return None
                raise
            await container.start()
            return _Link(container, renewal_signal, await host.images.user_of(self._pull(spec)))

    async def prepare(self, spec: SandboxSpec) -> None:
        """With several hosts, only the create knows which one needs the image."""
        if len(self._hosts) == 1:
            # If the engine is down, the create finds that out, and slows down for it.
            with contextlib.suppress(DockerError, aiohttp.ClientError, OSError):
                await self._hosts[0].images.bring(self._pull(spec), spec)

    async def start(self, spec: SandboxSpec) -> Link:
        number = await self._choose_host()
        pull = self._pull(spec)
        host = self._hosts[number]
        if time.monotonic() - host.tidied > self.settings.lease:
            host.tidied = time.monotonic()
            self.in_background(host.remove_unstarted(self.settings.app, self.settings.lease))
        self._creating[number] += 1
        try:
            with host.images.holding(pull):
                # Another worker may evict the image between the pull and the create.
                for _ in range(3):
                    link = await self.commit(spec, self._run_container(host, spec))
                    if link:
                        self._balancer.worked(number)
                        self._host_of[link.id] = number
                        return link
                    await host.images.bring(pull, spec)
            raise ServiceError(f"{pull.name} was evicted each time it was pulled. Raise images.disk.")
        except BaseException as error:
            self._balancer.release(number)
            if _is_the_hosts_fault(error):
                self._cool_down(number, error)
                raise ServiceError(f"{host.url}: {one_line(error)}") from None
            raise
        finally:
            self._creating[number] -= 1

    async def list_tagged(self, tags: Tags) -> dict[str, Tags]:
        """One host that is down must not keep the others from being swept."""
        answers = await self._ask_all(list(range(len(self._hosts))), tags)
        found: dict[str, Tags] = {}
        self._unlisted = {}
        for host, answer in answers.items():
            if isinstance(answer, Exception):
                self._unlisted[self.addresses[host]] = one_line(answer)
            else:
                found |= answer
                self._host_of |= dict.fromkeys(answer, host)
        if len(self._unlisted) == len(answers):
            raise ServiceError("; ".join(f"{address}: {why}" for address, why in self._unlisted.items()))
        return found

    async def remove(self, sandbox_id: str) -> None:
        number = self._host_of.get(sandbox_id)
        if number is None:
            await asyncio.gather(*(host.remove(sandbox_id) for host in self._hosts))
            return
        await self._hosts[number].remove(sandbox_id)
        # Of two removals at the same time, only one may release its place.
        if self._host_of.pop(sandbox_id, None) is not None:
            self._balancer.release(number)

    async def close(self) -> None:
        await super().close()
        for host in self._hosts:
            await host.images.close()
            await host.engine.close()


class _Link(PipedLink):
    def __init__(self, container: DockerContainer, renewal_signal: int, image_user: str | None) -> None:
        self.id = container.id
        self.image_user = image_user
        self._container = container
        self._renewal_signal = renewal_signal

    async def pipe(self, argv: list[str], stdin: bytes) -> str:
        execution = await self._container.exec(argv, stdin=True, stderr=False)
        printed = bytearray()
        stream = execution.start()
        try:
            await stream.write_in(stdin)
            while (message := await stream.read_out()) is not None:
                printed += message.data
        finally:
            # It asserts that there still is a connection, and then half-closes that.
            with contextlib.suppress(AssertionError, OSError):
                await stream.close()
        return printed.decode(errors="replace")

    async def renew(self) -> None:
        await self._container.kill(signal=str(self._renewal_signal))

    async def ran_out_of_memory(self) -> bool:
        """The flag stays set, so after one such kill, any SIGKILL of a command ends the episode as `memory_limit`."""
        return bool((await self._container.show())["State"].get("OOMKilled"))
