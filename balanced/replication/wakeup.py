"""Waking a thread on the CPU core that its waker is about to leave.

Linux wakes a thread on an idle core, whose caches hold none of torch's code or data. A replica's turn is a few ops, and
there they take several times as long.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# PyDLL keeps the interpreter's lock during the call.
_current_core: Callable[[], int] | None = (
    getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None
)
HANDS_OVER_CORES = _current_core is not None


class Wakeup:
    """A signal for which one thread waits. That thread is tied to a core only while it is being woken."""

    def __init__(self) -> None:
        self._signal = threading.Lock()
        self._signal.acquire()
        self._thread, self._tied = 0, False
        self._cores: set[int] = set()  # that the thread may use

    def wait(self, timeout: float = -1) -> bool:
        """Whether the signal came within `timeout` seconds."""
        if not self._thread and HANDS_OVER_CORES:
            self._cores, self._thread = os.sched_getaffinity(0), threading.get_native_id()
        if not self._signal.acquire(timeout=timeout):
            return False
        if self._tied:  # threads and processes that the job starts would inherit the tie
            self._tied = False
            with suppress(OSError):
                os.sched_setaffinity(0, self._cores)
        return True

    def send(self, hand_over: bool = False) -> None:
        """Wake the thread. With `hand_over`, the caller is about to wait, and leaves it its core."""
        if hand_over and self._thread and _current_core and (core := _current_core()) in self._cores:
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(self._thread, (core,))
                self._tied = True
        self._signal.release()
