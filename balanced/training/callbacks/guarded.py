"""A logger whose failure costs its log, and not the run."""

import logging
from collections.abc import Mapping
from typing import Any

from balanced.training.callbacks.base import Callback, Run
from balanced.utils.heartbeat import heartbeat

log = logging.getLogger("balanced")


class GuardedLogger(Callback):
    """The callback around `logger`. It warns of the first error, and keeps trying, as a server may come back."""

    def __init__(self, logger: Any, target: str) -> None:
        self._logger, self._target = logger, target
        self._started = self._warned = False

    def on_start(self, run: Run) -> None:
        self._started = self._call("on_start", run)

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if self._started:
            self._call("on_log", run, scalars)

    def on_end(self, run: Run) -> None:
        if self._started:
            self._call("on_end", run)

    def _call(self, hook: str, run: Run, *arguments: Any) -> bool:
        try:
            if hasattr(self._logger, hook):
                heartbeat.beat(None)  # a client that retries for minutes is no stalled step
                getattr(self._logger, hook)(run, *arguments)
        except Exception as error:
            log.debug("The logger failed in %s", hook, exc_info=True)
            if not self._warned:
                self._warned, reason = True, " ".join(f"{type(error).__name__}: {error}".split())
                log.warning(
                    "logger (%s) failed in %s at step %d: %s. The run goes on, and TensorBoard has all its figures.",
                    *(self._target, hook, run.step, reason.rstrip(".")),
                )
            return False
        return True
