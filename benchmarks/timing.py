"""The one stopwatch that every contestant runs under."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from balanced.core.devices import synchronize

CHECKED_STEPS = 10


@dataclass(frozen=True)
class Result:
    """One contestant's loss, times and memory."""

    loss: float
    step_ms: float
    host_ms: float
    allocated: list[int]  # peaks, by device where they can be told apart
    reserved: list[int]  # peaks, by GPU


class Finished(Exception):
    """Ends a contestant's loop."""


@dataclass
class Stopwatch:
    """Checks the mean loss of the first steps, then keeps the median of 3 to 15 windows, enough for `seconds`."""

    devices: Sequence[torch.device]
    expected_loss: float | None
    tolerance: float = 0.01
    start: int = 33  # after the last early step that a memory meter watches
    window: int = 10
    seconds: float = 1.5
    loss: float = float("nan")
    _windows: list[float] = field(default_factory=list)
    _host: list[float] = field(default_factory=list)
    _times: tuple[float, float] = (0.0, 0.0)  # the window's start, and the last step's end

    def check(self, loss: float) -> None:
        """Note the mean loss of the first steps, and refuse one that is not one device's."""
        self.loss = loss
        if self.expected_loss is not None and not abs(loss / self.expected_loss - 1) < self.tolerance:
            raise RuntimeError(f"The losses disagree: {loss:.5f} against one device's {self.expected_loss:.5f}.")

    def stepped(self, step: int) -> None:
        """Call after each step. Raises `Finished` once enough steps are timed."""
        if step < self.start:
            return
        began, last = self._times
        position = (step - self.start) % self.window
        # The device's queue is empty when a window opens, so its first steps take only the host's time.
        if position in (1, 2):
            self._host.append(time.perf_counter() - last)
        if position == 0:
            synchronize(self.devices)
            if step > self.start:
                self._windows.append((time.perf_counter() - began) / self.window)
            began = time.perf_counter()
        self._times = began, time.perf_counter()
        if len(self._windows) >= (3 if sum(self._windows) * self.window >= self.seconds else 15):
            raise Finished

    def result(self, allocated: Sequence[int] = ()) -> Result:
        """The figures. `allocated` replaces the allocator's peaks, which cannot tell virtual devices apart."""
        gpus = [device for device in dict.fromkeys(self.devices) if device.type == "cuda"]
        return Result(
            self.loss,
            1e3 * statistics.median(self._windows),
            1e3 * statistics.median(self._host),
            list(allocated) or [torch.cuda.max_memory_allocated(gpu) for gpu in gpus],
            [torch.cuda.max_memory_reserved(gpu) for gpu in gpus],
        )
