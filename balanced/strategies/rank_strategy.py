"""What the strategies with a process per device have in common."""

import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.base_strategy import Setup, Strategy
from balanced.core.devices import caller_stream
from balanced.core.metrics import Sums
from balanced.core.split import Splitter
from balanced.replication.sync_batchnorm.layers import Call, PassMoments, norm_layers, uses_batch_statistics
from balanced.strategies.ddp.coherence import RankCoherence
from balanced.strategies.ddp.sync_batchnorm import RankSync, pool_statistics
from balanced.strategies.rank_passes import OtherRankError, Rank, RankPasses
from balanced.utils.heartbeat import heartbeat

Passes = tuple[Sums | None, list[PassMoments]]  # this rank's sums, and BatchNorm's moments in each micro-batch


class RankStrategy(Strategy):
    """One rank of a run. It keeps BatchNorm, and whatever the forward pass writes, alike on all ranks."""

    def __init__(self, setup: Setup, sharded: Collection[Tensor] = ()) -> None:
        """The module is on this rank's device already. Its `sharded` weights are meant to differ between ranks."""
        self._world = world = setup.world
        super().__init__(setup, [caller_stream(0, setup.devices[world.rank])])
        self._layers = norm_layers(self._modules, setup.batchnorm)
        self._coherence = RankCoherence(self.module, setup.loss_fn, self.streams[0], world, setup.batchnorm, sharded)

    def train(self, batch: Any, size: int) -> Sums | None:
        """Returns this rank's sums only, as the trainer adds up the ranks."""
        self._own_sums: list[Sums | None] = []  # one for each call of the optimizer's closure
        self._loaded_by = self.recovery.training  # a retry within the step does not change this rank's rows
        super().train(batch, size)
        return self._own_sums[0]

    def follow_edits(self, task_changed: bool = False) -> None:
        super().follow_edits()
        self._layers = norm_layers(self._modules, self.setup.batchnorm)
        self._coherence.follow_rank0()

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        self._coherence.begin_step(self.recovery.training.shares(size)[self._world.rank])
        return super()._gradient(batch, size)

    def _rank_sync(self) -> RankSync | None:
        wanted = self.setup.batchnorm == "sync" and self._world.size > 1 and uses_batch_statistics(self._layers)
        return RankSync(self._layers, self.streams[0].device) if wanted else None

    def _whole_batch(
        self, make_passes: Callable[..., RankPasses], batch: Any, size: int, splitter: Splitter, training: bool
    ) -> tuple[Sums | None, list[PassMoments], Exception | None]:
        """The passes of a `WholeBatchLoss`. Out of memory is returned in training; in evaluation all ranks raise it."""
        assert self._schedule is not None
        loaded = (self._loaded_by if training else self.setup.splitter).for_batch(size).micro_batches(size)
        rank = Rank(self.setup, self.streams[0], loaded, self._layers, self._rank_sync(), self._coherence, self._backup)
        passes = make_passes(self._schedule.task, rank, batch, splitter.micro_batches(size), training)
        try:
            self._schedule.run(passes)
        except OtherRankError:
            return None, [], None
        except torch.OutOfMemoryError as error:
            if not (training and self.recovery.enabled):
                raise
            traceback.clear_frames(error.__traceback__)
            return None, [], error
        return passes.sums, passes.moments, None

    def _reconcile(self, any_wrote: bool, shares: Sequence[int], accumulate: int) -> None:
        passes = [min(share, accumulate) for share in shares]
        self._coherence.reconcile(any_wrote, max(passes), passes.index(max(passes)))

    def _add_up(self, passes: Passes, calls_by_rank: Sequence[Sequence[Sequence[Call]]]) -> Sums:
        """The loss and the count of the whole batch. It also updates BatchNorm's running statistics."""
        (sums, moments), device = passes, self.streams[0].device
        self._own_sums.append(sums)
        whole = torch.zeros(2, dtype=torch.float64, device=device) if sums is None else sums.values[:2].clone()
        if self._world.size > 1:
            with heartbeat.wait():
                dist.all_reduce(whole)
                pool_statistics(self._layers, moments, calls_by_rank)
        return Sums(("loss", "count"), whole)
