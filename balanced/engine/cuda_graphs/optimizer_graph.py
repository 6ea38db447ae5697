"""The gradient sum, the clipping, Adam's step and the weight broadcast as one CUDA graph, for devices on one GPU."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from balanced.core.devices import DeviceStream, fork, join
from balanced.engine.cuda_graphs.cache import no_collection
from balanced.engine.replica import Replica
from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.optim.update import Update
from balanced.utils import torch_internals


class OptimizerGraph:
    """A graph of all that follows the passes. It is captured once two steps in a row have had the same `graph_key`."""

    def __init__(self, streams: Sequence[DeviceStream], optimizer: ShardedOptimizer, update: Update) -> None:
        self._streams, self._optimizer, self._update = streams, optimizer, update
        self._graph: torch.cuda.CUDAGraph | None = None  # before its pool, so that it is freed first
        with streams[0].scope():
            self._pool = torch.cuda.MemPool()
        self._captured: Hashable = None
        self._last: Hashable = None

    def replay(self, active: Sequence[Replica], count: Tensor) -> bool:
        """Take the step, between barriers. False if there is no graph for it, and the caller must do all of it."""
        optimizer = self._optimizer
        if (key := optimizer.graph_key(active)) is None:
            return False
        last, self._last = self._last, key
        if key != self._captured and key != last:
            return False
        with self._streams[0].scope():
            if key != self._captured:
                self._captured = None  # in case that it fails
                self._capture(active, count)
                self._captured = key
            self._count.copy_(count)
            for rate, group in zip(self._rates, optimizer.param_groups, strict=True):
                rate.fill_(lr.reshape(()) if isinstance(lr := group["lr"], Tensor) else lr)
            assert self._graph is not None
            self._graph.replay()
        return True

    def _capture(self, active: Sequence[Replica], count: Tensor) -> None:
        optimizer, device = self._optimizer, self._streams[0].device
        torch.cuda.synchronize(device)
        self._count = torch.empty_like(count)
        self._rates = [torch.empty((), dtype=torch.float32, device=device) for _ in optimizer.param_groups]
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
                stack.callback(group.update, lr=group["lr"])
                group["lr"] = rate  # a tensor, which the graph reads at every replay
            stack.enter_context(no_collection())
            stack.enter_context(torch_internals.capturing(graph, self._pool, device))
            fork(self._streams)
            stack.callback(join, self._streams)
            self._update.finish(optimizer.grad_sync.reduce(active, {}), self._count)
            optimizer.step()
        self._graph = graph  # only now: a pool that has lost its last graph takes no other
