"""One device's shard of an optimizer, and the way between the shards' state and the unsharded state."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from balanced.core.devices import DeviceStream
from balanced.engine.grad_sync import OwnedPart, view
from balanced.optim.fused_adam import QuickAdam
from balanced.optim.update import fuse, optimizer_like
from balanced.utils import pytree
from balanced.utils.tensors import to_cpu

State = dict[str, Any]


@dataclass
class Shard:
    """The optimizer that steps the parts that one device owns."""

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

    def load(self, states: dict[int, State]) -> None:
        """Replace its state with its parts of the unsharded `states`, which are by the parameter's position."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        optimizer.state.clear()
        self.quick = QuickAdam(optimizer)
        with self.stream.scope():
            own = {  # in the scope: a CPU device keeps these copies, so they count as its memory
                i: pytree.map_tensors(lambda t, span=piece.part.span: (view(t, span) if t.dim() else t).clone(), state)  # type: ignore[misc]
                for i, piece in enumerate(sorted(self.pieces, key=lambda piece: piece.part.tensor))
                if (state := states.get(piece.part.tensor))
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
        optimizer.param_groups = groups


def optimizer_for(pieces: list[OwnedPart], template: Optimizer) -> Optimizer:
    """A copy of `template` in which each group has only these parts of its parameters."""
    group_of = [g for g, group in enumerate(template.param_groups) for _ in group["params"]]
    groups = [{k: v for k, v in group.items() if k != "param_names"} for group in template.param_groups]
    for g, group in enumerate(groups):
        group["params"] = [piece.tensor for piece in pieces if group_of[piece.part.tensor] == g]
    fuse(optimizer := optimizer_like(template, groups))
    return optimizer


def gather_states(shards: Sequence[Shard], params: Sequence[Tensor]) -> dict[int, State]:
    """A copy of the unsharded state, by the parameter's position. It is on the CPU, so that no GPU has to hold it."""
    found: dict[int, list[State]] = {}
    for shard in shards:
        for piece in shard.pieces:
            if state := shard.optimizer.state.get(piece.tensor):
                found.setdefault(piece.part.tensor, []).append(to_cpu(dict(state), copy=True))
    return {i: _join_states(found[i], params[i]) for i in sorted(found)}


def _join_states(states: list[State], like: Tensor) -> State:
    flat = [key for key, value in states[0].items() if len(states) > 1 and isinstance(value, Tensor) and value.dim()]
    return states[0] | {key: torch.cat([state[key] for state in states]).view(like.shape) for key in flat}


class StateView(MutableMapping[Tensor, State]):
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
