"""Samplers for `data.sampler`. They draw from torch's global generator, which a run seeds for each epoch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from balanced.utils.errors import whole_number

Field = str | int | None  # a key or a position in a sample


class ClassBalanced(Sampler[int]):
    """Draws with replacement, every class equally often. An epoch has as many samples as the dataset.

    The classes are `dataset.targets`, or else each sample's `field`: by default its label, labels or last entry.
    """

    def __init__(self, dataset: Any, field: Field = None) -> None:
        labels = _column(dataset, "targets", field, _label)
        if labels.ndim != 1 or labels.dtype.kind == "f":
            raise ValueError("it needs one class for each sample, as a whole number or a name: set data.sampler.field")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self._by_class, self._counts = torch.from_numpy(classes).argsort(stable=True), torch.from_numpy(counts)

    def __len__(self) -> int:
        return len(self._by_class)

    def __iter__(self) -> Iterator[int]:
        # A class, and then one of its samples: WeightedRandomSampler takes no more than 2**24 weights.
        classes = torch.randint(len(self._counts), (len(self),))
        starts = self._counts.cumsum(0) - self._counts
        return iter(
            self._by_class[starts[classes] + torch.randint(2**62, (len(self),)) % self._counts[classes]].tolist()
        )


class ByLength(Sampler[int]):
    """Gives every sample once, in batches of similar length, so that little is padding.

    It shuffles, sorts each `window` batches by length, and shuffles the batches. The lengths are `dataset.lengths`, or
    else those of each sample's `field`: by default its longest.
    """

    def __init__(self, dataset: Any, batch_size: int, window: int = 50, field: Field = None) -> None:
        self._batch_size = whole_number("data.sampler.batch_size", batch_size, 1)
        self._window = whole_number("data.sampler.window", window, 1) * batch_size
        self._lengths = torch.from_numpy(_column(dataset, "lengths", field, _length))
        if not self._lengths.any():
            raise ValueError("no sample has a length: set data.sampler.field, or give the dataset `lengths`")

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        shuffled, whole = torch.randperm(len(self)), len(self) - len(self) % self._batch_size
        windows = [each[self._lengths[each].argsort(stable=True)] for each in shuffled[:whole].split(self._window)]
        batches = torch.cat(windows).view(-1, self._batch_size)
        # The short batch stays last, or it would shift all that follow.
        return iter(batches[torch.randperm(len(batches))].flatten().tolist() + shuffled[whole:].tolist())


def _column(dataset: Any, attribute: str, field: Field, read: Callable[[Any, Field], Any]) -> Any:
    """An array with a value for each sample. Without the attribute, all samples are loaded."""
    if field is None and hasattr(dataset, attribute):
        if len(values := getattr(dataset, attribute)) != len(dataset):
            raise ValueError(f"the dataset has {len(values)} {attribute} for {len(dataset)} samples")
        return np.array(values.tolist() if isinstance(values, torch.Tensor) else values)
    return np.array([read(dataset[index], field) for index in range(len(dataset))])


def _field(sample: Any, field: str | int) -> Any:
    keys = list(sample) if isinstance(sample, Mapping) else range(len(sample)) if isinstance(sample, Sequence) else []
    if field not in keys:
        raise ValueError(f"a sample has no field {field!r}: set data.sampler.field to one of {list(keys)}")
    return sample[field]


def _label(sample: Any, field: Field) -> Any:
    if field is None:
        field = ("labels" if "labels" in sample else "label") if isinstance(sample, Mapping) else len(sample) - 1
    label = _field(sample, field)
    label = label.tolist() if hasattr(label, "tolist") else label
    return label if isinstance(label, int | str) else np.nan


def _length(value: Any, field: Field = None) -> int:
    """A list of numbers is a sequence of tokens. Any other list, a tuple or a dict holds a sample's fields."""
    value = value if field is None else _field(value, field)
    if isinstance(value, Mapping):
        return max(map(_length, value.values()), default=0)
    if isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], int | float)):
        return max(map(_length, value), default=0)
    return len(value) if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0 else 0
