"""The mutable state of a module tree, found by walking it, and what has changed in it since."""

import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, compress, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.replication import values
from balanced.replication.per_share import PerShare
from balanced.replication.values import ATOMS, CONTAINERS
from balanced.utils import torch_internals
from balanced.utils.torch_internals import HOOK_DICTS, MODULES, PARAMETERS, REGISTRIES, RNN_CACHES

Entry = tuple[str, Hashable]  # a container's path and an attribute's name in it, or None for all of its contents
ABSENT = ...  # the value of an attribute that does not exist
LARGE = 2**20  # bytes: replicas share arrays above this, and such tensors if they stay on the host


class ModuleState:
    """A snapshot of everything in a module tree that a forward pass or a user can change, by path.

    That is its tensors, its attributes, the containers in those (hooks too), and objects that hold only data.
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
        self._owners: dict[str, str] = {}  # for a module's `__dict__` and its registries, the module's path
        self._slow: set[str] = set()  # containers that are compared one by one
        self._seen = set(map(id, self.modules))
        for path, module in named.items():
            self._visit_registries(path, module)
        for path, module in named.items():
            if not isinstance(module, torch.jit.ScriptModule):
                for name, value in vars(module).items():
                    if type(value) not in ATOMS:
                        self._visit(f"{path}.{name}", value, search=name not in HOOK_DICTS)
        quick = {path: each for path, each in self.containers.items() if path not in self._slow}
        self.empty = [each for each in quick.values() if not each]
        filled = [path for path, each in quick.items() if each]
        self._filled = [[path for path in filled if (path in self._owners) == own] for own in (True, False)]
        self.record()

    def _visit_registries(self, path: str, module: nn.Module) -> None:
        scripted = isinstance(module, torch.jit.ScriptModule)
        registries = {f"{path}.{name}": getattr(module, name) for name in (REGISTRIES[:2] if scripted else REGISTRIES)}
        registries |= {} if scripted else {path: vars(module)}
        self.containers |= registries
        self._owners |= dict.fromkeys(registries, path)
        self._seen.update(map(id, registries.values()))
        self._slow.update(registries if scripted else ())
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
            if values.is_long(value):
                self.long.add(path)
                self._slow.add(path)
            elif value and search:  # a hook that the module does not hold otherwise collects results for the user
                self._visit_items(path, value)
        elif isinstance(value, Tensor):
            self.tensors[path] = value
        elif isinstance(value, tuple):
            self._visit_items(path, () if values.is_long(value) else value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= LARGE and not value.dtype.hasobject:
                self.containers[path] = value
                self._slow.add(path)
        elif _is_unregistered(value) or (values.is_plain(value) and values.holds_only_data(value)):
            self.objects[path], self.containers[path] = value, vars(value)
            self._seen.add(id(vars(value)))
            for name, field in vars(value).items():
                self._visit(f"{path}.{name}", field, search=name not in HOOK_DICTS)

    def _visit_items(self, path: str, value: Any) -> None:
        for position, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in ATOMS:
                self._visit(f"{path}[{key if type(key) in ATOMS else position!r}]", item)

    @cached_property
    def ids(self) -> tuple[set[int], set[int]]:
        """The ids of its containers and objects, and those of its tensors."""
        return set(map(id, chain(self.containers.values(), self.objects.values()))), set(map(id, self.tensors.values()))

    def parts(self) -> tuple[dict[str, Any], ...]:
        """Its objects, containers and tensors, by path."""
        return self.objects, self.containers, self.tensors

    def like(self, modules: list[nn.Module], *parts: Any) -> "ModuleState":
        """A clone's state, from its `objects`, `containers`, `tensors` and `empty`. It has yet to `record`."""
        state = object.__new__(ModuleState)
        vars(state).update(vars(self), modules=modules)
        vars(state).pop("ids", None)
        state.objects, state.containers, state.tensors, state.empty = parts
        return state

    def record(self) -> None:
        """Note what the containers hold now. It is laid out flat for loops in C, as every eager pass compares it."""
        self._dicts, self._others = (list(map(self.containers.__getitem__, paths)) for paths in self._filled)
        self._lengths, self._flat = self._sizes(), list(self._contents())
        self._classes = list(map(type, self.modules))
        self._keys = list(chain.from_iterable(self._dicts))
        self._not_the_mode = list(map(operator.ne, self._keys, repeat("training")))
        self._copies = {path: values.shallow_copy(self.containers[path]) for path in self._slow}
        self.watched = {path: t for path, t in self.tensors.items() if type(t) is not PerShare}

    def _sizes(self) -> list[int]:
        return list(map(len, chain(self._dicts, self._others)))

    def _contents(self) -> Iterator[Any]:
        return chain.from_iterable(chain(map(dict.values, self._dicts), map(values.keys_and_values, self._others)))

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
        """Whether each attribute and container holds the objects that it held. It ignores modes and tensors' values."""
        # The mode does not count, as it changes all the time.
        alike = map(operator.is_, self._contents(), self._flat)
        return (
            not any(self.empty)
            and list(map(type, self.modules)) == self._classes
            and self._sizes() == self._lengths
            and all(compress(alike, chain(self._not_the_mode, repeat(True))))
            and not any(self._differs(path, self._copies[path]) for path in self._slow)
        )

    def _differs(self, path: str, before: Any) -> bool:
        now = self.containers[path]
        if path not in self._slow:
            return bool(now or before) and not values.same(list(values.keys_and_values(now)), before)
        if path not in self.long:
            return not values.same(values.shallow_copy(now), before)
        with suppress(ValueError, RuntimeError):  # a new array or tensor has no truth value
            return bool(values.shallow_copy(now) != before)
        return True

    def changes(self) -> set[Entry]:
        """What holds another value than it did. An equal number, or a new list of the same things, is no change."""
        found, earlier = set[Entry](), self._before()
        if list(map(type, self.modules)) != self._classes:
            found.add((f"model.{MODULES}", "__class__"))
        for path, container in self.containers.items():
            if path not in self._owners:
                found.update([(path, None)] if self._differs(path, earlier.get(path, [])) else ())
                continue
            now, before = dict(container.items()), earlier.get(path, {})
            if list(now) == list(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            keys = (now.keys() | before) - {"training"}
            changed = {key for key in keys if not values.same(now.get(key, ABSENT), before.get(key, ABSENT))}
            if path.endswith(f".{MODULES}") and list(now) != list(before):  # their order counts too
                changed.update(now)
            found.update((path, key) for key in changed)
        return {entry for entry in found if self.name(entry).rpartition(".")[2] not in RNN_CACHES}

    def modes(self) -> tuple[bool, ...]:
        """Each module's `training` flag."""
        return tuple(map(operator.attrgetter("training"), self.modules))

    def versions(self, counters_only: bool = False) -> tuple[Sequence[Any], ...]:
        """The versions, addresses and flags of `watched`. Any write changes them, except one through `.data`."""
        tensors = list(self.watched.values())
        if counters_only:
            return (torch_internals.versions(tensors),)
        addresses = [t.data_ptr() if t.layout == torch.strided else 0 for t in tensors]
        return torch_internals.versions(tensors), addresses, [t.requires_grad for t in tensors]

    def touched(self, versions: tuple[Sequence[Any], ...]) -> set[str]:
        """The tensors whose `versions` have changed."""
        pairs = () if (now := self.versions(len(versions) == 1)) == versions else zip(versions, now, strict=True)
        return {path for old, new in pairs for path in compress(self.watched, map(operator.ne, old, new))}

    def name(self, entry: Entry) -> str:
        """The entry as a user would write it, such as `model.head.scale`."""
        return entry[0] if entry[1] is None else f"{self._owners.get(entry[0], entry[0])}.{entry[1]}"

    def read(self, entry: Entry) -> Any:
        """An attribute's value, or a container's contents as a list, an array or a dict."""
        path, key = entry
        if (container := self.containers.get(path)) is None:
            return ABSENT
        if key is not None:
            return container[key] if key in container else ABSENT  # noqa: SIM401 (TorchScript's dicts have no `get`)
        return container.copy() if isinstance(container, np.ndarray) else values.shallow_copy(container)

    def write(self, entry: Entry, value: Any) -> None:
        """The reverse of `read`. Containers are changed in place, as handles and users may refer to them."""
        path, key = entry
        if (container := self.containers.get(path)) is None:
            return
        if key is None:
            values.fill(container, value)
        elif value is not ABSENT:
            container[key] = value
        elif key in container:
            del container[key]


def _is_unregistered(value: Any) -> bool:
    """Whether it is a module that a list or a helper keeps out of the tree, as is often done with a teacher."""
    return isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)


def changes_the_tree(entries: Collection[Entry]) -> bool:
    """Whether a parameter or a submodule was added, removed or replaced."""
    return any(path.rpartition(".")[2] in (PARAMETERS, MODULES) for path, _ in entries)


def holds_hooks(entry: Entry) -> bool:
    """Whether the entry is one of a module's dicts of hooks."""
    return entry[1] is None and entry[0].rpartition(".")[2] in HOOK_DICTS


def adds_code(entries: Collection[Entry]) -> bool:
    """Whether a pass may now run code that it did not."""
    return changes_the_tree(entries) or any(map(holds_hooks, entries))
