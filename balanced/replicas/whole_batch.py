"""Normalising one share with the moments of the whole batch.

Moments are tensors of shape [3, channels]: count, mean and biased variance.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.errors import RunError

Exchange = Callable[[Hashable, Tensor, Callable[[Tensor], Tensor]], Tensor]
# (layer, input, weight, bias, eps) -> the output, and the share's own moments
Normalise = Callable[[int, Tensor, Tensor | None, Tensor | None, float], tuple[Tensor, Tensor]]


def pooled(moments: Tensor) -> Tensor:
    """The moments of the union, from [replicas, 3, channels]. No squares of means, which would cancel."""
    count, mean, variance = moments.unbind(1)
    total = count.sum(0)
    weight = (count / total).detach()
    centre = (weight * mean).sum(0)
    return torch.stack([total, centre, (weight * (variance + (mean - centre).square())).sum(0)])


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view([-1] + [1] * (like.dim() - 2))


def _moments(x: Tensor, fused: bool = False) -> Tensor:
    count = x.numel() // x.size(1)
    if fused and count:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    else:
        variance, mean = (
            torch.var_mean(_widened(x), _axes(x), correction=0) if count else (_widened(x).sum(_axes(x)),) * 2
        )
    return torch.stack([torch.full_like(mean, count), mean, variance])


def in_one_graph(pool: Callable[[int, Tensor], Tensor]) -> Normalise:
    """From ordinary ops, for a `pool` that autograd can follow into the other replicas."""

    def normalise(
        layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        wide = _widened(x)
        own = _moments(wide)
        _, mean, variance = pool(layer, own)
        scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        return torch.addcmul(_per_channel(shift, x), wide, _per_channel(scale, x)).to(x.dtype), own

    return normalise


class _MeetBothWays(torch.autograd.Function):
    """It keeps only its input, as torch's layer does, and on CUDA runs the kernels of torch's SyncBatchNorm."""

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        ctx.fused = x.is_cuda and x.numel() > 0
        ctx.layout = (
            torch.channels_last if x.is_contiguous(memory_format=torch.channels_last) else torch.contiguous_format
        )
        x = x.contiguous(memory_format=ctx.layout)
        own = _moments(x, ctx.fused)
        whole = exchange(layer, own, pooled)
        weight, bias = (None if each is None else each.to(whole.dtype) for each in (weight, bias))
        ctx.exchange, ctx.layer, ctx.eps = exchange, layer, eps
        ctx.save_for_backward(x, weight, whole)
        ctx.mark_non_differentiable(own)
        return F.batch_norm(x, whole[1], whole[2], weight, bias, False, 0.0, eps), own

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RunError(
                "create_graph=True cannot pass through whole-batch BatchNorm inside a replica's loss: use "
                "batchnorm=local, or parallel=balanced_gather (in your own script, BalancedDataParallel)."
            )
        x, weight, (count, mean, variance) = ctx.saved_tensors
        grad, spread = grad.contiguous(memory_format=ctx.layout), (variance + ctx.eps).rsqrt()
        if ctx.fused:
            sums = torch.batch_norm_backward_reduce(grad, x, mean, spread, weight, True, False, False)[:2]
        else:
            centred = x - _per_channel(mean, x)
            sums = _widened(grad).sum(_axes(x)), (grad * centred).sum(_axes(x))
        total, slope = ctx.exchange(~ctx.layer, torch.stack(sums), lambda parts: parts.sum(0)) / count
        if ctx.fused:
            one = torch.ones(1, dtype=torch.int32, device=x.device)  # the sums are means already
            grad_x = torch.batch_norm_backward_elemt(grad, x, mean, spread, weight, total, slope, one)
        else:
            grad_x = centred.mul_(_per_channel(-slope * spread.square(), x)).add_(grad).sub_(_per_channel(total, x))
            grad_x = grad_x.mul_(_per_channel(spread if weight is None else spread * weight, x)).to(x.dtype)
        wants_weight, wants_bias = ctx.needs_input_grad[3:5]
        return None, None, grad_x, sums[1] * spread if wants_weight else None, sums[0] if wants_bias else None, None


def meeting_both_ways(exchange: Exchange) -> Normalise:
    """For replicas that each run their own backward pass, and so must meet there too."""
    return lambda *arguments: _MeetBothWays.apply(exchange, *arguments)
