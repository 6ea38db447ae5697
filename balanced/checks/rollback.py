"""Running a user's model, loss or dataset, and then undoing what that changed in them."""

import ast
import functools
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.core.devices import CPU
from balanced.replication.values import CONTAINERS, fill, keys_and_values, shallow_copy
from balanced.utils import torch_internals
from balanced.utils.seeding import keep_generator, own_generators, reseed

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "balanced"}
_DEPTH = 8  # references followed from a root. An attribute takes two: the object's dict, then the value
_WIDTH = 256  # entries searched in each container: a longer one holds data, not state
_SMALL = 2**16  # bytes of host memory that are copied in advance, as NumPy's writes cannot be seen


def class_attributes(kind: type) -> dict[str, Any]:
    """The data that a user's class holds itself, such as a counter that its instances share."""
    if str(kind.__module__).partition(".")[0] in _LIBRARIES:
        return {}
    own = vars(kind).items()
    return {k: v for k, v in own if not (k.startswith("__") or callable(v) or hasattr(type(v), "__get__"))}


def _references(value: Any) -> Iterable[Any]:
    """What `value` refers to, as far as that may be state of the user's."""
    if isinstance(value, (*CONTAINERS, tuple)):
        return islice(value.values() if isinstance(value, dict) else value, _WIDTH)
    if isinstance(value, type):
        return *class_attributes(value).values(), *value.__bases__
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):  # a list in a closure is where a hook reports to its owner: it is left alone
        cells = (cell for cell in value.__closure__ or () if cell != type(cell)())
        return (cell.cell_contents for cell in cells if not isinstance(cell.cell_contents, CONTAINERS))
    # Loggers, queues and files are also used by other threads, whose work must not be undone.
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, ModuleType) or (standard and not isinstance(value, SimpleNamespace)):
        return ()
    return getattr(value, "__dict__", None), type(value)


def _reachable(roots: Iterable[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_DEPTH):
        new = {id(value): value for value in level if type(value) not in _ATOMS and id(value) not in found}
        found |= new
        level = [x for each in new.values() if not isinstance(each, Tensor) for x in _references(each)]
    return list(found.values())


def _keep_container(container: Any) -> Callable[[], None]:
    before = shallow_copy(container)

    def restore() -> None:
        now, then = list(keys_and_values(container)), list(keys_and_values(before))
        if len(now) != len(then) or any(map(operator.is_not, now, then)):
            fill(container, before)

    return restore


def _keep_class(kind: type) -> Callable[[], None]:
    before = class_attributes(kind)

    def restore() -> None:
        for name, value in class_attributes(kind).items():
            if name not in before:
                delattr(kind, name)
            elif value is not before[name]:
                setattr(kind, name, before[name])

    return restore


def _keep_tensor(tensor: Tensor) -> Callable[[], None]:
    """Which memory it has, and its gradient. `_CopyOnWrite` keeps the values."""
    data, trained, grad = tensor.data, tensor.requires_grad, tensor.grad

    def restore() -> None:
        if tensor.grad_fn is not None:  # a buffer that was updated in place from an activation
            tensor.detach_()
        if not tensor.is_set_to(data):
            tensor.data = data
        tensor.requires_grad, tensor.grad = trained, grad

    return restore


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


class _CopyOnWrite(torch_internals.TorchDispatchMode):
    """Copies a storage to the host before the first op that writes to it, be that through `.data` or a view."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._unsaved = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self._saved: list[tuple[Tensor, Tensor]] = []

    def save(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() in self._unsaved:
            self._unsaved.remove(storage.data_ptr())
            raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._saved.append((raw, raw.to(CPU, copy=True)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in filter(_is_dense, torch_internals.written_by(func, args, kwargs or {})):
            self.save(tensor)
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for raw, values in self._saved:
            if not (raw.is_cpu and raw.equal(values)):  # a file's mapping may be read-only
                raw.copy_(values)


class Rollback:
    """The state of `roots` now: their attributes, containers, tensors and generators, and the global generators.

    Large tensors are copied only when written, and to the host, so a large model needs no more memory.
    """

    def __init__(self, roots: Sequence[Any], device: torch.device = CPU) -> None:
        objects = _reachable(roots)
        tensors = [each for each in objects if _is_dense(each) and each.is_leaf and not each.is_inference()]
        arrays = [x for x in objects if type(x) is np.ndarray and x.flags.writeable and x.nbytes <= _SMALL]
        containers = [each for each in objects if isinstance(each, CONTAINERS)]
        self._empty = [each for each in containers if not each]  # most are: a module has a dozen dicts of hooks
        self._generators: list[Any] = [random, np.random, torch.default_generator]
        self._generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._generators += [each for each in own_generators(*roots) if type(each) is not random.SystemRandom]
        classes = [each for each in objects if isinstance(each, type)]
        holders: list[Any] = [
            (d.__setitem__, islice(d.items(), _WIDTH)) for d in containers if isinstance(d, dict) and d
        ]
        holders += [(functools.partial(setattr, kind), class_attributes(kind).items()) for kind in classes]
        self._counters = [(put, key, x) for put, items in holders for key, x in items if type(x) is count]
        self._writes = _CopyOnWrite(tensors)
        for tensor in tensors:
            if tensor.is_cpu and tensor.untyped_storage().nbytes() <= _SMALL:
                self._writes.save(tensor)
        self._restorers: list[Callable[[], None]] = [
            *map(_keep_container, filter(None, containers)),
            *(functools.partial(np.copyto, array, array.copy()) for array in arrays),
            *map(_keep_class, classes),
            *map(_keep_tensor, tensors),
            *map(keep_generator, self._generators),
            self._writes.restore,
        ]

    @contextmanager
    def trial(self, seed: int) -> Iterator[None]:
        """A context that seeds all generators, and afterwards puts everything back. It can be used again."""
        try:
            for number, generator in enumerate(self._generators):
                reseed(generator, (seed * len(self._generators) + number) % 2**32)
            for put, key, counter in self._counters:  # an `itertools.count` cannot be wound back, so a copy runs
                put(key, count(*ast.literal_eval(f"[{repr(counter)[6:-1]}]")))
            with self._writes:
                yield
        finally:
            self.restore()

    def restore(self) -> None:
        """Put everything back. What was written in place to a large tensor is undone only within `trial`."""
        for container in filter(None, self._empty):
            container.clear()
        for restore in self._restorers:
            restore()
