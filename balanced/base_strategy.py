"""What every strategy is built from, and the sequence of a training step that they all follow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.comm.world import World
from balanced.core.devices import DeviceStream, current_gpu
from balanced.core.metrics import LossFn, Sums
from balanced.core.split import Splitter
from balanced.core.weights import Weights
from balanced.memory.oom_retry import BufferBackup, OomRetry
from balanced.memory.recompute import Recomputation
from balanced.optim.fused_adam import QuickAdam
from balanced.optim.update import MakeOptimizer, Update, fuse, needs_closure, take_step
from balanced.utils.errors import SettingError
from balanced.whole_batch.loss import WholeBatchLoss
from balanced.whole_batch.schedule import Schedule


@dataclass(frozen=True)
class Setup:
    """The model, loss, optimizer, devices and options that a strategy is built from."""

    module: nn.Module
    loss_fn: LossFn
    make_optimizer: MakeOptimizer
    devices: Sequence[torch.device]  # of all ranks
    splitter: Splitter
    update: Update = field(default_factory=Update)
    world: World = field(default_factory=World)
    batchnorm: str = "sync"
    graphs: bool | str = False  # or `AUTO` or `DECLARED`, as `GraphPolicy` takes them
    shard_optimizer: bool | None = None  # None: the strategy's default
    recover: bool = True
    state_split: Sequence[int] | None = None  # the devices' proportions of the optimizer state
    left_alone: bool = False  # nothing changes the module or the optimizer's groups and state between steps
    # It acts only where `loss_fn` was made by its `around`. The default never recomputes.
    recomputation: Recomputation = field(default_factory=lambda: Recomputation(nn.Identity(), False, 0))


class Strategy(ABC):
    """A way to take optimizer steps on some devices. A subclass supplies the passes and the sum of their gradients.

    `batch` holds this process's rows of a batch of `size`. With no rows it is None, and so are the sums.
    """

    state_split: Sequence[int] | None = None  # how the optimizer state is sharded, where the strategy chooses that
    weights = Weights()
    in_passes = False  # after an error: whether it came from the forward and backward passes
    _quick: QuickAdam | None = None

    def __init__(self, setup: Setup, streams: Sequence[DeviceStream]) -> None:
        """`streams` are those of this process's devices. The module must already be on the first."""
        self.setup, self.streams, self.module = setup, streams, setup.module
        self._modules, self._weights = list(self.module.modules()), list(self.module.parameters())
        devices = [stream.device for stream in streams]
        self.recomputation = setup.recomputation
        self.recovery = OomRetry(setup.splitter, devices, setup.recover, self.module, self.recomputation, setup.world)
        self._schedule: Schedule | None = None  # of a `WholeBatchLoss`
        if isinstance(setup.loss_fn, WholeBatchLoss):
            self._schedule = Schedule(setup.loss_fn, self.module, devices, setup.update.precision in ("bf16", "fp16"))
        self._back_up(self._modules)
        optimizer = setup.make_optimizer(list(self._weights))
        if not isinstance(optimizer, Optimizer):
            raise SettingError(f"optimizer returned {optimizer!r}: give a function such as partial(AdamW, lr=1e-3).")
        self._closure = needs_closure(optimizer)
        self.optimizer = self._wrap_optimizer(optimizer)

    def train(self, batch: Any, size: int) -> Sums | None:
        """Take one optimizer step, and return this process's sums."""
        try:
            with self._stepping(training=True):
                return take_step(self.optimizer, partial(self._gradient, batch, size), self._closure, self._quick)
        finally:
            self._drop_grads()

    @abstractmethod
    def evaluate(self, batch: Any, size: int) -> Sums | None:
        """This process's sums for a batch, in evaluation mode."""

    def replicas(self) -> list[nn.Module]:
        """The copies of the model that this process keeps between steps, the user's module first."""
        return [self.module]

    def follow_edits(self, task_changed: bool = False) -> None:
        """Carry to all devices what was done to device 0's module between steps. Every rank must call it."""
        if (modules := list(self.module.modules())) != self._modules:
            self._modules[:] = modules
            self._back_up(self._modules)

    def abandon_step(self) -> bool:
        """After an error in the passes, go back to the last step. False if the optimizer may have moved the weights."""
        self._undo()
        return not self._closure

    def close(self) -> None:  # noqa: B027
        """Release any threads, hooks and graphs."""

    def _back_up(self, modules: Sequence[nn.Module]) -> None:
        """Prepare for running a forward pass of these modules again: copy their buffers before each step."""
        self.recomputation.follow_layers()
        self._backup = BufferBackup(modules, self.setup.recover or self._schedule is not None)

    def _gradient(self, batch: Any, size: int) -> tuple[Sums, bool]:
        """Back up the buffers, attempt the passes until they fit in memory, and finish. L-BFGS calls it many times."""
        self._backup.save()
        self.in_passes = True
        passes = self.recovery.run(partial(self._attempt, batch, size), self._undo, size, training=True)
        self.in_passes = False
        return self._finish(passes)

    @abstractmethod
    def _attempt(self, batch: Any, size: int, splitter: Splitter) -> Any:
        """The forward and backward passes of every micro-batch. `_finish` gets the result."""

    @abstractmethod
    def _finish(self, passes: Any) -> tuple[Sums, bool]:
        """Leave the mean gradient for the optimizer. Returns the batch's sums, and whether the optimizer is to step."""

    def _wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        fuse(optimizer)
        self._quick = QuickAdam(optimizer) if self.setup.left_alone else None
        return optimizer

    def _stepping(self, training: bool) -> AbstractContextManager[Any]:
        return current_gpu(self.streams[0].device)  # for a task or a model that says `.cuda()`

    def _average_grads(self, count: Tensor, ranks: int = 1) -> bool:
        """`Update.finish` for gradients that are whole on the first device."""
        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        return self.setup.update.finish({self.streams[0]: grads}, count, averaged_over=ranks)

    def _drop_grads(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _undo(self) -> None:
        """Forget an attempt that ran out of memory."""
        self._drop_grads()
        self._backup.restore()
