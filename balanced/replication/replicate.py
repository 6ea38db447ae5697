"""Replicating a module: a copy of its structure around other tensors."""

import copy
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.replication.module_state import LARGE, ModuleState
from balanced.replication.per_share import PerShare, plain
from balanced.replication.values import ATOMS, CONTAINERS, fill
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError

Move = Callable[[Tensor], Tensor]
_BUILT_IN = dict, OrderedDict, list, set


class Translator:
    """Rewrites values of one replica for another: it copies what `source` owns, and shares all else.

    `known` has the other replica's parts by the ids of this one's. `move` copies a tensor that has none yet, and
    `reach` makes one readable that is not the module's own, such as an argument of a `partial`.
    """

    def __init__(self, source: ModuleState, known: dict[int, Any], move: Move, reach: Move = plain) -> None:
        self.known, self._move, self._reach = known, move, reach
        self._owned, self._tensors = source.ids
        self._long = {id(source.containers[path]) for path in source.long}

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        key = id(value)
        if key not in self.known:
            self.known[key] = value  # ends cycles
            self.known[key] = self._copy(value) if key in self._owned else self._rewrite(value)
        return self.known[key]

    def contents(self, value: Any) -> Any:
        """A new dict or list with the translated contents of a container."""
        if not isinstance(value, dict):
            return value if isinstance(value, np.ndarray) else list(map(self, value))
        known = self.known  # the wrapper clones in every call, so the common cases are inlined
        return {
            (k if type(k) is str else self(k)): (v if type(v) in ATOMS else known[id(v)] if id(v) in known else self(v))
            for k, v in value.items()
        }

    def counterparts(self, parts: dict[str, Any]) -> dict[str, Any]:
        """The translations of `parts`, by path. They must have been translated already."""
        return dict(zip(parts, map(self.known.get, map(id, parts.values()), parts.values()), strict=True))

    def _copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) or id(value) in self._long:
            return copy.copy(value)
        new: Any
        if type(value) is dict:
            new = self.known[id(value)] = {}
            new.update(self.contents(value))
        elif isinstance(value, CONTAINERS):
            new = self.known[id(value)] = copy.copy(value)
            if self._changed([*value, *value.values()] if isinstance(value, dict) else list(value)):
                fill(new, self.contents(value))  # only if it must, as a subclass may be frozen
        else:
            new = self.shell(value)
            self.populate(value)
        return new

    def shell(self, value: Any) -> Any:
        """An empty object in `value`'s place, for `populate`."""
        new: Any
        if isinstance(value, torch.jit.ScriptModule):
            new = torch_internals.script_shell(value)
        else:
            new = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
        self.known[id(value)], self.known[id(vars(value))] = new, vars(new)
        return new

    def populate(self, value: Any) -> None:
        """Give `value`'s `shell` the translations of its attributes."""
        new = self.known[id(value)]
        if not isinstance(value, torch.jit.ScriptModule):
            vars(new).update(self.contents(vars(value)))
            return
        for registry in torch_internals.own_parameters, torch_internals.own_buffers, torch_internals.own_modules:
            for name, part in registry(value).items():
                setattr(new, name, self(part))
            self.known[id(registry(value))] = registry(new)

    def _changed(self, values: Sequence[Any]) -> list[Any] | None:
        new = [self(value) for value in values]
        return None if all(map(operator.is_, new, values)) else new

    def _rewrite(self, value: Any) -> Any:
        """Something immutable, or not the module's own, is rebuilt only if it refers to the module."""
        if isinstance(value, Tensor):
            return self._move(value) if id(value) in self._tensors else self._reach(value)
        if (isinstance(value, tuple) or type(value) is list) and (new := self._changed(value)):
            return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
        if type(value) is dict and self._changed(list(value.values())):
            return self.contents(value)
        if isinstance(value, MethodType) and (new := self._changed([value.__func__, value.__self__])):
            return MethodType(*new)
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self._owned:
            return getattr(self(value.__self__), value.__name__)
        if isinstance(value, functools.partial) and (new := self._changed([value.func, value.args, value.keywords])):
            return functools.partial(new[0], *new[1], **new[2])
        if type(value) is weakref.ref and id(value()) in self._owned:  # as in a hook's handle
            return weakref.ref(self(value()))
        return self._function(value) if isinstance(value, FunctionType) else value

    def _captured(self, value: Any) -> Any:
        """A captured list or dict that the module does not hold is where a hook puts results: it stays shared."""
        ours = callable(value) or id(value) in self._owned or id(value) in self._tensors
        return self(value) if ours else value

    def _function(self, function: FunctionType) -> FunctionType:
        """A function that closes over a part of the module, such as a lambda over `self`."""
        cells, defaults = list(function.__closure__ or ()), function.__defaults__ or ()
        for i, cell in enumerate(cells):
            if cell != CellType() and (new := self._captured(cell.cell_contents)) is not cell.cell_contents:
                cells[i] = CellType(new)
        new_defaults = tuple(map(self._captured, defaults))
        if all(map(operator.is_, [*cells, *new_defaults], [*(function.__closure__ or ()), *defaults])):
            return function
        clone = FunctionType(function.__code__, function.__globals__, None, new_defaults or None, tuple(cells))
        clone.__kwdefaults__ = function.__kwdefaults__
        vars(clone).update(self.contents(vars(function)))
        return clone


def _alias(tensor: Tensor, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor | None:
    """If `tensor` is a detached view of one of `old`, the same view of the matching one of `new`."""
    if tensor.layout != torch.strided or tensor.requires_grad or torch_internals.alone_in_memory(tensor):
        return None
    for base, other in zip(old, new, strict=True):
        if base.layout == torch.strided and base.untyped_storage() is tensor.untyped_storage():
            start = tensor.storage_offset() - base.storage_offset()
            if 0 <= start < base.numel() and (base.dtype, base.stride()) == (tensor.dtype, other.stride()):
                return other.data.as_strided(tensor.shape, tensor.stride(), other.storage_offset() + start)
    return None


def _is_constant(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_constant, value)))


class Cloner:
    """Makes clones of a module tree that share nothing mutable with it, for as long as `state` is unchanged.

    Unlike `deepcopy`, it takes weights that are not leaves, and is cheap enough for every forward call. Most of a
    module is empty hook dicts, so a clone takes those over from the one that it replaces, unless they were filled.
    """

    def __init__(self, state: ModuleState, for_one_call: bool = False) -> None:
        self._state = state
        self._extra = {torch_internals.REPLICA_FLAG: True} if for_one_call else {}
        self._prepare()

    def _prepare(self) -> None:
        state = self._state
        blanks = self._blanks = {id(each): type(each)() for each in state.empty if type(each) in _BUILT_IN}
        self._containers = {path: blanks.get(id(each)) for path, each in state.containers.items()}
        self._rest = {path: each for path, each in state.containers.items() if id(each) not in blanks}
        self._empty = [each for each in state.empty if id(each) not in blanks]
        self._templates = [
            (
                {name: blanks.get(id(value), value) for name, value in vars(module).items()} | self._extra,
                {name: v for name, v in vars(module).items() if id(v) not in blanks and not _is_constant(v)},
            )
            for module in state.modules
        ]
        held = (vars(module).get(name) for module in state.modules for name in torch_internals.REGISTRIES)
        registries = [each for each in held if type(each) is dict and each]
        self._registries = {id(each): (list(each), list(map(id, each.values()))) for each in registries}
        self._registered = {id(part): part for each in registries for part in each.values()}

    def __call__(
        self,
        old: Sequence[Tensor],
        new: Sequence[Tensor],
        home: torch.device,
        device: torch.device,
        adapt: Callable[[list[nn.Module]], None] | None = None,
    ) -> ModuleState:
        """A clone in which each tensor of `new` stands for that of `old`. What `adapt` does to it is no write."""

        def move(tensor: Tensor) -> Tensor:
            if isinstance(tensor, PerShare):
                return PerShare.of(plain(tensor).to(device), tensor.origin, tensor.named)
            if (view := _alias(tensor, old, new)) is not None:
                return view
            if tensor.device == home:
                return tensor.to(device, copy=not tensor.requires_grad)
            return tensor if tensor.requires_grad or tensor.numel() * tensor.itemsize > LARGE else tensor.clone()

        if any(self._blanks.values()):
            self._prepare()
        state, known = self._state, self._blanks | dict(zip(map(id, old), new, strict=True))
        translate = Translator(state, known, move, lambda t: t.to(device) if t.device == home else t)
        clones = [translate.shell(module) for module in state.modules]
        known.update({key: translate(part) for key, part in self._registered.items() if key not in known})
        for key, (names, parts) in self._registries.items():
            known[key] = dict(zip(names, map(known.__getitem__, parts), strict=True))
        for module, clone, (ready, rest) in zip(state.modules, clones, self._templates, strict=True):
            if isinstance(module, torch.jit.ScriptModule):
                translate.populate(module)
            else:
                vars(clone).update(ready, training=module.training, **translate.contents(rest))
        objects, rest, tensors = map(translate.counterparts, (state.objects, self._rest, state.tensors))
        empty = [*self._blanks.values(), *map(translate, self._empty)]
        cloned = state.like(clones, objects, self._containers | rest, tensors, empty)
        if adapt:
            adapt(clones)
        cloned.record()
        return cloned


def clone_modules(
    modules: Sequence[nn.Module], old: Sequence[Tensor], new: Sequence[Tensor], home: torch.device, device: torch.device
) -> list[nn.Module]:
    """A clone of a whole module tree, given and returned as a list with the root first."""
    return Cloner(ModuleState(modules[0]))(old, new, home, device).modules


def saved_buffers(modules: Sequence[nn.Module]) -> list[tuple[int, str]]:
    """Where the buffers of the state dict are: the module's position, and the buffer's name."""
    owners = compress(enumerate(modules), map(torch_internals.own_buffers, modules))
    return [(i, name) for i, module in owners for name in torch_internals.saved_buffer_names(module)]


def refuse_nested(module: nn.Module) -> None:
    """Refuse a module with a DataParallel inside, whose own replicas SyncBatchNorm would know nothing of."""
    for name, inner in module.named_modules(prefix="module"):
        if isinstance(inner, nn.DataParallel) and len(inner.device_ids) > 1:
            raise SettingError(f"{name} is already a {type(inner).__name__}: use the bare model, its .module.")


def is_lazy(module: nn.Module) -> bool:
    """Whether any of its parameters or buffers has no shape yet."""
    registries = torch_internals.own_parameters, torch_internals.own_buffers
    of_each_type = {type(t): t for inner in module.modules() for own in registries for _, t in own(inner).items()}
    return any(map(nn.parameter.is_lazy, of_each_type.values()))


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode for a module tree, root first. Each module gets its own mode back."""
    modes = [module.training for module in modules]
    modules[0].eval()
    try:
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def recurrent_weights(model: nn.Module) -> set[int]:
    """The ids of the weights of its RNNs, which cuDNN moves into a buffer of its own."""
    return {id(w) for module in model.modules() if isinstance(module, nn.RNNBase) for w in module.parameters()}
