"""A replica's trained weights in a flat buffer, so that the broadcast after a step packs nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from balanced.comm.copy import copies, copy_into
from balanced.comm.flat import can_lie_flat, flat_like, lies_flat
from balanced.core.devices import DeviceStream
from balanced.utils import torch_internals

_FLAT_ON = "cuda"  # the meter of other devices counts storages, and would count a buffer and its parts


def wants_flat(streams: Sequence[DeviceStream]) -> bool:
    """Whether the replicas on these devices keep their weights flat."""
    return len(streams) > 1 and all(stream.device.type == _FLAT_ON for stream in streams)


@torch.no_grad()
def flatten_in_place(weights: Sequence[Tensor]) -> None:
    """Move the user's own weights. One whose memory another tensor shares stays, or that tensor would go stale."""
    movable = (w for w in weights if w.requires_grad and can_lie_flat(w) and not lies_flat(w))
    moved = list(filter(torch_internals.alone_in_memory, movable))
    if not moved:
        return
    device = moved[0].device
    for weight in moved:  # by way of the host, so that the device never holds them twice
        weight.data = weight.data.cpu()
    torch.cuda.empty_cache()
    for weight, place in zip(moved, flat_like(moved, device), strict=True):
        weight.data = place.copy_(weight)  # it blocks, so that other streams may read the result


@torch.no_grad()
def flat_copies(weights: Sequence[Tensor], home: DeviceStream, stream: DeviceStream) -> list[Tensor]:
    """`copies`, with the trained weights in a flat buffer."""
    flat = {i: weight.data for i, weight in enumerate(weights) if weight.requires_grad and can_lie_flat(weight)}
    others = {i: weight for i, weight in enumerate(weights) if i not in flat}
    with home.scope(), stream.scope():
        new = dict(zip(flat, flat_like(list(flat.values()), stream.device), strict=True))
        copy_into(list(new.values()), list(flat.values()), home, stream)
    new.update(zip(others, copies(list(others.values()), home, stream), strict=True))
    return [new[i] for i in range(len(weights))]
