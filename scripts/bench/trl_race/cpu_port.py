"""Lets TRL's asynchronous trainer run on a CPU, by replacing the two parts of it that need a GPU.

This is no longer TRL as it is published. It shows what that trainer's design, which shares prefixes and samples
ahead as sandloop does, would give here.
"""

import json
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from trl.generation.weight_transfer import WeightTransferClient
from trl.trainer import async_grpo_trainer

from sandloop.actors.modeling.varlen import SDPA


def _flash_attn_varlen_func(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **given: Any) -> torch.Tensor:
    """FlashAttention-3's function, by the attention that sandloop's learner uses on a CPU."""
    bounds = [given[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    return SDPA.attend(query, key, value, *bounds, scale=given["softmax_scale"], window_size=given["window_size"])


def install(folder: Path) -> None:
    weights = folder / "for-vllm"
    weights.mkdir(parents=True, exist_ok=True)

    class TransferByFile(WeightTransferClient):
        """In NCCL's place: the server reads the weights from a file, which stays in the page cache."""

        def init_weight_transfer(self) -> None:
            self.vllm.wait_for_server_ready()

        def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
            safetensors.torch.save_file(dict(iterator), weights / "model.safetensors")
            call = json.dumps({"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}).encode()
            headers = {"Content-Type": "application/json"}
            urllib.request.urlopen(
                urllib.request.Request(f"{self.vllm.server_url}/collective_rpc", call, headers)
            ).close()

    async_grpo_trainer.WeightTransferClient = TransferByFile
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=_flash_attn_varlen_func)
