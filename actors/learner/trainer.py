"""One rank of the learner: from a batch to new weights.

`Trainer.step` cuts the batch into mini-batches, and `packing.py` turns each into packs. For each pack, `scorer.py`
computes log-probabilities, `losses.py` makes a loss of them, and DeepSpeed adds its gradient. The optimiser steps once
for each mini-batch.

`scripts/gpu_check.py` drives the `Trainer` directly, so nothing that this module imports may need Ray.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import AutoTokenizer

from sandloop.actors.learner.kernels import refuse_unlike_ranks
from sandloop.actors.learner.lora import Weight
from sandloop.actors.learner.losses import TOTAL_LOSS, LossInputs, token_terms
from sandloop.actors.learner.packing import Pack, Packer, single_sequence
from sandloop.actors.learner.scorer import Scorer
from sandloop.actors.learner.settings import SKIPPED_UPDATES, LearnerSpec
from sandloop.actors.learner.throughput import Throughput
from sandloop.actors.learner.zero import ZeroEngine, for_inference
from sandloop.actors.modeling import exported_adapter
from sandloop.actors.modeling.adapter import scaled
from sandloop.actors.modeling.digests import digest
from sandloop.actors.modeling.weights import saved_buffers
from sandloop.actors.records import Batch, Sample

# These metrics are means over every trained token. The others are known only for the tokens that were scored.
_MEANS_OVER_WHOLE_BATCH = ("loss/policy_avg", "loss/kl_avg", TOTAL_LOSS, "policy/clipfrac_avg")

Digest = tuple[str, tuple[int, ...], int]
"""A tensor's type, shape and digest."""


@dataclass
class _Microbatch:
    """A pack, with the log-probabilities of its tokens that stay fixed while the batch is trained."""

    pack: Pack
    reference_logprobs: torch.Tensor | None = None
    old_logprobs: torch.Tensor | None = None


@dataclass(frozen=True)
class _Minibatch:
    """This rank's work for one optimiser step. The counts of tokens are for all ranks together."""

    microbatches: list[_Microbatch]
    trained_tokens: int
    """What the loss is divided by."""
    scored_tokens: int
    """Those of them that can have a gradient, and so were packed."""


def _count_trained_tokens(samples: Sequence[Sample]) -> int:
    return sum(int(sample.segment.loss_mask.sum()) for sample in samples)


def _without_a_gradient(learning_rate: float) -> dict[str, float]:
    zeros = dict.fromkeys((*_MEANS_OVER_WHOLE_BATCH, "optim/grad_norm", "learner/computed_tokens"), 0.0)
    return zeros | {"lr": learning_rate}


class Trainer:
    """The model and optimiser of one rank. A `Learner` owns it, and makes it once the ranks have joined.

    Every method is collective: all ranks call it, in the same order, with the same arguments.
    """

    def __init__(self, spec: LearnerSpec) -> None:
        settings = spec.settings
        self._spec = spec
        self._rank = torch.distributed.get_rank()
        self._device = spec.hardware.device

        # Neighbouring ranks split a pack between them, since they are the likeliest to share a node.
        sequence_group = None
        if settings.sequence_parallel > 1:
            sequence_group, _ = torch.distributed.new_subgroups(settings.sequence_parallel)

        torch.manual_seed(spec.seed)
        self._scorer = Scorer(spec, sequence_group, trained=True)
        self.kernels = self._scorer.kernels
        refuse_unlike_ranks(self.kernels)
        # These two read the weights' shapes, which ZeRO-3 hides once it has sharded them.
        self._throughput = Throughput(self._scorer, self._device)
        self.shapes = {weight.name: (weight.base.dtype, tuple(weight.base.shape)) for weight in self._scorer.weights}
        self.shapes |= {name: (one.dtype, tuple(one.shape)) for name, one in saved_buffers(self._scorer.model).items()}
        self._frozen_digests: dict[str, Digest] = {}
        self._zero = ZeroEngine(self._scorer, spec)

        # The scorer as DeepSpeed wraps it. Calls go through this, so that sharded weights are gathered.
        self._policy: nn.Module = self._zero.engine
        # With LoRA, the reference model is the policy with its adapters turned off.
        self._reference = self._policy
        if spec.loss.beta and not self._scorer.adapters:
            self._reference = for_inference(Scorer(spec, sequence_group, trained=False), spec)

        self._packer = Packer(
            replicas=settings.count // settings.sequence_parallel,
            length=settings.pack_length if self._scorer.packable else 0,
            pad_to_multiple=settings.sequence_parallel,
            # Shared prefixes are off under sequence parallelism, whatever the setting says.
            share_prefixes=settings.share_prefixes and self._scorer.can_share_prefixes and sequence_group is None,
        )

    def step(self, batch: Batch) -> dict[str, float]:
        """Trains on the batch, and returns the step's metrics."""
        started = time.monotonic()
        epochs = self._spec.loss.epochs
        learning_rate = self._spec.settings.learning_rate_at(batch.step, self._spec.steps)
        minibatches = self._minibatches(batch.samples)
        if not minibatches:
            return _without_a_gradient(learning_rate)
        self._score_before_any_update(minibatches)

        sums: dict[str, torch.Tensor] = {}
        grad_norms = []
        packs = []
        optimizer_seconds = 0.0
        for _ in range(epochs):
            for minibatch in minibatches:
                for microbatch in minibatch.microbatches:
                    terms = self._forward(microbatch)
                    self._zero.backward(terms[TOTAL_LOSS].sum() / minibatch.trained_tokens)
                    sums = {name: term.detach().sum() + sums.get(name, 0) for name, term in terms.items()}
                    packs.append(microbatch.pack)
                before_update = self._now()
                grad_norms.append(self._zero.step(learning_rate))
                optimizer_seconds += self._now() - before_update

        speed = self._speed(packs, started) | {"learner/optimizer_s": optimizer_seconds}
        skipped = sum(not math.isfinite(norm) for norm in grad_norms)
        if skipped:
            return _without_a_gradient(learning_rate) | speed | {SKIPPED_UPDATES: skipped}
        scored_tokens = sum(minibatch.scored_tokens for minibatch in minibatches)
        return {
            **self._means(sums, _count_trained_tokens(batch.samples), scored_tokens),
            **speed,
            "optim/grad_norm": sum(grad_norms) / len(grad_norms),
            "lr": learning_rate,
        }

    def _now(self) -> float:
        """The time at which the device has done all that it was given."""
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def _minibatches(self, samples: Sequence[Sample]) -> list[_Minibatch]:
        """Cuts the samples in order, which keeps a group's episodes, and so their prefix and baseline, together."""
        count = self._spec.loss.minibatches
        replica = self._rank // self._spec.settings.sequence_parallel
        cuts = [len(samples) * number // count for number in range(count + 1)]
        minibatches = []
        for start, end in pairwise(cuts):
            part = samples[start:end]
            scored = [sample for sample in part if self._has_gradient(sample)]
            if scored:
                microbatches = [_Microbatch(pack) for pack in self._packer.packs(scored, replica)]
                minibatches.append(_Minibatch(microbatches, _count_trained_tokens(part), _count_trained_tokens(scored)))
        return minibatches

    def _has_gradient(self, sample: Sample) -> bool:
        """A sample with no advantage and no KL has none, though its tokens still count in the loss's divisor."""
        return bool(sample.segment.loss_mask.any()) and (bool(np.any(sample.advantage)) or self._spec.loss.beta != 0)

    @torch.no_grad()
    def _score_before_any_update(self, minibatches: Sequence[_Minibatch]) -> None:
        """Fills in the reference model's log-probabilities and the policy's old ones, where the loss needs them."""
        if self._spec.loss.beta:
            adapters = self._scorer.adapters
            with adapters.off() if adapters else contextlib.nullcontext():
                for minibatch in minibatches:
                    for microbatch in minibatch.microbatches:
                        microbatch.reference_logprobs, _ = self._reference(microbatch.pack)
        if self._spec.loss.old_logprobs == "learner":
            # The first mini-batch is trained before any update, so `_forward` gets its old ones for free.
            for minibatch in minibatches[1:]:
                for microbatch in minibatch.microbatches:
                    microbatch.old_logprobs, _ = self._policy(microbatch.pack)

    def _forward(self, microbatch: _Microbatch) -> dict[str, torch.Tensor]:
        """The loss and each metric, by name, for each of this rank's trained tokens in the pack."""
        pack = microbatch.pack
        logprobs, entropy = self._policy(pack)
        local = self._scorer.local_targets(pack)
        sampled_logprobs = torch.tensor(pack.sampled_logprobs[local], device=self._device)
        if microbatch.old_logprobs is None:
            from_learner = self._spec.loss.old_logprobs == "learner"
            microbatch.old_logprobs = logprobs.detach() if from_learner else sampled_logprobs
        inputs = LossInputs(
            current=logprobs,
            sampled=sampled_logprobs,
            old=microbatch.old_logprobs,
            reference=microbatch.reference_logprobs,
            advantages=torch.tensor(pack.advantages[local], device=self._device),
        )
        return token_terms(inputs, self._spec.loss) | {"policy/entropy_avg": entropy}

    def _means(self, sums: dict[str, torch.Tensor], trained_tokens: int, scored_tokens: int) -> dict[str, float]:
        """Turns this rank's sums over all epochs into means per token, over all ranks."""
        totals = torch.stack(list(sums.values())) / self._spec.loss.epochs
        torch.distributed.all_reduce(totals)
        return {
            name: total / (trained_tokens if name in _MEANS_OVER_WHOLE_BATCH else scored_tokens)
            for name, total in zip(sums, totals.tolist(), strict=True)
        }

    def _speed(self, packs: Sequence[Pack], started: float) -> dict[str, float]:
        settings = self._spec.settings
        local_work = [sum(len(pack.tokens) for pack in packs), self._throughput.flops(packs)]
        totals = torch.tensor(local_work, dtype=torch.float64, device=self._device)
        torch.distributed.all_reduce(totals)
        # Ranks that split a pack have each counted all of it.
        tokens, flops = (totals / settings.sequence_parallel).tolist()
        speed = self._throughput.metrics(tokens, flops, time.monotonic() - started, settings.count)
        return speed | {"learner/computed_tokens": tokens}

    @torch.no_grad()
    def score(self, tokens: NDArray[np.int32], sources: NDArray[np.int64], targets: NDArray[np.int32]) -> list[float]:
        """The log-probability of each target after `tokens[: source + 1]`. The sources are sorted."""
        settings = self._spec.settings
        pack = single_sequence(tokens, sources, targets, settings.sequence_parallel)
        local_logprobs, _ = self._policy(pack)
        logprobs = torch.zeros(len(targets), device=self._device)
        logprobs[self._scorer.local_targets(pack)] = local_logprobs
        torch.distributed.all_reduce(logprobs)
        # Every replica has scored the same sequence, so this is their mean.
        return (logprobs * settings.sequence_parallel / settings.count).tolist()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's whole weights, with any adapters merged in. A tied weight comes once."""
        return self._zero.gathered(self._scorer.weights)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """All that a checkpoint of the model holds, and so an engine is sent: the weights, and then the buffers."""
        yield from self.weights()
        yield from saved_buffers(self._scorer.model).items()

    def adapter(self) -> Iterator[tuple[str, torch.Tensor]]:
        """LoRA's whole matrices, as an engine's `load_adapter` takes them."""
        adapters = self._scorer.adapters
        assert adapters is not None
        for name, matrix in self._zero.gathered(adapters.matrices):
            yield name, scaled(name, matrix, adapters.scale)

    def digests(self, merged: bool) -> dict[str, Digest]:
        """On rank 0, of what an engine must hold: the `merged` weights, or the frozen ones and the adapter."""
        if merged:
            return self._digests_of(self.tensors())
        if not self._frozen_digests:
            frozen = (Weight(weight.name, weight.base) for weight in self._scorer.weights)
            self._frozen_digests = self._digests_of(self._zero.gathered(frozen))
            self._frozen_digests |= self._digests_of(saved_buffers(self._scorer.model).items())
        return self._frozen_digests | self._digests_of(self.adapter())

    def _digests_of(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Digest]:
        return {
            name: (str(one.dtype).removeprefix("torch."), tuple(one.shape), digest(one) if self._rank == 0 else 0)
            for name, one in tensors
        }

    def save(self, folder: Path) -> list[str]:
        """Returns the files that this rank wrote."""
        return self._zero.save(folder)

    def files_to_load(self, folder: Path) -> list[str]:
        """Those of a checkpoint that this rank needs. `folder` has its index."""
        return self._zero.files_to_load(folder)

    def load(self, folder: Path) -> None:
        self._zero.load(folder)

    def export(self, folder: str) -> None:
        """Rank 0 writes the model, its tokenizer and any adapter in Hugging Face format. The others help to gather."""
        adapters = self._scorer.adapters
        weights = {name: tensor.cpu() for name, tensor in self.tensors() if self._rank == 0}
        matrices = {name: matrix.cpu() for name, matrix in self._zero.gathered(adapters.matrices if adapters else ())}
        if self._rank != 0:
            return
        model = self._scorer.model
        model.save_pretrained(folder, state_dict=weights)
        if adapters:
            adapters.export(Path(folder, exported_adapter.FOLDER), matrices, exported_adapter.pinned(self._spec.model))
        tokenizer = AutoTokenizer.from_pretrained(self._spec.model.name, revision=self._spec.model.revision)
        tokenizer.save_pretrained(folder)
