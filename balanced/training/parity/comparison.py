"""What `balanced check` records of some steps, and how two such records differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.devices import active_stream
from balanced.core.metrics import LossFn
from balanced.utils import pytree
from balanced.whole_batch.loss import WholeBatchLoss

Key = tuple[str, str, int]  # kind, name and step
Record = dict[Key, Tensor | None]


@dataclass(frozen=True)
class Difference:
    """A loss, gradient, weight, buffer or row count that differs, and its relative error."""

    kind: str
    name: str
    error: float


def norm(tensor: Tensor) -> float:
    """The 2-norm, in fp64 for real tensors."""
    return float(torch.linalg.vector_norm(tensor if tensor.is_complex() else tensor.double()))


def distance(a: Tensor, b: Tensor) -> float:
    """The 2-norm of the difference."""
    return norm(a - b if a.is_complex() else a.double() - b.double())


def state_of(model: nn.Module) -> Record:
    """The weights, and the buffers that a checkpoint would hold."""
    saved = model.state_dict()
    found = [("weight", *each) for each in model.named_parameters()]
    found += [("buffer", name, buffer) for name, buffer in model.named_buffers() if name in saved]  # type: ignore[misc]
    return {(kind, name, 0): tensor.detach().to_dense().cpu() for kind, name, tensor in found}


def differences(
    got: Record,
    expected: Record,
    tolerance: float,
    slack: Mapping[Key, float] | None = None,
    start: Record | None = None,
) -> tuple[list[Difference], float]:
    """What differs, the worst first, and the largest error of all.

    `slack` is the distance that rounding explains. A weight's error is relative to its move from `start`, if given.
    """
    # A gradient that is zero in theory, such as a bias's before BatchNorm, is all rounding.
    largest = max((norm(v) for k, v in expected.items() if k[0] == "gradient" and v is not None), default=0)
    floor = largest * (1e-4 if tolerance < 1e-6 else 1e-2)
    worst: dict[tuple[str, str], float] = {}
    for key, want in expected.items():
        have, error = got.get(key), 0.0
        if have is None or want is None or have.shape != want.shape:
            error = 0.0 if have is want else float("inf")
        elif not torch.equal(have, want):
            origin = (start or {}).get(key) if key[0] == "weight" else None
            scale = norm(want) if origin is None or origin.shape != want.shape else distance(want, origin)
            excess = distance(have, want) - (slack or {}).get(key, 0.0)
            error = max(excess, 0.0) / max(scale, floor * (key[0] == "gradient"), 1e-300)
        worst[key[:2]] = max(worst.get(key[:2], 0.0), error if error == error else float("inf"))
    found = [Difference(kind, name, error) for (kind, name), error in worst.items() if error > tolerance]
    return sorted(found, key=lambda each: (each.kind != "loss", -each.error)), max(worst.values())


@dataclass
class RowCount:
    """The rows that each device ran: the targets that its loss counted or, if they are gathered, its outputs."""

    devices: list[torch.device]
    targets: list[tuple[int, float]] = field(default_factory=list)  # device and rows, for each call
    outputs: list[tuple[int, float]] = field(default_factory=list)
    gathered: bool = False
    active: bool = True

    def task(self, task: LossFn) -> LossFn:
        """`task`, with its counts recorded. Of a `WholeBatchLoss`, those are the rows of its features."""
        if isinstance(task, WholeBatchLoss):
            return WholeBatchLoss(partial(self._forward, task), task.loss)

        def counted(model: nn.Module, shard: Any) -> tuple[Any, ...]:
            result = task(model, shard)
            if self.active and isinstance(result, tuple | list) and len(result) > 1:
                self.gathered |= isinstance(model, nn.DataParallel)
                self.targets.append((self._device(), float(result[1])))
            return result

        return counted

    def _forward(self, task: WholeBatchLoss, model: nn.Module, shard: Any) -> Any:
        features = task.forward(model, shard)
        if self.active and torch.is_grad_enabled():  # not in the first of two passes
            self.targets.append((self._device(), next((len(x) for x in pytree.tensors(features) if x.dim()), 0)))
        return features

    def hook(self) -> Callable[..., None]:
        """A forward hook for the model."""

        def count(model: nn.Module, inputs: Any, output: Any) -> None:
            rows = next((len(each) for each in pytree.tensors(output) if each.dim()), 0)
            if self.active:
                self.outputs.append((self._device(), rows))

        return count

    def by_device(self, outputs: bool) -> list[float]:
        """Each device's rows, by the model's `outputs` or else by the task's counts."""
        calls = self.outputs if outputs else self.targets
        return [sum(rows for index, rows in calls if index == device) for device in range(len(self.devices))]

    def _device(self) -> int:
        """torch's DataParallel sets no active stream, but makes each thread's GPU current."""
        if stream := active_stream():
            return stream.index
        gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        return self.devices.index(gpu) if gpu in self.devices else 0
