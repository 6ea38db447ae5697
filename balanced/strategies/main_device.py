"""An ordinary loop: the loss and the optimizer are on device 0, whatever the model does in between."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.batch import Samples, cut, narrow
from balanced.core.devices import DeviceStream, caller_stream, current_gpu
from balanced.core.metrics import Sums, score, total
from balanced.core.split import Splitter, spans
from balanced.memory.oom_retry import BufferBackup, OomRetry
from balanced.optim.fused_adam import QuickAdam
from balanced.optim.update import fuse, needs_closure, separate_gradients, take_step
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.layers import norm_layers
from balanced.strategies.base import Setup
from balanced.utils import pytree


class MainDeviceStrategy:
    state_split = None

    def __init__(
        self, setup: Setup, net_for: Callable[[list[int]], nn.Module], streams: Sequence[DeviceStream] = ()
    ) -> None:
        """`net_for` gives what the loss function calls for a micro-batch with these shares."""
        self._setup, self._net_for = setup, net_for
        self.streams = streams or [caller_stream(i, device) for i, device in enumerate(setup.devices)]
        self._module = setup.module.to(setup.devices[0])
        self._modules, self._weights = list(self._module.modules()), list(self._module.parameters())
        self.optimizer = setup.make_optimizer(self._weights)
        fuse(self.optimizer)
        self._closure = needs_closure(self.optimizer)
        self._quick = QuickAdam(self.optimizer) if setup.left_alone else None
        self.recovery = OomRetry(setup.splitter, setup.devices, setup.recover, bool(norm_layers(self._modules)))
        self._backup = BufferBackup(self._modules, setup.recover)

    def train(self, batch: Any, size: int) -> Sums:
        try:
            with current_gpu(self.streams[0].device):  # for a task or a model that says `.cuda()`
                return take_step(self.optimizer, lambda: self._gradient(batch, size), self._closure, self._quick)
        finally:
            self._drop_grads()

    def evaluate(self, batch: Any, size: int) -> Sums:
        with current_gpu(self.streams[0].device), torch.no_grad(), evaluating(self._modules):
            return self.recovery.run(lambda s: self._passes(batch, size, s), lambda: None, size, training=False)

    def close(self) -> None:
        pass

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self._closure:
            self._drop_grads()
        self._backup.save()
        sums = self.recovery.run(lambda s: self._passes(batch, size, s), self._undo, size, training=True)
        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        return sums, self._setup.update.finish({self.streams[0]: grads}, sums.count)

    def _passes(self, batch: Any, size: int, splitter: Splitter) -> Sums:
        table = splitter.micro_batches(size)
        micro_batches = zip(table, spans([sum(shares) for shares in table]), strict=True)
        part = narrow if isinstance(batch, Samples) else cut  # those are collated once it is known for whom
        return total(self._pass(part(batch, rows, size), shares) for shares, rows in micro_batches)

    def _pass(self, micro: Any, shares: list[int]) -> Sums:
        with ExitStack() as casts:
            for device in {d.type: d for d in self._setup.devices}.values():
                casts.enter_context(self._setup.update.autocast(device))
            loss, sums = self._score(micro, shares)
        # For one device, autograd's own thread would only add a hand-over and a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(len(self.streams) > 1):
            self._setup.update.backward(loss)
        separate_gradients(self._weights)
        return sums

    def _score(self, micro: Any, shares: list[int]) -> tuple[Tensor, Sums]:
        if isinstance(micro, Samples):
            micro = micro.shard(slice(0, micro.size))
        net = self._net_for(shares)
        net.training = self._module.training  # a wrapper has a mode of its own, which the task may read
        return score(self._setup.loss_fn(net, pytree.map_tensors(self.streams[0].load, micro)))

    def _drop_grads(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _undo(self) -> None:
        self._drop_grads()
        self._backup.restore()
