"""`trainer.profile=true`: a trace of a few steps, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from balanced.training.callbacks.base import Callback, Run
from balanced.training.throughput import RunMeters
from balanced.training.trainer import Trainer
from balanced.utils import torch_internals

log = logging.getLogger("balanced")
# Steps 5 to 7 come after the warm-up, and no memory meter watches them. Nor does one watch 9 to 11, which serve a
# compiled run: a meter may put off compiling until step 5.
_SKIPPED, _SKIPPED_IF_COMPILED, _TRACED = 4, 8, 3


@contextmanager
def _traced(meters: RunMeters, path: Path) -> Iterator[None]:
    """Trace the block. `meters` synchronises the devices at both ends, so no other step's work is in the trace."""
    profile = torch.profiler.profile(acc_events=True, experimental_config=torch_internals.all_threads())
    with meters.off_the_clock():
        profile.start()
    with meters.slowed():
        yield
    with meters.off_the_clock():
        profile.stop()
        profile.export_chrome_trace(str(path))
    log.info("Wrote the trace %s", path)


class Profiler(Callback):
    """The callback that runs `torch.profiler` over a few steps after the warm-up."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._tracing = trainer, ExitStack()

    def on_start(self, run: Run) -> None:
        world = self._trainer.world
        self._path = run.folder / ("trace.json" if world.size == 1 else f"trace_rank{world.rank}.json")
        skipped = _SKIPPED_IF_COMPILED if self._trainer.parts.config.trainer.compile else _SKIPPED
        spare = skipped if run.total_steps is None else run.total_steps - run.step - _TRACED
        self._first = run.step + max(0, min(skipped, spare))
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step == self._first:
            self._tracing.enter_context(_traced(self._trainer.meters, self._path))
        elif run.step == self._first + _TRACED:
            self._tracing.close()

    def on_end(self, run: Run) -> None:
        self._tracing.close()
