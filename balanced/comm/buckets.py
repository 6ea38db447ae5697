"""Gradient and weight buckets between all devices at once, so that every link is busy in both directions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, by_size, wait_for
from balanced.comm.flat import merged
from balanced.core.devices import DeviceStream, side_stream
from balanced.utils import torch_internals

Apply = Callable[[list[Tensor], list[Tensor]], None]
ReadyEvents = dict[int, torch.cuda.Event]  # by layer group: where a backward pass has finished its gradients
Sides = Mapping[DeviceStream, tuple[DeviceStream, DeviceStream]]  # each device's streams to send and to receive on
# A PCIe link moves a smaller bucket faster than one host can launch those of all devices.
LEAST_BUCKET, _MOST_BUCKET = 32 * 2**20, 64 * 2**20
_SLACK = 128  # bytes: parts are aligned, so a device may own a little more than its even share
_MOST_DIRECT = 32  # copies between two devices. More cost the host less when packed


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
    direct: bool = False  # its one tensor is copied straight into its place

    @property
    def apart(self) -> bool:
        return self.source.apart_from(self.target)

    @property
    def packed(self) -> bool:
        """Whether the source must first gather the contents."""
        return len(self.contents) > 1 or not self.contents[0].is_contiguous()

    @property
    def nbytes(self) -> int:
        return sum(content.nbytes for content in self.contents)


class BucketSender:
    """Makes buckets and their `Delivery`. Each device sends on a second stream and receives on a third.

    torch orders a copy between GPUs against the current stream of both, so on one stream for both directions every
    copy would wait for the one before.
    """

    def __init__(self, streams: Sequence[DeviceStream], weights: int) -> None:
        self._count, self._limit = len(streams), bucket_bytes(weights, len(streams))
        needed = any(stream.apart_from(streams[0]) for stream in streams)
        self._sides = {stream: (side_stream(stream), side_stream(stream)) for stream in streams if needed}
        self.staging = 2 * self._limit if needed else 0
        self._memory: WeakValueDictionary[DeviceStream, Tensor] = WeakValueDictionary()

    def buckets(
        self, source: DeviceStream, target: DeviceStream, contents: list[Tensor], places: list[Tensor], layers: int = 0
    ) -> Iterator[Bucket]:
        """Group `contents`, and the `places` that they go to, by dtype and, between GPUs, by size."""
        if apart := source.apart_from(target):
            contents, places = self._cut(contents, places)
        for group in by_size(contents, self._limit) if apart else by_dtype(contents):
            yield Bucket(source, target, layers, [contents[i] for i in group], [places[i] for i in group])

    def buckets_to_copy(
        self, source: DeviceStream, target: DeviceStream, contents: list[Tensor], places: list[Tensor]
    ) -> Iterator[Bucket]:
        """`buckets` whose contents replace their places. Weights in flat buffers come to a few direct copies."""
        runs, others = merged(contents, places)
        if len(runs) <= _MOST_DIRECT:
            yield from (Bucket(source, target, 0, [content], [place], direct=True) for content, place in runs)
            contents, places = [contents[i] for i in others], [places[i] for i in others]
        yield from self.buckets(source, target, contents, places)

    def _cut(self, contents: list[Tensor], places: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Tensors above the limit in flat parts, unless they are not contiguous."""
        sent: list[Tensor] = []
        filled: list[Tensor] = []
        for content, place in zip(contents, places, strict=True):
            large = content.nbytes > self._limit and content.is_contiguous() and place.is_contiguous()
            for parts, tensor in (sent, content), (filled, place):
                parts += tensor.view(-1).split(self._limit // tensor.itemsize) if large else [tensor]
        return sent, filled

    def delivery(self, apply: Apply, buckets: Iterable[Bucket], *, by_source: bool) -> "Delivery":
        """Last layers go first. In round k each device sends to the k-th after it, so none waits."""
        ordered = sorted(buckets, key=lambda b: (-b.layer_group, (b.target.index - b.source.index) % self._count))
        return Delivery(apply, ordered, self._sides, self._memory_of, by_source)

    def _memory_of(self, side: DeviceStream, size: int) -> Tensor:
        """Staging memory, which deliveries share: they all use it on the same stream."""
        if (memory := self._memory.get(side)) is None or len(memory) < size:
            with side.scope():
                memory = self._memory[side] = torch.empty(size, dtype=torch.uint8, device=side.device)
        return memory


class _Staged(NamedTuple):
    """A bucket's contents as one vector, and the views of it that are shaped like them. None if there is no need."""

    vector: Tensor
    parts: list[Tensor] | None


class _Transfer(NamedTuple):
    """A bucket that crosses a link, with the streams and the memory on both sides."""

    bucket: Bucket
    sender: DeviceStream
    receiver: DeviceStream
    leaving: _Staged
    arriving: _Staged


class Delivery:
    """Does `apply(places, contents)` for each bucket. It holds the staging memory, and can be run again and again.

    On shared hardware the target applies a bucket, or with `by_source` the source, and the caller must order the two.
    """

    def __init__(
        self,
        apply: Apply,
        buckets: Sequence[Bucket],
        sides: Sides,
        memory_of: Callable[[DeviceStream, int], Tensor],
        by_source: bool,
    ) -> None:
        self._apply, self._sides = apply, sides
        self._near = [(b.source if by_source else b.target, b) for b in buckets if not b.apart]
        far = [(b, sides[b.source][0], sides[b.target][1]) for b in buckets if b.apart]
        sizes: dict[DeviceStream, int] = {}
        for bucket, sender, receiver in far:
            for side in () if bucket.direct else (sender, receiver) if bucket.packed else (receiver,):
                sizes[side] = max(sizes.get(side, 0), bucket.nbytes)
        self._staging = {side: memory_of(side, size) for side, size in sizes.items()}
        transfers = (self._transfer(*each) for each in far)
        self._far = [(group, list(own)) for group, own in groupby(transfers, lambda each: each.bucket.layer_group)]

    def _transfer(self, bucket: Bucket, sender: DeviceStream, receiver: DeviceStream) -> _Transfer:
        def staged(side: DeviceStream) -> _Staged:
            vector = self._staging[side][: bucket.nbytes].view(bucket.contents[0].dtype)
            return _Staged(vector, list(torch_internals.unflatten(vector, bucket.contents)))

        (content, *_), (place, *_) = bucket.contents, bucket.places
        if bucket.direct:
            return _Transfer(bucket, sender, receiver, _Staged(content, None), _Staged(place, None))
        leaving = staged(sender) if bucket.packed else _Staged(content.view(-1), None)
        return _Transfer(bucket, sender, receiver, leaving, staged(receiver))

    def run(self, ready: Mapping[DeviceStream, ReadyEvents]) -> None:
        """Send each bucket after its `ready` events, or else after its devices' work."""
        if self._far:
            with ExitStack() as stack:
                for stream in self._sides:  # these put back the streams that `_send` leaves current
                    stack.enter_context(stream.scope())
                for layer_group, transfers in self._far:
                    for stream, sides in self._sides.items():
                        if stream.cuda is not None:
                            event = ready.get(stream, {}).get(layer_group) or stream.cuda.record_event()
                            for side in sides:
                                wait_for(side, stream, event)
                    for transfer in transfers:
                        self._send(*transfer)
            for stream, sides in self._sides.items():
                for side in sides:
                    wait_for(stream, side)
        for stream, bucket in self._near:
            with stream.scope():
                self._apply(bucket.places, bucket.contents)

    def _send(
        self, bucket: Bucket, sender: DeviceStream, receiver: DeviceStream, leaving: _Staged, arriving: _Staged
    ) -> None:
        # Between two cards, torch makes each of the streams wait for the other.
        waits = sender.device == receiver.device and arriving.parts is not None
        _make_current(receiver, sender)
        if leaving.parts is not None:
            torch_internals.copy_all(leaving.parts, bucket.contents)
        if waits:
            wait_for(sender, receiver)  # which may still read the last bucket from this memory
        carry(leaving.vector, arriving.vector)
        if waits:
            wait_for(receiver, sender)
        if arriving.parts is not None:
            _make_current(receiver)
            self._apply(bucket.places, arriving.parts)


def carry(packed: Tensor, arrived: Tensor) -> None:
    """The one copy that crosses a link."""
    arrived.copy_(packed, non_blocking=arrived.is_cuda)


def _make_current(*streams: DeviceStream) -> None:
    for stream in streams:
        if stream.cuda is not None:
            torch_internals.set_stream(stream.cuda)
