"""The task as a strategy runs it: compiled, with a wrong reduction, or adapted for validation."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.metrics import LossFn, WithOutputs, divisor
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.layers import norm_layers
from balanced.utils import pytree, torch_internals
from balanced.whole_batch.loss import KeepingOutputs, WholeBatchLoss

_SHAPES = 8  # compiled for each replica: torch's own limit for one model
log = logging.getLogger("balanced")


class FixedStatistics:
    """A task whose `model.train()` in validation, which a detector needs to give losses, leaves BatchNorm as it is.

    Otherwise each device would normalise its share alone, and validation samples would enter the running statistics.
    """

    def __init__(self, task: LossFn) -> None:
        self._task, self._said = task, False

    def __call__(self, model: nn.Module, shard: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled() or model.training or "train" in vars(model):
            return self._task(model, shard)
        vars(model)["train"] = partial(self._train, model)
        try:
            return self._task(model, shard)
        finally:
            del vars(model)["train"]

    def _train(self, model: nn.Module, mode: bool = True) -> nn.Module:
        type(model).train(model, mode)
        for layer in norm_layers(list(model.modules())):
            if layer.training and not self._said:
                self._said = True
                log.info("The task calls model.train() in validation: BatchNorm layers stay in evaluation mode there.")
            layer.training = False
        return model


def _to_host(tensor: Tensor) -> Tensor:
    half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)


def keeping_outputs(task: LossFn, outputs: Callable[[nn.Module, Any], Any]) -> LossFn:
    """`task`, whose results in evaluation come with `outputs(model, shard)`, on the host."""

    def on_host(model: nn.Module, shard: Any) -> Any:
        with evaluating(list(model.modules())):  # a detector's task leaves it in training mode
            own = pytree.map_tensors(lambda tensor: tensor, shard)  # new containers, as either call may pop a key
            return pytree.map_tensors(_to_host, outputs(model, own))

    def run(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            return task(model, shard)
        kept = on_host(model, shard)
        return WithOutputs.of(task(model, shard), kept)

    return KeepingOutputs(task, on_host) if isinstance(task, WholeBatchLoss) else run


def mean_of_means(task: LossFn) -> LossFn:
    """`task` with the usual mistake: each share's mean loss counts once, whatever its size. Metrics stay right."""

    def weighted(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        loss, count, *rest = task(model, shard)
        metrics = {k: v if isinstance(v, tuple) else (v, count) for k, v in (rest[0] if rest else {}).items()}
        return (loss / divisor(count), 1, metrics) if torch.is_grad_enabled() else (loss, count, metrics)

    return weighted


def compiled(task: LossFn, fixed_shapes: bool, replicas: int) -> LossFn:
    """`task` with the model and loss compiled as one. Evaluation is too short to repay compiling."""

    def whole(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        return task(model, shard)

    fast = torch.compile(whole, dynamic=False if fixed_shapes else None)

    def run(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return task(model, shard)
        torch_internals.allow_recompiles(_SHAPES * replicas)  # replicas share code only if their GPU and shape agree
        try:
            return fast(model, shard)
        except RuntimeError as error:
            # The compiler times kernels on real tensors, and wraps what that raises in an error that recovery ignores.
            if isinstance(inner := getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise inner from None
            raise

    return run
