"""`dp`: `torch.nn.DataParallel`, the baseline."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from balanced.base_strategy import Setup, Strategy
from balanced.core.batch import count_rows
from balanced.core.devices import separate_gpus
from balanced.memory.recompute import Recomputation
from balanced.optim.update import Update
from balanced.replication.sync_batchnorm.layers import DEVICE0
from balanced.strategies.balanced_gather import GatherStrategy
from balanced.utils import torch_internals


class Recast(nn.Module):
    """The model under autocast again: DataParallel's threads forget the dtype, and would run bf16 as fp16."""

    def __init__(self, module: nn.Module, update: Update, recomputation: Recomputation | None = None) -> None:
        super().__init__()
        self.module, self._update = module, update
        self._recomputation = recomputation or Recomputation(module, False, 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        torch_internals.expose_parameters(self.module)
        with self._update.autocast(torch.device("cuda")):
            return self._recomputation.forward(self.module, *args, **kwargs)


def _refuse_ambiguous(net: nn.Module, args: Any, kwargs: Any) -> None:
    """torch would cut a list of images along their channels."""
    count_rows({"args": args, "kwargs": kwargs}, name="inputs")


def torch_dp(setup: Setup) -> Strategy:
    """The strategy around torch's own class."""
    net = nn.DataParallel(Recast(setup.module, setup.update, setup.recomputation), list(setup.devices))
    net.register_forward_pre_hook(_refuse_ambiguous, with_kwargs=True)
    return GatherStrategy(replace(setup, batchnorm=DEVICE0), net)


def build(setup: Setup) -> Strategy:
    """torch's DataParallel on separate GPUs, and elsewhere our wrapper with the same rules."""
    # Without a GPU torch's class silently runs the bare module, and on one GPU it hides whose memory is whose.
    if len(setup.devices) > 1 and separate_gpus(setup.devices):
        return torch_dp(setup)
    return GatherStrategy(replace(setup, batchnorm=DEVICE0))
