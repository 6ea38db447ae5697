"""`single`, and the base of `dp` and `balanced_gather`: an ordinary loop with the loss and optimizer on device 0."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.base_strategy import Setup, Strategy
from balanced.core.batch import Samples, cut, narrow
from balanced.core.devices import DeviceStream, caller_stream
from balanced.core.metrics import Sums, score, total
from balanced.core.split import Splitter, spans
from balanced.optim.update import separate_gradients
from balanced.replication.replicate import evaluating
from balanced.utils import pytree


class MainDeviceStrategy(Strategy):
    """Training on one device, the reference for all other strategies. A subclass may spread the model's calls."""

    def __init__(self, setup: Setup, streams: Sequence[DeviceStream] = ()) -> None:
        setup.module.to(setup.devices[0])
        super().__init__(setup, streams or [caller_stream(i, device) for i, device in enumerate(setup.devices)])

    def evaluate(self, batch: Any, size: int) -> Sums:
        with self._stepping(training=False), torch.no_grad(), evaluating(self._modules):
            return self.recovery.run(partial(self._attempt, batch, size), lambda: None, size, training=False)

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self._closure:
            self._drop_grads()
        return super()._gradient(batch, size)

    def _finish(self, passes: Sums) -> tuple[Sums, bool]:
        return passes, self._average_grads(passes.count)

    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Sums:
        micro_shares = splitter.micro_batches(size)
        micro_batches = zip(micro_shares, spans(list(map(sum, micro_shares))), strict=True)
        part = narrow if isinstance(batch, Samples) else cut  # samples are collated later, for their device
        return total(self._pass(part(batch, rows, size), shares) for shares, rows in micro_batches)

    def _pass(self, micro: Any, shares: list[int]) -> Sums:
        with ExitStack() as casts:
            for device in {d.type: d for d in self.setup.devices}.values():
                casts.enter_context(self.setup.update.autocast(device))
            loss, sums = self._score(micro, shares)
        # For one device, autograd's own thread would only add a hand-over and a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(len(self.streams) > 1):
            self.setup.update.backward(loss)
        separate_gradients(self._weights)
        return sums

    def _score(self, micro: Any, shares: list[int]) -> tuple[Tensor, Sums]:
        if isinstance(micro, Samples):
            micro = micro.shard(slice(0, micro.size))
        net = self._net_for(shares)
        net.training = self.module.training  # a wrapper has a mode of its own, which the task may read
        return score(self.setup.loss_fn(net, pytree.map_tensors(self.streams[0].load, micro)))

    def _net_for(self, shares: list[int]) -> nn.Module:
        """What the loss function is given as its model, for a micro-batch with these shares."""
        return self.module
