"""The `balanced` strategy. The trainer and `BalancedStep` both drive it."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from balanced.base_strategy import Setup, Strategy
from balanced.core.devices import barrier, fork, join, make_streams
from balanced.core.metrics import Sums
from balanced.core.split import Splitter
from balanced.engine.casts import own_casts
from balanced.engine.cuda_graphs.headroom import check_headroom
from balanced.engine.cuda_graphs.optimizer_graph import OptimizerGraph
from balanced.engine.flat_weights import move_flat, wants_flat
from balanced.engine.microbatches import MicroBatchRunner
from balanced.engine.replica_set import Passes, ReplicaSet
from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.engine.state_placement import StatePlacer
from balanced.replication.replicate import is_lazy
from balanced.replication.sync_batchnorm.layers import normalises
from balanced.utils.errors import SettingError


class Engine(Strategy):
    """Persistent replicas in one process, with the loss inside each and the optimizer state sharded (ZeRO-1)."""

    optimizer: ShardedOptimizer

    def __init__(self, setup: Setup, dim: int = 0) -> None:
        if is_lazy(setup.module):
            raise SettingError("The module has lazy parameters with no shape yet: run one forward pass first.")
        streams, update = make_streams(setup.devices, own_streams=True), setup.update
        if setup.left_alone and wants_flat(streams):
            move_flat(setup.module, setup.devices[0])
        setup.module.to(setup.devices[0])
        self.replica_set = ReplicaSet(
            setup.module, setup.loss_fn, streams, update, setup.batchnorm, setup.graphs, setup.left_alone
        )
        self._runner = MicroBatchRunner(self.replica_set, dim)
        super().__init__(setup, streams)
        self._optimizer_graph: OptimizerGraph | None = None
        self.place(setup.state_split)

    def _wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return ShardedOptimizer(optimizer, self.setup.shard_optimizer is not False)

    def place(self, state_split: Sequence[int] | None) -> None:
        """Shard the optimizer state in these proportions. None: measure memory in the next step, and shard by that."""
        self.state_split = state_split
        barrier(self.streams)
        self.optimizer.place(self.replica_set.replicas, state_split or [1] * len(self.streams))

    def refresh(self, force: bool = False) -> None:
        """Follow what the user did to the module and the optimizer. What is refused is refused again the next time."""
        modules = self.replica_set.master.modules
        self.replica_set.follow_master(force)
        if self.replica_set.master.modules is not modules:
            self._back_up(self.replica_set.master.modules)
        if not self.optimizer.is_placed_on(self.replica_set.replicas):
            self.place(self.state_split)

    def replicas(self) -> list[nn.Module]:
        return [replica.modules[0] for replica in self.replica_set.replicas]

    def follow_edits(self, task_changed: bool = False) -> None:
        self.refresh(force=True)
        if task_changed:
            self.replica_set.forget_graphs()

    @contextmanager
    def _stepping(self, training: bool) -> Iterator[None]:
        if not self.setup.left_alone or self.replica_set.coherence.unsettled:
            self.refresh()
        coherence = self.replica_set.coherence
        coherence.begin_step(training)
        try:
            if training and self._closure:  # it runs on device 0's stream, where a fork would miss the caller's
                fork(self.streams)
            with own_casts():
                yield
            if training and self.optimizer.has_own_hooks():  # they may have changed the module's weights
                self.replica_set.coherence.realign()
        except BaseException:  # it may have come between two devices' updates
            coherence.mistrust()
            raise
        finally:
            join(self.streams)  # a stream's next work follows a fork, so it cannot read what is freed from here on
        if not self.setup.left_alone or coherence.unsettled:
            coherence.end_step()
        coherence.tracker.warn()

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self._closure:  # the optimizer has moved the weights since the last call
            torch.clear_autocast_cache()
            self.replica_set.coherence.realign()
            self.replica_set.coherence.begin_step(training=True)
        return super()._gradient(batch, size)

    def _finish(self, passes: Passes) -> tuple[Sums, bool]:
        barrier(self.streams)
        sums = self.replica_set.add_up(passes)
        self.replica_set.sync_running_stats(passes)
        active = [replica for replica in self.replica_set.replicas if any(replica in micro for micro in passes)]
        ready = {replica.stream: outcome.ready for micro in passes for replica, outcome in micro.items()}  # last wins
        if len(self.replica_set.graphs) == len(self.streams):
            graph = self._optimizer_graph or OptimizerGraph(self.streams, self.optimizer, self.setup.update)
            self._optimizer_graph = graph
            if graph.replay(active, ready, sums.count):
                return sums, False
        due = self.setup.update.finish(self.optimizer.grad_sync.reduce(active, ready), sums.count)
        if not due:  # the optimizer may still have to make its state, which no capture can
            self.optimizer.grad_sync.invalidate()
        elif self.optimizer.has_own_hooks():
            self.optimizer.gather_gradients(self.replica_set.coherence.realign)
        return sums, due

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        """Graphs that nobody asked for go before their memory ends the run, or changes BatchNorm's result."""
        passes = None
        try:
            passes = self._passes(batch, size, splitter)
            for device in self.replica_set.grown() if self.recovery.enabled else ():
                check_headroom(self.optimizer, device)
            return passes
        except torch.OutOfMemoryError as error:
            if not (self.replica_set.policy.judges and self.recovery.enabled):
                raise
            divisible = splitter.accumulate < max(splitter.shares(size)) and not normalises(self.module)
            if passes is None and (divisible or all(cache.is_empty() for cache in self.replica_set.graphs.values())):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
        what = "a pass" if passes is None else "the optimizer's step"
        self.replica_set.policy.give_up(f"their memory leaves too little for {what}")
        del passes
        self._undo()
        return self._attempt(batch, size, splitter)

    def _passes(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        fork(self.streams)
        with nullcontext() if self.state_split or self.optimizer.whole else self._placing_state(size):
            if self._schedule:
                return self._runner.whole_batch(self._schedule, self._restore_buffers, batch, size, splitter)
            return self._runner.train(batch, size, splitter)

    @contextmanager
    def _placing_state(self, size: int) -> Iterator[None]:
        """Around the first passes of an unplanned run: their peaks show how much optimizer state each device takes."""
        placer = StatePlacer(self.setup.devices, self.recovery.training.shares(size))
        with placer.tracker.counting() if placer.needed else nullcontext():
            yield
        self.state_split = [1] * len(self.streams)
        weights = sum(weight.nbytes for weight in self.replica_set.master.weights)
        if placer.needed and (state_split := placer.state_split(self.optimizer.template, weights)):
            self.place(state_split)

    def _drop_grads(self) -> None:
        self.optimizer.zero_grad()
        self.replica_set.release_grads()

    def _undo(self, training: bool = True) -> None:
        barrier(self.streams)
        self.replica_set.drop_graphs()
        self.replica_set.release_grads()
        if training:
            self._restore_buffers()

    def _restore_buffers(self) -> None:
        barrier(self.streams)
        self._backup.restore()
        self.replica_set.coherence.realign()

    def evaluate(self, batch: Any, size: int) -> Sums:
        with self._stepping(training=False):
            fork(self.streams)
            attempt = partial(self._runner.evaluate, batch, size)
            if self._schedule:
                attempt = partial(self._runner.whole_batch, self._schedule, None, batch, size)
                size = min(size, sum(self.recovery.evaluation.split or [size]))
            passes = self.recovery.run(attempt, partial(self._undo, training=False), size, training=False)
            barrier(self.streams)
            return self.replica_set.add_up(passes)

    def close(self) -> None:
        self.replica_set.drop_graphs(renew=False)
        self._optimizer_graph = None
        self._runner.close()
