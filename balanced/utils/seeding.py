"""Seeding the host's random generators: the global ones, and those that a dataset keeps for itself.

Each loader worker and each rank has a copy of the latter in one state, and would draw what the others draw.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

GENERATORS = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
_DATA = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, ModuleType)
_LIBRARIES = ("builtins", "abc", "typing", "collections", "logging", "torch", "numpy", "random", "balanced")
_ENTRIES = 64  # a longer list that starts with no dataset or generator holds samples
_DEPTH = 12


def mix(*parts: object) -> int:
    """A 63-bit seed from any values, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_gpu(gpu: torch.device, seed: int) -> None:
    """Seed a GPU's generator through a second handle: seeding it directly makes cuDNN rebuild its dropout state."""
    torch.cuda.default_generators[gpu.index].graphsafe_get_state().manual_seed(seed)


def _is_users(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] not in _LIBRARIES


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        entries = value.values() if isinstance(value, dict) else value
        first = next(iter(entries), None)
        is_part = isinstance(first, (*GENERATORS, torch.utils.data.Dataset))
        return [*islice(entries, None if is_part else _ENTRIES), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | staticmethod | classmethod):
        return getattr(value, "__self__", None), value.__func__
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        codes = [value.__code__, *(c for c in value.__code__.co_consts if hasattr(c, "co_names"))]
        named = [value.__globals__.get(name) for code in codes for name in code.co_names] if _is_users(value) else []
        # Libraries' code is followed no further than the objects that it names.
        local = [x for x in named if not isinstance(x, FunctionType | type) or x.__module__ == value.__module__]
        return *cells, *local, value.__defaults__
    if isinstance(value, type):
        return [entry for base in value.__mro__ if _is_users(base) for entry in vars(base).values()]
    if type(value).__name__ == "builtin_function_or_method":  # as in `self.draw = generator.random`
        return [value.__self__]
    if type(value).__module__ == "logging":
        return []
    attributes = getattr(value, "__dict__", None)
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return *(attributes.values() if isinstance(attributes, Mapping) else ()), *slots, type(value)


def own_generators(*roots: Any) -> list[Any]:
    """The generators that `roots` reach through attributes, containers, closures and their modules' globals."""
    shared = torch.default_generator, np.random.random.__self__, random.random.__self__  # type: ignore[attr-defined]
    seen, found, level = {id(each): each for each in shared}, [], list(roots)
    for _ in range(_DEPTH):
        fresh = {id(x): x for x in level if not isinstance(x, _DATA) and id(x) not in seen}
        seen |= fresh
        found += [x for x in fresh.values() if isinstance(x, GENERATORS)]
        level = [each for x in fresh.values() if not isinstance(x, GENERATORS) for each in _references(x)]
    return found


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of Python, NumPy or torch in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)


def keep_generator(generator: Any) -> Callable[[], None]:
    """A function that puts a generator of Python, NumPy or torch back in its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


@contextmanager
def untouched_randomness(device: torch.device) -> Iterator[None]:
    """A block after which the global generators, and `device`'s, are as they were before it."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device.index] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
