"""Finding out whether a collation has one row per sample, so that a slice of it is a batch of those samples.

Lengths prove nothing: three images have three channels too. So the collation is tried on copies of one sample.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balanced.utils import geometric, pytree

_FEW, _MANY = 2, 4  # even, as mixup needs pairs


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    parts = {} if _is_strings(value) or geometric.is_graph(value) else pytree.children(value)
    if not parts:
        return {path: value}
    return {place: leaf for key, part in parts.items() for place, leaf in _leaves(part, (*path, key)).items()}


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


def rows_per_sample(collate: Callable[[int, int], Any]) -> float | None:
    """The rows on axis 0 that each sample gives to every tensor of a collation. None if there is no such number.

    `collate(copies, seed)` collates that many copies of one sample.
    """
    few, many, redrawn = (_leaves(collate(*asked)) for asked in ((_FEW, 0), (_MANY, 0), (_MANY, 1)))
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
