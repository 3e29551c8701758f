"""Reads back, in vLLM's worker, what its kernels compute with, under the learner's names.

vLLM fuses tensors, splits them among GPUs, and packs some for its kernels. Where each part of a tensor goes is learnt
by watching vLLM's own loader copy it, so nothing here knows a model's architecture.

It cannot read back tensors that vLLM transforms or derives, such as Mamba's `A`, weights that `engine.options` quantise
or keep in lower precision, or experts under a `moe_backend` other than `triton`.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sandloop.actors.engines.syncing import WRONG, Shapes
from sandloop.actors.modeling.digests import MODULUS, digest

# A position in an expert's matrix is written as so many digits, each small enough to be exact in bfloat16.
_DIGITS = 4
_RADIX = 256


class Region(NamedTuple):
    """Where a view lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor) -> "Region":
        return cls(tuple(view.shape), tuple(view.stride()), int(view.storage_offset()))


class Reading(NamedTuple):
    """The digest of one copy of one part of a tensor."""

    name: str
    part: str
    elements: int
    digest: int


@dataclass(frozen=True)
class Part:
    """A region of one of the learner's tensors, and the view into which vLLM's loader copied it."""

    name: str
    source: Region
    target: torch.Tensor

    def read(self, values: torch.Tensor, dtype: torch.dtype) -> Reading:
        found = digest(values.to(dtype), self.source.strides, self.source.offset)
        return Reading(self.name, repr(self.source), values.numel(), found)


def _storage(tensor: torch.Tensor) -> int:
    """Tensors on the meta device have no address to tell their storages apart by."""
    return int(tensor.untyped_storage()._cdata)


class CopyWatcher(TorchDispatchMode):
    """Notes where views of the given tensors are copied to."""

    def __init__(self, sources: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {_storage(tensor): name for name, tensor in sources.items()}
        self.parts: list[Part] = []
        self.altered: set[int] = set()
        """The storages into which something else was copied, such as a function of a source."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default:
            target, source = args[:2]
            name = self._names.get(_storage(source))
            if name and source.shape == target.shape:
                self.parts.append(Part(name, Region.of(source), target))
            else:
                self.altered.add(_storage(target))
        return func(*args, **(kwargs or {}))


class Readback:
    """The places of the learner's tensors in one rank's model. The worker makes it at the first check."""

    def __init__(self, model: nn.Module, shapes: Shapes) -> None:
        self._dtypes = {name: getattr(torch, dtype) for name, (dtype, _) in shapes.items()}
        sources = {
            name: torch.empty(tuple(shape), dtype=self._dtypes[name], device="meta")
            for name, (_, shape) in shapes.items()
        }
        watcher = CopyWatcher(sources)
        with _blank_parameters(model) as blanks, watcher, torch.no_grad():
            for named_source in sources.items():
                # A loader that needs the values fails here. Its tensor has no parts, and so is reported as unread.
                with contextlib.suppress(Exception):
                    model.load_weights([named_source])  # type: ignore[operator]

        by_storage = defaultdict(list)
        for part in watcher.parts:
            if _storage(part.target) not in watcher.altered:
                by_storage[_storage(part.target)].append(part)
        # A tied weight is loaded through one layer, and each layer that shares it may have packed its own copy.
        by_parameter: dict[int, list[Part]] = defaultdict(list)
        for (layer, attribute), blank in blanks.items():
            by_parameter[id(getattr(layer, attribute))] += by_storage[_storage(blank)]
        self._places = [
            (layer, attribute, blank, by_parameter[id(getattr(layer, attribute))])
            for (layer, attribute), blank in blanks.items()
        ]

    @torch.no_grad()
    def readings(self) -> Iterator[Reading]:
        for layer, attribute, blank, parts in self._places:
            if not parts:
                continue
            for values in _copies_in_use(layer, attribute, blank):
                if values is not None and values.shape == blank.shape:
                    yield from self._read(parts, values.contiguous())

    def _read(self, parts: list[Part], values: torch.Tensor) -> Iterator[Reading]:
        for part in parts:
            dtype = self._dtypes[part.name]
            if values.element_size() >= dtype.itemsize:  # Else `engine.options` asked for a lower precision.
                target = Region.of(part.target)
                view = values.as_strided(target.shape, target.strides, values.storage_offset() + target.offset)
                yield part.read(view, dtype)


@contextlib.contextmanager
def _blank_parameters(model: nn.Module) -> Iterator[dict[tuple[nn.Module, str], torch.Tensor]]:
    """Puts each parameter on the meta device for a while, in the shape that it had before any packing."""
    from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader, get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
    from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

    live = {
        (layer, attribute): parameter
        for layer in model.modules()
        for attribute, parameter in layer._parameters.items()
        if parameter is not None
    }
    blanks = {}
    try:
        for (layer, attribute), parameter in live.items():
            as_created = get_layerwise_info(layer).restore_metadata[0].get(attribute, parameter)
            blank = torch.empty(as_created.shape, dtype=as_created.dtype, device="meta")
            blank.__class__ = as_created.__class__
            blank.__dict__ = restore_layer_refs(to_meta_tensor(as_created), layer).__dict__
            blank.weight_loader = _get_original_loader(blank)  # type: ignore[attr-defined]
            blanks[layer, attribute] = blank
            layer._parameters[attribute] = blank  # type: ignore[assignment]
        yield blanks
    finally:
        for (layer, attribute), parameter in live.items():
            layer._parameters[attribute] = parameter


def _copies_in_use(layer: Any, attribute: str, blank: torch.Tensor) -> list[torch.Tensor | None]:
    """The values that the layer computes with, laid out as the loader wrote them. None if that is unknown."""
    values: torch.Tensor = getattr(layer, attribute).data
    if attribute in ("w13_weight", "w2_weight"):
        return [_experts_in_use(layer, values, blank, halves=attribute == "w13_weight")]
    if attribute == "weight" and hasattr(layer, "cpu_linear"):
        # On a CPU the kernel keeps the weight to itself. Its product with the identity is exact.
        identity = torch.eye(blank.shape[1], dtype=blank.dtype)
        product: torch.Tensor = layer.cpu_linear(identity, values, None)
        # An embedding gets such a kernel too, but looks its tokens up in the plain weight, which it keeps.
        return [product.T, values] if values.numel() else [product.T]
    if attribute == "weight" and hasattr(layer, "_cpu_unpacked_conv_weight"):
        from vllm._custom_ops import causal_conv1d_weight_pack

        # Some CPUs keep a plain and a packed copy of a convolution, and use both.
        plain: torch.Tensor = layer._cpu_unpacked_conv_weight
        copies_agree = torch.equal(causal_conv1d_weight_pack(plain).flatten(), values.flatten())
        return [(plain if copies_agree else values).reshape(blank.shape)]
    return [values]


def _experts_in_use(layer: Any, values: torch.Tensor, blank: torch.Tensor, halves: bool) -> torch.Tensor | None:
    """`halves` is set for the tensor that holds each expert's gate and then its up projection."""
    backend = layer.quant_method.unquantized_backend.name
    if backend == "TRITON":
        return values
    if backend != "CPU":
        return None
    kernel = layer.quant_method.moe_kernel.fused_experts
    if not kernel._use_zentorch:
        values = _unpacked(values, kernel.isa)
    # The kernel pads each expert's inner width.
    if halves:
        return torch.unflatten(values, 1, (2, -1))[:, :, : blank.shape[1] // 2].flatten(1, 2)
    return values[:, :, : blank.shape[2]]


def _unpacked(packed: torch.Tensor, isa: str) -> torch.Tensor:
    """Undoes the packing of experts on a CPU. Packing the elements' own positions shows where each one goes."""
    from vllm._custom_ops import cpu_prepack_moe_weight

    place_values = _RADIX ** torch.arange(_DIGITS)[:, None]
    digits = torch.arange(packed[0].numel()) // place_values % _RADIX
    moved = cpu_prepack_moe_weight(digits.to(packed.dtype).view(_DIGITS, *packed.shape[1:]), isa)
    origins = (moved.flatten(1).long() * place_values).sum(0)
    return packed.flatten(1)[:, origins.argsort()].view(packed.shape)


def whole_digests(readings: Iterable[Sequence[Any]], shapes: Shapes) -> dict[str, int]:
    """Adds up the readings of all ranks. A tensor of which some part was not read is left out."""
    parts: dict[str, dict[str, Reading]] = defaultdict(dict)
    digests = {}
    for fields in readings:
        reading = Reading(*fields)
        if parts[reading.name].setdefault(reading.part, reading) != reading:
            digests[reading.name] = WRONG
    for name, (_, shape) in shapes.items():
        found = parts[name].values()
        if sum(reading.elements for reading in found) == math.prod(shape):
            digests.setdefault(name, sum(reading.digest for reading in found) % MODULUS)
    return digests
