"""The passes of a `WholeBatchLoss` in one rank. Rank 0 gathers the features and scatters their gradients."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.base_strategy import Setup
from balanced.core.batch import cut
from balanced.core.devices import DeviceStream
from balanced.core.metrics import Sums, score
from balanced.core.split import spans
from balanced.memory.oom_retry import BufferBackup, OtherRankOutOfMemoryError
from balanced.optim.update import separate_gradients
from balanced.replication.sync_batchnorm.functional import sync_per_replica
from balanced.replication.sync_batchnorm.layers import BatchNormOverride, PassMoments
from balanced.strategies.ddp.coherence import RankCoherence
from balanced.strategies.ddp.sync_batchnorm import RankSync
from balanced.utils import pytree
from balanced.utils.heartbeat import heartbeat
from balanced.utils.torch_internals import BatchNorm
from balanced.whole_batch.features import Column, FeatureGrads, Features, GatheredLoss, common_columns
from balanced.whole_batch.loss import WholeBatchLoss
from balanced.whole_batch.schedule import BatchPasses, Surrogate

T = TypeVar("T")


class OtherRankError(Exception):
    """Another rank failed in evaluation, and will report why."""


@dataclass(frozen=True)
class Rank:
    """The parts of a rank's strategy that its passes use."""

    setup: Setup
    stream: DeviceStream
    loaded: Sequence[Sequence[int]]  # the micro-batches by which the ranks got their rows: the order, also in a retry
    layers: Sequence[BatchNorm]
    rank_sync: RankSync | None
    coherence: RankCoherence
    backup: BufferBackup


class _Form(NamedTuple):
    """What the other ranks must know of a shard's features."""

    columns: Sequence[Column]
    dtypes: list[torch.dtype]
    layout: Any  # None if rank 0 has one of its own


class RankPasses(BatchPasses):
    """A rank that fails goes on to the next agreement, where all ranks learn of it and end the attempt."""

    def __init__(
        self, task: WholeBatchLoss, rank: Rank, batch: Any, micro_batches: Sequence[Sequence[int]], training: bool
    ) -> None:
        super().__init__(task, micro_batches, training)
        self._rank, self._world = rank, rank.setup.world
        self._shares = [sum(column) for column in zip(*micro_batches, strict=True)]
        own = [shares[self._world.rank] for shares in micro_batches if shares[self._world.rank]]
        self._shards = [(cut(batch, span, sum(own)), rows) for span, rows in zip(spans(own), own, strict=True)]
        self._forms: list[_Form] = []
        self._failure: BaseException | None = None
        self.sums: Sums | None = None
        self.moments: list[PassMoments] = []
        self._of_loss: list[PassMoments] = []  # they follow those of a second pass, as on one device

    def forward(self) -> list[Features]:
        self._watch(self._shares[self._world.rank])
        shards = self._micro_batches("forward", self._features)
        own = [_Form(x.columns, [t.dtype for t in x.tensors], None if self._shares[0] else x.layout) for x in shards]
        forms = self._agree(own, min(max(self._shares), len(self.micro_batches)))
        self._forms = [form for rank in forms for form in rank]
        return shards

    def rewind(self) -> None:
        self._of_loss, self.moments = self.moments[-1:], []
        self._rank.backup.restore()

    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        world, columns = self._world, common_columns([form.columns for form in self._forms])
        self._watch(0 if world.rank else self.size)
        self.moments.append(PassMoments())
        if world.size == 1:
            return self._loss(shards)
        buffers = self._guarded(partial(self._pack, shards, columns)) or []
        if self._world.agree([self._failure is not None])[0]:
            self._agree(None, 1)
        for buffer in buffers:
            with heartbeat.wait():
                dist.gather(_bytes(buffer[0]), None if world.rank else list(map(_bytes, buffer)), 0)
        layout = shards[0].layout if shards else self._forms[0].layout
        used = None if world.rank else self._guarded(partial(self._loss_of_ranks, buffers, columns, layout))
        self._join()
        used = self._agree(used, 1)[0]
        if not self.training:
            sums = self.sums or Sums(("loss", "count"), torch.zeros(2, device=self._rank.stream.device).double())
            self.sums = replace(sums, outputs=tuple(each for shard in shards for each in shard.outputs))
            return []
        assert used is not None
        rows, grads = [shard.rows for shard in shards], list[Sequence[Tensor | None]]()
        for buffer, has_gradient in zip(buffers, used, strict=True):
            if has_gradient:
                with heartbeat.wait():
                    dist.scatter(_bytes(buffer[0]), None if world.rank else list(map(_bytes, buffer)), 0)
            grads.append([buffer[0][span] if has_gradient else None for span in spans(rows)])
        return list(zip(*grads, strict=True))

    def backward(self, surrogate: Surrogate) -> None:
        def run(index: int) -> None:
            def loss() -> Tensor:
                with self._autocast():
                    return surrogate(index, partial(self._features, index))

            self._backward(loss, last=index == len(self._shards) - 1)

        self._watch(self._shares[self._world.rank])
        self._micro_batches("backward", run)
        self.moments += self._of_loss
        if self._failure:
            raise self._take_failure()

    def _autocast(self) -> AbstractContextManager[Any]:
        return self._rank.setup.update.autocast(self._rank.stream.device)

    def _backward(self, loss: Callable[[], Tensor], last: bool) -> None:
        """A shard's backward pass. After the `last` one this rank's gradients are complete."""
        self._rank.setup.update.backward(loss())
        separate_gradients(self._rank.setup.module.parameters())

    def _join(self) -> None:
        """Take part in the collectives of the other ranks' passes until those have ended."""

    def _outlives(self, error: BaseException) -> bool:
        """Whether this rank goes on after `error`: for a retry or, in evaluation, to save before the end."""
        return not self.training or (isinstance(error, torch.OutOfMemoryError) and self._rank.setup.recover)

    def _features(self, index: int) -> Features:
        (shard, rows), setup, stream = self._shards[index], self._rank.setup, self._rank.stream
        with self._autocast():
            return self.features(setup.module, pytree.map_tensors(stream.load, shard), rows, stream)

    def _micro_batches(self, part: str, run: Callable[[int], T]) -> list[T]:
        """`run` the index of each of this rank's shards, until one fails. All ranks take part in BatchNorm's sums."""
        rank_sync, results = self._rank.rank_sync, list[Any]()
        for shares in self.micro_batches:
            self.moments.append(PassMoments())
            if shares[self._world.rank] and not self._failure:
                results.append(self._guarded(partial(self._pass, part, partial(run, len(results)), shares, rank_sync)))
            self._join()
            if rank_sync:
                rank_sync.join()
        return [] if self._failure else results

    def _pass(self, part: str, run: Callable[[], T], shares: Sequence[int], rank_sync: RankSync | None) -> T:
        """One call of the `part` that is named "forward", "loss" or "backward"."""
        sync = sync_per_replica(rank_sync.exchange) if rank_sync else None
        norms = BatchNormOverride(self._rank.layers if self._world.size > 1 else [], sync, shares)
        with norms.installed(), torch.autograd.set_multithreading_enabled(False):
            result = run()
        self.moments[-1] = norms.take_moments()
        return result

    def _loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        setup, stream = self._rank.setup, self._rank.stream
        gathered = GatheredLoss(self.task.loss, shards, stream)

        def run() -> Sums:
            with self._autocast():
                loss, sums = score(gathered(setup.module))
            setup.update.backward(loss)
            return replace(sums, outputs=gathered.outputs)

        self.sums = self._pass("loss", run, [self.size], None)
        separate_gradients(setup.module.parameters())
        return gathered.gradients()

    @torch.no_grad()
    def _pack(self, shards: Sequence[Features], columns: Sequence[Column]) -> list[list[Tensor]]:
        """For each column, this rank's rows, and on rank 0 a place for those of each other rank.

        All are padded to the largest share, as the collectives need parts of one size.
        """
        ranks, device, buffers = 1 if self._world.rank else self._world.size, self._rank.stream.device, []
        for i, column in enumerate(columns):
            dtype = reduce(torch.promote_types, {form.dtypes[i] for form in self._forms})
            shape = max(self._shares), *column.row_shape
            buffers.append([torch.zeros(shape, dtype=dtype, device=device) for _ in range(ranks)])
            for shard, span in zip(shards, spans([shard.rows for shard in shards]), strict=True):
                buffers[-1][0][span] = shard.tensors[i]
        return buffers

    def _loss_of_ranks(self, buffers: list[list[Tensor]], columns: Sequence[Column], layout: Any) -> list[bool]:
        """Take the loss, and overwrite the features in `buffers` with their gradients. Says which columns have one."""
        by_rank = [spans(column) for column in zip(*self._rank.loaded, strict=True)]
        places = [(r, s) for micro in zip(*by_rank, strict=True) for r, s in enumerate(micro) if s.stop > s.start]
        shards = [Features(layout, columns, [each[r][s] for each in buffers], self._rank.stream) for r, s in places]
        grads = self._loss(shards)
        for shard, own in zip(shards, grads, strict=True):
            for tensor, grad in zip(shard.tensors, own, strict=True):
                if grad is not None:
                    tensor.copy_(grad)
        return [grad is not None for grad in grads[0]]

    def _watch(self, rows: int) -> None:
        if self.training:
            self._rank.coherence.watch(rows)

    def _guarded(self, run: Callable[[], T]) -> T | None:
        """`run`, or None after a failure that this rank outlives: the others still need it."""
        try:
            return run()
        except (Exception, SystemExit) as error:
            if not self._outlives(error):
                raise
            if isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)
            self._failure = error
            return None

    def _take_failure(self) -> BaseException:
        failure, self._failure = self._failure, None
        return failure or OtherRankOutOfMemoryError()

    def _agree(self, value: T, passes: int) -> list[T]:
        """Every rank's `value`, unless any has failed. It copies what the last `passes` wrote to all ranks."""
        coherence, failure = self._rank.coherence, self._failure
        wrote, fatal = self.training and coherence.wrote(), not isinstance(failure, torch.OutOfMemoryError | None)
        values, failed, fatals, writers = zip(*self._world.gather((value, bool(failure), fatal, wrote)), strict=True)
        if any(fatals) and not fatal:
            raise OtherRankError
        if any(failed):
            raise self._take_failure()
        if self.training:
            coherence.copy_writes(any(writers), passes)
        return list(values)


def _bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory: not every backend takes every dtype."""
    return tensor.view(-1).view(torch.uint8)
