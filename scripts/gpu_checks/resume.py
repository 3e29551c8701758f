"""Stage 4: a learner that loads a checkpoint has all of the saved state, and goes on as the one that saved it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from gpu_checks.check import Check
from gpu_checks.device import join_alone, learner_spec, seconds_of
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.records import Batch
from tests.support.learning import TEMPERATURE, awkward_batch
from tests.support.models import plain_model, save_tiny_model

_CASES = {
    "whole model": {},
    "LoRA": {"lora_rank": 8},
    "ZeRO-3 with offload": {"zero_stage": 3, "offload": "both"},
}
# A GPU sums gradients in no fixed order, so the next step is not the same to the bit. Without Adam's state it is 1.
_MAX_NEXT_STEP_ERROR = 0.2


def run(check: Check) -> None:
    torch.set_num_threads(1)
    name = save_tiny_model(check.folder / "model", "qwen3", head_dim=64, initializer_range=0.05)
    batches = [Batch(step, awkward_batch(plain_model(name), step).samples[:7]) for step in (1, 2, 3)]
    join_alone(check.device)
    for number, (case, settings) in enumerate(_CASES.items()):
        with check.case(case):
            _save_and_resume(check, name, batches, check.folder / str(number), settings)


def _save_and_resume(check: Check, model: str, batches: list[Batch], folder: Path, settings: dict[str, Any]) -> None:
    spec = learner_spec(check.device, model, temperature=TEMPERATURE, learning_rate=3e-3, **settings)
    *before, last = batches
    straight = Trainer(spec)
    for batch in before:
        straight.step(batch)
    save_seconds = seconds_of(lambda: straight.save(folder / "first"), check.device)
    at_save = _logprobs(straight, last)
    straight.step(last)
    straight.save(folder / "straight")

    # With another seed, adapters that were not loaded would differ.
    resumed = Trainer(replace(spec, seed=1))
    load_seconds = seconds_of(lambda: resumed.load(folder / "first"), check.device)
    resumed.save(folder / "again")
    logprob_error = float(np.abs(_logprobs(resumed, last) - at_save).max())
    resumed.step(last)
    resumed.save(folder / "resumed")

    first, again = _read(folder / "first"), _read(folder / "again")
    changed = [key for key in first if not torch.equal(first[key], again[key])]
    start, expected, ours = (_weights(_read(folder / name)) for name in ("first", "straight", "resumed"))
    step_error = ((ours - expected).norm() / (expected - start).norm()).item()
    check.record(tensors=len(first), tensors_changed=len(changed), logprob_error=logprob_error)
    check.record(next_step_error=step_error, save_seconds=save_seconds, load_seconds=load_seconds)
    check.require(not changed, f"{len(changed)} of {len(first)} tensors were not restored: {', '.join(changed[:2])}")
    check.require(logprob_error < 1e-3, f"after loading, a log-probability is off by {logprob_error:.2g}")
    check.require(step_error < _MAX_NEXT_STEP_ERROR, f"the next step is off by {step_error:.2g} of its length")


def _logprobs(trainer: Trainer, batch: Batch) -> np.ndarray:
    tokens = batch.samples[3].segment.token_ids
    return np.array(trainer.score(tokens, np.arange(len(tokens) - 1), tokens[1:]))


def _read(checkpoint: Path) -> dict[str, torch.Tensor]:
    """By torch's own reader."""
    whole = checkpoint.with_suffix(".pt")
    dcp_to_torch_save(checkpoint, whole)
    return torch.load(whole)


def _weights(state: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([state[key].flatten() for key in sorted(state) if not key.startswith("optimizer.")])
