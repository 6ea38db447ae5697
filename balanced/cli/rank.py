"""One process's part of a job."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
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
        write_settings(self.folder, OmegaConf.to_yaml(asdict(self.config) | {"resume": None}), self.records)


@contextmanager
def _using_gpus(job: Job, world: World) -> Iterator[None]:
    """Check this process's GPUs, and make the first one current: torch's default, GPU 0, may be someone else's."""
    devices = job.layout.own_devices(world)
    for device in devices:
        require_kernels(device)
    if job.config.trainer.precision == "bf16":
        for warning in dict.fromkeys(filter(None, world.gather(emulated_bf16(devices, "trainer.precision")))):
            log.warning("%s", warning)
    with current_gpu(next((device for device in devices if device.type == "cuda"), devices[0])):
        yield


def run_rank(job: Job, world: World, fail: Fail) -> dict[str, Any]:
    """Train, and return the summary. `fail` reports a stall, after which the process ends."""
    layout, folder = job.layout, job.folder
    devices = layout.own_devices(world)
    log.debug("Rank %d of %d, process %d, on %s", world.rank, world.size, os.getpid(), ", ".join(map(str, devices)))
    where = str(devices[0]) if world.size > 1 else f"device 0 ({devices[0]})"
    with (
        watched(job.config.parallel.timeout_s, world, where, folder, fail),
        _using_gpus(job, world),
        prepared(job.config, layout, world, folder) as run,
    ):
        if run.progress.step >= run.parts.total_steps and (folder / MODEL).exists():
            earlier = {}
            with suppress(ValueError):  # a damaged summary is written anew
                earlier = read_summary(folder)
            if world.gather(earlier.get("status") == "finished" and earlier.get("steps") == run.progress.step)[0]:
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
                run.callbacks = Console(), TensorBoardLogger(job.swept)
            if job.config.trainer.profile:
                run.callbacks = *run.callbacks, Profiler()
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
