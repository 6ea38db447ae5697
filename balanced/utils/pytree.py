"""Walking nested values (tuples, dicts, dataclasses, objects that hold tensors) and keeping their types."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from balanced.utils import geometric

_ATOMS = (Tensor, PackedSequence, str, bytes, int, float, type(None), enum.Enum, ModuleType)
_PLAIN = (Tensor, tuple, list)
_SEARCH_DEPTH = 4


def _attributes(value: Any) -> dict[Any, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)} | getattr(value, "__dict__", {})


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, _ATOMS):
        return {}
    if geometric.is_graph(value):  # before the next test, as a graph is callable
        return geometric.fields(value)
    if callable(value):
        return {}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else _attributes(value)


def _holds_tensor(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor | PackedSequence):
        return True
    return depth > 0 and any(_holds_tensor(child, depth - 1) for child in _contents(value).values())


def children(value: Any) -> dict[Any, Any]:
    """The parts of a container by key. A leaf has none."""
    if type(value) in _PLAIN:  # every step asks this many times
        return {} if type(value) is Tensor else dict(enumerate(value))
    parts = _contents(value)
    if parts and not isinstance(value, tuple | list | Mapping) and not _holds_tensor(value, _SEARCH_DEPTH):
        return {}
    return parts


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of `like`'s type that holds `parts`."""
    kind = type(like)
    if isinstance(like, tuple | list):
        return kind(*parts.values()) if hasattr(like, "_fields") else kind(list(parts.values()))
    if geometric.is_graph(like):
        return geometric.with_fields(like, parts)
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return kind(parts)
    new = copy.copy(like)
    for key, part in parts.items():
        if isinstance(new, MutableMapping):
            new[key] = part
        else:
            object.__setattr__(new, key, part)  # frozen dataclasses too
    return new


def child_path(path: str, parent: Any, key: Any) -> str:
    """How a part of `parent` is written in a message, as in `batch['x']` or `output.loss`."""
    return f"{path}[{key!r}]" if isinstance(parent, tuple | list | Mapping) else f"{path}.{key}"


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to each of its tensors."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the host
        data, sizes, *order = value
        return PackedSequence(change(data), sizes, *(None if t is None else change(t) for t in order))
    parts = children(value)
    return rebuild(value, {key: map_tensors(change, part) for key, part in parts.items()}) if parts else value


def leaves(value: Any) -> list[Any]:
    """Everything in `value` that is no container, in order."""
    if isinstance(value, Tensor):
        return [value]
    parts = dict(enumerate(value)) if isinstance(value, PackedSequence) else children(value)
    return [leaf for part in parts.values() for leaf in leaves(part)] if parts else [value]


def tensors(value: Any) -> list[Tensor]:
    """The tensors in `value`, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
