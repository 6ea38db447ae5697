"""Sums and counts: what travels between devices, micro-batches and steps. Means never do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balanced.utils import pytree

LossFn = Callable[[Any, Any], tuple[Any, ...]]
_OWN_COUNT = "/count"
NO_LOSS = f"loss{_OWN_COUNT}"  # among the sums of a task that gave no loss
_CONTRACT = "The loss function must return (summed loss, count) or (summed loss, count, {name: sum})"


@dataclass(frozen=True)
class Sums:
    """A loss, its count and any metrics, in one float64 vector on a device. Reading it waits for that device."""

    names: tuple[str, ...]
    values: Tensor
    outputs: tuple[Any, ...] = ()  # of each shard whose result was `WithOutputs`, in the order of the rows

    def __add__(self, other: "Sums") -> "Sums":
        if other.names != self.names:
            raise ValueError(f"{_CONTRACT}, with the same names each time: got {self.names[2:]} and {other.names[2:]}.")
        return Sums(self.names, self.values + other.values, self.outputs + other.outputs)

    @property
    def count(self) -> Tensor:
        return self.values[1]

    def mean_loss(self) -> Tensor:
        """The loss over its count, on the device."""
        return self.values[0] / divisor(self.count)

    def read(self) -> dict[str, float]:
        """The values by name, on the host."""
        return dict(zip(self.names, self.values.tolist(), strict=True))


class WithOutputs(tuple[Any, ...]):
    """A loss function's result, with values on the host that are kept shard by shard, such as predictions."""

    outputs: Any

    @classmethod
    def of(cls, result: Any, outputs: Any) -> "WithOutputs":
        marked = cls(_checked(result))
        marked.outputs = outputs
        return marked


def divisor(count: Tensor) -> Tensor:
    """`count`, or 1 for 0: a batch with no counted target has a loss and a gradient of zero, not NaN."""
    return count + (count == 0)


def total(parts: Iterable[Sums]) -> Sums:
    """The sum of one or more `Sums` on one device."""
    first, *rest = parts
    return sum(rest, first)


def _checked(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise TypeError(f"{_CONTRACT}, not a {type(result).__name__}. Use reduction='sum' and count the targets.")
    return result


def score(result: Any) -> tuple[Tensor, Sums]:
    """What a user's loss function returned, as the loss to differentiate and its detached sums.

    Without gradients the loss may be None, as a detector gives none in evaluation mode. It then has no mean.
    """
    loss, count, *rest = _checked(result)
    named = {"loss": loss, "count": count}
    if loss is None and not torch.is_grad_enabled():
        device = next((tensor.device for tensor in pytree.tensors([count, rest])), None)
        named |= {"loss": (loss := torch.zeros((), device=device)), NO_LOSS: 0}
    if not isinstance(loss, Tensor):
        raise TypeError(f"{_CONTRACT}, with the loss as a tensor, not a {type(loss).__name__}.")
    for name, value in sorted((rest[0] if rest else {}).items()):
        if name in named:
            raise ValueError(f"A metric cannot be called {name!r}: choose another name.")
        named |= dict(zip((name, name + _OWN_COUNT), value, strict=True)) if isinstance(value, tuple) else {name: value}
    values = torch.stack([_scalar(name, value, loss.device) for name, value in named.items()])
    return loss.reshape(()), Sums(tuple(named), values, (result.outputs,) if isinstance(result, WithOutputs) else ())


def _scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float64, device=device)
    if value.numel() != 1:
        raise TypeError(f"{_CONTRACT}, but {name} has shape {tuple(value.shape)}: sum it.")
    return value.detach().reshape(()).to(device, torch.float64)


class PendingSums:
    """Many sums of one device, on their way to the host in one transfer. None reads as no sums."""

    def __init__(self, parts: Sequence[Sums | None]) -> None:
        self._names = [() if part is None else part.names for part in parts]
        given = [part.values for part in parts if part is not None]
        values = torch.cat(given) if given else torch.zeros(0)
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def result(self) -> list[dict[str, float]]:
        """The values. It waits for these sums, and not for work that was queued after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        values = iter(self._values.tolist())
        return [{name: next(values) for name in names} for names in self._names]


def add_up(readings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The sum of each name over readings on the host."""
    sums: dict[str, float] = {}
    for reading in readings:
        for name, value in reading.items():
            sums[name] = sums.get(name, 0.0) + value
    return sums


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Each sum over its count. What has a count of zero has no mean."""
    counts = {n: sums.get(n + _OWN_COUNT, sums["count"]) for n in sums if n != "count" and not n.endswith(_OWN_COUNT)}
    return {name: sums[name] / count for name, count in counts.items() if count}
