"""The passes of a `WholeBatchLoss` in one rank of `ddp`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from balanced.strategies.ddp.reducer import Reducer
from balanced.strategies.rank_passes import RankPasses


class ReducingPasses(RankPasses):
    """The last backward pass overlaps with the all-reduce."""

    def __init__(self, reducer: Reducer, *args: Any) -> None:
        super().__init__(*args)
        self._reducer = reducer

    def _backward(self, loss: Callable[[], Tensor], last: bool) -> None:
        # Gradients that wait for an idle rank, which waits in BatchNorm, could deadlock NCCL.
        if last and not self._rank.rank_sync:
            self._rank.setup.update.backward(self._reducer.forward(loss))
        else:
            super()._backward(loss, last)
