"""A copy of a module's structure around other tensors."""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from balanced import private
from balanced.errors import SettingError

_ATOMS = frozenset({bool, int, float, str, type(None)})
_LONG = 256  # a vocabulary or a lookup table is shared without being searched


class _Translator:
    """Rewrites a value so that it refers to the clone. A value that refers to nothing of the module is shared."""

    def __init__(self, known: dict[int, Any], home: torch.device, device: torch.device) -> None:
        self.known, self.home, self.device = known, home, device

    def __call__(self, value: Any) -> Any:
        if type(value) in _ATOMS or (isinstance(value, dict | list | set) and not value):
            return value
        key = id(value)
        if key not in self.known:
            self.known[key] = value  # ends cycles
            self.known[key] = self._translate(value)
        return self.known[key]

    def _changed(self, values: Sequence[Any]) -> list[Any] | None:
        if len(values) > _LONG and type(values[0]) in _ATOMS:
            return None
        new = [self(value) for value in values]
        return None if all(a is b for a, b in zip(new, values, strict=True)) else new

    def _translate(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # a plain attribute
            return value.to(self.device) if value.device == self.home else value
        if type(value) in (list, tuple) and (new := self._changed(value)):
            return type(value)(new)
        if isinstance(value, dict) and (new := self._changed(list(value.values()))):
            mapping = copy.copy(value)
            for key, item in zip(value, new, strict=True):
                mapping[key] = item
            return mapping
        if isinstance(value, MethodType) and (new := self._changed([value.__func__, value.__self__])):
            return MethodType(*new)
        if isinstance(value, functools.partial) and (new := self._changed([value.func, value.args, value.keywords])):
            return functools.partial(new[0], *new[1], **new[2])
        return self._function(value) if isinstance(value, FunctionType) and value.__closure__ else value

    def _function(self, function: FunctionType) -> FunctionType:
        """A lambda that closes over `self`. Captured lists and dicts are where hooks put results: they stay shared."""
        cells = list(function.__closure__ or ())
        for i, cell in enumerate(cells):
            try:
                held = cell.cell_contents
            except ValueError:
                continue
            if (callable(held) or isinstance(held, nn.Parameter)) and (new := self(held)) is not held:
                cells[i] = CellType(new)
        if all(a is b for a, b in zip(cells, function.__closure__ or (), strict=True)):
            return function
        clone = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        clone.__kwdefaults__ = function.__kwdefaults__
        vars(clone).update({key: self(value) for key, value in vars(function).items()})
        return clone


def clone_modules(
    modules: Sequence[nn.Module], old: Sequence[Tensor], new: Sequence[Tensor], home: torch.device, device: torch.device
) -> list[nn.Module]:
    """Clones of `modules` (a whole tree, root first) in which each tensor of `new` stands for that of `old`.

    Unlike `deepcopy`, it takes weights that are not leaves, and is cheap enough for every forward call.
    """
    scripted = torch.jit.ScriptModule
    clones = [private.script_shell(m) if isinstance(m, scripted) else object.__new__(type(m)) for m in modules]
    known = {id(a): b for a, b in zip([*old, *modules], [*new, *clones], strict=True)}
    translate = _Translator(known, home, device)
    for module, clone in zip(modules, clones, strict=True):
        tables = private.own_parameters, private.own_buffers, private.own_modules
        if isinstance(module, scripted):
            for table in tables:
                for name, value in table(module).items():
                    setattr(clone, name, translate(value))
            continue
        state = vars(clone)
        state.update({name: translate(value) for name, value in vars(module).items()})
        # These are the clone's own even when empty or unchanged: a forward pass may assign to them.
        for name, table in zip(("_parameters", "_buffers", "_modules"), tables, strict=True):
            state[name] = dict(table(clone))
    return clones


def saved_buffers(modules: Sequence[nn.Module]) -> list[tuple[int, str]]:
    """Where the buffers of the state dict are: the module's position, and the buffer's name."""
    owners = compress(enumerate(modules), map(private.own_buffers, modules))
    return [(i, name) for i, module in owners for name in private.saved_buffer_names(module)]


def refuse_nested(module: nn.Module) -> None:
    """An inner wrapper would make replicas of its own, which BatchNorm's meetings know nothing of."""
    for name, inner in module.named_modules(prefix="module"):
        if isinstance(inner, nn.DataParallel) and len(inner.device_ids) > 1:
            raise SettingError(f"{name} is already a {type(inner).__name__}: use the bare model, its .module.")


def is_lazy(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(t) for t in (*module.parameters(), *module.buffers()))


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
