"""The order of a `WholeBatchLoss`'s passes, under every strategy: one pass, or two as in GradCache."""

import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.comm.copy import copies_on_all, copy_into
from balanced.core.devices import DeviceStream, caller_stream
from balanced.replication.replicate import saved_buffers
from balanced.utils import pytree
from balanced.utils.errors import ReplicaWarning, RunError
from balanced.utils.seeding import keep_generator, own_generators
from balanced.whole_batch.features import FeatureGrads, Features, surrogate_loss
from balanced.whole_batch.loss import KeepingOutputs, WholeBatchLoss

_FIRST, _EVERY = 4, 100  # the steps of two passes in which those are compared, for which the host waits
_HALF = torch.float16, torch.bfloat16
_DIFFERS = (
    "The forward of the WholeBatchLoss gave another {} in its second pass over a micro-batch than in its first, so "
    "the gradient is not the whole batch's. It depends on something that is not rewound between them: a counter in an "
    "attribute, the grad mode, or a generator that the devices' threads share. Keep such state in a buffer and draw "
    "from torch's generators, or use one micro-batch."
)
_LOSS_TOO_LARGE = (
    "Out of memory in the loss of the WholeBatchLoss, which takes the features of all {} rows on device 0, so more "
    "micro-batches cannot help. Use a smaller batch or smaller features, or compute the loss in checkpointed chunks."
)


@dataclass(frozen=True)
class Surrogate:
    """The losses from which the shards' backward passes start. A shard is known by its position in this process."""

    grads: Sequence[FeatureGrads]
    kept: Sequence[Features] | None = None  # the features, if their activations are still held
    compare: Callable[[int, Features], None] | None = None  # to be shown the features of a second pass

    def __call__(self, position: int, forward: Callable[[], Features]) -> Tensor:
        """A shard's loss. `forward` runs the second pass over it."""
        features = forward() if self.kept is None else self.kept[position]
        if self.compare:
            self.compare(position, features)
        return surrogate_loss(features, self.grads[position])


class BatchPasses(ABC):
    """A strategy's means to run the parts of a `WholeBatchLoss`, in one attempt at one batch."""

    def __init__(self, task: WholeBatchLoss, micro_batches: Sequence[Sequence[int]], training: bool) -> None:
        """`micro_batches` has each device's rows in each of them."""
        self.task, self.micro_batches, self.training = task, micro_batches, training
        self.size = sum(map(sum, micro_batches))
        self.once = len(micro_batches) == 1  # whether the activations are held while the loss is taken

    @abstractmethod
    def forward(self) -> list[Features]:
        """The features of this process's shards, in order, in the caller's grad mode."""

    @abstractmethod
    def rewind(self) -> None:
        """Put the model's buffers back as they were before `forward`, BatchNorm's statistics among them."""

    @abstractmethod
    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        """Take the loss on device 0, and keep its sums. In training, returns each shard's gradients on its device."""

    @abstractmethod
    def backward(self, surrogate: Surrogate) -> None:
        """A training pass for each of this process's shards, with `surrogate` as its loss."""

    @contextmanager
    def rewound(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        """Around a second pass: it finds the model's buffers as the first did, and leaves them as the loss did."""
        modules, stream = list(module.modules()), caller_stream(0, device)
        places = [(modules[i], name, getattr(modules[i], name)) for i, name in saved_buffers(modules)]
        # Through `.data`, as the devices need not compare these writes.
        live = [buffer.data for *_, buffer in places if buffer.layout == torch.strided]
        kept = copies_on_all(live, stream, [stream])[0]
        self.rewind()
        yield
        copy_into(live, kept, stream, stream)
        for owner, name, buffer in places:
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)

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
    same random numbers and buffers, carries those to the weights.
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
        to_start = self._random_state()
        if not passes.once:
            to_start()  # also now: setting a GPU's state makes cuDNN's RNN draw its dropout state anew
        with torch.set_grad_enabled(passes.once):
            first = passes.forward()
        with torch.enable_grad():
            if not passes.once:
                torch.clear_autocast_cache()  # a caller's autocast would keep weights that were cast with no gradient
            grads = passes.loss(first) if passes.once else self._loss_alone(passes, first)
            if passes.once:  # asked again, as the loss may have cost a replay its activations
                passes.backward(Surrogate(grads, first))
                return
            to_end = self._random_state()
            to_start()
            self._second_pass(passes, first, grads)
            to_end()  # or the next step would draw what the loss drew

    def _second_pass(self, passes: BatchPasses, first: list[Features], grads: Sequence[FeatureGrads]) -> None:
        differing: list[str] = []

        def compare(position: int, second: Features) -> None:
            differing.extend(self._differences(first[position], second))

        compared = not self._warned and (self._steps < _FIRST or not self._steps % _EVERY)
        first[:] = [each.detached() for each in first] if compared else []
        with passes.rewound(self._module, self._devices[0]):
            passes.backward(Surrogate(grads, None, compare if compared else None))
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
