"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from .pixels import Pixels
from .settings import check_part, existing

MAX_BYTES = 2**30
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_CLASSES = 10
_FETCH = "python -c \"import torchvision; torchvision.datasets.{}('FOLDER', download=True)\""


def mnist(part: str, root: str | None = None) -> Pixels:
    """The `train` or `val` part of MNIST."""
    return _load(part, root, "MNIST", f"To fetch them, run {_FETCH.format('MNIST')}")


def fashion_mnist(part: str, root: str | None = None) -> Pixels:
    """The `train` or `val` part of Fashion-MNIST. `root` defaults to the folder of Debian's package."""
    how = (
        "On Debian and Ubuntu, apt install dataset-fashion-mnist needs no data.root. "
        "Elsewhere, take them from data/fashion in https://github.com/zalandoresearch/fashion-mnist"
    )
    return _load(part, DEBIAN_FASHION if root is None and DEBIAN_FASHION.is_dir() else root, "FashionMNIST", how)


def _load(part: str, root: str | Path | None, name: str, how: str) -> Pixels:
    check_part(part)
    wanted = f"the folder with {name}'s four IDX files, plain or gzipped. {how}"
    folder = existing("data.root", root, wanted)
    prefix = "train" if part == "train" else "t10k"
    files = []
    for stem in f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte":
        if (file := _find(folder, name, stem)) is None:
            raise ValueError(f"data.root={root} has no {stem}: give {wanted}")
        files.append(file)
    images, labels = _read(files[0], axes=3), _read(files[1], axes=1)
    if len(images) != len(labels):
        raise ValueError(
            f"{files[0]} has {len(images)} images, but {files[1]} has {len(labels)} labels: fetch both again"
        )
    if (largest := int(labels.max())) >= _CLASSES:
        raise ValueError(f"{files[1]} holds the label {largest}, but {name}'s are 0 to 9: check data.root")
    return Pixels(images.unsqueeze(1), labels, _CLASSES)


def _find(root: Path, name: str, stem: str) -> Path | None:
    """torchvision keeps the files in NAME/raw. Some unpackers write `.idx3`, or make a folder for each file."""
    folders = root, root / name / "raw", root / "raw", root / stem
    names = stem, stem.replace("-idx", ".idx"), f"{stem}.gz"
    return next((folder / each for folder in folders for each in names if (folder / each).is_file()), None)


def _read(path: Path, axes: int) -> Tensor:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"  # not by its name: browsers unpack a file and leave the .gz
    try:
        with gzip.open(path) if packed else path.open("rb") as stream:
            header = stream.read(4 + 4 * axes)
            if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
                raise ValueError(f"{path} is not an IDX file of bytes (it starts with {header!r}): fetch it again")
            shape = struct.unpack(f">{axes}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise ValueError(
                    f"{path} declares {size:,} bytes, outside the limits of 1 byte to {MAX_BYTES >> 30} GiB: "
                    "check data.root"
                )
            body = stream.read(size + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}): fetch it again") from None
    if len(body) != size:
        raise ValueError(f"{path} does not hold the {size:,} bytes that it declares: fetch it again")
    return torch.frombuffer(bytearray(body), dtype=torch.uint8).view(shape)
