"""`dp`: `torch.nn.DataParallel`, the baseline."""

from typing import Any

import torch
from torch import nn

from balanced.core.batch import count_rows
from balanced.core.devices import separate_gpus
from balanced.optim.update import Update
from balanced.replication.sync_batchnorm.layers import DEVICE0
from balanced.strategies.balanced_gather import Gathered
from balanced.strategies.base import Setup, Strategy


def expose_parameters(replica: nn.Module) -> None:
    """torch's replicas have no `parameters()`, from which models read their own dtype and device."""
    for module in replica.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._parameters.update(vars(module).get("_former_parameters", {}))


class Recast(nn.Module):
    """DataParallel's threads forget the autocast dtype, and would run bf16 as fp16."""

    def __init__(self, module: nn.Module, update: Update) -> None:
        super().__init__()
        self.module, self._update = module, update

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        expose_parameters(self.module)
        with self._update.autocast(torch.device("cuda")):
            return self.module(*args, **kwargs)


def _refuse_ambiguous(net: nn.Module, args: Any, kwargs: Any) -> None:
    """torch would cut a list of images along their channels."""
    count_rows({"args": args, "kwargs": kwargs}, name="inputs")


def torch_dp(setup: Setup) -> Strategy:
    net = nn.DataParallel(Recast(setup.module, setup.update), list(setup.devices))
    net.register_forward_pre_hook(_refuse_ambiguous, with_kwargs=True)
    return Gathered(setup, DEVICE0, net)


def build(setup: Setup) -> Strategy:
    # Without a GPU torch's class silently runs the bare module, and on one GPU it hides whose memory is whose.
    # With a single device, `Recast` would hide the model's head from the task, and the plan counts on its slices.
    return torch_dp(setup) if len(setup.devices) > 1 and separate_gpus(setup.devices) else Gathered(setup, DEVICE0)
