"""The Python state that a pass can read: what its functions can reach from the model, the task and their globals.

A function reaches an attribute or a global only by naming it, so the search follows the names in the code that has
run. It grows as more code is added, and each value is noted before any code that could write it has run.
"""

import gc
import logging
import operator
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.engine.cuda_graphs.code import Code, is_installed, is_library
from balanced.engine.cuda_graphs.snapshot import ABSENT, ATOMS, Container, Namespace, Probe, Snapshot, Where, contents
from balanced.replication.values import CONTAINERS
from balanced.utils import torch_internals
from balanced.utils.seeding import GENERATORS

_TOO_LARGE = "an array that cannot be compared before every step"
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_PLAIN_BASES = "builtins", "abc", "typing", "types"
_LONGEST, _LARGEST = 100_000, 2**20  # entries and bytes that are compared before every step


def _or_absent(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except Exception:  # an empty cell or slot, or a getter in C
        return ABSENT


def _host_values(tensor: Tensor) -> Any:
    """A graph holds a host tensor's value, and not its address."""
    if tensor.nbytes > _LARGEST or not tensor.numel() or tensor.is_conj():
        return tensor.data_ptr(), *torch_internals.versions([tensor])
    return tensor.shape, tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _bytes_of(buffer: Any) -> bytes | None:
    """None if there are too many. The view is released, or its owner could not be resized."""
    with memoryview(buffer) as view:
        return view.tobytes() if view.nbytes <= _LARGEST else None


def _fill(array: np.ndarray, values: bytes) -> None:
    array[...] = np.frombuffer(values, array.dtype).reshape(array.shape)


def _is_own(owner: Any) -> bool:
    """Whether it is one of the user's own modules or classes, an object of such a class, or a mere holder of values."""
    kind = owner if issubclass(type(owner), type) else type(owner)
    module = owner if issubclass(kind, ModuleType) else sys.modules.get(kind.__module__)
    if is_installed(getattr(module, "__dict__", {}).get("__file__")):
        return False
    return kind.__module__ in (*_PLAIN_BASES, "argparse") or not is_library(kind.__module__)


class Reachable(Snapshot):
    """A snapshot of what `roots` and the added code lead to, except through the objects in `ignored`."""

    def __init__(self, roots: Mapping[str, Any], codes: Iterable[Code] = (), ignored: Iterable[Any] = ()) -> None:
        super().__init__()
        self.tensors: list[tuple[Where, Tensor]] = []
        self.generators: list[tuple[Where, Any]] = []
        self.unchecked: list[tuple[Where, str]] = []  # values whose changes cannot be seen, and what they are
        self._names: dict[bool, set[str]] = {False: set(), True: set()}  # in the user's code, and in the libraries'
        self._in_full: set[str] = set()  # the classes whose attributes all count
        self._waiting: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)  # for code that names them
        self._globals: dict[int, tuple[Namespace, set[str]]] = {}
        self._seen = {id(each): each for each in ignored}
        self._todo: deque[tuple[Where, Any]] = deque()
        modules = [
            pair for name, x in roots.items() if isinstance(x, nn.Module) for pair in x.named_modules(prefix=name)
        ]
        own = torch_internals.own_parameters, torch_internals.own_buffers
        self._registered = {id(t) for _, module in modules for get in own for _, t in get(module).items()}
        self._todo += [(Where(path, path.rpartition(".")[2]), x) for path, x in (*modules, *roots.items())]
        weights = [weight for _, module in modules for weight in module.parameters(recurse=False)]
        self._probe(Where("a hook on a weight", "register_hook"), partial(torch_internals.gradient_hooks, weights))
        self._probe_copy(Where("os.environ", "environ"), partial(dict, vars(os.environ).get("_data", os.environ)))
        self.add(*codes)

    def add(self, *codes: Code) -> None:
        """Note what these functions can reach too."""
        for code in codes:
            names = code.attributes - self._names[code.library]
            self._names[code.library] |= names
            if code.any_attribute_of and code.any_attribute_of not in self._in_full:
                self._in_full.add(code.any_attribute_of)
                names = frozenset(self._waiting)
            for name in names:
                for follow in self._waiting.pop(name, ()):
                    follow(name)
            if code.globals:
                self._add_globals(code)
            self._todo += [(Where(name, name), sys.modules[name]) for name in code.imports if name in sys.modules]
        while self._todo:
            self._visit(*self._todo.popleft())

    def _add_globals(self, code: Code) -> None:
        if id(code.namespace) not in self._globals:
            names: set[str] = set()
            self.namespaces.append(space := Namespace(Where("", ""), code.namespace, names.__contains__))
            self._globals[id(code.namespace)] = space, names
        space, names = self._globals[id(code.namespace)]
        for name in code.globals - names:
            names.add(name)
            self._follow(space, name)

    def _follow(self, space: Namespace, name: str) -> None:
        if (value := space.mapping.get(name, ABSENT)) is not ABSENT:
            space.before.setdefault(name, value)
            if type(value) not in ATOMS:
                self._todo.append((space.where / name, value))

    def _visit(self, where: Where, value: Any) -> None:
        kind = type(value)  # not `isinstance`, which may run the object's own code
        if kind in ATOMS or value is ABSENT or id(value) in self._seen or issubclass(kind, logging.Filterer):
            return
        self._seen[id(value)] = value
        if issubclass(kind, Tensor):
            self._visit_tensor(where, value)
        elif issubclass(kind, GENERATORS):
            self.generators.append((where, value))
        elif issubclass(kind, ModuleType):
            if not is_library(vars(value).get("__name__")):
                self._visit_namespace(where, vars(value), value)
        elif issubclass(kind, type):
            if not is_library(value.__module__):
                self._visit_namespace(Where(value.__name__, where.name), vars(value), value)
                self._todo += [(where, base) for base in value.__bases__]
        else:
            self._visit_contents(where, value, kind)
            self._visit_attributes(where, value, kind)

    def _visit_tensor(self, where: Where, tensor: Tensor) -> None:
        if vars(tensor):
            self._visit_namespace(where, vars(tensor), tensor)
        if id(tensor) in self._registered and isinstance(tensor, nn.Parameter):
            return  # the engine follows the weights
        if id(tensor) not in self._registered:
            self.tensors.append((where, tensor))
            self._probe(where / "requires_grad", partial(getattr, tensor, "requires_grad"))
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
            on_host = tensor.is_cpu and id(tensor) not in self._registered
            self._probe_copy(where, partial(_host_values, tensor) if on_host else tensor.data_ptr)

    def _visit_contents(self, where: Where, value: Any, kind: type) -> None:
        inner: Iterable[Any] = ()
        if issubclass(kind, (*CONTAINERS, tuple, frozenset, MappingProxyType)):
            self._visit_container(where, dict(value) if kind is MappingProxyType else value)
        elif kind in weakref.ProxyTypes:
            inner = [_or_absent(operator.attrgetter("__repr__.__self__"), value)]
        elif issubclass(kind, np.ndarray):
            if value.nbytes > _LARGEST or value.dtype.hasobject:
                self.unchecked.append((where, _TOO_LARGE))
            else:
                self._probe_copy(where, value.tobytes, partial(_fill, value) if value.flags.writeable else None)
        elif (raw := _or_absent(_bytes_of, value)) is not ABSENT:
            if raw is None:
                self.unchecked.append((where, _TOO_LARGE))
            else:
                self._probe_copy(where, partial(_or_absent, _bytes_of, value))
        elif kind is FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._todo.append((Where(name, name), cell))
            if not (is_library(value.__module__) or is_installed(value.__code__.co_filename)):
                inner = value.__defaults__, value.__kwdefaults__
        elif kind is CellType:
            read = partial(_or_absent, getattr, value, "cell_contents")
            self._probe(where, read, partial(setattr, value, "cell_contents"))
        elif kind is ContextVar:
            self._probe(where, partial(value.get, None))
        elif issubclass(kind, weakref.ref):
            inner = [value()]
        elif kind in (MethodType, BuiltinMethodType):
            inner = value.__self__, getattr(value, "__func__", None)
        elif issubclass(kind, partial):
            inner = value.func, value.args, value.keywords
        elif issubclass(kind, property | staticmethod | classmethod):
            inner = gc.get_referents(value)
        elif issubclass(kind, Iterator) and not isinstance(kind.__next__, FunctionType):
            if not hasattr(kind, "write"):  # a file, whose use shows as a call
                self.unchecked.append((where, "an iterator"))
        elif hasattr(kind, "cache_info") and not is_library(value.__module__):  # its results may be changed later
            held = (each.values() if type(each) is dict else [each] for each in gc.get_referents(value))
            inner = [x for each in held for x in each]
        elif kind.__flags__ & _WRITTEN_IN_C and not kind.__dictoffset__ and kind not in (FrameType, TracebackType):
            inner = gc.get_referents(value)  # such as a dict's view, or a bound `__next__`
        self._todo += [(where, each) for each in inner]

    def _visit_container(self, where: Where, value: Any) -> None:
        if len(value) > _LONGEST:
            self.unchecked.append((where, "too long to be compared before every step"))
            return
        before = contents(value)
        if isinstance(value, CONTAINERS):
            self.containers.append(Container(where, value, before))
        registry = where.name in torch_internals.REGISTRIES
        for key, item in dict.items(value) if isinstance(value, dict) else enumerate(before):
            if type(item) not in ATOMS:
                path = f"{where.path}[{key if type(key) in ATOMS else ...!r}]"
                inside = Where(where.path.rpartition(".")[0], "") / str(key) if registry else Where(path, where.name)
                self._todo.append((inside, item))

    def _visit_attributes(self, where: Where, value: Any, kind: type) -> None:
        if kind in (*CONTAINERS, tuple, CellType, MethodType, BuiltinMethodType, np.ndarray, *weakref.ProxyTypes):
            return
        if kind is FunctionType and (is_library(value.__module__) or is_installed(value.__code__.co_filename)):
            return
        self._todo.append((where, kind))
        read = threading.local.__getattribute__ if issubclass(kind, threading.local) else object.__getattribute__
        mapping = _or_absent(read, value, "__dict__")
        if type(mapping) is dict and (mapping or not issubclass(kind, CONTAINERS)):
            self._visit_namespace(where, mapping, value)
        if kind is FunctionType or issubclass(kind, nn.Module):
            return
        slots = {
            name: slot
            for base in kind.__mro__[-2::-1]
            for name, slot in vars(base).items()
            if type(slot) in (MemberDescriptorType, GetSetDescriptorType) and not name.startswith("__")
        }

        def follow(name: str) -> None:
            read = partial(_or_absent, slots[name].__get__, value)
            if type(slots[name]) is MemberDescriptorType:
                self._probe(where / name, read, partial(slots[name].__set__, value))
            elif type(read()) in ATOMS:  # a getter may make any other value anew each time
                self._probe(where / name, read)

        self._when_named(slots, self._naming(value), follow)

    def _naming(self, owner: Any) -> Callable[[str], bool]:
        """Which attributes of `owner` the code may read. The libraries' names count for their own classes alone."""
        users, libraries = self._names[False], self._names[True]
        kind = owner if issubclass(type(owner), type) else type(owner)
        theirs = any(base.__module__ not in _PLAIN_BASES and is_library(base.__module__) for base in kind.__mro__)
        # Of installed packages only the plain objects, such as a configuration: the rest would lead everywhere.
        plain = not (theirs or issubclass(type(owner), type | ModuleType))
        classes = {base.__name__ for base in kind.__mro__} if plain or _is_own(owner) else set()

        def named(name: str) -> bool:
            if str(name).startswith("__") and name.endswith("__"):
                return False
            return name in users or (theirs and name in libraries) or not classes.isdisjoint(self._in_full)

        return named

    def _when_named(self, names: Iterable[str], named: Callable[[str], bool], follow: Callable[[str], None]) -> None:
        def attempt(name: str) -> None:
            if named(name):
                follow(name)
            else:
                self._waiting[name].append(attempt)

        for name in list(names):
            attempt(name)

    def _visit_namespace(self, where: Where, mapping: Mapping[str, Any], owner: Any) -> None:
        named = self._naming(owner)
        self.namespaces.append(space := Namespace(where, mapping, named, owner=owner))
        if issubclass(type(owner), nn.Module):
            for name in mapping.keys() & torch_internals.REGISTRIES:
                self._follow(space, name)
        elif issubclass(type(owner), type) and _is_own(owner):  # Python calls these with no code that names them
            for name in [name for name, x in mapping.items() if name.startswith("__") and type(x) is FunctionType]:
                self._follow(space, name)
        self._when_named(mapping.keys() - space.before.keys(), named, partial(self._follow, space))

    def _probe(self, where: Where, read: Callable[[], Any], write: Callable[[Any], None] | None = None) -> None:
        self.probes.append(probe := Probe(where, read, read(), write, copies=False))
        self._todo.append((where, probe.before))

    def _probe_copy(self, where: Where, read: Callable[[], Any], write: Callable[[Any], None] | None = None) -> None:
        self.probes.append(Probe(where, read, read(), write, copies=True))
