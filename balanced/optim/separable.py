"""Whether an optimizer treats each tensor alone, so that devices can each step some of them."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.optim.update import needs_closure, optimizer_like
from balanced.utils import pytree, torch_internals
from balanced.utils.tensors import corner

log = logging.getLogger("balanced")
_STEPS, _SIDE = 12, 8  # an adaptive step size, as in Prodigy, takes some steps to move


def _own_values(optimizer: Optimizer) -> list[Any]:
    """What it holds besides its groups and their state."""
    values = torch_internals.user_attributes(optimizer)
    return [*values, *(leaf for value in values if not isinstance(value, Optimizer) for leaf in _inside(value))]


def _inside(value: Any, depth: int = 3) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    return [each for part in parts for each in (part, *_inside(part, depth - 1))] if depth else []


def holds_optimizers(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in _own_values(optimizer))


def is_per_tensor(optimizer: Optimizer) -> bool:
    """torch's own are known. Any other is tried on small stand-ins, with and without a second tensor."""
    if needs_closure(optimizer) or holds_optimizers(optimizer):
        return False
    if type(optimizer).__module__.startswith(("torch.optim", "balanced.")):
        return True
    # Copies of the optimizer would share such things, or go on using the tensors of the original.
    if alone := not any(isinstance(v, Tensor | nn.Module | list | dict | set) for v in _own_values(optimizer)):
        try:
            start, single, paired = (_stepped(optimizer, *each) for each in ((1, 0), (1, _STEPS), (2, _STEPS)))
            alone = torch.allclose(single, paired, rtol=1e-6, atol=1e-9) and not torch.equal(single, start)
        except Exception:  # it needs more than tensors and their gradients
            log.debug("%s does not run on stand-ins", type(optimizer).__name__, exc_info=True)
            alone = False
    if not alone:
        log.info("%s looks at several tensors at once, so its state is not sharded.", type(optimizer).__name__)
    return alone


def _stepped(template: Optimizer, count: int, steps: int) -> Tensor:
    """The first of `count` stand-ins after some steps."""
    group, model = next((g, p) for g in template.param_groups for p in g["params"] if p.requires_grad)
    small = partial(corner, side=_SIDE)
    ramp = torch.linspace(0.5, 1.5, small(model).numel()).view(small(model).shape).to(model)
    weights = [nn.Parameter(ramp * (i + 1)) for i in range(count)]
    optimizer = optimizer_like(template, [{**group, "params": weights}])
    torch_internals.drop_step_hooks(optimizer)
    optimizer.state.update({w: pytree.map_tensors(small, dict(template.state.get(model, {}))) for w in weights})
    for step in range(steps):
        for i, weight in enumerate(weights):  # a large second gradient that varies sets off any global clipping
            weight.grad = ramp * (1 + i * 100 * (step % 3))
        with torch.random.fork_rng([model.device] if model.is_cuda else []):  # the same draws each time, if any
            optimizer.step()
    return weights[0].detach()
