"""Reads the learners' part of a checkpoint of format 1, which is a DeepSpeed checkpoint in a folder for each rank.

The files are mapped into memory, so a rank reads only the pieces that it needs, however the writers were cut.

A learner that cannot see the run folder needs room in its `TMPDIR` for the whole of such a checkpoint.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sandloop.actors.learner.checkpoint import Piece, key_of, refuse_other_model
from sandloop.actors.learner.shards import MOMENTS, Shard

# A shard, and AdamW's state for its master. That is empty if there had been no step.
_Saved = tuple[Shard, Mapping[str, torch.Tensor]]


def read(folder: Path, pieces: Mapping[str, Piece], shapes: Mapping[str, torch.Size]) -> None:
    """Fills in the pieces. `shapes` are those of all trained parameters, in the optimiser's order."""
    for shard, state in _shards(folder, shapes):
        _copy_overlap(shard.of(shard.master), shard.start, pieces.get(key_of(shard.name)))
        if state:
            _copy_overlap(state["step"].view(1), 0, pieces.get(key_of(shard.name, "step")))
            for moment in MOMENTS:
                _copy_overlap(shard.of(state[moment]), shard.start, pieces.get(key_of(shard.name, moment)))


def _copy_overlap(values: torch.Tensor, start: int, piece: Piece | None) -> None:
    if piece is None:
        return
    first = max(start, piece.start)
    stop = min(start + len(values), piece.stop)
    if first < stop:
        piece.values[first - piece.start : stop - piece.start].copy_(values[first - start : stop - start])


def _open(folder: Path, rank: int, pattern: str) -> Any:
    (path,) = (folder / f"rank-{rank}" / "deepspeed").glob(pattern)
    return torch.load(path, map_location="cpu", mmap=True, weights_only=False)


def _shards(folder: Path, shapes: Mapping[str, torch.Size]) -> Iterator[_Saved]:
    model = _open(folder, 0, "*_model_states.pt")
    stage = model["ds_config"]["zero_optimization"]["stage"]
    if stage == 0:
        return _whole(model, shapes)
    groups = model["param_shapes"]
    refuse_other_model({name: shape for group in groups for name, shape in group.items()}, shapes)
    ranks = [
        _open(folder, rank, f"*_pp_rank_{rank}_*_optim_states.pt")["optimizer_state_dict"]
        for rank in range(model["dp_world_size"])
    ]
    return _each_cut_apart(ranks, groups) if stage == 3 else _laid_end_to_end(ranks, shapes)


def _whole(model: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Iterator[_Saved]:
    """Stage 0. In bfloat16, a wrapper around the optimiser has the float32 weights."""
    weights = model["module"]
    # It also has buffers, and tied weights under each of their names.
    trained = {name: weight.shape for name, weight in weights.items() if name in shapes or ".lora_" in name}
    refuse_other_model(trained, shapes)
    optimizer = model["optimizer"]
    masters = optimizer["fp32_groups"][0] if "fp32_groups" in optimizer else [weights[name] for name in shapes]
    states = optimizer.get("optimizer_state_dict", optimizer)["state"]
    for index, (name, shape) in enumerate(shapes.items()):
        yield Shard(name, shape, 0, shape.numel(), masters[index], 0), states.get(index, {})


def _laid_end_to_end(ranks: Sequence[Mapping[str, Any]], shapes: Mapping[str, torch.Size]) -> Iterator[_Saved]:
    """Stages 1 and 2."""
    done: Counter[str] = Counter()
    for saved in ranks:
        (master,) = saved["single_partition_of_fp32_groups"]
        state = saved["base_optimizer_state"]["state"].get(0, {})
        for name, place in saved["param_slice_mappings"][0].items():
            yield Shard(name, shapes[name], done[name], place.numel, master, place.start), state
            done[name] += place.numel


def _each_cut_apart(ranks: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, torch.Size]]) -> Iterator[_Saved]:
    """Stage 3."""
    for rank, saved in enumerate(ranks):
        for index, (group, master) in enumerate(zip(groups, saved["fp32_flat_groups"], strict=True)):
            state = saved["optimizer_state_dict"]["state"].get(index, {})
            offset = 0
            for name, shape in group.items():
                each = -(-shape.numel() // len(ranks))
                length = min(each, shape.numel() - rank * each)
                if length > 0:
                    yield Shard(name, shape, rank * each, length, master, offset), state
                offset += each
