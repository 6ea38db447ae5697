"""Many tensors between many lanes at once, so that every link between GPUs is busy in both directions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from balanced import private
from balanced.devices import Lane, make_lanes
from balanced.transfer import buckets, by_dtype

Apply = Callable[[list[Tensor], list[Tensor]], None]
_LEAST, _MOST = 8 * 2**20, 64 * 2**20


def parcel_bytes(weights: int, devices: int) -> int:
    """Each parcel costs the host the same, and a device holds two: one that leaves and one that arrives."""
    return min(max(weights // 8, _LEAST), _MOST, -(-weights // devices))


@dataclass(frozen=True)
class Parcel:
    source: Lane
    target: Lane
    contents: list[Tensor]
    places: list[Tensor]
    sizes: list[int] | None = None  # given if all of them are flat, which makes packing cheaper


class Post:
    """Each lane sends on a second stream.

    torch orders a copy between GPUs against the current stream of both, so on the lanes' own streams every copy
    would wait for the one before.
    """

    def __init__(self, lanes: Sequence[Lane], weights: int) -> None:
        self._count, self._limit = len(lanes), parcel_bytes(weights, len(lanes))
        needed = any(lane.apart_from(lanes[0]) for lane in lanes)
        senders = make_lanes([lane.device for lane in lanes], own_streams=True) if needed else []
        self._senders = dict(zip(lanes, senders, strict=False))
        self.staging = 2 * self._limit if needed else 0

    def parcels(self, source: Lane, target: Lane, contents: list[Tensor], places: list[Tensor]) -> Iterator[Parcel]:
        apart = source.apart_from(target)
        for group in buckets(contents, self._limit) if apart else by_dtype(contents):
            sent, filled = [contents[i] for i in group], [places[i] for i in group]
            if apart and all(map(Tensor.is_contiguous, sent + filled)):
                sent, filled = ([tensor.view(-1) for tensor in each] for each in (sent, filled))
                yield Parcel(source, target, sent, filled, list(map(Tensor.numel, sent)))
            else:
                yield Parcel(source, target, sent, filled)

    def in_rounds(self, parcels: Iterable[Parcel]) -> list[Parcel]:
        """In round k every lane sends to the k-th after it: no two use one link the same way."""
        return sorted(parcels, key=lambda parcel: (parcel.target.index - parcel.source.index) % self._count)

    def deliver(self, apply: Apply, parcels: Sequence[Parcel], *, by_source: bool) -> None:
        """`apply(places, contents)` for each parcel.

        On shared hardware the target does that, or with `by_source` the source, and the caller must order the two.
        """
        for lane, sender in self._senders.items():
            _wait(sender, lane)
        for parcel in parcels:
            if parcel.source.apart_from(parcel.target):
                self._send(apply, parcel)
            else:
                with (parcel.source if by_source else parcel.target).scope():
                    apply(parcel.places, parcel.contents)
        for lane, sender in self._senders.items():
            _wait(lane, sender)

    def _send(self, apply: Apply, parcel: Parcel) -> None:
        sender, target, contents, sizes = self._senders[parcel.source], parcel.target, parcel.contents, parcel.sizes
        with target.scope():
            size = sum(sizes or map(Tensor.numel, contents))
            arrived = torch.empty(size, dtype=contents[0].dtype, device=target.device)
            with sender.scope():
                packed = torch.cat(contents) if sizes and len(sizes) > 1 else private.flatten(contents)
                _wait(sender, target)  # which may still be reading the last parcel from the same memory
                arrived.copy_(packed, non_blocking=target.device.type == "cuda")
            _wait(target, sender)
            parts = arrived.split_with_sizes(sizes) if sizes else private.unflatten(arrived, contents)
            apply(parcel.places, list(parts))


def _wait(lane: Lane, other: Lane) -> None:
    if lane.stream is not None and other.stream is not None:
        lane.stream.wait_stream(other.stream)
