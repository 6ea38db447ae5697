"""Reading an iterable dataset, a whole batch at a time. Nothing here knows of ranks, splits or workers."""

import pickle
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from balanced.training.loading.packed import Head, Packed, pack
from balanced.training.loading.source import sample_error
from balanced.utils.errors import SampleError
from balanced.utils.seeding import mix, seed_host

_END = object()


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is read by iterating over it."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexed)


class Place(NamedTuple):
    """Where a batch starts."""

    epoch: int = 0
    position: int = 0  # the samples of this epoch that come before it
    state: bytes | None = None  # the pickle of the stream's own `state_dict()` there


class StreamBatch(NamedTuple):
    """The samples of one step."""

    place: Place
    samples: Packed
    ends_epoch: bool = False


Reading = Generator[StreamBatch, None, None]


@dataclass(frozen=True)
class Stream:
    """An iterable dataset. Each reading builds its own, so that none disturbs another."""

    make: Callable[[], Any]
    name: str
    batch_size: int
    seed: int
    resumable: bool = False  # each batch comes with the stream's state

    def read(self, start: Place, epochs: int | None) -> Reading:
        """The batches from `start` on, until `epochs` are complete. There are none if its state leads to the end."""
        dataset = self.make()
        for epoch in count(start.epoch) if epochs is None else range(start.epoch, epochs):
            place = start if epoch == start.epoch else Place(epoch)
            found = yield from self._epoch(dataset, place)
            if not found and epoch == start.epoch:
                return
            # A generator gives its samples once, and so does a stream that never resets its position.
            if not found and not (yield from self._epoch(dataset := self.make(), place)):
                raise SampleError(f"{self.name} gave no sample in epoch {epoch + 1}: set trainer.epochs={epoch}.")
            if place.state is not None and hasattr(dataset, "set_epoch"):
                dataset = self.make()  # some releases of Hugging Face's datasets apply a loaded state to every epoch

    def head(self, dataset: Any, wanted: int, most_bytes: float | None = None) -> Head:
        """The first samples of a newly built `dataset`. They end before a bad one, which the loader will name."""
        pickles, size = list[bytes](), 0
        for _, batch, error in self._batches(dataset, Place(), with_states=False):
            pickles, size = pickles + batch, size + sum(map(len, batch))
            if error and not pickles:
                raise error
            if len(pickles) >= wanted or (most_bytes is not None and size > most_bytes):
                break
        return Head(pickles, dataset)

    def _epoch(self, dataset: Any, start: Place) -> Generator[StreamBatch, None, bool]:
        """Each batch comes once the next has been read, which tells whether it is the last. False if there is none."""
        held = None
        for place, pickles, error in self._batches(dataset, start, self.resumable):
            if held:
                yield held
            if error:
                raise error
            held = StreamBatch(place, Packed(pickles, place.position))
        if held:
            yield held._replace(ends_epoch=True)
        return held is not None

    def _batches(
        self, dataset: Any, start: Place, with_states: bool
    ) -> Iterator[tuple[Place, list[bytes], SampleError | None]]:
        """The rest of an epoch. The last batch may have been cut short by an error."""
        (epoch, position, state), samples = start, None
        has_epochs = hasattr(dataset, "set_epoch")
        with_states &= hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        while True:
            pickles = list[bytes]()
            try:
                seed_host(mix(self.seed, self.name, epoch, position))
                if samples is None and has_epochs:
                    dataset.set_epoch(epoch)
                if samples is None and state is not None:
                    dataset.load_state_dict(pickle.loads(state))
                elif with_states and (position or (epoch and not has_epochs)):  # any other place needs no state
                    state = pack(dataset.state_dict())
                samples = iter(dataset) if samples is None else samples
                for _ in range(self.batch_size):
                    if (sample := next(samples, _END)) is _END:
                        break
                    pickles.append(pack(sample))
            except (Exception, SystemExit) as cause:
                error = sample_error(self.name, [position + len(pickles)], "loaded", cause)
                error.__cause__ = cause
                yield Place(epoch, position), pickles, error
                return
            if pickles:
                yield Place(epoch, position, state), pickles, None
            if len(pickles) < self.batch_size:
                return
            position += self.batch_size
