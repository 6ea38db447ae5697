"""`fsdp`: one rank's steps. The optimizer, clipping and fp16's scale see this rank's shards as plain tensors."""

import logging
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.base_strategy import Setup
from balanced.comm.copy import by_dtype
from balanced.core.batch import cut
from balanced.core.metrics import Sums, score, total
from balanced.core.split import Splitter, spans
from balanced.memory.oom_retry import OtherRankOutOfMemoryError
from balanced.optim.update import separate_gradients, squared_norm
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.functional import sync_per_replica
from balanced.replication.sync_batchnorm.layers import BatchNormOverride, PassMoments
from balanced.strategies.ddp.sync_batchnorm import RankSync
from balanced.strategies.fsdp.coordinator import CoordinatedSync, Coordinator, LostStepError
from balanced.strategies.fsdp.limits import refusal
from balanced.strategies.fsdp.shards import ShardedWeights
from balanced.strategies.fsdp.units import Units
from balanced.strategies.fsdp.whole_batch import ShardedPasses
from balanced.strategies.rank_strategy import Passes, RankStrategy
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import SettingError
from balanced.utils.heartbeat import heartbeat

log = logging.getLogger("balanced")
_ROUNDED = (
    "parallel=fsdp gathers all matrices in %s, embeddings too, which autocast on one device would leave in fp32: "
    "results differ from one device's by that rounding."
)


class FsdpStrategy(RankStrategy):
    """One rank of `fsdp`. The module comes whole, on the host, and its parameters then hold this rank's rows."""

    weights: ShardedWeights

    def __init__(self, setup: Setup) -> None:
        if why := refusal(setup):
            raise SettingError(why)
        device = setup.devices[setup.world.rank]
        self.weights = ShardedWeights(setup.module, setup.world, device)
        self.weights.place_whole_tensors(device)
        self._coordinator = Coordinator(setup.world, device)
        self._units = Units(setup.module, self.weights, self._coordinator, setup.update.precision)
        super().__init__(setup, self.weights.sharded.values())
        self.weights.follow_optimizer(self.optimizer)
        self._coherence.follow_rank0()
        log.info("%s", self._units.describe())
        if setup.update.precision in ("bf16", "fp16"):
            log.info(_ROUNDED, setup.update.precision)
        self._calls: Any = None  # this rank's BatchNorm calls in the last step
        self._calls_by_rank: list[Any] = []

    def train(self, batch: Any, size: int) -> Sums | None:
        self._units.follow_edits(modules_too=False)  # a scheduler may freeze or unfreeze weights
        return super().train(batch, size)

    def evaluate(self, batch: Any, size: int) -> Sums | None:
        self._coherence.audit()
        with torch.no_grad(), evaluating(self._modules):
            attempt = partial(self._passes, batch, size, training=False)
            return self.recovery.run(attempt, lambda: None, size, training=False)[0]

    def follow_edits(self, task_changed: bool = False) -> None:
        self._units.follow_edits(modules_too=True)
        super().follow_edits()

    def _rank_sync(self) -> RankSync | None:
        return super()._rank_sync() and CoordinatedSync(self._layers, self.streams[0].device, self._coordinator)

    def _passes(self, batch: Any, size: int, splitter: Splitter, training: bool) -> Passes:
        """This rank's micro-batches. If any rank runs out of memory, all raise after that micro-batch."""
        if self._schedule:
            passes = partial(ShardedPasses, self._units, self._coordinator)
            sums, of_passes, failure = self._whole_batch(passes, batch, size, splitter, training)
            if failure:
                raise failure
            return sums, of_passes
        micro_shares, rank_sync = splitter.micro_batches(size), self._rank_sync()
        own = [shares[self._world.rank] for shares in micro_shares]
        parts, moments, error = [], [PassMoments()] * len(micro_shares), None
        layers = self._layers if self._world.size > 1 else []
        for i, (shares, rows) in enumerate(zip(micro_shares, spans(own), strict=True)):
            if own[i] and error is None:
                try:
                    sync = sync_per_replica(rank_sync.exchange) if rank_sync else None
                    norms = BatchNormOverride(layers, sync, shares)
                    parts.append(self._pass(cut(batch, rows, sum(own)), norms))
                    moments[i] = norms.take_moments()
                except (Exception, SystemExit) as raised:
                    if not self._can_go_on(raised):
                        raise
                    error = raised
                    self._units.rebuild_after(error, self.recovery.enabled)
            out_of_memory = self._coordinator.join(own_failure := isinstance(error, torch.OutOfMemoryError))
            if rank_sync:
                rank_sync.join()
            if out_of_memory:  # any other error comes again in the retry
                raise error if own_failure and error else OtherRankOutOfMemoryError()
        if error is not None:
            raise error
        return total(parts) if parts else None, moments

    def _can_go_on(self, error: BaseException) -> bool:
        """Whether to serve the other ranks after this error: for a retry or, in evaluation, to save before the end."""
        retried = isinstance(error, torch.OutOfMemoryError) and self.recovery.enabled
        return (retried or not torch.is_grad_enabled()) and not isinstance(error, LostStepError)

    def _pass(self, shard: Any, norms: BatchNormOverride) -> Sums:
        stream, update = self.streams[0], self.setup.update

        def forward() -> tuple[Tensor, Sums]:
            with update.autocast(stream.device, cache=False):  # the cache would keep each block's weights
                return score(self.setup.loss_fn(self.module, pytree.map_tensors(stream.load, shard)))

        with norms.installed(), self._units.lending(), torch.autograd.set_multithreading_enabled(False):
            loss, sums = self._units.run(forward)
            update.backward(loss)
        separate_gradients(self.weights.replicated)
        return sums

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        sums, moments = self._passes(batch, size, splitter, training=True)
        calls, whole = [each.calls for each in moments], self.weights.replicated
        flags = [calls != self._calls, self._coherence.wrote(), *(weight.grad is not None for weight in whole)]
        changed, wrote, *used = self._world.agree(flags)
        if changed:
            self._calls, self._calls_by_rank = calls, self._world.gather(calls)
        self._reconcile(wrote, splitter.shares(size), splitter.accumulate)
        self._all_reduce([weight for weight, by_any in zip(whole, used, strict=True) if by_any])
        return sums, moments

    @torch.no_grad()
    def _all_reduce(self, weights: list[Any]) -> None:
        """Sum the gradients of weights that are whole on every rank."""
        for group in by_dtype(weights) if self._world.size > 1 else ():
            grads = [torch.zeros_like(weights[i]) if weights[i].grad is None else weights[i].grad for i in group]
            flat = torch_internals.flatten(grads)
            with heartbeat.wait():
                dist.all_reduce(flat)
            torch_internals.copy_all(grads, list(torch_internals.unflatten(flat, grads)))
            for i, grad in zip(group, grads, strict=True):
                weights[i].grad = grad

    def _finish(self, passes: Passes) -> tuple[Sums, bool]:
        whole = self._add_up(passes, self._calls_by_rank)
        self._units.move_gradients()
        stepped = [w for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        shards = set(map(id, self.weights.sharded.values()))

        def norm() -> Tensor:
            counted = [w.grad for w in stepped if w.numel() and (id(w) in shards or self._world.rank == 0)]
            dist.all_reduce(squares := squared_norm(counted, self.streams[0].device))
            return squares.sum().sqrt()

        heartbeat.waiting = self._world.size > 1  # from here on, whatever blocks is waiting for a collective
        grads = {self.streams[0]: [weight.grad for weight in stepped]}
        return whole, self.setup.update.finish(grads, whole.count, norm_of=norm)

    def _undo(self) -> None:
        self._units.move_gradients()
        super()._undo()
