"""The order of a `WholeBatchLoss`'s passes, under every strategy: one pass, or two as in GradCache."""

import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.core.devices import DeviceStream
from balanced.utils import pytree
from balanced.utils.errors import ReplicaWarning, RunError
from balanced.utils.seeding import keep_generator, own_generators
from balanced.whole_batch.features import FeatureGrads, Features, surrogate_loss
from balanced.whole_batch.loss import KeepingOutputs, WholeBatchLoss

# From a shard's position among this process's, and a function that runs `forward` on it, to the loss to differentiate.
Surrogate = Callable[[int, Callable[[], Features]], Tensor]
_FIRST, _EVERY = 4, 100  # the steps of two passes in which those are compared, for which the host waits
_HALF = torch.float16, torch.bfloat16
_DIFFERS = (
    "The forward of the WholeBatchLoss gave another {} in its second pass over a micro-batch than in its first, so "
    "the gradient is not the whole batch's. It depends on something that is not rewound between them: a counter in an "
    "attribute, state that the loss writes, the grad mode, or a generator that the devices' threads share. Keep such "
    "state in a buffer and draw from torch's generators, or use one micro-batch."
)
_LOSS_TOO_LARGE = (
    "Out of memory in the loss of the WholeBatchLoss, which takes the features of all {} rows on device 0, so more "
    "micro-batches cannot help. Use a smaller batch or smaller features, or compute the loss in checkpointed chunks."
)


class BatchPasses(ABC):
    """A strategy's means to run the parts of a `WholeBatchLoss`, in one attempt at one batch."""

    def __init__(self, task: WholeBatchLoss, micro_batches: Sequence[Sequence[int]], training: bool) -> None:
        """`micro_batches` has each device's rows in each of them."""
        self.task, self.micro_batches, self.training = task, micro_batches, training
        self.size = sum(map(sum, micro_batches))

    @abstractmethod
    def forward(self) -> list[Features]:
        """The features of this process's shards, in order, in the caller's grad mode."""

    @abstractmethod
    def rewind(self) -> None:
        """Undo what `forward` did to the model's buffers, BatchNorm's statistics among them."""

    @abstractmethod
    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        """Take the loss on device 0, and keep its sums. In training, returns each shard's gradients on its device."""

    @abstractmethod
    def backward(self, surrogate: Surrogate) -> None:
        """A training pass for each of this process's shards, with `surrogate` as its loss."""

    def features(self, model: nn.Module, shard: Any, rows: int, stream: DeviceStream) -> Features:
        """Run the task's `forward` on a shard that is on `stream`'s device."""
        task, outputs = self.task, list[Any]()
        if isinstance(task, KeepingOutputs) and not self.training:
            outputs.append(task.outputs(model, shard))
        given = pytree.tensors(shard)  # before `forward` pops any
        return replace(Features.of(task.forward(model, shard), rows, stream, given), outputs=tuple(outputs))


class Schedule:
    """Runs `BatchPasses`. With one micro-batch the autograd graph is kept while the loss is taken.

    With more, a first pass without gradients gives the features, and the loss their gradients. A second pass, with the
    same random numbers, carries those to the weights.
    """

    def __init__(self, task: WholeBatchLoss, module: nn.Module, devices: Sequence[torch.device], half: bool) -> None:
        """`devices` are this process's, and `half` says whether the passes run under autocast."""
        self.task, self._module, self._devices, self._half = task, module, devices, half
        self._steps = self._failed_losses = 0
        self._warned = False

    def run(self, passes: BatchPasses) -> None:
        """All passes of one attempt. In training they leave the gradient of the summed loss."""
        if not passes.training:
            with torch.no_grad():
                self._loss_alone(passes, passes.forward())
            return
        with torch.enable_grad():
            if len(passes.micro_batches) > 1:
                self._two_passes(passes)
            else:
                shards = passes.forward()
                grads = passes.loss(shards)
                passes.backward(lambda index, _: surrogate_loss(shards[index], grads[index]))

    def _two_passes(self, passes: BatchPasses) -> None:
        to_start = self._random_state()
        to_start()  # also now: setting a GPU's state makes cuDNN's RNN draw its dropout state anew
        with torch.no_grad():
            first = passes.forward()
        torch.clear_autocast_cache()  # under a caller's autocast it would keep weights that were cast with no gradient
        passes.rewind()
        grads, differing = self._loss_alone(passes, first), list[str]()
        if self._warned or (self._steps >= _FIRST and self._steps % _EVERY):
            first.clear()

        def surrogate(index: int, forward: Callable[[], Features]) -> Tensor:
            second = forward()
            differing.extend(self._differences(first[index], second) if first else ())
            return surrogate_loss(second, grads[index])

        to_end = self._random_state()
        to_start()
        passes.backward(surrogate)
        to_end()  # or the next step would draw what the loss drew
        self._steps += 1
        if differing:
            self._warned = True
            warnings.warn(_DIFFERS.format(differing[0]), ReplicaWarning, stacklevel=2)

    def _loss_alone(self, passes: BatchPasses, shards: Sequence[Features]) -> list[FeatureGrads]:
        """`passes.loss` while no activations are held. If even a retry runs out of memory there, all retries would."""
        try:
            grads = passes.loss(shards)
        except torch.OutOfMemoryError as error:
            self._failed_losses += 1
            if self._failed_losses > 1:
                self._failed_losses = 0
                raise RunError(_LOSS_TOO_LARGE.format(passes.size)) from error
            raise
        self._failed_losses = 0
        return grads

    @cached_property
    def _generators(self) -> list[Any]:
        own = [
            each for each in own_generators(self._module, self.task.forward) if type(each) is not random.SystemRandom
        ]
        gpus = {device.index for device in self._devices if device.type == "cuda"}
        return [random, np.random, torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus), *own]

    def _random_state(self) -> Callable[[], None]:
        """A function that goes back to the generators' present state. Replicas are seeded from the CPU's."""
        return partial(_call_all, list(map(keep_generator, self._generators)))

    @torch.no_grad()
    def _differences(self, first: Features, second: Features) -> list[str]:
        """The paths of the tensors that differ by more than rounding: kernels may depend on the grad mode."""
        found = []
        for column, a, b in zip(first.columns, first.tensors, second.tensors, strict=True):
            tolerance = 1e-6 if a.dtype == torch.float64 else 3e-2 if self._half or a.dtype in _HALF else 2e-3
            a, b = (x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0, 0, 0) for x in (a, b))
            if a.shape != b.shape or torch.linalg.vector_norm(a - b) > tolerance * torch.linalg.vector_norm(a):
                found.append(column.path)
        return found


def _call_all(functions: Sequence[Callable[[], None]]) -> None:
    for function in functions:
        function()
