"""Broadcast, gather and all-reduce between the devices of one process. Most are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, carry, copies, copies_on_all, fetch
from balanced.core.devices import DeviceStream, barrier, fork, join
from balanced.core.split import spans
from balanced.utils import torch_internals

Reduce = Callable[[Tensor], Tensor]  # of one tensor from each replica, stacked


def _add_to(totals: dict[int, Tensor], arrived: dict[int, Tensor]) -> None:
    """Add gradients to `totals`, in place if they are dense and the sum is not to be differentiated."""
    old, new = [], []
    for i, grad in arrived.items():
        if i not in totals:
            totals[i] = grad
        elif torch.is_grad_enabled() or not totals[i].layout == grad.layout == torch.strided:
            totals[i] = totals[i] + grad
        else:
            old.append(totals[i])
            new.append(grad)
    for group in by_dtype(new):
        torch_internals.add_all([old[i] for i in group], [new[i] for i in group])


class _Broadcast(torch.autograd.Function):
    """Copies tensors to the targets. Backward sums their gradients in the targets' order, not in autograd's.

    Autograd runs a node on the stream of its first output, and warns if that is not the stream of a leaf it feeds.
    So the first output is an empty tensor on the source's device.
    """

    @staticmethod
    def forward(
        ctx: Any, source: DeviceStream, targets: Sequence[DeviceStream], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.source, ctx.targets = source, targets
        ctx.set_materialize_grads(False)  # an unused weight must keep its gradient of None
        barrier([source, *targets])
        results = [copy for own in copies_on_all(tensors, source, targets) for copy in own]
        barrier([source, *targets])
        wanted = ctx.needs_input_grad[2:] * len(targets)
        ctx.mark_non_differentiable(*(copy for copy, needed in zip(results, wanted, strict=True) if not needed))
        return torch.empty(0, device=source.device), *results

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(grads) // len(ctx.targets)
        totals: dict[int, Tensor] = {}
        for target, span in zip(ctx.targets, spans([count] * len(ctx.targets)), strict=True):
            given = {i: grad for i, grad in enumerate(grads[span]) if grad is not None}
            (returned,) = broadcast(list(given.values()), target, [ctx.source])
            with ctx.source.scope():
                _add_to(totals, dict(zip(given, returned, strict=True)))
            del returned  # before the next ones arrive
        join([ctx.source])
        return None, None, *map(totals.get, range(count))


def broadcast(tensors: Sequence[Tensor], source: DeviceStream, targets: Sequence[DeviceStream]) -> list[list[Tensor]]:
    """A copy of `tensors` on each target. Their gradients come back summed, in the targets' order."""
    flat = _Broadcast.apply(source, targets, *tensors)[1:] if tensors and targets else ()
    return [list(flat[span]) for span in spans([len(tensors)] * len(targets))]


def own_node(tensor: Tensor, stream: DeviceStream) -> Tensor:
    """`tensor`, as an input for a node that spans streams, also where it comes from another such node.

    Autograd would add the gradient to others on the stream that both nodes share, and free it at once on `stream`.
    """
    if tensor.layout != torch.strided or not isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
        return tensor
    with stream.scope():
        return tensor.view_as(tensor)


class _Gather(torch.autograd.Function):
    """Concatenates the sources' parts on the target. Backward sends each source its part of the gradient."""

    @staticmethod
    def forward(ctx: Any, sources: Sequence[DeviceStream], target: DeviceStream, dim: int, *parts: Tensor) -> Tensor:
        ctx.sources, ctx.target, ctx.dim = sources, target, dim
        ctx.sizes = [part.size(dim) for part in parts]
        with target.scope():
            join(sources)
            whole = torch.cat([fetch(p, source, target) for p, source in zip(parts, sources, strict=True)], dim)
            fork(sources)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, target = zip(grad.split(ctx.sizes, ctx.dim), ctx.sources, strict=True), ctx.target
        if torch.is_grad_enabled():  # for a second derivative
            grads = [broadcast([g], target, [stream])[0][0] for g, stream in parts]
        else:
            barrier([target, *ctx.sources])
            grads = [g if stream.index == target.index else copies([g], target, stream)[0] for g, stream in parts]
            barrier([target, *ctx.sources])
        return None, None, None, *grads


def gather(parts: Sequence[Tensor], sources: Sequence[DeviceStream], target: DeviceStream, dim: int = 0) -> Tensor:
    """`torch.cat` of one part from each source, on `target`."""
    whole: Tensor = _Gather.apply(sources, target, dim, *map(own_node, parts, sources))
    return whole


def all_reduce_in_place(parts: Sequence[Tensor], streams: Sequence[DeviceStream], reduce: Reduce) -> list[Tensor]:
    """`reduce` of one small tensor from each device, on each. It overwrites the parts. The host does not wait."""
    first = streams[0]
    with first.scope():
        gathered = parts[0].new_empty(len(parts), *parts[0].shape)
        for part, row, stream in zip(parts, gathered.unbind(), streams, strict=True):
            carry(part, row, first, stream)
        result = reduce(gathered)
        for part, stream in zip(parts[1:], streams[1:], strict=True):
            carry(result, part, first, stream)
    return [result, *parts[1:]]


def all_gather_into(parts: Sequence[Tensor], places: Sequence[Tensor], streams: Sequence[DeviceStream]) -> None:
    """Fill each device's place with a row from each device, and with zeros past those. The host does not wait."""
    first, gathered = streams[0], places[0]
    with first.scope():
        rows = gathered.unbind()
        for part, row, stream in zip(parts, rows, streams, strict=False):
            carry(part, row, first, stream)
        if len(rows) > len(parts):
            gathered[len(parts) :].zero_()
        for place, stream in zip(places[1:], streams[1:], strict=True):
            carry(gathered, place, first, stream)


def all_reduce(parts: Sequence[Tensor], streams: Sequence[DeviceStream], reduce: Reduce) -> list[Tensor]:
    """`reduce` of one tensor from each device, on each. Unlike `all_reduce_in_place` it is differentiable."""
    with streams[0].scope():
        result = reduce(gather([part.unsqueeze(0) for part in parts], streams, streams[0]))
        return [copy for (copy,) in broadcast([result], streams[0], streams)]
