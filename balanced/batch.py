"""Finding the rows of a nested batch, and cutting it into shards."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from balanced import tree


@dataclass(frozen=True)
class _Marked:
    value: Any
    dim: int | None


def whole(value: Any) -> Any:
    """Mark a value that every device gets in full, such as an attention mask."""
    return _Marked(value, None)


def along(dim: int, value: Any) -> Any:
    """Mark a value whose rows lie on axis `dim`. It also cuts NumPy arrays, and lists of plain values."""
    return _Marked(value, dim)


def _is_row_list(value: Any, marked: bool) -> bool:
    """Collated strings are one per row. Other plain lists could be settings, so they need the mark."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str) for item in value) or (marked and not tree.tensors(value))


def _length(value: Any, dim: int, marked: bool) -> int | None:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, Tensor) or (marked and isinstance(value, np.ndarray)):
        if -value.ndim <= dim < value.ndim:
            return int(value.shape[dim])
        if marked and value.ndim and 0 not in value.shape:  # an empty tensor is a state that has yet to be made
            raise ValueError(f"along({dim}, ...) was given a value of shape {tuple(value.shape)}, with no such axis.")
    return None


def _lengths(value: Any, dim: int | None, path: str, marked: bool = False) -> Iterator[tuple[str, int, bool]]:
    if isinstance(value, _Marked):
        yield from _lengths(value.value, value.dim, path, marked=True)
    elif dim is None:
        return
    elif (length := _length(value, dim, marked)) is not None:
        yield path, length, marked
    elif marked and _is_row_list(value, marked):
        yield path, len(value), marked
    else:
        for key, part in tree.children(value).items():
            yield from _lengths(part, dim, tree.child_path(path, value, key), marked)


def count_rows(batch: Any, dim: int = 0, name: str = "batch") -> int | None:
    """The length of the first value that has more than one row or is marked by `along`; None if nothing has rows."""
    found = list(_lengths(batch, dim, name))
    if not found:
        return None
    first, size, told = next((entry for entry in found if entry[1] > 1 or entry[2]), max(found, key=itemgetter(1)))
    if size > 1 and not told and found[0][1] == 1:  # a batch of one row beside a mask looks the same
        warnings.warn(
            f"{found[0][0]} has one row, so {first} is taken for the batch and cut. Mark the one that is not "
            "the batch with balanced.whole(...).",
            stacklevel=2,
        )
    for path, length, marked in found:
        if length != size and marked:
            raise ValueError(f"{path} has {length} rows on the axis given to along(), but {first} has {size}.")
        if length not in (size, 1, 0):
            warnings.warn(
                f"{path} does not have as many rows as {first} on axis {dim}, so every device gets all of it. "
                "Say so with balanced.whole(...), or name its batch axis with balanced.along(axis, ...).",
                stacklevel=2,
            )
    return size


def _cut_packed(packed: PackedSequence, rows: slice) -> PackedSequence:
    padded, lengths = pad_packed_sequence(packed)
    return pack_padded_sequence(padded[:, rows], lengths[rows], enforce_sorted=packed.sorted_indices is None)


def cut(value: Any, rows: slice, size: int, dim: int | None = 0, marked: bool = False) -> Any:
    """The shard that holds `rows` of a batch of `size`, as views. Whatever has another length stays whole."""
    if isinstance(value, _Marked):
        return cut(value.value, rows, size, value.dim, marked=True)
    if dim is not None:
        if _length(value, dim, marked) == size:
            if isinstance(value, PackedSequence):
                return _cut_packed(value, rows)
            if isinstance(value, np.ndarray):
                return value.take(range(rows.start, rows.stop), dim)
            return value.narrow(dim, rows.start, rows.stop - rows.start)
        if _is_row_list(value, marked) and len(value) == size and not hasattr(value, "_fields"):
            return value[rows]
    parts = tree.children(value)
    return tree.rebuild(value, {k: cut(v, rows, size, dim, marked) for k, v in parts.items()}) if parts else value


def unmark(value: Any) -> Any:
    """`value` without its marks. It is the same object if it had none."""
    if isinstance(value, _Marked):
        return unmark(value.value)
    parts = tree.children(value)
    plain = {key: unmark(part) for key, part in parts.items()}
    return value if all(plain[key] is part for key, part in parts.items()) else tree.rebuild(value, plain)
