"""Rollouts through `sandloop serve` against the same ones in process, and a small client's wait beside a large one.

The pool has 1,024 slots. A scripted policy takes 2 to 6 turns, and an episode has about 3,000 tokens. The caller keeps
3,072 episodes unfinished. After the first 1,024, the next 2,048 graded episodes are timed as they reach it. The small
client asks for a tenth as many, and waits for all of them. The clients share the cores with the service.

With real sandboxes the cores are the limit, so any cost of HTTP shows in the rate. With `--no-sandboxes` the replies'
latency is, and the count is short, so a ratio above 1 is noise.

At the end the large client's episodes are cancelled. On two saturated cores, that has kept the service from answering
for up to 15 s.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import tomli_w

import sandloop
from sandloop.actors.envs.bash_tool import SUBMIT_MARKER

SAMPLES = 8
MAX_TURNS = 6
# So that the pool stays full, although a group ends only with its last episode.
AHEAD = 3
TEST = 'if [ -s answer ]; then echo 1; else echo 0; fi > "$SANDLOOP_VERIFIER/reward.txt"\n'


async def without_a_sandbox(
    task: sandloop.Task, sandbox: sandloop.EpisodeSandbox, generate: sandloop.Generate
) -> float:
    """As the terminal's turns, but it costs next to nothing, so that HTTP's share is as large as it can be."""
    messages = list(task.messages)
    for _turn in range(MAX_TURNS):
        reply = await generate(messages)
        if SUBMIT_MARKER in reply.text:
            break
        messages += [reply.message, {"role": "user", "content": "0123456789" * 100}]
    return 1.0


def write_config(folder: Path, arguments: argparse.Namespace) -> Path:
    """Each turn prints 1,000 bytes, which are as many tokens, and is the last one time in three."""
    (folder / "tasks/task/tests").mkdir(parents=True)
    (folder / "tasks/task/instruction.md").write_text("Write to the file answer.")
    (folder / "tasks/task/tests/test.sh").write_text(TEST)
    work = "```bash\nprintf '%01000d' 0 | tee answer\n```"
    submit = f"```bash\necho {SUBMIT_MARKER}\n```"
    own_env = {"kind": f"{Path(__file__).stem}:without_a_sandbox"} if arguments.no_sandboxes else {}
    settings = {
        "run": {"dir": str(folder / "run")},
        "tasks": {"path": str(folder / "tasks")},
        "env": {"max_turns": MAX_TURNS, **own_env},
        "sandbox": {"backend": "none" if arguments.no_sandboxes else "bubblewrap"},
        "engine": {"kind": "scripted", "script": [work, [work, work, submit]], "latency": arguments.think},
        "pool": {"size": arguments.slots},
        "grpo": {"samples_per_prompt": SAMPLES, "prompts_per_step": groups_ahead(arguments.slots), "async_steps": 0},
        "serve": {"port": 0, "drain": 0, "queue_size": 2 * AHEAD * max(arguments.slots, SAMPLES)},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(settings))
    return folder / "run.toml"


def groups_ahead(slots: int) -> int:
    return max(1, AHEAD * slots // SAMPLES)


@contextlib.contextmanager
def service(config: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "sandloop", "serve", str(config)]
    env = os.environ | {"SANDLOOP_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=env) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if "Serving at " in line:
                    threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                    yield line.partition("Serving at ")[2].partition(",")[0]
                    return
            sys.exit("The service did not start.")
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def counted_rate(groups: Iterator[sandloop.Group], slots: int, waves: float) -> dict[str, float]:
    """Graded episodes that reach the caller, from the end of the first wave on. The pool stays full past the end."""
    for _ in itertools.islice(groups, max(1, slots // SAMPLES)):
        pass
    psutil.cpu_percent()
    began = time.monotonic()
    episodes = 0
    tokens = 0
    for group in itertools.islice(groups, max(1, round(waves * slots / SAMPLES))):
        episodes += sum(not episode.excluded for episode in group.episodes)
        tokens += sum(len(segment.token_ids) for episode in group.episodes for segment in episode.segments)
    seconds = time.monotonic() - began
    return {
        "episodes": episodes,
        "episodes_a_second": episodes / seconds,
        "tokens_an_episode": tokens / episodes,
        "machine_busy": psutil.cpu_percent() / 100,
    }


def seconds_for_a_batch(client: sandloop.Client, groups: int) -> float:
    began = time.monotonic()
    client.run(client.tasks * groups)
    return time.monotonic() - began


@contextlib.contextmanager
def kept_busy(groups: Iterator[sandloop.Group]) -> Iterator[None]:
    done = threading.Event()
    taking = threading.Thread(target=lambda: any(done.is_set() for _ in groups))
    taking.start()
    try:
        yield
    finally:
        done.set()
        taking.join()


def measure(config: Path, slots: int, waves: float, without_shares: bool) -> dict[str, Any]:
    ahead = groups_ahead(slots)
    few = max(1, ahead // 10)
    with sandloop.RolloutService(sandloop.load_config(config)) as local:
        in_process = counted_rate(local.groups(), slots, waves)
    waits = {}
    with service(config) as url, sandloop.Client(url, name="small", key="") as small:
        seconds_for_a_batch(small, 1)  # Otherwise only the wait alone would include the workers' warming up.
        waits["alone_s"] = seconds_for_a_batch(small, few)
        with sandloop.Client(url, name="large", key="") as large:
            groups = large.groups(at_once=ahead)
            over_http = counted_rate(groups, slots, waves)
            with kept_busy(groups):
                waits["beside_the_large_one_s"] = seconds_for_a_batch(small, few)
                if without_shares:
                    waits["as_part_of_the_large_one_s"] = seconds_for_a_batch(large, few)
    return {
        "in_process": in_process,
        "over_http": over_http,
        "small_client": {"episodes": few * SAMPLES, **waits},
        "rate_ratio": over_http["episodes_a_second"] / in_process["episodes_a_second"],
        "wait_ratio": waits["beside_the_large_one_s"] / waits["alone_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slots", type=int, default=1024, help="episodes in flight")
    parser.add_argument("--waves", type=float, default=2, help="how many times that many episodes are counted")
    parser.add_argument("--think", type=float, default=20, help="seconds that a reply takes")
    parser.add_argument("--no-sandboxes", action="store_true", help="the same turns, with no sandbox and no grading")
    parser.add_argument("--without-shares", action="store_true", help="also time the batch as the large client's own")
    arguments = parser.parse_args()
    # From here, the env workers can import `without_a_sandbox`.
    os.chdir(Path(__file__).parent)
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(Path(folder), arguments)
        print(json.dumps(measure(config, arguments.slots, arguments.waves, arguments.without_shares), indent=1))


if __name__ == "__main__":
    main()
