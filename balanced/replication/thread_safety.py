"""torch's state under threads: what a worker must copy from its caller, and what replicas must not do at once.

- Compiling patches `nn.Module.__call__`, and a CUDA graph's capture forbids host waits: both run `exclusively`.
- A forward pass that draws from the CPU's generator holds it, and so does a recomputation, which rewinds it.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from balanced.replication.rng import ReplicaRng
from balanced.utils import torch_internals

_thread = threading.local()
_recomputing = threading.RLock()  # for autograd's threads, which run the wrapper's backward pass


class ThreadLocals:
    """The caller's grad mode, autocast, dispatch modes and CUDA streams, which a worker thread does not inherit."""

    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._casts = {k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)}
        self._cache = torch.is_autocast_cache_enabled()
        self._dispatch = torch_internals.dispatch_modes()
        self._cuda_streams = torch_internals.side_streams()  # a copy from a GPU waits only for the current stream there

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._cache))
            stack.enter_context(torch_internals.dispatching(self._dispatch))
            for cuda_stream in self._cuda_streams:
                stack.callback(torch_internals.switch_stream(cuda_stream))
            yield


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
    """What a replica holds while it runs: its generators, and `running` unless no other runs at the same time."""

    def __init__(self, rng: ReplicaRng, running: SharedLock | None) -> None:
        self.rng, self._running, self.exclusive = rng, running, False

    def acquire(self, exclusive: bool = False) -> None:
        if self._running:
            self._running.acquire(exclusive)
            self.exclusive, _thread.permit = exclusive, self
        _thread.is_replica = True
        self.rng.install()

    def release(self) -> None:
        self.rng.uninstall()
        _thread.is_replica = False
        if self._running:
            _thread.permit = None
            self._running.release()


def _permit() -> Permit | None:
    return getattr(_thread, "permit", None)


@contextmanager
def exclusively() -> Iterator[None]:
    """Wait until each other replica has ended or is waiting, and keep it so. Run no collective inside."""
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
    """Release the CPU's generator for a backward pass, so that only forward passes that draw from it take turns."""
    return permit.rng.holding_cpu(False) if (permit := _permit()) else nullcontext()


def _rewinding() -> AbstractContextManager[Any]:
    if permit := _permit():
        return permit.rng.holding_cpu(True)
    # A replica that takes turns runs alone, and would keep the lock while it waits for the next in a collective.
    takes_turns = getattr(_thread, "is_replica", False)
    return _recomputing if torch_internals.in_backward() and not takes_turns else nullcontext()


def guard_torch(cpu_generator: bool) -> None:
    """Prepare torch for replicas that run at once. `cpu_generator` says whether any of them may draw from that."""
    torch_internals.around_compilations(exclusively)
    if cpu_generator:
        torch_internals.around_rng_forks(_rewinding)
