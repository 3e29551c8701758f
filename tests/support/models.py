"""Tiny random models over the scripted engine's byte vocabulary, and a plain forward pass to compare with."""

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from actors.engines.scripted import byte_vocabulary

END = 257
_EXTRA = {
    "mistral": {"sliding_window": None},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def save_tiny_model(folder, architecture="llama", seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32, "vocab_size": 258}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.1}
    sizes |= {"bos_token_id": None, "eos_token_id": END, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **sizes | _EXTRA.get(architecture, {}) | config)
    )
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


def plain_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def plain_logprobs(model, token_ids, temperature):
    """The log-probability of each token but the first."""
    ids = torch.tensor([int(token) for token in token_ids])
    return torch.log_softmax(model(ids[None]).logits[0, :-1] / temperature, -1)[range(len(ids) - 1), ids[1:]]
