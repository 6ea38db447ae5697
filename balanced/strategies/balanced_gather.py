"""`balanced_gather`: DataParallel's flow with an uneven split, through `BalancedDataParallel`."""

from torch import nn

from balanced.split import proportional
from balanced.strategies.base import Setup, Strategy
from balanced.strategies.central import Central
from balanced.wrapper import BalancedDataParallel


class _Told(BalancedDataParallel):
    """Takes each call's shares from the run's splitter, which also knows `split` and micro-batches."""

    def __init__(self, setup: Setup, batchnorm: str) -> None:
        super().__init__(None, setup.module, setup.devices)
        self._batchnorm = batchnorm
        self.lanes = self._flow().lanes

    def told(self, shares: list[int]) -> nn.Module:
        self._next = shares
        return self

    def _shares(self, size: int) -> list[int]:
        return proportional(size, self._next)  # a task may call the model with other rows than the batch's


def gathered(setup: Setup, batchnorm: str) -> Strategy:
    net = _Told(setup, batchnorm)
    return Central(setup, net.told, net.lanes)


def build(setup: Setup) -> Strategy:
    return gathered(setup, setup.batchnorm)
