"""The passes of a `WholeBatchLoss` in one rank of `fsdp`.

No weight stays gathered between `forward`, `loss` and the backward pass, also where activations are held. So the ranks
can compare their models in between, and rank 0 has room for the loss.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch

from balanced.memory.oom_retry import OtherRankOutOfMemoryError
from balanced.strategies.ddp.sync_batchnorm import RankSync
from balanced.strategies.fsdp.coordinator import Coordinator, LostStepError
from balanced.strategies.fsdp.units import Units
from balanced.strategies.rank_passes import RankPasses
from balanced.whole_batch.features import Features
from balanced.whole_batch.loss import KeepingOutputs, WholeBatchLoss

T = TypeVar("T")


def _with_weights(task: WholeBatchLoss, units: Units) -> WholeBatchLoss:
    """`loss` gathers only the weights that it reads: most read none but a temperature, which every rank has."""

    def call(function: Callable[..., T], gather: bool, *args: Any) -> T:
        return units.run(partial(function, *args), gather)

    wrapped = WholeBatchLoss(partial(call, task.forward, True), partial(call, task.loss, False))
    return KeepingOutputs(wrapped, partial(call, task.outputs, True)) if isinstance(task, KeepingOutputs) else wrapped


class ShardedPasses(RankPasses):
    """Every rank serves the others' gathers and sums in each pass, rank 0's loss included."""

    def __init__(self, units: Units, coordinator: Coordinator, task: WholeBatchLoss, *args: Any) -> None:
        super().__init__(_with_weights(task, units), *args)
        self._units, self._coordinator = units, coordinator
        self._held: list[Features] = []

    def forward(self) -> list[Features]:
        self._held = super().forward()
        return self._held

    def _autocast(self) -> AbstractContextManager[Any]:
        return self._rank.setup.update.autocast(self._rank.stream.device, cache=False)  # it would keep each block

    def _join(self) -> None:
        if self._coordinator.join(isinstance(self._failure, torch.OutOfMemoryError)):
            self._failure = self._failure or OtherRankOutOfMemoryError()

    def _outlives(self, error: BaseException) -> bool:
        return super()._outlives(error) and not isinstance(error, LostStepError)

    def _pass(self, part: str, run: Callable[[], T], shares: Sequence[int], rank_sync: RankSync | None) -> T:
        try:
            with self._units.lending(part):
                return super()._pass(part, run, shares, rank_sync)
        except (Exception, SystemExit) as error:
            if self._outlives(error):
                self._held.clear()  # the features of one pass hold its activations, and through them the old units
                self._units.rebuild_after(error, self._rank.setup.recover)
            raise
