"""The task as a strategy runs it: compiled, or with a wrong reduction to compare against."""

from typing import Any

import torch
from torch import nn

from balanced import private
from balanced.sums import LossFn, divisor

_SHAPES = 8  # compiled for each replica: torch's own limit for one model


def mean_of_means(task: LossFn) -> LossFn:
    """The usual habit: each share's mean loss counts once, however few samples it has. Metrics stay right."""

    def weighted(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        loss, count, *rest = task(model, shard)
        metrics = {k: v if isinstance(v, tuple) else (v, count) for k, v in (rest[0] if rest else {}).items()}
        return (loss / divisor(count), 1, metrics) if torch.is_grad_enabled() else (loss, count, metrics)

    return weighted


def compiled(task: LossFn, fixed_shapes: bool, replicas: int) -> LossFn:
    """Model and loss compile as one. Evaluation is too short to repay compiling."""

    def whole(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        return task(model, shard)

    fast = torch.compile(whole, dynamic=False if fixed_shapes else None)

    def run(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return task(model, shard)
        private.allow_recompiles(_SHAPES * replicas)  # only replicas with one GPU and one shape share their code
        try:
            return fast(model, shard)
        except RuntimeError as error:
            # The compiler times kernels on real tensors, and wraps what that raises in an error that recovery ignores.
            if isinstance(inner := getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise inner from None
            raise

    return run
