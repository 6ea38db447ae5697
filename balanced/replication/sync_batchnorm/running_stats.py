"""BatchNorm's running statistics, updated after the passes from the moments of all replicas."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from balanced.comm.collectives import gather
from balanced.core.devices import DeviceStream
from balanced.replication.sync_batchnorm.layers import Call, PassMoments
from balanced.replication.sync_batchnorm.moments import pooled, wide_dtype
from balanced.utils import torch_internals
from balanced.utils.torch_internals import BatchNorm

Seen = tuple[DeviceStream, Sequence[BatchNorm], PassMoments]  # a replica's stream and layers, and one of its passes


def aligned(own: PassMoments, calls: Sequence[Call], layers: Sequence[BatchNorm]) -> Tensor:
    """`own.stacked` laid out for `calls`, with a count of zero for those that this replica did not make."""
    if own.stacked is not None and own.calls == tuple(calls):
        return own.stacked
    like = layers[calls[0][1]].running_mean
    assert like is not None
    parts = {call: like.new_zeros(3, layers[call[1]].num_features) for call in calls}
    if own.stacked is not None:
        parts.update(zip(own.calls, own.stacked.split([parts[c].size(1) for c in own.calls], 1), strict=True))
    return torch.cat(list(parts.values()), 1).to(wide_dtype(like))


@torch.no_grad()
def update_running(layers: Sequence[BatchNorm], calls: Sequence[Call], moments: Tensor) -> None:
    """Move the running statistics as one device would have. `moments` is [replicas, 3, channels of `calls`]."""
    count, mean, variance = pooled(moments)
    unbiased = variance * count / (count - 1).clamp(min=1)
    widths = [layers[index].num_features for _, index in calls]
    placed = zip(calls, zip(mean.split(widths), unbiased.split(widths), strict=True), strict=True)
    for _, group in groupby(placed, key=lambda entry: entry[0][0]):  # no layer occurs twice in a group
        entries: list[tuple[Any, tuple[Tensor, Tensor]]] = [(layers[index], new) for (_, index), new in group]
        torch_internals.add_all([layer.num_batches_tracked for layer, _ in entries], 1)
        rates = [1 / int(m.num_batches_tracked) if m.momentum is None else m.momentum for m, _ in entries]
        for row, name in enumerate(("running_mean", "running_var")):
            running = [getattr(layer, name) for layer, _ in entries]
            ends = [new[row].to(old.dtype) for old, (_, new) in zip(running, entries, strict=True)]
            torch_internals.lerp_all(running, ends, rates)


def pool_running(master: Sequence[BatchNorm], home: DeviceStream, seen: Sequence[Seen]) -> None:
    """Update the master's running statistics from one pass of each replica."""
    calls = sorted({call for *_, own in seen for call in own.calls})
    if not calls:
        return
    seen = [(stream, layers, own) for stream, layers, own in seen if own.calls]
    parts = []
    for stream, layers, own in seen:
        with stream.scope():
            parts.append(aligned(own, calls, layers).unsqueeze(0))
    with home.scope():
        update_running(master, calls, gather(parts, [stream for stream, *_ in seen], home))
