"""Gradients go to the device that owns a part of the weights, and the new weights come back from it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product

import torch
from torch import Tensor, nn

from balanced.comm.buckets import Bucket, BucketSender, ReadyEvents
from balanced.comm.copy import copies, fetch
from balanced.core.devices import DeviceStream, barrier
from balanced.engine.replica import Grads, Replica
from balanced.optim.partition import Part
from balanced.utils import torch_internals


@dataclass
class OwnedPart:
    """A part of a parameter, as its owner's optimizer sees it."""

    part: Part
    weight: int  # position in each replica's weights
    views: list[Tensor]  # of that part, in each replica
    tensor: Tensor


@dataclass(frozen=True)
class _Sum:
    """How to sum the gradients of one step."""

    buckets: list[Bucket]
    totals: list[Grads]  # for each owner, by piece
    idle: dict[DeviceStream, list[Tensor]]  # the totals of owners with no gradient of their own, which start from zero
    lasting: bool  # it copied nothing from the passes, so it also holds for the next step that writes where they did

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        lists: list[Sequence[Tensor | None]] = [*self.totals, *(bucket.contents for bucket in self.buckets)]
        return tuple(0 if grad is None else grad.data_ptr() for grads in lists for grad in grads)


def view(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


class GradientSync:
    """A replayed step leaves its gradients where the last one did, so the lists of what goes where are kept."""

    def __init__(self, replicas: Sequence[Replica], params: list[Tensor], parts: list[Part], own: bool) -> None:
        """Without `own` tensors for the pieces, `params` themselves are stepped."""
        self.replicas, self._own = replicas, own
        self.owned: list[list[OwnedPart]] = [[] for _ in replicas]
        self.sender = BucketSender([replica.stream for replica in replicas], sum(param.nbytes for param in params))
        self._addresses = [replica.addresses() for replica in replicas]
        position = {id(weight): i for i, weight in enumerate(replicas[0].weights)}
        for part in parts:
            param = params[part.tensor]
            views = [view(replica.weights[position[id(param)]].data, part.span) for replica in replicas]
            tensor = nn.Parameter(views[part.owner], param.requires_grad) if own else param
            vars(tensor).update(vars(param))
            self.owned[part.owner].append(OwnedPart(part, position[id(param)], views, tensor))
        self._moves = 0
        self._sums: dict[tuple[DeviceStream, ...], _Sum] = {}
        self._broadcast: tuple[list[list[bool]], list[Bucket]] = [], []
        for replica in replicas:
            replica.derived = self._sums

    @torch.no_grad()
    def collect(
        self, active: Sequence[Replica], marks: Mapping[DeviceStream, ReadyEvents]
    ) -> dict[DeviceStream, list[Tensor]]:
        """Sum the gradients of `active` on their owners. Call it between barriers."""
        self._follow_storage()
        streams = tuple(replica.stream for replica in active)
        plan = self._sums.get(streams) or self._plan_sum(active)
        if streams in self._sums:
            for stream, blanks in plan.idle.items():
                with stream.scope():
                    torch_internals.zero_all(blanks)
        elif plan.lasting:
            self._sums[streams] = plan
        self.sender.deliver(torch_internals.add_all, plan.buckets, marks if plan.lasting else {}, by_source=False)
        summed = {}
        for owner, pieces, totals in zip(self.replicas, self.owned, plan.totals, strict=True):
            for piece, total in zip(pieces, totals, strict=True):
                piece.tensor.grad = total
            summed[owner.stream] = [total for total in totals if total is not None]
        return summed

    @torch.no_grad()
    def gather_gradients(self) -> None:
        """Give the master's weights the gradients that their owners hold."""
        master, streams = self.replicas[0], [replica.stream for replica in self.replicas]
        barrier(streams)
        for owner, piece in self._pieces():
            if (grad := piece.tensor.grad) is not None:
                weight = master.weights[piece.weight]
                with master.stream.scope():
                    if piece.part.span is None:
                        weight.grad = copies([grad], owner, master.stream)[0]
                        continue
                    if weight.grad is None:
                        weight.grad = torch.zeros_like(weight)
                    view(weight.grad, piece.part.span).copy_(fetch(grad, owner, master.stream))
        barrier(streams)

    @torch.no_grad()
    def scatter_gradients(self) -> None:
        """The reverse of `gather_gradients`."""
        master, streams = self.replicas[0], [replica.stream for replica in self.replicas]
        barrier(streams)
        for owner, piece in self._pieces():
            with master.stream.scope():
                grad = master.weights[piece.weight].grad
                piece.tensor.grad = (
                    None if grad is None else copies([view(grad, piece.part.span)], master.stream, owner)[0]
                )
        barrier(streams)

    def _pieces(self) -> Iterator[tuple[DeviceStream, OwnedPart]]:
        return (
            (owner.stream, piece) for owner, pieces in zip(self.replicas, self.owned, strict=True) for piece in pieces
        )

    def forget(self) -> None:
        self._sums.clear()

    def steady(self, active: Sequence[Replica]) -> Hashable:
        """The memory that this step's sum and broadcast will use. None unless it is that of the last step."""
        plan = self._sums.get(streams := tuple(replica.stream for replica in active))
        return plan and (streams, plan.addresses, self._moves)

    def _plan_sum(self, active: Sequence[Replica]) -> _Sum:
        """Sparse gradients are summed at once."""
        buckets: list[Bucket] = []
        totals, idle, lasting = [], {}, True
        for owner, pieces in zip(self.replicas, self.owned, strict=True):
            found, copied = {}, False
            for replica in active:
                with (replica if replica.stream.apart_from(owner.stream) else owner).stream.scope():
                    found[replica], fresh = _gradients(replica, pieces)
                copied |= fresh
            totals.append(own := found.pop(owner, [None] * len(pieces)))
            if not all(map(_dense, (own, *found.values()))):
                with owner.stream.scope():
                    added, blanks = _make_alike(own, found, pieces, owner.stream)
                if blanks:
                    idle[owner.stream] = blanks
                # Blanks that last would be a second set of gradients beside a device's own.
                copied |= added or (bool(blanks) and any(grad is not None for grad in owner.grads))
            lasting &= not copied
            layer_groups = [owner.layer_groups[piece.weight] for piece in pieces]
            for (other, grads), layer_group in product(found.items(), set(layer_groups)):
                given = [
                    grad is not None and each == layer_group for grad, each in zip(grads, layer_groups, strict=True)
                ]
                contents, places = (list(compress(each, given)) for each in (grads, own))
                buckets += self.sender.buckets(other.stream, owner.stream, contents, places, layer_group)  # type: ignore[arg-type]
        return _Sum(self.sender.in_rounds(buckets), totals, idle, lasting)

    def _follow_storage(self) -> None:
        """A forward pass may move weights to new storage, as an RNN's `flatten_parameters()` does on every call."""
        for index, replica in enumerate(self.replicas):
            if (addresses := replica.addresses()) == self._addresses[index]:
                continue
            self._addresses[index], self._broadcast, self._moves = addresses, ([], []), self._moves + 1
            for piece in (piece for pieces in self.owned for piece in pieces):
                piece.views[index] = view(replica.weights[piece.weight].data, piece.part.span)
                if piece.part.owner == index and self._own:
                    piece.tensor.data = piece.views[index]

    @torch.no_grad()
    def publish(self) -> None:
        """Every owner sends its new weights to the other replicas, whose passes must have ended."""
        changed = [[piece.tensor.grad is not None for piece in pieces] for pieces in self.owned]
        if changed != self._broadcast[0]:
            self._broadcast = changed, self.sender.in_rounds(self._plan_broadcast(changed))
        for index, (owner, pieces) in enumerate(zip(self.replicas, self.owned, strict=True)):
            # An optimizer that assigns to `.data` has left its own replica behind.
            if moved := [p for p in pieces if p.tensor.data_ptr() != p.views[index].data_ptr()]:
                with owner.stream.scope():
                    torch_internals.copy_all([p.views[index] for p in moved], [p.tensor for p in moved])
        self.sender.deliver(torch_internals.copy_all, self._broadcast[1], {}, by_source=True)

    def _plan_broadcast(self, changed: list[list[bool]]) -> Iterator[Bucket]:
        for owner, owned, flags in zip(self.replicas, self.owned, changed, strict=True):
            pieces = list(compress(owned, flags))
            for i, other in enumerate(self.replicas):
                if other is not owner:
                    contents, places = [p.views[owner.stream.index] for p in pieces], [p.views[i] for p in pieces]
                    yield from self.sender.buckets(owner.stream, other.stream, contents, places)


def _gradients(replica: Replica, pieces: list[OwnedPart]) -> tuple[Grads, bool]:
    """Its gradient for each piece, and whether any of them had to be copied."""
    grads, copied = [replica.grads[piece.weight] for piece in pieces], False
    for i, piece in enumerate(pieces):
        if piece.part.span is not None and (grad := grads[i]) is not None:
            copied |= grad.is_sparse or not grad.is_contiguous()
            grads[i] = view(grad.to_dense() if grad.is_sparse else grad, piece.part.span)
    return grads, copied


def _dense(grads: Grads) -> bool:
    return not any(grad is None or grad.is_sparse for grad in grads)


def _make_alike(
    totals: Grads, others: dict[Replica, Grads], pieces: list[OwnedPart], owner: DeviceStream
) -> tuple[bool, list[Tensor]]:
    """Add each gradient in `others` now, or see that it has a dense total. Returns if any was added, and new totals."""
    added, blanks = False, []
    for other, grads in others.items():
        for i, (grad, total) in enumerate(zip(grads, totals, strict=True)):
            if grad is None:
                continue
            if grad.is_sparse or (total is not None and total.is_sparse):
                grad = fetch(grad, other.stream, owner)
                totals[i] = grad.clone() if total is None else (grad + total if total.is_sparse else total + grad)
                grads[i], added = None, True
            elif total is None:
                totals[i] = blank = torch.zeros_like(pieces[i].tensor)
                blanks.append(blank)
    return added, blanks
