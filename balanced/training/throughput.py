"""Speed and memory of a run, measured so that neither disturbs the other."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from balanced.comm.world import World
from balanced.core.batch import Samples
from balanced.core.devices import synchronize
from balanced.memory.meters import Meter, card_figures, imbalance
from balanced.utils import pytree

_WARM_UP_STEPS = 3  # allocations, graph capture and the graph's check
MIB = 2**20


class Timestamp(NamedTuple):
    """A moment on the host's clock, and the samples that were queued by then but are not yet counted."""

    time: float
    samples: int


class RunMeters:
    """A run's throughput and peak memory. Steps that are slowed by measuring or warming up are counted apart."""

    def __init__(self, meter: Meter, devices: Sequence[torch.device], world: World, separate: bool) -> None:
        """`devices` are this process's. With `separate` GPUs the cards' own figures mean something too."""
        self.meter, self._devices, self._world, self._separate = meter, devices, world, separate
        self.peaks: list[int] = []
        self._largest = {True: -1, False: -1}
        self._steps = self._samples = 0
        self._since, self._behind = time.perf_counter(), False
        self._steady, self._slow, self._recent = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]  # samples and seconds
        self._slowed = False

    @property
    def _usual(self) -> list[list[float]]:
        """Where ordinary steps are counted."""
        return [self._slow] if self._slowed else [self._steady, self._recent]

    def _lap(self, *totals: list[float]) -> None:
        synchronize(self._devices)
        self._count(self.now(), totals)

    def _settle(self) -> None:
        self._lap(*self._usual if self._samples else [])

    def _count(self, stamp: Timestamp, totals: Iterable[list[float]]) -> None:
        for total in totals:
            total[0] += stamp.samples
            total[1] += stamp.time - self._since
        self._since, self._samples = stamp.time, self._samples - stamp.samples

    def now(self) -> Timestamp:
        """A timestamp for `reached`."""
        return Timestamp(time.perf_counter(), self._samples)

    def reached(self, stamp: Timestamp, just_now: bool) -> None:
        """Count the steps queued by `stamp`. The devices finished them `just_now`, or else had kept up."""
        caught_up, self._behind = self._behind and not just_now, just_now  # at some time between the stamp and now
        if stamp.samples and stamp.time > self._since and not caught_up:
            self._count(stamp._replace(time=time.perf_counter()) if just_now else stamp, self._usual)

    def _is_largest(self, batch: Any, training: bool) -> bool:
        size = sum(tensor.numel() for tensor in pytree.tensors(batch.ready if isinstance(batch, Samples) else batch))
        largest, self._largest[training] = size > self._largest[training], max(size, self._largest[training])
        return largest

    @contextmanager
    def training(self, batch: Any, size: int) -> Iterator[None]:
        """Around a step. A sampled meter watches the first, then ever fewer, and any batch larger than all before."""
        self._steps += 1
        watched = self.meter.sampled and (self._is_largest(batch, True) or self._steps.bit_count() == 1)
        if watched or self._steps <= _WARM_UP_STEPS:
            self._settle()
            with self.meter.watch():
                yield
            self._samples = size
            self._lap(self._slow)
        else:
            compilations = self._world.compilations
            yield
            self._samples += size
            if self._world.compilations != compilations:  # for a new shape, or as the first step that was not watched
                self._lap(self._slow)

    @contextmanager
    def evaluating(self, batch: Any) -> Iterator[None]:
        """Around a validation batch. A sampled meter watches it if it is the largest so far."""
        if self.meter.sampled and self._is_largest(batch, False):
            with self.meter.watch():
                yield
        else:
            yield

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Around work that is no training. It waits for the devices at both ends."""
        self._settle()
        yield
        self._lap()

    @contextmanager
    def slowed(self) -> Iterator[None]:
        """The steps inside count like those of the warm-up."""
        self._settle()
        self._slowed = True
        yield
        self._settle()
        self._slowed = False

    @property
    def steady(self) -> bool:
        """Whether any step after the warm-up has been timed."""
        return self._steady[0] > 0

    def speed(self) -> float | None:
        """Samples per second, loading included. Slow steps, as in the warm-up, count only if there were no others."""
        samples, seconds = self._steady if self.steady else self._slow
        return samples / seconds if samples else None

    def scalars(self) -> dict[str, float]:
        """The speed since the last call and the memory peaks, by TensorBoard tag. Every rank must call it."""
        cards = [card_figures(device) for device in self._devices] if self._separate else []
        ranks = self._world.gather((self.meter.peaks(), cards))
        measured = [peak for peaks, _ in ranks for peak in peaks]
        self.peaks = [max(pair) for pair in zip(measured, self.peaks or measured, strict=True)]
        (samples, seconds), self._recent = self._recent, [0.0, 0.0]
        scalars = {"memory/imbalance": imbalance(self.peaks)}
        if speed := samples / seconds if samples else self.speed():
            scalars["speed/samples_per_s"] = speed
        scalars |= {f"memory/peak_mib/device{i}": peak / MIB for i, peak in enumerate(self.peaks)}
        for i, card in enumerate(card for _, cards in ranks for card in cards):
            scalars |= {f"memory/{name}_mib/device{i}": size / MIB for name, size in card.items()}
        return scalars
