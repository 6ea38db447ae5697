"""The moments of a share and of the whole batch, from ordinary ops.

Stacked moments have the shape [3, channels]: count, mean and biased variance.
"""

import torch
from torch import Tensor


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


def moments_of(x: Tensor) -> Tensor:
    """A share's stacked moments, which are differentiable."""
    if x.numel():
        variance, mean = torch.var_mean(widened(x), axes(x), correction=0)
    else:
        variance = mean = widened(x).sum(axes(x))
    return torch.stack([torch.full_like(mean, size_of(x)), mean, variance])
