"""Gradients go to the device that owns a part of the weights, and the new weights come back from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from balanced import private
from balanced.devices import Lane, barrier
from balanced.step.ownership import Part
from balanced.step.replica import Replica
from balanced.transfer import fetch, merge

Grads = list[Tensor | None]


@dataclass
class Piece:
    """A part of a parameter, as its owner's optimizer sees it."""

    part: Part
    weight: int  # position in each replica's weights
    views: list[Tensor]  # of that part, in each replica
    tensor: Tensor


def view(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


class Exchange:
    def __init__(self, replicas: Sequence[Replica], params: list[Tensor], parts: list[Part], own: bool) -> None:
        """Without `own` tensors for the pieces, `params` themselves are stepped."""
        self.replicas, self._own = replicas, own
        self.owned: list[list[Piece]] = [[] for _ in replicas]
        self._addresses = [replica.addresses() for replica in replicas]
        position = {id(weight): i for i, weight in enumerate(replicas[0].weights)}
        for part in parts:
            param = params[part.tensor]
            views = [view(replica.weights[position[id(param)]].data, part.span) for replica in replicas]
            tensor = nn.Parameter(views[part.owner], param.requires_grad) if own else param
            vars(tensor).update(vars(param))
            self.owned[part.owner].append(Piece(part, position[id(param)], views, tensor))

    @torch.no_grad()
    def collect(self, active: Sequence[Replica]) -> dict[Lane, list[Tensor]]:
        """Sum the gradients of `active` on their owners. Call it between barriers."""
        self._follow_storage()
        summed = {}
        for owner, pieces in zip(self.replicas, self.owned, strict=True):
            with owner.lane.scope():
                totals: Grads = _gradients(owner, pieces) if owner in active else [None] * len(pieces)
                dense = _all_dense(totals)
                for other in active:
                    if other is not owner:
                        grads = _gradients(other, pieces)
                        if dense and (sources := _all_dense(grads)):
                            merge(private.add_all, dense, sources, other.lane, owner.lane)
                        else:
                            _add_unlike(totals, grads, pieces, other.lane, owner.lane)
                            dense = None
            for piece, grad in zip(pieces, totals, strict=True):
                piece.tensor.grad = grad
            summed[owner.lane] = [grad for grad in totals if grad is not None]
        return summed

    def _follow_storage(self) -> None:
        """A forward pass may move weights to new storage, as an RNN's `flatten_parameters()` does on every call."""
        for index, replica in enumerate(self.replicas):
            if (addresses := replica.addresses()) == self._addresses[index]:
                continue
            self._addresses[index] = addresses
            for piece in (piece for pieces in self.owned for piece in pieces):
                piece.views[index] = view(replica.weights[piece.weight].data, piece.part.span)
                if piece.part.owner == index and self._own:
                    piece.tensor.data = piece.views[index]

    @torch.no_grad()
    def publish(self) -> None:
        """Every replica fetches the weights that other devices own."""
        lanes = [replica.lane for replica in self.replicas]
        changed = [[piece for piece in pieces if piece.tensor.grad is not None] for pieces in self.owned]
        barrier(lanes)
        for i, lane in enumerate(lanes):
            with lane.scope():
                for owner, pieces in zip(lanes, changed, strict=True):
                    if owner is lane:  # an optimizer that assigns to `.data` has left the replica behind
                        pieces = [p for p in pieces if p.tensor.data_ptr() != p.views[i].data_ptr()]
                    merge(private.copy_all, [p.views[i] for p in pieces], [p.tensor for p in pieces], owner, lane)


def _gradients(replica: Replica, pieces: list[Piece]) -> Grads:
    grads = [replica.grads[piece.weight] for piece in pieces]
    for i, piece in enumerate(pieces):
        if piece.part.span is not None and (grad := grads[i]) is not None:
            grads[i] = view(grad.to_dense() if grad.is_sparse else grad, piece.part.span)
    return grads


def _all_dense(grads: Grads) -> list[Tensor] | None:
    dense = [grad for grad in grads if grad is not None and not grad.is_sparse]
    return dense if len(dense) == len(grads) else None


def _add_unlike(totals: Grads, grads: Grads, pieces: list[Piece], source: Lane, target: Lane) -> None:
    """For gradients of which some are sparse, or missing on either side."""
    targets, sources = [], []
    for i, (grad, total) in enumerate(zip(grads, totals, strict=True)):
        if grad is None:
            continue
        if grad.is_sparse or (total is not None and total.is_sparse):
            grad = fetch(grad, source, target)
            totals[i] = grad.clone() if total is None else (grad + total if total.is_sparse else total + grad)
            continue
        if total is None:
            total = totals[i] = torch.zeros_like(pieces[i].tensor)
        targets.append(total)
        sources.append(grad)
    merge(private.add_all, targets, sources, source, target)
