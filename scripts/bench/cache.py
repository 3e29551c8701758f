"""Prompt tokens that vLLM computes when the running contexts outgrow its cache, with and without admission.

Each case is `sandloop eval` on a vLLM engine with a small random model. An episode takes turns with a real sandbox,
whose commands print text that no other episode has. The tokens are counted by vLLM's own metrics.

The model has two layers and a cache of 16,384 tokens. There are 64 episodes in 32 slots. Each has 10 to 30 turns and
ends at 2,048 tokens on average, so a finished context in every slot would be four times the cache. Replies have 8
tokens and commands end at once. With so small a model a token costs little, so the times say nothing about a GPU.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sandloop.actors.engines.vllm import VllmEngine

ROOT = Path(__file__).resolve().parents[2]
BLOCK_TOKENS = 128
REPLY_TOKENS = 8
# What the chat template adds to a turn, at one token a byte.
TEMPLATE_TOKENS = 21


class CountingEngine(VllmEngine):
    """As it closes, it writes vLLM's counters beside the model."""

    async def close(self) -> None:
        from vllm.v1.metrics.reader import Counter, get_metrics_snapshot

        found = [one for one in get_metrics_snapshot() if isinstance(one, Counter)]
        counters = {"/".join(filter(None, [one.name, one.labels.get("source")])): one.value for one in found}
        counters["cache_tokens"] = self.prefix_cache_size().tokens
        Path(self._spec.model.name, "counters.json").write_text(json.dumps(counters))
        await super().close()


async def rollout(task: Any, sandbox: Any, generate: Any) -> float:
    messages = list(task.messages)
    for _ in range(task.data["turns"]):
        reply = await generate(messages)
        output = await sandbox.run(f"base64 -w0 /dev/urandom | head -c {task.data['output']}", timeout=60)
        messages += [reply.message, {"role": "user", "content": output.text}]
    return 1.0


def write_tasks(path: Path, sizes: argparse.Namespace) -> None:
    """An episode has from half to one and a half times the mean number of turns."""
    draw = random.Random(0)
    output = sizes.context // sizes.turns - REPLY_TOKENS - TEMPLATE_TOKENS
    with path.open("w") as file:
        for number in range(sizes.episodes):
            turns = draw.randint(sizes.turns - sizes.turns // 2, sizes.turns + sizes.turns // 2)
            file.write(json.dumps({"prompt": f"Task {number}.", "turns": turns, "output": output}) + "\n")


def evaluate(folder: Path, name: str, sizes: argparse.Namespace, more: dict[str, Any]) -> dict[str, Any]:
    blocks = round(sizes.slots * sizes.context / sizes.times / BLOCK_TOKENS)
    options = f"{{num_gpu_blocks_override = {blocks}, block_size = {BLOCK_TOKENS}, disable_log_stats = false}}"
    settings = {
        "run.dir": folder / name,
        "model.name": folder / "model",
        "tasks.path": folder / "tasks.jsonl",
        "env.kind": f"{Path(__file__).stem}:rollout",
        "engine.kind": f"{Path(__file__).stem}:CountingEngine",
        "engine.options": options,
        "pool.size": sizes.slots,
        "eval.samples": 1,
        "eval.held_out_share": 0,
        "rollout.turn_tokens": REPLY_TOKENS,
        "rollout.max_tokens": 2 * sizes.context,
    }
    flags = [str(part) for key, value in (settings | more).items() for part in (f"--{key}", value)]
    command = [sys.executable, "-m", "sandloop", "eval", *flags]
    subprocess.run(command, cwd=Path(__file__).parent, stdout=sys.stderr, check=True)
    counters = json.loads((folder / "model/counters.json").read_text())
    (journal,) = (folder / name).rglob("events.jsonl")
    events = [json.loads(line) for line in journal.read_text().splitlines()]
    ends = [event for event in events if event["event"] == "episode_ended"]
    uses = [event for event in events if event["event"] == "cache_used"]
    began = min(event["time"] for event in events if event["event"] == "sandbox_created")
    return {
        "cache_tokens": counters["cache_tokens"],
        "graded": sum(end["reward"] is not None for end in ends),
        "prompt_tokens": counters["vllm:prompt_tokens"],
        "computed": counters["vllm:prompt_tokens_by_source/local_compute"],
        "preemptions": counters["vllm:num_preemptions"],
        "computed_by_the_journal": sum(use["prompt_tokens"] - use["cached_tokens"] for use in uses),
        "seconds": round(max(end["time"] for end in ends) - began, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--turns", type=int, default=20, help="of an episode, on average")
    parser.add_argument("--context", type=int, default=2048, help="tokens at the end of an episode, on average")
    parser.add_argument("--times", type=float, default=4, help="such a context in each slot, over the cache")
    parser.add_argument("--cases", nargs="+", choices=["without", "with"], default=["without", "with"])
    parser.add_argument("--folder", type=Path, help="to keep the runs in")
    sizes = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from tests.support.models import save_tiny_model

    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = (sizes.folder or Path(temporary)).resolve()
        save_tiny_model(folder / "model", max_position_embeddings=2 * sizes.context)
        write_tasks(folder / "tasks.jsonl", sizes)
        for case in sizes.cases:
            results[case] = evaluate(folder, case, sizes, {"engine.cache_tokens": 0} if case == "without" else {})
            print(json.dumps({f"{case} admission": results[case]}), flush=True)
    if len(results) == 2:
        print(json.dumps({"computed_ratio": round(results["with"]["computed"] / results["without"]["computed"], 3)}))


if __name__ == "__main__":
    main()
