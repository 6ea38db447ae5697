"""Running one job per lane, and letting the jobs meet on the way.

Lanes on different GPUs run in threads of their own. Lanes that share hardware take turns: threads
would only fight there for the interpreter and for the one default generator.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from balanced import private
from balanced.devices import CPU, Lane
from balanced.errors import RunError
from balanced.pulse import pulse
from balanced.replicas.dice import Dice, thrown
from balanced.transfer import all_reduce

T = TypeVar("T")
Reduce = Callable[[Tensor], Tensor]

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
        self._dispatch = private.dispatch_modes()

    @contextmanager
    def worn(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._cache))
            stack.enter_context(private.dispatching(self._dispatch))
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

    def __init__(self, lane: Lane, dice: Dice, turn: threading.Lock, table: "_Table") -> None:
        self.lane, self.dice, self._turn, self._table = lane, dice, turn, table

    def _sit(self) -> None:
        self._turn.acquire()
        self.dice.take()
        pulse.working[self.lane.index] = str(self.lane)

    def _stand(self) -> None:
        pulse.working.pop(self.lane.index, None)
        self.dice.put_back()
        self._turn.release()

    def run(self, job: Callable[["Seat"], T]) -> T:
        self._sit()
        try:
            with self.lane.scope():
                return job(self)
        finally:
            self._stand()

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        """Wait for the other jobs, and get `reduce` of all their tensors, stacked. It is differentiable."""
        self._stand()
        try:
            return self._table.meet(self.lane, key, tensor, reduce)
        finally:
            self._sit()


class _Table:
    """Where the jobs of one round meet. A job that has ended is no longer waited for."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._changed = threading.Condition()
        self._present = list(lanes)
        self._offers: dict[Lane, tuple[Hashable, Tensor]] = {}
        self._results: dict[Lane, Tensor] = {}
        self.abandoned = False

    def leave(self, lane: Lane) -> None:
        with self._changed:
            self._present.remove(lane)
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self.abandoned = True
            self._changed.notify_all()

    def meet(self, lane: Lane, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        with self._changed:
            self._offers[lane] = key, tensor
            if len(self._offers) == len(self._present):
                self._changed.notify_all()
            while lane not in self._results:
                if self.abandoned:
                    raise _AbandonedError
                # Always the first lane, so that the autograd graph does not depend on timing.
                if lane is self._present[0] and len(self._offers) == len(self._present):
                    self._settle(reduce)
                else:
                    self._changed.wait()
            return self._results.pop(lane)

    def _settle(self, reduce: Reduce) -> None:
        lanes = list(self._present)
        keys, parts = zip(*(self._offers.pop(lane) for lane in lanes), strict=True)
        if len(set(keys)) > 1:
            raise RunError(DIFFERENT_PATHS.format(f" ({', '.join(map(str, keys))})"))
        # This work belongs to no replica: keep it out of this thread's activation checkpointing.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            self._results.update(zip(lanes, all_reduce(parts, lanes, reduce), strict=True))
        self._changed.notify_all()


class Crew:
    """The threads and random streams of a device list."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices):
            torch.cuda.init()
        self._dice = [Dice(device) for device in devices]
        # A lane keeps its thread: cuBLAS holds a workspace for each pair of thread and stream.
        self._threads = [ThreadPoolExecutor(1, f"balanced-device{i}", _bind, (d,)) for i, d in enumerate(devices)]
        self._has_met = False
        self._busy = threading.Lock()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def run(
        self, job: Callable[[Seat], T], shares: Mapping[Lane, int], *, meet: bool = False, inline: bool = False
    ) -> list[T]:
        """Run `job` on each lane of `shares`. With `meet` the jobs may `exchange`; `inline` uses no thread."""
        lanes = list(shares)
        table, turns = _Table(lanes), {_hardware(lane): threading.Lock() for lane in lanes}
        results: dict[Lane, T] = {}
        errors: list[BaseException] = []

        def work(shift: Sequence[Lane]) -> None:
            for lane in shift:
                try:
                    if not table.abandoned:
                        results[lane] = Seat(lane, self._dice[lane.index], turns[_hardware(lane)], table).run(job)
                except _AbandonedError:
                    pass
                except BaseException as error:
                    _blame(error, f"on {lane}, with a share of {shares[lane]} of {sum(shares.values())} rows")
                    errors.append(error)
                    table.abandon()
                table.leave(lane)

        with self._busy, thrown([self._dice[lane.index] for lane in lanes]):
            self._has_met |= meet
            if self._has_met and not inline:
                self._in_threads(work, [[lane] for lane in lanes], table)
            elif inline or len(turns) == 1:
                work(sorted(lanes, key=lambda lane: lane.stream is None))  # GPUs first: they run on meanwhile
            else:
                self._in_threads(work, [[lane for lane in lanes if _hardware(lane) == h] for h in turns], table)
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
            for future in futures:
                future.result()
        except BaseException:  # Ctrl-C
            table.abandon()
            wait(futures)
            raise
