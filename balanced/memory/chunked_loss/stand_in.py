"""A tensor that stands for logits, and turns into the real one at any use that needs their values."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.memory.chunked_loss.cross_entropy import aliases, argmax, cross_entropy, gradients
from balanced.memory.chunked_loss.recipe import UNDERSTOOD, Operation, Recipe, Sources, apply, functions, linear, record
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import RunError
from balanced.utils.second_pass import past_checkpointing

_WAY_OUT = "Use trainer.chunked_loss=false, or chunked_loss=False in the library."
_PROPERTIES = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_nested", "is_sparse"
_METADATA = functions("size dim numel is_floating_point __len__") | {getattr(Tensor, n).__get__ for n in _PROPERTIES}
_ARGMAX = functions("argmax")
_WORTH_SAYING = 64 * 2**20  # bytes of logits
log = logging.getLogger("balanced")
_say_once = cache(log.info)
Path = tuple[Operation, ...]  # from the layer's output to one of the tensors that are made of it


class StandIn(Tensor):
    """Logits that have not been computed. It has their shape, dtype and gradient, and no values."""

    family: "Family"
    recipe: Recipe
    became: Tensor | None = None  # on what is left of it, once its Python object is the real tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch_internals.as_plain_tensors():
                return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_call)(func, args, kwargs)
        return _call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that does not pass through Python, such as TorchScript. Autograd has seen the op already."""
        args, kwargs = _replaced((args, kwargs or {}), lambda each: each.family.values(each))
        return func(*args, **kwargs)


def _stand_ins(value: Any) -> list[StandIn]:
    if isinstance(value, tuple | list):
        return [each for part in value for each in _stand_ins(part)]
    return [value] if isinstance(value, StandIn) else []


def _replaced(call: tuple[Sequence[Any], dict[str, Any]], change: Callable[[StandIn], Any]) -> Any:
    def one(value: Any) -> Any:
        if not _stand_ins(value):
            return value
        return pytree.map_tensors(lambda each: change(each) if isinstance(each, StandIn) else each, value)

    return [one(value) for value in call[0]], {name: one(value) for name, value in call[1].items()}


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = _stand_ins([*args, *kwargs.values()])
    position = next((i for i, each in enumerate(args) if each is given[0]), None) if len(given) == 1 else None
    if position is not None and (result := given[0].family.deferred(func, args, kwargs, position)) is not None:
        return result
    if _below_autograd():
        return StandIn.__torch_dispatch__(func, (), args, kwargs)
    for family in [each.family for each in given]:
        family.make_real(f"for {getattr(func, '__name__', func)}()")
    args, kwargs = _replaced((args, kwargs), lambda each: each.became)
    return func(*args, **kwargs)


def _below_autograd() -> bool:
    """Whether this is a dispatch mode's call, in the middle of an op that autograd has seen."""
    with torch.enable_grad():
        return not torch.is_inference_mode_enabled() and not torch.empty(0, requires_grad=True)[:].grad_fn


class _Link(torch.autograd.Function):
    """Makes a stand-in. Its gradient serves users of autograd that Python does not see, such as another `Function`."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *sources: Any) -> Tensor:
        ctx.operations, ctx.sources = recipe.operations, sources
        return torch_internals.without_storage(StandIn, recipe.shape, recipe.dtype, recipe.rows.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with _recording(grad.device):
            logits = apply(ctx.operations, linear(own := aliases(ctx.sources)), own)
        return None, *gradients(logits, own, ctx.needs_input_grad[1:], grad)


class _WithValues(torch.autograd.Function):
    """An ordinary tensor with a stand-in's history, and the values that its `__torch_dispatch__` has worked on."""

    @staticmethod
    def forward(ctx: Any, stand_in: StandIn) -> Tensor:
        return stand_in.family.values(stand_in).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@contextmanager
def _recording(device: torch.device, inference: bool = False) -> Iterator[None]:
    """The context for a recipe's operations, wherever they are run late. Activation checkpointing must not see them."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(inference), torch.enable_grad(), no_autocast, past_checkpointing():
        yield


@dataclass
class Uses:
    """What one call of a loss function has done with a layer so far."""

    tied: bool  # whether its weight is an embedding's too
    calls: int = 0
    losses: int = 0  # that have gradients


class Family:
    """The stand-ins that come from one call of a layer. They become real together, as they may be views of one another.

    It holds no stand-in itself, so one that the model has let go of is never computed.
    """

    def __init__(self, recipe: Recipe, uses: Uses) -> None:
        self._uses, self.tied = uses, uses.tied
        self.width, self.is_real, self.in_loss = recipe.width, False, False
        self._real: dict[Path, Tensor] = {}  # what became real after a loss, until that loss's backward pass
        self._members: list[weakref.ref[Tensor]] = []
        self._values: dict[Path, Tensor] = {}
        self._aliases: Sources = ()
        self._earlier: Sources = ()  # the weights' values at a loss, if they were written after it
        self._inference = torch.is_inference_mode_enabled()
        self.weights = [each for each in recipe.sources[1:] if each is not None]
        self._versions = torch_internals.versions(self.weights)

    def stand_in(self, recipe: Recipe) -> Tensor:
        """A new member."""
        made: StandIn = _Link.apply(recipe, *recipe.inputs())
        made.family, made.recipe = self, recipe
        self._members.append(weakref.ref(made))
        return made

    def deferred(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], position: int) -> Tensor | None:
        """The result of `func` for the member `args[position]`, or None if that needs the real tensor."""
        if self.is_real or self._values or self._inference != torch.is_inference_mode_enabled():
            return None
        if torch_internals.saves_through_hooks() or torch_internals.in_transform():
            return None
        recipe = args[position].recipe
        if func in UNDERSTOOD:
            try:
                made = record(recipe if torch.is_grad_enabled() else recipe.detached(), func, args, kwargs, position)
            except (TypeError, IndexError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                return None  # the real tensor gives torch's own message
            return None if made is None else self.stand_in(made)
        is_loss = func is F.cross_entropy or (func is F.nll_loss and recipe.normalised)
        if position or not (is_loss or func in _ARGMAX):
            return None
        self._check_weights()
        if func in _ARGMAX:
            return argmax(recipe, *args[1:], **kwargs)
        # A loss that takes its gradients early holds one of the weight's size, so only the layer's first may.
        loss = cross_entropy(recipe, self, not self._uses.losses, *args[1:], **kwargs)
        if loss is not None and loss.requires_grad:
            self.in_loss = True
            self._uses.losses += 1
        return loss

    def make_real(self, why: str) -> None:
        """Turn each member that is still held into an ordinary tensor, in place."""
        if not (members := self._held()):
            return
        self._check_weights()
        x = members[0].recipe.sources[0]
        if x.numel() // x.size(-1) * self.width * x.itemsize >= _WORTH_SAYING:
            _say_once(f"A layer's {self.width:,} outputs are computed whole, {why}, and not in chunks.")
        made: dict[Path, Tensor] = {}
        with _recording(members[0].device, self._inference):
            own = aliases(members[0].recipe.sources[:3])
            for member in members:
                path, operands = member.recipe.operations, member.recipe.sources[3:]
                real = _WithValues.apply(member) if self._values else _computed(path, (*own, *operands), made)
                if sum(real is each for each in made.values()) > 1:  # as after `.float()` of fp32
                    real = real.view_as(real)
                torch_internals.swap_tensors(member, real)
                del vars(member)["family"], vars(member)["recipe"]
                vars(real).update(family=self, became=member)  # autograd may hold the former stand-in
                made[path] = member
                if self.in_loss and not self._values:
                    self._real[path], self._aliases = member, own
        self.is_real, self._members, self._values = True, [], {}

    def before_weights_change(self) -> None:
        """Compute or copy whatever still needs the weights' present values."""
        self.make_real("as its weight is changed")
        if self.in_loss and not self._earlier:
            self._earlier = [each.detach().clone() for each in self.weights]

    def as_at_loss(self, sources: Sources) -> Sources:
        """`sources`, with the values that the weights had when the loss was taken."""
        return (sources[0], *self._earlier, *sources[1 + len(self._earlier) :])

    def refuse_gradient_by(self, inputs: Sequence[Tensor]) -> None:
        """Raise if a member is among the `inputs` of a gradient, which a loss in chunks would not reach."""
        if self.in_loss and not set(map(id, inputs)).isdisjoint(map(id, [*self._held(), *self._real.values()])):
            raise RunError(f"The gradient by the logits is asked for, but their loss was taken in chunks. {_WAY_OUT}")

    def values(self, member: StandIn) -> Tensor:
        """A member's values, without their history."""
        if member.became is not None:
            return member.became.detach()
        recipe = member.recipe
        if not self._values:
            self._check_weights()
            with torch.no_grad(), torch.autocast(recipe.rows.device.type, enabled=False):
                for each in self._held():
                    _computed(each.recipe.operations, each.recipe.sources, self._values)
        return self._values[recipe.operations]

    def _held(self) -> list[StandIn]:
        return [each for each in (member() for member in self._members) if isinstance(each, StandIn)]

    def _check_weights(self) -> None:
        if torch_internals.versions(self.weights) != self._versions:
            raise RunError(f"A wide layer's weight was changed in place before its output was used. {_WAY_OUT}")

    def watched(self, path: Sequence[Operation], sources: Sources) -> tuple[Tensor, Sources] | None:
        """The real logits of a loss that was taken in chunks, if someone has since asked for their gradient."""
        before = {p: tensor for p, tensor in self._real.items() if p == tuple(path[: len(p)])}
        if not any(t.retains_grad or torch_internals.has_gradient_hooks(t) for t in before.values()):
            self._real = {p: tensor for p, tensor in self._real.items() if p not in before}
            return None
        own = (*self._aliases, *sources[3:])
        with _recording(own[0].device):
            return _computed(tuple(path), own, before), own


def _computed(path: Path, sources: Sources, made: dict[Path, Tensor]) -> Tensor:
    if path not in made:
        made[path] = path[-1](_computed(path[:-1], sources, made), sources) if path else linear(sources)
    return made[path]
