"""How long the driver's event loop is held up while a step's episodes are written, and how large their file is.

With the defaults on two cores, the longest pause is 0.04 s, and the file takes 5.5 bytes a token.
"""

import argparse
import asyncio
import json
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

from sandloop.actors.records import Episode, Outcome, Segment, Turn
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.store.episodes import Fate, StoredEpisode
from sandloop.orchestrator.store.run_folder import RunFolder, open_run_folder

TOKENS_A_TURN = 1024
CHARACTERS_A_TOKEN = 4
VOCABULARY = 150_000
TICK = 0.001


def make_episodes(count: int, tokens: int) -> list[StoredEpisode]:
    """Half of each turn is sampled. Texts are from Python's own source, and ids are as skewed as words are."""
    rng = np.random.default_rng(0)
    source = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    half = TOKENS_A_TURN * CHARACTERS_A_TOKEN // 2
    mask = np.arange(tokens) % TOKENS_A_TURN < TOKENS_A_TURN // 2
    stored = []
    for number in range(count):
        messages = []
        turns = []
        for start in rng.integers(len(source) - 2 * half, size=tokens // TOKENS_A_TURN):
            reply = source[start : start + half]
            output = source[start + half : start + 2 * half]
            messages += [{"role": "assistant", "content": reply}, {"role": "tool", "content": output}]
            turns.append(Turn(reply[-200:], output, 0))
        ids = (rng.zipf(1.2, tokens) % VOCABULARY).astype(np.int32)
        logprobs = np.where(mask, -rng.exponential(size=tokens), 0).astype(np.float32)
        segment = Segment(ids, mask, logprobs, np.where(mask, 0, -1).astype(np.int32), tuple(messages))
        group = f"g{number // 8}"
        episode = Episode(
            f"{group}-{number % 8}", group, group, Outcome.SUBMITTED, 1.0, segments=(segment,), turns=tuple(turns)
        )
        stored.append(StoredEpisode(episode, Fate.TRAINED, 0.5))
    return stored


async def measure(folder: RunFolder, step: int, episodes: list[StoredEpisode]) -> dict[str, float]:
    """The loop asks to be woken every millisecond, and notes how late that is."""
    path = folder.path / "episodes" / f"step-{step:06}.parquet"
    began = time.perf_counter()
    folder.episodes.write_trained(step, episodes)
    pauses = [time.perf_counter() - began]
    written = asyncio.create_task(folder.disk.call(path, path.stat))
    while not written.done():
        asleep = time.perf_counter()
        await asyncio.sleep(TICK)
        pauses.append(time.perf_counter() - asleep - TICK)
    size = written.result().st_size
    tokens = sum(len(one.episode.segments[0].token_ids) for one in episodes)
    return {
        "call_s": round(pauses[0], 4),
        "longest_pause_s": round(max(pauses), 4),
        "pauses_over_10_ms_s": round(sum(pause for pause in pauses if pause > 0.01), 4),
        "write_s": round(time.perf_counter() - began, 2),
        "file_mb": round(size / 1e6, 1),
        "bytes_a_token": round(size / tokens, 2),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=65_536, help="in an episode")
    parser.add_argument("--steps", type=int, default=3, help="the first one also imports Arrow")
    parser.add_argument("--on-the-loop", action="store_true", help="write without the thread, for comparison")
    flags = parser.parse_args()
    episodes = make_episodes(flags.episodes, flags.tokens)
    with tempfile.TemporaryDirectory() as path, open_run_folder(Path(path), load_config(None)) as folder:
        if not flags.on_the_loop:
            folder.disk.write_in_background()
        for step in range(1, flags.steps + 1):
            print(json.dumps({"step": step} | await measure(folder, step, episodes)))


if __name__ == "__main__":
    asyncio.run(main())
