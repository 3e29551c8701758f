"""Stage 3: tokens a second, model FLOPs utilisation and peak memory, with LoRA on random weights of real size."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from gpu_checks.check import Check
from gpu_checks.device import join_alone, learner_spec, peak_memory, reset_peak_memory, seconds_of
from gpu_checks.models import config_of, save_random
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.records import Batch, Sample, Segment

_GOAL = 1.2
_TIMED_STEPS = 2


@dataclass(frozen=True)
class _Target:
    """prime-rl's committed baseline on one H100: LoRA of rank 16, recomputing, and two episodes a step, all trained."""

    tokens_per_s: int
    peak_gib: float


_SETUPS = {
    "speed/qwen3-4b-16k": ("qwen3-4b", 16_384, _Target(6229, 23.3)),
    "speed/qwen3-4b-64k": ("qwen3-4b", 65_536, _Target(4164, 42.0)),
    "speed/qwen3.5-4b-16k": ("qwen3.5-4b", 16_384, None),
}


def long_episodes(length: int) -> list[list[int]]:
    """For each step, two new lengths around this one. They have the target's tokens, and no less attention."""
    spreads = [length // 64 * step + 1 for step in range(1, _TIMED_STEPS + 1)]
    return [[length + spread, length - spread] for spread in spreads]


def mixed_episodes(length: int) -> list[list[int]]:
    """For each step, nearly as many tokens, in episodes of between a 32nd and a half of this length."""
    draw = np.random.default_rng(0)
    steps: list[list[int]] = [[] for _ in range(_TIMED_STEPS)]
    for lengths in steps:
        while sum(lengths) < 1.5 * length:
            lengths.append(int(length * 2 ** draw.uniform(-5, -1)))
    return steps


def run(check: Check) -> None:
    model, length, target = _SETUPS[check.part.name]
    if check.tiny:
        length //= 256
    config = config_of(model, check.tiny)
    name = save_random(config, check.work / model, check.device)
    reset_peak_memory(check.device)
    join_alone(check.device)
    trainer = Trainer(learner_spec(check.device, name, tiny=check.tiny, lora_rank=16, pack_length=length))
    steps = _Steps(check, trainer, config.vocab_size)

    # It compiles and tunes the kernels, and makes the optimiser's state.
    with check.case("first step"):
        check.record(
            parameters=sum(math.prod(shape) for _, shape in trainer.shapes.values()), **asdict(trainer.kernels)
        )
        check.record(seconds=steps.take([length])["seconds"])
    with check.case("long episodes"):
        figures = steps.measure(long_episodes(length))
        if target:
            check.record(target_tokens_per_s=target.tokens_per_s, goal_tokens_per_s=round(_GOAL * target.tokens_per_s))
            check.record(target_peak_gib=target.peak_gib)
        if target and not check.tiny:
            check.record(times_target=figures["tokens_per_s"] / target.tokens_per_s)
    with check.case("mixed episodes"):
        steps.measure(mixed_episodes(length))


class _Steps:
    """Trains on random tokens, and times that by its own clock and count."""

    def __init__(self, check: Check, trainer: Trainer, vocabulary: int) -> None:
        self._check = check
        self._trainer = trainer
        self._vocabulary = vocabulary
        self._draw = np.random.default_rng(0)

    def measure(self, lengths_by_step: Sequence[Sequence[int]]) -> dict[str, float]:
        steps = []
        for lengths in lengths_by_step:
            steps.append(self.take(lengths))
            seconds = sum(step["seconds"] for step in steps)
            figures = {"tokens_per_s": sum(step["tokens"] for step in steps) / seconds}
            for rate in ("tflops", "mfu"):
                known = steps[0][rate] is not None
                figures[rate] = sum(step[rate] * step["seconds"] for step in steps) / seconds if known else None
            self._check.record(**figures, **peak_memory(self._check.device), steps=steps)
        return figures

    def take(self, lengths: Sequence[int]) -> dict:
        batch = Batch(1, tuple(self._sample(length, number) for number, length in enumerate(lengths)))
        stats: dict[str, float] = {}
        seconds = seconds_of(lambda: stats.update(self._trainer.step(batch)), self._check.device)
        tokens = sum(lengths)
        computed = stats["learner/computed_tokens"]
        # A step that left out work would look fast.
        self._check.require(computed == tokens, f"the learner computed {computed:.0f} of {tokens} tokens")
        self._check.require(0 < stats["optim/grad_norm"] < math.inf, "the gradient was 0, or not finite")
        rates = {"tflops": stats["learner/tflops"], "mfu": stats.get("learner/mfu")}
        return {"lengths": list(lengths), "tokens": tokens, "seconds": seconds} | rates

    def _sample(self, length: int, number: int) -> Sample:
        """The model reads `length` tokens, and is trained on what follows each."""
        tokens = self._draw.integers(0, self._vocabulary, length + 1, dtype=np.int32)
        tokens[0] = number  # So that no two share a prefix.
        logprobs = np.full(length + 1, -math.log(self._vocabulary), np.float32)
        segment = Segment(tokens, np.arange(length + 1) > 0, logprobs, np.zeros_like(tokens))
        return Sample(segment, -1.0 if number % 2 else 1.0)
