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
from balanced.core.devices import CPU, Lane
from balanced.replication.rng import Dice, thrown
from balanced.replication.sync_batchnorm.functional import Reduce
from balanced.replication.thread_safety import Permit, SharedLock, guard_torch
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import pulse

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
        self._streams = torch_internals.side_streams()  # a copy from a GPU waits only for the current stream there

    @contextmanager
    def worn(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._cache))
            stack.enter_context(torch_internals.dispatching(self._dispatch))
            for stream in self._streams:
                stack.callback(torch_internals.switch_stream(stream))
            yield


def _hardware(lane: Lane) -> torch.device:
    return lane.device if lane.device.type == "cuda" else CPU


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


class Seat:
    """A job's place in a round."""

    def __init__(self, lane: Lane, dice: Dice, table: "_Table") -> None:
        self.lane, self.dice, self._table = lane, dice, table
        self._permit = Permit(dice, table.running)

    def _sit(self) -> None:
        self._table.await_turn(self.lane)
        self._permit.acquire()
        pulse.working[self.lane.index] = str(self.lane)

    def _stand(self) -> None:
        pulse.working.pop(self.lane.index, None)
        self._permit.release()
        self._table.hand_over(self.lane)

    def run(self, job: Callable[["Seat"], T]) -> T:
        self._table.arrive(self.lane)
        self._sit()
        try:
            with self.lane.scope():
                return job(self)
        finally:
            self._stand()

    def meet(self, key: Hashable, offer: Offer, settle: Callable[[dict[Lane, Offer]], Sequence[T]]) -> T:
        """Wait for the other jobs. The last to come runs `settle`, which turns all offers into a result for each."""
        while (result := self._table.meet(self.lane, key, offer, settle)) is None:
            self._stand()
            self._sit()
        return result

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        """Wait for the other jobs, and get `reduce` of all their tensors, stacked."""

        def settle(come: dict[Lane, tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
            offers, places = zip(*come.values(), strict=True)
            pool(offers, places, list(come), reduce)
            return places

        return self.meet(key, (tensor, torch.empty_like(tensor)), settle)


class _Table:
    """Where the jobs of one round take turns and meet. A job that has ended is no longer waited for.

    Waking a thread is slow, so one is woken only when it has both a reason to go on and the turn.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lock = threading.Lock()
        self._present = list(lanes)
        self._queues = {_hardware(lane): deque[Lane]() for lane in lanes}  # the first of each has the turn
        self.running = SharedLock() if len(self._queues) > 1 else None
        self._bells = {lane: threading.Lock() for lane in lanes}  # released to wake that lane
        for bell in self._bells.values():
            bell.acquire()
        self._waiting: dict[Lane, tuple[Hashable, Any]] = {}
        self._results: dict[Lane, Any] = {}
        self.abandoned = False

    def _line_up(self, lane: Lane) -> None:
        queue = self._queues[_hardware(lane)]
        queue.append(lane)
        if len(queue) == 1:
            self._bells[lane].release()

    def _dismiss(self) -> None:
        for lane in self._waiting:
            self._line_up(lane)
        self._waiting.clear()

    def arrive(self, lane: Lane) -> None:
        with self._lock:
            self._line_up(lane)

    def await_turn(self, lane: Lane) -> None:
        self._bells[lane].acquire()

    def hand_over(self, lane: Lane) -> None:
        with self._lock:
            queue = self._queues[_hardware(lane)]
            queue.popleft()
            if queue:
                self._bells[queue[0]].release()

    def leave(self, lane: Lane) -> None:
        with self._lock:
            self._present.remove(lane)
            if len(self._waiting) == len(self._present):  # they offer again, and now one of them is the last
                self._dismiss()

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
            self._results.clear()
            self._dismiss()

    def meet(
        self, lane: Lane, key: Hashable, offer: Offer, settle: Callable[[dict[Lane, Offer]], Sequence[T]]
    ) -> T | None:
        """The result for `lane`. On None it must hand over, and is lined up when it is time to ask again."""
        with self._lock:
            if self.abandoned:
                raise _AbandonedError
            if lane not in self._results:
                if len(self._waiting) + 1 < len(self._present):
                    self._waiting[lane] = key, offer
                    return None
                come = self._waiting | {lane: (key, offer)}
                keys = [come[each][0] for each in self._present]
                if len(set(keys)) > 1:
                    raise RunError(DIFFERENT_PATHS.format(f" ({', '.join(map(str, keys))})"))
                results = settle({each: come[each][1] for each in self._present})
                self._results.update(zip(self._present, results, strict=True))
                self._dismiss()
            result: T = self._results.pop(lane)
            return result


class Crew:
    """The threads and random streams of a device list."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices):
            torch.cuda.init()
        self._dice = [Dice(device) for device in devices]
        self._draws_on_cpu = False  # whether a replica on a GPU has, as LayerDrop does
        self._tried: set[Hashable] = set()  # the kinds of pass that have been watched for that
        # A lane keeps its thread: cuBLAS holds a workspace for each pair of thread and stream.
        self._threads = [ThreadPoolExecutor(1, f"balanced-device{i}", _bind, (d,)) for i, d in enumerate(devices)]
        self._has_met = False
        self._busy = threading.Lock()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def seeded(self, lanes: Iterable[Lane]) -> AbstractContextManager[None]:
        """New random streams for one pass of `lanes`."""
        return thrown([self._dice[lane.index] for lane in lanes])

    @contextmanager
    def _seeded_for_jobs(self, lanes: Sequence[Lane], kind: Hashable, parallel: bool) -> Iterator[None]:
        """Replicas on GPUs get CPU streams in the first pass of a `kind`, and from then on if they use them."""
        dice = [self._dice[lane.index] for lane in lanes]
        on_gpus = [die for die in dice if die.on_gpu] if len(dice) > 1 else []
        on_cpu = bool(on_gpus) and (self._draws_on_cpu or kind not in self._tried)
        if parallel:
            guard_torch(cpu_generator=on_cpu or len(on_gpus) < len(dice))
        with thrown(dice, on_cpu):
            before = torch.get_rng_state() if on_gpus and not self._draws_on_cpu else None
            yield
            if before is not None:
                self._tried.add(kind)
                self._draws_on_cpu = any(map(Dice.used_cpu, on_gpus)) or not before.equal(torch.get_rng_state())

    def run(
        self,
        job: Callable[[Seat], T],
        shares: Mapping[Lane, int],
        *,
        meet: bool = False,
        inline: bool = False,
        training: bool = True,
    ) -> list[T]:
        """Run `job` on each lane of `shares`. With `meet` the jobs may `exchange`.

        `inline` uses no thread, unless the jobs have needed theirs before.
        """
        lanes = list(shares)
        table, hardware = _Table(lanes), dict.fromkeys(map(_hardware, lanes))
        results: dict[Lane, T] = {}
        errors: list[BaseException] = []

        def work(shift: Sequence[Lane]) -> None:
            for lane in shift:
                try:
                    if not table.abandoned:
                        results[lane] = Seat(lane, self._dice[lane.index], table).run(job)
                except _AbandonedError:
                    pass
                except BaseException as error:
                    _blame(error, f"on {lane}, with a share of {shares[lane]} of {sum(shares.values())} rows")
                    errors.append(error)
                    table.abandon()
                table.leave(lane)

        with self._busy, self._seeded_for_jobs(lanes, (training, torch.is_grad_enabled()), len(hardware) > 1):
            self._has_met |= meet
            if self._has_met:
                self._in_threads(work, [[lane] for lane in lanes], table)
            elif inline or len(hardware) == 1:
                work(sorted(lanes, key=lambda lane: lane.stream is None))  # GPUs first: they run on meanwhile
            else:
                self._in_threads(work, [[lane for lane in lanes if _hardware(lane) == h] for h in hardware], table)
            if errors:
                results.clear()
                del errors[1:]
                raise errors.pop()
        return [results.pop(lane) for lane in lanes]

    def _in_threads(self, work: Callable[[Sequence[Lane]], None], shifts: list[list[Lane]], table: _Table) -> None:
        modes = _Modes()

        def dressed(shift: Sequence[Lane]) -> None:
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
