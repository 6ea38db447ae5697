"""One process's part of a job."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from balanced.cli.logs import logging_to_console, logging_to_file
from balanced.comm.world import World
from balanced.core.devices import current_gpu, emulated_bf16, require_kernels
from balanced.launch.signals import stopping_gracefully
from balanced.launch.spawn import Fail
from balanced.launch.watchdog import watched
from balanced.training.callbacks.console import Console
from balanced.training.callbacks.profiler import Profiler
from balanced.training.callbacks.tensorboard import TensorBoardLogger
from balanced.training.checkpoint import files as checkpoints
from balanced.training.config import Config
from balanced.training.layout import Layout
from balanced.training.setup import prepared
from balanced.utils.run_folder import MODEL, read_summary, write_settings

log = logging.getLogger("balanced")


@dataclass(frozen=True)
class Job:
    """What each rank needs in order to train. It is pickled for child processes."""

    config: Config
    layout: Layout
    folder: Path
    records: dict[str, str]  # Hydra's files, by their path in the folder
    swept: dict[str, str]

    def write_records(self) -> None:
        write_settings(self.folder, OmegaConf.to_yaml(self.config.settings() | {"resume": None}), self.records)


@contextmanager
def using_gpus(config: Config, layout: Layout, world: World) -> Iterator[None]:
    """Check this process's GPUs, and make the first one current: torch's default, GPU 0, may be someone else's."""
    devices = layout.own_devices(world)
    for device in devices:
        require_kernels(device)
    if config.trainer.precision == "bf16":
        for warning in dict.fromkeys(filter(None, world.gather(emulated_bf16(devices, "trainer.precision")))):
            log.warning("%s", warning)
    with current_gpu(next((device for device in devices if device.type == "cuda"), devices[0])):
        yield


def _finished_before(folder: Path, step: int) -> dict[str, Any] | None:
    """The summary of a run that has finished at this step."""
    with suppress(ValueError):  # a damaged summary is written anew
        summary = read_summary(folder)
        if summary.get("status") == "finished" and summary.get("steps") == step and (folder / MODEL).exists():
            return summary
    return None


def run_rank(job: Job, world: World, fail: Fail) -> dict[str, Any]:
    """Train, and return the summary. `fail` reports a stall, after which the process ends."""
    layout, folder = job.layout, job.folder
    devices = layout.own_devices(world)
    log.debug("Rank %d of %d, process %d, on %s", world.rank, world.size, os.getpid(), ", ".join(map(str, devices)))
    where = str(devices[0]) if world.size > 1 else f"device 0 ({devices[0]})"
    with (
        watched(job.config.parallel.timeout_s, world, where, folder, fail),
        using_gpus(job.config, layout, world),
        prepared(job.config, layout, world, folder) as run,
    ):
        if earlier := world.gather(_finished_before(folder, run.progress.step))[0]:
            run.callbacks.stopped_by = None  # to resume a run that a callback stopped is to ask for more
            if run.at_last_step():
                log.info(
                    "%s has finished its %d steps. For more, raise trainer.epochs or trainer.max_steps.",
                    folder,
                    run.progress.step,
                )
                return earlier
        with stopping_gracefully(partial(setattr, world, "stop_signal"), lambda: world.stop_signal):
            if world.rank == 0:
                job.write_records()
                checkpoints.set_aside_later(folder, run.progress.step)
                run.callbacks.add("console", Console(run))
                run.callbacks.add("tensorboard", TensorBoardLogger(run, job.swept))
            if job.config.trainer.profile:
                run.callbacks.add("trainer.profile", Profiler(run))
            summary = run.fit()
            log.debug("Rank %d ended after step %d: %s", world.rank, summary["steps"], summary["status"])
            world.gather(None)  # rank 0 has written everything
    return summary | {"signalled": bool(world.stop_signal)}


def run_child(job: Job, world: World, fail: Fail) -> dict[str, Any]:
    """`run_rank` in a new process, which has no logs yet."""
    with logging_to_file(job.folder, world.rank), logging_to_console() if world.rank == 0 else nullcontext():
        return run_rank(job, world, fail)


def run_lone_child(job: Job, rank: int, fail: Fail) -> dict[str, Any]:
    """`run_child` for a job of one process."""
    return run_child(job, World(), fail)
