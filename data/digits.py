"""The UCI handwritten digits. README.md in this folder has the credit and licence."""

import gzip
from importlib import resources

import torch
from torch.utils.data import TensorDataset

from .settings import check_part


class Digits(TensorDataset):
    """Every fifth image is in `val` (360), the others in `train` (1,437)."""

    classes = 10

    def __init__(self, part: str) -> None:
        check_part(part)
        lines = gzip.decompress((resources.files(__package__) / "digits.csv.gz").read_bytes()).split()
        rows = torch.tensor([[int(cell) for cell in line.split(b",")] for line in lines])
        rows = rows[(torch.arange(len(rows)) % 5 == 0) == (part == "val")]
        super().__init__(rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64])
