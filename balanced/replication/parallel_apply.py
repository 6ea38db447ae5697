"""Running one job per lane, and letting the jobs meet on the way.

Lanes on different GPUs run in threads of their own. Lanes that share hardware take turns: threads
would only fight there for the interpreter and for the one default generator.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from balanced.comm.collectives import pool
from balanced.core.devices import CPU, DeviceStream
from balanced.replication.rng import ReplicaRng, seeding
from balanced.replication.sync_batchnorm.functional import Reduce
from balanced.replication.thread_safety import Permit, SharedLock, guard_torch
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat

T = TypeVar("T")
Offer = TypeVar("Offer")

DIFFERENT_PATHS = (
    "The replicas reached different BatchNorm layers{}, so whole-batch statistics cannot be taken. "
    "The model branches on its data: use batchnorm=local."
)


class _AbandonedError(BaseException):
    """Unwinds a job that waits for one that has failed."""


class _Modes:
    """The thread-local settings of the caller, to be put on in a worker thread."""

    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._casts = {k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)}
        self._cache = torch.is_autocast_cache_enabled()
        self._dispatch = torch_internals.dispatch_modes()
        self._cuda_streams = torch_internals.side_streams()  # a copy from a GPU waits only for the current stream there

    @contextmanager
    def worn(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._cache))
            stack.enter_context(torch_internals.dispatching(self._dispatch))
            for cuda_stream in self._cuda_streams:
                stack.callback(torch_internals.switch_stream(cuda_stream))
            yield


def _hardware(stream: DeviceStream) -> torch.device:
    return stream.device if stream.device.type == "cuda" else CPU


def _bind(device: torch.device) -> None:
    """A new thread has no CUDA context until it makes a runtime call, and cuBLAS would warn of that."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.current_stream(device).query()


def _blame(error: BaseException, where: str) -> None:
    """Say where `error` happened, keeping its type so that callers can still catch it."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} [{where}]",)
    elif hasattr(error, "add_note"):
        error.add_note(f"[{where}]")


class ReplicaContext:
    """A job's place in a round."""

    def __init__(self, stream: DeviceStream, rng: ReplicaRng, table: "Rendezvous") -> None:
        self.stream, self.rng, self._table = stream, rng, table
        self._permit = Permit(rng, table.running)

    def _sit(self) -> None:
        self._table.await_turn(self.stream)
        self._permit.acquire()
        heartbeat.working[self.stream.index] = str(self.stream)

    def _stand(self) -> None:
        heartbeat.working.pop(self.stream.index, None)
        self._permit.release()
        self._table.hand_over(self.stream)

    def run(self, job: Callable[["ReplicaContext"], T]) -> T:
        self._table.arrive(self.stream)
        self._sit()
        try:
            with self.stream.scope():
                return job(self)
        finally:
            self._stand()

    def meet(self, key: Hashable, offer: Offer, settle: Callable[[dict[DeviceStream, Offer]], Sequence[T]]) -> T:
        """Wait for the other jobs. The last to come runs `settle`, which turns all offers into a result for each."""
        while (result := self._table.meet(self.stream, key, offer, settle)) is None:
            self._stand()
            self._sit()
        return result

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        """Wait for the other jobs, and get `reduce` of all their tensors, stacked."""

        def settle(come: dict[DeviceStream, tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
            offers, places = zip(*come.values(), strict=True)
            pool(offers, places, list(come), reduce)
            return places

        return self.meet(key, (tensor, torch.empty_like(tensor)), settle)


class Rendezvous:
    """Where the jobs of one round take turns and meet. A job that has ended is no longer waited for.

    Waking a thread is slow, so one is woken only when it has both a reason to go on and the turn.
    """

    def __init__(self, streams: Sequence[DeviceStream]) -> None:
        self._lock = threading.Lock()
        self._present = list(streams)
        self._queues = {
            _hardware(stream): deque[DeviceStream]() for stream in streams
        }  # the first of each has the turn
        self.running = SharedLock() if len(self._queues) > 1 else None
        self._bells = {stream: threading.Lock() for stream in streams}  # released to wake that lane
        for bell in self._bells.values():
            bell.acquire()
        self._waiting: dict[DeviceStream, tuple[Hashable, Any]] = {}
        self._results: dict[DeviceStream, Any] = {}
        self.abandoned = False

    def _line_up(self, stream: DeviceStream) -> None:
        queue = self._queues[_hardware(stream)]
        queue.append(stream)
        if len(queue) == 1:
            self._bells[stream].release()

    def _dismiss(self) -> None:
        for stream in self._waiting:
            self._line_up(stream)
        self._waiting.clear()

    def arrive(self, stream: DeviceStream) -> None:
        with self._lock:
            self._line_up(stream)

    def await_turn(self, stream: DeviceStream) -> None:
        self._bells[stream].acquire()

    def hand_over(self, stream: DeviceStream) -> None:
        with self._lock:
            queue = self._queues[_hardware(stream)]
            queue.popleft()
            if queue:
                self._bells[queue[0]].release()

    def leave(self, stream: DeviceStream) -> None:
        with self._lock:
            self._present.remove(stream)
            if len(self._waiting) == len(self._present):  # they offer again, and now one of them is the last
                self._dismiss()

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
            self._results.clear()
            self._dismiss()

    def meet(
        self,
        stream: DeviceStream,
        key: Hashable,
        offer: Offer,
        settle: Callable[[dict[DeviceStream, Offer]], Sequence[T]],
    ) -> T | None:
        """The result for `lane`. On None it must hand over, and is lined up when it is time to ask again."""
        with self._lock:
            if self.abandoned:
                raise _AbandonedError
            if stream not in self._results:
                if len(self._waiting) + 1 < len(self._present):
                    self._waiting[stream] = key, offer
                    return None
                come = self._waiting | {stream: (key, offer)}
                keys = [come[each][0] for each in self._present]
                if len(set(keys)) > 1:
                    raise RunError(DIFFERENT_PATHS.format(f" ({', '.join(map(str, keys))})"))
                results = settle({each: come[each][1] for each in self._present})
                self._results.update(zip(self._present, results, strict=True))
                self._dismiss()
            result: T = self._results.pop(stream)
            return result


class ReplicaThreads:
    """The threads and random streams of a device list."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices):
            torch.cuda.init()
        self._rng = [ReplicaRng(device) for device in devices]
        self._draws_on_cpu = False  # whether a replica on a GPU has, as LayerDrop does
        self._tried: set[Hashable] = set()  # the kinds of pass that have been watched for that
        # A lane keeps its thread: cuBLAS holds a workspace for each pair of thread and stream.
        self._threads = [ThreadPoolExecutor(1, f"balanced-device{i}", _bind, (d,)) for i, d in enumerate(devices)]
        self._has_met = False
        self._busy = threading.Lock()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def seeded(self, streams: Iterable[DeviceStream]) -> AbstractContextManager[None]:
        """New random streams for one pass of `lanes`."""
        return seeding([self._rng[stream.index] for stream in streams])

    @contextmanager
    def _seeded_for_jobs(self, streams: Sequence[DeviceStream], kind: Hashable, parallel: bool) -> Iterator[None]:
        """Replicas on GPUs get CPU streams in the first pass of a `kind`, and from then on if they use them."""
        rng = [self._rng[stream.index] for stream in streams]
        on_gpus = [each for each in rng if each.on_gpu] if len(rng) > 1 else []
        on_cpu = bool(on_gpus) and (self._draws_on_cpu or kind not in self._tried)
        if parallel:
            guard_torch(cpu_generator=on_cpu or len(on_gpus) < len(rng))
        with seeding(rng, on_cpu):
            before = torch.get_rng_state() if on_gpus and not self._draws_on_cpu else None
            yield
            if before is not None:
                self._tried.add(kind)
                self._draws_on_cpu = any(map(ReplicaRng.used_cpu, on_gpus)) or not before.equal(torch.get_rng_state())

    def run(
        self,
        job: Callable[[ReplicaContext], T],
        shares: Mapping[DeviceStream, int],
        *,
        meet: bool = False,
        inline: bool = False,
        training: bool = True,
    ) -> list[T]:
        """Run `job` on each lane of `shares`. With `meet` the jobs may `exchange`.

        `inline` uses no thread, unless the jobs have needed theirs before.
        """
        streams = list(shares)
        table, hardware = Rendezvous(streams), dict.fromkeys(map(_hardware, streams))
        results: dict[DeviceStream, T] = {}
        errors: list[BaseException] = []

        def work(shift: Sequence[DeviceStream]) -> None:
            for stream in shift:
                try:
                    if not table.abandoned:
                        results[stream] = ReplicaContext(stream, self._rng[stream.index], table).run(job)
                except _AbandonedError:
                    pass
                except BaseException as error:
                    _blame(error, f"on {stream}, with a share of {shares[stream]} of {sum(shares.values())} rows")
                    errors.append(error)
                    table.abandon()
                table.leave(stream)

        with self._busy, self._seeded_for_jobs(streams, (training, torch.is_grad_enabled()), len(hardware) > 1):
            self._has_met |= meet
            if self._has_met:
                self._in_threads(work, [[stream] for stream in streams], table)
            elif inline or len(hardware) == 1:
                work(sorted(streams, key=lambda stream: stream.cuda is None))  # GPUs first: they run on meanwhile
            else:
                self._in_threads(
                    work, [[stream for stream in streams if _hardware(stream) == h] for h in hardware], table
                )
            if errors:
                results.clear()
                del errors[1:]
                raise errors.pop()
        return [results.pop(stream) for stream in streams]

    def _in_threads(
        self, work: Callable[[Sequence[DeviceStream]], None], shifts: list[list[DeviceStream]], table: Rendezvous
    ) -> None:
        modes = _Modes()

        def dressed(shift: Sequence[DeviceStream]) -> None:
            with modes.worn():
                work(shift)

        futures: list[Future[Any]] = []
        try:
            futures.extend(self._threads[shift[0].index].submit(dressed, shift) for shift in shifts)
            wait(futures)  # one wake-up, not one for each
            for future in futures:
                future.result()
        except BaseException:  # Ctrl-C
            table.abandon()
            wait(futures)
            raise
