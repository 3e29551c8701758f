"""One forward pass over a tree of token sequences, in which each token attends to its own ancestors only.

Packing is the case where no sequences share a prefix, and decoding the case where the ancestors are in a cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from sandloop.actors.modeling.varlen import attention_kernel, sdpa

TREE_ATTENTION = "sandloop_tree"

# Architectures in which tokens meet only in softmax attention, with no bias, cap or sink. Tests cover each.
# A router chooses each token's experts from that token alone, so it does not matter what else is in the pass.
PLAIN_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "olmo2", "qwen3_moe", "glm4_moe")
# Likewise, but with a sliding window in every published model.
_WINDOWED_ARCHITECTURES = ("olmo3",)
# These also have linear-attention layers, which the learner can run on whole sequences but not on a tree.
_HYBRID_ARCHITECTURES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")

# Short branches share one masked call until its mask has this many cells; past that, the wasted products cost
# more than another call does.
_MAX_MASK_CELLS = 1 << 14
# Decoding branches each get a padded copy of their keys while that makes at most this many of each distinct key.
_MAX_KEY_COPIES = 3


def has_plain_attention(config: PreTrainedConfig) -> bool:
    """Whether each token attends to all that came before it, and meets them in no other way."""
    return config.model_type in PLAIN_ARCHITECTURES and getattr(config, "sliding_window", None) is None


def has_linear_attention(config: PreTrainedConfig) -> bool:
    return config.model_type in _HYBRID_ARCHITECTURES


def is_packable(config: PreTrainedConfig) -> bool:
    return config.model_type in (*PLAIN_ARCHITECTURES, *_WINDOWED_ARCHITECTURES, *_HYBRID_ARCHITECTURES)


def head_width(config: PreTrainedConfig) -> int:
    width: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return width


@dataclass(frozen=True, slots=True)
class Branch:
    """One sequence in a pass: a prefix that is computed elsewhere, and then its own new tokens."""

    slots: NDArray[np.int64]
    """Where the keys of a whole sequence are: cache slots, or without a cache, rows of this pass."""
    new: int
    """How many of its last tokens this pass computes. Rows are laid out branch after branch."""


class KeyValueCache:
    """Room for the keys and values of as many tokens as fit in `size` bytes. A `Batcher` owns it."""

    def __init__(self, model: PreTrainedModel, size: int) -> None:
        config = model.config
        heads = config.num_key_value_heads
        width = head_width(config)
        self.capacity: int = size // (2 * config.num_hidden_layers * heads * width * model.dtype.itemsize)
        shape = (config.num_hidden_layers, 2, self.capacity, heads, width)
        self.layers = torch.empty(shape, dtype=model.dtype, device=model.device)


@dataclass(frozen=True, slots=True)
class _Block:
    """One call of attention. With no mask, it is one branch that has one new token, or only new ones."""

    rows: int
    keys: NDArray[np.int64]
    mask: torch.Tensor | None


def _union(left: NDArray[np.int64], right: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.union1d` hashes before it sorts, which is many times slower."""
    both = np.sort(np.concatenate([left, right]))
    return np.compress(np.append(True, both[1:] != both[:-1]), both)


def _blocks(branches: Sequence[Branch]) -> list[_Block]:
    """Joins neighbouring branches into one block for as long as its mask stays small."""
    blocks = []
    start = 0
    while start < len(branches):
        end = start + 1
        rows = branches[start].new
        keys = branches[start].slots
        while end < len(branches):
            joined = _union(keys, branches[end].slots)
            if (rows + branches[end].new) * len(joined) > _MAX_MASK_CELLS:
                break
            rows += branches[end].new
            keys = joined
            end += 1
        mask = None
        if end > start + 1:
            mask = torch.from_numpy(_mask(branches[start:end], keys))
        elif 1 < rows < len(keys):
            mask = torch.ones(rows, len(keys), dtype=torch.bool).tril_(len(keys) - rows)
        blocks.append(_Block(rows, keys, mask))
        start = end
    return blocks


def _mask(branches: Sequence[Branch], sorted_keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    parts = []
    for branch in branches:
        length = len(branch.slots)
        part = np.zeros((branch.new, len(sorted_keys)), bool)
        part[:, np.searchsorted(sorted_keys, branch.slots)] = np.tri(branch.new, length, length - branch.new, bool)
        parts.append(part)
    return np.concatenate(parts)


def _decodes_with_masks(device: torch.device) -> bool:
    """A CPU has no kernel for branches of unlike lengths."""
    return device.type == "cpu"


def _decode_apart(branches: Sequence[Branch]) -> bool:
    """Whether each has one new token, and they share so little that a joint mask would hide most of its products."""
    if any(branch.new > 1 for branch in branches):
        return False
    padded = len(branches) * max(len(branch.slots) for branch in branches)
    distinct = np.count_nonzero(np.bincount(np.concatenate([branch.slots for branch in branches])))
    return bool(padded <= _MAX_KEY_COPIES * distinct)


def _attend_apart(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, visible: torch.Tensor
) -> torch.Tensor:
    """Each row attends to its own equally long run of the keys. `visible` is by row and key, and hides the padding."""
    rows, heads, width = query.shape
    key, value = (part.unflatten(0, (rows, -1)).transpose(1, 2) for part in (key, value))
    # The heads that share a key head stand in for its queries, so its keys are read once.
    query = query.unflatten(1, (key.shape[1], -1))
    output = scaled_dot_product_attention(query, key, value, visible[:, None, None], scale=scale)
    return output.reshape(rows, heads, width)


def _bounds(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    """Where each sequence starts, and where the last one ends. Flash attention takes only int32."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


class TreeLayout:
    """Which rows attend to which in one forward pass. The model hands it to each attention layer."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, cache: KeyValueCache | None = None) -> None:
        self._device = device
        self._cache = cache
        self._blocks: list[_Block] = []
        self._visible: torch.Tensor | None = None
        keys = [branch.slots for branch in branches]
        decodes_on_cpu = cache is not None and _decodes_with_masks(device)
        if decodes_on_cpu and _decode_apart(branches):
            lengths = np.array([len(slots) for slots in keys])
            self._visible = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
            # A branch's own slots pad it: an unused one may hold a NaN, which no mask would hide.
            keys = [np.resize(slots, lengths.max()) for slots in keys]
        elif decodes_on_cpu:
            # A group's samples decode from mostly the same keys, and a copy for each would take most of a step.
            self._blocks = _blocks(branches)
            keys = [block.keys for block in self._blocks]
        self._rows = [block.rows for block in self._blocks] or [branch.new for branch in branches]
        self._lengths = [len(slots) for slots in keys]
        # Without a cache or a shared prefix, each branch's keys are its own rows.
        self._keys = self._tensor(np.concatenate(keys)) if cache or self._lengths != self._rows else None
        self._row_bounds = _bounds(self._rows, device)
        self._key_bounds = _bounds(self._lengths, device)
        self.positions = np.concatenate([np.arange(len(b.slots) - b.new, len(b.slots)) for b in branches])
        self._new_slots = self._tensor(np.concatenate([branch.slots[-branch.new :] for branch in branches]))

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def logits(self, model: Callable[..., Any], tokens: NDArray[Any], rows: NDArray[np.int64]) -> torch.Tensor:
        """The logits at `rows`; no other position is projected onto the vocabulary."""
        output = model(
            input_ids=self._tensor(tokens)[None],
            position_ids=self._tensor(self.positions)[None],
            logits_to_keep=self._tensor(rows),
            use_cache=False,
            tree_layout=self,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None = None,
    ) -> torch.Tensor:
        """One layer's attention. The tensors' dimensions are token, head and width.

        With a `window`, a token sees so many tokens, itself included. A layout with a cache takes none.
        """
        if self._cache:
            keys, values = self._cache.layers[layer]
            key = keys.index_copy_(0, self._new_slots, key)
            value = values.index_copy_(0, self._new_slots, value)
        if self._keys is not None:
            key = key.index_select(0, self._keys)
            value = value.index_select(0, self._keys)
        if self._visible is not None:
            return _attend_apart(query, key, value, scale, self._visible)
        if self._blocks:
            parts = query.split(self._rows), key.split(self._lengths), value.split(self._lengths)
            blocks = zip(self._blocks, *parts, strict=True)
            return torch.cat([sdpa(q, k, v, scale, block.mask) for block, q, k, v in blocks])
        output: torch.Tensor = attention_kernel(query.device, query.dtype, query.shape[2]).attend(
            query,
            key,
            value,
            self._row_bounds,
            self._key_bounds,
            max(self._rows),
            max(self._lengths),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
        )
        return output


def _tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tree_layout: TreeLayout,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return tree_layout.attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
