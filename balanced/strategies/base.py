"""What a strategy is given, and what it must offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from balanced.comm.world import World
from balanced.core.devices import DeviceStream
from balanced.core.metrics import LossFn, Sums
from balanced.core.split import Splitter
from balanced.memory.oom_retry import OomRetry
from balanced.optim.update import MakeOptimizer, Update
from balanced.replication.sync_batchnorm.layers import syncs_batchnorm


@dataclass(frozen=True)
class Setup:
    module: nn.Module
    loss_fn: LossFn
    make_optimizer: MakeOptimizer
    devices: Sequence[torch.device]  # of all ranks
    splitter: Splitter
    update: Update = field(default_factory=Update)
    world: World = field(default_factory=World)
    batchnorm: str = "sync"
    graphs: bool = False
    shard_optimizer: bool | None = None  # None: the strategy's default
    recover: bool = True
    state_split: Sequence[int] | None = None  # the optimizer state's proportions
    left_alone: bool = False  # nothing changes the module or the optimizer's groups and state between steps

    @property
    def syncs_batchnorm(self) -> bool:
        """Whether the replicas meet in BatchNorm layers."""
        return syncs_batchnorm(self.module, self.batchnorm, len(self.devices))


class Strategy(Protocol):
    """`batch` holds this process's rows of a batch of `size`. With no rows it is None, and so are the sums."""

    @property
    def streams(self) -> Sequence[DeviceStream]: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def recovery(self) -> OomRetry: ...

    @property
    def state_split(self) -> Sequence[int] | None:
        """How the optimizer's state is spread, where the strategy chooses that."""

    def train(self, batch: Any, size: int) -> Sums | None: ...

    def evaluate(self, batch: Any, size: int) -> Sums | None: ...

    def close(self) -> None: ...
