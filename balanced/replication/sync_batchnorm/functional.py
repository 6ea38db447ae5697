"""Normalising one share with the moments of the whole batch. On CUDA it runs the kernels of torch's SyncBatchNorm.

Stacked moments have the shape [3, channels]: count, mean and biased variance.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.utils.errors import RunError


class Moments(NamedTuple):
    size: int  # values per channel
    mean: Tensor
    variance: Tensor

    def stacked(self) -> Tensor:
        return torch.stack([torch.full_like(self.mean, self.size), self.mean, self.variance])


Reduce = Callable[[Tensor], Tensor]  # of all replicas' tensors, stacked
Exchange = Callable[[Hashable, Tensor, Reduce], Tensor]
# (layer, input, weight, bias, eps) -> the output, and this replica's part in the running statistics, if it has one
Normalise = Callable[[int, Tensor, Tensor | None, Tensor | None, float], tuple[Tensor, Moments | None]]


def mixed(fractions: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the union, from a row per replica. No squares of means, which would cancel."""
    mean = (fractions * means).sum(0)
    offsets = means - mean
    return mean, (fractions * torch.addcmul(variances, offsets, offsets)).sum(0)


def pooled(moments: Tensor) -> Tensor:
    """The stacked moments of the union, from [replicas, 3, channels]."""
    counts, means, variances = moments.unbind(1)
    total = counts.sum(0)
    return torch.stack([total, *mixed((counts / total).detach(), means, variances)])


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x))


def axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view([-1] + [1] * (like.dim() - 2))


def size_of(x: Tensor) -> int:
    return x.numel() // x.size(1)


def _fused(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > 0


def _layout(x: Tensor) -> torch.memory_format:
    last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    return last if x.is_contiguous(memory_format=last) else torch.contiguous_format


def dense(x: Tensor) -> Tensor:
    """`x` in a layout that the kernels take."""
    return x.contiguous(memory_format=_layout(x))


def moments_of(x: Tensor) -> Moments:
    """Where gradients are recorded it is differentiable. Elsewhere `x` must be `dense`."""
    if _fused(x) and not torch.is_grad_enabled():
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    elif x.numel():
        variance, mean = torch.var_mean(widened(x), axes(x), correction=0)
    else:
        variance, mean = (widened(x).sum(axes(x)) for _ in range(2))
    return Moments(size_of(x), mean, variance)


def normalised(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


def count_of_one(device: torch.device) -> Tensor:
    """For a kernel that would divide sums by their count, and is given means."""
    return torch.ones(1, dtype=torch.int32, device=device)


class Gradients:
    """A share's backward pass, in two halves. Between them its `sums` are averaged over the whole batch.

    The first sum is the bias's gradient, and the second, times `spread`, the weight's.
    """

    def __init__(self, grad: Tensor, x: Tensor, mean: Tensor, spread: Tensor, weight: Tensor | None) -> None:
        """`spread` is one over the standard deviation."""
        layout = _layout(x)
        grad, x = grad.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
        weight = None if weight is None else weight.to(mean.dtype)
        self._operands = grad, x, mean, spread, weight
        if _fused(x):
            self.sums = torch.batch_norm_backward_reduce(*self._operands, True, False, False)[:2]
        else:
            self._centred = x - per_channel(mean, x)
            self.sums = widened(grad).sum(axes(x)), (grad * self._centred).sum(axes(x))

    def of_input(self, total: Tensor, slope: Tensor, one: Tensor) -> Tensor:
        grad, x, _, spread, weight = self._operands
        if _fused(x):
            return torch.batch_norm_backward_elemt(*self._operands, total, slope, one)
        result = self._centred.mul_(per_channel(-slope * spread.square(), x)).add_(grad).sub_(per_channel(total, x))
        return result.mul_(per_channel(spread if weight is None else spread * weight, x)).to(x.dtype)


class _MeetBothWays(torch.autograd.Function):
    """It keeps only its input, as torch's layer does."""

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = dense(x)
        own = moments_of(x)
        whole = exchange(layer, own.stacked(), pooled)
        ctx.exchange, ctx.layer, ctx.eps = exchange, layer, eps
        ctx.save_for_backward(x, weight, whole)
        ctx.mark_non_differentiable(own.mean, own.variance)
        _, mean, variance = whole
        return normalised(x, mean, variance, weight, bias, eps), own.mean, own.variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RunError(
                "create_graph=True cannot pass through whole-batch BatchNorm inside a replica's loss: use "
                "batchnorm=local, or parallel=balanced_gather (in your own script, BalancedDataParallel)."
            )
        x, weight, (count, mean, variance) = ctx.saved_tensors
        spread = (variance + ctx.eps).rsqrt()
        own = Gradients(grad, x, mean, spread, weight)
        total, slope = ctx.exchange(~ctx.layer, torch.stack(own.sums), lambda parts: parts.sum(0)) / count
        grad_x = own.of_input(total, slope, count_of_one(x.device))
        wants_weight, wants_bias = ctx.needs_input_grad[3:5]
        grad_weight = own.sums[1] * spread if wants_weight else None
        return None, None, grad_x, grad_weight, own.sums[0] if wants_bias else None, None


def syncing_both_ways(exchange: Exchange) -> Normalise:
    """For replicas that each run their own backward pass, and so must meet there too."""

    def normalise(
        layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Moments]:
        y, mean, variance = _MeetBothWays.apply(exchange, layer, x, weight, bias, eps)
        return y, Moments(size_of(x), mean, variance)

    return normalise
