"""`trainer.profile=true`: a trace of a few steps, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from balanced import private
from balanced.devices import synchronize
from balanced.training.loop import Run

log = logging.getLogger("balanced")
_SKIPPED, _TRACED = 4, 3  # steps 5 to 7 come after the warm-up, and no memory meter watches them


class Profiler:
    _profile: torch.profiler.profile | None = None

    def started(self, run: Run) -> None:
        self._devices = [lane.device for lane in run.strategy.lanes]
        self._path = run.folder / ("trace.json" if run.world.size == 1 else f"trace_rank{run.world.rank}.json")
        left = run.parts.total_steps - run.progress.step
        self._first = run.progress.step + max(0, min(_SKIPPED, left - _TRACED))
        self.stepped(run.progress.step)

    def stepped(self, step: int) -> None:
        if step == self._first:
            synchronize(self._devices)
            self._profile = torch.profiler.profile(acc_events=True, experimental_config=private.all_threads())
            self._profile.start()
        elif step == self._first + _TRACED:
            self.ended({})

    def ended(self, summary: Mapping[str, Any]) -> None:
        if self._profile is not None:
            synchronize(self._devices)
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
            log.info("Wrote the trace %s", self._path)

    def logged(self, step: int, scalars: Mapping[str, float]) -> None:
        pass
