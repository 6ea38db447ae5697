"""One optimizer whose state is spread over the devices."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from balanced import private, tree
from balanced.adam import QuickAdam, quick_options
from balanced.devices import CPU, Lane, barrier
from balanced.errors import SettingError
from balanced.memory.state import corner
from balanced.step.exchange import Exchange, Piece, view
from balanced.step.ownership import assign, can_cut
from balanced.step.replica import Replica
from balanced.update import fuse, keep_kernel_choice, needs_closure, optimizer_like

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


@dataclass
class _Shard:
    lane: Lane
    pieces: list[Piece]
    optimizer: Optimizer
    quick: QuickAdam | None = None
    capturable: bool = True  # as far as its last step showed

    def step(self, *closure: Callable[[], Any]) -> None:
        with self.lane.scope():
            self.capturable = self.quick is not None and self.quick.step()
            if not self.capturable:
                self.optimizer.step(*closure)


class ShardedOptimizer(Optimizer):
    """Looks like the user's optimizer over the module's parameters, to schedulers and checkpoints alike.

    Each device runs a copy of that optimizer over the parts it owns, then the others fetch the new weights.
    """

    def __init__(self, template: Optimizer, shard: bool) -> None:
        super().__init__(template.param_groups, template.defaults)
        self.template = template
        self.closure = needs_closure(template)
        self.nested = any(isinstance(value, Optimizer) for value in vars(template).values())
        self.whole = not shard or self.closure or self.nested  # these look at all parameters at once
        self._shards: list[_Shard] = []
        self._loads = 0
        self.awaits_plan = False  # meanwhile loaded state stays on the host, as a device may have no room for it
        self._unplaced = {i: template.state[p] for i, p in enumerate(self._params()) if p in template.state}
        if not self.whole:  # state that its constructor made: only its form is still needed, by `measure_state`
            template.state.update({p: tree.map_tensors(corner, state) for p, state in template.state.items()})

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def place(self, replicas: Sequence[Replica], room: Sequence[int]) -> None:
        """Divide the parameters among `replicas` in proportion to `room`, keeping any state so far."""
        states = self._unplaced or self._states()
        params = self._params()
        bands = dict(zip(replicas[0].weights, replicas[0].bands, strict=True))
        if not all(param in bands for param in params):
            raise SettingError("The optimizer has a parameter that is not the module's: register it in the module.")
        parts = assign(
            [p.numel() if p.requires_grad else 0 for p in params],
            can_cut(self.template, params, replicas[0].modules),
            [1] if self.whole else room,
            [bands[param] for param in params],
        )
        self.exchange = Exchange(replicas, params, parts, own=not self.whole)
        self._single_precision = all(p.dtype != torch.float64 for p in params)  # a tensor holds the rate in fp32
        self._shards = []
        for replica, pieces in zip(replicas[:1] if self.whole else replicas, self.exchange.owned, strict=False):
            optimizer = self.template if self.whole else self._optimizer_of(pieces)
            self._shards.append(_Shard(replica.lane, pieces, optimizer))
        self.template.param_groups = self.param_groups
        self._load_states(states)

    def _optimizer_of(self, pieces: list[Piece]) -> Optimizer:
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
            self._shards[0].step(*([closure] if closure else []))
        else:
            self._step_shards()
        self.exchange.publish()

    def _step_shards(self) -> None:
        stepped = None
        for shard in self._shards:
            if any(piece.tensor.grad is not None for piece in shard.pieces):
                _copy_options(self.param_groups, shard.optimizer.param_groups)
                shard.step()
                stepped = shard.optimizer
        if stepped is not None:  # some optimizers keep counters in their groups
            _copy_options(stepped.param_groups, self.param_groups)

    def steady(self) -> Hashable:
        """What a graph of `step` would hold fixed. None if no graph can stand for it."""
        if not (self._single_precision and all(shard.capturable for shard in self._shards)):
            return None
        if private.has_step_hooks(self) or private.has_step_hooks(self.template):
            return None
        options = tuple(map(quick_options, self.param_groups))
        return None if None in options else (self._loads, options)

    @contextmanager
    def learning_at(self, rates: Sequence[Tensor]) -> Iterator[None]:
        """Each group's learning rate is a tensor meanwhile, which a graph reads at every replay."""
        before = [group["lr"] for group in self.param_groups]
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, lr in zip(self.param_groups, before, strict=True):
                group["lr"] = lr

    def has_state(self) -> bool:
        return any(shard.optimizer.state for shard in self._shards)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for shard in self._shards:
            for piece in shard.pieces:
                piece.tensor.grad = None

    def _states(self) -> dict[int, State]:
        """The unsharded state, gathered on the CPU so that no GPU has to hold it."""
        if self._unplaced:
            return {i: _on_host(state) for i, state in self._unplaced.items()}
        found: dict[int, list[State]] = {}
        for shard in self._shards:
            for piece in shard.pieces:
                if state := shard.optimizer.state.get(piece.tensor):
                    found.setdefault(piece.part.tensor, []).append(_on_host(state))
        params = self._params()
        return {i: _join_states(found[i], params[i]) for i in sorted(found)}

    def _load_states(self, states: dict[int, State]) -> None:
        lanes, self._loads = [shard.lane for shard in self._shards], self._loads + 1
        self._unplaced = {}
        if self.awaits_plan and not self.whole:
            self._unplaced, states = {i: _on_host(state) for i, state in states.items()}, {}
        self.exchange.forget()  # so that the next step is no replay: it may have to make state
        barrier(lanes)
        for shard in self._shards:
            own = {
                i: tree.map_tensors(lambda t, span=piece.part.span: (view(t, span) if t.dim() else t).clone(), state)  # type: ignore[misc]
                for i, piece in enumerate(sorted(shard.pieces, key=lambda piece: piece.part.tensor))
                if (state := states.get(piece.part.tensor))
            }
            optimizer, groups = shard.optimizer, shard.optimizer.param_groups
            optimizer.state.clear()
            shard.quick = None if self.whole else QuickAdam(optimizer)  # the user may change their own one's state
            with shard.lane.scope():
                optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
            optimizer.param_groups = groups
        barrier(lanes)

    def state_dict(self) -> State:
        """What the user's optimizer would give on one device, on the CPU."""
        return {**super().state_dict(), "state": self._states()}

    def load_state_dict(self, state_dict: State) -> None:
        groups = keep_kernel_choice(state_dict["param_groups"], self.param_groups)
        order = [key for group in groups for key in group["params"]]
        super().load_state_dict({"param_groups": groups, "state": {}})
        self.template.param_groups = self.param_groups
        self._load_states({i: state_dict["state"][key] for i, key in enumerate(order) if key in state_dict["state"]})


def _on_host(state: State) -> State:
    copied: State = tree.map_tensors(lambda t: t.detach().to(CPU, copy=True), dict(state))
    return copied


def _copy_options(sources: list[State], targets: list[State]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key not in _PER_SHARD})
