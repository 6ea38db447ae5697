"""Learning-rate schedules that torch lacks."""

import math
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from balanced.utils.errors import whole_number


def warmup_cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.05, final: float = 0.0) -> LambdaLR:
    """A linear rise to each group's learning rate, and then half a cosine down to `final` times that rate.

    `warmup` is a number of steps or, below 1, a fraction of `total_steps`.
    """
    whole_number("scheduler.total_steps", total_steps, 1)
    if not _is_number(warmup) or not (0 <= warmup < 1 or (warmup >= 1 and float(warmup).is_integer())):
        raise ValueError(f"scheduler.warmup={warmup!r} must be a number of steps, or a fraction of the run below 1")
    if not _is_number(final) or not 0 <= final <= 1:
        raise ValueError(f"scheduler.final={final!r} must be a fraction of optimizer.lr, from 0 to 1")
    steps = math.ceil(round(warmup * total_steps, 6)) if warmup < 1 else int(warmup)  # 0.07 * 100 is above 7
    return LambdaLR(optimizer, partial(_factor, steps, total_steps, final))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _factor(warmup: int, total: int, final: float, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup  # from above zero, or the first step would change nothing
    progress = min(1.0, (step - warmup) / max(1, total - warmup))
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
