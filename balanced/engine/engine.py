"""One optimizer step over resident replicas. The harness and `BalancedStep` both drive it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from balanced.core.devices import barrier, fork, join, make_streams
from balanced.core.metrics import LossFn, Sums
from balanced.core.split import Splitter
from balanced.engine.cuda_graphs.headroom import check_headroom
from balanced.engine.cuda_graphs.optimizer_graph import OptimizerGraph
from balanced.engine.microbatches import MicroBatchRunner
from balanced.engine.replica_set import Passes, ReplicaSet
from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.engine.state_placement import StatePlacer
from balanced.memory.oom_retry import BufferBackup, OomRetry
from balanced.optim.update import MakeOptimizer, Update, take_step
from balanced.replication.replicate import is_lazy
from balanced.utils.errors import SettingError


class Engine:
    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        make_optimizer: MakeOptimizer,
        devices: Sequence[torch.device],
        splitter: Splitter,
        update: Update,
        *,
        batchnorm: str = "sync",
        graphs: bool = False,
        shard_optimizer: bool = True,
        recover: bool = True,
        state_split: Sequence[int] | None = None,
        dim: int = 0,
        left_alone: bool = False,
    ) -> None:
        """If nobody changes the module or the optimizer's groups between steps, `left_alone` saves looking."""
        if is_lazy(module):
            raise SettingError("The module has lazy parameters with no shape yet: run one forward pass first.")
        self.streams = make_streams(devices, own_streams=True)
        self.module, self.update, self._left_alone = module.to(devices[0]), update, left_alone
        self.replica_set = ReplicaSet(module, loss_fn, self.streams, update, batchnorm, graphs)
        self._runner = MicroBatchRunner(self.replica_set, dim)
        self.recovery = OomRetry(splitter, devices, recover, bool(self.replica_set.master.layers))
        template = make_optimizer(list(module.parameters()))
        if not isinstance(template, Optimizer):
            raise SettingError(f"optimizer returned {template!r}: give a function such as partial(AdamW, lr=1e-3).")
        self.optimizer = ShardedOptimizer(template, shard_optimizer)
        self._backup = BufferBackup(self.replica_set.master.modules, recover)
        one_gpu = len(self.replica_set.graphs) == len(self.streams) and not any(
            map(self.streams[0].apart_from, self.streams)
        )
        # fp16 asks on the host whether the gradient overflowed.
        self._optimizer_graph = (
            OptimizerGraph(self.streams, self.optimizer, update) if one_gpu and update.precision != "fp16" else None
        )
        self.place(state_split)

    def place(self, state_split: Sequence[int] | None) -> None:
        """Spread the optimizer's state in proportion to `room`. With None, the next step finds the room."""
        self.state_split = state_split
        barrier(self.streams)
        self.optimizer.place(self.replica_set.replicas, state_split or [1] * len(self.streams))

    def refresh(self, force: bool = False) -> None:
        """Follow what the user did to the module and the optimizer. What is refused is refused again the next time."""
        modules = self.replica_set.master.modules
        self.replica_set.follow_master(force)
        if self.replica_set.master.modules is not modules:
            self._backup = BufferBackup(self.replica_set.master.modules, self.recovery.enabled)
        if not self.optimizer.is_placed_on(self.replica_set.replicas):
            self.place(self.state_split)

    @contextmanager
    def _stepping(self, training: bool) -> Iterator[None]:
        if not self._left_alone or self.replica_set.coherence.unsettled:
            self.refresh()
        coherence = self.replica_set.coherence
        coherence.begin_step(training)
        try:
            yield
        except BaseException:  # it may have come between two devices' updates
            coherence.mistrust()
            raise
        finally:
            join(self.streams)  # and each lane's next work follows a fork, so what is freed from here is no longer read
        if not self._left_alone or coherence.unsettled:
            coherence.end_step()
        coherence.tracker.warn()

    def train(self, batch: Any, size: int) -> Sums:
        try:
            with self._stepping(training=True):
                if self.optimizer.closure:  # it runs on device 0's lane, where a fork would miss the caller's stream
                    fork(self.streams)
                sums = take_step(self.optimizer, lambda: self._gradient(batch, size), self.optimizer.closure)
                if self.optimizer.has_own_hooks():  # they may have changed the module's weights
                    self.replica_set.coherence.realign()
                return sums
        finally:
            self.optimizer.zero_grad()
            self.replica_set.release_grads()

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self.optimizer.closure:  # the optimizer has moved the weights since the last call
            self.replica_set.coherence.realign()
            self.replica_set.coherence.begin_step(training=True)
        self._backup.save()
        passes = self.recovery.run(lambda s: self._attempt(batch, size, s), self._undo, size, training=True)
        barrier(self.streams)
        sums = self.replica_set.add_up(passes)
        self.replica_set.share_statistics(passes)
        active = [replica for replica in self.replica_set.replicas if any(replica in micro for micro in passes)]
        if self._optimizer_graph and self._optimizer_graph.replay(active, sums.count):
            return sums, False
        marks = {replica.stream: outcome.marks for micro in passes for replica, outcome in micro.items()}  # the last's
        due = self.update.finish(self.optimizer.grad_sync.collect(active, marks), sums.count)
        if due and self.optimizer.has_own_hooks():
            self.optimizer.show_gradients(self.replica_set.coherence.realign)
        return sums, due

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        fork(self.streams)
        with nullcontext() if self.state_split or self.optimizer.whole else self._placing_state(size):
            passes = self._runner.train(batch, size, splitter)
        for device in self.replica_set.grown() if self.recovery.enabled else ():
            check_headroom(self.optimizer, device)
        return passes

    @contextmanager
    def _placing_state(self, size: int) -> Iterator[None]:
        finder = StatePlacer([stream.device for stream in self.streams], self.recovery.training.shares(size))
        with finder.count.counting() if finder.needed else nullcontext():
            yield
        self.state_split = [1] * len(self.streams)
        weights = sum(weight.nbytes for weight in self.replica_set.master.weights)
        if finder.needed and (state_split := finder.state_split(self.optimizer.template, weights)):
            self.place(state_split)

    def _undo(self, training: bool = True) -> None:
        barrier(self.streams)
        self.replica_set.drop_graphs()
        self.replica_set.release_grads()
        if training:
            self._backup.restore()
            self.replica_set.coherence.realign()

    def evaluate(self, batch: Any, size: int) -> Sums:
        with self._stepping(training=False):
            fork(self.streams)
            passes = self.recovery.run(
                lambda s: self._runner.evaluate(batch, size, s), lambda: self._undo(False), size, training=False
            )
            barrier(self.streams)
            return self.replica_set.add_up(passes)

    def close(self) -> None:
        self.replica_set.drop_graphs(renew=False)
        self._optimizer_graph = None
        self._runner.close()
