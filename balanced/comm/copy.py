"""Copying tensors between devices, in bulk."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from balanced.core.devices import DeviceStream
from balanced.utils import torch_internals

# A copy between GPUs costs the host the same whatever its size, so small tensors travel packed.
_BUCKET_BYTES = 8 * 2**20
_EXACT_TIMES_ONE = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64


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


def carry(tensor: Tensor, place: Tensor, here: DeviceStream, there: DeviceStream) -> None:
    """Copy between two devices, either way, in order with the work of both. Call it in the scope of `here`.

    torch orders a copy between GPUs against the current stream of both. Two streams of one GPU get the same waits.
    """
    if there is here or there.cuda is None:
        place.copy_(tensor, non_blocking=place.is_cuda)
    elif here.cuda is None or there.device != here.device:
        with there.scope():
            place.copy_(tensor, non_blocking=place.is_cuda)
    else:
        wait_for(here, there)
        place.copy_(tensor)
        wait_for(there, here)


def wait_for(stream: DeviceStream, other: DeviceStream, event: torch.cuda.Event | None = None) -> None:
    """Order `stream`'s next work after an `event` of `other`, or else after all of its work so far."""
    if stream.cuda is not None and other.cuda is not None:
        stream.cuda.wait_event(event or other.cuda.record_event())


def _sent(packed: Tensor, parts: list[Tensor], source: DeviceStream, target: DeviceStream) -> list[Tensor]:
    """Views like `parts` of a copy of `packed` on `target`. Call it in `target`'s scope."""
    arrived = torch.empty_like(packed, device=target.device)
    carry(packed, arrived, target, source)
    return list(torch_internals.unflatten(arrived, parts))


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor], source: DeviceStream, target: DeviceStream) -> None:
    """Copy dense `sources` into `targets`. Call it in `target`'s scope, between barriers."""
    if not source.apart_from(target):
        for group in by_dtype(sources):
            torch_internals.copy_all([targets[i] for i in group], [sources[i] for i in group])
        return
    for group in by_size(sources, _BUCKET_BYTES):
        if len(group) == 1:
            carry(sources[group[0]], targets[group[0]], target, source)
            continue
        parts = [sources[i] for i in group]
        with source.scope():
            packed = torch_internals.flatten(parts)
        torch_internals.copy_all([targets[i] for i in group], _sent(packed, parts, source, target))


def copies(tensors: Sequence[Tensor], source: DeviceStream, target: DeviceStream) -> list[Tensor]:
    """New tensors on `target`, with the same values and strides. Call it between barriers."""
    with source.scope(), target.scope(), torch.no_grad():
        dense = {i: t for i, t in enumerate(tensors) if t.layout == torch.strided}
        new = {i: torch.empty_like(t, device=target.device) for i, t in dense.items()}
        copy_into(list(new.values()), list(dense.values()), source, target)
        return [new[i] if i in new else target.load(t) for i, t in enumerate(tensors)]


@torch.no_grad()
def copies_on_all(
    tensors: Sequence[Tensor], source: DeviceStream, targets: Sequence[DeviceStream]
) -> list[list[Tensor]]:
    """`copies` on each target, with few ops. It may change the stride of an axis of length 1.

    A bucket is packed once for all targets, and multiplying it by one makes all of its new tensors in one call.
    """
    made: list[dict[int, Tensor]] = [{} for _ in targets]
    plain = [i for i, t in enumerate(tensors) if t.dtype in _EXACT_TIMES_ONE and _is_contiguous(t)]
    for group in by_size([tensors[i] for i in plain], _BUCKET_BYTES):
        positions, packed = [plain[i] for i in group], None
        parts = [tensors[i] for i in positions]
        for new, target in zip(made, targets, strict=True) if len(parts) > 1 else ():
            if packed is None and source.apart_from(target):
                with source.scope():
                    packed = torch_internals.flatten(parts)
            with target.scope():
                near = (
                    parts if packed is None or not source.apart_from(target) else _sent(packed, parts, source, target)
                )
                new.update(zip(positions, torch_internals.products(near, 1), strict=True))
    for new, target in zip(made, targets, strict=True):
        if rest := [i for i in range(len(tensors)) if i not in new]:
            new.update(zip(rest, copies([tensors[i] for i in rest], source, target), strict=True))
    return [[new[i] for i in range(len(tensors))] for new in made]


def _is_contiguous(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous()
