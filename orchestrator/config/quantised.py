"""A quantised checkpoint can be evaluated, but not trained."""

import json
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings


def refuse_quantised_model(model: ModelSettings) -> None:
    """A model of the Hub must have had its `config.json` fetched. One that cannot be read is for its loader to name."""
    path = Path(model.name, "config.json")
    if not path.is_file():
        from huggingface_hub import try_to_load_from_cache

        path = Path(str(try_to_load_from_cache(model.name, "config.json", revision=model.revision)))
    try:
        config = json.loads(path.read_bytes())
        parts = [config, config.get("text_config") or {}]
        found = [part[key] for part in parts for key in ("quantization_config", "quantization") if part.get(key)]
    except (OSError, ValueError, AttributeError):
        return
    if found:
        method = found[0].get("quant_method") if isinstance(found[0], dict) else None
        raise BadInputError(
            f"model.name: {model.given_name} is quantised{f' ({method})' if method else ''}, so it cannot be trained: "
            "the engines could not take the learner's weights. Give the model's bfloat16 checkpoint."
        )
