"""Where replicas' threads wait for each other: for turns on shared hardware, and in SyncBatchNorm's collectives."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from balanced.core.devices import DeviceStream
from balanced.replication.thread_safety import SharedLock
from balanced.replication.wakeup import HANDS_OVER_CORES, Wakeup
from balanced.utils.errors import RunError

T = TypeVar("T")
Part = TypeVar("Part")
Combine = Callable[[dict[DeviceStream, Part]], Sequence[T]]  # from each replica's part to each replica's result
_PATIENCE = 0.005  # seconds that a replica waits for a turn that it does not need
DIFFERENT_PATHS = (
    "The replicas reached different BatchNorm layers{}, so whole-batch statistics cannot be taken. "
    "The model branches on its data: use batchnorm=local."
)


class AbandonedError(BaseException):
    """Unwinds a job that waits for one that has failed."""


class Rendezvous:
    """The turns and collectives of one `ReplicaThreads.run`. A job that has ended is no longer waited for.

    Waking a thread is slow, so one is woken only when it has both a reason to go on and the turn.

    Jobs that share hardware must take turns. With `sync`, those on separate GPUs do too, on one CPU core: between two
    layers they only launch a few kernels, which is quicker than fighting for the interpreter. But one that waits for
    its GPU would leave the others idle, so after `_PATIENCE` they go ahead.
    """

    def __init__(self, hardware: Mapping[DeviceStream, Hashable], sync: bool = False) -> None:
        self._lock, self._present, self._hardware = threading.Lock(), list(hardware), hardware
        by_kind = {stream: stream.device.type for stream in hardware}
        self._groups = by_kind if sync and HANDS_OVER_CORES else hardware  # that take turns
        self._timeout = _PATIENCE if len(set(self._groups.values())) < len(set(hardware.values())) else -1
        self._queue: list[DeviceStream] = []
        self._on_turn: set[DeviceStream] = set()
        self.running = SharedLock() if len(set(hardware.values())) > 1 else None
        self._wakeups = {stream: Wakeup() for stream in hardware}
        self._waiting: dict[DeviceStream, tuple[Hashable, Any]] = {}
        self._results: dict[DeviceStream, Any] = {}
        self.abandoned = False

    def _start(self, stream: DeviceStream, groups: Mapping[DeviceStream, Hashable], hand_over: bool = False) -> None:
        """Wake a queued job, unless it or another of its group has the turn."""
        if groups[stream] not in map(groups.__getitem__, self._on_turn):
            self._queue.remove(stream)
            self._on_turn.add(stream)
            self._wakeups[stream].send(hand_over)

    def _enqueue(self, stream: DeviceStream) -> None:
        self._queue.append(stream)
        self._start(stream, self._groups)

    def _wake_all(self) -> None:
        for stream in self._waiting:
            self._enqueue(stream)
        self._waiting.clear()

    def arrive(self, stream: DeviceStream) -> None:
        """Queue for a turn."""
        with self._lock:
            self._enqueue(stream)

    def await_turn(self, stream: DeviceStream) -> None:
        while not self._wakeups[stream].wait(self._timeout):
            with self._lock:
                if stream in self._queue:
                    self._start(stream, self._hardware)

    def end_turn(self, stream: DeviceStream) -> None:
        """Wake the next job that is queued."""
        with self._lock:
            self._on_turn.remove(stream)
            for queued in self._queue.copy():
                self._start(queued, self._groups, hand_over=self._groups[queued] == self._groups[stream])

    def leave(self, stream: DeviceStream) -> None:
        """Stop waiting for a job that has ended."""
        with self._lock:
            self._present.remove(stream)
            if len(self._waiting) == len(self._present):  # they ask again, and now one of them is the last
                self._wake_all()

    def abandon(self) -> None:
        """Have every job that waits, or comes to wait, raise `AbandonedError`."""
        with self._lock:
            self.abandoned = True
            self._results.clear()
            self._wake_all()

    def collective(self, stream: DeviceStream, key: Hashable, part: Part, combine: Combine[Part, T]) -> T | None:
        """The result for `stream`. On None it must end its turn, and is queued when it is time to ask again."""
        with self._lock:
            if self.abandoned:
                raise AbandonedError
            if stream not in self._results:
                if len(self._waiting) + 1 < len(self._present):
                    self._waiting[stream] = key, part
                    return None
                arrived = self._waiting | {stream: (key, part)}
                keys = [arrived[each][0] for each in self._present]
                if len(set(keys)) > 1:
                    raise RunError(DIFFERENT_PATHS.format(f" ({', '.join(map(str, keys))})"))
                results = combine({each: arrived[each][1] for each in self._present})
                self._results.update(zip(self._present, results, strict=True))
                self._wake_all()
            result: T = self._results.pop(stream)
            return result
