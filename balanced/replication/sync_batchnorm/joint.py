"""SyncBatchNorm in one autograd graph, which the caller's single `backward()` runs.

The host pays for every op and node, so a layer is one node over the shares of all replicas.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from balanced.comm.collectives import all_reduce, broadcast_rows, gather_rows, own_node
from balanced.core.devices import DeviceStream, fork, join
from balanced.replication.parallel_apply import ReplicaContext
from balanced.replication.sync_batchnorm.functional import (
    Gradients,
    Moments,
    Normalise,
    Normalised,
    axes,
    count_of_one,
    dense,
    mixed,
    moments_of,
    normalised,
    per_channel,
    pooled,
    widened,
)
from balanced.utils import torch_internals
from balanced.utils.errors import RunError


class _Share(NamedTuple):
    """One replica's arguments to a layer."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    saver: Any = None  # the `_SaveInput` node that has saved `x`, if one has


class _Call(NamedTuple):
    """What a replica saw in one call of a layer."""

    own: Moments
    whole: Moments
    differentiable: bool


class _SaveInput(torch.autograd.Function):
    """Saves a share through its own replica's hooks, which the thread that makes the joint node does not have."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _TriggerRecompute(torch.autograd.Function):
    """Has a checkpoint recompute in its own GPU's backward thread. The joint node's thread would race with that."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y.new_empty(0))
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return grad


@contextmanager
def _past_checkpointing() -> Iterator[None]:
    """What runs inside is no part of this thread's activation checkpointing."""
    with ExitStack() as stack:
        if torch_internals.saves_through_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t))
            stack.enter_context(torch_internals.past_selective_checkpointing())
        yield


def _fractions(stream: DeviceStream, dtype: torch.dtype, values: tuple[float, ...]) -> Tensor:
    return stream.load(torch.tensor(values, dtype=dtype, device="cpu").unsqueeze(1))


class _Layer(torch.autograd.Function):
    """One call of a layer on all replicas. Apply it in the first's scope, with its weight and bias, then all inputs.

    The other replicas hold copies of those two, so the first gets their whole gradient. `seen` is filled with each
    share's own moments and the whole batch's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        joint: "JointBatchNorm",
        seen: list[tuple[Moments, Moments]],
        eps: float,
        shares: dict[DeviceStream, _Share],
        *_: Any,
    ) -> tuple[Tensor, ...]:
        streams, inputs, own = list(shares), [], []
        for stream, share in shares.items():
            with stream.scope():
                inputs.append(dense(share.x))
                own.append(moments_of(inputs[-1]))
        size = sum(each.size for each in own)
        ctx.size = max(size, 1)
        means, variances = gather_rows([each[1:] for each in own], streams).unbind(1)
        fractions = joint.fractions(streams[0], means.dtype, tuple(each.size / ctx.size for each in own))
        mean, variance = mixed(fractions, means, variances)
        wholes = broadcast_rows([mean, variance, (variance + eps).rsqrt()], streams)

        outputs = []
        for (stream, share), x, (mean, variance, _invstd) in zip(shares.items(), inputs, wholes, strict=True):
            with stream.scope():
                outputs.append(normalised(x, mean, variance, share.weight, share.bias, eps))
        seen += [(each, Moments(size, *whole[:2])) for each, whole in zip(own, wholes, strict=True)]
        ctx.streams, ctx.eps, ctx.wholes, ctx.one = streams, eps, wholes, joint.one
        ctx.running, ctx.savers = joint.running, [share.saver for share in shares.values()]
        ctx.save_for_backward(*(t for s in shares.values() for t in (None if s.saver else s.x, s.weight)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd gives the node one stream, so the replicas' streams start from that stream and end by joining it."""
        if ctx.running:
            raise RunError(
                "A gradient cannot be taken through whole-batch BatchNorm inside a replica, as autograd.grad with "
                "create_graph=True does for a gradient penalty. Take it outside, on the output of net(x), or use "
                "batchnorm=local."
            )
        fork(ctx.streams)
        saved, shares = ctx.saved_tensors, []
        for stream, saver, x, weight in zip(ctx.streams, ctx.savers, saved[::2], saved[1::2], strict=True):
            if saver:
                with stream.scope():
                    (x,) = saver.saved_tensors
            shares.append(_Share(x, weight, None))
        results = (_differentiable if torch.is_grad_enabled() else _quick)(ctx, shares, grads)
        wanted = zip(results, ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(grad if needed else None for grad, needed in wanted)


def _quick(ctx: Any, shares: Sequence[_Share], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the weight, the bias and each input."""
    streams, halves = ctx.streams, []
    for stream, share, grad, (mean, _, invstd) in zip(streams, shares, grads, ctx.wholes, strict=True):
        with stream.scope():
            halves.append(Gradients(grad, share.x, mean, invstd, share.weight))
    with streams[0].scope():
        sums = gather_rows([half.sums for half in halves], streams).sum(0)
        averages = broadcast_rows((sums / ctx.size).unbind(), streams)
        total, slope = sums.unbind()
        results = [slope * ctx.wholes[0][2], total]
    for stream, half, (total, slope) in zip(streams, halves, averages, strict=True):
        with stream.scope():
            results.append(half.of_input(total, slope, ctx.one(stream)))
    join(streams)  # before `averages`, which all of them read, is freed
    return results


def _differentiable(ctx: Any, shares: Sequence[_Share], grads: Sequence[Tensor]) -> list[Tensor]:
    """The same from ordinary ops, for a second derivative."""
    streams, own, terms, sums = ctx.streams, [], [], []
    for stream, share in zip(streams, shares, strict=True):
        with stream.scope():
            own.append(moments_of(share.x).stacked())
    wholes = all_reduce(own, streams, pooled)
    for stream, (x, weight, *_), given, whole in zip(streams, shares, grads, wholes, strict=True):
        with stream.scope():
            grad = widened(stream.load(given))  # it will be saved, so it must be this stream's memory
            invstd = (whole[2] + ctx.eps).rsqrt()
            unit = (x - per_channel(whole[1], x)) * per_channel(invstd, x)
            terms.append((grad, unit, per_channel(invstd if weight is None else invstd * weight, x)))
            sums.append(torch.stack([grad.sum(axes(x)), (grad * unit).sum(axes(x))]))
    totals = all_reduce(sums, streams, lambda parts: parts.sum(0))
    with streams[0].scope():
        results = [totals[0][1], totals[0][0]]
    for stream, share, (grad, unit, scale), summed in zip(streams, shares, terms, totals, strict=True):
        with stream.scope():
            total, slope = (per_channel(row, grad) for row in summed / ctx.size)
            results.append(((grad - total - unit * slope) * scale).to(share.x.dtype))
    join(streams)
    return results


class JointBatchNorm:
    """SyncBatchNorm for one pass. Keep it until the streams have passed a barrier: they read each other's moments."""

    def __init__(self, numbers: Iterator[int]) -> None:
        """`numbers` counts the nodes of all passes."""
        self._numbers = numbers
        self.running = [True]  # emptied once all replicas have returned; the nodes hold it, and must not hold all this
        self._calls: defaultdict[tuple[DeviceStream, int], list[_Call]] = defaultdict(list)
        self.fractions = cache(_fractions)
        self.one = cache(lambda stream: count_of_one(stream.device))

    def at(self, context: ReplicaContext) -> Normalise:
        """The `Normalise` of one replica."""
        return partial(self._normalise, context)

    def _normalise(
        self, context: ReplicaContext, layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Normalised:
        keep = x.requires_grad and torch.is_grad_enabled() and torch_internals.saves_through_hooks()
        x = _SaveInput.apply(x) if keep else own_node(x, context.stream)
        share = _Share(x, weight, bias, x.grad_fn if keep else None)
        if torch_internals.in_backward():
            with _past_checkpointing():
                y, moments = self._recompute(self._calls[context.stream, layer], share, eps), None
        else:
            y, moments = context.collective(layer, share, partial(self._normalise_all, layer, eps))
        return _TriggerRecompute.apply(y) if keep else y, moments

    def _normalise_all(self, layer: int, eps: float, shares: dict[DeviceStream, _Share]) -> list[Normalised]:
        """Each replica's output. The first records the whole batch's moments, so the others have none to record."""
        seen: list[tuple[Moments, Moments]] = []
        stream, first = next(iter(shares.items()))
        with stream.scope(), _past_checkpointing():
            outputs = _Layer.apply(self, seen, eps, shares, first.weight, first.bias, *(s.x for s in shares.values()))
        if outputs[0].grad_fn is not None:
            # Behind the replicas' own nodes, and in one order whichever thread made it: sums must not depend on timing.
            torch_internals.set_priority(outputs[0].grad_fn, next(self._numbers))
        for stream, (own, whole) in zip(shares, seen, strict=True):
            self._calls[stream, layer].append(_Call(own, whole, torch.is_grad_enabled()))
        whole = seen[0][1]
        return [(y, whole if whole.size and not i else None) for i, y in enumerate(outputs)]

    @staticmethod
    def _recompute(calls: Sequence[_Call], share: _Share, eps: float) -> Tensor:
        """A layer that activation checkpointing runs again, on one replica alone, with the first run's moments."""
        x, call = dense(share.x), calls[0]
        if len(calls) > 1:
            with torch.no_grad():
                own = moments_of(x).stacked()
            call = min(calls, key=lambda each: float((each.own.stacked() - own).norm()))
        if torch.is_grad_enabled() and not call.differentiable:
            raise RunError("Whole-batch BatchNorm cannot be checkpointed reentrantly: pass use_reentrant=False.")
        return normalised(x, call.whole.mean, call.whole.variance, share.weight, share.bias, eps)
