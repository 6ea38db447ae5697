"""What a sharded parameter is during a pass, to code that uses it while it is not gathered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, autograd, nn

from balanced.utils import pytree, torch_internals

_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # all other attributes describe the tensor
_DESCRIBING = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"}
_DIFFERENTIATING = autograd.grad, autograd.backward


class WholeWeight(NamedTuple):
    """The weight that a placeholder stands for."""

    like: Tensor  # its shape and dtype, in the memory of one element
    fetch: Callable[[], Tensor]
    refuse_write: Callable[[], None]
    refuse_gradient: Callable[[], None]


class Placeholder(nn.Parameter):
    """It has the whole weight's shape. Any operation on it gets a gathered copy, through which gradients flow.

    So a task may use a block's weights outside the block, as for a penalty, and never sees one rank's rows alone.
    """

    whole_weight: WholeWeight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and isinstance(args[0], cls):
            args[0].whole_weight.refuse_write()
        describes = name in _DESCRIBING or (name == "__get__" and func.__self__.__name__ not in _WITH_VALUES)
        wholes, copies = list[WholeWeight](), list[Tensor]()

        def replaced(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Placeholder):
                return tensor
            if describes:
                return tensor.whole_weight.like
            if func in _DIFFERENTIATING:  # a new copy is in no graph, so it would get no gradient
                tensor.whole_weight.refuse_gradient()
            wholes.append(tensor.whole_weight)
            copies.append(tensor.whole_weight.fetch())
            return copies[-1]

        args, kwargs = pytree.map_tensors(replaced, (tuple(args), kwargs or {}))
        before = torch_internals.versions(copies)
        result = func(*args, **kwargs)
        for whole, old, new in zip(wholes, before, torch_internals.versions(copies), strict=True):
            if old != new:
                whole.refuse_write()
        return result


@contextmanager
def as_placeholder(parameter: nn.Parameter, whole: WholeWeight) -> Iterator[None]:
    """A block in which `parameter` is a `Placeholder`. It stays the same object, as a task may hold a reference."""
    parameter.__class__, vars(parameter)["whole_weight"] = Placeholder, whole
    try:
        yield
    finally:
        parameter.__class__ = nn.Parameter
        del vars(parameter)["whole_weight"]
