"""Ops that concern deferred logits, and that no stand-in is told of."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from balanced.memory.chunked_loss.recipe import is_ordinary
from balanced.memory.chunked_loss.stand_in import Family, StandIn
from balanced.utils import pytree

_ASSIGNMENTS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class Guard(TorchFunctionMode):
    """Sees each op from a layer's first stand-in to the end of the loss function, which are usually few.

    Logits become real before their layer's weight is written, as for a mean teacher, and before they are assigned to
    another tensor's `.data`, which would take their missing storage. Watching spares a copy of the weight.
    """

    def __init__(self) -> None:
        self.families: list[Family] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            self._before(func, args, kwargs)
        return func(*args, **kwargs)

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]  # an ATen op's name ends in its overload
        if name == "__set__" and isinstance(args[1], StandIn):
            args[1].family.make_real("to be assigned")
        if func in (torch.autograd.grad, torch.autograd.backward):
            for family in self.families:
                family.refuse_gradient_by(pytree.tensors([args[1:], kwargs.get("inputs")]))
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        written = (args[:1] or list(kwargs.values())[:1]) if in_place else kwargs.get("out")
        if written is None or not (storages := set(map(_storage, filter(is_ordinary, pytree.tensors(written))))):
            return
        for family in self.families:
            if not storages.isdisjoint(map(_storage, family.weights)):
                family.before_weights_change()


def _storage(tensor: Tensor) -> int:
    try:
        return id(tensor.untyped_storage())
    except NotImplementedError:  # inside a transform of `torch.func`
        return 0
