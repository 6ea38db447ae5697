"""`dp`: `torch.nn.DataParallel`, the baseline."""

from typing import Any

import torch
from torch import nn

from balanced.devices import separate_gpus
from balanced.replicas.batchnorm import DEVICE0
from balanced.strategies.balanced_gather import gathered
from balanced.strategies.base import Setup, Strategy
from balanced.strategies.central import Central
from balanced.update import Update


class Recast(nn.Module):
    """DataParallel's threads forget the autocast dtype, and would run bf16 as fp16."""

    def __init__(self, module: nn.Module, update: Update) -> None:
        super().__init__()
        self.module, self._update = module, update

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._update.autocast(torch.device("cuda")):
            return self.module(*args, **kwargs)


def torch_dp(setup: Setup) -> Strategy:
    net = nn.DataParallel(Recast(setup.module, setup.update), list(setup.devices))
    return Central(setup, lambda shares: net)


def build(setup: Setup) -> Strategy:
    # Without a GPU torch's class silently runs the bare module, and on one GPU it hides whose memory is whose.
    # With a single device, `Recast` would hide the model's head from the task, and the plan counts on its slices.
    return torch_dp(setup) if len(setup.devices) > 1 and separate_gpus(setup.devices) else gathered(setup, DEVICE0)
