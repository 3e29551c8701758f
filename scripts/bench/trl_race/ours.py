"""Runs `sandloop train` as a user would, and reads its steps from the run folder."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from sandloop.orchestrator.store.episode_files import read_episodes
from sandloop.orchestrator.store.journal import read_lines
from trl_race.cases import Race, Step


def _command(race: Race, folder: Path, steps: int, export_every: int) -> list[str]:
    settings = {"run.dir": folder, "run.seed": race.seed, "run.steps": steps, "run.export_every": export_every}
    settings |= {"eval.every": 0, "checkpoint.enabled": "false"}
    flags = [f"--{key}={value}" for key, value in (race.overrides | settings).items()]
    return [str(Path(sys.executable).with_name("sandloop")), "train", "quickstart", *flags]


def saved_models(race: Race, folder: Path) -> Iterator[tuple[float, Path]]:
    """Each step's weights, and the seconds from the start until they were saved."""
    began = time.time()
    subprocess.run(_command(race, folder, race.config.run.steps, export_every=1), check=True, stdout=sys.stderr)
    for event in read_lines(folder / "events.jsonl"):
        if event["event"] == "model_exported":
            yield event["time"] - began, Path(event["path"])


def steady_steps(race: Race, folder: Path, count: int) -> list[Step]:
    """Steps during which both the engine and the learner have their usual work.

    The first holds the warm-up. The last have nothing left to sample, so the run is ended before them.
    """
    command = _command(race, folder, count + 2 + race.config.grpo.async_steps, export_every=0)
    metrics = folder / "metrics.jsonl"
    rows = []
    used = []
    with subprocess.Popen(command, stdout=sys.stderr) as run:
        try:
            while len(rows) <= count:
                time.sleep(0.05)
                has_ended = run.poll() is not None
                if metrics.exists():
                    rows = [row for row in read_lines(metrics) if row["training_step"]]
                if has_ended and len(rows) <= count:
                    raise RuntimeError(f"sandloop exited with status {run.returncode}")
                while len(used) < len(rows):
                    used.append(_cpu_seconds(folder))
        finally:
            run.terminate()
    return [_step(rows[index], folder, used[index - 1], used[index]) for index in range(1, count + 1)]


def _cpu_seconds(folder: Path) -> dict[str, float]:
    """So far. The rest is all else that the machine ran: the sandboxes, their worker, the driver and Ray."""
    used = {}
    for event in read_lines(folder / "events.jsonl"):
        if event["event"] == "actor_started" and event["actor"].startswith(("engine", "learner")):
            times = psutil.Process(event["pid"]).cpu_times()
            used[event["actor"]] = times.user + times.system
    machine = psutil.cpu_times()
    busy = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
    return used | {"rewards and the rest": busy - sum(used.values()), "idle": machine.idle + machine.iowait}


def _step(row: dict[str, float], folder: Path, before: dict[str, float], after: dict[str, float]) -> Step:
    episodes = read_episodes(folder / f"episodes/step-{row['training_step']:06}.parquet")
    sampled = [sum(int(segment.loss_mask.sum()) for segment in one.episode.segments) for one in episodes]
    optimiser = row.get("learner/optimizer_s", 0)  # A batch with no advantage has no update.
    phases = {
        "waiting for samples and rewards": row["time/trainer_idle_waiting_for_inference"],
        "forward and backward": row["time/training"] - optimiser,
        "optimiser": optimiser,
        "weight sync": row["time/weight_sync"],
    }
    tokens = {
        "sampled": sum(sampled),
        "trained": sum(count for count, one in zip(sampled, episodes, strict=True) if one.advantage),
        "read": row["learner/computed_tokens"],
    }
    return Step(row["time/total"], phases, len(episodes), tokens, {name: after[name] - before[name] for name in after})
