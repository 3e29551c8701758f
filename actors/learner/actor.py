"""What the driver calls on a learner. The training itself is in `trainer.py`.

The driver imports this module and should not pay for torch, so all that needs torch is imported where it is used.
"""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import ray
from numpy.typing import NDArray

from sandloop.actors.errors import RunError
from sandloop.actors.learner import shipping
from sandloop.actors.learner.settings import LearnerSpec
from sandloop.actors.process import heavy_imports
from sandloop.actors.records import Batch, Broadcast

if TYPE_CHECKING:
    from sandloop.actors.learner.broadcast import Broadcaster
    from sandloop.actors.learner.trainer import Digest

T = TypeVar("T")
# A disk with fewer free bytes than this counts as full.
_MIN_FREE_BYTES = 1 << 20


class Learner:
    """One rank of the training, as an actor. The driver's `LearnerGroup` owns them, and calls all ranks together.

    The `Trainer` runs on a thread of its own, so that the actor can still answer, and say where it is stuck.
    """

    def __init__(self, spec: LearnerSpec, rank: int) -> None:
        self._spec = spec
        self._rank = rank
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="learner")
        self._listener: socket.socket | None = None
        self._broadcaster: Broadcaster | None = None
        self._scratch: Path | None = None

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def listen(self) -> tuple[str, int]:
        """On rank 0: opens the port at which the ranks meet. It stays open, so nothing else can take it."""
        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = self._listener.getsockname()
        return host, port

    async def start(self, host: str, port: int) -> None:
        """Joins the other ranks at rank 0's address, and loads the model."""
        await self._on_thread(self._start, host, port)

    def _start(self, host: str, port: int) -> None:
        device = self._spec.hardware.device
        with heavy_imports():
            from sandloop.actors.learner.trainer import Trainer
            from sandloop.actors.learner.zero import import_deepspeed, join_ranks

            import_deepspeed(device)

        _point_gloo_at_rays_interface()
        listener_fd = self._listener.detach() if self._listener else None
        join_ranks(self._rank, self._spec.settings.count, device, host, port, listener_fd)
        self._trainer = Trainer(self._spec)

    async def step(self, batch: Batch) -> dict[str, float]:
        """Every rank gets the whole batch, trains on its share, and returns the metrics of all."""
        return await self._on_thread(self._trainer.step, batch)

    # Weights, for the engines. Rank 0 sends them, and the other ranks only help to gather each one.

    async def publish_weights(self, adapter_only: bool) -> list[Any]:
        """Puts the weights, or LoRA's alone, into Ray's object store. Rank 0 returns references to the buckets."""
        return await self._on_thread(self._publish_weights, adapter_only)

    def _publish_weights(self, adapter_only: bool) -> list[Any]:
        from sandloop.actors.modeling.weights import into_buckets

        tensors = self._trainer.adapter() if adapter_only else self._trainer.tensors()
        if self._rank != 0:
            _exhaust(tensors)
            return []
        return [ray.put(bucket) for bucket in into_buckets(tensors)]

    async def digests(self, merged: bool) -> dict[str, "Digest"]:
        """Read from the model anew, so that they owe nothing to what was sent."""
        return await self._on_thread(self._trainer.digests, merged)

    async def broadcast_weights(self, order: Broadcast) -> dict[int, str]:
        """Sends the weights over NCCL. Rank 0 returns the engines that failed, and why; the ranks stay in step."""
        return await self._on_thread(self._broadcast_weights, order, asyncio.get_running_loop())

    def _broadcast_weights(self, order: Broadcast, loop: asyncio.AbstractEventLoop) -> dict[int, str]:
        if self._rank != 0:
            _exhaust(self._trainer.tensors())
            return {}
        if self._broadcaster is None:
            from sandloop.actors.learner import broadcast

            self._broadcaster = broadcast.Broadcaster(self._trainer.shapes, ray.util.get_node_ip_address(), loop)
        return self._broadcaster.send(self._trainer.tensors(), order)

    async def score(self, tokens: NDArray[Any], sources: NDArray[Any], targets: NDArray[Any]) -> list[float]:
        """Log-probabilities, against which the driver checks the engines' after a sync."""
        return await self._on_thread(self._trainer.score, tokens, sources, targets)

    # Checkpoints and exports. A node that does not see the driver's disk uses a scratch folder instead, and the
    # driver moves the files with `send` and `receive`.

    async def export(self, destination: Path) -> list[str]:
        """Writes the model in Hugging Face format. Returns the files that the driver has yet to fetch."""
        on_shared_disk = destination.is_dir()
        folder = destination if on_shared_disk else self._new_scratch()
        await self._on_thread(self._trainer.export, str(folder))
        return [] if on_shared_disk else shipping.files_in(folder)

    async def save(self, destination: Path) -> tuple[dict[str, shipping.Fingerprint], bool]:
        """Writes this rank's part of a checkpoint. Returns its files, and whether they are already at `destination`."""
        on_shared_disk = destination.parent.is_dir()
        folder = destination if on_shared_disk else self._new_scratch()
        return await self._on_thread(self._save, folder), on_shared_disk

    def _save(self, folder: Path) -> dict[str, shipping.Fingerprint]:
        try:
            names = self._trainer.save(folder)
        except (OSError, RuntimeError, RunError) as error:
            # torch reports a full disk as a wrong position in its archive.
            is_full = folder.parent.is_dir() and shutil.disk_usage(folder.parent).free < _MIN_FREE_BYTES
            raise RunError(f"the disk of {folder.parent} is full" if is_full else str(error)) from None
        return {name: shipping.fingerprint(folder / name) for name in names}

    async def files_to_load(self) -> list[str]:
        """Which files of a checkpoint this rank needs, once `receive` was given their index."""
        return await self._on_thread(self._trainer.files_to_load, self._scratch)

    async def load(self, source: Path | None) -> None:
        """Restores this rank's share of a checkpoint. None stands for the files that `receive` was given."""
        await self._on_thread(self._trainer.load, source or self._scratch)

    async def sees(self, path: Path) -> bool:
        return path.exists()

    async def send(self, name: str, offset: int) -> bytes:
        """One chunk of a file in the scratch folder."""
        assert self._scratch is not None
        return await asyncio.to_thread(shipping.read_chunk, self._scratch / name, offset)

    async def receive(self, name: str, chunk: bytes) -> None:
        """Appends to a file in the scratch folder."""
        folder = self._scratch or self._new_scratch()
        await asyncio.to_thread(shipping.append_chunk, folder / name, chunk)

    def _new_scratch(self) -> Path:
        self._scratch = Path(tempfile.mkdtemp(prefix="sandloop-learner-"))
        return self._scratch

    async def remove_scratch(self) -> None:
        folder = self._scratch
        self._scratch = None
        if folder:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def _point_gloo_at_rays_interface() -> None:
    """Left alone, gloo uses whatever the host's name resolves to, which other nodes often cannot reach."""
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _exhaust(weights: Iterator[Any]) -> None:
    """Gathering a weight takes all ranks, so one that sends nothing must still go through them."""
    for _ in weights:
        pass
