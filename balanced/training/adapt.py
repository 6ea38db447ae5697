"""The task as a strategy runs it: compiled, or with a wrong reduction to compare against."""

from typing import Any

import torch
from torch import nn

from balanced.sums import LossFn, divisor


def mean_of_means(task: LossFn) -> LossFn:
    """The usual habit: each share's mean loss counts once, however few samples it has. Metrics stay right."""

    def weighted(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        loss, count, *rest = task(model, shard)
        metrics = {k: v if isinstance(v, tuple) else (v, count) for k, v in (rest[0] if rest else {}).items()}
        return (loss / divisor(count), 1, metrics) if torch.is_grad_enabled() else (loss, count, metrics)

    return weighted


def compiled(task: LossFn, fixed_shapes: bool) -> LossFn:
    """Model and loss compile as one, and replicas share the code. Evaluation is too short to repay compiling."""

    def whole(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        return task(model, shard)

    fast = torch.compile(whole, dynamic=False if fixed_shapes else None)
    return lambda model, shard: (fast if torch.is_grad_enabled() else task)(model, shard)
