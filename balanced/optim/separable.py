"""Whether an optimizer treats each tensor alone, so that devices can each step some of them."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.optim.update import needs_closure, optimizer_like
from balanced.utils import pytree, torch_internals
from balanced.utils.tensors import corner

log = logging.getLogger("balanced")
_GROUPS = 3  # that are tried from each end
_STEPS, _SIDE = 12, 8  # an adaptive step size, as in Prodigy, takes some steps to move


def _own_values(optimizer: Optimizer) -> list[Any]:
    """What it holds besides its groups and their state."""
    values = torch_internals.user_attributes(optimizer)
    return [*values, *(leaf for value in values if not isinstance(value, Optimizer) for leaf in _inside(value))]


def _inside(value: Any, depth: int = 3) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    return [each for part in parts for each in (part, *_inside(part, depth - 1))] if depth else []


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that it holds in its attributes, each once."""
    return list(dict.fromkeys(value for value in _own_values(optimizer) if isinstance(value, Optimizer)))


def holds_optimizers(optimizer: Optimizer) -> bool:
    """Whether it wraps other optimizers, as Lookahead does."""
    return bool(inner_optimizers(optimizer))


def is_per_tensor(optimizer: Optimizer) -> bool:
    """Whether it treats each tensor alone. One that is not torch's is tried on stand-ins, together and one by one."""
    if needs_closure(optimizer) or holds_optimizers(optimizer) or torch_internals.has_replaced_step(optimizer):
        return False
    if type(optimizer).__module__.startswith(("torch.optim", "balanced.")):
        return True
    # Copies of the optimizer would share such things, or go on using the tensors of the original.
    if alone := not any(isinstance(v, Tensor | nn.Module | list | dict | set) for v in _own_values(optimizer)):
        groups = [group for group in optimizer.param_groups if any(p.requires_grad for p in group["params"])]
        try:
            groups = groups[:_GROUPS] + groups[_GROUPS:][-_GROUPS:]
            together = _stepped(optimizer, groups, range(2 * len(groups)))
            singly = [_stepped(optimizer, groups, [i])[0] for i in range(len(together))]
            alone = all(map(partial(torch.allclose, rtol=1e-6, atol=1e-9), together, singly))
        except Exception:  # it needs more than tensors and their gradients
            log.debug("%s does not run on stand-ins", type(optimizer).__name__, exc_info=True)
            alone = False
    if not alone:
        log.info("%s has state or a rule for several tensors, so it is not sharded.", type(optimizer).__name__)
    return alone


def _stepped(template: Optimizer, groups: list[dict[str, Any]], chosen: Sequence[int]) -> list[Tensor]:
    """Each group has two stand-ins. These are the `chosen` of them, after some steps."""
    optimizer, small = optimizer_like(template, [g | {"params": []} for g in groups]), partial(corner, side=_SIDE)
    torch_internals.drop_step_hooks(optimizer)
    weights, ramps, attributes = [], [], torch_internals.user_attributes(optimizer)
    for i in chosen:
        model = next(p for p in groups[i // 2]["params"] if p.requires_grad)
        ramps.append(torch.linspace(0.5, 1.5, small(model).numel()).view_as(small(model)).to(model))
        weights.append(nn.Parameter(ramps[-1].clone()))
        optimizer.param_groups[i // 2]["params"].append(weights[-1])
        optimizer.state[weights[-1]] = pytree.map_tensors(small, dict(template.state.get(model, {})))
    for step in range(_STEPS):
        for i, weight, ramp in zip(chosen, weights, ramps, strict=True):
            weight.grad = ramp * (1 + i * 100 * (step % 3))  # large and varying, to set off any global clipping
        with torch.random.fork_rng([model.device] if model.is_cuda else []):  # the run's draws stay as they are
            optimizer.step()
    if len(optimizer.state) > len(weights) or attributes != torch_internals.user_attributes(optimizer):
        raise ValueError("it keeps state that belongs to no tensor, which would be lost when the shards are made anew")
    if len(weights) > 1 and all(map(torch.equal, weights, ramps)):
        raise ValueError("it did not step the tensors of its groups")
    return [weight.detach() for weight in weights]
