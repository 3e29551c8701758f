"""What an engine may provide beyond `Engine`'s five methods, so that it holds exactly what the learner holds."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from sandloop.actors.records import WeightBucket

Shapes = Mapping[str, tuple[str, Sequence[int]]]
"""The learner's tensors by name, each with the name of its type and its shape."""

WRONG = -1
"""In place of a digest, for a tensor that is missing, or whose copies differ."""


class AdapterServer(Protocol):
    """An engine that computes a LoRA adapter beside the model's own weights. `EngineSpec.adapter` describes it."""

    async def load_adapter(self, buckets: Sequence[WeightBucket], version: int) -> None:
        """Takes `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, which has LoRA's scale in it, for each layer.

        Requests in flight go on with the new adapter, from their next token.
        """


class WeightReader(Protocol):
    """An engine that can read back the tensors that it computes with."""

    async def weight_digests(self, shapes: Shapes) -> dict[str, int]:
        """The `digest` of each, in the learner's type and layout. It leaves out those that it cannot read back."""
