"""A loss function during which the model's wide layers return stand-ins for their logits."""

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from balanced.memory.chunked_loss.guard import Guard
from balanced.memory.chunked_loss.recipe import Recipe, is_ordinary
from balanced.memory.chunked_loss.stand_in import Family, Uses
from balanced.utils import torch_internals
from balanced.whole_batch.loss import WholeBatchLoss

_WIDE = 4  # a head has more outputs per input than a feed-forward layer's four


class _Thread(threading.local):
    """The loss functions that are running in this thread."""

    def __init__(self) -> None:
        self.off = False
        self.heads: dict[nn.Module, tuple[Uses, Guard]] = {}  # each with the guard of its loss function


_thread = _Thread()


def wide_heads(model: nn.Module) -> dict[nn.Linear, bool]:
    """The layers that may give logits, and if each is tied: of the wide `nn.Linear`s, the widest and the last."""
    wide: list[nn.Linear] = []
    embeddings: set[Tensor] = set()
    todo, seen = [model], set()
    while todo:
        module = todo.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        if isinstance(module, nn.Embedding):
            embeddings.update(module.parameters(recurse=False))
        if isinstance(module, nn.Linear):
            if type(module).forward is nn.Linear.forward and module.out_features > _WIDE * module.in_features > 0:
                wide.append(module)
        elif not (isinstance(module, nn.DataParallel) and len(module.device_ids) > 1):  # that gathers the logits
            todo.extend(torch_internals.own_modules(module).values())
    widest = max((layer.out_features for layer in wide), default=0)
    heads = (layer for layer in wide if layer is wide[0] or layer.out_features == widest)
    return {head: not embeddings.isdisjoint(head.parameters(recurse=False)) for head in heads}


def forward(head: nn.Linear, input: Tensor) -> Tensor:
    """A head's `forward` during a `ChunkedLoss`. A method is pickled by its name, so this one must have that one's."""
    if torch.compiler.is_compiling() or head not in _thread.heads or _thread.off:
        return nn.Linear.forward(head, input)
    uses, guard = _thread.heads[head]
    # Activation checkpointing runs the layer again after the loss function has returned, and must see the same ops.
    if torch_internals.saves_through_hooks() or torch_internals.in_transform():
        return nn.Linear.forward(head, input)
    if any(family.is_real and family.width == head.out_features for family in guard.families):  # no logits, then
        torch_internals.set_function_mode(guard, any(each.in_loss or not each.is_real for each in guard.families))
        return nn.Linear.forward(head, input)
    uses.calls += 1
    if uses.calls > 1 and input.numel() < head.in_features**2:  # as in a loop over tokens: the weight outweighs them
        return nn.Linear.forward(head, input)
    weight, bias = head.weight, head.bias
    ordinary = all(is_ordinary(tensor) for tensor in (input, weight, bias) if tensor is not None)
    if not ordinary or (recipe := Recipe.of_linear(input, weight, bias)) is None:
        return torch.nn.functional.linear(input, weight, bias)
    guard.families.append(family := Family(recipe, uses))
    stand_in = family.stand_in(recipe)
    torch_internals.set_function_mode(guard, True)
    return stand_in


class ChunkedLoss:
    """`loss_fn(model, ...)`, with the cross-entropy of the model's wide layers taken in chunks.

    If it is not `enabled`, or `loss_fn.sliced` is false, the logits stay whole even for a `ChunkedLoss` inside.
    Without `in_training` they do so wherever gradients are on.
    Whatever stand-ins are still held when `loss_fn` returns become real tensors, and the model is left as it was.
    """

    def __init__(self, loss_fn: Callable[..., Any], enabled: bool = True, in_training: bool = True) -> None:
        self._loss_fn, self._enabled, self._in_training = loss_fn, enabled, in_training

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._loss_fn(model, *args, **kwargs)
        was_off = _thread.off
        enabled = self._enabled and (self._in_training or not torch.is_grad_enabled())
        off = was_off or not enabled or getattr(self._loss_fn, "sliced", True) is False
        heads = {} if off or not isinstance(model, nn.Module) else wide_heads(model)
        heads = {head: tied for head, tied in heads.items() if not torch_internals.is_intercepted(head)}
        guard = Guard()
        try:
            _thread.off = off
            for head, tied in heads.items():
                _thread.heads[head], vars(head)["forward"] = (Uses(tied), guard), MethodType(forward, head)
            result = self._loss_fn(model, *args, **kwargs)
        finally:
            _thread.off = was_off
            if guard.families:
                torch_internals.set_function_mode(guard, False)
            for head in heads:
                _thread.heads.pop(head, None)
                if getattr(vars(head).get("forward"), "__func__", None) is forward:
                    del vars(head)["forward"]
        for family in guard.families:  # now, as the optimizer is about to change the weight
            family.make_real("as they are returned or stored")
        return result


def chunked(loss_fn: Callable[..., Any], enabled: bool = True, in_training: bool = True) -> Callable[..., Any]:
    """`loss_fn` as a `ChunkedLoss`. A `WholeBatchLoss` stays as it is."""
    return loss_fn if isinstance(loss_fn, WholeBatchLoss) else ChunkedLoss(loss_fn, enabled, in_training)
