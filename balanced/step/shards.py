"""One optimizer whose state is spread over the devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from balanced import private, tree
from balanced.devices import CPU, Lane, barrier
from balanced.errors import SettingError
from balanced.memory.state import corner
from balanced.step.ownership import Part, assign
from balanced.step.replica import Replica
from balanced.transfer import fetch, merge
from balanced.update import fuse, keep_kernel_choice, needs_closure, optimizer_like, sparse_weights

# These treat each element alone, so a tensor can be cut between two devices. Subclasses may not.
_ELEMENTWISE = {optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD}
_ELEMENTWISE |= {optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
_PER_SHARD = ("params", "param_names", "fused")
State = dict[str, Any]


@dataclass
class _Piece:
    """A part of a parameter, as its owner's optimizer sees it."""

    part: Part
    weight: int  # position in each replica's weights
    views: list[Tensor]  # of that part, in each replica
    tensor: Tensor


def _view(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


def _join_states(states: list[State], like: Tensor) -> State:
    if len(states) == 1:
        return states[0]
    return {
        key: torch.cat([s[key] for s in states]).view(like.shape)
        if isinstance(first, Tensor) and first.dim()
        else first
        for key, first in states[0].items()
    }


class ShardedOptimizer(Optimizer):
    """Looks like the user's optimizer over the module's parameters, to schedulers and checkpoints alike.

    Each device runs a copy of that optimizer over the parts it owns, then the others fetch the new weights.
    """

    def __init__(self, template: Optimizer, shard: bool) -> None:
        super().__init__(template.param_groups, template.defaults)
        self.template = template
        self.closure = needs_closure(template)
        nested = any(isinstance(value, Optimizer) for value in vars(template).values())
        self.whole = not shard or self.closure or nested  # these look at all parameters at once
        self._replicas: Sequence[Replica] = ()
        self._shards: list[Optimizer] = []
        self._owned: list[list[_Piece]] = []
        self._unplaced = {i: template.state[p] for i, p in enumerate(self._params()) if p in template.state}
        if not self.whole:  # state that its constructor made: only its form is still needed, by `measure_state`
            template.state.update({p: tree.map_tensors(corner, state) for p, state in template.state.items()})

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def place(self, replicas: Sequence[Replica], room: Sequence[int]) -> None:
        """Divide the parameters among `replicas` in proportion to `room`, keeping any state so far."""
        states = self._unplaced or self._states()
        self._unplaced, self._replicas = {}, replicas
        position = {id(weight): i for i, weight in enumerate(replicas[0].weights)}
        params = self._params()
        if any(id(p) not in position for p in params):
            raise SettingError("The optimizer has a parameter that is not the module's: register it in the module.")
        sparse = sparse_weights(replicas[0].modules)
        sliceable = type(self.template) in _ELEMENTWISE
        parts = assign(
            [p.numel() if p.requires_grad else 0 for p in params],
            [sliceable and p.requires_grad and p.is_contiguous() and id(p) not in sparse for p in params],
            [1] if self.whole else room,
        )
        self._owned = [[] for _ in replicas]
        self._addresses = [[weight.data_ptr() for weight in replica.weights] for replica in replicas]
        for part in parts:
            param = params[part.tensor]
            views = [_view(replica.weights[position[id(param)]].data, part.span) for replica in replicas]
            tensor = param if self.whole else nn.Parameter(views[part.owner], param.requires_grad)
            vars(tensor).update(vars(param))
            self._owned[part.owner].append(_Piece(part, position[id(param)], views, tensor))
        self._shards = [self.template] if self.whole else [self._make_shard(pieces) for pieces in self._owned]
        self.template.param_groups = self.param_groups
        self._load_states(states)

    def _make_shard(self, pieces: list[_Piece]) -> Optimizer:
        group_of = [g for g, group in enumerate(self.param_groups) for _ in group["params"]]
        groups: list[State] = [
            {k: v for k, v in group.items() if k != "param_names"} | {"params": []} for group in self.param_groups
        ]
        for piece in pieces:
            groups[group_of[piece.part.tensor]]["params"].append(piece.tensor)
        shard = optimizer_like(self.template, groups)
        fuse(shard)
        return shard

    def collect(self, active: Sequence[Replica]) -> dict[Lane, list[Tensor]]:
        """Sum the gradients of `active` on their owners. Call it between barriers."""
        self._follow_storage()
        summed = {}
        for owner, pieces in zip(self._replicas, self._owned, strict=True):
            with owner.lane.scope(), torch.no_grad():
                totals = [_gradient(owner, piece) if owner in active else None for piece in pieces]
                for other in active:
                    if other is not owner:
                        _add_from(other, owner.lane, pieces, totals)
            for piece, grad in zip(pieces, totals, strict=True):
                piece.tensor.grad = grad
            summed[owner.lane] = [grad for grad in totals if grad is not None]
        return summed

    def _follow_storage(self) -> None:
        """A forward pass may move weights to new storage, as an RNN's `flatten_parameters()` does on every call."""
        for index, replica in enumerate(self._replicas):
            if (addresses := [weight.data_ptr() for weight in replica.weights]) == self._addresses[index]:
                continue
            self._addresses[index] = addresses
            for piece in (piece for pieces in self._owned for piece in pieces):
                piece.views[index] = _view(replica.weights[piece.weight].data, piece.part.span)
                if piece.part.owner == index and not self.whole:
                    piece.tensor.data = piece.views[index]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.whole:
            with self._replicas[0].lane.scope():
                self.template.step(*([closure] if closure else []))
        else:
            self._step_shards()
        self.publish()

    def _step_shards(self) -> None:
        stepped = None
        for replica, shard, pieces in zip(self._replicas, self._shards, self._owned, strict=False):
            if any(piece.tensor.grad is not None for piece in pieces):
                _copy_options(self.param_groups, shard.param_groups)
                with replica.lane.scope():
                    shard.step()
                stepped = shard
        if stepped is not None:  # some optimizers keep counters in their groups
            _copy_options(stepped.param_groups, self.param_groups)

    @torch.no_grad()
    def publish(self) -> None:
        """Every replica fetches the weights that other devices own."""
        lanes = [replica.lane for replica in self._replicas]
        changed = [[piece for piece in pieces if piece.tensor.grad is not None] for pieces in self._owned]
        barrier(lanes)
        for lane in lanes:
            with lane.scope():
                for owner, pieces in zip(lanes, changed, strict=True):
                    if owner is lane:  # an optimizer that assigns to `.data` has left the replica behind
                        pieces = [p for p in pieces if p.tensor.data_ptr() != p.views[lane.index].data_ptr()]
                    merge(
                        private.copy_all, [p.views[lane.index] for p in pieces], [p.tensor for p in pieces], owner, lane
                    )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for pieces in self._owned:
            for piece in pieces:
                piece.tensor.grad = None

    def _states(self) -> dict[int, State]:
        """The unsharded state, gathered on the CPU so that no GPU has to hold it."""
        found: dict[int, list[State]] = {}
        for shard, pieces in zip(self._shards, self._owned, strict=False):
            for piece in pieces:
                if state := shard.state.get(piece.tensor):
                    on_host = tree.map_tensors(lambda t: t.detach().to(CPU, copy=True), dict(state))
                    found.setdefault(piece.part.tensor, []).append(on_host)
        params = self._params()
        return {i: _join_states(found[i], params[i]) for i in sorted(found)}

    def _load_states(self, states: dict[int, State]) -> None:
        for replica, shard, pieces in zip(self._replicas, self._shards, self._owned, strict=False):
            own = {
                i: tree.map_tensors(lambda t, span=piece.part.span: (_view(t, span) if t.dim() else t).clone(), state)  # type: ignore[misc]
                for i, piece in enumerate(sorted(pieces, key=lambda piece: piece.part.tensor))
                if (state := states.get(piece.part.tensor))
            }
            shard.state.clear()
            groups = shard.param_groups
            with replica.lane.scope():
                shard.load_state_dict({**shard.state_dict(), "state": own})
            shard.param_groups = groups
        barrier([replica.lane for replica in self._replicas])

    def state_dict(self) -> State:
        """What the user's optimizer would give on one device, on the CPU."""
        return {**super().state_dict(), "state": self._states()}

    def load_state_dict(self, state_dict: State) -> None:
        groups = keep_kernel_choice(state_dict["param_groups"], self.param_groups)
        order = [key for group in groups for key in group["params"]]
        super().load_state_dict({"param_groups": groups, "state": {}})
        self.template.param_groups = self.param_groups
        self._load_states({i: state_dict["state"][key] for i, key in enumerate(order) if key in state_dict["state"]})


def _copy_options(sources: list[State], targets: list[State]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key not in _PER_SHARD})


def _gradient(replica: Replica, piece: _Piece) -> Tensor | None:
    grad = replica.grads[piece.weight]
    if grad is None or piece.part.span is None:
        return grad
    return _view(grad.to_dense() if grad.is_sparse else grad, piece.part.span)


def _add_from(other: Replica, lane: Lane, pieces: list[_Piece], totals: list[Tensor | None]) -> None:
    targets, sources = [], []
    for i, piece in enumerate(pieces):
        grad, total = _gradient(other, piece), totals[i]
        if grad is None:
            continue
        if grad.is_sparse or (total is not None and total.is_sparse):
            grad = fetch(grad, other.lane, lane)
            totals[i] = grad.clone() if total is None else (grad + total if total.is_sparse else total + grad)
            continue
        if total is None:
            total = totals[i] = torch.zeros_like(piece.tensor)
        targets.append(total)
        sources.append(grad)
    merge(private.add_all, targets, sources, other.lane, lane)
