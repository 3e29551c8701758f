"""Reads a model's `Vocabulary`. Engines do this, since they import transformers anyway."""

import contextlib

from transformers import AutoTokenizer, GenerationConfig

from actors.engines.protocol import Vocabulary
from actors.errors import BadInputError
from actors.modeling.loading import load_config
from actors.modeling.settings import ModelSettings


def load_vocabulary(model: ModelSettings) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(model.name, revision=model.revision)
    if not tokenizer.chat_template:
        raise BadInputError(f"model.name: {model.name} has no chat template. Use an instruction-tuned model.")
    end_ids = {tokenizer.eos_token_id}
    # Of the model's generation defaults only its end tokens are used; the rest would change the sampling.
    with contextlib.suppress(OSError):
        declared = GenerationConfig.from_pretrained(model.name, revision=model.revision or "main").eos_token_id
        end_ids |= set(declared) if isinstance(declared, list) else {declared}
    return Vocabulary(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.get_chat_template(),
        end_ids=frozenset(token for token in end_ids if token is not None),
        special_tokens={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        context_length=getattr(load_config(model).get_text_config(), "max_position_embeddings", 1 << 30),
    )
