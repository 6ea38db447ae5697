"""`trainer.patience`: stopping when the monitored metric no longer improves."""

from collections.abc import Callable, Mapping
from typing import Any

from balanced.training.callbacks.base import Callback, Run
from balanced.training.monitor import Monitor


class EarlyStopping(Callback):
    """The callback that stops the run after `patience` evaluations in a row with no gain.

    It has a monitor of its own, as best.pt may be of a later step than the one that a run resumes from.
    """

    def __init__(self, monitor: Monitor, patience: int, is_regular: Callable[[], bool]) -> None:
        """`is_regular` is false for the evaluation that a callback's stop adds, which a resumed run must not count."""
        self._monitor, self._patience, self._is_regular, self._waited = monitor, patience, is_regular, 0

    def on_start(self, run: Run) -> None:
        if self._waited >= self._patience:
            run.stop()

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self._is_regular():
            self._waited = 0 if self._monitor.update(run.step, metrics) else self._waited + 1
            self.on_start(run)

    def state_dict(self) -> dict[str, Any]:
        monitor = self._monitor
        return {"monitor": [monitor.name, monitor.mode], "best": monitor.best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["monitor"] == [self._monitor.name, self._monitor.mode]:
            self._monitor.best, self._waited = state["best"], state["waited"]
