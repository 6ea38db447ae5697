"""`balanced train`: one run, or a sweep."""

import gc
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from balanced.app.compose import compose_again, drop_if_empty, run_hydra, user_config_dirs, users_parts
from balanced.app.job import JobFailedError, Request, run_job, run_worker
from balanced.app.resume import HYDRA_CONFIG, OVERRIDES, stored_settings, with_stored_overrides
from balanced.app.tether import Tether
from balanced.errors import RunError, SettingError
from balanced.report.console import console_handler, logging_to
from balanced.report.sweep import reporting_sweeps
from balanced.training import torchrun
from balanced.training.folder import HYDRA

log = logging.getLogger("balanced")


def _is_later_rank() -> bool:
    """Under torchrun every rank runs this command, and rank 0 speaks for all."""
    return torchrun.is_worker() and os.environ["RANK"] != "0"


def _request(composed: DictConfig, tether: Tether) -> Request:
    hydra = HydraConfig.get()
    resume = composed.get("resume")
    folder = (
        Path(hydra.runtime.output_dir) if resume is None else Path(hydra.runtime.cwd, Path(str(resume)).expanduser())
    )
    overrides = list(hydra.overrides.task)
    stored, config_dirs = ([], []) if resume is None else stored_settings(folder, overrides)
    records = {}
    if stored:  # one of a sweep over folders. Its record of Hydra's settings stays, for the --config-dir in it
        overrides = [*stored, *overrides]
        composed = compose_again(overrides, user_config_dirs() or config_dirs)
    else:
        records[HYDRA_CONFIG] = OmegaConf.to_yaml({"hydra": OmegaConf.to_container(hydra)})
    records |= {f"{HYDRA}/config.yaml": OmegaConf.to_yaml(composed), OVERRIDES: OmegaConf.to_yaml(overrides)}
    return Request(composed, folder, records, hydra.mode == RunMode.MULTIRUN, tether.is_cut)


def job(composed: DictConfig, tether: Tether) -> float | None:
    """Hydra calls this once per job, perhaps in another process. The validation loss is for its sweepers."""
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    console = console_handler()
    if _is_later_rank():
        console.setLevel(logging.ERROR)
    with logging_to(console), users_parts():
        try:
            if in_sweep and torchrun.is_worker():  # a restarted worker could not tell which job it was in
                log.error("A sweep (-m) cannot run under torchrun: start torchrun once for each job.")
                raise SystemExit(1)
            if tether.is_cut():
                raise JobFailedError
            request = _request(composed, tether)
            summary = run_worker(request) if torchrun.is_worker() else run_job(request)
        except (JobFailedError, SettingError, RunError) as error:
            if not isinstance(error, JobFailedError):
                log.error("%s", error)
            # Hydra goes on with a sweep after an Exception, and says which job it was.
            raise JobFailedError() if in_sweep else SystemExit(1) from None
        finally:
            drop_if_empty(Path(HydraConfig.get().runtime.output_dir))
            if in_sweep:
                gc.collect()  # configurations are cycles, and beside torch's many objects Python seldom looks for any
    # A signal that came too late to stop this job is still meant to stop the sweep.
    if summary["status"] == "interrupted" or (in_sweep and summary.get("signalled")):
        raise SystemExit(130)
    loss: float | None = summary["val_loss"]
    return loss


def main(arguments: Sequence[str]) -> int:
    tether, tied, stopped = Tether(), ExitStack(), False

    def task(composed: DictConfig) -> float | None:
        try:
            with tether.at_work():
                return job(composed, tether)
        except (KeyboardInterrupt, SystemExit) as error:
            if tether.path is None or getattr(error, "code", 130) != 130:
                raise
            tether.cut()
            raise JobFailedError from None  # or the launcher would kill the jobs that are still saving

    try:
        with nullcontext() if _is_later_rank() else reporting_sweeps(lambda config: tether.tie(config, tied)), tied:
            try:
                run_hydra(task, with_stored_overrides(arguments))
            finally:
                stopped = tether.is_cut()
    except JobFailedError:
        return 130 if stopped else 1
    return 130 if stopped else 0
