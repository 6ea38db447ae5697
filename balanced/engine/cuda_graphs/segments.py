"""A pass as a chain of CUDA graphs, cut wherever the replicas meet. A pass with no meeting is one graph.

The meetings stay outside the graphs, so that they can cross between GPUs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.comm.collectives import pool
from balanced.core.devices import DeviceStream
from balanced.replication.sync_batchnorm.functional import Exchange, Reduce
from balanced.utils import torch_internals

T = TypeVar("T")


@dataclass
class SyncPoint:
    """One graph leaves its `offer`. The next reduces the `inbox`, a row for each device, which spares the host that."""

    key: Hashable
    offer: Tensor
    reduce: Reduce
    inbox: Tensor

    def settle(self, result: Tensor) -> None:
        """For a result that is reduced already."""
        self.inbox.copy_(_padded(result.unsqueeze(0), len(self.inbox) - 1))


class SegmentedGraph:
    def __init__(self, devices: int) -> None:
        self._devices = devices
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.meetings: list[SyncPoint] = []

    @property
    def keys(self) -> tuple[Hashable, ...]:
        return tuple(meeting.key for meeting in self.meetings)

    def capture(self, run: Callable[[Exchange], T], memory: Any, device: torch.device) -> T:
        """Nothing is computed meanwhile, so a replica needs no other for it."""

        def begin() -> None:
            self.graphs.append(torch.cuda.CUDAGraph())
            stack.enter_context(torch_internals.capturing(self.graphs[-1], memory, device))

        def cut(key: Hashable, offer: Tensor, reduce: Reduce) -> Tensor:
            stack.close()
            inbox = offer.new_empty(self._devices, *offer.shape)  # outside the pool, where no replay overwrites it
            self.meetings.append(SyncPoint(key, offer.detach(), reduce, inbox))
            begin()
            return reduce(inbox)

        with ExitStack() as stack:
            begin()
            return run(cut)

    def replay(self, exchange: Exchange | None) -> None:
        """Without `exchange`, each meeting keeps the result that it has."""
        for graph, meeting in zip(self.graphs, self.meetings, strict=False):
            graph.replay()
            if exchange:
                meeting.settle(exchange(meeting.key, meeting.offer, meeting.reduce))
        self.graphs[-1].replay()


def replay_together(chains: Mapping[DeviceStream, SegmentedGraph], start: Callable[[DeviceStream], None]) -> None:
    """Chains with the same keys, from one thread and with no wait on the host. `start` readies a lane's inputs."""
    streams, keys = list(chains), next(iter(chains.values())).keys
    for position in range(len(keys) + 1):
        for stream, chain in chains.items():
            with stream.scope():
                if position == 0:
                    start(stream)
                chain.graphs[position].replay()
        if position < len(keys):
            _meet(streams, [chain.meetings[position] for chain in chains.values()])


def _meet(streams: Sequence[DeviceStream], meetings: Sequence[SyncPoint]) -> None:
    absent = len(meetings[0].inbox) - len(streams)
    offers, inboxes = [meeting.offer for meeting in meetings], [meeting.inbox for meeting in meetings]
    pool(offers, inboxes, streams, lambda stacked: _padded(stacked, absent))


def _padded(stacked: Tensor, rows: int) -> Tensor:
    """Rows of zeros change neither a sum nor pooled moments."""
    return F.pad(stacked, [0, 0] * (stacked.dim() - 1) + [0, rows]) if rows else stacked
