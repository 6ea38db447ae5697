"""`ddp`: DistributedDataParallel, a process per device, with shares that may be uneven or empty."""

import traceback
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balanced.base_strategy import Setup
from balanced.core.batch import cut
from balanced.core.metrics import Sums, score, total
from balanced.core.split import Splitter, spans
from balanced.memory.oom_retry import OtherRankOutOfMemoryError
from balanced.optim.update import separate_gradients
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.functional import sync_per_replica
from balanced.replication.sync_batchnorm.layers import BatchNormOverride, PassMoments
from balanced.strategies.ddp.reducer import Reducer
from balanced.strategies.ddp.sync_batchnorm import RankSync
from balanced.strategies.ddp.whole_batch import ReducingPasses
from balanced.strategies.ddp.zero import sharded
from balanced.strategies.rank_strategy import Passes, RankStrategy
from balanced.utils import pytree
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import seed_gpu, seed_host


class DdpStrategy(RankStrategy):
    """One rank of `ddp`. The ranks agree on whether any ran out of memory, and then all retry the step."""

    def __init__(self, setup: Setup) -> None:
        self._reducer = Reducer(setup.module.to(setup.devices[setup.world.rank]), setup.world.size)
        super().__init__(setup)
        if setup.shard_optimizer:
            self.optimizer, self._quick = sharded(self.optimizer, self._world), None
        # An optimizer of the user's may add noise, which must be the same on every rank.
        may_draw = not type(self.optimizer).__module__.startswith(("torch.optim", "balanced."))
        self._draw_alike = may_draw and self._world.size > 1 and not self._closure
        self._usage: Any = None  # this rank's used weights and BatchNorm calls in the last step
        self._usage_by_rank: list[Any] = []

    def evaluate(self, batch: Any, size: int) -> Sums | None:
        def attempt(splitter: Splitter) -> Sums | None:
            if self._schedule:
                passes = partial(ReducingPasses, self._reducer)
                return self._whole_batch(passes, batch, size, splitter, training=False)[0]
            rank_sync = self._rank_sync()
            sums, _, failure = self._passes(batch, size, splitter, rank_sync)
            if self._world.agree([failure is not None])[0] if rank_sync else failure:
                raise failure or OtherRankOutOfMemoryError()
            return sums

        self._coherence.audit()
        with torch.no_grad(), evaluating(self._modules):
            return self.recovery.run(attempt, lambda: None, size, training=False)

    def follow_edits(self, task_changed: bool = False) -> None:
        if not self._reducer.covers(self._weights):
            self._reducer.close()
            self._reducer, self._usage = Reducer(self.module, self._world.size), None
        super().follow_edits()

    def close(self) -> None:
        self._reducer.close()

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        self._reducer.begin()
        return super()._gradient(batch, size)

    def _passes(
        self, batch: Any, size: int, splitter: Splitter, rank_sync: RankSync | None
    ) -> tuple[Sums | None, list[PassMoments], Exception | None]:
        """This rank's micro-batches. Out of memory is returned, not raised: the others still need this rank."""
        micro_shares = splitter.micro_batches(size)
        own = [shares[self._world.rank] for shares in micro_shares]
        last = max((i for i, rows in enumerate(own) if rows), default=None)
        parts, moments, failure = [], [PassMoments()] * len(micro_shares), None
        for i, (shares, rows) in enumerate(zip(micro_shares, spans(own), strict=True)):
            if own[i] and failure is None:
                sync = sync_per_replica(rank_sync.exchange) if rank_sync else None
                norms = BatchNormOverride(self._layers if self._world.size > 1 else [], sync, shares)
                try:
                    # Gradients that wait for an idle rank, which waits in BatchNorm, could deadlock NCCL.
                    parts.append(self._pass(cut(batch, rows, sum(own)), norms, reduce=i == last and not rank_sync))
                    moments[i] = norms.take_moments()
                except torch.OutOfMemoryError as error:
                    if not self.recovery.enabled:
                        raise
                    traceback.clear_frames(error.__traceback__)
                    failure = error
            if rank_sync:
                rank_sync.join()
        return total(parts) if parts else None, moments, failure

    def _pass(self, shard: Any, norms: BatchNormOverride, reduce: bool) -> Sums:
        stream, update = self.streams[0], self.setup.update

        def forward() -> tuple[Tensor, Sums]:
            with update.autocast(stream.device):
                return score(self.setup.loss_fn(self.module, pytree.map_tensors(stream.load, shard)))

        with norms.installed(), torch.autograd.set_multithreading_enabled(False):
            loss, sums = self._reducer.forward(forward) if reduce and torch.is_grad_enabled() else forward()
            update.backward(loss)
        if not reduce:
            separate_gradients(self._weights)
        return sums

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        if self._schedule:
            passes = partial(ReducingPasses, self._reducer)
            sums, moments, failure = self._whole_batch(passes, batch, size, splitter, training=True)
        else:
            sums, moments, failure = self._passes(batch, size, splitter, self._rank_sync())
        self._reducer.complete(failed=failure is not None)
        # The ranks exchange their usage only when one of them differs from the last step.
        usage = self._reducer.used(), [each.calls for each in moments]
        failed, changed, wrote = self._world.agree([failure is not None, usage != self._usage, self._coherence.wrote()])
        if failed:
            raise failure or OtherRankOutOfMemoryError()
        if changed:
            self._usage, self._usage_by_rank = usage, self._world.gather(usage)
        self._reconcile(wrote, splitter.shares(size), splitter.accumulate)
        return sums, moments

    def _finish(self, passes: Passes) -> tuple[Sums, bool]:
        stream, ranks = self.streams[0], self._world.size
        self._reducer.drop_unused([used for used, _ in self._usage_by_rank])
        whole = self._add_up(passes, [calls for _, calls in self._usage_by_rank])
        if self._draw_alike:
            seed_host(self._world.shared_seed)
            if stream.device.type == "cuda":
                seed_gpu(stream.device, self._world.shared_seed)
        heartbeat.waiting = ranks > 1  # from here on, whatever blocks is waiting for a collective
        return whole, self._average_grads(whole.count, ranks)

    def _drop_grads(self) -> None:
        self._reducer.begin()
