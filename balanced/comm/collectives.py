"""Broadcast, gather and all-reduce between the devices of one process. Most are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, copies, fetch
from balanced.core.devices import Lane, barrier, fork, join
from balanced.core.split import spans
from balanced.utils import torch_internals

_EXACT_TIMES_ONE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


def _quick_copies(tensors: Sequence[Tensor], source: Lane, target: Lane) -> list[Tensor]:
    """`copies`, with one op for each dtype on shared hardware instead of one for each tensor."""
    if source.device != target.device:
        return copies(tensors, source, target)
    new: dict[int, Tensor] = {}
    with target.scope():
        for group in by_dtype(tensors):
            parts = [tensors[i] for i in group]
            plain = parts[0].dtype in _EXACT_TIMES_ONE and all(part.layout == torch.strided for part in parts)
            new.update(
                zip(group, torch_internals.times_one(parts) if plain else copies(parts, source, target), strict=True)
            )
    return [new[i] for i in range(len(tensors))]


def _add_to(totals: dict[int, Tensor], arrived: dict[int, Tensor]) -> None:
    """The tensors are the caller's own, so dense ones are summed in place unless that is to be differentiated."""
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


class _Spread(torch.autograd.Function):
    """Autograd runs a node on the stream of its first output, and warns if that is not the stream of a leaf it feeds.

    So the first output is an empty tensor on the source's device.
    """

    @staticmethod
    def forward(ctx: Any, source: Lane, targets: Sequence[Lane], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.source, ctx.targets = source, targets
        ctx.set_materialize_grads(False)  # an unused weight must keep its gradient of None
        barrier([source, *targets])
        results = [copy for target in targets for copy in _quick_copies(tensors, source, target)]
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
            (returned,) = spread(list(given.values()), target, [ctx.source])
            with ctx.source.scope():
                _add_to(totals, dict(zip(given, returned, strict=True)))
            del returned  # before the next ones arrive
        join([ctx.source])
        return None, None, *map(totals.get, range(count))


def spread(tensors: Sequence[Tensor], source: Lane, targets: Sequence[Lane]) -> list[list[Tensor]]:
    """A copy of `tensors` on each target. Their gradients come back summed, in the targets' order."""
    flat = _Spread.apply(source, targets, *tensors)[1:] if tensors and targets else ()
    return [list(flat[span]) for span in spans([len(tensors)] * len(targets))]


def own_node(tensor: Tensor, lane: Lane) -> Tensor:
    """`tensor`, as an input for a node that spans lanes, also where it comes from another such node.

    Autograd would add the gradient to others on the stream that both nodes share, and free it at once on `lane`'s.
    """
    if tensor.layout != torch.strided or not isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
        return tensor
    with lane.scope():
        return tensor.view_as(tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Sequence[Lane], target: Lane, dim: int, *parts: Tensor) -> Tensor:
        ctx.sources, ctx.target, ctx.dim = sources, target, dim
        ctx.sizes = [part.size(dim) for part in parts]
        with target.scope():
            join(sources)
            whole = torch.cat([fetch(p, source, target) for p, source in zip(parts, sources, strict=True)], dim)
            fork(sources)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(grad.split(ctx.sizes, ctx.dim), ctx.sources, strict=True)
        if torch.is_grad_enabled():  # for a second derivative
            grads = [spread([g], ctx.target, [lane])[0][0] for g, lane in parts]
        else:
            barrier([ctx.target, *ctx.sources])
            grads = [g if lane.index == ctx.target.index else copies([g], ctx.target, lane)[0] for g, lane in parts]
            barrier([ctx.target, *ctx.sources])
        return None, None, None, *grads


def gather(parts: Sequence[Tensor], sources: Sequence[Lane], target: Lane, dim: int = 0) -> Tensor:
    """`torch.cat` of one part from each source, on `target`."""
    whole: Tensor = _Gather.apply(sources, target, dim, *map(own_node, parts, sources))
    return whole


def pool(
    offers: Sequence[Tensor], places: Sequence[Tensor], lanes: Sequence[Lane], reduce: Callable[[Tensor], Tensor]
) -> None:
    """Write `reduce` of one small offer from each lane, stacked, to each lane's place. The host does not wait."""
    hub, near = lanes[0], []
    with hub.scope():
        join(lanes)
        result = reduce(torch.stack([fetch(offer, lane, hub) for offer, lane in zip(offers, lanes, strict=True)]))
        for place, lane in zip(places, lanes, strict=True):
            if lane.device == hub.device:
                near.append(place)
            else:
                with lane.scope():
                    place.copy_(result, non_blocking=place.is_cuda)
        torch_internals.copy_all(near, [result] * len(near))
        fork(lanes)


def stack_rows(rows: Sequence[Sequence[Tensor]], lanes: Sequence[Lane]) -> Tensor:
    """[lanes, rows, length] from a few vectors of each lane. Call it in the first lane's scope, without gradients.

    Keep `rows` until `hand_out` has made their lanes wait for this.
    """
    first, pieces = lanes[0], list[Tensor]()
    for own, lane in zip(rows, lanes, strict=True):
        if lane.device == first.device:
            pieces += own
        else:
            with lane.scope():
                pieces.append(fetch(torch.cat(list(own)), lane, first))
    join(lane for lane in lanes if lane.device == first.device)
    return torch.cat(pieces).view(len(lanes), len(rows[0]), -1)


def hand_out(rows: Sequence[Tensor], lanes: Sequence[Lane]) -> list[Sequence[Tensor]]:
    """The first lane's vectors, readable on each lane. Call it in that lane's scope, without gradients.

    Lanes on its hardware get no copy: keep the result until they have been joined.
    """
    first = lanes[0]
    near = [lane for lane in lanes if lane.device == first.device]
    fork(near)
    if len(near) == len(lanes):
        return [rows] * len(lanes)
    packed = torch.stack(list(rows))
    return [rows if lane in near else fetch(packed, first, lane).unbind() for lane in lanes]


class _Broadcast(torch.autograd.Function):
    """Its backward sums in the targets' order. Autograd's own order depends on what their threads did before."""

    @staticmethod
    def forward(ctx: Any, source: Lane, targets: Sequence[Lane], tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.source, ctx.targets = source, targets
        fork(targets)
        results = []
        for target in targets:
            with target.scope():
                results.append(target.load(tensor))
        join(targets)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.source.scope():
            return None, None, gather([grad.unsqueeze(0) for grad in grads], ctx.targets, ctx.source).sum(0)


def all_reduce(parts: Sequence[Tensor], lanes: Sequence[Lane], reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Like `pool`, but differentiable, and slower."""
    with lanes[0].scope():
        result = reduce(gather([part.unsqueeze(0) for part in parts], lanes, lanes[0]))
        return list(_Broadcast.apply(lanes[0], lanes, result))
