"""Stage 1: which kernel the learner's attention runs on, whether a new length costs it extra, and a long tree."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import profile, supported_activities

from gpu_checks.check import Check
from gpu_checks.device import peak_memory, reset_peak_memory, seconds_of
from sandloop.actors.modeling.attention import Branch, TreeLayout
from sandloop.actors.modeling.varlen import attention_kernel, keep_sdpa_off_cudnn

Heads = tuple[int, int, int]
"""How many for queries, how many for keys, and their width."""
Attend = Callable[[Sequence[int], torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes the lengths of a pack's episodes, and its queries, keys and values."""

_HEADS = {"qwen3-4b": (32, 8, 128), "qwen3.5-4b": (16, 4, 256)}
_TINY_HEADS = {"tiny": (4, 2, 32)}
_PASSES = 8
# Building a kernel for each new length has been reported to cost cuDNN 42 ms or more.
_MAX_EXTRA_MS = 10


def run(check: Check) -> None:
    keep_sdpa_off_cudnn()  # As loading a model does.
    heads = _TINY_HEADS if check.tiny else _HEADS
    for model, shape in heads.items():
        with check.case(model):
            _name_the_kernel(check, shape)
            extra_ms = _time(check, _ours, shape)
            # A CPU's times are too unsteady to judge.
            check.require(check.device == "cpu" or extra_ms < _MAX_EXTRA_MS, f"new lengths cost {extra_ms:.0f} ms more")
    with check.case("long tree"):
        _long_tree(check)
    # These decide nothing, and come last so that they cannot cost the results above.
    for model, shape in heads.items():
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with check.case(f"{model}, for comparison, a call of {backend.name.lower()} an episode"):
                try:
                    _time(check, partial(_one_call_each, backend), shape)
                except RuntimeError as error:
                    check.record(unavailable=str(error)[:200])


def _ours(lengths: Sequence[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    ends = np.cumsum(lengths)
    branches = [Branch(np.arange(end - length, end), length) for end, length in zip(ends, lengths, strict=True)]
    return TreeLayout(branches, query.device).attend(0, query, key, value, query.shape[-1] ** -0.5)


def _one_call_each(backend: SDPBackend, lengths: Sequence[int], *parts: torch.Tensor) -> torch.Tensor:
    episodes = zip(*(part.transpose(0, 1)[None].split(list(lengths), 2) for part in parts), strict=True)
    with sdpa_kernel(backend):
        return torch.cat([scaled_dot_product_attention(*one, is_causal=True, enable_gqa=True) for one in episodes], 2)


def _inputs(tokens: int, shape: Heads, device: str) -> list[torch.Tensor]:
    queries, keys, width = shape
    return [
        torch.randn(tokens, count, width, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in (queries, keys, keys)
    ]


def _lengths(check: Check, number: int) -> list[int]:
    """A pack of four episodes. No two numbers have a length in common, and all are nearly the same work."""
    unit = 32 if check.tiny else 1024
    return [2 * unit + number, 3 * unit - number, 5 * unit - number, 6 * unit + number]


def _pass_of(check: Check, attend: Attend, shape: Heads, number: int) -> Callable[[], None]:
    lengths = _lengths(check, number)
    parts = _inputs(sum(lengths), shape, check.device)
    return lambda: attend(lengths, *parts).sum().backward()


def _name_the_kernel(check: Check, shape: Heads) -> None:
    """The one that the learner means to call, and what torch's profiler sees run."""
    one_pass = _pass_of(check, _ours, shape, 0)
    with profile(activities=supported_activities()) as profiler:
        seconds_of(one_pass, check.device)
    events = profiler.events()
    calls = [event.name for event in events if event.name.startswith("aten::_") and "attention" in event.name]
    forward = sorted({name for name in calls if "backward" not in name})
    on_gpu = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    longest_first = sorted(on_gpu, key=lambda event: -event.time_range.elapsed_us())
    check.record(
        chosen=attention_kernel(torch.device(check.device), torch.bfloat16, shape[-1]).name,
        kernel=" ".join(forward),
        calls_for_four_episodes=max(map(calls.count, forward), default=0),
        gpu_kernels=list(dict.fromkeys(event.name[:200] for event in longest_first))[:4],
    )
    is_fused = bool(forward) and not any("math" in name for name in forward)
    check.require(is_fused, "attention ran on no fused kernel, so its memory grows with the square of the length")


def _time(check: Check, attend: Attend, shape: Heads) -> float:
    """Forward and backward. Returns how many milliseconds more a pack of new lengths takes."""
    repeated = []
    fresh = []
    for _ in range(2):
        _pass_of(check, attend, shape, 0)()
    # In turns, so that a change of the GPU's clock falls on both alike.
    for number in range(1, _PASSES + 1):
        repeated.append(seconds_of(_pass_of(check, attend, shape, 0), check.device))
        fresh.append(seconds_of(_pass_of(check, attend, shape, number), check.device))
    repeated_ms = 1000 * statistics.median(repeated)
    fresh_ms = 1000 * statistics.median(fresh)
    check.record(repeated_ms=repeated_ms, fresh_ms=fresh_ms, fresh_over_repeated=fresh_ms / repeated_ms)
    return fresh_ms - repeated_ms


def _long_tree(check: Check) -> None:
    """64k tokens with Qwen3.5's width of head: two branches below a shared prefix, and an episode beside them."""
    unit = 16 if check.tiny else 1024
    prefix = np.arange(2 * unit)
    branches = [
        Branch(np.arange(39 * unit), 39 * unit),
        Branch(np.r_[prefix, 39 * unit : 63 * unit - 9], 24 * unit - 9),
        Branch(np.r_[prefix, 63 * unit - 9 : 63 * unit], 9),
        Branch(np.arange(63 * unit, 64 * unit), unit),
    ]
    torch.manual_seed(0)
    parts = _inputs(64 * unit, (4, 1, 256), check.device)
    reset_peak_memory(check.device)
    output = TreeLayout(branches, torch.device(check.device)).attend(0, *parts, 1 / 16)
    output.sum().backward()
    memory = peak_memory(check.device)

    query, key, value = (part.detach().float() for part in parts)
    output_errors = []
    gradient_errors = []
    for branch in branches:
        # Not the very first rows: over two or three keys a gradient can all but cancel.
        for end in len(branch.slots) - np.array([branch.new - 8, branch.new // 2, 0]):
            rows = torch.tensor(branch.slots[:end], device=check.device)
            one = query[rows[-1]].clone().requires_grad_()
            expected = (one @ key[rows, 0].T / 16).softmax(-1) @ value[rows, 0]
            expected.sum().backward()
            output_errors.append((output[rows[-1]] - expected).norm() / expected.norm())
            gradient_errors.append((parts[0].grad[rows[-1]] - one.grad).norm() / one.grad.norm())
    output_error = torch.stack(output_errors).max().item()
    gradient_error = torch.stack(gradient_errors).max().item()
    check.record(tokens=64 * unit, output_error=output_error, gradient_error=gradient_error, **memory)
    check.require(output_error < 0.05, f"a row's output is off the formula's by {output_error:.2g} of its size")
    check.require(gradient_error < 0.1, f"a row's gradient is off the formula's by {gradient_error:.2g} of its size")
    # One head's scores for the first branch alone would be 3 GiB.
    check.require(memory.get("peak_allocated_gib", 0) < 3, "it took as much memory as a matrix of scores would")
