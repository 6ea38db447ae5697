"""Gradient and weight buckets between all devices at once, so that every link is busy in both directions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, by_size, send_packed
from balanced.core.devices import DeviceStream, side_stream

Apply = Callable[[list[Tensor], list[Tensor]], None]
ReadyEvents = dict[int, torch.cuda.Event]  # by layer group: where a backward pass has finished its gradients
LEAST_BUCKET, _MOST_BUCKET = 8 * 2**20, 64 * 2**20
_SLACK = 128  # bytes: parts are aligned, so a device may own a little more than its even share


def bucket_bytes(weights: int, devices: int) -> int:
    """The size limit of a bucket. Each costs the host the same, and a device holds two: one leaves, one arrives."""
    return min(max(weights // 8, LEAST_BUCKET), _MOST_BUCKET, weights // devices + _SLACK)


@dataclass(frozen=True)
class Bucket:
    """Tensors of one dtype that travel as one copy, and the `places` on the target that they go to."""

    source: DeviceStream
    target: DeviceStream
    layer_group: int
    contents: list[Tensor]
    places: list[Tensor]
    sizes: Sequence[int]  # given if all of them are flat, which makes packing cheaper


class BucketSender:
    """Sends buckets. Each device sends on a second stream and receives on a third, beside its own work.

    torch orders a copy between GPUs against the current stream of both, so on one stream for both directions every
    copy would wait for the one before.
    """

    def __init__(self, streams: Sequence[DeviceStream], weights: int) -> None:
        self._count, self._limit = len(streams), bucket_bytes(weights, len(streams))
        needed = any(stream.apart_from(streams[0]) for stream in streams)
        self._sides = {stream: (side_stream(stream), side_stream(stream)) for stream in streams if needed}
        self.staging = 2 * self._limit if needed else 0

    def buckets(
        self, source: DeviceStream, target: DeviceStream, contents: list[Tensor], places: list[Tensor], layers: int = 0
    ) -> Iterator[Bucket]:
        """Group `contents`, and the `places` that they go to, by dtype and, between GPUs, by size."""
        if apart := source.apart_from(target):
            contents, places = self._cut(contents, places)
        for group in by_size(contents, self._limit) if apart else by_dtype(contents):
            sent, filled = [contents[i] for i in group], [places[i] for i in group]
            if flat := apart and all(map(Tensor.is_contiguous, sent + filled)):
                sent, filled = ([tensor.view(-1) for tensor in each] for each in (sent, filled))
            yield Bucket(source, target, layers, sent, filled, list(map(Tensor.numel, sent)) if flat else ())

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
        """The order to send in: last layers first. In round k each device sends to the k-th after it, so none waits."""
        return sorted(buckets, key=lambda b: (-b.layer_group, (b.target.index - b.source.index) % self._count))

    def deliver(
        self, apply: Apply, buckets: Sequence[Bucket], ready: Mapping[DeviceStream, ReadyEvents], *, by_source: bool
    ) -> None:
        """`apply(places, contents)` for each bucket, after its `ready` events, or else after its devices' work.

        On shared hardware the target does that, or with `by_source` the source, and the caller must order the two.
        """
        for layer_group, own in groupby((b for b in buckets if b.source.apart_from(b.target)), lambda b: b.layer_group):
            for stream, sides in self._sides.items():
                for side in sides:
                    _wait(side, stream, ready.get(stream, {}).get(layer_group))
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

        def send(packed: Tensor) -> Tensor:
            # The receiver may still read the last bucket from this memory. Between two cards torch waits anyway.
            _wait(sender, receiver)
            carry(packed, arrived)
            return arrived

        with receiver.scope():
            size = sum(bucket.sizes or map(Tensor.numel, bucket.contents))
            arrived = torch.empty(size, dtype=bucket.contents[0].dtype, device=receiver.device)
            with sender.scope():
                parts = send_packed(bucket.contents, send, bucket.sizes)
            _wait(receiver, sender)
            apply(bucket.places, parts)


def carry(packed: Tensor, arrived: Tensor) -> None:
    """The one copy that crosses a link."""
    arrived.copy_(packed, non_blocking=arrived.is_cuda)


def _wait(stream: DeviceStream, other: DeviceStream, event: torch.cuda.Event | None = None) -> None:
    if stream.cuda is not None and other.cuda is not None:
        stream.cuda.wait_event(event or other.cuda.record_event())
