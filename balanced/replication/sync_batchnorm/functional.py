"""Normalising one share with the moments of the whole batch. On CUDA it runs the kernels of torch's SyncBatchNorm.

Stacked moments have the shape [3, channels]: count, mean and biased variance.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.utils.errors import RunError


class Moments(NamedTuple):
    """The count, mean and variance of each channel, over a share or the whole batch."""

    size: int  # values per channel
    mean: Tensor
    variance: Tensor

    def stacked(self) -> Tensor:
        return torch.stack([torch.full_like(self.mean, self.size), self.mean, self.variance])


Exchange = Callable[[Hashable, Tensor, Reduce], Tensor]  # one replica's side of an all-reduce; the key names the layer
Normalised = tuple[Tensor, Moments | None]  # the output, and this replica's part in the running statistics, if any
Normalise = Callable[[int, Tensor, Tensor | None, Tensor | None, float], Normalised]  # (layer, x, weight, bias, eps)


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
    """The dtype in which to add up `x`: fp64 for fp64, and else fp32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    """`x` in its `wide_dtype`."""
    return x.to(wide_dtype(x))


def axes(x: Tensor) -> list[int]:
    """The axes that BatchNorm reduces: all but the channels."""
    return [0, *range(2, x.dim())]


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """A value for each channel, shaped to broadcast against `like`."""
    return values.view([-1] + [1] * (like.dim() - 2))


def size_of(x: Tensor) -> int:
    """The number of values in each channel."""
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
    """A share's moments. Where gradients are recorded they are differentiable. Elsewhere `x` must be `dense`."""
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
    """BatchNorm's output for the given moments."""
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


def count_of_one(device: torch.device) -> Tensor:
    """The count for a kernel that would divide sums by their count, and is given means."""
    return torch.ones(1, dtype=torch.int32, device=device)


class Gradients:
    """A share's backward pass, in two halves. Between them its `sums` are averaged over the whole batch.

    The first sum is the bias's gradient, and the second, times `invstd`, the weight's.
    """

    def __init__(self, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None) -> None:
        layout = _layout(x)
        grad, x = grad.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
        weight = None if weight is None else weight.to(mean.dtype)
        self._operands = grad, x, mean, invstd, weight
        if _fused(x):
            self.sums = torch.batch_norm_backward_reduce(*self._operands, True, False, False)[:2]
        else:
            self._centred = x - per_channel(mean, x)
            self.sums = widened(grad).sum(axes(x)), (grad * self._centred).sum(axes(x))

    def of_input(self, total: Tensor, slope: Tensor, one: Tensor) -> Tensor:
        """The input's gradient, from the whole batch's averages of `sums` and a `count_of_one`."""
        grad, x, _, invstd, weight = self._operands
        if _fused(x):
            return torch.batch_norm_backward_elemt(*self._operands, total, slope, one)
        result = self._centred.mul_(per_channel(-slope * invstd.square(), x)).add_(grad).sub_(per_channel(total, x))
        return result.mul_(per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


class _SyncBatchNorm(torch.autograd.Function):
    """One replica's layer, with an all-reduce in forward and another in backward. It saves its input, as torch does."""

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
        invstd = (variance + ctx.eps).rsqrt()
        own = Gradients(grad, x, mean, invstd, weight)
        total, slope = ctx.exchange(~ctx.layer, torch.stack(own.sums), lambda parts: parts.sum(0)) / count
        grad_x = own.of_input(total, slope, count_of_one(x.device))
        wants_weight, wants_bias = ctx.needs_input_grad[3:5]
        grad_weight = own.sums[1] * invstd if wants_weight else None
        return None, None, grad_x, grad_weight, own.sums[0] if wants_bias else None, None


def sync_per_replica(exchange: Exchange) -> Normalise:
    """SyncBatchNorm for a replica that runs its own backward pass, and so must all-reduce there too."""

    def normalise(layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
        y, mean, variance = _SyncBatchNorm.apply(exchange, layer, x, weight, bias, eps)
        return y, Moments(size_of(x), mean, variance)

    return normalise
