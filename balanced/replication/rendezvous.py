"""Where replicas' threads wait for each other: for turns on shared hardware, and in SyncBatchNorm's collectives."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from balanced.core.devices import DeviceStream
from balanced.replication.thread_safety import SharedLock
from balanced.utils.errors import RunError

T = TypeVar("T")
Part = TypeVar("Part")
Combine = Callable[[dict[DeviceStream, Part]], Sequence[T]]  # from each replica's part to each replica's result
DIFFERENT_PATHS = (
    "The replicas reached different BatchNorm layers{}, so whole-batch statistics cannot be taken. "
    "The model branches on its data: use batchnorm=local."
)


class AbandonedError(BaseException):
    """Unwinds a job that waits for one that has failed."""


class Rendezvous:
    """The turns and collectives of one `ReplicaThreads.run`. A job that has ended is no longer waited for.

    Waking a thread is slow, so one is woken only when it has both a reason to go on and the turn.
    """

    def __init__(self, hardware: Mapping[DeviceStream, Hashable]) -> None:
        self._lock, self._present = threading.Lock(), list(hardware)
        queues = {each: deque[DeviceStream]() for each in hardware.values()}  # the first of each has the turn
        self._queues = {stream: queues[each] for stream, each in hardware.items()}
        self.running = SharedLock() if len(queues) > 1 else None
        self._wakeups = {stream: threading.Lock() for stream in hardware}  # released to wake that stream's thread
        for wakeup in self._wakeups.values():
            wakeup.acquire()
        self._waiting: dict[DeviceStream, tuple[Hashable, Any]] = {}
        self._results: dict[DeviceStream, Any] = {}
        self.abandoned = False

    def _enqueue(self, stream: DeviceStream) -> None:
        queue = self._queues[stream]
        queue.append(stream)
        if len(queue) == 1:
            self._wakeups[stream].release()

    def _wake_all(self) -> None:
        for stream in self._waiting:
            self._enqueue(stream)
        self._waiting.clear()

    def arrive(self, stream: DeviceStream) -> None:
        """Queue for a turn on the stream's hardware."""
        with self._lock:
            self._enqueue(stream)

    def await_turn(self, stream: DeviceStream) -> None:
        self._wakeups[stream].acquire()

    def end_turn(self, stream: DeviceStream) -> None:
        """Wake the next job that is queued for this hardware."""
        with self._lock:
            queue = self._queues[stream]
            queue.popleft()
            if queue:
                self._wakeups[queue[0]].release()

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
