"""Stage 2: the learner's gradient on the device, against that of transformers' own model in float32 on the CPU.

The models, the batch and the reference step are those of the tests that run on a CPU.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_checks.check import Check
from gpu_checks.device import join_alone, kernels_used, learner_spec
from gpu_checks.plan import FLA, LIGER
from sandloop.actors.records import Batch
from tests.support.learning import TEMPERATURE, awkward_batch, reference_step
from tests.support.models import plain_model, save_tiny_model, save_tiny_multimodal_model
from tests.support.ranks import train

_PLAIN = ("qwen3", "qwen3_moe", "glm4_moe")
_HYBRID = ("qwen3_5", "qwen3_5_moe")
# By plain descent a weight's change is its gradient. So long a step keeps that from being lost in rounding the weight.
_RATE = 2.0**20


@dataclass(frozen=True)
class _Limits:
    """How far off a result may be. A gradient's error is relative to its norm."""

    loss: float
    gradient: float
    worst_tensor: float


_FLOAT32 = _Limits(1e-4, 1e-3, 1e-2)
# Triton multiplies float32 with 10 bits of mantissa.
_FLOAT32_IN_TRITON = _Limits(2e-3, 0.02, 0.1)
_BFLOAT16 = _Limits(0.01, 0.15, 0.5)


@dataclass(frozen=True)
class _Reference:
    """A tiny model, a batch, and what a step on it must give."""

    model: str
    batch: Batch
    start: dict[str, NDArray[np.float32]]
    loss: float
    gradients: dict[str, NDArray[np.float32]]


def run(check: Check) -> None:
    kernels = check.part.kernels
    architectures = _HYBRID if FLA in kernels else (*_PLAIN, *_HYBRID)
    torch.set_num_threads(1)
    # All before the first learner, since Liger replaces transformers' classes for the whole process.
    references = {architecture: _reference(check, architecture) for architecture in architectures}
    join_alone(check.device)
    for dtype in ("bfloat16", "float32"):
        for architecture, reference in references.items():
            with check.case(f"{architecture} {dtype}"):
                _compare(check, reference, dtype)
    with check.case("qwen3_5 bfloat16, ZeRO-3 with offload"):
        _compare(check, references["qwen3_5"], "bfloat16", zero_stage=3, offload="both")


def _reference(check: Check, architecture: str) -> _Reference:
    folder = check.folder / architecture
    if architecture in _HYBRID:
        name = save_tiny_multimodal_model(folder, architecture)
    else:
        name = save_tiny_model(folder, architecture, head_dim=64, initializer_range=0.05)
    model = plain_model(name)
    start = {key: weight.detach().numpy().copy() for key, weight in model.named_parameters()}
    with _without_gpu_kernels(model):
        batch = awkward_batch(model, 1)
        loss, _ = reference_step(model, None, torch.optim.SGD(model.parameters(), _RATE), batch)
    gradients = {key: (start[key] - weight.detach().numpy()) / _RATE for key, weight in model.named_parameters()}
    return _Reference(name, batch, start, loss, gradients)


@contextlib.contextmanager
def _without_gpu_kernels(model: torch.nn.Module) -> Iterator[None]:
    """transformers picks a GPU kernel whenever one is installed, even for tensors on a CPU."""
    module = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as stack:
        for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, inspect.unwrap(getattr(module, name))))
        yield


def _compare(check: Check, reference: _Reference, dtype: str, **settings: Any) -> None:
    kernels = check.part.kernels
    settings |= {"learning_rate": _RATE, "max_grad_norm": 0, "pack_length": 600, "tile": 64, "liger": LIGER in kernels}
    spec = learner_spec(check.device, reference.model, dtype=dtype, temperature=TEMPERATURE, **settings)
    with kernels_used() as used:
        (stats,), weights = train(spec, [reference.batch])

    sizes = {key: float(np.linalg.norm(gradient)) for key, gradient in reference.gradients.items()}
    errors = {}
    for key, expected in reference.gradients.items():
        errors[key] = float(np.linalg.norm((reference.start[key] - weights[key]) / _RATE - expected))
    norm = float(np.linalg.norm(list(sizes.values())))
    error = float(np.linalg.norm(list(errors.values()))) / norm
    # Where a tensor's gradient all but cancels, what is left of it is rounding.
    shares = {key: errors[key] / max(sizes[key], 1e-3 * norm) for key in errors}
    worst = max(shares, key=shares.__getitem__)
    loss_error = abs(stats["loss/total_avg"] - reference.loss)
    norm_error = abs(stats["optim/grad_norm"] / norm - 1)
    check.record(loss_error=loss_error, gradient_error=error, worst_tensor_error=shares[worst])
    check.record(details={"worst_tensor": worst, "norm_error": norm_error, "kernels": sorted(used)})

    limits = _BFLOAT16 if dtype == "bfloat16" else _FLOAT32_IN_TRITON if FLA in kernels else _FLOAT32
    check.require(used == set(kernels), f"it ran on the kernels {sorted(used)}, and not on {sorted(kernels)}")
    check.require(loss_error < limits.loss, f"the loss is off by {loss_error:.2g}, and the limit is {limits.loss}")
    check.require(error < limits.gradient, f"the gradient is off by {error:.2g}, and the limit is {limits.gradient}")
    check.require(norm_error < limits.gradient, f"the norm that it reports is off by {norm_error:.2g}")
    check.require(shares[worst] < limits.worst_tensor, f"the gradient of {worst} is off by {shares[worst]:.2g}")
