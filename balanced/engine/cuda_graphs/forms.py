"""The form of a pass's input: all of it that a graph holds fixed."""

import enum
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from balanced.engine.cuda_graphs.snapshot import ATOMS
from balanced.utils import pytree


def form_of(value: Any) -> Hashable:
    """Its structure, its tensors' shapes and dtypes, and its plain values."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, PackedSequence):
        return tuple(value.batch_sizes.tolist()), *map(form_of, value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes()
    if parts := pytree.children(value):
        return type(value).__qualname__, tuple(parts), *map(form_of, parts.values())
    return repr(value)


def hidden_in(shard: Any) -> str | None:
    """What to say if `shard` holds an object whose contents its form may not show."""
    for leaf in pytree.leaves(shard):
        plain = type(leaf) in ATOMS or isinstance(leaf, Tensor | enum.Enum | np.generic | list | tuple | dict)
        if not (plain or (isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject)):
            return f"the batch holds a {type(leaf).__name__}, which is neither a tensor nor a plain value"
    return None
