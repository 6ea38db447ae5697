"""SyncBatchNorm for a replica that runs its own backward pass, with an all-reduce in forward and one in backward."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.replication.sync_batchnorm.kernels import (
    Constants,
    Gradients,
    Statistics,
    dense,
    normalised,
    opened,
    pooled_message,
    statistics_of,
    summed,
)
from balanced.utils.errors import RunError
from balanced.utils.second_pass import once, past_checkpointing

# One replica's side of an all-reduce, which may overwrite the tensor. The key names the layer.
Exchange = Callable[[Hashable, Tensor, Reduce], Tensor]
Normalised = tuple[Tensor, Statistics | None]  # the output, and this replica's part in the running statistics, if any
Normalise = Callable[[int, Tensor, Tensor | None, Tensor | None, float], Normalised]  # (layer, x, weight, bias, eps)


class _PerReplica:
    """One replica's layers in one pass."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.constants = exchange, Constants()

    def normalise(self, layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
        x = dense(x)
        own, whole = once(partial(self._statistics, layer, x, eps))
        return _SyncBatchNorm.apply(x, weight, bias, (self, layer, *whole)), own

    def _statistics(self, layer: int, x: Tensor, eps: float) -> tuple[Statistics, tuple[Tensor, ...]]:
        with past_checkpointing():
            own = statistics_of(x, eps)
            return own, opened(self.exchange(layer, self.constants.message(own), pooled_message))


class _SyncBatchNorm(torch.autograd.Function):
    """One replica's layer, given the whole batch's statistics. It saves its input, as torch does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        _, _, mean, invstd, _ = ctx.call = call
        ctx.save_for_backward(x, weight)
        return normalised(x, mean, invstd, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RunError(
                "create_graph=True cannot pass through whole-batch BatchNorm inside a replica's loss: use "
                "batchnorm=local, or parallel=balanced_gather (in your own script, BalancedDataParallel)."
            )
        (x, weight), (replica, layer, mean, invstd, count) = ctx.saved_tensors, ctx.call
        own = Gradients(grad, x, mean, invstd, weight)
        averages = replica.exchange(~layer, torch.cat(own.sums), summed) / count
        _, wants_weight, wants_bias, _ = ctx.needs_input_grad
        grad_weight = own.sums[1] * invstd if wants_weight else None
        return own.of_input(averages, replica.constants), grad_weight, own.sums[0] if wants_bias else None, None


def sync_per_replica(exchange: Exchange) -> Normalise:
    """The `Normalise` of one replica in one pass."""
    return _PerReplica(exchange).normalise
