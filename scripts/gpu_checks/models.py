"""Models with random weights. The real sizes are the published dimensions; Qwen3.5's is without its vision tower."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

_REAL = {
    "qwen3-4b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    # Three layers in four have linear attention, which is transformers' default.
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def config_of(model: str, tiny: bool) -> PreTrainedConfig:
    """A tiny one keeps the widths of the heads, by which kernels are chosen."""
    sizes = _REAL[model]
    if tiny:
        sizes = {name: _TINY.get(name, size) for name, size in sizes.items()}
    return AutoConfig.for_model(**sizes, tie_word_embeddings=True, max_position_embeddings=262_144)


def save_random(config: PreTrainedConfig, folder: Path, device: str) -> str:
    """Made once for all parts, and on the device: a CPU takes minutes to draw four billion numbers."""
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        partial = folder.with_name(f"{folder.name}.partial")
        model.save_pretrained(partial)
        partial.rename(folder)
    return str(folder)
