"""Joining the replicas' outputs into what the bare module would have returned."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from balanced.comm.collectives import gather
from balanced.core.batch import holds_graphs, sample_lists
from balanced.core.devices import DeviceStream
from balanced.utils import geometric, pytree, torch_internals


class PerReplica(Tensor):
    """One value from each replica, whose `mean()` weights them by their shares.

    With an uneven split, the plain mean of mean losses is not the batch's mean loss.
    """

    shares: Sequence[int]

    @classmethod
    def of(cls, values: Tensor, shares: Sequence[int]) -> "PerReplica":
        result = values.as_subclass(cls)
        result.shares = shares
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        source = next(t for t in pytree.tensors((args, kwargs)) if isinstance(t, cls))
        with torch_internals.as_plain_tensors():
            if func in (torch.mean, Tensor.mean):
                weights = source.new_tensor(source.shares) * len(source.shares) / sum(source.shares)
                options = {key: value for key, value in kwargs.items() if key != "input"}
                return func(source * weights, *args[1:], **options)
            result = func(*args, **kwargs)
            # Arithmetic such as `(a + 0.1 * b).float()` still has one value per replica.
            same_values = func.__name__ != "__get__" or func == Tensor.data.__get__  # type: ignore[attr-defined]
            if type(result) is Tensor and result.shape == source.shape and same_values:
                return cls.of(result, source.shares)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor: `torch.load` refuses a checkpoint that holds any other class."""
        with torch_internals.as_plain_tensors():
            return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "PerReplica":
        return self.of(self.detach().clone(), self.shares)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)


@dataclass(frozen=True)
class OutputGatherer:
    """Gathers the outputs of the replicas on `streams` to `target`."""

    streams: Sequence[DeviceStream]
    shares: list[int]
    target: DeviceStream
    dim: int
    batch: Any = None  # the inputs, for where the shapes of the outputs leave a doubt

    def join(self, parts: Sequence[Any], axes: Any = None, path: str = "output") -> Any:
        """One output from each replica's. `axes` is the user's `output_dim`: a number, or numbers laid out like it."""
        first = parts[0]
        if any(type(part) is not type(first) for part in parts) and pytree.tensors(list(parts)):
            kinds = [type(part).__name__ for part in parts]
            raise ValueError(f"The replicas returned different types for {path}: {kinds}. Return the same from each.")
        if isinstance(first, PackedSequence):
            rows = [row.to(self.target.device) for part in parts for row in unpack_sequence(part)]
            return pack_sequence(rows, enforce_sorted=first.sorted_indices is None)
        if isinstance(first, Tensor):
            return self._tensor(parts, axes, path)
        if isinstance(first, torch.distributions.Distribution):
            raise ValueError(f"{path} is a distribution, which cannot be joined: return its parameters instead.")
        if geometric.is_batch(first):
            return geometric.concatenate(pytree.map_tensors(lambda t: t.to(self.target.device), list(parts)))
        if self._one_entry_per_row(parts):
            rows = [row for part in parts for row in part]
            return pytree.map_tensors(lambda t: t.to(self.target.device), type(first)(rows))
        opened = [pytree.children(part) for part in parts]
        if any(each.keys() != opened[0].keys() for each in opened):
            if not pytree.tensors(list(parts)):
                return list(parts)
            keys = [list(each) for each in opened]
            raise ValueError(f"The replicas returned different entries in {path}: {keys}. Return the same from each.")
        if not opened[0]:
            return first if all(_same(first, part) for part in parts) else list(parts)
        joined = {
            key: self.join([each[key] for each in opened], _axes_of(axes, key), pytree.child_path(path, first, key))
            for key in opened[0]
        }
        return pytree.rebuild(first, joined)

    def _one_entry_per_row(self, parts: Sequence[Any]) -> bool:
        if any(type(part) is not list for part in parts) or [len(part) for part in parts] != self.shares:
            return False
        if len(set(self.shares)) > 1:
            return True
        # Under an even split, a list of losses or of per-layer tensors can be as long as a share by chance.
        if any(isinstance(entry, Tensor) and not entry.dim() for entry in parts[0]):
            return False
        axis, share = self.dim, self.shares[0]
        with_rows = [[-t.dim() <= axis < t.dim() and t.size(axis) == share for t in pytree.tensors(p)] for p in parts]
        if not any(map(all, zip(*with_rows, strict=False))):
            return True
        # An image may have as many boxes or channels as a share has images. Feature maps have an axis more than it.
        ranks = {t.dim() for t in pytree.tensors(sample_lists(self.batch, sum(self.shares)))}
        return bool(ranks) and (isinstance(parts[0][0], Mapping) or pytree.tensors(parts[0])[0].dim() <= max(ranks))

    def _tensor(self, parts: Sequence[Tensor], axis: int | None, path: str) -> Tensor:
        shapes = [tuple(part.shape) for part in parts]
        if all(shape == () for shape in shapes) or (set(shapes) == {(1,)} and set(self.shares) != {1}):
            values = gather([part.reshape(1) for part in parts], self.streams, self.target)
            return PerReplica.of(values, self.shares) if len(set(self.shares)) > 1 else values
        rank = len(shapes[0])
        if all(len(shape) == rank for shape in shapes):
            dim = self._batch_axis(shapes, path) if axis is None else axis
            if not -rank <= dim < rank:
                raise ValueError(f"{path} has shapes {shapes}, with no axis {dim}: give its batch axis in output_dim.")
            dim %= rank
            if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) == 1:
                return gather(parts, self.streams, self.target, dim)
        raise ValueError(
            f"{path} has shapes {shapes} for shares {self.shares}, which differ beyond the batch axis. Pad to one "
            "length in every replica (total_length= in pad_packed_sequence), keep the batch axis (squeeze() drops "
            "it for one row), or give the batch axis in output_dim."
        )

    def _batch_axis(self, shapes: list[tuple[int, ...]], path: str) -> int:
        rank = len(shapes[0])
        columns = [[shape[axis] for shape in shapes] for axis in range(rank)]
        has_dim = -rank <= self.dim < rank
        if has_dim and (columns[self.dim] == self.shares or len(set(columns[self.dim])) > 1):
            return self.dim
        matching = [axis for axis in range(rank) if columns[axis] == self.shares]
        if len(shapes) == 1 or all(0 in shape for shape in shapes):  # any axis gives the same
            return self.dim if has_dim else 0
        if matching and has_dim and (holds_graphs(self.batch) or sample_lists(self.batch, sum(self.shares))):
            return self.dim  # a row per node or per box
        # With equal shares, rows flattened into the usual axis look like a match on another one.
        if matching and has_dim and len(set(self.shares)) == 1 and shapes[0][self.dim] % self.shares[0] == 0:
            warnings.warn(
                f"{path} could have its rows on axis {self.dim} or {matching[0]}. It is joined on axis {self.dim}, "
                "as DataParallel would: give its batch axis in output_dim.",
                stacklevel=2,
            )
            return self.dim
        # Without the usual axis, joining flattened rows on another would put them out of order: the caller refuses.
        return matching[0] if len(matching) == 1 else self.dim


def _axes_of(axes: Any, key: Any) -> Any:
    if isinstance(axes, Mapping):
        return axes.get(key)
    if isinstance(axes, Sequence):
        return axes[key] if isinstance(key, int) and key < len(axes) else None
    return axes
