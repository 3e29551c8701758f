"""Loads a model the same way for engines and learners."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from sandloop.actors.modeling.attention import TREE_ATTENTION, is_packable
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.modeling.varlen import keep_sdpa_off_cudnn


def load_config(model: ModelSettings) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(model.name, revision=model.revision)
    return config


def load_model(model: ModelSettings, hardware: Hardware) -> PreTrainedModel:
    """Into CPU memory. Call it on the thread that will run the model: the thread count is set for each thread."""
    logging.disable_progress_bar()
    torch.set_num_threads(hardware.threads())
    keep_sdpa_off_cudnn()
    loaded: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
        model.name,
        revision=model.revision,
        dtype=getattr(torch, model.dtype_on(hardware)),
        attn_implementation=TREE_ATTENTION if is_packable(load_config(model)) else None,
    )
    return loaded
