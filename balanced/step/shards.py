"""One optimizer whose state is spread over the devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from balanced import tree
from balanced.devices import CPU, barrier
from balanced.errors import SettingError
from balanced.memory.state import corner
from balanced.step.exchange import Exchange, Piece, view
from balanced.step.ownership import assign
from balanced.step.replica import Replica
from balanced.update import fuse, keep_kernel_choice, needs_closure, optimizer_like, sparse_weights

# These treat each element alone, so a tensor can be cut between two devices. Subclasses may not.
_ELEMENTWISE = {optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD}
_ELEMENTWISE |= {optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
_PER_SHARD = ("params", "param_names", "fused")
State = dict[str, Any]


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
        self._owned: list[list[Piece]] = []
        self._unplaced = {i: template.state[p] for i, p in enumerate(self._params()) if p in template.state}
        if not self.whole:  # state that its constructor made: only its form is still needed, by `measure_state`
            template.state.update({p: tree.map_tensors(corner, state) for p, state in template.state.items()})

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def place(self, replicas: Sequence[Replica], room: Sequence[int]) -> None:
        """Divide the parameters among `replicas` in proportion to `room`, keeping any state so far."""
        states = self._unplaced or self._states()
        self._unplaced, self._replicas = {}, replicas
        params = self._params()
        if not set(map(id, params)) <= set(map(id, replicas[0].weights)):
            raise SettingError("The optimizer has a parameter that is not the module's: register it in the module.")
        sparse = sparse_weights(replicas[0].modules)
        sliceable = type(self.template) in _ELEMENTWISE
        parts = assign(
            [p.numel() if p.requires_grad else 0 for p in params],
            [sliceable and p.requires_grad and p.is_contiguous() and id(p) not in sparse for p in params],
            [1] if self.whole else room,
        )
        self.exchange = Exchange(replicas, params, parts, own=not self.whole)
        self._owned = self.exchange.owned
        self._shards = [self.template] if self.whole else [self._make_shard(pieces) for pieces in self._owned]
        self.template.param_groups = self.param_groups
        self._load_states(states)

    def _make_shard(self, pieces: list[Piece]) -> Optimizer:
        group_of = [g for g, group in enumerate(self.param_groups) for _ in group["params"]]
        groups: list[State] = [
            {k: v for k, v in group.items() if k != "param_names"} | {"params": []} for group in self.param_groups
        ]
        for piece in pieces:
            groups[group_of[piece.part.tensor]]["params"].append(piece.tensor)
        shard = optimizer_like(self.template, groups)
        fuse(shard)
        return shard

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.whole:
            with self._replicas[0].lane.scope():
                self.template.step(*([closure] if closure else []))
        else:
            self._step_shards()
        self.exchange.publish()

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

    def has_state(self) -> bool:
        return any(shard.state for shard in self._shards)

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
        barrier([replica.lane for replica in self._replicas])
        for replica, shard, pieces in zip(self._replicas, self._shards, self._owned, strict=False):
            own = {
                i: tree.map_tensors(lambda t, span=piece.part.span: (view(t, span) if t.dim() else t).clone(), state)  # type: ignore[misc]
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
