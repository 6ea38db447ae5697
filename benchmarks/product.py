"""The harness as users run it: its loader, metrics, watchdog, console and TensorBoard log are all on."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from balanced.comm.world import World
from balanced.launch.watchdog import watched
from balanced.training.callbacks.base import Callback, Run
from balanced.training.callbacks.console import Console
from balanced.training.callbacks.tensorboard import TensorBoardLogger
from balanced.training.config import Config
from balanced.training.layout import make_layout
from balanced.training.setup import prepared
from benchmarks.timing import CHECKED_STEPS, Finished, Result, Stopwatch


@dataclass
class _Listener(Callback):
    """Shows each step to `stepped`, and the loss of the first steps to `check`."""

    stepped: Callable[[int], None]
    check: Callable[[float], None] = lambda loss: None

    def on_step(self, run: Run) -> None:
        self.stepped(run.step)

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if run.step == CHECKED_STEPS:
            self.check(scalars["train/loss"])


def _run(config: Config, devices: Sequence[torch.device], world: World, listener: _Listener) -> list[int]:
    layout, _ = make_layout(config, list(devices))
    with (
        tempfile.TemporaryDirectory() as folder,
        watched(config.parallel.timeout_s, world, "A benchmark", Path(folder), print),
        prepared(config, layout, world, Path(folder)) as run,
    ):
        if world.rank == 0:
            run.callbacks.add("console", Console(run))
            run.callbacks.add("tensorboard", TensorBoardLogger(run))
        run.callbacks.add("benchmark", listener)
        with suppress(Finished):
            run.fit()
        run.meters.scalars()
        return run.meters.peaks


def timed(config: Config, devices: Sequence[torch.device], watch: Stopwatch, world: World) -> Result:
    """Train until `watch` has its figures."""
    return watch.result(_run(config, devices, world, _Listener(watch.stepped, watch.check)))


def peaks(config: Config, devices: Sequence[torch.device]) -> list[int]:
    """Each device's peak bytes over four steps: by then the optimizer has its state, and any graph is in use."""

    def stepped(step: int) -> None:
        if step == 4:
            raise Finished

    return _run(config, devices, World(), _Listener(stepped))
