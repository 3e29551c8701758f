"""The ways in which TRL can be run, and the variables of its processes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Mode:
    """One way to run TRL."""

    options: dict[str, object] = field(default_factory=dict)
    """For its config, on top of those that make it train as sandloop does."""
    asynchronous: bool = False
    has_server: bool = False


_LEAN = {"gradient_checkpointing": False}
_BATCHING = _LEAN | {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"page_size": 16, "num_blocks": 2048, "max_batch_tokens": 512},
}
_VLLM = _LEAN | {"use_vllm": True, "vllm_max_model_length": 2048}
_COLOCATE = _VLLM | {"vllm_mode": "colocate"}

MODES = {
    "defaults": Mode(),
    "generate": Mode(_LEAN),
    "batching": Mode(_BATCHING),
    "vllm-colocate": Mode(_COLOCATE),
    "vllm-server": Mode(_VLLM | {"vllm_mode": "server"}, has_server=True),
    "async": Mode(_LEAN, asynchronous=True, has_server=True),
}

VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The rest are as sandloop sets them for vLLM on a CPU.
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
}

# TRL gets these on top of the variables that both get, since they make it faster.
# The allocator keeps what is freed, so that a pass does not fault its pages in again.
KEEP_MEMORY = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={16 << 30}:glibc.malloc.hugetlb=1"
}
# With no server beside it, TRL has the cores to itself, and its threads may spin as they do by default.
SPIN = {"GOMP_SPINCOUNT": "300000"}
