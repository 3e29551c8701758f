"""How much disk a training will take, worked out from its settings and its model's `config.json`."""

import json
import shutil
from pathlib import Path
from typing import Any

from sandloop.actors.modeling.settings import ModelSettings
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan
from sandloop.orchestrator.telemetry.figures import size

# With its text, compressed. scripts/bench/episode_writes.py measures this.
_BYTES_A_TOKEN = 6
_JOURNAL_BYTES_AN_EPISODE = 1500
# In float32: the weight, and AdamW's two moments.
_CHECKPOINT_BYTES_A_WEIGHT = 12


def _model_config(model: ModelSettings) -> Any:
    """It asks no server, since a dry run must not."""
    path = Path(model.name, "config.json")
    if not path.is_file():
        from huggingface_hub import try_to_load_from_cache

        path = Path(str(try_to_load_from_cache(model.name, "config.json", revision=model.revision)))
    config = json.loads(path.read_bytes())
    return config | config.get("text_config", {})


def _weights(config: Config) -> tuple[int, int]:
    """About how many the model has, and how many of them are trained. Each layer is taken for one of Llama's."""
    model = _model_config(config.model)
    width = model["hidden_size"]
    heads = model["num_attention_heads"]
    head = model.get("head_dim") or width // heads
    queries = heads * head
    keys = (model.get("num_key_value_heads") or heads) * head
    experts = model.get("num_experts") or model.get("num_local_experts") or model.get("n_routed_experts")
    inner = (experts or 1) * (model.get("moe_intermediate_size") or model["intermediate_size"])
    # Each of a layer's seven matrices has `width` on one side.
    other_sides = 2 * queries + 2 * keys + 3 * inner
    layers = model["num_hidden_layers"]
    embeddings = model["vocab_size"] * width * (1 if model.get("tie_word_embeddings") else 2)
    total = layers * width * other_sides + embeddings
    rank = config.learner.lora_rank
    return total, layers * rank * (7 * width + other_sides) if rank else total


def _times(every: int, after: int, last: int) -> int:
    """How often something is done that is due every so many steps, and at the last."""
    between = (last - 1) // every - after // every if every else 0
    return between + 1 if last > after else 0


def _episode_bytes(plan: Plan, after: int) -> tuple[int, int]:
    """Of the episodes' files, if each episode uses all its tokens, and of their events."""
    config = plan.config
    trained = (config.run.steps - after) * config.grpo.prompts_per_step * config.grpo.samples_per_prompt
    evaluations = _times(config.eval.every, after, config.run.steps) + (0 if after else 1)
    episodes = trained + evaluations * len(plan.eval_tasks) * config.eval.samples
    return episodes * config.rollout.max_tokens * _BYTES_A_TOKEN, episodes * _JOURNAL_BYTES_AN_EPISODE


def _model_bytes(config: Config, after: int) -> int | None:
    """Of checkpoints and exports. None if the model's `config.json` is not at hand, or is of another kind."""
    try:
        total, trained = _weights(config)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        return None
    # An old checkpoint goes only once the new one is whole.
    checkpoints = config.checkpoint.keep + 1 if config.checkpoint.enabled else 0
    exports = _times(config.run.export_every, after, config.run.steps)
    in_half = config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and config.run.device == "cuda")
    return checkpoints * trained * _CHECKPOINT_BYTES_A_WEIGHT + exports * total * (2 if in_half else 4)


def _free_bytes(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def disk_forecast(plan: Plan, after: int = 0) -> str:
    """A few sentences for the user, on the steps that come after step `after`."""
    config = plan.config
    episodes, events = _episode_bytes(plan, after)
    bound = config.run.max_episodes_size
    if bound and bound < episodes:
        episodes = bound
        of_episodes = f"{size(bound)} of episodes (run.max_episodes_size)"
    else:
        of_episodes = f"{size(episodes)} of episodes at their greatest length (more if groups are filtered)"
    models = _model_bytes(config, after)
    if models is None:
        of_models = f"checkpoints, not counted here, of {_CHECKPOINT_BYTES_A_WEIGHT} bytes a trained weight"
    else:
        of_models = f"{size(models)} of checkpoints and exports"
    total = episodes + events + (models or 0)
    free = _free_bytes(config.run.folder)
    text = f"Disk: about {size(total)}, with {size(free)} free. "
    text += f"That is {of_episodes}, {size(events)} of logs, and {of_models}."
    if total > free:
        text += " That may not fit. run.max_episodes_size and checkpoint.keep bound it."
    return text
