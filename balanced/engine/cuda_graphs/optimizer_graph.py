"""Each device's part of the update as CUDA graphs: its gradients' norm, and their scaling with Adam's step.

What crosses between devices stays outside the graphs: the gradients, a few scalars, and the new weights.
"""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from balanced.comm.buckets import ReadyEvents
from balanced.core.devices import DeviceStream, fork
from balanced.engine.cuda_graphs.cache import no_collection
from balanced.engine.cuda_graphs.failed_capture import end_capture
from balanced.engine.optimizer_shard import Shard
from balanced.engine.replica import Replica
from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.optim.update import Update, scale_gradients, squared_norm, total_norm
from balanced.utils import torch_internals
from balanced.utils.errors import first_line

log = logging.getLogger("balanced")


class _DeviceGraphs:
    """One device's graphs. They read what `load` gives: the gradient's factor, and then each group's learning rate."""

    def __init__(self, stream: DeviceStream) -> None:
        self._norm: torch.cuda.CUDAGraph | None = None  # before their pool, so that they are freed first
        self._step: torch.cuda.CUDAGraph | None = None
        self.stream = stream
        with stream.scope():
            self._pool = torch.cuda.MemPool()

    def capture(self, shard: Shard, scalars: int, with_norm: bool) -> None:
        """Call it while the shard's pieces hold their summed gradients."""
        device = self.stream.device
        grads = [piece.tensor.grad for piece in shard.pieces if piece.tensor.grad is not None]

        def step() -> None:
            scale_gradients(grads, self._scalars[0])
            shard.step()

        torch.cuda.synchronize(device)
        with self.stream.scope(), ExitStack() as stack:
            self._scalars = torch.empty(scalars, dtype=torch.float32, device=device)
            self._square = torch.empty(1, dtype=torch.float64, device=device)
            for group, rate in zip(shard.optimizer.param_groups, self._scalars[1:], strict=True):
                stack.callback(group.update, lr=group["lr"])
                group["lr"] = rate
            # Each is replaced only once its successor exists: a pool that has lost its last graph takes no other.
            self._step = self._captured(step)
            self._norm = self._captured(lambda: self._square.copy_(squared_norm(grads, device))) if with_norm else None

    def _captured(self, run: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with no_collection(), torch_internals.capturing(graph, self._pool, self.stream.device):
            run()
        return graph

    def square(self) -> Tensor:
        """The squared norm of its gradients."""
        assert self._norm is not None
        with self.stream.scope():
            self._norm.replay()
        return self._square

    def load(self, scalars: Tensor) -> None:
        with self.stream.scope():
            self._scalars.copy_(scalars, non_blocking=True)

    def step(self) -> None:
        assert self._step is not None
        with self.stream.scope():
            self._step.replay()


class OptimizerGraph:
    """Replays all that follows the passes. It is captured once two steps in a row have had the same `graph_key`."""

    def __init__(self, streams: Sequence[DeviceStream], optimizer: ShardedOptimizer, update: Update) -> None:
        self._streams, self._optimizer, self._update = streams, optimizer, update
        self._devices = {stream: _DeviceGraphs(stream) for stream in streams}
        self._stepping: list[_DeviceGraphs] = []
        self._captured: Hashable = None
        self._last: Hashable = None
        self._failed = False

    @torch.no_grad()
    def replay(self, active: Sequence[Replica], ready: Mapping[DeviceStream, ReadyEvents], count: Tensor) -> bool:
        """Take the step, between barriers. False if there is no graph for it, and the caller must do all of it."""
        optimizer, sync, home = self._optimizer, self._optimizer.grad_sync, self._streams[0]
        if self._failed or (key := optimizer.graph_key(active)) is None:
            return False
        last, self._last = self._last, key
        if key == self._captured:
            sync.reduce_again(active, ready)
        elif key == last:
            self._captured = None  # in case that it fails
            summed = sync.reduce(active, ready)
            try:
                self._capture()
            except RuntimeError as error:
                self._give_up(error)
                if self._update.finish(summed, count):
                    optimizer.step()
                return True
            self._captured = key
        else:
            return False
        squares = {each.stream: each.square() for each in self._stepping} if self._update.needs_norm else {}
        with home.scope():
            if (factor := self._update.factor(total_norm(squares, home), count)) is None:
                return True
            self._factor.copy_(factor)
            for rate, group in zip(self._rates, optimizer.param_groups, strict=True):
                rate.fill_(lr.reshape(()) if isinstance(lr := group["lr"], Tensor) else lr)
            fork(self._streams)
            for each in self._stepping:  # before any step, or these copies would wait for device 0's
                each.load(self._scalars)
            try:
                for each in self._stepping:
                    each.step()
            finally:  # after Ctrl-C too, or the parts that were stepped would be lost
                sync.broadcast_again(active)
        return True

    def _give_up(self, error: RuntimeError) -> None:
        self._failed, cause = True, first_line(error)
        log.warning("The optimizer's step cannot be captured (%s). It runs eagerly, with the same result.", cause)
        for stream in self._streams:
            with stream.scope(), no_collection():
                end_capture(stream.device)

    def _capture(self) -> None:
        shards, home = self._optimizer.stepping_shards(), self._streams[0]
        with home.scope():
            self._scalars = torch.empty(1 + len(self._optimizer.param_groups), dtype=torch.float32, device=home.device)
            self._factor, *self._rates = self._scalars
        self._stepping = [self._devices[shard.stream] for shard in shards]
        for each, shard in zip(self._stepping, shards, strict=True):
            each.capture(shard, len(self._scalars), self._update.needs_norm)
