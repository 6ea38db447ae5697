"""The arithmetic of SyncBatchNorm on one share. On CUDA it runs the kernels of torch's SyncBatchNorm.

The host pays for every op, so a replica sends one vector for a layer, its message: the mean of each channel, the
`invstd` of each, which is 1 / sqrt(variance + eps), and the count of values in a channel.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from balanced.replication.sync_batchnorm.moments import axes, mixed, per_channel, size_of, widened


class Statistics(NamedTuple):
    """What normalises each channel, over a share or the whole batch."""

    size: int  # values per channel
    mean: Tensor
    invstd: Tensor


def _constant(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full([1], value, dtype=dtype, device=device)


class Constants:
    """One replica's one-element tensors, which its layers share. Use them on its stream, and in one CUDA graph."""

    def __init__(self) -> None:
        self._get = lru_cache(16)(_constant)

    def message(self, own: Statistics) -> Tensor:
        """What the replica sends for a layer."""
        return torch.cat([own.mean, own.invstd, self._get(own.size, own.mean.dtype, own.mean.device)])

    def one(self, device: torch.device) -> Tensor:
        """The count for a kernel that would divide sums by their count, and is given means."""
        return self._get(1, torch.int32, device)


def opened(messages: Tensor) -> tuple[Tensor, ...]:
    """The mean, `invstd` and count in a message, or in a row of them for each replica."""
    channels = messages.size(-1) // 2
    return messages.split_with_sizes([channels, channels, 1], -1)


def pooled_message(messages: Tensor) -> Tensor:
    """The whole batch's message, from a row for each replica. A row of zeros stands for an idle one."""
    means, invstds, counts = opened(messages)
    invstds = invstds.masked_fill(counts == 0, 1)
    total, counts = counts.sum(0), counts.clamp(min=torch.finfo(counts.dtype).tiny)
    if messages.is_cuda:
        # The kernel counts in 32 bits unless its input, which it does not read, is too large for that.
        like = messages.as_strided([2**31, means.size(1)], [0, 1])
        pooled = torch.batch_norm_gather_stats_with_counts(like, means, invstds, None, None, 0.0, 0.0, counts.view(-1))
        return torch.cat([*pooled, total])
    mean, variance = mixed(counts / total.clamp(min=1), means, invstds.pow(-2))  # eps is in each variance
    return torch.cat([mean, variance.rsqrt(), total])


def summed(parts: Tensor) -> Tensor:
    """The sum of a row from each replica."""
    return parts.sum(0)


def _fused(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > 0


def _layout(x: Tensor) -> torch.memory_format:
    last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    return last if x.is_contiguous(memory_format=last) else torch.contiguous_format


def dense(x: Tensor) -> Tensor:
    """`x` in a layout that the kernels take."""
    return x if x.is_contiguous() else x.contiguous(memory_format=_layout(x))


def _cast(values: Tensor | None, like: Tensor) -> Tensor | None:
    return values if values is None or values.dtype is like.dtype else values.to(like.dtype)


def statistics_of(x: Tensor, eps: float) -> Statistics:
    """The statistics of a `dense` share, without gradients."""
    x = x.detach()
    if _fused(x):
        return Statistics(size_of(x), *torch.batch_norm_stats(x, eps))
    if x.numel():
        variance, mean = torch.var_mean(widened(x), axes(x), correction=0)
        return Statistics(size_of(x), mean, variance.add_(eps).rsqrt_())
    zeros = widened(x).sum(axes(x))
    return Statistics(0, zeros, zeros + 1)


def normalised(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """BatchNorm's output for a `dense` share and the given statistics."""
    weight, bias = _cast(weight, mean), _cast(bias, mean)
    if _fused(x):
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.0)
    return torch.batch_norm(x, weight, bias, mean, invstd.pow(-2), False, 0.0, 0.0, False)


class Gradients:
    """A share's backward pass, in two halves. Between them its `sums` are averaged over the whole batch.

    The first sum is the bias's gradient, and the second, times `invstd`, the weight's.
    """

    def __init__(self, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None) -> None:
        if not (x.is_contiguous() and grad.is_contiguous()):
            layout = _layout(x)
            grad, x = grad.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
        self._operands, self._fused = (grad, x, mean, invstd, _cast(weight, mean)), _fused(x)
        if self._fused:
            self.sums = torch.batch_norm_backward_reduce(*self._operands, True, False, False)[:2]
        else:
            self._centred = x - per_channel(mean, x)
            self.sums = widened(grad).sum(axes(x)), (grad * self._centred).sum(axes(x))

    def of_input(self, averages: Tensor, constants: Constants) -> Tensor:
        """The input's gradient, from the whole batch's averages of `sums`, end to end."""
        grad, x, mean, invstd, weight = self._operands
        total, slope = averages.split_with_sizes([mean.size(0)] * 2)
        if self._fused:
            return torch.batch_norm_backward_elemt(*self._operands, total, slope, constants.one(x.device))
        result = self._centred.mul_(per_channel(-slope * invstd.square(), x)).add_(grad).sub_(per_channel(total, x))
        return result.mul_(per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)
