"""`single`, and the base of `dp` and `balanced_gather`: an ordinary loop with the loss and optimizer on device 0."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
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
from balanced.whole_batch.features import FeatureGrads, Features, GatheredLoss
from balanced.whole_batch.loss import WholeBatchLoss
from balanced.whole_batch.schedule import BatchPasses, Surrogate

Extract = Callable[[nn.Module, Any, int, DeviceStream], Features]  # `BatchPasses.features`


class MainDeviceStrategy(Strategy):
    """Training on one device, the reference for all other strategies. A subclass may spread the model's calls."""

    def __init__(self, setup: Setup, streams: Sequence[DeviceStream] = ()) -> None:
        setup.module.to(setup.devices[0])
        super().__init__(setup, streams or [caller_stream(i, device) for i, device in enumerate(setup.devices)])

    def evaluate(self, batch: Any, size: int) -> Sums:
        with self._stepping(training=False), torch.no_grad(), evaluating(self._modules):
            attempt = partial(self._attempt, batch, size, training=False)
            return self.recovery.run(attempt, lambda: None, size, training=False)

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        if self._closure:
            self._drop_grads()
        return super()._gradient(batch, size)

    def _finish(self, passes: Sums) -> tuple[Sums, bool]:
        return passes, self._average_grads(passes.count)

    def _attempt(self, batch: Any, size: int, splitter: Splitter, training: bool = True) -> Sums:
        micro_shares = splitter.micro_batches(size)
        if self._schedule:
            self._schedule.run(passes := _MainDevicePasses(self._schedule.task, self, batch, micro_shares, training))
            return passes.sums
        micro_batches = zip(micro_shares, spans(list(map(sum, micro_shares))), strict=True)
        part = narrow if isinstance(batch, Samples) else cut  # samples are collated later, for their device
        return total(self._pass(part(batch, rows, size), shares) for shares, rows in micro_batches)

    def _pass(self, micro: Any, shares: list[int]) -> Sums:
        with self._autocast():
            loss, sums = self._score(micro, shares)
        self._backward(loss)
        return sums

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        with ExitStack() as casts:
            for device in {d.type: d for d in self.setup.devices}.values():
                casts.enter_context(self.setup.update.autocast(device))
            yield

    def _backward(self, loss: Tensor) -> None:
        # For one device, autograd's own thread would only add a hand-over and a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(len(self.streams) > 1):
            self.setup.update.backward(loss)
        separate_gradients(self._weights)

    def _score(self, micro: Any, shares: list[int]) -> tuple[Tensor, Sums]:
        if isinstance(micro, Samples):
            micro = micro.shard(slice(0, micro.size))
        net = self._net_for(shares)
        net.training = self.module.training  # a wrapper has a mode of its own, which the task may read
        return score(self.setup.loss_fn(net, pytree.map_tensors(self.streams[0].load, micro)))

    def _net_for(self, shares: list[int]) -> nn.Module:
        """What the loss function is given as its model, for a micro-batch with these shares."""
        return self.module

    def _features(self, extract: Extract, micro: Any, shares: list[int]) -> Features:
        """A micro-batch's features for a `WholeBatchLoss`, on device 0. It still has its marks."""
        stream, rows = self.streams[0], sum(shares)
        return extract(self.module, pytree.map_tensors(stream.load, cut(micro, slice(0, rows), rows)), rows, stream)


class _MainDevicePasses(BatchPasses):
    """The passes of a `WholeBatchLoss`, with each micro-batch as one shard on device 0."""

    sums: Sums

    def __init__(
        self, task: WholeBatchLoss, strategy: MainDeviceStrategy, batch: Any, shares: list[list[int]], training: bool
    ) -> None:
        super().__init__(task, shares, training)
        self._strategy = strategy
        self._forwards = [
            partial(strategy._features, self.features, narrow(batch, rows, self.size), own)
            for own, rows in zip(shares, spans(list(map(sum, shares))), strict=True)
        ]

    def forward(self) -> list[Features]:
        with self._strategy._autocast():
            return [forward() for forward in self._forwards]

    def rewind(self) -> None:
        self._strategy._backup.restore()

    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        strategy = self._strategy
        gathered = GatheredLoss(self.task.loss, shards, strategy.streams[0])
        with strategy._autocast():
            loss, sums = score(gathered(strategy.module))
        strategy._backward(loss)
        self.sums = replace(sums, outputs=gathered.outputs)
        return gathered.gradients()

    def backward(self, surrogate: Surrogate) -> None:
        for index, forward in enumerate(self._forwards):
            with self._strategy._autocast():
                loss = surrogate(index, forward)
            self._strategy._backward(loss)
