"""Classifying, copying and comparing the Python values that a module holds in its attributes."""

import enum
import logging
import random
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import PurePath
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.replication.per_share import PerShare
from balanced.utils.torch_internals import PRIVATE_PACKAGES

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
CONTAINERS = dict, list, set, deque
_LONG = 1024  # entries
_MOST_FIELDS = 1000  # an object that holds more, such as a tokenizer or a trainer, is shared
_LEAVES: tuple[type, ...] = enum.Enum, np.generic, np.ndarray, Tensor, PurePath, range, slice, frozenset, weakref.ref
_LEAVES += nn.Module, logging.Logger, random.Random, torch.Generator, np.random.Generator, np.random.RandomState
_NEVER_COPIED = PRIVATE_PACKAGES, "torch.amp", "torch.fx", "torch.jit", "torch.optim", "torch.utils.data"


def closure_values(function: FunctionType) -> list[Any]:
    """The values that a function has captured."""
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]


def fill(container: Any, contents: Any) -> None:
    """Replace the contents of a container or an array in place."""
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # a Counter's `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def shallow_copy(container: Any) -> Any:
    """A container's contents as a list or a dict, or an array's as bytes."""
    if isinstance(container, np.ndarray):
        return container.tobytes()
    return list(container) if isinstance(container, (list, set, deque)) else dict(container.items())


def keys_and_values(container: Any) -> Iterable[Any]:
    """All that a container refers to."""
    return chain(container, container.values()) if isinstance(container, dict) else container


def _values(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def is_long(container: Any) -> bool:
    """Whether it is a vocabulary, a lookup table or a log, which is copied and compared but not searched."""
    if len(container) <= _LONG:
        return False
    first = next(iter(_values(container)))
    return isinstance(first, PerShare) or not isinstance(first, Tensor | nn.Module)


def same(a: Any, b: Any) -> bool:
    """Whether they are one object, equal atoms, or lists, tuples or dicts of the same things."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if type(a) is dict:
        return same([*a, *a.values()], [*b, *b.values()])
    return type(a) in ATOMS and a == b


def is_plain(value: Any) -> bool:
    """Whether it is a Python object whose `__dict__` is all of it."""
    kind: Any = type(value)
    if kind is SimpleNamespace:
        return True
    if kind.__new__ is not object.__new__ or not kind.__dictoffset__ or isinstance(value, nn.Module):
        return False
    special = (vars(base).get("__slots__") or base.__module__.startswith(_NEVER_COPIED) for base in kind.__mro__)
    if hasattr(kind, "__del__") or any(special):
        return False
    # An empty object that its own module names is a sentinel, which is compared by identity.
    home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return bool(vars(value)) or not any(each is value for each in home.values())


def holds_only_data(value: Any) -> bool:
    """Whether it refers to nothing but a little data, functions and modules, so that a replica can have a copy."""
    todo, seen, count = [value], set(), 0
    while todo:
        if type(item := todo.pop()) in ATOMS or id(item) in seen or isinstance(item, _LEAVES):
            continue
        seen.add(id(item))
        if isinstance(item, (*CONTAINERS, tuple)) or is_plain(item):
            held = _values(item if isinstance(item, (*CONTAINERS, tuple)) else vars(item))
            if (count := count + len(held)) > _MOST_FIELDS:
                return False
            todo += held
        elif not callable(item):
            return False
    return True
