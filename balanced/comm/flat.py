"""Flat buffers: tensors that lie side by side in memory, so that one copy moves many of them."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype

_ALIGN = 512  # bytes, as the CUDA allocator aligns a tensor of its own


class Extent(NamedTuple):
    """A range of a flat buffer, in elements."""

    buffer: Tensor
    start: int
    stop: int

    def view(self) -> Tensor:
        return self.buffer[self.start : self.stop]


_extents: WeakKeyDictionary[torch.UntypedStorage, Extent] = WeakKeyDictionary()


def can_lie_flat(tensor: Tensor) -> bool:
    """Whether it is a plain tensor whose elements fill a range of memory, in any order."""
    plain = type(tensor.data) is Tensor and tensor.layout == torch.strided and tensor.numel() > 0
    return plain and torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def flat_like(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Empty tensors with these shapes and strides, in one buffer for each dtype.

    Each has a storage of its own within the buffer, or saving one would save all, and safetensors would refuse them.
    """
    new: dict[int, Tensor] = {}
    for group in by_dtype(tensors):
        dtype, start = tensors[group[0]].dtype, 0
        sizes = [tensors[i].nbytes + -tensors[i].nbytes % _ALIGN for i in group]
        buffer = torch.zeros(sum(sizes) // dtype.itemsize, dtype=dtype, device=device)
        for i, size in zip(group, sizes, strict=True):
            storage = buffer.untyped_storage()[start : start + tensors[i].nbytes]
            new[i] = buffer.new_empty(0).set_(storage, 0, tensors[i].shape, tensors[i].stride())
            _extents[storage] = Extent(buffer, start // dtype.itemsize, (start := start + size) // dtype.itemsize)
    return [new[i] for i in range(len(tensors))]


def _extent(tensor: Tensor) -> Extent | None:
    """Where a tensor from `flat_like`, or a slice of one, lies. It includes any padding that follows."""
    storage = tensor.untyped_storage()
    if (whole := _extents.get(storage)) is None or tensor.dtype != whole.buffer.dtype or not can_lie_flat(tensor):
        return None
    first = int(tensor.storage_offset())
    to_the_end = (first + tensor.numel()) * tensor.itemsize == storage.nbytes()
    return Extent(whole.buffer, whole.start + first, whole.stop if to_the_end else whole.start + first + tensor.numel())


def merged(contents: Sequence[Tensor], places: Sequence[Tensor]) -> tuple[list[tuple[Tensor, Tensor]], list[int]]:
    """The pairs that are flat on both sides, with neighbours joined, and the positions of the others."""
    runs: list[tuple[Extent, Extent]] = []
    others = []
    for i, (content, place) in enumerate(zip(contents, places, strict=True)):
        source, target = _extent(content), _extent(place)
        if not (source and target and content.stride() == place.stride()):
            others.append(i)
        elif runs and _follows(runs[-1][0], source) and _follows(runs[-1][1], target):
            runs[-1] = source._replace(start=runs[-1][0].start), target._replace(start=runs[-1][1].start)
        else:
            runs.append((source, target))
    return [(source.view(), target.view()) for source, target in runs], others


def _follows(first: Extent, second: Extent) -> bool:
    return first.buffer is second.buffer and first.stop == second.start
