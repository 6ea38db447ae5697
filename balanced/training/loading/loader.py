"""Loading each step's batch, in this process or in workers."""

import logging
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from balanced.comm.world import World
from balanced.core.batch import Span
from balanced.core.split import Splitter, spans
from balanced.launch import signals
from balanced.training.loading.packed import Packed
from balanced.training.loading.source import Failure, Shards, Source, WithLists, listed
from balanced.utils import pytree
from balanced.utils.errors import SampleError
from balanced.utils.seeding import mix

PREFETCH = 2  # batches for each worker
_PER_SHARE = (
    "%s: each share is collated from its own samples, not cut from the collation of the whole batch. "
    "Padding, and whatever else the collate function takes from several samples, follows the share."
)
log = logging.getLogger("balanced")


class Batching(Protocol):
    """What says which samples each step has."""

    @property
    def seed(self) -> int: ...

    def batches(self, start: int, stop: int) -> Iterator[tuple[int, list[int] | Packed]]:
        """Each step from `start` to before `stop`, with its samples' indices or, from a stream, the samples."""


class _Request(NamedTuple):
    """The samples that this rank loads for one step."""

    seed: int
    size: int  # of the whole batch
    indices: list[int]  # of this rank's samples
    spans: list[Span]  # the shards to collate, should the batch have no row per sample
    samples: Packed | None  # of a stream


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """A dataset whose items are whole batches, indexed by `_Request`."""

    source: Source
    reading: Tensor | None = None  # in shared memory: each worker's process id, and the sample that it is reading

    def __getitem__(self, request: _Request) -> Any:
        source = self.source.over(request.samples)
        try:
            return source.load(request.indices, request.seed, request.spans) if request.indices else None
        except SampleError as error:
            return Failure.of(error)


def _identity(value: Any) -> Any:
    return value


def _start_worker(worker: int) -> None:
    batches: Any = get_worker_info().dataset  # type: ignore[union-attr]
    slot = batches.reading[worker].numpy()
    slot[0] = os.getpid()
    batches.source.state.on_sample = lambda index: slot.__setitem__(1, index)
    signals.init_loader_worker()


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor


@dataclass(frozen=True)
class _Sampler:
    """A sampler that starts `requests` anew for each pass."""

    requests: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.requests()


class Loader:
    """An iterable of this rank's part of each step's batch (None if it has none), with the whole batch's size."""

    def __init__(
        self, source: Source, order: Batching, steps: range, world: World, splitter: Splitter, workers: int, pin: bool
    ) -> None:
        self._source, self._order, self._steps, self._pin = source, order, steps, pin
        self._world, self._splitter, self._workers = world, splitter, workers
        self._pending: deque[_Request] = deque()  # asked for and not yet handed over
        self._served = 0
        self._failure: Failure | None = None  # of a stream or a sampler; raised after the batches before it
        self._plans: dict[int, tuple[list[slice], list[Span]]] = {}
        self._cuts: dict[int, list[Span]] = {}  # by batch size: how the strategy cut the last such batch
        self._batches = _Batches(source, torch.full((workers, 2), -1).share_memory_() if workers else None)
        self._data_loader: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        self._pending.clear()
        self._served, self._failure = 0, None
        for batch in self._from_workers() if self._workers else self._in_process():
            request, self._served = self._pending.popleft(), self._served + 1
            if isinstance(batch, Failure):
                raise batch.error()
            if not self._source.state.logged and self._is_per_share(batch):
                self._source.state.logged = True
                log.info(_PER_SHARE, self._source.name)
            if isinstance(batch, WithLists):
                batch = batch.as_samples(len(request.indices))
            elif isinstance(batch, Shards):
                batch = self._source.over(request.samples).deferred(request.indices, request.seed, batch.ready)
                batch = replace(batch, asked=self._cuts.setdefault(request.size, []))
            yield batch, request.size
        if self._failure:
            raise self._failure.error()

    def _is_per_share(self, batch: Any) -> bool:
        by_rank = self._world.size > 1 and self._source.collate is not default_collate
        return by_rank or (isinstance(batch, Shards) and len(batch.ready) > 1)

    def close(self) -> None:
        """End the workers. Left to the garbage collector, they would live on and then take torch 5 s each to end."""
        self._data_loader = None

    def _requests(self) -> Iterator[_Request]:
        try:
            for step, chosen in self._order.batches(self._steps.start, self._steps.stop):
                self._pending.append(request := self._request(step, chosen))
                yield request
        except SampleError as error:
            self._failure = Failure.of(error)

    def _request(self, step: int, chosen: list[int] | Packed) -> _Request:
        indices, samples = (list(chosen.positions), chosen) if isinstance(chosen, Packed) else (chosen, None)
        world, size = self._world, len(indices)
        own, shards = self._plan(size)
        indices = indices if world.size == 1 else [index for rows in own for index in indices[rows]]
        seed = mix(self._order.seed, "data", step, world.rank)
        return _Request(seed, size, indices, self._spans(size, shards), samples)

    def _spans(self, size: int, planned: list[Span]) -> list[Span]:
        """The shards to collate: as the strategy last cut, since an OOM retry or dp may depart from the plan."""
        cuts = self._cuts.get(size)
        return list(cuts) if cuts and sum(stop - start for start, stop in cuts) == planned[-1][1] else planned

    def _plan(self, size: int) -> tuple[Sequence[slice], list[Span]]:
        """This rank's rows of a batch, and the shards among them."""
        if size not in self._plans:
            micro_batches, world = self._splitter.for_batch(size).rows(size), self._world
            own = [rows for micro in micro_batches for rows in (micro if world.size == 1 else [micro[world.rank]])]
            shards = spans([rows.stop - rows.start for rows in own if rows.stop > rows.start])
            self._plans[size] = own, [(rows.start, rows.stop) for rows in shards]
        return self._plans[size]

    def _in_process(self) -> Iterator[Any]:
        """A DataLoader with no workers, less its own cost: a tenth of the host's time in a replayed step."""
        for request in self._requests():
            batch = self._batches[request]
            yield pytree.map_tensors(_pinned, batch) if self._pin else batch

    def _from_workers(self) -> Iterator[Any]:
        if self._data_loader is None:
            self._data_loader = DataLoader(
                self._batches,
                batch_size=None,
                sampler=_Sampler(self._requests),
                collate_fn=_identity,
                num_workers=self._workers,
                pin_memory=self._pin,
                prefetch_factor=PREFETCH,
                persistent_workers=True,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),  # or it would draw from the global one
            )
        # torch's handler raises as a worker dies, in the middle of a step. Without it, the next wait does.
        with signals.keeping_sigchld():
            batches = iter(self._data_loader)
        try:
            yield from batches
        except (RuntimeError, OSError, EOFError):  # which of them depends on where the death is noticed
            time.sleep(0.2)  # its pipes close before it is seen to have ended
            if error := self._dead_worker_error():
                raise error from None
            raise

    def _dead_worker_error(self) -> SampleError | None:
        assert self._batches.reading is not None
        slots, alive = self._batches.reading.tolist(), {child.pid for child in multiprocessing.active_children()}
        if not (dead := [(worker, index) for worker, (pid, index) in enumerate(slots) if pid > 0 and pid not in alive]):
            return None
        read = [index for _, index in dead if index >= 0]
        # Requests go to the workers in turn.
        first = self._served % self._workers
        waiting = [r for i, r in enumerate(self._pending) if any((first + i) % self._workers == w for w, _ in dead)]
        what = listed(read or (waiting or self._pending)[0].indices)
        return SampleError(
            f"{self._source.name}: a loader worker died while it had {what}. If the host ran out of memory, lower "
            "trainer.workers; if the sample crashes its decoder, mend it or return another in its place."
        )
