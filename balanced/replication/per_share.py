"""Tensors that a forward pass left in an attribute, and that hold one share's values."""

import warnings
from typing import Any

import torch
from torch import Tensor

from balanced.utils import pytree, torch_internals
from balanced.utils.errors import ReplicaWarning

_ABOUT_THE_FORM = {"size", "dim", "numel", "__len__", "__repr__", "is_floating_point", "__hash__"}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("data", "T", "mT")}


class PerShare(Tensor):
    """A tensor that warns when its values are used.

    Many models leave an activation in an attribute and never read it again. Only a later use differs from one device.
    """

    origin: str
    named: set[str]  # the attributes that have been warned of

    @classmethod
    def of(cls, tensor: Tensor, origin: str, named: set[str]) -> "PerShare":
        """A view of `tensor` that warns of the attribute `origin`, unless that is in `named` already."""
        result = plain(tensor).as_subclass(cls)
        result.origin, result.named = origin, named
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _ABOUT_THE_FORM and (name != "__get__" or func in _VIEWS):
            for each in pytree.tensors([args, kwargs]):
                if isinstance(each, cls) and each.origin not in each.named:
                    each.named.add(each.origin)
                    warnings.warn(
                        f"{each.origin} is used after the forward pass that set it from one device's share, so it "
                        "differs from what one device would hold. Return the value from forward, and pass it back in "
                        "if a later step needs it.",
                        ReplicaWarning,
                        stacklevel=2,
                    )
        with torch_internals.as_plain_tensors():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self).detach().clone()


def plain(tensor: Tensor) -> Tensor:
    """`tensor`, to be used with no warning."""
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, PerShare) else tensor
