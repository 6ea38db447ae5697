"""One sample order and one random stream, both functions of the seed and the step alone.

That makes strategies comparable step by step, and lets a run resume on other devices.
"""

import hashlib
import logging
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from balanced import tree
from balanced.errors import RunError

Collate = Callable[[list[Any]], Any]
OwnRows = Callable[[int], Sequence[slice]]  # which rows of a batch of this size a process loads


def mix(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_step(seed: int, step: int, rank: int, gpus: Iterable[torch.device]) -> None:
    """Every rank and every GPU gets a stream of its own, so that no two share a dropout mask."""
    seed_host(mix(seed, "step", step, rank))
    for gpu in gpus:
        # Through a second handle: seeding the generator itself makes cuDNN rebuild its dropout state.
        torch.cuda.default_generators[gpu.index].graphsafe_get_state().manual_seed(mix(seed, step, rank, gpu.index))


@dataclass(frozen=True)
class Order:
    samples: int
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def batches(self, start: int, stop: int) -> Iterator[tuple[int, list[int]]]:
        """Each step from `start` to before `stop`, with the indices of its samples."""
        indices = None
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if indices is None or position == 0:
                generator = torch.Generator().manual_seed(mix(self.seed, "epoch", epoch))
                indices = (
                    torch.randperm(self.samples, generator=generator) if self.shuffle else torch.arange(self.samples)
                )
            yield step, indices[position * self.batch_size : (position + 1) * self.batch_size].tolist()


@dataclass(frozen=True)
class Source:
    """A dataset, and how its samples become a batch."""

    dataset: Any
    collate: Collate
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int]) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        return self.join(many(list(indices)) if many else self.samples(indices))

    def samples(self, indices: Sequence[int]) -> list[Any]:
        return [self.dataset[i] for i in indices]

    def join(self, samples: Any) -> Any:
        return tree.map_tensors(self._cast, self.collate(samples))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class _Batches(Dataset[tuple[Any, int]]):
    source: Source

    def __getitem__(self, request: tuple[int, int, list[int]]) -> tuple[Any, int]:
        seed, size, indices = request
        seed_host(seed)  # random augmentation then depends neither on the worker nor on a resume
        try:
            return self.source.batch(indices) if indices else None, size
        except (ValueError, OSError) as error:  # a bad file. Returned, as a worker would bury it in its traceback
            return _Unreadable(str(error), "".join(traceback.format_exception(error))), size


class _Unreadable(NamedTuple):
    message: str
    traceback: str


@dataclass(frozen=True)
class _Checked:
    loader: Iterable[tuple[Any, int]]

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for batch, size in self.loader:
            if isinstance(batch, _Unreadable):
                logging.getLogger("balanced").debug("%s", batch.traceback)
                raise RunError(f"A batch cannot be loaded: {batch.message.rstrip('.')}. The log has the traceback.")
            yield batch, size


def _as_is(value: Any) -> Any:
    return value


def _leave_signals_to_the_run(worker: int) -> None:
    """A terminal or a scheduler signals every process, and the run needs its loaders until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def obey_only_the_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                pass
            os._exit(0)

        threading.Thread(target=obey_only_the_parent, daemon=True).start()


@dataclass(frozen=True)
class _Requests:
    order: Order
    steps: range
    rank: int
    own_rows: OwnRows

    def __iter__(self) -> Iterator[tuple[int, int, list[int]]]:
        for step, indices in self.order.batches(self.steps.start, self.steps.stop):
            own = [index for rows in self.own_rows(len(indices)) for index in indices[rows]]
            yield mix(self.order.seed, "data", step, self.rank), len(indices), own


@dataclass(frozen=True)
class _InProcess:
    """A DataLoader with no workers, less its own cost: a tenth of the host's time in a replayed step."""

    batches: _Batches
    requests: _Requests
    pin: bool

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for batch, size in map(self.batches.__getitem__, self.requests):
            yield tree.map_tensors(_pinned, batch) if self.pin else batch, size


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def make_loader(
    source: Source, order: Order, steps: range, rank: int, own_rows: OwnRows, workers: int, pin: bool
) -> Iterable[tuple[Any, int]]:
    """This process's rows of each step's batch (None if it has none), with the size of the whole batch."""
    batches, requests = _Batches(source), _Requests(order, steps, rank, own_rows)
    if not workers:
        return _Checked(_InProcess(batches, requests, pin))
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        collate_fn=_as_is,
        num_workers=workers,
        pin_memory=pin,
        persistent_workers=True,
        worker_init_fn=_leave_signals_to_the_run,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return _Checked(loader)
