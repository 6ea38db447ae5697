"""Broadcast, gather and all-reduce between the devices of one process. Most are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from balanced.comm.copy import by_dtype, copies, fetch
from balanced.core.devices import DeviceStream, barrier, fork, join
from balanced.core.split import spans
from balanced.utils import torch_internals

_EXACT_TIMES_ONE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


def _quick_copies(tensors: Sequence[Tensor], source: DeviceStream, target: DeviceStream) -> list[Tensor]:
    """`copies`, with one op for each dtype on shared hardware instead of one for each tensor."""
    if source.device != target.device:
        return copies(tensors, source, target)
    new: dict[int, Tensor] = {}
    with target.scope():
        for group in by_dtype(tensors):
            parts = [tensors[i] for i in group]
            plain = parts[0].dtype in _EXACT_TIMES_ONE and all(part.layout == torch.strided for part in parts)
            new.update(
                zip(group, torch_internals.products(parts, 1) if plain else copies(parts, source, target), strict=True)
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
    def forward(
        ctx: Any, source: DeviceStream, targets: Sequence[DeviceStream], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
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


def spread(tensors: Sequence[Tensor], source: DeviceStream, targets: Sequence[DeviceStream]) -> list[list[Tensor]]:
    """A copy of `tensors` on each target. Their gradients come back summed, in the targets' order."""
    flat = _Spread.apply(source, targets, *tensors)[1:] if tensors and targets else ()
    return [list(flat[span]) for span in spans([len(tensors)] * len(targets))]


def own_node(tensor: Tensor, stream: DeviceStream) -> Tensor:
    """`tensor`, as an input for a node that spans lanes, also where it comes from another such node.

    Autograd would add the gradient to others on the stream that both nodes share, and free it at once on `lane`'s.
    """
    if tensor.layout != torch.strided or not isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
        return tensor
    with stream.scope():
        return tensor.view_as(tensor)


class _Gather(torch.autograd.Function):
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
        parts = zip(grad.split(ctx.sizes, ctx.dim), ctx.sources, strict=True)
        if torch.is_grad_enabled():  # for a second derivative
            grads = [spread([g], ctx.target, [stream])[0][0] for g, stream in parts]
        else:
            barrier([ctx.target, *ctx.sources])
            grads = [
                g if stream.index == ctx.target.index else copies([g], ctx.target, stream)[0] for g, stream in parts
            ]
            barrier([ctx.target, *ctx.sources])
        return None, None, None, *grads


def gather(parts: Sequence[Tensor], sources: Sequence[DeviceStream], target: DeviceStream, dim: int = 0) -> Tensor:
    """`torch.cat` of one part from each source, on `target`."""
    whole: Tensor = _Gather.apply(sources, target, dim, *map(own_node, parts, sources))
    return whole


def pool(
    offers: Sequence[Tensor],
    places: Sequence[Tensor],
    streams: Sequence[DeviceStream],
    reduce: Callable[[Tensor], Tensor],
) -> None:
    """Write `reduce` of one small offer from each lane, stacked, to each lane's place. The host does not wait."""
    hub, near = streams[0], []
    with hub.scope():
        join(streams)
        result = reduce(torch.stack([fetch(offer, stream, hub) for offer, stream in zip(offers, streams, strict=True)]))
        for place, stream in zip(places, streams, strict=True):
            if stream.device == hub.device:
                near.append(place)
            else:
                with stream.scope():
                    place.copy_(result, non_blocking=place.is_cuda)
        torch_internals.copy_all(near, [result] * len(near))
        fork(streams)


def stack_rows(rows: Sequence[Sequence[Tensor]], streams: Sequence[DeviceStream]) -> Tensor:
    """[lanes, rows, length] from a few vectors of each lane. Call it in the first lane's scope, without gradients.

    Keep `rows` until `hand_out` has made their lanes wait for this.
    """
    first, pieces = streams[0], list[Tensor]()
    for own, stream in zip(rows, streams, strict=True):
        if stream.device == first.device:
            pieces += own
        else:
            with stream.scope():
                pieces.append(fetch(torch.cat(list(own)), stream, first))
    join(stream for stream in streams if stream.device == first.device)
    return torch.cat(pieces).view(len(streams), len(rows[0]), -1)


def hand_out(rows: Sequence[Tensor], streams: Sequence[DeviceStream]) -> list[Sequence[Tensor]]:
    """The first lane's vectors, readable on each lane. Call it in that lane's scope, without gradients.

    Lanes on its hardware get no copy: keep the result until they have been joined.
    """
    first = streams[0]
    near = [stream for stream in streams if stream.device == first.device]
    fork(near)
    if len(near) == len(streams):
        return [rows] * len(streams)
    packed = torch.stack(list(rows))
    return [rows if stream in near else fetch(packed, first, stream).unbind() for stream in streams]


class _Broadcast(torch.autograd.Function):
    """Its backward sums in the targets' order. Autograd's own order depends on what their threads did before."""

    @staticmethod
    def forward(ctx: Any, source: DeviceStream, targets: Sequence[DeviceStream], tensor: Tensor) -> tuple[Tensor, ...]:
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


def all_reduce(
    parts: Sequence[Tensor], streams: Sequence[DeviceStream], reduce: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Like `pool`, but differentiable, and slower."""
    with streams[0].scope():
        result = reduce(gather([part.unsqueeze(0) for part in parts], streams, streams[0]))
        return list(_Broadcast.apply(streams[0], streams, result))
