"""One optimizer whose state is spread over the devices."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from balanced.core.devices import DeviceStream, barrier, fork, join
from balanced.engine.grad_sync import GradientSync, OwnedPart, view
from balanced.engine.replica import Replica
from balanced.optim.fused_adam import QuickAdam, quick_options
from balanced.optim.partition import assign, can_cut
from balanced.optim.separable import holds_optimizers, is_per_tensor
from balanced.optim.update import fuse, keep_kernel_choice, needs_closure, optimizer_like
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import SettingError
from balanced.utils.tensors import corner, to_cpu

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
    stream: DeviceStream
    pieces: list[OwnedPart]
    optimizer: Optimizer
    quick: QuickAdam | None = None
    capturable: bool = True  # as far as its last step showed

    def step(self, *closure: Callable[[], Any]) -> None:
        with self.stream.scope():
            self.capturable = self.quick is not None and self.quick.step()
            if not self.capturable:
                self.optimizer.step(*closure)


class _StateView(MutableMapping[Tensor, State]):
    """`optimizer.state` of a sharded optimizer. It gathers the state only when it is used."""

    def __init__(self, gathered: Callable[[], dict[Tensor, State]]) -> None:
        self._gathered = weakref.WeakMethod(gathered)  # a cycle would keep the optimizer's memory until a collection

    def _state(self) -> dict[Tensor, State]:
        return self._gathered()()  # type: ignore[misc]

    def __getitem__(self, param: Tensor) -> State:
        return self._state()[param]

    def __setitem__(self, param: Tensor, state: State) -> None:
        self._state()[param] = state

    def __delitem__(self, param: Tensor) -> None:
        del self._state()[param]

    def __contains__(self, param: object) -> bool:
        return param in self._state()

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._state())

    def __len__(self) -> int:
        return len(self._state())


class ShardedOptimizer(Optimizer):
    """Looks like the user's optimizer over the module's parameters, to schedulers and checkpoints alike.

    Each device runs a copy of that optimizer over the parts it owns, then the others fetch the new weights.
    """

    def __init__(self, template: Optimizer, shard: bool) -> None:
        self._shards: list[_Shard] = []
        self._unplaced: dict[int, State] = {}
        self._view = _StateView(self._check_out)
        super().__init__(template.param_groups, template.defaults)
        self.template = template
        self.closure = needs_closure(template)
        self.nested = holds_optimizers(template)
        self.whole = not shard or not is_per_tensor(template)
        if not self.whole:
            torch_internals.move_step_hooks(template, self)  # so that they run once in a step, and see whole tensors
        self._placed: tuple[Sequence[Replica], list[Tensor]] = [], []
        self._checked_out: defaultdict[Tensor, State] | None = None
        self._realign: Callable[[], None] | None = None  # set while the module's weights hold the gradients
        self._loads = 0
        self.awaits_plan = False  # meanwhile loaded state stays on the host, as a device may have no room for it
        if not self.whole:  # state that its constructor made: only its form is still needed, by `measure_state`
            self._unplaced = {i: template.state[p] for i, p in enumerate(self._params()) if p in template.state}
            template.state.update({p: pytree.map_tensors(corner, state) for p, state in template.state.items()})

    @property
    def state(self) -> Any:
        return self.template.state if self.whole else self._view

    @state.setter
    def state(self, value: Any) -> None:
        if self._shards:  # and not for the base class's constructor
            kept = dict(value)
            self.state.clear()
            self.state.update(kept)

    def _check_out(self) -> defaultdict[Tensor, State]:
        """The unsharded state on the CPU, for the user to read or change. The next step takes it back."""
        if self._checked_out is None:
            params = self._placed[1]
            self._checked_out = defaultdict(dict, {params[i]: state for i, state in self._states().items()})
        return self._checked_out

    def is_placed_on(self, replicas: Sequence[Replica]) -> bool:
        (placed, params), now = self._placed, self._params()
        same = len(params) == len(now) and all(map(operator.is_, params, now))
        return placed is replicas and same and self._checked_out is None

    def has_own_hooks(self) -> bool:
        return torch_internals.has_own_step_hooks(self) or torch_internals.has_own_step_hooks(self.template)

    def show_gradients(self, realign: Callable[[], None]) -> None:
        """Put the whole gradient on the module's weights, for step hooks. `realign` spreads what they change."""
        if not self.whole:
            self.grad_sync.gather_gradients()
            self._realign = realign
        join(replica.stream for replica in self.grad_sync.replicas)

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def place(self, replicas: Sequence[Replica], state_split: Sequence[int]) -> None:
        """Divide the parameters among `replicas` in proportion to `room`, keeping any state so far."""
        params = self._params()
        layer_groups = dict(zip(replicas[0].weights, replicas[0].layer_groups, strict=True))
        if not all(param in layer_groups for param in params):
            raise SettingError("The optimizer has a parameter that is not the module's: register it in the module.")
        held = {} if self.whole else {(self._placed[1] or params)[i]: state for i, state in self._states().items()}
        states = {i: held[param] for i, param in enumerate(params) if param in held}
        parts = assign(
            [p.numel() if p.requires_grad else 0 for p in params],
            can_cut(self.template, params, replicas[0].modules),
            [1] if self.whole else state_split,
            [layer_groups[param] for param in params],
        )
        self.grad_sync = GradientSync(replicas, params, parts, own=not self.whole)
        self._single_precision = all(p.dtype != torch.float64 for p in params)  # a tensor holds the rate in fp32
        self._shards = []
        for replica, pieces in zip(replicas[:1] if self.whole else replicas, self.grad_sync.owned, strict=False):
            optimizer = self.template if self.whole else self._optimizer_of(pieces)
            self._shards.append(_Shard(replica.stream, pieces, optimizer))
        self.template.param_groups = self.param_groups
        self._placed, self._state_split = (replicas, params), state_split
        self._load_states(states)

    def _optimizer_of(self, pieces: list[OwnedPart]) -> Optimizer:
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
        streams, hooked = [replica.stream for replica in self.grad_sync.replicas], self.has_own_hooks()
        if hooked:  # hooks run on the caller's stream
            fork(streams)
        if self._realign:
            self._realign()
            self.grad_sync.scatter_gradients()
        try:
            if self.whole:
                self._shards[0].step(*([closure] if closure else []))
            else:
                self._step_shards()
        finally:  # after Ctrl-C too, or the parts that were stepped would be lost
            self.grad_sync.publish()
        if hooked:
            join(streams)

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
        if torch_internals.has_step_hooks(self) or torch_internals.has_step_hooks(self.template):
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
        for param in self._params() if self._realign else ():
            param.grad = None
        self._realign = None
        for shard in self._shards:
            for piece in shard.pieces:
                piece.tensor.grad = None

    def _states(self) -> dict[int, State]:
        """The unsharded state, gathered on the CPU so that no GPU has to hold it."""
        params = self._placed[1]
        if (own := self._checked_out) is not None:
            return {i: _on_host(own[param]) for i, param in enumerate(params) if own.get(param)}
        if self._unplaced:
            return {i: _on_host(state) for i, state in self._unplaced.items()}
        found: dict[int, list[State]] = {}
        for shard in self._shards:
            for piece in shard.pieces:
                if state := shard.optimizer.state.get(piece.tensor):
                    found.setdefault(piece.part.tensor, []).append(_on_host(state))
        return {i: _join_states(found[i], params[i]) for i in sorted(found)}

    def _load_states(self, states: dict[int, State]) -> None:
        streams, self._loads = [shard.stream for shard in self._shards], self._loads + 1
        self._unplaced, self._checked_out = {}, None
        if self.awaits_plan and not self.whole:
            self._unplaced, states = {i: _on_host(state) for i, state in states.items()}, {}
        self.grad_sync.forget()  # so that the next step is no replay: it may have to make state
        barrier(streams)
        for shard in () if self.whole else self._shards:
            own = {
                i: pytree.map_tensors(lambda t, span=piece.part.span: (view(t, span) if t.dim() else t).clone(), state)  # type: ignore[misc]
                for i, piece in enumerate(sorted(shard.pieces, key=lambda piece: piece.part.tensor))
                if (state := states.get(piece.part.tensor))
            }
            optimizer, groups = shard.optimizer, shard.optimizer.param_groups
            optimizer.state.clear()
            shard.quick = QuickAdam(optimizer)
            with shard.stream.scope():
                optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
            optimizer.param_groups = groups
        barrier(streams)

    def state_dict(self) -> State:
        """What the user's optimizer would give on one device, on the CPU."""
        if self.whole:
            return _on_host(self.template.state_dict())
        return self._without_state().state_dict() | {"state": self._states()}

    def _without_state(self) -> Optimizer:
        """The base class's methods would gather the state to list it."""
        bare = object.__new__(Optimizer)
        vars(bare).update(vars(self), state=defaultdict(dict))
        return bare

    def load_state_dict(self, state_dict: State) -> None:
        if self.whole and "param_groups" not in state_dict:  # a format of the user's own
            self.template.load_state_dict(state_dict)
            return
        if not self.is_placed_on(self._placed[0]):
            self.place(self._placed[0], self._state_split)  # for a group that was added since the last step
        groups = keep_kernel_choice(state_dict["param_groups"], self.param_groups)
        order = [key for group in groups for key in group["params"]]
        loader = self.template if self.whole else self._without_state()
        with self._shards[0].stream.scope():
            loader.load_state_dict(
                _on_host(state_dict | {"param_groups": groups} | ({} if self.whole else {"state": {}}))
            )
        for group, loaded in zip(self.param_groups, loader.param_groups, strict=True):
            group.update(loaded)  # in place, as inner optimizers hold the same groups
        self.template.param_groups = self.param_groups
        self._load_states({i: state_dict["state"][key] for i, key in enumerate(order) if key in state_dict["state"]})


def _on_host(state: State) -> State:
    return dict(to_cpu(dict(state), copy=True))


def _copy_options(sources: list[State], targets: list[State]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key not in _PER_SHARD})
