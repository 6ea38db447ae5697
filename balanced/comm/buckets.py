"""Many tensors between many lanes at once, so that every link between GPUs is busy in both directions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from balanced.comm.copy import buckets, by_dtype
from balanced.core.devices import Lane, side_lane
from balanced.utils import torch_internals

Apply = Callable[[list[Tensor], list[Tensor]], None]
Marks = dict[int, torch.cuda.Event]  # by band: the point in a lane's work from which it leaves that band alone
LEAST_PARCEL, _MOST = 8 * 2**20, 64 * 2**20
_SLACK = 128  # bytes: parts are aligned, so a device may own a little more than its even share


def parcel_bytes(weights: int, devices: int) -> int:
    """Each parcel costs the host the same, and a device holds two: one that leaves and one that arrives."""
    return min(max(weights // 8, LEAST_PARCEL), _MOST, weights // devices + _SLACK)


@dataclass(frozen=True)
class Parcel:
    source: Lane
    target: Lane
    band: int
    contents: list[Tensor]
    places: list[Tensor]
    sizes: list[int] | None = None  # given if all of them are flat, which makes packing cheaper


class Post:
    """Each lane sends on a second stream and receives on a third, beside its own work.

    torch orders a copy between GPUs against the current stream of both, so on one stream for both directions every
    copy would wait for the one before.
    """

    def __init__(self, lanes: Sequence[Lane], weights: int) -> None:
        self._count, self._limit = len(lanes), parcel_bytes(weights, len(lanes))
        needed = any(lane.apart_from(lanes[0]) for lane in lanes)
        self._sides = {lane: (side_lane(lane), side_lane(lane)) for lane in lanes if needed}
        self.staging = 2 * self._limit if needed else 0

    def parcels(
        self, source: Lane, target: Lane, contents: list[Tensor], places: list[Tensor], band: int = 0
    ) -> Iterator[Parcel]:
        apart = source.apart_from(target)
        if apart:
            contents, places = self._cut(contents, places)
        for group in buckets(contents, self._limit) if apart else by_dtype(contents):
            sent, filled = [contents[i] for i in group], [places[i] for i in group]
            if apart and all(map(Tensor.is_contiguous, sent + filled)):
                sent, filled = ([tensor.view(-1) for tensor in each] for each in (sent, filled))
                yield Parcel(source, target, band, sent, filled, list(map(Tensor.numel, sent)))
            else:
                yield Parcel(source, target, band, sent, filled)

    def _cut(self, contents: list[Tensor], places: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Tensors above the limit in flat parts, unless they are not contiguous."""
        sent: list[Tensor] = []
        filled: list[Tensor] = []
        for content, place in zip(contents, places, strict=True):
            large = content.nbytes > self._limit and content.is_contiguous() and place.is_contiguous()
            for parts, tensor in (sent, content), (filled, place):
                parts += tensor.view(-1).split(self._limit // tensor.itemsize) if large else [tensor]
        return sent, filled

    def in_rounds(self, parcels: Iterable[Parcel]) -> list[Parcel]:
        """The last band first. In round k every lane sends to the k-th after it: no two use one link the same way."""
        return sorted(parcels, key=lambda p: (-p.band, (p.target.index - p.source.index) % self._count))

    def deliver(self, apply: Apply, parcels: Sequence[Parcel], marks: Mapping[Lane, Marks], *, by_source: bool) -> None:
        """`apply(places, contents)` for each parcel, after its band's marks, or else after all the work of its lanes.

        On shared hardware the target does that, or with `by_source` the source, and the caller must order the two.
        """
        for band, own in groupby((p for p in parcels if p.source.apart_from(p.target)), lambda p: p.band):
            for lane, sides in self._sides.items():
                for side in sides:
                    _wait(side, lane, marks.get(lane, {}).get(band))
            for parcel in own:
                self._send(apply, parcel)
        for lane, sides in self._sides.items():
            for side in sides:
                _wait(lane, side)
        for parcel in parcels:
            if not parcel.source.apart_from(parcel.target):
                with (parcel.source if by_source else parcel.target).scope():
                    apply(parcel.places, parcel.contents)

    def _send(self, apply: Apply, parcel: Parcel) -> None:
        (sender, _), (_, receiver) = self._sides[parcel.source], self._sides[parcel.target]
        contents, sizes = parcel.contents, parcel.sizes
        with receiver.scope():
            size = sum(sizes or map(Tensor.numel, contents))
            arrived = torch.empty(size, dtype=contents[0].dtype, device=receiver.device)
            with sender.scope():
                packed = torch.cat(contents) if sizes and len(sizes) > 1 else torch_internals.flatten(contents)
                # The receiver may still read the last parcel from this memory. Between two cards torch waits anyway.
                _wait(sender, receiver)
                carry(packed, arrived)
            _wait(receiver, sender)
            parts = arrived.split_with_sizes(sizes) if sizes else torch_internals.unflatten(arrived, contents)
            apply(parcel.places, list(parts))


def carry(packed: Tensor, arrived: Tensor) -> None:
    """The one copy that crosses a link."""
    arrived.copy_(packed, non_blocking=arrived.is_cuda)


def _wait(lane: Lane, other: Lane, mark: torch.cuda.Event | None = None) -> None:
    if lane.stream is not None and other.stream is not None:
        lane.stream.wait_event(mark or other.stream.record_event())
