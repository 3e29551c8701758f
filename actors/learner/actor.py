"""What the driver calls on a learner. The work runs on a thread, so the actor can still say where it is stuck."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray

from actors.learner.settings import LearnerSpec
from actors.records import Batch

T = TypeVar("T")
_CHUNK = 64 << 20


class Learner:
    def __init__(self, spec: LearnerSpec, rank: int) -> None:
        self._spec, self._rank = spec, rank
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="learner")
        self._listener: socket.socket | None = None
        self._export: str | None = None

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def listen(self) -> tuple[str, int]:
        """On rank 0: open the port at which the ranks meet. It stays open, so nothing else can take it."""
        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = self._listener.getsockname()
        return host, port

    async def start(self, host: str, port: int) -> None:
        def start() -> None:
            # The driver imports this module, and should not pay for torch.
            from actors.learner.trainer import Trainer

            # Left alone, gloo uses whatever the host's name resolves to, which other nodes often cannot reach.
            for interface, addresses in psutil.net_if_addrs().items():
                if any(address.address == ray.util.get_node_ip_address() for address in addresses):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            listening = self._listener.detach() if self._listener else None
            self._trainer = Trainer(self._spec, self._rank, host, port, listening)

        await self._on_thread(start)

    async def step(self, batch: Batch) -> dict[str, float]:
        return await self._on_thread(lambda: self._trainer.step(batch))

    async def publish_weights(self) -> list[Any]:
        """Rank 0 returns references to the buckets in Ray's object store. The other ranks only help to gather."""

        def publish() -> list[Any]:
            from actors.modeling.weights import into_buckets

            return [ray.put(bucket) for bucket in into_buckets(self._trainer.weights()) if self._rank == 0]

        return await self._on_thread(publish)

    async def export(self) -> dict[str, int]:
        """Export to this node's disk, and return each file's size. The driver may be on another node."""
        self._export = folder = tempfile.mkdtemp(prefix="sandloop-export-")
        await self._on_thread(lambda: self._trainer.export(folder))
        return {
            str(path.relative_to(folder)): path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()
        }

    async def read_export(self, name: str, offset: int) -> bytes:
        with open(f"{self._export}/{name}", "rb") as file:
            return os.pread(file.fileno(), _CHUNK, offset)

    async def remove_export(self) -> None:
        if self._export:
            shutil.rmtree(self._export, ignore_errors=True)
