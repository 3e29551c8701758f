"""A quantised checkpoint is refused for training, before anything starts."""

import json

import pytest
from transformers import AutoConfig, FineGrainedFP8Config, Mxfp4Config

from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.orchestrator.config.quantised import refuse_quantised_model


@pytest.mark.parametrize(("quantised", "method"), [(FineGrainedFP8Config, "fp8"), (Mxfp4Config, "mxfp4")])
@pytest.mark.parametrize("nested", [False, True])
def test_the_error_names_the_method_and_what_to_give_instead(tmp_path, quantised, method, nested):
    config = AutoConfig.for_model("qwen3_5")
    (config.text_config if nested else config).quantization_config = quantised().to_dict()
    config.save_pretrained(tmp_path)
    with pytest.raises(BadInputError, match=rf"^model.name: .* is quantised \({method}\), .* bfloat16 checkpoint"):
        refuse_quantised_model(ModelSettings(name=str(tmp_path)))


def test_only_a_config_that_says_so_is_refused(tmp_path):
    refused = []
    for config in ({"quantization_config": None}, [], {"text_config": 3}, {"quantization": {"bits": 4}}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            refuse_quantised_model(ModelSettings(name=str(tmp_path)))
        except BadInputError:
            refused.append(config)
    assert refused == [{"quantization": {"bits": 4}}]
