"""Each benchmark of the manual runs to its last line, at a tiny size. No figure is judged here."""

import importlib.util
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.conftest import ROOT
from tests.release.test_stored_run import STORED

BENCHMARKS = sorted(path.stem for path in ROOT.glob("scripts/bench/*.py"))


@dataclass(frozen=True)
class Case:
    """A benchmark's flags, the fixtures that it needs, and a pattern for what it ends by printing."""

    flags: str
    fixtures: str
    ending: str


QUICK = "--create-latency 0.01 --call-latency 0.01"
CASES = {
    "agent_replay": Case(
        "--agents claude-code --only last", "bubblewrap", r'"unmatched": \{\},\s+"planted": 2,\s+"missed": \[\]'
    ),
    "backends": Case(
        "--sandboxes 2 --rounds 1 --max-ratio 1000 --json", "root_user nono", r'"aio": \{"one_call_s": \d'
    ),
    "balance": Case("--steps 5", "", r'"by tokens": \{"fullest_over_mean": \d'),
    "cache": Case(
        "--slots 4 --episodes 4 --turns 2 --context 256 --times 1 --cases with",
        "bubblewrap",
        r'"cache_tokens": 1024, "graded": 4, .*"computed": [1-9]',
    ),
    "engine": Case("--steps 1 --prompts 2 --samples 2 --tokens 2", "smollm", r"transformers' [\d.]+ s: [\d.]+ times"),
    "episode_logs": Case("--episodes 2 --tokens 2048", "", r'"driver_us_a_turn": \d.*"load": \{"seconds": \d'),
    "episode_writes": Case("--episodes 2 --tokens 2048 --steps 1", "", r'"longest_pause_s": \d.*"bytes_a_token": \d'),
    "gateway": Case(
        "--episodes 2 --turns 1", "smollm", r'"segments": 2,\s+"tokens_encoded": (\d+),\s+"tokens_not_sampled": \1\n'
    ),
    "grading": Case("--episodes 2 --rounds 1", "bubblewrap", r'"grading_ms": -?\d'),
    "image_start": Case("--sandboxes 1 --min-ratio 0", "root_user bubblewrap_image_service", r'"ratio": \d'),
    "journal": Case("--events 2000 --steps 2 --episodes 8 --tokens 4096", "", r"report, with 2 steps .* a page of"),
    "learner": Case("runs/mine --episodes 4", "", r"share_prefixes=False: \d+ tokens.*\n[\d.]+ times"),
    "load": Case(
        "no-faults found-by-a-call fixed-admission --size 0.0027 --set sandbox.faults.mean_life=100 "
        f"--sample-every 0.1 {QUICK}",
        "bubblewrap joined",
        r'(?s)"waves": 3,.*"of_no_faults": \d.*"fixed-admission": \{\s+"episodes": 4,',
    ),
    "long_episode": Case("--tokens 256 --words 1000", "", r"25\d tokens.*\nPeak [\d.]+ GB"),
    "loop": Case(
        f"--slots 2 --think 0 --groups 1 --samples 2 --steps 4 --async-steps 1 --learner-seconds 0.01 {QUICK}",
        "bubblewrap joined",
        r'"async_steps 0": \{"trained_episodes": 6,',
    ),
    "replay": Case("--limit 2", "bubblewrap", r'"unmatched": \[\],\s+"planted": 2,\s+"missed": \[\]'),
    "rows": Case("--rows 20 --zeros 257", "", r"zeros\.zip .* MB of memory\. error: .*max_task_size"),
    "sampler": Case(
        "--target 0 --seeds 0 --ways default --set model.name={tiny_model} --set engine.kind=scripted "
        "--set eval.samples=1",
        "bubblewrap joined",
        r'"reached": true.*\n.*"runs_below_the_target": 0',
    ),
    "sandbox": Case("--episodes 2 --many 3", "bubblewrap", r'"the rest of an episode": \{\s+"machine_ms"'),
    "serve": Case("--slots 8 --waves 1 --think 0", "bubblewrap joined", r'"rate_ratio": \d.*\s*"wait_ratio": \d'),
    "slots": Case("4 --episodes 16", "joined", r'"in_use_peak": 4,'),
    "tasks": Case("--tasks 20", "", r"(.*: 20 tasks in .*\n){4}"),
    "throughput": Case("--tokens 512", "joined", r"step 5, the same lengths: [\d,]+ tokens a second"),
    "vs_trl": Case(
        "--json --case quickstart --target 0 --steps 1 --trl-steps 1 --set model.name={tiny_model} --set run.steps=2 "
        "--set tasks.limit=2 --set eval.max_tasks=1 --set grpo.prompts_per_step=1",
        "bubblewrap joined",
        r'"step_speedup": \d.*"time_to_reward_speedup": \d',
    ),
}
# Even at their smallest, these take as long as all the others together.
HEAVY = ("backends", "cache", "engine", "learner", "vs_trl")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.exhaustive if name in HEAVY else pytest.mark.slow) for name in BENCHMARKS],
)
def test_it_runs_to_its_end(name, request, tmp_path, tiny_model):
    case = CASES[name]
    for fixture in case.fixtures.split():
        request.getfixturevalue(fixture)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    command = [sys.executable, ROOT / f"scripts/bench/{name}.py", *case.flags.format(tiny_model=tiny_model).split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and re.search(case.ending, done.stdout), done.stdout + done.stderr


def test_none_hides_a_library_from_the_others():
    """A script's folder comes first on its import path."""
    assert [name for name in BENCHMARKS if importlib.util.find_spec(name)] == []
