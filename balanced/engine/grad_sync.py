"""Where gradients are summed: each goes to the owner of its part of the weights, which then broadcasts the update."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, product

import torch
from torch import Tensor, nn

from balanced.comm.buckets import Bucket, BucketSender, Delivery, ReadyEvents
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
class _ReducePlan:
    """How to sum the gradients of one step."""

    buckets: list[Bucket]
    delivery: Delivery
    totals: list[Grads]  # for each owner, by piece
    idle: dict[DeviceStream, list[Tensor]]  # the totals of owners with no gradient of their own, which start from zero
    reusable: bool  # it copied nothing from the passes, so it also holds for the next step that writes where they did
    broadcasts: dict[object, Delivery] = field(default_factory=dict)  # kept here, so that their staging memory goes too

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        lists: list[Sequence[Tensor | None]] = [*self.totals, *(bucket.contents for bucket in self.buckets)]
        return tuple(0 if grad is None else grad.data_ptr() for grads in lists for grad in grads)

    @cached_property
    def summed(self) -> list[list[bool]]:
        """For each owner, which of its pieces have a gradient."""
        return [[total is not None for total in totals] for totals in self.totals]


def view(tensor: Tensor, span: slice | None) -> Tensor:
    """A `Part`'s span of a tensor, flattened, or all of it."""
    return tensor if span is None else tensor.reshape(-1)[span]


class GradientSync:
    """Sums gradients on their owners and broadcasts the new weights: the two halves of an all-reduce, as in ZeRO-1.

    A replayed step leaves its gradients where the last one did, so the lists of what goes where are kept.
    """

    def __init__(self, replicas: Sequence[Replica], params: list[Tensor], parts: list[Part], own: bool) -> None:
        """Without `own` tensors for the pieces, `params` themselves are stepped."""
        self.replicas, self.streams, self._own = replicas, [replica.stream for replica in replicas], own
        self.owned: list[list[OwnedPart]] = [[] for _ in replicas]
        self.sender = BucketSender(self.streams, sum(param.nbytes for param in params))
        self._addresses = [replica.addresses() for replica in replicas]
        position = {id(weight): i for i, weight in enumerate(replicas[0].weights)}
        for part in parts:
            param = params[part.tensor]
            views = [view(replica.weights[position[id(param)]].data, part.span) for replica in replicas]
            tensor = nn.Parameter(views[part.owner], param.requires_grad) if own else param
            vars(tensor).update(vars(param))
            self.owned[part.owner].append(OwnedPart(part, position[id(param)], views, tensor))
        self._version = object()  # a new one whenever weights or optimizer state move to other memory
        self._plans: dict[tuple[DeviceStream, ...], _ReducePlan] = {}
        self._broadcast: tuple[list[list[bool]], list[Bucket]] = [], []  # for those pieces
        for replica in replicas:
            replica.derived = self._plans

    @torch.no_grad()
    def reduce(
        self, active: Sequence[Replica], ready: Mapping[DeviceStream, ReadyEvents]
    ) -> dict[DeviceStream, list[Tensor]]:
        """Sum the gradients of `active` on their owners. Call it between barriers."""
        self._follow_storage()
        streams = tuple(replica.stream for replica in active)
        if plan := self._plans.get(streams):
            self.reduce_again(active, ready)
        else:
            plan = self._plan_reduce(active)
            plan.delivery.run(ready if plan.reusable else {})
            if plan.reusable:
                self._plans[streams] = plan
        summed = {}
        for owner, pieces, totals in zip(self.replicas, self.owned, plan.totals, strict=True):
            for piece, total in zip(pieces, totals, strict=True):
                piece.tensor.grad = total
            summed[owner.stream] = [total for total in totals if total is not None]
        return summed

    def reduce_again(self, active: Sequence[Replica], ready: Mapping[DeviceStream, ReadyEvents]) -> None:
        """The sum alone, for a step with a `graph_key`: its totals are where the last step's were."""
        plan = self._plans[tuple(replica.stream for replica in active)]
        for stream, zeros in plan.idle.items():
            with stream.scope():
                torch_internals.zero_all(zeros)
        plan.delivery.run(ready)

    @torch.no_grad()
    def gather_gradients(self) -> None:
        """Give the master's weights the gradients that their owners hold."""
        master = self.replicas[0]
        barrier(self.streams)
        with master.stream.scope():
            for piece, grad in ((p, p.tensor.grad) for p in chain(*self.owned) if p.tensor.grad is not None):
                weight, owner = master.weights[piece.weight], self.streams[piece.part.owner]
                if piece.part.span is None:
                    weight.grad = copies([grad], owner, master.stream)[0]
                    continue
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                view(weight.grad, piece.part.span).copy_(fetch(grad, owner, master.stream))
        barrier(self.streams)

    @torch.no_grad()
    def scatter_gradients(self) -> None:
        """The reverse of `gather_gradients`."""
        home, weights = self.streams[0], self.replicas[0].weights
        barrier(self.streams)
        with home.scope():
            for piece in chain(*self.owned):
                grad, owner = weights[piece.weight].grad, self.streams[piece.part.owner]
                piece.tensor.grad = None if grad is None else copies([view(grad, piece.part.span)], home, owner)[0]
        barrier(self.streams)

    def invalidate(self) -> None:
        """Have the next step run eagerly, and no later one replay an `OptimizerGraph` that was captured before now."""
        self._plans.clear()
        self._version = object()

    def graph_key(self, active: Sequence[Replica]) -> Hashable:
        """The memory that this step's sum and broadcast will use. None unless it is that of the last step."""
        plan = self._plans.get(streams := tuple(replica.stream for replica in active))
        return plan and (streams, plan.addresses, self._version)

    def _plan_reduce(self, active: Sequence[Replica]) -> _ReducePlan:
        """Work out what goes where. Sparse gradients are summed here and now."""
        buckets: list[Bucket] = []
        totals, idle, reusable = [], {}, True
        for owner, pieces in zip(self.replicas, self.owned, strict=True):
            found, copied = {}, False
            for replica in active:
                with (replica if replica.stream.apart_from(owner.stream) else owner).stream.scope():
                    found[replica], fresh = _gradients(replica, pieces)
                copied |= fresh
            totals.append(own := found.pop(owner, [None] * len(pieces)))
            if not all(map(_dense, (own, *found.values()))):
                with owner.stream.scope():
                    added, zeros = _make_alike(own, found, pieces, owner.stream)
                if zeros:
                    idle[owner.stream] = zeros
                # If the plan were kept, its zeroed totals would be a second set of gradients beside a device's own.
                copied |= added or (bool(zeros) and any(grad is not None for grad in owner.grads))
            reusable &= not copied
            groups = [owner.layer_groups[piece.weight] for piece in pieces]
            for (other, grads), group in product(found.items(), set(groups)):
                given = [grad is not None and each == group for grad, each in zip(grads, groups, strict=True)]
                contents, places = (list(compress(each, given)) for each in (grads, own))
                buckets += self.sender.buckets(other.stream, owner.stream, contents, places, group)  # type: ignore[arg-type]
        delivery = self.sender.delivery(torch_internals.add_all, buckets, by_source=False)
        return _ReducePlan(buckets, delivery, totals, idle, reusable)

    def _follow_storage(self) -> None:
        """A forward pass may move weights to new storage, as an RNN's `flatten_parameters()` does on every call."""
        for index, replica in enumerate(self.replicas):
            if (addresses := replica.addresses()) == self._addresses[index]:
                continue
            self._addresses[index], self._broadcast, self._version = addresses, ([], []), object()
            for piece in chain(*self.owned):
                piece.views[index] = view(replica.weights[piece.weight].data, piece.part.span)
                if piece.part.owner == index and self._own:
                    piece.tensor.data = piece.views[index]

    @torch.no_grad()
    def broadcast(self) -> None:
        """Every owner sends its new weights to the other replicas, whose passes must have ended."""
        for index, (owner, pieces) in enumerate(zip(self.replicas, self.owned, strict=True)):
            # An optimizer that assigns to `.data` has left its own replica behind.
            if moved := [p for p in pieces if p.tensor.data_ptr() != p.views[index].data_ptr()]:
                with owner.stream.scope():
                    torch_internals.copy_all([p.views[index] for p in moved], [p.tensor for p in moved])
        self._weights_delivery([[piece.tensor.grad is not None for piece in pieces] for pieces in self.owned]).run({})

    def broadcast_again(self, active: Sequence[Replica]) -> None:
        """`broadcast` after `reduce_again`."""
        plan = self._plans[tuple(replica.stream for replica in active)]
        if self._version not in plan.broadcasts:
            plan.broadcasts[self._version] = self._weights_delivery(plan.summed)
        plan.broadcasts[self._version].run({})

    def _weights_delivery(self, changed: list[list[bool]]) -> Delivery:
        if changed != self._broadcast[0]:
            self._broadcast = changed, list(self._plan_broadcast(changed))
        return self.sender.delivery(torch_internals.copy_all, self._broadcast[1], by_source=True)

    def _plan_broadcast(self, changed: list[list[bool]]) -> Iterator[Bucket]:
        for owner, owned, flags in zip(self.replicas, self.owned, changed, strict=True):
            pieces = sorted(compress(owned, flags), key=lambda piece: piece.weight)
            for i, other in enumerate(self.replicas):
                if other is not owner:
                    contents, places = [p.views[owner.stream.index] for p in pieces], [p.views[i] for p in pieces]
                    yield from self.sender.buckets_to_copy(owner.stream, other.stream, contents, places)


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
    added, zeros = False, []
    for other, grads in others.items():
        for i, (grad, total) in enumerate(zip(grads, totals, strict=True)):
            if grad is None:
                continue
            if grad.is_sparse or (total is not None and total.is_sparse):
                grad = fetch(grad, other.stream, owner)
                totals[i] = grad.clone() if total is None else (grad + total if total.is_sparse else total + grad)
                grads[i], added = None, True
            elif total is None:
                totals[i] = zero = torch.zeros_like(pieces[i].tensor)
                zeros.append(zero)
    return added, zeros
