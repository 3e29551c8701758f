"""Notices that Ray's GCS, or the raylet of the driver's node, has died or stands still."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

import psutil
import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from sandloop.actors.errors import RayLostError
from sandloop.actors.records import Emit
from sandloop.orchestrator.cluster.ray_processes import Daemons
from sandloop.orchestrator.cluster.signals import current_stop
from sandloop.orchestrator.cluster.supervisor import tell_supervisor

# Workers notice a dead raylet within a second, and their deaths should not be taken for the cause.
_CHECK_EVERY = 0.5
_PROBE_EVERY = 5
# Learners die with their raylet, and cannot hand out weights through a frozen one.
_GRACE_WITHOUT_A_RAYLET = 5.0


@contextlib.asynccontextmanager
async def ray_watched(silent_after: float, emit: Emit) -> AsyncIterator[None]:
    """Stops the block as a signal would, so that it saves what it can, and then raises `RayLostError`."""
    watch = _Watch(emit)
    tasks = [asyncio.create_task(watch.watch_daemons()), asyncio.create_task(watch.watch_gcs(silent_after))]
    try:
        yield
    except (Exception, asyncio.CancelledError):
        why = watch.lost or watch.daemons.check()
        if why:
            raise RayLostError(why) from None
        raise
    finally:
        for task in tasks:
            task.cancel()


class _Watch:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._guarded = asyncio.current_task()
        # Under a `ray://` address the driver has neither a raylet nor a client of the GCS.
        self._gcs = internal_kv_get_gcs_client()
        pids = _local_daemons() if self._gcs else {}
        self.daemons = Daemons(pids)
        self.lost = ""
        tell_supervisor(daemons=pids)

    async def watch_daemons(self) -> None:
        while True:
            tell_supervisor()
            why = self.daemons.check()
            if why:
                self._lose(why, has_raylet=not self.daemons.is_lost("raylet"))
            await asyncio.sleep(_CHECK_EVERY)

    async def watch_gcs(self, silent_after: float) -> None:
        """For what the processes do not show: a GCS on another machine, or one that has given this node up."""
        if not self._gcs:
            return
        node = ray.NodeID.from_hex(ray.get_runtime_context().get_node_id())
        last_answered = 0
        # Time is counted in probes, so a driver that was suspended does not blame Ray.
        for probe in itertools.count(1):
            try:
                (is_alive,) = await asyncio.to_thread(self._gcs.check_alive, [node], _PROBE_EVERY)
            except RayError:
                if await _refuses(self._gcs.address):
                    self._lose(f"Ray's GCS at {self._gcs.address} has ended.", has_raylet=True)
                elif (probe - last_answered) * _PROBE_EVERY >= silent_after:
                    self._lose(f"Ray's GCS has not answered for {silent_after:g} s.", has_raylet=True)
            else:
                last_answered = probe
                if not is_alive:
                    self._lose("Ray has given up the driver's node, whose raylet does not answer.", has_raylet=False)
                await asyncio.sleep(_PROBE_EVERY)

    def _lose(self, why: str, has_raylet: bool) -> None:
        if self.lost:
            return
        self.lost = why
        tell_supervisor(lost=why)
        self._emit("ray_lost", error=why)
        stop = current_stop()
        stop.has_lost_ray = True
        if not has_raylet:
            stop.longest_grace = _GRACE_WITHOUT_A_RAYLET
        if not stop.has_begun and self._guarded:
            stop.has_begun = True
            self._guarded.cancel()


def _local_daemons() -> dict[str, int]:
    """Of the Ray that this driver uses, whoever started it."""
    context = ray.get_runtime_context()
    wanted = {
        "raylet": ("raylet", f"--node_id={context.get_node_id()}"),
        "gcs_server": ("GCS", f"--session-name={context.get_session_name()}"),
    }
    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, KeyError):
            process = psutil.Process(pid)
            name, argument = wanted[process.name()]
            if argument in process.cmdline():
                found[name] = pid
    return found


async def _refuses(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        _, connection = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), port), _PROBE_EVERY)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    connection.close()
    return False
