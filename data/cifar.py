"""CIFAR-10, from its binary or its Python version."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.utils.errors import one_of

from .pixels import Pixels
from .settings import check_part, existing

MAX_BYTES = 64 * 2**20  # a real batch file has 30 MiB
_CLASSES, _SIDE, _SHIFT = 10, 32, 4
_PIXELS = 3 * _SIDE * _SIDE
_WANTED = (
    "the folder into which you unpacked the binary or the Python version from "
    "https://www.cs.toronto.edu/~kriz/cifar.html"
)


def cifar10(part: str, root: str | None = None, augment: bool = True) -> Pixels:
    """The `train` or `val` part of CIFAR-10. `augment` shifts and mirrors training images."""
    check_part(part)
    one_of("data.augment", augment, (True, False))
    folder = existing("data.root", root, _WANTED)
    folders = folder, folder / "cifar-10-batches-bin", folder / "cifar-10-batches-py"
    batches = []
    for name in [f"data_batch_{i}" for i in range(1, 6)] if part == "train" else ["test_batch"]:
        candidates = (each / f"{name}{suffix}" for each in folders for suffix in (".bin", ""))
        if (file := next(filter(Path.is_file, candidates), None)) is None:
            raise ValueError(f"data.root={root} has no {name} or {name}.bin: give {_WANTED}")
        batches.append(_read(file))
    images, labels = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*batches, strict=True))
    change = _shift_and_mirror if augment and part == "train" else None
    return Pixels(images.view(-1, 3, _SIDE, _SIDE), labels, _CLASSES, change)


def _read(path: Path) -> tuple[Any, Any]:
    """Pixels [images, 3072] and labels [images]."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES >> 20} MiB: check data.root")
    try:
        images, labels = _binary(path) if path.suffix == ".bin" else _pickled(path)
        if len(images) != len(labels) or not 0 <= labels.min() <= labels.max() < _CLASSES:
            raise ValueError("it does not have one label from 0 to 9 for each image")
    except (pickle.UnpicklingError, ValueError, EOFError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is not a whole CIFAR-10 batch ({error}): fetch it again") from None
    return images, labels


def _binary(path: Path) -> tuple[Any, Any]:
    rows = np.fromfile(path, np.uint8).reshape(-1, 1 + _PIXELS)
    return rows[:, 1:], rows[:, 0]


class _Inert:
    """Stands for NumPy's classes in a pickle, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    """A pickle can call whatever it names. This one imports nothing, so the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _pickled(path: Path) -> tuple[Any, Any]:
    with path.open("rb") as file:
        batch = _DataOnly(file, encoding="bytes").load()
    _, shape, _, by_columns, content = batch[b"data"].state
    images = np.frombuffer(content, np.uint8).reshape((shape[0], _PIXELS), order="F" if by_columns else "C")
    return np.ascontiguousarray(images), np.array(batch[b"labels"], np.int64)


def _shift_and_mirror(images: Tensor) -> Tensor:
    """The usual CIFAR augmentation, drawn for each image."""
    count = len(images)
    top, left = torch.randint(2 * _SHIFT + 1, (2, count))
    crops = F.pad(images, [_SHIFT] * 4).unfold(2, _SIDE, 1).unfold(3, _SIDE, 1)  # [image, colour, top, left, y, x]
    shifted = crops[torch.arange(count), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, shifted.flip(3), shifted)
