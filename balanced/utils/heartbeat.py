"""What this process is doing now. Writing it costs an assignment; the watchdog's thread reads it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    """The process's current task, and a count that grows whenever it makes progress."""

    def __init__(self) -> None:
        self.beats = 0
        self.advice, self.patience = "", math.inf
        self.task: str | None = None  # None: something that may take any time, such as planning
        self.waiting = False  # for other ranks
        self.working: dict[int, str] = {}  # the devices whose replica is running, by index

    def beat(self, task: str | None, advice: str = "", patience: float = math.inf) -> None:
        """Start a task. One that should be quick can have less `patience` than the timeout, and its own `advice`."""
        self.beats += 1
        self.advice, self.patience = advice, patience
        self.task, self.waiting = task, False

    @contextmanager
    def wait(self) -> Iterator[None]:
        """Around a wait for other ranks, so that the watchdog blames them for a stall."""
        before, self.waiting = self.waiting, True
        try:
            yield
        finally:
            self.waiting = before
            self.beats += 1


heartbeat = Heartbeat()
