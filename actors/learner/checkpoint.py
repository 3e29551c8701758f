"""The learners' part of a checkpoint: a `torch.distributed.checkpoint` of whole tensors, by parameter name.

Each rank writes and reads only the pieces that it holds, so nothing is gathered, and the ranks that read need not be
cut like those that wrote.

To save from a GPU, each rank needs enough CPU memory for its share.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.learner.shipping import INDEX

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""The offsets and the sizes of a block of a tensor."""


def key_of(parameter: str, state: str | None = None) -> str:
    """`model.NAME` for a weight, and `optimizer.NAME.STATE` for AdamW's. `parameter` is the `Scorer`'s name of it."""
    return f"optimizer.{parameter.removeprefix('model.')}.{state}" if state else parameter


@dataclass(frozen=True)
class Piece:
    """A run of the elements of a flattened tensor."""

    shape: torch.Size
    """Of the whole tensor."""
    start: int
    values: torch.Tensor

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def blocks(self) -> Iterator[tuple[ChunkStorageMetadata, torch.Tensor]]:
        """The same elements as rectangular views, which is all that torch's format can describe."""
        done = 0
        for offsets, sizes in _boxes(tuple(self.shape), self.start, self.stop):
            view = self.values[done : done + math.prod(sizes)].view(sizes)
            yield ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)), view
            done += view.numel()


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """In order: the rest of the first row, the whole rows, and the beginning of the last."""
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    width = math.prod(inner)
    while start < stop:
        row, column = divmod(start, width)
        whole_rows = 0 if column else (stop - start) // width
        if whole_rows:
            yield (row, *(0 for _ in inner)), (whole_rows, *inner)
            start += whole_rows * width
        else:
            length = min(stop - start, width - column)
            for offsets, sizes in _boxes(inner, column, column + length):
                yield (row, *offsets), (1, *sizes)
            start += length


def _views(pieces: Mapping[str, Piece]) -> dict[MetadataIndex, torch.Tensor]:
    return {MetadataIndex(key, chunk.offsets): view for key, piece in pieces.items() for chunk, view in piece.blocks()}


class _Writing(DefaultSavePlanner):
    """Of a piece that several ranks hold, torch has one of them write it."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces
        self._views = _views(pieces)

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, piece in self._pieces.items():
            for chunk, view in piece.blocks():
                data = TensorWriteData(chunk, TensorProperties(view.dtype), piece.shape)
                items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._views[index]


class _Reading(DefaultLoadPlanner):
    def __init__(self, pieces: Mapping[str, Piece], saved: Metadata) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces
        self._saved = saved
        self._views = _views(pieces)

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, piece in self._pieces.items():
            stored = self._saved.state_dict_metadata[key]
            assert isinstance(stored, TensorStorageMetadata)
            items += create_read_items_for_chunk_list(key, stored, [chunk for chunk, _ in piece.blocks()])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._views[index]


def write(folder: Path, pieces: Mapping[str, Piece]) -> list[str]:
    """Collective, and the ranks need not share `folder`. Returns the files that this rank wrote."""
    try:
        dcp.save({}, checkpoint_id=folder, planner=_Writing(pieces))  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise _first_failure(error) from None
    rank = torch.distributed.get_rank()
    names = [path.name for path in folder.glob(f"__{rank}_*")]
    return [INDEX, *names] if rank == 0 else names


def read(folder: Path, pieces: Mapping[str, Piece], shapes: Mapping[str, torch.Size]) -> None:
    """Fills in the pieces. `shapes` are those of all trained parameters."""
    planner = _Reading(pieces, _index(folder, shapes))
    try:
        with warnings.catch_warnings():
            # Each rank reads by itself on purpose.
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({}, checkpoint_id=folder, planner=planner, no_dist=True)  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise _first_failure(error) from None


def files_to_read(folder: Path, pieces: Mapping[str, Piece], shapes: Mapping[str, torch.Size]) -> list[str]:
    """Those that `read` will open. `folder` need only have the index so far."""
    saved = _index(folder, shapes)
    items = _Reading(pieces, saved).create_local_plan().items
    return sorted({saved.storage_data[item.storage_index].relative_path for item in items})


def _index(folder: Path, shapes: Mapping[str, torch.Size]) -> Metadata:
    saved = FileSystemReader(folder).read_metadata()
    tensors = {key: one for key, one in saved.state_dict_metadata.items() if isinstance(one, TensorStorageMetadata)}
    refuse_other_model({key: one.size for key, one in tensors.items() if not key.startswith("optimizer.")}, shapes)
    return saved


def refuse_other_model(saved: Mapping[str, torch.Size], ours: Mapping[str, torch.Size]) -> None:
    def in_words(shape: torch.Size | None) -> str:
        return "not trained" if shape is None else f"of shape {list(shape)}"

    for name in {**saved, **ours}:
        if saved.get(name) != ours.get(name):
            raise BadInputError(
                f"The checkpoint is of another model: {name.removeprefix('model.')} is {in_words(saved.get(name))} "
                f"there, and {in_words(ours.get(name))} here. Use the model.name and the LoRA settings of its run."
            )


def _first_failure(error: CheckpointException) -> RunError:
    """torch's own is no `Exception`, and has every rank's traceback for its text."""
    cause, _ = next(iter(error.failures.values()))
    return RunError(str(cause))
