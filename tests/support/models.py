"""Tiny random models over the scripted engine's byte vocabulary, and a plain forward pass to compare with."""

import importlib.util
import os

import torch
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from sandloop.actors.engines.scripted import byte_vocabulary

END = 257
MIXTURES = ("qwen3_moe", "qwen3_5_moe_text", "glm4_moe")
"""Mixtures of experts. GLM's first layer is dense, as in the published models."""
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# vLLM on a CPU needs the experts' widths to be multiples of 32.
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "tie_word_embeddings": False}
_EXTRA = {
    "mistral": {"sliding_window": None},
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 8, "use_qk_norm": True, "routed_scaling_factor": 2.5},
}
_HOLLOW_MODULE = """
from unittest.mock import MagicMock

__version__ = "0.28.0"

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""


def save_tiny_model(folder, architecture="llama", seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32, "vocab_size": 258}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.1}
    sizes |= {"bos_token_id": None, "eos_token_id": END, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **sizes | _EXTRA.get(architecture, {}) | config)
    )
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)  # It starts at 0, where losing it would change nothing.
    # Defaults that an engine must ignore.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.1, top_k=2, top_p=0.5, repetition_penalty=1.5, eos_token_id=END
    )
    model.save_pretrained(folder)
    vocabulary = byte_vocabulary()
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(vocabulary.tokenizer_json),
        eos_token="<|im_end|>",
        chat_template=vocabulary.chat_template,
    ).save_pretrained(folder)
    return str(folder)


def save_tiny_multimodal_model(folder, architecture="qwen3_5"):
    """Qwen3.5 or `qwen3_5_moe` as it is published: with a vision tower, and the language model one level down."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64, "initializer_range": 0.05}
    rotary = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    text = AutoConfig.from_pretrained(save_tiny_model(folder, f"{architecture}_text", rope_parameters=rotary, **sizes))
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    tied = text.tie_word_embeddings
    config = AutoConfig.for_model(
        architecture, text_config=text.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def with_torchvision(folder):
    """A `PYTHONPATH` on which vLLM's Qwen3.5 can be imported. torchvision has no build for a CPU-only torch."""
    if importlib.util.find_spec("torchvision"):
        return os.environ["PYTHONPATH"]
    for package in ("", "io", "transforms", "transforms/functional", "transforms/v2", "transforms/v2/functional"):
        (folder / "torchvision" / package).mkdir(parents=True)
        (folder / "torchvision" / package / "__init__.py").write_text(_HOLLOW_MODULE)
    return f"{os.environ['PYTHONPATH']}:{folder}"


def plain_model(name, dtype=torch.float32):
    """It runs one expert at a time, where the learner groups their products."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")


def plain_logprobs(model, token_ids, temperature):
    """The log-probability of each token but the first."""
    ids = torch.tensor([int(token) for token in token_ids])
    return torch.log_softmax(model(ids[None]).logits[0, :-1].float() / temperature, -1)[range(len(ids) - 1), ids[1:]]
