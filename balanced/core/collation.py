"""Finding out whether a collation has one row per sample, so that a slice of it is a batch of those samples.

Lengths prove nothing: three images have three channels too. So the collation is tried on copies of one sample.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balanced.utils import geometric, pytree

_FEW, _MANY = 2, 4  # even, as mixup needs pairs
Place = tuple[Any, ...]  # the keys that lead to a value in a batch


def _leaves(value: Any, path: Place = (), whole_lists: bool = False) -> dict[Place, Any]:
    is_leaf = _is_strings(value) or geometric.is_graph(value) or (whole_lists and _is_numbers(value))
    if is_leaf or not (parts := pytree.children(value)):
        return {path: value}
    return {at: leaf for key, part in parts.items() for at, leaf in _leaves(part, (*path, key), whole_lists).items()}


def _is_numbers(value: Any) -> bool:
    """Whether it is a flat list, or a NumPy array, of numbers."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    return (
        type(value) in (list, tuple) and len(value) > 0 and all(isinstance(x, int | float | np.number) for x in value)
    )


def number_lists(batch: Any, size: int) -> set[Place]:
    """Where a batch has a flat list, or a NumPy array, of `size` numbers."""
    return {at for at, leaf in _leaves(batch, whole_lists=True).items() if _is_numbers(leaf) and len(leaf) == size}


def map_at(change: Callable[[Any], Any], value: Any, places: Collection[Place], path: Place = ()) -> Any:
    """`value` with `change` applied to what it has at `places`."""
    if path in places:
        return change(value)
    parts = pytree.children(value) if any(place[: len(path)] == path for place in places) else {}
    changed = {key: map_at(change, part, places, (*path, key)) for key, part in parts.items()}
    return pytree.rebuild(value, changed) if parts else value


def scalars(batch: Any, lists: Collection[Place]) -> dict[Place, float]:
    """The numbers and 0-d tensors of a batch, outside `lists`. Cutting it gives them to every shard."""
    leaves = _leaves(map_at(lambda _: None, batch, lists)).items()
    kinds = int, float, np.number, Tensor
    return {at: float(leaf) for at, leaf in leaves if isinstance(leaf, kinds) and not getattr(leaf, "ndim", 0)}


def is_count(once: float, twice: float) -> bool:
    """Whether a scalar counts something, by its values for some samples and for two copies of each.

    A random count only tends to double. Mixup's ratio is random too, but is a fraction.
    """
    return once != twice and (once % 1 == 0 or abs(once) > 1 or math.isclose(2 * once, twice, rel_tol=1e-4))


def _is_strings(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 0 and all(isinstance(entry, str) for entry in value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(torch.isclose(a, b, equal_nan=True).all())
    return a is b or (isinstance(a, int | float | str | np.generic | list | tuple | dict) and bool(a == b))


def _rows_per_sample(few: Any, many: Any, redrawn: Any) -> float | None:
    """0 for a value that all samples share, and None for one that no cut divides rightly."""
    if _is_strings(many):
        return len(many) / _MANY if len(many) * _FEW == len(few) * _MANY else None
    if not isinstance(many, Tensor) or not many.dim():
        is_number = isinstance(many, int | float | np.generic | Tensor)
        return 0 if _same(few, many) or (is_number and not _same(many, redrawn)) else None
    if len(many) * _FEW != len(few) * _MANY or (many.shape[1:] != few.shape[1:] and many.shape == redrawn.shape):
        return None
    rows = len(many) / _MANY
    if many.is_sparse or (rows > 1 and many.is_floating_point()) or _same(many, many[:1].expand_as(many)):
        return rows
    # Copies of a sample differ by chance, or by their place in the batch, as offsets and indices into it do.
    is_order = all(t.dim() == 1 and sorted(t.tolist()) == list(range(len(t))) for t in (many, redrawn))
    return None if is_order or _same(many, redrawn) else rows


def rows_per_sample(collate: Callable[[int, int], Any], lists: set[Place] | None = None) -> float | None:
    """The rows on axis 0 that each sample gives to every tensor of a collation. None if there is no such number.

    `collate(copies, seed)` collates that many copies of one sample. A caller that can cut lists of numbers gives
    `lists`, to which the places of those with an entry per sample are added.
    """
    trials = [collate(*asked) for asked in ((_FEW, 0), (_MANY, 0), (_MANY, 1))]
    if lists is not None:
        lists |= (found := number_lists(trials[0], _FEW) & number_lists(trials[1], _MANY))
        trials = [map_at(torch.tensor, trial, found) for trial in trials]
    few, many, redrawn = map(_leaves, trials)
    if not few.keys() == many.keys() == redrawn.keys():
        return None
    counts = {_rows_per_sample(few[key], many[key], redrawn[key]) for key in many} - {0}
    return counts.pop() if len(counts) == 1 else None


def has_rows(batch: Any, size: int) -> bool:
    """Whether every tensor that is no scalar has `size` rows."""
    return all(len(tensor) == size for tensor in pytree.tensors(batch) if tensor.dim())


def outline(sample: Any) -> Any:
    """What a sample is made of, and whether it has none, one or many of each part.

    A collate function that gives a row to a sample with one image may give none or two to other samples.
    """
    if isinstance(sample, Tensor | np.ndarray):
        return min(len(sample), 2) if sample.ndim else None
    if isinstance(sample, tuple):
        return tuple(map(outline, sample[:8]))
    if isinstance(sample, list):
        return min(len(sample), 2), frozenset(map(outline, sample[:8]))
    return tuple(map(outline, sample.values())) if isinstance(sample, Mapping) else type(sample)
