"""Stage 2: the learner's gradient on the device, against that of transformers' own model in float32 on the CPU.

The models, the batch and the reference step are those of the tests that run on a CPU.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save_file
from transformers import AutoConfig

from gpu_checks.check import Check
from gpu_checks.device import join_alone, kernels_used, learner_spec
from gpu_checks.plan import FLA
from sandloop.actors.learner import zero
from sandloop.actors.learner.settings import LearnerSpec
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.records import Batch, Sample, Segment
from tests.support.learning import TEMPERATURE, awkward_batch, reference_step
from tests.support.models import plain_logprobs, plain_model, save_tiny_model, save_tiny_multimodal_model
from tests.support.ranks import as_for_a_large_model, train

_PLAIN = {"qwen3": {}, "mistral": {"sliding_window": 16}, "qwen3_moe": {}, "glm4_moe": {}}
_HYBRID = ("qwen3_5", "qwen3_5_moe")
# By plain descent a weight's change is its gradient. So long a step keeps that from being lost in rounding the weight.
_RATE = 2.0**20

Weights = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Errors:
    """How far off a step is, or may be. All but the loss's are relative to the right value's size."""

    loss: float
    gradient: float
    reported_norm: float
    worst_tensor: float
    worst_name: str = ""

    def beyond(self, limits: "Errors") -> list[str]:
        pairs = {
            "the loss": (self.loss, limits.loss),
            "the gradient": (self.gradient, limits.gradient),
            "the norm that it reports": (self.reported_norm, limits.reported_norm),
            f"the gradient of {self.worst_name}": (self.worst_tensor, limits.worst_tensor),
        }
        return [
            f"{what} is off by {error:.2g}, and the limit is {limit}"
            for what, (error, limit) in pairs.items()
            if not error < limit
        ]


FLOAT32 = Errors(1e-4, 1e-3, 1e-3, 1e-2)
# A CPU gives up to 0.03 for the gradient, and 0.17 for the worst tensor.
BFLOAT16 = Errors(0.01, 0.1, 0.1, 0.5)
# Triton multiplies float32 with 10 bits of mantissa.
FLOAT32_IN_TRITON = Errors(2e-3, 0.05, 0.02, 0.25)


@dataclass(frozen=True)
class Reference:
    """A tiny model, a batch, and what a step on it must give."""

    model: str
    batch: Batch
    start: Weights
    loss: float
    norm: float
    """Of the gradient of what is trained."""
    gradients: Weights
    """How each of the model's weights changes, over the learning rate."""

    def with_lora(self, spec: LearnerSpec) -> "Reference":
        """By the chain rule, for W + sBA. B starts at 0, so A has no gradient, and B's is s times W's times Aᵀ."""
        scale = spec.settings.alpha / spec.settings.lora_rank
        gradients = {key: np.zeros_like(gradient) for key, gradient in self.gradients.items()}
        norms = []
        for name, matrix in Trainer(spec).adapter():
            if ".lora_A." in name:
                key = name.replace(".lora_A.", ".")
                lora_a = matrix.float().cpu().numpy()
                gradient_of_b = scale * self.gradients[key] @ lora_a.T
                gradients[key] = scale * gradient_of_b @ lora_a
                norms.append(np.linalg.norm(gradient_of_b))
        return replace(self, norm=math.hypot(*norms), gradients=gradients)

    def errors_of(self, stats: dict[str, float], weights: Weights) -> Errors:
        sizes = {key: float(np.linalg.norm(gradient)) for key, gradient in self.gradients.items()}
        errors = {}
        for key, expected in self.gradients.items():
            errors[key] = float(np.linalg.norm((self.start[key] - weights[key]) / _RATE - expected))
        norm = math.hypot(*sizes.values())
        # Where a tensor's gradient all but cancels, what is left of it is rounding.
        shares = {key: errors[key] / max(sizes[key], 1e-3 * norm) for key in errors}
        worst = max(shares, key=shares.__getitem__)
        return Errors(
            loss=abs(stats["loss/total_avg"] - self.loss),
            gradient=math.hypot(*errors.values()) / norm,
            reported_norm=abs(stats["optim/grad_norm"] / self.norm - 1),
            worst_tensor=shares[worst],
            worst_name=worst,
        )


def run(check: Check) -> None:
    architectures = _HYBRID if FLA in check.part.kernels else (*_PLAIN, *_HYBRID)
    torch.set_num_threads(1)
    # All before the first learner, since Liger replaces transformers' classes for the whole process.
    references = {name: reference_for(name, check.folder / name) for name in architectures}
    idle_experts = _reference_with_idle_experts(check.folder / "idle")
    join_alone(check.device)
    for dtype in ("bfloat16", "float32"):
        for architecture, reference in references.items():
            with check.case(f"{architecture} {dtype}"):
                _compare(check, reference, dtype)
    for architecture in sorted({"qwen3", "qwen3_5"} & references.keys()):
        with check.case(f"{architecture} bfloat16, LoRA"):
            _compare(check, references[architecture], "bfloat16", lora_rank=8)
    if FLA not in check.part.kernels:
        with check.case("qwen3_moe bfloat16, idle experts"):
            _compare(check, idle_experts, "bfloat16")
    sharding = mock.patch.object(zero, "deepspeed_config", partial(as_for_a_large_model, zero.deepspeed_config))
    with check.case("qwen3_5 bfloat16, ZeRO-3 with offload"), sharding:
        _compare(check, references["qwen3_5"], "bfloat16", zero_stage=3, offload="both")


def reference_for(architecture: str, folder: Path) -> Reference:
    if architecture in _HYBRID:
        name = save_tiny_multimodal_model(folder, architecture)
    else:
        name = save_tiny_model(folder, architecture, head_dim=64, initializer_range=0.05, **_PLAIN[architecture])
    _soften_routing(folder)
    return _step_plainly(name, lambda model: awkward_batch(model, 1))


def _reference_with_idle_experts(folder: Path) -> Reference:
    """Two tokens reach at most half of the experts. On a GPU the others' gradients start as uninitialised memory."""
    name = save_tiny_model(folder, "qwen3_moe", head_dim=64, initializer_range=0.05)
    # For these, the router's choices are too clear for rounding to change.
    tokens = np.array([7, 103, 201], np.int32)
    # The bound on the loss is for a mean over many tokens, whose rounding evens out.
    advantage = 0.1

    def two_tokens(model: torch.nn.Module) -> Batch:
        logprobs = np.pad(plain_logprobs(model, tokens, TEMPERATURE).detach().numpy(), (1, 0))
        return Batch(1, (Sample(Segment(tokens, np.arange(3) > 0, logprobs, np.zeros_like(tokens)), advantage),))

    return _step_plainly(name, two_tokens)


def _step_plainly(name: str, batch_for: Callable[[torch.nn.Module], Batch]) -> Reference:
    model = plain_model(name)
    start = {key: weight.detach().numpy().copy() for key, weight in model.named_parameters()}
    with _without_gpu_kernels(model):
        batch = batch_for(model)
        loss, norm = reference_step(model, None, torch.optim.SGD(model.parameters(), _RATE), batch)
    gradients = {key: (start[key] - weight.detach().numpy()) / _RATE for key, weight in model.named_parameters()}
    return Reference(name, batch, start, loss, float(norm), gradients)


def _soften_routing(folder: Path) -> None:
    """Rounding sends a few tokens to another expert, which would be most of a gradient's error.

    With six experts of eight and a decided router, the expert that changes is one that hardly counts.
    """
    config = AutoConfig.from_pretrained(folder)
    if not hasattr(config.get_text_config(), "num_experts_per_tok"):
        return
    config.get_text_config().num_experts_per_tok = 6
    config.save_pretrained(folder)
    path = folder / "model.safetensors"
    weights = {
        key: weight * 3 if key.endswith("mlp.gate.weight") else weight
        for key, weight in load(path.read_bytes()).items()
    }
    save_file(weights, path, {"format": "pt"})


@contextlib.contextmanager
def _without_gpu_kernels(model: torch.nn.Module) -> Iterator[None]:
    """transformers picks a GPU kernel whenever one is installed, even for tensors on a CPU."""
    module = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as stack:
        for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, inspect.unwrap(getattr(module, name))))
        yield


def spec_for(reference: Reference, device: str, dtype: str, **settings: Any) -> LearnerSpec:
    usual = {"learning_rate": _RATE, "max_grad_norm": 0, "pack_length": 600, "tile": 64}
    return learner_spec(device, reference.model, dtype=dtype, temperature=TEMPERATURE, **usual | settings)


def _compare(check: Check, reference: Reference, dtype: str, **settings: Any) -> None:
    kernels = check.part.kernels
    spec = spec_for(reference, check.device, dtype, **settings)
    if spec.settings.lora_rank:
        reference = reference.with_lora(spec)
    with kernels_used() as used:
        (stats,), weights = train(spec, [reference.batch])
    errors = reference.errors_of(stats, weights)
    check.record(loss_error=errors.loss, gradient_error=errors.gradient, worst_tensor_error=errors.worst_tensor)
    check.record(
        details={"worst_tensor": errors.worst_name, "norm_error": errors.reported_norm, "kernels": sorted(used)}
    )
    check.require(used == set(kernels), f"it ran on the kernels {sorted(used)}, and not on {sorted(kernels)}")
    float32 = FLOAT32_IN_TRITON if FLA in kernels else FLOAT32
    for reason in errors.beyond(BFLOAT16 if dtype == "bfloat16" else float32):
        check.fail(reason)
