"""The `learner` section, and the part of `grpo` that the loss needs."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.settings import Settings

SKIPPED_UPDATES = "optim/skipped_updates"
"""The metric that counts a step's mini-batches whose gradient was not finite, and so changed nothing."""


class LearnerSettings(Settings):
    """The optimiser, and how the training is spread over GPUs and fitted into their memory."""

    count: int = Field(
        1, ge=1, description="How many learner processes train the model. Each takes one GPU where there are GPUs."
    )
    learning_rate: float = Field(1e-6, ge=0, description="AdamW's learning rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant",
        description="How the learning rate falls to 0 over `run.steps`, after the warm-up. It changes once for each "
        "batch, and raising `run.steps` stretches it.",
    )
    warmup_steps: int = Field(0, ge=0, description="Training steps over which the learning rate rises from 0.")
    weight_decay: float = Field(0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(1, ge=0, description="Gradients are clipped to this norm; 0 leaves them as they are.")
    zero_stage: int | None = Field(
        None,
        ge=0,
        le=3,
        description="DeepSpeed's ZeRO stage. Unset: 3 on several GPUs, 2 on one, 0 on CPUs, or what `offload` needs. "
        "Training in bfloat16 keeps float32 master weights, but only stages 2 and 3 also sum the gradients in "
        "float32.",
    )
    offload: Literal["none", "optimizer", "parameters", "both"] = Field(
        "none",
        description="What is kept in CPU memory to save GPU memory. `optimizer` needs ZeRO stage 1 or more, and the "
        "other two need stage 3.",
    )
    per_node: list[Annotated[int, Field(ge=1)]] = Field(
        [],
        description="How many learners each node gets, such as `[8, 8]`. Make each number a multiple of "
        "`sequence_parallel`. Unset: they take as few nodes as they can.",
    )
    sequence_parallel: int = Field(
        1,
        ge=1,
        description="How many learners split each sequence between them. It must divide the model's attention heads, "
        "and Qwen3.5's linear key heads.",
    )
    gradient_checkpointing: bool = Field(False, description="Recompute activations, to save memory.")
    pack_length: int = Field(
        2048,
        ge=1,
        description="How many tokens are packed into one forward pass. A longer episode gets a pass to itself. Choose "
        "a large one for a mixture of experts, since ZeRO 3 gathers all of a layer's experts for each pass.",
    )
    share_prefixes: bool = Field(
        True,
        description="Compute a prefix that several episodes share only once, where that is exact and saves work. It "
        "has no effect with `learner.sequence_parallel`.",
    )
    tile: int | None = Field(
        None,
        ge=1,
        description="Logits are computed for this many tokens at a time, to save memory. Unset: 64 MB of logits, or 1 "
        "GB on a GPU.",
    )
    liger: bool = Field(
        True,
        description="On GPUs, use Liger's norm and MLP kernels if it is installed. They apply to the models that can "
        "be packed, except GLM MoE.",
    )
    flash_linear_attention: bool = Field(
        True,
        description="On GPUs, use flash-linear-attention for Qwen3.5's linear layers if it is installed. Plain torch "
        "is many times slower.",
    )
    lora_rank: int = Field(
        0, ge=0, description="Train LoRA adapters of this rank; 0 trains the whole model. vLLM takes ranks up to 512."
    )
    lora_alpha: float | None = Field(
        None,
        gt=0,
        description="LoRA's alpha. An adapter is scaled by alpha divided by the rank. Unset: twice the rank.",
    )
    lora_modules: list[str] = Field(
        [],
        description="Names of the layers that get adapters. vLLM cannot adapt DeepSeek's `kv_b_proj`. Unset: every "
        "linear layer but the output head, routers and routed experts.",
    )

    @property
    def lowest_stage(self) -> int:
        """The lowest ZeRO stage that can offload as asked."""
        return {"none": 0, "optimizer": 1}.get(self.offload, 3)

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * self.lora_rank

    def stage_on(self, hardware: Hardware) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        if hardware.device == "cpu":
            return self.lowest_stage
        return max(self.lowest_stage, 2 if self.count == 1 else 3)

    def learning_rate_at(self, step: int, steps: int) -> float:
        """Steps count from 1, and neither the first nor the last gets a rate of 0."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = min(1, (step - 1 - self.warmup_steps) / max(1, steps - self.warmup_steps))
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.schedule]


class LossSettings(Settings):
    """The loss, and how often a batch is passed over. The `grpo` section extends it."""

    loss: Literal["dapo", "cispo", "dppo"] = Field("dapo", description="The policy loss.")
    clip_lower: float = Field(0.2, ge=0, lt=1, description="`dapo` clips the ratio below at 1 minus this.")
    clip_higher: float = Field(0.272, ge=0, description="`dapo` and `cispo` clip the ratio above at 1 plus this.")
    dppo_divergence: Literal["tv", "kl"] = Field(
        "tv",
        description="How `dppo` measures a token's change: `tv` is the difference in its probability, and `kl` the "
        "Bernoulli KL from the old policy to the new.",
    )
    dppo_threshold: float = Field(
        0.1, gt=0, description="`dppo` stops pushing a token once its probability has changed by more than this."
    )
    old_logprobs: Literal["engine", "learner"] = Field(
        "engine",
        description="Whose log-probabilities are the old policy's in the loss's ratio: those that the engine sampled "
        "with, or the learner's own.",
    )
    importance_cap: float = Field(
        2,
        ge=0,
        description="With `old_logprobs = learner`, each token is weighted by the learner's probability divided by "
        "the engine's, up to this cap. 0 turns that off.",
    )
    kl_estimator: Literal["k1", "k2", "k3", "ratio"] = Field(
        "k3",
        description="How the KL is estimated from d, the log-ratio to the reference model. `k1` is d, `k2` is d²/2, "
        "`k3` is exp(-d) - 1 + d, and `ratio` is the loss's ratio times d.",
    )
    epochs: int = Field(1, ge=1, description="How many passes are made over each batch.")
    minibatches: int = Field(
        1,
        ge=1,
        description="How many optimiser steps each pass takes. The batch is split in order. Without a KL penalty, "
        "episodes with no advantage still count in a mini-batch's average, and a mini-batch of only those takes no "
        "step.",
    )
    beta: float = Field(
        0,
        ge=0,
        description="The weight of the KL penalty against the starting model. With 0, no reference model is loaded.",
    )


@dataclass(frozen=True)
class LearnerSpec:
    """All that a learner is constructed with. The driver makes one, and sends it to every rank."""

    settings: LearnerSettings
    loss: LossSettings
    model: ModelSettings
    hardware: Hardware
    temperature: float
    """The one at which the engines sample."""
    steps: int = 1
    """Of the whole run, for the learning rate's schedule."""
    seed: int = 0
