"""SyncBatchNorm in one autograd graph, which the caller's single `backward()` runs.

The host pays for every op and node, so a layer is one node over the shares of all replicas.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from balanced.comm.collectives import all_reduce, all_reduce_in_place, own_node
from balanced.core.devices import DeviceStream, fork, join
from balanced.replication.parallel_apply import ReplicaContext
from balanced.replication.sync_batchnorm.functional import Normalise, Normalised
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
from balanced.replication.sync_batchnorm.moments import axes, moments_of, per_channel, pooled, size_of, widened
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.utils.second_pass import past_checkpointing


class _Share(NamedTuple):
    """One replica's arguments to a layer, and its message to the others."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    message: Tensor
    saver: Any  # the `_SaveInput` node that has saved `x`, if one has


class _Call(NamedTuple):
    """What a replica saw in one call of a layer."""

    own: Statistics
    whole: Statistics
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


class _Layer(torch.autograd.Function):
    """One call of a layer on all replicas. Apply it in the first's scope, with its weight and bias, then all inputs.

    The other replicas hold copies of those two, so the first gets their whole gradient. `wholes` is filled with each
    replica's copy of the whole batch's statistics.
    """

    @staticmethod
    def forward(
        ctx: Any,
        joint: "JointBatchNorm",
        wholes: list[Statistics],
        eps: float,
        shares: dict[DeviceStream, _Share],
        *_: Any,
    ) -> tuple[Tensor, ...]:
        streams, outputs, saved = list(shares), [], list[Tensor | None]()
        size = sum(size_of(share.x) for share in shares.values())
        messages = all_reduce_in_place([share.message for share in shares.values()], streams, pooled_message)
        for stream, (x, weight, bias, _sent, saver), message in zip(streams, shares.values(), messages, strict=True):
            mean, invstd, _count = opened(message)
            with stream.scope():
                outputs.append(normalised(x, mean, invstd, weight, bias))
            wholes.append(Statistics(size, mean, invstd))
            saved += None if saver else x, weight
        ctx.streams, ctx.eps, ctx.wholes, ctx.size = streams, eps, wholes, max(size, 1)
        ctx.running, ctx.constants = joint.running, joint.constants
        ctx.savers = [share.saver for share in shares.values()]
        ctx.save_for_backward(*saved)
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
        saved, inputs = ctx.saved_tensors, []
        for stream, saver, x, weight in zip(ctx.streams, ctx.savers, saved[::2], saved[1::2], strict=True):
            if saver:
                with stream.scope():
                    (x,) = saver.saved_tensors
            inputs.append((x, weight))
        results = (_differentiable if torch.is_grad_enabled() else _quick)(ctx, inputs, grads)
        join(ctx.streams)
        wanted = zip(results, ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(grad if needed else None for grad, needed in wanted)


def _quick(ctx: Any, inputs: Sequence[tuple[Tensor, Tensor | None]], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the weight, the bias and each input, from each replica's input and weight."""
    streams, halves, sums, results = ctx.streams, [], [], list[Tensor]()
    for stream, (x, weight), grad, (_, mean, invstd) in zip(streams, inputs, grads, ctx.wholes, strict=True):
        with stream.scope():
            halves.append(Gradients(grad, x, mean, invstd, weight))
            sums.append(torch.cat(halves[-1].sums))

    size: int = ctx.size

    def averaged(parts: Tensor) -> Tensor:
        totals = summed(parts)
        total, slope = totals.chunk(2)
        results.extend([slope * ctx.wholes[0].invstd, total])
        return totals / size

    for stream, half, averages in zip(streams, halves, all_reduce_in_place(sums, streams, averaged), strict=True):
        with stream.scope():
            results.append(half.of_input(averages, ctx.constants[stream]))
    return results


def _differentiable(ctx: Any, inputs: Sequence[tuple[Tensor, Tensor | None]], grads: Sequence[Tensor]) -> list[Tensor]:
    """The same from ordinary ops, for a second derivative."""
    streams, own, terms, sums = ctx.streams, [], [], []
    for stream, (x, _) in zip(streams, inputs, strict=True):
        with stream.scope():
            own.append(moments_of(x))
    wholes = all_reduce(own, streams, pooled)
    for stream, (x, weight), given, whole in zip(streams, inputs, grads, wholes, strict=True):
        with stream.scope():
            grad = widened(stream.load(given))  # it will be saved, so it must be this stream's memory
            invstd = (whole[2] + ctx.eps).rsqrt()
            unit = (x - per_channel(whole[1], x)) * per_channel(invstd, x)
            terms.append((grad, unit, per_channel(invstd if weight is None else invstd * weight, x)))
            sums.append(torch.stack([grad.sum(axes(x)), (grad * unit).sum(axes(x))]))
    totals = all_reduce(sums, streams, summed)
    with streams[0].scope():
        results = [totals[0][1], totals[0][0]]
    for stream, (x, _), (grad, unit, scale), both in zip(streams, inputs, terms, totals, strict=True):
        with stream.scope():
            total, slope = (per_channel(row, grad) for row in both / ctx.size)
            results.append(((grad - total - unit * slope) * scale).to(x.dtype))
    return results


class JointBatchNorm:
    """SyncBatchNorm for one pass of all replicas."""

    def __init__(self, numbers: Iterator[int]) -> None:
        """`numbers` counts the nodes of all passes."""
        self._numbers = numbers
        self.running = [True]  # emptied once all replicas have returned; the nodes hold it, and must not hold all this
        self._calls: defaultdict[tuple[DeviceStream, int], list[_Call]] = defaultdict(list)
        self.constants: defaultdict[DeviceStream, Constants] = defaultdict(Constants)
        self.contexts: dict[DeviceStream, ReplicaContext] = {}  # each job enters its own

    def at(self, stream: DeviceStream) -> Normalise:
        """The `Normalise` of one replica."""
        return partial(self._normalise, stream)

    def _normalise(
        self, stream: DeviceStream, layer: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Normalised:
        differentiable, x = torch.is_grad_enabled(), dense(x)
        keep = x.requires_grad and differentiable and torch_internals.saves_through_hooks()
        x = _SaveInput.apply(x) if keep else own_node(x, stream)
        calls, recorded = self._calls[stream, layer], None
        with past_checkpointing():
            if torch_internals.in_backward():
                y = normalised(x, *_first_run(calls, x, eps)[1:], weight, bias)
            else:
                own = statistics_of(x, eps)
                share = _Share(x, weight, bias, self.constants[stream].message(own), x.grad_fn if keep else None)
                y, whole, is_first = self.contexts[stream].collective(layer, share, partial(self._normalise_all, eps))
                calls.append(_Call(own, whole, differentiable))
                recorded = whole if is_first and whole.size else None
        return _TriggerRecompute.apply(y) if keep else y, recorded

    def _normalise_all(self, eps: float, shares: dict[DeviceStream, _Share]) -> list[tuple[Tensor, Statistics, bool]]:
        """Each replica's output, its copy of the whole batch's statistics, and whether it is to record those."""
        wholes: list[Statistics] = []
        stream, first = next(iter(shares.items()))
        with stream.scope():
            outputs = _Layer.apply(self, wholes, eps, shares, first.weight, first.bias, *[s.x for s in shares.values()])
        if (node := outputs[0].grad_fn) is not None:
            # Behind the replicas' own nodes, and in one order whichever thread made it: sums must not depend on timing.
            torch_internals.set_priority(node, next(self._numbers))
        return [(y, whole, whole is wholes[0]) for y, whole in zip(outputs, wholes, strict=True)]


def _first_run(calls: Sequence[_Call], x: Tensor, eps: float) -> Statistics:
    """The whole batch's statistics for a layer that activation checkpointing runs again, on one replica alone."""
    call = calls[0]
    if len(calls) > 1:
        size, mean, invstd = statistics_of(x, eps)

        def distance(own: Statistics) -> float:
            return abs(own.size - size) + float((own.mean - mean).norm() + (own.invstd - invstd).norm())

        call = min(calls, key=lambda each: distance(each.own))
    if torch.is_grad_enabled() and not call.differentiable:
        raise RunError("Whole-batch BatchNorm cannot be checkpointed reentrantly: pass use_reentrant=False.")
    return call.whole
