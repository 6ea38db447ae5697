"""Copying tensors between devices, in bulk."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from balanced.core.devices import DeviceStream
from balanced.utils import torch_internals

# A copy between GPUs costs the host the same whatever its size, so small tensors travel packed.
_BUCKET_BYTES = 8 * 2**20


def by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Positions of the tensors of each dtype: multi-tensor kernels take one dtype at a time."""
    if len({tensor.dtype for tensor in tensors}) == 1:
        return [list(range(len(tensors)))]
    groups: dict[torch.dtype, list[int]] = {}
    for i, tensor in enumerate(tensors):
        groups.setdefault(tensor.dtype, []).append(i)
    return list(groups.values())


def by_size(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Like `by_dtype`, in groups of at most `limit` bytes. A larger tensor is a group of its own."""
    for group in by_dtype(tensors):
        bucket: list[int] = []
        size = 0
        for i in group:
            if bucket and size + tensors[i].nbytes > limit:
                yield bucket
                bucket, size = [], 0
            bucket.append(i)
            size += tensors[i].nbytes
        yield bucket


def fetch(tensor: Tensor, source: DeviceStream, target: DeviceStream) -> Tensor:
    """`tensor`, readable on `target`. On shared hardware it is not copied: put a `barrier` on both sides."""
    if tensor.device == target.device:
        return tensor
    # torch orders a copy against the current stream of both devices.
    with source.scope(), target.scope():
        return tensor.to(target.device, non_blocking=target.device.type == "cuda")


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor], source: DeviceStream, target: DeviceStream) -> None:
    """For dense tensors. Call it in `target`'s scope, between barriers."""
    local = source.device == target.device
    for group in by_dtype(sources) if local else by_size(sources, _BUCKET_BYTES):
        parts = [sources[i] for i in group]
        if not local:
            with source.scope():
                packed = torch_internals.flatten(parts)
            parts = torch_internals.unflatten(fetch(packed, source, target), parts)
        torch_internals.copy_all([targets[i] for i in group], parts)


def copies(tensors: Sequence[Tensor], source: DeviceStream, target: DeviceStream) -> list[Tensor]:
    """New tensors on `target`, with the same values and strides. Call it between barriers."""
    with source.scope(), target.scope(), torch.no_grad():
        new = [
            target.load(t) if t.layout != torch.strided else torch.empty_like(t, device=target.device) for t in tensors
        ]
        dense = [i for i, t in enumerate(tensors) if t.layout == torch.strided]
        copy_into([new[i] for i in dense], [tensors[i] for i in dense], source, target)
    return new
