"""The memory of a `WholeBatchLoss`'s `loss`, which grows faster than the batch, whatever the micro-batches."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_FIRST_ROWS = 512


@dataclass(frozen=True)
class LossCost:
    """What a `WholeBatchLoss` takes beyond the passes of its `forward`, in bytes."""

    features: float  # of one row
    grads: int  # of the weights that only `loss` uses
    per_row: float
    per_pair: float  # of rows, as in a matrix of similarities
    gathered: int = 0  # of sharded weights

    def peak(self, batch: int) -> float:
        """On device 0, while it takes the loss of a batch."""
        return self.grads + self.gathered + (self.per_row + self.per_pair * batch) * batch


def fit_growth(peak: Callable[[int], float], batch: int, room: float) -> tuple[float, float]:
    """Bytes per row and per pair of rows, from the `peak` of ever more rows: up to `batch`, or as many as fit `room`.

    A loss may work in chunks from some size on, so a few rows would not show what the batch takes.
    """
    rows = min(batch, _FIRST_ROWS)
    points = [(rows, peak(rows))]
    if rows > 1:
        with suppress(Exception):  # the loss may need its whole batch, as for the hardest k negatives
            points.insert(0, (rows // 2, peak(rows // 2)))
    while True:
        (few, small), (many, large) = points[max(len(points) - 2, 0)], points[-1]
        per_pair = (large / many - small / few) / (many - few) if many > few else large / many**2
        per_pair = min(max(per_pair, 0), large / many**2)
        per_row, rows = large / many - per_pair * many, min(2 * many, batch)
        if many == batch or (per_row + per_pair * rows) * rows > room:
            return per_row, per_pair
        points.append((rows, peak(rows)))
