"""A language model as the learner uses it: a pack in, the log-probabilities of its trained tokens out.

In a mixture of experts, the routers get no load-balancing loss, and GLM's routing bias stays fixed. In bfloat16, the
learner may break a near tie between experts differently from the engine.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedConfig

from sandloop.actors.errors import BadInputError
from sandloop.actors.learner.head import TiledHead
from sandloop.actors.learner.kernels import install_kernels
from sandloop.actors.learner.lora import Adapters, Weight
from sandloop.actors.learner.packing import Pack
from sandloop.actors.learner.sequence_parallel import SplitLayout, local_share
from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec
from sandloop.actors.modeling.attention import has_linear_attention, is_packable
from sandloop.actors.modeling.loading import load_model

# How much memory the logits that exist at one time may take, unless `learner.tile` is set.
_TILE_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


class Scorer(nn.Module):
    """A Hugging Face model, made to run packs. A `Trainer` has one for the policy, and may have one for the reference.

    It is built in CPU memory, so that ZeRO-3 can shard a model that one GPU would not hold. Checkpoints store weights
    under the name of the attribute `model`, so that must not change.
    """

    def __init__(self, spec: LearnerSpec, sequence_group: ProcessGroup | None, trained: bool) -> None:
        """`sequence_group` holds the ranks that split each pack, if any do."""
        super().__init__()
        settings = spec.settings
        self._sequence_group = sequence_group
        self._device = torch.device(spec.hardware.device)

        self.model = load_model(spec.model, spec.hardware)
        self.packable = is_packable(self.model.config)
        """Whether several samples can share a pass."""
        self.can_share_prefixes = self.packable and not has_linear_attention(self.model.config)
        """Whether they can also share a prefix."""
        _refuse_impossible_split(self.model.config, settings)
        self.kernels = install_kernels(self.model, settings, self._device)
        self.model.train().requires_grad_(trained)
        _turn_noise_off(self.model)

        # Listed before LoRA renames them, since engines and exports know them by these names.
        self.weights = [Weight(name, parameter) for name, parameter in self.model.named_parameters()]
        self.adapters: Adapters | None = None
        if trained and settings.lora_rank:
            self.adapters = Adapters(self.model, settings)
            self.weights = [self.adapters.attached_to(weight) for weight in self.weights]
        if trained and settings.gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

        bytes_per_row = torch.float32.itemsize * len(self.model.get_output_embeddings().weight)
        tile = settings.tile or max(1, _TILE_BYTES[self._device.type] // bytes_per_row)
        self.head = TiledHead(self.model, spec.temperature, spec.model.fp32_head, tile)

    def forward(self, pack: Pack) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probability of each of the pack's `local_targets`, and the entropy where it was sampled."""
        layout = SplitLayout(pack.branches, self._device, self._sequence_group)
        local_rows = layout.local_rows
        inputs: dict[str, Any] = {"input_ids": self._tensor(pack.tokens[local_rows])[None], "use_cache": False}
        if self.packable:
            inputs["position_ids"] = self._tensor(layout.positions[local_rows])[None]
            inputs["tree_layout"] = layout
        hidden = self.model.base_model(**inputs).last_hidden_state[0]

        # Only rows that predict a trained token go through the head, each once, even if samples share it.
        local = self.local_targets(pack)
        rows, sources = np.unique(pack.sources[local] - local_rows.start, return_inverse=True)
        logprobs, entropy = self.head(hidden[self._tensor(rows)], sources, pack.targets[local])
        return logprobs, entropy

    def local_targets(self, pack: Pack) -> slice:
        """Which of the pack's targets this rank's rows predict. Without sequence parallelism, all of them."""
        rows = local_share(len(pack.tokens), self._sequence_group)
        start, stop = np.searchsorted(pack.sources, [rows.start, rows.stop]).tolist()
        return slice(start, stop)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


def _refuse_impossible_split(config: PreTrainedConfig, settings: LearnerSettings) -> None:
    ranks = settings.sequence_parallel
    if ranks == 1:
        return
    if not is_packable(config):
        raise BadInputError(
            f"learner.sequence_parallel: this {config.model_type} model cannot be split, so set it to 1. These can: "
            "Llama, Mistral, Qwen2, OLMo 2 and 3, GLM MoE (glm4_moe), and Qwen3 and Qwen3.5, "
            "dense or with experts."
        )
    for name in ("num_attention_heads", "linear_num_key_heads"):
        heads = getattr(config, name, 0)
        if heads % ranks:
            raise BadInputError(f"learner.sequence_parallel: {ranks} does not divide the model's {name}, {heads}.")


def _turn_noise_off(model: nn.Module) -> None:
    """The engines sample without dropout or jitter. Gradient checkpointing needs training mode, so `eval` won't do."""
    for module in model.modules():
        if any(name.endswith("jitter_noise") for name in vars(module)):
            module.training = False  # In training, such a router picks its experts partly at random.
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
