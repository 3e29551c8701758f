"""All in which a stage on a GPU differs from one on a CPU, and the one rank that the learner runs as."""

import contextlib
import gc
import resource
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from gpu_checks.plan import FLA, LIGER
from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.learner.zero import join_ranks
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.process import heavy_imports


def join_alone(device: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    with heavy_imports():
        join_ranks(0, 1, device, host, port, listener.detach())


def learner_spec(
    device: str, model: str, *, dtype: str = "bfloat16", temperature: float = 1.0, tiny: bool = True, **settings: Any
) -> LearnerSpec:
    """What a GPU gets by default is spelt out, so that a CPU takes the same path."""
    learner = LearnerSettings(**{"zero_stage": 2, "gradient_checkpointing": True} | settings)
    # A tiny model is slower on many threads than on one.
    hardware = Hardware(device, sharing=1024 if tiny else 1)
    model_settings = ModelSettings(name=model, dtype=dtype, fp32_head=True)
    return LearnerSpec(learner, LossSettings(), model_settings, hardware, temperature)


def seconds_of(work: Callable[[], Any], device: str) -> float:
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def reset_peak_memory(device: str) -> None:
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: str) -> dict[str, float]:
    """On a CPU it is the peak of the whole process, which cannot be reset."""
    if device == "cuda":
        allocated = torch.cuda.max_memory_allocated()
        return {"peak_gib": torch.cuda.max_memory_reserved() / 2**30, "peak_allocated_gib": allocated / 2**30}
    return {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


@contextlib.contextmanager
def kernels_used() -> Iterator[set[str]]:
    """Which of Liger and flash-linear-attention run in the block. transformers falls back on any error in an import."""
    used: set[str] = set()
    apply = torch.autograd.Function.apply.__func__

    def noting(function: type, *arguments: Any, **keywords: Any) -> Any:
        used.update({function.__module__.partition(".")[0]} & {LIGER, FLA})
        return apply(function, *arguments, **keywords)

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(noting)):
        yield used
