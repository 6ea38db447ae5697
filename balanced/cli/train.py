"""`balanced train`: one run, or a sweep."""

import gc
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from balanced.cli.compose import drop_if_empty, quoted, run_hydra, users_parts
from balanced.cli.job import JobFailedError, Request, run_job, run_worker
from balanced.cli.logs import logging_to_console
from balanced.cli.resume import RESUMED, resumed_settings, resuming, working_as
from balanced.cli.search import direction, lacks_result, worst
from balanced.cli.stored_run import HYDRA_CONFIG, OVERRIDES, UNRESOLVED, read_stored
from balanced.cli.sweep_lock import SweepLock
from balanced.cli.sweep_report import reporting_sweeps
from balanced.cli.swept import swept_settings
from balanced.launch import torchrun
from balanced.report.runs import score
from balanced.utils.errors import RunError, SettingError
from balanced.utils.run_folder import CONFIG, check_resumable

log = logging.getLogger("balanced")


def _is_later_rank() -> bool:
    """Under torchrun every rank runs this command, and rank 0 speaks for all."""
    return torchrun.is_worker() and os.environ["RANK"] != "0"


@contextmanager
def _requested(composed: DictConfig, sweep_lock: SweepLock) -> Iterator[Request]:
    hydra = HydraConfig.get()
    resume = composed.get("resume")
    folder = (
        Path(hydra.runtime.output_dir) if resume is None else Path(hydra.runtime.cwd, Path(str(resume)).expanduser())
    )
    typed: Any = OmegaConf.to_container(hydra.overrides.task)
    swept = swept_settings(hydra, typed)
    if stored := None if resume is None else read_stored(folder):
        composed, records = resumed_settings(stored, folder)
        swept = swept_settings(OmegaConf.create(stored.hydra), [*stored.overrides, *typed])
    elif hydra.job.config_name == RESUMED:  # `composed` holds another folder's settings
        check_resumable(folder)
        raise SettingError(f"resume={folder} has no {CONFIG}: resume it alone, with its settings on the command line.")
    else:
        contents = {HYDRA_CONFIG: {"hydra": OmegaConf.to_container(hydra)}, OVERRIDES: list(hydra.overrides.task)}
        records = {name: OmegaConf.to_yaml(content) for name, content in {**contents, UNRESOLVED: composed}.items()}
    in_sweep = hydra.mode == RunMode.MULTIRUN
    searching = direction(hydra) if in_sweep else None
    with working_as(stored) if stored else nullcontext():
        yield Request(composed, folder, records, swept, in_sweep, sweep_lock.is_cancelled, searching)


def _after_restart(arguments: Sequence[str]) -> Sequence[str]:
    """A worker that torchrun restarts goes on with the stored settings too, whatever has become of the YAML files."""
    folder = torchrun.earlier_folder() if torchrun.is_worker() else None
    if folder is None or any(argument.startswith("resume=") for argument in arguments):
        return arguments
    return [f"resume={quoted(folder)}", *arguments]


def _run(request: Request) -> float | None:
    """Run a job, and return its value for the sweeper."""
    try:
        summary = run_worker(request) if torchrun.is_worker() else run_job(request)
    except JobFailedError:
        if request.direction and lacks_result(request.folder):
            return worst(request.direction)
        raise
    # A signal that came too late to stop this job is still meant to stop the sweep.
    if summary["status"] == "interrupted" or (request.in_sweep and summary.get("signalled")):
        raise SystemExit(130)
    if request.direction and lacks_result(request.folder):
        return worst(request.direction)
    return score(summary, OmegaConf.select(request.composed, "trainer.patience") is not None)


def job(composed: DictConfig, sweep_lock: SweepLock) -> float | None:
    """Hydra calls this once per job, perhaps in another process. The monitored metric is for its sweepers."""
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    with logging_to_console(logging.ERROR if _is_later_rank() else logging.INFO), users_parts():
        try:
            if in_sweep and torchrun.is_worker():  # a restarted worker could not tell which job it was in
                log.error("A sweep (-m) cannot run under torchrun: start torchrun once for each job.")
                raise SystemExit(1)
            if sweep_lock.is_cancelled():
                raise JobFailedError
            with _requested(composed, sweep_lock) as request:
                return _run(request)
        except (JobFailedError, SettingError, RunError) as error:
            if not isinstance(error, JobFailedError):
                log.error("%s", error)
            # Hydra goes on with a sweep after an Exception, and says which job it was.
            raise JobFailedError() if in_sweep else SystemExit(1) from None
        finally:
            drop_if_empty(Path(HydraConfig.get().runtime.output_dir))
            if in_sweep:
                gc.collect()  # configurations are cycles, and beside torch's many objects Python seldom looks for any


def main(arguments: Sequence[str]) -> int:
    """Run `balanced train`. The exit status is 1 after a failure, and 130 after a signal."""
    sweep_lock, cleanup, stopped = SweepLock(), ExitStack(), False

    def task(composed: DictConfig) -> float | None:
        try:
            with sweep_lock.running_job():
                return job(composed, sweep_lock)
        except (KeyboardInterrupt, SystemExit) as error:
            if sweep_lock.path is None or getattr(error, "code", 130) != 130:
                raise
            sweep_lock.cancel()
            raise JobFailedError from None  # or the launcher would kill the jobs that are still saving

    try:
        with (
            nullcontext() if _is_later_rank() else reporting_sweeps(lambda config: sweep_lock.acquire(config, cleanup)),
            cleanup,
        ):
            try:
                with resuming(_after_restart(arguments)) as adapted:
                    run_hydra(task, adapted)
            finally:
                stopped = sweep_lock.is_cancelled()
    except JobFailedError:
        return 130 if stopped else 1
    return 130 if stopped else 0
