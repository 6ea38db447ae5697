"""What replicas in threads of their own must not do at once, because torch keeps its state for the whole process.

- Compiling patches `nn.Module.__call__`, and a CUDA graph's capture forbids host waits: both run `exclusively`.
- A forward pass that draws from the CPU's generator holds it, and so does a recomputation, which rewinds it.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from balanced.replication.rng import ReplicaRng
from balanced.utils import torch_internals

_thread = threading.local()
_recomputing = threading.RLock()  # for autograd's threads, which run the wrapper's backward pass


class SharedLock:
    """A readers-writer lock."""

    def __init__(self) -> None:
        self._changed, self._holders, self._exclusive = threading.Condition(), 0, False

    def acquire(self, exclusive: bool) -> None:
        with self._changed:
            while self._exclusive or (exclusive and self._holders):
                self._changed.wait()
            self._holders, self._exclusive = self._holders + 1, exclusive

    def release(self) -> None:
        with self._changed:
            self._holders, self._exclusive = self._holders - 1, False
            self._changed.notify_all()


class Permit:
    """A replica's leave to run, with its generators in place. `running` is None if no other runs at the same time."""

    def __init__(self, rng: ReplicaRng, running: SharedLock | None) -> None:
        self.rng, self._running, self.exclusive = rng, running, False

    def acquire(self, exclusive: bool = False) -> None:
        if self._running:
            self._running.acquire(exclusive)
            self.exclusive, _thread.permit = exclusive, self
        self.rng.take()

    def release(self) -> None:
        self.rng.put_back()
        if self._running:
            _thread.permit = None
            self._running.release()


def _permit() -> Permit | None:
    return getattr(_thread, "permit", None)


@contextmanager
def exclusively() -> Iterator[None]:
    """Wait until each other replica has ended or is waiting, and keep it so. Do not meet the others inside."""
    if (permit := _permit()) is None or permit.exclusive:
        yield
        return
    permit.release()
    permit.acquire(exclusive=True)
    try:
        yield
    finally:
        permit.release()
        permit.acquire()


def sharing_cpu_generator() -> AbstractContextManager[None]:
    """Around a backward pass, so that only the forward passes of a model that draws on the CPU take turns."""
    return permit.rng.holding_cpu(False) if (permit := _permit()) else nullcontext()


def _rewinding() -> AbstractContextManager[Any]:
    if permit := _permit():
        return permit.rng.holding_cpu(True)
    return _recomputing if torch_internals.in_backward() else nullcontext()


def guard_torch(cpu_generator: bool) -> None:
    """Call it before replicas run at the same time. `cpu_generator` says whether any of them may draw from that."""
    torch_internals.around_compilations(exclusively)
    if cpu_generator:
        torch_internals.around_rng_forks(_rewinding)
