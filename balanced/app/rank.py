"""One process's part of a job."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from balanced.devices import separate_gpus
from balanced.report.board import Board
from balanced.report.console import Console, console_handler, file_handler, logging_to
from balanced.training import checkpoints
from balanced.training.config import Config
from balanced.training.folder import MODEL, read_summary, write_settings
from balanced.training.group import joined, local_store
from balanced.training.launch import Fail
from balanced.training.layout import Layout
from balanced.training.prepare import prepared
from balanced.training.profile import Profiler
from balanced.training.watchdog import handling, watched
from balanced.world import World

log = logging.getLogger("balanced")


@dataclass(frozen=True)
class Job:
    config: Config
    layout: Layout
    folder: Path
    records: dict[str, str]  # Hydra's files, by their path in the folder

    def write_records(self) -> None:
        write_settings(self.folder, OmegaConf.to_yaml(asdict(self.config) | {"resume": None}), self.records)


def log_path(folder: Path, rank: int) -> Path:
    return folder / ("train.log" if rank == 0 else f"train_rank{rank}.log")


@contextmanager
def _stopping_on_signals(world: World) -> Iterator[None]:
    def request(number: int, frame: Any) -> None:
        if world.stop_signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        world.stop_signal = number

    ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN and multiprocessing.parent_process() is not None
    with handling({"SIGTERM": request} if ignored else {"SIGTERM": request, "SIGINT": request}):
        yield


def run_rank(job: Job, world: World, fail: Fail) -> dict[str, Any]:
    """Train, and return the summary. `fail` reports a stall, after which the process ends."""
    layout, folder = job.layout, job.folder
    devices = layout.own_devices(world)
    log.debug("Rank %d of %d, process %d, on %s", world.rank, world.size, os.getpid(), ", ".join(map(str, devices)))
    where = str(devices[0]) if world.size > 1 else f"device 0 ({devices[0]})"
    with (
        watched(job.config.parallel.timeout_s, world, where, folder, fail),
        prepared(job.config, layout, world, folder) as run,
    ):
        if run.progress.step >= run.parts.total_steps and (folder / MODEL).exists():
            earlier = read_summary(folder)
            if world.gather(earlier.get("status") == "finished" and earlier["steps"] == run.progress.step)[0]:
                log.info(
                    "%s has finished its %d steps. For more, raise trainer.epochs or trainer.max_steps.",
                    folder,
                    run.progress.step,
                )
                return earlier
        with _stopping_on_signals(world):
            if world.rank == 0:
                job.write_records()
                checkpoints.set_aside_later(folder, run.progress.step)
                run.observers = Console(), Board()
            if job.config.trainer.profile:
                run.observers = *run.observers, Profiler()
            summary = run.fit()
            log.debug("Rank %d ended after step %d: %s", world.rank, summary["steps"], summary["status"])
            world.gather(None)  # rank 0 has written everything
    return summary


@dataclass(frozen=True)
class ChildRank:
    """What `run_in_children` calls in each process. `port` is that of the store, under `ddp`."""

    job: Job
    port: int | None

    def __call__(self, rank: int, fail: Fail) -> dict[str, Any]:
        devices = self.job.layout.devices
        with ExitStack() as stack:
            stack.enter_context(logging_to(file_handler(log_path(self.job.folder, rank))))
            if rank == 0:
                stack.enter_context(logging_to(console_handler()))
            world = World()
            if self.port is not None:
                group = joined(local_store(self.port), rank, len(devices), devices[rank], separate_gpus(devices))
                world = stack.enter_context(group)
            return run_rank(self.job, world, fail)
