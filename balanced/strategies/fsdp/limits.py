"""What `fsdp` cannot train. It is known before the ranks start."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from balanced.base_strategy import Setup
from balanced.memory.sharding import sharded_weights
from balanced.optim.separable import is_per_tensor
from balanced.optim.update import MakeOptimizer, sparse_weights
from balanced.utils import pytree, torch_internals

log = logging.getLogger("balanced")
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
)
_OTHER_OPTIMIZER = "choose an optimizer such as AdamW or SGD, or "
_STEPS, _SIDE = 12, 4  # an adaptive step size takes some steps to move
_PARTS = slice(0, 1), slice(1, None), slice(0, 0)


def refusal(setup: Setup) -> str | None:
    """Why `fsdp` cannot train this, with the way out. None if it can."""
    found = _of_settings(setup) or _of_model(setup.module) or _of_optimizer(setup)
    return found and "parallel=fsdp cannot {}: {}use parallel=balanced or parallel=ddp.".format(*found)


def _of_settings(setup: Setup) -> tuple[str, str] | None:
    if setup.shard_optimizer is False:
        return "honour parallel.shard_optimizer=false, as the state is sharded with the weights", "leave it out, or "
    return None


def _of_model(model: nn.Module) -> tuple[str, str] | None:
    sharded, sparse = sharded_weights(model), sparse_weights(model.modules())
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            return f"shard {name}, which is TorchScript", "leave it unscripted, or "
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            return f"shard {name}, whose max_norm writes to its weight", "give it max_norm=None, or "
    for name, weight in model.named_parameters():
        if weight.requires_grad and id(weight) in sparse:
            return f"train model.{name}, whose gradient is sparse", "give the embedding sparse=False, or "
    trained = {weight.dtype: name for name, weight in sharded.items() if weight.requires_grad}
    if len(trained) > 1:
        both = " beside ".join(f"model.{name} in {dtype}" for dtype, name in trained.items())
        return f"train {both}", "give them one dtype, or "
    return None


def _of_optimizer(setup: Setup) -> tuple[str, str] | None:
    weights, device = list(setup.module.parameters()), setup.devices[setup.world.rank]
    sharded = set(map(id, sharded_weights(setup.module).values()))
    stand_ins = [_stand_in(weight, device) for weight in weights]
    optimizer = setup.make_optimizer(stand_ins)
    if not isinstance(optimizer, Optimizer) or type(optimizer) in _ELEMENTWISE:  # the strategy names the first
        return None
    name = type(optimizer).__name__
    if any(getattr(type(optimizer), key) is not getattr(Optimizer, key) for key in ("state_dict", "load_state_dict")):
        return f"save the sharded state of {name}, which has a state dict of its own", _OTHER_OPTIMIZER
    try:
        if is_per_tensor(optimizer) and _is_elementwise(
            setup.make_optimizer, stand_ins, [id(weight) in sharded for weight in weights]
        ):
            return None
    except Exception:  # it needs more than some rows and their gradients
        log.debug("%s does not run on some rows of a weight", name, exc_info=True)
    return f"use {name}, which does not step some rows of a weight as it steps them among the others", _OTHER_OPTIMIZER


def _stand_in(weight: Tensor, device: torch.device) -> nn.Parameter:
    shape = [min(size, _SIDE) for size in weight.shape]
    ramp = torch.linspace(0.5, 1.5, torch.Size(shape).numel()).view(shape)
    return nn.Parameter(ramp.to(device, weight.dtype), weight.requires_grad)


def _is_elementwise(make: MakeOptimizer, stand_ins: Sequence[Tensor], sharded: Sequence[bool]) -> bool:
    """Whether it steps some rows alone as it steps them within their tensors, and its state can be cut likewise."""
    stepped = partial(_stepped, make, stand_ins, sharded)
    whole = stepped(slice(None))
    return all(
        torch.allclose(part, full[rows] if cut else full, rtol=1e-5, atol=1e-8)
        for rows in _PARTS
        for part, full, cut in zip(stepped(rows), whole, sharded, strict=True)
    )


def _stepped(make: MakeOptimizer, stand_ins: Sequence[Tensor], sharded: Sequence[bool], rows: slice) -> list[Tensor]:
    starts = [w.detach()[rows] if cut else w.detach() for w, cut in zip(stand_ins, sharded, strict=True)]
    weights = [nn.Parameter(start.clone(), w.requires_grad) for start, w in zip(starts, stand_ins, strict=True)]
    optimizer = make(weights)
    torch_internals.drop_step_hooks(optimizer)
    for step in range(_STEPS):
        for weight, start in zip(weights, starts, strict=True):
            weight.grad = 10 * (start * (3 + step)).sin() if weight.requires_grad else None
        optimizer.step()
    for weight, cut in zip(weights, sharded, strict=True):
        if cut and any(t.dim() and t.shape != weight.shape for t in pytree.tensors(optimizer.state.get(weight, {}))):
            raise ValueError("its state has no entry for each element")
    return [weight.detach() for weight in weights]
