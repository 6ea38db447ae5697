"""Telling unmarked inputs that a cut along the batch axis would spoil from those that only look odd."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from balanced.utils import geometric, pytree
from balanced.utils.errors import SplitError

# The paths and lengths of inputs that an earlier batch showed to have no entry per sample. A short last batch can
# make them look as if they had.
Proven = set[tuple[str, int]]
_COLOURS = 3
_FIELDS = 3  # a batch has up to this many parts that are alike, as in (source, target, mask)


def _is_image(tensor: Tensor) -> bool:
    return tensor.dim() == 3 and len(tensor) == _COLOURS


def may_be_samples(entries: Sequence[Any], outermost: bool) -> bool:
    """Whether the entries could be samples of one dataset: the same tensors in each, but for their sizes."""
    tensors = [pytree.tensors(entry) for entry in entries]
    kinds = {tuple((t.dim(), t.dtype) for t in own) for own in tensors}
    if len(kinds) > 1 or kinds == {()} or geometric.is_batch(entries[0]):
        return False
    if outermost and (len(entries) <= _FIELDS or isinstance(entries, tuple)):  # as a rule, a batch's fields
        many = len(entries) >= _FIELDS + isinstance(entries, tuple)
        return many and _is_image(tensors[0][0]) and len({own[0].shape for own in tensors}) > 1
    return len(entries) > 1 or not isinstance(entries[0], list | tuple)


def _way_out(path: str, what: str) -> str:
    return (
        f"{path} {what}. Mark it with balanced.along(0, ...) if it has an entry per sample. If its tensors have the "
        "batch's rows, mark each of them with along; if every device needs all of it, use balanced.whole(...)."
    )


def check_list(path: str, entries: Sequence[Any], dim: int, rows: int | None, proven: Proven) -> None:
    """Refuse a list that seems to have an entry per sample. `rows` is the batch size by the inputs beside it."""
    count, tensors = len(entries), pytree.tensors(entries)
    lengths = {t.size(dim) for t in tensors if -t.dim() <= dim < t.dim()}
    coincidence = lengths in ({count}, {_COLOURS})
    if len(lengths) == 1 and not coincidence and rows in (None, *lengths):
        proven.add((path, count))
    if rows not in (None, count) or rows == 1 or (coincidence and (path, count) in proven):
        return
    ragged = len({pytree.tensors(entry)[0].shape for entry in entries}) > 1
    pair = isinstance(entries, tuple) and count == 2 and not ragged  # as an LSTM's state is
    images = dim == 0 and _is_image(tensors[0]) and not pair
    if rows is None:
        per_sample = images or (len(lengths) > 1 and count > 1 and (count > 2 or isinstance(entries, list)))
    else:  # a pair of another length may be a shared state, and draws a warning of its own
        per_sample = images or (lengths != {rows} and (count > (2 if lengths else _FIELDS) or ragged))
    if per_sample or geometric.is_graph(entries[0]):
        raise SplitError(_way_out(path, f"has {count} entries that may be samples, so it is not clear how to split it"))
    doubtful = count > 2 if rows else ragged and count > _FIELDS and tensors[0].dim() < 4
    if doubtful and lengths and isinstance(entries, list):
        warnings.warn(_way_out(path, f"is not split by entry: each of its tensors is cut on axis {dim}"), stacklevel=3)


def check_unsplit(path: str, length: int, rows: int, proven: Proven) -> None:
    """Warn of a list or an array that is not split although it is as long as the batch."""
    if length != rows:
        proven.add((path, length))
    elif (path, length) not in proven and length > _FIELDS:
        warnings.warn(_way_out(path, "is as long as the batch, but is not split by entry"), stacklevel=3)


def _indexes(index: Tensor, short: int, long: int) -> bool:
    """Whether these whole numbers say how `long` flattened rows belong to `short` samples."""
    if index.dim() == 2 and len(index) == short and index.size(1) <= 3:  # a grid of patches for each image
        return int(index.prod(1).sum()) == long
    if index.dim() != 1:
        return False
    values = index.tolist()
    rising = values == sorted(values) and values[0] == 0
    if len(values) == long:  # each row's sample
        return rising and values[-1] == short - 1
    if len(values) != short:
        return False
    return sum(values) == long or (rising and short <= values[-1] <= long)  # counts, or offsets


def is_flattened(name: str, value: Any, rows: int, dim: int, tensors: list[Tensor]) -> bool:
    """Whether `value`, whose length is not the batch's, holds parts of the samples. Else all samples share it."""
    if not isinstance(value, Tensor):
        return False
    length = value.size(dim)
    whole_numbers = [t for t in tensors if not (t.is_floating_point() or t.is_complex()) and t.numel()]
    if "pixel_values" in name:  # transformers ties these to the samples by tokens that only the model knows
        return True
    if _edges_of_rows(value, rows, tensors, dim):
        return True
    if value.dim() > 1 and length == value.size(-1) == value.size(-2):
        return False
    if value.dim() == 1 and value.is_floating_point() and length > rows:  # class weights, which labels may sum to
        return False
    tokens = {t.size(0) * t.size(1) for t in tensors if t.dim() > 1 + t.is_floating_point() and rows in t.shape[:2]}
    if value.dim() == 1 and not value.is_floating_point() and length in tokens:  # a target for each token
        return True
    short, long = sorted((rows, length))
    return any(_indexes(t, short, long) for t in whole_numbers)


def _edges_of_rows(value: Tensor, rows: int, tensors: list[Tensor], dim: int) -> bool:
    """Whether it is an edge list between the batch's rows. With a row per signal on one shared graph, it is not."""
    if value.dim() != 2 or len(value) != 2 or not value.numel() or value.is_floating_point() or dim:
        return False
    nodes = int(value.max()) + 1
    return rows // 2 < nodes <= rows and not any(t.dim() > 1 and t.shape[:2] == (rows, nodes) for t in tensors)
