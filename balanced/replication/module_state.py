"""The mutable state of a module tree, found by walking it, and what has changed in it since."""

import enum
import operator
import sys
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, compress, islice, repeat
from pathlib import PurePath
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.replication.per_share import PerShare
from balanced.utils import torch_internals

Entry = tuple[str, Hashable]  # a container's path and an attribute's name in it, or None for all of its contents
ABSENT = ...  # the value of an attribute that does not exist
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
CONTAINERS = dict, list, set, deque
LARGE = 2**20  # bytes: arrays above this, and tensors that stay on the host, are tables that replicas share
_LONG = 1024  # entries: a vocabulary or a lookup table is copied and compared, but not searched
_MOST_FIELDS = 1000  # an object that holds more, such as a tokenizer or a trainer, is shared
_LEAVES = enum.Enum, np.generic, np.ndarray, Tensor, PurePath, range, slice, frozenset, weakref.ref
_MACHINERY = "torch._", "torch.amp", "torch.fx", "torch.jit", "torch.optim", "torch.utils.data"  # never copied
_TABLES = "_parameters", "_buffers", "_modules"
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hooks" in name)
_RNN_CACHES = "._flat_weights", "._flat_weight_refs"


class ModuleState:
    """A snapshot of everything in a module tree that a forward pass or a user can change, by path.

    That is its tensors, its attributes, the containers in those (hook tables too), and objects that hold only data.
    Replicas have the same paths. Any other object, such as a logger or a file, is not part of the module.
    """

    def __init__(self, root: nn.Module) -> None:
        named = dict(root.named_modules(prefix="model"))
        self.modules = list(named.values())
        self.objects: dict[str, Any] = dict(named)
        self.containers: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.saved: set[str] = set()  # the parameters and buffers of the state dict
        self.rnn_weights: set[str] = set()  # which cuDNN moves without changing them
        self.long: set[str] = set()
        self._owners: dict[str, str] = {}  # for a module's `__dict__` and its tables, the module's path
        self._slow: set[str] = set()  # containers that are compared one by one
        self._seen = set(map(id, self.modules))
        for path, module in named.items():
            self._visit_tables(path, module)
        for path, module in named.items():
            if not isinstance(module, torch.jit.ScriptModule):
                for name, value in vars(module).items():
                    if type(value) not in ATOMS:
                        self._visit(f"{path}.{name}", value, search=name not in _HOOKS)
        quick = {path: each for path, each in self.containers.items() if path not in self._slow}
        self.empty = [each for each in quick.values() if not each]
        self._filled = [
            [p for p, each in quick.items() if each and (p in self._owners) == own] for own in (True, False)
        ]
        self._record()

    def _visit_tables(self, path: str, module: nn.Module) -> None:
        scripted = isinstance(module, torch.jit.ScriptModule)
        tables = {f"{path}.{name}": getattr(module, name) for name in (_TABLES[:2] if scripted else _TABLES)}
        tables |= {} if scripted else {path: vars(module)}
        self.containers |= tables
        self._owners |= dict.fromkeys(tables, path)
        self._seen.update(map(id, tables.values()))
        self._slow.update(tables if scripted else ())
        weights = torch_internals.own_parameters(module).items()
        for name, tensor in chain(weights, torch_internals.own_buffers(module).items()):
            self._visit(f"{path}.{name}", tensor)
        self.saved.update(f"{path}.{name}" for name in chain(dict(weights), torch_internals.saved_buffer_names(module)))
        if isinstance(module, nn.RNNBase):
            self.rnn_weights.update(f"{path}.{name}" for name, _ in weights)

    def _visit(self, path: str, value: Any, search: bool = True) -> None:
        if type(value) in ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, CONTAINERS):
            self.containers[path] = value
            if _is_long(value):
                self.long.add(path)
                self._slow.add(path)
            elif value and search:  # a hook that the module does not hold otherwise collects results for the user
                self._visit_items(path, value)
        elif isinstance(value, Tensor):
            self.tensors[path] = value
        elif isinstance(value, tuple):
            self._visit_items(path, () if _is_long(value) else value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= LARGE and not value.dtype.hasobject:
                self.containers[path] = value
                self._slow.add(path)
        elif is_plain(value) and self._holds_only_data(value):
            self.objects[path], self.containers[path] = value, vars(value)
            self._seen.add(id(vars(value)))
            for name, field in vars(value).items():
                self._visit(f"{path}.{name}", field)

    def _visit_items(self, path: str, value: Any) -> None:
        for position, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in ATOMS:
                self._visit(f"{path}[{key if type(key) in ATOMS else position!r}]", item)

    def _holds_only_data(self, value: Any) -> bool:
        todo, seen, count = [value], set(map(id, self.modules)), 0
        while todo:
            if type(item := todo.pop()) in ATOMS or id(item) in seen or isinstance(item, _LEAVES):
                continue
            seen.add(id(item))
            if isinstance(item, (*CONTAINERS, tuple)) or is_plain(item):
                held = _values(item if isinstance(item, (*CONTAINERS, tuple)) else vars(item))
                if (count := count + len(held)) > _MOST_FIELDS:
                    return False
                todo += held
            elif isinstance(item, nn.Module) or not callable(item):
                return False
        return True

    @cached_property
    def ids(self) -> tuple[set[int], set[int]]:
        """Of its containers and objects, and of its tensors."""
        return set(map(id, chain(self.containers.values(), self.objects.values()))), set(map(id, self.tensors.values()))

    def parts(self) -> tuple[dict[str, Any], ...]:
        return self.objects, self.containers, self.tensors

    def like(self, modules: list[nn.Module], *parts: Any) -> "ModuleState":
        """The snapshot of a clone, without walking it: from its `objects`, `containers`, `tensors` and `empty`."""
        state = object.__new__(ModuleState)
        vars(state).update(vars(self), modules=modules)
        vars(state).pop("ids", None)
        state.objects, state.containers, state.tensors, state.empty = parts
        state._record()
        return state

    def _record(self) -> None:
        """Every eager pass ends with `unchanged`, so what it compares is laid out flat, for loops that run in C."""
        self._dicts, self._others = (list(map(self.containers.__getitem__, paths)) for paths in self._filled)
        self._lengths, self._flat = self._sizes(), list(self._contents())
        self._keys = list(chain.from_iterable(self._dicts))
        self._not_the_mode = list(map(operator.ne, self._keys, repeat("training")))
        self._copies = {path: _copy(self.containers[path]) for path in self._slow}
        self.watched = {path: t for path, t in self.tensors.items() if type(t) is not PerShare}

    def _sizes(self) -> list[int]:
        return list(map(len, chain(self._dicts, self._others)))

    def _contents(self) -> Iterator[Any]:
        return chain.from_iterable(chain(map(dict.values, self._dicts), map(_items, self._others)))

    def _before(self) -> dict[str, Any]:
        """What each container held when the snapshot was taken, unless that was nothing."""
        flat, keys, before = iter(self._flat), iter(self._keys), dict(self._copies)
        for path, length in zip(chain(*self._filled), self._lengths, strict=True):
            if path in self._owners:
                before[path] = dict(zip(islice(keys, length), islice(flat, length), strict=True))
            else:
                before[path] = list(islice(flat, length * (2 if isinstance(self.containers[path], dict) else 1)))
        return before

    def unchanged(self) -> bool:
        """Whether every attribute and container holds the very objects that it held. Modes and values are apart."""
        # The mode does not count, as it changes all the time.
        alike = map(operator.is_, self._contents(), self._flat)
        return (
            not any(self.empty)
            and self._sizes() == self._lengths
            and all(compress(alike, chain(self._not_the_mode, repeat(True))))
            and not any(self._differs(path, self._copies[path]) for path in self._slow)
        )

    def _differs(self, path: str, before: Any) -> bool:
        now = self.containers[path]
        if path not in self._slow:
            return bool(now or before) and not _same(list(_items(now)), before)
        if path not in self.long:
            return not _same(_copy(now), before)
        with suppress(ValueError, RuntimeError):  # a new array or tensor has no truth value
            return bool(_copy(now) != before)
        return True

    def changes(self) -> set[Entry]:
        """What holds another value than it did. An equal number, or a new list of the same things, is no change."""
        found, earlier = set[Entry](), self._before()
        for path, container in self.containers.items():
            if (owner := self._owners.get(path)) is None:
                found.update([(path, None)] if self._differs(path, earlier.get(path, [])) else ())
                continue
            now, before = dict(container.items()), earlier.get(path, {})
            changed = {key for key in now.keys() | before if not _same(now.get(key, ABSENT), before.get(key, ABSENT))}
            changed.discard("training")
            if isinstance(self.objects[owner], torch_internals.BatchNorm):
                changed.discard("forward")  # replicas replace it
            found.update((path, key) for key in changed)
        return {entry for entry in found if not self.name(entry).endswith(_RNN_CACHES)}

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(operator.attrgetter("training"), self.modules))

    def marks(self) -> tuple[Sequence[Any], ...]:
        """For each of `watched`, what any write changes unless it bypasses autograd, as one through `.data` does."""
        tensors = list(self.watched.values())
        addresses = [t.data_ptr() if t.layout == torch.strided else 0 for t in tensors]
        return torch_internals.versions(tensors), addresses, [t.requires_grad for t in tensors]

    def touched(self, marks: tuple[Sequence[Any], ...]) -> set[str]:
        """The tensors whose `marks` have changed."""
        if (now := self.marks()) == marks:
            return set()
        return {
            p for old, new in zip(marks, now, strict=True) for p in compress(self.watched, map(operator.ne, old, new))
        }

    def name(self, entry: Entry) -> str:
        return entry[0] if entry[1] is None else f"{self._owners.get(entry[0], entry[0])}.{entry[1]}"

    def read(self, entry: Entry) -> Any:
        """An attribute's value, or a container's contents as a list, an array or a dict."""
        path, key = entry
        if (container := self.containers.get(path)) is None:
            return ABSENT
        if key is not None:
            return container[key] if key in container else ABSENT  # noqa: SIM401 (TorchScript's tables have no `get`)
        return container.copy() if isinstance(container, np.ndarray) else _copy(container)

    def write(self, entry: Entry, value: Any) -> None:
        """The reverse of `read`. Containers are changed in place, as handles and users may refer to them."""
        path, key = entry
        if (container := self.containers.get(path)) is None:
            return
        if key is None:
            fill(container, value)
        elif value is not ABSENT:
            container[key] = value
        elif key in container:
            del container[key]


def changes_the_tree(entries: Collection[Entry]) -> bool:
    """Whether a parameter or a submodule was added, removed or replaced."""
    return any(path.endswith(("._parameters", "._modules")) for path, _ in entries)


def holds_hooks(entry: Entry) -> bool:
    return entry[1] is None and entry[0].rpartition(".")[2] in _HOOKS


def adds_code(entries: Collection[Entry]) -> bool:
    """Whether a pass may now run code that it did not."""
    return changes_the_tree(entries) or any(map(holds_hooks, entries))


def closure_values(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]


def fill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # a Counter's `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    return list(container) if isinstance(container, (list, set, deque)) else dict(container.items())


def _items(container: Any) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else container


def _values(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_long(container: Any) -> bool:
    return len(container) > _LONG and not isinstance(next(iter(_values(container))), Tensor | nn.Module)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if type(a) is dict:
        return _same([*a, *a.values()], [*b, *b.values()])
    return type(a) in ATOMS and a == b


def is_plain(value: Any) -> bool:
    """Whether it is a Python object whose `__dict__` is all of it."""
    kind: Any = type(value)
    if kind is SimpleNamespace:
        return True
    if kind.__new__ is not object.__new__ or not kind.__dictoffset__ or isinstance(value, nn.Module):
        return False
    if hasattr(kind, "__del__") or any(
        vars(b).get("__slots__") or b.__module__.startswith(_MACHINERY) for b in kind.__mro__
    ):
        return False
    # An empty object that its own module names is a sentinel, which is compared by identity.
    home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return bool(vars(value)) or not any(each is value for each in home.values())
