"""What the logs of running episodes cost a worker and the driver, from the first turn to a checkpoint and back.

Reports are pickled, as between processes. Ray's own cost of an exchange is not in it; `slots.py` has that.
"""

import argparse
import asyncio
import json
import pickle
import sysconfig
import tempfile
import time
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.recovery.entries import Executed
from sandloop.actors.recovery.log import EpisodeLog
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.worker.env_worker import LogPart, WorkerReport
from sandloop.orchestrator.cluster.episode_logs import FILE_NAME, EpisodeLogs

SAMPLED_A_TURN = 512
OUTPUT_A_TURN = 2048
"""In characters, of which four are a token."""
TOKENS_A_TURN = 1024
VOCABULARY = 150_000
EPISODES_A_WORKER = 256
TICK = 0.001


def write_log(turns: int) -> tuple[list[bytes], float]:
    """Its parts, and the worker's CPU time. Outputs are from Python's own source, and ids are as skewed as words."""
    rng = np.random.default_rng(0)
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    ids = (rng.zipf(1.2, turns * TOKENS_A_TURN + SAMPLED_A_TURN) % VOCABULARY).astype(np.int32)
    parts: list[bytes] = []
    log = EpisodeLog(send=lambda _, data: parts.append(data))
    log.start("episode", "task", print)
    seconds = 0.0
    for turn, start in enumerate(rng.integers(len(source) - OUTPUT_A_TURN, size=turns)):
        result = CommandResult(0, source[start : start + OUTPUT_A_TURN])
        known = (turn + 1) * TOKENS_A_TURN
        logprobs = -rng.exponential(size=SAMPLED_A_TURN).astype(np.float32)
        reply = Completion(ids[known : known + SAMPLED_A_TURN], logprobs, np.zeros(SAMPLED_A_TURN, np.int32), False)
        began = time.process_time()
        log.add_call(Executed(asked=rng.bytes(16), began=0, at=1, result=result, left_running=False, digest="0" * 32))
        log.add_reply(turn, Request(ids[:known], SAMPLED_A_TURN), reply, "")
        seconds += time.process_time() - began
    return parts, seconds


async def timed(job: Coroutine[Any, Any, None]) -> dict[str, float]:
    """The loop asks to be woken every millisecond, and notes how late that is."""
    began = time.perf_counter()
    running = asyncio.create_task(job)
    longest = 0.0
    while not running.done():
        asleep = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - asleep - TICK)
    running.result()
    return {"seconds": round(time.perf_counter() - began, 2), "longest_pause_s": round(longest, 4)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=65_536, help="in an episode, of which half are sampled")
    flags = parser.parse_args()
    parts, worker_seconds = write_log(flags.tokens // TOKENS_A_TURN)
    nothing_to_collect = partial(asyncio.sleep, 0)
    logs = EpisodeLogs(nothing_to_collect)
    ids = [str(number) for number in range(flags.episodes)]
    copies = [logs.open(episode_id) for episode_id in ids]
    before = psutil.Process().memory_info().rss
    pauses = []
    for index, part in enumerate(parts):
        for first in range(0, flags.episodes, EPISODES_A_WORKER):
            tickets = range(first, min(first + EPISODES_A_WORKER, flags.episodes))
            # Copies, since pickle would send one object only once.
            sent: list[LogPart] = [(ticket, index, bytes(memoryview(part))) for ticket in tickets]
            pickled = pickle.dumps(WorkerReport([], log_parts=sent))
            began = time.perf_counter()
            for ticket, at, data in pickle.loads(pickled).log_parts:
                copies[ticket].put(at, data)
            pauses.append(time.perf_counter() - began)
    figures: dict[str, Any] = {
        "worker_us_a_turn": round(worker_seconds / len(parts) * 1e6),
        "driver_us_a_turn": round(sum(pauses) / len(parts) / flags.episodes * 1e6, 1),
        "longest_report_s": round(max(pauses), 4),
        "driver_mb": round((psutil.Process().memory_info().rss - before) / 1e6),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures["save"] = await timed(logs.save(folder, ids))
        figures["file_mb"] = round((folder / FILE_NAME).stat().st_size / 1e6, 1)
        figures["load"] = await timed(EpisodeLogs(nothing_to_collect).load(folder))
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main())
