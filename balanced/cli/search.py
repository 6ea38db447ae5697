"""What a job tells its sweeper, and what a search by Optuna needs beyond a plain sweep."""

import logging
import math
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from balanced.report.divergence import mark_diverged
from balanced.report.runs import Monitor, read_runs
from balanced.report.terminal import printable, say
from balanced.training.config import TrainerConfig
from balanced.utils.errors import RunError, SettingError

_DIRECTIONS = {"min": "minimize", "max": "maximize"}
_RESULTS = "optimization_results.yaml"
log = logging.getLogger("balanced")


def direction(hydra: Any) -> str | None:
    """`minimize` or `maximize` in a search. None for a sweeper that takes no direction, such as Hydra's own."""
    given = OmegaConf.select(hydra, "sweeper.direction")
    each = given if OmegaConf.is_list(given) else [given]
    return None if given is None else ",".join(str(getattr(one, "name", one)) for one in each)


def check_direction(given: str | None, trainer: TrainerConfig) -> None:
    """Refuse a search for the worst run."""
    if given not in (None, needed := _DIRECTIONS[trainer.mode]):
        raise SettingError(
            f"hydra.sweeper.direction={given} does not fit trainer.monitor={trainer.monitor}: a trial returns that one "
            f"figure, and the best has the {Monitor(trainer.monitored, trainer.mode)}. "
            f"Set hydra.sweeper.direction={needed}, or change trainer.monitor or trainer.monitor_mode."
        )


def lacks_result(folder: Path) -> bool:
    """Whether a trial diverged, as the report would judge it alone, or finished with a metric that is not finite."""
    (run,) = runs = read_runs([folder])
    if run.status == "finished" and run.monitor.name not in (names := run.summary["val_metrics"] or {}):
        raise SettingError(
            f"trainer.monitor={run.monitor.name} is not among the validation metrics, so no trial can have a result: "
            f"set it to one of {', '.join(names) or 'the metrics that you give the task'}."
        )
    mark_diverged(runs)
    if lacking := run.divergence is not None or (run.status == "finished" and run.score is None):
        why = "diverged" if run.divergence else f"has no finite {run.monitor.name}"
        log.warning("The trial %s %s, so it counts as the worst. The search goes on.", run.name, why)
    return lacking


def worst(given: str) -> float:
    """The value of a trial with no result. Unlike a failure, it ends no study, and teaches the sampler to keep away."""
    return math.inf if given == "minimize" else -math.inf


def conclude(folder: Path) -> None:
    """Print a search's answer, which the sweeper has written to `folder`, unless no trial had a result."""
    if not (path := folder / _RESULTS).exists():  # another sweeper that takes a direction
        return
    results: Any = OmegaConf.load(path)
    if not math.isfinite(results.best_value):
        path.unlink()  # it names the first trial as the best
        raise RunError("No trial has a result, so there is no best one. Search other values, as of optimizer.lr.")
    overrides = " ".join(f"{key}={value}" for key, value in results.best_params.items())
    say(printable(f"Best trial: {results.best_value:.6g}, with {overrides} (in {path})"), sys.stdout)
