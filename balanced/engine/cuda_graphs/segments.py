"""A pass as a series of CUDA graphs, cut at each of SyncBatchNorm's all-reduces. A pass with none is one graph.

The all-reduces stay outside the graphs, so that they can cross between GPUs.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.comm.collectives import Reduce, all_gather_into
from balanced.core.devices import DeviceStream
from balanced.replication.sync_batchnorm.functional import Exchange
from balanced.utils import torch_internals

T = TypeVar("T")
_thread = threading.local()


@dataclass
class SyncPoint:
    """An all-reduce between graphs. One writes `local`; the next reduces `gathered`, a row for each device."""

    key: Hashable
    local: Tensor
    reduce: Reduce
    gathered: Tensor

    def set_result(self, result: Tensor) -> None:
        """Fill `gathered` so that it reduces to `result`."""
        self.gathered.copy_(_padded(result.unsqueeze(0), len(self.gathered) - 1))


class _Joined(NamedTuple):
    """Two graphs with no sync point between them."""

    first: Any
    second: Any

    def replay(self) -> None:
        self.first.replay()
        self.second.replay()


def halve() -> bool:
    """Mark the place at which a replay may stop and later go on: see `SegmentedGraph.halves`. False in eager passes."""
    if mark := getattr(_thread, "halve", None):
        mark()
    return mark is not None


class SegmentedGraph:
    """The graphs of one replica's pass, and the sync points between them."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self.graphs: list[Any] = []
        self.sync_points: list[SyncPoint] = []
        self.halves: list[SegmentedGraph] = []  # before and after `halve`, if the pass called it

    @property
    def keys(self) -> tuple[Hashable, ...]:
        return tuple(point.key for point in self.sync_points)

    def capture(self, run: Callable[[Exchange], T], memory: Any, device: torch.device) -> T:
        """Capture `run`. Nothing is computed meanwhile, so a replica needs no other for it."""

        def begin() -> None:
            self.graphs.append(torch.cuda.CUDAGraph())
            stack.enter_context(torch_internals.capturing(self.graphs[-1], memory, device))

        def cut(key: Hashable, local: Tensor, reduce: Reduce) -> Tensor:
            stack.close()
            gathered = local.new_empty(self._devices, *local.shape)  # outside the pool, where no replay overwrites it
            self.sync_points.append(SyncPoint(key, local.detach(), reduce, gathered))
            begin()
            return reduce(gathered)

        def mark() -> None:
            stack.close()
            marks.append(len(self.sync_points))
            begin()

        marks: list[int] = []
        _thread.halve = mark
        try:
            with ExitStack() as stack:
                begin()
                result = run(cut)
        finally:
            _thread.halve = None
        if marks:
            self._halve(*marks)
        return result

    def _halve(self, at: int) -> None:
        first, second = self.halves = [SegmentedGraph(self._devices) for _ in range(2)]
        first.graphs, first.sync_points = self.graphs[: at + 1], self.sync_points[:at]
        second.graphs, second.sync_points = self.graphs[at + 1 :], self.sync_points[at:]
        self.graphs[at : at + 2] = [_Joined(*self.graphs[at : at + 2])]

    def replay(self, exchange: Exchange | None) -> None:
        """Replay the pass. Without `exchange`, each sync point keeps the result that it has."""
        for graph, point in zip(self.graphs, self.sync_points, strict=False):
            graph.replay()
            if exchange:
                point.set_result(exchange(point.key, point.local, point.reduce))
        self.graphs[-1].replay()


def replay_together(passes: Mapping[DeviceStream, SegmentedGraph], start: Callable[[DeviceStream], None]) -> None:
    """Replay passes with the same keys, from one thread and with no wait on the host. `start` loads one's inputs."""
    streams, keys = list(passes), next(iter(passes.values())).keys
    for position in range(len(keys) + 1):
        for stream, segments in passes.items():
            with stream.scope():
                if position == 0:
                    start(stream)
                segments.graphs[position].replay()
        if position < len(keys):
            _all_gather(streams, [segments.sync_points[position] for segments in passes.values()])


def _all_gather(streams: Sequence[DeviceStream], sync_points: Sequence[SyncPoint]) -> None:
    all_gather_into([point.local for point in sync_points], [point.gathered for point in sync_points], streams)


def _padded(stacked: Tensor, rows: int) -> Tensor:
    """Rows of zeros change neither a sum nor pooled moments."""
    return F.pad(stacked, [0, 0] * (stacked.dim() - 1) + [0, rows]) if rows else stacked
