"""Chooses the kernels that a learner's model runs on, and puts them in place.

`modeling/varlen.py` and `linear_kernels.py` pair each GPU kernel with plain torch of the same signature, so a CPU runs
all the code but that one call.
"""

import importlib.util
import logging
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from sandloop.actors.errors import BadInputError
from sandloop.actors.learner.settings import LearnerSettings
from sandloop.actors.modeling.attention import has_linear_attention, head_width, is_packable
from sandloop.actors.modeling.varlen import attention_kernel

log = logging.getLogger("sandloop")


@dataclass(frozen=True)
class Kernels:
    """What a `Scorer`'s model really runs on, given the settings, the device and what is installed."""

    attention: str
    """`flash_varlen` or `sdpa`, or `transformers` for a model that is not packed."""
    linear_attention: str | None
    """`fla` or `torch`, if the model has such layers."""
    liger: bool


def install_kernels(model: PreTrainedModel, settings: LearnerSettings, device: torch.device) -> Kernels:
    if not is_packable(model.config):
        return Kernels("transformers", None, liger=False)
    on_gpu = device.type == "cuda"
    attention = attention_kernel(device, model.dtype, head_width(model.config))
    linear_attention = None
    if has_linear_attention(model.config):
        linear_attention = _install_linear_attention(model, wants_fla=on_gpu and settings.flash_linear_attention)
    liger = on_gpu and settings.liger and _install_liger(model)
    return Kernels(attention.name, linear_attention, liger)


def _install_linear_attention(model: PreTrainedModel, wants_fla: bool) -> str:
    # Importing transformers' Qwen3.5 imports flash-linear-attention, which other models need not wait for.
    from sandloop.actors.learner.linear_attention import make_packable
    from sandloop.actors.learner.linear_kernels import TORCH_KERNELS, fla_kernels

    kernels = TORCH_KERNELS
    if wants_fla and importlib.util.find_spec("fla"):
        kernels = fla_kernels()
    elif wants_fla:
        log.warning("Without flash-linear-attention this model trains many times slower. Install the gpu extra.")
    make_packable(model, kernels)
    return kernels.name


def _install_liger(model: PreTrainedModel) -> bool:
    """Whether Liger is there, and has kernels for this model."""
    if not importlib.util.find_spec("liger_kernel"):
        return False
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    apply = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    if apply is None:
        return False
    # Experts stay on the grouped products that transformers uses on every device. Liger fails on a dense layer
    # among them.
    dense = not hasattr(model.config, "num_experts_per_tok")
    # Its losses cannot give one position several targets, and its rotary kernel would patch every model here.
    apply(model=model, swiglu=dense, rope=False, cross_entropy=False, fused_linear_cross_entropy=False)
    return True


def refuse_unlike_ranks(own: Kernels) -> None:
    """Collective. Ranks move in step, so one with slower kernels would hold all of them up in silence."""
    everyones = [own] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyones, own)
    for rank, kernels in enumerate(everyones):
        if kernels != everyones[0]:
            raise BadInputError(
                f"learner: rank 0 would run on {everyones[0]}, but rank {rank} on {kernels}. Give all learners the "
                "same packages and kind of GPU, or turn off learner.liger and learner.flash_linear_attention."
            )
