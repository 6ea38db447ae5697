"""`ddp`: DistributedDataParallel, a process per device, with shares that may be uneven or empty."""

import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.core.batch import cut
from balanced.core.devices import caller_stream
from balanced.core.metrics import Sums, score, total
from balanced.core.split import Splitter, spans
from balanced.memory.oom_retry import BufferBackup, OomRetry
from balanced.optim.fused_adam import QuickAdam
from balanced.optim.update import fuse, needs_closure, separate_gradients, take_step
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.functional import syncing_both_ways
from balanced.replication.sync_batchnorm.layers import (
    BatchNormOverride,
    PassMoments,
    norm_layers,
    uses_batch_statistics,
)
from balanced.strategies.base import Setup
from balanced.strategies.ddp.coherence import RankCoherence
from balanced.strategies.ddp.reducer import Reducer
from balanced.strategies.ddp.sync_batchnorm import RankSync, pool_statistics
from balanced.strategies.ddp.zero import sharded
from balanced.utils import pytree
from balanced.utils.heartbeat import heartbeat


class DdpStrategy:
    state_split = None

    def __init__(self, setup: Setup) -> None:
        self._setup, self._world = setup, setup.world
        device = setup.devices[self._world.rank]
        self.streams = [caller_stream(0, device)]
        self._module = setup.module.to(device)
        self._modules, self._weights = list(self._module.modules()), list(self._module.parameters())
        self._layers = norm_layers(self._modules, setup.batchnorm)
        self._reducer = Reducer(self._module, self._world.size)
        self.optimizer = setup.make_optimizer(self._weights)
        fuse(self.optimizer)
        self._closure = needs_closure(self.optimizer)
        if setup.shard_optimizer:
            self.optimizer = sharded(self.optimizer, self._world)
        self._quick = QuickAdam(self.optimizer) if setup.left_alone else None
        self.recovery = OomRetry(setup.splitter, [device], setup.recover, bool(self._layers))
        self._backup = BufferBackup(self._modules, setup.recover)
        self._coherence = RankCoherence(self._module, setup.loss_fn, self.streams[0], self._world, setup.batchnorm)
        self._habit: Any = None  # this rank's used weights and BatchNorm calls in the last step
        self._habits: list[Any] = []

    def train(self, batch: Any, size: int) -> Sums | None:
        """Returns this rank's sums only, as the loop adds up the ranks."""
        own: list[Sums | None] = []

        def gradient() -> tuple[Sums, bool]:
            self._reducer.begin()
            self._backup.save()
            self._coherence.begin_step(self.recovery.training.shares(size)[self._world.rank])
            sums, noted = self.recovery.run(lambda s: self._attempt(batch, size, s), self._undo, size, training=True)
            own.append(sums)
            return self._finish(sums, noted)

        try:
            take_step(self.optimizer, gradient, self._closure, self._quick)
        finally:
            self._reducer.begin()
        return own[0]

    def evaluate(self, batch: Any, size: int) -> Sums | None:
        def attempt(splitter: Splitter) -> Sums | None:
            meeting = self._meeting()
            sums, _, failure = self._passes(batch, size, splitter, meeting)
            if self._world.agree([failure is not None])[0] if meeting else failure:
                raise failure or torch.OutOfMemoryError("Another rank ran out of memory.")
            return sums

        self._coherence.audit()
        with torch.no_grad(), evaluating(self._modules):
            return self.recovery.run(attempt, lambda: None, size, training=False)

    def close(self) -> None:
        self._reducer.close()

    def _meeting(self) -> RankSync | None:
        wanted = self._setup.batchnorm == "sync" and self._world.size > 1 and uses_batch_statistics(self._layers)
        return RankSync(self._layers, self.streams[0].device) if wanted else None

    def _passes(
        self, batch: Any, size: int, splitter: Splitter, meeting: RankSync | None
    ) -> tuple[Sums | None, list[PassMoments], Exception | None]:
        """This rank's micro-batches. Out of memory is returned, not raised: the others still need this rank."""
        table = splitter.micro_batches(size)
        column = [shares[self._world.rank] for shares in table]
        last = max((i for i, rows in enumerate(column) if rows), default=None)
        parts, noted, failure = [], [PassMoments()] * len(table), None
        for i, (shares, rows) in enumerate(zip(table, spans(column), strict=True)):
            if column[i] and failure is None:
                sync = syncing_both_ways(meeting.exchange) if meeting else None
                norms = BatchNormOverride(self._layers if self._world.size > 1 else [], sync, shares)
                try:
                    # Gradients that wait for an idle rank, which waits in BatchNorm, could deadlock NCCL.
                    parts.append(self._pass(cut(batch, rows, sum(column)), norms, reduce=i == last and not meeting))
                    noted[i] = norms.noted()
                except torch.OutOfMemoryError as error:
                    if not self.recovery.enabled:
                        raise
                    traceback.clear_frames(error.__traceback__)
                    failure = error
            if meeting:
                meeting.attend_until_all_leave()
        return total(parts) if parts else None, noted, failure

    def _pass(self, shard: Any, norms: BatchNormOverride, reduce: bool) -> Sums:
        stream, update = self.streams[0], self._setup.update

        def forward() -> tuple[Tensor, Sums]:
            with update.autocast(stream.device):
                return score(self._setup.loss_fn(self._module, pytree.map_tensors(stream.load, shard)))

        with norms.installed(), torch.autograd.set_multithreading_enabled(False):
            loss, sums = self._reducer.forward(forward) if reduce and torch.is_grad_enabled() else forward()
            update.backward(loss)
        if not reduce:
            separate_gradients(self._weights)
        return sums

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> tuple[Sums | None, list[PassMoments]]:
        sums, noted, failure = self._passes(batch, size, splitter, self._meeting())
        self._reducer.complete(failed=failure is not None)
        # The ranks compare notes only when one of them did something other than last time.
        habit = self._reducer.used(), [each.calls for each in noted]
        failed, changed, wrote = self._world.agree([failure is not None, habit != self._habit, self._coherence.wrote()])
        if failed:
            raise failure or torch.OutOfMemoryError("Another rank ran out of memory.")
        if changed:
            self._habit, self._habits = habit, self._world.gather(habit)
        passes = [min(share, splitter.accumulate) for share in splitter.shares(size)]
        self._coherence.reconcile(wrote, max(passes), passes.index(max(passes)))
        return sums, noted

    def _finish(self, sums: Sums | None, noted: list[PassMoments]) -> tuple[Sums, bool]:
        stream, ranks = self.streams[0], self._world.size
        self._reducer.drop_unused([used for used, _ in self._habits])
        whole = torch.zeros(2, dtype=torch.float64, device=stream.device) if sums is None else sums.values[:2].clone()
        if ranks > 1:
            with heartbeat.wait():
                dist.all_reduce(whole)
                pool_statistics(self._layers, noted, [calls for _, calls in self._habits])
        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        heartbeat.waiting = ranks > 1  # from here on, whatever blocks is waiting for a collective
        return Sums(("loss", "count"), whole), self._setup.update.finish({stream: grads}, whole[1], averaged_over=ranks)

    def _undo(self) -> None:
        self._reducer.begin()
        self._backup.restore()
