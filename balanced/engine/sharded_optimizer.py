"""One optimizer whose state is sharded over the devices (ZeRO-1)."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from balanced.core.devices import barrier, fork, join
from balanced.engine.grad_sync import GradientSync
from balanced.engine.optimizer_shard import Shard, State, StateView, gather_states, optimizer_for
from balanced.engine.replica import Replica
from balanced.optim.fused_adam import quick_options
from balanced.optim.partition import assign, can_cut
from balanced.optim.separable import holds_optimizers, is_per_tensor
from balanced.optim.update import keep_kernel_choice, needs_closure
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import SettingError
from balanced.utils.tensors import corner, to_cpu

_PER_SHARD = ("params", "param_names", "fused")


class ShardedOptimizer(Optimizer):
    """The user's optimizer, sharded. To schedulers and checkpoints it looks like one over the module's parameters.

    Each device runs a copy of that optimizer over the parts it owns, then broadcasts the new weights. One that is
    `whole` is not sharded: device 0 owns everything.
    """

    def __init__(self, template: Optimizer, shard: bool) -> None:
        self._shards: list[Shard] = []
        self._unplaced: dict[int, State] = {}
        self._view = StateView(self._check_out)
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
        self.awaits_plan = False  # meanwhile loaded state stays on the host, as a device may have no memory for it
        if not self.whole:  # state that its constructor made: only its form is still needed, by `measure_state`
            self._unplaced = {i: template.state[p] for i, p in enumerate(self._params()) if p in template.state}
            template.state.update({p: pytree.map_tensors(corner, state) for p, state in template.state.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        """An option that the user's optimizer keeps in an attribute must reach every copy of it."""
        super().__setattr__(name, value)
        template = vars(self).get("template")
        if name in getattr(template, "__dict__", ()) and name not in vars(Optimizer) | {"param_groups": 0, "state": 0}:
            for optimizer in template, *(shard.optimizer for shard in self._shards):
                setattr(optimizer, name, value)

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
        """Whether the last `place` still holds: the same replicas and parameters, and no state checked out."""
        (placed, params), now = self._placed, self._params()
        same = len(params) == len(now) and all(map(operator.is_, params, now))
        return placed is replicas and same and self._checked_out is None

    def has_own_hooks(self) -> bool:
        """Whether the user has registered a step hook, on this optimizer or on the one that it shards."""
        return torch_internals.has_own_step_hooks(self) or torch_internals.has_own_step_hooks(self.template)

    def gather_gradients(self, realign: Callable[[], None]) -> None:
        """Put the whole gradient on the module's weights, for step hooks. `realign` spreads what they change."""
        if not self.whole:
            self.grad_sync.gather_gradients()
            self._realign = realign
        join(self.grad_sync.streams)

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def place(self, replicas: Sequence[Replica], state_split: Sequence[int]) -> None:
        """Divide the parameters among `replicas` in proportion to `state_split`, keeping any state so far."""
        params = self._params()
        layer_groups = dict(zip(replicas[0].weights, replicas[0].layer_groups, strict=True))
        if not all(param in layer_groups for param in params):
            raise SettingError("The optimizer has a parameter that is not the module's: register it in the module.")
        position = {weight: i for i, weight in enumerate(replicas[0].weights)}
        held = {} if self.whole else {(self._placed[1] or params)[i]: state for i, state in self._states().items()}
        states = {i: held[param] for i, param in enumerate(params) if param in held}
        parts = assign(
            [p.numel() if p.requires_grad else 0 for p in params],
            can_cut(self.template, params, replicas[0].modules),
            [1] if self.whole else state_split,
            [layer_groups[param] for param in params],
            [position[param] for param in params],
        )
        self.grad_sync = GradientSync(replicas, params, parts, own=not self.whole)
        self._single_precision = all(p.dtype != torch.float64 for p in params)  # a tensor holds the rate in fp32
        self.template.param_groups = self.param_groups
        self._shards = [
            Shard(replica.stream, pieces, self.template if self.whole else optimizer_for(pieces, self.template))
            for replica, pieces in zip(replicas[:1] if self.whole else replicas, self.grad_sync.owned, strict=False)
        ]
        self._placed, self._state_split = (replicas, params), state_split
        self._load_states(states)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each device's shard with the summed gradients, and broadcast the new weights."""
        streams, hooked = self.grad_sync.streams, self.has_own_hooks()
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
            self.grad_sync.broadcast()
        if hooked:
            join(streams)

    def stepping_shards(self) -> list[Shard]:
        """The shards that have a gradient, each given today's options."""
        shards = [shard for shard in self._shards if any(piece.tensor.grad is not None for piece in shard.pieces)]
        for shard in shards:
            _copy_options(self.param_groups, shard.optimizer.param_groups)
        return shards

    def _step_shards(self) -> None:
        for shard in (shards := self.stepping_shards()):
            shard.step()
        if shards:  # some optimizers keep counters in their groups
            _copy_options(shards[-1].optimizer.param_groups, self.param_groups)

    def graph_key(self, active: Sequence[Replica]) -> Hashable:
        """All that an `OptimizerGraph` would hold fixed. None if no graph can stand for this step."""
        memory = self.grad_sync.graph_key(active)
        if not (memory and self._single_precision and all(shard.capturable for shard in self._shards)):
            return None
        if torch_internals.has_step_hooks(self) or torch_internals.has_step_hooks(self.template):
            return None
        options = tuple(map(quick_options, self.param_groups))
        return None if None in options else (memory, options)

    def has_state(self) -> bool:
        """Whether any device holds optimizer state yet."""
        return any(shard.optimizer.state for shard in self._shards)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self._params() if self._realign else ():
            param.grad = None
        self._realign = None
        for shard in self._shards:
            for piece in shard.pieces:
                piece.tensor.grad = None

    def _states(self) -> dict[int, State]:
        """A copy of the unsharded state on the CPU, wherever it is now."""
        params = self._placed[1]
        if (own := self._checked_out) is not None:
            return _copied({i: own[param] for i, param in enumerate(params) if own.get(param)})
        return _copied(self._unplaced) if self._unplaced else gather_states(self._shards, params)

    def _load_states(self, states: dict[int, State]) -> None:
        streams, self._unplaced, self._checked_out = [shard.stream for shard in self._shards], {}, None
        if self.awaits_plan and not self.whole:
            self._unplaced, states = _copied(states), {}
        self.grad_sync.invalidate()  # the next step may have to make state, which a replay would not
        barrier(streams)
        for shard in () if self.whole else self._shards:
            shard.load(states)
        barrier(streams)

    def state_dict(self) -> State:
        """What the user's optimizer would give on one device, on the CPU."""
        if self.whole:
            return dict(to_cpu(self.template.state_dict(), copy=True))
        return self._without_state().state_dict() | {"state": self._states()}

    def _without_state(self) -> Optimizer:
        """A bare `Optimizer` with these groups and no state, which the base class's methods would gather."""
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
        given: State = state_dict | {"param_groups": groups} | ({} if self.whole else {"state": {}})
        with self._shards[0].stream.scope():
            loader.load_state_dict(to_cpu(given, copy=True))
        for group, loaded in zip(self.param_groups, loader.param_groups, strict=True):
            group.update(loaded)  # in place, as inner optimizers hold the same groups
        self.template.param_groups = self.param_groups
        self._load_states({i: state_dict["state"][key] for i, key in enumerate(order) if key in state_dict["state"]})


def _copied(states: dict[int, State]) -> dict[int, State]:
    return {i: to_cpu(dict(state), copy=True) for i, state in states.items()}


def _copy_options(sources: list[State], targets: list[State]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key not in _PER_SHARD})
