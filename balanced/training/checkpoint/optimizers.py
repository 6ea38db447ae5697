"""Saving and loading a user's optimizer: its state may have a format of its own, and it may hold other optimizers."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.optim.separable import inner_optimizers
from balanced.optim.update import keep_kernel_choice


def _users_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The one that the user built, then all that it holds. A sharded one holds none."""
    found = [optimizer.template if isinstance(optimizer, ShardedOptimizer) else optimizer]
    for each in () if type(found[0]).__module__.startswith("balanced.") else found:
        found += [inner for inner in inner_optimizers(each) if inner not in found]
    return found


def inner_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The state dicts of the optimizers that it holds, which torch's `state_dict` leaves out."""
    return [inner.state_dict() for inner in _users_optimizers(optimizer)[1:]]


def load(optimizer: Optimizer, saved: dict[str, Any], inner: Sequence[Any], keep_settings: bool) -> None:
    """Load it and those that it holds. With `keep_settings`, their groups keep today's options."""
    users = _users_optimizers(optimizer)
    before = [(each.param_groups, each.state, [dict(group) for group in each.param_groups]) for each in users]
    for each, state in zip([optimizer, *users[1:]], [saved, *inner], strict=False):
        if "param_groups" in state:
            state = {**state, "param_groups": keep_kernel_choice(state["param_groups"], each.param_groups)}
        each.load_state_dict(state)
    # Loading makes new groups and a new state. The old objects take their contents, as the optimizers share them.
    for each, (groups, state, settings) in zip(users, before, strict=True):
        for group, loaded, today in zip(groups, each.param_groups, settings, strict=True):
            group.update(loaded | today if keep_settings else loaded)
        if each.state is not state:
            state.update(each.state)
        vars(each).update({k: v for k, v in (("param_groups", groups), ("state", state)) if k in vars(each)})
