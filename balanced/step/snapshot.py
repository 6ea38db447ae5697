"""Noticing what a user did to a module between two steps."""

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from balanced import private


def _values(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(operator.methodcaller("values"), tables)))


def _identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Snapshot:
    """It is taken twice in every step, so its loops run in C."""

    def __init__(self, modules: Sequence[nn.Module], weights: list[Tensor]) -> None:
        self._modules = modules
        self._tree = _values(chain(map(private.own_parameters, modules), map(private.own_modules, modules)))
        self._storage = [(weight.data_ptr(), weight.requires_grad) for weight in weights]
        self._attributes = _values(map(vars, modules))
        self._buffers = _values(filter(None, map(private.own_buffers, modules)))
        self._versions = private.versions(weights + [buffer for buffer in self._buffers if buffer is not None])

    def same_structure(self, old: "Snapshot") -> bool:
        return _identical(self._tree, old._tree) and self._storage == old._storage

    def same_attributes(self, old: "Snapshot") -> bool:
        """A change between training and evaluation mode does not count."""
        if len(self._attributes) != len(old._attributes) or not _identical(self._buffers, old._buffers):
            return False
        named = zip(chain.from_iterable(map(vars, self._modules)), self._attributes, old._attributes, strict=True)
        return _identical(self._attributes, old._attributes) or all(a is b or n == "training" for n, a, b in named)

    def same_values(self, old: "Snapshot") -> bool:
        return self._versions == old._versions
