"""Names the device and the libraries, and stops the check early if it could not run."""

import importlib.metadata
import importlib.util
import platform
import sys

from gpu_checks.check import Check
from gpu_checks.plan import CannotCheckError

_NEEDED = ("torch", "transformers", "deepspeed", "pydantic", "peft")
_OPTIONAL = ("triton", "liger-kernel", "fla-core", "tilelang", "ray", "vllm")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(check: Check) -> None:
    missing = [package for package in _NEEDED if not importlib.util.find_spec(package)]
    if missing:
        raise CannotCheckError(
            f"{sys.executable} lacks {', '.join(missing)}. Where there is no network, stage wheels with "
            "scripts/gpu_check_wheels.py, and name their folder in --wheels."
        )
    device = {"device": "cpu"}
    if check.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise CannotCheckError(f"torch {torch.__version__} sees no GPU. To rehearse without one, add --device cpu.")
        gpu = torch.cuda.get_device_properties(0)
        device = {"device": gpu.name, "memory_gib": round(gpu.total_memory / 2**30), "cuda": torch.version.cuda}
    with check.case("machine"):
        check.record(**device, python=platform.python_version())
        check.record(**{package: _version(package) for package in (*_NEEDED, *_OPTIONAL)})
