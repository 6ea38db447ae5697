"""One job of a run or a sweep: claim its folder, start its processes, and record how it ended."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from balanced.cli.auto import AUTO, Ranks, choose_layout
from balanced.cli.compose import drop_if_empty
from balanced.cli.logs import logging_to_file
from balanced.cli.rank import Job, run_child, run_lone_child, run_rank
from balanced.cli.search import check_direction
from balanced.comm.world import World
from balanced.launch import torchrun
from balanced.launch.process_group import joined, run_in_ranks
from balanced.launch.spawn import Fail, run_in_children
from balanced.training.callbacks.mlflow_logger import report_problem
from balanced.training.callbacks.tensorboard import log_problem
from balanced.training.config import Config, parse
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError, explain
from balanced.utils.run_folder import SUMMARY, held, mark_ended, write_settings

log = logging.getLogger("balanced")


class JobFailedError(Exception):
    """A job has failed, and the reason has been shown already."""


@dataclass(frozen=True)
class Request:
    """A job as Hydra composed it, before its settings are parsed."""

    composed: DictConfig
    folder: Path
    records: dict[str, str]
    swept: dict[str, str]  # the settings that its sweep varies, also when it is resumed alone
    in_sweep: bool
    stop: Callable[[], bool]  # true once the sweep wants its jobs to save and stop
    direction: str | None = None  # of the search in which it is a trial

    @property
    def resuming(self) -> bool:
        return self.composed.get("resume") is not None

    def write_settings_if_new(self) -> None:
        if not self.resuming:
            write_settings(self.folder, OmegaConf.to_yaml(self.composed), self.records)


def _summary_version(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        stat = (folder / SUMMARY).stat()
        return stat.st_ino, stat.st_mtime_ns
    return None


@contextmanager
def _recording_failure(
    request: Request, first: Callable[[], bool] = lambda: True, rank: int | None = None
) -> Iterator[Fail]:
    """Show a failure once and put it in the summary, TensorBoard and MLflow. A refused resume leaves them alone."""
    folder, before = request.folder, _summary_version(request.folder)

    def record(status: str, message: str) -> None:
        if not request.resuming or _summary_version(folder) != before:
            strategy = OmegaConf.select(request.composed, "parallel.strategy", throw_on_resolution_failure=False)
            mark_ended(folder, status, message, {"strategy": strategy})
            log_problem(folder, request.swept)
            report_problem(folder)

    def fail(message: str) -> None:
        if first():
            log.error(message)
            record("failed", message)

    try:
        yield fail
    except KeyboardInterrupt:
        record("interrupted", "Stopped without a last checkpoint.")
        raise
    except Exception as error:
        fail(explain(error, rank))
        raise JobFailedError from None


def _make_job(request: Request, config: Config, ranks: Ranks | None = None) -> Job:
    earlier = request.folder if request.resuming else None
    layout, warnings = choose_layout(config, earlier, isolated=request.in_sweep, stop=request.stop, ranks=ranks)
    for warning in warnings:
        log.warning(warning)
    return Job(config, layout, request.folder, request.records, request.swept)


def run_job(request: Request) -> dict[str, Any]:
    """Run a job here or in child processes. Return its summary if it finished or was interrupted."""
    folder = request.folder
    with held(folder, request.resuming), logging_to_file(folder, 0), _recording_failure(request) as fail:
        request.write_settings_if_new()
        config = parse(request.composed)
        check_direction(request.direction, config.trainer)
        job = _make_job(request, config)
        summary: dict[str, Any]
        if STRATEGIES[job.layout.strategy].process_per_device:
            summary = run_in_ranks(partial(run_child, job), job.layout.devices, stop=request.stop)
        elif request.in_sweep:  # so that it inherits nothing, and its crash costs no other job
            summary = run_in_children(partial(run_lone_child, job), 1, request.stop)
        else:
            summary = run_rank(job, World(), fail)
        return summary


def run_worker(request: Request) -> dict[str, Any]:
    """Run this process's rank of a job that torchrun started, and return the summary."""
    config = parse(request.composed)
    if config.parallel.strategy != AUTO and not STRATEGIES[config.parallel.strategy].process_per_device:
        raise SettingError(
            f"parallel={config.parallel.strategy} runs in one process: under torchrun use parallel=ddp or fsdp."
        )
    device, shared = torchrun.own_device(config.parallel.devices)
    store, rank, size = torchrun.fresh_store()
    devices, virtual = torchrun.gather_devices(store, rank, size, device, shared)
    with ExitStack() as stack:
        nccl = not virtual and all(each.type == "cuda" for each in devices)
        world = stack.enter_context(joined(store, rank, size, device, nccl))
        folder, restarted = torchrun.common_folder(world, request.folder)
        if restarted:
            config = replace(config, resume=str(folder))
        request = replace(request, folder=folder, composed=OmegaConf.merge(request.composed, {"resume": config.resume}))  # type: ignore[arg-type]
        refusal = None
        if rank == 0:
            try:
                stack.enter_context(held(folder, request.resuming))
                request.write_settings_if_new()
            except SettingError as error:
                refusal = error
                log.error("%s", error)
        if world.gather(refusal)[0]:  # nobody writes before rank 0 holds the folder
            raise JobFailedError
        folder.mkdir(parents=True, exist_ok=True)
        torchrun.remember_folder(folder)
        if (own := Path(HydraConfig.get().runtime.output_dir)) != folder:
            drop_if_empty(own)  # now, as this worker may be killed
        stack.enter_context(logging_to_file(folder, rank))

        def first() -> bool:
            try:
                return bool(store.add("failures", 1) == 1)
            except RuntimeError:
                return True

        fail = stack.enter_context(_recording_failure(request, first, rank))
        job = _make_job(request, config, Ranks(world, devices, virtual))
        return run_rank(replace(job, layout=replace(job.layout, virtual=virtual)), world, fail)
