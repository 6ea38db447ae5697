"""The bytes in use at every op of a pass."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from balanced.memory.tracker import MemoryTracker
from balanced.utils import torch_internals

Line = tuple[float, float]  # bytes, and bytes per row


class Timeline(MemoryTracker):
    """Each device's bytes at every op. With `gpu`, an op's own scratch memory is taken from the allocator."""

    def __init__(
        self, devices: Sequence[torch.device], gpu: torch.device | None, weights: Collection[torch.Size] = ()
    ) -> None:
        """Gradients of the shapes in `weights` count as summed in place, as they are where no dispatch mode watches."""
        super().__init__(devices)
        self._gpu, self._weights = gpu, weights
        self._seen: Counter[Any] = Counter()
        self.points: dict[Any, list[tuple[int, int]]] = {}  # by op, for two devices: tensors and scratch
        self.bias_sums: dict[Any, tuple[int, int]] = {}  # by op, on the second device: terms and columns
        self.allocated = 0
        self.unseen = 0  # bytes on the first device that a real pass would hold, and this one does not

    def mark(self, moment: Any, more: int) -> None:
        """Record a moment at which a real pass would hold `more`."""
        self._seen[moment] += 1
        self.points[moment, self._seen[moment]] = [(self.live[0] + self.unseen + more, 0), (0, 0)]

    def _sums_gradients(self, total: Tensor, more: Any) -> bool:
        """As for a tied weight."""
        alike = isinstance(more, Tensor) and total.shape == more.shape and total.shape in self._weights
        return alike and torch_internals.in_backward() and torch_internals.alone_in_memory(total)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        if self._gpu is not None:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        before = self.live.total()
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.add.Tensor and self._sums_gradients(*args[:2]):
            self.release(args[0])
        stream = self.charge(func, args, result)
        self.allocated += max(0, self.live.total() - before)
        scratch = [0, 0]
        if self._gpu is not None:
            asked = torch.cuda.memory_stats_as_nested_dict(self._gpu)["requested_bytes"]["all"]
            scratch[min(stream, 1)] = asked["peak"] - asked["current"]
        self._seen[func] += 1
        self.points[func, self._seen[func]] = [(self.live[0] + self.unseen, scratch[0]), (self.live[1], scratch[1])]
        if stream and func is torch.ops.aten.sum.dim_IntList and args[1] == list(range(args[0].dim() - 1)):
            self.bias_sums[func, self._seen[func]] = math.prod(args[0].shape[:-1]), result.numel()
        return result


def bias_scratch(terms: float, columns: int, rows: int, threads: int) -> Line:
    """The buffer of CUDA's sum down `columns`, with `terms` for each row, near `rows` on a card of `threads`.

    Passes of a few rows never see it: torch starts to share a column between blocks only at a thousand terms or more.
    This follows setReduceConfig in ATen's Reduce.cuh.
    """
    vector = math.gcd(columns, 4)
    per_row, most = terms * columns * vector**2 / 2, 8 * threads * vector**3
    if terms * rows * vector < 4096 or 16 * columns > threads * vector**2:
        return 0, 0
    return (0, per_row) if per_row * rows < most else (most, 0)
