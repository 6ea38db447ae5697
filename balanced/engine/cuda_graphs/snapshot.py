"""Python values as they were at one time, and a test of whether they still are that is quick enough for every step."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from balanced.replication import values

ABSENT = object()
ATOMS = values.ATOMS | {range}


class Where(NamedTuple):
    """How a value is reached: its path for a message, and the last name on that path."""

    path: str
    name: str

    def __truediv__(self, name: str) -> "Where":
        return Where(f"{self.path}.{name}" if self.path else name, name)


@dataclass
class Namespace:
    """An object's attributes or a module's globals, with the values that those of `names` had."""

    where: Where
    mapping: Mapping[str, Any]
    names: Callable[[str], bool]
    before: dict[str, Any] = field(default_factory=dict)
    owner: Any = None


class Container(NamedTuple):
    """A list, a set or a dict, with the `contents` that it had."""

    where: Where
    value: Any
    before: list[Any]


class Probe(NamedTuple):
    """Any other value, with the means to read it and, if there are any, to write it."""

    where: Where
    read: Callable[[], Any]
    before: Any
    write: Callable[[Any], None] | None
    copies: bool  # whether `read` gives a copy, to be compared by value


def contents(container: Any) -> list[Any]:
    """A container's items, or a dict's keys and then its values."""
    return list(chain.from_iterable(_views(container)))


def _views(container: Any) -> tuple[Iterable[Any], ...]:
    """Iterables of a container's `contents`, which follow its changes."""
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


class Snapshot:
    """Namespaces, containers and probes, each with what it held."""

    def __init__(self) -> None:
        self.namespaces: list[Namespace] = []
        self.containers: list[Container] = []
        self.probes: list[Probe] = []

    def changes(self) -> Iterator[Where]:
        """What holds another value now. An equal number is no change."""
        for space in self.namespaces:
            yield from (space.where / name for name in _changed_names(space))
        yield from (where for where, value, before in self.containers if not _same_items(contents(value), before))
        yield from (probe.where for probe in self.probes if _differs(probe))

    def restore(self) -> None:
        """Undo the assignments, and the changes to containers. Tensors and generators stay as they are."""
        for space in self.namespaces:
            for name in _changed_names(space):
                _put_back(space, name)
        for _, container, before in self.containers:
            if not _same_items(contents(container), before):
                pairs = zip(before, before[len(before) // 2 :], strict=False)
                values.fill(container, dict(pairs) if isinstance(container, dict) else before)
        for probe in self.probes:
            if probe.write and probe.before is not ABSENT and _differs(probe):
                probe.write(probe.before)


class Guard:
    """Tells whether a snapshot still holds. It compares identities in flat lists, so that the loops run in C."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        spaces, containers = snapshot.namespaces, snapshot.containers
        self._empty = [each.value for each in containers if not each.before]  # most are: a module has dicts of hooks
        filled = [each.value for each in containers if each.before]
        self._iterables = [view for each in filled for view in _views(each)]
        self._sized = [*filled, *(space.mapping for space in spaces)]
        self._mappings = [space.mapping for space in spaces for _ in space.before]
        self._keys = [key for space in spaces for key in space.before]
        self._record()

    def _record(self) -> None:
        self._sizes, self._values = list(map(len, self._sized)), list(self._read())

    def _read(self) -> Iterator[Any]:
        return chain(map(operator.getitem, self._mappings, self._keys), chain.from_iterable(self._iterables))

    def change(self) -> Where | None:
        """Something that has changed, if anything has."""
        with suppress(KeyError):
            sized = not any(self._empty) and list(map(len, self._sized)) == self._sizes
            if sized and all(map(operator.is_, self._read(), self._values)):
                return next((probe.where for probe in self._snapshot.probes if _differs(probe)), None)
        if (found := next(self._snapshot.changes(), None)) is None:
            self._record()
        return found


def _put_back(space: Namespace, name: str) -> None:
    value = space.before.get(name, ABSENT)
    if not isinstance(space.mapping, dict):  # a class's
        with suppress(AttributeError, TypeError):
            delattr(space.owner, name) if value is ABSENT else setattr(space.owner, name, value)
    elif value is ABSENT:
        del space.mapping[name]
    else:
        space.mapping[name] = value


def _changed_names(space: Namespace) -> list[str]:
    now, before = space.mapping, space.before
    added = [name for name in now.keys() - before.keys() if space.names(name)]
    return [name for name, value in before.items() if not _same(now.get(name, ABSENT), value)] + added


def _differs(probe: Probe) -> bool:
    now, before = probe.read(), probe.before
    if not probe.copies:
        return not _same(now, before)
    return bool(now != before)


def _same(now: Any, before: Any) -> bool:
    """Whether code cannot tell the two apart."""
    if now is before:
        return True
    if (kind := type(now)) is not type(before):
        return False
    if kind is tuple:  # not a list: later changes would go to the new one, which is not watched
        return _same_items(now, before)
    return (kind in ATOMS or issubclass(kind, np.generic)) and bool(now == before)


def _same_items(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(_same, now, before))
