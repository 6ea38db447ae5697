"""A stream's samples, kept as pickles: each read gives a fresh copy, and a batch passes between processes whole."""

import io
import pickle
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}


class _Pickler(pickle.Pickler):
    """torch's own pickling is slow, and takes all the data behind a view."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        if value.is_cpu and value.dtype in _NUMPY_DTYPES:
            return torch.from_numpy, (value.detach().numpy().copy(),)
        return value.detach().clone().__reduce_ex__(4)


def pack(value: Any) -> bytes:
    """A value's pickle. It stays as it is if the stream reuses the value's memory."""
    _Pickler(file := io.BytesIO(), 4).dump(value)
    return file.getvalue()


class Packed:
    """Consecutive samples of a stream, indexed by their positions in its epoch."""

    def __init__(self, pickles: Sequence[bytes], start: int = 0) -> None:
        self.positions = range(start, start + len(pickles))
        self._offsets = list(accumulate(map(len, pickles), initial=0))
        # torch sends a tensor to another process through shared memory.
        self._data = torch.from_numpy(np.frombuffer(bytearray().join(pickles), np.uint8))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: int) -> Any:
        row = self.positions.index(int(position))
        return pickle.loads(self._data.numpy()[self._offsets[row] : self._offsets[row + 1]].data)


class Head(Packed):
    """A stream's first samples as an indexed dataset, with the stream's attributes, such as `classes`."""

    def __init__(self, pickles: Sequence[bytes], stream: Any) -> None:
        super().__init__(pickles)
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "stream":
            raise AttributeError(name)
        return getattr(self.stream, name)
