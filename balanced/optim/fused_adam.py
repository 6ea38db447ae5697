"""Fused Adam's kernels, launched without `Optimizer.step`, whose Python takes five times as long."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from balanced.utils import torch_internals

_STATE = "step", "exp_avg", "exp_avg_sq"


def _plain(group: dict[str, Any]) -> bool:
    return not group["amsgrad"] and not any(isinstance(beta, Tensor) for beta in group["betas"])


def quick_options(group: dict[str, Any]) -> Hashable:
    """What the kernels are given besides the learning rate. None if this is no group for them."""
    if "decoupled_weight_decay" not in group or "amsgrad" not in group or not _plain(group):
        return None
    return *group["betas"], *(group[key] for key in ("eps", "weight_decay", "maximize", "decoupled_weight_decay"))


class QuickAdam:
    """Steps a fused Adam or AdamW by its kernels. Make a new one whenever the optimizer's state is replaced."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._known: dict[int, tuple[list[bool], list[list[Tensor]]]] = {}

    def step(self) -> bool:
        """Take the step. False if it did nothing, and the optimizer must take this step itself."""
        optimizer, launches = self._optimizer, []
        if type(optimizer) not in (optim.Adam, optim.AdamW) or torch_internals.has_step_hooks(optimizer):
            return False
        for index, group in enumerate(optimizer.param_groups):
            grads = [param.grad for param in group["params"]]
            if not any(given := [grad is not None for grad in grads]):
                continue
            if not (group["fused"] and _plain(group) and (lists := self._lists(index, given))):
                return False
            if isinstance(group["lr"], Tensor) and group["lr"].device != lists[0][0].device:
                return False
            launches.append((lists, [grad for grad in grads if grad is not None], group))
        with torch.no_grad():
            for launch in launches:
                torch_internals.fused_adam(*launch)
        return True

    def _lists(self, index: int, given: list[bool]) -> list[list[Tensor]] | None:
        """The parameters that have a gradient, and their state, if all have some and one kernel takes them."""
        if index not in self._known or self._known[index][0] != given:
            params = [p for p, has in zip(self._optimizer.param_groups[index]["params"], given, strict=True) if has]
            states = [self._optimizer.state.get(param, {}) for param in params]
            if not all(states) or len({param.dtype for param in params}) > 1:
                return None
            self._known[index] = given, [params, *([state[key] for state in states] for key in _STATE)]
        return self._known[index][1]
