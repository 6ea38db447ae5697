"""`trainer.monitor`: the validation metric by which a run is judged."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from balanced.training.config import TrainerConfig
from balanced.utils.errors import SettingError

_LOWER_IS_BETTER = re.compile(r"(^|[_/])(loss|perplexity|ppl|r?mse|mae|nll|error|wer|cer)($|[_/])")
log = logging.getLogger("balanced")


@dataclass
class Monitor:
    """A metric, whether it is best at its `min` or its `max`, and its best value so far."""

    name: str
    mode: str
    best: float | None = None
    best_step: int | None = None
    missed: bool = False  # an evaluation has lacked it

    def update(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Take an evaluation into account, and return whether it is the best so far. NaN never is."""
        value = metrics.get(self.name, math.nan)
        if math.isnan(value) or not (
            self.best is None or (value < self.best if self.mode == "min" else value > self.best)
        ):
            return False
        self.best, self.best_step = value, step
        return True


def warn_of_mode(trainer: TrainerConfig, best_at_min: bool) -> None:
    """Warn if the default mode would seek the worst model. `best_at_min` is the metric's own word."""
    if (
        trainer.monitor_mode is None
        and trainer.mode == "max"
        and (best_at_min or _LOWER_IS_BETTER.search(trainer.monitored))
    ):
        log.warning(
            "trainer.monitor=%s counts as best at its highest, as every metric but loss does by default. "
            "If lower is better, set trainer.monitor_mode=min.",
            trainer.monitor,
        )


def missing_metric(monitor: Monitor, names: Sequence[str], needed: bool) -> SettingError | None:
    """The error if an evaluation lacks the metric. A task with no loss may go without, unless it is `needed`."""
    if monitor.name in names:
        return None
    way_out = f"set trainer.monitor to one of {', '.join(names)}" if names else "have the task return a metric"
    if needed or monitor.name != "loss":
        return SettingError(f"trainer.monitor={monitor.name} is not among the validation metrics: {way_out}.")
    if not monitor.missed:
        monitor.missed = True
        log.warning("The task gives no validation loss, so there is no best.pt. For one, %s.", way_out)
    return None
