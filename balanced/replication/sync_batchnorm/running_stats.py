"""Keeping buffers in step across replicas that live in one process."""

from collections.abc import Sequence

import torch
from torch import nn

from balanced.comm.collectives import gather
from balanced.comm.copy import copies, copy_into
from balanced.core.devices import DeviceStream
from balanced.replication.sync_batchnorm.layers import PassMoments, aligned, update_running
from balanced.utils import torch_internals
from balanced.utils.torch_internals import BatchNorm


def pool_running(
    master: Sequence[BatchNorm],
    home: DeviceStream,
    seen: Sequence[tuple[DeviceStream, Sequence[BatchNorm], PassMoments]],
) -> None:
    """Update the master's running statistics from one pass of each replica: its lane, layers and moments."""
    calls = sorted({call for *_, noted in seen for call in noted.calls})
    if not calls:
        return
    seen = [(stream, layers, noted) for stream, layers, noted in seen if noted.calls]
    parts = []
    for stream, layers, noted in seen:
        with stream.scope():
            parts.append(aligned(noted, calls, layers).unsqueeze(0))
    with home.scope():
        update_running(master, calls, gather(parts, [stream for stream, *_ in seen], home))


@torch.no_grad()
def copy_buffers(
    places: Sequence[tuple[int, str]],
    sources: Sequence[nn.Module],
    targets: Sequence[nn.Module],
    source: DeviceStream,
    target: DeviceStream,
) -> None:
    """Copy the buffers at `places` from one replica's modules to another's. Call it between barriers."""
    new, old = [], []
    for index, name in places:
        value, held = (
            torch_internals.own_buffers(sources[index])[name],
            torch_internals.own_buffers(targets[index])[name],
        )
        if value is held or value is None:
            continue
        if held is not None and held.shape == value.shape and held.layout == value.layout == torch.strided:
            new.append(value)
            old.append(held.data)  # a graph that has yet to run backward may have saved it
        else:
            setattr(targets[index], name, *copies([value], source, target))
    with target.scope():
        copy_into(old, new, source, target)
