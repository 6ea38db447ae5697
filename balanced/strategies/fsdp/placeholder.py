"""What a module holds in a pass in place of a weight that is not gathered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from balanced.utils import pytree

_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # all other attributes describe the tensor
_DESCRIBING = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"}


class Placeholder(nn.Parameter):
    """It has the weight's shape and dtype. Any operation on it gets a gathered copy, through which gradients flow.

    So a task may use a block's weights outside the block, as for a penalty, and never sees one rank's rows alone.
    """

    like: Tensor
    fetch: Callable[[], Tensor]
    refuse_write: Callable[[], None]

    @classmethod
    def of(
        cls, like: Tensor, requires_grad: bool, fetch: Callable[[], Tensor], refuse_write: Callable[[], None]
    ) -> "Placeholder":
        """`like` takes no memory. `refuse_write` raises the error for an operation that changes the weight."""
        placeholder = cls(like, requires_grad)
        vars(placeholder).update(like=nn.Parameter(like, requires_grad), fetch=fetch, refuse_write=refuse_write)
        return placeholder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and isinstance(args[0], cls):
            args[0].refuse_write()
        describes = name in _DESCRIBING or (name == "__get__" and func.__self__.__name__ not in _WITH_VALUES)

        def replaced(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Placeholder):
                return tensor
            return tensor.like if describes else tensor.fetch()

        args, kwargs = pytree.map_tensors(replaced, (tuple(args), kwargs))
        return func(*args, **kwargs)


def empty_like(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of that shape in one element. It is NaN, should anything read it past `__torch_function__`."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
