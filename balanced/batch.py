"""Finding the rows of a nested batch, and cutting it into shards."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
    """Mark a value whose rows lie on axis `dim`. A list of plain values is cut as one entry per row."""
    return _Marked(value, dim)


def _is_row_list(value: Any, marked: bool) -> bool:
    """Collated strings are one per row. Other plain lists could be settings, so they need the mark."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str) for item in value) or (marked and not tree.tensors(value))


def _length(value: Any, dim: int) -> int | None:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    return value.size(dim) if isinstance(value, Tensor) and -value.dim() <= dim < value.dim() else None


def _lengths(value: Any, dim: int | None, path: str, marked: bool = False) -> Iterator[tuple[str, int, bool]]:
    if isinstance(value, _Marked):
        yield from _lengths(value.value, value.dim, path, marked=True)
    elif dim is None:
        return
    elif (length := _length(value, dim)) is not None:
        yield path, length, marked
    elif marked and _is_row_list(value, marked):
        yield path, len(value), marked
    else:
        for key, part in tree.children(value).items():
            yield from _lengths(part, dim, tree.child_path(path, value, key), marked)


def count_rows(batch: Any, dim: int = 0, name: str = "batch") -> int | None:
    """The length of the first tensor that has more than one row; None if nothing has rows."""
    found = list(_lengths(batch, dim, name))
    if not found:
        return None
    first, size, _ = next((entry for entry in found if entry[1] != 1), found[0])
    for path, length, marked in found:
        if length != size and marked:
            raise ValueError(f"{path} has {length} rows on the axis given to along(), but {first} has {size}.")
        if length not in (size, 1):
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
        if _length(value, dim) == size:
            if isinstance(value, PackedSequence):
                return _cut_packed(value, rows)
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
