"""The `learner` section, and the part of `grpo` that the loss needs."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from actors.modeling.settings import Hardware, ModelSettings
from actors.settings import Settings


class LearnerSettings(Settings):
    count: int = Field(1, ge=1, description="Learner actors. Each takes one GPU where there are GPUs.")
    learning_rate: float = Field(1e-6, ge=0, description="AdamW's learning rate.")
    weight_decay: float = Field(0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(1, ge=0, description="Gradients are clipped to this norm; 0 leaves them as they are.")
    zero_stage: int | None = Field(None, ge=0, le=3, description="DeepSpeed's ZeRO stage. Unset: 3 on GPUs, else 0.")
    gradient_checkpointing: bool = Field(False, description="Recompute activations, to save memory.")
    pack_length: int = Field(
        2048, ge=1, description="Tokens in one forward pass. A longer episode gets a pass to itself."
    )
    share_prefixes: bool = Field(True, description="Compute a prefix that episodes share once, for plain attention.")


class LossSettings(Settings):
    loss: Literal["dapo"] = Field("dapo", description="The policy loss.")
    clip_lower: float = Field(0.2, ge=0, lt=1, description="The ratio is clipped below at 1 minus this.")
    clip_higher: float = Field(0.272, ge=0, description="The ratio is clipped above at 1 plus this.")
    beta: float = Field(0, ge=0, description="Weight of the KL to the starting model; 0 loads no reference model.")


@dataclass(frozen=True)
class LearnerSpec:
    settings: LearnerSettings
    loss: LossSettings
    model: ModelSettings
    hardware: Hardware
    temperature: float
