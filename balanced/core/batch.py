"""Finding the rows of a nested batch, and cutting it into shards."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from balanced.core.ambiguity import Proven, check_list, check_unsplit, is_flattened, may_be_samples
from balanced.utils import geometric, pytree
from balanced.utils.errors import SplitError

Rows = slice | list[int]
Span = tuple[int, int]  # the start and stop of some rows


@dataclass(frozen=True)
class _Marked:
    """A value that was given to `along` or, with no `dim`, to `whole`."""

    value: Any
    dim: int | None
    by_entry: bool = False  # known to have an entry per row


def whole(value: Any) -> Any:
    """Mark a value that every device gets in full, such as an attention mask."""
    return _Marked(value, None)


def along(dim: int, value: Any) -> Any:
    """Mark a value whose rows lie on axis `dim`: tensors, NumPy arrays or, on axis 0, a list with an entry per row."""
    return _Marked(value, dim)


@dataclass(frozen=True)
class Samples:
    """A batch that cannot be cut once it is collated: each shard is the collation of its own samples."""

    size: int
    collate: Callable[[Sequence[int], int], Any]  # the samples at these positions; the number varies its seed
    ready: dict[Span, Any] = field(default_factory=dict)  # shards that were collated ahead
    asked: list[Span] = field(default_factory=list)  # the last pass's cuts, for the loader to have ready next time
    start: int = 0

    def shard(self, rows: Rows) -> Any:
        """The collation of the samples at `rows`."""
        if not isinstance(rows, slice):
            return self.collate([self.start + row for row in rows], 0)
        span = self.start + rows.start, self.start + rows.stop
        self.asked[:] = [*self.asked, span] if span[0] else [span]
        return self.ready[span] if span in self.ready else self.collate(range(*span), 0)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and not hasattr(value, "_fields")


def _length(value: Any, dim: int, marked: bool) -> int | None:
    if isinstance(value, Tensor) or (marked and isinstance(value, np.ndarray)):
        if -value.ndim <= dim < value.ndim:
            return int(value.shape[dim])
        if marked and value.ndim and 0 not in value.shape:  # an empty tensor is a state that has yet to be made
            raise ValueError(f"along({dim}, ...) was given a value of shape {tuple(value.shape)}, with no such axis.")
        return None
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, Samples):
        return value.size
    return int(value.num_graphs) if geometric.is_batch(value) else None


def _parts(value: Any) -> dict[Any, Any]:
    """What may hold rows. A single graph has none: all devices share it."""
    return {} if geometric.is_graph(value) else pytree.children(value)


def _may_have_entries(value: Any, dim: int) -> bool:
    """Whether a marked value may have an entry per row."""
    if not _is_list(value) or any(isinstance(entry, _Marked) for entry in value):
        return False
    return dim == 0 or not pytree.tensors(value)


def _inner_sizes(value: Any, dim: int) -> list[int] | None:
    """The batch sizes that fit all parts of a marked value. None if no part has rows."""
    each = [sizes for part in _parts(value).values() if (sizes := _sizes(part, dim)) is not None]
    return [size for size in each[0] if all(size in sizes for sizes in each)] if each else None


def _entries_come_first(value: Sequence[Any]) -> bool:
    """Where both readings fit, a list has an entry per row, and a tuple such as (h, c) has tensors with rows."""
    tensors = [pytree.tensors(entry) for entry in value]
    if not any(tensors):
        return True
    alike = len({(each[0].dim(), each[0].dtype) if each else None for each in tensors}) == 1
    if isinstance(value[0], Tensor) and not alike:  # as in [x, y]
        return False
    ragged = len({each[0].shape for each in tensors if each}) > 1
    return isinstance(value, list) or (alike and (len(value) > 2 or (ragged and isinstance(value[0], Tensor))))


def _sizes(value: Any, dim: int | None) -> list[int] | None:
    """The batch sizes that a marked value may have, the likeliest first. None if it has no rows."""
    if isinstance(value, _Marked):
        return [len(value.value)] if value.by_entry else _sizes(value.value, value.dim)
    if dim is None:
        return None
    if (length := _length(value, dim, marked=True)) is not None:
        return [length]
    if not _may_have_entries(value, dim):
        return _inner_sizes(value, dim)
    inner = (dim == 0 and _inner_sizes(value, dim)) or []
    return [len(value), *inner] if _entries_come_first(value) else [*inner, len(value)]


def _has_entries(value: Any, size: int, dim: int, marked: bool) -> bool:
    """Collated strings are one per row. Other lists could be settings, so they need the mark."""
    if not _is_list(value) or len(value) != size:
        return False
    if not marked:
        return all(isinstance(entry, str) for entry in value)
    return _may_have_entries(value, dim) and (
        _entries_come_first(value) or size not in (_inner_sizes(value, dim) or [])
    )


class _Found(NamedTuple):
    """A value that has rows, with the batch sizes that it may stand for."""

    path: str
    sizes: list[int]
    marked: bool
    value: Any


class _Inventory:
    """The values of a batch that have rows, and the unmarked lists that may hold samples, with their range of those."""

    def __init__(self) -> None:
        self.found: list[_Found] = []
        self.lists: list[tuple[str, Any, range]] = []
        self.unsplit: list[tuple[str, int]] = []  # other unmarked lists and arrays, with their lengths

    def add(self, value: Any, dim: int | None, path: str, marked: bool = False, outermost: bool = True) -> None:
        if isinstance(value, _Marked) and value.by_entry:
            self.found.append(_Found(path, [len(value.value)], True, value.value))
        elif isinstance(value, _Marked):
            self.add(value.value, value.dim, path, marked=True)
        elif dim is None:
            return
        elif (length := _length(value, dim, marked)) is not None:
            self.found.append(_Found(path, [length], marked, value))
        elif marked and _may_have_entries(value, dim):
            self.found.append(_Found(path, _sizes(value, dim) or [], True, value))
        else:
            start = len(self.found)
            for key, part in _parts(value).items():
                self.add(part, dim, pytree.child_path(path, value, key), marked, outermost and key == "args")
            inside = self.found[start:]
            if any(x.marked for x in inside) or path.endswith("['args']"):
                return
            if _is_list(value) and may_be_samples(value, outermost):
                self.lists.append((path, value, range(start, len(self.found))))
            elif not outermost and _may_go_whole(value, inside):
                self.unsplit.append((path, len(value)))

    def check_lists(self, dim: int, proven: Proven) -> None:
        if self.lists:
            beside = [x for i, x in enumerate(self.found) if not any(i in inside for *_, inside in self.lists)]
            for path, value, _ in self.lists:
                check_list(path, value, dim, _likeliest(beside)[1] if beside else None, proven)


def _may_go_whole(value: Any, inside: list[_Found]) -> bool:
    """Whether it is a list or an array in which nothing is cut if the batch has its length."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    if not _is_list(value) or all(isinstance(entry, str) for entry in value):
        return False
    return not inside or any(x.sizes != [len(value)] for x in inside)


def _likeliest(found: list[_Found]) -> tuple[_Found, int]:
    """The first value that has more than one row or is marked, and its size that fits the others best."""
    first = next((x for x in found if x.sizes[0] > 1 or x.marked), None) or max(found, key=lambda x: x.sizes)
    if len(first.sizes) == 1:
        return first, first.sizes[0]

    def misfits(size: int) -> tuple[bool, bool]:
        return any(x.marked and size not in x.sizes for x in found), not any(x.sizes == [size] for x in found)

    return first, min(first.sizes, key=misfits)


def count_rows(batch: Any, dim: int = 0, name: str = "batch", proven: Proven | None = None) -> int | None:
    """The batch size; None if nothing has rows. It refuses a batch that `cut` would spoil, and adds to `proven`."""
    inventory, proven = _Inventory(), set() if proven is None else proven
    inventory.add(batch, dim, name)
    inventory.check_lists(dim, proven)
    if not (found := inventory.found):
        return None
    first, size = _likeliest(found)
    if size > 1 and not first.marked and found[0].sizes == [1]:  # a batch of one row beside a mask looks the same
        if geometric.is_batch(found[0].value):
            first, size = found[0], 1
        else:
            warnings.warn(
                f"{found[0].path} has one row, so {first.path} is taken for the batch and cut. Mark the one that is "
                "not the batch with balanced.whole(...).",
                stacklevel=2,
            )
    for path, length in inventory.unsplit:
        check_unsplit(path, length, size, proven)
    for path, sizes, marked, value in found:
        if size in sizes:
            continue
        if marked:
            raise SplitError(f"{path} has {sizes[0]} rows on the axis given to along(), but {first.path} has {size}.")
        if (
            min(sizes[0], size) > 1
            and (path, sizes[0]) not in proven
            and _belongs_to_samples(path, value, size, dim, found)
        ):
            raise SplitError(
                f"{path} has {sizes[0]} rows and {first.path} has {size}, so the batch has no common axis to split. "
                "Give a list with an entry per sample, marked with balanced.along(0, ...), and join the entries in "
                "forward; or a torch_geometric Batch. Mark what every device needs in full with balanced.whole(...)."
            )
        if sizes[0] > 1:
            proven.add((path, sizes[0]))
            warnings.warn(
                f"{path} does not have as many rows as {first.path} on axis {dim}, so every device gets all of it. "
                "Say so with balanced.whole(...), or name its batch axis with balanced.along(axis, ...).",
                stacklevel=2,
            )
    return size


def _belongs_to_samples(path: str, value: Any, size: int, dim: int, found: list[_Found]) -> bool:
    if geometric.is_batch(value):
        return size in (value.num_nodes, value.num_edges)
    graphs = [x.value for x in found if geometric.is_batch(x.value)]
    if any(_length(value, dim, False) in (each.num_nodes, each.num_edges) for each in graphs):
        return True
    return is_flattened(path, value, size, dim, [x.value for x in found if isinstance(x.value, Tensor)])


def sample_lists(batch: Any, size: int, marked: bool = False) -> list[Any]:
    """The marked lists of a batch that have tensors, and an entry per sample."""
    if isinstance(batch, _Marked):
        return sample_lists(batch.value, size, marked=True) if batch.dim == 0 else []
    if marked and _has_entries(batch, size, 0, marked):
        return [batch] if pytree.tensors(batch) else []
    return [each for part in _parts(batch).values() for each in sample_lists(part, size, marked)]


def holds_graphs(batch: Any) -> bool:
    """Whether a torch_geometric `Batch` is anywhere in it."""
    return geometric.is_batch(batch) or any(map(holds_graphs, _parts(batch).values()))


def _cut_packed(packed: PackedSequence, rows: Rows) -> PackedSequence:
    padded, lengths = pad_packed_sequence(packed)
    in_order = packed.sorted_indices is None and isinstance(rows, slice)
    return pack_padded_sequence(padded[:, rows], lengths[rows], enforce_sorted=in_order)


def cut(value: Any, rows: Rows, size: int, dim: int | None = 0, marked: bool = False, keep: bool = False) -> Any:
    """The shard that holds `rows` of a batch of `size`, as views. Whatever has another length stays whole."""
    if isinstance(value, _Marked) and not value.by_entry:
        return cut(value.value, rows, size, value.dim, True, keep)
    if dim is None and keep:
        return whole(value)
    if isinstance(value, _Marked) or (dim is not None and _has_entries(value, size, dim, marked)):
        entries = value.value if isinstance(value, _Marked) else value
        entries = entries[rows] if isinstance(rows, slice) else type(entries)(entries[row] for row in rows)
        return _Marked(entries, 0, by_entry=True) if keep else unmark(entries)
    if dim is not None and (length := _length(value, dim, marked)) is not None:
        if length != size:
            return whole(value) if keep else value
        shard = _cut_rows(value, rows, dim, keep)
        return along(dim, shard) if keep and marked else shard
    parts = _parts(value)
    return (
        pytree.rebuild(value, {k: cut(v, rows, size, dim, marked, keep) for k, v in parts.items()}) if parts else value
    )


def narrow(batch: Any, rows: slice, size: int, dim: int = 0) -> Any:
    """`cut` for a part that will be cut again: it keeps the marks."""
    return cut(batch, rows, size, dim, keep=True)


def take(batch: Any, indices: Sequence[int], size: int, dim: int = 0) -> Any:
    """`cut` for any rows, in any order and with repeats."""
    return cut(batch, list(indices), size, dim)


def _cut_rows(value: Any, rows: Rows, dim: int, keep: bool) -> Any:
    if isinstance(value, Tensor):
        if isinstance(rows, slice):
            return value.narrow(dim, rows.start, rows.stop - rows.start)
        return value.index_select(dim, torch.tensor(rows, device=value.device))
    if isinstance(value, PackedSequence):
        return _cut_packed(value, rows)
    if isinstance(value, Samples):
        if keep and isinstance(rows, slice):
            return replace(value, size=rows.stop - rows.start, start=value.start + rows.start)
        return value.shard(rows)
    indices = list(range(rows.start, rows.stop)) if isinstance(rows, slice) else rows
    return value.take(indices, dim) if isinstance(value, np.ndarray) else geometric.select(value, indices)


def unmark(value: Any) -> Any:
    """`value` without its marks. It is the same object if it had none."""
    if isinstance(value, _Marked):
        return unmark(value.value)
    parts = _parts(value)
    plain = {key: unmark(part) for key, part in parts.items()}
    return value if all(plain[key] is part for key, part in parts.items()) else pytree.rebuild(value, plain)
