"""How logits are to be computed, and the operations that can be recorded without computing them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Sources = Sequence[Any]  # the layer's input, weight and bias (or None), and then each operation's tensor operand
Operation = Callable[[Tensor, Sources], Tensor]
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_WHOLE = slice(None)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor with values, and no subclass with rules of its own."""
    plain = type(tensor) in (Tensor, nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def linear(sources: Sources) -> Tensor:
    """The layer's output, in the dtype of its input."""
    x, weight, bias = sources[:3]
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def apply(operations: Sequence[Operation], logits: Tensor, sources: Sources) -> Tensor:
    """`logits` after each operation in turn."""
    for operation in operations:
        logits = operation(logits, sources)
    return logits


@dataclass(frozen=True, eq=False)
class Recipe:
    """Logits in two forms: `operations` on the whole output of the layer, or `steps` on its output for some `rows`."""

    sources: tuple[Any, ...]
    rows: Tensor  # the layer's input, cut and arranged as the logits are
    axis: int  # of the classes
    width: int
    dtype: torch.dtype
    operations: tuple[Operation, ...] = ()
    steps: tuple[Operation, ...] = ()  # each works on [rows, classes]
    normalised: bool = False  # they are log-probabilities, whose `nll_loss` is their cross-entropy
    cut: int = 0  # how many of the sources a `detach` has cut off
    best: list[Tensor] = field(default_factory=list)  # each row's likeliest class, once that is known

    @classmethod
    def of_linear(cls, x: Tensor, weight: Tensor, bias: Tensor | None) -> "Recipe | None":
        """None for what is not worth deferring, and for what torch refuses."""
        kind, given = x.device.type, [x, weight] if bias is None else [x, weight, bias]
        if x.dim() < 2 or not x.numel() or weight.shape[1:] != x.shape[-1:] or any(t.device != x.device for t in given):
            return None
        cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        dtypes = {cast if cast and t.dtype in _FLOATS[:3] else t.dtype for t in given}
        if len(dtypes) > 1 or (dtype := dtypes.pop()) not in _FLOATS:
            return None
        x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)  # the model may change its own in place
        sources = [x, weight, bias] if torch.is_grad_enabled() else _detached([x, weight, bias])
        return cls(tuple(sources), x, x.dim() - 1, len(weight), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[: self.axis], self.width, *self.rows.shape[self.axis + 1 :])

    @property
    def classes_last(self) -> bool:
        return self.axis == self.rows.dim() - 1

    def is_class_axis(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.axis, self.axis - self.rows.dim())

    def flat_rows(self) -> Tensor:
        """The layer's input as [rows, features]."""
        return (self.rows if self.classes_last else self.rows.movedim(self.axis, -1)).flatten(0, -2)

    def then(self, operation: Operation, **changes: Any) -> "Recipe":
        return replace(self, operations=(*self.operations, operation), **changes)

    def detached(self) -> "Recipe":
        return self.then(lambda logits, _: logits.detach(), cut=len(self.sources), rows=self.rows.detach())

    def inputs(self) -> list[Any]:
        """The sources as autograd is to see them."""
        return [*_detached(self.sources[: self.cut]), *self.sources[self.cut :]]

    def no_rows(self) -> Tensor:
        """A tensor on which to try an operation for its dtype, device and width."""
        return self.rows.new_empty(0, self.width, dtype=self.dtype)


def _detached(tensors: Sources) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def _holds_tensor(values: Any) -> bool:
    return any(isinstance(v, Tensor) or (isinstance(v, tuple | list) and _holds_tensor(v)) for v in values)


# Each rule gets the recipe, and `call(logits)`, which is the operation with the rest of its arguments.


def _cast(recipe: Recipe, call: Callable[[Tensor], Tensor]) -> Recipe | None:
    tried = call(recipe.no_rows())
    if tried.device != recipe.rows.device or (dtype := tried.dtype) not in _FLOATS:
        return None
    cast = recipe.then(lambda logits, _: call(logits), dtype=dtype)
    if torch.promote_types(recipe.dtype, dtype) == dtype:  # no value changes, so a chunk needs no such copy
        return cast
    return replace(cast, steps=(*recipe.steps, lambda logits, _: logits.to(dtype)), normalised=False, best=[])


def _reshape(recipe: Recipe, call: Callable[[Tensor], Tensor]) -> Recipe | None:
    tried = call(torch.empty((), dtype=recipe.dtype, device="cpu").expand(recipe.shape))
    if not recipe.classes_last or tried.dim() < 2 or tried.size(-1) != recipe.width or tried.dtype != recipe.dtype:
        return None
    rows = recipe.rows.reshape(*tried.shape[:-1], -1)
    return recipe.then(lambda logits, _: call(logits), rows=rows, axis=rows.dim() - 1)


def _permute(recipe: Recipe, call: Callable[[Tensor], Tensor]) -> Recipe:
    sizes = range(2, 2 + recipe.rows.dim())  # each axis is known by its size
    moved = list(call(torch.empty((), device="cpu").expand(*sizes)).shape)
    axis = moved.index(sizes[recipe.axis])
    others = moved[:axis] + moved[axis + 1 :]
    best = recipe.best if others == sorted(others) else []
    return recipe.then(lambda logits, _: call(logits), rows=call(recipe.rows), axis=axis, best=best)


def _contiguous(recipe: Recipe, call: Callable[[Tensor], Tensor]) -> Recipe:
    return recipe.then(lambda logits, _: call(logits))


def _on_each_row(recipe: Recipe, operation: Operation, step: Operation, *operands: Tensor) -> Recipe | None:
    sources, dtype = (*recipe.sources, *operands), recipe.dtype
    with torch.no_grad():
        tried = step(recipe.no_rows(), sources)
    if tried.dtype not in _FLOATS or not tried.size(1):
        return None
    steps = (*recipe.steps, lambda logits, sources: step(logits.to(dtype), sources))
    changed = replace(recipe, sources=sources, steps=steps, normalised=False, best=[])
    return changed.then(operation, dtype=tried.dtype, width=tried.size(1))


def _log_softmax(recipe: Recipe, dim: Any = None, dtype: Any = None, **_: Any) -> Recipe | None:
    if not recipe.is_class_axis(dim):
        return None
    dtype = recipe.no_rows().log_softmax(1, dtype=dtype).dtype  # autocast's choice, if none is given
    made = _on_each_row(recipe, lambda t, _: t.log_softmax(dim, dtype), lambda t, _: t.log_softmax(1, dtype))
    return made and replace(made, normalised=True)


def _arithmetic(recipe: Recipe, func: Any, args: Sequence[Any], position: int) -> Recipe | None:
    """With a number, a tensor of one value, or one value for each class."""
    other, source = args[1 - position] if len(args) == 2 else None, len(recipe.sources)

    def call(logits: Tensor, operand: Any) -> Any:
        return func(logits) if operand is None else func(operand, logits) if position else func(logits, operand)

    if len(args) == 1 or type(other) in (int, float):
        return _on_each_row(recipe, lambda t, _: call(t, other), lambda t, _: call(t, other))
    if other is None or not is_ordinary(other) or other.dim() > recipe.rows.dim():
        return None
    if other.numel() != 1 and not (recipe.classes_last and other.numel() == other.size(-1) == recipe.width):
        return None
    flat = (-1,) if other.dim() else ()
    return _on_each_row(
        recipe, lambda t, s: call(t, s[source]), lambda t, s: call(t, s[source].reshape(flat)), other.clone()
    )


def _index(recipe: Recipe, index: Any) -> Recipe | None:
    """Any choice of rows, and a slice of the classes, as of a padded vocabulary."""
    entries = list(index) if type(index) is tuple else [index]
    if not recipe.classes_last or not all(map(_is_index, entries)):
        return None
    entries = [entry.clone() if isinstance(entry, Tensor) else entry for entry in entries]
    axes = sum(
        entry.dim() if isinstance(entry, Tensor) and entry.dtype == torch.bool else entry is not ...
        for entry in entries
    )
    names_classes = axes == recipe.rows.dim() or any(entry is ... for entry in entries[:-1])
    if not isinstance(classes := entries[-1] if names_classes else _WHOLE, slice):
        return None
    rows = recipe.rows[(*entries[:-1], _WHOLE) if classes != _WHOLE else tuple(entries)]
    if rows.dim() < 2 or not rows.numel():
        return None

    def operation(logits: Tensor, _: Sources) -> Tensor:
        return logits[tuple(entries)]

    chosen = replace(recipe, rows=rows, axis=rows.dim() - 1, best=[])
    if classes == _WHOLE:
        return chosen.then(operation)
    return _on_each_row(chosen, operation, lambda logits, _: logits[:, classes])


def _is_index(entry: Any) -> bool:
    if isinstance(entry, slice):
        return not _holds_tensor((entry.start, entry.stop, entry.step))
    if isinstance(entry, Tensor):
        return is_ordinary(entry) and entry.dim() > 0 and entry.dtype in (torch.bool, torch.long, torch.int)
    return entry is ... or type(entry) is int


def functions(names: str) -> set[Any]:
    """The methods of `Tensor` and the functions of `torch` with these names."""
    return set(filter(callable, (getattr(owner, name, None) for owner in (Tensor, torch) for name in names.split())))


_ARITHMETIC = functions(
    "add sub mul div true_divide neg tanh sigmoid __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __neg__"
)
_DETACH, _LOG_SOFTMAX = functions("detach"), {F.log_softmax, *functions("log_softmax")}
_RULES: dict[Any, Callable[[Recipe, Callable[[Tensor], Tensor]], Recipe | None]] = {
    **dict.fromkeys(functions("to float double half bfloat16"), _cast),
    **dict.fromkeys(functions("view reshape flatten unflatten squeeze unsqueeze"), _reshape),
    **dict.fromkeys(functions("transpose permute movedim swapaxes"), _permute),
    Tensor.contiguous: _contiguous,
}
UNDERSTOOD = frozenset({*_ARITHMETIC, *_DETACH, *_LOG_SOFTMAX, *_RULES, Tensor.__getitem__})


def record(recipe: Recipe, func: Any, args: Sequence[Any], kwargs: dict[str, Any], position: int) -> Recipe | None:
    """The recipe of `func`'s result, where `args[position]` is the logits. None if that needs their values."""
    if func in _ARITHMETIC:
        return None if kwargs or len(args) > 2 else _arithmetic(recipe, func, args, position)
    rest = tuple(tuple(each) if type(each) is list else each for each in args[1:])
    if position:
        return None
    if func is Tensor.__getitem__:
        return _index(recipe, args[1])
    if func in _DETACH:
        return recipe.detached()
    if _holds_tensor([*rest, *kwargs.values()]):
        return None
    if func in _LOG_SOFTMAX:
        return _log_softmax(recipe, *rest, **kwargs)
    return _RULES[func](recipe, lambda logits: func(logits, *rest, **kwargs))
