"""Many tensors between many lanes at once, so that every link between GPUs is busy in both directions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, by_size
from balanced.core.devices import DeviceStream, side_stream
from balanced.utils import torch_internals

Apply = Callable[[list[Tensor], list[Tensor]], None]
ReadyEvents = dict[int, torch.cuda.Event]  # by band: the point in a lane's work from which it leaves that band alone
LEAST_BUCKET, _MOST = 8 * 2**20, 64 * 2**20
_SLACK = 128  # bytes: parts are aligned, so a device may own a little more than its even share


def bucket_bytes(weights: int, devices: int) -> int:
    """Each parcel costs the host the same, and a device holds two: one that leaves and one that arrives."""
    return min(max(weights // 8, LEAST_BUCKET), _MOST, weights // devices + _SLACK)


@dataclass(frozen=True)
class Bucket:
    source: DeviceStream
    target: DeviceStream
    layer_group: int
    contents: list[Tensor]
    places: list[Tensor]
    sizes: list[int] | None = None  # given if all of them are flat, which makes packing cheaper


class BucketSender:
    """Each lane sends on a second stream and receives on a third, beside its own work.

    torch orders a copy between GPUs against the current stream of both, so on one stream for both directions every
    copy would wait for the one before.
    """

    def __init__(self, streams: Sequence[DeviceStream], weights: int) -> None:
        self._count, self._limit = len(streams), bucket_bytes(weights, len(streams))
        needed = any(stream.apart_from(streams[0]) for stream in streams)
        self._sides = {stream: (side_stream(stream), side_stream(stream)) for stream in streams if needed}
        self.staging = 2 * self._limit if needed else 0

    def buckets(
        self,
        source: DeviceStream,
        target: DeviceStream,
        contents: list[Tensor],
        places: list[Tensor],
        layer_group: int = 0,
    ) -> Iterator[Bucket]:
        apart = source.apart_from(target)
        if apart:
            contents, places = self._cut(contents, places)
        for group in by_size(contents, self._limit) if apart else by_dtype(contents):
            sent, filled = [contents[i] for i in group], [places[i] for i in group]
            if apart and all(map(Tensor.is_contiguous, sent + filled)):
                sent, filled = ([tensor.view(-1) for tensor in each] for each in (sent, filled))
                yield Bucket(source, target, layer_group, sent, filled, list(map(Tensor.numel, sent)))
            else:
                yield Bucket(source, target, layer_group, sent, filled)

    def _cut(self, contents: list[Tensor], places: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Tensors above the limit in flat parts, unless they are not contiguous."""
        sent: list[Tensor] = []
        filled: list[Tensor] = []
        for content, place in zip(contents, places, strict=True):
            large = content.nbytes > self._limit and content.is_contiguous() and place.is_contiguous()
            for parts, tensor in (sent, content), (filled, place):
                parts += tensor.view(-1).split(self._limit // tensor.itemsize) if large else [tensor]
        return sent, filled

    def in_rounds(self, buckets: Iterable[Bucket]) -> list[Bucket]:
        """The last band first. In round k every lane sends to the k-th after it: no two use one link the same way."""
        return sorted(buckets, key=lambda p: (-p.layer_group, (p.target.index - p.source.index) % self._count))

    def deliver(
        self, apply: Apply, buckets: Sequence[Bucket], marks: Mapping[DeviceStream, ReadyEvents], *, by_source: bool
    ) -> None:
        """`apply(places, contents)` for each parcel, after its band's marks, or else after all the work of its lanes.

        On shared hardware the target does that, or with `by_source` the source, and the caller must order the two.
        """
        for layer_group, own in groupby((p for p in buckets if p.source.apart_from(p.target)), lambda p: p.layer_group):
            for stream, sides in self._sides.items():
                for side in sides:
                    _wait(side, stream, marks.get(stream, {}).get(layer_group))
            for bucket in own:
                self._send(apply, bucket)
        for stream, sides in self._sides.items():
            for side in sides:
                _wait(stream, side)
        for bucket in buckets:
            if not bucket.source.apart_from(bucket.target):
                with (bucket.source if by_source else bucket.target).scope():
                    apply(bucket.places, bucket.contents)

    def _send(self, apply: Apply, bucket: Bucket) -> None:
        (sender, _), (_, receiver) = self._sides[bucket.source], self._sides[bucket.target]
        contents, sizes = bucket.contents, bucket.sizes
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
            apply(bucket.places, list(parts))


def carry(packed: Tensor, arrived: Tensor) -> None:
    """The one copy that crosses a link."""
    arrived.copy_(packed, non_blocking=arrived.is_cuda)


def _wait(stream: DeviceStream, other: DeviceStream, mark: torch.cuda.Event | None = None) -> None:
    if stream.cuda is not None and other.cuda is not None:
        stream.cuda.wait_event(mark or other.cuda.record_event())
