"""One optimizer step over resident replicas. The harness and `BalancedStep` both drive it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from balanced.core.devices import barrier, fork, join, make_lanes
from balanced.core.metrics import LossFn, Sums
from balanced.core.split import Splitter
from balanced.engine.cuda_graphs.headroom import check_headroom
from balanced.engine.cuda_graphs.optimizer_graph import Finale
from balanced.engine.microbatches import Runner
from balanced.engine.replica_set import Passes, Team
from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.engine.state_placement import RoomFinder
from balanced.memory.oom_retry import Backup, Recovery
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
        room: Sequence[int] | None = None,
        dim: int = 0,
        left_alone: bool = False,
    ) -> None:
        """If nobody changes the module or the optimizer's groups between steps, `left_alone` saves looking."""
        if is_lazy(module):
            raise SettingError("The module has lazy parameters with no shape yet: run one forward pass first.")
        self.lanes = make_lanes(devices, own_streams=True)
        self.module, self.update, self._left_alone = module.to(devices[0]), update, left_alone
        self.team = Team(module, loss_fn, self.lanes, update, batchnorm, graphs)
        self._runner = Runner(self.team, dim)
        self.recovery = Recovery(splitter, devices, recover, bool(self.team.master.layers))
        template = make_optimizer(list(module.parameters()))
        if not isinstance(template, Optimizer):
            raise SettingError(f"optimizer returned {template!r}: give a function such as partial(AdamW, lr=1e-3).")
        self.optimizer = ShardedOptimizer(template, shard_optimizer)
        self._backup = Backup(self.team.master.modules, recover)
        one_gpu = len(self.team.graphs) == len(self.lanes) and not any(map(self.lanes[0].apart_from, self.lanes))
        # fp16 asks on the host whether the gradient overflowed.
        self._finale = Finale(self.lanes, self.optimizer, update) if one_gpu and update.precision != "fp16" else None
        self.place(room)

    def place(self, room: Sequence[int] | None) -> None:
        """Spread the optimizer's state in proportion to `room`. With None, the next step finds the room."""
        self.room = room
        barrier(self.lanes)
        self.optimizer.place(self.team.replicas, room or [1] * len(self.lanes))

    def refresh(self, force: bool = False) -> None:
        """Follow what the user did to the module and the optimizer. What is refused is refused again the next time."""
        modules = self.team.master.modules
        self.team.follow_master(force)
        if self.team.master.modules is not modules:
            self._backup = Backup(self.team.master.modules, self.recovery.enabled)
        if not self.optimizer.is_placed_on(self.team.replicas):
            self.place(self.room)

    @contextmanager
    def _stepping(self, training: bool) -> Iterator[None]:
        if not self._left_alone or self.team.coherence.unsettled:
            self.refresh()
        coherence = self.team.coherence
        coherence.begin_step(training)
        try:
            yield
        except BaseException:  # it may have come between two devices' updates
            coherence.mistrust()
            raise
        finally:
            join(self.lanes)  # and each lane's next work follows a fork, so what is freed from here is no longer read
        if not self._left_alone or coherence.unsettled:
            coherence.end_step()
        coherence.tracker.warn()

    def train(self, batch: Any, size: int) -> Sums:
        try:
            with self._stepping(training=True):
                if self.optimizer.closure:  # it runs on device 0's lane, where a fork would miss the caller's stream
                    fork(self.lanes)
                sums = take_step(self.optimizer, lambda: self._gradient(batch, size), self.optimizer.closure)
                if self.optimizer.has_own_hooks():  # they may have changed the module's weights
                    self.team.coherence.realign()
                return sums
        finally:
            self.optimizer.zero_grad()
            self.team.release_grads()

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self.optimizer.closure:  # the optimizer has moved the weights since the last call
            self.team.coherence.realign()
            self.team.coherence.begin_step(training=True)
        self._backup.save()
        passes = self.recovery.run(lambda s: self._attempt(batch, size, s), self._undo, size, training=True)
        barrier(self.lanes)
        sums = self.team.add_up(passes)
        self.team.share_statistics(passes)
        active = [replica for replica in self.team.replicas if any(replica in micro for micro in passes)]
        if self._finale and self._finale.replay(active, sums.count):
            return sums, False
        marks = {replica.lane: outcome.marks for micro in passes for replica, outcome in micro.items()}  # the last's
        due = self.update.finish(self.optimizer.exchange.collect(active, marks), sums.count)
        if due and self.optimizer.has_own_hooks():
            self.optimizer.show_gradients(self.team.coherence.realign)
        return sums, due

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        fork(self.lanes)
        with nullcontext() if self.room or self.optimizer.whole else self._finding_room(size):
            passes = self._runner.train(batch, size, splitter)
        for device in self.team.grown() if self.recovery.enabled else ():
            check_headroom(self.optimizer, device)
        return passes

    @contextmanager
    def _finding_room(self, size: int) -> Iterator[None]:
        finder = RoomFinder([lane.device for lane in self.lanes], self.recovery.training.shares(size))
        with finder.count.counting() if finder.needed else nullcontext():
            yield
        self.room = [1] * len(self.lanes)
        weights = sum(weight.nbytes for weight in self.team.master.weights)
        if finder.needed and (room := finder.room(self.optimizer.template, weights)):
            self.place(room)

    def _undo(self, training: bool = True) -> None:
        barrier(self.lanes)
        self.team.drop_graphs()
        self.team.release_grads()
        if training:
            self._backup.restore()
            self.team.coherence.realign()

    def evaluate(self, batch: Any, size: int) -> Sums:
        with self._stepping(training=False):
            fork(self.lanes)
            passes = self.recovery.run(
                lambda s: self._runner.evaluate(batch, size, s), lambda: self._undo(False), size, training=False
            )
            barrier(self.lanes)
            return self.team.add_up(passes)

    def close(self) -> None:
        self.team.drop_graphs(renew=False)
        self._finale = None
        self._runner.close()
