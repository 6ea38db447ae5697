"""Two convolutions with BatchNorm, and a classifier."""

from collections.abc import Sequence

from torch import nn


class CNN(nn.Sequential):
    """A small classifier of images of `shape`, [channels, height, width]."""

    graph_safe = True

    def __init__(self, shape: Sequence[int], classes: int, width: int = 16, hidden: int = 128, dropout: float = 0.0):
        if len(shape) != 3 or min(shape[1:]) < 4:
            raise ValueError(f"the CNN takes images [channels, height, width] of 4 by 4 or more, not {list(shape)}")
        channels, rows, columns = shape
        super().__init__(
            *_stage(channels, width),
            *_stage(width, 2 * width),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(2 * width * (rows // 4) * (columns // 4), hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, classes),
        )


def _stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
