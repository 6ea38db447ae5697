"""`balanced_gather`: DataParallel's flow with an uneven split, through `BalancedDataParallel`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.base_strategy import Setup
from balanced.core.batch import Samples, unmark
from balanced.core.collation import rows_per_sample
from balanced.core.devices import DeviceStream
from balanced.core.metrics import LossFn, Sums, score
from balanced.core.split import proportional
from balanced.strategies.main_device import Extract, MainDeviceStrategy
from balanced.utils import pytree
from balanced.utils.errors import RunError, SplitError
from balanced.utils.seeding import untouched_randomness
from balanced.whole_batch.features import Features
from balanced.wrapper import BalancedDataParallel

_TRIALS = 8  # samples that the task is tried on
log = logging.getLogger("balanced")


class _GivenShares(BalancedDataParallel):
    """The wrapper, with each call's shares from the run's splitter, which also knows `split` and micro-batches."""

    shares: list[int]

    def __init__(self, setup: Setup) -> None:
        super().__init__(None, setup.module, setup.devices)
        self._batchnorm = setup.batchnorm  # the constructor refuses `device0`
        self._recomputation = setup.recomputation
        self.streams = self._flow().streams

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self._recomputation.forward, *args, **kwargs)

    def _shares(self, size: int) -> list[int]:
        return proportional(size, self.shares)  # a task may call the model with other rows than the batch's


class _CalledError(Exception):
    """Ends a task at its first call of the model. It holds that call's arguments."""


def _stop(net: nn.Module, args: Any, kwargs: Any) -> None:
    raise _CalledError(args, kwargs)


def _scored(task: LossFn, replica: nn.Module, shard: Any) -> tuple[Tensor, dict[str, Tensor], Callable[[], Any]]:
    """The outputs are in a function, which the gather passes on unopened."""
    loss, sums = score(task(replica, shard))
    return loss, dict(zip(sums.names, sums.values, strict=True)), lambda: sums.outputs


class GatherStrategy(MainDeviceStrategy):
    """Splits the model's inputs, and gathers its outputs for the task. If they have no rows, replicas run the task."""

    def __init__(self, setup: Setup, net: nn.Module | None = None) -> None:
        """`net` splits the model's inputs in place of our own wrapper."""
        self._wrapper = _GivenShares(setup)
        self._net = net or self._wrapper
        self.task_in_replicas: bool | None = None  # for batches of `Samples`; None until the first
        super().__init__(setup, () if net else self._wrapper.streams)

    def _net_for(self, shares: list[int]) -> nn.Module:
        self._wrapper.shares = shares
        return self._net

    def _score(self, micro: Any, shares: list[int]) -> tuple[Tensor, Sums]:
        if isinstance(micro, Samples) and len(shares) > 1:
            if self.task_in_replicas is None:
                self.task_in_replicas = not self._inputs_have_rows(micro, shares)
                if self.task_in_replicas:
                    log.info("The model's inputs have no row per sample: each device runs the task on its own samples.")
            if self.task_in_replicas:
                self._wrapper.shares = shares
                losses, sums, held = self._wrapper.call(partial(_scored, self.setup.loss_fn), micro)
                outputs = tuple(each for read in pytree.leaves(held) for each in read())
                return losses.sum(), Sums(tuple(sums), torch.stack([each.sum() for each in sums.values()]), outputs)
        try:
            return super()._score(micro, shares)
        except SplitError as error:
            raise RunError(
                f"dp and balanced_gather cannot split what the task gives the model. {error} Or use "
                "parallel=balanced or parallel=ddp, which divide the samples before the task and need no mark."
            ) from None

    def _features(self, extract: Extract, micro: Any, shares: list[int]) -> Features:
        """Always through our own wrapper's flow: torch's class can split a call of the model, but not a function."""
        if len(shares) == 1:
            return super()._features(extract, micro, shares)

        def on_replica(replica: nn.Module, shard: Any, stream: DeviceStream) -> Features:
            return extract(replica, shard, shares[stream.index], stream)

        return self._wrapper._flow().features(on_replica, self.module, micro, shares)

    def _inputs_have_rows(self, micro: Samples, shares: list[int]) -> bool:
        """Whether the model's inputs have a row per sample, from running the task up to its call of the model."""
        net, stream = self._net_for(shares), self.streams[0]

        def inputs(position: int, copies: int, seed: int) -> Any:
            batch = pytree.map_tensors(stream.load, micro.collate([micro.start + position] * copies, seed))
            with torch.no_grad(), untouched_randomness(stream.device):
                torch.default_generator.manual_seed(seed)
                try:
                    self.setup.loss_fn(net, batch)
                except _CalledError as call:
                    return call.args
            return None

        with net.register_forward_pre_hook(_stop, with_kwargs=True, prepend=True), suppress(Exception):
            first = inputs(0, 2, 0)
            if first is None or unmark(first) is not first:  # nothing is split, or the task itself says how
                return True
            counts = {rows_per_sample(partial(inputs, position)) for position in range(min(micro.size, _TRIALS))}
            return len(counts) == 1 and None not in counts
        return False
