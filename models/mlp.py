"""A multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn


class MLP(nn.Sequential):
    """A classifier of samples of any `shape`, which it flattens."""

    graph_safe = True

    def __init__(self, shape: Sequence[int], classes: int, width: int = 128, layers: int = 2, dropout: float = 0.0):
        sizes = [math.prod(shape), *[width] * layers]
        hidden = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout))]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(sizes[-1], classes))
