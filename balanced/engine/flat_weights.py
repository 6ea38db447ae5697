"""A replica's trained weights in a flat buffer, so that the broadcast after a step packs nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from balanced.comm.copy import copies, copy_into
from balanced.comm.flat import can_lie_flat, flat_like
from balanced.core.devices import DeviceStream
from balanced.replication.replicate import recurrent_weights

_FLAT_ON = "cuda"  # the meter of other devices counts storages, and would count a buffer and its parts


def wants_flat(streams: Sequence[DeviceStream]) -> bool:
    """Whether the replicas on these devices keep their weights flat."""
    return len(streams) > 1 and all(stream.device.type == _FLAT_ON for stream in streams)


def _suited(module: nn.Module) -> dict[int, Tensor]:
    """The weights for the buffer, by position. cuDNN would move an RNN's out of it, into a buffer of its own."""
    recurrent = recurrent_weights(module)
    weights = enumerate(module.parameters())
    return {i: w for i, w in weights if w.requires_grad and id(w) not in recurrent and can_lie_flat(w)}


@torch.no_grad()
def move_flat(module: nn.Module, device: torch.device) -> None:
    """Move a module's own trained weights into a flat buffer.

    Not for a module that the user's code holds: views of its weights would go stale, and CUDA could no longer share
    them with another process.
    """
    weights = list(_suited(module).values())
    for weight, place in zip(weights, flat_like(weights, device), strict=True):
        weight.data = place.copy_(weight)


@torch.no_grad()
def flat_copies(module: nn.Module, home: DeviceStream, stream: DeviceStream) -> list[Tensor]:
    """`copies` of a module's weights, with the trained ones in a flat buffer."""
    flat = {i: weight.data for i, weight in _suited(module).items()}
    others = {i: weight for i, weight in enumerate(module.parameters()) if i not in flat}
    with home.scope(), stream.scope():
        new = dict(zip(flat, flat_like(list(flat.values()), stream.device), strict=True))
        copy_into(list(new.values()), list(flat.values()), home, stream)
    new.update(zip(others, copies(list(others.values()), home, stream), strict=True))
    return [new[i] for i in range(len(new))]
