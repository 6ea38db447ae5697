"""When the replicas' tensors are compared by value, which finds any write but makes the host wait."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from balanced.replication.module_state import ModuleState, holds_hooks
from balanced.replication.values import closure_values

_FIRST, _EVERY = 4, 1000  # steps
_KNOWN = "torch.", "balanced."  # code whose writes show in the first steps


class AuditSchedule:
    """Which steps are audited: the first few in each mode, those after a write, and one in a thousand.

    A write through `.data` leaves no other trace, so code that names `.data` has every step audited.
    """

    def __init__(self) -> None:
        self.always = False
        self._steps: Counter[Hashable] = Counter()
        self._more = 0

    def read_code(self, state: ModuleState, *functions: Any) -> None:
        """Have every step audited if the module's code, its hooks or `functions` name `.data`."""
        hooks = [h for path, each in state.containers.items() if holds_hooks((path, None)) for h in each.values()]
        seen: set[Any] = set()
        roots = [*{type(module): module for module in state.modules}.values(), *hooks, *functions]
        self.always = self.always or any(_names_data(root, None, seen) for root in roots)

    def extend(self, steps: int = _FIRST) -> None:
        """Have the next `steps` audited."""
        self._more = max(self._more, steps)

    def due(self, mode: Hashable, waived: bool = False) -> bool:
        """Whether this step is audited. Call it once for each step. `waived` sets `always` aside for it."""
        self._steps[mode] += 1
        more, self._more = self._more, max(self._more - 1, 0)
        always = self.always and not waived
        return always or more > 0 or self._steps[mode] <= _FIRST or self._steps[mode] % _EVERY == 0


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _names_data(function: Any, owner: type | None, seen: set[Any]) -> bool:
    """Whether it has the attribute name `data`, or calls a method of `owner` or a function of its own file that has."""
    if (id(function), owner) in seen or not callable(function) or isinstance(function, type):
        return False
    seen.add((id(function), owner))
    if isinstance(function, partial):
        return _names_data(function.func, owner, seen)
    if isinstance(function, MethodType):
        return _names_data(function.__func__, type(function.__self__), seen)
    if isinstance(function, nn.Module):
        return _names_data(inspect.getattr_static(type(function), "forward"), type(function), seen)
    if not isinstance(function, FunctionType):
        called = [type(function).__call__, *getattr(function, "__dict__", {}).values()]
        return any(_names_data(each, type(function), seen) for each in called)
    names = set() if f"{function.__module__}.".startswith(_KNOWN) else set(_names(function.__code__))
    if "data" in names:
        return True
    methods = [vars(base).get(name) for base in (owner.__mro__ if owner else ()) for name in names]
    named = filter(inspect.isfunction, map(function.__globals__.get, names))
    nearby, held = [f for f in named if f.__module__ == function.__module__], closure_values(function)
    called = [*(getattr(each, "__func__", each) for each in methods), *nearby, *filter(inspect.isfunction, held)]
    return any(_names_data(each, owner, seen) for each in called)
